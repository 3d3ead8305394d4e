"""Which of the parent's records a `filter` keeps."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from converters.derive.reader import DatasetReader
from converters.jobs.listening import REFERENCE
from converters.jobs.work import write_shards
from converters.reading.reader import Unit
from converters.recipes.recipe import Recipe
from jaxdata.errors import ConfigError
from jaxdata.fields import Field, StringField
from jaxdata.plan.conditions import Conditions
from jaxdata.plan.filters import Filter
from jaxdata.plan.spelling import check_values_exist
from jaxdata.store.format.examples import ExampleColumns
from jaxdata.store.format.manifest import REFERENCE_ONLY
from jaxdata.store.format.notes import ConversionNotes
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
    fields = {name: recipe.fields[name] for name in specs}
    tested = dataclasses.replace(recipe, split=None, specs=specs, fields=fields)
    batches = (tested.apply(reader, unit, rows)[0] for unit in units for rows in tested.read(reader, unit))
    with _as_dataset(batches, fields) as preview:
        return passing(preview, conditions, references_of(reader.parent))


def passing_in_batch(examples: ExampleColumns, fields: Mapping[str, Field], conditions: Conditions) -> np.ndarray:
    """Like `passing`, for the fields that a task has just made. A batch need not have every listed name or class."""
    if not len(examples.ids):
        return np.zeros(0, bool)
    tested = {name: fields[name] for name in conditions}
    tested |= {
        name: Field(kind=StringField.name, optional=True).with_defaults() for name in tested if tested[name].key_column
    }
    with _as_dataset(
        [dataclasses.replace(examples, columns={name: examples.columns[name] for name in tested})], tested
    ) as preview:
        test, records = Filter(preview, conditions), np.arange(preview.record_count)
        is_reference = examples.splits.is_null().to_numpy(zero_copy_only=False)
        return np.where(is_reference, test.passes_by_name(records), test.passes(records))


def costly_fields(recipe: Recipe) -> set[str]:
    """Those that take a codec or a function, and so must not be made twice for the sake of a filter."""
    costly: set[str] = set()
    for name, spec in recipe.specs.items():
        if spec.from_audio or spec.function or costly.intersection(spec.reads(name)):
            costly.add(name)
    return costly


@contextlib.contextmanager
def _as_dataset(batches: Iterable[ExampleColumns], fields: dict[str, Field]) -> Iterator[Snapshot]:
    """A temporary dataset of these examples, since a filter is a test of an index."""
    with tempfile.TemporaryDirectory() as folder:
        location = Location(folder)
        in_train = ((folder, dataclasses.replace(each, splits=pa.repeat("train", len(each.ids)))) for each in batches)
        shards = write_shards(in_train, lambda: ShardWriter(location, "array_record", fields))
        try:
            yield Snapshot.of(location, build_snapshot(location, "array_record", fields, shards, ConversionNotes()))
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
    return np.concatenate([parent.split_numbers(records) == REFERENCE_ONLY for records in _in_pieces(parent)])


def without_orphans(parent: Snapshot, kept: np.ndarray) -> np.ndarray:
    """Also removes the references that only removed examples named: such a clip is the removed speaker's voice."""
    is_reference = references_of(parent)
    if not isinstance(parent.fields.get(REFERENCE), StringField) or not is_reference.any():
        return kept
    named = parent.find(np.asarray(parent.column(REFERENCE, "hash"), np.uint64))
    orphans = np.setdiff1d(named[~kept], np.append(named[kept & ~is_reference], -1))
    result = kept.copy()
    result[orphans[is_reference[orphans]]] = False
    return result
