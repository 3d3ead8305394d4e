"""Transcripts that lie beside their audio: a file for each clip, or one with a line for each."""

import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from converters.audio.paths import stem
from converters.corpora.speech import keyed, transcripts
from converters.corpora.speech.folder import CorpusFiles
from converters.corpora.speech.utterances import Utterance
from converters.corpora.turn_lists import find_turns
from converters.formats import delimited
from converters.formats.members import MAX_VALUE_BYTES, load_json
from converters.reading import files
from converters.reading.rows import BadRow

SUFFIXES = (".srt", ".vtt", ".normalized.txt", ".txt", ".lab", ".TextGrid")
"""The suffixes of a transcript, in order of preference. A `.json` is read beside the first that is there."""
_SPELLINGS = tuple(dict.fromkeys(spell(each) for each in SUFFIXES for spell in (str, str.lower, str.upper)))
_WITH_LANGUAGE = re.compile(r"\.[a-z]{2,3}(-\w+)?\.(srt|vtt)$", re.I)
"""Subtitles as yt-dlp names them, such as `talk.en.vtt`."""
_SIDECAR = re.compile(
    rf"{_WITH_LANGUAGE.pattern}|({'|'.join(map(re.escape, (*SUFFIXES, '.original.txt', '.json')))})$", re.I
)
_LINES = re.compile(r"(\.trans|transcript[^/]*)\.txt$")
"""LibriSpeech has 84-121123.trans.txt, MLS transcripts.txt, and AISHELL aishell_transcript_v0.8.txt."""
_COMPANIONS = re.compile(r"\.(trans|book)\.tsv$|/(segments|handles)\.txt$")
"""LibriTTS has its transcripts a second time in tables, and MLS says where in its audiobooks each clip was."""
_MICROPHONE = re.compile(r"_mic([12])$")
"""VCTK 0.92 has each utterance twice."""


def transcript_files(corpus: CorpusFiles) -> set[str]:
    """The files that belong to single clips or are read by `utterances`, and so are no lists."""
    stems = set(map(_utterance_name, corpus.audio))
    if not stems:
        return set()
    sidecars = {path for path in corpus.names if _SIDECAR.sub("", os.path.basename(path), 1) in stems}
    found = sidecars.union(filter(_has_line_per_clip, corpus.names))
    return found and found.union(filter(_COMPANIONS.search, corpus.names))


def namesake(corpus: CorpusFiles) -> str | None:
    """A file that is no audio, and whose name begins with that of an audio file."""
    audio, stems = set(corpus.audio), set(map(stem, corpus.audio))
    return next((path for path in corpus.names if path not in audio and stem(path).partition(".")[0] in stems), None)


def _has_line_per_clip(path: str) -> bool:
    """A file of such a name may also be a list that is split at `|` or commas."""
    if not _LINES.search(path):
        return False
    return path.endswith(".trans.txt") or all(re.match(r"[^\s|,;]+\s", line) for line in delimited.head(path)[:1])


def utterances(corpus: CorpusFiles) -> list[Utterance]:
    """One for each audio file, and a rejected one for each line of a transcript that has no audio."""
    first_takes = {path.replace("_mic1.", "_mic2.") for path in corpus.audio if "_mic1." in path}
    audio = [path for path in corpus.audio if path not in first_takes]
    if len(audio) < len(corpus.audio):
        corpus.notes.append(f"{len(corpus.audio) - len(audio):,} second takes, named *_mic2, are left out.")
    lines = {name: (path, entry) for path in corpus.names if _has_line_per_clip(path) for name, entry in _lines(path)}
    apart = _texts_apart(corpus)
    # A source such as wavs/*.wav names no transcripts, which lie beside its files all the same.
    exists = files.exists if len(corpus.audio) == len(corpus.names) else corpus.names.__contains__
    found = []
    for path in audio:
        utterance = Utterance(path, "the file", {}, path, split=corpus.split_of(path, by_file_name=False))
        name = _utterance_name(path)
        if name in lines:
            utterance.file, entry = lines.pop(name)
            utterance.place, utterance.fault, utterance.values["text"] = entry.place, entry.fault, entry.value or None
        elif sidecars := _sidecars(path, exists) or apart.get(name):
            _read_sidecars(utterance, sidecars, corpus)
            utterance.file = sidecars[0]
        if speaker := _speaker(corpus.names[path], utterance.file):
            utterance.values.setdefault("speaker", speaker)
        found.append(utterance)
    for name, (path, entry) in lines.items():
        missing = "audio_missing", f"no audio file is named {name:.120}"
        split = corpus.split_of(path, by_file_name=False)
        found.append(Utterance(path, entry.place, {"id": name, "text": entry.value}, split=split, audio_fault=missing))
    return found


def add_sidecars(listed: list[Utterance], corpus: CorpusFiles) -> None:
    """Adds the transcripts that lie beside the files of a list without text, if the first files have any."""
    having = [each for each in listed if each.path and not each.archive and each.offset is None]
    if any(_sidecars(str(each.path), files.exists) for each in having[:12]):
        for each in having:
            _read_sidecars(each, _sidecars(str(each.path), files.exists), corpus)


def _lines(path: str) -> Iterator[tuple[str, keyed.Entry]]:
    return ((re.sub(r"\.(wav|flac|mp3|opus)$", "", name), entry) for name, entry in keyed.read(path).items())


def _utterance_name(audio_path: str) -> str:
    return _MICROPHONE.sub("", stem(audio_path))


def _sidecars(audio_path: str, exists: Callable[[str], bool]) -> list[str]:
    """The JSON and the best text that have the audio's name and folder."""
    base = f"{os.path.dirname(audio_path)}/{_utterance_name(audio_path)}"
    text = next(filter(exists, (base + suffix for suffix in _SPELLINGS)), None)
    return [*filter(exists, [f"{base}.json"]), *filter(None, [text])]


def _texts_apart(corpus: CorpusFiles) -> dict[str, list[str]]:
    """Transcripts in folders of their own, as in VCTK, or with a language in their names, by their utterance's name.

    A name must be that of one text and one utterance.
    """
    audio_folders = set(map(os.path.dirname, corpus.audio))
    homes: dict[str, set[str]] = {}
    for path in corpus.audio:
        homes.setdefault(_utterance_name(path), set()).add(os.path.dirname(path))
    texts: dict[str, list[str]] = {}
    for path in corpus.names:
        if _WITH_LANGUAGE.search(path) or (path.endswith(_SPELLINGS) and os.path.dirname(path) not in audio_folders):
            texts.setdefault(_SIDECAR.sub("", os.path.basename(path)), []).append(path)
    for name, paths in texts.items():
        if len(paths) > 1 and len(homes.get(name, ())) == 1 and all(map(_WITH_LANGUAGE.search, paths)):
            corpus.notes.append(f"Subtitles in several languages, such as {paths[0]}, are not read. Keep only one.")
            break
    return {name: paths for name, paths in texts.items() if len(paths) == 1 and len(homes.get(name, ())) == 1}


def _read_sidecars(utterance: Utterance, paths: list[str], corpus: CorpusFiles) -> None:
    utterance.other_files += tuple(paths)
    for path in paths:
        with files.open_stream(path) as file:
            data = file.read(MAX_VALUE_BYTES)
        try:
            values = _columns(path, data, corpus)
        except BadRow as fault:
            utterance.fault = fault.reason, f"{path}: {fault.detail}"
            continue
        utterance.values |= values
        if find_turns({name: [cell] for name, cell in values.items()}, has_audio=True):
            return  # a recogniser's other files say the same with less


def _columns(path: str, data: bytes, corpus: CorpusFiles) -> dict[str, Any]:
    match suffix := path.rpartition(".")[2].lower():
        case "json":
            value = load_json(data)
            return value if isinstance(value, dict) else {"json": value}
        case "srt" | "vtt":
            return transcripts.subtitles(data, suffix)
        case "textgrid":
            corpus.options_used |= {"tiers"}
            return transcripts.textgrid(data, corpus.options.tiers)
        case _:
            return transcripts.plain_text(data)


def _speaker(name: str, transcript: str) -> str | None:
    """A folder whose name is part of the file's, as in p225/p225_001.wav and 84/121123/84-121123-0000.flac.

    The Montreal Forced Aligner, whose transcripts are .lab files, has a folder for each speaker.
    """
    *parents, file = name.split("/")
    words = re.split(r"[-_]", stem(file))
    if len(words) > 1 and (named := next((word for word in words if word in parents), None)):
        return None if named in ("train", "dev", "val", "valid", "validation", "test", "audio", "clip") else named
    return parents[-1] if parents and transcript.endswith(".lab") else None
