"""Settles a config into a recipe: the format's defaults, and then a sample of the rows, decide what it leaves open."""

import difflib
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tokenizers.models import Unigram

from converters.audio.fields import AudioFields
from converters.fields import functions
from converters.fields.kinds import field_spec, spec_class
from converters.fields.late_columns import LateColumn
from converters.fields.plain_arrays import length_column
from converters.fields.spec import FieldSpec, Keys
from converters.fields.tokens import INPUT_IDS
from converters.reading import roles
from converters.reading.reader import Reader, Unit
from converters.reading.rows import Rows
from converters.reading.splits import TRAIN, split_of_folders
from converters.recipes.infer import split_column
from converters.recipes.recipe import Recipe
from converters.recipes.request import is_from_audio, with_audio, with_inferred
from converters.recipes.sample import Sample, batches_of, first_batches, first_file, require_readable_row, require_rows
from jaxdata.errors import ConfigError, suggest
from jaxdata.fields import Field
from jaxdata.store.format.tokenizer import LoadedTokenizer, load_tokenizer

_GLANCE_ROWS = 256
"""Enough for shapes, where the fields are named and all their columns show."""
_FUNCTION_ROWS = 4
"""A function may be slow, so it gets only so many rows at a time to show the shape of its results."""


def resolve_schema(keys: Mapping[str, Any], reader: Reader, units: Sequence[Unit]) -> tuple[Recipe, list[str] | None]:
    """The recipe and, if its fields were inferred, notes on that.

    `keys` come from `requested_keys`. For an append they are the dataset's own, with what was `guessed` then.
    """
    resolver = _Resolver(reader, units, appending="guessed" in keys)
    notes = None
    if isinstance(keys.get("infer"), list):
        keys, notes = with_inferred(keys, resolver.sample())
    elif not resolver.appending and (keys.get("codec") or any(map(_lacks_audio_column, keys["fields"].values()))):
        keys = dict(keys) | {"fields": with_audio(keys, resolver.sample())}
    return resolver.recipe(keys), notes


class _Resolver:
    def __init__(self, reader: Reader, units: Sequence[Unit], appending: bool) -> None:
        self._reader, self._units, self.appending = reader, units, appending
        self.sample = functools.cache(lambda: Sample(reader, units))
        self._load = functools.cache(load_tokenizer)

    def recipe(self, keys: Mapping[str, Any]) -> Recipe:
        specs = self._specs(keys)
        split, own_split = self._splits(keys, Recipe(None, None, None, specs).columns)
        recipe = Recipe(
            keys["id"],
            keys["group"],
            split,
            specs,
            groups_cross_splits=bool(keys.get("groups_cross_splits")),
            turns=self._reader.turns,
            own_split=own_split,
            raw_text=keys.get("raw_text", True),
            guessed=dict(keys.get("guessed", {})),
        )
        if not self.appending:
            _refuse_idle_keys(keys, recipe)
        batches = batches_of(self._reader, self._units, recipe.columns)
        first = self._first_rows(recipe, batches)
        if first and not keys.get("from_dataset"):
            recipe.late_columns = self._late_columns(recipe, bool(keys.get("only_train")))
            recipe.asks_for_late_columns = self._reads_plain_rows
        self._settle_sample_rates(recipe, first)
        self._settle_shapes(recipe, first, batches)
        for name, spec in recipe.specs.items():
            if not self.appending and not spec.function:
                _add_guesses(recipe, name, spec.keys_from_rows(name, first, self._tokenizer(spec)))
        for name in recipe.specs:
            self._describe(recipe, name)
        _check_per(recipe)
        return recipe

    def _splits(self, keys: Mapping[str, Any], columns: Iterable[str]) -> tuple[Any, str | None]:
        """The recipe's `split` and `own_split`. Held-out rows stay held out, unless the user names other splits."""
        split = keys["split"]
        if isinstance(split, str) or "own_split" in keys or keys.get("only_train") or (self.appending and not split):
            return split, keys.get("own_split")
        own = self._reader.defaults().get("split") or self._split_column(columns)
        return (split, own) if split else (own, None)

    @property
    def _reads_plain_rows(self) -> bool:
        """A corpus names its fields and splits itself, and a user's own reader may fail on a column that it lacks."""
        return type(self._reader).__module__.startswith("converters.") and not self._reader.defaults().get("fields")

    def _late_columns(self, recipe: Recipe, only_train: bool) -> list[LateColumn]:
        """The columns that later rows must not use, since the recipe would pass them over."""
        specs = {name: spec for name, spec in recipe.specs.items() if not spec.function}
        late = [each for name, spec in specs.items() for each in spec.late_columns(name, self.sample)]
        late = [each for each in late if each.name not in recipe.columns]
        if not (recipe.own_split or isinstance(recipe.split, str) or only_train):
            remedy = "Put the held-out rows into a file with their split's name. `split: null` puts all rows in train."
            late += [LateColumn(column, _names_held_out_split, remedy) for column in ("split", "Split")]
        return late

    def _split_column(self, columns: Iterable[str]) -> str | None:
        """A column `split` with the usual names of splits, which counts even where the config names its fields."""
        if not self._reads_plain_rows:
            return None
        wanted = (*roles.SPLIT, "Split", "json.split")
        first = first_batches(batches_of(self._reader, self._units, [*wanted, *columns]), _GLANCE_ROWS)
        has_column = any(rows.find(column) is not None for rows in first for column in wanted)
        column = split_column(self.sample()) if has_column else None
        return column if column and split_of_folders(self.sample().values(column)) else None

    def _specs(self, keys: Mapping[str, Any]) -> dict[str, FieldSpec]:
        fields = {name: field for name, field in keys["fields"].items() if field is not None}
        if not fields:
            raise ConfigError("fields: name at least one field, or leave `infer` out to have them inferred.")
        takers = _takers_of_tokenizer(fields) if keys.get("tokenizer") and not self.appending else []
        specs = {}
        for name, given in fields.items():
            implied = {"tokenizer": keys["tokenizer"]} if name in takers else {}
            if spec_class(given.get("kind")).holds_frames and not is_from_audio(given):
                implied = self._reader.frame_keys(column) if isinstance(column := given.get("from", name), str) else {}
            specs[name] = field_spec(name, implied | given)
        if self.appending:
            return specs
        taken = {column for name, spec in specs.items() for column in spec.columns(name)}
        specs = {
            name: spec.model_copy(update=spec.columns_beside(name, self.sample, taken)) for name, spec in specs.items()
        }
        return specs if keys.get("from_dataset") else self._with_companions(specs)

    def _with_companions(self, specs: dict[str, FieldSpec]) -> dict[str, FieldSpec]:
        """Adds the fields that others bring along, unless the config lists them or the first of a pair has them."""
        for name, spec in list(specs.items()):
            batches = batches_of(self._reader, self._units, spec.reads(name))
            specs[name], companions = spec.with_companions(name, batches)
            offered = {column for each, other in specs.items() for column in other.offered_columns(each)}
            for companion, keys in companions.items():
                if specs.setdefault(companion, field_spec(companion, keys)).from_ not in offered:
                    raise ConfigError(
                        f"fields.{companion}: the clips of {name} take this name. Give the field another."
                    )
        return specs

    def _first_rows(self, recipe: Recipe, batches: Iterator[Rows]) -> list[Rows]:
        """Checks that they have the columns which the recipe reads."""
        first = first_batches(batches, _GLANCE_ROWS)
        if not self.appending:
            require_rows(first)
        if _missing(recipe, first):
            first += first_batches(batches)
        if first and (missing := _missing(recipe, first)):
            require_readable_row(first, first_file(self._units))
            _refuse_missing(recipe, missing, self.sample())
        return first

    def _settle_sample_rates(self, recipe: Recipe, first: list[Rows]) -> None:
        """A field that takes audio and states no rate gets that of its first clip.

        A function gets a clip at the rate at which a field stores it, as it would from the dataset.
        """
        for name, spec in recipe.specs.items():
            if spec.function and (rate := functions.first_rate(name, spec, first)):
                stored = (
                    each.sample_rate
                    for key, each in recipe.specs.items()
                    if each.from_audio and each.columns(key)[0] in spec.columns(name)
                )
                _add_guesses(recipe, name, {"sample_rate": next(filter(None, stored), rate)})
            elif spec.from_audio and spec.sample_rate is None and "sample_rate" not in spec.idle_keys():
                _add_guesses(recipe, name, {"sample_rate": AudioFields({name: spec}).first_rate(name, first)})

    def _settle_shapes(self, recipe: Recipe, first: list[Rows], later: Iterator[Rows]) -> None:
        """Reads on until the rows tell every key that the specs leave open."""
        shapes = {name: found for name, spec in recipe.specs.items() if (found := spec.plain.shapes(name))}
        offered = {name for name, spec in recipe.specs.items() if spec.offers_results(name)}
        calls = any(
            recipe.specs[name].function or offered.intersection(recipe.specs[name].columns(name)) for name in shapes
        )
        batches: Iterator[Rows] = itertools.chain(first, later)
        if calls:
            starts = ((rows, start) for rows in batches for start in range(0, len(rows), _FUNCTION_ROWS))
            batches = (rows.slice(start, start + _FUNCTION_ROWS) for rows, start in starts)
        for number, rows in enumerate(batches if shapes else (), 1):
            for name in recipe.specs:
                own, rows = recipe.with_results(name, rows) if calls else (rows, rows)
                if name in shapes:
                    shapes[name].add(own)
            if number >= len(first) and all(each.keys() for each in shapes.values()):
                break
        for name, each in shapes.items():
            _add_guesses(recipe, name, each.keys(last=True))

    def _tokenizer(self, spec: FieldSpec) -> LoadedTokenizer | None:
        name = getattr(spec, "tokenizer", None) if spec.takes_tokenizer else None
        return self._load(name) if name else None

    def _describe(self, recipe: Recipe, name: str) -> None:
        """Gives the recipe the field as it is stored, and what its maker needs."""
        spec = recipe.specs[name].plain
        if loaded := self._tokenizer(spec):
            recipe.tokenizers[loaded.info.file] = loaded.json
            # Unigram's scores may come back from JSON with another last digit, and all workers must tokenise alike.
            if not isinstance(loaded.tokenizer.model, Unigram):
                recipe.loaded[loaded.info.file] = loaded.tokenizer
        keys = {"kind": spec.kind, "optional": spec.optional} | spec.describe(name, loaded)
        recipe.fields[name] = Field(**keys | (recipe.audio.field_keys(name) if spec.from_audio else {})).with_defaults()
        if (settings := spec.settings(name, loaded)) is not None:
            recipe.settings[name] = settings


def _names_held_out_split(cell: Any) -> bool:
    return isinstance(cell, str) and split_of_folders([cell]) not in (None, TRAIN)


def _add_guesses(recipe: Recipe, name: str, keys: Keys) -> None:
    """Gives a field the keys that a sample told, where the user has not set them."""
    spec = recipe.specs[name]
    if found := {key: value for key, value in keys.items() if value is not None and not getattr(spec, key)}:
        recipe.specs[name] = spec.model_copy(update=found)
        recipe.guessed[name] = sorted({*recipe.guessed.get(name, ()), *found})


def _lacks_audio_column(field: Keys | None) -> bool:
    return field is not None and is_from_audio(field) and "from" not in field


def _takers_of_tokenizer(fields: Mapping[str, Keys]) -> list[str]:
    """The fields that get the config's own `tokenizer`. Among several lists of ids, only that of the text does."""
    classes = {name: spec_class(keys.get("kind")) for name, keys in fields.items()}
    candidates = [name for name, spec in classes.items() if spec.takes_tokenizer]
    return [
        name
        for name in candidates
        if classes[name].tokenises
        or len(candidates) == 1
        or name in ("text", INPUT_IDS)
        or fields[name].get("from") == INPUT_IDS
    ]


def _refuse_idle_keys(keys: Mapping[str, Any], recipe: Recipe) -> None:
    """Refuses what the config sets, and what can have no effect."""
    specs = recipe.specs
    idle = {
        f"fields.{name}.{key}": why
        for name, spec in specs.items()
        for key, why in spec.idle_keys().items()
        if key in spec.written()
    }
    for key, usual_field in (("tokenizer", "text"), ("codec", "codes")):
        is_taken = any(spec.written().get(key) == keys.get(key) for spec in specs.values())
        is_dropped = keys["fields"].get(usual_field, {}) is None  # the user has said that it is not needed
        if keys.get(key) and not is_taken and not is_dropped:
            idle[key] = f"no field takes it, or each names its own. Set fields.{usual_field}.{key} in its place"
    if recipe.groups_cross_splits and recipe.group is None and not keys.get("from_dataset"):
        idle["groups_cross_splits"] = "there is no `group`"
    if not recipe.raw_text and not any(spec.tokenises for spec in specs.values()) and not keys.get("from_dataset"):
        idle["raw_text"] = "no field is tokenised here"
    for key, why in idle.items():
        raise ConfigError(f"{key} has no effect, since {why}.")


def _check_per(recipe: Recipe) -> None:
    """A field that is not among the recipe's is one of the dataset that is the source, which has checked it."""
    for name, field in recipe.fields.items():
        other = recipe.fields.get(field.per or "")
        if other is not None and not (other.holds_tokens or other.holds_frames):
            raise ConfigError(
                f"fields.{name}.per: expected a field of tokens or frames, and {field.per} is a {other.kind}."
            )


def _missing(recipe: Recipe, batches: list[Rows]) -> list[str]:
    return [column for column in recipe.columns if all(rows.find(column) is None for rows in batches)]


def _refuse_missing(recipe: Recipe, missing: list[str], sample: Sample) -> None:
    """Refuses a column that the first rows lack, unless it may be absent and resembles no other."""
    unused = [name.casefold() for name in sample.columns if name not in recipe.columns]
    for column in missing:
        key, optional = recipe.columns[column]
        if column.startswith(length_column("")):
            per = column.removeprefix(length_column(""))
            raise ConfigError(f"{key}.per: there is no field {per!r}. {suggest(per, recipe.specs)}")
        if not optional or difflib.get_close_matches(column.casefold(), unused, cutoff=0.85):
            known = suggest(column, sample.columns)
            raise ConfigError(f"{key}: the first rows of {sample.where} have no column {column!r}. {known}")
