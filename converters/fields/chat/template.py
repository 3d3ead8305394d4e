"""Renders a chat with the model's template, and puts `START` and `END` round each reply and its stop token.

A template is rendered once, over the whole chat, since many rewrite earlier turns. What kind of template it is, such
as whether it wants a call's arguments as text, is found out beforehand with small chats.
"""

import json
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jinja2

from converters.fields.chat.borders import END, PAUSE, RESUME, START, STRETCH
from converters.fields.chat.marks import compile_marked
from converters.fields.chat.messages import ASSISTANT, AudioPart, Message, Reply, parts_of
from converters.reading.rows import BadRow
from jaxdata.errors import ConfigError
from jaxdata.text.encoder import any_of

TOOLS = [
    {
        "type": "function",
        "function": {"name": "Tool1", "description": "d", "parameters": {"type": "object", "properties": {}}},
    }
]
PROMPTING = "add_generation_prompt"
"""The variable that makes a template end with the header of the next reply."""
_USUAL_ROLES = {"developer": "system", "ipython": "tool"}
_ANY_MARK = re.compile(f"[{START}{END}{PAUSE}{RESUME}]")
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_PAUSED = re.compile(f"{PAUSE}([^{RESUME}]*){RESUME}?")
_VALUE_START, _VALUE_END = "\ud805", "\ud806"
"""They stand round the content of a tool's result, which no loop may mark."""


class ChatTemplate:
    """
    >>> source = "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
    >>> template = ChatTemplate(source, {"eos_token": "</s>"}, ["</s>"], "text")
    >>> template.render([{"role": "user", "content": "Hi"}, Reply(role="assistant", content="Yes")], {})
    '<user>Hi</s><assistant>\\ud800Yes</s>\\ud801'
    """

    def __init__(self, source: str, tokens: Mapping[str, str], added_tokens: Collection[str], field: str) -> None:
        """Refuses a template whose turns cannot be located. `tokens` are the named ones, such as `eos_token`."""
        self._tokens, self._headers = dict(tokens), [""]
        self._added = any_of(added_tokens)
        self._next_token = re.compile(rf"{END}(\s*{self._added.pattern})?")
        self._roles: dict[str, str] = {}
        self._takes_parts = self._arguments_as_text = self._results_inside = False
        self._audio_token: str | None = None
        """For a template that takes only text, as Ultravox's does, the token that stands for a clip in that text."""
        self._stop: str | None = None
        """For a template whose turns have no end of their own, the token to put after a reply that none follows."""
        try:
            self._template, self._has_blocks = compile_marked(source)
            self._takes_parts = not self._writes(_chat(), "Answer2", lambda text: "'text'" not in text)
            self._headers = self._find_headers()
            self._stop = self._find_stop(field)
        except (jinja2.TemplateError, BadRow, RecursionError) as error:
            cause = error.detail if isinstance(error, BadRow) else error
            raise ConfigError(
                f"fields.{field}: the chat template cannot be used: {cause}. Give another as `chat_template`, such "
                "as this one with {% generation %} and {% endgeneration %} round each of the assistant's turns."
            ) from None
        self._try_tools_and_roles()
        self.takes_audio = self._try_audio(tokens.get("audio_token", "<|audio|>"), added_tokens)

    def render(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        """`variables` are those beside the messages, such as `tools`. Raises `BadRow`."""
        text = self._run(messages, variables)
        if not self._has_blocks:
            pieces = text.split(END)
            text = "".join(self._after_header(piece[1:]) if piece.startswith(START) else piece for piece in pieces)
        text = _only_replies(text, messages)
        if self._stop is not None:
            text = self._next_token.sub(lambda match: f"{match[1] or self._stop}{END}", text)
        if self._results_inside:
            text = STRETCH.sub(self._without_results, text)
        return re.sub(f"[{PAUSE}{RESUME}{_VALUE_START}{_VALUE_END}]", "", text)

    def _run(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        keys = {"tools": None, "documents": None, PROMPTING: False, **variables}
        try:
            return self._template.render(keys | self._tokens | {"messages": list(map(self._as_wanted, messages))})
        except Exception as error:  # a template is a program, and may fail in any way on a row
            raise BadRow("template_error", f"{type(error).__name__}: {error!s:.200}") from None

    def _as_wanted(self, message: Message) -> Message:
        """The message in the form that this template takes."""
        role, content = self._roles.get(message["role"], message["role"]), message["content"]
        if self._audio_token and not isinstance(content, str):
            content = "".join(each if isinstance(each, str) else self._audio_token for each in content)
        elif self._takes_parts or not isinstance(content, str):
            content = [_as_part(each) for each in parts_of(message)]
        elif self._results_inside and role in ("tool", "ipython") and (bare := content.strip()):
            content = content.replace(bare, f"{_VALUE_START}{bare}{_VALUE_END}")
        wanted = message | {"role": role, "content": content}
        if self._arguments_as_text and "tool_calls" in message:
            wanted["tool_calls"] = list(map(_with_text_arguments, message["tool_calls"]))
        return wanted

    def _after_header(self, turn: str) -> str:
        """The header, such as `<|im_start|>assistant\\n`, is given to a model and so has no loss."""
        if not self._results_inside:
            turn = turn.replace(RESUME, "")
        headers = (each for each in self._headers if (each in turn if each.strip() else turn.startswith(each)))
        start = next((turn.find(each) + len(each) for each in headers), 0)
        return f"{turn[:start]}{START}{turn[start:]}{END}" if _bare(turn).strip() else turn

    def _without_results(self, stretch: re.Match[str]) -> str:
        """Takes the loss from the results of tools. The token that opens the first stops the model, and keeps it."""
        text, first = stretch[1], True

        def paused(result: re.Match[str]) -> str:
            nonlocal first
            written = result[1].replace(_VALUE_START, "").replace(_VALUE_END, "")
            opening = self._added.match(written) if first else None
            first, cut = first and not written, opening.end() if opening else 0
            return f"{written[:cut]}{END}{written[cut:]}{START}"

        text = _PAUSED.sub(paused, text).replace(RESUME, "").replace(_VALUE_START, END).replace(_VALUE_END, START)
        return f"{START}{text}{END}".replace(START + END, "")

    # Trying the template on small chats

    def _writes(self, messages: list[Message], wanted: str, is_right: Callable[[str], bool] = bool) -> bool:
        try:
            text = self._run(messages, {"tools": TOOLS} if any("tool_calls" in each for each in messages) else {})
        except BadRow:
            return False
        return wanted in text and is_right(text)

    def _find_headers(self) -> list[str]:
        """What precedes a reply: the whole generation prompt, or else the part of it that every turn has."""
        chat = _chat()
        asked, prompted = (_bare(self._run(chat[:1], {PROMPTING: each})) for each in (False, True))
        prompt = prompted[len(_shared_start(asked, prompted)) :]
        stretches = STRETCH.findall(self._run(chat, {}).replace(RESUME, ""))
        before = next((each.partition("Answer1")[0] for each in stretches if "Answer1" in each), "")
        if not prompt:
            return [before]
        indent = before[: len(before) - len(before.lstrip())]
        header = _shared_start(prompt.lstrip(), before.lstrip())
        return [prompt, header] if header else [indent]

    def _find_stop(self, field: str) -> str | None:
        """None if a turn ends with a token of its own. Otherwise the token after it ends it, as in GLM's template."""
        text = self.render(_chat(), {})
        with_loss = "".join(STRETCH.findall(text))
        if "Question" in with_loss or "Answer1" not in with_loss or "Answer2" not in with_loss:
            raise BadRow("template_error", "the assistant's turns cannot be located in what it writes")
        ending, _, following = text.partition("Answer1")[2].partition(END)
        if self._added.search(ending) or _TAG.search(ending):
            return None
        stop = match[0] if (match := self._added.match(following.lstrip())) else self._tokens.get("eos_token")
        if stop is None:
            raise ConfigError(f"fields.{field}: the chat template ends a reply with no token. Name one under `eos`.")
        return stop

    def _try_tools_and_roles(self) -> None:
        question, *_, answer = _chat()
        call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "Tool1", "arguments": {"Key1": 1}}}
        result = {"role": "tool", "content": "Result1", "name": "Tool1", "tool_call_id": call["id"]}
        calling = [question, Reply(role=ASSISTANT, content="", tool_calls=[call]), result, answer]
        if not self._writes(calling, "Key1", lambda text: "{'Key1'" not in text):
            self._arguments_as_text = True
            self._arguments_as_text = self._writes(calling, "Key1", lambda text: '\\"Key1' not in text)
        self._results_inside = self._writes(
            calling, "Result1", lambda text: "Result1" in "".join(STRETCH.findall(text))
        )
        with_roles = {
            "developer": [{"role": "developer", "content": "Result1"}, question, answer],
            "ipython": [*calling[:2], result | {"role": "ipython"}, answer],
        }
        self._roles = {
            role: _USUAL_ROLES[role] for role, chat in with_roles.items() if not self._writes(chat, "Result1")
        }

    def _try_audio(self, token: str, added_tokens: Collection[str]) -> bool:
        """Whether a clip leaves a marker in the text."""
        question, *rest = _chat()
        markers = len(self._added.findall(self._run(_chat(), {})))
        heard = [question | {"content": [AudioPart(None), question["content"]]}, *rest]
        if self._writes(
            heard, "Question1", lambda text: "'type'" not in text and len(self._added.findall(text)) > markers
        ):
            return True
        self._audio_token = token if token in added_tokens and not self._takes_parts else None
        return self._audio_token is not None


def _bare(text: str) -> str:
    return _ANY_MARK.sub("", text)


def _only_replies(text: str, messages: list[Message]) -> str:
    """All of the assistant's turns are marked at first, also those of a prompt."""
    wanted = [isinstance(each, Reply) for each in messages if each["role"] == ASSISTANT]
    if all(wanted):
        return text
    if not any(wanted):
        return text.replace(START, "").replace(END, "")
    if text.count(START) != len(wanted):
        raise BadRow("template_error", "the template does not mark each of the assistant's turns once")
    keep = iter(wanted)
    return STRETCH.sub(lambda stretch: stretch[0] if next(keep) else stretch[1], text)


def _as_part(part: str | AudioPart) -> dict[str, str]:
    return {"type": "audio", "audio": ""} if isinstance(part, AudioPart) else {"type": "text", "text": part}


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _chat() -> list[Message]:
    return [
        {"role": "user", "content": "Question1"},
        Reply(role=ASSISTANT, content="Answer1"),
        {"role": "user", "content": "Question2"},
        Reply(role=ASSISTANT, content="Answer2"),
    ]


def _shared_start(one: str, other: str) -> str:
    """Without the part of a tag in which they begin to differ, as `<think>` and `</think>` do."""
    length = next((place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), None)
    return min(one, other, key=len) if length is None else re.sub(r"<[^<>\s]*$", "", one[:length])
