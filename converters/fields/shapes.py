"""What a column's shapes tell of a field: its width, its orientation and its precision.

A field's width is its number of codebooks, or the dimension of its latents or its vector.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from converters.fields.arrays import FLAT, LEVELS, as_numbers, gather
from converters.reading.rows import Rows
from jaxdata.errors import ConfigError

SNAC_WIDTH = 7
"""The codes in a frame of SNAC, whose three levels have one, two and four."""


class _Shape(NamedTuple):
    outer: int
    """The first axis, or `FLAT` or `LEVELS`."""
    inner: int
    """The second axis, or the size of a flat list."""

    def __str__(self) -> str:
        return str([self.inner] if self.outer < 0 else [self.outer, self.inner])


class _Reading(NamedTuple):
    """One orientation of a column's tables."""

    width: int
    votes: int
    """The rows that speak for it."""


class Shapes:
    """The shapes seen in a column of flat lists, of which the commonest gives a vector's `dim`."""

    def __init__(self, name: str, columns: Sequence[str], raw: str | None = None) -> None:
        self._name, self._columns, self._raw = name, columns, raw
        self._wanted = "`dim`"
        self._seen: Counter[_Shape] = Counter()
        self._dtypes: set[str] = set()
        self._fault = ""

    def add(self, rows: Rows) -> None:
        scratch = Rows({}, rows.keys, untyped=rows.untyped)
        arrays = [gather(as_numbers(rows.column(each)), scratch, self._name, self._raw) for each in self._columns[:3]]
        first = arrays[0]
        if len(arrays) > 1:
            are_snac_levels = (len(self._columns) == 3) & (arrays[-1].sizes == 4 * first.sizes)
            outer, inner = np.where(are_snac_levels, LEVELS, FLAT), np.zeros_like(first.sizes)
        else:
            outer, inner = first.outer, np.where(first.outer == FLAT, first.sizes, first.inner)
        sound = scratch.kept & (first.sizes > 0)
        self._seen.update(map(_Shape, outer[sound].tolist(), inner[sound].tolist()))
        if sound.any():
            self._dtypes.add(first.values.dtype.name)
        self._fault = self._fault or next((detail for _, detail in scratch.rejected.values()), "")

    def keys(self, last: bool = False) -> dict[str, Any]:
        """Empty while the shapes leave something open. If no more rows will come (`last`), that is an error."""
        found = self._decide(last)
        if found or not last:
            return found
        start = f"fields.{self._name}: set {self._wanted}."
        if shapes := ", ".join(str(shape) for shape, _ in self._seen.most_common(3)):
            raise ConfigError(f"{start} Its shapes, such as {shapes}, do not tell.")
        raise ConfigError(f"{start} No value tells ({self._fault or 'all are null'}).")

    def _decide(self, last: bool) -> dict[str, Any]:
        sizes = ((max(shape.outer, 1) * shape.inner, count) for shape, count in self._seen.items())
        return {"dim": _commonest(sizes).width} if self._seen else {}

    @property
    def _float_dtype(self) -> str:
        return "float16" if self._dtypes == {"float16"} else "float32"


class ArrayShapes(Shapes):
    """Tells the `dim` of an array whose items are vectors, and its `dtype`."""

    def __init__(self, name: str, columns: Sequence[str], raw: str | None) -> None:
        super().__init__(name, columns, raw)
        self._wanted = "`dtype`"

    def _decide(self, last: bool) -> dict[str, Any]:
        if not self._seen:
            return {"dtype": self._raw} if self._raw and last else {}
        widths = ((0 if shape.outer < 0 else shape.inner, count) for shape, count in self._seen.items())
        are_integers = all(np.dtype(each).kind in "iu" for each in self._dtypes)
        return {"dim": _commonest(widths).width or None, "dtype": "int32" if are_integers else self._float_dtype}


class FrameKeys(NamedTuple):
    """What a config says about the shape of codes or latents, and how it spells that."""

    width_key: str
    width: int | None
    axes: str | None
    turned: str
    """The value of `axes` that says `[width, frames]`."""


class FrameShapes(Shapes):
    """Tells the width and the orientation of codes or latents. With `floats`, it tells their precision too."""

    def __init__(self, name: str, columns: Sequence[str], raw: str | None, given: FrameKeys, floats: bool) -> None:
        super().__init__(name, columns, raw)
        self._given, self._floats = given, floats
        self._wanted = f"`axes`: frames_first or {given.turned}" if given.width else f"`{given.width_key}`"

    def _decide(self, last: bool) -> dict[str, Any]:
        found = self._width_and_axes(last)
        return found | {"dtype": self._float_dtype} if found and self._floats else found

    def _width_and_axes(self, last: bool) -> dict[str, Any]:
        key, width, axes, turned_axes = self._given
        if not self._seen:
            return {key: width, "axes": "frames_first"} if width and last else {}
        flat, levels = self._count(FLAT), self._count(LEVELS)
        if len(self._columns) > 1:
            return {key: SNAC_WIDTH if levels > flat else len(self._columns)}
        tables = Counter({shape: count for shape, count in self._seen.items() if shape.outer > 0})
        if not tables or levels > tables.total():
            return {key: width or SNAC_WIDTH, "axes": "frames_first"} if width or levels else {}
        upright, turned = self._readings(tables, last)
        if axes:
            return {key: (upright if axes == "frames_first" else turned).width, "axes": axes}
        if upright.votes > turned.votes:
            return {key: upright.width, "axes": "frames_first"}
        return {key: turned.width, "axes": turned_axes} if turned.votes > upright.votes else {}

    def _count(self, outer: int) -> int:
        return sum(count for shape, count in self._seen.items() if shape.outer == outer)

    def _readings(self, tables: Counter[_Shape], last: bool) -> tuple[_Reading, _Reading]:
        """As [frames, width] and as [width, frames]. The width is the axis that stays the same from row to row."""
        width = self._given.width
        if not width:
            upright = _commonest((shape.inner, count) for shape, count in tables.items())
            return upright, _commonest((shape.outer, count) for shape, count in tables.items())
        # Both readings of one codebook are alike. Rows that all lack the width are rejected in either.
        if width == 1 or (last and not any(width in shape for shape in tables)):
            return _Reading(width, 1), _Reading(width, 0)
        as_upright = sum(count for shape, count in tables.items() if shape.inner == width != shape.outer)
        as_turned = sum(count for shape, count in tables.items() if shape.outer == width != shape.inner)
        return _Reading(width, as_upright), _Reading(width, as_turned)


def _commonest(widths: Iterable[tuple[int, int]]) -> _Reading:
    """Of widths, each with a number of rows."""
    total: Counter[int] = Counter()
    for width, count in widths:
        total[width] += count
    return _Reading(*total.most_common(1)[0])
