"""Finds any step of a run, in whichever phase or stage it lies, by replaying the plan."""

import bisect
import operator

from jaxdata.errors import ConfigError
from jaxdata.history.caching import cached
from jaxdata.history.run import Run
from jaxdata.plan.cursor import NEVER, Cursor
from jaxdata.plan.window import Step


class StepError(ConfigError, IndexError):
    """There is no such step."""


class Timeline:
    """Replays a run to any step. It remembers a cursor in each window that it has passed, and begins at the nearest."""

    def __init__(self, run: Run, known: Cursor | None = None) -> None:
        self.run = run
        self._passed = [known or run.known or run.earliest]
        self._earlier_phases: dict[int, Timeline] = {}

    @cached
    def num_steps(self) -> int | None:
        return None if self.run.endless else self.cursor_at(NEVER)[1].step

    def planned(self, step: int) -> tuple[Run, Step]:
        """The phase that holds a step, and the step."""
        run, cursor = self.cursor_at(step)
        planned = next(run.steps(cursor), None)
        if planned is None:
            raise StepError(f"Step {step} is after the run's last: it has {self.num_steps} steps, counted from 0.")
        return run, planned

    def cursor_at(self, step: int) -> tuple[Run, Cursor]:
        """The phase and the cursor at this step, or after the run's last step if it ends earlier."""
        step = operator.index(step)
        if self.run.known and self.run.known.step > self._passed[-1].step:
            self._passed.append(self.run.known)
        if step < self._passed[0].step:
            if step < self.run.header.phases[-1].first_step or step < self.run.earliest.step:
                return self._timeline_before(step).cursor_at(step)
            self._passed.insert(0, self.run.earliest)
        at = bisect.bisect_right(self._passed, step, key=lambda each: each.step) - 1
        cursor = self._passed[at]
        for cursor in self.run.forward(self._passed[at], step):
            if cursor.window.number > self._passed[at].window.number and cursor.step > self._passed[at].step:
                at += 1
                self._passed.insert(at, cursor)
        if self.run.has_next_stage and next(self.run.steps(cursor), None) is None and self._next_stage:
            return self._next_stage.cursor_at(step)
        return self.run, cursor

    @cached
    def _next_stage(self) -> "Timeline | None":
        following = self.run.following(self._passed[-1])
        return following and Timeline(*following)

    def _timeline_before(self, step: int) -> "Timeline":
        phases = self.run.header.phases
        if step < 0:
            raise StepError(f"Step {step} is before this pipeline's first, 0.")
        for phase in phases:
            if phase.first_step - phase.skipped <= step < phase.first_step:
                raise StepError(f"Step {step} was skipped: the run went on with step {phase.first_step}.")
        number = bisect.bisect_right(phases, step, key=lambda phase: phase.first_step) - 1
        if number not in self._earlier_phases:
            run = self.run.of_phase(number) if number < len(phases) - 1 else None
            if run is None or step < run.earliest.step:
                raise StepError(
                    f"Step {step} is before the first that this state can tell. States of jaxdata 0.1 do not hold "
                    "what came before a change: use a checkpoint from before that step."
                )
            self._earlier_phases[number] = Timeline(run)
        return self._earlier_phases[number]
