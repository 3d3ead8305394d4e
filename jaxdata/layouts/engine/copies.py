"""The base class of a part that is bound to a dataset, and the ways in which copies are put together."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxdata.layouts.engine.channels import Channel
from jaxdata.layouts.engine.examples import ExampleSizes
from jaxdata.layouts.engine.placing import COPY

if TYPE_CHECKING:
    from jaxdata.layouts.engine.spans import Span


class Expansion(NamedTuple):
    """Some examples as the stretches that the kernels write."""

    copies: np.ndarray
    """Records of type `COPY`, example by example."""
    lengths: np.ndarray
    """The positions that each example takes."""


class BoundPart:
    """What `Part.bind` gives: a part's lengths and copies, for many examples at once.

    Most parts give `Spans`. One that arranges other parts subclasses this, lists them as `inner`, and implements
    `lengths` and `expand`. All else that a layout needs to know of its parts, it finds by walking through them.

    ```python
    def bind(self, binder: Binder) -> BoundPart:
        return binder.bind(self.children())
    ```
    """

    inner: Sequence["BoundPart"] = ()
    """The bound parts inside this one."""
    own_spans: Sequence["Span"] = ()
    """The spans of which it makes copies itself."""
    is_random: bool = False
    """It draws on the examples' noise."""
    has_turns: bool = False
    """It lays out earlier turns."""

    def lengths(self, examples: ExampleSizes) -> np.ndarray:
        """The positions that each example takes. This is what the plan asks, so it looks at no data."""
        raise NotImplementedError

    def expand(self, examples: ExampleSizes) -> Expansion:
        """The copies that fill those positions."""
        raise NotImplementedError

    def turn_lengths(self, turns: ExampleSizes) -> np.ndarray:
        """The positions that each of these examples takes as an earlier turn of another."""
        return sum((part.turn_lengths(turns) for part in self.inner), np.zeros(len(turns.sizes), np.int64))

    def walk(self) -> Iterator["BoundPart"]:
        """This part, and all the parts inside it."""
        yield self
        for part in self.inner:
            yield from part.walk()

    def spans(self) -> list["Span"]:
        """Its spans and those of the parts inside it, in the order in which they were made."""
        spans = (each for part in self.walk() for span in part.own_spans for each in (span, *span.beside))
        return sorted(spans, key=lambda span: span.number)

    def channels(self) -> list[Channel]:
        """The channels that it and the parts inside it declare."""
        own = [channel for span in self.own_spans for each in (span, *span.beside) for channel in each.channels]
        return own + [channel for part in self.inner for channel in part.channels()]

    def holds_target(self) -> bool:
        """Whether it holds the audio that the example is to learn."""
        return any(span.is_target for span in self.own_spans) or any(part.holds_target() for part in self.inner)


def new_copies(example: np.ndarray, **columns: np.ndarray | int) -> np.ndarray:
    """One copy for each entry of `example`. Columns that are not given are 0."""
    copies = np.zeros(len(example), COPY)
    for name, values in {"example": example, **columns}.items():
        copies[name] = values
    return copies


def merged(lists: Sequence[np.ndarray]) -> np.ndarray:
    """Several lists of copies as one, example by example. An example's copies keep their order."""
    if len(lists) == 1:
        return lists[0]
    # numpy moves rows of plain integers several times as fast as records.
    table = np.concatenate([copies.view(np.int64) for copies in lists])
    order = np.argsort(table.view(COPY)["example"], kind="stable")
    return table.reshape(-1, COPY.itemsize // 8).take(order, axis=0).reshape(-1).view(COPY)


def moved(copies: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Moves the copies of each example by its offset, in place."""
    copies["position"] += offsets[copies["example"]]
    return copies


def between(copies: np.ndarray, begin: np.ndarray, end: np.ndarray) -> np.ndarray:
    """What lies of each copy between its own `begin` and `end`. A copy that lies elsewhere gets a count of 0."""
    pieces = copies.view(np.int64).copy().view(COPY)
    skipped = np.maximum(begin - copies["position"], 0)
    pieces["skip"] += skipped
    pieces["position"] += skipped
    pieces["count"] = np.maximum(np.minimum(copies["position"] + copies["count"], end) - pieces["position"], 0)
    return pieces


class Chain(BoundPart):
    """Parts one after another."""

    def __init__(self, parts: Sequence[BoundPart]) -> None:
        self.inner = parts

    def lengths(self, examples: ExampleSizes) -> np.ndarray:
        return np.sum([part.lengths(examples) for part in self.inner], axis=0)

    def expand(self, examples: ExampleSizes) -> Expansion:
        lists, ends = [], np.zeros(len(examples.sizes), np.int64)
        for part in self.inner:
            copies, lengths = part.expand(examples)
            lists.append(moved(copies, ends))
            ends = ends + lengths
        return Expansion(merged(lists), ends)


class Overlaid(BoundPart):
    """A part, with others written over it from its first position on. What reaches beyond it is cut."""

    def __init__(self, base: BoundPart, overlays: Sequence[BoundPart]) -> None:
        self.inner = [base, *overlays]

    def lengths(self, examples: ExampleSizes) -> np.ndarray:
        return self.inner[0].lengths(examples)

    def expand(self, examples: ExampleSizes) -> Expansion:
        (base, lengths), *overlays = (part.expand(examples) for part in self.inner)
        for copies, _ in overlays:
            copies["count"] = np.minimum(copies["count"], lengths[copies["example"]] - copies["position"])
        return Expansion(merged([base, *(overlay.copies for overlay in overlays)]), lengths)
