"""The kind `category`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxdata.fields.field import Field, Statistics


class CategoryField(Field):
    """One of some `classes`, such as a language. The index has its number, and a null is one past the last."""

    name = "category"
    key_column = "value"
    in_record = False
    in_digest = False
    is_single_value = True

    @property
    def index_columns(self) -> tuple[str, ...]:
        return ("value",)

    @property
    def has_presence(self) -> bool:
        return False

    def to_index(self, column: Any) -> dict[str, Any]:
        # The classes get their numbers once all shards are written.
        return {"value": column.cast("string")}

    def from_index(self, read: Callable[[str], np.ndarray]) -> Any:
        import pyarrow as pa

        return pa.array([*(self.classes or ()), None], pa.string()).take(read("value"))

    def plain(self, value: Any) -> str | None:
        return (*(self.classes or ()), None)[value]

    def summary(self, statistics: Statistics) -> dict[str, Any]:
        classes = self.classes or ()
        *counts, nulls = statistics.counts(len(classes) + 1).tolist()
        return {"nulls": nulls, "classes": dict(zip(classes, counts, strict=True))}

    def notes(self) -> list[str]:
        return [f"{len(self.classes or ()):,} classes"]
