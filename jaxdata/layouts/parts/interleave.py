"""The part in which two others take turns, such as text and the speech that follows it as it streams in."""

import numpy as np
import pydantic

from jaxdata.layouts.engine import instructions
from jaxdata.layouts.engine.binder import Binder
from jaxdata.layouts.engine.examples import ExampleSizes
from jaxdata.layouts.engine.runs import BoundPart, Expansion, merged, moved, new_runs
from jaxdata.layouts.engine.spans import Span
from jaxdata.layouts.generation import TokenOutput
from jaxdata.layouts.parts.base import AnyPart, Part, Token
from jaxdata.layouts.parts.repeat import refuse_repeats
from jaxdata.store.format.records import ranges


class Interleave(Part):
    """Two parts in rounds of `ratio` positions each, while the first has a whole block and the second has anything.

    Then come the rest of the first, `before_rest`, and the rest of the second.
    """

    key = "interleave"
    __init__ = Part.__init__
    interleave: tuple[AnyPart, AnyPart]
    ratio: tuple[pydantic.PositiveInt, pydantic.PositiveInt]
    strict: bool = False
    """An example has rounds only if its second part is longer than the ratio asks, and so outlasts the first."""
    before_rest: tuple[AnyPart, ...] = ()
    round_label: Token | None = None
    """The label in the place of whatever follows each round, by which a model asks for more of the first part."""

    def children(self) -> tuple[Part, ...]:
        return self.interleave[0], *self.before_rest, self.interleave[1]

    def names(self) -> tuple[Token | None, ...]:
        return (self.round_label,)

    def bind(self, binder: Binder) -> BoundPart:
        known = len(binder.found.outputs)
        first = binder.bind(self.interleave[:1])
        between = binder.bind(self.before_rest)
        second = binder.bind(self.interleave[1:])
        binder.found.outputs[known:] = [
            output._replace(among_text=True) if isinstance(output, TokenOutput) else output
            for output in binder.found.outputs[known:]
        ]
        label = None
        if self.round_label is not None:
            marker, last = binder.vocabulary.marker(self.round_label), binder.found.spans[-1]
            writes = {"token_labels": [instructions.fill(marker.first)]}
            label = binder.span(writes, [marker], overlay=True, loss=last.loss, table=last.table)
        return _Interleaved(self, first, between, second, label)

    @pydantic.model_validator(mode="after")
    def _a_label_has_a_place(self) -> "Interleave":
        refuse_repeats(self)
        if self.round_label is not None and not self.strict:
            raise ValueError("`round_label` needs `strict: true`, with which something follows every round")
        return self


class _Interleaved:
    def __init__(
        self, part: Interleave, first: BoundPart, between: BoundPart, second: BoundPart, label: Span | None
    ) -> None:
        self._ratio, self._strict = part.ratio, part.strict
        self._parts, self._label = (first, between, second), label

    def lengths(self, examples: ExampleSizes) -> np.ndarray:
        return np.sum([part.lengths(examples) for part in self._parts], axis=0)

    def expand(self, examples: ExampleSizes) -> Expansion:
        first, between, second = (part.expand(examples) for part in self._parts)
        first_block, second_block = self._ratio
        rounds = np.minimum(first.lengths // first_block, -(-second.lengths // second_block))
        if self._strict:
            rounds *= second.lengths * first_block > first.lengths * second_block

        # Each block moves by the positions of the other parts that come before it.
        firsts, block = _in_blocks(first.runs, first_block, rounds)
        firsts["position"] += np.minimum(block * second_block, second.lengths[firsts["example"]])
        seconds, block = _in_blocks(second.runs, second_block, rounds)
        example = seconds["example"]
        all_others = (first.lengths + between.lengths)[example]
        seconds["position"] += np.where(block < rounds[example], (block + 1) * first_block, all_others)
        moved(between.runs, first.lengths + np.minimum(rounds * second_block, second.lengths))

        lists = [firsts, between.runs, seconds]
        if self._label:
            example = np.repeat(np.arange(len(rounds)), rounds)
            ends = ranges(np.ones_like(rounds), rounds) * (first_block + second_block)
            loss = self._label.loss & (True if examples.loss is None else examples.loss[example])
            lists.append(new_runs(example, span=self._label.number, loss=loss, position=ends, count=1))
        return Expansion(merged(lists), first.lengths + between.lengths + second.lengths)


def _in_blocks(runs: np.ndarray, size: int, rounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cuts runs into an example's `rounds` blocks of `size` and the rest. Also gives each piece's block."""
    rest = rounds[runs["example"]]
    first_block = np.minimum(runs["position"] // size, rest)
    last_block = np.minimum((runs["position"] + runs["count"] - 1) // size, rest)
    counts = np.maximum(last_block - first_block + 1, 0)
    pieces, block = np.repeat(runs, counts), ranges(first_block, counts)
    begin, end = pieces["position"], pieces["position"] + pieces["count"]
    end = np.where(block < np.repeat(rest, counts), np.minimum(end, (block + 1) * size), end)
    skipped = np.maximum(block * size - begin, 0)
    pieces["skip"] += skipped
    pieces["position"] += skipped
    pieces["count"] = end - pieces["position"]
    return pieces, block
