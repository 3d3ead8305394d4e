"""Planning at a pod's scale, on a generated index with no records behind it."""

import itertools
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import jaxdata
from benchmarks.corpus import FOLDER, built
from benchmarks.timing import Benchmark, Row, figure, isolated, private_mb
from jaxdata.fields import Field
from jaxdata.pipeline.hosts import Host
from jaxdata.plan.window import gather
from jaxdata.store.format.column_groups import default_groups
from jaxdata.store.format.manifest import FileInfo, Manifest, PartInfo, SplitInfo, digest, write_manifest
from jaxdata.store.index.columns import write_column
from jaxdata.store.io.location import Location

EXAMPLES, PARTS, SPEAKERS = 10**8, 10_000, 10**6
HOST, ROWS = Host(17, 256), 2048
_CACHE = FOLDER / "index-cache"


def _write_index(folder: Path) -> None:
    """Headline lengths. Each speaker's clips lie all over the dataset, and one speaker in 100 is held out."""
    location, rng = Location(folder), np.random.default_rng(0)
    frames = np.clip(np.exp(rng.standard_normal(EXAMPLES, np.float32) * 0.55) * 170, 25, 750).astype(np.uint16)
    group = rng.integers(0, SPEAKERS, EXAMPLES, np.uint32)
    sizes, train = np.bincount(group), group % 100 > 0
    makers = {
        "field0.length": lambda: (frames * np.float32(0.13)).astype(np.uint8),
        "field1.length": lambda: frames,
        "split": lambda: ~train,
        "members0": lambda: np.flatnonzero(train),
        "group": lambda: group,
        "group.members": lambda: np.argsort(group, kind="stable"),
        "group.start": lambda: np.cumsum([0, *sizes, 0]),
    }
    columns = {name: write_column(location, name, make()) for name, make in makers.items()}
    files = {f"parts/{suffix}": FileInfo(size=0, checksum=digest(0)) for suffix in ("records", "table")}
    part = {"source": "", "count": EXAMPLES // PARTS, "files": files, "table": "parts/table"}
    fields = {
        "text": Field(kind="tokens").with_defaults(),
        "codes": Field(kind="codes", width=8, size=1024).with_defaults(),
    }
    manifest = Manifest(
        fingerprint=digest(EXAMPLES),
        store="array_record",
        fields=fields,
        column_groups=default_groups(fields),
        splits={
            "train": SplitInfo(count=int(train.sum()), lengths={}),
            "val": SplitInfo(count=int((~train).sum()), lengths={}),
        },
        parts=[PartInfo(name=digest(i), records={0: (digest(i), 0)}, **part) for i in range(PARTS)],
        columns=columns,
    )
    write_manifest(location, manifest)


def _open() -> jaxdata.Pipeline:
    os.environ["JAXDATA_CACHE"] = str(_CACHE)
    config = {"layout": "higgs_v3", "reference": "same_group", "batch": {"rows": ROWS, "length": 4096}}
    return jaxdata.Pipeline.from_config(config | {"sources": [str(FOLDER / "scale")]})


def _plan_first(pipeline: jaxdata.Pipeline) -> None:
    assert gather([pipeline.planned_in_phase(pipeline.first_step)[1]], [HOST(ROWS)]).counts.all()


def _first_batch(state: dict[str, Any] | None) -> float:
    """From the config, and perhaps a state, to the host's planned rows. Imports are not counted."""
    jaxdata.Pipeline  # noqa: B018
    began = time.perf_counter()
    _plan_first(_open().resume(state) if state else _open())
    return time.perf_counter() - began


def _epoch() -> tuple[float, float, dict[str, Any]]:
    """Plans the host's rows for most of an epoch."""
    pipeline, peak = _open(), 0.0
    _plan_first(pipeline)
    planner, began = pipeline.run.planner, time.perf_counter()
    for step in itertools.islice(planner.steps(planner.first), 5000):
        gather([step], [HOST(ROWS)])
        peak = max(peak, private_mb()) if step.number % 100 == 0 else peak
    rate = planner.tallies(step.after)[0].examples / (time.perf_counter() - began)
    return rate, peak, pipeline.run.state(step.after)


def _prepare() -> None:
    isolated(built, "scale", _write_index)
    isolated(_first_batch, None)


def _run() -> Iterator[Row]:
    _prepare()
    shutil.rmtree(_CACHE)
    yield figure("scale: first batch planned, filling the index cache", "s", isolated(_first_batch, None))
    yield figure("scale: index cache", "MB", sum(file.stat().st_size for file in _CACHE.iterdir()) / 1e6)
    yield figure("scale: first batch planned", "s", isolated(_first_batch, None))
    rate, peak, state = isolated(_epoch)
    yield figure("scale: planning", "examples/s", rate, peak_mb=peak)
    yield figure(f"scale: open, and resume at step {state['step']}", "s", isolated(_first_batch, state))


def benchmarks() -> list[Benchmark]:
    return [Benchmark("scale", _run, _prepare)]
