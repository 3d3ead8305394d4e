"""How much of each field an example uses at most, as the index and the config's limits tell."""

from fractions import Fraction

import numpy as np

from jaxdata.layouts.engine.bound import BoundLayout
from jaxdata.layouts.parts import REFERENCE, REFERENCE_TEXT
from jaxdata.store.index.columns import look_up


class Sizes:
    """Makes the tables of `[examples, slots]` from which a layout works out lengths.

    `limits` has the most units that are used of each slot that is cropped, and `slowest` the lowest speed of each slot
    whose speed is changed.
    """

    def __init__(self, layout: BoundLayout, limits: dict[int, int], slowest: dict[int, Fraction]) -> None:
        self.layout, self.snapshot = layout, layout.snapshot
        self._followed = {number: slot.follows for number, slot in enumerate(layout.slots) if slot.follows is not None}
        self._limits = limits | {slot: limits[other] for slot, other in self._followed.items() if other in limits}
        self._slowest = slowest
        self.reference_slots = layout.with_role(REFERENCE, REFERENCE_TEXT)
        self.own_slots = [slot for slot in range(len(layout.slots)) if slot not in self.reference_slots]
        self._reference_audio = layout.with_role(REFERENCE)

    def own(self, records: np.ndarray) -> np.ndarray:
        """The sizes of whole records, without a reference and before dropout."""
        sizes = np.zeros((len(records), len(self.layout.slots)), np.int64)
        for slot in self.own_slots:
            sizes[:, slot] = self._limited(slot, stored_units(self.layout, slot, records))
        return sizes

    def follow(self, sizes: np.ndarray, firsts: dict[int, np.ndarray] | None = None) -> None:
        """Gives each slot that runs along another the same size, and the same first unit."""
        for slot, followed in self._followed.items():
            sizes[:, slot] = sizes[:, followed]
            if firsts and followed in firsts:
                firsts[slot] = firsts[followed]

    def at_slowest(self, sizes: np.ndarray) -> np.ndarray:
        """The most that these sizes become by a change of speed."""
        sizes = sizes.copy() if self._slowest else sizes
        for slot, speed in self._slowest.items():
            sizes[:, slot] = self._limited(slot, -(-sizes[:, slot] * speed.denominator // speed.numerator))
        return sizes

    def add_references(self, sizes: np.ndarray, references: np.ndarray) -> None:
        """Writes the sizes of these references, where -1 is none. A cropped reference loses its transcript."""
        rows = np.flatnonzero(references >= 0)
        records, has_transcript = references[rows], np.ones(len(rows), bool)
        sizes[:, self.reference_slots] = 0
        for slot in self._reference_audio:
            stored = stored_units(self.layout, slot, records)
            used = sizes[rows, slot] = self._limited(slot, stored)
            has_transcript &= (stored > 0) & (used == stored)
        for slot in self.layout.with_role(REFERENCE_TEXT):
            sizes[rows, slot] = stored_units(self.layout, slot, records) * has_transcript

    def least(self) -> np.ndarray:
        """The least sizes that the manifest allows, in two rows: without a reference, and with one."""
        return self._bounds(0)

    def greatest(self) -> np.ndarray:
        """Like `least`, for the greatest sizes at any speed."""
        return self.at_slowest(self._bounds(1))

    def in_pages(self, pages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest sizes in each of these pages of the index, without a reference."""
        bounds = np.zeros((2, len(pages), len(self.layout.slots)), np.int64)
        for number in self.own_slots:
            slot = self.layout.slots[number]
            stored = np.array(self.snapshot.page_bounds(slot.field, slot.column, pages), np.int64)
            bounds[:, :, number] = self._limited(number, stored)
        return bounds[0], self.at_slowest(bounds[1])

    def with_shortest_reference(self, sizes: np.ndarray) -> np.ndarray:
        """These sizes with a reference of one frame and no transcript."""
        sizes = sizes.copy()
        sizes[:, self.reference_slots] = 0
        sizes[:, self._reference_audio] = 1
        return sizes

    def audio_frames(self, sizes: np.ndarray, records: np.ndarray) -> np.ndarray:
        """The frames of audio that each example learns, or else that it hears, as in recognition. Repeats count."""
        layout, streams = self.layout, self.layout.stream_slots
        targets = [slot for slot in layout.with_role("target") if slot not in streams]
        if layout.audio_field is not None and not (targets or streams):
            column = self.snapshot.fields[layout.audio_field].count_column
            return look_up(self.snapshot.column(layout.audio_field, column), records)
        frames = sizes[:, streams].max(axis=1, initial=0).astype(np.int64)
        for slot in targets:
            if layout.field(slot).rate != self.snapshot.fields[layout.audio_field or ""].rate:
                continue  # the same audio in another form
            if counts_every_unit(layout, slot):
                frames += sizes[:, slot]
            else:
                frames += look_up(self.snapshot.column(layout.slots[slot].field), records)
        return frames

    def _bounds(self, which: int) -> np.ndarray:
        bounds = [self.snapshot.bounds(slot.field, slot.column)[which] for slot in self.layout.slots]
        sizes = np.array([[self._limited(slot, bound) for slot, bound in enumerate(bounds)]] * 2, np.int64)
        sizes[0, self.reference_slots] = 0
        return sizes

    def _limited(self, slot: int, sizes: np.ndarray) -> np.ndarray:
        return np.minimum(sizes, self._limits[slot]) if slot in self._limits else sizes


def stored_units(layout: BoundLayout, slot: int, records: np.ndarray) -> np.ndarray:
    """The size of a slot in each of these records, as the index has it."""
    return look_up(layout.snapshot.column(layout.slots[slot].field, layout.slots[slot].column), records)


def counts_every_unit(layout: BoundLayout, slot: int) -> bool:
    """False for a slot whose size leaves repeated frames out, or only tells whether the field is there."""
    return layout.slots[slot].column == layout.field(slot).count_column
