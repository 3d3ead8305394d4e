"""What a run will get, from the index alone."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

from jaxdata.configuration import ConfigLike
from jaxdata.errors import ConfigError
from jaxdata.pipeline import reports
from jaxdata.pipeline.hosts import Host
from jaxdata.pipeline.pipeline import Pipeline
from jaxdata.pipeline.preview.outline import opened
from jaxdata.pipeline.preview.replay import Replay
from jaxdata.plan.cursor import Cursor
from jaxdata.plan.planner import Planner

_SAMPLE = 1 << 16


def plan(
    config: Pipeline | ConfigLike, overrides: Iterable[str] = (), *, steps: int | None = None, hosts: int = 1
) -> dict[str, Any]:
    """Steps, fill, labels, shares, shapes and bytes of a run's first `steps`. No record is read.

    By default it replays the whole run, or an endless one until each source has had an epoch, but for a few seconds at
    most: totals that lie beyond are estimated, and named under "estimated". docs/inspecting.md lists the keys.
    """
    pipeline = opened(config, overrides)
    planner = pipeline.run.planner
    if (steps is not None and steps < 1) or len(pipeline.run.header.phases) > 1:
        raise ConfigError("A plan covers one step or more, from the beginning of a run that has not been changed.")
    for rows, _ in pipeline.shapes:
        Host(0, hosts).check(rows)
    replay = Replay(pipeline, steps)
    taken, estimated = replay.cursor.step, ["supervised_positions", "labels"] * replay.sampled

    epochs = replay.epoch_steps
    if not replay.ended:
        epochs = [each or _epoch_steps(planner, replay.cursor, stream) for stream, each in enumerate(epochs)]
    if epochs != replay.epoch_steps:
        estimated.append("steps_per_epoch")
    total = taken if replay.ended else None
    if not replay.ended and not planner.endless:
        total = _total_steps(planner, replay.cursor)
        estimated.append("steps")

    sources = []
    for number, share in enumerate(reports.shares(planner, replay.cursor)):
        source = planner.sources[number]
        sources.append(
            dataclasses.asdict(share)
            | {"split": source.config.split, "in_split": source.selection.in_split}
            | {"too_long_share": source.selection.too_long_share}
            | {"left_out": pipeline.left_out[number], "per_epoch": source.count}
            | {"steps_per_epoch": epochs[number if planner.config.mixed else 0]}
        )
    shapes = [
        _shape(pipeline, *shape, hosts, replay.shape_steps[number]) for number, shape in enumerate(planner.shapes)
    ]
    return {
        "mode": planner.config.batch.mode,
        "steps": total,
        "endless": planner.endless,
        "steps_per_epoch": epochs[0] if len(epochs) == 1 else None,
        "planned_steps": taken,
        "examples": sum(source["examples"] for source in sources),
        "positions": replay.positions,
        "fill": replay.fill,
        "supervised_positions": round(replay.supervised),
        "labels": round(replay.labels),
        "sources": sources,
        "imbalance": {str(ranks): ratio for ranks, ratio in replay.imbalance().items()},
        "hosts": hosts,
        "shapes": shapes,
        "payload_bytes_per_host": round(replay.payload / taken / hosts),
        "estimated": estimated,
    }


def _epoch_costs(planner: Planner, cursor: Cursor) -> list[float]:
    """Per stream, the steps that an epoch of it adds to the run."""
    sizes = [stream.size for stream in planner.streams]
    if not planner.mode.packed and not planner.mode.shapes_follow_data:  # each step has as many examples
        return [size / planner.cells_per_step for size in sizes]
    per_step = sum(tally.positions for tally in planner.tallies(cursor)) / cursor.step
    return [
        size * float(stream.sample(_SAMPLE).mean()) / per_step
        for size, stream in zip(sizes, planner.streams, strict=True)
    ]


def _epoch_steps(planner: Planner, cursor: Cursor, stream: int) -> int | None:
    """In a mixture, at the shares so far."""
    if len(planner.streams) == 1:
        return math.ceil(_epoch_costs(planner, cursor)[0])
    given = planner.tallies(cursor)[stream].examples
    return math.ceil(cursor.step * planner.sources[stream].count / given) if given else None


def _total_steps(planner: Planner, cursor: Cursor) -> int | None:
    """None where a schedule ends a source before its epochs do."""
    total = 0.0
    for number, cost in enumerate(_epoch_costs(planner, cursor)):
        source = planner.config.source(number)
        if source.weight_at(2**63) != 0:
            total += cost * (source.epochs or 0)
        elif isinstance(source.weight, dict):
            return None
    return max(math.ceil(total), cursor.step + 1)


def _shape(pipeline: Pipeline, rows: int, length: int, hosts: int, steps: int) -> dict[str, Any]:
    description = pipeline.description
    shapes, dtypes = description.shapes(rows, length), {name: each.dtype for name, each in description.arrays.items()}
    return {
        "rows": rows,
        "length": length,
        "steps": int(steps),
        "bytes_per_host": sum(math.prod(shapes[name]) * dtype.itemsize for name, dtype in dtypes.items()) // hosts,
        "arrays": {name: {"shape": list(shapes[name]), "dtype": dtype.name} for name, dtype in dtypes.items()},
    }
