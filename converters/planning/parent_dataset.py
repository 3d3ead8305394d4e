"""Another dataset as the origin of a job, which makes the job a derivation."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from converters.config import Config
from converters.derive import listening, removal
from converters.derive.columns import ColumnFinder
from converters.derive.join import JoinedTable, Unmatched
from converters.derive.parent import is_tokenised, stored_specs
from converters.derive.reader import REMOVED, units_of
from converters.derive.request import DerivationRequest, RequestBuilder, keeps_raw_text
from converters.derive.stored_columns import GROUP
from converters.derive.work import Derivation
from converters.fields.functions import code_identity
from converters.jobs import sources
from converters.jobs.plan import JobPlan, common_keys, portable, storable
from converters.jobs.sources import SourceList
from converters.planning.origin import ConflictError, Origin
from converters.reading.reader import Source
from converters.reading.rows import SPLIT
from converters.recipes.recipe import Recipe
from jaxdata.checksums import digest
from jaxdata.configuration import Strict, differences, resolve, validate
from jaxdata.errors import ConfigError
from jaxdata.fields import Field
from jaxdata.plan.conditions import Conditions, with_files
from jaxdata.plugins import is_plugin
from jaxdata.store.format.column_groups import default_groups
from jaxdata.store.format.manifest import FORMAT_VERSION, Manifest
from jaxdata.store.format.notes import Identities
from jaxdata.store.format.tokenizer import load_tokenizer
from jaxdata.store.io.location import Location
from jaxdata.store.reading.snapshot import Snapshot
from jaxdata.store.writing.derive import regroup
from jaxdata.urls import without_secrets

_DECIDING_KEYS = ("fields", "tokenizer", "codec", "infer", "group", "split", "groups_cross_splits", "store")
_KEYS_OF_SOURCE_FILES = {
    "append": "To add new source files, append them to the original dataset, and run this config again.",
    "options": "Those of a joined table go under `join: {source: FILE, options: ...}`.",
    "turns": "Its examples are already cut.",
    "listening": "Its listening samples are taken over as they are.",
}


class _FilterKey(Strict):
    filter: Conditions


class ParentDataset(Origin):
    """Plans which of the parent's records are kept, and which of its fields are made again."""

    def __init__(self, config: Config, source: Source, parent: Snapshot, location: Location) -> None:
        for key, why in _KEYS_OF_SOURCE_FILES.items():
            if getattr(config, key):
                raise ConfigError(f"{key}: the source {parent} is a dataset, which takes no `{key}`. {why}")
        if config.id not in (None, "id", parent.manifest.conversion.config.get("id")):
            raise ConfigError(
                f"id: the examples of {parent} keep their ids. To name the column of ids in a joined table, "
                "write `join: {source: FILE, id: COLUMN}`."
            )
        self._config, self._source, self._parent, self._location = config, source, parent, location
        self._table = None if config.join is None else JoinedTable(config.join, source.folder)
        self._files = sources.stat_all(self._table.files if self._table else ())
        self._conditions = with_files(validate(_FilterKey, {"filter": config.filter}, "config").filter, source.folder)
        self.is_the_output = _is_same_place(parent.location, location)
        self._requested = self._requested_keys()
        self._kept = np.zeros(0, bool)
        """Of the latest plan: a mask of the parent's records that it keeps."""

    def create(self) -> JobPlan:
        return self._plan(None)

    def extend(self, previous: Manifest) -> JobPlan | None:
        """Where the parent has only been appended to, its new examples are appended to the derived dataset too."""
        if self.is_the_output and previous != self._parent.manifest:
            self._parent = Snapshot(self._location.url)  # another job has published since it was opened
        if difference := self._difference(previous):
            if self.is_the_output:
                difference = "is both the source and the output, and what the job drops could not be restored"
            raise ConflictError(ConfigError(f"{self._location} {difference}."))
        origin = previous.conversion.derived_from
        assert origin is not None
        if self.is_the_output or origin.fingerprint == self._parent.fingerprint:
            return None
        return self._plan(previous, Snapshot(self._parent.location.url, origin.fingerprint).record_count)

    def replace(self, previous: Manifest) -> JobPlan:
        """A run on the replaced dataset can move onto the new one, unless that would undo a removal."""
        plan = self.create()
        assert isinstance(plan.work, Derivation)
        if not self.is_the_output:
            replaced = Snapshot(self._location.url, previous.fingerprint)
            if removal.keeps_out_what_was_removed(replaced, self._parent, self._kept):
                plan.work.replaces = replaced
        return plan

    def keep_listening_samples(self) -> None:
        listening.carry_over(self._location if self.is_the_output else self._parent.location, self._location)

    def _requested_keys(self) -> dict[str, Any]:
        """All that decides the new dataset, but for the parent and the contents of the joined files."""
        config = self._config
        keys = {key: getattr(config, key) for key in _DECIDING_KEYS if key in config.model_fields_set}
        # As digests, since a file of names may be there to keep them out of the dataset.
        keys["filter"] = {name: digest(each.model_dump(mode="json")) for name, each in self._conditions.items()}
        if config.join is not None:
            keys["join"] = config.join.model_dump(exclude={"source"})
        names = {spec.get("tokenizer") for spec in (vars(config), *config.fields.values()) if spec}
        local = sorted(name for name in names if isinstance(name, str) and os.path.isabs(name))
        keys["contents of the tokenizers"] = [load_tokenizer(name)[1].identity for name in local]
        specs = [spec for spec in config.fields.values() if spec]
        if code := [spec[key] for spec in specs for key in ("kind", "function") if is_plugin(spec.get(key))]:
            keys["code of the functions"] = list(map(code_identity, code))
        return storable(keys | self._raw_text_key())

    def _raw_text_key(self) -> dict[str, bool]:
        return {} if keeps_raw_text(self._config, self._parent) else {"raw_text": False}

    def _difference(self, previous: Manifest) -> str | None:
        """How the job that made the dataset at the output differs from this one, apart from appends to the parent."""
        notes, parent = previous.conversion, self._parent.manifest
        if notes.derived_from is None or notes.identities is None:
            return "holds a dataset that was not derived from this source"
        if not self.is_the_output and notes.derived_from.fingerprint not in (parent.fingerprint, *parent.history):
            return f"was derived from another state of {notes.derived_from.source}"
        if found := [key for key, _, _ in differences(notes.identities.asked, self._requested)]:
            return f"was derived with another config, in {', '.join(found[:5])}"
        changes = sources.compare(sources.load(self._location, notes.sources).files, self._files)
        paths = [*changes.changed, *changes.new, *(each.path for each in changes.gone)]
        return f"was derived with another state of the joined table {paths[0]}" if paths else None

    def _plan(self, base: Manifest | None, first_record: int = 0) -> JobPlan:
        """With `base`, it appends the parent's records from `first_record` on to that dataset."""
        parent = self._parent
        request = RequestBuilder(self._config, parent, self._table).request()
        # Conditions on stored values come first, so that a removed example is not missed in the joined table.
        later = {name: each for name, each in self._conditions.items() if request.makes(name, parent)}
        now = {name: each for name, each in self._conditions.items() if name not in later}
        is_reference = removal.references_of(parent)
        kept = removal.passing(parent, now, is_reference)
        columns = ColumnFinder(self._source, parent, request, self._table, kept)
        recipe = columns.recipe(bool(self._config.groups_cross_splits))
        recipe.split_seed = request.splits.seed
        matches = columns.matches
        unmatched = None if matches is None else matches.unmatched(str(self._table), parent, kept & ~is_reference)
        in_tasks = {name: later.pop(name) for name in removal.costly_fields(recipe).intersection(later)}
        if later:
            everything = units_of(parent, np.ones(parent.record_count, bool), matches)
            kept &= removal.passing_once_made(columns.reader, everything, recipe, later)
        if not (kept & ~is_reference).any():
            raise ConfigError(f"filter: no example of {parent} passes it.")
        kept = self._kept = removal.without_orphans(parent, kept)

        columns.reader.summary = _summary(parent, request, int((~kept & ~is_reference).sum()), unmatched)
        columns.reader.remarks = request.notes
        work = self._work(request, recipe, columns, kept, unmatched, in_tasks)
        if base is not None:
            work = self._appending(work, base)
        units = [unit for unit in units_of(parent, kept, matches) if unit.detail.first_record >= first_record]
        tasks = work.tasks_for(units)
        blocks = tuple((path, block) for path, each in self._files.items() for block in each.blocks)
        tasks[0] = dataclasses.replace(tasks[0], blocks=blocks)
        identities, listed = Identities(asked=self._requested), SourceList(named=set(self._files))
        return JobPlan(work, tasks, self._used_config(work), identities, self._files, listed, base)

    def _appending(self, work: Derivation, base: Manifest) -> Derivation:
        """Refuses new examples that need other fields than those of `base`, such as a score that is now optional."""

        def definition(field: Field) -> dict[str, Any]:
            """Without the classes and the type of a number, which only the finished dataset knows."""
            unsettled = {} if field.in_record else {"classes": None, "dtype": None}
            return field.model_copy(update=unsettled).definition()

        for name, field in work.fields.items():
            may_gain_classes = name in work.open_categories and self._config.overwrite
            if name not in base.fields or definition(field) != definition(base.fields[name]) or may_gain_classes:
                unfit = f"The new examples of {self._parent} do not fit the field {name!r} of {self._location}."
                raise ConflictError(ConfigError(unfit))
        return dataclasses.replace(
            work,
            name=digest([work.name, base.fingerprint])[:16],
            column_groups=base.column_groups,
            index_values={},
            appends=True,
        )

    def _work(
        self,
        request: DerivationRequest,
        recipe: Recipe,
        columns: ColumnFinder,
        kept: np.ndarray,
        unmatched: Unmatched | None,
        conditions: Conditions,
    ) -> Derivation:
        parent, store = self._parent, self._config.store or self._parent.manifest.store
        fields = {name: field for name, field in parent.fields.items() if name not in request.dropped} | recipe.fields
        if not fields:
            raise ConfigError("fields: every field is dropped. Keep at least one.")
        same_store = store == parent.manifest.store
        only_adds = (
            same_store and (request.group, request.split) == (GROUP, SPLIT) and fields.keys() >= parent.fields.keys()
        )
        only_removes = only_adds and not recipe.fields and self._config.raw_text
        index_values = columns.index_values(recipe) if only_adds and recipe.fields and kept.all() else None
        # A table may redact what it replaces, so no old value may stay in a shared file.
        corrects = any(
            name in parent.fields and parent.fields[name].in_record for name in columns.fields_from_the_table
        )
        notes = parent.manifest.conversion
        specs = {name: notes.spec(name) or keys for name, keys in stored_specs(parent.manifest).items()}
        original = notes.original if notes.derived_from else notes.model_copy(update={"warnings": ()})
        specs |= recipe.written()["fields"]
        return Derivation(
            self._job_name(recipe),
            columns.reader,
            recipe,
            self._location,
            store,
            regroup(parent, fields, recipe.fields, share_stale=not corrects) if same_store else default_groups(fields),
            fields=fields,
            edits_shards=not only_adds or (bool(recipe.fields) and index_values is None),
            index_values=index_values or {},
            specs=storable({name: specs[name] for name in fields}),
            unmatched=unmatched,
            conditions=conditions,
            without_raw_text=frozenset(name for name in fields if is_tokenised(specs[name]) and not request.raw_text),
            splits=request.splits,
            original=original if self.is_the_output and only_removes else None,
        )

    def _job_name(self, recipe: Recipe) -> str:
        """A killed job's finished tasks are kept only under the same name."""
        parent = [self._parent.fingerprint, [list(shard.files) for shard in self._parent.manifest.shards]]
        tables = [list(vars(each).values()) for each in self._files.values()]
        return digest([FORMAT_VERSION, parent, tables, self._requested, recipe.identity()])[:16]

    def _used_config(self, work: Derivation) -> dict[str, Any]:
        """As it was given, with absolute paths. Running it again finds nothing to do."""
        config, folder = self._config, self._source.folder
        keys = common_keys(config, work)
        del keys["store"]
        keys |= {key: getattr(config, key) for key in _DECIDING_KEYS if key in config.model_fields_set}
        if self._table is not None and config.join is not None:
            table = portable(self._table.source.items, folder)
            keys["join"] = config.join.model_dump(exclude_defaults=True) | {"source": table}
        keys |= {"raw_text": config.raw_text} if "raw_text" in config.model_fields_set else self._raw_text_key()
        if config.filter:
            keys["filter"] = {name: _as_written(each, name, folder) for name, each in config.filter.items()}
        return storable(keys)


def _as_written(value: Any, name: str, folder: Path) -> Any:
    """The condition on `name` as a YAML file can hold it, with absolute paths, and with a list for an Arrow table."""
    if isinstance(value, pa.Table):
        value = value[name]
    if isinstance(value, pa.Array | pa.ChunkedArray):
        return value.drop_null().unique().to_pylist()
    if not isinstance(value, dict):
        return list(value) if isinstance(value, set | frozenset | range) else value
    if isinstance(value.get("file"), str | os.PathLike):
        return value | {"file": without_secrets(resolve(value["file"], folder))}
    return {key: _as_written(each, name, folder) for key, each in value.items()}


def _summary(parent: Snapshot, request: DerivationRequest, removed: int, unmatched: Unmatched | None) -> dict[str, Any]:
    """What the report says of the derivation."""
    summary: dict[str, Any] = {
        "derived from": str(parent),
        "fields made": ", ".join(request.fields),
        "fields dropped": ", ".join(name for name in request.dropped if name in parent.fields),
        REMOVED: removed,
        "ids missing from the table": unmatched and len(unmatched.missing),
        "ids left over in the table": unmatched and len(unmatched.left_over),
    }
    return {key: value for key, value in summary.items() if value}


def _is_same_place(one: Location, other: Location) -> bool:
    if one.folder is None or other.folder is None:
        return str(one) == str(other)
    return other.folder.exists() and one.folder.samefile(other.folder)
