"""The part that puts streams side by side, such as both speakers of a call and the words of one."""

import numpy as np
import pydantic

from jaxdata.errors import ConfigError
from jaxdata.layouts.engine.binder import Binder
from jaxdata.layouts.engine.examples import ExampleSizes
from jaxdata.layouts.engine.runs import BoundPart, Expansion, merged, new_runs
from jaxdata.layouts.engine.spans import Span
from jaxdata.layouts.parts.base import Part, Parts
from jaxdata.layouts.parts.repeat import refuse_repeats


class Stack(Part):
    """Parts that begin at the same position. The stack is as long as the longest, and the others are padded.

    Codes take the code channels in the order of their parts. At most one part writes the token channel.
    """

    key = "stack"
    __init__ = Part.__init__
    stack: Parts

    def children(self) -> tuple[Part, ...]:
        return self.stack

    def shown_as(self) -> tuple[str, str]:
        return "audio", " + ".join(dict.fromkeys(part.shown_as()[1] for part in self.stack))

    def bind(self, binder: Binder) -> BoundPart:
        spans = binder.found.spans
        blank = binder.span({})
        streams, column, with_tokens = [], 0, 0
        for part in self.stack:
            first = len(spans)
            streams.append(binder.but(overlay=True, column=column).bind([part]))
            copies = [copy for span in spans[first:] for copy in span.writes.get("codes", ())]
            column = max([column, *(copy.column + copy.width for copy in copies)])
            with_tokens += any("tokens" in span.writes for span in spans[first:])
        if with_tokens > 1:
            raise ConfigError(
                f"A `stack` has one token channel, and {with_tokens} of its parts write tokens. Give codes "
                "`pattern: parallel` or `delayed`."
            )
        if column:
            binder.found.code_widths.add(column)
        return _Stacked(blank, streams)

    @pydantic.model_validator(mode="after")
    def _holds_streams(self) -> "Stack":
        refuse_repeats(self)
        if any(isinstance(part, Stack) for child in self.stack for part in child.walk()):
            raise ValueError("a `stack` cannot hold a `stack`")
        return self


class _Stacked:
    def __init__(self, blank: Span, streams: list[BoundPart]) -> None:
        self._blank, self._streams = blank, streams

    def lengths(self, examples: ExampleSizes) -> np.ndarray:
        return np.max([stream.lengths(examples) for stream in self._streams], axis=0)

    def expand(self, examples: ExampleSizes) -> Expansion:
        streams = [stream.expand(examples) for stream in self._streams]
        lengths = np.max([stream.lengths for stream in streams], axis=0)
        blank = new_runs(np.arange(len(lengths)), span=self._blank.number, count=lengths)
        return Expansion(merged([blank, *(stream.runs for stream in streams)]), lengths)
