"""Finds the steps that held an example, in all phases of a run.

Replaying the plan gives them exactly, and in every role, but a long run would take hours. So the replay has some
seconds. For the rest, the example's place in each epoch's order shows exactly whether the run has passed it, and the
step is estimated from that place.
"""

import math
import time
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from jaxdata.errors import DataError, StateError
from jaxdata.history.header import StateHeader
from jaxdata.history.run import Run
from jaxdata.history.streams import ContinuedStream, pool_of
from jaxdata.plan.cursor import Cursor, Place
from jaxdata.plan.examples import PlannedExamples
from jaxdata.plan.window import Window

_MOST_EPOCHS = 20
"""Of the epochs that are not replayed, so many are looked at in each phase."""


class Sighting(NamedTuple):
    """One time that a run held an example."""

    step: int
    exact: bool
    """Otherwise the step is an estimate."""
    source: str
    epoch: int
    role: Literal["target", "reference", "context"]


class ExampleSearch:
    """Looks for an id in the steps before a cursor's. `found` is in the order of the steps."""

    def __init__(self, run: Run, cursor: Cursor, id: str, seconds: float) -> None:
        self._id, self._deadline = id, time.monotonic() + seconds
        self.is_known = False
        """Some dataset of the run has the id."""
        self.is_complete = True
        """Every step was replayed, or the run has no references, context or many epochs that could be missed."""
        self.untold: list[tuple[int, int]] = []
        """The stretches of steps of which nothing can be told, as their data is gone or the state lacks them."""
        self._overlaps = False
        """An estimate has begun before its phase did, so it may repeat what the phase before has shown."""
        found, phases, following = [], run.header.phases, None
        for number in reversed(range(len(phases))):
            phase = run if number == len(phases) - 1 else run.of_phase(number)
            end = cursor if following is None else _end_of_phase_before(following)
            steps = range(phases[number].first_step, phases[number + 1].first_step if following else cursor.step)
            if phase is None or end is None:
                self.untold.append((0, steps.stop))
                break
            found += self._in_phase(phase, end, steps) if steps else []
            following = phase.header
        skipped = [range(phase.first_step - phase.skipped, phase.first_step) for phase in phases]
        exact = {(each.source, each.epoch) for each in found if each.exact and each.role == "target"}
        found = [each for each in found if each.exact or not self._overlaps or (each.source, each.epoch) not in exact]
        self.found = sorted({each for each in found if not any(each.step in steps for steps in skipped)})

    def _in_phase(self, run: Run, end: Cursor, steps: range) -> list[Sighting]:
        try:
            records = {each.number: each.snapshot.record_of(self._id) for each in filter(None, run.planner.sources)}
        except (DataError, StateError):
            self.untold.append((steps.start, steps.stop))
            return []
        if None in run.planner.sources[: run.header.listed_count] and max(records.values()) < 0:
            self.untold.append((steps.start, steps.stop))  # it may be in the dataset that is gone
        records = {number: record for number, record in records.items() if record >= 0}
        self.is_known |= bool(records)
        if not records:
            return []

        found: list[Sighting] = []
        replayed = None
        try:
            replayed = run.earliest
            for window in run.planner.windows(replayed.window):
                found += _in_window(run, window, records, steps)
                replayed = Cursor(window.end // run.planner.cells_per_step, window.following())
                if replayed.step >= steps.stop or window.start.number >= end.window.number:
                    return found
                if time.monotonic() > self._deadline:
                    break
            else:
                return found
        except DataError:
            pass  # a dataset that these steps drew from is gone, so their rows cannot be formed again
        return found + self._estimated(run, records, replayed, end, steps)

    def _estimated(
        self, run: Run, records: dict[int, int], replayed: Cursor | None, end: Cursor, steps: range
    ) -> list[Sighting]:
        """Estimates the sightings from `replayed` on. Those in the window in which the phase ends are exact."""
        found: list[Sighting] = []
        try:
            last = run.planner.window(end.window)
            found += _in_window(run, last, records, steps) if last else []
        except DataError:
            pass
        self._overlaps |= replayed is None
        first_step, last_step = (
            replayed.step if replayed else steps.start,
            end.window.first_cell // run.planner.cells_per_step,
        )
        for number, record in records.items():
            at, source, name = number if run.config.mixed else 0, run.newest(number), run.config.names[number]
            stream, until = run.streams[at], end.window.places[at]
            since = replayed.window.places[at] if replayed else _place_before(run, at)
            epochs = range(since.epoch, until.epoch + 1)
            has_other_roles = source.config.reference or (source.config.context and not source.config.context.windows)
            self.is_complete &= not has_other_roles and len(epochs) <= _MOST_EPOCHS
            if replayed and since.carried > until.carried:
                carried = run.carried_examples(at)
                carried = carried.take(slice(max(carried.size - since.carried, 0), carried.size - until.carried))
                for role, holds in _roles(run, carried, number, record):
                    found += [Sighting(first_step, False, name, epoch, role) for epoch in carried.epoch[holds].tolist()]
            for epoch in epochs[-_MOST_EPOCHS:]:
                for place in _places(stream, number, self._id, epoch):
                    if _order(since) <= _order(place) < _order(until):
                        low, here, high = map(stream.progress, (since, place, until))
                        step = first_step + math.floor((last_step - first_step) * (here - low) / (high - low))
                        found.append(Sighting(step, False, name, epoch, "target"))
        return found


def _end_of_phase_before(header: StateHeader) -> Cursor | None:
    if released := header.carried_from or header.start:
        return released.plain()
    return header.phases[-1].met_at if header.phases[-1].met else None


def _place_before(run: Run, stream: int) -> Place:
    """Where a stream stood at the start of the window that was open when its phase began."""
    before, cursor = run.history.header(len(run.header.phases) - 2), _end_of_phase_before(run.header)
    earlier = run.stream_in(before, stream) if before and cursor else None
    return Place() if cursor is None or earlier is None else cursor.window.places[earlier]


def _in_window(run: Run, window: Window, records: dict[int, int], steps: range) -> Iterator[Sighting]:
    rows, order = window.rows, window.order
    for number, record in records.items() if rows is not None else ():
        assert rows is not None
        for role, holds in _roles(run, rows.examples, number, record):
            for segment in np.flatnonzero(holds[rows.segments]).tolist() if holds.any() else ():
                for at in np.flatnonzero(order.rows == np.searchsorted(rows.starts, segment, side="right") - 1):
                    cell = at if order.batch_starts is None else np.searchsorted(order.batch_starts, at, "right") - 1
                    step = int(window.start.first_cell + cell) // run.planner.cells_per_step
                    if step in steps:
                        epoch = int(rows.examples.epoch[rows.segments[segment]])
                        yield Sighting(step, True, run.config.names[number], epoch, role)


def _roles(
    run: Run, examples: PlannedExamples, number: int, record: int
) -> Iterator[tuple[Literal["target", "reference", "context"], np.ndarray]]:
    """For each role, which of the examples have a record in it."""
    own, context = examples.source == number, run.newest(number).config.context
    wanted = np.int64(record)  # the columns may be too narrow for it
    yield "target", own & (examples.record == wanted)
    yield "reference", own & (examples.reference == wanted) & (examples.record != wanted)
    if context and examples.turns:
        yield (
            "target" if context.windows else "context",
            own & (examples.turns.sums(examples.turns.records == wanted) > 0),
        )


def _places(stream: ContinuedStream, number: int, id: str, epoch: int) -> Iterator[Place]:
    """Where an example, each of its pieces, or the excerpt that holds it stands in an epoch's order."""
    for span in stream.spans:
        if number in span.versions and span.begins[0] <= epoch and (span.ends is None or span.ends > (epoch, 0)):
            ordered, source = span.bound[number]
            record = ordered.snapshot.record_of(id)
            if source and record >= 0 and source.same_records(np.array([record]), ordered.snapshot)[0] >= 0:
                pool, positions = span.order.locate(ordered, record, epoch)
                places = (Place(epoch, position, pool=pool + span.begins[1]) for position in positions.tolist())
                yield from (place for place in places if stream.span_at(pool_of(place)) is span)


def _order(place: Place) -> tuple[int, int, int]:
    return place.epoch, place.pool, place.position
