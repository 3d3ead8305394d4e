"""The kind `codes`."""

from typing import Any

import numpy as np

from jaxdata.fields.field import Field, Statistics, id_dtype
from jaxdata.fields.ragged import Ragged


class CodesField(Field):
    """A codec's discrete frames, as `[frames, codebooks]`. A `Dataset` gives them as int32.

    The index also counts the frames that are left once repeated ones are dropped, as some layouts do. `changes`
    compares all codebooks, and `coarse_changes` only the first.
    """

    name = "codes"
    unit = "frames"
    holds_frames = True
    is_audible = True

    def stored_form(self) -> dict[str, Any]:
        return {"dtype": id_dtype(self.size)}

    @property
    def index_columns(self) -> tuple[str, ...]:
        return *super().index_columns, "changes", "coarse_changes"

    def to_index(self, column: Ragged) -> dict[str, Any]:
        codes, lengths = column.values, np.asarray(column.lengths, np.int64)
        return {"changes": _changes(codes, lengths, codes.shape[1]), "coarse_changes": _changes(codes, lengths, 1)}

    def decode(self, units: np.ndarray) -> np.ndarray:
        return units.astype(np.int32)

    def summary(self, statistics: Statistics) -> dict[str, Any]:
        return super().summary(statistics) | {"usage": statistics.codebook_usage()}

    def notes(self) -> list[str]:
        return [f"{self.width} codebooks of {self.size or 'unknown size'}", *self._codec_notes()]


def repeats(codes: np.ndarray, compared: int) -> np.ndarray:
    """The frames whose first `compared` codes equal those of the frame before."""
    found = (codes[1:, 0] == codes[:-1, 0]).nonzero()[0]
    for column in codes.T[1:compared]:
        if not len(found):
            break
        found = found[column[1:][found] == column[found]]
    return found + 1


def _changes(codes: np.ndarray, lengths: np.ndarray, compared: int) -> np.ndarray:
    """For each example, the number of frames that are left once its `repeats` are dropped."""
    found, ends = repeats(codes, compared), np.cumsum(lengths)
    dropped = np.searchsorted(found, ends) - np.searchsorted(found, ends - lengths, side="right")
    return lengths - np.maximum(dropped, 0)
