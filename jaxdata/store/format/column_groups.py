"""Column groups: which fields share a record, and so a file and a read.

A group's record is its fields' values end to end, little-endian, each padded to four bytes. It has no header, since
the index holds the lengths.
"""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from jaxdata.configuration import Strict
from jaxdata.fields import Field, audio_field

Size = TypeVar("Size", int, np.ndarray)


def padded(size: Size) -> Size:
    return (size + 3) & ~3


class ColumnGroup(Strict):
    number: int
    """Names its index columns. A derived dataset that shares the group's files keeps the number."""
    fields: tuple[str | None, ...]
    """In their order in a record. None stands for a field that a derived dataset has replaced in a shared file."""

    def column(self, name: str) -> str:
        """The full name of one of the group's index columns, such as `offset`."""
        return name if self.number == 0 else f"records{self.number}.{name}"

    def unused_column(self, place: int) -> str:
        """The index column with the bytes that the replaced field at this place takes in each record."""
        return self.column(f"unused{place}")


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
