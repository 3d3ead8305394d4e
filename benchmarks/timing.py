"""How everything is timed: each contender in a fresh process, so that none warms or slows another."""

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

SECONDS = 1.0
ROUNDS = 3


class Measured(NamedTuple):
    rate: float
    fill: float
    peak_mb: float
    """Private memory of the process and its children."""


def positions(batch: Any) -> tuple[int, int]:
    """The positions that hold data, and all of them."""
    segments = np.asarray(batch["segment_ids"])
    return int(np.count_nonzero(segments)), segments.size


def private_mb() -> float:
    me = psutil.Process()
    infos = [each.memory_info() for each in (me, *me.children(recursive=True))]
    return sum(info.rss - getattr(info, "shared", 0) for info in infos) / 1e6


def evict(paths: Iterable[Path]) -> None:
    """Takes files out of the page cache."""
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(items: Iterable[Any], count: Callable[[Any], tuple[int, int]] = positions, warm: float = 1.0) -> Measured:
    """The median rate of a few rounds. The warm-up before them is long enough to drain what was prefetched."""
    iterator, rates, used, room, peak = iter(items), [], 0, 0, 0.0
    next(iterator)
    for seconds in (warm, *[SECONDS] * ROUNDS):
        began, before = time.perf_counter(), used
        while time.perf_counter() - began < seconds:
            filled, size = count(next(iterator))
            used, room = used + filled, room + size
        rates.append((used - before) / (time.perf_counter() - began))
        peak = max(peak, private_mb())
    getattr(iterator, "close", lambda: None)()
    return Measured(statistics.median(rates[1:]), used / room, peak)


def isolated(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def row(name: str, unit: str, ours: Measured, peers: dict[str, Measured], **more: Any) -> dict[str, Any]:
    """A row of the table, beside the fastest of the peers."""
    best = max(peers, key=lambda each: peers[each].rate)
    figures = {"ours": ours.rate, "peer": peers[best].rate, "peer_name": best, "peak_mb": ours.peak_mb}
    return {"name": name, "unit": unit, **figures, "fill": ours.fill, **more}


def figure(name: str, unit: str, ours: float, **more: Any) -> dict[str, Any]:
    """A row without a peer."""
    return {"name": name, "unit": unit, "ours": ours, **more}
