"""Brings a row's messages into the form that chat templates take, however the source spells them."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from converters.fields.scalars import shown, texts
from converters.formats.members import load_json
from converters.reading.rows import BadRow, Rows
from converters.reading.times import TimeColumns, is_time

Message = dict[str, Any]
"""Its `content` is text or, if it holds audio, a list of text and `AudioPart`."""

ASSISTANT = "assistant"
_ROLES = {
    **{role: role for role in ("system", "developer", "user", ASSISTANT, "tool", "ipython")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call", "tool_call"), ASSISTANT),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
REASONING = ("reasoning_content", "thinking", "reasoning")
"""The keys under which templates look for a reply's reasoning."""
_LOSS_FLAGS = (
    *("weight", "loss_weight", "loss_scale", "loss", "loss_mask", "step_loss_mask"),
    *("train", "training", "trainable"),
)
_TEXT_PARTS = (None, "text", "input_text", "output_text")
_AUDIO_PARTS = ("audio", "audio_url", "input_audio")
_WRITTEN_CHAT = re.compile(
    r"""(?s)\s*\[\s*\{(?=.*?["'](role|from)["']\s*:)(?=.*?["'](content|value)["']\s*:)""",
)


class Reply(dict[str, Any]):
    """A message whose tokens have loss."""


@dataclasses.dataclass(frozen=True)
class AudioPart:
    """A clip in a message's content. Messages are compared without their clips' samples."""

    cell: Any = dataclasses.field(compare=False)
    """Its path, its bytes or its samples, as the source has them."""
    times: tuple[float, float | None] = (0.0, None)
    """The offset and the duration of the stretch of that audio which the message means."""


def is_chat(cell: object) -> bool:
    """Whether this is a list of messages, with `role` and `content` or with ShareGPT's `from` and `value`.

    Text counts if it begins like such a list, so that broken JSON is rejected and never tokenised as it stands.
    """
    if isinstance(cell, str):
        return _WRITTEN_CHAT.match(cell) is not None
    first = cell[0] if isinstance(cell, list) and cell else None
    return isinstance(first, Mapping) and (first.keys() >= {"role", "content"} or first.keys() >= {"from", "value"})


def parsed(cell: Any) -> Any:
    """Tables often hold messages and tools as JSON text."""
    return load_json(cell.encode(errors="replace")) if isinstance(cell, str) else cell


def as_text(column: list[Any], rows: Rows) -> pa.Array:
    """The raw text that a dataset keeps beside the tokens: strings as they are, and all else as JSON without audio."""

    def other(value: Any) -> str | None:
        return None if isinstance(value, bytes) or hasattr(value, "shape") else str(value)

    def written(cell: Any) -> str | None:
        cell = [cell] if is_chat([cell]) else cell  # as text, only a list passes for messages
        return cell if cell is None or isinstance(cell, str) else json.dumps(cell, ensure_ascii=False, default=other)

    values = [None if row in rows.rejected else written(cell) for row, cell in enumerate(column)]
    return texts(values, rows, "raw text", "text_encoding_error")


def messages_of(cell: Any) -> list[Message]:
    """The assistant's messages are `Reply`s, unless a flag says that they have no loss. Raises `BadRow`."""
    cell = parsed(cell)
    cell = [cell] if isinstance(cell, Mapping) else cell
    if not isinstance(cell, list) or not all(isinstance(each, Mapping) for each in cell):
        raise BadRow("wrong_type", f"expected a list of messages, found {shown(cell)}")
    messages: list[Message] = []
    was_clip = False
    for given in cell:
        message, is_clip = _message(given), given.get("type") in _AUDIO_PARTS
        # NeMo writes a turn's text and each of its clips as messages of their own.
        if messages and (is_clip or was_clip) and messages[-1]["role"] == message["role"]:
            messages[-1]["content"] = [*parts_of(messages[-1]), *parts_of(message)]
        else:
            messages.append(message)
        was_clip = is_clip
    return messages


def parts_of(message: Message) -> list[str | AudioPart]:
    content = message["content"]
    return content if isinstance(content, list) else [content]


def text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(each for each in content if isinstance(each, str))


def tools_of(cell: Any, column: str) -> Any:
    """The schemas of the tools, or None if there are none. OpenAI's older files list bare `functions`."""
    tools = (parsed(cell) if cell else None) or None
    if isinstance(tools, list) and column.rpartition(".")[2] == "functions":
        return [{"type": "function", "function": each} for each in tools]
    return tools


def options_of(cell: Any) -> dict[str, Any]:
    """A row's own variables for the template."""
    options = parsed(cell or {})
    if not isinstance(options, Mapping):
        raise BadRow("wrong_type", f"expected a mapping of the template's options, found {shown(options)}")
    return {key: value for key, value in options.items() if value is not None}


def _message(given: Mapping[str, Any]) -> Message:
    message = {key: value for key, value in given.items() if value is not None}
    spelled = message.pop("from", None) if "role" not in message else message["role"]
    role = _ROLES.get(spelled.lower()) if isinstance(spelled, str) else None
    if role is None:
        # Most templates would drop such a message in silence.
        raise BadRow("unknown_role", f"expected system, user, assistant or tool, found {shown(spelled)}")
    content = message["content"] if "content" in message else message.pop("value", None)
    message["role"] = role
    if message.keys() <= {"role", "content"} and type(content) is str and spelled not in ("function_call", "tool_call"):
        message["content"] = content
        return Reply(message) if role == ASSISTANT else message
    flags = _loss_flags(message)
    calls = [*_calls(message.pop("tool_calls", [])), *_calls(message.pop("function_call", []))]
    reasoning = [message[key] for key in REASONING if message.get(key)][:1]
    if spelled in ("function_call", "tool_call"):
        calls, content = calls + _calls(content), ""
    if content is None and not calls:
        raise BadRow("null_value", f"a message of the {role} has no content")
    if (kind := message.pop("type", None)) not in (*_TEXT_PARTS, "message"):
        content = {key: message.pop(key) for key in list(message) if is_time(key)} | {"type": kind, "value": content}
    parts: list[str | AudioPart] = []
    for part in [] if content is None else content if isinstance(content, list) else [content]:
        kind, value = _part(part)
        flags |= _loss_flags(part) if isinstance(part, Mapping) else set()
        if kind == "tool_call":
            calls += _calls(value)
        else:
            (reasoning if kind in REASONING else parts).append(value)
    message["content"] = parts if AudioPart in map(type, parts) else "".join(map(str, parts))
    message |= {"tool_calls": calls} if calls else {}
    message |= dict.fromkeys(REASONING, "".join(map(str, reasoning))) if reasoning else {}
    return Reply(message) if _has_loss(role, flags) else message


def _part(part: Any) -> tuple[Any, Any]:
    """The type and the value of one part of a content."""
    kind, value = None, part
    if isinstance(part, Mapping):
        kind = part.get("type") or next((key for key in _AUDIO_PARTS if key in part), None)
        keys = (*_AUDIO_PARTS, "path", "url", "value") if kind in _AUDIO_PARTS else ("text", "value", "content", kind)
        value = next((part[key] for key in keys if part.get(key) is not None), None)
    if kind in _AUDIO_PARTS:
        columns = TimeColumns.among([part])
        return kind, AudioPart(value, columns.times_of(part)) if columns.is_segment(part) else AudioPart(value)
    if kind == "tool_call" or (kind in (*_TEXT_PARTS, *REASONING) and isinstance(value, str)):
        return kind, value
    raise BadRow("wrong_type", f"expected text, reasoning, a tool call or audio in a message, found {part!r:.80}")


def _calls(given: Any) -> list[dict[str, Any]]:
    """Each as `{type, function: {name, arguments}}`. OpenAI's files hold the arguments as JSON text."""
    given, calls = parsed(given or []), []
    for call in given if isinstance(given, list) else [given]:
        if not isinstance(call, Mapping) or not isinstance(function := call.get("function", call), Mapping):
            raise BadRow("wrong_type", f"expected a tool call with a name and arguments, found {call!r:.80}")
        arguments = {"arguments": parsed(function.get("arguments") or {})}
        outer = call if "function" in call else {"type": "function"} | ({"id": call["id"]} if "id" in call else {})
        calls.append({**outer, "function": {**function, **arguments}})
    return calls


def _loss_flags(given: Mapping[str, Any]) -> set[bool]:
    """What the flags of a message, or of one of its parts, say of its loss. Trainers spell them in many ways."""
    if given.get("train_detail"):
        raise BadRow("bad_loss_flag", "train_detail gives loss to stretches of a message, which can have all or none")
    if given.get("mask") is not None:
        raise BadRow("bad_loss_flag", "a message's mask can mean loss or none. Write it as train: true or false")
    flags = set() if given.get("masked") is None else {not given["masked"]}
    for key in _LOSS_FLAGS:
        if given.get(key) not in (None, 0, 1):
            raise BadRow(
                "bad_loss_flag", f"expected a message's {key} to be 0, 1, false or true, found {shown(given[key])}"
            )
        flags |= set() if given.get(key) is None else {bool(given[key])}
    return flags


def _has_loss(role: str, flags: set[bool]) -> bool:
    if len(flags) > 1:
        raise BadRow(
            "bad_loss_flag", "some parts of a message are flagged for loss and some not; it can have all or none"
        )
    if True in flags and role != ASSISTANT:
        raise BadRow(
            "bad_loss_flag", f"a message of the {role} is flagged for loss, which only the assistant's can have"
        )
    return role == ASSISTANT and False not in flags
