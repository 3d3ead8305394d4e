"""How much of each field an example uses: its length in the index, less crops and dropout."""

import bisect
import functools

import numpy as np

from jaxdata.errors import ConfigError, suggest
from jaxdata.fields import TOKEN_KINDS
from jaxdata.layouts.engine.bound import BoundLayout
from jaxdata.layouts.engine.schema import need
from jaxdata.layouts.parts import REFERENCE, REFERENCE_TEXT
from jaxdata.plan import hashing
from jaxdata.plan.config import SourceConfig
from jaxdata.store.index.columns import look_up

_WHOLE = ("length", "samples")
"""The index columns that count every frame of a field."""


class Sizes:
    """Tables of `[examples, slots]` for one source. A random choice hashes (seed, purpose, source, epoch, record)."""

    def __init__(self, layout: BoundLayout, config: SourceConfig, seed: int, number: int) -> None:
        self.layout, self.config, self._seed, self.number = layout, config, seed, number
        self._snapshot = layout.snapshot
        self.reference_slots = layout.with_role(REFERENCE, REFERENCE_TEXT)
        self._audio_references = layout.with_role(REFERENCE)
        self._own_slots = [slot for slot in range(len(layout.slots)) if slot not in self.reference_slots]
        self.text_slots = [slot for slot in self._own_slots if layout.field(slot).kind in TOKEN_KINDS]
        if not layout.with_role("target"):
            self.text_slots = []  # without audio, the text is no condition
        self._audio = sorted({*layout.with_role("target"), *layout.stream_slots})
        """The slots that a crop or a window shortens."""
        aligned = layout.with_role("transcript") or "units" in layout.layout.single_channels()
        counted = all(layout.slots[slot].aspect in _WHOLE for slot in self._audio)
        self._can_crop = bool(self._audio) and not aligned and counted
        self._windows: dict[int, int] = {}
        self._limits = dict.fromkeys(self._audio, config.crop.frames) if config.crop else {}
        if config.reference and config.reference.max_frames:
            self._limits |= dict.fromkeys(self._audio_references, config.reference.max_frames)
        self._check()

    def key(self, *purpose: str) -> np.uint64:
        return hashing.key(self._seed, *purpose, self.number)

    def own(self, records: np.ndarray) -> np.ndarray:
        """Without a reference, and before dropout."""
        sizes = np.zeros((len(records), len(self.layout.slots)), np.int64)
        for slot in self._own_slots:
            sizes[:, slot] = self._cropped(slot, self._stored(slot, records))
        return sizes

    def add_references(self, sizes: np.ndarray, references: np.ndarray) -> None:
        """A reference of -1 is none. A cropped reference loses its transcript."""
        present = references >= 0
        for slot in self._audio_references:
            stored = self._stored(slot, references)
            sizes[:, slot] = self._cropped(slot, stored) * (references >= 0)
            present &= stored > 0
            if slot in self._limits:
                present &= stored <= self._limits[slot]
        for slot in self.layout.with_role(REFERENCE_TEXT):
            sizes[:, slot] = self._stored(slot, references) * present

    def bounds(self, which: int) -> np.ndarray:
        """The least (0) or greatest (1) sizes that the manifest allows: without a reference, and with one."""
        bounds = [self._snapshot.bounds(slot.field, slot.aspect)[which] for slot in self.layout.slots]
        sizes = np.array([[self._cropped(slot, bound) for slot, bound in enumerate(bounds)]] * 2, np.int64)
        sizes[0, self.reference_slots] = 0
        return sizes

    def with_shortest_reference(self, sizes: np.ndarray) -> np.ndarray:
        """These sizes with a reference of one frame and no transcript."""
        sizes = sizes.copy()
        sizes[:, self.reference_slots] = 0
        sizes[:, self._audio_references] = 1
        return sizes

    def lengths(self, sizes: np.ndarray, choices: np.ndarray | None = None) -> np.ndarray:
        """`[examples, 1 + sides]`. Without `choices`, a choice among parts counts as its longest option."""
        return self.layout.lengths(sizes, choices)

    def frames(self, sizes: np.ndarray, records: np.ndarray) -> np.ndarray:
        """Of each example's own audio, repeats included."""
        streams = self.layout.stream_slots
        frames = sizes[:, streams].max(axis=1, initial=0).astype(np.int64)
        for slot in (slot for slot in self._audio if slot not in streams):
            field, _, aspect, _ = self.layout.slots[slot]
            frames += sizes[:, slot] if aspect in _WHOLE else look_up(self._snapshot.column(field), records)
        return frames

    def dropped(self, name: str, epochs: np.ndarray, records: np.ndarray) -> np.ndarray | None:
        """Where dropout removes `reference`, `text` or a value. None: nowhere."""
        masks = [
            hashing.chance(self.key("dropout", each), epochs, records, self.config.dropout[each])
            for each in (name, "all")
            if self.config.dropout.get(each)
        ]
        return np.logical_or.reduce(masks) if masks else None

    def choices(self, epochs: np.ndarray, records: np.ndarray) -> np.ndarray | None:
        """The random bits from which the layout makes its own choices. None if it makes none."""
        return hashing.hashes(self.key("layout"), epochs, records) if self.layout.is_random else None

    def piece_counts(self, sizes: np.ndarray, length: int) -> np.ndarray:
        """Into how many pieces `too_long: split` cuts each example, for rows of this length.

        Audio is cut into windows of frames, each laid out as an example. Text is laid out whole and then cut.
        """
        if self._has_windows:
            return np.maximum(-(-sizes[:, self._audio].max(axis=1) // self._window(length)), 1)
        lengths = self.layout.length(sizes)
        if (lengths > length).any() and not self._can_cut(length):
            raise ConfigError(
                "`too_long: split` cuts plain text, or audio without text before it, and the layout of "
                f"{self._snapshot} is neither. An example takes {lengths.max()} positions: raise `batch.length`, or "
                "use `too_long: skip`."
            )
        step = max(self._piece_step(length), 1)
        return 1 + np.maximum(-(-(lengths - length) // step), 0)

    def cut_pieces(self, sizes: np.ndarray, pieces: np.ndarray, length: int) -> np.ndarray:
        """As `lengths`, for one piece of each example. The sizes of audio are shortened in place."""
        if self._has_windows:
            window = self._window(length)
            sizes[:, self._audio] = np.clip(sizes[:, self._audio] - pieces[:, None] * window, 0, window)
        lengths = self.lengths(sizes)
        lengths[:, 0] = np.minimum(lengths[:, 0] - self.first_positions(pieces, length), length)
        return lengths

    def first_positions(self, pieces: np.ndarray, length: int) -> np.ndarray:
        """Where in its laid-out example each piece begins."""
        return pieces * (0 if self._has_windows else self._piece_step(length))

    def crop(
        self,
        sizes: np.ndarray,
        epochs: np.ndarray,
        records: np.ndarray,
        references: np.ndarray | None = None,
        pieces: tuple[np.ndarray, int] | None = None,
    ) -> dict[int, np.ndarray]:
        """For each slot that is cropped or cut into windows, the first frame that each example uses.

        `pieces` are their numbers and the row's length. Stacked streams share a crop, and where one of them ends
        before the others, its size is shortened in place.
        """
        firsts, streams = {}, self.layout.stream_slots
        in_windows = self._audio if pieces and self._has_windows else []
        for slot in dict.fromkeys([*self._limits, *in_windows]):
            _, role, _, foreign = self.layout.slots[slot]
            owners = references if foreign and references is not None else records
            together = streams if slot in streams else [slot]
            firsts[slot] = np.zeros(len(records), np.int64)
            if slot in self._limits:
                longest = np.max([self._stored(each, owners) for each in together], axis=0)
                spare = np.maximum(longest - self._limits[slot], 0)
                key = self.key("crop", "target" if slot in streams else role)
                firsts[slot] += hashing.hashes(key, epochs, records) % (spare + 1)
            if pieces and slot in in_windows:
                firsts[slot] += pieces[0] * self._window(pieces[1])
            if slot in streams:
                sizes[:, slot] = np.clip(self._stored(slot, owners) - firsts[slot], 0, sizes[:, slot])
        return firsts

    @functools.cached_property
    def _has_windows(self) -> bool:
        """It can be cropped, and only the audio decides its length. A window's size then holds for any data."""
        probes = np.array([[1], [2]]).repeat(len(self.layout.slots), axis=1)
        probes[:, self._audio] = 1
        return self._can_crop and len(set(self.layout.length(probes))) == 1

    def _window(self, length: int) -> int:
        """The most frames that fit a row."""
        if length not in self._windows:
            probe = np.ones((1, len(self.layout.slots)), np.int64)

            def positions(frames: int) -> int:
                probe[:, self._audio] = frames
                return int(self.layout.length(probe)[0])

            self._windows[length] = bisect.bisect_right(range(1, 1 << 40), length, key=positions)
        if not self._windows[length]:
            raise ConfigError(f"A row of {length} positions has no room for audio of {self._snapshot}.")
        return self._windows[length]

    def _piece_step(self, length: int) -> int:
        """Unshifted labels need the token before them, so those pieces overlap by one."""
        return length if self.layout.layout.shifted else length - 1

    def _can_cut(self, length: int) -> bool:
        layout = self.layout
        is_text = layout.audio_field is None and not (layout.sides or layout.is_random or layout.has_turns)
        return is_text and self._piece_step(length) > 0

    def _stored(self, slot: int, records: np.ndarray) -> np.ndarray:
        field, _, aspect, _ = self.layout.slots[slot]
        return look_up(self._snapshot.column(field, aspect), records)

    def _cropped(self, slot: int, sizes: np.ndarray) -> np.ndarray:
        return np.minimum(sizes, self._limits[slot]) if slot in self._limits else sizes

    def _check(self) -> None:
        layout, config = self.layout, self.config
        if any(layout.slots[slot].aspect not in _WHOLE for slot in self._limits):
            raise ConfigError("Codes with `drop_repeats` cannot be cropped: the index cannot tell their length.")
        if config.crop and not self._can_crop:
            raise ConfigError(
                "`crop` is for audio without a transcript, and this layout reads one, or has no audio. Leave long "
                "examples out with `too_long: skip` or a `filter`."
            )
        if config.reference and config.reference.field:
            need(self._snapshot, config.reference.field, ("string",))
        if config.reference and config.reference.same_group and "group" not in self._snapshot.index.columns:
            raise ConfigError(f"`reference: same_group` needs groups. Convert {self._snapshot} with `group: COLUMN`.")
        droppable = [*layout.values, *["reference"] * bool(config.reference), *["text"] * bool(self.text_slots)]
        for name in config.dropout:
            if name not in droppable and (name != "all" or not droppable):
                raise ConfigError(f"dropout: {self._snapshot} has no {name!r} to drop. {suggest(name, droppable)}")
