"""A resolved config, and its application to batches of rows."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import Tokenizer

from converters.audio import Clip
from converters.audio.fields import AudioFields, is_from_audio, records_column
from converters.config import FieldSpec
from converters.fields import masks, numeric, scalars, text
from converters.fields.arrays import Arrays, gather
from converters.fields.chat.maker import ChatMaker, optional_columns
from converters.fields.chat.settings import ChatSettings
from converters.fields.timed_words import timed_tokens
from converters.fields.tokenizing import Encoder
from converters.reading.reader import Reader, Unit
from converters.reading.rows import KEY, Column, Rows
from jaxdata.errors import suggest
from jaxdata.fields import Field
from jaxdata.store.format.examples import ExampleColumns, Ragged
from jaxdata.store.format.manifest import digest
from jaxdata.store.format.shard_table import hash_texts

_SCALARS = {"string": scalars.labels, "category": scalars.names, "number": scalars.numbers}


@dataclasses.dataclass
class Recipe:
    """Everything that decides which examples a batch of rows gives."""

    id: str | None
    group: str | None
    split: str | dict[str, float] | None
    specs: dict[str, FieldSpec]
    groups_cross_splits: bool = False
    turns: str | None = None
    fields: dict[str, Field] = dataclasses.field(default_factory=dict)
    guessed: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    """Per field, the keys that came from a sample and not from the user."""
    tokenizers: dict[str, bytes] = dataclasses.field(default_factory=dict)
    """Their JSON, by the file in which the dataset keeps it."""
    chat_settings: dict[str, ChatSettings] = dataclasses.field(default_factory=dict)
    """The templates of each chat field."""
    loaded: dict[str, Tokenizer] = dataclasses.field(default_factory=dict)
    """Those that this process has at hand, just as their JSON would give them."""

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in dataclasses.fields(self)} | {"loaded": {}}

    @functools.cached_property
    def columns(self) -> dict[str, tuple[str, bool]]:
        """For each column that is read: the config key that names it, and whether it may be absent."""
        named = [
            (key, column, False) for key in ("id", "group", "split") if isinstance(column := getattr(self, key), str)
        ]
        for name, spec in self.specs.items():
            wanted = (
                text.columns(name, spec) if spec.kind == "text" else dict.fromkeys(spec.columns(name), spec.optional)
            )
            wanted |= dict.fromkeys(masks.columns(spec), spec.optional)
            wanted |= dict.fromkeys(optional_columns(name, spec), True)
            named += [(f"fields.{name}", column, optional) for column, optional in wanted.items()]
        return {column: (key, optional) for key, column, optional in sorted(named, key=lambda each: not each[2])}

    @property
    def encodes_audio(self) -> bool:
        return any(map(is_from_audio, self.specs.values()))

    def written(self) -> dict[str, Any]:
        """As a config would spell it."""
        fields = {name: spec.written() for name, spec in self.specs.items()}
        others = {"groups_cross_splits": self.groups_cross_splits, "turns": self.turns}
        keys = {"id": self.id, "group": self.group, "split": self.split}
        return keys | {key: value for key, value in others.items() if value} | {"fields": fields}

    def identity(self) -> dict[str, Any]:
        """Like `written`, with each tokenizer and codec known by its contents and not by where it lies."""
        keys = self.written()
        keys.pop("groups_cross_splits", None)  # it changes no example
        for name, field in self.fields.items():
            spec = keys["fields"][name]
            spec["from"] = list(self.specs[name].columns(name))
            if field.tokenizer:
                spec |= {"tokenizer": field.tokenizer.identity, "eos": field.tokenizer.eos}
            if name in self.chat_settings:
                spec["chat_template"] = digest(self.chat_settings[name])
            if name in self.audio.specs:
                spec |= self.audio.identity(name)
        return keys | {"order of fields": list(self.fields)}

    @functools.cached_property
    def audio(self) -> AudioFields:
        return AudioFields(self.specs)

    @functools.cached_property
    def _encoders(self) -> dict[str, Encoder]:
        """For each field that is tokenised here. Fields with one tokenizer share its encoder."""
        encoder_of = functools.cache(Encoder)
        tokenised = [name for name, field in self.fields.items() if field.kind in ("text", "words")]
        return {name: encoder_of(self._tokenizer(name)) for name in tokenised}

    def _tokenizer(self, name: str) -> Tokenizer:
        info = self.fields[name].tokenizer
        assert info is not None
        if info.file not in self.loaded:
            self.loaded[info.file] = Tokenizer.from_buffer(self.tokenizers[info.file])
        return self.loaded[info.file]

    @functools.cached_property
    def texts(self) -> dict[str, text.TextMaker]:
        specs = {name: spec for name, spec in self.specs.items() if spec.kind == "text"}
        return {
            name: text.TextMaker(name, spec, self.fields[name], self._encoders[name]) for name, spec in specs.items()
        }

    @functools.cached_property
    def chats(self) -> dict[str, ChatMaker]:
        return {
            name: ChatMaker(name, self.specs[name], settings, self._encoders[name], self._tokenizer(name))
            for name, settings in self.chat_settings.items()
        }

    def audio_files(self, rows: Rows) -> list[str]:
        """The paths and URLs of the audio files that a batch's fields are made from."""
        columns = set(self.audio.sources.values())
        clips = (clip for column in sorted(columns) for clip in _clips_of(rows, column))
        return list(dict.fromkeys(clip.source for clip in clips if isinstance(clip.source, str)))

    def apply(
        self, reader: Reader, unit: Unit, rows: Rows, known: Mapping[str, Sequence[Any]] | None = None
    ) -> tuple[ExampleColumns, dict[str, Any]]:
        """The batch as examples, one for each row whether it is rejected or not, and the reader's accounting.

        `known` holds, for fields that are made from audio, an array or None for each row. Audio is encoded last,
        and only for the rows that still need it.
        """
        ids = self.ids(unit, rows)
        groups = None if self.group is None else scalars.names(rows.column(self.group), rows, self.group)
        splits = self._splits(rows, ids, groups)
        made = {name: self._field(name, rows) for name in self.specs if name not in self.audio.specs}
        for name, column in self.audio.columns(rows, known or {}).items():
            made[name] = self._field(name, rows, column)
        columns = {name: made[name] for name in self.fields}
        reader.check(rows, columns)
        return ExampleColumns(ids, splits, columns, groups), reader.account(rows, columns)

    def ids(self, unit: Unit, rows: Rows) -> pa.Array:
        if self.id is None:
            if rows.ids is not None:
                return scalars.labels(list(rows.ids), rows, "id")
            keys = (
                pa.array(np.arange(rows.keys.start, rows.keys.stop))
                if isinstance(rows.keys, range)
                else list(rows.keys)
            )
            start, nothing = (pa.scalar(each, pa.large_string()) for each in (f"{printable(unit.name)}/", ""))
            return pc.binary_join_element_wise(start, scalars.labels(keys, rows, KEY), nothing)
        ids = scalars.labels(rows.column(self.id), rows, self.id)
        rows.reject(_blank(ids), "null_value", f"id: {self.id} is null, empty or absent")
        return ids

    def _splits(self, rows: Rows, ids: pa.Array, groups: pa.Array | None) -> pa.Array:
        only_reference = (
            np.zeros(len(rows), bool) if rows.reference_only is None else np.asarray(rows.reference_only, bool)
        )
        if isinstance(self.split, str):
            splits = scalars.labels(rows.column(self.split), rows, self.split)
            rows.reject(_blank(splits) & ~only_reference, "null_value", f"split: {self.split} is null, empty or absent")
        else:
            splits = _drawn_splits(self.split or {}, ids if groups is None else pc.coalesce(groups, ids))
        return pc.if_else(only_reference, None, splits) if only_reference.any() else splits

    def _field(self, name: str, rows: Rows, encoded: list[Any] | None = None) -> Ragged | pa.Array:
        spec, field = self.specs[name], self.fields[name]
        if spec.kind == "text":
            return self.texts[name](rows)
        if spec.kind == "chat":
            return self.chats[name](rows)
        sources = spec.columns(name)
        column = rows.column(sources[0]) if encoded is None else encoded
        if spec.kind in _SCALARS:
            made = _SCALARS[spec.kind](column, rows, name)
            present = made.is_valid().to_numpy(zero_copy_only=False)
            if spec.classes is not None:
                known = pc.is_in(made, pa.array(spec.classes, made.type)).to_numpy(zero_copy_only=False)
                rows.reject(present & ~known, "unknown_class", lambda row: _unknown(name, made[row].as_py(), spec))
        elif spec.kind == "words":
            made = timed_tokens(name, spec, self._encoders[name], rows)
            present = made.present
        else:
            columns = [column, *map(rows.column, sources[1:])]
            made = records_column(field, column) if spec.kind == "audio" else self._arrays(name, field, columns, rows)
            present = made.present
        if not spec.optional:
            detail = f"{name}: {', '.join(sources)} is null or absent; `optional: true` admits that"
            rows.reject(~present, "null_value", detail)
        return made

    def _arrays(self, name: str, field: Field, columns: list[Column], rows: Rows) -> Any:
        spec = self.specs[name]
        arrays = [arrays_of(name, spec, column, rows, self.guessed.get(name, [])) for column in columns]
        if len(arrays) > 1:
            return numeric.stacked(name, field, arrays, rows)
        if spec.kind == "tokens":
            tokens = numeric.tokens(name, field, arrays[0], rows)
            return masks.masked(name, spec, tokens, rows) if masks.columns(spec) else tokens
        if spec.kind == "vector":
            return numeric.vector(name, field, arrays[0], rows)
        return numeric.frames(name, spec, field, arrays[0], rows, set(self.guessed.get(name, [])))


def arrays_of(name: str, spec: FieldSpec, column: Column, rows: Rows, guessed: list[str]) -> Arrays:
    stated = None if "dtype" in guessed else spec.dtype
    return gather(column, rows, name, stated or ("uint16" if spec.kind == "codes" else None))


def printable(text: str) -> str:
    """With the bytes of a file name that are not UTF-8 spelled out."""
    return text.encode(errors="backslashreplace").decode()


def _clips_of(rows: Rows, column: str) -> list[Clip]:
    found = rows.clips.get(column) or rows.column(column)
    return [cell for cell in found if isinstance(cell, Clip)] if isinstance(found, list) else []


def _drawn_splits(shares: Mapping[str, float], keys: pa.Array) -> pa.Array:
    """A key's hash is a point between 0 and 1, where the held-out splits lie end to end and `train` is the rest."""
    held_out = sorted(name for name in shares if name != "train")
    numbers = np.zeros(len(keys), np.int64)
    if held_out:
        points = (hash_texts(keys) >> np.uint64(11)) / 2.0**53
        numbers = np.searchsorted(np.cumsum([shares[name] for name in held_out]), points, side="right")
    return pa.array([*held_out, "train"]).take(numbers)


def _blank(texts: pa.Array) -> np.ndarray:
    return pc.equal(texts, "").fill_null(True).to_numpy(zero_copy_only=False)


def _unknown(name: str, label: str, spec: FieldSpec) -> str:
    return f"{name}: {label!r:.80} is not among its classes. {suggest(label[:80], spec.classes or ())}"
