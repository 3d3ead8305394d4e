"""What an overwrite takes from the dataset that it replaces, so that no clip is encoded twice."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from converters.jobs.sources import Changes
from converters.reading.reader import Unit
from converters.reading.rows import Rows, cells
from converters.recipes.recipe import Recipe, printable
from converters.recipes.request import is_from_audio
from jaxdata.store.format.manifest import LEDGER, Manifest
from jaxdata.store.format.shard_table import hash_texts
from jaxdata.store.io.location import Location
from jaxdata.store.reading.snapshot import Snapshot
from jaxdata.store.writing.commit import companion_key

_ROW_KEYS = ("format and options", "turns")
"""The keys of a conversion's identity that decide what a source row is."""
_WITHOUT_EFFECT = ("optional", "codec_name")
"""The keys of a field that change none of its values."""


def unchanged_codes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """Of two conversions' identities: for each field made from audio now, the earlier one that was made alike."""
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
    """That the dataset took its ids from."""
    earlier_paths: dict[str, str]
    """For each unchanged source file, the path that it had then."""
    changed_audio: frozenset[str]

    @classmethod
    def of(
        cls, location: Location, dataset: Manifest, now: Mapping[str, Any], changes: Changes, changed_audio: list[str]
    ) -> "StoredCodes | None":
        """None if nothing can be kept. `now` is the new conversion's identity."""
        before = dataset.conversion["identities"]["settled"]
        fields = unchanged_codes(before, now)
        paths = {path: changes.moved.get(path, path) for path in changes.same}
        if not fields or not paths:
            return None
        return cls(location, dataset.fingerprint, fields, before["id"], paths, frozenset(changed_audio))

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def look_up(self, recipe: Recipe, unit: Unit, rows: Rows) -> dict[str, list[np.ndarray | None]]:
        """For each field, a row's stored array, or None where it has to be encoded."""
        if not unit.files or any(path not in self.earlier_paths for path in unit.files):
            return {}
        records = self._records(recipe, unit, rows)
        return {name: self._read(stored, records) for name, stored in self.fields.items()}

    def _records(self, recipe: Recipe, unit: Unit, rows: Rows) -> np.ndarray:
        """Each row's record, or -1."""
        # On a copy of the rows, so that one without an old id is not rejected for that.
        ids = dataclasses.replace(recipe, id=self.id_column).ids(unit, rows.slice(0, len(rows)))
        hashes = hash_texts(ids)
        records = self._snapshot.find(hashes)
        # A rejected row may have had the id of a stored one.
        records[np.isin(hashes, self._rejected_ids)] = -1
        if self.id_column is None:
            # Default ids begin with a file's name below the sources' common folder, which may be another one now.
            own = {printable(self.earlier_paths[path]) for path in unit.files}
            parts = np.searchsorted(self._part_ends, records, side="right")
            records[[self._snapshot.manifest.parts[part].source not in own for part in parts]] = -1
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
    def _part_ends(self) -> np.ndarray:
        return np.cumsum([part.count for part in self._snapshot.manifest.parts])

    @functools.cached_property
    def _rejected_ids(self) -> np.ndarray:
        manifest = self._snapshot.manifest
        ledger = self.location.read(companion_key(self.location, manifest, LEDGER)) or b""
        lines = ledger[: manifest.conversion["ledger"]["size"]].splitlines()
        return hash_texts(pa.array([printable(json.loads(line)["id"]) for line in lines], pa.string()))
