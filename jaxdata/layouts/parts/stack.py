"""The part that puts streams side by side, such as both speakers of a call and the words of one."""

import collections
import dataclasses
import itertools
import math
from typing import Annotated

import numpy as np
import pydantic

from jaxdata.errors import ConfigError
from jaxdata.layouts.engine.binder import Binder
from jaxdata.layouts.engine.channels import Channel
from jaxdata.layouts.engine.copies import BoundPart, Expansion, merged, new_copies
from jaxdata.layouts.engine.examples import ExampleSizes
from jaxdata.layouts.engine.requirements import EquallyLong
from jaxdata.layouts.engine.spans import Span
from jaxdata.layouts.parts.base import Part, Parts
from jaxdata.layouts.parts.repeat import refuse_repeats

_CODE_CHANNELS = ("codes", "code_labels")


class Stack(Part):
    """Parts that begin at the same position. The stack is as long as the longest, and the others are padded.

    ```python
    Stack([Codes("codes", first_codebooks=1, offset=50300), Codes("codes", pattern="parallel")])
    ```

    `parallel` and `delayed` codes take the code channels in the order of their parts. Any other channel belongs to one
    of the parts, or to the stack's own `write`. A crop cuts all the audio of a stack at the same time.
    """

    key = "stack"
    __init__ = Part.__init__
    stack: Parts
    """The parts."""
    aligned: Annotated[bool, pydantic.Field(exclude=True)] = True
    """The audio streams run at one rate, and each example's are equally long, give or take a position. Anything else
    is an error. This key only checks, so a run can resume with another value."""

    def children(self) -> tuple[Part, ...]:
        return self.stack

    def shown_as(self) -> tuple[str, str]:
        return "audio", " + ".join(dict.fromkeys(part.shown_as()[1] for part in self.stack))

    def bind(self, binder: Binder) -> BoundPart:
        has_target = binder.loss is not False and any(part.is_target for part in self.stack)
        blank = binder.but(past_target=binder.past_target or has_target).span({})
        slots = [slot for part in self.stack if not getattr(part, "in_tokens", False) and (slot := part.slot(binder))]
        inner, streams = binder.over().but(column=0, streams=tuple(slots)), []
        for part in self.stack:
            streams.append(inner.bind([part]))
            inner = inner.after(streams[-1]).but(column=_code_columns(streams))
        _check_channels(streams)
        if self.aligned and binder.reads.rules.has("stacks_are_aligned"):
            _require_alignment(binder, streams)
        return _Stacked(blank, streams)

    @pydantic.model_validator(mode="after")
    def _holds_streams(self) -> "Stack":
        refuse_repeats(self)
        if any(isinstance(part, Stack) for child in self.stack for part in child.walk()):
            raise ValueError("a `stack` cannot hold a `stack`")
        return self


def _code_columns(streams: list[BoundPart]) -> int:
    return max((each.shape[0] for stream in streams for each in stream.channels() if each.name == "codes"), default=0)


def _check_channels(streams: list[BoundPart]) -> None:
    """Refuses streams that would write over each other's data."""
    writers: collections.Counter[str] = collections.Counter()
    for stream in streams:
        names = {ids.channel for span in stream.spans() for ids in span.ids}
        writers.update(names | {each.name for each in stream.channels() if not (each.on_request or each.label)})
    for name, count in writers.items():
        if count > 1 and name not in _CODE_CHANNELS:
            raise ConfigError(
                f"A `stack` has one channel `{name}`, and {count} of its parts write {name}. Give codes "
                "`pattern: parallel` or `delayed`, or send a part's tokens `into` another channel."
            )


def _require_alignment(binder: Binder, streams: list[BoundPart]) -> None:
    """Compares the streams that are one stretch of audio each."""
    in_time = [n for n, slot in enumerate(binder.reads.slots) if binder.snapshot.fields[slot.field].runs_in_time]
    timed = []
    for stream in streams:
        sizes = {span.size for span in stream.spans() if span.size.slot in in_time}
        if len(sizes) == 1:
            slot, per_unit, units_per_position, _ = sizes.pop()
            timed.append((slot or 0, per_unit / units_per_position))
    for (one, factor), (other, other_factor) in itertools.combinations(timed, 2):
        names = [binder.reads.slots[slot].field for slot in (one, other)]
        rate, other_rate = (binder.snapshot.fields[name].rate for name in names)
        if rate and other_rate and not math.isclose(rate * factor, other_rate * other_factor, rel_tol=1e-4):
            raise ConfigError(
                f"In a `stack`, {names[0]!r} of {binder.snapshot} takes {rate * factor:g} positions a second, and "
                f"{names[1]!r} takes {other_rate * other_factor:g}, so they would drift apart. Convert both at one "
                "frame rate. If they are not meant to keep time, give the stack `aligned: false`."
            )
        if (one, factor) != (other, other_factor):
            binder.reads.require(EquallyLong, one, other, positions_per_unit=(factor, other_factor))


class _Stacked(BoundPart):
    def __init__(self, blank: Span, streams: list[BoundPart]) -> None:
        self.own_spans, self.inner = [blank], streams

    def channels(self) -> list[Channel]:
        """Each stream declares the code channels up to its own, and the stack has those of all."""
        shape = (_code_columns(list(self.inner)),)
        channels = super().channels()
        return [dataclasses.replace(each, shape=shape) if each.name in _CODE_CHANNELS else each for each in channels]

    def lengths(self, examples: ExampleSizes) -> np.ndarray:
        return np.max([stream.lengths(examples) for stream in self.inner], axis=0)

    def expand(self, examples: ExampleSizes) -> Expansion:
        streams = [stream.expand(examples) for stream in self.inner]
        lengths, span = np.max([stream.lengths for stream in streams], axis=0), self.own_spans[0]
        loss = span.loss & (True if examples.loss is None else examples.loss)
        blank = new_copies(np.arange(len(lengths)), span=span.number, loss=loss, count=lengths)
        return Expansion(merged([blank, *(stream.copies for stream in streams)]), lengths)
