"""The part that is repeated for each turn of a conversation."""

from typing import Literal

import numpy as np
import pydantic

from jaxdata.layouts.engine.binder import Binder
from jaxdata.layouts.engine.copies import BoundPart, Expansion, merged, moved
from jaxdata.layouts.engine.examples import ExampleSizes
from jaxdata.layouts.engine.placing import COPY
from jaxdata.layouts.parts.base import Part, Parts


class Repeat(Part):
    """Parts that come once for each turn of a conversation, the oldest first, with that turn's fields.

    ```python
    Repeat([Text("text"), Tokens(50258), Codes("codes", offset=50300)])
    ```

    The config's `context` decides which earlier turns an example has, and which of them have loss. Without it, there is
    only the example's own. A repeat can stand in a `section`, and in no other part.
    """

    key = "repeat"
    __init__ = Part.__init__
    repeat: Parts
    """The parts of one turn."""
    turns: Literal["all", "earlier"] = "all"
    """`earlier` leaves the example's own turn to the parts that follow, so that it can have another form."""

    def children(self) -> tuple[Part, ...]:
        return self.repeat

    def names(self) -> tuple[()]:
        return ()

    def bind(self, binder: Binder) -> BoundPart:
        with_own = self.turns == "all"
        return _Repeated(binder.but(in_turn=True, in_own_turn=with_own).bind(self.repeat), with_own)

    @pydantic.model_validator(mode="after")
    def _holds_one_turn(self) -> "Repeat":
        refuse_repeats(self)
        return self


def refuse_repeats(part: Part) -> None:
    """The plan adds up the lengths of turns, so they must count whatever else an example holds."""
    if any(isinstance(each, Repeat) for child in part.children() for each in child.walk()):
        raise ValueError(f"a `{part.key}` cannot hold a `repeat`")


class _Repeated(BoundPart):
    has_turns = True

    def __init__(self, turn: BoundPart, with_own: bool) -> None:
        self._turn, self._with_own, self.inner = turn, with_own, [turn]

    def holds_target(self) -> bool:
        return self._with_own and self._turn.holds_target()

    def lengths(self, examples: ExampleSizes) -> np.ndarray:
        """The positions of the example's own turn. `turn_lengths` gives what each earlier turn adds."""
        return self._turn.lengths(examples) if self._with_own else np.zeros(len(examples.sizes), np.int64)

    def turn_lengths(self, turns: ExampleSizes) -> np.ndarray:
        return self._turn.lengths(turns)

    def expand(self, examples: ExampleSizes) -> Expansion:
        own = self._turn.expand(examples) if self._with_own else Expansion(np.empty(0, COPY), self.lengths(examples))
        if examples.earlier is None or examples.earlier_counts is None:
            return own
        copies, lengths = self._turn.expand(examples.earlier)
        counts = examples.earlier_counts
        owners = np.repeat(np.arange(len(counts)), counts)
        turn_edges = np.append(0, np.cumsum(lengths))
        example_edges = turn_edges[np.append(0, np.cumsum(counts))]
        moved(copies, turn_edges[:-1] - example_edges[owners])
        copies["example"] = owners[copies["example"]]
        before_own = np.diff(example_edges)
        return Expansion(merged([copies, moved(own.copies, before_own)]), before_own + own.lengths)
