"""The kind `number`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxdata.fields.field import Field, Statistics


class NumberField(Field):
    """One int64 or float64 for each example, such as a score. It is in the index, so that filters can use it."""

    name = "number"
    in_record = False
    in_digest = False
    is_single_value = True

    @property
    def index_columns(self) -> tuple[str, ...]:
        return "present", "value"

    def to_index(self, column: Any) -> dict[str, Any]:
        # A column of nulls alone must not make floats of the integers that join it.
        return {"value": column.cast("int64") if column.null_count == len(column) else column}

    def from_index(self, read: Callable[[str], np.ndarray]) -> Any:
        import pyarrow as pa

        return pa.array(read("value").astype(self.dtype), mask=read("present") == 0)

    def summary(self, statistics: Statistics) -> dict[str, Any]:
        return {"value": statistics.distribution("value")}

    def notes(self) -> list[str]:
        return [str(self.dtype)]
