"""One example at a time: `dataset[i]` and the Grain transforms."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

import jaxdata
from benchmarks import peers
from benchmarks.corpus import HEADLINE, Corpus
from benchmarks.timing import Measured, isolated, measure, row
from jaxdata.layouts import ApplyLayout, LatentStats, NormalizeLatents
from tests import oracle

_LATENTS = Corpus(30_000, kind="latents", width=64)


def _contenders(name: str) -> tuple[Any, Any, list[Any]]:
    """jaxdata's function, the peer's, and their inputs."""
    dataset = jaxdata.open((_LATENTS if name == "NormalizeLatents" else HEADLINE).dataset())
    indices = np.random.default_rng(0).permutation(len(dataset)).tolist()
    if name == "dataset[i]":
        source = peers.Examples(HEADLINE)
        return dataset.__getitem__, lambda i: {key: each.astype(np.int32) for key, each in source[i].items()}, indices
    if name == "ApplyLayout":
        pairs = [dataset[i] | {"reference": dataset[i ^ 1]} for i in indices[:2000]]

        def by_hand(pair: dict[str, Any]) -> Any:
            return oracle.higgs_v3(pair["text"], pair["codes"], pair["reference"]["text"], pair["reference"]["codes"])

        return ApplyLayout("higgs_v3", dataset).map, by_hand, pairs
    statistics = LatentStats.of(dataset)
    mean, std = statistics.float32
    examples = [dataset[i] for i in indices[:2000]]
    return NormalizeLatents(statistics).map, lambda each: each | {"latents": (each["latents"] - mean) / std}, examples


def _measured(name: str, side: int) -> Measured:
    contenders = _contenders(name)
    return measure(map(contenders[side], itertools.cycle(contenders[2])), lambda _: (1, 1))


def rows() -> Iterator[dict[str, Any]]:
    for name, peer in {
        "dataset[i]": "ArrayRecordDataSource",
        "ApplyLayout": "numpy",
        "NormalizeLatents": "numpy",
    }.items():
        yield row(name, "examples/s", isolated(_measured, name, 0), {peer: isolated(_measured, name, 1)}, fill=None)
