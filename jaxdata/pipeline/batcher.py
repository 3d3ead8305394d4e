"""Builds the host's rows of planned steps: one read for several steps, then the arrays of each."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata.errors import ConfigError
from jaxdata.layouts.engine.arrays import RowForm
from jaxdata.layouts.engine.bound import shared_vocab_size
from jaxdata.layouts.engine.examples import NO_DATA, Allocate
from jaxdata.layouts.engine.renderer import Expanded, Group, ShownPart, TrackRenderer
from jaxdata.layouts.latents import LatentStats
from jaxdata.pipeline.description import ArrayDescription, BatchDescription
from jaxdata.pipeline.fetch import Wanted, by_source, fetch, stand_in
from jaxdata.pipeline.transform import Transform, Transformer
from jaxdata.pipeline.values import Values
from jaxdata.plan.examples import PlannedExamples
from jaxdata.plan.planner import Planner
from jaxdata.plan.window import Step, gather

Batch = dict[str, np.ndarray]


class Placed(NamedTuple):
    """Examples in rows."""

    data: np.ndarray
    """The bytes that were read."""
    row_starts: np.ndarray
    """Where each row's segments begin, and the last row's end."""
    tracks: list[Expanded]
    """The main sequence, and then each side."""


class Loaded(NamedTuple):
    """Rows that are ready to be rendered."""

    placed: Placed
    values: dict[str, np.ndarray]
    """Per segment."""


class Batcher:
    """Thread-safe."""

    def __init__(
        self,
        planner: Planner,
        statistics: LatentStats | None,
        integers: Any = np.int32,
        transform: Transform | None = None,
    ) -> None:
        config, self._sources = planner.config, planner.sources
        form = RowForm(planner.mode.packed, planner.mode.cuts_examples)
        self._transformer = None if transform is None else Transformer(transform, self._sources)
        layouts = self._transformer.layouts if self._transformer else [source.layout for source in self._sources]
        sides = layouts[0].sides
        self._renderers = [TrackRenderer(layouts, "", form, statistics, integers, config.source_ids)]
        self._renderers += [TrackRenderer(layouts, side, form, statistics, integers) for side in sides]
        self._values = Values(self._sources, config.random_key, integers)
        self._length = config.batch.length

        arrays = [
            (name, ArrayDescription("side" if side else "sequence", *spec, side))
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
            spec.dtype.itemsize * math.prod(spec.tail) for spec in self._renderers[0].arrays.values()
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
        """Reads examples, of which each row has so many. In a stream, `cuts` are each one's first and end position."""
        wanted = by_source(self._sources, planned, self._length)
        cuts = self._cuts(planned, wanted) if cuts is None else cuts
        # A transform sees a text whole, so that all its pieces agree.
        data, groups = fetch(self._sources, wanted, None if self._transformer else cuts, allocate)
        values = self._values.load(planned.size, wanted, groups)
        if self._transformer:
            data, groups = self._transformer.apply(wanted, groups, values)
        return Loaded(self._placed(planned, counts, cuts, data, groups, allocate), values)

    def sketch(self, planned: PlannedExamples, counts: np.ndarray, cuts: np.ndarray | None = None) -> Loaded:
        """As `load_examples`, for finding where parts and labels lie. The tokens and codes are made up.

        It reads only if some field tells which of its tokens have loss, and all the records are still there.
        """
        assert self._transformer is None, "made-up values have the stored types"
        has_masks = any(field.has_loss for source in self._sources for field in source.layout.fields.values())
        if has_masks and not any(source.snapshot.manifest.index_only for source in self._sources):
            return self.load_examples(planned, counts, cuts)._replace(values={})
        wanted = by_source(self._sources, planned, self._length)
        cuts = self._cuts(planned, wanted) if cuts is None else cuts
        return Loaded(self._placed(planned, counts, cuts, *stand_in(self._sources, wanted)), {})

    def parts(self, loaded: Loaded, segment: int, positions: int) -> list[ShownPart]:
        """The parts in the first `positions` of a loaded segment's main sequence, in order."""
        return self._renderers[0].parts(loaded.placed.tracks[0], segment, positions)

    def blank(self, rows: int) -> Loaded:
        """Rows with no example."""
        placed = Placed(
            NO_DATA, np.zeros(rows + 1, np.int64), [renderer.expand(NO_DATA, []) for renderer in self._renderers]
        )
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
        """So many of the loaded rows, from `first` on. `only` names the sequences and sides that are wanted."""
        _, all_row_starts, tracks = loaded.placed
        row_starts, batch = all_row_starts[first : first + rows + 1], {}
        lengths = (length, *self.description.side_lengths.values())
        for renderer, expanded, positions in zip(self._renderers, tracks, lengths, strict=True):
            batch.update(renderer.render(expanded, row_starts, (rows, positions), allocate, only))
        if loaded.values:
            batch.update(_in_rows(loaded.values, row_starts, self.description.max_segments))
        return batch

    def _cuts(self, planned: PlannedExamples, wanted: Sequence[Wanted]) -> np.ndarray | None:
        """The positions that pieces of long texts hold."""
        if not any(source.splits for source in self._sources):
            return None
        firsts = np.zeros(planned.size, np.int64)
        for each in wanted:
            firsts[each.which] = self._sources[each.number].sizes.first_positions(each.planned.piece, self._length)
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
        if cuts is None:
            tracks = [main.expand(data, groups, planned.lengths[:, 0], allocate=allocate)]
        else:
            tracks = [main.expand(data, groups, cuts[:, 1] - cuts[:, 0], cuts[:, 0], allocate)]
        tracks += [side.expand(data, groups, planned.lengths[:, number]) for number, side in enumerate(sides, 1)]
        return Placed(data, np.append(0, np.cumsum(counts)), tracks)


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
