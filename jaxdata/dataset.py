"""A dataset as a random-access source of examples, for Grain or anything else that indexes."""

import bisect
import functools
import operator
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy import frombuffer

from jaxdata.errors import ConfigError
from jaxdata.fields import Field, split_loss
from jaxdata.store.format.column_groups import ColumnGroup
from jaxdata.store.format.manifest import REFERENCE_ONLY
from jaxdata.store.format.pages import ID
from jaxdata.store.format.records import offsets
from jaxdata.store.index.memory import Recent
from jaxdata.store.reading.snapshot import Snapshot

_BYTES_PER_ROW = 100
"""About what an open page holds for each of its records."""


def open(path: str | os.PathLike[str], split: str | None = None) -> "Dataset":
    """Opens one split of a dataset in a folder or at a URL, or all of its splits.

    ```python
    for example in jaxdata.open("s3://bucket/speech", split="val"):
        print(example["id"], example["codes"].shape)
    ```
    """
    return Dataset(Snapshot(path), split)


class Dataset:
    """The examples of a dataset, by number or by id. Any thread may use it, and so may a data loader's workers.

    ```python
    dataset = jaxdata.open("data/speech", split="train")
    example = dataset[0]  # {"id": "LJ001-0001", "text": array([...]), "codes": array([[...]])}
    ```

    An example is a dict of "id" and the fields, and costs one read for each column group. Ids and codes are int32
    arrays, latents and arrays keep their stored type, audio is float32, and a null is None. A category is its number
    in `fields[name].classes`, and one past the last when it is null. Tokens with a loss mask come with `<name>_loss`,
    which is True where a token is a target.
    """

    def __init__(self, snapshot: Snapshot, split: str | None = None) -> None:
        self.snapshot, self.split = snapshot, split
        self.fields: dict[str, Field] = snapshot.fields
        """The definition of each field, by its name."""
        self.fingerprint = snapshot.fingerprint
        """A hash of the examples, which does not depend on where or how they are stored."""
        self._first_examples = offsets(snapshot.page_counts(split)).data
        self._count = self._first_examples[-1]
        self._pages = Recent(functools.partial(_load_pages, snapshot, split))
        if snapshot.manifest.index is None:  # this index needs TensorStore, which a forked worker cannot use
            self._pages.get([0])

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
        number = bisect.bisect_right(self._first_examples, index) - 1
        page = self._pages[number]
        return page.example(page.rows[index - self._first_examples[number]])

    def by_id(self, id: str) -> dict[str, Any]:
        """The example of this split with this id. A record that is only a reference is found in every split.

        ```python
        example = dataset.by_id("LJ001-0001")
        ```
        """
        record = self.snapshot.record_of(id)
        if record >= 0:
            number = self.snapshot.index["split"][record]
            if number == REFERENCE_ONLY or self.split in (None, list(self.snapshot.manifest.splits)[number]):
                page, row = divmod(record, self.snapshot.page_size)
                return self._pages[page].example(row)
        where = f" in split {self.split!r}" if self.split else ""
        raise ConfigError(f"{self.snapshot} has no example with the id {id!r}{where}.")


def _load_pages(snapshot: Snapshot, split: str | None, numbers: list[int]) -> tuple[list["_Page"], int]:
    pages = [_Page(snapshot, split, number) for number in numbers]
    return pages, len(pages) * snapshot.page_size * _BYTES_PER_ROW


class _Page:
    """Decodes the records of one page. It holds its columns as memoryviews, which give Python numbers quickly."""

    def __init__(self, snapshot: Snapshot, split: str | None, number: int) -> None:
        fields, first = snapshot.fields, number * snapshot.page_size
        rows = slice(first, min(first + snapshot.page_size, snapshot.record_count))

        def column(name: str, column: str) -> memoryview:
            return snapshot.column(name, column)[rows].data

        def presence(name: str) -> memoryview | None:
            return column(name, "present") if fields[name].has_presence else None

        def stored_field(group: ColumnGroup, name: str) -> tuple[Any, ...]:
            field, count = fields[name], rows.stop - first
            starts = group.bytes_before(name, fields, lambda each: snapshot.index[each][rows].astype(np.int64), count)
            unit = np.dtype((field.dtype, (field.width,))) if field.width else np.dtype(field.dtype)
            return name, starts.data, column(name, "length"), presence(name), unit, field.decode

        self.rows = (snapshot.records_in(np.array([number]), split) - first).astype(np.int32).data
        """The rows that hold the split's examples."""
        self._groups = [
            (
                snapshot.reader(group).record_reader(first, rows.stop),
                [stored_field(group, name) for name in group.fields if name],
            )
            for group in snapshot.manifest.column_groups
        ]
        self._id_bytes, self._id_edges = (each.data for each in snapshot.index.page_lists(ID, [number])[0])
        self._blank = dict.fromkeys(["id", *fields])
        self._in_index = [
            (name, column(name, "value"), presence(name)) for name in fields if not fields[name].in_record
        ]
        self._with_loss = [name for name, field in fields.items() if field.has_loss]

    def example(self, row: int) -> dict[str, Any]:
        example = self._blank.copy()
        example["id"] = self._id_bytes[self._id_edges[row] : self._id_edges[row + 1]].tobytes().decode()
        for read_record, stored_fields in self._groups:
            data = read_record(row)
            for name, starts, lengths, present, unit, decode in stored_fields:
                if present is None or present[row]:
                    example[name] = decode(frombuffer(data, unit, lengths[row], starts[row]))
        for name, values, present in self._in_index:
            if present is None or present[row]:
                example[name] = values[row]
        for name in self._with_loss:
            tokens = example[name]
            example[name], example[f"{name}_loss"] = (None, None) if tokens is None else split_loss(tokens)
        return example
