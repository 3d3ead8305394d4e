"""Columns that change what a row means, and that may first appear after the rows which settle a conversion's fields."""

from collections.abc import Callable
from typing import Any, NamedTuple

from converters.reading.rows import Rows, cells
from jaxdata.errors import ConfigError


class LateColumn(NamedTuple):
    """A column that no field reads, such as a mask or a split. The conversion stops where a row makes use of it."""

    name: str
    matters: Callable[[Any], bool]
    """Whether a row with this cell would be misread if the column were passed over."""
    remedy: str

    def refuse_in(self, rows: Rows) -> None:
        column = rows.find(self.name)
        for row, cell in enumerate([] if column is None else cells(column)):
            if cell is not None and self.matters(cell):
                raise ConfigError(
                    f"{rows.place(row)} has {cell!r:.40} in the column {self.name}, which the dataset's first rows "
                    f"do not use. {self.remedy}"
                )
