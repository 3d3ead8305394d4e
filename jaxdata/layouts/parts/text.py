"""The part for a field of tokens."""

from jaxdata.fields import TokensField
from jaxdata.layouts.engine.binder import Binder
from jaxdata.layouts.engine.channels import TEXT_MASK, TOKEN_LABELS, TOKENS
from jaxdata.layouts.engine.copies import BoundPart
from jaxdata.layouts.engine.examples import REFERENCE_TEXT, Slot
from jaxdata.layouts.engine.instructions import CopyChat, copy, fill
from jaxdata.layouts.engine.spans import IdRange, Size, Spans
from jaxdata.layouts.outputs import TextOutput
from jaxdata.layouts.parts.base import Part
from jaxdata.layouts.parts.literal import ordinary_span


class Text(Part):
    """The tokens of a text, a chat or a `tokens` field.

    ```python
    Text("text", special_tokens=True)
    ```
    """

    key = "text"
    __init__ = Part.__init__
    text: str
    """The field. If it stores which tokens have loss, as a chat does, only those are labels."""
    reference: bool = False
    """Reads the reference's text."""
    special_tokens: bool = False
    """Adds what the field's tokenizer would put round the text, such as BOS."""
    required: bool = False
    """An example whose text is empty is an error."""
    transcript: bool = True
    """The text spells out the audio, which therefore cannot be cropped. Set it to false for a description."""

    @property
    def is_text(self) -> bool:
        return True

    def slot(self, binder: Binder) -> Slot | None:
        slot = Slot(self.text, "transcript" if self.transcript else "other")
        return binder.reference_slot(slot, REFERENCE_TEXT) if self.reference else slot

    def bind(self, binder: Binder) -> BoundPart:
        slot = self.slot(binder)
        assert slot is not None
        number, field, stored = binder.read(slot, TokensField, required=self.required and not self.reference)
        writes = {TOKENS: copy(stored), TEXT_MASK: fill(True)}
        if field.has_loss:
            writes |= {TOKENS: [CopyChat(stored, as_labels=False)], TOKEN_LABELS: [CopyChat(stored, as_labels=True)]}
        tokenizer = field.tokenizer if self.special_tokens else None
        output = None if self.reference or binder.overlay else TextOutput(binder.into, slot.field)
        prefix = [ordinary_span(binder, tokenizer.prefix)] if tokenizer else []
        text = binder.span(writes, Size(number), [IdRange("text", slot.field, 0, field.size)], output=output)
        suffix = [ordinary_span(binder, tokenizer.suffix)] if tokenizer else []
        return Spans([*prefix, text, *suffix])

    def text_field(self) -> str | None:
        return self.text

    def shown_as(self) -> tuple[str, str]:
        return "text", self.text
