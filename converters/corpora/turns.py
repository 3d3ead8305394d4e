"""Conversations: a source row that holds a list of turns becomes a row for each turn."""

import dataclasses
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from converters.audio import Clip
from converters.audio.paths import root_near
from converters.corpora.speech.corpus import SpeechCorpus
from converters.corpora.timed_rows import audio_column
from converters.corpora.turn_lists import AUDIO, audio_key, find_turns, turn_keys
from converters.formats import listing
from converters.reading import roles, times
from converters.reading.reader import Reader, Unit, WrappingReader
from converters.reading.rows import SPLIT, BadRow, Rows, cells, first_values
from jaxdata.errors import ConfigError, suggest

CONVERSATION, TURN = "conversation", "turn"
_EARLY_WORD_SECONDS = 0.1


def by_turn(reader: Reader, first_rows: Callable[[], Rows | None]) -> Reader:
    """The reader of the source's turns if it has any, and else the reader as it is."""
    source = reader.source
    names_kinds = any(keys and "kind" in keys for keys in source.fields.values())
    has_only_turns = isinstance(reader, SpeechCorpus) and reader.has_only_turns
    if source.turns is False or (source.turns is None and names_kinds and not source.codec and not has_only_turns):
        return reader
    first = first_rows()
    if first is None:
        return reader
    column = source.turns or reader.defaults().get("turns") or find_turns(first_values(first), source.encodes_audio)
    return TurnReader(reader, column, first) if column else reader


class TurnReader(WrappingReader):
    """A row has its turn's keys, the conversation's plain values, `conversation` and `turn` (its order, from 0)."""

    name = "turns"

    def __init__(self, conversations: Reader, column: str, first: Rows) -> None:
        """`first` are the first conversations, with all their columns."""
        if first.find(column) is None:
            known = suggest(column, (name for name, _ in first.leaves()))
            raise ConfigError(f"turns: the first rows have no column {column!r}. {known}")
        super().__init__(conversations)
        self._column = self.turns = column
        self._columns = list(first.columns)

    def defaults(self) -> dict[str, Any]:
        """A conversation is the group, so that it stays in one split. Its speakers are often only called A and B."""
        return {"split": self.inner.defaults().get("split"), "group": CONVERSATION}

    def notes(self) -> list[str]:
        return [*super().notes(), f"Each turn in {self.turns} is an example. To keep rows whole, set turns=false."]

    def read(self, unit: Unit, columns: Collection[str] | None) -> Iterator[Rows]:
        batches = self.inner.read(unit, [*self._columns, SPLIT])
        return (self._each_turn(unit, rows, columns) for rows in batches)

    def sample(self, unit: Unit, columns: Collection[str] | None) -> Iterator[Rows]:
        batches = self.inner.sample(unit, [*self._columns, SPLIT])
        return (self._each_turn(unit, rows, columns) for rows in batches)

    def _each_turn(self, unit: Unit, rows: Rows, columns: Collection[str] | None) -> Rows:
        shared = self._shared_values(rows, with_split=columns is not None)
        audio, own_ids = audio_column(rows, rows.columns), cells(rows.column("id"))
        recordings = rows.audio(audio) if audio else [None] * len(rows)
        turns: list[_Turn] = []
        for row, cell in enumerate(cells(rows.column(self._column))):
            default = rows.ids[row] if rows.ids else f"{unit.name}/{rows.keys[row]}"
            name = default if own_ids[row] is None else str(own_ids[row])
            values = {column: values[row] for column, values in shared.items()} | {CONVERSATION: name}
            if fault := rows.rejected.get(row) or _list_fault(cell, self._column):
                turns.append(_Turn(row, name, values, fault=fault))
                continue
            for number, own in enumerate(_in_order(list(map(turn_keys, cell)))):
                turns.append(_Turn(row, f"{name}/{number}", values | own | {CONVERSATION: name, TURN: number}))
                if self.source.encodes_audio:
                    turns[-1].find_audio(own, recordings[row])
        self._locate(unit, turns)
        return _rows(turns, rows)

    def _shared_values(self, rows: Rows, with_split: bool) -> dict[str, list[Any]]:
        """The conversations' strings and numbers. An array or a recording is of the whole, and so of no turn."""
        shared = {}
        for name, column in rows.leaves():
            key = name.rpartition(".")[2]
            is_own = roles.find((*roles.TEXT, "id"), [key]) or times.is_time(key)  # these describe none of its turns
            if name != self.turns and not is_own and (with_split or name != SPLIT):
                values = cells(column)
                if all(value is None or isinstance(value, str | int | float) for value in values):
                    shared[name] = values
        return shared

    def _locate(self, unit: Unit, turns: list["_Turn"]) -> None:
        """Makes a `Clip` of each turn's path. A member of a tar names no file outside it."""
        written = [turn.audio for turn in turns if isinstance(turn.audio, str)]
        list_path = unit.files[0] if unit.files else os.path.join(self.source.folder, unit.name)
        if not written or listing.format_of(list_path) == "tar":
            return
        root = root_near(list_path, written)
        for turn in turns:
            try:
                turn.audio = Clip(root.locate(turn.audio)) if isinstance(turn.audio, str) else turn.audio
            except BadRow as fault:
                turn.audio, turn.fault = None, (fault.reason, fault.detail)


@dataclasses.dataclass(slots=True)
class _Turn:
    row: int
    """The row of its conversation in the source's batch."""
    id: str
    values: dict[str, Any]
    audio: Any = None
    fault: tuple[str, str] | None = None

    def find_audio(self, own: dict[str, Any], recording: Any) -> None:
        """Takes the turn's own audio, or else cuts it out of the conversation's recording at its times."""
        if key := audio_key(own):
            self.audio = own[key]
            if not isinstance(self.audio, str):
                del self.values[key]
            return
        columns = times.TimeColumns.among([own])
        if recording is None or columns.start is None or not (columns.duration or columns.end):
            self.fault = "null_value", "expected the turn's audio, or its start and end in the conversation's"
            return
        try:
            start, duration = columns.times_of(own)
        except BadRow as fault:
            self.fault = fault.reason, fault.detail
            return
        whole = recording if isinstance(recording, Clip) else Clip(recording)
        channel = times.channel_number(own.get("channel"))
        offset = round(whole.offset + start, 9)
        self.audio = Clip(whole.source, offset, duration, whole.channel if channel is None else channel)
        if key := roles.find(roles.WORDS, own):
            self.values[key] = _timed_from(start, own[key])


def _timed_from(start: float, words: Any) -> Any:
    """A turn's words with times that count from its own start, as its clip's frames do.

    Recognisers count them from the recording's start. Words that begin well before their turn count from it already.
    """
    if not isinstance(words, list) or not all(isinstance(word, Mapping) for word in words):
        return words
    timed = [{key: word[key] for key in ("start", "end") if type(word.get(key)) in (int, float)} for word in words]
    if any(time < start - _EARLY_WORD_SECONDS for own in timed for time in own.values()):
        return words
    moved = ({key: round(max(time - start, 0), 9) for key, time in own.items()} for own in timed)
    return [{**word, **own} for word, own in zip(words, moved, strict=True)]


def _rows(turns: list[_Turn], conversations: Rows) -> Rows:
    ids, audio = [turn.id for turn in turns], [turn.audio for turn in turns]
    return Rows.from_dicts(
        [turn.values for turn in turns],
        ids,
        place=lambda row: f"{conversations.place(turns[row].row)}, turn {turns[row].values.get(TURN, 0)}",
        files=conversations.files and [conversations.files[turn.row] for turn in turns],
        ids=ids,
        size=conversations.size,
        clips={AUDIO: audio} if any(each is not None for each in audio) else {},
        untyped=conversations.untyped,
        faults=(turn.fault for turn in turns),
    )


def _list_fault(cell: Any, column: str) -> tuple[str, str] | None:
    if isinstance(cell, list) and cell and all(isinstance(turn, Mapping) for turn in cell):
        return None
    return "wrong_type" if cell else "null_value", f"{column}: expected a list of turns, found {cell!r:.80}"


def _in_order(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Sorts turns by their starts if all have one, since a call may list one channel after the other."""
    start = times.start_column(turns[0])
    timed = start is not None and all(isinstance(turn.get(start), int | float) for turn in turns)
    return sorted(turns, key=lambda turn: turn[start or ""]) if timed else turns
