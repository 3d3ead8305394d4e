"""Gives each phase of a run the `Batcher` that reads and lays out its steps."""

import weakref
from typing import Any

import numpy as np

from jaxdata.history.run import Run
from jaxdata.pipeline.batcher import Batcher

_batchers: "weakref.WeakKeyDictionary[Run, dict[tuple[Any, bool], Batcher]]" = weakref.WeakKeyDictionary()


def batcher_of(run: Run, integers: Any = np.int32, transformed: bool = True) -> Batcher:
    """It is made once, and lives as long as the run. Without `transformed`, it leaves out the user's transform."""
    made = _batchers.setdefault(run, {})
    if (integers, transformed) not in made:
        transform = run.sources.transform if transformed else None
        made[integers, transformed] = Batcher(run.planner, run.statistics, integers, transform)
    return made[integers, transformed]
