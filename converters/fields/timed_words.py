"""Words with their times and speakers, as duplex models such as Moshi align them to audio."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from converters.config import FieldSpec
from converters.fields.chat.messages import as_text, parsed
from converters.fields.tokenizing import Encoder
from converters.reading.rows import BadRow, Rows, cells
from jaxdata.store.format.examples import Ragged

MAIN_SPEAKERS = ("SPEAKER_MAIN", "0", "A", None)
"""The usual names of the speaker on the first channel. A word without a speaker is that one's too."""


class Word(NamedTuple):
    text: str
    start: float
    end: float
    speaker: str | None


def words_of(cell: Any) -> list[Word]:
    """From `[word, [start, end], speaker]` lists or `{word, start, end, speaker}` mappings, in order of time."""
    cell = parsed(cell)
    if not isinstance(cell, list):
        raise BadRow("wrong_type", f"expected a list of timed words, found {cell!r:.80}")
    return sorted(map(_word, cell), key=lambda word: word.start)


def _word(given: Any) -> Word:
    text: Any
    match given:
        case [str(text), [start, end], *rest] if len(rest) < 2:
            speaker = rest[0] if rest else None
        case Mapping():
            text, start, end = given.get("word", given.get("text")), given.get("start"), given.get("end")
            speaker = given.get("speaker") if given.get("channel") is None else given["channel"]
        case _:
            text = start = end = speaker = None
    timed = all(type(time) in (int, float) and 0 <= time < math.inf for time in (start, end))
    if not isinstance(text, str) or not timed:
        raise BadRow("bad_timings", f"expected a word with its start and end in seconds, found {given!r:.80}")
    return Word(text.strip(), start, end, None if speaker is None else str(speaker))


def timed_tokens(name: str, spec: FieldSpec, encoder: Encoder, rows: Rows) -> Ragged:
    """A line for each token: its id, its word's start, end and speaker, and 1 if it is the word's first.

    Each word is tokenised alone. The main speaker is 0, and the others count from 1 as they first speak.
    """
    (source,) = spec.columns(name)
    column = cells(rows.column(source))
    main = MAIN_SPEAKERS if spec.main_speaker is None else (str(spec.main_speaker),)
    texts: list[str | None] = []
    facts, owners = [], []
    for row, cell in enumerate(column):
        try:
            words = [] if cell is None else words_of(cell)
        except BadRow as fault:
            rows.reject(row, fault.reason, f"{name}: {fault.detail}")
            continue
        others: dict[str | None, int] = {}
        for word in words:
            speaker = 0 if word.speaker in main else others.setdefault(word.speaker, len(others) + 1)
            facts.append((word.start, word.end, speaker))
        texts += [word.text for word in words]
        owners += [row] * len(words)
    each_word = Rows({}, range(len(texts)))
    tokens = encoder.encode(texts, each_word, name, "int32")
    for number, (reason, detail) in each_word.rejected.items():
        rows.reject(owners[number], reason, detail)
    is_first = np.zeros(len(tokens.values))
    is_first[(np.cumsum(tokens.lengths) - tokens.lengths)[tokens.lengths > 0]] = 1
    per_token = np.repeat(np.array(facts, np.float64).reshape(-1, 3), tokens.lengths, axis=0)
    lengths = np.bincount(np.repeat(np.array(owners, np.int64), tokens.lengths), minlength=len(rows))
    present = np.array([cell is not None for cell in column], bool)
    raw_text = pa.table({source: as_text(column, rows)})
    return Ragged(np.column_stack([tokens.values, per_token, is_first]), lengths, present, raw_text=raw_text)
