"""A config with all its keys settled, and how it turns a batch of rows into examples."""

import copy
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import Tokenizer

from converters.audio import Clip
from converters.audio.fields import AudioFields
from converters.fields import functions, scalars
from converters.fields.late_columns import LateColumn
from converters.fields.plain_arrays import length_column
from converters.fields.spec import FieldSpec, Made, Maker, Target, present
from converters.fields.text import TextMaker
from converters.reading.reader import Reader, Unit
from converters.reading.rows import KEY, Column, Rows
from converters.reading.splits import TRAIN, is_held_out
from jaxdata.checksums import digest
from jaxdata.fields import Field, Ragged
from jaxdata.fields.ragged import hash_texts
from jaxdata.plugins import is_plugin
from jaxdata.store.format.examples import ExampleColumns
from jaxdata.text.encoder import Encoder


@dataclasses.dataclass
class Recipe:
    """Everything that decides which examples a batch of rows gives."""

    id: str | None
    group: str | None
    split: str | dict[str, float] | None
    specs: dict[str, FieldSpec]
    groups_cross_splits: bool = False
    turns: str | None = None
    own_split: str | None = None
    """Where `split` gives shares, the column of the source's own splits. Only its `train` is divided."""
    late_columns: list[LateColumn] = dataclasses.field(default_factory=list)
    asks_for_late_columns: bool = False
    """Whether the reader can be asked for a column that it may lack. Otherwise only those that it gives are checked."""
    split_seed: int = 0
    """A derivation draws with another seed where the examples of an earlier draw stay held out."""
    raw_text: bool = True
    fields: dict[str, Field] = dataclasses.field(default_factory=dict)
    guessed: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    """For each field, the keys that came from a sample and not from the user."""
    tokenizers: dict[str, bytes] = dataclasses.field(default_factory=dict)
    """Their JSON, by the file in which the dataset keeps it."""
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    """What some fields have read from files, such as a chat's templates."""
    loaded: dict[str, Tokenizer] = dataclasses.field(default_factory=dict)
    """The tokenizers that this process has at hand, just as their JSON would give them."""

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in dataclasses.fields(self)} | {"loaded": {}}

    @functools.cached_property
    def columns(self) -> dict[str, tuple[str, bool]]:
        """For each column of the source that is read: the config key that names it, and whether it may be absent."""
        labels = {"id": self.id, "group": self.group, "split": self._split_column}
        named = [(key, column, False) for key, column in labels.items() if column]
        offered: set[str] = set()
        for name, spec in self.specs.items():
            wanted = spec.reads(name)
            if (per := getattr(spec, "per", None)) and per not in self.specs:
                wanted[length_column(per)] = False
            named += [(f"fields.{name}", column, absent) for column, absent in wanted.items() if column not in offered]
            offered.update(spec.offered_columns(name))
        return {column: (key, optional) for key, column, optional in sorted(named, key=lambda each: not each[2])}

    @property
    def _split_column(self) -> str | None:
        return self.split if isinstance(self.split, str) else self.own_split if self.split else None

    @property
    def encodes_audio(self) -> bool:
        return any(spec.from_audio for spec in self.specs.values())

    @property
    def calls_functions(self) -> bool:
        return any(spec.function for spec in self.specs.values())

    @property
    def deliberate(self) -> frozenset[str]:
        """The reasons for rejection that the fields' keys ask for, which `max_rejected` does not count."""
        return frozenset().union(*(spec.deliberate for spec in self.specs.values()))

    def written(self) -> dict[str, Any]:
        """The recipe as a config would spell it."""
        keys: dict[str, Any] = {"id": self.id, "group": self.group, "split": self.split}
        others = {"groups_cross_splits": self.groups_cross_splits, "turns": self.turns}
        keys |= {key: value for key, value in others.items() if value} | ({} if self.raw_text else {"raw_text": False})
        return keys | {"fields": {name: spec.written() for name, spec in self.specs.items()}}

    def identity(self) -> dict[str, Any]:
        """Like `written`, with each tokenizer, codec and function known by its contents and not by where it lies."""
        keys = self.written()
        keys.pop("groups_cross_splits", None)  # it changes no example
        for name, field in self.fields.items():
            spec = keys["fields"][name]
            spec["from"] = list(self.specs[name].columns(name))
            spec.pop("ignored", None)  # it changes no example either
            spec |= {
                key: functions.code_identity(spec[key]) for key in ("kind", "function") if is_plugin(spec.get(key))
            }
            if field.tokenizer:
                spec |= {"tokenizer": field.tokenizer.identity, "eos": field.tokenizer.eos}
            if name in self.settings:
                spec["chat_template"] = digest(self.settings[name])
            if name in self.audio.specs:
                spec |= self.audio.identity(name)
        return keys | {"order of fields": list(self.fields)}

    @functools.cached_property
    def audio(self) -> AudioFields:
        return AudioFields({name: spec for name, spec in self.specs.items() if spec.from_audio})

    def prepare(self) -> None:
        """Loads the tokenizers now, and so finds a fault in a field's keys before anything is written."""
        self._makers  # noqa: B018

    @functools.cached_property
    def _makers(self) -> dict[str, Maker]:
        @functools.cache
        def encoder_of(file: str) -> Encoder:
            """Fields with one tokenizer share its encoder."""
            return Encoder(
                self.loaded.pop(file) if file in self.loaded else Tokenizer.from_buffer(self.tokenizers[file])
            )

        makers = {}
        for name, field in self.fields.items():
            encoder = functools.partial(encoder_of, field.tokenizer.file if field.tokenizer else "")
            target = Target(name, field, self.guessed.get(name, ()), encoder, self.settings.get(name))
            makers[name] = self.specs[name].plain.maker(target)
        return makers

    @property
    def texts(self) -> dict[str, TextMaker]:
        """The makers of the text fields that are made straight from the source's columns."""
        makers = {name: maker for name, maker in self._makers.items() if isinstance(maker, TextMaker)}
        computed = {name for name, spec in self.specs.items() if spec.function}
        return {
            name: each for name, each in makers.items() if computed.isdisjoint([name, *self.specs[name].reads(name)])
        }

    def read(self, reader: Reader, unit: Unit, sample: bool = False) -> Iterator[Rows]:
        """A unit's batches with all columns that the fields need. With `sample`, the caller may stop early."""
        late = [each.name for each in self.late_columns if self.asks_for_late_columns]
        for rows in reader.sample(unit, self.columns) if sample else reader.read(unit, [*self.columns, *late]):
            for name, spec in self.specs.items():
                if not set(spec.offered_columns(name)).isdisjoint(self.audio.sources.values()):
                    spec.add_columns(name, rows, unit.files[0] if unit.files else f"{reader.source.folder}/{unit.name}")
            yield rows

    def audio_files(self, rows: Rows) -> list[str]:
        """The paths and URLs of the audio files that a batch's fields are made from."""
        columns = set(self.audio.sources.values())
        columns |= {column for name, spec in self.specs.items() if spec.function for column in spec.columns(name)}
        clips = (clip for column in sorted(columns) for clip in _clips_of(rows, column))
        return list(dict.fromkeys(clip.source for clip in clips if isinstance(clip.source, str)))

    def apply(
        self, reader: Reader, unit: Unit, rows: Rows, known: Mapping[str, Sequence[Any]] | None = None
    ) -> tuple[ExampleColumns, dict[str, Any]]:
        """The batch as examples, one for each row whether it is rejected or not, and the reader's accounting.

        `known` holds, for fields that are made from audio, an array or None for each row. Audio is encoded last,
        and only for the rows that still need it.
        """
        for late in self.late_columns:
            late.refuse_in(rows)
        ids = self.ids(unit, rows)
        groups = None if self.group is None else scalars.names(rows.column(self.group), rows, self.group)
        splits = self._splits(rows, ids, groups)
        made, shared = {}, rows
        for name, spec in self.specs.items():
            if not spec.from_audio:
                own, shared = self.with_results(name, shared)
                made[name] = self._make(name, own)
        for name, column in self.audio.columns(rows, known or {}).items():
            made[name] = self._make(name, _with_column(rows, self.audio.sources[name], column))
        columns = {name: made[name] for name in self.fields}
        for name, spec in self.specs.items():
            spec.check(name, columns, rows)
        reader.check(rows, columns)
        return ExampleColumns(ids, splits, columns, groups), reader.account(rows, columns)

    def with_results(self, name: str, rows: Rows) -> tuple[Rows, Rows]:
        """Calls a field's function, if it has one. Returns the rows as this field reads them, and as later ones do."""
        spec = self.specs[name]
        if spec.function is None:
            return rows, rows
        own = _with_column(rows, name, functions.results_of(name, spec, rows))
        return own, own if spec.offers_results(name) else rows

    def _make(self, name: str, rows: Rows) -> Made:
        spec, made = self.specs[name], self._makers[name](rows)
        if not spec.optional:
            origin = ", ".join(spec.columns(name)) + (f", or what {spec.function} gave," if spec.function else "")
            rows.reject(
                ~present(made), "null_value", f"{name}: {origin} is null or absent; `optional: true` admits that"
            )
        return made._replace(raw_text=None) if isinstance(made, Ragged) and not self.raw_text else made

    def ids(self, unit: Unit, rows: Rows) -> pa.Array:
        if self.id is None:
            if rows.ids is not None:
                return scalars.labels(list(rows.ids), rows, "id")
            keys = (
                pa.array(np.arange(rows.keys.start, rows.keys.stop))
                if isinstance(rows.keys, range)
                else list(rows.keys)
            )
            start, nothing = (pa.scalar(each, pa.large_string()) for each in (f"{valid_utf8(unit.name)}/", ""))
            return pc.binary_join_element_wise(start, scalars.labels(keys, rows, KEY), nothing)
        ids = scalars.labels(rows.column(self.id), rows, self.id)
        rows.reject(_blank(ids), "null_value", f"id: {self.id} is null, empty or absent")
        return ids

    def _splits(self, rows: Rows, ids: pa.Array, groups: pa.Array | None) -> pa.Array:
        only_reference = (
            np.zeros(len(rows), bool) if rows.reference_only is None else np.asarray(rows.reference_only, bool)
        )
        splits = None
        if column := self._split_column:
            splits = scalars.labels(rows.column(column), rows, column)
            detail = f"split: {column} is null, empty or absent. `split: null` puts all rows in train"
            rows.reject(_blank(splits) & ~only_reference, "null_value", detail)
        if not isinstance(self.split, str):
            drawn = _drawn_splits(
                self.split or {}, ids if groups is None else pc.coalesce(groups, ids), self.split_seed
            )
            splits = drawn if splits is None else pc.if_else(_is_train(splits), drawn.cast(splits.type), splits)
        return pc.if_else(only_reference, None, splits) if only_reference.any() else splits


def _with_column(rows: Rows, name: str, column: Column) -> Rows:
    """The same rows, which share their rejections, with one more column."""
    view = copy.copy(rows)
    view.add_columns({name: column})
    view.clips = {key: clips for key, clips in rows.clips.items() if key != name}
    return view


def valid_utf8(text: str) -> str:
    """Spells out the bytes of a file's name that are not UTF-8, so that the name can be stored."""
    return text.encode(errors="backslashreplace").decode()


def _clips_of(rows: Rows, column: str) -> list[Clip]:
    found = rows.clips.get(column) or rows.column(column)
    return [cell for cell in found if isinstance(cell, Clip)] if isinstance(found, list) else []


def _drawn_splits(shares: Mapping[str, float], keys: pa.Array, seed: int) -> pa.Array:
    """A key's hash is a point between 0 and 1, where the held-out splits lie end to end and `train` is the rest."""
    held_out = sorted(name for name in shares if name != TRAIN)
    numbers = np.zeros(len(keys), np.int64)
    if seed:
        keys = pc.binary_join_element_wise(pa.scalar(str(seed), keys.type), keys, pa.scalar("/", keys.type))
    if held_out:
        points = (hash_texts(keys) >> np.uint64(11)) / 2.0**53
        numbers = np.searchsorted(np.cumsum([shares[name] for name in held_out]), points, side="right")
    return pa.array([*held_out, TRAIN]).take(numbers)


def _is_train(splits: pa.Array) -> pa.Array:
    names = [name for name in splits.unique().drop_null().to_pylist() if not is_held_out(name)]
    return pc.is_in(splits, pa.array(names, splits.type))


def _blank(texts: pa.Array) -> np.ndarray:
    return pc.equal(texts, "").fill_null(True).to_numpy(zero_copy_only=False)
