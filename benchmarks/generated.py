"""A generated corpus as a source for `convert`, so that no source files have to be written first."""

import functools
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

import converters
from benchmarks.corpus import CHUNK, CLIPS_PER_SPEAKER, Column, Corpus

_chunk = functools.lru_cache(1)(Corpus.chunk)


class Generated(converters.Reader):
    """Each source file is a unit, and so becomes a shard of the dataset."""

    def __init__(self, corpus: Corpus, shards: int) -> None:
        super().__init__()
        self._corpus, self._shards = corpus, shards

    def units(self) -> list[converters.Unit]:
        edges = [self._corpus.count * shard // self._shards for shard in range(self._shards + 1)]
        return [converters.Unit(f"{shard:05}", (), 1, edges[shard : shard + 2]) for shard in range(self._shards)]

    def read(self, unit: converters.Unit, columns: Collection[str] | None) -> Iterator[converters.Rows]:
        first, last = unit.piece
        while first < last:
            number, skipped = divmod(first, CHUNK)
            count = min(last - first, CHUNK - skipped)
            rows = {name: _lists(each).slice(skipped, count) for name, each in _chunk(self._corpus, number).items()}
            ids = np.arange(first, first + count)
            rows |= {"id": pa.array(ids), "speaker": pa.array(ids // CLIPS_PER_SPEAKER)}
            yield converters.Rows(rows, range(first, first + count))
            first += count


def _lists(column: Column) -> pa.Array:
    edges = np.cumsum([0, *column.lengths]) * column.values[0].size
    return pa.LargeListArray.from_arrays(edges, column.values.ravel())


def conversion(corpus: Corpus, shards: int) -> dict[str, Any]:
    """The config of the conversion, but for its output."""
    fields: dict[str, Any] = {"text": {"kind": "tokens", "vocab_size": 50257 if corpus.kind == "text" else None}}
    if corpus.kind == "codes":
        fields["codes"] = {"kind": "codes", "codebooks": corpus.width, "codebook_size": corpus.size, "frame_rate": 25}
    elif corpus.kind == "latents":
        fields["latents"] = {"kind": "latents", "dim": corpus.width, "dtype": "float16"}
    return {"source": Generated(corpus, shards), "id": "id", "group": "speaker", "fields": fields}
