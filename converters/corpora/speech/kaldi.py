"""Kaldi data folders: `wav.scp`, and beside it `text`, `segments` and `utt2spk`."""

import os
import re

from converters.corpora.speech import keyed
from converters.corpora.speech.folder import CorpusFiles
from converters.corpora.speech.utterances import Utterance
from converters.reading import files, times

RECORDINGS = "wav.scp"
_COLUMNS = {"text": "text", "utt2spk": "speaker", "utt2lang": "language"}
_DECODING_COMMAND = re.compile(
    r"(?:\S*/)?(?:flac(?: +-[cds]+)+|sph2pipe +-f +wav(?: +-p| +-c +(?P<channel>[12]))*) +"
    r"(?P<path>[^\s|;&$`<>-][^\s|;&$`<>]*) *\|"
)
"""Kaldi's recipes decode FLAC and Sphere files with these. The file is read, and the command is not run."""


def utterances(recordings_path: str, corpus: CorpusFiles) -> list[Utterance]:
    folder = os.path.dirname(recordings_path)
    paths = {name: path for name in ("segments", *_COLUMNS) if files.exists(path := f"{folder}/{name}")}
    recordings = keyed.read(recordings_path)
    if "segments" in paths:
        segments = keyed.read(paths["segments"])
        found = {name: _segment(name, entry, paths["segments"], recordings) for name, entry in segments.items()}
    else:
        found = {
            name: Utterance(recordings_path, entry.place, {"id": name}, entry.value, fault=entry.fault)
            for name, entry in recordings.items()
        }
    for file, column in _COLUMNS.items():
        for name, entry in keyed.read(paths[file]).items() if file in paths else ():
            if name not in found and file == "text":
                missing = "audio_missing", f"{name} is not in {paths.get('segments', recordings_path)}"
                found[name] = Utterance(paths[file], entry.place, {"id": name}, audio_fault=missing)
            if name in found:
                found[name].values[column] = None if entry.fault else entry.value
                found[name].fault = found[name].fault or entry.fault
    split, read_from = corpus.split_of(recordings_path), (recordings_path, *paths.values())
    for each in found.values():
        each.split, each.other_files = split, read_from
        if command := _DECODING_COMMAND.fullmatch(each.path or ""):
            each.path = command["path"]
            each.channel = int(command["channel"]) - 1 if command["channel"] else each.channel
        if each.path and re.search(r"\.ark:\d+$", each.path):
            each.path, each.audio_fault = None, ("bad_audio", f"{each.path:.120} is in an archive, which is not read")
    corpus.locate(recordings_path, list(found.values()))
    return list(found.values())


def _segment(name: str, entry: keyed.Entry, path: str, recordings: dict[str, keyed.Entry]) -> Utterance:
    """A line has the utterance, its recording, its start and end in seconds, and perhaps a channel."""
    utterance, cells = Utterance(path, entry.place, {"id": name}, fault=entry.fault), entry.value.split()
    if len(cells) not in (3, 4):
        utterance.fault = "malformed", f"expected a recording, a start and an end, found {entry.value!r:.80}"
    elif cells[0] not in recordings:
        utterance.audio_fault = "audio_missing", f"its recording {cells[0]} is not in {RECORDINGS}"
    else:
        utterance.path = recordings[cells[0]].value
        utterance.cut(times.segment_times, cells[1], None, cells[2])
        utterance.channel = times.channel_number(cells[3]) if len(cells) == 4 else None
        utterance.values |= {"recording": cells[0], "start": utterance.offset}
    return utterance
