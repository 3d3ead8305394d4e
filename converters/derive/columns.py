"""Finding each column that a derivation reads, in the joined table or in the parent."""

import dataclasses
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa

from converters.derive.join import JoinedTable
from converters.derive.reader import DatasetReader, Supply, units_of
from converters.derive.request import DerivationRequest, joined_name
from converters.derive.stored_columns import GROUP, ID, KEPT_SPLIT, StoredColumns
from converters.fields.chat.spec import ChatSpec
from converters.fields.kinds import field_spec
from converters.fields.single_values import CategorySpec, NumberSpec, StringSpec
from converters.reading.reader import Source, Unit
from converters.reading.rows import SPLIT, Rows
from converters.recipes.recipe import Recipe
from converters.recipes.resolve import resolve_schema
from jaxdata.errors import ConfigError, suggest
from jaxdata.fields import TokenizerInfo
from jaxdata.store.io.location import Location
from jaxdata.store.reading.snapshot import Snapshot


class ColumnFinder:
    """Reads the joined table, and sets up the reader that gives the columns. `kept` marks the records in question."""

    def __init__(
        self,
        source: Source,
        parent: Snapshot,
        request: DerivationRequest,
        table: JoinedTable | None,
        kept: np.ndarray,
    ) -> None:
        self._parent, self._request, self._table, self._kept = parent, request, table, kept
        self._stored = StoredColumns(parent, request.fields, request.splits.redrawn)
        self._specs = {name: field_spec(name, keys) for name, keys in request.fields.items()}
        self._optional: set[str] = set()
        self._own_split = KEPT_SPLIT if isinstance(request.split, dict) else None
        wanted = Recipe(ID, request.group, request.split, self._specs, own_split=self._own_split).columns
        joined = {name: joined_name(name, table, self._stored, list(self._specs)) for name in wanted}
        for name, (key, _) in wanted.items():
            if joined[name] is None and name not in self._stored and not self._may_lack(name):
                known = [*(table.columns if table else ()), *self._stored.names]
                where = f"{parent} has no" if table is None else f"neither {parent} nor {table} has a"
                raise ConfigError(f"{key}: {where} column {name!r}. {suggest(name, known)}")
        self.matches = None if table is None else table.match(parent, {each for each in joined.values() if each})
        self.reader = DatasetReader(source, parent, self._stored)
        self.reader.untyped = self.matches is not None and self.matches.untyped
        supplies = {name: self._supply(name, joined[name]) for name in wanted}
        self.reader.supplies = {name: each for name, each in supplies.items() if each.joined or each.stored}

    @property
    def fields_from_the_table(self) -> set[str]:
        supplies = self.reader.supplies.items()
        return {field for column, supply in supplies if supply.joined for field in self._fields_reading(column)}

    def recipe(self, groups_cross_splits: bool) -> Recipe:
        """The recipe that makes the fields that change, and the groups and splits."""
        request = self._request
        if not request.fields:
            return Recipe(ID, request.group, request.split, {}, groups_cross_splits, own_split=self._own_split)
        fields = {
            name: keys | {"optional": True} if name in self._optional else keys for name, keys in request.fields.items()
        }
        keys = {"id": ID, "group": request.group, "split": request.split, "groups_cross_splits": groups_cross_splits}
        keys |= {"own_split": self._own_split, "raw_text": request.raw_text, "from_dataset": True}
        units = units_of(self._parent, self._kept, self.matches)
        borrowed = self._borrowed_tokenizers()
        # A chat needs the files beside its tokenizer too, so that one is loaded by its name.
        copies = {name: info for name, info in borrowed.items() if not isinstance(self._specs[name], ChatSpec)}
        with tempfile.TemporaryDirectory() as folder:
            for name, info in copies.items():
                Location(folder).copy_in(info.file, self._parent.location, info.file)
                fields[name] = fields[name] | {"tokenizer": f"{folder}/{info.file}"}
            recipe, _ = resolve_schema(keys | {"fields": fields}, self.reader, units)
            for name, info in copies.items():
                _restore_tokenizer(recipe, name, info, Path(folder, info.file).read_bytes())
        for name, info in borrowed.items():
            if (found := recipe.fields[name].tokenizer) is None or found.identity != info.identity:
                raise ConfigError(
                    f"fields.{name}: the tokenizer {info.name} has changed. To use it as it is now, name it."
                )
            if "holds_eos" in self._parent.manifest.conversion.guessed.get(name, ()):
                recipe.guessed[name] = sorted({*recipe.guessed.get(name, ()), "holds_eos"})
        return recipe

    def _borrowed_tokenizers(self) -> dict[str, TokenizerInfo]:
        """The parent's tokenizer, for each field that takes one although the config names none for it."""
        stored = self._parent.fields
        return {
            name: info
            for name, keys in self._request.fields.items()
            if name not in self._request.own_tokenizers
            for origin in (*stored, "text", name)  # the last that fits is taken
            if origin in stored and (info := stored[origin].tokenizer) and info.name == keys.get("tokenizer")
        }

    def index_values(self, recipe: Recipe) -> dict[str, pa.Array] | None:
        """All that the recipe makes, if it is only numbers and categories of the table, and no example is rejected.

        They lie in the index alone, so making them for the whole dataset at once spares reading any shard.
        """
        supplies = {name: each for name, each in self.reader.supplies.items() if name not in (ID, GROUP, SPLIT)}
        replaced = [field for name, field in self._parent.fields.items() if name in recipe.fields]
        in_records = any(field.in_record for field in (*replaced, *recipe.fields.values()))
        if in_records or recipe.calls_functions or any(each.stored for each in supplies.values()):
            return None
        count = self._parent.record_count
        joined = {} if self.matches is None else self.matches.of(np.arange(count))
        columns = {name: joined[str(each.joined)] for name, each in supplies.items()}
        rows = Rows(columns | {ID: pa.repeat("any", count)}, range(count), untyped=self.reader.untyped)
        made, _ = dataclasses.replace(recipe, group=None, split=None).apply(self.reader, Unit("", (), 0), rows)
        return None if rows.rejected else made.columns

    def _supply(self, name: str, joined: str | None) -> Supply:
        if joined is None:
            return Supply(None, self._stored.origin(name) if name in self._stored else None)
        assert self.matches is not None
        if not self.matches.has_gaps(joined, self._kept):
            return Supply(joined, None)
        readers = self._fields_reading(name)
        if not readers:
            label = SPLIT if name == self._request.split else GROUP
            return Supply(joined, self._stored.origin(name if name in self._stored else label))
        if name in self._stored and all(map(self._keeps_stored_values, readers)):
            return Supply(joined, self._stored.origin(name))
        # A table that lacks a row must not cost the example, unless the config says `optional: false`.
        self._optional.update(
            field
            for field in readers
            if field not in self._parent.fields and "optional" not in self._request.fields[field]
        )
        return Supply(joined, None)

    def _keeps_stored_values(self, name: str) -> bool:
        """Where a table has no value, text and single values keep the stored one. Codes may be of another codec."""
        spec = self._specs[name]
        return bool(spec.tokenises or spec.function or isinstance(spec, StringSpec | NumberSpec | CategorySpec))

    def _fields_reading(self, column: str) -> list[str]:
        return [name for name, spec in self._specs.items() if column in spec.reads(name)]

    def _may_lack(self, column: str) -> bool:
        """Whether a field can do without the column even if it is not optional, as with a default."""
        specs = {
            name: self._specs[name].model_copy(update={"optional": False}) for name in self._fields_reading(column)
        }
        return any(spec.reads(name)[column] for name, spec in specs.items())


def _restore_tokenizer(recipe: Recipe, name: str, info: TokenizerInfo, copy: bytes) -> None:
    """Gives a field that was resolved with a tokenizer's copy the name and the end token that the copy lacks."""
    spec, field = recipe.specs[name], recipe.fields[name]
    if getattr(spec, "eos", None) is not None and field.tokenizer is not None:
        info = info.model_copy(update={"eos": field.tokenizer.eos})
    recipe.specs[name] = spec.model_copy(update={"tokenizer": info.name})
    recipe.fields[name] = field.model_copy(update={"tokenizer": info})
    recipe.tokenizers[info.file] = copy
