"""Finding a corpus's lists, and reading each by its kind."""

import functools
import os
from collections.abc import Iterator

from converters.corpora.speech import kaldi, lhotse, pairs, tables, tarred
from converters.corpora.speech.folder import CorpusFiles
from converters.corpora.speech.tables import ClipList
from converters.corpora.speech.utterances import Utterance
from converters.corpora.turn_lists import find_turns
from converters.formats import delimited, listing
from converters.reading.times import TimeOptions
from jaxdata.errors import ConfigError, DataError

_PROBED_FILES = 32
_NOT_VALIDATED = ("invalidated.tsv", "other.tsv")
"""Common Voice's clips that listeners refused, or have not heard yet."""
_RECIPES = {".stm": "tedlium", "/txt.done.data": "cmu-arctic", ".phn": "timit", ".words.xml": "ami"}
"""Lhotse's recipes for forms that only one corpus has, by how their files' names end."""


def is_speech_corpus(corpus: CorpusFiles) -> bool:
    """Without a codec, files that plain shards can be made of stay shards, and keep their paths as text."""
    if not corpus.names or (corpus.tars and not corpus.source.encodes_audio):
        return False
    if _kaldi_folders(corpus):
        return True
    if corpus.tars and not tarred.holds_only_audio(corpus.tars[0]):
        return False
    others = _tables(corpus)
    if not corpus.source.encodes_audio:
        if any(table.format in ("jsonl", "parquet") for table in others):
            return False
        others = [table for table in others if corpus.audio or table.format == "text" or not table.has_header]
    if any(map(_is_list, others[:_PROBED_FILES])):
        return True
    has_shards = corpus.tars or any(map(_is_shard, others[:_PROBED_FILES]))
    return len(corpus.audio) > (0 if corpus.source.encodes_audio else len(others) // 2) and not has_shards


def _is_shard(table: ClipList) -> bool:
    """Whether the rows of a file that is no list are the examples, although audio files lie beside it."""
    return table.format == "parquet" or (table.format == "jsonl" and find_turns(table.first_rows, False) is not None)


def _kaldi_folders(corpus: CorpusFiles) -> list[str]:
    return [path for path in corpus.names if os.path.basename(path) == kaldi.RECORDINGS]


def _tables(corpus: CorpusFiles) -> list[ClipList]:
    """The files that could be lists. One that the source names by itself may have any suffix."""
    transcripts = pairs.transcript_files(corpus)
    found = [ClipList(path, corpus) for path in corpus.names if path not in transcripts and tables.format_of(path)]
    if not found and not corpus.audio and not corpus.tars and list(corpus.names) == corpus.source.paths:
        return [
            ClipList(path, corpus, tables.format_by_contents(path))
            for path in corpus.names
            if corpus.source.encodes_audio
        ]
    return found


def _is_list(table: ClipList) -> bool:
    return table.audio_column is not None or lhotse.is_manifest(table)


def read(corpus: CorpusFiles) -> tuple[list[Utterance], list[str]]:
    """The utterances of all lists, and the columns that name their audio."""
    if recordings := _kaldi_folders(corpus):
        return [each for path in recordings for each in kaldi.utterances(path, corpus)], []
    lists = _chosen(corpus)
    if not lists:
        _refuse_unread_transcripts(corpus)
        corpus.has_lists = False
        corpus.options_used |= TimeOptions.model_fields.keys()  # for the times in the files beside the audio
        return pairs.utterances(corpus), []
    return list(_listed(lists, corpus)), [table.audio_column for table in lists if table.audio_column]


def _chosen(corpus: CorpusFiles) -> list[ClipList]:
    others = _tables(corpus)
    lists = list(filter(_is_list, others))
    if manifests := list(filter(lhotse.is_manifest, lists)):
        # Cuts hold all that their supervisions do.
        lists = [table for table in manifests if "recording.sources" in table.first_rows] or manifests
    elif any(table.has_text for table in lists):
        lists = [table for table in lists if table.has_text]  # and not, say, a list of durations
    names = {os.path.basename(table.path) for table in lists}
    if names & {"validated.tsv", "train.tsv"}:
        lists = [table for table in lists if os.path.basename(table.path) not in _NOT_VALIDATED]
    if unread := [table.path for table in others if table not in lists]:
        shown = ", ".join(corpus.names[path] for path in unread[:8])
        corpus.notes.append(f"Not read as lists of clips: {shown}{', ...' if len(unread) > 8 else ''}.")
    return lists


def _refuse_unread_transcripts(corpus: CorpusFiles) -> None:
    """Audio without transcripts is a corpus too, but not where the transcripts were only not understood."""
    others = _tables(corpus)
    if not corpus.audio:
        cause = _why_no_list(others[0]) if others else ""
        raise ConfigError(f"source: found no audio files in {corpus.root}, and no list that names any. {cause}".strip())
    if pairs.transcript_files(corpus) or corpus.source.fields.get("text", {}) is None:
        return
    alone = "To convert the audio alone, set fields.text=null."
    for path in corpus.names:
        if recipe := next((name for ending, name in _RECIPES.items() if path.lower().endswith(ending)), None):
            raise DataError(f"{path} is in a form that jaxdata does not read. {_by_lhotse(recipe)} {alone}")
    for table in others:
        if table.format != "text" and not listing.is_index(table.path):
            way = _by_lhotse("gigaspeech") if "audios" in _columns(table) else _why_no_list(table)
            raise DataError(f"{table.path} lies beside audio files, but no column of it names them. {way} {alone}")
    if corpus.source.tokenizer and (namesake := pairs.namesake(corpus)):
        raise DataError(
            f"{namesake} is named like an audio file, but is no transcript that jaxdata reads. Expected one of "
            f"{', '.join(pairs.SUFFIXES)}. {_by_lhotse('--help')} {alone}"
        )


def _by_lhotse(recipe: str) -> str:
    return f"Run `lhotse prepare {recipe}`, and convert the folder of manifests that Lhotse's recipe writes."


def _columns(table: ClipList) -> list[str]:
    return list(table.first_rows) if table.format in ("jsonl", "parquet") else []


def _why_no_list(table: ClipList) -> str:
    if table.format in ("csv", "text"):
        first_lines = delimited.head(table.path)
        found = f"begins with {first_lines[0]!r:.120}" if first_lines[1:] else "is empty, or has one line"
    else:
        found = f"has the columns {', '.join(_columns(table)):.200}" if _columns(table) else "is empty"
    expected = "Expected rows with a column of audio files, such as `file_name`, and no title above them."
    return f"{expected} {table.path} {found}."


def _listed(lists: list[ClipList], corpus: CorpusFiles) -> Iterator[Utterance]:
    members = functools.cache(lambda: tarred.MemberIndex(corpus))
    for table in lists:
        if lhotse.is_manifest(table):
            yield from lhotse.utterances(table, corpus)
            continue
        found = table.utterances()
        if not tarred.join_by_shard_id(table.path, found):
            if corpus.tars and not corpus.find_root(table.path, [each.path for each in found if each.path]):
                members().join(table.path, found)
            else:
                corpus.locate(table.path, found)
        if not table.has_text:
            pairs.add_sidecars(found, corpus)
        yield from found
