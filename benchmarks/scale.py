"""What a dataset's size costs: the start of one fresh host of a pod, a conversion, and an append.

The hosts read datasets that repeat real pages and shards, from a server that takes 30 ms for each request. Every record
of a batch is read and checked against its digest. The conversions are real. That of 10^8 documents needs 20 GB of disk.
"""

import contextlib
import os
import resource
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import converters
import jaxdata
from benchmarks.corpus import FOLDER
from benchmarks.large_datasets import distant, repeated
from benchmarks.timing import Benchmark, Row, figure, isolated
from jaxdata.plan.cursor import Cursor, Place
from jaxdata.plan.order import streams_of

HOST, HOSTS, ROWS, LENGTH = 17, 1024, 4096, 4096
_STARTS: dict[str, tuple[str, int, dict[str, Any]]] = {
    "10^10 documents": ("text", 10**10, {"layout": {"name": "text", "eos": 50256}}),
    "10^9 clips": (
        "speech",
        10**9,
        {"layout": "higgs_v3", "reference": "same_group", "filter": {"duration": {"min": 2}}},
    ),
}
_DOCUMENTS_PER_FILE, _DOCUMENTS_PER_GROUP, _APPENDED = 10**6, 20, 1000


def _first_batch(config: dict[str, Any], state: dict[str, Any] | None) -> tuple[float, float]:
    """The seconds from the config to the host's first batch, and the peak of the process's memory in MB."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["JAXDATA_CACHE"] = cache
        began = time.perf_counter()
        pipeline = jaxdata.Pipeline.from_config(config)
        batch = next(iter((pipeline.resume(state) if state else pipeline).host_batches(HOST, HOSTS)))
        seconds = time.perf_counter() - began
    assert batch["segment_ids"].shape == (ROWS // HOSTS, LENGTH) and np.mean(batch["segment_ids"] > 0) > 0.9
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def _late_state(config: dict[str, Any]) -> dict[str, Any]:
    """A state at 90% of the epoch. Planning the steps up to there would take hours, so its cursor is written down."""
    pipeline = jaxdata.Pipeline.from_config(config)
    next(iter(pipeline.host_batches(HOST, HOSTS)))  # compiles the kernels
    run, step = pipeline.run, 300_000
    place = Place(pool=streams_of(run.config, [run.newest(0)])[0].pool_count * 9 // 10, position=100_000)
    window = run.planner.first.window._replace(number=step // 10, first_cell=step * ROWS, places=(place,))
    return run.state(Cursor(step + 1, window))


def _config(name: str, url: str | None = None) -> dict[str, Any]:
    kind, records, keys = _STARTS[name]
    path = repeated(kind, records)
    return keys | {"sources": [f"{url}/{path.name}" if url else str(path)], "batch": {"rows": ROWS, "length": LENGTH}}


def _start(name: str) -> Iterator[Row]:
    state = isolated(_late_state, _config(name))
    with distant() as server:
        for what, each in (("first batch", None), ("resume at 90%", state)):
            server.answers.clear()
            seconds, peak = isolated(_first_batch, _config(name, server.url), each)
            yield figure(f"{name}, {what}", "s", seconds, peak_mb=peak)
            yield figure(f"{name}, {what}: downloaded", "MB", sum(server.answers) / 1e6)
            yield figure(f"{name}, {what}: requests", "", len(server.answers))


def _write_documents(path: Path, first: int, count: int) -> None:
    """Short documents with ids, in groups of neighbours."""
    rng, numbers = np.random.default_rng(first), np.arange(first, first + count)
    edges = np.cumsum(np.append(0, rng.integers(4, 12, count)))
    columns = {
        "id": pc.binary_join_element_wise("doc", pa.array(numbers).cast(pa.string()), "-"),
        "site": pa.array(numbers // _DOCUMENTS_PER_GROUP).cast(pa.string()),
        "text": pa.LargeListArray.from_arrays(edges, rng.integers(0, 50_000, edges[-1], np.uint16)),
    }
    pq.write_table(pa.table(columns), path, row_group_size=100_000)


@contextlib.contextmanager
def _watching_memory() -> Iterator[list[float]]:
    """Yields a list with the most MB that this process or any one of its children has held."""
    peak, done = [0.0], threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            with contextlib.suppress(psutil.NoSuchProcess):
                processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
                peak[0] = max(peak[0], *(each.memory_info().rss / 1e6 for each in processes))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peak
    finally:
        done.set()


def _convert(folder: Path) -> tuple[float, float, float]:
    """The seconds, the MB of the largest process, and the MB of the files that are new."""
    fields, began = {"text": {"kind": "tokens", "vocab_size": 50_000}}, time.time()
    config = {"source": str(folder / "*.parquet"), "output": folder / "data", "id": "id", "group": "site"}
    with _watching_memory() as peak:
        converters.convert(config | {"fields": fields}, progress=False)
    seconds, files = time.time() - began, [each.stat() for each in (folder / "data").rglob("*") if each.is_file()]
    return seconds, peak[0], sum(each.st_size for each in files if each.st_mtime >= began) / 1e6


def _conversion(power: int) -> Iterator[Row]:
    folder, count = FOLDER / f"conversion-of-1e{power}", 10**power
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        for first in range(0, count, _DOCUMENTS_PER_FILE):
            _write_documents(folder / f"{first:012}.parquet", first, _DOCUMENTS_PER_FILE)
        seconds, peak, _ = isolated(_convert, folder)
        yield figure(f"converting 10^{power} documents", "s", seconds, peak_mb=peak)
        _write_documents(folder / f"{count:012}.parquet", count, _APPENDED)
        seconds, peak, written = isolated(_convert, folder)
        assert jaxdata.open(folder / "data").by_id(f"doc-{count + 5}")["id"] == f"doc-{count + 5}"
        yield figure(f"appending {_APPENDED:,} documents to 10^{power}", "s", seconds, peak_mb=peak)
        yield figure(f"appending {_APPENDED:,} documents to 10^{power}: written", "MB", written)
    finally:
        shutil.rmtree(folder)


def benchmarks() -> list[Benchmark]:
    starts = [Benchmark(f"start with {name}", partial(_start, name), partial(_config, name)) for name in _STARTS]
    return starts + [Benchmark(f"convert 1e{power}", partial(_conversion, power)) for power in (6, 7, 8)]
