"""The kinds that hold plain numbers: `array`, `vector` and `timings`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal

import numpy as np

from converters.fields import numeric
from converters.fields.arrays import FLAT, LEVELS, Arrays, as_numbers, gather
from converters.fields.shapes import ArrayShapes, Shapes
from converters.fields.spec import FieldSpec, Keys, Made, Maker, Positive, Target, present
from converters.reading.rows import Rows
from jaxdata.errors import DataError
from jaxdata.fields import Ragged

if TYPE_CHECKING:
    from jaxdata.store.format.tokenizer import LoadedTokenizer


def length_column(field: str) -> str:
    """The column in which a dataset that is the source gives the tokens or frames of a stored field, as integers."""
    return f"__length__{field}"


class ArraySpec(FieldSpec):
    """`kind: array` stores any number of numbers or vectors, such as a weight or a teacher's logits for each token.

    ```yaml
    weights: {kind: array, per: text}
    ```
    """

    per: str | None = None
    """The field for each of whose tokens or frames there is one number or vector. A row with another count is
    rejected. The end token that a layout adds to a text does not count."""
    dim: Positive | None = None
    """The numbers in each vector. By default the shapes tell it, and a flat list holds single numbers."""
    dtype: Literal["int8", "uint8", "int16", "uint16", "int32", "float16", "float32"] | None = None
    """The stored type, and that of raw bytes. By default integers and booleans are int32, float16 stays so, and other
    floats are float32."""

    def shapes(self, name: str) -> Shapes | None:
        return None if self.dim and self.dtype else ArrayShapes(name, self.columns(name), self.dtype)

    def describe(self, name: str, tokenizer: "LoadedTokenizer | None") -> Keys:
        return {"width": self.dim, "dtype": self.dtype, "per": self.per}

    def maker(self, target: Target) -> Maker:
        name, field, is_guessed = target.name, target.field, "dtype" in target.guessed

        def make(rows: Rows) -> Ragged:
            column = as_numbers(rows.column(self.columns(name)[0]))
            arrays = gather(column, rows, name, None if is_guessed else self.dtype)
            if is_guessed and self.dtype != "float32":
                self._refuse_rounding(name, arrays, rows)
            if np.dtype(field.dtype).kind == "f":
                return _in_items(
                    name, arrays, numeric.floats(name, field, arrays, rows, "non_finite_number"), self.dim, rows
                )
            values, limits = numeric.whole_numbers(name, arrays, rows), np.iinfo(str(field.dtype))
            outside = (values < limits.min) | (values > limits.max)
            arrays.reject(rows, outside, "number_out_of_range", f"{name}: expected {field.dtype} values")
            return _in_items(name, arrays, np.where(outside, 0, values).astype(field.dtype), self.dim, rows)

        return make

    def _refuse_rounding(self, name: str, arrays: Arrays, rows: Rows) -> None:
        values = arrays.values[np.isfinite(arrays.values)]
        with np.errstate(over="ignore", invalid="ignore"):
            if values.dtype.kind == "f" and (values.astype(self.dtype) != values).any():
                raise DataError(
                    f"Field {name!r} began as {self.dtype}, and near {rows.place(0)} has values which that would "
                    f"round. Set fields.{name}.dtype=float32."
                )

    def check(self, name: str, made: Mapping[str, Made], rows: Rows) -> None:
        if self.per is None:
            return
        own = made[name].lengths
        wanted = made[self.per].lengths if self.per in made else np.asarray(rows.column(length_column(self.per)))
        rows.reject(
            present(made[name]) & (own != wanted),
            "wrong_length",
            lambda row: f"{name}: expected one value for each of the {wanted[row]} in {self.per}, found {own[row]}",
        )


class VectorSpec(FieldSpec):
    """`kind: vector` stores one vector of float32, such as a speaker's embedding."""

    dim: Positive | None = None
    """The floats in the vector. The default is the commonest size in the first rows."""

    def shapes(self, name: str) -> Shapes | None:
        return None if self.dim else Shapes(name, self.columns(name))

    def describe(self, name: str, tokenizer: "LoadedTokenizer | None") -> Keys:
        return {"width": self.dim}

    def maker(self, target: Target) -> Maker:
        name = target.name

        def make(rows: Rows) -> Ragged:
            arrays = gather(rows.column(self.columns(name)[0]), rows, name, None)
            numeric.require_one_dimension(name, arrays, rows)
            fits, expected = arrays.sizes == self.dim, f"{name}: expected {self.dim} values"
            rows.reject(~fits & arrays.present, "wrong_dim", lambda row: f"{expected}, found {arrays.shape(row)}")
            values = numeric.floats(name, target.field, arrays, rows, "non_finite_vector")
            values = values if fits.all() else values[np.repeat(fits, arrays.sizes)]
            return Ragged(values.reshape(-1, self.dim or 1), fits.astype(np.int64), arrays.present)

        return make


class TimingsSpec(FieldSpec):
    """`kind: timings` stores `[spans, 3]`: for each span of text its first token, its end token and its first frame."""

    def maker(self, target: Target) -> Maker:
        name, field = target.name, target.field

        def make(rows: Rows) -> Ragged:
            arrays = gather(rows.column(self.columns(name)[0]), rows, name, None)
            return _in_items(
                name, arrays, numeric.integers(name, field, arrays, rows, "bad_timings"), field.width, rows
            )

        return make


def _in_items(name: str, arrays: Arrays, values: np.ndarray, width: int | None, rows: Rows) -> Ragged:
    """Cuts the checked values of each row into items of `width` numbers, or into single numbers."""
    is_flat = arrays.outer == FLAT
    if width is None:
        fits = is_flat | (arrays.sizes == 0)
    else:
        fits = np.where(is_flat, arrays.sizes % width == 0, (arrays.inner == width) | (arrays.sizes == 0))
    fits &= arrays.outer != LEVELS
    expected = f"{name}: expected {'a flat list' if width is None else f'[length, {width}]'}"
    rows.reject(~fits, "wrong_shape", lambda row: f"{expected}, found {arrays.shape(row)}")
    values = values if fits.all() else values[np.repeat(fits, arrays.sizes)]
    lengths = np.where(fits, arrays.sizes // (width or 1), 0)
    return Ragged(values if width is None else values.reshape(-1, width), lengths, arrays.present)
