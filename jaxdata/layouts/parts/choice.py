"""The part that is one of several, drawn for each example in each epoch."""

from typing import Annotated

import numpy as np
import pydantic

from jaxdata.layouts.engine.binder import Binder
from jaxdata.layouts.engine.examples import ExampleSizes
from jaxdata.layouts.engine.runs import BoundPart, Expansion, merged
from jaxdata.layouts.parts.base import Part, Parts
from jaxdata.layouts.parts.repeat import refuse_repeats


class Choice(Part):
    """One of several lists of parts. An example must fit a row with the longest of them."""

    key = "choice"
    __init__ = Part.__init__
    choice: tuple[Parts, ...]
    weights: tuple[Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)], ...] | None = None
    """Default: equal."""

    def children(self) -> tuple[Part, ...]:
        return tuple(part for option in self.choice for part in option)

    def bind(self, binder: Binder) -> BoundPart:
        binder.reads.random = True
        found, salt = binder.found, len(binder.found.spans)
        past_target, any_target = found.past_target, False
        weights = np.array(self.weights or [1] * len(self.choice), float)
        options = []
        for option in (option for option, weight in zip(self.choice, weights, strict=True) if weight):
            found.past_target = past_target
            options.append(binder.bind(option))
            any_target |= found.past_target
        found.past_target = any_target
        return _Chosen(options, weights[weights > 0], salt)

    @pydantic.model_validator(mode="after")
    def _weights_suit_the_options(self) -> "Choice":
        refuse_repeats(self)
        if not self.choice:
            raise ValueError("expected at least one list of parts")
        if self.weights is not None and (len(self.weights) != len(self.choice) or not any(self.weights)):
            raise ValueError(f"expected {len(self.choice)} `weights`, of which at least one is above 0")
        return self


class _Chosen:
    def __init__(self, options: list[BoundPart], weights: np.ndarray, salt: int) -> None:
        self._options, self._salt = options, salt
        self._thresholds = np.cumsum(weights)[:-1] / weights.sum()

    def lengths(self, examples: ExampleSizes) -> np.ndarray:
        lengths = np.array([option.lengths(examples) for option in self._options])
        if examples.noise is None:
            return lengths.max(axis=0)
        return lengths[self._drawn(examples), np.arange(lengths.shape[1])]

    def expand(self, examples: ExampleSizes) -> Expansion:
        drawn, lists = self._drawn(examples), []
        lengths = np.empty(len(drawn), np.int64)
        for number, option in enumerate(self._options):
            which = np.flatnonzero(drawn == number)
            runs, lengths[which] = option.expand(examples.take(which))
            runs["example"] = which[runs["example"]]
            lists.append(runs)
        return Expansion(merged(lists), lengths)

    def _drawn(self, examples: ExampleSizes) -> np.ndarray:
        """The number of each example's option. Without noise, as for a prompt, it is the first."""
        if examples.noise is None:
            return np.zeros(len(examples.sizes), np.int64)
        # SplitMix64's step and mix, so that the choices of one layout are independent of each other.
        bits = examples.noise.view(np.uint64) + np.uint64(self._salt * 0x9E3779B97F4A7C15 % 2**64)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
        return np.searchsorted(self._thresholds, (bits >> np.uint64(11)) / 2**53, side="right")
