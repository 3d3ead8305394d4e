"""Spans: the stretches of which the simple parts consist, each with a length that follows from one field's size."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from jaxdata.jit import bare_kernel
from jaxdata.layouts.engine.examples import ExampleSizes
from jaxdata.layouts.engine.instructions import Instruction
from jaxdata.layouts.engine.kernels import RUN, record_type
from jaxdata.layouts.engine.runs import BoundPart, Chain, Expansion

_RULE = record_type("span", "loss", "slot", "per_unit", "units_per_position", "extra", "first_test", "end_test")
_TEST = record_type("slot", "present")
_NO_RUNS = np.empty(0, RUN)


class Ids(NamedTuple):
    """Ids that a span can put into the token channel."""

    kind: Literal["text", "codes", "marker", "ordinary", "blank"]
    """`ordinary` is for literals that are meant as text, and `blank` for a token that a model does not look at."""
    name: str
    """Of the field, or of the marker where it has one."""
    first: int
    end: int | None
    """None: unknown."""
    codebook: int = 0
    """0 also where all codebooks share their ids."""


class Size(NamedTuple):
    """A span takes `ceil(units * per_unit / units_per_position) + extra` positions."""

    slot: int | None = None
    """Whose units these are. The span is absent where the slot is empty."""
    per_unit: int = 1
    units_per_position: int = 1
    extra: int = 0


_NO_SIZE = Size()


@dataclasses.dataclass(frozen=True)
class Span:
    """A stretch of positions that is written in one way. Each time that an example has it, it is a run."""

    number: int
    writes: Mapping[str, Sequence[Instruction]]
    """By channel. Other channels get their blank value. `token_labels` defaults to `tokens`."""
    size: Size = _NO_SIZE
    loss: bool = False
    overlay: bool = False
    """It is written over other spans, and leaves alone the channels that it does not name."""
    when: tuple[int, ...] = ()
    """Slots that must not be empty."""
    unless: tuple[int, ...] = ()
    """Slots that must be."""
    ids: tuple[Ids, ...] = ()
    table: int = 0
    """The embedding table of its tokens."""
    part: tuple[str, str] = ("", "")
    """The kind and name of its part in views. The spans of one part share this object."""


class Spans:
    """Spans one after another, as a bound part."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self.spans = list(spans)
        rules = []
        tests: list[tuple[int, bool]] = []
        for span in spans:
            slot, per_unit, units_per_position, extra = span.size
            present = dict.fromkeys(span.when if slot is None else (*span.when, slot))
            first_test = len(tests)
            tests += [(each, True) for each in present] + [(each, False) for each in span.unless]
            slot = -1 if slot is None else slot
            rules.append((span.number, span.loss, slot, per_unit, units_per_position, extra, first_test, len(tests)))
        self._rules, self._tests = np.array(rules, _RULE), np.array(tests, _TEST)

    def lengths(self, examples: ExampleSizes) -> np.ndarray:
        lengths = np.empty(len(examples.sizes), np.int64)
        _expand(self._rules, self._tests, examples.sizes, examples.starts, lengths, _NO_RUNS)
        return lengths

    def expand(self, examples: ExampleSizes) -> Expansion:
        lengths = np.empty(len(examples.sizes), np.int64)
        runs = np.empty(len(lengths) * len(self._rules), RUN)
        runs = runs[: _expand(self._rules, self._tests, examples.sizes, examples.starts, lengths, runs)]
        if examples.loss is not None:
            runs["loss"] &= examples.loss[runs["example"]]
        return Expansion(runs, lengths)


def chain(parts: Sequence[BoundPart]) -> BoundPart:
    """Bound parts one after another. Neighbouring spans are joined, so that one call expands them all."""
    joined: list[BoundPart] = []
    for part in parts:
        if isinstance(part, Spans) and joined and isinstance(joined[-1], Spans):
            joined[-1] = Spans(joined[-1].spans + part.spans)
        elif not isinstance(part, Spans) or part.spans:
            joined.append(part)
    if len(joined) > 1:
        return Chain(joined)
    return joined[0] if joined else Spans([])


@bare_kernel
def _expand(
    rules: np.ndarray, tests: np.ndarray, sizes: np.ndarray, starts: np.ndarray, lengths: np.ndarray, runs: np.ndarray
) -> int:
    """Fills `lengths`, and `runs` unless that is empty. Returns the number of runs."""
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
            if len(runs) and count:
                run = runs[used]
                run["example"] = example
                run["span"] = rule["span"]
                run["loss"] = rule["loss"]
                run["position"] = position
                run["count"] = count
                run["skip"] = 0
                run["size"] = size
                run["start"] = starts[example, rule["slot"]] if size else 0
                used += 1
            position += count
        lengths[example] = position
    return used
