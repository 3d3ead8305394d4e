"""Gives each phase of a run the `Batcher` that reads and lays out its steps."""

from typing import Any

import numpy as np

from jaxdata.history.run import Run
from jaxdata.pipeline.batcher import Batcher


def batcher_of(run: Run, integers: Any = np.int32, transformed: bool = True) -> Batcher:
    """It is made once, and lives as long as the run. Without `transformed`, it leaves out the user's transform."""
    made = run.batchers
    if (integers, transformed) not in made:
        transform = run.sources.transform if transformed else None
        made[integers, transformed] = Batcher(run.planner, run.statistics, integers, transform, run.sounds)
    batcher: Batcher = made[integers, transformed]
    return batcher
