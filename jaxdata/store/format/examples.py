"""A batch of examples in columns, as a converter hands it to the store."""

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import pyarrow as pa


class Ragged(NamedTuple):
    """The values of many examples end to end: `[total]`, or `[total, width]` for a field with a width."""

    values: np.ndarray
    lengths: np.ndarray
    """A vector has length 1, and a null has length 0."""
    present: np.ndarray | None = None
    """False where an optional field is null. None: nowhere."""
    samples: np.ndarray | None = None
    """Of audio, whose values are encoded bytes: the samples of each example, per channel."""
    raw_text: "pa.Table | None" = None
    """Of text: the source's columns that the tokens were made from, as strings."""

    def select(self, mask: np.ndarray) -> "Ragged":
        """The examples that a mask marks."""
        return Ragged(
            self.values[np.repeat(mask, self.lengths)],
            self.lengths[mask],
            None if self.present is None else self.present[mask],
            None if self.samples is None else self.samples[mask],
            None if self.raw_text is None else self.raw_text.filter(mask),
        )


@dataclasses.dataclass(frozen=True)
class ExampleColumns:
    """Checked examples: the store trusts their values and refuses only a wrong dtype or shape."""

    ids: "pa.Array"
    splits: "pa.Array"
    """Strings. A null marks a record that is only a reference."""
    columns: "dict[str, Ragged | pa.Array]"
    """Arrow arrays for strings, categories (as strings) and numbers (int64 or float64); else `Ragged`."""
    groups: "pa.Array | None" = None

    def select(self, mask: np.ndarray) -> "ExampleColumns":
        """The examples that a mask marks."""
        if mask.all():
            return self
        columns = {
            name: column.select(mask) if isinstance(column, Ragged) else column.filter(mask)
            for name, column in self.columns.items()
        }
        groups = None if self.groups is None else self.groups.filter(mask)
        return ExampleColumns(self.ids.filter(mask), self.splits.filter(mask), columns, groups)


def repeats(codes: np.ndarray, compared: int) -> np.ndarray:
    """The frames whose first `compared` codes equal those of the frame before."""
    found = (codes[1:, 0] == codes[:-1, 0]).nonzero()[0]
    for column in codes.T[1:compared]:
        if not len(found):
            break
        found = found[column[1:][found] == column[found]]
    return found + 1


def count_changes(codes: np.ndarray, lengths: np.ndarray, compared: int) -> np.ndarray:
    """Per example, the frames left once its `repeats` are dropped."""
    found, ends = repeats(codes, compared), np.cumsum(lengths)
    dropped = np.searchsorted(found, ends) - np.searchsorted(found, ends - lengths, side="right")
    return lengths - np.maximum(dropped, 0)
