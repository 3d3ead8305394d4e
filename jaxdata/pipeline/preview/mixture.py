"""The course of a whole run, worked out from rates: each source's share over time, and when it repeats or runs out.

Nothing is replayed but one window of each stage, so a run of a million steps takes no longer than a short one.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxdata.history.run import Run
from jaxdata.plan.cursor import NEVER
from jaxdata.plan.mixture import for_each
from jaxdata.plan.order import EpochStream
from jaxdata.plan.source import BoundSource

_SAMPLE = 1 << 16


class _Rates(NamedTuple):
    """What one stage does with the sources."""

    run: Run
    examples: np.ndarray
    """The examples in an epoch of each source."""
    lengths: np.ndarray
    """The mean length of each source's examples."""
    positions_per_step: float

    @classmethod
    def of(cls, run: Run) -> "_Rates":
        planner, config = run.planner, run.config

        def measure(source: BoundSource | None) -> tuple[float, float]:
            if source is None:
                return 0, 1
            pooling = run.header.snapshots[source.number][-1].pooling
            alone = EpochStream([source], 1, config.shuffle, config.seed, source.seed_number, pooling)
            return source.estimated_count, alone.sample(max(_SAMPLE // len(planner.sources), 4096)).mean()

        examples, lengths = np.array(for_each(measure, planner.sources), float).T
        window = next(each for each in planner.windows(planner.first.window) if each.order.cells)
        positions = sum(tally.positions for tally in window.following().tallies)
        return cls(run, examples, lengths, positions * planner.cells_per_step / window.order.cells)

    def positions(self, step: float, is_left: np.ndarray) -> np.ndarray:
        """What each source gives to a step, while these have not run out."""
        config = self.run.config
        by_positions = config.mixed and config.mix.by == "positions"
        weights = self.examples * (self.lengths if by_positions else 1)
        if config.sources[0].weight is not None:
            weights = np.array([source.weight_at(math.floor(step)) for source in config.sources], float)
        weights = weights * is_left
        if not weights.any():
            return weights
        weights = (weights / weights.max()) ** (1 / (config.mix.temperature or 1))
        examples = weights / self.lengths if by_positions else weights
        positions = examples * self.lengths
        if config.batch.mode == "pad":
            return positions / examples.sum() * config.batch.rows
        return positions / positions.sum() * self.positions_per_step


def course(run: Run) -> dict[str, Any]:
    """The `periods` in which the mixture stays the same, the number of `steps`, and per source, two steps.

    A source `repeats_at` the step with which its second epoch begins, and `runs_out_at` the end of its last.
    """
    config, rates = run.staged_config, _Rates.of(run)
    count = len(config.sources)
    limits = np.array([source.epochs or math.inf for source in config.all_sources()]) * (rates.examples > 0)
    epochs, step, delivered, periods = np.zeros(count), 0.0, 0.0, []
    repeats_at: list[int | None] = [None] * count
    runs_out_at: list[int | None] = [None] * count
    while True:
        is_left = epochs < limits - 1e-9
        stage = config.stages[rates.run.header.stage] if rates.run.has_next_stage else None
        schedules = [each.weight for each in rates.run.config.sources if isinstance(each.weight, dict)]
        boundaries = sorted({first for schedule in schedules for first in schedule if first > step})
        # As in the plan, later weights hold early once all the sources that have one have run out.
        tried = (rates.positions(when, is_left) for when in (step, *boundaries))
        positions = next((each for each in tried if each.any()), np.zeros(count))
        to_stage = math.inf
        if stage and positions.any():
            to_stage = stage.step - step if stage.step else ((stage.positions or 0) - delivered) / positions.sum()
        if stage and is_left.any() and (to_stage <= 1e-6 or not positions.any()):
            rates = _Rates.of(run.in_stage(rates.run.header.stage + 1))
            continue
        if not positions.any():
            break

        drawn = np.flatnonzero(positions)
        speeds = positions[drawn] / (rates.examples * rates.lengths)[drawn]
        steps = min(to_stage, *((limits - epochs)[drawn] / speeds), *(first - step for first in boundaries))
        for number, speed in zip(drawn.tolist(), speeds.tolist(), strict=True):
            before, epochs[number] = epochs[number], epochs[number] + speed * steps
            if before <= 1 < epochs[number] - 1e-9:
                repeats_at[number] = math.floor(step + (1 - before) / speed)
            if limits[number] < math.inf and epochs[number] >= limits[number] - 1e-9:
                runs_out_at[number] = _whole(step + steps)
        batch, end = rates.run.config.batch, None if steps == math.inf else _whole(step + steps)
        if end != _whole(step):
            shape = {"rows": batch.rows, "length": batch.length, "shares": (positions / positions.sum()).tolist()}
            periods.append({"first_step": _whole(step), "end_step": end, "stage": rates.run.header.stage} | shape)
        if end is None:
            break
        step, delivered = step + steps, delivered + positions.sum() * steps
    return {"periods": periods, "steps": periods[-1]["end_step"], "repeats_at": repeats_at, "runs_out_at": runs_out_at}


def _whole(step: float) -> int:
    return min(math.ceil(step - 1e-6), NEVER)
