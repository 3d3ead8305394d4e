"""Stream mode: each stream's documents end to end, cut into rows wherever a row is full."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxdata.plan.draw import Draw, Portion
from jaxdata.plan.examples import concatenate
from jaxdata.plan.modes.mode import Mode, TakeOver
from jaxdata.plan.rows import PackedRows, interleaved
from jaxdata.store.format.records import ranges


class _Segments(NamedTuple):
    """Of one stream's rows."""

    per_row: np.ndarray
    documents: np.ndarray
    cuts: np.ndarray


class Stream(Mode):
    packed = True
    cuts_examples = True

    @property
    def _row_tokens(self) -> int:
        """With shifted labels, a row's last token is only a target."""
        return self.config.batch.length + self.limits.shifted

    def examples_per_step(self, mean_length: float) -> float:
        return self.config.batch.rows * self.config.batch.length / mean_length

    def window_steps(self, mean_length: float) -> float:
        steps = super().window_steps(mean_length)
        if self.config.shuffle.block:
            return steps
        documents = min(64, 2**28 / mean_length)  # so that long documents, too, are shuffled among each other
        return max(steps, documents / self.examples_per_step(mean_length))

    def trim(self, draw: Draw, skip: int, most_positions: int | None, is_last: bool) -> tuple[Draw, int]:
        """Only whole rows: the rest of the stream waits for the next window, unless there is none."""
        if not draw.examples.size:
            return draw, 0
        ends = np.cumsum(draw.lengths) - skip
        available = int(ends[-1])
        tokens = available if most_positions is None else min(available, most_positions)
        if not is_last or tokens < available:
            tokens -= tokens % self._row_tokens
        return draw.first(int(np.searchsorted(ends, tokens)) + 1 if tokens else 0), tokens

    def form_rows(self, portions: Sequence[Portion], columns: int, key: np.uint64) -> PackedRows:
        streams = [self._cut(portion) for portion in portions]
        firsts = np.cumsum([0, *(portion.examples.size for portion in portions)])
        documents = np.concatenate([each.documents + first for each, first in zip(streams, firsts, strict=False)])
        per_row = np.concatenate([each.per_row for each in streams])
        row_counts = [len(each.per_row) for each in streams]
        order = interleaved(row_counts)
        segments = ranges((np.cumsum(per_row) - per_row)[order], per_row[order])
        pools = None
        if self.config.shuffle.block:
            pools = np.concatenate([np.arange(count) * columns // count for count in row_counts])[order]
        return PackedRows(
            examples=concatenate([portion.examples for portion in portions]),
            segments=documents[segments],
            starts=np.append(0, np.cumsum(per_row[order])),
            cuts=np.concatenate([each.cuts for each in streams]).take(segments, axis=0),
            pools=pools,
        )

    def carry_over(
        self, rows: PackedRows, which: np.ndarray, take_over: TakeOver, columns: int, key: np.uint64
    ) -> PackedRows | None:
        """Rows only lose segments. Cutting them anew would join the middles of unrelated documents."""
        assert rows.cuts is not None
        examples, survivors = take_over(rows.examples)
        new_numbers = np.full(rows.examples.size, -1)
        new_numbers[survivors] = np.arange(len(survivors))
        which = np.sort(which)
        segments, counts = rows.segments_of(which)
        kept = new_numbers[rows.segments[segments]] >= 0
        if not kept.any():
            return None
        filled, per_row = np.unique(np.repeat(which, counts)[kept], return_counts=True)
        return PackedRows(
            examples=examples,
            segments=new_numbers[rows.segments[segments[kept]]],
            starts=np.append(0, np.cumsum(per_row)),
            cuts=rows.cuts[segments[kept]],
            pools=None if rows.pools is None else rows.pools[filled],
        )

    def _cut(self, portion: Portion) -> _Segments:
        lengths = portion.examples.lengths[:, 0].astype(np.int64)
        ends = np.cumsum(lengths) - portion.skip
        begins = ends - lengths
        edges = np.append(np.arange(0, portion.tokens, self._row_tokens), portion.tokens)
        first_documents = np.searchsorted(ends, edges[:-1], side="right")
        per_row = np.searchsorted(ends, edges[1:]) - first_documents + 1
        documents, row = ranges(first_documents, per_row), np.repeat(np.arange(len(per_row)), per_row)
        low = np.maximum(edges[row], begins[documents])
        high = np.minimum(edges[row + 1], ends[documents])
        return _Segments(per_row, documents, np.stack([low, high], axis=1) - begins[documents, None])
