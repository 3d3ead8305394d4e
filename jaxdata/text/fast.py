"""Tokenises with `fastokens`, for the tokenizers where it gives the ids of `tokenizers`, some fifty times as fast.

These are byte-level BPE with a pattern for which `fastokens` has code of its own. It runs other patterns through PCRE2,
whose older Unicode tables would give other ids for some rare characters.
"""

import functools
from typing import Any

import numpy as np
import orjson
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

from jaxdata.fields import Ragged
from jaxdata.text.ids import replaced

PATTERNS = tuple(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}{1,3}", r"\p{N}")
)
"""Those of Llama 3 and of Qwen. GPT-2's is built into the byte-level pre-tokenizer."""
_EACH_DIGIT = {"type": "Digits", "individual_digits": True}


class FastTokenizer:
    """Gives a tokenizer's ids, with its special tokens read as plain text. Make one with `FastTokenizer.like`."""

    @classmethod
    def like(cls, tokenizer: Tokenizer) -> "FastTokenizer | None":
        """None unless `fastokens` is known to give this tokenizer's ids."""
        if not isinstance(tokenizer.model, models.BPE) or tokenizer.pre_tokenizer is None:
            return None
        splitter = orjson.loads(tokenizer.pre_tokenizer.__getstate__())
        steps = splitter.get("pretokenizers") or [splitter]
        added = tokenizer.get_added_tokens_decoder()
        definition = {
            "model": orjson.Fragment(tokenizer.model.__getstate__()),  # it is large, and is passed on unparsed
            "normalizer": None if tokenizer.normalizer is None else orjson.loads(tokenizer.normalizer.__getstate__()),
            "added_tokens": [{"id": number, **token.__getstate__()} for number, token in sorted(added.items())],
        }
        cuts_digits = steps[0] == _EACH_DIGIT
        if cuts_digits:
            del steps[0]
        if not (_splits_alike(steps) and _merges_alike(tokenizer.model, definition)):
            return None
        definition["pre_tokenizer"] = steps[0] if len(steps) == 1 else {"type": "Sequence", "pretokenizers": steps}
        try:
            return cls(tokenizer, definition, cuts_digits)
        except ValueError:  # it has no code for some setting of the model
            return None

    def __init__(self, tokenizer: Tokenizer, definition: dict[str, Any], cuts_digits: bool) -> None:
        import fastokens

        self._first_own_id = max(tokenizer.get_vocab().values()) + 1
        self._meanings: dict[int, list[int]] = {}
        """The tokenizer's ids for each id that only this object knows."""
        added = [each for each in definition["added_tokens"] if not each["special"]]
        if cuts_digits:
            added += self._digit_tokens(tokenizer)
        bare = definition | {"added_tokens": added}
        self._fast = fastokens.Tokenizer.from_json_str(orjson.dumps(bare).decode())

    def _digit_tokens(self, tokenizer: Tokenizer) -> list[dict[str, Any]]:
        """An added token parts a text just as the step `Digits` does, and `fastokens` finds it ten times as fast."""
        flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": True, "special": False}
        tokens = []
        for digit, encoding in zip(
            _digits(), tokenizer.encode_batch_fast(_digits(), add_special_tokens=False), strict=True
        ):
            if digit.isascii() and len(encoding.ids) == 1:
                number = encoding.ids[0]
            else:
                number = self._first_own_id + len(self._meanings)
                self._meanings[number] = encoding.ids
            tokens.append({"id": number, "content": digit, **flags})
        return tokens

    def add(self, token: AddedToken, number: int) -> None:
        """Makes a new token give this id."""
        ((_, own),) = self._fast.add_tokens([token])
        self._meanings[own] = [number]
        self._first_own_id = min(self._first_own_id, own)

    def encode(self, texts: list[str]) -> Ragged:
        """Raises `ValueError` if the vocabulary lacks a byte of a text."""
        ids, offsets = self._fast.encode_batch_flat(texts)
        tokens = Ragged(np.frombuffer(ids, "<i4"), np.diff(np.frombuffer(offsets, "<i8")))
        if not self._meanings:
            return tokens
        return replaced(tokens, np.flatnonzero(tokens.values >= self._first_own_id), self._meanings)


def _splits_alike(steps: list[dict[str, Any]]) -> bool:
    match steps:
        case [{"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}]:
            return True
        case [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        ]:
            return pattern in PATTERNS
    return False


def _merges_alike(model: models.BPE, definition: dict[str, Any]) -> bool:
    added = definition["added_tokens"]
    specials = "\n".join(each["content"] for each in added if each["special"])
    strips_spaces = any(each["lstrip"] or each["rstrip"] for each in added)
    return (
        definition["normalizer"] in (None, {"type": "NFC"}, {"type": "Sequence", "normalizers": []})
        and not (model.continuing_subword_prefix or model.end_of_word_suffix or model.byte_fallback)
        and not any(each["single_word"] for each in added)
        # The libraries differ where one token would strip the spaces that another consists of.
        and not (strips_spaces and any(each["content"] != each["content"].strip() for each in added))
        # Inside the spelling of a special token, `tokenizers` finds no other added token.
        and not any(each["content"] in specials for each in added if not each["special"])
    )


@functools.cache
def _digits() -> list[str]:
    """The characters that the step `Digits` cuts out. All lie in the first two planes of Unicode."""
    codes = np.r_[:0xD800, 0xE000:0x20000]
    padded = np.full((len(codes), 3), ord("x"), "<u4")  # so that only a digit can be a piece of one character
    padded[:, 0] = codes
    everything = padded.tobytes().decode("utf-32-le")
    return [piece for piece, _ in pre_tokenizers.Digits(True).pre_tokenize_str(everything) if len(piece) == 1]
