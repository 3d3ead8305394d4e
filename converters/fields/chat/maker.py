"""A chat field: each row is rendered and tokenised as one string, and its replies' tokens get loss."""

import functools
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer

from converters.config import FieldSpec
from converters.fields import masks
from converters.fields.chat.messages import END, START, Reply, as_text, is_chat, messages_of, parsed
from converters.fields.chat.settings import ChatSettings
from converters.fields.tokenizing import Encoder
from converters.reading.rows import BadRow, Rows, cells
from jaxdata.errors import ConfigError, suggest
from jaxdata.store.format.examples import Ragged

if TYPE_CHECKING:
    from converters.fields.chat.template import ChatTemplate

SYSTEM = "system"
"""A column of this name under `from` holds a system prompt."""

_GUARD = "\ud802"
"""Put inside a special token that a message spells, so that only the template's own become tokens."""
_SURROGATE = re.compile("[\ud800-\udfff]")
_MAX_DEPTH = 64


class _Border(NamedTuple):
    """Where a reply starts or ends. It is found among the tokens from the special token before it."""

    specials: int
    """How many special tokens precede it."""
    since: str
    """The text from the last of those, or from the start, up to the border."""


class _Chat(NamedTuple):
    text: str
    """With the encoder's marks in place of special tokens."""
    specials: int
    borders: list[_Border]
    """A start and an end for each reply."""


def optional_columns(name: str, spec: FieldSpec) -> list[str]:
    """The columns of a chat field that a row may lack."""
    if spec.kind != "chat":
        return []
    return [column for column in (spec.tools, SYSTEM) if column and column in (spec.tools, *spec.columns(name)[:-1])]


class ChatMaker:
    def __init__(
        self, name: str, spec: FieldSpec, settings: ChatSettings, encoder: Encoder, tokenizer: Tokenizer
    ) -> None:
        self._spelling = tokenizer.id_to_token
        self._name, self._spec, self._encoder, self._settings = name, spec, encoder, settings
        self._specials = {token: number for token, number in encoder.specials.items() if number != encoder.unknown}
        if unknown := set(spec.allow_special).difference(self._specials):
            token = min(unknown)
            raise ConfigError(
                f"fields.{name}.allow_special: {token!r} is no special token. {suggest(token, self._specials)}"
            )
        spellings = {number: token for token, number in self._specials.items()}
        self._opening = "".join(spellings.get(each, "") for each in settings.prefix)
        self._eos = spellings.get(-1 if settings.eos is None else settings.eos)
        self._pieces = re.compile(f"({_any_of([*self._specials, START, END])})")
        self._spelled = re.compile(_any_of([token for token in self._specials if token not in spec.allow_special]))
        self._template = functools.cache(self._compile)

    def _compile(self, for_tools: bool) -> "ChatTemplate":
        from converters.fields.chat.template import ChatTemplate  # only workers with chats wait for Jinja to load

        templates = self._settings.templates
        source = (for_tools and templates.get("tool_use")) or templates.get("default")
        if not source:
            raise ConfigError(
                f"fields.{self._name}: the tokenizer {self._spec.tokenizer} has no chat template. Name that of an "
                f"instruction-tuned model, or give a template's file: fields.{self._name}.chat_template=FILE."
            )
        return ChatTemplate(source, self._settings.tokens, self._name)

    def __call__(self, rows: Rows) -> Ragged:
        names = [*self._spec.columns(self._name), *filter(None, [self._spec.tools])]
        columns = {name: _cells(rows.column(name)) for name in names}
        chats: list[_Chat | None] = []
        for row in range(len(rows)):
            try:
                chats.append(None if row in rows.rejected else self._chat({name: columns[name][row] for name in names}))
            except BadRow as fault:
                rows.reject(row, fault.reason, f"{self._name}: {fault.detail}")
                chats.append(None)
        tokens = self._encoder.encode([chat and chat.text for chat in chats], rows, self._name, "int32")
        present = np.array([chat is not None for chat in chats], bool)
        values = masks.with_loss(tokens.values, self._loss(chats, tokens, rows))
        raw_text = pa.table({name: as_text(column, rows) for name, column in columns.items()})
        return Ragged(values, tokens.lengths, present, raw_text=raw_text)

    def _chat(self, values: dict[str, Any]) -> _Chat | None:
        tools = values.pop(self._spec.tools, None) if self._spec.tools else None
        system = values.pop(SYSTEM, None) if len(values) > 1 else None
        if any(value is None for value in values.values()):
            if self._spec.optional:
                return None
            raise BadRow("null_value", f"{' or '.join(values)} is null or absent; `optional: true` admits that")
        *prompts, last = values.values()
        # A completion that happens to be JSON of messages is plain text, unless its prompt is messages.
        if prompts and isinstance(last, str) and all(isinstance(each, str) and not is_chat(each) for each in prompts):
            return self._split(self._plain("".join(prompts), last), ends_turns=True)
        messages = [{"role": SYSTEM, "content": system}] if system else []
        for prompt in prompts:
            messages += messages_of(_as_messages(prompt, "user"), with_loss=False)
        messages += messages_of(_as_messages(last, "assistant") if prompts else last, with_loss=True)
        if Reply not in map(type, messages):
            raise BadRow("no_loss", "it has no message of the assistant")
        tools = self._guarded(parsed(tools)) if tools else None
        template = self._template(tools is not None)
        return self._split(template.render([self._guarded(each) for each in messages], tools), template.ends_turns)

    def _plain(self, prompt: str, completion: str) -> str:
        if self._eos is None:
            raise ConfigError(f"fields.{self._name}: a completion ends with the end token. Name it under `eos`.")
        completion = self._guarded(completion).removesuffix(self._eos)
        return f"{self._opening}{self._guarded(prompt)}{START}{completion}{self._eos}{END}"

    def _guarded(self, value: Any, depth: int = _MAX_DEPTH) -> Any:
        if isinstance(value, str):
            if not value.isascii() and _SURROGATE.search(value):
                raise BadRow("text_encoding_error", "a message is not valid Unicode")
            return self._spelled.sub(_with_guard, value)
        if not depth:
            raise BadRow("wrong_type", f"a message may nest {_MAX_DEPTH} levels at most")
        if isinstance(value, Mapping):
            guarded = {self._guarded(key): self._guarded(each, depth - 1) for key, each in value.items()}
            return Reply(guarded) if type(value) is Reply else guarded
        return [self._guarded(each, depth - 1) for each in value] if isinstance(value, list) else value

    def _split(self, rendered: str, ends_turns: bool) -> _Chat:
        """Without `ends_turns`, a reply takes in the special token that follows it."""
        done: list[str] = []
        borders: list[_Border] = []
        since, specials, just_ended = "", 0, False
        for piece in self._pieces.split(rendered):
            if piece in (START, END):
                borders.append(_Border(specials, since))
                just_ended = piece == END
            elif piece in self._specials:
                done.append(since)
                since, specials = self._encoder.mark(piece, self._specials[piece]), specials + 1
                if just_ended and not ends_turns:
                    borders[-1] = _Border(specials, since)
                just_ended = False
            elif piece:
                since += piece.replace(_GUARD, "")
                just_ended = just_ended and piece.isspace()
        if not borders or len(borders) % 2:
            raise BadRow("template_error", "the assistant's turns cannot be located in what the template wrote")
        return _Chat("".join([*done, since]), specials, borders)

    def _loss(self, chats: list[_Chat | None], tokens: Ragged, rows: Rows) -> np.ndarray:
        """A token has loss if any of its characters belongs to a reply."""
        ids, ends = tokens.values, np.cumsum(tokens.lengths).tolist()
        is_special = np.isin(ids, list(self._specials.values()))
        special_places = np.flatnonzero(is_special).tolist()
        specials_before = np.append(0, np.cumsum(is_special))
        leads = self._tokens_of({border.since for chat in chats if chat for border in chat.borders})
        loss = np.zeros(len(ids), bool)
        for row, chat in enumerate(chats):
            if chat is None or row in rows.rejected:
                continue
            first, end = ends[row - 1] if row else 0, ends[row]
            earlier = int(specials_before[first])
            if specials_before[end] - earlier != chat.specials:
                rows.reject(row, "text_encoding_error", f"{self._name}: the tokenizer made a special token of its text")
                continue
            places = []
            for number, border in enumerate(chat.borders):
                anchor = special_places[earlier + border.specials - 1] if border.specials else first
                before, crossed = self._tokens_before(leads[border.since], ids[anchor:end])
                is_end = number % 2 == 1
                places.append(anchor + before + (is_end and crossed))
            for start, stop in zip(places[::2], places[1::2], strict=True):
                loss[start:stop] = True
        return loss

    def _tokens_before(self, lead: list[int], ids: np.ndarray) -> tuple[int, bool]:
        """How many of `ids` lie before a border, and whether the next one lies across it.

        `lead` is the text up to the border, tokenised alone. Its last tokens may merge with what follows.
        """
        if ids[: len(lead)].tolist() == lead:
            return len(lead), False
        left = sum(len(self._spelling(each) or "") for each in lead)
        for count, each in enumerate(ids):
            if (size := len(self._spelling(each) or "")) > left:
                return count, left > 0
            left -= size
        return len(ids), False

    def _tokens_of(self, texts: set[str]) -> dict[str, list[int]]:
        tokens = self._encoder.encode(list(texts), Rows({}, range(len(texts))), self._name, "int32")
        return {text: ids.tolist() for text, ids in zip(texts, cells(tokens), strict=False)}


def _any_of(tokens: list[str]) -> str:
    """A pattern that prefers the longest, and matches nothing if there are none."""
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"


def _with_guard(spelled: re.Match[str]) -> str:
    return _GUARD.join(spelled[0])


def _as_messages(value: Any, role: str) -> Any:
    return [{"role": role, "content": value}] if isinstance(value, str) and not is_chat(value) else value


def _cells(column: Any) -> list[Any]:
    """Arrow gives every struct the keys of all the others, with nulls, which a template would write out."""
    values = cells(column)
    is_nested = isinstance(column, pa.Array) and str(column.type).count("struct") > 1
    return list(map(_without_nulls, values)) if is_nested else values


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
