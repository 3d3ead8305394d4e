"""Spans: the stretches of which the simple parts consist, each with a length that follows from one field's size."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from jaxdata.jit import bare_kernel
from jaxdata.layouts.engine.channels import TOKENS, Channel
from jaxdata.layouts.engine.copies import BoundPart, Chain, Expansion
from jaxdata.layouts.engine.examples import ExampleSizes
from jaxdata.layouts.engine.instructions import Instruction
from jaxdata.layouts.engine.placing import COPY, record_type

if TYPE_CHECKING:
    from jaxdata.layouts.outputs import Output

_RULE = record_type(
    "span", "loss", "advances", "slot", "per_unit", "units_per_position", "extra", "first_test", "end_test"
)
_TEST = record_type("slot", "present")
_NO_COPIES = np.empty(0, COPY)


class IdRange(NamedTuple):
    """A range of ids that a span can put into a channel."""

    meaning: Literal["text", "codes", "marker", "ordinary", "blank"]
    """`ordinary` is for literals that are meant as text, and `blank` for a token that a model does not look at."""
    name: str
    """The name of the field, or of the marker where it has one."""
    first: int
    end: int | None
    """None if it is not known."""
    codebook: int = 0
    """It is 0 also where all codebooks share their ids."""
    channel: str = TOKENS.name


class Size(NamedTuple):
    """The length of a span, which is `ceil(units * per_unit / units_per_position) + extra` positions.

    ```python
    Size(image.slot)  # a position for each unit of the field
    Size(extra=2)  # two positions in every example
    ```
    """

    slot: int | None = None
    """The slot whose units are counted. An example in which it is empty does not have the span."""
    per_unit: int = 1
    units_per_position: int = 1
    extra: int = 0


@dataclasses.dataclass(frozen=True)
class Span:
    """A stretch of positions that is written in one way. Each time that an example has it, it is a copy."""

    number: int
    writes: Mapping[str, Sequence[Instruction]]
    """The instructions for each channel, by its name. Other channels get their padding."""
    channels: tuple[Channel, ...]
    """The channels that it declares."""
    size: Size
    loss: bool
    overlay: bool
    """It is written over spans with lower numbers, and leaves alone the channels that it does not name."""
    when: tuple[int, ...]
    """The slots that must not be empty."""
    unless: tuple[int, ...]
    """The slots that must be empty."""
    ids: tuple[IdRange, ...]
    table: int
    """The embedding table of its tokens."""
    part: tuple[str, str]
    """The kind and the name of its part in views. The spans of one part share this object."""
    is_target: bool = False
    """It holds audio that the example is to learn."""
    output: "Output | None" = None
    """How to read it back, if it is something that a model could be asked to generate."""
    beside: tuple["Span", ...] = ()
    """Overlays of the same length, for the fields that run along this span's field."""


class Spans(BoundPart):
    """Spans one after another. This is what a simple part's `bind` gives.

    ```python
    return Spans([binder.span({PATCHES: copy(image.stored)}, Size(image.slot))])
    ```
    """

    def __init__(self, spans: Sequence[Span]) -> None:
        self.own_spans = list(spans)
        # The kernel gets a rule for each span, and each rule has some tests of which slots are empty.
        rules = []
        tests: list[tuple[int, bool]] = []
        for owner in spans:
            for span in (*owner.beside, owner):
                slot, *size = span.size
                present = dict.fromkeys(each for each in (*span.when, slot, owner.size.slot) if each is not None)
                first_test = len(tests)
                tests += [(each, True) for each in present] + [(each, False) for each in span.unless]
                slot = -1 if slot is None else slot
                rules.append((span.number, span.loss, span is owner, slot, *size, first_test, len(tests)))
        self._rules, self._tests = np.array(rules, _RULE), np.array(tests, _TEST)

    def lengths(self, examples: ExampleSizes) -> np.ndarray:
        lengths = np.empty(len(examples.sizes), np.int64)
        _expand(self._rules, self._tests, examples.sizes, examples.starts, lengths, _NO_COPIES)
        return lengths

    def expand(self, examples: ExampleSizes) -> Expansion:
        lengths = np.empty(len(examples.sizes), np.int64)
        copies = np.empty(len(lengths) * len(self._rules), COPY)
        copies = copies[: _expand(self._rules, self._tests, examples.sizes, examples.starts, lengths, copies)]
        if examples.loss is not None:
            copies["loss"] &= examples.loss[copies["example"]]
        return Expansion(copies, lengths)


def learnt_columns(spans: Sequence[Span], labels: str) -> int:
    """The columns of a channel of labels up to the last with loss. Later ones, such as a user's codes, are left out."""
    instructions = (each for span in spans if span.loss for each in span.writes.get(labels, ()))
    return max((each.column + each.width for each in instructions), default=0)


def chain(parts: Sequence[BoundPart]) -> BoundPart:
    """Bound parts one after another. Neighbouring spans are joined, so that one call expands them all."""
    joined: list[BoundPart] = []
    for part in parts:
        if isinstance(part, Spans) and joined and isinstance(joined[-1], Spans):
            joined[-1] = Spans([*joined[-1].own_spans, *part.own_spans])
        elif not isinstance(part, Spans) or part.own_spans:
            joined.append(part)
    if len(joined) > 1:
        return Chain(joined)
    return joined[0] if joined else Spans([])


@bare_kernel
def _expand(
    rules: np.ndarray, tests: np.ndarray, sizes: np.ndarray, starts: np.ndarray, lengths: np.ndarray, copies: np.ndarray
) -> int:
    """Fills `lengths`, and `copies` unless that is empty. Returns the number of copies."""
    used = 0
    for example in range(len(sizes)):
        position = 0
        for number in range(len(rules)):
            rule, passed = rules[number], True
            for test in range(rule["first_test"], rule["end_test"]):
                passed &= (sizes[example, tests[test]["slot"]] > 0) == tests[test]["present"]
            size = sizes[example, rule["slot"]] if rule["slot"] >= 0 else 0
            count = size * rule["per_unit"]
            if rule["units_per_position"] > 1:
                count = -(-count // rule["units_per_position"])
            count = count + rule["extra"] if passed else 0
            if len(copies) and count:
                copy = copies[used]
                copy["example"] = example
                copy["span"] = rule["span"]
                copy["loss"] = rule["loss"]
                copy["position"] = position
                copy["count"] = count
                copy["skip"] = 0
                copy["size"] = size
                copy["start"] = starts[example, rule["slot"]] if size else 0
                used += 1
            position += count * rule["advances"]
        lengths[example] = position
    return used
