"""Builds the string that is tokenised for a text field, from its columns, its template and its language tag."""

import string
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np
import pydantic

from jaxdata.configuration import Strict
from jaxdata.errors import ConfigError, suggest
from jaxdata.text.encoder import Encoder

TokenId = Annotated[int, pydantic.Field(ge=0, lt=1 << 31)]
_MAX_DEPTH = 8


class TextForm(Strict):
    """The keys of a text field that decide which string is tokenised."""

    template: str | None = None
    """Builds the text from the columns that it names in braces, as in `"{speaker}: {text}"`. Write a literal brace
    twice. The result is tokenised as one string, and a special token that the template itself spells becomes that
    token. A mapping is written as sorted `name: value` lines without its nulls, and a list is joined with commas."""
    defaults: dict[str, Any] = {}
    """By column, the value that stands in for a null."""
    language_tag: str | None = None
    """Is put before the text in lower case: `EN_US` gives `en_us: <text>`."""
    language_from: str | None = None
    """The column that holds each row's language tag. A null gives no tag."""
    allow_special: tuple[str, ...] | None = None
    """The special tokens that become tokens where the source spells them. All others stay plain text. If most rows
    begin or end with one and this key is not set, the conversion stops to ask. `[]` keeps them as text."""
    tags: dict[Annotated[str, pydantic.Field(min_length=1)], TokenId] = {}
    """Turns spellings in the source into the given ids, as in `{"[S1]": 1}`."""


def parse_template(name: str, template: str) -> list[tuple[str, str | None]]:
    """Each literal text of a field's template, with the column that follows it.

    >>> parse_template("text", "Say: {text}!")
    [('Say: ', 'text'), ('!', None)]
    """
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


def allowed_specials(name: str, tokens: Sequence[str] | None, encoder: Encoder) -> dict[str, int]:
    """The ids of the tokens under a field's `allow_special`."""
    for token in tokens or ():
        if token not in encoder.specials:
            known = suggest(token, encoder.specials)
            raise ConfigError(f"fields.{name}.allow_special: the tokenizer has no special token {token!r}. {known}")
    return {token: encoder.specials[token] for token in tokens or ()}


class TextRenderer:
    """Applies a field's form. `column` holds the text where there is no template."""

    def __init__(self, name: str, form: TextForm, column: str, encoder: Encoder) -> None:
        self._form = form
        allowed = allowed_specials(name, form.allow_special, encoder) | form.tags
        self._mark = encoder.marker(allowed) if allowed else None
        self._pieces: list[tuple[str, str | None]] = [("", column)]
        if form.template is not None:
            mark_all = encoder.marker(encoder.specials | form.tags)
            self._pieces = [(mark_all(literal), each) for literal, each in parse_template(name, form.template)]
        self.columns = list(dict.fromkeys(each for _, each in self._pieces if each))
        """Those that give the text, without that of the language."""

    def __call__(self, columns: Mapping[str, list[str | None]], count: int) -> list[str | None]:
        """The string to encode for each of `count` rows. It is None where a value is null and has no default."""
        form = self._form
        parts: list[list[Any]] = []
        if form.language_from:
            tags = self._filled(columns, form.language_from)
            parts.append(["" if tag is None else f"{tag.lower()}: " for tag in tags])
        if form.language_tag is not None:
            parts.append([f"{form.language_tag.lower()}: "] * count)
        for literal, column in self._pieces:
            if literal or not column:
                parts.append([literal] * count)
            if column:
                values = self._filled(columns, column)
                parts.append(values if self._mark is None else [value and self._mark(value) for value in values])
        if len(parts) == 1:
            return parts[0]
        return [None if None in each else "".join(each) for each in zip(*parts, strict=True)]

    def _filled(self, columns: Mapping[str, list[str | None]], column: str) -> list[str | None]:
        default = self._form.defaults.get(column)
        if column not in self._form.defaults or (default is None and column not in self.columns):
            return columns[column]
        return [written(default) if value is None else value for value in columns[column]]


def written(value: Any, depth: int = _MAX_DEPTH) -> str:
    """A value as a template writes it. Raises `ValueError` for one that nests too deeply, or is not UTF-8."""
    if isinstance(value, Mapping | list | tuple | np.ndarray) and not depth:
        raise ValueError(f"a template's value may nest {_MAX_DEPTH} levels at most")
    if isinstance(value, Mapping):
        pairs = sorted((str(key), written(each, depth - 1)) for key, each in value.items() if each is not None)
        return "\n".join(f"{key}: {each}" for key, each in pairs)
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return ", ".join(written(each, depth - 1) for each in value)
    return value.decode("utf-8-sig") if isinstance(value, bytes) else str(value)
