"""How a phase takes over from the one before, so that nothing is lost or repeated.

The open window has drawn examples that it has not delivered. These go back to the front of their streams, and the new
phase plans them as it plans any others. New weights, rows and filters therefore act from the very next step.

A state cannot hold those examples, so it holds their number, and they are worked out again from the earlier phase.
If changes follow each other closely, that phase rests on the one before it, and so on. To end such a chain, the phase
at its eighth link first delivers all that it carries, in one window, whatever the weights.
"""

import logging
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxdata.errors import DataError
from jaxdata.history.caching import cached
from jaxdata.history.released import ReleasedStart
from jaxdata.history.settings import lengths_of
from jaxdata.history.streams import ContinuedStream, PoolKey, pool_of, start_of, version_at
from jaxdata.plan.cursor import CREDIT, NEVER, Cursor, Place, Tally, WindowStart
from jaxdata.plan.examples import PlannedExamples, concatenate
from jaxdata.plan.source import BoundSource
from jaxdata.plan.window import Window

if TYPE_CHECKING:
    from jaxdata.history.run import Run

_log = logging.getLogger("jaxdata")
_MOST_LINKS = 8


class Leftovers:
    """What a phase had drawn and not delivered when it stood at a cursor."""

    def __init__(self, run: "Run", cursor: Cursor) -> None:
        self.run, self.cursor = run, cursor

    def is_paused(self, stream: int) -> bool:
        """Whether a stream has no weight, so that the open window has left it alone."""
        start = self.cursor.window
        step = start.first_cell // self.run.planner.cells_per_step
        return not (isinstance(start, ReleasedStart) or self.run.has_weight(stream, step))

    def place(self, stream: int) -> Place:
        """Where a stream stands after the open window."""
        return (self.cursor.window.places if self.is_paused(stream) or not self._window else self._window.after)[stream]

    def in_window(self, stream: int) -> PlannedExamples | None:
        """A stream's examples in the rows that were still to come, in the order in which it gave them."""
        examples = None if self.is_paused(stream) else self._in_window
        if examples is not None and self.run.config.mixed:
            examples = examples.take(np.flatnonzero(examples.source == stream))
        return examples if examples is not None and examples.size else None

    def credit(self, stream: int) -> int:
        """What a mixture owes a stream: its share of the steps that were delivered, less what it gave to them."""
        window, start = None if self.is_paused(stream) else self._window, self.cursor.window
        if window is None or not window.order.cells or isinstance(start, ReleasedStart):
            return self.place(stream).credit
        before, now, after = (getattr(each[stream], self.run.config.mix.by) * CREDIT for each in self._tallies)
        granted = window.after[stream].credit - start.places[stream].credit + after - before
        delivered = min(self.run.planner.cells_into_window(self.cursor), window.order.cells)
        return int(start.places[stream].credit + granted * delivered // window.order.cells - (now - before))

    @cached
    def _tallies(self) -> list[tuple[Tally, ...]]:
        """The sources' tallies before the open window, at the cursor, and after the window."""
        assert self._window is not None
        return [self.cursor.window.tallies, self.run.planner.tallies(self.cursor), self._window.following().tallies]

    @cached
    def _window(self) -> Window | None:
        planner, start = self.run.planner, self.cursor.window
        is_open = planner.cells_into_window(self.cursor) or isinstance(start, ReleasedStart)
        return planner.window(start) if is_open else None

    @cached
    def _in_window(self) -> PlannedExamples | None:
        """The examples in the rows that were still to come. In stream mode, each is one row's range of a document."""
        window = self._window
        if window is None or window.rows is None:
            return None
        rows, order = window.rows, window.order
        delivered = min(self.run.planner.cells_into_window(self.cursor), order.cells)
        segments = np.sort(rows.segments_of(order.between(delivered, order.cells))[0])
        segments = segments[np.argsort(rows.segments[segments], kind="stable")]
        examples = rows.examples.take(rows.segments[segments])
        if rows.cuts is None:
            return examples
        return examples._replace(start=rows.cuts[segments, 0], end=rows.cuts[segments, 1])


class _Ranked(NamedTuple):
    """Some of a stream's carried examples, planned for the new phase."""

    examples: PlannedExamples
    ranks: np.ndarray
    """Sorting by these gives the order in which all the carried examples come."""


class Handover:
    """Takes the leftovers of one phase over into the next."""

    def __init__(self, leftovers: Leftovers, run: "Run") -> None:
        self._leftovers, self._old, self._new = leftovers, leftovers.run, run
        self._has_new_lengths = lengths_of(self._old.config) != lengths_of(run.config)

    def start(self) -> Cursor:
        """The new phase's first cursor."""
        old, new, cursor = self._old, self._new, self._leftovers.cursor
        tallies = dict(zip(old.header.numbers, old.planner.tallies(cursor), strict=True))
        start = WindowStart(
            cursor.window.number + 1,
            cursor.step * new.planner.cells_per_step,
            tuple(map(self._place, range(len(new.streams)))),
            tuple(tallies.get(serial, Tally()) for serial in new.header.numbers),
        )
        return Cursor(cursor.step, start)

    def take_over(self, stream: int) -> tuple[PlannedExamples | None, Place]:
        """Works out a stream's carried examples, and the place at which its own order goes on after them."""
        earlier = self._new.stream_in(self._old.header, stream)
        assert earlier is not None
        old, new, place = self._old.streams[earlier], self._new.streams[stream], self._leftovers.place(earlier)
        in_window = self._leftovers.in_window(earlier)
        open_pool = _open_pool(old, place, in_window is not None) if self._has_new_lengths else None
        if open_pool is not None and not _depends_on_lengths(old, new, open_pool):
            open_pool = None

        # A document that the window has begun goes with them. So does the rest of a pool that must be cut anew.
        count = place.carried or int(place.skip > 0)
        following = [old.draw(place, count, ())] if count else []
        after = old.advance(place, count) if count else place
        if open_pool == pool_of(place):
            following.append(old.span_at(open_pool).draw(after, old.pool_size(open_pool) - after.position, ()))
            after = start_of(new.pool_after(open_pool))
        tables = [each.examples for each in following]
        if place.skip:
            tables[0] = tables[0]._replace(start=tables[0].start + place.skip * (np.arange(tables[0].size) == 0))
        tables = tables if in_window is None else [in_window, *tables]

        ranked = self._surviving(concatenate(tables)) if tables else []
        if open_pool is not None:
            ranked += self._fitting_now(new, open_pool)
        if not ranked:
            return None, after
        order = np.argsort(np.concatenate([each.ranks for each in ranked]), kind="stable")
        return concatenate([each.examples for each in ranked]).take(order).compact(), after

    def _place(self, stream: int) -> Place:
        """Where a stream begins in the new phase."""
        old, new = self._old, self._new
        earlier = new.stream_in(old.header, stream)
        if earlier is None:
            return Place()
        before = self._leftovers.place(earlier)
        place = self._paused_place(stream, before) if self._leftovers.is_paused(earlier) else self._carrying(stream)
        # The window may have drawn an epoch to its end, which appended data then prolongs.
        known = {span.begins for span in old.streams[earlier].spans}
        for span in new.streams[stream].spans:
            if span.begins[1] and span.begins not in known and span.begins < pool_of(place):
                place = start_of(span.begins)._replace(carried=place.carried)
        # Credit keeps a small source's share across changes. It means nothing without a mixture, or in another unit.
        keeps_credit = len(old.streams) > 1 and old.config.mix.by == new.config.mix.by
        return place._replace(credit=self._leftovers.credit(earlier) if keeps_credit else 0)

    def _carrying(self, stream: int) -> Place:
        """Gives the new phase a stream's carried examples, and returns the place that has them all ahead."""
        carried, after = self.take_over(stream)
        self._new.carried[stream] = carried
        return after._replace(carried=carried.size if carried else 0)

    def _paused_place(self, stream: int, place: Place) -> Place:
        """As `_carrying`, for a stream that had no weight. What it carries may rest on a dataset that is gone."""
        wakes = self._new.has_weight(stream, self._leftovers.cursor.step)
        try:
            return self._carrying(stream)
        except DataError as error:
            if not (wakes or self._has_new_lengths):
                return place
            if self._new.planner.sources[stream] is not None:
                name = self._new.config.names[stream]
                _log.warning("Source %s passes over the examples that it had drawn when it was paused: %s", name, error)
                if not self._has_new_lengths:
                    return place._replace(carried=0, skip=0 if place.carried else place.skip)
            return start_of((place.epoch + bool(place.pool or place.position or place.skip), 0))

    def _surviving(self, examples: PlannedExamples) -> list[_Ranked]:
        """Those of the earlier phase's examples that the new one still has, cut to its length."""
        old, new, ranked = self._old, self._new, []
        for earlier in np.unique(examples.source).tolist():
            number = new.header.numbers[old.header.saved_sources[earlier].serial]
            versions = new.header.snapshots[number]
            if versions[-1].dropped:
                continue
            of_source = np.flatnonzero(examples.source == earlier)
            epochs = examples.epoch[of_source]
            for epoch in np.unique(epochs).tolist():
                version = version_at(versions, (epoch, NEVER)) or versions[0]
                source, own = new.bind(number, version).source, of_source[epochs == epoch]
                if source is None:
                    continue
                bare, kept = source.surviving(examples.take(own).widened().bare, old.newest(earlier).snapshot)
                bare, parents = source.recut(bare) if len(kept) else (bare, kept)
                pool = source.pool_around(bare.record, version.pooling)
                planned = pool.plan(bare, np.full(len(parents), epoch), new.planner.shapes)
                ranked.append(_Ranked(planned.compact(), own[kept][parents] / examples.size))
        return ranked

    def _fitting_now(self, stream: ContinuedStream, pool: PoolKey) -> list[_Ranked]:
        """The examples of the open pool that were too long for every earlier phase. They are spread over the rest."""
        new, ranked = self._new, []
        longest = max(self._old.config.batch.length, *(phase.length or 0 for phase in self._old.header.phases))
        count = stream.pool_size(pool)
        if new.config.batch.length <= longest or not count:
            return []
        examples = stream.span_at(pool).draw(start_of(pool), count, new.planner.shapes).examples.widened()
        for number in np.unique(examples.source).tolist():
            version = stream.span_at(pool).versions[number]
            source, shorter = new.bind(number, version).source, new.bind(number, version, length=longest).source
            assert source is not None and shorter is not None
            own = np.flatnonzero(examples.source == number)
            own = own[~shorter.selection.eligible(examples.record[own])]
            if not source.divides_records:
                ranked.append(_Ranked(examples.take(own), own / examples.size))
        return ranked


def waiting_streams(run: "Run", start: WindowStart) -> list[int]:
    """The streams that are drawn from, and that still carry examples of the phase before."""
    step = start.first_cell // run.planner.cells_per_step
    return [
        stream
        for stream, place in enumerate(start.places)
        if place.carried and run.has_weight(stream, step) and not run.streams[stream].finished(place)
    ]


def ends_a_chain(run: "Run", start: WindowStart) -> bool:
    """Whether a window holds all the carried examples and no others.

    After a change of length they can be most of a pool, which is too much to deliver whatever the weights.
    """
    phases = run.header.phases
    if phases[-1].links < _MOST_LINKS or not waiting_streams(run, start):
        return False
    first = max((at for at, phase in enumerate(phases) if not (phase.links or phase.goes_on)), default=0)
    return len({phase.length for phase in phases[max(first - 1, 0) :]}) == 1


def window_of_carried(run: "Run", start: WindowStart) -> Window:
    """Plans the window that ends a chain of changes. It holds all the carried examples, and no others."""
    planner, given, after = run.planner, [], list(start.places)
    for number in waiting_streams(run, start):
        stream, place = run.streams[number], start.places[number]
        drawn = stream.draw(place, stream.places_left(place, False, place.carried), planner.shapes)
        given.append(drawn._replace(skip=place.skip, tokens=int(drawn.lengths.sum()) - place.skip))
        after[number] = stream.advance(place, drawn.places)._replace(credit=place.credit)
    return planner.window_of(start, given, tuple(after))


def _open_pool(stream: ContinuedStream, place: Place, is_in_window: bool) -> PoolKey | None:
    """The pool that a stream stands in, or the one that it has just drawn to its end and not delivered."""
    if place.position:
        return pool_of(place)
    return stream.pool_before(pool_of(place)) if (is_in_window or place.carried) and any(pool_of(place)) else None


def _depends_on_lengths(old: ContinuedStream, new: ContinuedStream, pool: PoolKey) -> bool:
    """Whether a pool has other examples under the new lengths."""
    sources = [each.ordered for each in old.span_at(pool).bound.values()]
    is_cut = any(_is_cut_to_fit(source) for source in sources)
    return is_cut or old.pool_size(pool) != new.pool_size(pool)


def _is_cut_to_fit(source: BoundSource) -> bool:
    context = source.config.context
    return source.splits_records or bool(context and context.windows)
