"""Tokenises in batches, so that no text becomes a special token unless the config says so."""

import functools
import itertools
import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from tokenizers import AddedToken, Tokenizer

from jaxdata.fields import Ragged
from jaxdata.text.fast import FastTokenizer
from jaxdata.text.ids import flattened, joined, replaced

_PIECE_CHARS = 1 << 15
"""`tokenizers` gets a longer text in pieces, because it takes a hundred times a text's size, and one core."""
_CALL_CHARS = 1 << 20
_CONTEXT_CHARS = 256
_CUT = re.compile(r"(?<=\S)\s|(?<=\w)[^\w\s]")

Refusal = Callable[[int, str], None]
"""Takes the number of a text that the tokenizer cannot encode, and the cause."""


class Encoder:
    """Tokenises with every special token read as plain text. `mark` gives text that does become a given id.

    ```python
    encoder = Encoder(tokenizer)
    tokens = encoder.encode(["Hello", "Bye" + encoder.mark("</s>", 2)], refuse=print)
    ```

    It changes the tokenizer that it is given. `fast=False` suits a few short texts, for which it starts sooner.
    """

    def __init__(self, tokenizer: Tokenizer, fast: bool = True) -> None:
        self.tokenizer = tokenizer
        tokenizer.encode_special_tokens = True
        added = tokenizer.get_added_tokens_decoder()
        self._added, self._added_ids = {token.content: token for token in added.values()}, set(added)
        self.specials = {token.content: number for number, token in added.items() if token.special}
        self.added_tokens = list(self._added)
        self.unknown = _unknown_id(tokenizer)
        self._may_be_fast = fast
        # Some models hold special tokens in their own vocabulary too, and would match them there.
        self._spellings = {
            number: self._characters(token)
            for token, number in self.specials.items()
            if tokenizer.model.token_to_id(token) is not None and number != self.unknown and len(token) > 1
        }
        self._marks: dict[tuple[str, int], str] = {}
        self._meanings: dict[int, list[int]] = {}

    @functools.cached_property
    def _fast(self) -> FastTokenizer | None:
        """It is built on first use, so that all processes of a conversion build theirs at the same time."""
        return FastTokenizer.like(self.tokenizer) if self._may_be_fast else None

    def mark(self, token: str, number: int) -> str:
        """A stand-in for the token, which no source can spell since it is random."""
        like = self._added.get(token, AddedToken(token))
        while (token, number) not in self._marks:
            text = f"\U000f0000{secrets.token_hex(8)}\U000f0001"
            mark = AddedToken(text, lstrip=like.lstrip, rstrip=like.rstrip, normalized=False)
            self.tokenizer.add_tokens([mark])
            given = self.tokenizer.token_to_id(text) or 0
            # In a vocabulary with gaps, the first new ids may be taken.
            if given not in self._added_ids and self.tokenizer.model.id_to_token(given) is None:
                self._marks[token, number], self._meanings[given] = text, [number]
                if fast := vars(self).get("_fast"):
                    fast.add(mark, given)
        return self._marks[token, number]

    def marker(self, tokens: Mapping[str, int]) -> Callable[[str], str]:
        """A function that replaces the spellings of these tokens with the marks for their ids."""
        pattern = any_of(tokens)
        return lambda text: pattern.sub(lambda match: self.mark(match[0], tokens[match[0]]), text)

    def encode(self, texts: Sequence[str | None], refuse: Refusal) -> Ragged:
        """The ids as int32. A null, and a text that is refused, have none."""
        tokens = self._encode([text or "" for text in texts], 0, refuse)
        for replacements in filter(None, (self._spellings, self._meanings)):
            # These ids lie at one end of the vocabulary, so its other ids seldom need a closer look.
            if tokens.values.max(initial=-1) >= min(replacements) and tokens.values.min() <= max(replacements):
                tokens = replaced(tokens, np.flatnonzero(np.isin(tokens.values, list(replacements))), replacements)
        return tokens

    def _encode(self, texts: list[str], first: int, refuse: Refusal) -> Ragged:
        """Both libraries fail for a whole batch, so a batch that fails is halved until the text at fault is alone."""
        fast = self._fast
        try:
            return fast.encode(texts) if fast else self._in_pieces(texts)
        except Exception:  # `tokenizers` raises plain exceptions
            if len(texts) > 1:
                half = len(texts) // 2
                return joined(
                    [self._encode(texts[:half], first, refuse), self._encode(texts[half:], first + half, refuse)]
                )
        try:
            return self._in_pieces(texts)
        except Exception as error:
            strange = "".join(sorted({char for char in texts[0] if self.tokenizer.token_to_id(char) is None}))
            refuse(first, f"the vocabulary lacks {strange[:20]!r}" if "unk" in str(error).lower() else str(error))
            return flattened([[]])

    def _in_pieces(self, texts: list[str]) -> Ragged:
        """Encodes with `tokenizers`, a megabyte at a time."""
        pieces = [(row, piece, context) for row, text in enumerate(texts) for piece, context in self._pieces(text)]
        calls = np.cumsum([len(piece) for _, piece, _ in pieces], dtype=np.int64) // _CALL_CHARS
        batches = []
        for first, end in itertools.pairwise([*np.flatnonzero(np.diff(calls, prepend=-1)), len(pieces)]):
            some = pieces[first:end]
            found = self._batch([piece for _, piece, _ in some])
            batches.append(flattened([ids[context:] for ids, (_, _, context) in zip(found, some, strict=True)]))
        tokens = joined(batches)
        owners = np.array([row for row, _, _ in pieces], np.int64)
        return Ragged(tokens.values, np.bincount(owners, tokens.lengths, len(texts)).astype(np.int64))

    def _batch(self, texts: list[str]) -> list[list[int]]:
        return [each.ids for each in self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    def _pieces(self, text: str) -> list[tuple[str, int]]:
        """Cuts up a long text. Each piece comes with the number of its first tokens that repeat the piece before."""
        pieces, first, context = [], 0, 0
        while len(text) - first > 2 * _PIECE_CHARS and (cut := self._cut(text, first + _PIECE_CHARS)):
            pieces.append((text[first : cut[0]], context))
            first, context = cut[0] - _CONTEXT_CHARS, cut[1]
        return [*pieces, (text[first:], context)]

    def _cut(self, text: str, start: int) -> tuple[int, int] | None:
        """A place after a word where what follows changes no earlier token, and the tokens in its context."""
        for _ in range(1000):
            if not (match := _CUT.search(text, start, len(text) - _CONTEXT_CHARS)):
                break
            place = match.start()
            first = place - _CONTEXT_CHARS
            before, both = self._batch([text[first:place], text[first : place + _CONTEXT_CHARS]])
            if before and both[: len(before)] == before:
                return place, len(before)
            start = place + 1
        return None

    def _characters(self, token: str) -> list[int]:
        """The ids of a token's characters, one by one."""
        known = (self.tokenizer.token_to_id(char) for char in token)
        return [number for number in (self.unknown if each is None else each for each in known) if number is not None]


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """A pattern of one group that prefers the longest token, and matches nothing if there are none."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True))) or '(?!)'})")


def _unknown_id(tokenizer: Tokenizer) -> int | None:
    named = getattr(tokenizer.model, "unk_token", "<unk>")
    return None if named is None else tokenizer.token_to_id(named)
