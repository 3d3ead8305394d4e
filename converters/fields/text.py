"""The kind `text`: a column, or a template over columns, which is tokenised as one string."""

import re
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pydantic

from converters.fields.scalars import texts
from converters.fields.spec import Keys, Target
from converters.fields.vocabulary import (
    VocabularySpec,
    end_token,
    refusal,
    refuse_spelled_specials,
    vocabulary_keys,
    with_one_end,
)
from converters.reading.rows import Rows, cells
from jaxdata.errors import ConfigError, suggest
from jaxdata.fields import Ragged
from jaxdata.fields.ragged import text_bytes
from jaxdata.store.format.tokenizer import BYTES, LoadedTokenizer
from jaxdata.text.templates import TextForm, TextRenderer, TokenId, parse_template, written

_BAD_ENCODING = "text_encoding_error"


class TextSpec(TextForm, VocabularySpec):
    """`kind: text` tokenises a document or a transcript, and never truncates it.

    The ids are stored without the special tokens that the tokenizer would put round them. Layouts add what they need.
    """

    tokenises = True

    eos: TokenId | str | None = None
    """The id or the token that ends a document, if it is not the tokenizer's own."""
    holds_eos: bool = False
    """`true` says that the text brings its own end tokens, through `template` or `allow_special`, so that layouts add
    none. Without the key, each document ends with exactly one end token in training."""

    @pydantic.model_validator(mode="after")
    def _text_keys_agree(self) -> Self:
        if self.template is not None and (self.from_ is not None or self.function):
            raise ValueError("give `template` or `from` and `function`, not both: a template names its own columns")
        if self.language_tag is not None and self.language_from is not None:
            raise ValueError("give `language_tag` or `language_from`, not both")
        return self

    def text_columns(self, name: str) -> list[str]:
        """The columns whose values are in the text, without that of the language."""
        if self.template is None:
            return list(self.columns(name))
        return list(dict.fromkeys(column for _, column in parse_template(name, self.template) if column))

    def own_columns(self, name: str) -> dict[str, bool]:
        named = self.text_columns(name)
        if not named:
            raise ConfigError(
                f"fields.{name}.template: {self.template!r:.80} names no column, so every row would have the same "
                'text. Put a column in braces, as in "Say: {text}". Text that never changes belongs in the layout.'
            )
        named += [self.language_from] if self.language_from else []
        for column in self.defaults.keys() - set(named):
            raise ConfigError(f"fields.{name}.defaults: the field reads no column {column!r}. {suggest(column, named)}")
        return {column: self.optional or column in self.defaults for column in named}

    def keys_from_rows(self, name: str, first: Sequence[Rows], tokenizer: LoadedTokenizer | None) -> Keys:
        assert tokenizer is not None
        if not first:
            return {}
        rows = first[0].slice(0, 256)
        columns = [_strings(self, rows, column) for column in self.text_columns(name)]
        samples = ["".join(filter(None, values)) for values in zip(*columns, strict=True)]
        if self.allow_special is None:
            untagged = re.compile("|".join(map(re.escape, self.tags)))
            refuse_spelled_specials(
                name, [untagged.sub("", each) for each in samples] if self.tags else samples, tokenizer
            )
        eos = end_token(name, self.eos, tokenizer)
        spelling = None if eos is None else tokenizer.tokenizer.id_to_token(eos)
        if spelling is None or "holds_eos" in self.model_fields_set:
            return {}
        ending = sum(each.endswith(spelling) for each in samples) if spelling in (self.allow_special or ()) else 0
        is_special = any(each.special and each.content == spelling for each in tokenizer.added_tokens)
        holds = (is_special and (self.template or "").endswith(spelling)) or 2 * ending > len(samples)
        return {"holds_eos": True} if holds else {}

    def describe(self, name: str, tokenizer: LoadedTokenizer | None) -> Keys:
        assert tokenizer is not None
        keys = vocabulary_keys(tokenizer, end_token(name, self.eos, tokenizer), self.tags.values())
        return keys | {"holds_eos": self.holds_eos}

    def maker(self, target: Target) -> "TextMaker":
        return TextMaker(self, target)


class TextMaker:
    def __init__(self, spec: TextSpec, target: Target) -> None:
        self._spec, self._target, self._encoder = spec, target, target.encoder()
        self._render = TextRenderer(target.name, spec, spec.columns(target.name)[0], self._encoder)
        self.unknown = self._encoder.unknown
        # An `eos` that is an ordinary token, such as a line feed, belongs to the text where that ends with it.
        self._may_end = target.field.end_token in self._encoder.specials.values()

    def __call__(self, rows: Rows) -> Ragged:
        name, field = self._target.name, self._target.field
        raw = self._raw_text(rows)
        rendered = self._rendered(raw, rows)
        if self._spec.tokenizer == BYTES and not self._spec.tags:
            ids = text_bytes(pa.array(rendered, pa.large_string()))
        else:
            ids = self._encoder.encode(rendered, refusal(name, rows))
        present = np.array([text is not None for text in rendered], bool)
        tokens = Ragged(ids.values.astype(field.dtype, copy=False), ids.lengths, present, raw_text=pa.table(raw))
        return with_one_end(tokens, self._target) if self._may_end else tokens

    def render(self, rows: Rows) -> list[str | None]:
        """What is tokenised for each row. It is None where a value is null and has no default."""
        return self._rendered(self._raw_text(rows), rows)

    def _raw_text(self, rows: Rows) -> dict[str, pa.Array]:
        """Each column that the field reads, as strings. The dataset keeps them, and they give the same tokens again."""
        return {
            column: _arrow_strings(self._spec, rows, column) for column in self._spec.raw_columns(self._target.name)
        }

    def _rendered(self, raw: dict[str, pa.Array], rows: Rows) -> list[str | None]:
        spec = self._spec
        for column in self._render.columns:
            if raw[column].null_count and not spec.optional and column not in spec.defaults:
                remedy = "`optional: true`" if spec.template is None else f"`defaults: {{{column}: ...}}`"
                detail = f"{self._target.name}: {column} is null or absent; {remedy} admits that"
                rows.reject(raw[column].is_null().to_numpy(zero_copy_only=False), "null_value", detail)
        return self._render({column: values.to_pylist() for column, values in raw.items()}, len(rows))


def _strings(spec: TextSpec, rows: Rows, column: str) -> list[str | None]:
    return _arrow_strings(spec, rows, column).to_pylist()


def _arrow_strings(spec: TextSpec, rows: Rows, column: str) -> pa.Array:
    """A column as text. A template writes out values of any type."""
    found: Any = rows.column(column)
    is_text = isinstance(found, pa.Array) and found.type in (pa.string(), pa.large_string())
    if spec.template is not None and not is_text:
        found = [_written(cell, rows, row, column) for row, cell in enumerate(_cells(found))]
    return texts(found, rows, column, _BAD_ENCODING)


def _cells(column: Any) -> list[Any]:
    if isinstance(column, pa.MapArray):
        return [None if cell is None else dict(cell) for cell in column.to_pylist()]
    if isinstance(column, pa.FloatArray):
        return [None if cell is None else str(np.float32(cell)) for cell in column.to_pylist()]
    return cells(column)


def _written(cell: Any, rows: Rows, row: int, column: str) -> str | None:
    try:
        return cell if cell is None or type(cell) is str else written(cell)
    except ValueError as error:
        rows.reject(row, "bad_encoding" if isinstance(error, UnicodeError) else "wrong_type", f"{column}: {error}")
        return None
