"""Any column of arrays (Arrow lists, Python lists, numpy arrays, raw or .npy bytes) in one flat form."""

import re
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from converters.audio import is_audio
from converters.fields.scalars import plain, shown
from converters.formats.members import container_of, decode, load_json
from converters.reading.rows import BadRow, Column, Rows, cells
from jaxdata.errors import ConfigError
from jaxdata.fields import Ragged

FLAT, LEVELS = -1, -2
"""In place of a first axis: one dimension; three lists of T, 2T and 4T values."""

_LISTS = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray, pa.ListViewArray, pa.LargeListViewArray)


class Arrays(NamedTuple):
    values: np.ndarray
    """All rows end to end, each in C order."""
    sizes: np.ndarray
    outer: np.ndarray
    """Each row's first axis, or `FLAT` or `LEVELS`."""
    present: np.ndarray

    @property
    def inner(self) -> np.ndarray:
        """Each row's second axis, or 0."""
        return np.where(self.outer > 0, self.sizes // np.maximum(self.outer, 1), 0)

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.sizes) - self.sizes

    def shape(self, row: int) -> str:
        if self.outer[row] == LEVELS:
            return "three SNAC levels"
        return str([int(self.sizes[row])] if self.outer[row] == FLAT else [int(self.outer[row]), int(self.inner[row])])

    def reject(self, rows: Rows, bad: np.ndarray, reason: str, detail: str) -> None:
        """Rejects the rows that hold a value marked in `bad`, and shows the first such value."""
        places = np.flatnonzero(bad)
        found, first = np.unique(np.searchsorted(np.cumsum(self.sizes), places, side="right"), return_index=True)
        for row, value in zip(found.tolist(), self.values[places[first]].tolist(), strict=True):
            rows.reject(row, reason, f"{detail}, found {value}")


def gather(column: Column, rows: Rows, name: str, raw: str | None) -> Arrays:
    """Bytes that are no .npy hold little-endian values of the dtype `raw`. Other values reject their rows."""
    if isinstance(column, pa.FixedShapeTensorArray):  # its storage is flat, and may be permuted
        column = [cell.to_numpy() if cell.is_valid else None for cell in column]
    column = plain(column)
    if isinstance(column, Ragged):
        lengths = np.asarray(column.lengths, np.int64)
        present = np.ones(len(lengths), bool) if column.present is None else column.present
        if column.values.ndim == 1:
            return Arrays(column.values, lengths, np.full(len(lengths), FLAT), present)
        return Arrays(column.values.reshape(-1), lengths * column.values.shape[1], lengths, present)
    if isinstance(column, list) and all(cell is None or _is_plain_list(cell) for cell in column):
        try:
            lists = _from_lists(pa.array(column), rows, name)
        except (pa.ArrowException, OverflowError, UnicodeError, TypeError):
            lists = None
    else:
        lists = None if isinstance(column, list) else _from_lists(column, rows, name)
    return lists or _from_cells(column if isinstance(column, list) else column.to_pylist(), rows, name, raw)


def refuse_idle_dtype(name: str, column: Column) -> None:
    """For a field whose `dtype` only says how to read raw bytes."""
    values = [] if isinstance(column, Ragged) else [cell for cell in cells(plain(column)[:64]) if cell is not None]
    if values and all(isinstance(cell, list) for cell in values):
        raise ConfigError(
            f"fields.{name}.dtype has no effect, since it is the type of raw bytes, and the rows have none."
        )


def _is_plain_list(cell: Any) -> bool:
    """Not one of booleans, which would pass for numbers among those of other rows."""
    if type(cell) is not list:
        return False
    inner = cell[0] if cell and type(cell[0]) is list else cell
    return not inner or type(inner[0]) is not bool


def _lengths(lists: pa.Array) -> np.ndarray:
    return pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)


def _from_lists(column: pa.Array, rows: Rows, name: str) -> Arrays | None:
    """None unless the column is lists, or lists of lists, of numbers."""
    if not isinstance(column, _LISTS):
        return None
    child = column.flatten()
    nested = isinstance(child, _LISTS)
    leaves = child.flatten() if nested else child
    if not (pa.types.is_integer(leaves.type) or pa.types.is_floating(leaves.type) or pa.types.is_null(leaves.type)):
        return None
    sizes, outer = _lengths(column), np.full(len(column), FLAT)
    if nested:
        inner, outer = _lengths(child), sizes
        ends = np.cumsum(outer)
        before = np.append(0, np.cumsum(inner))
        sizes = before[ends] - before[ends - outer]
        uneven = np.flatnonzero(inner != np.repeat(sizes // np.maximum(outer, 1), outer))
        outer = outer.copy()
        for row in np.unique(np.searchsorted(ends, uneven, side="right")).tolist():
            with rows.rejecting(row, name):
                outer[row] = _levels(inner[ends[row] - outer[row] : ends[row]].tolist())
    if leaves.null_count:
        places = np.flatnonzero(leaves.is_null().to_numpy(zero_copy_only=False))
        holed = np.unique(np.searchsorted(np.cumsum(sizes), places, side="right"))
        rows.reject(holed, "null_value", f"{name}: a list holds a null")
    if pa.types.is_null(leaves.type):
        values = np.zeros(len(leaves), np.int64)
    else:
        values = (leaves.fill_null(pa.array([0]).cast(leaves.type)[0]) if leaves.null_count else leaves).to_numpy()
    return Arrays(values, sizes, outer, column.is_valid().to_numpy(zero_copy_only=False))


def _levels(lengths: list[int]) -> int:
    if lengths != [lengths[0], 2 * lengths[0], 4 * lengths[0]]:
        raise BadRow("uneven_lengths", f"expected lists of one length, found lengths {lengths[:12]}")
    return LEVELS


def _from_cells(cells: list[Any], rows: Rows, name: str, raw: str | None) -> Arrays:
    arrays, sizes, outer = [], [0] * len(cells), [FLAT] * len(cells)
    for row, cell in enumerate(cells):
        if cell is None:
            continue
        if type(cell) is np.ndarray and cell.ndim == 2 and cell.dtype.kind in "iuf":
            outer[row] = len(cell)
        else:
            try:
                if rows.untyped and isinstance(cell, str):
                    cell = load_json(cell.encode(errors="replace"))
                cell, outer[row] = _array(cell, raw)
            except BadRow as fault:
                rows.reject(row, fault.reason, f"{name}: {fault.detail}")
                continue
        if cell.size:
            arrays.append(cell.ravel())
            sizes[row] = cell.size
    values = np.concatenate(arrays) if arrays else np.zeros(0, np.int64)
    present = np.array([cell is not None for cell in cells], bool)
    native = values.astype(values.dtype.newbyteorder("="), copy=False)
    return Arrays(native, np.array(sizes, np.int64), np.array(outer, np.int64), present)


def _array(cell: Any, raw: str | None) -> tuple[np.ndarray, int]:
    if isinstance(cell, bytes):
        container = container_of(cell)
        cell = decode(container, cell) if container else _raw(cell, raw)
    if isinstance(cell, dict) and cell and all(isinstance(each, np.ndarray) for each in cell.values()):
        if len(cell) > 1:
            raise BadRow("wrong_type", f"expected one array, found several: {', '.join(map(str, cell)):.100}")
        (cell,) = cell.values()
    if isinstance(cell, str | dict | int | float):
        raise BadRow("wrong_type", f"expected an array of numbers, found {shown(cell)}")
    try:
        array = np.asarray(cell)
    except ValueError:
        levels = [_level(level) for level in cell]
        array = np.concatenate(levels)
        return array, _levels([len(level) for level in levels])
    if array.dtype.kind not in "iuf":
        if array.dtype == object and any(each is None for each in array.ravel()[: 1 << 20] if array.ndim):
            raise BadRow("null_value", "a list holds a null")
        raise BadRow("wrong_type", f"expected an array of numbers, found {shown(array)}")
    while array.ndim > 2 and len(array) == 1:  # a batch of one, as codecs return it
        array = array[0]
    if array.ndim not in (1, 2):
        raise BadRow("wrong_shape", f"expected one or two dimensions, found {shown(array)}")
    return array, len(array) if array.ndim == 2 else FLAT


def _level(level: Any) -> np.ndarray:
    try:
        array = np.asarray(level)
    except ValueError:
        array = np.array(None)
    if array.dtype.kind not in "iuf" or array.ndim == 0 or array.size != array.shape[-1]:
        raise BadRow("uneven_lengths", "expected lists of numbers, all of one length")
    return array.ravel()


def _raw(data: bytes, dtype: str | None) -> np.ndarray:
    if is_audio(data):
        raise BadRow("wrong_type", "found audio, which needs a `codec`")
    if dtype is None:
        raise BadRow("wrong_type", "found bytes that are no .npy; for raw values, give their `dtype`")
    if len(data) % np.dtype(dtype).itemsize:
        raise BadRow("wrong_shape", f"{len(data)} bytes are no whole number of {dtype} values")
    return np.frombuffer(data, np.dtype(dtype).newbyteorder("<"))


def as_numbers(column: Column, untyped: bool = False) -> Column:
    """Booleans as 0 and 1, for a mask. `gather` alone refuses them, since they are no tokens or codes."""
    if untyped and isinstance(column, list):
        column = [re.sub("(?i)false", "0", re.sub("(?i)true", "1", c)) if isinstance(c, str) else c for c in column]
    if isinstance(column, list):
        return [np.asarray(cell, np.int8) if _is_of_booleans(cell) else cell for cell in column]
    is_boolean = isinstance(column, pa.Array) and getattr(column.type, "value_type", None) == pa.bool_()
    return column.cast(pa.large_list(pa.int8())) if isinstance(column, pa.Array) and is_boolean else column


def _is_of_booleans(cell: object) -> bool:
    if isinstance(cell, np.ndarray):
        return cell.dtype == bool
    return isinstance(cell, list) and all(type(each) is bool for each in cell)
