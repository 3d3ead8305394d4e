"""Source files as the origin of a job: which of them are new, and whether they or the config have changed."""

import dataclasses
import functools
import itertools
import json
import os
from collections.abc import Sequence
from typing import Any

from converters.config import Config
from converters.derive.reuse import Reconversion, StoredCodes, unchanged_codes
from converters.fields.chat.spec import ChatSpec
from converters.fields.kinds import spec_class
from converters.fields.spec import Keys
from converters.jobs import audio_files, listening, sources, tasks
from converters.jobs.plan import JobPlan, common_keys, storable
from converters.jobs.sources import Changes, SourceList
from converters.jobs.work import Work
from converters.planning.changed_config import explain_change
from converters.planning.origin import ConflictError, Origin
from converters.reading.reader import Reader, Unit
from converters.reading.rows import SPLIT
from converters.reading.splits import TRAIN, named_splits
from converters.recipes.recipe import Recipe
from converters.recipes.request import requested_keys
from converters.recipes.resolve import resolve_schema
from jaxdata.checksums import digest
from jaxdata.errors import ConfigError, DataError
from jaxdata.plugins import is_plugin
from jaxdata.store.format.manifest import FORMAT_VERSION, Manifest, StoreName
from jaxdata.store.format.notes import ConversionNotes, Identities
from jaxdata.store.format.tokenizer import load_tokenizer
from jaxdata.store.io.location import Location


@dataclasses.dataclass
class _Earlier:
    """A dataset that was converted before, and what has become of its source files."""

    manifest: Manifest
    notes: ConversionNotes
    identities: Identities
    sources: SourceList
    changes: Changes
    audio: audio_files.AudioChanges


class SourceFiles(Origin):
    """Plans tasks for the units of a reader. A Python iterable counts as a source without files."""

    def __init__(self, config: Config, reader: Reader, location: Location) -> None:
        self._config, self._reader, self._location = config, reader, location
        self._named = sources.stat_all(reader.files())
        self.source_bytes = reader.bulk * sum(each.size for each in self._named.values())
        self._store: StoreName = config.store or "array_record"
        self._earlier: _Earlier | None = None

    def create(self) -> JobPlan:
        units, recipe, notes = self._resolved
        return dataclasses.replace(self._plan(units, recipe, None), notes=notes)

    def extend(self, previous: Manifest) -> JobPlan | None:
        config, self._store = self._config, self._config.store or previous.store
        self._earlier = None
        earlier = self._earlier = self._examine(previous)
        self._check_sources(earlier)
        if not self._named and not config.append:
            self._leave_to_an_overwrite()
            return self.create()  # only its rows can tell whether an iterable has changed
        fields = self._check_config(earlier)
        if self._named and not earlier.changes.new:
            return None
        self._leave_to_an_overwrite()
        units = self._new_units(earlier)
        if not units:
            return None
        return self._plan(units, self._stored_recipe(earlier, fields, units), earlier)

    def replace(self, previous: Manifest) -> JobPlan:
        plan, earlier = self.create(), self._earlier
        if earlier is None:
            return plan
        before, changes = earlier.identities.settled, earlier.changes
        fields = unchanged_codes(before, plan.identities.settled)
        paths = {path: changes.moved.get(path, path) for path in changes.same}
        if fields and paths:
            changed_audio = frozenset(earlier.audio.changed + earlier.audio.gone)
            stored = StoredCodes(self._location, previous.fingerprint, fields, before["id"], paths, changed_audio)
            work = plan.work
            plan.work = Reconversion(work.name, work.reader, work.recipe, work.location, work.store, stored=stored)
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

    def _leave_to_an_overwrite(self) -> None:
        """With `overwrite`, the dataset becomes what a first conversion would give, which an append does not."""
        if self._config.overwrite:
            raise ConflictError(ConfigError(f"{self._location} lacks some of the source's rows."))

    def _examine(self, previous: Manifest) -> _Earlier:
        notes = previous.conversion
        if notes.derived_from is not None:
            if notes.original is None or not self._config.append:
                derived = f"{self._location} was derived from the dataset {notes.derived_from.source}."
                adding = " To add new source files to it, set `append: true` (--append)." if notes.original else ""
                raise ConflictError(
                    ConfigError(f"{derived} Converting it anew would bring back what was removed.{adding}")
                )
            counts = {
                key: getattr(notes, key) for key in ("written", "references", "reasons", "ledger", "later_ledgers")
            }
            notes = notes.original.model_copy(update=counts)
            previous = previous.model_copy(update={"conversion": notes})
        if notes.identities is None:
            raise ConflictError(ConfigError(f"{self._location} holds a dataset that no conversion wrote."))
        listed = sources.load(self._location, notes.sources)
        others = [each.path for each in listed.files if each.path not in listed.named and sources.exists(each.path)]
        changes = sources.compare(listed.files, sources.stat_all(others) | self._named)
        audio = audio_files.compare(self._location, listed.audio_tables, changes.moved)
        return _Earlier(previous, notes, notes.identities, listed, changes, audio)

    def _check_sources(self, earlier: _Earlier) -> None:
        """Refuses source files that have changed, and without `append` those that are no longer named."""

        def made_from(paths: list[str], fate: str) -> str:
            more = f" (and {len(paths) - 1} more)" if len(paths) > 1 else ""
            return f"{self._location} was converted from {paths[0]}{more}, which {fate}"

        if changed := earlier.changes.changed + earlier.audio.changed:
            raise ConflictError(DataError(made_from(changed, "has changed.")))
        if self._config.append:
            return
        if self._named and not earlier.sources.files:
            raise ConflictError(DataError(f"{self._location} holds a dataset from another source."))
        gone = [each.path for each in earlier.changes.gone]
        if self._named and (unnamed := [path for path in gone if path in earlier.sources.named]):
            adding = "To add the new source to it, set `append: true` (--append)."
            raise ConflictError(DataError(made_from(unnamed, f"is no longer in `source`. {adding}")))
        # Many delete their audio once it is encoded, so only an overwrite takes that for a removal.
        if deleted := gone + earlier.audio.gone:
            if self._config.overwrite:
                raise ConflictError(DataError(made_from(deleted, "has been deleted.")))
            self.warnings = (made_from(deleted, "has been deleted. Its examples stay until an overwrite."),)

    def _new_units(self, earlier: _Earlier) -> list[Unit]:
        """What an append adds. A file that was only renamed adds nothing, and a copy of a converted one is refused."""
        changes = earlier.changes
        units = self._reader.new_units(changes.same)
        # A file that is one example among many, such as a short text, may well equal another.
        shards = {unit.files[0] for unit in units if len(unit.files) == 1}
        suspects = [self._named[path] for path in changes.new if path in shards and self._reader.holds_rows(path)]
        repeated = sources.originals(suspects, earlier.sources.files)
        for path, original in repeated.items():
            if original not in changes.gone:
                raise DataError(
                    f"{path} holds the same bytes as {original.path}, which is in {self._location} already. "
                    "Its examples would come twice in each epoch, so take it out of `source`."
                )
            changes.gone.remove(original)
            changes.keep(self._named[path], original)
        # Default ids begin with a unit's name, which is the same for every iterable, and often in every folder.
        # After a removal a file keeps its name, so that an edited copy of it cannot bring examples back under new ids.
        number = len(earlier.manifest.history) + 1
        known = [each.path for each in earlier.sources.files if self._config.append and not earlier.manifest.ancestors]
        taken = {path.split("/", cut)[-1] for path in known for cut in range(1, path.count("/") + 1)}
        return [
            dataclasses.replace(unit, name=f"{unit.name}-{number}") if unit.name in taken or not unit.files else unit
            for unit in (self._reader.new_units(changes.same) if repeated else units)
        ]

    def _stored_recipe(self, earlier: _Earlier, fields: dict[str, Any], units: Sequence[Unit]) -> Recipe:
        """The dataset's own recipe for these units, with nothing inferred anew. Refuses one that has changed."""
        keys = earlier.notes.config | {"guessed": earlier.notes.guessed, "fields": fields}
        keys["only_train"] = self._requested.get("only_train")
        if self._requested["split"] == SPLIT:
            keys["split"] = SPLIT
        recipe, _ = resolve_schema(keys, self._reader, units)
        self._refuse_another_recipe(earlier, recipe)
        return recipe

    def _check_config(self, earlier: _Earlier) -> dict[str, Any]:
        """Refuses a config that would give other examples. Returns the fields as they were resolved.

        An unchanged config is resolved again only if it names local files, whose contents may have changed.
        """
        previous = earlier.manifest
        fields = earlier.notes.config["fields"]
        tokenizers = {field.tokenizer for field in previous.fields.values() if field.tokenizer}
        local = {each for each in tokenizers if os.path.isabs(each.name)}
        if (
            earlier.identities.asked == self._requested_digest()
            and all(load_tokenizer(each.name)[1].identity == each.identity for each in local)
            and not any(map(self._must_be_resolved_again, filter(None, fields.values())))
        ):
            if any(spec_class(keys["kind"]) is ChatSpec for keys in fields.values() if keys):
                self._stored_recipe(earlier, fields, ())  # a chat's template may have been edited
            return fields
        _, recipe, _ = self._resolved
        self._refuse_another_recipe(earlier, recipe)
        return recipe.written()["fields"]

    def _must_be_resolved_again(self, keys: Keys) -> bool:
        """Whether a stored field rests on files that may have been edited, or on code that the config does not name."""
        codec = keys.get("codec", "")
        named = {each.get("codec") for each in (self._requested, *self._requested["fields"].values()) if each}
        names_code = is_plugin(keys["kind"]) or "function" in keys or (is_plugin(codec) and codec not in named)
        return names_code or os.path.isabs(codec)

    def _refuse_another_recipe(self, earlier: _Earlier, recipe: Recipe) -> None:
        identity = self._identity(recipe)
        split_before = earlier.identities.settled["split"]
        if self._gives_the_same_splits(split_before, identity["split"], earlier):
            identity["split"] = split_before
        if change := explain_change(earlier.identities.settled, earlier.notes.config, identity, recipe):
            raise ConflictError(ConfigError(f"{self._location} was converted with another config: {change}"))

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
        recipe.prepare()
        base = earlier.manifest if earlier else None
        changes = earlier.changes if earlier else Changes()
        others = (file for unit in units for file in unit.files if file not in self._named)
        present = self._named | sources.stat_all(others)
        new = {path: each for path, each in present.items() if path not in changes.same}
        gone = [each for each in changes.gone if each.path not in new]
        before = earlier.sources if earlier else SourceList()
        named = {each.path for each in gone if each.path in before.named} | set(self._named)
        identity = self._identity(recipe)
        name = digest([FORMAT_VERSION, identity, recipe.guessed, base and base.fingerprint])[:16]
        work = Work(name, self._reader, recipe, self._location, self._store, base.column_groups if base else None)
        config = common_keys(self._config, work) | recipe.written()
        config["fields"] |= {name: None for name, spec in self._config.fields.items() if spec is None}
        return JobPlan(
            work,
            tasks.tasks_for(self._task_inputs(units, recipe), present, new),
            storable(config),
            Identities(asked=self._requested_digest(), settled=identity),
            new_files=new,
            kept=SourceList([*gone, *changes.same.values()], named, before.audio_tables),
            base=base,
        )

    def _task_inputs(self, units: Sequence[Unit], recipe: Recipe) -> list[tasks.TaskInput]:
        has_model = recipe.calls_functions or any(recipe.fields[name].holds_frames for name in recipe.audio.specs)
        if has_model or recipe.encodes_audio:
            return tasks.large_ones_cut(units, with_model=has_model)
        return tasks.small_ones_together(units) if self._reader.sized else tasks.one_each(units)


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))
