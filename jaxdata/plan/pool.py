"""One source's share of a pool: the examples of some pages, ready to be drawn and planned."""

from typing import TYPE_CHECKING

import numpy as np

from jaxdata.errors import DataError
from jaxdata.plan.choices.context import Conversations, Excerpts, whole_conversations, with_first_turns
from jaxdata.plan.choices.pieces import NumberedPieces, TextPieces
from jaxdata.plan.choices.references import Blocks
from jaxdata.plan.choices.stated_lengths import resize_as_stated
from jaxdata.plan.cursor import Shapes
from jaxdata.plan.examples import BareExamples, PlannedExamples
from jaxdata.plan.pages import Pages, holds, records_of
from jaxdata.plan.selection import Members

if TYPE_CHECKING:
    from jaxdata.plan.source import BoundSource


class SourcePool:
    """Numbers the examples of some pages from 0 to `count`. They are records, pieces of records, or excerpts.

    Opening it reads the index of these pages, or of the whole source where `pages` is None. The filter, the pieces, the
    candidates for references and the conversations are all worked out then.
    """

    def __init__(self, source: "BoundSource", pages: Pages | None) -> None:
        self.source, self.pages = source, pages
        self.members, self.counts = source.selection.members(pages)
        self._numbering: NumberedPieces | Excerpts | None = None
        if source.pieces and source.splits_records:
            records = self.members.all() if self.members.ascending is None else self.members.ascending
            totals = source.pieces.totals(source.sizes.own(self.members.all()))
            self._numbering = NumberedPieces.of(records, totals, source.pieces.size)
        if source.drawn_references:
            self._candidates = source.drawn_references.candidates(
                self.members, None if pages is None else source.selection
            )
        if context := source.config.context:
            self._conversations = Conversations(context, source.sizes, self._turns(), source.capacity)
            if context.windows:
                self._numbering = self._conversations.excerpts()
        self.count = self.members.size if self._numbering is None else len(self._numbering)

    def pick(self, places: np.ndarray) -> BareExamples:
        """The examples that have these numbers."""
        return BareExamples(self.members.records(places)) if self._numbering is None else self._numbering.pick(places)

    def plan(
        self, bare: BareExamples, epochs: np.ndarray, shapes: Shapes, blocks: Blocks | None = None
    ) -> PlannedExamples:
        """Makes every choice about these examples, as their epochs have them.

        `blocks` are those of block shuffle, where they are not simply counted from this pool's first member.
        """
        source, layout, records = self.source, self.source.layout, bare.record
        sizes = source.sizes.own(records)
        if source.pieces and bare.start is None:  # truncated
            bare = BareExamples(
                records, np.zeros_like(records), np.minimum(source.pieces.totals(sizes), source.pieces.size)
            )
        self._resize(sizes, bare, epochs)
        references, unmatched = self._add_references(bare, epochs, sizes, shapes, blocks)
        noise = source.layout_noise(bare, epochs)
        lengths = layout.lengths(sizes, noise)
        if source.stated_lengths:
            self._check_fit(records, lengths)
        if isinstance(source.pieces, TextPieces):
            lengths[:, 0] = source.pieces.positions(bare, sizes, noise)[1]
        elif source.is_streamed and bare.start is not None and bare.end is not None:
            lengths[:, 0] = bare.end - bare.start
        elif source.is_streamed:
            bare = BareExamples(records, np.zeros_like(records), lengths[:, 0])

        frames, turns = source.sizes.audio_frames(sizes, records), bare.turns
        if source.config.context:
            turns = turns or self._conversations.earlier_turns(records, lengths)
            turn_sizes = source.sizes.own(turns.records)
            turn_noise = source.layout_noise(BareExamples(turns.records), np.repeat(epochs, turns.counts))
            for sequence, turn_lengths in enumerate(layout.all_turn_lengths(turn_sizes, turn_noise).T):
                lengths[:, sequence] += turns.sums(turn_lengths)
            if bare.turns:
                frames += turns.sums(source.sizes.audio_frames(turn_sizes, turns.records))
        whole = np.zeros(len(records), np.int64)
        return PlannedExamples(
            source=np.full(len(records), source.number),
            record=records,
            start=whole if bare.start is None else bare.start,
            end=whole if bare.end is None else bare.end,
            epoch=epochs,
            reference=references,
            sizes=sizes,
            lengths=lengths,
            frames=frames,
            unmatched=whole if unmatched is None else unmatched.astype(np.int64),
            turns=turns,
        )

    def _resize(self, sizes: np.ndarray, bare: BareExamples, epochs: np.ndarray) -> None:
        """Turns the sizes of whole records into those of the examples, one choice after another."""
        source = self.source
        speeds = source.speeds.draw(bare, epochs) if source.speeds else None
        source.crops.resize(sizes, source.stretches_of_audio(bare), epochs, speeds)
        source.dropout.drop_text(sizes, epochs, bare.record, bare.start)
        if source.speeds and speeds is not None:
            source.speeds.resize(sizes, speeds)
        if source.stated_lengths:
            bits = source.chance.bits(("random_key",), epochs, bare.record, bare.start)
            resize_as_stated(source.stated_lengths, source.sizes, sizes, bits)
        source.sizes.follow(sizes)

    def _check_fit(self, records: np.ndarray, lengths: np.ndarray) -> None:
        """Refuses an example that does not fit a row with the lengths that a transform has stated."""
        source = self.source
        wrong = (lengths[:, 0] < 1) | ((lengths > source.capacity).any(axis=1) & (not source.is_streamed))
        if wrong.any():
            raise DataError(
                f"With the lengths that the transform states, example {source.snapshot.ids(records[wrong][:1])[0]!r} "
                f"of {source.snapshot} takes {lengths[wrong][0].tolist()} positions. Expected from 1 to "
                f"{source.capacity.tolist()}. Limit the lengths in the transform, or raise `batch.length`."
            )

    def _add_references(
        self, bare: BareExamples, epochs: np.ndarray, sizes: np.ndarray, shapes: Shapes, blocks: Blocks | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Adds to `sizes`. Returns each example's reference or -1, and where one was wanted and not to be had."""
        source, records = self.source, bare.record
        if source.drawn_references:
            if blocks is None and source.block:
                low = np.maximum(self.members.places(records), 0) // source.block * source.block
                blocks = low, np.minimum(low + source.block, self.count)
            in_blocks = None if blocks is None else (self.members, blocks)
            references = source.drawn_references.draw(self._candidates, records, epochs, sizes, shapes, in_blocks)
            unmatched = references < 0
        elif source.named_references:
            references, unmatched = source.named_references.of(records)
        else:
            return np.full(len(records), -1), None
        if (dropped := source.dropout.dropped({"reference"}, epochs, records, bare.start)) is not None:
            references[dropped] = -1
        source.sizes.add_references(sizes, references)
        return references, unmatched

    def _turns(self) -> Members:
        """The turns of this pool's conversations. A turn outside the `subset` is still context for the others.

        All excerpts of a conversation come in the pool of the turn that is stored first. That pool does not depend on
        the row's length, so a change of length in mid-epoch neither loses nor repeats a turn.
        """
        source, turns = self.source, self.members
        if source.config.subset is not None:
            turns, _ = source.selection.members(self.pages, ignore_subset=True)
        if self.pages is None:
            return turns
        assert source.same_conversation is not None
        if source.turns_with_loss:
            in_pages = np.concatenate(list(records_of(self.pages)))
            records, firsts = with_first_turns(in_pages, source.same_conversation, source.config.split)
            records = records[holds(self.pages, firsts)]
        else:
            records = whole_conversations(turns.all(), source.same_conversation)
        records = records[source.selection.eligible(records)]
        return Members(records, len(records))
