"""Applies a source's `augment` to its examples' waveforms, between the read and the layout.

The speed comes first, then the room, and then the noise. Each choice is a hash of the example and the epoch.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata.audio import effects
from jaxdata.errors import ConfigError
from jaxdata.layouts.engine.examples import Allocate
from jaxdata.layouts.engine.renderer import Group
from jaxdata.pipeline.fetch import Wanted
from jaxdata.pipeline.stats import timed
from jaxdata.plan.examples import PlannedExamples
from jaxdata.plan.source import BoundSource
from jaxdata.store.format.records import FieldRanges, offsets
from jaxdata.store.reading.samples import locate_samples
from jaxdata.store.reading.snapshot import Snapshot

Sounds = Mapping[tuple[int, str], Snapshot]
"""The datasets that `augment` names, by the source's number and `noise` or `reverb`."""

_SAMPLE_BYTES = 4


class Augmenter:
    """Changes an example's own waveforms. Those of its reference and of its earlier turns stay as they are."""

    def __init__(self, sources: Mapping[int, BoundSource], sounds: Sounds) -> None:
        self._sources = sources
        self._slots = {number: _waveform_slots(source) for number, source in sources.items()}
        self._libraries = {
            (number, key): _Library(sounds[number, key], key, source, self._slots[number])
            for number, source in sources.items()
            for key in ("reverb", "noise")
            if getattr(source.config.augment, key)
        }

    @classmethod
    def if_needed(cls, sources: Sequence[BoundSource | None], sounds: Sounds) -> "Augmenter | None":
        augmented = {number: each for number, each in enumerate(sources) if each and each.config.augment}
        return cls(augmented, sounds) if augmented else None

    def apply(
        self, wanted: Sequence[Wanted], data: np.ndarray, groups: Sequence[Group], allocate: Allocate
    ) -> tuple[np.ndarray, list[Group]]:
        """The bytes that were read with the new waveforms after them, and the examples in those bytes."""
        end, changed = len(data), []
        for each, group in zip(wanted, groups, strict=True):
            sizes, starts = group.examples.sizes.copy(), group.examples.starts.copy()
            for slot in self._slots.get(each.number, ()):
                if each.speeds is not None:
                    sizes[:, slot] = -(-sizes[:, slot] * 1000 // np.rint(1000 * each.speeds).astype(np.int64))
                edges = end + _SAMPLE_BYTES * offsets(sizes[:, slot])
                starts[:, slot], end = edges[:-1], edges.item(-1)
            changed.append(group.examples._replace(sizes=sizes, starts=starts))
        result = allocate(end, data.dtype)
        result[: len(data)] = data
        for each, group, examples in zip(wanted, groups, changed, strict=True):
            for slot in self._slots.get(each.number, ()):
                before = _waveforms(data, group.examples.starts[:, slot], group.examples.sizes[:, slot])
                self._write(each, before, _waveforms(result, examples.starts[:, slot], examples.sizes[:, slot]))
        result.flags.writeable = False
        return result, [
            each._replace(examples=new.with_data(result)) for each, new in zip(groups, changed, strict=True)
        ]

    def _write(self, wanted: Wanted, stored: list[np.ndarray], outputs: list[np.ndarray]) -> None:
        reverb, noise = (self._libraries.get((wanted.number, key)) for key in ("reverb", "noise"))
        with timed("read"):
            responses = reverb.draw(wanted.planned) if reverb else {}
            noises = noise.draw(wanted.planned, np.array([len(each) for each in outputs], np.int64)) if noise else {}
        snrs = noise.snrs(wanted.planned) if noise else []
        with timed("transform"):
            for place, (samples, output) in enumerate(zip(stored, outputs, strict=True)):
                if wanted.speeds is None or wanted.speeds[place] == 1 or not len(output):
                    output[:] = samples
                else:
                    effects.change_speed(samples, wanted.speeds[place], output)
                if place in responses:
                    effects.reverberate(output, responses[place])
                if place in noises:
                    effects.add_noise(output, noises[place], snrs[place])


class _Library:
    """The clips of noise, or the room responses, that one source draws from. `key` is `noise` or `reverb`."""

    def __init__(self, snapshot: Snapshot, key: str, source: BoundSource, slots: Sequence[int]) -> None:
        self._snapshot, self._key, self._source = snapshot, key, source
        self._config: Any = getattr(source.config.augment, key)
        self._field = self._checked_field({source.layout.field(slot).sample_rate for slot in slots})
        self._page_firsts = offsets(snapshot.page_counts(self._config.split))
        self._records_of_page = functools.lru_cache(64)(
            functools.partial(_records_of_page, snapshot, self._config.split)
        )

    def draw(self, planned: PlannedExamples, needed: np.ndarray | None = None) -> dict[int, np.ndarray]:
        """A clip for each example that is to get one, by its place. With `needed`, a stretch of so many samples."""
        chosen = np.flatnonzero(self._fractions("chance", planned) < self._config.chance)
        if not len(chosen):
            return {}
        numbers = self._hashes("clip", planned)[chosen] % self._page_firsts[-1]
        pages = np.searchsorted(self._page_firsts, numbers, "right") - 1
        places = zip(pages.tolist(), (numbers - self._page_firsts[pages]).tolist(), strict=True)
        records = np.array([self._records_of_page(page)[place] for page, place in places], np.int64)
        stored = self._snapshot.column(self._field, "samples")[records].astype(np.int64)
        counts = stored if needed is None else np.minimum(stored, needed[chosen])
        firsts = self._hashes("start", planned)[chosen] % (stored - counts + 1)
        read = locate_samples(self._snapshot, FieldRanges(self._field, records, firsts, counts))
        return dict(zip(chosen.tolist(), _waveforms(read.read(), read.starts[0], counts), strict=True))

    def snrs(self, planned: PlannedExamples) -> list[float]:
        """Each example's signal-to-noise ratio in dB."""
        low, high = self._config.snr
        return (low + (high - low) * self._fractions("snr", planned)).tolist()

    def _hashes(self, choice: str, planned: PlannedExamples) -> np.ndarray:
        """A random integer below 2**53 for each example, which is independent of those of any other `choice`."""
        return self._source.example_hashes(f"{self._key} {choice}", planned).view(np.int64) & (1 << 53) - 1

    def _fractions(self, choice: str, planned: PlannedExamples) -> np.ndarray:
        return self._hashes(choice, planned) / (1 << 53)

    def _checked_field(self, rates: set[int | None]) -> str:
        snapshot, where = self._snapshot, f"augment.{self._key}"
        waveforms = [name for name, field in snapshot.fields.items() if field.is_waveform]
        name = self._config.field or (waveforms[0] if len(waveforms) == 1 else None)
        if name is None or name not in waveforms:
            raise ConfigError(f"{where}.field: expected one of the audio fields of {snapshot}, which are {waveforms}.")
        field = snapshot.fields[name]
        if {field.sample_rate} != rates or (field.channels or 1) != 1:
            raise ConfigError(
                f"{where}: expected mono audio at the {' and '.join(map(str, rates))} Hz of {self._source.snapshot}, "
                f"and {snapshot} has {field.channels or 1} channels at {field.sample_rate} Hz. Convert it so."
            )
        if not snapshot.bounds(name, "samples")[0]:
            raise ConfigError(f"{where}: some examples of {snapshot} have no audio. Derive a dataset without them.")
        return name


def _records_of_page(snapshot: Snapshot, split: str, page: int) -> np.ndarray:
    return snapshot.records_in(np.array([page]), split)


def _waveform_slots(source: BoundSource) -> list[int]:
    layout = source.layout
    slots = [slot for slot in layout.with_role("target", "other") if layout.field(slot).is_waveform]
    if not slots:
        raise ConfigError(
            f"`augment` changes waveforms, and the layout reads none of {source.snapshot}. Codes and latents cannot be "
            "augmented once they are made. Set `augment` only for the sources with a field of kind `audio`."
        )
    return slots


def _waveforms(data: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> list[np.ndarray]:
    """Views of the float32 samples that begin at these bytes."""
    places = zip(starts.tolist(), counts.tolist(), strict=True)
    return [data[start : start + _SAMPLE_BYTES * count].view(np.float32) for start, count in places]
