"""Recognising a list of turns in a source row, and the keys of each turn."""

from collections.abc import Mapping, Sequence
from typing import Any

from converters.audio import is_audio
from converters.audio.paths import names_audio
from converters.reading import roles, times

AUDIO = "audio"


def find_turns(columns: Mapping[str, Sequence[Any]], has_audio: bool) -> str | None:
    """The column of turns that have a text and speech: their own, or a stretch of the row's audio.

    `columns` has some values of each column. A row with a transcript of its own is one example.
    """
    for name, values in columns.items():
        first = next((cell[0] for cell in values if isinstance(cell, list) and cell), None)
        if not isinstance(first, Mapping) or roles.find(roles.WORDS, [name.rpartition(".")[2]]):
            continue
        turns = [each for cell in values if isinstance(cell, list) for each in cell if isinstance(each, Mapping)]
        if any(map(_is_written_reply, turns)) or all(each.get("role") in ("system", "user") for each in turns):
            continue  # a chat about audio, whose replies are text or are yet to be generated
        turn = turn_keys(first)
        is_timed = has_audio and times.start_column(turn) and not _has_transcript(columns)
        if roles.find(roles.TEXT, turn) and (_has_speech(turn) or is_timed):
            return name
    return None


def _is_written_reply(turn: Mapping[str, Any]) -> bool:
    return turn.get("role") == "assistant" and not _has_speech(turn_keys(turn)) and not times.start_column(turn)


def _has_speech(turn: Mapping[str, Any]) -> bool:
    return bool(audio_key(turn)) or any(map(roles.CODES.search, turn))


def _has_transcript(columns: Mapping[str, Sequence[Any]]) -> bool:
    texts = [name for name, values in columns.items() if any(isinstance(cell, str) for cell in values)]
    return roles.find(roles.TEXT, [name.rpartition(".")[2] for name in texts]) is not None


def turn_keys(turn: Mapping[str, Any]) -> dict[str, Any]:
    """A turn's keys. That of CSM's processor has a `role` for its speaker, and its text and audio under `content`."""
    keys = {"turn_id" if key == "id" else key: value for key, value in turn.items() if value is not None}
    if isinstance(keys.get("content"), list):
        for part in (part for part in keys.pop("content") if isinstance(part, Mapping)):
            if part.get("type") == "text":
                keys["text"] = keys.get("text", "") + (part.get("text") or "")
            elif part.get("type") == AUDIO:
                keys[AUDIO] = next((part[key] for key in (AUDIO, "path", "url") if part.get(key) is not None), None)
    if "role" in keys and not roles.find(roles.SPEAKER, keys):
        keys["speaker"] = keys.pop("role")
    return keys


def audio_key(turn: Mapping[str, Any]) -> str | None:
    keys = [key for key, value in turn.items() if (names_audio(value) if isinstance(value, str) else is_audio(value))]
    return roles.find(roles.AUDIO, keys)
