"""The part for continuous frames."""

import numpy as np
import pydantic

from jaxdata.layouts.engine import instructions
from jaxdata.layouts.engine.binder import Binder
from jaxdata.layouts.engine.examples import REFERENCE, ExampleSizes, Slot
from jaxdata.layouts.engine.runs import BoundPart, Expansion, Overlaid, merged, new_runs
from jaxdata.layouts.engine.spans import Size, Span, Spans
from jaxdata.layouts.parts.base import Part, Token
from jaxdata.layouts.parts.text import Text
from jaxdata.store.format.records import ranges

_TIMING_VALUES, _FIRST_FRAME = 3, 2
"""A unit's timing is its first token, its end token and its first frame."""


class Latents(Part):
    """A `latents` field: a frame per position, or a patch of several."""

    key = "latents"
    __init__ = Part.__init__
    latents: str
    reference: bool = False
    token: Token = 0
    """The token channel on these positions."""
    text: str | None = None
    """A text field that is laid over the first of these positions."""
    timings: str | None = None
    """A `timings` field, from which each position gets the number of its unit."""
    patch: pydantic.PositiveInt | None = None
    """The frames of one position, which then has the shape `[patch, dim]`. Zeros fill up the last patch."""

    @property
    def is_target(self) -> bool:
        return not self.reference

    def channels(self) -> tuple[str, ...]:
        return ("latents",)

    def names(self) -> tuple[Token | None, ...]:
        return (self.token,)

    def text_field(self) -> str | None:
        return self.text

    def slot(self, binder: Binder) -> Slot | None:
        slot = Slot(self.latents, "target")
        return binder.reference_slot(slot, REFERENCE) if self.reference else slot

    def bind(self, binder: Binder) -> BoundPart:
        slot = self.slot(binder)
        assert slot is not None
        number, field, stored = binder.read(slot, ("latents",), required=not binder.when)
        shape = (self.patch, stored.gap) if self.patch else (stored.gap,)
        binder.found.floats.setdefault("latents", []).append((shape, np.dtype(field.dtype)))
        writes = {"latents": [instructions.floats(stored)], "audio_mask": [instructions.fill(True)]}
        writes["loss_mask"] = [instructions.fill(True)]
        markers = []
        if binder.column is None:
            markers = [binder.vocabulary.filler(self.token)]
            writes["tokens"] = [instructions.fill(markers[0].first)]
        frames: BoundPart = Spans([binder.span(writes, markers, size=Size(number, 1, self.patch or 1))])
        if self.is_target and "stop_labels" in binder.layout.single_channels():
            frames = _WithStop(frames, binder.span({"stop_labels": [instructions.fill(1)]}, overlay=True))

        overlays, over = [], binder.but(overlay=True)
        if self.text:
            overlays.append(Text(self.text).bind(over))
            binder.reads.overlays.append((binder.reads.number(Slot(self.text, "transcript")), number))
        if self.timings:
            timings, _, _ = binder.read(Slot(self.timings, "other"), ("timings",), required=True)
            overlays.append(_Units(over.span({"units": [instructions.number()]}), timings, number))
        return Overlaid(frames, overlays) if overlays else frames

    @pydantic.model_validator(mode="after")
    def _options_go_together(self) -> "Latents":
        if (self.text or self.timings) and (self.patch or self.reference):
            raise ValueError("`text` and `timings` go by the example's own frames, so not with `patch` or `reference`")
        return self


class _WithStop:
    """Frames whose last position is marked."""

    def __init__(self, frames: BoundPart, mark: Span) -> None:
        self._frames, self._mark = frames, mark

    def lengths(self, examples: ExampleSizes) -> np.ndarray:
        return self._frames.lengths(examples)

    def expand(self, examples: ExampleSizes) -> Expansion:
        runs, lengths = self._frames.expand(examples)
        marks = new_runs(runs["example"], span=self._mark.number, position=runs["count"] - 1, count=1)
        return Expansion(merged([runs, marks]), lengths)


class _Units:
    """A run for each unit of the timings, from its first frame to the next unit's."""

    def __init__(self, span: Span, timings: int, frames: int) -> None:
        self._span, self._timings, self._frames = span, timings, frames

    def lengths(self, examples: ExampleSizes) -> np.ndarray:
        return examples.sizes[:, self._frames]

    def expand(self, examples: ExampleSizes) -> Expansion:
        counts, lengths = examples.sizes[:, self._timings], self.lengths(examples)
        example = np.repeat(np.arange(len(counts)), counts)
        unit = ranges(np.zeros_like(counts), counts)
        places = examples.starts[example, self._timings] // 4 + _TIMING_VALUES * unit + _FIRST_FRAME
        first = np.maximum(examples.data.view(np.int32)[places], 0)
        end = np.where(unit + 1 < counts[example], np.roll(first, -1), lengths[example])
        runs = new_runs(example, span=self._span.number, position=first, count=end - first, start=unit)
        return Expansion(runs, lengths)
