"""`crop` and `reference.max_frames`: which stretch of its audio an example uses."""

import functools
import math
from collections.abc import Mapping

import numpy as np

from jaxdata.errors import ConfigError
from jaxdata.layouts.engine.bound import BoundLayout
from jaxdata.layouts.parts import REFERENCE
from jaxdata.plan.choices.chance import Chance
from jaxdata.plan.choices.speed import samples_to_read
from jaxdata.plan.config import Crop, SourceConfig
from jaxdata.plan.examples import BareExamples
from jaxdata.plan.sizes import counts_every_unit, stored_units
from jaxdata.plan.timing import AlignedSlots, aligned, unaligned
from jaxdata.rules import Rules


class Crops:
    """Finds the first unit and the size of each slot that is cropped, or that is cut into pieces."""

    def __init__(self, config: SourceConfig, layout: BoundLayout, chance: Chance, rules: Rules) -> None:
        self._layout, self._chance, self._stays_aligned = layout, chance, rules.has("fields_stay_aligned")
        self._learnt = sorted({*layout.with_role("target"), *layout.stream_slots})
        self._learnt.sort(key=lambda slot: layout.slots[slot].field != layout.audio_field)
        heard = [slot for slot in layout.with_role("other") if layout.field(slot).runs_in_time]
        self.slots = list(dict.fromkeys(self._learnt + heard * self._stays_aligned))
        """The slots of the example's own audio."""
        self.can_cut = layout.can_crop and all(counts_every_unit(layout, slot) for slot in self.slots)
        """Whether any stretch of the audio is an example in its own right."""

        self.limits: dict[int, int] = {}
        """The most units that are used of each slot that is cropped."""
        self._references: list[AlignedSlots] = []
        if config.crop:
            self._check_can_crop()
            for timed in self._groups:
                self.limits |= self._limits(timed, config.crop)
        if config.reference and config.reference.max_frames:
            slots = layout.with_role(REFERENCE)
            self._check_counted(slots)
            together = self._stays_aligned and len(slots) > 1
            self._references = [aligned(layout, slots, slots)] if together else [unaligned([each]) for each in slots]
            for timed in self._references:
                self.limits |= self._limits(timed, Crop(frames=config.reference.max_frames))
        self._is_cropped = config.crop is not None

    @functools.cached_property
    def timed(self) -> AlignedSlots:
        """How the example's own audio runs in time."""
        return aligned(self._layout, self.slots, self._learnt) if self._stays_aligned else unaligned(self.slots)

    def resize(self, sizes: np.ndarray, bare: BareExamples, epochs: np.ndarray, speeds: np.ndarray | None) -> None:
        """Shortens the sizes of whole records to those of the stretches that these examples use."""
        if self._is_cropped and (speeds is not None or (self._stays_aligned and len(self.slots) > 1)):
            self.locate(sizes, bare, epochs, speeds)  # a field that ends early may end within the crop
        elif bare.start is not None and bare.end is not None:
            for slot in self.slots:
                first, end = self.timed.units(slot, bare.start), self.timed.units(slot, bare.end)
                sizes[:, slot] = np.maximum(np.minimum(sizes[:, slot], end) - first, 0)

    def locate(
        self, sizes: np.ndarray, bare: BareExamples, epochs: np.ndarray, speeds: np.ndarray | None = None
    ) -> dict[int, np.ndarray]:
        """The first unit that is used of each slot of the examples' own audio. It also writes the sizes from there on.

        The examples have a `start` and an `end` only if they are pieces of audio, which are cut from the crop.
        """
        firsts: dict[int, np.ndarray] = {}
        limits = {
            slot: limit if speeds is None else samples_to_read(limit, speeds) for slot, limit in self.limits.items()
        }
        for timed in self._groups if self._is_cropped or bare.start is not None else ():
            stored = {slot: stored_units(self._layout, slot, bare.record) for slot in timed.per_frame}
            crop_start = np.zeros(len(epochs), np.int64)
            if self._is_cropped:
                crop_start = self._start(timed, stored, limits, "target", epochs, bare.record)
            for slot in timed.per_frame:
                first, end = timed.units(slot, crop_start), stored[slot]
                if self._is_cropped:
                    end = np.minimum(end, first + limits[slot])
                if bare.start is not None and bare.end is not None:
                    end = np.minimum(end, first + timed.units(slot, bare.end))
                    first = first + timed.units(slot, bare.start)
                firsts[slot], sizes[:, slot] = first, np.maximum(end - first, 0)
        return firsts

    def locate_references(
        self, references: np.ndarray, epochs: np.ndarray, records: np.ndarray
    ) -> dict[int, np.ndarray]:
        """The first unit that is used of each slot of the examples' references."""
        firsts, owners = {}, np.where(references >= 0, references, records)
        for timed in self._references:
            stored = {slot: stored_units(self._layout, slot, owners) for slot in timed.per_frame}
            start = self._start(timed, stored, self.limits, REFERENCE, epochs, records)
            for slot in timed.per_frame:
                firsts[slot] = np.clip(stored[slot] - self.limits[slot], 0, timed.units(slot, start))
        return firsts

    @functools.cached_property
    def _groups(self) -> list[AlignedSlots]:
        """The slots that share a crop. Under earlier rules, only those of a stack did."""
        if self._stays_aligned:
            return [self.timed]
        streams = self._layout.stream_slots
        alone = [[slot] for slot in self.slots if slot not in streams]
        return [unaligned(slots) for slots in (streams, *alone) if slots]

    def _start(
        self,
        timed: AlignedSlots,
        stored: dict[int, np.ndarray],
        limits: Mapping[int, np.ndarray | int],
        role: str,
        epochs: np.ndarray,
        records: np.ndarray,
    ) -> np.ndarray:
        """The frame at which each example's crop begins."""
        spare = timed.frames({slot: np.maximum(stored[slot] - limits[slot], 0) for slot in timed.leading})
        return self._chance.bits(("crop", role), epochs, records) % (spare + 1)

    def _limits(self, timed: AlignedSlots, crop: Crop) -> dict[int, int]:
        lead = timed.leading[0]
        field, rate = self._layout.slots[lead].field, self._layout.field(lead).rate
        if crop.frames:
            frames = crop.frames / timed.per_frame[lead]
        elif crop.seconds and rate:
            frames = math.floor(crop.seconds * rate / timed.per_frame[lead] + 1e-6)
        else:
            raise ConfigError(
                f"crop.seconds: field {field!r} of {self._layout.snapshot} has no frame rate. Convert it with "
                "`frame_rate`, or give `crop.frames`."
            )
        if frames < 1:
            raise ConfigError(f"`crop` is shorter than one frame of {self._layout.snapshot}.")
        return {slot: round(frames * ratio) for slot, ratio in timed.per_frame.items()}

    def _check_can_crop(self) -> None:
        self._check_counted(self.slots)
        if not self.can_cut:
            raise ConfigError(
                "`crop` is for audio without a transcript, and this layout reads one, or has no audio. Leave long "
                "examples out with `too_long: skip` or a `filter`."
            )

    def _check_counted(self, slots: list[int]) -> None:
        if not all(counts_every_unit(self._layout, slot) for slot in slots):
            raise ConfigError("Codes with `drop_repeats` cannot be cropped: the index cannot tell their length.")
