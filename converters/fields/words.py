"""Tokenising each distinct word once, for the tokenizers where that cannot change the result.

Their pre-tokenizers always split between a character that is no white space and a space after it, and look
back across no split. The ids of a text are then those of its words, each with the spaces before it.
"""

import itertools
import json
import re
import secrets
from collections.abc import Callable

import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer

from jaxdata.jit import kernel
from jaxdata.store.part import text_bytes
from jaxdata.store.records import ranges

_MAX_WORDS = 1 << 19
_MAX_BYTES = 16 << 20
_PATTERNS = {
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}{1,3}", r"\p{N}")
}
"""Those of Llama 3 and Qwen. GPT-2's is built into the byte-level pre-tokenizer."""


def splits_at_spaces(tokenizer: Tokenizer) -> bool:
    normalizer, splitter = (
        each and json.loads(each.__getstate__()) for each in (tokenizer.normalizer, tokenizer.pre_tokenizer)
    )
    added = tokenizer.get_added_tokens_decoder().values()
    if not splitter or any(each.rstrip or each.single_word or re.search(r"[^ ] ", each.content) for each in added):
        return False
    if normalizer and normalizer["type"] not in ("NFC", "Lowercase"):
        return False
    first, *others = splitter.get("pretokenizers") or [splitter]
    if any(each["type"] != "ByteLevel" for each in others):
        return False
    if first["type"] == "Split":
        return first["pattern"].get("Regex") in _PATTERNS and first["behavior"] == "Isolated" and not first["invert"]
    return first["type"] in ("Whitespace", "WhitespaceSplit") or (first["type"] == "ByteLevel" and first["use_regex"])


class Words:
    """A hash table of the words seen so far, with their ids. It starts afresh when it is full."""

    def __init__(self, encode: Callable[[list[str]], list[list[int]]]) -> None:
        self._encode, self._seed = encode, np.uint64(secrets.randbits(64))
        self._slots = np.zeros(2 * _MAX_WORDS, np.int32)  # a word's number plus 1, or 0
        self._bytes, self._byte_edges = np.empty(_MAX_BYTES, np.uint8), np.zeros(_MAX_WORDS + 1, np.int64)
        self._ids, self._id_edges = np.zeros(0, np.int32), np.zeros(1, np.int64)

    def encode(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray] | None:
        """The ids end to end, and each text's count. None if so few words repeat that nothing would be gained."""
        data, sizes, _ = text_bytes(pa.array(texts, pa.large_string()))
        data.flags.writeable = False  # one compiled signature, whoever owns the memory
        text_edges = np.append(0, np.cumsum(sizes))
        edges = _word_edges(data, text_edges)
        known, numbers = len(self._id_edges) - 1, np.empty(len(edges) - 1, np.int64)
        count = _number_words(data, edges, self._seed, self._slots, self._bytes, self._byte_edges, known, numbers)
        try:
            if count < 0:
                self._ids, self._id_edges = self._ids[:0], self._id_edges[:1]
            if count < 0 or 2 * (count - known) > len(numbers):
                return None
            buffers = pa.py_buffer(self._byte_edges), pa.py_buffer(self._bytes)
            ids, lengths = flattened(
                self._encode(pa.LargeStringArray.from_buffers(count, *buffers)[known:].to_pylist())
            )
            self._id_edges = np.append(self._id_edges, len(self._ids) + np.cumsum(lengths))
            self._ids = np.append(self._ids, ids)
        finally:
            if len(self._id_edges) - 1 != count:  # forget the words that got no ids
                self._slots[self._slots >= len(self._id_edges)] = 0
        starts = self._id_edges[numbers]
        counts = self._id_edges[numbers + 1] - starts
        before = np.append(0, np.cumsum(counts))[np.searchsorted(edges, text_edges)]
        return self._ids[ranges(starts, counts)], np.diff(before)


@kernel
def _number_words(
    data: np.ndarray,
    edges: np.ndarray,
    seed: np.uint64,
    slots: np.ndarray,
    stored: np.ndarray,
    stored_edges: np.ndarray,
    count: int,
    numbers: np.ndarray,
) -> int:
    """Fills `numbers`, adding new words to the table. Returns how many it then holds, or -1 if it is full."""
    for word in range(len(numbers)):
        first, size, mixed = edges[word], edges[word + 1] - edges[word], seed
        for at in range(size):
            mixed = (mixed ^ np.uint64(data[first + at])) * np.uint64(0x9E3779B97F4A7C15)
        slot = np.int64(mixed >> np.uint64(32)) & (len(slots) - 1)
        while slots[slot]:
            start, at = stored_edges[slots[slot] - 1], 0
            if stored_edges[slots[slot]] - start == size:
                while at < size and stored[start + at] == data[first + at]:
                    at += 1
                if at == size:
                    break
            slot = (slot + 1) & (len(slots) - 1)
        if not slots[slot]:
            start = stored_edges[count]
            if count + 1 == len(stored_edges) or start + size > len(stored):
                return -1
            for at in range(size):
                stored[start + at] = data[first + at]
            count += 1
            slots[slot], stored_edges[count] = count, start + size
        numbers[word] = slots[slot] - 1
    return count


def _word_edges(data: np.ndarray, text_edges: np.ndarray) -> np.ndarray:
    """Where texts begin and end, and each space that follows a character which is surely no white space."""
    spaces = np.flatnonzero(data == ord(" "))
    one, two, three = (data[np.maximum(spaces - back, 0)] for back in (1, 2, 3))
    # Beyond ASCII, all white space is in U+0080..00BF or U+1000..3FFF, which these lead bytes begin.
    doubtful = (one <= ord(" ")) | ((one >= 0x80) & ((two == 0xC2) | ((three >= 0xE1) & (three <= 0xE3))))
    marks = np.zeros(len(data) + 1, bool)
    marks[spaces[~doubtful]] = marks[text_edges] = True
    return np.flatnonzero(marks)


def flattened(lists: list[list[int]]) -> tuple[np.ndarray, np.ndarray]:
    """Lists of ids end to end, and their lengths."""
    lengths = np.fromiter(map(len, lists), np.int64, len(lists))
    return np.fromiter(itertools.chain.from_iterable(lists), np.int32, lengths.sum()), lengths
