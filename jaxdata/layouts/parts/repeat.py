"""The part that is repeated for each turn of a conversation."""

from typing import Literal

import numpy as np
import pydantic

from jaxdata.layouts.engine.binder import Binder
from jaxdata.layouts.engine.examples import ExampleSizes
from jaxdata.layouts.engine.kernels import RUN
from jaxdata.layouts.engine.runs import BoundPart, Expansion, merged, moved
from jaxdata.layouts.parts.base import Part, Parts


class Repeat(Part):
    """Parts that come once for each turn, the oldest first, with that turn's fields.

    The plan decides which earlier turns an example has, and which of them have loss.
    """

    key = "repeat"
    __init__ = Part.__init__
    repeat: Parts
    turns: Literal["all", "earlier"] = "all"
    """`earlier` leaves the example's own turn to the parts that follow."""

    def children(self) -> tuple[Part, ...]:
        return self.repeat

    def bind(self, binder: Binder) -> BoundPart:
        past_target, outputs = binder.found.past_target, list(binder.found.outputs)
        turn = binder.but(in_turn=True).bind(self.repeat)
        binder.found.turn_parts.append(turn)
        if self.turns == "earlier":
            binder.found.past_target, binder.found.outputs = past_target, outputs
        return _Repeated(turn, with_own=self.turns == "all")

    @pydantic.model_validator(mode="after")
    def _turns_have_fixed_lengths(self) -> "Repeat":
        for part in self.walk():
            if part is not self and part.key in ("repeat", "choice"):
                raise ValueError(f"a `repeat` cannot hold a `{part.key}`")
        return self


def refuse_repeats(part: Part) -> None:
    """The plan adds up the lengths of turns, so they must count whatever else an example holds."""
    if any(isinstance(each, Repeat) for each in part.walk()):
        raise ValueError(f"a `{part.key}` cannot hold a `repeat`")


class _Repeated:
    def __init__(self, turn: BoundPart, with_own: bool) -> None:
        self._turn, self._with_own = turn, with_own

    def lengths(self, examples: ExampleSizes) -> np.ndarray:
        """Of the own turn. `BoundLayout.turn_lengths` gives what each earlier turn adds."""
        return self._turn.lengths(examples) if self._with_own else np.zeros(len(examples.sizes), np.int64)

    def expand(self, examples: ExampleSizes) -> Expansion:
        own = self._turn.expand(examples) if self._with_own else Expansion(np.empty(0, RUN), self.lengths(examples))
        if examples.earlier is None or examples.earlier_counts is None:
            return own
        runs, lengths = self._turn.expand(examples.earlier)
        counts = examples.earlier_counts
        owners = np.repeat(np.arange(len(counts)), counts)
        turn_edges = np.append(0, np.cumsum(lengths))
        example_edges = turn_edges[np.append(0, np.cumsum(counts))]
        moved(runs, turn_edges[:-1] - example_edges[owners])
        runs["example"] = owners[runs["example"]]
        before_own = np.diff(example_edges)
        return Expansion(merged([runs, moved(own.runs, before_own)]), before_own + own.lengths)
