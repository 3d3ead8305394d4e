"""Infers the fields of columns that hold a conversation: chats, preference pairs, prompts and timed words."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

from converters.fields.chat.conversation import HISTORY, INPUT, SYSTEM
from converters.fields.chat.messages import ASSISTANT, is_chat, messages_of, parts_of
from converters.fields.spec import Keys
from converters.fields.timed_words import readable_words
from converters.reading import roles
from converters.reading.rows import BadRow
from converters.recipes.sample import Sample

_CHATS = ("messages", "conversations", "conversation", "chat")
_OPTIONS = "chat_template_kwargs"
_PAIR = ("chosen", "rejected")


def chat_fields(sample: Sample) -> dict[str, Keys]:
    """The field `text` for chats or prompts, or `chosen` and `rejected` for pairs. Empty if the rows are neither."""
    names = {column.removeprefix("json."): column for column in sample.columns}
    names |= {name: column.removesuffix(".value") for name in _PAIR if (column := names.get(f"{name}.value"))}
    chats = [name for name, column in names.items() if any(map(is_chat, sample.values(column)[:8]))]
    names |= {"audio": "audio"} if names.keys() & {"audio.bytes", "audio.array"} else {}
    has_places = any(_has_place(cell) for name in chats for cell in sample.values(names[name])[:32])
    beside = {
        "tools": roles.find(["tools", "functions"], names),
        "audios": roles.find(["audios", "audio"] if has_places else ["audios"], names),
    }
    common = {"kind": "chat"} | {key: names[name] for key, name in beside.items() if name}
    common |= {"template_options": _OPTIONS} if any(name.partition(".")[0] == _OPTIONS for name in names) else {}

    def field(*wanted: str | None, **keys: object) -> Keys:
        columns = [names[name] for name in (SYSTEM, *wanted) if name in names]
        return common | {"from": columns if len(columns) > 1 else columns[0], **keys}

    messages, prompt = roles.find(_CHATS, chats), roles.find(["prompt"], names)
    if _is_pair(sample, names, chats):
        prompts = _prompt_of_pair(names, chats, messages, prompt)
        keys = {"as_messages": True} if "instruction" in prompts else {}
        return {one: field(*prompts, one, versus=names[other], **keys) for one, other in (_PAIR, _PAIR[::-1])}
    if messages:
        return {"text": field(messages, **({} if _has_replies(sample, names[messages]) else {"prompt_only": True}))}
    if "text" in names or "input_ids" in names:
        return {}
    if prompt and (completion := roles.find(["completion", "response"], names)):
        return {"text": field(prompt, completion)}
    if "instruction" in names and (output := roles.find(["output", "response"], names)):
        return {"text": field(HISTORY, "instruction", INPUT, output, as_messages=True)}
    if prompt and (prompt in chats or not roles.find(roles.TEXT, names)):
        return {"text": field(prompt, prompt_only=True)}
    return {}


def _is_pair(sample: Sample, names: Mapping[str, str], chats: list[str]) -> bool:
    def holds_replies(name: str) -> bool:
        return (
            name in chats or f"{name}.value" in names or any(type(each) is str for each in sample.values(names[name]))
        )

    return all(name in names and holds_replies(name) for name in _PAIR)


def _prompt_of_pair(names: Mapping[str, str], chats: list[str], messages: str | None, prompt: str | None) -> list[str]:
    if prompt:
        return [prompt]
    if "chosen" in chats:
        return []  # both halves are whole conversations, and `messages` is a copy of the chosen one
    if "instruction" in names:
        return [HISTORY, "instruction", INPUT]
    return [name for name in [messages or roles.find(["question", INPUT], names)] if name]


def _has_place(cell: Any) -> bool:
    """Whether a chat says where a clip goes that lies beside it."""
    with contextlib.suppress(BadRow):
        parts = [part for message in messages_of(cell) for part in parts_of(message)]
        return any("<audio>" in part if isinstance(part, str) else part.cell is None for part in parts)
    return False


def picture_columns(sample: Sample) -> list[str]:
    """The columns of images or videos that chats refer to, by `<image>` or `<video>`."""
    columns = [column for column in sample.columns if re.fullmatch(r"(image|video)s?(\.\w+)?", column)]
    cells = (cell for column in sample.columns for cell in sample.values(column)[:32] if columns and is_chat(cell))
    return columns if any(re.search("<(image|video)>", str(cell)) for cell in cells) else []


def _has_replies(sample: Sample, column: str) -> bool:
    for cell in sample.values(column):
        with contextlib.suppress(BadRow):
            if any(message["role"] == ASSISTANT for message in messages_of(cell)):
                return True
    return False


def words_column(sample: Sample) -> str | None:
    names = {column.rpartition(".")[2]: column for column in sample.columns}
    name = roles.find(roles.WORDS, names)
    return names[name] if name and readable_words(sample.values(names[name])[:32]) else None


def is_call(column: str, sample: Sample) -> bool:
    """Whether the words are those of a recording with a speaker on each of two channels."""
    first = next((cell[0] for cell in sample.values(column) if isinstance(cell, list) and cell), None)
    is_moshis = isinstance(first, list) and len(first) == 3
    return is_moshis or (isinstance(first, dict) and first.get("channel") is not None)
