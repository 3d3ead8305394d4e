"""Parts that are the same in every example."""

from collections.abc import Sequence
from typing import Annotated

from jaxdata.configuration import as_tuple
from jaxdata.layouts.engine import instructions
from jaxdata.layouts.engine.binder import Binder
from jaxdata.layouts.engine.runs import BoundPart
from jaxdata.layouts.engine.spans import Ids, Size, Span, Spans
from jaxdata.layouts.parts.base import Part, Token


class Tokens(Part):
    """Literal tokens."""

    key = "tokens"
    __init__ = Part.__init__
    tokens: Annotated[tuple[Token, ...], as_tuple]
    ordinary: bool = False
    """They are meant as text, so the tokenizer's ordinary tokens may be among them."""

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
    """Literal text, tokenised on its own by the dataset's tokenizer."""

    key = "string"
    __init__ = Part.__init__
    string: str

    def bind(self, binder: Binder) -> BoundPart:
        return Spans([ordinary_span(binder, binder.vocabulary.string(self.string))])

    def names(self) -> tuple[Token | None, ...]:
        return (self.string,)

    def shown_as(self) -> tuple[str, str]:
        return "literal", self.string


def ordinary_span(binder: Binder, tokens: Sequence[int]) -> Span:
    """Literal tokens that belong to the text."""
    return _span(binder, [Ids("ordinary", "", token, token + 1) for token in tokens])


def _span(binder: Binder, ids: Sequence[Ids]) -> Span:
    writes = {"tokens": [instructions.literal([each.first for each in ids])]}
    return binder.span(writes, ids, size=Size(extra=len(ids)))
