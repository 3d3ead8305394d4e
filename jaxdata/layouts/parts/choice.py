"""The part that is one of several, drawn for each example in each epoch."""

from typing import Annotated

import numpy as np
import pydantic

from jaxdata.layouts.engine.binder import Binder
from jaxdata.layouts.engine.copies import BoundPart, Expansion, merged
from jaxdata.layouts.engine.examples import ExampleSizes
from jaxdata.layouts.parts.base import Part, Parts
from jaxdata.layouts.parts.repeat import refuse_repeats


class Choice(Part):
    """One of several lists of parts, drawn for each example in each epoch. In a `repeat`, each turn has its own draw.

    ```python
    Choice([[Text("text")], [Codes("codes", offset=50300)]], weights=(3, 1))
    ```

    An example must fit a row with the longest option, and takes only the positions of the one that was drawn. A prompt
    has the first option that holds the example's audio, or else the first.
    """

    key = "choice"
    __init__ = Part.__init__
    choice: tuple[Parts, ...]
    """The options, each a list of parts."""
    weights: tuple[Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)], ...] | None = None
    """How often each option is drawn, in proportion to the others. By default they are equal."""

    def children(self) -> tuple[Part, ...]:
        return tuple(part for option in self.choice for part in option)

    def bind(self, binder: Binder) -> BoundPart:
        # A choice that opens an option of another begins at the same span, so the depth tells their draws apart.
        depth = binder.choices if binder.reads.rules.has("nested_choices_are_independent") else 0
        salt, weights = binder.numbers.next + (depth << 32), np.array(self.weights or [1] * len(self.choice), float)
        inner = binder.but(choices=binder.choices + 1)
        options = [inner.bind(option) for option, weight in zip(self.choice, weights, strict=True) if weight]
        return _Chosen(options, weights[weights > 0], salt)

    @pydantic.model_validator(mode="after")
    def _weights_suit_the_options(self) -> "Choice":
        refuse_repeats(self)
        if not self.choice:
            raise ValueError("expected at least one list of parts")
        if self.weights is not None and (len(self.weights) != len(self.choice) or not any(self.weights)):
            raise ValueError(f"expected {len(self.choice)} `weights`, of which at least one is above 0")
        return self


class _Chosen(BoundPart):
    is_random = True

    def __init__(self, options: list[BoundPart], weights: np.ndarray, salt: int) -> None:
        self.inner, self._salt = options, salt
        self._thresholds = np.cumsum(weights)[:-1] / weights.sum()

    def lengths(self, examples: ExampleSizes) -> np.ndarray:
        lengths = np.array([option.lengths(examples) for option in self.inner])
        if examples.noise is None:
            return lengths.max(axis=0)
        return lengths[self._drawn(examples), np.arange(lengths.shape[1])]

    def expand(self, examples: ExampleSizes) -> Expansion:
        drawn, lists = self._drawn(examples), []
        lengths = np.empty(len(drawn), np.int64)
        for number, option in enumerate(self.inner):
            which = np.flatnonzero(drawn == number)
            copies, lengths[which] = option.expand(examples.select(which))
            copies["example"] = which[copies["example"]]
            lists.append(copies)
        return Expansion(merged(lists), lengths)

    def _drawn(self, examples: ExampleSizes) -> np.ndarray:
        """Each example's option. Without noise, as for a prompt, it is the first that holds the target."""
        if examples.noise is None:
            return np.full(len(examples.sizes), np.argmax([option.holds_target() for option in self.inner]))
        return np.searchsorted(self._thresholds, examples.uniform(self._salt), side="right")
