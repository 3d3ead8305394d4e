"""Builds the host's rows of planned steps: one read for several steps, then the arrays of each."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata.errors import ConfigError
from jaxdata.layouts.engine.arrays import RowForm
from jaxdata.layouts.engine.bound import shared_vocab_size
from jaxdata.layouts.engine.examples import NO_DATA, Allocate
from jaxdata.layouts.engine.renderer import Expanded, Group, SequenceRenderer, ShownPart
from jaxdata.layouts.latents import LatentStats
from jaxdata.pipeline.augment import Augmenter, Sounds
from jaxdata.pipeline.damage import DamagedExample, DamagedExamplesError, SkippedExamples
from jaxdata.pipeline.description import ArrayDescription, BatchDescription
from jaxdata.pipeline.fetch import Wanted, by_source, fetch, stand_in
from jaxdata.pipeline.stats import timed
from jaxdata.pipeline.transform import Transform, Transformer
from jaxdata.pipeline.values import Values
from jaxdata.plan.examples import PlannedExamples
from jaxdata.plan.planner import Planner
from jaxdata.plan.window import Step, gather
from jaxdata.store.format.records import offsets

Batch = dict[str, np.ndarray]


class Placed(NamedTuple):
    """Examples in rows."""

    data: np.ndarray
    """The bytes that were read."""
    row_starts: np.ndarray
    """Where each row's segments begin, and the last row's end."""
    sequences: list[Expanded]
    """The main sequence, and then each side."""
    filled_before: np.ndarray
    """For each row and for the end, the positions of the main sequence that the rows before it fill."""

    def filled(self, first: int, rows: int) -> int:
        """The positions that are no padding in so many rows, from `first` on."""
        return int(self.filled_before.item(first + rows) - self.filled_before.item(first))


class _Hole(NamedTuple):
    """The place of a damaged example."""

    example: DamagedExample
    row: int
    starts: list[int]
    """Its first position in the main sequence, and then in each side."""
    ends: list[int]


class Loaded(NamedTuple):
    """Rows that are ready to be rendered."""

    placed: Placed
    values: dict[str, np.ndarray]
    """Per segment."""
    holes: Sequence[_Hole] = ()

    def damaged_in(self, first: int, rows: int) -> list[DamagedExample]:
        """The examples that are padding in so many rows, from `first` on."""
        return [hole.example for hole in self.holes if first <= hole.row < first + rows]


class Batcher:
    """Turns planned rows into arrays, in two steps: `load` reads the rows of any number of steps, and `render` writes
    some of them as a batch. Several threads may call both at once.
    """

    def __init__(
        self,
        planner: Planner,
        statistics: LatentStats | None,
        integers: Any = np.int32,
        transform: Transform | None = None,
        sounds: Sounds | None = None,
    ) -> None:
        config, any_source = planner.config, next(filter(None, planner.sources))
        # Examples know their source by its number. One that is gone gives none, so any other may keep its place.
        self._sources = [source or any_source for source in planner.sources]
        form = RowForm(planner.mode.packed, planner.mode.cuts_examples)
        self._augmenter = Augmenter.if_needed(planner.sources, sounds or {})
        self._transformer = None if transform is None else Transformer(transform, self._sources)
        layouts = self._transformer.layouts if self._transformer else [source.layout for source in self._sources]
        sides = layouts[0].sides
        self._renderers = [SequenceRenderer(layouts, "", form, statistics, integers, config.source_ids)]
        self._renderers += [SequenceRenderer(layouts, side, form, statistics, integers) for side in sides]
        self._values = Values(self._sources, config.random_key, integers)
        self._length, self._is_stream = config.batch.length, planner.mode.cuts_examples
        self._damage_limit = config.damaged.skip if config.damaged else 0

        arrays = [
            (name, ArrayDescription("side" if side else "sequence", *spec, side, renderer.channels[name][0].label))
            for side, renderer in zip(("", *sides), self._renderers, strict=True)
            for name, spec in renderer.arrays.items()
        ] + self._values.arrays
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
            side_lengths=dict(zip(sides, self._sources[0].capacity[1:].tolist(), strict=True)),
            vocab_size=shared_vocab_size(layouts),
            code_vocab_size=max(layout.code_vocab_size for layout in layouts),
        )
        self.sequences = self.description.sequences
        self.position_bytes = sum(
            spec.dtype.itemsize * math.prod(spec.shape) for spec in self._renderers[0].arrays.values()
        )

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
        with timed("read"):
            wanted = by_source(self._sources, planned)
            cuts = self._cuts(planned, wanted) if cuts is None else cuts
        try:
            data, groups, values = self._read(wanted, cuts, allocate)
        except DamagedExamplesError as error:
            return self._load_around(error.examples, planned, counts, cuts)
        with timed("layout"):
            return Loaded(self._placed(planned, counts, cuts, data, groups, allocate), values)

    def sketch(self, planned: PlannedExamples, counts: np.ndarray, cuts: np.ndarray | None = None) -> Loaded:
        """As `load_examples`, for finding where parts and labels lie. The tokens and codes are made up.

        It reads only if some field tells which of its tokens have loss, and all the records are still there.
        """
        assert self._transformer is None, "made-up values have the stored types"
        has_masks = any(field.has_loss for source in self._sources for field in source.layout.fields.values())
        if has_masks and not any(source.snapshot.manifest.index_only for source in self._sources):
            return self.load_examples(planned, counts, cuts)._replace(values={})
        wanted = by_source(self._sources, planned)
        cuts = self._cuts(planned, wanted) if cuts is None else cuts
        return Loaded(self._placed(planned, counts, cuts, *stand_in(self._sources, wanted)), {})

    def parts(self, loaded: Loaded, segment: int, positions: int) -> list[ShownPart]:
        """The parts in the first `positions` of a loaded segment's main sequence, in order."""
        return self._renderers[0].parts(loaded.placed.sequences[0], segment, positions)

    def blank(self, rows: int) -> Loaded:
        """Rows with no example."""
        zeros, sequences = np.zeros(rows + 1, np.int64), [renderer.expand(NO_DATA, []) for renderer in self._renderers]
        placed = Placed(NO_DATA, zeros, sequences, zeros)
        return Loaded(placed, self._values.load(0, [], []))

    def render(
        self,
        loaded: Loaded,
        first: int,
        rows: int,
        length: int,
        allocate: Allocate = np.empty,
        only: Collection[str] | None = None,
    ) -> Batch:
        """So many of the loaded rows, from `first` on. `only` names the sequences and sides that are wanted.

        A damaged example among them is an error, unless the config lets it become padding.
        """
        SkippedExamples(self._damage_limit).add(loaded.damaged_in(first, rows))
        return self.render_unchecked(loaded, first, rows, length, allocate, only)

    def render_unchecked(
        self,
        loaded: Loaded,
        first: int,
        rows: int,
        length: int,
        allocate: Allocate = np.empty,
        only: Collection[str] | None = None,
    ) -> Batch:
        """As `render`, for a caller that counts the damaged examples itself. They become padding."""
        _, all_row_starts, sequences, _ = loaded.placed
        row_starts, batch = all_row_starts[first : first + rows + 1], {}
        lengths = (length, *self.description.side_lengths.values())
        for renderer, expanded, positions in zip(self._renderers, sequences, lengths, strict=True):
            batch.update(renderer.render(expanded, row_starts, (rows, positions), allocate, only))
        if loaded.values:
            batch.update(_in_rows(loaded.values, row_starts, self.description.max_segments))
        for hole in loaded.holes:
            if first <= hole.row < first + rows:
                self._pad_hole(batch, hole._replace(row=hole.row - first), length)
        return batch

    def _read(
        self, wanted: Sequence[Wanted], cuts: np.ndarray | None, allocate: Allocate
    ) -> tuple[np.ndarray, list[Group], dict[str, np.ndarray]]:
        """The bytes that the layouts take, the examples in them, and the examples' values."""
        with timed("read"):
            # A transform sees a text whole, even where a row holds only a piece of it.
            data, groups = fetch(self._sources, wanted, None if self._transformer else cuts, allocate)
            values = self._values.load(sum(each.planned.size for each in wanted), wanted, groups)
        if self._augmenter:
            data, groups = self._augmenter.apply(wanted, data, groups, allocate)
        if self._transformer:
            with timed("transform"):
                data, groups = self._transformer.apply(wanted, groups, values)
        return data, groups, values

    def _load_around(
        self, damaged: dict[int, DamagedExample], planned: PlannedExamples, counts: np.ndarray, cuts: np.ndarray | None
    ) -> Loaded:
        """As `load_examples`, with made-up values for the examples at these places, and for any others that fail."""
        while True:
            sound = np.delete(np.arange(planned.size), list(damaged))
            try:
                wanted = by_source(self._sources, planned.take(sound))
                data, groups, sound_values = self._read(wanted, None if cuts is None else cuts[sound], np.empty)
                break
            except DamagedExamplesError as error:
                damaged |= {int(sound[place]): example for place, example in error.examples.items()}
        places = np.array(sorted(damaged))
        data, stand_ins = stand_in(self._sources, by_source(self._sources, planned.take(places)), after=data)
        groups = [
            Group(source, among[which], examples.with_data(data, examples.made_up))
            for among, some in ((sound, groups), (places, stand_ins))
            for source, which, examples in some
        ]
        values = self._values.load(planned.size, [], [])
        for name, column in values.items():
            column[sound] = sound_values[name]
        placed = self._placed(planned, counts, cuts, data, groups)

        lengths, holes = planned.lengths.astype(np.int64), []
        if cuts is not None:
            lengths[:, 0] = cuts[:, 1] - cuts[:, 0]
        for place in places.tolist():
            row = int(np.searchsorted(placed.row_starts, place, "right")) - 1
            starts = lengths[placed.row_starts[row] : place].sum(axis=0)
            holes.append(_Hole(damaged[place], row, starts.tolist(), (starts + lengths[place]).tolist()))
        return Loaded(placed, values, holes)

    def _pad_hole(self, batch: Batch, hole: _Hole, length: int) -> None:
        """Writes padding over the made-up example. The segments after it keep their places and their numbers."""
        blank = self.render(self.blank(1), 0, 1, length)
        for renderer, start, end in zip(self._renderers, hole.starts, hole.ends, strict=True):
            for name in renderer.arrays.keys() & batch.keys():
                # In a stream, an example's first token is the label of the position before it.
                reaches_back = self._is_stream and self.description.shifted and renderer.channels[name][0].label
                span = slice(max(start - reaches_back, 0), end) if self.description.packed else slice(None)
                batch[name][hole.row, span] = blank[name][0, span]

    def _cuts(self, planned: PlannedExamples, wanted: Sequence[Wanted]) -> np.ndarray | None:
        """The positions that pieces of long texts hold."""
        if not any(source.splits for source in self._sources):
            return None
        firsts = np.zeros(planned.size, np.int64)
        for each in wanted:
            firsts[each.which] = self._sources[each.number].first_positions(each.planned)
        return np.stack([firsts, firsts + planned.lengths[:, 0]], axis=1)

    def _placed(
        self,
        planned: PlannedExamples,
        counts: np.ndarray,
        cuts: np.ndarray | None,
        data: np.ndarray,
        groups: Sequence[Group],
        allocate: Allocate = np.empty,
    ) -> Placed:
        main, *sides = self._renderers
        positions = planned.lengths[:, 0] if cuts is None else cuts[:, 1] - cuts[:, 0]
        sequences = [main.expand(data, groups, positions, None if cuts is None else cuts[:, 0], allocate)]
        sequences += [side.expand(data, groups, planned.lengths[:, number]) for number, side in enumerate(sides, 1)]
        row_starts = offsets(counts)
        # A stream's row has one more token than positions, since the last one is only a target.
        filled = np.minimum(np.diff(offsets(positions)[row_starts]), self._length)
        return Placed(data, row_starts, sequences, offsets(filled))


def _in_rows(values: dict[str, np.ndarray], row_starts: np.ndarray, max_segments: int | None) -> Batch:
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
