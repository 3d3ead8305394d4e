"""Infers the fields of columns that hold a conversation: chats, preference pairs, prompts and timed words."""

import contextlib
import re
from collections.abc import Iterable, Iterator

from converters.fields.chat.conversation import HISTORY, INPUT, PROMPT_COLUMNS, SYSTEM, column_cells, role_of
from converters.fields.chat.messages import ASSISTANT, AudioPart, Message, is_chat, messages_of, parts_of
from converters.fields.chat.spec import all_text
from converters.fields.spec import Keys
from converters.fields.timed_words import readable_words
from converters.reading import roles
from converters.reading.rows import BadRow
from converters.recipes.sample import Sample

_CHATS = ("messages", "conversations", "conversation", "chat")
_OPTIONS = "chat_template_kwargs"
_REPLIES = ("completion", "response", "output")
_PAIRS = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("preferred_output", "non_preferred_output"),
)
_PROBED_ROWS = 32


def chat_fields(sample: Sample) -> dict[str, Keys]:
    """The field `text` for chats or prompts, or `chosen` and `rejected` for pairs. Empty if the rows are neither."""
    # ShareGPT's pairs hold a message in a struct, and OpenAI's have their prompt and tools under `input`.
    columns = [
        re.sub(r"(?<=chosen|jected)\.(value|content)$|(?<=^audio)\.(bytes|array)$", "", each) for each in sample.columns
    ]
    names = {re.sub(r"^(json|input)\.", "", column): column for column in columns}

    def find(*wanted: str, among: Iterable[str] = names) -> str | None:
        return names.get(roles.find(wanted, among) or "")

    chats = [name for name, column in names.items() if any(map(is_chat, sample.values(column)[:8]))]
    messages, prompt, instruction = find(*_CHATS, among=chats), find("prompt"), find("instruction")
    system, history, further = (find(*PROMPT_COLUMNS[role]) for role in (SYSTEM, HISTORY, INPUT))
    reply, alpaca = find(*_REPLIES), [history, instruction, further]
    options = _OPTIONS if any(name.partition(".")[0] == _OPTIONS for name in names) else None
    audios = find("audios") or (None if _has_own_clips(sample, [names[name] for name in chats]) else find("audio"))
    common = {"kind": "chat", "tools": find("tools", "functions"), "audios": audios, "template_options": options}

    def field(*wanted: str | None, **keys: object) -> Keys:
        read = list(filter(None, (system, *wanted)))
        return {key: value for key, value in (common | {"from": read if read[1:] else read[0]} | keys).items() if value}

    for chosen, rejected in (map(find, pair) for pair in _PAIRS):
        if chosen and rejected and _holds_replies(sample, chosen) and _holds_replies(sample, rejected):
            if prompt:
                prompts = [history, prompt]
            elif _roles_at(sample, chosen, 0) - {ASSISTANT}:
                prompts = []  # both halves are whole conversations, and `messages` is a copy of the chosen one
            else:
                prompts = alpaca if instruction else [messages or find("question", INPUT)]
            halves = {"chosen": (chosen, rejected), "rejected": (rejected, chosen)}
            return {
                name: field(*prompts, own, versus=other, as_messages=prompts is alpaca)
                for name, (own, other) in halves.items()
            }
    if messages and _roles_at(sample, messages, -1) - {"user", SYSTEM}:
        return {"text": field(messages)}
    if messages:
        return {"text": field(messages, reply, prompt_only=not reply)}
    if "text" in names or "input_ids" in names:
        return {}
    if len(chats) == 1 and not (prompt or instruction):
        return {"text": field(names[chats[0]], prompt_only=ASSISTANT not in _roles_at(sample, names[chats[0]], -1))}
    if prompt and reply:
        return {"text": field(history, prompt, reply)}
    if instruction and reply:
        return {"text": field(*alpaca, reply, as_messages=True)}
    if prompt and (find("prompt", among=chats) or not find(*roles.TEXT)):
        return {"text": field(history, prompt, prompt_only=True)}
    return {}


def _holds_replies(sample: Sample, column: str) -> bool:
    values = sample.values(column)
    return column not in sample.columns or any(type(each) is str or is_chat(each) for each in values)


def _readable_chats(sample: Sample, column: str) -> Iterator[list[Message]]:
    for cell in filter(is_chat, sample.values(column)):
        with contextlib.suppress(BadRow):
            yield messages_of(cell)


def _roles_at(sample: Sample, column: str, place: int) -> set[str]:
    """The roles that the column's chats have at this place."""
    return {chat[place]["role"] for chat in _readable_chats(sample, column) if chat}


def _has_own_clips(sample: Sample, columns: list[str]) -> bool:
    """Whether the messages of these chats hold their audio, so that a column of audio beside them is only a copy."""
    messages = (message for column in columns for chat in _readable_chats(sample, column) for message in chat)
    return any(isinstance(part, AudioPart) and part.cell is not None for each in messages for part in parts_of(each))


def unused_prompt_columns(sample: Sample, used: list[str]) -> list[str]:
    """The columns such as `context` whose text is in none of the `used` ones, so that a chat would lack it."""
    rows = sample.batches[0].slice(0, _PROBED_ROWS)

    def texts(column: str) -> list[str]:
        return [all_text(cell).strip() for cell in column_cells(rows.column(column))]

    whole = list(map("".join, zip(*map(texts, used), strict=True)))
    others = (column for column in sample.columns if role_of(column) and column.count(".") == 0 and column not in used)
    return [column for column in others if not all(map(str.__contains__, whole, texts(column)))]


def picture_columns(sample: Sample) -> list[str]:
    """The columns of images or videos that chats refer to, by `<image>` or `<video>`."""
    columns = [column for column in sample.columns if re.fullmatch(r"(image|video)s?(\.\w+)?", column)]
    cells = (cell for column in sample.columns for cell in sample.values(column)[:_PROBED_ROWS] if columns)
    return columns if any(re.search("<(image|video)>", str(cell)) for cell in cells if is_chat(cell)) else []


def words_column(sample: Sample) -> str | None:
    names = {column.rpartition(".")[2]: column for column in sample.columns}
    name = roles.find(roles.WORDS, names)
    return names[name] if name and readable_words(sample.values(names[name])[:32]) else None


def is_call(column: str, sample: Sample) -> bool:
    """Whether the words are those of a recording with a speaker on each of two channels."""
    first = next((cell[0] for cell in sample.values(column) if isinstance(cell, list) and cell), None)
    is_moshis = isinstance(first, list) and len(first) == 3
    return is_moshis or (isinstance(first, dict) and first.get("channel") is not None)
