"""The part for waveforms."""

import numpy as np

from jaxdata.errors import ConfigError
from jaxdata.layouts.engine import instructions
from jaxdata.layouts.engine.binder import Binder
from jaxdata.layouts.engine.examples import REFERENCE, Slot
from jaxdata.layouts.engine.runs import BoundPart
from jaxdata.layouts.engine.spans import Size, Spans
from jaxdata.layouts.parts.base import Part, Token


class Audio(Part):
    """An `audio` field, with a position for each sample."""

    key = "audio"
    __init__ = Part.__init__
    audio: str
    reference: bool = False
    token: Token = 0
    """The token channel on these positions."""

    @property
    def is_target(self) -> bool:
        return not self.reference

    def channels(self) -> tuple[str, ...]:
        return ("audio",)

    def names(self) -> tuple[Token | None, ...]:
        return (self.token,)

    def slot(self, binder: Binder) -> Slot | None:
        slot = Slot(self.audio, "target", "samples")
        return binder.reference_slot(slot, REFERENCE) if self.reference else slot

    def bind(self, binder: Binder) -> BoundPart:
        slot = self.slot(binder)
        assert slot is not None
        number, field, stored = binder.read(slot, ("audio",), required=not (binder.when or self.reference))
        if (field.channels or 1) > 1:
            raise ConfigError(
                f"An `audio` part takes one channel, and the field {slot.field!r} of {binder.snapshot} has "
                f"{field.channels}. Convert a field for each, with `channel: 0` and `channel: 1`."
            )
        binder.found.floats.setdefault("audio", []).append(((), np.dtype(np.float32)))
        marker = binder.vocabulary.filler(self.token)
        writes = {
            "audio": [instructions.floats(stored)],
            "tokens": [instructions.fill(marker.first)],
            "audio_mask": [instructions.fill(True)],
            "loss_mask": [instructions.fill(True)],
        }
        return Spans([binder.span(writes, [marker], size=Size(number))])
