"""The two ends of a run: the time to the first batch, and memory over 100,000 steps."""

import itertools
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import jaxdata
from benchmarks.corpus import headline_config
from benchmarks.timing import figure, isolated, private_mb

_FIRST_BATCH = """
import json, sys, time
began = time.perf_counter()
from jaxdata import Pipeline
imported = time.perf_counter()
next(iter(Pipeline.from_config(json.loads(sys.argv[1])).host_batches()))
print(json.dumps([imported - began, time.perf_counter() - imported]))
"""


def _memory() -> list[float]:
    iterator = iter(jaxdata.Pipeline.from_config(headline_config()).host_batches(0, 4))
    return [private_mb() for step, _ in enumerate(itertools.islice(iterator, 100_000), 1) if step % 1000 == 0]


def _help() -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "jaxdata", "--help"], check=True, capture_output=True)
    return time.perf_counter() - began


def rows() -> Iterator[dict[str, Any]]:
    command = [sys.executable, "-c", _FIRST_BATCH, json.dumps(headline_config())]
    imports, rest = sorted((json.loads(subprocess.check_output(command)) for _ in range(5)), key=sum)[2]
    yield figure("start: importing Pipeline, with JAX and Grain", "s", imports)
    yield figure("start: from there to the first batch", "s", rest)
    yield figure("start: jaxdata --help", "s", sorted(_help() for _ in range(5))[2])
    sizes = isolated(_memory)
    yield figure("memory: most in steps 1,000 to 10,000", "MB", max(sizes[:10]))
    yield figure("memory: most in steps 90,000 to 100,000", "MB", max(sizes[-10:]))
