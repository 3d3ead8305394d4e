"""For each kind of field: its columns in an export, and the keys that convert them back."""

import itertools
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa

from converters.exports.field_keys import keys_from_values, keys_without_code
from converters.fields.spec import Keys
from jaxdata.fields import AudioField, Field, Ragged, StringField, TextField, TokensField, WordsField, split_loss
from jaxdata.fields.ragged import offsets
from jaxdata.store.format.raw_text import read_raw_text
from jaxdata.store.format.tokenizer import BYTES
from jaxdata.store.reading.snapshot import Snapshot
from jaxdata.text.templates import parse_template

Columns = dict[str, pa.Array]

_AUDIO = pa.struct({"bytes": pa.binary(), "path": pa.string()})
"""As Hugging Face datasets stores a clip."""
_WORD = pa.struct({"word": pa.string(), "start": pa.float64(), "end": pa.float64(), "speaker": pa.int64()})


class ColumnNames:
    """Gives out column names, each once. A field's own name is never given to another column."""

    def __init__(self, fields: Collection[str]) -> None:
        self._taken = {"id", *fields}

    def new(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name


class FieldExport:
    """Numbers, categories and strings, which go out as they are. The subclasses are for the other kinds."""

    def __init__(self, snapshot: Snapshot, name: str, names: ColumnNames) -> None:
        self.name, self.field = name, snapshot.fields[name]

    def columns(self, values: Any) -> Columns:
        """From a batch's column in `Examples`."""
        return {self.name: values}

    def keys(self) -> Keys:
        """As a conversion config spells the field. A None is left out."""
        return keys_from_values(self.field) | {"classes": self.field.classes}


class ArrayExport(FieldExport):
    """A list of frames, each a list of codes, channels or timings. A vector, or single numbers, are one flat list."""

    def columns(self, values: Ragged) -> Columns:
        width, cells = self.field.width or 1, values.values.reshape(-1)
        cells = pa.array(cells.astype(np.int32) if cells.dtype.kind == "u" else cells)
        if self.field.is_single_value or self.field.width is None:
            return {self.name: _lists(cells, values.lengths * width, values.present)}
        frames = _lists(cells, np.full(len(values.values), width), None)
        return {self.name: _lists(frames, values.lengths, values.present)}


class TokensExport(FieldExport):
    """A list of ids, and `<name>_loss` if only some are targets."""

    def __init__(self, snapshot: Snapshot, name: str, names: ColumnNames, column: str | None = None) -> None:
        super().__init__(snapshot, name, names)
        self._tokens = column or name
        self._loss = names.new(f"{name}_loss") if self.field.has_loss else None

    def columns(self, values: Ragged) -> Columns:
        columns = {self._tokens: _lists(pa.array(_ids(values)), values.lengths, values.present)}
        if self._loss:
            columns[self._loss] = _lists(pa.array(split_loss(values.values)[1]), values.lengths, values.present)
        return columns

    def keys(self) -> Keys:
        own = {"from": self._tokens, "loss_mask": self._loss}
        return keys_from_values(self.field, TokensField.name) | own | _tokenizer_keys(self.field)


class TextExport(TokensExport):
    """The text under the field's name, and its ids as `<name>_tokens`.

    The text is the source's own where the dataset has kept it. Other columns that a template read are
    `<name>_<column>`, and converting the export tokenises these again. For a chat, and without raw text, the text is
    decoded from the ids, and converting takes the ids.
    """

    def __init__(self, snapshot: Snapshot, name: str, names: ColumnNames) -> None:
        super().__init__(snapshot, name, names, names.new(f"{name}_tokens"))
        self._tokenizer = snapshot.tokenizer(name)
        self._spec = keys_without_code(snapshot.manifest.conversion.spec(name), self.field)
        self._raw: dict[str, str] = {}
        """For each column of the raw text, its name in the export."""
        shards = snapshot.manifest.shards
        if self._spec["kind"] == TextField.name and all(name in shard.raw_text for shard in shards):
            raw_text = read_raw_text(snapshot.location, shards[0], name)
            assert raw_text is not None
            texts = [each for each in raw_text.column_names if each != self._spec.get("language_from")]
            main = texts[0] if len(texts) == 1 else name
            self._raw = {each: name if each == main else names.new(f"{name}_{each}") for each in raw_text.column_names}

    def columns(self, values: Ragged) -> Columns:
        raw: Any = values.raw_text
        columns = {exported: raw[column].combine_chunks() for column, exported in self._raw.items()}
        if self.name not in columns:
            assert self._tokenizer is not None
            ids = _lists(pa.array(_ids(values)), values.lengths, None).to_pylist()
            texts = self._tokenizer.decode_batch(ids, skip_special_tokens=False)
            columns = {self.name: pa.array(texts, pa.large_string(), mask=_nulls(values.present))} | columns
        return columns | super().columns(values)

    def keys(self) -> Keys:
        if not self._raw:
            return super().keys()
        keys = self._spec | _tokenizer_keys(self.field)
        keys["defaults"] = {self._raw[column]: value for column, value in keys.get("defaults", {}).items()}
        if "language_from" in keys:
            keys["language_from"] = self._raw[keys["language_from"]]
        if "template" not in keys:
            return keys | {"from": next(iter(self._raw.values()))}
        pieces = parse_template(self.name, keys["template"])
        keys["template"] = "".join(
            literal.replace("{", "{{").replace("}", "}}") + (f"{{{self._raw[column]}}}" if column else "")
            for literal, column in pieces
        )
        return keys


class WordsExport(FieldExport):
    """A list of words, each with its start, its end and its speaker's number."""

    def __init__(self, snapshot: Snapshot, name: str, names: ColumnNames) -> None:
        super().__init__(snapshot, name, names)
        self._tokenizer = snapshot.tokenizer(name)

    def columns(self, values: Ragged) -> Columns:
        assert self._tokenizer is not None
        tokens, starts, ends, speakers, opens_word = values.values.T
        firsts, ids = np.flatnonzero(opens_word), tokens.astype(np.int64).tolist()
        spelt = [ids[first:end] for first, end in itertools.pairwise([*firsts.tolist(), len(ids)])]
        words = [word.strip() for word in self._tokenizer.decode_batch(spelt, skip_special_tokens=False)]
        members = [pa.array(words, pa.string()), starts[firsts], ends[firsts], speakers[firsts].astype(np.int64)]
        counts = np.diff(np.searchsorted(firsts, offsets(values.lengths)))
        return {self.name: _lists(pa.StructArray.from_arrays(members, fields=list(_WORD)), counts, values.present)}

    def keys(self) -> Keys:
        return super().keys() | {"tokenizer": _tokenizer_keys(self.field)["tokenizer"]}


class AudioExport(FieldExport):
    """A WAV file at the clip's own rate. It has 16 bits if they hold its samples exactly, and floats otherwise."""

    def columns(self, values: Ragged) -> Columns:
        from jaxdata.audio import stored, wav

        clips: list[dict[str, Any] | None] = []
        for record in np.split(values.values, offsets(values.lengths)[1:-1]):
            if not len(record):
                clips.append(None)
                continue
            samples = stored.decode(record)
            scaled = samples * 32768
            fits = np.array_equal(scaled, np.rint(scaled).clip(-32768, 32767))
            clips.append({"bytes": wav.wav_bytes(samples, stored.Header.parse(record).rate, as_float=not fits)})
        return {self.name: pa.array(clips, _AUDIO)}

    def keys(self) -> Keys:
        channels = self.field.channels or 1
        own = {"channel": list(range(channels)) if channels > 1 else None}
        return super().keys() | {"from": self.name} | own


def field_export(snapshot: Snapshot, name: str, names: ColumnNames) -> FieldExport:
    field = snapshot.fields[name]
    if isinstance(field, TextField) and field.tokenizer:
        return TextExport(snapshot, name, names)
    if isinstance(field, StringField) or not field.in_record:
        return FieldExport(snapshot, name, names)
    exports = {TokensField: TokensExport, WordsField: WordsExport, AudioField: AudioExport}
    return next((each for kind, each in exports.items() if isinstance(field, kind)), ArrayExport)(snapshot, name, names)


def _tokenizer_keys(field: Field) -> Keys:
    if field.tokenizer is None:
        return {}
    path = BYTES if field.tokenizer.name == BYTES else field.tokenizer.file.rpartition("/")[2]
    return {"tokenizer": path, "eos": field.end_token}


def _ids(tokens: Ragged) -> np.ndarray:
    """Without the mark of those that have no loss."""
    return split_loss(tokens.values.astype(np.int32))[0]


def _nulls(present: np.ndarray | None) -> np.ndarray | None:
    return None if present is None or present.all() else ~present


def _lists(cells: pa.Array, lengths: np.ndarray, present: np.ndarray | None) -> pa.Array:
    nulls = _nulls(present)
    edges = pa.array(offsets(lengths), pa.int32())
    return pa.ListArray.from_arrays(edges, cells, mask=None if nulls is None else pa.array(nulls))
