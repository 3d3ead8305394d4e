"""Datasets written straight through the store, for tests of what lies above it."""

import dataclasses

import numpy as np
import pyarrow as pa

from jaxdata.fields import Field, Ragged
from jaxdata.store.format.examples import ExampleColumns
from jaxdata.store.format.manifest import read_manifest, write_manifest
from jaxdata.store.io.location import Location
from jaxdata.store.reading.snapshot import Snapshot
from jaxdata.store.writing.derive import ShardEditor, read_examples, regroup
from jaxdata.store.writing.publish import build_snapshot
from jaxdata.store.writing.shard import ShardWriter

SPEECH = {"text": {"kind": "tokens"}, "codes": {"kind": "codes", "width": 8, "size": 1024}}


def write(path, rows, fields=SPEECH, store="array_record", per_part=1000, append=False, **options):
    """Rows are dicts of the fields, with "id" and optionally "group" and "split". `options` go to `build_snapshot`."""
    location, fields = Location(path), fields_of(fields)
    previous = read_manifest(location) if append else None
    shards = list(previous.shards) if append else []
    for first in range(0, len(rows), per_part):
        with ShardWriter(location, store, fields, previous and previous.column_groups) as writer:
            writer.write(examples_of(rows[first : first + per_part], fields))
            shards.append(writer.finish(f"rows from {first}"))
    write_manifest(location, build_snapshot(location, store, fields, shards, {}, previous, **options))
    return str(path)


def fields_of(specs):
    return {name: Field(**spec).with_defaults() for name, spec in specs.items()}


def examples_of(rows, fields):
    return ExampleColumns(
        ids=pa.array([row["id"] for row in rows]),
        splits=pa.array([row.get("split", "train") for row in rows], pa.string()),
        groups=pa.array([row.get("group") for row in rows], pa.string()),
        columns={name: _column(field, [row.get(name) for row in rows]) for name, field in fields.items()},
    )


def derive(source, path, rows, fields=SPEECH, changed=()):
    """A dataset derived from `source`. It keeps the records whose ids are among `rows`, and takes from these rows their
    splits, their groups and the `changed` fields."""
    parent, location, by_id = Snapshot(source), Location(path), {row["id"]: row for row in rows}
    new = {name: field for name, field in fields_of(fields).items() if name in changed}
    fields = {name: new.get(name) or parent.fields[name] for name in fields}
    store, groups, shards = parent.manifest.store, regroup(parent, fields, changed), []
    for number, shard in enumerate(parent.manifest.shards):
        ids = [id for examples in read_examples(parent, number, []) for id in examples.ids.to_pylist()]
        whole = all(id in by_id for id in ids)
        if whole:
            writer = ShardEditor(parent, number, location, fields, groups, changed)
        else:
            writer = ShardWriter(location, store, fields, groups)
        with writer:
            for old in read_examples(parent, number, [] if whole else [name for name in fields if name not in new]):
                old = old.select(np.array([id in by_id for id in old.ids.to_pylist()]))
                if len(old.ids):
                    examples = examples_of([by_id[id] for id in old.ids.to_pylist()], new)
                    writer.write(dataclasses.replace(examples, columns=old.columns | examples.columns))
            if writer.count:
                shards.append(writer.finish(shard.source))
    write_manifest(location, build_snapshot(location, store, fields, shards, {}, parent=parent, column_groups=groups))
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
