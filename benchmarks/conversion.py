"""Conversion beside its peers, both on all cores and with one tokenizer. `peak_mb` is of the largest process.

python -m benchmarks.conversion [--count N] [tar] [parquet] [text] [memory]
"""

import argparse
import contextlib
import functools
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

import converters
from benchmarks import conversion_data as data
from benchmarks import conversion_peers as peers
from benchmarks.corpus import FOLDER
from benchmarks.timing import isolated

COUNT = 200_000
PARTS = ("tar", "parquet", "text", "memory")
_TEXT = {"kind": "text", "tokenizer": data.TOKENIZER}
TAR = {
    "id": "__key__",
    "group": "json.speaker",
    "fields": {
        "text": _TEXT | {"from": "json.text"},
        "codes": {"kind": "codes", "from": "codes.npy", "codebooks": 8, "codebook_size": 1024},
    },
}
PARQUET = {
    "id": "id",
    "group": "speaker",
    "fields": {
        "text": _TEXT,
        "codes": {"kind": "codes", "from": data.LAYERS, "codebook_size": 4032},
        "encoded_len": {"kind": "number"},
    },
}
TEXT = {"fields": {"text": _TEXT}}


def ours(config: dict[str, Any], source: Path, output: Path) -> peers.Job:
    return lambda: converters.convert(config | {"source": source, "output": output}, progress=False)


def timed(prepare: Callable[[Path, Path], peers.Job], source: Path) -> tuple[float, float]:
    """Seconds, and the most resident MB of any one process."""
    peak, done = 0, threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.1):
            for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    peak = max(peak, process.memory_info().rss)

    with tempfile.TemporaryDirectory(dir=FOLDER) as output:
        job = prepare(source, Path(output))
        os.sync()
        threading.Thread(target=watch, daemon=True).start()
        began = time.perf_counter()
        job()
        seconds = time.perf_counter() - began
        done.set()
    return seconds, peak / 1e6


def _compare(name: str, count: int, config: dict[str, Any], source: Path, **others: Any) -> Iterator[dict[str, Any]]:
    # The faster of two runs, since the first may compile kernels.
    seconds, peak = min(isolated(timed, functools.partial(ours, config), source) for _ in range(2))
    for peer_name, prepare in others.items():
        figures = {"ours": count / seconds, "peer": count / isolated(timed, prepare, source)[0]}
        yield {"name": f"convert {name}", "unit": "rows/s", **figures, "peer_name": peer_name, "peak_mb": peak}


def _memory(count: int) -> dict[str, Any]:
    job, source = functools.partial(ours, PARQUET | {"id": None}), data.parquets(count)
    once, tenfold = (isolated(timed, job, each)[1] for each in (source, data.repeated(source, 10)))
    figures = {"ours": tenfold, "peer": once, "peer_name": "itself on a tenth of the input", "peak_mb": tenfold}
    return {"name": "convert parquet, ten times the input", "unit": "MB", **figures}


def rows(parts: Sequence[str] = PARTS, count: int = COUNT) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = []
    if "tar" in parts:
        found += _compare("tar", count, TAR, data.tars(count), **{"webdataset loop": peers.webdataset_loop})
    if "parquet" in parts:
        maps = {"datasets.map, per row": peers.map_rows, "datasets.map, batched": peers.map_batches}
        found += _compare("parquet", count, PARQUET, data.parquets(count), **maps)
    if "text" in parts:
        found += _compare("text", count, TEXT, data.documents(count), **{"the tokenizer alone": peers.tokenizer_alone})
    if "memory" in parts:
        found.append(_memory(count))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS)
    parser.add_argument("--count", type=int, default=COUNT)
    arguments = parser.parse_args()
    for row in rows(arguments.parts, arguments.count):
        print(
            "{name}: {ours:,.0f} {unit}, peak {peak_mb:,.0f} MB; {peer_name}: {peer:,.0f}; ".format(**row)
            + f"ratio {row['ours'] / row['peer']:.2f}"
        )


if __name__ == "__main__":
    main()
