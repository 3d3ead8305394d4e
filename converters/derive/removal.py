"""Which of the parent's records a `filter` keeps."""

import dataclasses
import tempfile
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from converters.derive.reader import DatasetReader
from converters.jobs.listening import REFERENCE
from converters.jobs.work import write_shards
from converters.reading.reader import Unit
from converters.recipes.recipe import Recipe
from jaxdata.errors import ConfigError
from jaxdata.fields import String
from jaxdata.plan.conditions import Conditions
from jaxdata.plan.filters import Filter
from jaxdata.plan.spelling import check_values_exist
from jaxdata.store.format.manifest import REFERENCE_ONLY
from jaxdata.store.io.location import Location
from jaxdata.store.reading.snapshot import Snapshot
from jaxdata.store.writing.publish import build_snapshot
from jaxdata.store.writing.shard import ShardWriter

_RECORDS_AT_ONCE = 1 << 22


def passing(snapshot: Snapshot, conditions: Conditions, is_reference: np.ndarray) -> np.ndarray:
    """A mask of the records. As in a pipeline, one that is only a reference is tested by its names alone."""
    test, passed = Filter(snapshot, conditions), np.ones(snapshot.record_count, bool)
    for name, condition in conditions.items():
        check_values_exist(name, condition, [snapshot])
    for records in _in_pieces(snapshot) if conditions else ():
        references = records[is_reference[records]]
        passed[records] = test.passes(records)
        passed[references] = test.passes_by_name(references)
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
    ancestors = [Snapshot(earlier.location.url, fingerprint) for fingerprint in earlier.manifest.ancestors]
    for records in _in_pieces(parent):
        hashes = parent.id_hashes(records[kept[records]])
        added = hashes[earlier.find(hashes) < 0]
        if len(added) and any((ancestor.find(added) >= 0).any() for ancestor in ancestors):
            return False
    return True


def _in_pieces(snapshot: Snapshot) -> Iterator[np.ndarray]:
    for first in range(0, snapshot.record_count, _RECORDS_AT_ONCE):
        yield np.arange(first, min(first + _RECORDS_AT_ONCE, snapshot.record_count))


def references_of(parent: Snapshot) -> np.ndarray:
    """A mask of the records that are only references."""
    if parent.record_count == parent.manifest.count:
        return np.broadcast_to(np.False_, parent.record_count)
    return np.asarray(parent.index["split"]) == REFERENCE_ONLY


def without_orphans(parent: Snapshot, kept: np.ndarray) -> np.ndarray:
    """Also removes the references that only removed examples named: such a clip is the removed speaker's voice."""
    is_reference = references_of(parent)
    if not isinstance(parent.fields.get(REFERENCE), String) or not is_reference.any():
        return kept
    named = parent.find(np.asarray(parent.column(REFERENCE, "hash"), np.uint64))
    orphans = np.setdiff1d(named[~kept], np.append(named[kept & ~is_reference], -1))
    result = kept.copy()
    result[orphans[is_reference[orphans]]] = False
    return result
