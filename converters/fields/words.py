"""Tokenising each distinct word once, for the tokenizers where that cannot change the result.

Their pre-tokenizers always split between a character that is no white space and a space after it, and look
back across no split. The ids of a text are then those of its words, each with the spaces before it.
"""

import itertools
import json
import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer

from jaxdata.store.part import text_bytes
from jaxdata.store.records import ranges

_REMEMBERED_WORDS = 200_000
_REMEMBERED_CHARS = 40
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
    def __init__(self, encode: Callable[[list[str]], list[list[int]]]) -> None:
        self._encode = encode
        self._known: dict[str, list[int]] = {}

    def encode(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray] | None:
        """The ids end to end, and each text's count. None if so few words repeat that nothing would be gained."""
        data, sizes, _ = text_bytes(pa.array(texts, pa.large_string()))
        text_edges = np.append(0, np.cumsum(sizes))
        edges = _word_edges(data, text_edges)
        words = pa.LargeStringArray.from_buffers(len(edges) - 1, pa.py_buffer(edges), pa.py_buffer(data))
        coded = words.dictionary_encode()
        distinct = coded.dictionary.to_pylist()
        found = list(map(self._known.get, distinct))
        missing = [number for number, ids in enumerate(found) if ids is None]
        if 2 * len(missing) > len(words):
            return None
        for number, ids in zip(missing, self._encode([distinct[number] for number in missing]), strict=True):
            found[number] = ids
            if len(self._known) < _REMEMBERED_WORDS and len(distinct[number]) <= _REMEMBERED_CHARS:
                self._known[distinct[number]] = ids
        table, lengths = flattened(found)  # type: ignore[arg-type]
        which = coded.indices.to_numpy()
        counts = lengths[which]
        before = np.append(0, np.cumsum(counts))[np.searchsorted(edges, text_edges)]
        return table[ranges((np.cumsum(lengths) - lengths)[which], counts)], np.diff(before)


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
