"""The part for a field of tokens."""

from jaxdata.fields import TOKEN_KINDS
from jaxdata.layouts.engine import instructions
from jaxdata.layouts.engine.binder import Binder
from jaxdata.layouts.engine.examples import REFERENCE_TEXT, Slot
from jaxdata.layouts.engine.runs import BoundPart
from jaxdata.layouts.engine.spans import Ids, Size, Spans
from jaxdata.layouts.generation import TextOutput
from jaxdata.layouts.parts.base import Part
from jaxdata.layouts.parts.literal import ordinary_span


class Text(Part):
    """A `text`, `chat` or `tokens` field. Where the field tells which tokens have loss, only those are labels."""

    key = "text"
    __init__ = Part.__init__
    text: str
    reference: bool = False
    special_tokens: bool = False
    """Adds what the tokenizer would put round the text, such as BOS."""
    required: bool = False
    """An example whose text is empty is an error."""
    transcript: bool = True
    """The text spells out the audio, which therefore cannot be cropped."""

    def slot(self, binder: Binder) -> Slot | None:
        slot = Slot(self.text, "transcript" if self.transcript else "other")
        return binder.reference_slot(slot, REFERENCE_TEXT) if self.reference else slot

    def bind(self, binder: Binder) -> BoundPart:
        slot = self.slot(binder)
        assert slot is not None
        number, field, stored = binder.read(slot, TOKEN_KINDS, required=self.required and not self.reference)
        writes = {"tokens": [instructions.tokens(stored)], "text_mask": [instructions.fill(True)]}
        if field.has_loss:
            writes["tokens"] = [instructions.chat(stored, labels=False)]
            writes["token_labels"] = [instructions.chat(stored, labels=True)]
        tokenizer = field.tokenizer if self.special_tokens else None
        prefix = [ordinary_span(binder, tokenizer.prefix)] if tokenizer else []
        text = binder.span(writes, [Ids("text", slot.field, 0, field.size)], size=Size(number))
        suffix = [ordinary_span(binder, tokenizer.suffix)] if tokenizer else []
        if text.loss and not (self.reference or text.overlay):
            binder.found.outputs.append(TextOutput(text, slot.field))
        return Spans([*prefix, text, *suffix])

    def text_field(self) -> str | None:
        return self.text

    def shown_as(self) -> tuple[str, str]:
        return "text", self.text
