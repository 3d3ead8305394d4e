"""Auditing ten million short documents with ids, a held-out split, a URL each, and 1% of duplicates.

The URLs differ where the texts are equal. `JAXDATA_BENCH_AUDIT` sets another number of documents.
"""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import converters
from benchmarks.conversion.timing import Job, timed
from benchmarks.corpus import built, converted
from benchmarks.timing import Benchmark, Row, figure

_COUNT = int(os.environ.get("JAXDATA_BENCH_AUDIT", 10_000_000))
_PER_FILE, _TOKENS, _COPIED_EVERY = 100_000, 32, 100
_NAME = f"audit {_COUNT:,} documents"


def _write_documents(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for first in range(0, _COUNT, _PER_FILE):
        tokens = rng.integers(0, 50_000, (_PER_FILE, _TOKENS), np.uint16)
        tokens[1::_COPIED_EVERY] = tokens[::_COPIED_EVERY]
        ids = pa.array(first + np.arange(_PER_FILE)).cast(pa.string())
        columns = {
            "id": ids,
            "url": pc.binary_join_element_wise("https://example.org", ids, "/"),
            "text": pa.FixedSizeListArray.from_arrays(tokens.ravel(), _TOKENS),
        }
        pq.write_table(pa.table(columns), folder / f"{first:09}.parquet", use_dictionary=False)


def _dataset() -> Path:
    def config() -> dict[str, object]:
        fields = {"text": {"kind": "tokens", "vocab_size": 50_000}, "url": "string"}
        source = built(f"source-audit-{_COUNT}", _write_documents)
        return {"source": source, "id": "id", "split": {"val": 0.01}, "fields": fields}

    return Path(converted(f"audit-{_COUNT}", config))


def _audit(dataset: Path, output: Path) -> Job:
    def job() -> None:
        if (found := len(converters.audit(dataset))) != _COUNT // _COPIED_EVERY:
            raise AssertionError(f"The audit found {found:,} repeats, and there are {_COUNT // _COPIED_EVERY:,}.")

    return job


def _rows() -> Iterator[Row]:
    seconds, peak = timed(_audit, _dataset())
    yield figure(_NAME, "s", seconds, peak_mb=peak)


def benchmarks() -> Iterator[Benchmark]:
    yield Benchmark(_NAME, _rows, _dataset)
