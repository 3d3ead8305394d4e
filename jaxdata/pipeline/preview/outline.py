"""Where a step's examples, their parts and their labels lie. Records are read only for a stored loss mask."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxdata.configuration import ConfigLike
from jaxdata.errors import ConfigError
from jaxdata.history.run import Run
from jaxdata.layouts import IGNORED
from jaxdata.pipeline.batcher import Batcher, Loaded
from jaxdata.pipeline.batchers import batcher_of
from jaxdata.pipeline.pipeline import Pipeline
from jaxdata.pipeline.reports import segments
from jaxdata.plan.window import Segments, gather

_BYTES_AT_ONCE = 8 << 20


def opened(config: Pipeline | ConfigLike, overrides: Iterable[str]) -> Pipeline:
    if not isinstance(config, Pipeline):
        return Pipeline.from_config(config, overrides)
    if list(overrides):
        raise ConfigError("Overrides apply to a config, and this is a pipeline already.")
    return config


def step(config: Pipeline | ConfigLike, number: int, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """Each row of a global batch: its examples, their parts, and the stretches that have a label.

    ```python
    first_row = views.step("run.yaml", 0)["rows"][0]
    ```

    It replays the plan up to the step.

    Each of the `rows` has `supervised`, a list of `[start, end)` stretches, and `segments`. A segment has the keys of
    `pipeline.segments`, its `start`, its `parts` and the lengths of its `sides`. `labels_known` is false once the
    step's records have been deleted: a chat is then shown with loss on all its tokens. A segment's `source` is a place
    in `sources`, which has their paths, and in `source_names`.
    """
    pipeline = opened(config, overrides)
    run, planned = pipeline.planned_in_phase(number)
    planner = run.planner
    placed = gather([planned], [np.arange(planned.rows)])
    batcher = batcher_of(run, transformed=False)
    sketch, sides = batcher.sketch(*placed), list(batcher.description.side_lengths)
    side_lengths = placed.examples.lengths[:, 1:]
    rows, first = [], 0
    labelled = (row for some in _label_counts(batcher, sketch, planned.length) for row in some)
    for examples, count, labels in zip(segments(planner, planned), placed.counts.tolist(), labelled, strict=True):
        start, found = 0, []
        for at, example in enumerate(examples, first):
            parts = [part._asdict() for part in batcher.parts(sketch, at, example.positions)]
            lengths = dict(zip(sides, side_lengths[at].tolist(), strict=True))
            found.append(vars(example) | {"start": start, "parts": parts, "sides": lengths})
            start += example.positions
        edges = np.flatnonzero(np.diff(labels > 0, prepend=False, append=False))
        rows.append({"segments": found, "supervised": edges.reshape(-1, 2).tolist()})
        first += count
    sources = [str(source.snapshot) if source else "" for source in planner.sources]
    present = list(filter(None, planner.sources))
    has_masks = any(field.has_loss for source in present for field in source.layout.fields.values())
    labels_known = not (has_masks and any(source.snapshot.manifest.index_only for source in present))
    return {
        "step": planned.number,
        "length": planned.length,
        "sources": sources,
        "source_names": planner.config.names,
        "rows": rows,
        "labels_known": labels_known,
    }


def label_counts(run: Run, placed: Segments, length: int) -> Iterator[np.ndarray]:
    """`[rows, length]`, some rows at a time: the labels at each position. A latent frame counts as one."""
    batcher = batcher_of(run, transformed=False)
    return _label_counts(batcher, batcher.sketch(*placed), length)


def _label_counts(batcher: Batcher, sketch: Loaded, length: int) -> Iterator[np.ndarray]:
    description, all_rows = batcher.description, len(sketch.row_starts) - 1
    channels = {name: description.arrays[name].channel for name in description.sequences}
    labels = [name for name, channel in channels.items() if "labels" in channel and description.arrays[name].label]
    frames = []
    if {"latents", "audio"} & set(channels.values()):
        frames = [
            next(filter(None, map(description.name_of, ("loss_mask", "audio_mask", "attention_mask"))), "segment_ids")
        ]
    at_once = max(_BYTES_AT_ONCE // (length * batcher.position_bytes), 1)
    for first in range(0, all_rows, at_once):
        rows = min(at_once, all_rows - first)
        batch = batcher.render(sketch, first, rows, length, only=labels + frames)
        counts = np.zeros((rows, length), np.int64)
        for name in labels:
            counts += np.einsum("rlc->rl", (np.atleast_3d(batch[name]) != IGNORED).view(np.uint8), dtype=np.int32)
        for name in frames:
            counts += (counts == 0) & (batch[name] > 0)
        yield counts
