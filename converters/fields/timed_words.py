"""The kind `words`: words with their times and speakers, as duplex models such as Moshi align them to audio."""

import contextlib
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from converters.fields.chat.messages import as_text, parsed
from converters.fields.spec import Keys, Maker, Target
from converters.fields.vocabulary import VocabularySpec, vocabulary_keys
from converters.reading.rows import BadRow, Rows, cells
from jaxdata.errors import ConfigError
from jaxdata.fields import Ragged
from jaxdata.store.format.tokenizer import LoadedTokenizer
from jaxdata.text.encoder import Encoder

MAIN_SPEAKERS = ("SPEAKER_MAIN", "0", "A", None)
"""The usual names of the speaker on the first channel. A word without a speaker is that one's too."""


class WordsSpec(VocabularySpec):
    """`kind: words` stores `[tokens, 5]`: a token's id, its word's start, end and speaker, and 1 if it begins the word.

    A row holds `[word, [start, end], speaker]` lists or `{word, start, end, speaker}` mappings. Each word is tokenised
    alone. The main speaker is 0, and the others count from 1 as they first speak.
    """

    tokenises = True

    main_speaker: str | int | None = None
    """The speaker whose words the model is to say. The default is `SPEAKER_MAIN`, `0`, `A`, or no speaker."""

    def keys_from_rows(self, name: str, first: Sequence[Rows], tokenizer: LoadedTokenizer | None) -> Keys:
        column = self.columns(name)[0]
        speakers = {word.speaker for rows in first for word in readable_words(cells(rows.column(column)))}
        if speakers and speakers.isdisjoint(self.main_speakers) and not (self.optional and self.main_speaker is None):
            raise ConfigError(
                f"fields.{name}: the speakers in {column} are {sorted(map(str, speakers))[:8]}. Name the one "
                f"whose words the model is to say: fields.{name}.main_speaker=NAME. Or go without: fields.{name}=null."
            )
        return {}

    @property
    def main_speakers(self) -> tuple[str | None, ...]:
        return MAIN_SPEAKERS if self.main_speaker is None else (str(self.main_speaker),)

    def describe(self, name: str, tokenizer: LoadedTokenizer | None) -> Keys:
        assert tokenizer is not None
        return vocabulary_keys(tokenizer, tokenizer.info.eos)

    def maker(self, target: Target) -> Maker:
        return functools.partial(_timed_tokens, target.name, self, target.encoder())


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
    return sorted(map(_word, _with_times(cell)), key=lambda word: word.start)


def readable_words(values: Iterable[Any]) -> list[Word]:
    """The words of those cells that can be read."""
    words = []
    for cell in values:
        with contextlib.suppress(BadRow):
            words += words_of(cell)
    return words


def _with_times(cell: list[Any]) -> list[Any]:
    """WhisperX cannot align digits, and gives such a word no times. It takes the gap between its neighbours."""
    untimed = [isinstance(each, Mapping) and each.get("start") is None and each.get("end") is None for each in cell]
    timed = [each for each, lacks in zip(cell, untimed, strict=True) if not lacks]
    if not any(untimed) or (not timed and len(cell) > 1):
        return cell
    neighbours, filled, passed = list(map(_word, timed)), [], 0
    for each, lacks in zip(cell, untimed, strict=True):
        if lacks:
            before, after = neighbours[max(passed - 1, 0) : passed], neighbours[passed : passed + 1]
            start = before[0].end if before else after[0].start if after else 0
            gap = {"start": start, "end": max(after[0].start, start) if after else start}
            speaker = next((word.speaker for word in before + after), None)
            each = {"speaker": speaker} | {key: value for key, value in each.items() if value is not None} | gap
        filled.append(each)
        passed += not lacks
    return filled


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


def _timed_tokens(name: str, spec: WordsSpec, encoder: Encoder, rows: Rows) -> Ragged:
    (source,) = spec.columns(name)
    column = cells(rows.column(source))
    main = spec.main_speakers
    texts: list[str | None] = []
    facts, owners = [], []
    for row, cell in enumerate(column):
        words = []
        with rows.rejecting(row, name):
            words = [] if cell is None else words_of(cell)
        others: dict[str | None, int] = {}
        for word in words:
            speaker = 0 if word.speaker in main else others.setdefault(word.speaker, len(others) + 1)
            facts.append((word.start, word.end, speaker))
        texts += [word.text for word in words]
        owners += [row] * len(words)
    tokens = encoder.encode(
        texts, lambda word, cause: rows.reject(owners[word], "text_encoding_error", f"{name}: {cause}")
    )
    is_first = np.zeros(len(tokens.values))
    is_first[(np.cumsum(tokens.lengths) - tokens.lengths)[tokens.lengths > 0]] = 1
    per_token = np.repeat(np.array(facts, np.float64).reshape(-1, 3), tokens.lengths, axis=0)
    lengths = np.bincount(np.repeat(np.array(owners, np.int64), tokens.lengths), minlength=len(rows))
    present = np.array([cell is not None for cell in column], bool)
    raw_text = pa.table({source: as_text(column, rows)})
    return Ragged(np.column_stack([tokens.values, per_token, is_first]), lengths, present, raw_text=raw_text)
