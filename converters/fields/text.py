"""Text fields: a column or a template over columns, with a language tag, tokenised as one string."""

import re
import string
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from converters.config import FieldSpec
from converters.fields.scalars import texts
from converters.fields.tokenizing import Encoder
from converters.formats.members import load_text
from converters.reading.rows import BadRow, Rows, cells
from jaxdata.errors import ConfigError, suggest
from jaxdata.fields import Field
from jaxdata.store.format.examples import Ragged
from jaxdata.store.format.tokenizer import BYTES
from jaxdata.store.writing.shard import text_bytes

_MAX_DEPTH = 8
_SURROGATE = re.compile("[\ud800-\udfff]")


def parse_template(name: str, template: str) -> list[tuple[str, str | None]]:
    """Each literal text, with the column that follows it."""
    try:
        pieces = list(string.Formatter().parse(template))
    except ValueError as error:
        raise ConfigError(f"fields.{name}.template: {error}. Write a literal brace twice.") from None
    for _, column, form, conversion in pieces:
        if column == "" or form or conversion:
            raise ConfigError(
                f"fields.{name}.template: braces hold a column's name alone. Write a literal brace twice."
            )
    return [(literal, column) for literal, column, _, _ in pieces]


def columns(name: str, spec: FieldSpec) -> dict[str, bool]:
    """The columns that a text field reads, and whether each may be absent."""
    if spec.template is None:
        named = list(spec.columns(name))
    else:
        named = [column for _, column in parse_template(name, spec.template) if column]
    named += [spec.language_from] if spec.language_from else []
    for column in spec.defaults.keys() - set(named):
        raise ConfigError(f"fields.{name}.defaults: the field reads no column {column!r}. {suggest(column, named)}")
    return {column: spec.optional or column in spec.defaults for column in named}


class TextMaker:
    def __init__(self, name: str, spec: FieldSpec, field: Field, encoder: Encoder) -> None:
        self._name, self._spec, self._field, self._encoder = name, spec, field, encoder
        self.unknown = encoder.unknown
        for token in spec.allow_special:
            if token not in encoder.specials:
                raise ConfigError(
                    f"fields.{name}.allow_special: the tokenizer has no special token {token!r}. "
                    f"{suggest(token, encoder.specials)}"
                )
        allowed = {token: encoder.specials[token] for token in spec.allow_special} | spec.tags
        self._mark = encoder.marker(allowed) if allowed else None
        self._pieces: list[tuple[str, str | None]] = [("", spec.columns(name)[0])]
        if spec.template is not None:
            own = encoder.marker(encoder.specials | spec.tags)
            self._pieces = [(own(literal), column) for literal, column in parse_template(name, spec.template)]

    def __call__(self, rows: Rows) -> Ragged:
        raw = self._raw_columns(rows)
        rendered = self._render(raw, rows)
        present = np.array([text is not None for text in rendered], bool)
        raw_text = pa.table({column: pa.array(values, pa.large_string()) for column, values in raw.items()})
        if self._spec.tokenizer == BYTES and not self._spec.tags:
            ids = text_bytes(pa.array(rendered, pa.large_string()))
        else:
            ids = self._encoder.encode(rendered, rows, self._name, self._field.dtype)
        values = ids.values.astype(self._field.dtype, copy=False)
        return Ragged(values, ids.lengths, present, raw_text=raw_text if raw else None)

    def render(self, rows: Rows) -> list[str | None]:
        """What is tokenised for each row. None where a value is null and has no default."""
        return self._render(self._raw_columns(rows), rows)

    def _raw_columns(self, rows: Rows) -> dict[str, list[str | None]]:
        """Each column that the field reads, as strings. The dataset keeps them, and they give the same tokens again."""
        raw = {column: self._strings(rows, column) for _, column in self._pieces if column}
        if (column := self._spec.language_from) and column not in raw:
            raw[column] = texts(rows.column(column), rows, column).to_pylist()
        return raw

    def _strings(self, rows: Rows, column: str) -> list[str | None]:
        found: Any = rows.column(column)
        if self._spec.template is not None:
            found = [_rendered(cell, rows, row, column) for row, cell in enumerate(_cells(found, rows, column))]
        sound = isinstance(found, list) and all(map(_is_sound, found))
        return found if sound else texts(found, rows, column, "text_encoding_error").to_pylist()

    def _render(self, raw: dict[str, list[str | None]], rows: Rows) -> list[str | None]:
        parts: list[list[Any]] = [self._tags(raw)] if self._spec.language_from else []
        if self._spec.language_tag is not None:
            parts.append([f"{self._spec.language_tag.lower()}: "] * len(rows))
        for literal, column in self._pieces:
            if literal or not column:
                parts.append([literal] * len(rows))
            if column:
                parts.append(self._values(raw[column], rows, column))
        if len(parts) == 1:
            return parts[0]
        return [None if None in each else "".join(each) for each in zip(*parts, strict=True)] or [""] * len(rows)

    def _tags(self, raw: dict[str, list[str | None]]) -> list[str]:
        column = str(self._spec.language_from)
        default = self._spec.defaults.get(column)
        tags = (default if tag is None else tag for tag in raw[column])
        return ["" if tag is None else f"{tag}: ".lower() for tag in tags]

    def _values(self, values: list[str | None], rows: Rows, column: str) -> list[str | None]:
        if column in self._spec.defaults:
            default = _render(self._spec.defaults[column], _MAX_DEPTH)
            values = [default if value is None else value for value in values]
        elif not self._spec.optional and None in values:
            remedy = "`optional: true`" if self._spec.template is None else f"`defaults: {{{column}: ...}}`"
            nulls = [row for row, value in enumerate(values) if value is None]
            rows.reject(nulls, "null_value", f"{self._name}: {column} is null or absent; {remedy} admits that")
        return values if self._mark is None else [value and self._mark(value) for value in values]


def _is_sound(cell: Any) -> bool:
    return cell is None or (type(cell) is str and (cell.isascii() or not _SURROGATE.search(cell)))


def _cells(column: Any, rows: Rows, name: str) -> list[Any]:
    if isinstance(column, pa.MapArray):
        return [None if cell is None else dict(cell) for cell in column.to_pylist()]
    if isinstance(column, pa.Array) and column.type in (pa.string(), pa.large_string()):
        column = texts(column, rows, name, "text_encoding_error")
    elif isinstance(column, pa.FloatArray):
        return [None if cell is None else str(np.float32(cell)) for cell in column.to_pylist()]
    return cells(column)


def _rendered(cell: Any, rows: Rows, row: int, column: str) -> str | None:
    try:
        return cell if cell is None or type(cell) is str else _render(cell, _MAX_DEPTH)
    except BadRow as fault:
        rows.reject(row, fault.reason, f"{column}: {fault.detail}")
        return None


def _render(value: Any, depth: int) -> str:
    """A mapping is its sorted `name: value` lines, without the null ones. A list is joined with commas."""
    if isinstance(value, Mapping | list | tuple | np.ndarray) and not depth:
        raise BadRow("wrong_type", f"a template's value may nest {_MAX_DEPTH} levels at most")
    if isinstance(value, Mapping):
        pairs = sorted((str(key), _render(each, depth - 1)) for key, each in value.items() if each is not None)
        return "\n".join(f"{key}: {each}" for key, each in pairs)
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return ", ".join(_render(each, depth - 1) for each in value)
    return load_text(value) if isinstance(value, bytes) else str(value)
