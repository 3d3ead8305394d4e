"""Finds any step of a run, in whichever phase it lies, by replaying the plan."""

import bisect
import functools
import operator

from jaxdata.errors import ConfigError
from jaxdata.history.run import Run
from jaxdata.plan.cursor import Cursor
from jaxdata.plan.window import Step


class StepError(ConfigError, IndexError):
    """There is no such step."""


class Timeline:
    """It remembers a cursor in each window that it has passed, and replays from the nearest."""

    def __init__(self, run: Run, known: Cursor | None = None) -> None:
        self.run = run
        self._passed = [run.earliest] if known is None else [run.earliest, known]
        self._earlier_phases: dict[int, Timeline] = {}

    @functools.cached_property
    def num_steps(self) -> int | None:
        return None if self.run.planner.endless else self.cursor_at(2**62)[1].step

    def planned(self, step: int) -> tuple[Run, Step]:
        """The phase that holds a step, and the step."""
        run, cursor = self.cursor_at(step)
        planned = next(run.planner.steps(cursor), None)
        if planned is None:
            raise StepError(f"Step {step} is after the run's last: it has {self.num_steps} steps, counted from 0.")
        return run, planned

    def cursor_at(self, step: int) -> tuple[Run, Cursor]:
        """At this step, or after the run's last."""
        step = operator.index(step)
        if step < self._passed[0].step:
            return self._timeline_before(step).cursor_at(step)
        at = bisect.bisect_right(self._passed, step, key=lambda each: each.step) - 1
        cursor = self._passed[at]
        for cursor in self.run.planner.forward(self._passed[at], step):
            if cursor.window.number > self._passed[at].window.number and cursor.step > self._passed[at].step:
                at += 1
                self._passed.insert(at, cursor)
        return self.run, cursor

    def _timeline_before(self, step: int) -> "Timeline":
        phases = self.run.header.phases
        if step < 0:
            raise StepError(f"Step {step} is before this pipeline's first, 0.")
        number = bisect.bisect_right(phases, step, key=lambda phase: phase.first_step) - 1
        if number + 1 < len(phases) and step >= phases[number + 1].first_step - phases[number + 1].skipped:
            raise StepError(f"Step {step} was skipped: the run went on with step {phases[number + 1].first_step}.")
        if number not in self._earlier_phases:
            run = self.run.of_phase(number)
            if run is None or run is self.run:
                raise StepError(
                    f"Step {step} is before the first that this state can tell. States of jaxdata 0.1 do not hold "
                    "what came before a change: use a checkpoint from before that step."
                )
            self._earlier_phases[number] = Timeline(run)
        return self._earlier_phases[number]
