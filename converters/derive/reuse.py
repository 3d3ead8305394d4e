"""An overwrite derives from the dataset that it replaces, so that no clip is encoded twice.

The source's rows are joined to that dataset by id. Fields that were made from audio in the same way are taken from
it, and all others are made from the rows.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from converters.audio.levels import Levels
from converters.auditing.levels import read_levels, with_levels
from converters.jobs import ledger
from converters.jobs.work import Batches, Work
from converters.reading.reader import Unit
from converters.reading.rows import Rows, cells
from converters.recipes.recipe import Recipe, valid_utf8
from converters.recipes.request import is_from_audio
from jaxdata.fields.ragged import hash_texts, offsets
from jaxdata.store.format.examples import ExampleColumns
from jaxdata.store.io.location import Location
from jaxdata.store.reading.snapshot import Snapshot

_ROW_KEYS = ("format and options", "turns")
"""The keys of a conversion's identity that decide what a source row is."""
_WITHOUT_EFFECT = ("optional", "codec_name")
"""The keys of a field that change none of its values."""


def unchanged_codes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """Compares two identities, and gives for each field made from audio now the earlier one that was made alike."""
    if any(before.get(key) != now.get(key) for key in _ROW_KEYS):
        return {}

    def definitions(identity: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        encoded = {name: spec for name, spec in identity["fields"].items() if is_from_audio(spec)}
        return {name: {key: spec[key] for key in spec if key not in _WITHOUT_EFFECT} for name, spec in encoded.items()}

    earlier = definitions(before)
    return {name: old for name, spec in definitions(now).items() for old in earlier if earlier[old] == spec}


@dataclasses.dataclass
class StoredCodes:
    """The codes, latents and audio of a dataset, found by the source rows that they were made from.

    A row is known by the id that it had in that dataset. It is looked up only if its files are as they were.
    """

    location: Location
    fingerprint: str
    fields: dict[str, str]
    """The stored field for each field that is to be made."""
    id_column: str | None
    """The column that the dataset took its ids from."""
    earlier_paths: dict[str, str]
    """For each unchanged source file, the path that it had then."""
    changed_audio: frozenset[str]
    """The audio files that have been changed or deleted since."""

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def values(self, records: np.ndarray) -> dict[str, list[np.ndarray | None]]:
        """For each field, the stored array of each record, or None where the record is -1."""
        return {name: self._read(stored, records) for name, stored in self.fields.items()}

    def levels(self, records: np.ndarray) -> dict[str, list[Levels | None]]:
        """Like `values`, for what was measured of the audio."""
        numbers = np.searchsorted(self._shard_starts, records, side="right") - 1
        places = list(zip(numbers.tolist(), (records - self._shard_starts[numbers]).tolist(), strict=True))
        return {
            name: [None if number < 0 else self._levels_in(number, stored)[row] for number, row in places]
            for name, stored in self.fields.items()
        }

    def records_of(self, recipe: Recipe, unit: Unit, rows: Rows) -> np.ndarray:
        """Each row's record, or -1 where it has to be encoded."""
        if not unit.files or any(path not in self.earlier_paths for path in unit.files):
            return np.full(len(rows), -1)
        # On a copy of the rows, so that one without an old id is not rejected for that.
        ids = dataclasses.replace(recipe, id=self.id_column).ids(unit, rows.slice(0, len(rows)))
        hashes = hash_texts(ids)
        records = self._snapshot.find(hashes)
        # A rejected row may have had the id of a stored one.
        records[np.isin(hashes, self._rejected_ids)] = -1
        if self.id_column is None:
            # Default ids begin with a file's name below the sources' common folder, which may be another one now.
            own = {valid_utf8(self.earlier_paths[path]) for path in unit.files}
            shards = np.searchsorted(self._shard_starts[1:], records, side="right")
            records[[self._snapshot.manifest.shards[shard].source not in own for shard in shards]] = -1
        if not self.changed_audio.isdisjoint(recipe.audio_files(rows)):
            named = (recipe.audio_files(rows.slice(row, row + 1)) for row in range(len(rows)))
            records[[not self.changed_audio.isdisjoint(paths) for paths in named]] = -1
        return records

    def _read(self, name: str, records: np.ndarray) -> list[np.ndarray | None]:
        rows = np.flatnonzero(records >= 0)
        arrays: list[np.ndarray | None] = [None] * len(records)
        if len(rows):
            for row, array in zip(rows.tolist(), cells(self._snapshot.read([name], records[rows])[name]), strict=True):
                arrays[row] = array
        return arrays

    @functools.cached_property
    def _snapshot(self) -> Snapshot:
        return Snapshot(self.location.url, self.fingerprint)

    @functools.cached_property
    def _shard_starts(self) -> np.ndarray:
        return offsets(np.array([shard.count for shard in self._snapshot.manifest.shards]))

    @functools.cached_property
    def _levels_in(self) -> Callable[[int, str], list[Levels | None]]:
        """By the number of a shard and a field's name. Rows come in stored order, so it keeps only a few shards."""
        shards = self._snapshot.manifest.shards
        return functools.lru_cache(8)(lambda number, name: read_levels(self.location, shards[number], name))

    @functools.cached_property
    def _rejected_ids(self) -> np.ndarray:
        ids = ledger.rejected_ids(self.location, self._snapshot.manifest.conversion)
        return hash_texts(pa.array(list(map(valid_utf8, ids)), pa.string()))


@dataclasses.dataclass
class Reconversion(Work):
    """A conversion that encodes only the clips which `stored` does not have."""

    _: dataclasses.KW_ONLY
    stored: StoredCodes

    def remarks(self) -> list[str]:
        return [f"Kept as encoded, where the audio is unchanged: {', '.join(self.stored.fields)}.", *super().remarks()]

    def _decoded_ahead(self, batches: Batches) -> Batches:
        return batches  # decoding ahead would also decode the clips whose codes are stored

    def _apply_recipe(self, unit: Unit, rows: Rows) -> tuple[ExampleColumns, dict[str, Any]]:
        records = self.stored.records_of(self.recipe, unit, rows)
        examples, counted = self.recipe.apply(self.reader, unit, rows, self.stored.values(records))
        levels = self._levels_of(rows)
        for name, kept in self.stored.levels(records).items():
            levels[name] = [old or new for old, new in zip(kept, levels[name], strict=True)]
        return with_levels(examples, levels), counted
