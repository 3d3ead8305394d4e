"""The part for waveforms."""

import ml_dtypes
import numpy as np

from jaxdata.errors import ConfigError
from jaxdata.fields import AudioField
from jaxdata.layouts.engine.binder import Binder
from jaxdata.layouts.engine.channels import AUDIO_MASK, LOSS_MASK, Channel
from jaxdata.layouts.engine.copies import BoundPart
from jaxdata.layouts.engine.examples import REFERENCE, Slot
from jaxdata.layouts.engine.instructions import copy, fill
from jaxdata.layouts.engine.reads import FieldRead
from jaxdata.layouts.engine.spans import Size, Spans
from jaxdata.layouts.parts.base import Part, Token


class Audio(Part):
    """A waveform, with a position for each sample in the channel `audio`.

    ```python
    Layout(parts=[Audio("audio")], arrays={"audio": "audio", "attention_mask": "attention_mask"}, counters=False)
    ```
    """

    key = "audio"
    __init__ = Part.__init__
    audio: str
    """The field, of the kind `audio` and with one audio channel."""
    reference: bool = False
    """Reads the reference's waveform."""
    token: Token = 0
    """The token on these positions."""

    @property
    def is_target(self) -> bool:
        return not self.reference

    def slot(self, binder: Binder) -> Slot | None:
        slot = Slot(self.audio, "target", AudioField.count_column)
        return binder.reference_slot(slot, REFERENCE) if self.reference else slot

    def bind(self, binder: Binder) -> BoundPart:
        slot = self.slot(binder)
        assert slot is not None
        number, _, stored = read_mono(binder, slot, required=not (binder.when or self.reference))
        writes = {Channel("audio", float_type(binder)): copy(stored), AUDIO_MASK: fill(True), LOSS_MASK: fill(True)}
        return Spans([binder.span(writes, Size(number), token=self.token)])


def read_mono(binder: Binder, slot: Slot, required: bool = False) -> FieldRead:
    """Has a waveform read, and refuses one of several audio channels."""
    read = binder.read(slot, AudioField, required)
    if (read.field.channels or 1) > 1:
        raise ConfigError(
            f"A waveform in a layout takes one channel, and the field {slot.field!r} of {binder.snapshot} has "
            f"{read.field.channels}. Convert a field for each, with `channel: 0` and `channel: 1`."
        )
    return read


def float_type(binder: Binder) -> np.dtype:
    """The type that the layout's key `dtype` asks for."""
    return np.dtype(ml_dtypes.bfloat16 if binder.layout.dtype == "bfloat16" else np.float32)
