"""The reader of corpora of audio files. It holds all their rows, and cuts them into units of whole recordings."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from converters.audio import Clip
from converters.corpora.speech import lhotse, lists, tarred
from converters.corpora.speech.folder import CorpusFiles
from converters.corpora.speech.options import Options
from converters.corpora.speech.utterances import Utterance, assign_ids, by_recording, without_repeats
from converters.formats import delimited
from converters.reading import files, roles
from converters.reading.reader import Reader, Source, Unit
from converters.reading.rows import BATCH_BYTES, SPLIT, Rows
from converters.reading.splits import TRAIN
from jaxdata.configuration import validate

AUDIO = "audio"
UNIT_CLIPS = 256
"""About half an hour of speech, which a codec encodes in minutes on a CPU."""
MAX_UNITS = 2048
"""Each unit becomes a shard of the dataset, so those of a large corpus hold more clips."""
_BATCH_CLIPS = 256
_CLIP_BYTES = 200_000
"""Taken as each clip's size, for progress and estimates, so that planning need not ask for any file's."""

_Recording = tuple[list[Utterance], str | bytes | None]
"""The utterances of one recording, and its path or its bytes."""


class SpeechCorpus(Reader):
    """A row has the columns of its list, and its clip as `audio`."""

    name = "audio_files"
    Options = Options

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        corpus = CorpusFiles(source, self.options)
        listed, self._audio_columns = lists.read(corpus)
        self.refuse_options(Options.model_fields.keys() - corpus.options_used, "this corpus has no such list or file")
        self._files = list(dict.fromkeys(file for each in listed for file in _files_of(each)))
        self._utterances = without_repeats(listed)
        assign_ids(self._utterances, corpus.root)
        self._names, self._notes = corpus.names, corpus.notes

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_utterances": [], "_files": [], "_names": {}}  # workers need the units alone

    @classmethod
    def detects(cls, source: Source) -> bool:
        known = {key: value for key, value in source.options.items() if key in Options.model_fields}
        if known.keys() - delimited.Options.model_fields.keys() and source.paths:
            return True  # no other format takes these options, so this one is to say what is wrong with the files
        return lists.is_speech_corpus(CorpusFiles(source, validate(Options, known, "options")))

    def identity(self) -> Any:
        """Where the audio lies changes no example."""
        return [self.name, self.options.model_dump(mode="json", exclude_defaults=True, exclude={"audio_root"})]

    def defaults(self) -> dict[str, Any]:
        columns = dict.fromkeys(name for each in self._utterances for name in each.values)
        held_out = any(each.split not in (None, TRAIN) for each in self._utterances)
        speaker = roles.find(roles.SPEAKER, columns)
        return {
            "split": SPLIT if held_out else None,
            "group": speaker,
            "groups_cross_splits": bool(speaker and held_out),
            "turns": lhotse.TURNS if lhotse.TURNS in columns else None,
        }

    @property
    def has_only_turns(self) -> bool:
        """Whether its transcripts are subtitles or the like, so that a whole recording has no text to store."""
        columns = {name for each in self._utterances[:100] for name in each.values}
        return "turns" in columns and not roles.find(roles.TEXT, columns)

    def holds_rows(self, path: str) -> bool:
        return False

    def notes(self) -> list[str]:
        return self._notes

    def files(self) -> Sequence[str]:
        return self._files

    def units(self) -> Sequence[Unit]:
        return self.new_units(())

    def new_units(self, converted: Collection[str]) -> Sequence[Unit]:
        new = [each for each in self._utterances if any(file not in converted for file in _files_of(each))]
        by_archive: dict[str | None, list[Utterance]] = {}
        for each in new:
            by_archive.setdefault(each.archive, []).append(each)
        loose = by_archive.pop(None, [])
        groups = [*_filled(by_recording(loose), max(UNIT_CLIPS, len(loose) // MAX_UNITS)), *by_archive.values()]
        return [self._unit(group) for group in groups]

    def _unit(self, utterances: list[Utterance]) -> Unit:
        first = utterances[0]
        paths = tuple(dict.fromkeys(file for each in utterances for file in _files_of(each)))
        size = files.size_of(first.archive) if first.archive else _CLIP_BYTES * len(utterances)
        piece = [first.id, utterances[-1].id, len(utterances), first.split]
        return Unit(self._names.get(paths[0], first.id), paths, size, piece, utterances)

    def read(self, unit: Unit, columns: Collection[str] | None) -> Iterator[Rows]:
        """A recording's segments come in one batch, so that it is decoded once."""
        utterances, archive = unit.detail, unit.detail[0].archive
        recordings: Iterator[_Recording] = (
            tarred.read(archive, utterances) if archive else ((some, some[0].path) for some in by_recording(utterances))
        )
        batch: list[tuple[Utterance, str | bytes | None]] = []
        held = 0
        for some, audio in recordings:
            batch += [(each, audio) for each in some]
            held += len(audio) if isinstance(audio, bytes) else 0
            if len(batch) >= _BATCH_CLIPS or held >= BATCH_BYTES:
                yield self._rows(batch, columns, unit.size * len(batch) // len(utterances))
                batch, held = [], 0
        if batch:
            yield self._rows(batch, columns, unit.size * len(batch) // len(utterances))

    def _rows(self, batch: list[tuple[Utterance, Any]], columns: Collection[str] | None, size: int) -> Rows:
        utterances = [each for each, _ in batch]
        own = [_clip(each, audio) for each, audio in batch]
        clips = dict.fromkeys([AUDIO, *self._audio_columns], own)
        for name in dict.fromkeys(name for each in utterances for name in each.other_paths or ()):
            paths = ((each.other_paths or {}).get(name) for each in utterances)
            clips[name] = [Clip(path) if path else None for path in paths]
        ids = [each.id for each in utterances]
        rows = Rows.from_dicts(
            [each.values for each in utterances],
            ids,
            place=lambda row: utterances[row].place,
            files=[each.file for each in utterances],
            ids=ids,
            size=size,
            clips=clips,
            untyped=any(each.untyped for each in utterances),
        )
        if columns is not None:
            own_ids = {} if "id" in rows.columns else {"id": ids}
            rows.add_columns({SPLIT: [each.split or TRAIN for each in utterances], **own_ids})
        for row, (each, audio) in enumerate(batch):
            if fault := each.fault or (self.source.encodes_audio and _audio_fault(each, audio)):
                rows.reject(row, *fault)
        return rows


def _files_of(utterance: Utterance) -> tuple[str, ...]:
    """Audio files are not among them: a job notes those as it opens them."""
    return (utterance.file, *utterance.other_files, *filter(None, [utterance.archive]))


def _filled(recordings: list[list[Utterance]], clips: int) -> Iterator[list[Utterance]]:
    """Whole recordings, until they have this many clips."""
    group: list[Utterance] = []
    for some in recordings:
        group += some
        if len(group) >= clips:
            yield group
            group = []
    if group:
        yield group


def _clip(utterance: Utterance, audio: str | bytes | None) -> Clip | None:
    if audio is None or utterance.audio_fault:
        return None
    return Clip(audio, utterance.offset or 0.0, utterance.duration, utterance.channel)


def _audio_fault(utterance: Utterance, audio: str | bytes | None) -> tuple[str, str] | None:
    if audio is None and not utterance.audio_fault:
        return "audio_missing", f"{utterance.archive} has no member {utterance.path}"
    return utterance.audio_fault
