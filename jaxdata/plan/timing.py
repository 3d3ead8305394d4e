"""Which of a layout's slots run in time together, and how a stretch of time counts in each of them."""

import math
from typing import NamedTuple

import numpy as np

from jaxdata.errors import ConfigError
from jaxdata.layouts.engine.bound import BoundLayout

_ROUNDING = 1e-6


class AlignedSlots(NamedTuple):
    """Slots that are cropped and cut at the same moments, such as codes and their waveform.

    Time is counted in frames of the slot with the lowest rate, so that every cut falls on a border in all slots.
    """

    per_frame: dict[int, float]
    """By slot, how many of its units make one such frame."""
    leading: list[int]
    """The slots that say how long the audio is. What the others have beyond their end is never reached."""

    def units(self, slot: int, frames: np.ndarray) -> np.ndarray:
        """So many frames, in a slot's own units."""
        ratio = self.per_frame[slot]
        return frames if ratio == 1 else np.rint(frames * ratio).astype(np.int64)

    def most_units(self, slot: int, frames: int) -> int:
        """The most units that so many frames have in a slot, wherever they begin."""
        return math.ceil(frames * self.per_frame[slot] - _ROUNDING)

    def frames(self, units: dict[int, np.ndarray]) -> np.ndarray:
        """The whole frames in the longest of the leading slots, from their lengths in their own units."""
        lengths = [
            units[slot] if self.per_frame[slot] == 1 else (units[slot] / self.per_frame[slot] + _ROUNDING) // 1
            for slot in self.leading
        ]
        return np.max(lengths, axis=0).astype(np.int64, copy=False)


def aligned(layout: BoundLayout, slots: list[int], leading: list[int]) -> AlignedSlots:
    """These slots at their own rates. Fields are taken to have the same rate if none of them states one."""
    rates = {slot: layout.field(slot).rate for slot in slots}
    known = {slot: rate for slot, rate in rates.items() if rate}
    if known and len(known) < len(rates):
        unknown = next(layout.slots[slot].field for slot in slots if slot not in known)
        raise ConfigError(
            f"Field {unknown!r} of {layout.snapshot} has no frame rate, so it cannot be cut at the same moments as "
            f"{layout.slots[next(iter(known))].field!r}. Convert it with `frame_rate`."
        )
    per_frame = {slot: rate / min(known.values()) for slot, rate in known.items()} or dict.fromkeys(slots, 1.0)
    return AlignedSlots(per_frame, [slot for slot in leading if rates[slot] == rates[leading[0]]])


def unaligned(slots: list[int]) -> AlignedSlots:
    """These slots with the same number of units in each, whatever their rates."""
    return AlignedSlots(dict.fromkeys(slots, 1.0), slots)
