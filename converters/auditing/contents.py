"""Which examples count as equal: each gets a 64-bit key, a shard at a time."""

import concurrent.futures
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import xxhash

from converters.auditing.levels import levels_table
from converters.reading.splits import is_held_out
from jaxdata.fields import audio_field
from jaxdata.fields.ragged import as_binary, offsets
from jaxdata.machine import cores
from jaxdata.store.format.manifest import REFERENCE_ONLY, ShardInfo
from jaxdata.store.reading.snapshot import Snapshot

Result = TypeVar("Result")

NO_KEY = 0
"""The key of a record that has nothing to compare."""
_MOST_THREADS = 8
_BYTES_AT_ONCE = 32 << 20
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class AuditedShard(NamedTuple):
    info: ShardInfo
    records: np.ndarray
    """The numbers of its records in the dataset."""
    splits: np.ndarray
    """The number of each record's split."""

    def batches(self) -> list[np.ndarray]:
        """Its rows, cut so that their records take some megabytes."""
        count = min(self.info.size // _BYTES_AT_ONCE + 1, self.info.count)
        return np.array_split(np.arange(self.info.count), count)


def map_shards(snapshot: Snapshot, function: Callable[[AuditedShard], Result], first: int = 0) -> Iterator[Result]:
    """Calls the function on a few shards at a time, beginning with shard `first`, and yields its results in order."""
    shards = list(snapshot.manifest.shards)
    starts = offsets(np.array([shard.count for shard in shards]))

    def call(number: int) -> Result:
        records = np.arange(starts[number], starts[number + 1])
        return function(AuditedShard(shards[number], records, snapshot.split_numbers(records)))

    threads = min(cores(), _MOST_THREADS)
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        for start in range(first, len(shards), threads):
            yield from pool.map(call, range(start, min(start + threads, len(shards))))


def held_out_splits(snapshot: Snapshot) -> np.ndarray:
    """For each number of a split, whether it is held out."""
    held_out = np.zeros(REFERENCE_ONLY + 1, bool)
    held_out[: len(snapshot.manifest.splits)] = list(map(is_held_out, snapshot.manifest.splits))
    return held_out


class ContentKeys:
    """Equal examples get equal keys. `fields` are those that are compared.

    By default, an example with audio is known by its audio, since many speakers may read one sentence. All of a chat
    and the rejected half of a pair count too. Any other example is known by its tokens, or else its strings.

    With `whole_records`, no record is read, and a field is only equal where all that shares its record is equal too.
    """

    def __init__(self, snapshot: Snapshot, fields: Sequence[str] = (), whole_records: bool = False) -> None:
        self._snapshot, self._whole_records = snapshot, whole_records
        stored = {name: field for name, field in snapshot.fields.items() if field.in_record}
        tokens = [name for name, field in stored.items() if field.holds_tokens]
        audio = audio_field(stored)
        if fields or audio is None:
            self.fields = list(fields or tokens or stored)
        else:
            is_chat = any(field.has_loss for field in stored.values())
            others = [
                name
                for name, field in stored.items()
                if name.startswith("rejected") or (is_chat and (field.has_loss or field.runs_in_time))
            ]
            self.fields = list(dict.fromkeys([audio, *others]))
        self._without_audio = tokens if audio is not None and not fields else []

    def of(self, shard: AuditedShard) -> np.ndarray:
        keys = self._keys(shard, self.fields)
        if self._without_audio and (keys == NO_KEY).any():
            keys = np.where(keys == NO_KEY, self._keys(shard, self._without_audio), keys)
        keys[shard.splits == REFERENCE_ONLY] = NO_KEY
        return keys

    def _keys(self, shard: AuditedShard, fields: Sequence[str]) -> np.ndarray:
        keys = np.zeros(len(shard.records), np.uint64)
        for name in fields:
            field = self._snapshot.fields[name]
            digests = np.zeros_like(keys)
            if field.runs_in_time:
                digests = levels_table(self._snapshot.location, shard.info, name)["digest"].fill_null(0).to_numpy()
            is_there = self._snapshot.column(name, "present")[shard.records] != 0 if field.optional else True
            if (unknown := (digests == 0) & is_there).any():
                digests = np.where(unknown, self._stored_digests(shard, name), digests)
            keys = keys * _MULTIPLIER + digests
        return keys

    def _stored_digests(self, shard: AuditedShard, name: str) -> np.ndarray:
        """From the index where it has them. Otherwise the field's values are read and hashed."""
        snapshot, field = self._snapshot, self._snapshot.fields[name]
        if "digest" in field.index_columns:
            return np.asarray(snapshot.column(name, "digest")[shard.records], np.uint64)
        group = next(group for group in snapshot.manifest.column_groups if name in group.fields)
        if self._whole_records or group.fields == (name,):
            # A record is padded with zeros, so only the length tells whether a value ends in one.
            lengths = snapshot.column(name)[shard.records].astype(np.uint64)
            return snapshot.record_digests(name, shard.records) + lengths * _MULTIPLIER
        digests = []
        for rows in shard.batches():
            column = snapshot.read([name], shard.records[rows])[name]
            cells = as_binary(column.values, column.lengths * field.unit_bytes).to_numpy(zero_copy_only=False)
            digests.append(np.fromiter(map(xxhash.xxh3_64_intdigest, cells.tolist()), np.uint64, len(cells)))
        return np.concatenate(digests)
