"""A dataset as a random-access source of examples, for Grain or anything else that indexes."""

import operator
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxdata.errors import ConfigError
from jaxdata.store.fields import Field
from jaxdata.store.manifest import REFERENCE_ONLY
from jaxdata.store.records import padded
from jaxdata.store.snapshot import Snapshot


def open(path: str | os.PathLike[str], split: str | None = None) -> "Dataset":
    """Opens one split of a dataset in a folder or at a URL, or all of its splits."""
    return Dataset(Snapshot(path), split)


class Dataset:
    """`dataset[i]` is a dict of "id" and the fields, at the cost of one record read. Thread-safe.

    Ids and codes are int32 arrays, latents keep their stored dtype, and a null is None. A category is
    its number in `fields[name].classes`, and one past the last when null.
    """

    def __init__(self, snapshot: Snapshot, split: str | None = None) -> None:
        self.snapshot, self.split = snapshot, split
        self.fields: dict[str, Field] = snapshot.fields
        self.fingerprint = snapshot.fingerprint
        self._members = snapshot.members(split)
        self._count = snapshot.manifest.count if self._members is None else len(self._members)
        # Everything is loaded now, so that forked workers need no TensorStore for the index.
        self._records = snapshot.records
        self._id_bytes, self._id_offsets = _items(snapshot.index["id.bytes"]), _items(snapshot.index["id.offset"])
        self._readers = [
            (
                name,
                _decoder(field) if field.in_record else None,
                field.unit_bytes if field.in_record else 0,
                _items(snapshot.column(name, "length" if field.in_record else "value")),
                _items(snapshot.column(name, "present")) if field.optional and field.kind != "category" else None,
            )
            for name, field in self.fields.items()
        ]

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
        index %= self._count
        return self._decode(index if self._members is None else self._members.item(index))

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
        data = self._records.read_one(record)
        name = self._id_bytes[self._id_offsets[record] : self._id_offsets[record + 1]]
        example: dict[str, Any] = {"id": name.tobytes().decode()}
        place = 0
        for key, decode, unit_bytes, column, present in self._readers:
            value = column[record]
            if present is not None and not present[record]:
                value = None
            elif decode is not None:
                value, place = decode(data, place, value), place + padded(value * unit_bytes)
            example[key] = value
        return example


def _items(column: np.ndarray) -> Any:
    """A memoryview gives Python numbers several times faster than an array does."""
    return column.data


def _decoder(field: Field) -> Callable[[Any, int, int], Any]:
    """From a record, the field's place in it and its length, to its value."""
    stored, width = np.dtype(field.dtype), field.width
    dtype = np.dtype(np.int32) if stored.kind in "iu" else stored
    if field.kind == "string":
        return lambda data, place, length: str(data[place : place + length], "utf-8")
    if width is None or field.kind == "vector":
        return lambda data, place, length: np.ndarray(width or length, stored, data, place).astype(dtype)
    return lambda data, place, length: np.ndarray((length, width), stored, data, place).astype(dtype)
