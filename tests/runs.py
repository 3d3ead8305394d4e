"""Helpers for tests that build pipelines and look into their batches."""

import json

import numpy as np

import jaxdata


def pipeline(*paths, layout="higgs_v3", mode="pack", rows=4, length=256, batch=(), **config):
    sources = [each if isinstance(each, dict) else {"path": each} for each in paths]
    batch = {"mode": mode, "rows": rows, "length": length, **dict(batch)}
    return jaxdata.Pipeline.from_config({"sources": sources, "layout": layout, "batch": batch, **config})


def all_segments(run, steps=None):
    """The `Segment`s of a run, or of some of its steps, in the order of delivery."""
    steps = range(run.first_step, run.num_steps) if steps is None else steps
    return [segment for step in steps for row in run.segments(step) for segment in row]


def unpack(run, sides=()):
    """Each example's own stretch of every array, as (`Segment`, arrays). `sides` maps array names to their side."""
    per_example = run.config.batch.mode == "pack"
    for step, batch in enumerate(run.host_batches(), run.first_step):
        for row, segments in enumerate(run.segments(step)):
            assert batch["segment_ids"][row].max() == len(segments)
            for number, segment in enumerate(segments, 1):
                arrays = {}
                for name, array in batch.items():
                    if name in dict(sides):
                        arrays[name] = array[row][batch[f"{dict(sides)[name]}_segment_ids"][row] == number]
                    elif name in run.description.sequences:
                        arrays[name] = array[row][batch["segment_ids"][row] == number]
                    else:
                        arrays[name] = array[row, number - 1] if per_example else array[row]
                yield segment, arrays


def joined(batches):
    """Host batches in host order, as one."""
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def assert_same(one, other):
    """Identical names, dtypes, shapes and bytes."""

    def summary(batch):
        return {name: (array.dtype, array.shape, np.asarray(array).tobytes()) for name, array in batch.items()}

    assert summary(one) == summary(other)


def saved(iterator):
    """The state, after a trip through JSON."""
    return json.loads(json.dumps(iterator.get_state()))


def state_at(run, step):
    iterator = iter(run.host_batches(threads=0))
    for _ in range(step - run.first_step):
        next(iterator)
    return saved(iterator)
