"""The examples of one batch row, before their layout."""

from typing import Any

import numpy as np

from jaxdata.errors import ConfigError
from jaxdata.layouts.engine.bound import BoundLayout
from jaxdata.pipeline.batcher import Batcher
from jaxdata.pipeline.pipeline import Pipeline
from jaxdata.plan.window import gather


def examples_of_row(pipeline: Pipeline, step: int, row: int) -> list[tuple[dict[str, Any], BoundLayout]]:
    """Each as a `transform` would be given it, after crops and dropout, with the layout of its source."""
    run, planned = pipeline.planned_in_phase(step)
    if not 0 <= row < planned.rows:
        raise ConfigError(f"Step {step} has the rows 0 to {planned.rows - 1}, and no row {row}.")
    examples, read = gather([planned], [np.array([row])]).examples, []

    def keep(example: dict[str, Any], _: np.random.Generator) -> dict[str, Any]:
        read.append(example)
        return example

    batcher = Batcher(run.planner, run.statistics, transform=keep, sounds=run.sounds)
    for place in range(examples.size):  # one at a time, since a read of several goes source by source
        batcher.load_examples(examples.take(np.array([place])), np.array([1]))
    return list(zip(read, (run.newest(number).layout for number in examples.source.tolist()), strict=True))
