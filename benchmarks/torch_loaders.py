"""The headline run as int64 tensors, beside other loaders under a DataLoader."""

from collections.abc import Iterator

from benchmarks.corpus import headline_config
from benchmarks.timing import Benchmark, Measured, Row, chosen, forked, measure, row

_PEERS = ("Hugging Face datasets", "LitData", "Mosaic Streaming by index", "Mosaic Streaming")
_SETTINGS = [(name, workers) for workers in (0, 2) for name in _PEERS]
"""The fastest two come first."""


def _ours(shards: int) -> Measured:
    import jaxdata

    return measure(jaxdata.torch.Loader(jaxdata.Pipeline.from_config(headline_config(shards=shards))))


def _peer(name: str, workers: int) -> Measured:
    from torch.utils.data import DataLoader

    from benchmarks.torch_peers import PEERS, Packed

    context = "fork" if workers else None
    batches = Packed(PEERS[name]())
    return measure(DataLoader(batches, batch_size=None, num_workers=workers, multiprocessing_context=context))


def _run() -> Iterator[Row]:
    peers = {f"{name}, {workers} workers": forked(_peer, name, workers) for name, workers in chosen(_SETTINGS, level=2)}
    for shards in (1000, 5):
        yield row(f"torch Loader, {shards:,} shards", "positions/s", forked(_ours, shards), peers)


def _prepare() -> None:
    from benchmarks.torch_peers import PEERS

    for shards in (1000, 5):
        headline_config(shards=shards)
    for name in dict(chosen(_SETTINGS, level=2)):
        PEERS[name]()


def benchmarks() -> list[Benchmark]:
    return [Benchmark("torch Loader", _run, _prepare)]
