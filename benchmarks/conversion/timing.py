"""How a conversion is timed: from a warm source to durable files, in a fresh process whose imports are done."""

import contextlib
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa

from benchmarks.corpus import FOLDER
from benchmarks.timing import evict, figure, isolated
from converters import convert

Job = Callable[[], object]
Contender = Callable[[Path, Path], Job]
"""From a source and an output folder to the job that is timed."""


def ours(config: dict[str, Any], source: Any, output: Path) -> Job:
    return lambda: convert(config | {"source": source, "output": output}, progress=False)


def _level_the_field() -> None:
    pa.array([0])  # pyarrow imports pandas here, if it is installed, as it is for the peers
    os.sync()
    # A virtual machine hands idle memory back to its host. Who comes first would pay for getting it again.
    np.ones(min(psutil.virtual_memory().available // 4, 3 << 30), np.uint8)


def timed(contender: Contender, source: Path, cold: bool = False) -> tuple[float, float]:
    """Seconds, and the most resident MB of any one process."""
    peak, done = 0, threading.Event()

    def watch() -> None:
        nonlocal peak
        while True:
            for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    peak = max(peak, process.memory_info().rss)
            if done.wait(0.1):
                return

    with tempfile.TemporaryDirectory(dir=FOLDER) as output:
        job = contender(source, Path(output))
        _level_the_field()
        if cold:
            evict(source.rglob("*"))
        threading.Thread(target=watch, daemon=True).start()
        began = time.perf_counter()
        job()
        os.sync()
        seconds = time.perf_counter() - began
        done.set()
    return seconds, peak / 1e6


def compare(
    name: str, count: int, source: Path, mine: Contender, peers: Mapping[str, Contender], cold: bool = False
) -> Iterator[dict[str, Any]]:
    """A row per peer. Each side gets the faster of two runs."""
    runs = [[isolated(timed, each, source, cold) for each in (mine, *peers.values())] for _ in range(2)]
    (seconds, peak), *others = map(min, *runs)
    for peer_name, (theirs, _) in zip(peers, others, strict=True):
        yield figure(name, "rows/s", count / seconds, peer=count / theirs, peer_name=peer_name, peak_mb=peak)
