"""A batch of examples in columns, as a converter hands it to the store."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from jaxdata.fields import Ragged

if TYPE_CHECKING:
    import pyarrow as pa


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
