"""Finding the examples with equal keys, in bounded memory."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from converters.auditing.contents import NO_KEY, AuditedShard, ContentKeys, held_out_splits, map_shards
from jaxdata.store.format.manifest import REFERENCE_ONLY
from jaxdata.store.reading.snapshot import Snapshot

KEYS_IN_MEMORY = 1 << 22
"""About how many keys are sorted at once."""
_ENTRY = np.dtype([("key", np.uint64), ("record", np.int64), ("split", np.uint8)])


class Repeats(NamedTuple):
    """Records that equal another one, which is the one to keep."""

    records: np.ndarray
    splits: np.ndarray
    originals: np.ndarray
    original_splits: np.ndarray


class KeyFiles(contextlib.AbstractContextManager["KeyFiles"]):
    """Deals a dataset's keys out to temporary files, so that equal keys share a file and each file fits in memory."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._folder = tempfile.TemporaryDirectory()
        count = snapshot.record_count // KEYS_IN_MEMORY + 1
        self._paths = [Path(self._folder.name, str(number)) for number in range(count)]
        self._ranks = np.where(held_out_splits(snapshot), 1, 2)
        self._ranks[[number for number, name in enumerate(snapshot.manifest.splits) if "test" in name.lower()]] -= 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._folder.cleanup()

    def add(self, shard: AuditedShard, keys: np.ndarray) -> None:
        entries = np.rec.fromarrays([keys, shard.records, shard.splits], _ENTRY)[keys != NO_KEY]
        files = entries["key"] % np.uint64(len(self._paths))
        order = np.argsort(files, kind="stable")
        edges = np.searchsorted(files[order], np.arange(1, len(self._paths), dtype=np.uint64))
        for path, some in zip(self._paths, np.split(entries[order], edges), strict=True):
            with path.open("ab") as file:
                file.write(some.tobytes())

    def repeats(self) -> Iterator[Repeats]:
        """Of equal examples, the original is the first in a test split, or else in a held-out one, or else in any."""
        for path in self._paths:
            entries = np.fromfile(path, _ENTRY)
            ascending = np.sort(entries["key"])
            entries = entries[_is_among(entries["key"], ascending[1:][ascending[1:] == ascending[:-1]])]
            entries = entries[np.lexsort((entries["record"], self._ranks[entries["split"]], entries["key"]))]
            firsts = np.searchsorted(entries["key"], entries["key"])
            is_repeat = firsts != np.arange(len(entries))
            repeats, originals = entries[is_repeat], entries[firsts[is_repeat]]
            yield Repeats(repeats["record"], repeats["split"], originals["record"], originals["split"])


def leak_warning(snapshot: Snapshot, first_shard: int = 0) -> str | None:
    """What a conversion's report says if held-out examples equal training ones, among the shards from this one on.

    It reads no record, and holds only the held-out keys in memory.
    """
    is_held_out = held_out_splits(snapshot)
    if not 0 < is_held_out.sum() < len(snapshot.manifest.splits):
        return None
    contents = ContentKeys(snapshot, whole_records=True)

    def keys_where(shard: AuditedShard, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        keys = contents.of(shard) if wanted.any() else np.zeros(len(wanted), np.uint64)
        wanted = wanted & (keys != NO_KEY)
        return keys[wanted], shard.records[wanted]

    pieces, count = [(np.zeros(0, np.uint64), np.zeros(0, np.int64))], 0
    for piece in map_shards(snapshot, lambda shard: keys_where(shard, is_held_out[shard.splits]), first_shard):
        pieces.append(piece)
        if (count := count + len(piece[0])) > 4 * KEYS_IN_MEMORY:
            break
    keys, records = map(np.concatenate, zip(*pieces, strict=True))
    ascending = np.sort(keys)

    def leaked_keys(shard: AuditedShard) -> np.ndarray:
        training, _ = keys_where(shard, ~is_held_out[shard.splits] & (shard.splits != REFERENCE_ONLY))
        return np.unique(training[_is_among(training, ascending)])

    is_leaked = np.zeros(len(ascending), bool)
    for found in map_shards(snapshot, leaked_keys, first_shard) if count else ():
        is_leaked[np.searchsorted(ascending, found)] = True
    leaked = records[_is_among(keys, ascending[is_leaked])]
    if not len(leaked):
        return None
    amount = "1 held-out example equals" if len(leaked) == 1 else f"{len(leaked):,} held-out examples equal"
    return (
        f"{amount} training data in {' and '.join(contents.fields)}, such as {snapshot.ids(leaked[:1])[0]!r:.100}. "
        "`jaxdata audit` lists these leaks."
    )


def _is_among(values: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    """The keys are hashes, so a table of their low bits rules out most values, which is faster than a search."""
    mask = np.uint64((1 << min((32 * len(ascending)).bit_length(), 26)) - 1)
    has_low_bits = np.zeros(int(mask) + 1, bool)
    has_low_bits[(ascending & mask).view(np.int64)] = True
    found = has_low_bits[(values & mask).view(np.int64)]
    candidates = values[found]
    found[found] = ascending[np.minimum(np.searchsorted(ascending, candidates), len(ascending) - 1)] == candidates
    return found
