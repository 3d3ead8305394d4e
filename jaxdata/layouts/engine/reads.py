"""What a layout reads of a dataset: its slots, and what it asks of their sizes."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxdata.errors import ConfigError
from jaxdata.fields import Field
from jaxdata.layouts.engine.examples import Slot
from jaxdata.layouts.engine.instructions import Stored
from jaxdata.layouts.engine.requirements import Requirement
from jaxdata.rules import Rules
from jaxdata.store.reading.snapshot import Snapshot


class FieldRead(NamedTuple):
    """A field that is read for each example."""

    slot: int
    """The number of its slot, for a `Size`."""
    field: Field
    stored: Stored
    """How its values will lie, for an instruction."""


@dataclasses.dataclass
class Reads:
    """All the sequences of a layout share one of these. Parts only ever add to it, through their binder."""

    snapshot: Snapshot
    reference: bool | Mapping[str, str]
    wide: bool
    rules: Rules
    slots: list[Slot] = dataclasses.field(default_factory=list)
    requirements: list[Requirement] = dataclasses.field(default_factory=list)
    turn_slots: set[int] = dataclasses.field(default_factory=set)
    stream_slots: set[int] = dataclasses.field(default_factory=set)
    nullable_slots: set[int] = dataclasses.field(default_factory=set)
    """The slots whose parts pass over a null, without a `when` that says so."""
    whole_slots: set[int] = dataclasses.field(default_factory=set)
    """The slots that describe all of the example's audio, which therefore cannot be cropped."""

    def number(self, slot: Slot) -> int:
        if slot not in self.slots:
            self.slots.append(slot)
        return self.slots.index(slot)

    def require(self, kind: type[Requirement], *slots: int, **keys: Any) -> None:
        """Adds a requirement of this kind on the sizes of these slots. `keys` are its further fields."""
        requirement = kind(slots, tuple(self.slots[slot].field for slot in slots), **keys)
        if requirement not in self.requirements:
            self.requirements.append(requirement)

    def refuse_unused(self, key: str, cause: str) -> None:
        """Refuses a key that is given and can have no effect."""
        if self.rules.has("layout_keys_take_effect"):
            raise ConfigError(f"In the layout, `{key}` has no effect, since {cause}. Remove it.")


def value_type(field: Field, wide: bool) -> np.dtype:
    """The type of a field's values in the bytes that the kernels get. `wide` ids are int32, as in `dataset[i]`."""
    holds_ids = (field.holds_tokens or field.holds_frames) and field.read_dtype.kind in "iu"
    return np.dtype(np.int32) if wide and holds_ids else field.read_dtype
