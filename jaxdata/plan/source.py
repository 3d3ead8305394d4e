"""One snapshot of one source, bound to its layout and ready to be drawn from."""

from typing import NamedTuple, Protocol

import numpy as np

from jaxdata.errors import ConfigError, suggest
from jaxdata.layouts.engine.bound import BoundLayout
from jaxdata.layouts.engine.examples import ExampleSizes, Turns
from jaxdata.layouts.presets import resolve
from jaxdata.plan import PLAN_VERSION, hashing
from jaxdata.plan.config import PipelineConfig
from jaxdata.plan.context import Conversations
from jaxdata.plan.cursor import Shapes
from jaxdata.plan.examples import EarlierTurns, Picks, PlannedExamples
from jaxdata.plan.filters import Filter
from jaxdata.plan.modes import MODES
from jaxdata.plan.named_references import NamedReferences
from jaxdata.plan.pieces import Pieces
from jaxdata.plan.references import Blocks, GroupReferences
from jaxdata.plan.selection import Selection
from jaxdata.plan.sizes import Sizes
from jaxdata.store.index.columns import look_up
from jaxdata.store.reading.snapshot import Snapshot


class _Numbering(Protocol):
    """Numbers a source's examples from 0, where they are not simply its records."""

    count: int

    def pick(self, places: np.ndarray) -> Picks: ...


class SourceReads(NamedTuple):
    """What to read for some planned examples of one source."""

    examples: ExampleSizes
    """Without their `data`, and with `starts` of 0."""
    turns: Turns | None
    firsts: list[dict[int, np.ndarray]]
    """For the examples, and then for their earlier turns: by slot, the first unit of each crop."""


class BoundSource:
    """Its examples have the places 0 to `count`, which an epoch permutes. It knows nothing of weights or epochs.

    With `subset_of`, it keeps to the `subset` that an earlier source has drawn.
    """

    def __init__(
        self,
        config: PipelineConfig,
        number: int,
        snapshot: Snapshot,
        plan_version: int = PLAN_VERSION,
        subset_of: "BoundSource | None" = None,
    ) -> None:
        self.snapshot, self.config, self.plan_version = snapshot, config.source(number), plan_version
        self._length, self._block = config.batch.length, config.shuffle.block
        reference, context = self.config.reference, self.config.context
        streamed = MODES[config.batch.mode].cuts_examples
        layout = resolve(self.config.layout, snapshot)
        self.layout = BoundLayout(layout, snapshot, reference is not None and reference.fields, streamed)
        self.capacity = _capacity(config, self.layout)
        """A row's length in the main sequence, and then in each side."""
        self.sizes = Sizes(self.layout, self.config, config.seed, number)
        self.filter = Filter(snapshot, self.config.filter, self.audio_fields, plan_version)

        self._named = None
        if reference and not reference.same_group:
            self._named = NamedReferences(snapshot, reference, self.filter, plan_version)
        self.splits = config.too_long == "split" and not (streamed or context or reference)
        """Records that exceed a row are cut into pieces."""
        limits = None if streamed or self.splits else self.capacity
        self.selection = Selection(self.sizes, self.filter, self._named, limits, config.too_long, plan_version)
        if subset_of is not None:
            self.selection.keep_within(subset_of.selection)
        elif self.config.subset is not None:
            self.selection.take_subset(self.config.subset)
        self.members = self.selection.members

        self._drawn = None
        if reference and reference.same_group:
            self._drawn = GroupReferences(self.sizes, self.members, self._length, plan_version)
        self._numbering: _Numbering | None = Pieces(self.sizes, self.members, self._length) if self.splits else None
        self._conversations, self._has_loss = None, None
        if context:
            self._conversations = Conversations(context, self.sizes, self.selection.eligible, self._length)
            if context.windows:
                self._numbering = self._conversations.windows()
                self._has_loss = Filter(snapshot, context.loss, self.audio_fields)
        self.count = self._numbering.count if self._numbering else self.members.size
        self.divides_records = streamed or self._numbering is not None
        """Its examples are cut from records or joined from several, at places that follow from their lengths."""

    @property
    def longest(self) -> int:
        """No example takes more positions."""
        return self._length if self._conversations else int(self.layout.length(self.sizes.bounds(1)).max())

    @property
    def bytes_per_example(self) -> float:
        """About what a segment reads: its records, or of a very long one, as much as fills a row."""
        record = self.snapshot.bytes_per_record(list(self.layout.fields), self._length)
        waveforms = sum(field.kind == "audio" for field in self.layout.fields.values())
        record += waveforms * np.dtype(np.float32).itemsize * int(self.capacity.max())  # once they are decoded
        records = 1 + any(slot.foreign for slot in self.layout.slots)
        if self.config.context:
            records += self.config.context.turns or 8
        return record * records

    def pick(self, places: np.ndarray) -> Picks:
        if self._numbering:
            return self._numbering.pick(places)
        return Picks(self.members.records(places), np.zeros(len(places), np.int64))

    def draw(self, places: np.ndarray, epochs: np.ndarray, blocks: Blocks | None, shapes: Shapes) -> PlannedExamples:
        """The examples at these places, as these epochs have them."""
        return self._plan(self.pick(places), epochs, None if self._numbering else blocks, shapes)

    def take_over(
        self, picks: Picks, snapshot: Snapshot, epochs: np.ndarray, shapes: Shapes
    ) -> tuple[PlannedExamples, np.ndarray]:
        """Those of another source's examples that this one still has, and their numbers among `picks`.

        The other source read `snapshot`, under a looser filter or before this dataset was derived from it.
        """
        if self._has_loss and picks.turns:
            picks = self._surviving_turns(picks, snapshot)
        else:
            picks = Picks(self.same_records(picks.record, snapshot), picks.piece)
        kept = np.flatnonzero(picks.record >= 0)
        picks, blocks = picks.take(kept), None
        if self._block and not self._numbering:
            low = self.members.places(picks.record) // self._block * self._block
            blocks = low, np.minimum(low + self._block, self.count)
        return self._plan(picks, epochs[kept], blocks, shapes), kept

    def same_records(self, records: np.ndarray, snapshot: Snapshot) -> np.ndarray:
        """For records of `snapshot`, the members with the same ids, or -1."""
        if snapshot.fingerprint != self.snapshot.fingerprint:
            records = self.snapshot.find(snapshot.id_hashes(records))
        return np.where(self.members.places(records) >= 0, records, -1)

    def reads(self, planned: PlannedExamples) -> SourceReads:
        sizes = planned.sizes[:, : len(self.layout.slots)].astype(np.int64, order="C")
        pieces = (planned.piece, self._length) if self.splits else None
        firsts = [self.sizes.crop(sizes, planned.epoch, planned.record, planned.reference, pieces)]
        streams = self.layout.stream_slots
        examples = ExampleSizes(
            sizes,
            np.zeros_like(sizes),
            noise=self.sizes.choices(planned.epoch, planned.record),
            first_frames=firsts[0].get(streams[0]) if streams else None,
        )
        turns = self.turns(planned)
        if turns is not None:
            sizes, epochs = self.sizes.own(turns.records), np.repeat(planned.epoch, turns.counts)
            firsts.append(self.sizes.crop(sizes, epochs, turns.records))
            first_frames = firsts[1].get(streams[0]) if streams else None
            earlier = ExampleSizes(sizes, np.zeros_like(sizes), loss=turns.loss, first_frames=first_frames)
            examples = examples._replace(loss=turns.own_loss, earlier=earlier, earlier_counts=turns.counts)
        return SourceReads(examples, turns, firsts)

    def first_positions(self, planned: PlannedExamples) -> np.ndarray:
        return self.sizes.first_positions(planned.piece, self._length)

    def example_hashes(self, purpose: str, planned: PlannedExamples) -> np.ndarray:
        return hashing.hashes(self.sizes.key(purpose), planned.epoch, planned.record)

    def dropped(self, name: str, planned: PlannedExamples) -> np.ndarray | None:
        return self.sizes.dropped(name, planned.epoch, planned.record)

    def turns(self, examples: PlannedExamples) -> Turns | None:
        """The earlier turns of some of this source's examples, and which turns have a loss."""
        if self._conversations is None or examples.turns is None:
            return None
        counts, records = examples.turns
        if self._has_loss:
            return Turns(counts, records, self._has_loss.passes(records), self._has_loss.passes(examples.record))
        return Turns(counts, records, np.zeros(len(records), bool), np.ones(examples.size, bool))

    def _plan(self, picks: Picks, epochs: np.ndarray, blocks: Blocks | None, shapes: Shapes) -> PlannedExamples:
        records, turns = picks.record, picks.turns
        sizes = self.sizes.own(records)
        if (dropped := self.sizes.dropped("text", epochs, records)) is not None:
            sizes[np.flatnonzero(dropped)[:, None], self.sizes.text_slots] = 0
        references, unmatched = self._add_references(records, epochs, sizes, blocks, shapes)
        lengths = self._lengths(sizes, picks.piece, self.sizes.choices(epochs, records))
        frames = self._frames(sizes, records)
        if self._conversations:
            turns = turns or self._conversations.earlier_turns(records, lengths[:, 0])
            turn_sizes = self.sizes.own(turns.records)
            lengths[:, 0] += turns.sums(self.layout.turn_lengths(turn_sizes))
            if picks.turns:
                frames += turns.sums(self._frames(turn_sizes, turns.records))
        source = np.full(len(records), self.sizes.number)
        return PlannedExamples(
            source, records, picks.piece, epochs, references, sizes, lengths, frames, unmatched.astype(np.int64), turns
        )

    def _lengths(self, sizes: np.ndarray, pieces: np.ndarray, choices: np.ndarray | None) -> np.ndarray:
        if self.splits:
            lengths = self.sizes.cut_pieces(sizes, pieces, self._length)
            if choices is None:
                return lengths
        # A layout that makes choices is cut only into windows of audio, to which `sizes` have been shortened.
        return self.sizes.lengths(sizes, choices)

    def _frames(self, sizes: np.ndarray, records: np.ndarray) -> np.ndarray:
        """Of the audio that is learnt, or else of the audio that is only heard, as in recognition."""
        layout = self.layout
        if layout.audio_field is None or layout.with_role("target") or layout.stream_slots:
            return self.sizes.frames(sizes, records)
        aspect = "samples" if self.snapshot.fields[layout.audio_field].kind == "audio" else "length"
        return look_up(self.snapshot.column(layout.audio_field, aspect), records)

    def _add_references(
        self, records: np.ndarray, epochs: np.ndarray, sizes: np.ndarray, blocks: Blocks | None, shapes: Shapes
    ) -> tuple[np.ndarray, np.ndarray]:
        """Adds to `sizes`. Returns each example's reference or -1, and where one was wanted and not to be had."""
        if self._drawn:
            references = self._drawn.draw(records, epochs, sizes, blocks, shapes)
            unmatched = references < 0
        elif self._named:
            references, unmatched = self._named.of(records)
        else:
            return np.full(len(records), -1), np.zeros(len(records), bool)
        if (dropped := self.sizes.dropped("reference", epochs, records)) is not None:
            references[dropped] = -1
        self.sizes.add_references(sizes, references)
        return references, unmatched

    def _surviving_turns(self, windows: Picks, snapshot: Snapshot) -> Picks:
        """Windows of conversations without the turns that are gone. One with no turn left has the record -1."""
        assert windows.turns is not None
        counts, earlier = windows.turns
        turns = self.same_records(np.insert(earlier, np.cumsum(counts), windows.record), snapshot)
        survivors = EarlierTurns(counts + 1, turns).sums(turns >= 0)
        turns, lasts = turns[turns >= 0], np.cumsum(survivors)[survivors > 0] - 1
        records = np.full(len(counts), -1)
        records[survivors > 0] = turns[lasts]
        return Picks(records, windows.piece, EarlierTurns(np.maximum(survivors - 1, 0), np.delete(turns, lasts)))

    @property
    def audio_fields(self) -> list[str]:
        """The example's own audio. Further targets of the same kind are its later turns."""
        own = self.layout.audio_field
        if own is None:
            return []
        fields = self.snapshot.fields
        targets = [self.layout.slots[slot].field for slot in self.layout.with_role("target")]
        traits = {name: (each.kind, each.width, each.frame_rate, each.codec) for name, each in fields.items()}
        return list(dict.fromkeys([own, *(name for name in targets if traits[name] == traits[own])]))


def _capacity(config: PipelineConfig, layout: BoundLayout) -> np.ndarray:
    side_lengths = config.batch.side_lengths
    for side in side_lengths:
        if side not in layout.sides:
            raise ConfigError(f"batch.side_lengths: the layout has no side {side!r}. {suggest(side, layout.sides)}")
    defaults = {name: side.length or config.batch.length for name, side in layout.layout.sides.items()}
    return np.array([config.batch.length, *(defaults | side_lengths).values()])
