"""Datasets written straight through the store, for tests of what lies above it."""

import numpy as np
import pyarrow as pa

from jaxdata.store.examples import Examples, Ragged
from jaxdata.store.fields import Field
from jaxdata.store.location import Location
from jaxdata.store.manifest import read_manifest
from jaxdata.store.part import PartWriter
from jaxdata.store.publish import publish

SPEECH = {"text": {"kind": "tokens"}, "codes": {"kind": "codes", "width": 8, "size": 1024}}


def write(path, rows, fields=SPEECH, store="array_record", per_part=1000, append=False):
    """Rows are dicts of the fields, with "id" and optionally "group" and "split"."""
    location = Location(path)
    fields = {name: Field(**spec).with_defaults() for name, spec in fields.items()}
    previous = read_manifest(location) if append else None
    parts = list(previous.parts) if append else []
    for first in range(0, len(rows), per_part):
        some = rows[first : first + per_part]
        with PartWriter(location, store, fields) as writer:
            writer.write(
                Examples(
                    ids=pa.array([row["id"] for row in some]),
                    splits=pa.array([row.get("split", "train") for row in some], pa.string()),
                    groups=pa.array([row.get("group") for row in some], pa.string()),
                    columns={name: _column(field, [row.get(name) for row in some]) for name, field in fields.items()},
                )
            )
            parts.append(writer.finish(f"rows from {first}"))
    publish(location, store, fields, parts, {}, previous)
    return str(path)


def _column(field, cells):
    if field.kind in ("string", "number", "category"):
        return pa.array(cells)
    shape = (-1, field.width) if field.width else (-1,)
    arrays = [np.asarray([] if cell is None else cell, field.dtype).reshape(shape) for cell in cells]
    present = np.array([cell is not None for cell in cells])
    return Ragged(np.concatenate(arrays), np.array([len(array) for array in arrays]), present)


def clips(count, seed=0, prefix="clip", speakers=7, frames=(1, 40), codebooks=8, size=1024):
    """Random speech rows, sorted by speaker."""
    rng = np.random.default_rng(seed)
    return [
        {
            "id": f"{prefix}-{i}",
            "group": f"{prefix}-speaker-{i * speakers // count}",
            "text": rng.integers(1, 1000, rng.integers(1, 8)),
            "codes": rng.integers(0, size, (rng.integers(frames[0], frames[1] + 1), codebooks)),
        }
        for i in range(count)
    ]
