"""Chooses the reader for a source: the one that `format` names, or else the first that recognises the files."""

import contextlib
import functools
import os
from collections.abc import Iterable, Mapping
from typing import Any

from converters.corpora import token_files
from converters.corpora.codec_cache import CodecCache
from converters.corpora.huggingface import HuggingFaceReader
from converters.corpora.indexed_manifest import IndexedManifest
from converters.corpora.kani import Kani
from converters.corpora.latent_dir import LatentDir
from converters.corpora.shar import Shar
from converters.corpora.speech.corpus import SpeechCorpus
from converters.corpora.timed_rows import by_segment
from converters.corpora.token_shards import TokenShards
from converters.corpora.turns import by_turn
from converters.exports.reader import Export
from converters.formats.iterable import IterableReader
from converters.formats.listing import SUFFIXES, format_of
from converters.formats.shards import Shards
from converters.reading.reader import Reader, Source
from converters.reading.rows import Rows
from converters.reading.times import TimeOptions
from jaxdata.errors import ConfigError, DataError, suggest
from jaxdata.plugins import is_plugin, load_plugin

CORPORA = (Export, Kani, HuggingFaceReader, IndexedManifest, TokenShards, CodecCache, LatentDir)
"""Each is known by one file in its folder. Such folders hold tars and JSON, so they are tried before all others."""
_GENERAL = (Shards, IterableReader, HuggingFaceReader, SpeechCorpus)
"""Their rows may hold anything, such as the turns of a conversation."""
_ALIASES = {
    "webdataset": "tar",
    "json": "jsonl",
    "txt": "text",
    "tsv": "csv",
    "tfrecord": "tf_example",
    "array_record": "tf_example",
}


def open_reader(given: Any, source: Source, format: str | None) -> Reader:
    """The reader of a config's source. `given` is its `source` as it stands, and `format` its `format`."""
    if isinstance(given, Reader):
        reader = given
        if format or source.options:
            raise ConfigError(f"{'format' if format else 'options'}: the source is a reader already. Leave it out.")
    else:
        reader = _reader_of_format(given, source, format)
        if isinstance(reader, _GENERAL):
            return _by_example(reader)
    if source.turns and source.turns != reader.turns:
        raise ConfigError(f"turns: the rows of the format {reader.name} hold no lists of turns. Leave it out.")
    return reader


def _by_example(reader: Reader) -> Reader:
    """A row is an example, unless it holds turns, or a recording of which its times name a segment."""

    @functools.cache
    def first_rows() -> Rows | None:
        # Only the first file's units are listed, which may be far quicker than listing all.
        units = reader.new_units(set(reader.files()[1:]) if isinstance(reader, Shards) else ())
        return next((rows for unit in units for rows in reader.sample(unit, None) if rows), None)

    by_turns = by_turn(reader, first_rows)
    if isinstance(reader, SpeechCorpus) and reader.has_lists:
        return by_turns  # it has cut the recordings as its lists say
    if by_turns is reader and reader.source.encodes_audio:
        with contextlib.suppress(DataError):  # the columns that the fields read may be sound
            if rows := first_rows():
                return by_segment(reader, rows)
    reader.refuse_options(TimeOptions.model_fields, "no field is made from the audio of a whole row")
    return by_turns


def _reader_of_format(given: Any, source: Source, format: str | None) -> Reader:
    if is_plugin(format):
        return load_plugin(str(format), "format", Reader)(source)
    corpora = {reader.name: reader for reader in (*CORPORA, *token_files.READERS, Shar, SpeechCorpus)}
    format = _ALIASES.get(str(format), format)
    if format in corpora:
        return corpora[format](source)
    if format is not None and format not in SUFFIXES:
        raise ConfigError(f"format: unknown format {format!r}. {suggest(format, [*SUFFIXES, *corpora])}")
    if reader := _detected(source, format):
        return reader(source)
    if source.items and all(isinstance(item, str | os.PathLike) for item in source.items):
        return Shards(source, format)
    if isinstance(given, Mapping | bytes) or not (isinstance(given, Iterable) or hasattr(given, "__getitem__")):
        raise ConfigError(f"source: expected a path, a list of paths or an iterable of dicts, found {given!r:.60}.")
    if format is not None:
        raise ConfigError(f"format: the source is a Python iterable, and no {format} files. Leave it out.")
    return IterableReader(source, given)


def _detected(source: Source, format: str | None) -> type[Reader] | None:
    """Files of a stated format can still be Shar's tars, or lists of the audio files that a codec needs."""

    def first_of(*readers: type[Reader]) -> type[Reader] | None:
        return next((reader for reader in readers if reader.detects(source)), None)

    if format is None and source.paths and {format_of(path) for path in source.paths} <= {"parquet", "csv"}:
        return first_of(*CORPORA, SpeechCorpus)  # asking the others would cost requests
    if format is None:
        return first_of(*CORPORA) or token_files.detect(source) or first_of(Shar, SpeechCorpus)
    if format == "tar":
        return first_of(Shar)
    return first_of(SpeechCorpus) if source.encodes_audio else None
