"""The part for continuous frames."""

import numpy as np
import pydantic

from jaxdata.errors import ConfigError
from jaxdata.fields import LatentsField, TimingsField
from jaxdata.layouts.engine.binder import Binder
from jaxdata.layouts.engine.channels import AUDIO_MASK, LOSS_MASK, STOP_LABELS, Channel
from jaxdata.layouts.engine.copies import BoundPart, Expansion, Overlaid, merged, new_copies
from jaxdata.layouts.engine.examples import REFERENCE, ExampleSizes, Slot
from jaxdata.layouts.engine.instructions import Count, copy, fill
from jaxdata.layouts.engine.requirements import TextFitsFrames
from jaxdata.layouts.engine.spans import Size, Span, Spans
from jaxdata.layouts.parts.audio import float_type
from jaxdata.layouts.parts.base import Part, Token
from jaxdata.layouts.parts.text import Text
from jaxdata.store.format.records import ranges

_UNITS = Channel("units", on_request=True)
_TIMING_VALUES, _FIRST_FRAME = 3, 2
"""A unit's timing is its first token, its end token and its first frame."""


class Latents(Part):
    """Continuous frames in the channel `latents`: a frame to a position, or a patch of several.

    ```python
    Latents("latents", patch=2)
    ```
    """

    key = "latents"
    __init__ = Part.__init__
    latents: str
    """The field, of the kind `latents`."""
    reference: bool = False
    """Reads the reference's latents."""
    token: Token = 0
    """The token on these positions."""
    text: str | None = None
    """A text field that is laid over the first of these positions. It may have as many ids as there are frames."""
    timings: str | None = None
    """A `timings` field, from which each position gets the number of its unit in the channel `units`."""
    patch: pydantic.PositiveInt | None = None
    """The frames of one position, which then has the shape `[patch, dim]`. Zeros fill up the last patch."""

    @property
    def is_target(self) -> bool:
        return not self.reference

    def names(self) -> tuple[Token | None, ...]:
        return (self.token,)

    def text_field(self) -> str | None:
        return self.text

    def slot(self, binder: Binder) -> Slot | None:
        slot = Slot(self.latents, "target")
        return binder.reference_slot(slot, REFERENCE) if self.reference else slot

    def bind(self, binder: Binder) -> BoundPart:
        slot, layout = self.slot(binder), binder.layout
        assert slot is not None
        if layout.drops_last:
            raise ConfigError("A layout with latents needs `drop_last: false`.")
        number, _, stored = binder.read(slot, LatentsField, required=not binder.when)
        dtype = stored.dtype if layout.dtype is None and not layout.normalize else float_type(binder)
        shape = (self.patch, stored.gap) if self.patch else (stored.gap,)
        channel = Channel("latents", dtype, shape, normalized=layout.normalize)
        writes = {channel: copy(stored), AUDIO_MASK: fill(True), LOSS_MASK: fill(True)}
        frames: BoundPart = Spans([binder.span(writes, Size(number, 1, self.patch or 1), token=self.token)])

        overlays, over = [], binder.over()
        if self.is_target and STOP_LABELS.name in layout.single_channels():
            frames = _WithStop(frames, over.span({STOP_LABELS: fill(1)}))
        if self.text:
            overlays.append(Text(self.text).bind(over))
            binder.reads.require(TextFitsFrames, binder.number(Slot(self.text, "transcript")), number)
        if self.timings:
            timings = binder.read(self.timings, TimingsField, required=True).slot
            binder.reads.whole_slots.add(timings)
            overlays.append(_Units(over.span({_UNITS: [Count(step=0)]}), timings, number))
        return Overlaid(frames, overlays) if overlays else frames

    @pydantic.model_validator(mode="after")
    def _options_go_together(self) -> "Latents":
        if (self.text or self.timings) and (self.patch or self.reference):
            raise ValueError("`text` and `timings` go by the example's own frames, so not with `patch` or `reference`")
        return self


class _WithStop(BoundPart):
    """Frames whose last position is marked."""

    def __init__(self, frames: BoundPart, mark: Span) -> None:
        self.inner, self.own_spans = [frames], [mark]

    def lengths(self, examples: ExampleSizes) -> np.ndarray:
        return self.inner[0].lengths(examples)

    def expand(self, examples: ExampleSizes) -> Expansion:
        copies, lengths = self.inner[0].expand(examples)
        (example,) = lengths.nonzero()
        marks = new_copies(example, span=self.own_spans[0].number, position=lengths[example] - 1, count=1)
        return Expansion(merged([copies, marks]), lengths)


class _Units(BoundPart):
    """Gives a copy for each unit of the timings, from its first frame to the next unit's."""

    def __init__(self, span: Span, timings: int, frames: int) -> None:
        self.own_spans, self._timings, self._frames = [span], timings, frames

    def lengths(self, examples: ExampleSizes) -> np.ndarray:
        return examples.sizes[:, self._frames]

    def expand(self, examples: ExampleSizes) -> Expansion:
        counts, lengths = examples.sizes[:, self._timings], self.lengths(examples)
        example = np.repeat(np.arange(len(counts)), counts)
        unit = ranges(np.zeros_like(counts), counts)
        places = examples.starts[example, self._timings] // 4 + _TIMING_VALUES * unit + _FIRST_FRAME
        first = np.maximum(examples.data.view(np.int32)[places], 0)
        end = np.where(unit + 1 < counts[example], np.roll(first, -1), lengths[example])
        copies = new_copies(example, span=self.own_spans[0].number, position=first, count=end - first, start=unit)
        return Expansion(copies, lengths)
