"""Builds the host's rows of planned steps: one read for several steps, then the arrays of each."""

import math
import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata.errors import ConfigError
from jaxdata.layouts.engine.arrays import RowForm
from jaxdata.layouts.engine.bound import shared_vocab_size
from jaxdata.layouts.engine.examples import NO_DATA, Allocate
from jaxdata.layouts.engine.renderer import Expanded, SequenceRenderer, ShownPart
from jaxdata.layouts.latents import LatentStats
from jaxdata.pipeline.augment import Sounds
from jaxdata.pipeline.contents import ContentReader, Contents
from jaxdata.pipeline.damage import DamagedExample, SkippedExamples
from jaxdata.pipeline.description import ArrayDescription, BatchDescription
from jaxdata.pipeline.stats import timed
from jaxdata.pipeline.transform import Transform
from jaxdata.plan.examples import PlannedExamples
from jaxdata.plan.planner import Planner
from jaxdata.plan.window import Step, gather
from jaxdata.store.format.records import offsets

Batch = dict[str, np.ndarray]


class _Hole(NamedTuple):
    """The place of a damaged example."""

    example: DamagedExample
    row: int
    starts: list[int]
    """Its first position in the main sequence, and then in each side."""
    ends: list[int]


class Loaded(NamedTuple):
    """Rows whose examples have been read, and that are ready to be rendered."""

    row_starts: np.ndarray
    """The number of each row's first segment, and then the number of segments."""
    sequences: list[Expanded]
    """The main sequence, and then each side."""
    values: dict[str, np.ndarray]
    """The arrays with an entry for each segment."""
    filled_before: np.ndarray
    """For each row and for the end, the positions of the main sequence that the rows before it fill."""
    size: int = 0
    """The bytes that were read."""
    holes: Sequence[_Hole] = ()

    def filled(self, first: int, rows: int) -> int:
        """The positions that are no padding in so many rows, from `first` on."""
        return int(self.filled_before.item(first + rows) - self.filled_before.item(first))

    def damaged_in(self, first: int, rows: int) -> list[DamagedExample]:
        """The examples that are padding in so many rows, from `first` on."""
        return [hole.example for hole in self.holes if first <= hole.row < first + rows]


class Batcher:
    """Turns planned rows into arrays. Several threads may use it at once.

    `load` reads the rows of any number of steps, and `render` writes some of them as a batch.
    """

    def __init__(
        self,
        planner: Planner,
        statistics: LatentStats | None,
        integers: Any = np.int32,
        transform: Transform | None = None,
        sounds: Sounds | None = None,
    ) -> None:
        self._reader = ContentReader(planner, integers, transform, sounds or {})
        config, layouts, sides = planner.config, self._reader.layouts, self._reader.layouts[0].sides
        form = RowForm(planner.mode.packed, planner.mode.cuts_examples)
        self._renderers = [SequenceRenderer(layouts, "", form, statistics, integers, config.source_ids)]
        self._renderers += [SequenceRenderer(layouts, side, form, statistics, integers) for side in sides]
        self._length, self._is_stream = config.batch.length, planner.mode.cuts_examples
        self._is_trainable = False
        self._damage_limit = config.damaged.skip if config.damaged else 0

        arrays = [
            (name, ArrayDescription("side" if side else "sequence", *spec, side, renderer.channels[name][0].label))
            for side, renderer in zip(("", *sides), self._renderers, strict=True)
            for name, spec in renderer.arrays.items()
        ] + self._reader.values.arrays
        names = [name for name, _ in arrays]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ConfigError(
                f"Two arrays of the batch are named {twice[0]!r}. Rename the field, or the layout's array."
            )
        self.description = BatchDescription(
            arrays=dict(arrays),
            shifted=layouts[0].layout.shifted,
            packed=planner.mode.packed,
            max_segments=planner.max_segments if not planner.mode.cuts_examples and planner.mode.packed else None,
            side_lengths=dict(zip(sides, self._reader.sources[0].capacity[1:].tolist(), strict=True)),
            vocab_size=shared_vocab_size(layouts),
            code_vocab_size=max(layout.code_vocab_size for layout in layouts),
        )
        self.position_bytes, *side_bytes = (
            sum(spec.dtype.itemsize * math.prod(spec.shape) for spec in each.arrays.values())
            for each in self._renderers
        )
        self._side_bytes = sum(map(operator.mul, side_bytes, self.description.side_lengths.values()))

    def row_bytes(self, length: int) -> int:
        """The memory that a row of this length takes, with its sides."""
        return length * self.position_bytes + self._side_bytes

    def load(self, steps: list[Step], host_rows: list[np.ndarray], allocate: Allocate = np.empty) -> Loaded:
        """Reads these ascending rows of each step."""
        return self.load_examples(*gather(steps, host_rows), allocate)

    def load_examples(
        self,
        planned: PlannedExamples,
        counts: np.ndarray,
        cuts: np.ndarray | None = None,
        allocate: Allocate = np.empty,
    ) -> Loaded:
        """Reads the examples of some rows. `counts[i]` is the number of examples in row i.

        In a stream, `cuts` are each example's first and end position.
        """
        if not self._is_trainable:  # not asked before the first read, since a pipeline may serve for prompts alone
            for layout in self._reader.layouts:
                layout.check_trainable()
            self._is_trainable = True
        contents = self._reader.read(planned, cuts, allocate)
        with timed("layout"):
            return self._in_rows(planned, counts, contents, allocate)

    def sketch(self, planned: PlannedExamples, counts: np.ndarray, cuts: np.ndarray | None = None) -> Loaded:
        """As `load_examples`, for finding where parts and labels lie. The tokens and codes may be made up."""
        return self._in_rows(planned, counts, self._reader.sketch(planned, cuts))

    def parts(self, loaded: Loaded, segment: int, positions: int) -> list[ShownPart]:
        """The parts in the first `positions` of a loaded segment's main sequence, in order."""
        return self._renderers[0].parts(loaded.sequences[0], segment, positions)

    def blank(self, rows: int) -> Loaded:
        """Rows with no example."""
        zeros, sequences = np.zeros(rows + 1, np.int64), [renderer.expand(NO_DATA, []) for renderer in self._renderers]
        return Loaded(zeros, sequences, self._reader.values.load(0, [], []), zeros)

    def render(
        self,
        loaded: Loaded,
        first: int,
        rows: int,
        length: int,
        allocate: Allocate = np.empty,
        only: Collection[str] | None = None,
        check_damage: bool = True,
    ) -> Batch:
        """So many of the loaded rows, from `first` on. `only` names the sequences and sides that are wanted.

        A damaged example among them becomes padding. That is an error where the config does not allow it, unless the
        caller counts such examples itself and turns `check_damage` off.
        """
        if check_damage:
            SkippedExamples(self._damage_limit).add(loaded.damaged_in(first, rows))
        row_starts, batch = loaded.row_starts[first : first + rows + 1], {}
        lengths = (length, *self.description.side_lengths.values())
        for renderer, expanded, positions in zip(self._renderers, loaded.sequences, lengths, strict=True):
            batch.update(renderer.render(expanded, row_starts, (rows, positions), allocate, only))
        if loaded.values:
            batch.update(_values_by_row(loaded.values, row_starts, self.description.max_segments))
        for hole in loaded.holes:
            if first <= hole.row < first + rows:
                self._pad_hole(batch, hole._replace(row=hole.row - first), length)
        return batch

    def _in_rows(
        self, planned: PlannedExamples, counts: np.ndarray, contents: Contents, allocate: Allocate = np.empty
    ) -> Loaded:
        (main, *sides), (data, groups, values, cuts, damaged) = self._renderers, contents
        lengths = list(planned.lengths.T)
        if cuts is not None:
            lengths[0] = cuts[:, 1] - cuts[:, 0]
        sequences = [main.expand(data, groups, lengths[0], None if cuts is None else cuts[:, 0], allocate)]
        sequences += [side.expand(data, groups, own) for side, own in zip(sides, lengths[1:], strict=True)]
        row_starts, holes = offsets(counts), []
        for place, example in damaged.items():
            row = int(np.searchsorted(row_starts, place, "right")) - 1
            starts, ends = ([int(own[row_starts[row] : end].sum()) for own in lengths] for end in (place, place + 1))
            holes.append(_Hole(example, row, starts, ends))
        # A stream's row has one more token than positions, since the last one is only a target.
        filled = np.minimum(np.diff(offsets(lengths[0])[row_starts]), self._length)
        return Loaded(row_starts, sequences, values, offsets(filled), len(data), holes)

    def _pad_hole(self, batch: Batch, hole: _Hole, length: int) -> None:
        """Writes padding over the made-up example. The segments after it keep their places and their numbers."""
        blank = self.render(self.blank(1), 0, 1, length)
        for renderer, start, end in zip(self._renderers, hole.starts, hole.ends, strict=True):
            for name in renderer.arrays.keys() & batch.keys():
                # In a stream, an example's first token is the label of the position before it.
                reaches_back = self._is_stream and self.description.shifted and renderer.channels[name][0].label
                span = slice(max(start - reaches_back, 0), end) if self.description.packed else slice(None)
                batch[name][hole.row, span] = blank[name][0, span]


def _values_by_row(values: dict[str, np.ndarray], row_starts: np.ndarray, max_segments: int | None) -> Batch:
    """The values of some rows' segments as `[rows, max_segments, ...]`, or with one to a row, `[rows, ...]`."""
    rows, per_row, batch = len(row_starts) - 1, max_segments or 1, {}
    segments = np.arange(row_starts[0], row_starts[-1])
    places = np.repeat(np.arange(rows) * per_row - row_starts[:-1], np.diff(row_starts)) + segments
    for name, column in values.items():
        array = np.zeros((rows * per_row, *column.shape[1:]), column.dtype)
        array[places] = column[row_starts[0] : row_starts[-1]]
        batch[name] = array.reshape(rows, per_row, *column.shape[1:]) if max_segments else array
    return batch


def concatenate(batches: Sequence[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    return {name: np.concatenate([each[name] for each in batches]) for name in batches[0]}
