"""Lhotse manifests whose recordings are files: cuts, or supervisions beside their recordings."""

import re
from collections.abc import Iterator
from typing import Any

from converters.corpora import schemas
from converters.corpora.cuts import Cut, Supervision
from converters.corpora.schemas import Name, Schema
from converters.corpora.speech.folder import CorpusFiles
from converters.corpora.speech.tables import ClipList
from converters.corpora.speech.utterances import Utterance
from converters.reading import files, times
from converters.reading.rows import BadRow
from jaxdata.errors import DataError

TURNS = "supervisions"
_LONGEST_UTTERANCE = 60
"""A cut of more seconds than this, with several supervisions, is read as a conversation."""


class _AudioSource(Schema):
    type: str
    channels: list[int]
    source: Any


class _Recording(Schema):
    id: Name
    sources: list[_AudioSource]
    duration: float
    transforms: list[dict[str, Any]] | None = None


class _Cut(Cut):
    type: str = "MonoCut"
    start: float = 0
    channel: int | list[int] = 0
    recording: _Recording | None = None


class _Supervision(Supervision):
    id: Name
    recording_id: str
    channel: int | list[int] = 0


def is_manifest(table: ClipList) -> bool:
    if table.format != "jsonl":
        return False
    try:
        columns = table.first_rows
    except DataError:
        return False  # if it is a shard, its own reader says what is wrong
    return "recording.sources" in columns or ("recording_id" in columns and _recordings_path(table.path) is not None)


def _recordings_path(supervisions_path: str) -> str | None:
    path = re.sub(r"supervisions(?=[^/]*$)", "recordings", supervisions_path)
    return path if path != supervisions_path and files.exists(path) else None


def utterances(table: ClipList, corpus: CorpusFiles) -> list[Utterance]:
    recordings_path = None if "recording.sources" in table.first_rows else _recordings_path(table.path)
    cuts = _supervisions_as_cuts(table.path, recordings_path) if recordings_path else schemas.records(_Cut, table.path)
    found, split, turns = [], corpus.split_of(table.path), []
    has_conversations = corpus.source.turns == TURNS
    for line, cut in cuts:
        utterance = Utterance(table.path, f"line {line}", {"id": cut.id} | cut.columns(), split=split)
        utterance.other_files = (recordings_path,) if recordings_path else ()
        utterance.fault = cut.text_fault()
        try:
            _add_audio(utterance, cut)
        except BadRow as fault:
            utterance.audio_fault = fault.reason, fault.detail
        found.append(utterance)
        turns.append([_turn(each, cut) for each in cut.supervisions])
        has_conversations = has_conversations or _is_conversation(cut)
    if has_conversations:
        for utterance, own in zip(found, turns, strict=True):
            utterance.values[TURNS] = own
    corpus.locate(table.path, found)
    return found


def _is_conversation(cut: _Cut) -> bool:
    """Whether its supervisions are better examples than the whole cut with their texts joined."""
    speakers = {(each.speaker, str(dict(each).get("channel"))) for each in cut.supervisions}
    return len(speakers) > 1 or (len(cut.supervisions) > 1 and (cut.duration or 0) > _LONGEST_UTTERANCE)


def _turn(supervision: Supervision, cut: _Cut) -> dict[str, Any]:
    channel = dict(supervision).get("channel")
    sources = cut.recording.sources if cut.recording else []
    in_file = next((each.channels.index(channel) for each in sources if channel in each.channels), None)
    place = {"start": max(supervision.start, 0), "duration": supervision.duration, "channel": in_file}
    return {"text": supervision.transcript, "speaker": supervision.speaker, "language": supervision.language} | place


def _supervisions_as_cuts(path: str, recordings_path: str) -> Iterator[tuple[int, _Cut]]:
    recordings = {each.id: each for _, each in schemas.records(_Recording, recordings_path)}
    for line, each in schemas.records(_Supervision, path):
        keys = each.model_dump(include={"start", "duration", "channel", "custom"})
        spoken = each.model_copy(update={"start": 0.0})
        yield line, _Cut(id=each.id, recording=recordings.get(each.recording_id), supervisions=[spoken], **keys)


def _add_audio(utterance: Utterance, cut: _Cut) -> None:
    recording = cut.recording
    if cut.type not in ("MonoCut", "MultiCut", "Cut"):
        raise BadRow("unsupported_cut", f"a {cut.type:.40} is mixed as it is loaded. Write it out with save_audios")
    if recording is None:
        raise BadRow("audio_missing", "it has no recording")
    if changes := [each.get("name") for each in recording.transforms or () if each.get("name") != "Resample"]:
        raise BadRow(
            "unsupported_cut", f"{changes[0]!s:.40} changes its audio on loading. Write it out with save_audios"
        )
    channels = [cut.channel] if isinstance(cut.channel, int) else cut.channel
    source = next((each for each in recording.sources if set(channels) <= set(each.channels)), None)
    if source is None:
        raise BadRow("unsupported_cut", f"no one file of its recording holds the channels {channels}")
    if source.type == "command":
        raise BadRow("audio_command", f"{source.source!r:.120} is a command, and none is ever run. List the audio file")
    if source.type not in ("file", "url") or not isinstance(source.source, str):
        raise BadRow("unsupported_cut", f"expected a file or a URL as its source, found the type {source.type:.40}")
    utterance.path = source.source
    # A source numbers the channels of its file as the recording knows them.
    places = tuple(map(source.channels.index, channels))
    utterance.channel = places[0] if len(places) == 1 else places
    if cut.start or (cut.duration is not None and cut.duration != recording.duration):
        utterance.cut(times.segment_times, cut.start, cut.duration)
        utterance.values |= {"recording": recording.id, "start": cut.start}
