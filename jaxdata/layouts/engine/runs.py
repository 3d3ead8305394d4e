"""The protocol of a part that is bound to a dataset, and the ways in which runs are put together."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from jaxdata.layouts.engine.examples import ExampleSizes
from jaxdata.layouts.engine.kernels import RUN


class Expansion(NamedTuple):
    runs: np.ndarray
    """Of type `RUN`, example by example. Where two runs write the same cell, the later one counts."""
    lengths: np.ndarray
    """The positions that each example takes."""


class BoundPart(Protocol):
    """What `Part.bind` gives. Both methods work on many examples at once."""

    def lengths(self, examples: ExampleSizes) -> np.ndarray:
        """The positions that each example takes. This is what the plan asks, so it looks at no data."""

    def expand(self, examples: ExampleSizes) -> Expansion:
        """The runs that fill those positions."""


def new_runs(example: np.ndarray, **columns: np.ndarray | int) -> np.ndarray:
    """One run for each entry of `example`. Columns that are not given are 0."""
    runs = np.zeros(len(example), RUN)
    for name, values in {"example": example, **columns}.items():
        runs[name] = values
    return runs


def merged(lists: Sequence[np.ndarray]) -> np.ndarray:
    """Several lists of runs as one, example by example. An example's runs keep their order."""
    if len(lists) == 1:
        return lists[0]
    # numpy moves rows of plain integers several times as fast as records.
    table = np.concatenate([runs.view(np.int64) for runs in lists])
    order = np.argsort(table.view(RUN)["example"], kind="stable")
    return table.reshape(-1, RUN.itemsize // 8).take(order, axis=0).reshape(-1).view(RUN)


def moved(runs: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Moves the runs of each example by its offset, in place."""
    runs["position"] += offsets[runs["example"]]
    return runs


class Chain:
    """Parts one after another."""

    def __init__(self, parts: Sequence[BoundPart]) -> None:
        self.parts = parts

    def lengths(self, examples: ExampleSizes) -> np.ndarray:
        return np.sum([part.lengths(examples) for part in self.parts], axis=0)

    def expand(self, examples: ExampleSizes) -> Expansion:
        lists, ends = [], np.zeros(len(examples.sizes), np.int64)
        for part in self.parts:
            runs, lengths = part.expand(examples)
            lists.append(moved(runs, ends))
            ends = ends + lengths
        return Expansion(merged(lists), ends)


class Overlaid:
    """A part, with others written over it from its first position on. What reaches beyond it is cut."""

    def __init__(self, base: BoundPart, overlays: Sequence[BoundPart]) -> None:
        self._base, self._overlays = base, overlays

    def lengths(self, examples: ExampleSizes) -> np.ndarray:
        return self._base.lengths(examples)

    def expand(self, examples: ExampleSizes) -> Expansion:
        base, lengths = self._base.expand(examples)
        overlays = [overlay.expand(examples).runs for overlay in self._overlays]
        return Expansion(merged([base, *(cut_to(runs, lengths) for runs in overlays)]), lengths)


def cut_to(runs: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Ends the runs of each example at its length, in place."""
    runs["count"] = np.minimum(runs["count"], lengths[runs["example"]] - runs["position"])
    return runs
