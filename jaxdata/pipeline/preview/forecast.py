"""What a run will get, from the index alone."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

from jaxdata.configuration import ConfigLike
from jaxdata.errors import ConfigError
from jaxdata.history.run import Run
from jaxdata.hosts.job import Host
from jaxdata.pipeline import reports
from jaxdata.pipeline.batchers import batcher_of
from jaxdata.pipeline.pipeline import Pipeline
from jaxdata.pipeline.preview.mixture import course
from jaxdata.pipeline.preview.outline import opened
from jaxdata.pipeline.preview.replay import Replay
from jaxdata.plan.selection import reported, too_long_share
from jaxdata.plan.source import BoundSource


def plan(
    config: Pipeline | ConfigLike, overrides: Iterable[str] = (), *, steps: int | None = None, hosts: int = 1
) -> dict[str, Any]:
    """What a new run will get, without reading a record. `jaxdata plan --json` prints this.

    ```python
    found = views.plan("run.yaml", ["batch.rows=64"], hosts=8)
    ```

    It replays the first `steps`. By default that is the whole run, or an endless one until each source has had an
    epoch, but about five million examples at most.

    | Key | Holds |
    |---|---|
    | `steps`, `endless` | The run's length, which is null if it is endless. |
    | `steps_per_epoch` | The steps that hold the first epoch. In a mixture it is null, and each source has its own. |
    | `planned_steps` | The steps that were replayed. The totals are of these. |
    | `examples`, `positions`, `fill` | Fill is the share of positions that are not padding, a run's last batch aside. |
    | `supervised_positions`, `labels` | Positions with a label or a latent frame, and labels, one for each codebook. |
    | `sources` | Per source: its examples `in_split`, `left_out` and `per_epoch`, and the keys of `pipeline.shares`. |
    | | `too_long_share` is the share of positions in skipped examples. `repeats_at` and `runs_out_at` are steps. |
    | `periods` | The stretches of the whole run, with `rows`, `length` and the sources' `shares` of positions. |
    | `imbalance` | By the number of ranks: the attention cost of the slowest over the mean, in the first 100 steps. |
    | `shapes` | Per batch shape: `rows`, `length`, `steps`, `arrays`, and their `bytes_per_host`. |
    | `payload_bytes_per_host` | Per step, the stored size of the fields that the layout uses. |
    | `estimated` | The keys that are estimates. `periods`, `repeats_at` and `runs_out_at` always are. |
    """
    pipeline = opened(config, overrides)
    run, planner = pipeline.run, pipeline.run.planner
    if (steps is not None and steps < 1) or len(run.header.phases) > 1:
        raise ConfigError("A plan covers one step or more, from the beginning of a run that has not been changed.")
    for rows, _ in pipeline.shapes:
        Host(0, hosts).check(rows)
    replay, ahead = Replay(run, steps), course(run)
    taken, epochs = replay.cursor.step, replay.epoch_steps
    if not replay.ended:
        epochs = [each or _first_epoch(run, ahead, stream) for stream, each in enumerate(epochs)]
    total = taken if replay.ended else ahead["steps"] and max(ahead["steps"], taken + 1)
    is_estimated = {
        "supervised_positions": replay.sampled,
        "labels": replay.sampled,
        "steps_per_epoch": epochs != replay.epoch_steps,
        "steps": total is not None and not replay.ended,
        "left_out": any(not source.selection.is_small for source in filter(None, planner.sources)),
    }

    sources = []
    for number, share in enumerate(reports.shares(replay.run.planner, replay.cursor)):
        sources.append(
            dataclasses.asdict(share)
            | {"split": run.config.source(number).split}
            | _selection(planner.sources[number])
            | {"steps_per_epoch": epochs[number if planner.config.mixed else 0]}
            | {key: ahead[key][number] for key in ("repeats_at", "runs_out_at")}
        )
    shapes = [
        _shape(stage, *shape, hosts, replay.shape_steps[shape]) for shape, stage in pipeline.stages_by_shape().items()
    ]
    return {
        "mode": planner.config.batch.mode,
        "steps": total,
        "endless": run.endless,
        "steps_per_epoch": epochs[0] if len(epochs) == 1 else None,
        "planned_steps": taken,
        "examples": sum(source["examples"] for source in sources),
        "positions": replay.positions,
        "fill": replay.fill,
        "supervised_positions": round(replay.supervised),
        "labels": round(replay.labels),
        "sources": sources,
        "periods": ahead["periods"],
        "imbalance": {str(ranks): ratio for ranks, ratio in replay.imbalance().items()},
        "hosts": hosts,
        "shapes": shapes,
        "payload_bytes_per_host": round(replay.payload / taken / hosts),
        "estimated": [key for key, is_so in is_estimated.items() if is_so],
    }


def _first_epoch(run: Run, ahead: dict[str, Any], stream: int) -> int | None:
    """About the steps that hold a stream's first epoch, or None if it is never completed."""
    epochs, repeats_at = run.streams[stream].epochs, ahead["repeats_at"][stream]
    return ahead["runs_out_at"][stream] if epochs == 1 else None if repeats_at is None else repeats_at + 1


def _selection(source: BoundSource | None) -> dict[str, Any]:
    """How many of a source's examples take part. For a large one, this is scaled up from some evenly spread pages."""
    if source is None:
        return {"in_split": 0, "too_long_share": 0.0, "left_out": {}, "per_epoch": 0}
    selection = source.selection
    if selection.is_small or selection.keeps_all:
        left_out, share = dict(selection.left_out), selection.too_long_share
    else:
        pool, scale = source.sample_pool()
        counts = pool.counts
        left_out, share = {key: round(count * scale) for key, count in reported(counts).items()}, too_long_share(counts)
    return {
        "in_split": selection.in_split,
        "too_long_share": share,
        "left_out": left_out,
        "per_epoch": source.estimated_count,
    }


def _shape(run: Run, rows: int, length: int, hosts: int, steps: int) -> dict[str, Any]:
    description = batcher_of(run).description
    shapes, dtypes = description.shapes(rows, length), {name: each.dtype for name, each in description.arrays.items()}
    return {
        "rows": rows,
        "length": length,
        "steps": int(steps),
        "bytes_per_host": sum(math.prod(shapes[name]) * dtype.itemsize for name, dtype in dtypes.items()) // hosts,
        "arrays": {name: {"shape": list(shapes[name]), "dtype": dtype.name} for name, dtype in dtypes.items()},
    }
