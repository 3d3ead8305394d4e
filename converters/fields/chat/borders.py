"""The borders of the replies in a rendered chat, and the tokens that lie between them."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from converters.fields.vocabulary import refusal
from converters.reading.rows import BadRow, Rows, cells
from jaxdata.fields import Ragged
from jaxdata.text.encoder import Encoder, any_of

START, END = "\ud800", "\ud801"
"""They stand round each stretch with loss. No valid text holds a lone surrogate, so no message can spell them."""
PAUSE, RESUME = "\ud803", "\ud804"
"""They stand round a tool's result that a template writes inside the assistant's turn."""
GUARD = "\ud802"
"""Is put inside a special token that a message spells, so that only the template's own become tokens."""
STRETCH = re.compile(f"{START}([^{START}{END}]*){END}")


class _Border(NamedTuple):
    """Where a reply starts or ends. It is found among the tokens from the special token before it."""

    specials: int
    """How many special tokens precede it."""
    since: str
    """The text from the last of those, or from the start, up to the border."""


class _Chat(NamedTuple):
    text: str
    """With the encoder's marks in place of special tokens."""
    specials: int
    borders: list[_Border]
    """A start and an end for each reply."""


class ChatEncoder:
    """Tokenises each rendered chat as one string. A token has loss if any of its characters lies in a stretch."""

    def __init__(self, name: str, encoder: Encoder) -> None:
        self._name, self._encoder = name, encoder
        self.specials = {token: number for token, number in encoder.specials.items() if number != encoder.unknown}
        self._pieces = any_of([*self.specials, START, END])

    def __call__(self, rendered: list[str | None], rows: Rows) -> tuple[Ragged, np.ndarray]:
        """The ids of the rows, and which of them have loss."""
        chats = [None if text is None else self._split(text) for text in rendered]
        tokens = self._encoder.encode([chat and chat.text for chat in chats], refusal(self._name, rows))
        return tokens, self._loss(chats, tokens, rows)

    def _split(self, rendered: str) -> _Chat:
        done: list[str] = []
        borders: list[_Border] = []
        since, specials = "", 0
        for piece in self._pieces.split(rendered):
            if piece in (START, END):
                borders.append(_Border(specials, since))
            elif piece in self.specials:
                done.append(since)
                since, specials = self._encoder.mark(piece, self.specials[piece]), specials + 1
            else:
                since += piece.replace(GUARD, "")
        return _Chat("".join([*done, since]), specials, borders)

    def _loss(self, chats: list[_Chat | None], tokens: Ragged, rows: Rows) -> np.ndarray:
        ids, ends = tokens.values, np.cumsum(tokens.lengths).tolist()
        is_special = np.isin(ids, list(self.specials.values()))
        special_places = np.flatnonzero(is_special).tolist()
        specials_before = np.append(0, np.cumsum(is_special))
        leads = self._tokens_of({border.since for chat in chats if chat for border in chat.borders})
        loss = np.zeros(len(ids), bool)
        for row, chat in enumerate(chats):
            if chat is None or row in rows.rejected:
                continue
            first, end = ends[row - 1] if row else 0, ends[row]
            earlier = int(specials_before[first])
            if specials_before[end] - earlier != chat.specials:
                rows.reject(row, "text_encoding_error", f"{self._name}: the tokenizer made a special token of its text")
                continue
            places = []
            for number, border in enumerate(chat.borders):
                anchor = special_places[earlier + border.specials - 1] if border.specials else first
                before, crossed = self._tokens_before(leads[border.since], ids[anchor:end])
                is_end = number % 2 == 1
                places.append(anchor + before + (is_end and crossed))
            for start, stop in zip(places[::2], places[1::2], strict=True):
                loss[start:stop] = True
        return loss

    def _tokens_before(self, lead: list[int], ids: np.ndarray) -> tuple[int, bool]:
        """How many of `ids` lie before a border, and whether the next one lies across it.

        `lead` is the text up to the border, tokenised alone. Its last tokens may merge with what follows.
        """
        if ids[: len(lead)].tolist() == lead:
            return len(lead), False
        spelling = self._encoder.tokenizer.id_to_token
        left = sum(len(spelling(each) or "") for each in lead)
        for count, each in enumerate(ids):
            if (size := len(spelling(each) or "")) > left:
                return count, left > 0
            left -= size
        return len(ids), False

    def _tokens_of(self, texts: Iterable[str]) -> dict[str, list[int]]:
        listed = list(texts)
        tokens = self._encoder.encode(listed, lambda *_: None)  # the whole chat is refused too
        return {text: ids.tolist() for text, ids in zip(listed, cells(tokens), strict=False)}


def require_borders(rendered: str) -> str:
    """The same text, if it has stretches with loss and their borders come in pairs."""
    if not 0 < len(STRETCH.findall(rendered)) == rendered.count(START) == rendered.count(END):
        raise BadRow("template_error", "the assistant's turns cannot be located in what the template wrote")
    return rendered
