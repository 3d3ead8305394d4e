"""The first rows of a source, from which inference learns its columns."""

import functools
import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import pyarrow as pa

from converters.fields.scalars import labels, plain
from converters.reading.reader import Reader, Unit
from converters.reading.rows import Rows, cells
from jaxdata.errors import DataError

SAMPLE_ROWS = 1000
_SAMPLE_BYTES = 32 << 20
_MAX_COLUMNS = 1000
_CELLS = 256


def batches_of(reader: Reader, units: Iterable[Unit], columns: Collection[str] | None) -> Iterator[Rows]:
    return (rows for unit in units for rows in reader.sample(unit, columns) if len(rows))


def first_batches(batches: Iterator[Rows], wanted: int = SAMPLE_ROWS) -> list[Rows]:
    """Enough of them to hold the rows wanted, unless those are large."""
    found, count, size = [], 0, 0
    for rows in batches:
        found.append(rows)
        count, size = count + len(rows), size + rows.size
        if count >= wanted or size >= _SAMPLE_BYTES:
            break
    return found


def require_rows(batches: list[Rows]) -> None:
    if not batches:
        raise DataError("The source has no rows. Check `source` and `format`.")


def require_readable_row(batches: list[Rows], where: str) -> None:
    if not any(rows.kept.any() for rows in batches):
        row, (reason, detail) = next(iter(batches[0].rejected.items()))
        raise DataError(f"None of the first rows of {where} can be read. {batches[0].place(row)}: {reason}: {detail}.")


def first_file(units: Iterable[Unit]) -> str:
    return next((unit.files[0] if unit.files else unit.name for unit in units), "the source")


class Sample:
    """All columns of the first rows."""

    def __init__(self, reader: Reader, units: Iterable[Unit]) -> None:
        self.where = first_file(units)
        self.batches = first_batches(batches_of(reader, units, None))
        require_rows(self.batches)
        self.values = functools.cache(self._values)

    def __len__(self) -> int:
        return sum(map(len, self.batches))

    @functools.cached_property
    def columns(self) -> list[str]:
        """By their dotted names, with structs opened."""
        leaves = (leaf for rows in self.batches for leaf in itertools.islice(rows.leaves(), _MAX_COLUMNS))
        return list(dict.fromkeys(name for name, _ in leaves))

    @property
    def untyped(self) -> bool:
        return all(rows.untyped for rows in self.batches)

    @property
    def clip_columns(self) -> list[str]:
        """The columns whose paths the reader has resolved to audio files."""
        return list(dict.fromkeys(name for rows in self.batches for name in rows.clips))

    def _values(self, column: str) -> list[Any]:
        """Some of a column's values that are neither null nor structs."""
        found: list[Any] = []
        for rows in self.batches:
            some = plain(rows.column(column))
            if isinstance(some, pa.Array):
                some = some.drop_null()[:_CELLS]
            try:
                found += [cell for cell in cells(some) if cell is not None and not isinstance(cell, dict)][:_CELLS]
            except UnicodeError:
                found.append("")
        return found

    def has_nulls(self, column: str) -> bool:
        for rows in self.batches:
            some = rows.column(column)
            if isinstance(some, list):
                if any(cell is None and row not in rows.rejected for row, cell in enumerate(some)):
                    return True
            elif getattr(some, "null_count", 0):
                return True
        return False

    def has_row_with_several(self, columns: Collection[str]) -> bool:
        table = (zip(*(cells(rows.column(name)) for name in columns), strict=True) for rows in self.batches)
        return any(sum(cell is not None for cell in row) > 1 for rows in table for row in rows)

    def are_ids(self, column: str) -> bool:
        """Whether each row has a value of its own."""
        ids = []
        for rows in self.batches:
            found = labels(rows.column(column), Rows({}, rows.keys), column).to_pylist()
            ids += [each for row, each in enumerate(found) if row not in rows.rejected]
        return all(ids) and len(set(ids)) == len(ids)
