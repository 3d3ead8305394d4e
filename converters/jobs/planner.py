"""Planning a conversion of source files, given its config and the dataset that the output already holds."""

import dataclasses
import functools
import itertools
import json
import os
from collections.abc import Sequence
from typing import Any

from converters.audio import listening
from converters.config import Config
from converters.jobs import audio_files, sources, tasks
from converters.jobs.changed_config import explain_change
from converters.jobs.plan import ANEW, JobPlan, common_keys, storable
from converters.jobs.reuse import StoredCodes
from converters.jobs.sources import Changes, SourceFile
from converters.jobs.work import Work
from converters.reading.reader import Reader, Unit
from converters.reading.rows import SPLIT
from converters.reading.splits import TRAIN, named_splits
from converters.recipes.recipe import Recipe
from converters.recipes.resolve import requested_keys, resolve_schema
from converters.verification import check_files
from jaxdata.errors import ConfigError, DataError
from jaxdata.store.format.manifest import FORMAT_VERSION, Manifest, StoreName, digest
from jaxdata.store.format.tokenizer import load_tokenizer
from jaxdata.store.io.location import Location


class _Conflict(Exception):
    """The output holds a dataset that this run can neither keep nor extend. Only `overwrite` gets past it."""

    def __init__(self, error: Exception, damaged: bool = False) -> None:
        self.error, self.damaged = error, damaged


@dataclasses.dataclass
class _Earlier:
    """A dataset that was converted before, and what has become of its source files."""

    manifest: Manifest
    files: list[SourceFile]
    named: set[str]
    changes: Changes
    changed_audio: list[str]


class JobPlanner:
    def __init__(self, config: Config, reader: Reader, location: Location) -> None:
        self._config, self._reader, self._location = config, reader, location
        self._named = sources.stat_all(reader.files())
        self.source_bytes = reader.bulk * sum(each.size for each in self._named.values())
        """A first guess, before the source is read."""
        self._store: StoreName = config.store or "array_record"

    def plan(self, previous: Manifest | None) -> JobPlan | None:
        """None if there is nothing to do. Refuses what would lose the dataset that is there."""
        if previous is None:
            return self._afresh()
        self._store = self._config.store or previous.store
        earlier = None
        try:
            earlier = self._examine(previous)
            return self._extend(earlier)
        except _Conflict as conflict:
            if not self._config.overwrite:
                raise conflict.error from None
            plan = self._afresh()
            plan.repairs = conflict.damaged
        if earlier is not None:
            identity = plan.identities["settled"]
            stored = StoredCodes.of(self._location, previous, identity, earlier.changes, earlier.changed_audio)
            plan.work.stored_codes = stored
        return plan

    def keep_listening_samples(self) -> None:
        listening.keep(self._location, self._config, self._reader)

    @functools.cached_property
    def _requested(self) -> dict[str, Any]:
        return requested_keys(self._config, self._reader)

    @functools.cached_property
    def _resolved(self) -> tuple[Sequence[Unit], Recipe, list[str] | None]:
        """All units, their recipe, and notes on what was inferred."""
        units = self._reader.units()
        return units, *resolve_schema(self._requested, self._reader, units)

    def _afresh(self) -> JobPlan:
        units, recipe, notes = self._resolved
        return dataclasses.replace(self._plan(units, recipe, None), notes=notes)

    def _examine(self, previous: Manifest) -> _Earlier:
        overwrite = self._config.overwrite
        if "derived_from" in previous.conversion:
            origin = previous.conversion["derived_from"]["source"]
            again = "Converting it anew would bring back what was removed."
            raise _Conflict(ConfigError(f"{self._location} was derived from the dataset {origin}. {again} {ANEW}"))
        if "identities" not in previous.conversion:
            raise _Conflict(ConfigError(f"{self._location} holds a dataset that no conversion wrote. {ANEW}"))
        try:
            if self._location.folder is not None or overwrite:
                check_files(self._location, previous, deep=overwrite)
            files, named = sources.load(self._location, previous)
            for key in audio_files.tables_of(previous):
                sources.read_list(self._location, key)
        except DataError as error:
            remedy = "To convert anew, set `overwrite: true` (--overwrite)."
            raise _Conflict(DataError(f"{error} {remedy}"), damaged=True) from None
        others = [each.path for each in files if each.path not in named and sources.exists(each.path)]
        changes = sources.compare(files, sources.stat_all(others) | self._named)
        audio = audio_files.compare(self._location, audio_files.tables_of(previous), changes.moved)
        return _Earlier(previous, files, named, changes, audio.changed)

    def _extend(self, earlier: _Earlier) -> JobPlan | None:
        config, previous = self._config, earlier.manifest
        self._check_sources(earlier)
        if not self._named and not config.append:
            if config.overwrite:
                raise _Conflict(ConfigError(ANEW))
            return self._afresh()  # only its rows can tell whether an iterable has changed
        fields = self._check_config(earlier)
        if self._named and not earlier.changes.new:
            return None
        if config.overwrite:
            raise _Conflict(ConfigError(ANEW))
        units = self._new_units(earlier)
        if not units:
            return None
        keys = previous.conversion["config"] | {"guessed": previous.conversion["guessed"], "fields": fields}
        if self._requested["split"] == SPLIT:
            keys["split"] = SPLIT
        recipe, _ = resolve_schema(keys, self._reader, units)
        self._refuse_another_recipe(earlier, recipe)
        return self._plan(units, recipe, earlier)

    def _check_sources(self, earlier: _Earlier) -> None:
        """Refuses source files that have changed, and without `append` those that are no longer named."""

        def conflict(paths: list[str], fate: str) -> _Conflict:
            more = f" (and {len(paths) - 1} more)" if len(paths) > 1 else ""
            return _Conflict(DataError(f"{self._location} was converted from {paths[0]}{more}, which {fate} {ANEW}"))

        if changed := earlier.changes.changed + earlier.changed_audio:
            raise conflict(changed, "has changed.")
        if self._named and not self._config.append:
            if gone := [each.path for each in earlier.changes.gone if each.path in earlier.named]:
                adding = "To add the new source to it, set `append: true` (--append)."
                raise conflict(gone, f"is no longer in `source`. {adding}")
            if not earlier.files:
                raise _Conflict(DataError(f"{self._location} holds a dataset from another source. {ANEW}"))

    def _new_units(self, earlier: _Earlier) -> list[Unit]:
        """What an append adds. A file that was only renamed adds nothing, and a copy of a converted one is refused."""
        changes = earlier.changes
        units = self._reader.new_units(changes.same)
        # A file that is one example among many, such as a short text, may well equal another.
        shards = {unit.files[0] for unit in units if len(unit.files) == 1}
        suspects = [self._named[path] for path in changes.new if path in shards]
        repeated = sources.originals(suspects, earlier.files)
        for path, original in repeated.items():
            if original not in changes.gone:
                raise DataError(
                    f"{path} holds the same bytes as {original.path}, which is in {self._location} already. "
                    "Its examples would come twice in each epoch, so take it out of `source`."
                )
            changes.gone.remove(original)
            changes.keep(self._named[path], original)
        # Default ids begin with a unit's name, which for an iterable is always the same.
        turn = len(earlier.manifest.history) + 1
        return [
            unit if unit.files else dataclasses.replace(unit, name=f"{unit.name}-{turn}")
            for unit in (self._reader.new_units(changes.same) if repeated else units)
        ]

    def _check_config(self, earlier: _Earlier) -> dict[str, Any]:
        """Refuses a config that would give other examples. Returns the fields as they were resolved.

        An unchanged config is resolved again only if it names local files, whose contents may have changed.
        """
        previous = earlier.manifest
        fields = previous.conversion["config"]["fields"]
        tokenizers = {field.tokenizer for field in previous.fields.values() if field.tokenizer}
        local = {each for each in tokenizers if os.path.isabs(each.name)}
        if (
            previous.conversion["identities"]["asked"] == self._requested_digest()
            and all(load_tokenizer(each.name)[1].identity == each.identity for each in local)
            and not any(
                spec["kind"] == "chat" or os.path.isabs(spec.get("codec", "")) for spec in fields.values() if spec
            )
        ):
            return fields
        _, recipe, _ = self._resolved
        self._refuse_another_recipe(earlier, recipe)
        return recipe.written()["fields"]

    def _refuse_another_recipe(self, earlier: _Earlier, recipe: Recipe) -> None:
        identity = self._identity(recipe)
        split_before = earlier.manifest.conversion["identities"]["settled"]["split"]
        if self._gives_the_same_splits(split_before, identity["split"], earlier):
            identity["split"] = split_before
        if change := explain_change(earlier.manifest, identity, recipe):
            raise _Conflict(ConfigError(f"{self._location} was converted with another config: {change} {ANEW}"))

    def _gives_the_same_splits(self, before: Any, now: Any, earlier: _Earlier) -> bool:
        """Splits come from the files' names only where one names a held-out split, which an append can change."""
        if "split" in self._config.model_fields_set:
            return False
        if (before, now) != (None, SPLIT):
            return (before, now) == (SPLIT, None)
        folders = [os.path.dirname(path).split("/") for path in self._named]
        depth = sum(1 for _ in itertools.takewhile(lambda names: len(set(names)) == 1, zip(*folders, strict=False)))
        named = named_splits({path: path.split("/", depth)[-1] for path in self._named})
        held_out = {path for path, split in named.items() if split != TRAIN}
        return bool(held_out) and held_out.isdisjoint(earlier.changes.same)

    def _storage(self) -> dict[str, Any]:
        turns = {} if self._config.turns is None else {"turns": self._config.turns}
        return {"format and options": self._reader.identity(), "store": self._store} | turns

    def _requested_digest(self) -> str:
        return digest(_as_json([self._requested, list(self._requested["fields"]), self._storage()]))

    def _identity(self, recipe: Recipe) -> dict[str, Any]:
        return _as_json(self._storage() | recipe.identity())

    def _plan(self, units: Sequence[Unit], recipe: Recipe, earlier: _Earlier | None) -> JobPlan:
        """With `earlier`, it appends to that dataset."""
        recipe.texts  # noqa: B018  (a fault in a text field's keys is found before anything is written)
        base = earlier.manifest if earlier else None
        changes = earlier.changes if earlier else Changes()
        others = (file for unit in units for file in unit.files if file not in self._named)
        present = self._named | sources.stat_all(others)
        new = {path: each for path, each in present.items() if path not in changes.same}
        gone = [each for each in changes.gone if each.path not in new]
        identity = self._identity(recipe)
        name = digest([FORMAT_VERSION, identity, recipe.guessed, base and base.fingerprint])[:16]
        work = Work(name, self._reader, recipe, self._location, self._store, base.column_groups if base else None)
        config = common_keys(self._config, work) | recipe.written()
        config["fields"] |= {name: None for name, spec in self._config.fields.items() if spec is None}
        return JobPlan(
            work,
            tasks.tasks_for(self._portions(units, recipe), present, new),
            storable(config),
            {"asked": self._requested_digest(), "settled": identity},
            new_files=new,
            kept_files=[*gone, *changes.same.values()],
            named={each.path for each in gone if earlier and each.path in earlier.named} | set(self._named),
            base=base,
        )

    def _portions(self, units: Sequence[Unit], recipe: Recipe) -> list[tasks.Portion]:
        if recipe.encodes_audio:
            return tasks.large_ones_cut(units, with_codec=any(spec.codec for spec in recipe.specs.values()))
        return tasks.small_ones_together(units) if self._reader.sized else tasks.one_each(units)


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))
