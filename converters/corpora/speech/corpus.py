"""The reader of corpora of audio files. It holds all their rows, and cuts them into units of whole recordings."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from converters.audio import Clip
from converters.corpora.speech import lhotse, lists, tarred
from converters.corpora.speech.folder import CorpusFiles
from converters.corpora.speech.options import SpeechOptions
from converters.corpora.speech.utterances import Utterance, assign_ids, by_recording, without_repeats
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
    """Reads audio files with their transcripts. A row has the columns of its list, and its clip as `audio`.

    **Where the audio is found.** All paths of a list are read in the same way, with backslashes as slashes. About a
    dozen of them are tried in these places, and the first place that has most is taken:

    - beside the list, or in `wavs/`, `clips/`, `wav/` or `audio/` there;
    - the same, one and two folders above the list, and in the current folder, as Kaldi and VITS recipes write them;
    - beside the list, without the folder that all the paths begin with, which finds a corpus that has moved;
    - anywhere in the source, by the file's name, if no other file has that name.

    A list may hold URLs, and a list at a URL never opens a local file. No command is ever run. Of Kaldi's `flac -c
    -d -s FILE |` and `sph2pipe -f wav FILE |`, which only decode, the file is read.

    **Segments.** A `duration` without a start only describes the file, unless other rows are segments of it. Only an
    `offset` may be left out for the first segment. All segments of a recording are converted together, and stored at
    the place of the first. A list that has several transcripts for its files and no starts is refused.

    **Splits.** A clip's split comes from its `split` column, else from the name of its list, else from a folder in
    its path. A speaker may be in several of a corpus's own splits. Common Voice's `invalidated.tsv` and `other.tsv`
    are read only if the source names them. Of VCTK's two takes, the one named `_mic1` is read.

    **Ids and speakers.** An example's id is the first of these that no two clips share: the list's `id`, the audio
    file's name, its path, or the list's name with the line number. An id from a file's name has the segment's start
    after it, as in `17@312.4`. Without a list, a speaker is a folder whose name is also in the file's, as in
    `p225/p225_001.wav`. For `.lab` transcripts it is the file's folder, as the Montreal Forced Aligner has it.

    **Rejections.** A row is rejected as:

    - `null_value` without a transcript or a path, and `markup` if its transcript holds times or labels;
    - `audio_missing` if there is no such file, tar member or recording;
    - `audio_command` for a command, and `audio_not_allowed` for a local path in a list at a URL;
    - `bad_segment` if a time is missing or no number, or its times disagree or leave no length;
    - `repeated_clip` if an earlier row of its list has its audio and text, or a held-out split has its audio;
    - `supervision_past_cut` if a Lhotse supervision reaches past its cut;
    - `unsupported_cut` if a Lhotse cut is mixed, padded or perturbed as it is loaded. Write it out with `save_audios`
      first.
    """

    name = "audio_files"
    Options = SpeechOptions

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        corpus = CorpusFiles(source, self.options)
        listed, self._audio_columns = lists.read(corpus)
        self.has_lists = corpus.has_lists
        self.refuse_options(
            SpeechOptions.model_fields.keys() - corpus.options_used, "this corpus has no such list or file"
        )
        self._files = list(dict.fromkeys(file for each in listed for file in _files_of(each)))
        if corpus.has_lists and (unlisted := set(corpus.audio) - {path for each in listed for path in each.paths}):
            corpus.notes.append(f"No list names {len(unlisted):,} of the audio files, such as {min(unlisted)}.")
        self._utterances = without_repeats(listed)
        assign_ids(self._utterances, corpus.root)
        self._names, self._notes = corpus.names, corpus.notes

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_utterances": [], "_files": [], "_names": {}}  # workers need the units alone

    @classmethod
    def detects(cls, source: Source) -> bool:
        known = {key: value for key, value in source.options.items() if key in SpeechOptions.model_fields}
        if known.keys() & {"audio_root", "tiers"} and source.paths:
            return True  # no other format takes these options, so this one is to say what is wrong with the files
        return lists.is_speech_corpus(CorpusFiles(source, validate(SpeechOptions, known, "options")))

    def identity(self) -> Any:
        """Leaves out `audio_root`, since where the audio lies changes no example."""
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
            faults=(
                each.fault or (_audio_fault(each, audio) if self.source.encodes_audio else None)
                for each, audio in batch
            ),
        )
        if columns is not None:
            own_ids = {} if "id" in rows.columns else {"id": ids}
            rows.add_columns({SPLIT: [each.split or TRAIN for each in utterances], **own_ids})
        return rows


def _files_of(utterance: Utterance) -> tuple[str, ...]:
    """Audio files are not among them: a job notes those as it opens them."""
    return (utterance.file, *utterance.other_files, *filter(None, [utterance.archive]))


def _filled(recordings: list[list[Utterance]], clips: int) -> Iterator[list[Utterance]]:
    """Groups whole recordings, so that each group but the last has at least this many clips."""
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
