"""A batch of source rows in columns, with the rejections among them."""

import collections
import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxdata.fields import Ragged

Column: TypeAlias = pa.Array | list[Any] | Ragged
"""A list holds None, numbers, strings, bytes, arrays, or lists and mappings of these."""

KEY = "__key__"
SPLIT = "__split__"
"""The column of a corpus's own splits. Readers give it only when it is asked for, so it never becomes a field."""
BATCH_ROWS = 2048
BATCH_BYTES = 8 << 20
_LISTED_DEPTH = 4
Item = TypeVar("Item")


class BadRow(Exception):
    """Says why one row cannot be converted. Whoever catches it rejects that row, and the conversion goes on.

    ```python
    except BadRow as fault:
        rows.reject(row, fault.reason, fault.detail)
    ```
    """

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail


class Rows:
    """A batch of source rows, as a reader gives them.

    ```python
    rows = Rows({"text": ["hello", ""]}, keys=range(2))
    rows.reject(1, "blank", "the text is empty")
    ```

    `keys` tell the rows of a file apart: tar keys, or row numbers from 0. They are the column `__key__`.
    For the ledger, `place` says where row i lies (default: "row <key>") and `files` in which file (default:
    the unit's first). `ids` replaces the default ids. Rows marked in `reference_only` are stored in no split.
    `faults` has for each row either None, or the reason and the detail for which it is rejected.
    """

    def __init__(
        self,
        columns: Mapping[str, Column],
        keys: Sequence[Any],
        *,
        place: Callable[[int], str] | None = None,
        files: Sequence[str] | None = None,
        ids: Sequence[str] | None = None,
        reference_only: np.ndarray | None = None,
        size: int = 0,
        clips: Mapping[str, list[Any]] | None = None,
        untyped: bool = False,
        faults: Iterable[tuple[str, str] | None] = (),
    ) -> None:
        self.columns, self.keys, self.files, self.ids, self.reference_only = columns, keys, files, ids, reference_only
        self.place = place or (lambda row: f"row {keys[row]}")
        self.size = size
        """Roughly the source bytes that it covers, for progress and estimates. 0 if unknown."""
        self.clips = clips or {}
        """The audio that a column of paths names, as a `Clip` for each row. The column itself stays text."""
        self.untyped = untyped
        """Every cell is text, as in a CSV file, so a field of numbers has to parse it."""
        self.rejected = {row: fault for row, fault in enumerate(faults) if fault}
        self.levels: dict[str, list[Any]] = {}
        """Once the fields are made: for each one that comes from audio, the `Levels` of each clip that was decoded."""

    @classmethod
    def from_dicts(cls, records: Sequence[Mapping[str, Any]], keys: Sequence[Any], **others: Any) -> "Rows":
        return cls(_Transposed(records), keys, **others)

    def __len__(self) -> int:
        return len(self.keys)

    def reject(self, rows: int | Iterable[int] | np.ndarray, reason: str, detail: str | Callable[[int], str]) -> None:
        """Rejects one row, several, or those of a mask. A row keeps the first reason given."""
        if isinstance(rows, np.ndarray):
            rows = (np.flatnonzero(rows) if rows.dtype == bool else rows).tolist()
        for row in [int(rows)] if isinstance(rows, int | np.integer) else rows:
            if row not in self.rejected:
                self.rejected[row] = reason, detail if isinstance(detail, str) else detail(row)

    @contextlib.contextmanager
    def rejecting(self, row: int, field: str) -> Iterator[None]:
        """A `BadRow` inside the block ends the block, and rejects this row for the sake of this field."""
        try:
            yield
        except BadRow as fault:
            self.reject(row, fault.reason, f"{field}: {fault.detail}")

    @property
    def kept(self) -> np.ndarray:
        """A mask of the rows that are not rejected."""
        mask = np.ones(len(self), bool)
        mask[list(self.rejected)] = False
        return mask

    def slice(self, start: int, stop: int) -> "Rows":
        """Some neighbouring rows, with their rejections and their share of the size."""
        return self.take(range(len(self))[start:stop])

    def take(self, numbers: Sequence[int]) -> "Rows":
        """These rows, in this order, with their rejections and their share of the size."""

        def pick(column: Any) -> Any:
            return None if column is None else take(column, numbers)

        return Rows(
            _Taken(self.columns, numbers),
            pick(self.keys),
            place=lambda row: self.place(numbers[row]),
            files=pick(self.files),
            ids=pick(self.ids),
            reference_only=pick(self.reference_only),
            size=self.size * len(numbers) // max(len(self), 1),
            clips={name: pick(clips) for name, clips in self.clips.items()},
            untyped=self.untyped,
            faults=map(self.rejected.get, numbers) if self.rejected else (),
        )

    def add_columns(self, columns: Mapping[str, Column]) -> None:
        """Adds columns, which replace any of the same names."""
        self.columns = collections.ChainMap(dict(columns), cast(dict[str, Column], self.columns))

    def audio(self, path: str) -> list[Any]:
        """A column's cells as a codec takes them: with a `Clip` in place of each path."""
        if path in self.clips:
            return self.clips[path]
        column = self.column(path)
        if isinstance(column, pa.StructArray) and (decoded := _decoded_audio(column)) is not None:
            return decoded
        return cells(column)

    def find(self, path: str) -> Column | None:
        """A column, or with dots what is inside one. None if no row has it."""
        if path == KEY and KEY not in self.columns:
            return list(self.keys)
        found = _find(self.columns, path)
        return self.clips.get(path) if found is None else found

    def column(self, path: str) -> Column:
        """Like `find`, with nulls for a column that no row has."""
        found = self.find(path)
        return pa.nulls(len(self)) if found is None else found

    def leaves(self) -> Iterator[tuple[str, Column]]:
        """Every column by its dotted name, with structs and mappings opened."""
        return _leaves(self.columns, "", _LISTED_DEPTH)


def in_batches(items: Iterable[Item], size_of: Callable[[Item], int]) -> Iterator[tuple[list[Item], int]]:
    """Gathers a source's rows into batches of a few megabytes, and gives each with its size."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if len(batch) == BATCH_ROWS or size >= BATCH_BYTES:
            yield batch, size
            batch, size = [], 0
    if batch:
        yield batch, size


def outer_columns(names: Iterable[str], wanted: Collection[str] | None) -> list[str]:
    """Those of a table's columns that are wanted, or that a wanted dotted name reaches into. None wants all."""
    return [name for name in names if wanted is None or any(f"{each}.".startswith(f"{name}.") for each in wanted)]


def rough_size(value: Any, depth: int = _LISTED_DEPTH) -> int:
    """About how many bytes of memory a cell takes."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, list) and value and depth:
        return len(value) * rough_size(value[0], depth - 1)
    if isinstance(value, dict) and depth:
        return sum(rough_size(each, depth - 1) for each in value.values())
    return getattr(value, "nbytes", 32)


def cells(column: Column) -> list[Any]:
    """A column as Python values."""
    if isinstance(column, Ragged):
        pieces = np.split(column.values, np.cumsum(column.lengths)[:-1])
        return [each if column.present is None or column.present[i] else None for i, each in enumerate(pieces)]
    if isinstance(column, list):
        return column
    if getattr(column.type, "unit", None) == "ns":
        # Python's times end at microseconds. Left to itself, pyarrow takes those of pandas where it has them.
        kind = pa.timestamp("us", column.type.tz) if pa.types.is_timestamp(column.type) else None
        coarse = column.cast(kind or str(column.type).replace("ns", "us"), safe=False)
        exact, texts = pc.equal(coarse.cast(column.type), column).to_pylist(), column.cast(pa.string()).to_pylist()
        return [time if fits else text for time, fits, text in zip(coarse.to_pylist(), exact, texts, strict=True)]
    return column.to_pylist()


def first_values(rows: Rows, count: int = 8) -> dict[str, list[Any]]:
    """The values in the first rows that are not null, for each column by its dotted name."""
    found = {}
    for name, column in rows.slice(0, count).leaves():
        with contextlib.suppress(UnicodeError):  # parquet does not promise that its strings are UTF-8
            found[name] = [cell for cell in cells(column) if cell is not None]
    return found


def _decoded_audio(column: pa.StructArray) -> list[Any] | None:
    """Mono `{array, sampling_rate}` cells with numpy arrays, since a Python float for each sample is slow."""
    inside = _inside(column)
    arrays: Any = inside.get("array")
    if "sampling_rate" not in inside or not isinstance(arrays, pa.ListArray | pa.LargeListArray) or arrays.null_count:
        return None
    if not pa.types.is_floating(arrays.type.value_type):
        return None
    pairs = zip(arrays, cells(inside["sampling_rate"]), strict=True)
    return [{"array": each.values.to_numpy(zero_copy_only=False), "sampling_rate": rate} for each, rate in pairs]


def take(column: Any, numbers: Sequence[int]) -> Any:
    """Some cells of a column, or of any other sequence."""
    if isinstance(column, Ragged):
        lengths, places = np.asarray(column.lengths), np.asarray(numbers, np.int64)
        starts, taken = (np.cumsum(lengths) - lengths)[places], lengths[places]
        values = np.arange(taken.sum()) + np.repeat(starts - (np.cumsum(taken) - taken), taken)
        return Ragged(column.values[values], taken, None if column.present is None else column.present[places])
    if isinstance(numbers, range):
        return column[numbers.start : numbers.stop : numbers.step]
    if isinstance(column, pa.Array | np.ndarray):
        return column.take(np.asarray(numbers, np.int64))
    return [column[number] for number in numbers]


class _Taken(Mapping[str, Column]):
    """Some rows of other columns. Only the columns asked for are built."""

    def __init__(self, columns: Mapping[str, Column], numbers: Sequence[int]) -> None:
        self._columns, self._numbers = columns, numbers

    def __getitem__(self, name: str) -> Column:
        return take(self._columns[name], self._numbers)

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)


class _Transposed(Mapping[str, Column]):
    """Records as columns. Only the columns asked for are built, however many keys the records have."""

    def __init__(self, records: Sequence[Any]) -> None:
        self._records = [each if type(each) is dict or isinstance(each, Mapping) else {} for each in records]

    def __getitem__(self, name: str) -> Column:
        if name not in self:
            raise KeyError(name)
        return [record.get(name) for record in self._records]

    def __contains__(self, name: object) -> bool:
        return any(name in record for record in self._records)

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(name for record in self._records for name in record if isinstance(name, str)))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _inside(column: Column) -> Mapping[str, Column]:
    if isinstance(column, list):
        return _Transposed(column)
    if isinstance(column, pa.StructArray):
        return {field.name: pc.struct_field(column, [i]) for i, field in enumerate(column.type)}
    if isinstance(column, pa.MapArray):
        return _Transposed([cell and dict(cell) for cell in column.to_pylist()])
    return {}


def _find(columns: Mapping[str, Column], path: str) -> Column | None:
    if path in columns:
        return columns[path]
    dot = len(path)
    while (dot := path.rfind(".", 0, dot)) > 0:
        if path[:dot] in columns and (found := _find(_inside(columns[path[:dot]]), path[dot + 1 :])) is not None:
            return found
    return None


def _leaves(columns: Mapping[str, Column], prefix: str, depth: int) -> Iterator[tuple[str, Column]]:
    for name, column in columns.items():
        inside = _inside(column) if depth else {}
        if inside:
            yield from _leaves(inside, f"{prefix}{name}.", depth - 1)
        else:
            yield prefix + name, column
