"""Tokenising each distinct word once, for the tokenizers where that cannot change the result.

Their pre-tokenizers always split between a character that is no white space and a space after it, and look
back across no split. The ids of a text are then those of its words, each with the spaces before it. Some split
before a line feed in the same way, which makes far more of the words of source code repeat. GPT-2's pattern
and its successors also split between a letter or digit and the punctuation after it, so "end." is the known word "end".
"""

import itertools
import json
import re
import string
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
from tokenizers import AddedToken, Tokenizer

from jaxdata.store.writing.shard import as_binary, text_bytes

_MAX_BYTES = 64 << 20
_BYTES_PER_WORD = 140
"""What Python spends on an entry of the table, beside its characters and ids."""
_ALPHANUMERIC, _SPACE, _PUNCTUATION = 1, 2, 3
_PATTERNS = {
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}{1,3}", r"\p{N}")
}
"""Those of Llama 3 and Qwen. GPT-2's is built into the byte-level pre-tokenizer."""


def separators(tokenizer: Tokenizer) -> str:
    """The white space before which the tokenizer always splits, and the punctuation where it does after a word."""
    normalizer, splitter = (
        each and json.loads(each.__getstate__()) for each in (tokenizer.normalizer, tokenizer.pre_tokenizer)
    )
    added = tokenizer.get_added_tokens_decoder().values()
    if not splitter or any(each.rstrip or each.single_word or re.search(r"[^ ] ", each.content) for each in added):
        return ""
    splitters = splitter.get("pretokenizers") or [splitter]
    # Cutting at digits first, as SmolLM2 does, only adds splits.
    first, *others = list(itertools.dropwhile(lambda each: each["type"] == "Digits", splitters)) or splitters
    if normalizer and normalizer["type"] not in ("NFC", "Lowercase"):
        return ""
    if any(each["type"] != "ByteLevel" for each in others):
        return ""
    if first["type"] == "Split":
        known = first["pattern"].get("Regex") in _PATTERNS and first["behavior"] == "Isolated" and not first["invert"]
        return " " + _punctuation(added) if known else ""
    by_gpt2_pattern = first["type"] == "ByteLevel" and first["use_regex"]
    if not by_gpt2_pattern and first["type"] not in ("Whitespace", "WhitespaceSplit"):
        return ""
    if first.get("add_prefix_space"):
        return " "
    spaces = " " if any("\n" in each.content for each in added) else " \n"
    return spaces + _punctuation(added) if by_gpt2_pattern else spaces


def _punctuation(added: Iterable[AddedToken]) -> str:
    """Without the marks that follow a letter or digit inside an added token, as `>` does in `<think>`.

    Special tokens do not count, since the encoder reads them as plain text.
    """
    inside = re.findall(r"(?<=\w)[\W_]", " ".join(each.content for each in added if not each.special))
    return "".join(mark for mark in string.punctuation if mark not in inside)


class Words:
    """A table of the words seen so far, with their ids. It starts afresh when it is full."""

    def __init__(self, encode: Callable[[list[str]], tuple[np.ndarray, np.ndarray]], separators: str) -> None:
        """`encode` gives some words' ids end to end, as int32, and each word's count."""
        self._encode, self._separators, self._size = encode, separators.encode(), 0
        self._ids: dict[str, bytes] = {}

    def encode(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray] | None:
        """The ids end to end, and each text's count. None if so few words are known that nothing would be gained."""
        data, sizes, *_ = text_bytes(pa.array(texts, pa.large_string()))
        text_edges = np.append(0, np.cumsum(sizes))
        edges = _word_edges(data, text_edges, self._separators)
        words = pa.LargeStringArray.from_buffers(len(edges) - 1, *map(pa.py_buffer, (edges, data))).dictionary_encode()
        distinct = words.dictionary.to_numpy(zero_copy_only=False).tolist()
        if self._size > _MAX_BYTES:
            self._ids, self._size = {}, 0
        new = list(itertools.filterfalse(self._ids.__contains__, distinct))
        characters = sum(map(len, new))
        if self._size > _MAX_BYTES // 8 and 3 * characters > 2 * sum(map(len, texts)):
            return None
        found, counts = self._encode(new)
        self._ids.update(zip(new, as_binary(found, 4 * counts).to_numpy(zero_copy_only=False), strict=True))
        self._size += _BYTES_PER_WORD * len(new) + characters + found.nbytes
        table = pa.array(list(map(self._ids.__getitem__, distinct)), pa.large_binary())
        _, offsets, ids = table.take(words.indices).buffers()
        before = np.frombuffer(offsets, np.int64)[np.searchsorted(edges, text_edges)] // 4
        return np.frombuffer(ids, np.int32, before[-1]).copy(), np.diff(before)


def _word_edges(data: np.ndarray, text_edges: np.ndarray, separators: bytes) -> np.ndarray:
    """Where texts begin and end, and the separators that surely begin a word."""
    kinds = np.zeros(256, np.uint8)
    kinds[list((string.ascii_letters + string.digits).encode())] = _ALPHANUMERIC
    kinds[list(separators)] = [_SPACE if chr(byte).isspace() else _PUNCTUATION for byte in separators]
    kinds = np.frombuffer(data.tobytes().translate(kinds.tobytes()), np.uint8)
    spaces = np.flatnonzero(kinds == _SPACE)
    one, two, three = (data[np.maximum(spaces - back, 0)] for back in (1, 2, 3))
    # Beyond ASCII, all white space is in U+0080..00BF or U+1000..3FFF, which these lead bytes begin.
    doubtful = (one <= ord(" ")) | ((one >= 0x80) & ((two == 0xC2) | ((three >= 0xE1) & (three <= 0xE3))))
    marks = np.zeros(len(data) + 1, bool)
    marks[1:-1] = (kinds[:-1] == _ALPHANUMERIC) & (kinds[1:] == _PUNCTUATION)
    marks[spaces[~doubtful]] = marks[text_edges] = True
    return np.flatnonzero(marks)
