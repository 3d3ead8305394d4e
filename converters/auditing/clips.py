"""Finding clips that are silent or clipped, and transcripts that cannot be what their clips say."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from converters.audio.levels import Levels, measure
from converters.auditing.contents import AuditedShard
from converters.auditing.levels import read_levels
from converters.reading.rows import cells
from jaxdata.fields import StringField, audio_field
from jaxdata.store.format.manifest import REFERENCE_ONLY
from jaxdata.store.format.raw_text import read_raw_text
from jaxdata.store.reading.snapshot import Snapshot
from jaxdata.store.writing.derive import read_columns

# Fast English has about 25 characters a second, and slow Chinese about 3. The margins are for short clips, and for
# the silence round an utterance.
MOST_CHARACTERS_A_SECOND, SPARE_CHARACTERS = 40, 10
FEWEST_CHARACTERS_A_SECOND, SPARE_SECONDS = 1.5, 4


class Finding(NamedTuple):
    record: int
    finding: str
    detail: str


class ClipChecks:
    """Checks the example's own audio, which for a chat is all its clips, a shard at a time."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._audio = snapshot, audio_field(snapshot.fields)
        transcripts = [
            name
            for name, field in snapshot.fields.items()
            if (field.holds_tokens and field.tokenizer and not field.has_loss)
            or (name == "text" and isinstance(field, StringField))
        ]
        self._text = "text" if "text" in transcripts else next(iter(transcripts), None)
        self._tokenizer = snapshot.tokenizer(self._text) if self._audio and self._text else None
        self._is_chat = any(field.has_loss for field in snapshot.fields.values())

    def findings(self, shard: AuditedShard) -> tuple[list[Finding], int]:
        """Also returns the number of clips whose levels are not known."""
        if self._audio is None:
            return [], 0
        has_clip = (shard.splits != REFERENCE_ONLY) & self._is_present(self._audio, shard)
        levels = self._levels(self._audio, shard)
        unmeasured = int(np.count_nonzero(has_clip & [each is None for each in levels]))
        waveforms = [name for name, field in self._snapshot.fields.items() if self._is_chat and field.is_waveform]
        further = [read_levels(self._snapshot.location, shard.info, name) for name in waveforms if name != self._audio]
        found = [
            finding
            for row in np.flatnonzero(has_clip)
            for clips in (levels, *further)
            for finding in _of_levels(int(shard.records[row]), clips[row])
        ]
        if self._text is not None and (rate := self._snapshot.fields[self._audio].rate):
            units = self._snapshot.column(self._audio, self._snapshot.fields[self._audio].count_column)
            has_both = has_clip & self._is_present(self._text, shard)
            records = shard.records[has_both]
            found += _of_text_rates(records, self._characters(self._text, shard)[has_both], units[records] / rate)
        return found, unmeasured

    def limits(self, unmeasured: int) -> Iterator[str]:
        """Sentences on what could not be checked."""
        if unmeasured:
            yield (
                f"Silence and clipping were not checked for {unmeasured:,} clips, because their {self._audio} came "
                "ready made, or from a release that did not measure the audio."
            )
        if self._audio is not None and self._text is None and not self._is_chat:
            yield "Transcripts were not checked, because no field holds text."
        elif self._audio is not None and not self._snapshot.fields[self._audio].rate:
            yield f"Transcripts were not checked, because {self._audio} has no `frame_rate`."

    def _is_present(self, name: str, shard: AuditedShard) -> np.ndarray:
        if not self._snapshot.fields[name].optional:
            return np.ones(len(shard.records), bool)
        return self._snapshot.column(name, "present")[shard.records] != 0

    def _levels(self, name: str, shard: AuditedShard) -> list[Levels | None]:
        """Those from the conversion. A clip that has none is measured now, if the dataset stores its waveform."""
        snapshot = self._snapshot
        levels = read_levels(snapshot.location, shard.info, name)
        waveform = audio_field({each: field for each, field in snapshot.fields.items() if field.is_waveform})
        for rows in shard.batches() if waveform else ():
            assert waveform is not None
            field, unknown = snapshot.fields[waveform], [row for row in rows.tolist() if levels[row] is None]
            stored = cells(snapshot.read([waveform], shard.records[unknown])[waveform]) if unknown else []
            for row, record in zip(unknown, stored, strict=True):
                levels[row] = None if record is None else measure(field.decode(record), field.sample_rate or 1)
        return levels

    def _characters(self, name: str, shard: AuditedShard) -> np.ndarray:
        """Of the source's own text where it was kept, since a template adds some that nobody says."""
        raw_text = read_raw_text(self._snapshot.location, shard.info, name)
        if raw_text is not None:
            return np.max([_lengths(column) for column in raw_text.columns], axis=0)
        lengths = []
        for rows in shard.batches():
            column = read_columns(self._snapshot, [name], shard.records[rows])[name]
            if self._tokenizer is not None:
                ids: list[list[int]] = [[] if each is None else each.tolist() for each in cells(column)]
                column = pa.array(self._tokenizer.decode_batch(ids), pa.large_string())
            lengths.append(_lengths(column))
        return np.concatenate(lengths)


def _lengths(texts: pa.Array) -> np.ndarray:
    return pc.utf8_length(pc.utf8_trim_whitespace(texts)).fill_null(0).to_numpy()


def _of_levels(record: int, levels: Levels | None) -> Iterator[Finding]:
    if levels is not None and levels.is_silent:
        level = f"its level is {20 * math.log10(levels.rms):.0f} dBFS" if levels.rms else "all its samples are zero"
        yield Finding(record, "silent", level)
    if levels is not None and levels.is_clipped:
        yield Finding(record, "clipped", f"{levels.clipped:.1%} of its samples are cut off")


def _of_text_rates(records: np.ndarray, characters: np.ndarray, seconds: np.ndarray) -> list[Finding]:
    too_many = characters > MOST_CHARACTERS_A_SECOND * seconds + SPARE_CHARACTERS
    too_few = characters < np.maximum(FEWEST_CHARACTERS_A_SECOND * (seconds - SPARE_SECONDS), 1)
    return [
        Finding(int(records[row]), "text_rate", f"{characters[row]:,} characters in {seconds[row]:.2f} s")
        for row in np.flatnonzero(too_many | too_few)
    ]
