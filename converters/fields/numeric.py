"""Checks the numbers of an array before they are narrowed to the type that a field stores."""

import numpy as np

from converters.fields.arrays import LEVELS, Arrays
from converters.reading.rows import Rows
from jaxdata.fields import Field


def snac_frames(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """Arranges SNAC's levels of T, 2T and 4T codes as T frames of seven."""
    return np.stack([a, b[::2], c[::4], c[1::4], b[1::2], c[2::4], c[3::4]], axis=1)


def require_one_dimension(name: str, arrays: Arrays, rows: Rows) -> None:
    wide = (arrays.outer == LEVELS) | ((arrays.outer > 1) & (arrays.inner > 1))
    rows.reject(wide, "wrong_shape", lambda row: f"{name}: expected one dimension, found {arrays.shape(row)}")


def integers(name: str, field: Field, arrays: Arrays, rows: Rows, reason: str) -> np.ndarray:
    """Whole numbers from 0 that lie below the field's `size`. A row with any other is rejected for this reason."""
    values, size = whole_numbers(name, arrays, rows), field.size or 1 << 31
    # Read as unsigned, a negative number is a large one, so one pass checks both ends.
    unsigned = values.view(f"u{values.itemsize}") if values.dtype.kind == "i" else values
    limit = min(size, np.iinfo(values.dtype).max + 1) if values.dtype.kind == "i" else size
    if len(values) and (unsigned.max().item() >= limit or (values.dtype.kind == "f" and values.min() < 0)):
        outside = (values < 0) | (values >= size)
        arrays.reject(rows, outside, reason, f"{name}: expected 0 to {size - 1}")
        values = np.where(outside, 0, values)
    return values.astype(field.dtype, copy=False)


def whole_numbers(name: str, arrays: Arrays, rows: Rows) -> np.ndarray:
    """The values, of which floats such as 12.0 are admitted."""
    values = arrays.values
    if values.dtype.kind != "f":
        return values
    broken = ~np.isfinite(values) | (values != np.floor(values))
    arrays.reject(rows, broken, "not_an_integer", f"{name}: expected integers")
    return np.where(broken, 0, values).astype(np.float64)


def floats(name: str, field: Field, arrays: Arrays, rows: Rows, reason: str) -> np.ndarray:
    """Numbers that are finite in the field's `dtype`. A row with any other is rejected for this reason."""
    with np.errstate(over="ignore", invalid="ignore"):
        values = arrays.values.astype(field.dtype, copy=False)
    # By their bits, infinity and NaN are the greatest values of each sign; integers compare far faster than float16.
    ends = (
        (np.array(np.inf, values.dtype), f"i{values.itemsize}"),
        (np.array(-np.inf, values.dtype), f"u{values.itemsize}"),
    )
    if len(values) and any(values.view(bits).max() >= infinity.view(bits) for infinity, bits in ends):
        arrays.reject(rows, ~np.isfinite(values), reason, f"{name}: expected finite {values.dtype} values")
    return values
