"""The part that teaches a model to fill in the middle of a text."""

from typing import Annotated

import numpy as np
import pydantic

from jaxdata.errors import ConfigError
from jaxdata.layouts.engine.binder import Binder
from jaxdata.layouts.engine.copies import BoundPart, Expansion, between, merged, moved
from jaxdata.layouts.engine.examples import ExampleSizes, Slot
from jaxdata.layouts.parts.base import Part, Token
from jaxdata.layouts.parts.literal import Tokens
from jaxdata.layouts.parts.text import Text

_Share = Annotated[float, pydantic.Field(ge=0, le=1)]
_PIECES = ("prefix", "suffix", "middle")


class Fim(Part):
    """A text that is sometimes cut at two random tokens, and written with its middle last.

    ```python
    Fim("text", rate=0.5)  # <|fim_prefix|> prefix <|fim_suffix|> suffix <|fim_middle|> middle
    ```

    The draw is new in each epoch. Every token keeps its loss, and the three markers have loss too.
    """

    key = "fim"
    __init__ = Part.__init__
    fim: str
    """The text field. It cannot be a chat."""
    rate: _Share = 0.5
    """The share of the examples that are rearranged."""
    suffix_first: _Share = 0
    """The share of the rearranged examples that read `<prefix> <suffix> suffix <middle> prefix middle`."""
    tokens: tuple[Token, Token, Token] | None = None
    """The markers before the prefix, the suffix and the middle. The default is `<|fim_prefix|>`, `<|fim_suffix|>` and
    `<|fim_middle|>`, or `<fim_prefix>` and so on where the tokenizer has those."""

    @property
    def is_text(self) -> bool:
        return True

    def names(self) -> tuple[Token | None, ...]:
        return self.tokens or tuple(f"<|fim_{piece}|>" for piece in _PIECES)

    def slot(self, binder: Binder) -> Slot | None:
        return Text(self.fim).slot(binder)

    def text_field(self) -> str | None:
        return self.fim

    def shown_as(self) -> tuple[str, str]:
        return "text", self.fim

    def bind(self, binder: Binder) -> BoundPart:
        salt, tokens = binder.numbers.next, self.names()
        if not self.tokens and binder.vocabulary.knows("<fim_prefix>"):
            tokens = tuple(f"<fim_{piece}>" for piece in _PIECES)
        # The text is bound last, since the first literal after it is taken for the token that ends it.
        *markers, text = (binder.bind([part]) for part in (*map(Tokens, tokens), Text(self.fim)))
        if binder.snapshot.fields[self.fim].has_loss:
            raise ConfigError(f"`fim` is for documents, and the field {self.fim!r} of {binder.snapshot} holds chats.")
        return _Rearranged(self, [text, *markers], salt)


class _Rearranged(BoundPart):
    """`inner` are the text and the three markers. Each has a span, whose number is the salt of one draw."""

    is_random = True

    def __init__(self, part: Fim, inner: list[BoundPart], salt: int) -> None:
        self.inner, self._rate, self._suffix_first = inner, part.rate, part.suffix_first
        self._salts = range(salt + (1 << 48), salt + (1 << 48) + 4)  # apart from those of a choice round it

    def lengths(self, examples: ExampleSizes) -> np.ndarray:
        lengths = self.inner[0].lengths(examples)
        drawn = self._rate > 0 if examples.noise is None else examples.uniform(self._salts[0]) < self._rate
        return lengths + len(_PIECES) * (drawn & (lengths > 0))

    def expand(self, examples: ExampleSizes) -> Expansion:
        text, length = self.inner[0].expand(examples)
        if examples.noise is None:
            return Expansion(text, length)
        chance, order, *cuts = map(examples.uniform, self._salts)
        drawn, suffix_first = (chance < self._rate) & (length > 0), order < self._suffix_first
        # A text that is not drawn is all prefix, and stays where it is.
        low, high = np.where(drawn, np.sort(np.array(cuts) * (length + 1), axis=0).astype(np.int64), length)
        suffix = length - high
        prefix_at = np.where(suffix_first, 3 + suffix, 1) * drawn
        suffix_at, middle_at = np.where(suffix_first, 2, 2 + low), 3 + low + suffix

        lists, owner = [], text["example"]
        for begin, end, at in ((0 * low, low, prefix_at), (low, high, middle_at), (high, length, suffix_at)):
            lists.append(moved(between(text, begin[owner], end[owner]), at - begin))
        for marker, at in zip(self.inner[1:], (0 * low, suffix_at - 1, suffix_at + suffix), strict=True):
            copies = marker.expand(examples).copies
            lists.append(moved(copies[drawn[copies["example"]]], at))
        return Expansion(merged(lists), length + len(_PIECES) * drawn)
