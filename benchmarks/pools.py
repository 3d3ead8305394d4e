"""Pools at a pod's scale: the start of a mixture of 200 sources, a long run, and how well domains are mixed.

One host of 1,024 reads datasets that repeat real pages and shards, from a server that takes 30 ms for each request.
"""

import itertools
import os
import resource
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import jaxdata
from benchmarks.large_datasets import distant, repeated
from benchmarks.timing import Benchmark, Row, figure, isolated, private_mb
from jaxdata.plan import hashing
from jaxdata.plan.pages import SMALL_SOURCE
from jaxdata.plan.window import gather

HOST, HOSTS, ROWS, LENGTH = 17, 1024, 4096, 4096
DOCUMENTS, SOURCES, STEP_SECONDS = 10**10, 200, 0.1
DOMAINS = (0.5, 0.25, 0.15, 0.06, 0.03, 0.009, 0.001)
"""The shares of a corpus that is stored one domain after another."""
_SPAN, _SPANS = 100, 20
_TEXT = {"layout": {"name": "text", "eos": 50256}, "batch": {"rows": ROWS, "length": LENGTH}}


def _mixture(url: str | None = None) -> dict[str, Any]:
    """Sizes from 10^5 to 10^9 documents, no two alike, with weights that go with their square roots."""
    sizes = np.geomspace(10**5, 10**9, SOURCES).astype(int) + np.arange(SOURCES) * 2**14
    paths = [repeated("text", size) for size in sizes.tolist()]
    sources = [
        {"path": f"{url}/{path.name}" if url else str(path), "weight": size**0.5}
        for path, size in zip(paths, sizes.tolist(), strict=True)
    ]
    return _TEXT | {"sources": sources, "mix": {"by": "positions"}, "epochs": None}


def _first_batch(config: dict[str, Any]) -> tuple[float, float]:
    """The seconds from the config to the host's first batch, and the peak of the process's memory in MB."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["JAXDATA_CACHE"] = cache
        began = time.perf_counter()
        batch = next(iter(jaxdata.Pipeline.from_config(config).host_batches(HOST, HOSTS)))
        seconds = time.perf_counter() - began
    assert np.mean(batch["segment_ids"] > 0) > 0.9
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def _start_of_mixture() -> Iterator[Row]:
    config = _mixture()
    isolated(_first_batch, config | {"sources": config["sources"][:2]})  # compiles the kernels
    with distant() as server:
        seconds, peak = isolated(_first_batch, _mixture(server.url))
    yield figure(f"{SOURCES} sources, first batch", "s", seconds, peak_mb=peak)
    yield figure(f"{SOURCES} sources, first batch: downloaded", "MB", sum(server.answers) / 1e6)
    yield figure(f"{SOURCES} sources, first batch: requests", "", len(server.answers))


def _train(config: dict[str, Any], steps: int) -> tuple[float, int, list[tuple[float, float]]]:
    """The seconds waited after the first batch, the pools used, and the MB of memory and of cache after each step."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["JAXDATA_CACHE"] = cache
        pipeline = jaxdata.Pipeline.from_config(config)
        batches, waited, sizes = iter(pipeline.host_batches(HOST, HOSTS)), 0.0, []
        next(batches)
        for _ in range(steps):
            step_ends = time.perf_counter() + STEP_SECONDS
            files = [file for file in Path(cache).rglob("*") if file.is_file()]
            sizes.append((private_mb(), sum(file.stat().st_size for file in files) / 1e6))
            time.sleep(max(step_ends - time.perf_counter(), 0))
            began = time.perf_counter()
            next(batches)
            waited += time.perf_counter() - began
        documents = pipeline.resume(batches.get_state()).shares(steps + 1)[0].examples
        batches.close()
    return waited, -(-documents // SMALL_SOURCE), sizes


def _long_run(steps: int, shuffle: Any) -> Iterator[Row]:
    path, name = (
        repeated("text", DOCUMENTS),
        f"{steps:,} steps of {STEP_SECONDS} s" + ", blocks" * (shuffle is not True),
    )
    isolated(_first_batch, _TEXT | {"sources": [str(path)], "shuffle": shuffle})  # compiles the kernels
    with distant() as server:
        config = _TEXT | {"sources": [f"{server.url}/{path.name}"], "shuffle": shuffle}
        waited, pools, sizes = isolated(_train, config, steps)
    yield figure(f"{name}: waiting, over {pools} pools", "%", 100 * waited / (waited + steps * STEP_SECONDS))
    _, second, _, last = (np.max(quarter, axis=0) for quarter in np.array_split(sizes, 4))
    for column, what in enumerate(("memory", "cache")):
        yield figure(f"{name}: most {what} in the second quarter", "MB", second[column])
        yield figure(f"{name}: most {what} in the last quarter", "MB", last[column])


def _domains() -> Iterator[Row]:
    """Each domain's share of the documents in 100 steps. The full shuffle permutes as many places of all documents."""
    planner = jaxdata.Pipeline.from_config(_TEXT | {"sources": [str(repeated("text", DOCUMENTS))]}).run.planner
    count, steps = planner.streams[0].size, planner.steps(planner.first)
    borders, pooled, full, done = np.cumsum(DOMAINS)[:-1] * count, [], [], 0
    for _ in range(_SPANS):
        span = [gather([step], [np.arange(ROWS)]).examples.record for step in itertools.islice(steps, _SPAN)]
        places = np.arange(done, done := done + sum(map(len, span)))
        shuffled = hashing.permuted(hashing.key(0), np.zeros_like(places), places, count)
        for shares, records in ((pooled, np.concatenate(span)), (full, shuffled)):
            shares.append(100 * np.bincount(np.searchsorted(borders, records), minlength=len(DOMAINS)) / len(records))
    for number, share in enumerate(DOMAINS):
        for what, extreme in (("least", np.min), ("greatest", np.max)):
            ours, peer = (extreme(shares, axis=0)[number] for shares in (pooled, full))
            name = f"domain of {share:.1%}: {what} share in {_SPAN} steps"
            yield figure(name, "%", ours, peer=peer, peer_name="full shuffle")


def benchmarks() -> list[Benchmark]:
    large = partial(repeated, "text", DOCUMENTS)
    return [
        Benchmark(f"{SOURCES} sources", _start_of_mixture, _mixture),
        Benchmark("2,000 steps", partial(_long_run, 2000, True), large),
        Benchmark("400 steps in blocks", partial(_long_run, 400, {"block": 256}), large),
        Benchmark("domains", _domains, large),
    ]
