"""Column groups: which fields share a record, and so a file and a read.

A group's record is its fields' values end to end, little-endian, each padded to four bytes. It has no header, since
the index holds the lengths.
"""

from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np

from jaxdata.configuration import Strict
from jaxdata.fields import Field, audio_field, column_name

Size = TypeVar("Size", int, np.ndarray)


def padded(size: Size) -> Size:
    return (size + 3) & ~3


class ColumnGroup(Strict):
    number: int
    """Names its index columns. A derived dataset that shares the group's files keeps the number."""
    fields: tuple[str | None, ...]
    """The fields in their order in a record. None is one that a derived dataset has replaced in a shared file."""

    def column(self, name: str) -> str:
        """The full name of one of the group's index columns, such as `offset`."""
        return name if self.number == 0 else f"records{self.number}.{name}"

    def unused_column(self, place: int) -> str:
        """The index column with the bytes that the replaced field at this place takes in each record."""
        return self.column(f"unused{place}")

    @property
    def unused_columns(self) -> list[str]:
        return [self.unused_column(place) for place, name in enumerate(self.fields) if name is None]

    @property
    def section(self) -> str:
        """The section of a page that has the positions of the group's records."""
        return f"records{self.number}"

    def length_columns(self, fields: Mapping[str, Field]) -> list[tuple[str, int]]:
        """For each place in a record: the index column with its length, and the bytes of one unit of that."""
        return [
            (self.unused_column(place), 1)
            if name is None
            else (column_name(fields, name, "length"), fields[name].unit_bytes)
            for place, name in enumerate(self.fields)
        ]

    def bytes_before(
        self, field: str | None, fields: Mapping[str, Field], lengths: Callable[[str], np.ndarray], count: int
    ) -> np.ndarray:
        """The byte at which a field begins in each of `count` records, or for None the size of each record.

        `lengths` gives these records' values in an index column, as int64.
        """
        total, places = np.zeros(count, np.int64), len(self.fields) if field is None else self.fields.index(field)
        for column, unit_bytes in self.length_columns(fields)[:places] if places else ():
            total += padded(lengths(column) * unit_bytes)
        return total


def default_groups(fields: Mapping[str, Field], first_number: int = 0) -> tuple[ColumnGroup, ...]:
    """Tokens share a group with the example's own codes or latents, and strings share one. Other fields are alone.

    Each group that a layout uses costs a read per example. Nearly every layout uses both the tokens and the frames, and
    the tokens are too few to burden one that does not.
    """
    own_audio = audio_field(fields)
    main, strings, alone = [], [], []
    for name, field in fields.items():
        if field.stored_with == "tokens" or (name == own_audio and field.holds_frames):
            main.append(name)
        elif field.stored_with == "strings":
            strings.append(name)
        elif field.in_record:
            alone.append([name])
    members = [names for names in (main, *alone, strings) if names]
    return tuple(ColumnGroup(number=number, fields=tuple(names)) for number, names in enumerate(members, first_number))
