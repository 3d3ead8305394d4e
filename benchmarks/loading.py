"""Batches per preset, mode, store, interface and size, each beside its fastest peer."""

import dataclasses
import itertools
import resource
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import yaml

import jaxdata
from benchmarks import peers, zephon_peer
from benchmarks.corpus import DOCUMENTS, HEADLINE, LATENTS, LONG, TINY, Corpus
from benchmarks.peers import ALONE, PROCESSES, SETTINGS, Setting
from benchmarks.timing import (
    Benchmark,
    Measured,
    Row,
    chosen,
    evict,
    forked,
    measure,
    positions,
    private_mb,
    row,
    with_peers,
)
from tests import oracle

_COLD_BATCHES = 60
_IN_100_FILES = Setting(processes=2, files=100)


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    corpus: Corpus = HEADLINE
    layout: str = "higgs_v3"
    shards: int = 50
    mode: str = "pack"
    rows: int = 32
    length: int = 4096
    store: str = "array_record"
    block: int | None = None
    on_device: bool = False
    cold: bool = False
    open_files: int | None = None
    best: Setting = PROCESSES
    """The setting in which the peer was fastest under `--peers all`."""

    @property
    def reference(self) -> bool:
        return self.layout == "higgs_v3"

    @property
    def settings(self) -> list[Setting]:
        """The number of files matters so little to Grain that only the headline tries others."""
        other_files = [self.best._replace(files=files) for files in (1, 5, 100) if self.name.startswith("headline")]
        return list(dict.fromkeys([self.best, *SETTINGS, *other_files]))

    def pipeline(self) -> jaxdata.Pipeline:
        if self.layout == "own":
            layout = yaml.safe_load((Path(__file__).parents[1] / "configs/own_layout.yaml").read_text())["layout"]
        else:
            options = {name: each[3] for name, each in oracle.PRESETS.items()} | {"text": {"eos": 50256}, "latent": {}}
            layout = {"name": self.layout, **options[self.layout]}
        config = {
            "sources": [self.corpus.dataset(self.store, self.shards)],
            "layout": layout,
            "reference": "same_group" if self.reference else None,
            "batch": {"mode": self.mode, "rows": self.rows, "length": self.length},
            "shuffle": {"block": self.block},
            "epochs": None,
        }
        return jaxdata.Pipeline.from_config(config)


def _preset(name: str, width: int, size: int) -> Case:
    shape = {"rows": 16, "length": 8192} if name == "orpheus" else {}
    return Case(f"preset {name}", Corpus(50_000, width=width, size=size), name, **shape)


_BOOKS = Corpus(600, kind="text", median=150_000, shortest=20_000, longest=1_000_000)
CASES = [
    Case("headline, 1,000 shards", shards=1000, best=_IN_100_FILES),
    Case("headline, 5 shards", shards=5, best=_IN_100_FILES),
    Case("10,000 shards, 256 open files", shards=10_000, open_files=256),
    Case("cold page cache", shards=1000, cold=True),
    *(_preset(name, *each[1:3]) for name, each in oracle.PRESETS.items() if name != "higgs_v3"),
    dataclasses.replace(_preset("own", 4, 1024), name="a layout in YAML"),
    Case("text, pack", DOCUMENTS, "text"),
    Case("text, stream", DOCUMENTS, "text", mode="stream"),
    Case("long documents, stream", _BOOKS, "text", mode="stream", best=ALONE),
    Case("latent, pad", LATENTS, "latent", mode="pad", length=750, best=Setting(threads=2)),
    Case("latent, pack", LATENTS, "latent", best=Setting(threads=2)),
    Case("mode pad", shards=1000, mode="pad", length=1720, best=ALONE),
    Case("mode bucket", shards=1000, mode="bucket", best=ALONE),
    Case("tensorstore", shards=5, store="tensorstore"),
    Case("tensorstore, block shuffle", shards=5, store="tensorstore", block=256),
    Case("device_batches on a CPU", shards=1000, on_device=True),
    Case("1,000 clips", Corpus(1000), shards=1),
    Case("2,000,000 tiny clips", Corpus(2_000_000, **TINY)),
    Case("long clips", LONG, rows=8, length=16384, best=ALONE),
]


def _timed(case: Case, open_batches: Callable[[], Iterable[Any]], files: Callable[[], Iterable[Path]]) -> Measured:
    if case.open_files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (case.open_files, case.open_files))
    batches = open_batches()
    if not case.cold:
        return measure(batches)
    # Pages that a process has mapped cannot be evicted, so they go once before it reads any, and again after its start.
    paths = list(filter(Path.is_file, files()))
    evict(paths)
    iterator = iter(batches)
    next(iterator)
    evict(paths)
    began = time.perf_counter()
    used, room = map(sum, zip(*map(positions, itertools.islice(iterator, _COLD_BATCHES)), strict=True))
    return Measured(used / (time.perf_counter() - began), used / room, private_mb())


def _sharding() -> jax.NamedSharding:
    return jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("data",)), jax.P("data"))


def _ours(case: Case) -> Measured:
    def batches() -> Iterable[Any]:
        return case.pipeline().device_batches(_sharding()) if case.on_device else case.pipeline().host_batches()

    return _timed(case, batches, lambda: Path(case.corpus.dataset(case.store, case.shards)).rglob("*"))


def _grain(case: Case, setting: Setting) -> Measured:
    def batches() -> Iterable[Any]:
        shapes = case.pipeline().shapes if case.mode == "bucket" else [(case.rows, case.length)]
        source = peers.LaidOut(peers.Examples(case.corpus, setting.files), case.layout, case.reference)
        on_host = peers.grain_batches(source, case.mode, shapes, setting)
        return on_host.map(partial(jax.device_put, device=_sharding())) if case.on_device else on_host

    return _timed(case, batches, lambda: map(Path, peers.record_files(case.corpus, setting.files)))


def _npy(case: Case, setting: Setting) -> Measured:
    return measure(peers.npy_batches(case.corpus, case.rows, setting))


def _slices(case: Case) -> Measured:
    return measure(peers.slice_batches(case.corpus, case.rows, case.length))


def _run(case: Case) -> Iterator[Row]:
    name, peer = ("npy loop", _npy) if case.layout == "latent" else ("Grain", _grain)
    families = [{f"{name}, {each}": forked(peer, case, each) for each in chosen(case.settings)}]
    ours = forked(_ours, case)
    if case.mode == "stream" and with_peers():
        families.append({"TensorStore slices": forked(_slices, case)})
    elif case.layout == "text":
        settings = chosen(zephon_peer.SETTINGS, level=2)
        shape = case.corpus, case.rows, case.length
        families.append({f"Zephon, {each}": forked(zephon_peer.rate, *shape, each) for each in settings})
    for family in [each for each in families if each] or [{}]:
        yield row(case.name, "positions/s", ours, family)


def _prepare(case: Case) -> None:
    case.pipeline().batch_at(0)
    for setting in chosen(case.settings):
        peers.npy_folder(case.corpus) if case.layout == "latent" else peers.record_files(case.corpus, setting.files)
    if case.mode == "stream" and with_peers():
        next(peers.slice_batches(case.corpus, case.rows, case.length))
    elif case.layout == "text":
        for setting in chosen(zephon_peer.SETTINGS, level=2):
            zephon_peer.shards(case.corpus, setting.format)


def benchmarks() -> Iterator[Benchmark]:
    return (Benchmark(case.name, partial(_run, case), partial(_prepare, case)) for case in CASES)
