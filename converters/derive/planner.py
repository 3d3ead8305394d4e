"""Planning a derivation, given its config and the dataset that the output already holds."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import numpy as np

from converters.config import Config
from converters.derive import listening, removal
from converters.derive.columns import Columns
from converters.derive.join import Table, Unmatched
from converters.derive.parent import stored_specs
from converters.derive.reader import units_of
from converters.derive.request import Interpreter, Request
from converters.derive.stored_columns import GROUP
from converters.derive.work import Derivation
from converters.jobs import sources
from converters.jobs.plan import ANEW, JobPlan, common_keys, portable, storable
from converters.reading.reader import Source
from converters.reading.rows import SPLIT
from converters.recipes.recipe import Recipe
from converters.verification import check_files
from jaxdata.configuration import Strict, differences, resolve, validate
from jaxdata.errors import ConfigError, DataError
from jaxdata.plan.conditions import Conditions, with_files
from jaxdata.store.format.column_groups import default_groups
from jaxdata.store.format.manifest import FORMAT_VERSION, Manifest, digest
from jaxdata.store.format.tokenizer import load_tokenizer
from jaxdata.store.io.location import Location
from jaxdata.store.reading.snapshot import Snapshot
from jaxdata.store.writing.derive import regroup
from jaxdata.urls import without_secrets

_DECIDING_KEYS = ("fields", "tokenizer", "codec", "infer", "group", "split", "groups_cross_splits", "store")
_KEYS_OF_SOURCE_FILES = {
    "append": "To add new source files, append them to the original dataset and derive again.",
    "options": "Those of a joined table go under `join: {source: FILE, options: ...}`.",
    "turns": "Its examples are already cut.",
    "listening": "Its listening samples are taken over as they are.",
}


class _Filter(Strict):
    filter: Conditions


class DerivationPlanner:
    source_bytes = 0
    """No worker is started early, since most derivations read little."""

    def __init__(self, config: Config, source: Source, parent: Snapshot, location: Location) -> None:
        for key, why in _KEYS_OF_SOURCE_FILES.items():
            if getattr(config, key):
                raise ConfigError(f"{key}: the source {parent} is a dataset, which takes no `{key}`. {why}")
        if config.id not in (None, "id", parent.manifest.conversion.get("config", {}).get("id")):
            raise ConfigError(
                f"id: the examples of {parent} keep their ids. To name the column of ids in a joined table, "
                "write `join: {source: FILE, id: COLUMN}`."
            )
        self._config, self._source, self._parent, self._location = config, source, parent, location
        self._table = None if config.join is None else Table(config.join, source.folder)
        self._files = sources.stat_all(self._table.files if self._table else ())
        self._conditions = with_files(validate(_Filter, {"filter": config.filter}, "config").filter, source.folder)
        self._in_place = _is_same_place(parent.location, location)
        self._requested = self._requested_keys()

    def plan(self, previous: Manifest | None) -> JobPlan | None:
        """None if there is nothing to do. Only `overwrite` replaces the dataset that is there."""
        if self._in_place and previous is not None and previous != self._parent.manifest:
            self._parent = Snapshot(self._location.url)  # another job has published since it was opened
        if previous is None:
            return self._afresh()
        damage = self._damage(previous)
        difference = damage or self._difference(previous)
        if difference is None:
            return None
        if damage and self._in_place:
            raise DataError(damage)
        if not self._config.overwrite:
            raise (DataError if damage else ConfigError)(f"{difference} {ANEW}")
        plan = self._afresh()
        plan.repairs = damage is not None
        return plan

    def keep_listening_samples(self) -> None:
        listening.carry_over(self._location if self._in_place else self._parent.location, self._location)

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
        return storable(keys)

    def _damage(self, previous: Manifest) -> str | None:
        deep = self._config.overwrite and not self._in_place
        try:
            if self._location.folder is not None or deep:
                check_files(self._location, previous, deep)
        except DataError as error:
            return str(error)
        return None

    def _difference(self, previous: Manifest) -> str | None:
        """How the dataset at the output differs from the one that this job would make, if it does."""
        origin = previous.conversion.get("derived_from")
        if origin is None:
            difference = "holds a dataset that was not derived from this source"
        elif not self._in_place and origin["fingerprint"] != self._parent.fingerprint:
            difference = f"was derived from another state of {origin['source']}"
        elif found := [key for key, _, _ in differences(previous.conversion["identities"]["asked"], self._requested)]:
            difference = f"was derived with another config, in {', '.join(found[:5])}"
        else:
            changes = sources.compare(sources.load(self._location, previous)[0], self._files)
            paths = [*changes.changed, *changes.new, *(each.path for each in changes.gone)]
            if not paths:
                return None
            difference = f"was derived with another state of the joined table {paths[0]}"
        if self._in_place:
            return f"{self._location} is both the source and the output, and what the job drops could not be restored."
        return f"{self._location} {difference}."

    def _afresh(self) -> JobPlan:
        parent = self._parent
        request = Interpreter(self._config, parent, self._table).request()
        # Conditions on stored values come first, so that a removed example is not missed in the joined table.
        later = {name: each for name, each in self._conditions.items() if request.makes(name, parent)}
        now = {name: each for name, each in self._conditions.items() if name not in later}
        is_reference = removal.references_of(parent)
        kept = removal.passing(parent, now, is_reference)
        columns = Columns(self._source, parent, request, self._table, np.flatnonzero(kept))
        recipe = columns.recipe(bool(self._config.groups_cross_splits))
        matches = columns.matches
        unmatched = None if matches is None else matches.unmatched(str(self._table), parent, kept & ~is_reference)
        if later:
            everything = units_of(parent, np.ones(parent.record_count, bool), matches)
            kept &= removal.passing_once_made(columns.reader, everything, recipe, later)
        if not (kept & ~is_reference).any():
            raise ConfigError(f"filter: no example of {parent} passes it.")
        kept = removal.without_orphans(parent, kept)

        columns.reader.summary = _summary(parent, request, int((~kept & ~is_reference).sum()), unmatched)
        columns.reader.remarks = request.notes
        work = self._work(request, recipe, columns, kept, unmatched)
        tasks = work.tasks_for(units_of(parent, kept, matches))
        blocks = tuple((path, block) for path, each in self._files.items() for block in each.blocks)
        tasks[0] = dataclasses.replace(tasks[0], blocks=blocks)
        return JobPlan(
            work, tasks, self._used_config(work), {"asked": self._requested}, self._files, named=set(self._files)
        )

    def _work(
        self, request: Request, recipe: Recipe, columns: Columns, kept: np.ndarray, unmatched: Unmatched | None
    ) -> Derivation:
        parent, store = self._parent, self._config.store or self._parent.manifest.store
        fields = {name: field for name, field in parent.fields.items() if name not in request.dropped} | recipe.fields
        if not fields:
            raise ConfigError("fields: every field is dropped. Keep at least one.")
        same_store = store == parent.manifest.store
        only_adds = (
            same_store and (request.group, request.split) == (GROUP, SPLIT) and fields.keys() >= parent.fields.keys()
        )
        index_values = columns.index_values(recipe) if only_adds and recipe.fields and kept.all() else None
        specs = stored_specs(parent.manifest) | recipe.written()["fields"]
        return Derivation(
            self._job_name(recipe),
            columns.reader,
            recipe,
            self._location,
            store,
            regroup(parent, fields, recipe.fields) if same_store else default_groups(fields),
            fields=fields,
            edits_parts=not only_adds or (bool(recipe.fields) and index_values is None),
            index_values=index_values or {},
            specs=storable({name: specs[name] for name in fields}),
            unmatched=unmatched,
        )

    def _job_name(self, recipe: Recipe) -> str:
        """A killed job's finished tasks are kept only under the same name."""
        parent = [self._parent.fingerprint, [list(part.files) for part in self._parent.manifest.parts]]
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
        if config.filter:
            keys["filter"] = _with_absolute_files(config.filter, folder)
        return storable(keys)


def _with_absolute_files(value: Any, folder: Path) -> Any:
    if not isinstance(value, dict):
        return value
    if set(value) == {"file"} and isinstance(value["file"], str | os.PathLike):
        return {"file": without_secrets(resolve(value["file"], folder))}
    return {key: _with_absolute_files(each, folder) for key, each in value.items()}


def _summary(parent: Snapshot, request: Request, removed: int, unmatched: Unmatched | None) -> dict[str, Any]:
    """What the report says of the derivation."""
    summary: dict[str, Any] = {
        "derived from": str(parent),
        "fields made": ", ".join(request.fields),
        "fields dropped": ", ".join(name for name in request.dropped if name in parent.fields),
        "removed by the filter": removed,
        "ids missing from the table": unmatched and len(unmatched.missing),
        "ids left over in the table": unmatched and len(unmatched.left_over),
    }
    return {key: value for key, value in summary.items() if value}


def _is_same_place(one: Location, other: Location) -> bool:
    if one.folder is None or other.folder is None:
        return str(one) == str(other)
    return other.folder.exists() and one.folder.samefile(other.folder)
