"""Tokenising in batches, so that no text becomes a special token unless the config says so."""

import contextlib
import itertools
import re
import secrets
from collections.abc import Mapping

import numpy as np
from tokenizers import AddedToken, Tokenizer

from converters.fields.words import Words, separators
from converters.reading.rows import Rows
from jaxdata.store.format.examples import Ragged
from jaxdata.store.format.records import ranges

_PIECE_CHARS = 1 << 15
"""A longer text is tokenised in pieces: `tokenizers` takes a hundred times a text's size, and one core."""
_CALL_CHARS = 1 << 20
_JOINED_WORDS = 64
_CONTEXT_CHARS = 256
_CUT = re.compile(r"(?<=\S)\s|(?<=\w)[^\w\s]")


class Encoder:
    """Tokenises with every special token read as plain text. `mark` gives text that does become a given id."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        """It changes the tokenizer."""
        self._tokenizer = tokenizer
        self._tokenizer.encode_special_tokens = True
        added = self._tokenizer.get_added_tokens_decoder()
        self._added, self._added_ids = {token.content: token for token in added.values()}, set(added)
        self.specials = {token.content: number for number, token in added.items() if token.special}
        self.unknown = unknown_id(self._tokenizer)
        # Some models hold special tokens in their own vocabulary too, and would match them there.
        model = self._tokenizer.model
        in_model = {token: n for token, n in self.specials.items() if model.token_to_id(token) is not None}
        self._forbidden = {token: n for token, n in in_model.items() if n != self.unknown and len(token) > 1}
        self._marks: dict[tuple[str, int], str] = {}
        self._meanings: dict[int, int] = {}
        self._words = Words(self._each_word, between) if (between := separators(self._tokenizer)) else None
        self._word_end = self._new_mark(AddedToken("")) if self._words else ("", -1)

    def mark(self, token: str, number: int) -> str:
        """A stand-in for the token, which no source can spell since it is random."""
        if (token, number) not in self._marks:
            self._marks[token, number], given = self._new_mark(self._added.get(token, AddedToken(token)))
            self._meanings[given] = number
        return self._marks[token, number]

    def _new_mark(self, like: AddedToken) -> tuple[str, int]:
        while True:
            mark = f"\U000f0000{secrets.token_hex(8)}\U000f0001"
            self._tokenizer.add_tokens([AddedToken(mark, lstrip=like.lstrip, rstrip=like.rstrip, normalized=False)])
            given = self._tokenizer.token_to_id(mark) or 0
            # In a vocabulary with gaps, the first new ids may be taken.
            if given not in self._added_ids and self._tokenizer.model.id_to_token(given) is None:
                return mark, given

    def marker(self, tokens: Mapping[str, int]) -> "Marker":
        return Marker(self, tokens)

    def encode(self, texts: list[str | None], rows: Rows, name: str, dtype: str | None) -> Ragged:
        """A null, and a text that the tokenizer refuses, have no ids."""
        arrays, lengths = [np.zeros(0, dtype)], np.zeros(len(texts), np.int64)
        pieces, owners, skips = self._pieces(texts)
        calls = np.cumsum(np.fromiter(map(len, pieces), np.int64, len(pieces))) // _CALL_CHARS
        for first, end in itertools.pairwise([*np.flatnonzero(np.diff(calls, prepend=-1)), len(pieces)]):
            ids, sizes = self._encode(owners[first:end], pieces[first:end], rows, name)
            if skips[first:end].any():
                left = np.maximum(sizes - skips[first:end], 0)
                ids, sizes = ids[ranges(np.cumsum(sizes) - left, left)], left
            if self._forbidden and np.isin(ids, list(self._forbidden.values())).any():
                ids, sizes = _flattened(
                    [self._unspelled(each.tolist()) for each in np.split(ids, np.cumsum(sizes)[:-1])]
                )
            np.add.at(lengths, owners[first:end], sizes)
            if self._meanings:
                marked = np.flatnonzero(ids >= min(self._meanings))
                ids[marked] = [self._meanings.get(each, each) for each in ids[marked].tolist()]
            arrays.append(ids.astype(dtype))
        del pieces
        return Ragged(np.concatenate(arrays), lengths)

    def _batch(self, texts: list[str]) -> list[list[int]]:
        return [each.ids for each in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    def _each_word(self, words: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """A mark parts two words as fully as two calls would, and costs far less than a result for each."""
        mark, number = self._word_end
        joined = [
            mark.join(words[first : first + _JOINED_WORDS]) + mark for first in range(0, len(words), _JOINED_WORDS)
        ]
        ids, _ = _flattened(self._batch(joined))
        return ids[ids != number], np.diff(np.flatnonzero(ids == number), prepend=-1) - 1

    def _encode(self, owners: np.ndarray, texts: list[str], rows: Rows, name: str) -> tuple[np.ndarray, np.ndarray]:
        # `tokenizers` raises plain exceptions, and for the whole batch.
        with contextlib.suppress(Exception):
            return (self._words and self._words.encode(texts)) or _flattened(self._batch(texts))
        encoded: list[list[int]] = []
        for row, text in zip(owners, texts, strict=True):
            try:
                encoded += self._batch([text])
            except Exception as error:
                strange = sorted({char for char in text if self._tokenizer.token_to_id(char) is None})
                detail = f"the vocabulary lacks {''.join(strange)[:20]!r}" if "unk" in str(error).lower() else error
                rows.reject(row, "text_encoding_error", f"{name}: {detail}")
                encoded.append([])
        return _flattened(encoded)

    def _unspelled(self, ids: list[int]) -> list[int]:
        """With each special token that the model matched replaced by the tokens of its characters."""
        spellings = {number: token for token, number in self._forbidden.items()}
        if spellings.keys().isdisjoint(ids):
            return ids
        return [n for each in ids for n in (self._spelled(spellings[each]) if each in spellings else [each])]

    def _spelled(self, token: str) -> list[int]:
        known = (self._tokenizer.token_to_id(char) for char in token)
        return [number for number in (self.unknown if each is None else each for each in known) if number is not None]

    def _pieces(self, texts: list[str | None]) -> tuple[list[str], np.ndarray, np.ndarray]:
        """The texts with long ones cut up, each piece's row, and how many of its first tokens are only context."""
        pieces, counts, skips = [], np.ones(len(texts), np.int64), {}
        for row, text in enumerate(texts):
            first, text = 0, text or ""
            while len(text) - first > 2 * _PIECE_CHARS and (cut := self._cut(text, first + _PIECE_CHARS)):
                pieces.append(text[first : cut[0]])
                first, skips[len(pieces)] = cut[0] - _CONTEXT_CHARS, cut[1]
                counts[row] += 1
            pieces.append(text[first:])
        skipped = np.zeros(len(pieces), np.int64)
        skipped[list(skips)] = list(skips.values())
        return pieces, np.repeat(np.arange(len(texts)), counts), skipped

    def _cut(self, text: str, start: int) -> tuple[int, int] | None:
        """A place after a word where what follows changes no earlier token, and the tokens in its context."""
        for _ in range(1000):
            if not (match := _CUT.search(text, start, len(text) - _CONTEXT_CHARS)):
                break
            place = match.start()
            try:
                first = place - _CONTEXT_CHARS
                before, both = self._batch([text[first:place], text[first : place + _CONTEXT_CHARS]])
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


def _flattened(lists: list[list[int]]) -> tuple[np.ndarray, np.ndarray]:
    """Lists of ids end to end, and their lengths."""
    lengths = np.fromiter(map(len, lists), np.int64, len(lists))
    return np.fromiter(itertools.chain.from_iterable(lists), np.int32, lengths.sum()), lengths
