"""From the rows of all shards to the columns of an index, with the checks that need the whole dataset."""

import re
from collections.abc import Sequence
from concurrent.futures import Executor, Future
from typing import Any

import numpy as np

from jaxdata.errors import DataError, suggest
from jaxdata.fields import Field, column_name
from jaxdata.store.format.column_groups import ColumnGroup
from jaxdata.store.format.framing import extra_pieces
from jaxdata.store.format.manifest import REFERENCE_ONLY, ColumnInfo, ShardInfo, checksum
from jaxdata.store.format.records import offsets
from jaxdata.store.format.shard_table import read_row
from jaxdata.store.index.columns import as_stored, column_keys, store_column
from jaxdata.store.io.location import Location
from jaxdata.store.reading.snapshot import REFERENCE_GROUPS, Snapshot
from jaxdata.store.writing.index_rows import NO_LABEL, IndexRows, InexactError

_HELD_BYTES = 4 << 20
"""Of small columns that wait to be written."""
_ID_COLUMNS = ("id.sorted_hash", "id.hash_order", "id.bytes", "id.offset")
_GROUP_COLUMNS = ("group", "group.members", "group.start", "group.hash", "group.split")


class ColumnWriter:
    """Writes columns side by side. One that equals an earlier column, or one of the parent, shares its files."""

    def __init__(self, location: Location, parent: Snapshot | None, threads: Executor) -> None:
        self._location, self._parent, self._threads = location, parent, threads
        self._of_parent = {_content(info): name for name, info in (parent.index.columns if parent else {}).items()}
        self._own: dict[tuple[str, str], str] = {}
        self._pending: list[Future[None]] = []
        self._held = 0
        self.columns: dict[str, ColumnInfo] = {}
        self.shared: set[str] = set()
        """The parent's files that these columns need."""

    def write(self, name: str, values: np.ndarray) -> None:
        """The values must not change afterwards."""
        values, info = as_stored(values)
        if _content(info) in self._of_parent:
            self.take_over(name, self._of_parent[_content(info)])
        elif (first_name := self._own.setdefault(_content(info), name)) != name:
            self.columns[name] = info.model_copy(update={"stored_as": first_name})
        else:
            self.columns[name] = info
            self._pending.append(self._threads.submit(store_column, self._location, name, values, info))
            self._held += values.nbytes
            if self._held > _HELD_BYTES:
                self.wait()

    def parent_has(self, name: str) -> bool:
        return self._parent is not None and name in self._parent.index.columns

    def take_over(self, name: str, name_in_parent: str | None = None) -> None:
        assert self._parent is not None
        info = self._parent.index.columns[name_in_parent or name]
        stored_as = info.stored_as or name_in_parent or name
        self.columns[name] = info.model_copy(update={"stored_as": None if stored_as == name else stored_as})
        self.shared.update(column_keys(name, self.columns[name]))

    def wait(self) -> None:
        self._held = 0
        while self._pending:
            self._pending.pop().result()


def _content(info: ColumnInfo) -> tuple[str, str]:
    return info.dtype, info.checksum


class IndexBuilder:
    """Each method writes the columns of one concern."""

    def __init__(self, location: Location, shards: Sequence[ShardInfo], rows: IndexRows, writer: ColumnWriter) -> None:
        self._location, self._shards, self._rows, self._writer = location, shards, rows, writer

    def splits(self) -> tuple[np.ndarray, list[str]]:
        """Returns each record's split, and the splits' names."""
        numbers, labels = self._rows.load_labels("split") if self._shards else (np.empty(0, np.int32), [])
        names = sorted(_in_use(numbers, labels))
        if not names:
            raise DataError(f"No example is left to write to {self._location}.")
        if len(names) > REFERENCE_ONLY:
            raise DataError(f"Found {len(names)} splits, such as {names[:3]}; a dataset has 255 at most.")
        split = _renumbered(numbers, labels, names, REFERENCE_ONLY)
        self._writer.write("split", split)
        for suffix, chosen in [("", split != REFERENCE_ONLY), *((i, split == i) for i in range(len(names)))]:
            if not chosen.all():
                self._writer.write(f"members{suffix}", np.flatnonzero(chosen))
        return split, names

    def ids(self) -> None:
        """Refuses a repeated id."""
        if self._rows.unchanged("id.bytes"):
            for name in _ID_COLUMNS:
                self._writer.take_over(name)
            return
        hashes = self._rows.load("id.hash")
        order = np.argsort(hashes)
        hashes = hashes[order]
        repeated = np.flatnonzero(hashes[1:] == hashes[:-1])
        if len(repeated):
            raise self._repeated_id(*sorted(order[repeated[0] : repeated[0] + 2].tolist()))
        self._writer.write("id.sorted_hash", hashes)
        self._writer.write("id.hash_order", order)
        del hashes, order
        self._writer.write("id.bytes", self._rows.load("id.bytes"))
        self._writer.write("id.offset", offsets(self._rows.load("id.size")))

    def records(self, column_groups: Sequence[ColumnGroup]) -> None:
        if self._rows.unchanged("digest"):
            self._writer.take_over("digest")
        else:
            self._writer.write("digest", self._rows.load("digest"))
        for group in column_groups:
            unused = [group.unused_column(place) for place, name in enumerate(group.fields) if name is None]
            stored = [*map(group.column, ("offset", "extra_pieces", "entry_digest")), *unused]
            if self._rows.unchanged(group.column("size")) and all(map(self._writer.parent_has, stored)):
                for name in stored:
                    self._writer.take_over(name)
                continue
            sizes = self._rows.load(group.column("size"))
            self._writer.write(group.column("offset"), offsets(sizes))
            self._writer.write(group.column("extra_pieces"), offsets(extra_pieces(sizes)))
            del sizes
            for name in (group.column("entry_digest"), *unused):
                self._writer.write(name, self._rows.load(name))

    def groups(self, split: np.ndarray, may_cross_splits: bool) -> str | None:
        """Refuses a group in two splits, unless that is allowed. Returns the groups' share of the fingerprint."""
        hashes, is_reference = self._rows.load("group"), split == REFERENCE_ONLY
        self._writer.write(REFERENCE_GROUPS, hashes * is_reference)
        hashes[is_reference] = 0
        if not hashes.any():
            return None
        if self._rows.unchanged("group") and self._rows.unchanged("split"):
            for name in _GROUP_COLUMNS:
                self._writer.take_over(name)
            return checksum(hashes)
        members = np.lexsort((split, hashes))[np.count_nonzero(hashes == 0) :]
        ordered = hashes[members]
        new_name, new_split = ordered[1:] != ordered[:-1], split[members[1:]] != split[members[:-1]]
        crossing = np.flatnonzero(new_split & ~new_name)
        if len(crossing) and not may_cross_splits:
            raise self._group_in_two_splits(*sorted(members[crossing[0] : crossing[0] + 2].tolist()))
        fresh = np.append(True, new_name | new_split)
        starts = np.flatnonzero(fresh)
        # Records without a group get one more group, which has no members.
        group = np.full(len(hashes), len(starts), np.min_scalar_type(len(starts)))
        group[members] = np.cumsum(fresh) - 1
        self._writer.write("group", group)
        self._writer.write("group.members", members)
        self._writer.write("group.start", np.append(starts, [len(members), len(members)]))
        self._writer.write("group.hash", ordered[starts])
        self._writer.write("group.split", split[members[starts]])
        return checksum(hashes)

    def field(self, fields: dict[str, Field], name: str, split: np.ndarray, splits: int) -> tuple[Field, list[int]]:
        """Returns the field with its classes or its number's type, and its total length in each split if it has one."""
        field, totals, one_split = fields[name], [], not split.any()
        for aspect in field.index_columns:
            column = column_name(fields, name, aspect)
            if aspect not in ("length", "value") and self._rows.unchanged(column):
                self._writer.take_over(column, self._rows.name_in_parent(column))
                continue
            if field.kind == "category":
                numbers, labels = self._rows.load_labels(column)
                classes = _classes(name, field, _in_use(numbers, labels))
                field = field.model_copy(update={"classes": classes})
                values = _renumbered(numbers, labels, classes, len(classes))
            elif aspect == "value":
                values = self._numbers(name, column, field.dtype)
                field = field.model_copy(update={"dtype": values.dtype.name})
            else:
                values = self._rows.load(column)
            if aspect == "length":
                totals = [int(values.sum(where=True if one_split else split == i)) for i in range(splits)]
            self._writer.write(column, values)
        return field, totals

    def _numbers(self, name: str, column: str, dtype: str | None) -> np.ndarray:
        try:
            return self._rows.load(column, dtype)
        except InexactError as error:
            raise DataError(
                f"{self._row(error.record)[1]}: field {name!r} is {error.dtype}, which cannot hold {error.value} "
                "exactly. Convert all sources anew, with one type for this column."
            ) from None

    def _row(self, record: int) -> tuple[dict[str, Any], str]:
        return read_row(self._location, self._shards, record)

    def _repeated_id(self, record: int, later_record: int) -> DataError:
        (one, here), (other, there) = self._row(record), self._row(later_record)
        if one["id"] != other["id"]:
            return DataError(
                f"The ids {one['id']!r} in {here} and {other['id']!r} in {there} have one 64-bit hash. "
                "Rename either, or put them into separate datasets."
            )
        return DataError(
            f"The id {one['id']!r} appears in {here} and again in {there}; ids must be unique. "
            "Remove the repeat, or leave `id` out of the config to number examples by file and place."
        )

    def _group_in_two_splits(self, record: int, later_record: int) -> DataError:
        (one, here), (other, there) = self._row(record), self._row(later_record)
        return DataError(
            f"Group {one['group']!r} is in split {one['split']!r} (example {one['id']!r} in {here}) and in "
            f"split {other['split']!r} (example {other['id']!r} in {there}). Keep each group in one split."
        )


def _in_use(numbers: np.ndarray, labels: list[str]) -> list[str]:
    used = np.zeros(len(labels) + 1, bool)
    used[numbers] = True
    return [label for label, is_used in zip(labels, used[:NO_LABEL], strict=True) if is_used]


def _renumbered(numbers: np.ndarray, labels: list[str], classes: Sequence[str], null: int) -> np.ndarray:
    """From the numbers of `labels` to those of `classes`."""
    places = {label: place for place, label in enumerate(classes)}
    return np.array([*(places.get(label, null) for label in labels), null], np.min_scalar_type(null))[numbers]


def _classes(name: str, field: Field, found: list[str]) -> tuple[str, ...]:
    if field.classes is None:
        numeric = all(re.fullmatch(r"-?[0-9]{1,18}", label) for label in found)
        return tuple(sorted(found, key=lambda label: (int(label) if numeric else 0, label)))
    if unknown := sorted(set(found).difference(field.classes)):
        raise DataError(
            f"Field {name!r} has the value {unknown[0]!r}, which is not among its classes; these are fixed at the "
            f"first conversion. {suggest(unknown[0], field.classes)} Convert anew with all `classes` declared."
        )
    return field.classes
