"""Puts the columns of one row together into a chat, or into a prompt and its completion."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa

from converters.fields.chat.messages import (
    ASSISTANT,
    AudioPart,
    Message,
    Reply,
    is_chat,
    messages_of,
    parsed,
    parts_of,
    text_of,
)
from converters.reading import roles
from converters.reading.rows import BadRow, Column, cells

if TYPE_CHECKING:
    from converters.fields.chat.spec import ChatSpec

SYSTEM, HISTORY, INPUT = "system", "history", "input"
PROMPT_COLUMNS = {SYSTEM: (SYSTEM, "system_prompt", "system_message"), HISTORY: (HISTORY,), INPUT: (INPUT, "context")}
"""The names of the columns that a row may lack: a system prompt, and Alpaca's earlier rounds and further input."""
_PLACEHOLDER = re.compile("(<audio>)")


class Completion(NamedTuple):
    """A prompt and its completion as plain text, for which no template is used."""

    prompt: str
    completion: str


@functools.cache
def role_of(column: str) -> str | None:
    """Which of the `PROMPT_COLUMNS` this is, if any."""
    return next((role for role, names in PROMPT_COLUMNS.items() if roles.find(names, [column.split(".")[-1]])), None)


def conversation(
    name: str, spec: "ChatSpec", values: Mapping[str, Any], reply: str, other: str | None
) -> list[Message] | Completion | None:
    """A list of messages, a `Completion`, or None if the row has a null.

    `reply` is the column with the loss, and `other` that of the other half of a pair. Raises `BadRow`.
    """
    given = {column: values[column] for column in spec.columns(name)[:-1]}
    prompts = {column: value for column, value in given.items() if value or not role_of(column)}
    last = values[reply]
    if last is None or any(value is None for value in prompts.values()):
        return None
    rival = values[other] if other else None
    if not spec.uses_template(name) and _are_plain(prompts, last) and not (other and is_chat(last)):
        if spec.prompt_only:
            return Completion("".join([*prompts.values(), last]), "")
        if prompts:
            return Completion("".join(prompts.values()), last)
        if isinstance(rival, str):
            return _split_where_they_part(last, rival)
    before = _prompt_messages(prompts)
    has_role = bool(before) or spec.prompt_only
    messages = _as_messages(last, "user" if spec.prompt_only else ASSISTANT) if has_role else messages_of(last)
    shared = 0 if rival is None else _common_start(messages, _as_messages(rival, ASSISTANT))
    # Many sets repeat their `system` in the messages, and the `prompt` of a pair in both of its conversations.
    repeated = list(map(_bare, messages[: shared or int(bool(messages) and messages[0]["role"] == SYSTEM)]))
    before = [each for each in before if _bare(each) not in repeated]
    if rival is not None:
        _require_one_prompt(before, messages, shared)
    messages = [*before, *map(dict, messages[:shared]), *messages[shared:]]  # as plain dicts, they have no loss
    if spec.audios and values[spec.audios] is not None:
        messages = _with_clips(messages, _listed(values[spec.audios]))
    return _as_prompt(messages) if spec.prompt_only else messages


def _bare(message: Message) -> tuple[str, str]:
    return message["role"], text_of(message).strip()


def _require_one_prompt(before: list[Message], messages: list[Message], shared: int) -> None:
    """Rejects a pair whose halves answer different questions. They have their first `shared` messages in common."""
    if messages[shared:] and messages[shared]["role"] != ASSISTANT:
        raise BadRow("different_prompts", f"the halves of the pair differ in message {shared + 1}, which is no reply")
    if shared and before and before[-1]["role"] == "user" and messages[0]["role"] != ASSISTANT:
        raise BadRow("different_prompts", "its conversations have a prompt of their own. Leave the other out of `from`")


def column_cells(column: Column) -> list[Any]:
    """Arrow gives every struct the keys of all the others, with nulls, which a template would write out."""
    values = cells(column)
    is_nested = isinstance(column, pa.Array) and str(column.type).count("struct") > 1
    return list(map(_without_nulls, values)) if is_nested else values


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _are_plain(prompts: Mapping[str, Any], last: Any) -> bool:
    """A completion that happens to be JSON of messages is plain text, unless its prompt is messages."""
    texts = [*prompts.values()] or [last]
    return isinstance(last, str) and all(isinstance(each, str) and not is_chat(each) for each in texts)


def _split_where_they_part(text: str, rival: str) -> Completion:
    """The prompt is the common start, without a space at its end."""
    prompt = text[: _common_start(text, rival)].removesuffix(" ")
    return Completion(prompt, text[len(prompt) :])


def _common_start(one: Sequence[Any], other: Sequence[Any]) -> int:
    return next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def _as_messages(value: Any, role: str) -> list[Message]:
    return messages_of([{"role": role, "content": value}] if isinstance(value, str) and not is_chat(value) else value)


def _prompt_messages(prompts: Mapping[str, Any]) -> list[Message]:
    """The messages of a prompt's columns, none of which has loss."""
    messages: list[Message] = []
    for column, value in prompts.items():
        role = role_of(column)
        if role == HISTORY and not is_chat(value):
            messages += _earlier_rounds(parsed(value))
        elif role == INPUT and isinstance(value, str) and messages and messages[-1]["role"] == "user":
            messages[-1]["content"] = "\n".join(filter(None, [messages[-1]["content"], value]))
        else:
            messages += map(dict, _as_messages(value, SYSTEM if role == SYSTEM else "user"))
    return messages


def _earlier_rounds(rounds: Any) -> list[Message]:
    if not isinstance(rounds, list) or not all(isinstance(each, list) and len(each) == 2 for each in rounds):
        raise BadRow("wrong_type", f"expected a history of [question, answer] pairs, found {rounds!r:.80}")
    given = [
        {"role": role, "content": text} for each in rounds for role, text in zip(("user", ASSISTANT), each, strict=True)
    ]
    return list(map(dict, messages_of(given)))


def _as_prompt(messages: list[Message]) -> list[Message]:
    if not messages or messages[-1]["role"] == ASSISTANT:
        raise BadRow(
            "wrong_type", "expected a prompt, which is not empty and does not end with the assistant's message"
        )
    return [dict(each) if isinstance(each, Reply) else each for each in messages]


def _listed(clips: Any) -> list[Any]:
    """A column may hold one clip or several, and raw text holds them as JSON."""
    clips = parsed(clips) if isinstance(clips, str) and clips.startswith(("[", "{")) else clips
    return clips if isinstance(clips, list) else [clips]


def _with_clips(messages: list[Message], clips: list[Any]) -> list[Message]:
    """Puts each clip of the list beside a chat in the place of the next `<audio>`, or of an audio part without one."""
    left = list(reversed(clips))
    count, places, filled = len(left), 0, []
    for message in messages:
        parts: list[str | AudioPart] = []
        for part in parts_of(message):
            for piece in filter(None, _PLACEHOLDER.split(part)) if isinstance(part, str) else [part]:
                is_place = piece.cell is None if isinstance(piece, AudioPart) else piece == "<audio>"
                places += is_place
                parts.append(AudioPart(left.pop() if left else None) if is_place else piece)
        filled.append(type(message)(message, content=parts) if AudioPart in map(type, parts) else message)
    if places != count:
        remedy = "Write <audio> where each goes, or go without them by setting the field's `audios` to null"
        raise BadRow(
            "wrong_clips", f"its messages have {places} places for audio, and it lists {count} clips. {remedy}"
        )
    return filled
