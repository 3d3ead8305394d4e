"""A layout bound to a dataset. This is all that the plan and the pipeline know of layouts."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from jaxdata.errors import ConfigError
from jaxdata.fields import FRAME_KINDS, Field
from jaxdata.layouts.engine.binder import Reads
from jaxdata.layouts.engine.examples import REFERENCE, ExampleSizes, Slot
from jaxdata.layouts.engine.schema import need
from jaxdata.layouts.engine.track import Track
from jaxdata.layouts.layout import Layout
from jaxdata.layouts.parts import String, Text, Tokens
from jaxdata.store.format.manifest import digest
from jaxdata.store.reading.snapshot import Snapshot


class BoundLayout:
    """Tells which fields are read, and how long an example is with given sizes of them.

    `reference` is False for none, True for another record, or maps the roles `reference` and `reference_text` to
    fields of the example itself. `wide` binds for int32 ids, as `dataset[i]` gives them.
    """

    def __init__(
        self,
        layout: Layout,
        snapshot: Snapshot,
        reference: bool | Mapping[str, str] = False,
        stream: bool = False,
        wide: bool = False,
    ) -> None:
        self.layout, self.snapshot = layout, snapshot
        self._reference, self._stream = reference, stream
        reads = Reads(snapshot, reference, wide)
        self.tracks = {name: Track(each, reads, stream) for name, each in {"": layout, **layout.sides}.items()}
        self.main = self.tracks[""]
        self.values = {name: need(snapshot, name, ("number", "category", "vector")) for name in layout.values}
        for name, field in self.values.items():
            if field.in_record:
                reads.number(Slot(name, "value"))

        self.slots = reads.slots
        self.required = reads.required
        """Slots that must not be empty."""
        self.overlays = reads.overlays
        """Pairs of slots of which the first must not be longer than the second."""
        self.turn_slots = sorted(reads.turn_slots)
        """Slots that are read for earlier turns too."""
        self.stream_slots = sorted(reads.stream_slots)
        """Audio that is stacked, and so must be cropped together."""
        self.is_random = reads.random
        """It draws on each example's noise."""

        if reference and not self.with_role(REFERENCE):
            raise ConfigError("The config has a `reference`, but the layout has no part for one. Remove the key.")
        if not self.slots:
            raise ConfigError("A layout reads at least one field, and this one has only literals.")
        if stream and (len(self.slots) > 1 or layout.sides or layout.values or not self._is_plain_text):
            raise ConfigError("`mode: stream` needs a layout of one text field and literals. Use `mode: pack`.")

    def widened(self) -> "BoundLayout":
        """The same layout, with the same slots, for int32 ids."""
        return BoundLayout(self.layout, self.snapshot, self._reference, self._stream, wide=True)

    def with_role(self, *roles: str) -> list[int]:
        return [number for number, slot in enumerate(self.slots) if slot.role in roles]

    def field(self, slot: int) -> Field:
        return self.snapshot.fields[self.slots[slot].field]

    def slot_of_value(self, name: str) -> int:
        return self.slots.index(Slot(name, "value"))

    @property
    def fields(self) -> dict[str, Field]:
        """The fields that the slots read."""
        return {slot.field: self.snapshot.fields[slot.field] for slot in self.slots}

    @property
    def audio_field(self) -> str | None:
        """The example's own audio: the first that is learnt, or else the first that is read and is no reference."""
        slots = self.with_role("target") + self.with_role("other")
        audio = (slot for slot in slots if self.field(slot).kind in (*FRAME_KINDS, "audio"))
        return next((self.slots[slot].field for slot in audio), None)

    @property
    def sides(self) -> tuple[str, ...]:
        return tuple(self.layout.sides)

    @property
    def has_turns(self) -> bool:
        return bool(self.main.turn_parts)

    def length(self, sizes: np.ndarray) -> np.ndarray:
        """The positions that examples take in the main sequence, from their `[examples, slots]` sizes."""
        return self.main.lengths(ExampleSizes.unread(sizes))

    def lengths(self, sizes: np.ndarray, noise: np.ndarray | None = None) -> np.ndarray:
        """`[examples, 1 + sides]`: the positions in the main sequence, and then in each side.

        Without each example's `noise`, a choice counts as its longest option. Earlier turns are not counted.
        """
        examples = ExampleSizes.unread(sizes, noise)
        lengths = [track.lengths(examples) for track in self.tracks.values()]
        return np.stack(lengths, axis=1) if len(lengths) > 1 else lengths[0][:, None]

    def turn_lengths(self, sizes: np.ndarray) -> np.ndarray:
        """The positions that examples add to the main sequence of another, as its earlier turns."""
        turns = ExampleSizes.unread(sizes)
        return sum((part.lengths(turns) for part in self.main.turn_parts), np.zeros(len(sizes), np.int64))

    @property
    def identity(self) -> str:
        """Equal for bound layouts that read the same fields and give the same lengths. For keys of caches."""
        tracks = [
            [[(span.size, span.when, span.unless) for span in track.spans], track.drop_last]
            for track in self.tracks.values()
        ]
        layout = self.layout.model_dump(mode="json", exclude_defaults=True)
        return digest([layout, tracks, self.slots, sorted(self.required)])

    @functools.cached_property
    def literal_positions(self) -> int | None:
        """The most positions round the text, in a layout that is one text and literals. Otherwise None."""
        if not self._is_plain_text or self.sides or sum(span.size.slot is not None for span in self.main.spans) != 1:
            return None
        return sum(span.size.extra for span in self.main.spans)

    @property
    def vocab_size(self) -> int | None:
        """One more than the largest token, or without tokens, code. None if a field does not know its vocabulary."""
        ends: list[int | None] = []
        for track in self.tracks.values():
            if "tokens" in track.layout.single_channels():
                ends += [track.pad + 1, *(ids.end for span in track.spans for ids in span.ids)]
        return None if None in ends else max(filter(None, ends), default=self.code_vocab_size)

    @property
    def code_vocab_size(self) -> int:
        """One more than the largest value in a code channel."""
        return self.main.code_vocab_size

    @property
    def _is_plain_text(self) -> bool:
        return all(isinstance(part, Text | Tokens | String) for part in self.layout.parts)


def shared_vocab_size(layouts: Sequence[BoundLayout]) -> int | None:
    """The `vocab_size` of a batch that holds examples of all these layouts."""
    sizes = [layout.vocab_size for layout in layouts]
    return None if None in sizes else max(filter(None, sizes), default=0)
