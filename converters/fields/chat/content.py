"""Checks that all of a row's content reaches the text, since many templates drop what they do not know in silence."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from converters.fields.chat.borders import STRETCH
from converters.fields.chat.messages import ASSISTANT, REASONING, AudioPart, Message, Reply, parts_of, text_of
from converters.fields.chat.template import PROMPTING, TOOLS, ChatTemplate
from converters.reading.rows import BadRow

_MAX_OUTLINES = 4096
_WORD = re.compile(r"</?\w+>|(\w+)")
"""Tags such as `<think>` are left out, since a template may write its own in their place."""


class CheckedTemplate:
    """Renders as `ChatTemplate` does, and raises `BadRow` where something of the row is missing.

    Templates drop the reasoning of earlier replies on purpose, so only that of a last reply must be in the text.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._faults: dict[Any, BadRow | None] = {}
        """By the outline of a chat, what the template gets wrong in any chat that has this outline."""

    def render(self, messages: list[Message], tools: Any, prompting: bool, options: Mapping[str, Any]) -> str:
        variables = {**options, "tools": tools, PROMPTING: prompting}
        if not self._template.takes_audio and any(isinstance(each["content"], list) for each in messages):
            raise _dropped("the audio")
        text = self._template.render(messages, variables)
        outline = (tools is None, repr(options), *map(_outline, messages))
        if outline not in self._faults:
            if len(self._faults) >= _MAX_OUTLINES:
                self._faults.clear()
            self._faults[outline] = self._try_outline(messages, variables)
        if fault := self._faults[outline]:
            raise BadRow(fault.reason, fault.detail)
        for number, message in enumerate(messages):
            is_earlier_reply = message["role"] == ASSISTANT and (prompting or _goes_on(messages, number))
            if not is_earlier_reply and not _is_in(text_of(message), text):
                raise _dropped(f"some of message {number + 1} ({message['role']})")
        return text

    def _try_outline(self, messages: list[Message], variables: Mapping[str, Any]) -> BadRow | None:
        """A short content, such as `2`, may be in the text by chance. So this renders a twin with unique words."""
        twins = [_twin(message, number) for number, message in enumerate(messages)]
        tools, prompting = variables["tools"], variables[PROMPTING]
        try:
            text = self._template.render(twins, {**variables, "tools": tools and TOOLS})
        except BadRow:
            return None  # the template reads the contents, and took the row's own
        if tools and "Tool1" not in text:
            return _dropped("the schemas of the tools")
        with_loss = "".join(STRETCH.findall(text))
        for number, twin in enumerate(twins):
            keeps_reasoning = not prompting and not _goes_on(messages, number)
            for what, word in _words(twin, keeps_reasoning):
                if word not in text:
                    return _dropped(f"the {what} of message {number + 1} ({twin['role']})")
                if (word in with_loss) != isinstance(twin, Reply):
                    return BadRow("template_error", f"the template mixes message {number + 1} with another's turn")
        return None


def _dropped(what: str) -> BadRow:
    return BadRow("content_dropped", f"the chat template leaves out {what}. Give another as `chat_template`")


def _goes_on(messages: list[Message], number: int) -> bool:
    """Whether the user or the assistant speaks again after this message."""
    return any(messages[later]["role"] in ("user", ASSISTANT) for later in range(number + 1, len(messages)))


def _outline(message: Message) -> tuple[Any, ...]:
    parts = tuple(isinstance(each, AudioPart) or (each.strip() and "text") for each in parts_of(message))
    return type(message), message["role"], parts, len(message.get("tool_calls", ())), REASONING[0] in message


def _twin(message: Message, number: int) -> Message:
    parts = [
        f"Content{number}x{place}x" if isinstance(each, str) and each.strip() else each
        for place, each in enumerate(parts_of(message))
    ]
    twin = type(message)(message, content=parts if isinstance(message["content"], list) else parts[0])
    if "tool_calls" in message:
        twin["tool_calls"] = [
            call | {"function": call["function"] | {"name": f"Call{number}x{place}x"}}
            for place, call in enumerate(message["tool_calls"])
        ]
    twin.update({key: f"Reasoning{number}x" for key in REASONING if REASONING[0] in message})
    return twin


def _words(twin: Message, with_reasoning: bool) -> Iterator[tuple[str, str]]:
    """Each unique word of a twin, after what it stands for."""
    yield from (("content", each) for each in parts_of(twin) if isinstance(each, str) and each.strip())
    yield from (("tool call", call["function"]["name"]) for call in twin.get("tool_calls", ()))
    if with_reasoning and REASONING[0] in twin:
        yield "reasoning", twin[REASONING[0]]


def _is_in(content: str, text: str) -> bool:
    """Whether the words of a content are in the text in their order, since a template may trim or escape it."""
    if content.strip() in text:
        return True
    place = 0
    for word in filter(None, _WORD.findall(content)):
        if (place := text.find(word, place)) < 0:
            return False
        place += len(word)
    return True
