"""Parts that are the same in every example."""

from collections.abc import Sequence
from typing import Annotated

from jaxdata.configuration import as_tuple
from jaxdata.layouts.engine.binder import Binder
from jaxdata.layouts.engine.channels import TOKENS
from jaxdata.layouts.engine.copies import BoundPart
from jaxdata.layouts.engine.instructions import literal
from jaxdata.layouts.engine.spans import IdRange, Size, Span, Spans
from jaxdata.layouts.parts.base import Part, Token


class Tokens(Part):
    """Literal tokens, such as the markers round a text.

    ```python
    Tokens(["<|im_end|>", 50257])
    ```
    """

    key = "tokens"
    __init__ = Part.__init__
    tokens: Annotated[tuple[Token, ...], as_tuple]
    """One token or a list. Each is an id, or a name from the layout's `specials` or the dataset's tokenizer."""
    ordinary: bool = False
    """They are meant as text, so the ids of the tokenizer's ordinary tokens may be among them."""

    @property
    def is_text(self) -> bool:
        return True

    def bind(self, binder: Binder) -> BoundPart:
        markers = [binder.vocabulary.marker(token) for token in self.tokens]
        if self.ordinary:
            return Spans([ordinary_span(binder, [each.first for each in markers])])
        return Spans([_span(binder, markers)])

    def names(self) -> tuple[Token | None, ...]:
        return self.tokens

    def shown_as(self) -> tuple[str, str]:
        return "literal", " ".join(map(str, self.tokens))


class String(Part):
    """Literal text, such as an instruction.

    ```python
    String("Speak out the provided text.")
    ```
    """

    key = "string"
    __init__ = Part.__init__
    string: str
    """The text. The dataset's tokenizer tokenises it on its own, unless the layout's `specials` has its ids."""

    @property
    def is_text(self) -> bool:
        return True

    def bind(self, binder: Binder) -> BoundPart:
        return Spans([ordinary_span(binder, binder.vocabulary.string(self.string))])

    def names(self) -> tuple[Token | None, ...]:
        return (self.string,)

    def shown_as(self) -> tuple[str, str]:
        return "literal", self.string


def ordinary_span(binder: Binder, tokens: Sequence[int]) -> Span:
    """A span of literal tokens that belong to the text."""
    return _span(binder, [IdRange("ordinary", "", token, token + 1) for token in tokens])


def _span(binder: Binder, ids: Sequence[IdRange]) -> Span:
    return binder.span({TOKENS: literal([each.first for each in ids])}, Size(extra=len(ids)), ids)
