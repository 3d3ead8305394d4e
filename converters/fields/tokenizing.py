"""Tokenising in batches, so that no text becomes a special token unless the config says so."""

import itertools
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from tokenizers import AddedToken, Tokenizer

from converters.rows import Rows
from jaxdata.store.examples import Ragged

_PIECE_CHARS = 1 << 15
"""A longer text is tokenised in pieces: `tokenizers` takes a hundred times a text's size, and one core."""
_CALL_CHARS = 1 << 20
_CONTEXT_CHARS = 256
_CUT = re.compile(r"(?<=\S)\s|(?<=\w)[^\w\s]")


class Encoder:
    """Tokenises with every special token read as plain text. `mark` gives text that does become a given id."""

    def __init__(self, text: bytes, size: int) -> None:
        self._tokenizer = Tokenizer.from_buffer(text)
        self._tokenizer.encode_special_tokens = True
        self._size = size
        added = self._tokenizer.get_added_tokens_decoder()
        self._added = {token.content: token for token in added.values()}
        self.specials = {token.content: number for number, token in added.items() if token.special}
        self.unknown = unknown_id(self._tokenizer)
        # Some models hold special tokens in their own vocabulary too, and would match them there.
        model = self._tokenizer.model
        in_model = {token: n for token, n in self.specials.items() if model.token_to_id(token) is not None}
        self._forbidden = {token: n for token, n in in_model.items() if n != self.unknown and len(token) > 1}
        self._marks: dict[tuple[str, int], str] = {}
        self._meanings: dict[int, int] = {}

    def mark(self, token: str, number: int) -> str:
        """A stand-in for the token, which no source can spell since it is random."""
        while (token, number) not in self._marks:
            mark, like = f"\U000f0000{secrets.token_hex(8)}\U000f0001", self._added.get(token, AddedToken(token))
            self._tokenizer.add_tokens([AddedToken(mark, lstrip=like.lstrip, rstrip=like.rstrip, normalized=False)])
            # In a vocabulary with gaps, the first new ids may be taken.
            if (given := self._tokenizer.token_to_id(mark) or 0) >= self._size:
                self._marks[token, number], self._meanings[given] = mark, number
        return self._marks[token, number]

    def marker(self, tokens: Mapping[str, int]) -> "Marker":
        return Marker(self, tokens)

    def encode(self, texts: list[str | None], rows: Rows, name: str) -> Ragged:
        """A null, and a text that the tokenizer refuses, have no ids."""
        arrays, lengths = [np.zeros(0, np.int32)], np.zeros(len(texts), np.int64)
        for pieces in _calls(self._pieces(texts)):
            encoded = self._encode(pieces, rows, name)
            sizes = np.fromiter(map(len, encoded), np.int64, len(encoded))
            ids = np.fromiter(itertools.chain.from_iterable(encoded), np.int32, sizes.sum())
            if self._forbidden and np.isin(ids, list(self._forbidden.values())).any():
                encoded = [self._unspelled(each) for each in encoded]
                sizes = np.fromiter(map(len, encoded), np.int64, len(encoded))
                ids = np.fromiter(itertools.chain.from_iterable(encoded), np.int32, sizes.sum())
            np.add.at(lengths, [piece[0] for piece in pieces], sizes)
            marked = np.flatnonzero(ids >= self._size)
            ids[marked] = [self._meanings[each] for each in ids[marked].tolist()]
            arrays.append(ids)
        return Ragged(np.concatenate(arrays), lengths)

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def _encode(self, pieces: list[tuple[int, str, int]], rows: Rows, name: str) -> list[list[int]]:
        try:
            encodings = self._tokenizer.encode_batch_fast([piece[1] for piece in pieces], add_special_tokens=False)
        except Exception as error:  # `tokenizers` raises plain exceptions
            if len(pieces) > 1:
                return [ids for piece in pieces for ids in self._encode([piece], rows, name)]
            strange = sorted({char for char in pieces[0][1] if self._tokenizer.token_to_id(char) is None})
            detail = f"the vocabulary lacks {''.join(strange)[:20]!r}" if "nk" in str(error) else str(error)
            rows.reject(pieces[0][0], "text_encoding_error", f"{name}: {detail}")
            return [[]]
        return [each.ids[skip:] if skip else each.ids for each, (_, _, skip) in zip(encodings, pieces, strict=True)]

    def _unspelled(self, ids: list[int]) -> list[int]:
        """With each special token that the model matched replaced by the tokens of its characters."""
        spellings = {number: token for token, number in self._forbidden.items()}
        if spellings.keys().isdisjoint(ids):
            return ids
        return [n for each in ids for n in (self._spelled(spellings[each]) if each in spellings else [each])]

    def _spelled(self, token: str) -> list[int]:
        known = (self._tokenizer.token_to_id(char) for char in token)
        return [number for number in (self.unknown if each is None else each for each in known) if number is not None]

    def _pieces(self, texts: list[str | None]) -> Iterator[tuple[int, str, int]]:
        """The row, the text, and how many of its first tokens are only context."""
        for row, text in enumerate(texts):
            if not text:
                continue
            first = skip = 0
            while len(text) - first > 2 * _PIECE_CHARS and (cut := self._cut(text, first + _PIECE_CHARS)):
                yield row, text[first : cut[0]], skip
                first, skip = cut[0] - _CONTEXT_CHARS, cut[1]
            yield row, text[first:], skip

    def _cut(self, text: str, start: int) -> tuple[int, int] | None:
        """A place after a word where what follows changes no earlier token, and the tokens in its context."""
        for _ in range(1000):
            if not (match := _CUT.search(text, start, len(text) - _CONTEXT_CHARS)):
                break
            place = match.start()
            try:
                before = self._ids(text[place - _CONTEXT_CHARS : place])
                both = self._ids(text[place - _CONTEXT_CHARS : place + _CONTEXT_CHARS])
            except Exception:  # the text as a whole is refused, and rejected then
                break
            if before and both[: len(before)] == before:
                return place, len(before)
            start = place + 1
        return None


class Marker:
    """Replaces the spellings of some tokens with the encoder's marks for their ids."""

    def __init__(self, encoder: Encoder, tokens: Mapping[str, int]) -> None:
        self._encoder, self._tokens = encoder, tokens
        self._pattern = re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))))

    def __call__(self, text: str) -> str:
        if not self._tokens:
            return text
        return self._pattern.sub(lambda match: self._encoder.mark(match[0], self._tokens[match[0]]), text)


def unknown_id(tokenizer: Tokenizer) -> int | None:
    named = getattr(tokenizer.model, "unk_token", "<unk>")
    return None if named is None else tokenizer.token_to_id(named)


def _calls(pieces: Iterable[tuple[int, str, int]]) -> Iterator[list[tuple[int, str, int]]]:
    call, size = [], 0
    for piece in pieces:
        call.append(piece)
        size += len(piece[1])
        if size >= _CALL_CHARS:
            yield call
            call, size = [], 0
    if call:
        yield call
