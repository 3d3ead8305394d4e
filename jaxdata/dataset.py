"""A dataset as a random-access source of examples, for Grain or anything else that indexes."""

import operator
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy import frombuffer

from jaxdata.errors import ConfigError
from jaxdata.fields import Field, split_loss
from jaxdata.store.format.column_groups import ColumnGroup
from jaxdata.store.format.manifest import REFERENCE_ONLY
from jaxdata.store.reading.snapshot import Snapshot


def open(path: str | os.PathLike[str], split: str | None = None) -> "Dataset":
    """Opens one split of a dataset in a folder or at a URL, or all of its splits."""
    return Dataset(Snapshot(path), split)


class Dataset:
    """`dataset[i]` is a dict of "id" and the fields, at the cost of one read per column group. Thread-safe.

    Ids and codes are int32 arrays, latents keep their stored dtype, audio is float32, and a null is None. A
    category is its number in `fields[name].classes`, and one past the last when null. Tokens with a loss mask come
    with `<name>_loss`, which is True where a token is a target.
    """

    def __init__(self, snapshot: Snapshot, split: str | None = None) -> None:
        self.snapshot, self.split = snapshot, split
        self.fields: dict[str, Field] = snapshot.fields
        self.fingerprint = snapshot.fingerprint
        self._members = snapshot.members(split)
        self._count = snapshot.manifest.count if self._members is None else len(self._members)
        # Everything is loaded now, so that forked workers need no TensorStore for the index.
        self._id_bytes, self._id_offsets = _items(snapshot.index["id.bytes"]), _items(snapshot.index["id.offset"])
        self._blank = dict.fromkeys(["id", *self.fields])
        self._groups = [
            (snapshot.reader(group).record_reader(), _stored_fields(snapshot, group))
            for group in snapshot.manifest.column_groups
        ]
        self._scalars = [
            (name, _items(snapshot.column(name, "value")), _presence(snapshot, name))
            for name, field in self.fields.items()
            if not field.in_record
        ]
        self._with_loss = [name for name, field in self.fields.items() if field.has_loss]

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self.snapshot, self.split)

    def __repr__(self) -> str:
        # Grain compares this when it restores a DataLoader, so it holds no path.
        return f"jaxdata.Dataset(fingerprint={self.fingerprint!r}, split={self.split!r})"

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(self._count))

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = operator.index(index)
        if not -self._count <= index < self._count:
            raise IndexError(f"Index {index} is out of range for {self._count} examples.")
        return self._decode(index % self._count if self._members is None else self._members.item(index))

    def by_id(self, id: str) -> dict[str, Any]:
        """The example of this split with this id, or the reference-only record with it."""
        record = self.snapshot.record_of(id)
        if record >= 0:
            number = self.snapshot.index["split"][record]
            if number == REFERENCE_ONLY or self.split in (None, list(self.snapshot.manifest.splits)[number]):
                return self._decode(record)
        where = f" in split {self.split!r}" if self.split else ""
        raise ConfigError(f"{self.snapshot} has no example with the id {id!r}{where}.")

    def _decode(self, record: int) -> dict[str, Any]:
        example = self._blank.copy()
        id_offsets = self._id_offsets
        example["id"] = self._id_bytes[id_offsets[record] : id_offsets[record + 1]].tobytes().decode()
        for read_record, stored_fields in self._groups:
            data, place = read_record(record), 0
            for name, lengths, present, unit, unit_bytes, decode in stored_fields:
                length = lengths[record]
                if name is not None and (present is None or present[record]):
                    example[name] = decode(frombuffer(data, unit, length, place))
                place += (length * unit_bytes + 3) & ~3
        for name, values, present in self._scalars:
            if present is None or present[record]:
                example[name] = values[record]
        for name in self._with_loss:
            tokens = example[name]
            example[name], example[f"{name}_loss"] = (None, None) if tokens is None else split_loss(tokens)
        return example


class _StoredField(NamedTuple):
    name: str | None
    """None for bytes that belong to no field any more."""
    lengths: Any
    present: Any
    unit: np.dtype
    """Of a token, a frame or a byte."""
    unit_bytes: int
    decode: Callable[[np.ndarray], Any]


def _stored_fields(snapshot: Snapshot, group: ColumnGroup) -> list[tuple[Any, ...]]:
    """`_StoredField`s as plain tuples, which unpack faster."""
    stored_fields = []
    for place, name in enumerate(group.fields):
        field = Field(kind="string").with_defaults() if name is None else snapshot.fields[name]
        lengths, stored = snapshot.reader(group).lengths(place)[0], np.dtype(field.dtype)
        stored_field = _StoredField(
            name=name,
            lengths=_items(lengths),
            present=None if name is None else _presence(snapshot, name),
            unit=np.dtype((stored, (field.width,))) if field.width else stored,
            unit_bytes=field.unit_bytes,
            decode=field.decode,
        )
        stored_fields.append(tuple(stored_field))
    return stored_fields


def _presence(snapshot: Snapshot, name: str) -> Any:
    """Whether each record has the field. None if all have, or if a null is a value of its own, as for a category."""
    field = snapshot.fields[name]
    return _items(snapshot.column(name, "present")) if field.has_presence else None


def _items(column: np.ndarray) -> Any:
    """A memoryview gives Python numbers several times faster than an array does."""
    return column.data
