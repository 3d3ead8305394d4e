"""Stream mode: each stream's documents end to end, cut into rows wherever a row is full."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxdata.plan.examples import DrawnExamples, concatenate
from jaxdata.plan.modes.mode import Mode
from jaxdata.plan.rows import PackedRows, interleaved
from jaxdata.store.format.records import ranges


class _StreamRows(NamedTuple):
    """The segments of one stream's rows."""

    per_row: np.ndarray
    documents: np.ndarray
    cuts: np.ndarray


class StreamMode(Mode):
    packed = True
    cuts_examples = True

    @property
    def _row_tokens(self) -> int:
        """The tokens that a row takes from the stream. With shifted labels, its last one is only a target."""
        return self.config.batch.length + self.limits.shifted

    def examples_per_step(self, mean_length: float) -> float:
        return self.config.batch.rows * self.config.batch.length / mean_length

    def window_steps(self, mean_length: float) -> float:
        steps = super().window_steps(mean_length)
        if self.config.shuffle.block:
            return steps
        documents = min(64, 2**28 / mean_length)  # so that long documents, too, are shuffled among each other
        return max(steps, documents / self.examples_per_step(mean_length))

    def trim(
        self, drawn: DrawnExamples, skip: int, most_positions: int | None, is_last: bool
    ) -> tuple[DrawnExamples, int]:
        """Keeps the tokens of whole rows. The rest wait for the next window, unless the stream ends here."""
        if not drawn.examples.size:
            return drawn, 0
        ends = np.cumsum(drawn.lengths) - skip
        available = int(ends[-1])
        tokens = available if most_positions is None else min(available, most_positions)
        if not is_last or tokens < available:
            tokens -= tokens % self._row_tokens
        return drawn.first(int(np.searchsorted(ends, tokens)) + 1 if tokens else 0), tokens

    def form_rows(self, streams: Sequence[DrawnExamples], columns: int, key: np.uint64) -> PackedRows:
        cut = [self._cut(drawn) for drawn in streams]
        firsts = np.cumsum([0, *(drawn.examples.size for drawn in streams)])
        documents = np.concatenate([each.documents + first for each, first in zip(cut, firsts, strict=False)])
        per_row = np.concatenate([each.per_row for each in cut])
        row_counts = [len(each.per_row) for each in cut]
        order = interleaved(row_counts)
        segments = ranges((np.cumsum(per_row) - per_row)[order], per_row[order])
        lanes = None
        if self.config.shuffle.block:
            lanes = np.concatenate([np.arange(count) * columns // count for count in row_counts])[order]
        return PackedRows(
            examples=concatenate([drawn.examples for drawn in streams]),
            segments=documents[segments],
            starts=np.append(0, np.cumsum(per_row[order])),
            cuts=np.concatenate([each.cuts for each in cut]).take(segments, axis=0),
            lanes=lanes,
        )

    def _cut(self, drawn: DrawnExamples) -> _StreamRows:
        lengths = drawn.examples.lengths[:, 0].astype(np.int64)
        ends = np.cumsum(lengths) - drawn.skip
        begins = ends - lengths
        edges = np.append(np.arange(0, drawn.tokens, self._row_tokens), drawn.tokens)
        first_documents = np.searchsorted(ends, edges[:-1], side="right")
        per_row = np.searchsorted(ends, edges[1:]) - first_documents + 1
        documents, row = ranges(first_documents, per_row), np.repeat(np.arange(len(per_row)), per_row)
        low = np.maximum(edges[row], begins[documents])
        high = np.minimum(edges[row + 1], ends[documents])
        record_begins = begins - drawn.examples.start
        return _StreamRows(per_row, documents, np.stack([low, high], axis=1) - record_begins[documents, None])
