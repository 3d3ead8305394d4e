"""Fields of arrays: tokens, codes, latents, vectors and timings. Values are checked before they are narrowed."""

from typing import Any

import numpy as np

from converters.config import FieldSpec
from converters.fields.arrays import FLAT, LEVELS, Arrays
from converters.reading.rows import Rows
from jaxdata.errors import DataError
from jaxdata.fields import Field
from jaxdata.store.format.examples import Ragged

SNAC_WIDTH = 7


def tokens(name: str, field: Field, arrays: Arrays, rows: Rows) -> Ragged:
    _require_one_dimension(name, arrays, rows)
    return Ragged(_integers(name, field, arrays, rows, "token_out_of_range"), arrays.sizes, arrays.present)


def vector(name: str, field: Field, arrays: Arrays, rows: Rows) -> Ragged:
    _require_one_dimension(name, arrays, rows)
    fits = arrays.sizes == field.width
    rows.reject(
        ~fits & arrays.present,
        "wrong_dim",
        lambda row: f"{name}: expected {field.width} values, found {arrays.shape(row)}",
    )
    values = _floats(name, field, arrays, rows, "non_finite_vector")
    values = values if fits.all() else values[np.repeat(fits, arrays.sizes)]
    return Ragged(values.reshape(-1, field.width or 1), fits.astype(np.int64), arrays.present)


def frames(name: str, spec: FieldSpec, field: Field, arrays: Arrays, rows: Rows, guessed: set[str]) -> Ragged:
    """Codes, latents or timings from one column. `guessed` are the keys that came from a sample."""
    width, (sizes, outer, inner) = field.width or 1, (arrays.sizes, arrays.outer, arrays.inner)
    levels = outer == LEVELS
    flat = (outer == FLAT) & (sizes % width == 0)
    upright, turned = inner == width, outer == width
    is_turned = spec.axes not in (None, "frames_first")
    fits, opposite = (turned, upright) if is_turned else (upright, turned)
    if width == 1:
        fits = upright | turned
    elif "axes" in guessed and (opposite & ~fits).sum() > (fits & ~opposite).sum():
        rows.reject(fits & opposite, "ambiguous_axes", f"{name}: its neighbours are not {spec.axes}; set `axes`")
    fits = fits | flat | (levels & (width == SNAC_WIDTH))
    wanted = f"[{width}, frames]" if is_turned else f"[frames, {width}]"
    reason = {"codes": "wrong_codebooks", "latents": "wrong_dim"}.get(field.kind, "wrong_shape")
    rows.reject(~fits & (sizes > 0), reason, lambda row: f"{name}: expected {wanted}, found {arrays.shape(row)}")
    lengths = np.where(fits, sizes // width, 0)
    if field.kind != "timings":
        rows.reject(arrays.present & (sizes == 0), "no_frames", f"{name}: it is empty")
    values = _values(name, field, arrays, rows, guessed)
    if not levels.any() and (width == 1 or not is_turned):
        values = values if (fits | (sizes == 0)).all() else values[np.repeat(fits, sizes)]
        return Ragged(values.reshape(-1, width), lengths, arrays.present)
    tables = [np.zeros((0, width), values.dtype)]
    for first, length, in_levels in zip(
        *(each[lengths > 0].tolist() for each in (arrays.starts, lengths, levels)), strict=True
    ):
        own = values[first : first + length * width]
        if in_levels:
            tables.append(_snac_frames(own[:length], own[length : 3 * length], own[3 * length :]))
        else:
            tables.append(own.reshape(width, length).T if is_turned else own.reshape(length, width))
    upright_values = np.concatenate(tables, out=np.empty((lengths.sum(), width), values.dtype))
    return Ragged(upright_values, lengths, arrays.present)


def stacked(name: str, field: Field, columns: list[Arrays], rows: Rows) -> Ragged:
    """Codes from a column for each codebook, or for each of SNAC's three levels."""
    snac = len(columns) == 3 and field.width == SNAC_WIDTH
    sizes: Any = np.stack([column.sizes for column in columns], axis=1)
    present: Any = np.stack([column.present for column in columns], axis=1)
    rows.reject(present.any(1) & ~present.all(1), "null_value", f"{name}: one of its columns is null")
    for column in columns:
        _require_one_dimension(name, column, rows)
    even = (sizes == sizes[:, :1] * ([1, 2, 4] if snac else 1)).all(1)
    expected = "lengths T, 2T and 4T" if snac else "columns of one length"
    rows.reject(~even, "uneven_lengths", lambda row: f"{name}: expected {expected}, found {sizes[row].tolist()}")
    lengths = np.where(even, sizes[:, 0], 0)
    rows.reject(present.all(1) & (lengths == 0), "no_frames", f"{name}: it is empty")
    values = [_integers(name, field, column, rows, "code_out_of_range") for column in columns]
    if not even.all():
        values = [each[np.repeat(even, column.sizes)] for each, column in zip(values, columns, strict=True)]
    return Ragged(_snac_frames(*values) if snac else np.stack(values, axis=1), lengths, present.any(1))


def _snac_frames(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """From levels of T, 2T and 4T codes."""
    return np.stack([a, b[::2], c[::4], c[1::4], b[1::2], c[2::4], c[3::4]], axis=1)


def _require_one_dimension(name: str, arrays: Arrays, rows: Rows) -> None:
    wide = (arrays.outer == LEVELS) | ((arrays.outer > 1) & (arrays.inner > 1))
    rows.reject(wide, "wrong_shape", lambda row: f"{name}: expected one dimension, found {arrays.shape(row)}")


def _values(name: str, field: Field, arrays: Arrays, rows: Rows, guessed: set[str]) -> np.ndarray:
    if field.kind != "latents":
        return _integers(name, field, arrays, rows, "code_out_of_range" if field.kind == "codes" else "bad_timings")
    values = _floats(name, field, arrays, rows, "non_finite_latents")
    narrowed = "dtype" in guessed and values.dtype == np.float16 and arrays.values.dtype != np.float16
    if narrowed and ((values != arrays.values) & np.isfinite(arrays.values)).any():
        raise DataError(
            f"Field {name!r} began as float16, and near {rows.place(0)} has {arrays.values.dtype} values. "
            "Set its `dtype`: float32 keeps them, float16 rounds them."
        )
    return values


def _integers(name: str, field: Field, arrays: Arrays, rows: Rows, reason: str) -> np.ndarray:
    values, size = arrays.values, field.size or 1 << 31
    if values.dtype.kind == "f":
        arrays.reject(
            rows, ~np.isfinite(values) | (values != np.floor(values)), "not_an_integer", f"{name}: expected integers"
        )
        values = np.where(np.isfinite(values), values, 0).astype(np.float64)
    # Read as unsigned, a negative number is a large one, so one pass checks both ends.
    unsigned = values.view(f"u{values.itemsize}") if values.dtype.kind == "i" else values
    limit = min(size, np.iinfo(values.dtype).max + 1) if values.dtype.kind == "i" else size
    if len(values) and (unsigned.max().item() >= limit or (values.dtype.kind == "f" and values.min() < 0)):
        outside = (values < 0) | (values >= size)
        arrays.reject(rows, outside, reason, f"{name}: expected 0 to {size - 1}")
        values = np.where(outside, 0, values)
    return values.astype(field.dtype, copy=False)


def _floats(name: str, field: Field, arrays: Arrays, rows: Rows, reason: str) -> np.ndarray:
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
