"""Each feature through each interface, on a small and a large dataset that nothing was tuned to. There is no peer.

A row that stands out from the others of its feature, or from the same row of `speech`, is the next gap to close.
"""

import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import jaxdata
import jaxdata.views
from benchmarks.conversion import shards
from benchmarks.corpus import Corpus, converted
from benchmarks.timing import Benchmark, Row, figure, forked, measure

_COUNTS = {"small": 300, "large": 1_000_000}
_ROWS, _LENGTH = 16, 2048


def _speech(count: int, width: int = 4) -> str:
    return Corpus(count, width=width, size=2048, median=70, sigma=0.8, shortest=3, longest=450).dataset(shards=7)


def _documents(count: int) -> str:
    return Corpus(count // 5, kind="text", median=700, sigma=1.4, shortest=2, longest=60_000).dataset(shards=7)


def _chats(count: int) -> str:
    corpus = Corpus(min(count, 60_000), kind="text", median=150, shortest=40, longest=700)
    fields = {"text": {"kind": "chat", "from": "messages", "tokenizer": shards.CHAT_TOKENIZER}}
    return converted(f"chats-{corpus.name}", lambda: {"source": shards.chats(corpus), "fields": fields})


def _tasks(count: int) -> dict[str, Any]:
    codes = {"codes": "codes", "offset": 130_000, "first_codebooks": 2}
    heard = [codes | {"loss": False}, {"tokens": 129_001, "loss": False}, {"text": "text"}, {"tokens": 129_002}]
    layouts = [{"parts": [{"text": "text"}, {"tokens": 129_000}, codes], "loss": "audio"}, {"parts": heard}, "text"]
    sources = [{"path": _speech(count), "layout": layout, "weight": 1} for layout in layouts]
    return {"sources": sources, "source_ids": True}


def _csm(count: int, **keys: Any) -> dict[str, Any]:
    return {"sources": [_speech(count)], "layout": "csm"} | keys


def _masked(example: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    example["codes"][rng.integers(len(example["codes"]))] = 0
    return example


class Feature(NamedTuple):
    name: str
    config: Callable[[int], dict[str, Any]]
    transform: Any = None


_FEATURES = [
    Feature("speech", _csm),
    Feature("context", functools.partial(_csm, context={"by": "group", "turns": 8})),
    Feature("windows of turns", functools.partial(_csm, context={"by": "group", "windows": True})),
    Feature("depth share", functools.partial(_csm, layout={"name": "csm", "depth_decoder_labels_ratio": 1 / 16})),
    Feature("transform", _csm, _masked),
    Feature("filter by ids", lambda count: _csm(count, filter={"id": {"not": list(map(str, range(0, count, 30)))}})),
    Feature("balance", functools.partial(_csm, batch={"rows": _ROWS, "length": _LENGTH, "balance": "attention"})),
    Feature("interleaving", lambda count: {"sources": [_speech(count, width=1)], "layout": "cosyvoice"}),
    Feature("tasks", _tasks),
    Feature("chats", lambda count: {"sources": [_chats(count)], "layout": "text"}),
    Feature("split documents", lambda count: {"sources": [_documents(count)], "layout": "text", "too_long": "split"}),
]


def _open(feature: Feature, count: int) -> jaxdata.Pipeline:
    config = {"batch": {"rows": _ROWS, "length": _LENGTH}, "epochs": None} | feature.config(count)
    return jaxdata.Pipeline.from_config(config, transform=feature.transform)


def _seconds(job: Callable[[], object]) -> float:
    began = time.perf_counter()
    job()
    return time.perf_counter() - began


def _sampled(pipeline: jaxdata.Pipeline) -> Iterator[Any]:
    examples, rng = jaxdata.torch.Examples(pipeline), np.random.default_rng(0)
    while True:
        yield examples.collate(examples.__getitems__(rng.integers(len(examples), size=64)))


def _rows(number: int, size: str) -> list[Row]:
    import jax

    feature, count = _FEATURES[number], _COUNTS[size]
    _open(feature, _COUNTS["small"]).batch_at(0)  # loads the kernels
    seconds = {"first batch": _seconds(lambda: _open(feature, count).batch_at(0))}
    pipeline = _open(feature, count)
    seconds["plan"] = _seconds(lambda: jaxdata.views.plan(pipeline))
    seconds["explain step 5,000"] = _seconds(lambda: pipeline.explain(5000))

    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "data"), jax.P("data"))
    batches = {
        "host_batches": pipeline.host_batches(),
        "device_batches": pipeline.device_batches(sharding),
        "torch Loader": jaxdata.torch.Loader(pipeline),
        "batch_at": map(pipeline.batch_at, itertools.count()),
    }
    if not pipeline.config.mixed:
        batches["torch Examples"] = _sampled(pipeline)
    rows = [figure(name, "s", each) for name, each in seconds.items()]
    rows += [figure(name, "positions/s", measure(each).rate) for name, each in batches.items()]
    return [row | {"name": f"{feature.name}, {size}: {row['name']}"} for row in rows]


def _prepare(feature: Feature, count: int) -> None:
    _open(feature, count).batch_at(0)


def _run(number: int, size: str) -> list[Row]:
    _FEATURES[number].config(_COUNTS[size])  # builds the data
    return forked(_rows, number, size)


def benchmarks() -> Iterator[Benchmark]:
    for (number, feature), (size, count) in itertools.product(enumerate(_FEATURES), _COUNTS.items()):
        run, prepare = functools.partial(_run, number, size), functools.partial(_prepare, feature, count)
        yield Benchmark(f"{feature.name}, {size}", run, prepare)
