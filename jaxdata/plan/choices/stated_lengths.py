"""Asks a user's transform which lengths it is going to give, so that rows can be planned for those."""

from collections.abc import Callable, Mapping

import numpy as np

from jaxdata.errors import DataError
from jaxdata.plan.sizes import Sizes, counts_every_unit

LengthsOfTransform = Callable[[dict[str, np.ndarray], np.ndarray], Mapping[str, np.ndarray]]
"""Takes the lengths of some examples by field, and each one's `random_key`. Gives those that it changes."""


def resize_as_stated(state: LengthsOfTransform, table: Sizes, sizes: np.ndarray, bits: np.ndarray) -> None:
    """Writes the stated lengths into `sizes`. `bits` are the examples' random keys."""
    layout = table.layout
    slots = [slot for slot in table.own_slots if counts_every_unit(layout, slot) and layout.slots[slot].role != "value"]
    fields = {slot: layout.slots[slot].field for slot in slots}
    given = {field: sizes[:, slot].copy() for slot, field in fields.items()}
    for field, stated in state(given, bits.view(np.uint32).reshape(-1, 2)).items():
        if field not in fields.values():
            raise DataError(f"The transform states lengths for {field!r}. Expected some of {sorted(given)}.")
        lengths = np.asarray(stated)
        if lengths.shape != bits.shape or lengths.dtype.kind not in "iu" or (lengths < 0).any():
            raise DataError(
                f"The transform's lengths for {field!r} are {stated!r:.80}. Expected {len(bits)} integers of 0 or more."
            )
        sizes[:, [slot for slot in slots if fields[slot] == field]] = lengths[:, None]
