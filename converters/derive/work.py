"""Doing the tasks of a derivation. Each shard of the parent is shared as it is, edited, or written anew."""

import dataclasses
import functools
import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import Any, cast

import numpy as np
import pyarrow as pa

from converters.derive import removal
from converters.derive.join import Unmatched
from converters.derive.reader import REMOVED, DatasetReader, ShardRows, rows_per_batch
from converters.derive.splits import SplitChange
from converters.fields.single_values import CategorySpec
from converters.jobs import sources
from converters.jobs.tasks import Task
from converters.jobs.work import Executor, Outcome, TaskTally, Work, add_numbers, write_shards
from converters.reading.reader import Unit
from jaxdata.checksums import digest
from jaxdata.fields import Field, Ragged
from jaxdata.plan.conditions import Conditions, values_of
from jaxdata.store.format.examples import ExampleColumns
from jaxdata.store.format.manifest import REFERENCE_ONLY, Manifest, ShardInfo
from jaxdata.store.format.notes import ConversionNotes, Parent
from jaxdata.store.reading.snapshot import Snapshot
from jaxdata.store.writing.derive import ShardEditor, read_columns
from jaxdata.store.writing.lineage import with_ancestors
from jaxdata.store.writing.publish import build_snapshot
from jaxdata.store.writing.shard import ShardWriter
from jaxdata.store.writing.sharing import share_files

_SHARED_AT_ONCE = 64


@dataclasses.dataclass
class Derivation(Work):
    """The work of a derivation, whose recipe makes only the fields that change."""

    reader: DatasetReader
    _: dataclasses.KW_ONLY
    fields: dict[str, Field]
    """All fields of the new dataset."""
    edits_shards: bool
    """False if a shard changes only by losing records, so that the others need not even be read."""
    index_values: dict[str, pa.Array]
    """Numbers and categories of all records, which go straight into the index."""
    specs: dict[str, Any]
    """How each field was made, for later derivations."""
    unmatched: Unmatched | None
    conditions: Conditions
    """The filter's conditions on costly fields, which each task tests once it has made them."""
    without_raw_text: frozenset[str]
    """The fields whose raw text the new dataset does not take over."""
    splits: SplitChange
    original: ConversionNotes | None
    """Where it only removes examples in place: the notes of the conversion, so that an append stays possible."""
    appends: bool = False
    """Its shards join a dataset that was derived before the parent grew. They are written whole."""
    replaces: Snapshot | None = None
    """An earlier derivation at the output, which becomes an ancestor so that a run can move on from it."""

    @property
    def open_categories(self) -> list[str]:
        """The categories that are made in this job, and whose classes follow from their values."""
        return [
            name for name, spec in self.recipe.specs.items() if isinstance(spec, CategorySpec) and spec.classes is None
        ]

    def __getstate__(self) -> dict[str, Any]:
        only_for_publishing: dict[str, Any] = {"index_values": {}, "unmatched": None, "replaces": None}
        return super().__getstate__() | only_for_publishing

    def tasks_for(self, units: Sequence[Unit]) -> list[Task]:
        """A task for each shard, but one for many neighbours that are shared, which is quick."""
        inputs: list[tuple[Unit, ...]] = []
        for is_shared, neighbours in itertools.groupby(units, self._is_shared):
            # Sharing reads no record, so progress counts a byte for each, and no worker is started for it.
            some = [
                dataclasses.replace(unit, size=self._original(unit).count) if is_shared else unit for unit in neighbours
            ]
            step = _SHARED_AT_ONCE if is_shared else 1
            inputs += [tuple(some[first : first + step]) for first in range(0, len(some), step)]
        return [Task(task_input, digest([unit.piece for unit in task_input])) for task_input in inputs]

    def make_shards(
        self, tasks: Sequence[Task], tallies: Sequence[TaskTally]
    ) -> Generator[list[ShardInfo], None, None]:
        for task, tally in zip(tasks, tallies, strict=True):
            yield list(map(self._with_wanted_raw_text, self._shards_of(task, tally)))

    def _with_wanted_raw_text(self, shard: ShardInfo) -> ShardInfo:
        """The files that no shard names are deleted once the dataset is published."""
        unwanted = {key for name, key in shard.raw_text.items() if name in self.without_raw_text}
        if not unwanted:
            return shard
        files = {key: info for key, info in shard.files.items() if key not in unwanted}
        raw_text = {name: key for name, key in shard.raw_text.items() if key not in unwanted}
        return shard.model_copy(update={"files": files, "raw_text": raw_text})

    def _shards_of(self, task: Task, tally: TaskTally) -> list[ShardInfo]:
        if self._is_shared(task.units[0]):
            return self._share(task.units, tally)
        (unit,), parent = task.units, self.reader.parent
        read = ((cast(ShardRows, rows), rows) for rows in self.recipe.read(self.reader, unit))
        batches = [self._apply(unit, rows, tally) for rows, _ in self.recipe.audio.ahead(read)]
        keeps_all = sum(len(made.ids) for _, made in batches) == self._original(unit).count
        if keeps_all and not self.appends and self.store == parent.manifest.store:
            return [self._edit(unit, [made for _, made in batches])]
        return self._rewrite(unit, batches)

    def build_snapshot(
        self,
        shards: Sequence[ShardInfo],
        notes: ConversionNotes,
        base: Manifest | None,
        outcomes: Sequence[Outcome],
        executor: Executor,
    ) -> Manifest:
        parent = self.reader.parent
        manifest = build_snapshot(
            self.location,
            self.store,
            self.fields | self._with_stable_classes(outcomes),
            shards,
            self._completed(notes, [] if base else list(self._unknown_names(outcomes))),
            base,
            parent=None if base else parent,
            column_groups=self.column_groups,
            groups_cross_splits=self.recipe.groups_cross_splits,
            values=self.index_values,
            run=executor.map,
        )
        return with_ancestors(self.location, manifest, [*filter(None, (parent if base else None, self.replaces))])

    @functools.cached_property
    def _listed_names(self) -> dict[str, set[str]]:
        """The strings or classes that each of the `conditions` lists."""
        return {
            name: {str(value) for listed in condition.lists.values() for value in values_of(listed)}
            for name, condition in self.conditions.items()
            if self.fields[name].key_column
        }

    def _unknown_names(self, outcomes: Sequence[Outcome]) -> Iterator[str]:
        """Warns of listed names that no task has made. To refuse them now would throw the costly work away."""
        for name, listed in self._listed_names.items():
            if unknown := listed.difference(*(each.classes.get(f"filter.{name}", ()) for each in outcomes)):
                yield f"filter: no example has the {name} {', '.join(map(repr, sorted(unknown)[:5]))}. Is it misspelt?"

    def _completed(self, notes: ConversionNotes, warnings: list[str]) -> ConversionNotes:
        parent = self.reader.parent
        origin = Parent(source=str(parent), fingerprint=parent.fingerprint)
        update: dict[str, Any] = {"derived_from": origin, "specs": self.specs, "original": self.original}
        update |= {"drawn_splits": self.splits.drawn_splits, "split_seeds": dict(self.splits.split_seeds)}
        if self.unmatched is not None and (lines := self.unmatched.lines()):
            key = sources.write_list(self.location, lines, "jsonl")
            update["sources"] = notes.sources.model_copy(update={"unmatched": key})
            warnings += self.unmatched.warnings(self.location / key)
        return notes.model_copy(update=update | {"warnings": (*notes.warnings, *warnings)})

    def _with_stable_classes(self, outcomes: Sequence[Outcome]) -> dict[str, Field]:
        """A category that is made again keeps the numbers of its classes, and gets new ones at the end.

        If none of its old classes is left, as after pseudonyms were joined, it is numbered anew and no old name stays.
        """
        earlier = self.reader.parent.fields | (self.replaces.fields if self.replaces else {})
        fields = {}
        for name in self.open_categories:
            found = {label for outcome in outcomes for label in outcome.classes.get(name, ())}
            if name in self.index_values:
                found = _labels(self.index_values[name])
            if name in earlier and not found.isdisjoint(before := earlier[name].classes or ()):
                classes = (*before, *sorted(found.difference(before)))
                fields[name] = self.fields[name].model_copy(update={"classes": classes})
        return fields

    def _original(self, unit: Unit) -> ShardInfo:
        return self.reader.parent.manifest.shards[unit.piece]

    def _is_shared(self, unit: Unit) -> bool:
        return not (self.edits_shards or self.appends) and unit.detail.kept is None

    def _share(self, units: Sequence[Unit], tally: TaskTally) -> list[ShardInfo]:
        parent = self.reader.parent
        shards = [self._original(unit).model_copy(update={"inherits": unit.piece}) for unit in units]
        share_files(self.location, parent.location, [key for shard in shards for key in shard.files])
        first, count = units[0].detail.first_record, sum(shard.count for shard in shards)
        if parent.record_count > parent.manifest.count:
            tally.references = int(np.count_nonzero(parent.split_numbers(first + np.arange(count)) == REFERENCE_ONLY))
        tally.written = count - tally.references
        tally.advance(0, count)
        return shards

    def _apply(self, unit: Unit, rows: ShardRows, tally: TaskTally) -> tuple[ShardRows, ExampleColumns]:
        """The batch without its columns, and its examples that stay, with only the fields that change."""
        made = tally.add(unit, rows, self._apply_recipe(unit, rows)[0])
        rows.shard_rows = rows.shard_rows[rows.kept]
        if self.conditions:
            for name, listed in self._listed_names.items():
                tally.classes.setdefault(f"filter.{name}", set()).update(_labels(made.columns[name]) & listed)
            passed = removal.passing_in_batch(made, self.recipe.fields, self.conditions)
            references = made.splits.filter(~passed).null_count
            removed = int(np.count_nonzero(~passed)) - references
            tally.written, tally.references = tally.written - removed, tally.references - references
            add_numbers(tally.accounting, {REMOVED: removed})
            made, rows.shard_rows = made.select(passed), rows.shard_rows[passed]
        for name in self.open_categories:
            tally.classes.setdefault(name, set()).update(_labels(made.columns[name]))
        rows.columns = {}
        return rows, made

    def _edit(self, unit: Unit, batches: list[ExampleColumns]) -> ShardInfo:
        """Writes the files that change, and shares the others."""
        parent, changed = self.reader.parent, list(self.recipe.fields)
        with ShardEditor(parent, unit.piece, self.location, self.fields, self.column_groups or (), changed) as editor:
            for examples in batches:
                editor.write(examples)
            return editor.finish()

    def _rewrite(self, unit: Unit, batches: list[tuple[ShardRows, ExampleColumns]]) -> list[ShardInfo]:
        original = self._original(unit)
        step = rows_per_batch(original)
        whole = (examples for rows, made in batches for examples in self._with_kept_fields(rows, made, step))
        return write_shards(
            ((original.source, examples) for examples in whole),
            lambda: ShardWriter(self.location, self.store, self.fields, self.column_groups),
        )

    def _with_kept_fields(self, rows: ShardRows, made: ExampleColumns, step: int) -> Iterator[ExampleColumns]:
        """The examples with all their fields, so many at a time."""
        shard, shard_rows = rows.shard, rows.shard_rows
        kept = [name for name in self.fields if name not in made.columns]
        for first in range(0, len(shard_rows), step):
            chosen = np.zeros(len(shard_rows), bool)
            chosen[first : first + step] = True
            some = made.select(chosen)
            columns = read_columns(self.reader.parent, kept, shard.first_record + shard_rows[chosen])
            for name, column in columns.items():
                if isinstance(column, Ragged) and (raw_text := shard.raw_text(name)) is not None:
                    columns[name] = column._replace(raw_text=raw_text.take(shard_rows[chosen]))
            columns |= some.columns
            yield dataclasses.replace(some, columns={name: columns[name] for name in self.fields})


def _labels(category: pa.Array) -> set[str]:
    return set(category.drop_null().unique().to_pylist())
