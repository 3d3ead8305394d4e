"""The part in which two others alternate, such as text and the speech that follows it as it streams in."""

import numpy as np
import pydantic

from jaxdata.layouts.engine.binder import Binder
from jaxdata.layouts.engine.channels import TOKEN_LABELS
from jaxdata.layouts.engine.copies import BoundPart, Expansion, between, merged, moved, new_copies
from jaxdata.layouts.engine.examples import ExampleSizes
from jaxdata.layouts.engine.instructions import fill
from jaxdata.layouts.engine.spans import Span
from jaxdata.layouts.parts.base import AnyPart, Part, Token
from jaxdata.layouts.parts.repeat import refuse_repeats
from jaxdata.store.format.records import ranges


class Interleave(Part):
    """Two parts in rounds of `ratio` positions each, while the first has a whole block and the second has anything.

    ```python
    Interleave([Text("text"), Codes("codes", offset=50300)], ratio=(2, 3))  # t0 t1 s0 s1 s2 t2 t3 s3 s4 s5 t4 s6 s7
    ```

    Then come the rest of the first, `before_rest`, and the rest of the second.
    """

    key = "interleave"
    __init__ = Part.__init__
    interleave: tuple[AnyPart, AnyPart]
    """The two parts."""
    ratio: tuple[pydantic.PositiveInt, pydantic.PositiveInt]
    """The positions of each part in a round."""
    strict: bool = False
    """An example has rounds only if its second part is longer than the ratio asks, and so outlasts the first.
    Otherwise its parts simply follow each other."""
    before_rest: tuple[AnyPart, ...] = ()
    """Parts that come after all of the first part, and before the rest of the second."""
    round_label: Token | None = None
    """The label in the place of whatever follows each round, by which a model asks for more of the first part. It
    needs `strict`."""

    def children(self) -> tuple[Part, ...]:
        return self.interleave[0], *self.before_rest, self.interleave[1]

    def bind(self, binder: Binder) -> BoundPart:
        inner, parts = binder.but(interleaved=True), []
        for each in (self.interleave[:1], self.before_rest, self.interleave[1:]):
            parts.append(inner.bind(each))
            inner = inner.after(parts[-1])
        label = None
        if self.round_label is not None and (spans := [span for part in parts for span in part.spans()]):
            marker, over = binder.vocabulary.marker(self.round_label), binder.over()
            over = over.but(loss=spans[-1].loss, table=spans[-1].table)
            label = over.span({TOKEN_LABELS: fill(marker.first)}, ids=[marker])
        return _Interleaved(self, parts, label)

    @pydantic.model_validator(mode="after")
    def _a_label_has_a_place(self) -> "Interleave":
        refuse_repeats(self)
        if self.round_label is not None and not self.strict:
            raise ValueError("`round_label` needs `strict: true`, with which something follows every round")
        return self


class _Interleaved(BoundPart):
    def __init__(self, part: Interleave, inner: list[BoundPart], label: Span | None) -> None:
        self._ratio, self._strict, self._label = part.ratio, part.strict, label
        self.inner, self.own_spans = inner, [label] if label else []

    def lengths(self, examples: ExampleSizes) -> np.ndarray:
        return np.sum([part.lengths(examples) for part in self.inner], axis=0)

    def expand(self, examples: ExampleSizes) -> Expansion:
        first, middle, second = (part.expand(examples) for part in self.inner)
        first_block, second_block = self._ratio
        rounds = np.minimum(first.lengths // first_block, -(-second.lengths // second_block))
        if self._strict:
            rounds *= second.lengths * first_block > first.lengths * second_block

        # Each block moves by the positions of the other parts that come before it.
        firsts, block = _in_blocks(first.copies, first_block, rounds)
        firsts["position"] += np.minimum(block * second_block, second.lengths[firsts["example"]])
        seconds, block = _in_blocks(second.copies, second_block, rounds)
        example = seconds["example"]
        all_others = (first.lengths + middle.lengths)[example]
        seconds["position"] += np.where(block < rounds[example], (block + 1) * first_block, all_others)
        moved(middle.copies, first.lengths + np.minimum(rounds * second_block, second.lengths))

        lists = [firsts, middle.copies, seconds]
        if self._label:
            example = np.repeat(np.arange(len(rounds)), rounds)
            ends = ranges(np.ones_like(rounds), rounds) * (first_block + second_block)
            loss = self._label.loss & (True if examples.loss is None else examples.loss[example])
            lists.append(new_copies(example, span=self._label.number, loss=loss, position=ends, count=1))
        return Expansion(merged(lists), first.lengths + middle.lengths + second.lengths)


def _in_blocks(copies: np.ndarray, size: int, rounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cuts copies into an example's `rounds` blocks of `size` and the rest. Also gives each piece's block."""
    rest = rounds[copies["example"]]
    first_block = np.minimum(copies["position"] // size, rest)
    last_block = np.minimum((copies["position"] + copies["count"] - 1) // size, rest)
    counts = np.maximum(last_block - first_block + 1, 0)
    block = ranges(first_block, counts)
    end = np.where(block < np.repeat(rest, counts), (block + 1) * size, np.iinfo(np.int64).max)
    return between(np.repeat(copies, counts), block * size, end), block
