"""The windows that plan versions 1 and 2 left open at a change, which their states may still stand in.

Those versions kept the open window's rows and delivered them under the new config. After a removal they formed new rows
from the examples that were left. Nothing else in jaxdata knows of this.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxdata.errors import StateError
from jaxdata.plan.cursor import Cursor, Place, Shapes, Tally, WindowStart
from jaxdata.plan.examples import DrawnExamples, PlannedExamples
from jaxdata.plan.row_order import RowOrder
from jaxdata.plan.rows import PackedRows
from jaxdata.plan.window import Window

if TYPE_CHECKING:
    from jaxdata.history.run import Run


class StreamQuota(NamedTuple):
    """What a stream gave to a window."""

    places: int = 0
    tokens: int = 0
    """In stream mode, how many tokens of the examples at those places."""
    credit: int = 0
    """What the stream was owed afterwards."""


class Interruption(NamedTuple):
    """The first `cells` of a window were delivered under these shapes, and then the run was changed."""

    shapes: Shapes
    first_column: int
    cells: int


class ReleasedStart(NamedTuple):
    """A `WindowStart` under the names that states give its fields, with the further ones of plan versions 1 and 2."""

    number: int
    tick: int
    places: tuple[Place, ...]
    tallies: tuple[Tally, ...]
    takes: tuple[StreamQuota, ...] = ()
    interruptions: tuple[Interruption, ...] = ()
    carried: int = 0
    """Above 0, the window draws nothing. It holds what was left of the open window when this phase began."""

    @property
    def first_cell(self) -> int:
        return self.tick


class ReleasedCursor(NamedTuple):
    step: int
    window: ReleasedStart

    def plain(self) -> Cursor:
        """This cursor as the plan takes it. Its window stays a `ReleasedStart` only if a change has shaped it."""
        start = self.window
        if start.interruptions or start.carried:
            return Cursor(self.step, start)  # type: ignore[arg-type]
        return Cursor(self.step, WindowStart(start.number, start.tick, start.places, start.tallies))


def released_window(run: "Run", start: ReleasedStart) -> Window:
    """What is left of an interrupted window. Its examples and rows are as they were when it was first planned."""
    planner, plain = run.planner, WindowStart(start.number, start.tick, start.places, start.tallies)
    shapes = start.interruptions[0].shapes if start.interruptions else planner.shapes
    rows: PackedRows | None
    if start.carried:
        rows, after = _carried_rows(run, start.carried, shapes, planner.rows_key(plain)), start.places
    else:
        drawn, after = _drawn_again(run, start, shapes)
        rows = planner.mode.form_rows(drawn, shapes[-1][0], planner.rows_key(plain)) if drawn else None
    order = nothing = RowOrder(np.empty(0, np.int64))
    if rows is not None:
        grid, left = planner.grid(plain, rows), np.arange(rows.size)
        now = Interruption(planner.shapes, start.tick % planner.cells_per_step, 0)
        for then, first_column, cells in (*start.interruptions, now):
            order = planner.mode.order_rows(grid, left, then, first_column) if len(left) else nothing
            left = order.between(cells, order.cells)
    return Window(start, after, rows, order)  # type: ignore[arg-type]


def _drawn_again(run: "Run", start: ReleasedStart, shapes: Shapes) -> tuple[list[DrawnExamples], tuple[Place, ...]]:
    """What each stream gave to the window, and where each stood after it."""
    given, after = [], []
    for stream, place, quota in zip(run.streams, start.places, start.takes, strict=True):
        if quota.places:
            drawn = stream.draw(place, quota.places, shapes)._replace(skip=place.skip, tokens=quota.tokens)
            if drawn.examples.size:
                given.append(drawn)
            place = run.planner.mixture.place_after(stream, place, drawn)
        after.append(place._replace(credit=quota.credit))
    return given, tuple(after)


def _carried_rows(run: "Run", phase: int, shapes: Shapes, key: np.uint64) -> PackedRows | None:
    """The rows for what the plan before this phase had drawn and not delivered, less what has been removed."""
    header, earlier = run.history.header(phase), run.of_phase(phase - 1)
    if header is None or header.carried_from is None or earlier is None:
        raise StateError(f"The iterator state is damaged: it has lost what came before phase {phase}.")
    cursor = header.carried_from.plain()
    window = earlier.planner.window(cursor.window)
    if window is None or window.rows is None:
        return None
    rows, order = window.rows, window.order
    left = order.between(min(earlier.planner.cells_into_window(cursor), order.cells), order.cells)
    if not len(left):
        return None

    def surviving(examples: PlannedExamples) -> DrawnExamples:
        tables, numbers = [], []
        for number in np.unique(examples.source).tolist():
            versions = run.header.snapshots[number]
            of_example = np.searchsorted([each.first_epoch for each in versions], examples.epoch, side="right") - 1
            for version in np.unique(of_example[examples.source == number]).tolist():
                own = np.flatnonzero((examples.source == number) & (of_example == version))
                old, source = examples.take(own).widened(), run.bind(number, versions[version]).source
                assert source is not None
                bare, kept = source.surviving(old.bare, earlier.newest(number).snapshot)
                tables.append(source.pool(None).plan(bare, old.epoch[kept], shapes))
                numbers.append(own[kept])
        return DrawnExamples.merged(tables, numbers, examples.size)

    if rows.cuts is not None:
        return _with_fewer_segments(rows, np.sort(left), surviving)
    examples = surviving(rows.examples.take(np.sort(rows.segments[rows.segments_of(left)[0]]))).examples
    sources = np.unique(examples.source) if run.config.mixed else ()
    by_stream = [examples.take(np.flatnonzero(examples.source == source)) for source in sources] or [examples]
    drawn = [DrawnExamples(each, None, each.size) for each in by_stream]
    return run.planner.mode.form_rows(drawn, shapes[-1][0], key) if examples.size else None


def _with_fewer_segments(
    rows: PackedRows, which: np.ndarray, surviving: Callable[[PlannedExamples], DrawnExamples]
) -> PackedRows | None:
    """These rows of a stream, without the segments of the documents that are gone."""
    assert rows.cuts is not None
    survivors = surviving(rows.examples)
    new_numbers = np.full(rows.examples.size, -1)
    new_numbers[slice(None) if survivors.offsets is None else survivors.offsets] = np.arange(survivors.examples.size)
    segments, counts = rows.segments_of(which)
    kept = new_numbers[rows.segments[segments]] >= 0
    if not kept.any():
        return None
    filled, per_row = np.unique(np.repeat(which, counts)[kept], return_counts=True)
    return PackedRows(
        examples=survivors.examples,
        segments=new_numbers[rows.segments[segments[kept]]],
        starts=np.append(0, np.cumsum(per_row)),
        cuts=rows.cuts[segments[kept]],
        lanes=None if rows.lanes is None else rows.lanes[filled],
    )
