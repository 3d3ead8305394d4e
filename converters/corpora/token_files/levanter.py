"""The caches of Levanter and Marin: a `shard_ledger.json`, and for each column the zarr arrays `data` and `offsets`.

The first offset holds the number of rows, and each later one where a row ends. In the layout `sharded`, the ledger
lists folders that are each such a cache.
"""

import os
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from converters.corpora import folders, schemas
from converters.corpora.schemas import Count, Schema
from converters.corpora.token_files.base import TokenTables, batch_ranges, document_ranges
from converters.corpora.token_files.zarr_arrays import METADATA, ZarrArray
from converters.fields.tokens import MASK_COLUMNS
from converters.reading import files
from converters.reading.reader import Source, Unit
from converters.reading.rows import Rows
from jaxdata.errors import ConfigError, DataError
from jaxdata.fields import Ragged

LEDGER = "shard_ledger.json"


class _Ledger(Schema):
    total_num_rows: Count
    is_finished: bool = False
    layout: str = "consolidated"
    finished_shards: list[str] = []


class Levanter(TokenTables):
    """Reads the caches of Levanter and Marin, consolidated or sharded.

    The source names caches, or a folder that holds some, such as `train` and `validation`. A cache must be finished,
    and have the rows that its ledger states. The column is `input_ids`, unless `fields.text.from` names another.
    """

    name, title, states_dtype = "levanter", "Levanter", True

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        if other := next((path for path in self.names if os.path.basename(path) != LEDGER), None):
            raise ConfigError(f"{other}: the format levanter takes folders that hold a {LEDGER}.")
        root = next(path.removesuffix(name) for path, name in self.names.items())
        self._rows = {path: rows for ledger in self.names for path, rows in _caches(ledger)}
        self.names = {path: path.removeprefix(root) for path in self._rows}
        self._column = source.text_keys.get("from", "input_ids")

    @classmethod
    def choose(cls, paths: list[str]) -> list[str]:
        """The outermost ledgers. Those inside a cache are of the pieces that it was made from."""
        found: list[str] = []
        for folder in sorted(path.removesuffix(LEDGER) for path in paths if os.path.basename(path) == LEDGER):
            if not found or not folder.startswith(found[-1]):
                found.append(folder)
        return [folder + LEDGER for folder in found]

    def files(self) -> Sequence[str]:
        return list(dict.fromkeys([*self.names, *(path for unit in self.units() for path in unit.files)]))

    def units_of(self, path: str) -> list[Unit]:
        return list(self._units(path)) if self._rows[path] else []

    def _units(self, ledger: str) -> Iterator[Unit]:
        folder, rows = os.path.dirname(ledger), self._rows[ledger]
        masks = [name for name in MASK_COLUMNS if files.exists(f"{folder}/{name}/data/{METADATA}")]
        arrays: dict[str, Any] = {}
        paths, size = [], 0
        for name in (self._column, *masks):
            data, offsets = arrays[name] = ZarrArray(f"{folder}/{name}/data"), ZarrArray(f"{folder}/{name}/offsets")
            if (found := offsets.read(0, 1).item()) != rows:
                raise DataError(
                    f"{ledger} states {rows:,} rows, and {offsets.folder} {found:,}. Build the cache again."
                )
            values = offsets.read(rows, rows + 1).item()
            data.read(max(values - 1, 0), values)  # a cut cache shows before any work is done
            paths += [folders.existing(path, ledger) for path in (*data.paths(values), *offsets.paths(rows + 1))]
            size += values * data.dtype.itemsize
        pieces = list(document_ranges(rows, size))
        for number, (piece, share) in enumerate(pieces):
            # Only the offsets tell which files a unit reads. The units share them evenly, and all depend on the ledger.
            own = paths[number * len(paths) // len(pieces) : -(-(number + 1) * len(paths) // len(pieces))]
            yield Unit(os.path.dirname(self.names[ledger]) or "cache", (ledger, *own), share, piece, arrays)

    def batches(self, unit: Unit, columns: Collection[str] | None) -> Iterator[Rows]:
        before, end = unit.piece
        offsets = {name: _offsets(array, before, end) for name, (_, array) in unit.detail.items()}
        for first, last in batch_ranges(offsets[self._column], unit.detail[self._column][0].dtype.itemsize):
            found = {
                name: Ragged(
                    data.read(*offsets[name][[first, last]].tolist()), np.diff(offsets[name][first : last + 1])
                )
                for name, (data, _) in unit.detail.items()
                if columns is None or name in columns
            }
            yield Rows(
                found, range(before + first, before + last), size=sum(each.values.nbytes for each in found.values())
            )


def _caches(path: str, depth: int = 0) -> Iterator[tuple[str, int]]:
    """The ledger of each folder that holds arrays, with its count of rows."""
    ledger = schemas.document(_Ledger, path)
    if not ledger.is_finished:
        raise DataError(f"{path}: the cache is not finished. Let Levanter finish it, or leave it out.")
    if ledger.layout != "sharded" or depth:
        yield path, ledger.total_num_rows
        return
    homes = ("/".join(folders.plain(piece, path) for piece in name.split("/")) for name in ledger.finished_shards)
    shards = [
        each
        for home in homes
        for each in _caches(folders.existing(f"{os.path.dirname(path)}/{home}/{LEDGER}", path), 1)
    ]
    if (found := sum(rows for _, rows in shards)) != ledger.total_num_rows:
        raise DataError(f"{path} states {ledger.total_num_rows:,} rows, and its shards {found:,}. Build it again.")
    yield from shards


def _offsets(array: ZarrArray, first: int, end: int) -> np.ndarray:
    """Where each of these rows begins, and where the last one ends."""
    offsets = array.read(first, end + 1).astype(np.int64)
    offsets[0] = offsets[0] if first else 0
    if (np.diff(offsets) < 0).any():
        raise DataError(
            f"{array.folder}: the offsets of rows {first:,} to {end:,} go backwards. Build the cache again."
        )
    return offsets
