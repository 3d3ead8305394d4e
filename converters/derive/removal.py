"""Which of the parent's records a `filter` keeps."""

import dataclasses
import tempfile
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from converters.derive.reader import DatasetReader
from converters.jobs.listening import REFERENCE
from converters.jobs.work import write_shards
from converters.reading.reader import Unit
from converters.recipes.recipe import Recipe
from jaxdata.errors import ConfigError
from jaxdata.plan.conditions import Conditions
from jaxdata.plan.filters import Filter
from jaxdata.plan.spelling import check_values_exist
from jaxdata.store.format.manifest import REFERENCE_ONLY
from jaxdata.store.io.location import Location
from jaxdata.store.reading.snapshot import Snapshot
from jaxdata.store.writing.publish import build_snapshot
from jaxdata.store.writing.shard import ShardWriter


def passing(snapshot: Snapshot, conditions: Conditions, is_reference: np.ndarray) -> np.ndarray:
    """A mask of the records. As in a pipeline, one that is only a reference is tested by its names alone."""
    test, records = Filter(snapshot, conditions), np.arange(snapshot.record_count)
    for name, condition in conditions.items():
        check_values_exist(name, condition, [snapshot])
    passed = test.passes(records)
    passed[is_reference] = test.passes_by_name(records[is_reference])
    return passed


def passing_once_made(
    reader: DatasetReader, units: Sequence[Unit], recipe: Recipe, conditions: Conditions
) -> np.ndarray:
    """Like `passing`, for fields that are yet to be made. They are made here once more, into a temporary dataset.

    The units hold all of the parent's records.
    """
    specs = {name: spec for name, spec in recipe.specs.items() if name in conditions}
    for name in specs:
        if specs[name].codec or specs[name].kind == "audio":
            raise ConfigError(
                f"filter: {name!r} is encoded in this job, so it cannot be tested yet. "
                "Derive the dataset without this condition, and then filter the result."
            )
    fields = {name: recipe.fields[name] for name in specs}
    tested = dataclasses.replace(recipe, split=None, specs=specs, fields=fields)
    with tempfile.TemporaryDirectory() as folder:
        location = Location(folder)
        batches = (
            dataclasses.replace(tested.apply(reader, unit, rows)[0], splits=pa.repeat("train", len(rows)))
            for unit in units
            for rows in reader.read(unit, tested.columns)
        )
        shards = write_shards(
            ((folder, each) for each in batches), lambda: ShardWriter(location, "array_record", fields)
        )
        preview = Snapshot.for_one_pass(location, build_snapshot(location, "array_record", fields, shards, {}))
        try:
            return passing(preview, conditions, references_of(reader.parent))
        except ConfigError as error:
            raise ConfigError(str(error).replace(folder, "the new dataset")) from None


def keeps_out_what_was_removed(earlier: Snapshot, parent: Snapshot, kept: np.ndarray) -> bool:
    """Whether `earlier` is related to the parent, and `kept` marks no record that was removed on the way to it."""
    line = parent.fingerprint, *parent.manifest.history, *parent.manifest.ancestors
    if set(earlier.manifest.ancestors).isdisjoint(line):
        return False
    hashes = parent.id_hashes(np.flatnonzero(kept))
    added = hashes[earlier.find(hashes) < 0]
    ancestors = (Snapshot(earlier.location.url, fingerprint) for fingerprint in earlier.manifest.ancestors)
    return not any((ancestor.find(added) >= 0).any() for ancestor in ancestors)


def references_of(parent: Snapshot) -> np.ndarray:
    """A mask of the records that are only references."""
    return np.asarray(parent.index["split"]) == REFERENCE_ONLY


def without_orphans(parent: Snapshot, kept: np.ndarray) -> np.ndarray:
    """Also removes the references that only removed examples named: such a clip is the removed speaker's voice."""
    is_reference = references_of(parent)
    if REFERENCE not in parent.fields or parent.fields[REFERENCE].kind != "string" or not is_reference.any():
        return kept
    named = parent.find(np.asarray(parent.column(REFERENCE, "hash"), np.uint64))
    orphans = np.setdiff1d(named[~kept], np.append(named[kept & ~is_reference], -1))
    result = kept.copy()
    result[orphans[is_reference[orphans]]] = False
    return result
