"""Lists with a row for each clip: CSV, TSV, lines split at `|`, JSON lines and parquet."""

import codecs
import functools
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from converters.audio import is_audio
from converters.audio.paths import names_audio
from converters.corpora.speech import headerless
from converters.corpora.speech.folder import CorpusFiles
from converters.corpora.speech.utterances import Utterance
from converters.formats import delimited, jsonl, listing, parquet
from converters.reading import files, roles, times
from converters.reading.reader import Unit
from converters.reading.rows import BadRow, Rows, cells, first_values
from converters.reading.splits import split_of_folders
from jaxdata.errors import DataError, Error

_PROBED_ROWS = 50
_SWALLOWED_ROW = re.compile(r"[\r\n][^\r\n,;]*\.(wav|flac|mp3|ogg|opus|m4a)[,;]", re.I)


def format_of(path: str) -> str | None:
    """The format of a file that could be a list, or None if it could not."""
    found = format_by_contents(path) if path.lower().endswith((".list", ".lst")) else listing.format_of(path)
    return None if found == "tar" or listing.is_for_people(path) else found


def format_by_contents(path: str) -> str:
    with files.open_stream(path) as file:
        start = file.read(8).removeprefix(codecs.BOM_UTF8)
    return "parquet" if start.startswith(b"PAR1") else "jsonl" if start.startswith((b"{", b"[")) else "text"


class ClipList:
    """A file of rows, which is a list of the corpus if one of its columns names audio files."""

    def __init__(self, path: str, corpus: CorpusFiles, format: str | None = None) -> None:
        self.path, self._corpus = path, corpus
        self.format = format or format_of(path)

    def batches(self) -> Iterator[Rows]:
        if self.format == "parquet":
            return (rows for unit in parquet.units(self.path, "") for rows in parquet.read(unit, None))
        if self.format == "jsonl":
            return jsonl.read(Unit("", (self.path,), files.size_of(self.path)))
        return self._delimited()

    @functools.cached_property
    def has_header(self) -> bool:
        """Whether the first line of a delimited file names its columns."""
        first_lines = delimited.head(self.path)
        if self._corpus.options.columns is not None or not first_lines:
            return False
        headerless.refuse_title(self.path, first_lines)
        return headerless.has_header(first_lines)

    @functools.cached_property
    def _dialect(self) -> delimited.Dialect:
        return delimited.dialect_of(self.path, self._corpus.options, self.has_header)

    def _delimited(self) -> Iterator[Rows]:
        if not delimited.head(self.path):
            return
        options, lines = self._corpus.options, delimited.lines(self.path, self._dialect)
        self._corpus.options_used |= set(delimited.CsvOptions.model_fields)
        first = list(itertools.islice(lines, 1000))
        if self.has_header:
            names = delimited.header(self.path, first.pop(0))
        else:
            names = list(options.columns or headerless.column_names(self.path, [line.cells for line in first]))
        yield from delimited.batches(itertools.chain(first, lines), names)

    @functools.cached_property
    def first_rows(self) -> dict[str, list[Any]]:
        """The values of each column that are not null."""
        return first_values(next(self.batches(), Rows({}, [])), _PROBED_ROWS)

    @functools.cached_property
    def audio_column(self) -> str | None:
        """The column that names the audio, by its paths or by its ids. None if this is no list."""
        if self.format in ("csv", "text") and not self._mentions_audio():
            return None
        try:
            columns = self.first_rows
        except Error:
            if self.format in ("csv", "text"):
                raise
            return None  # if it is a shard, its own reader says what is wrong
        if any(_is_embedded(name, values) for name, values in columns.items()):
            return None
        texts = {name: values for name, values in columns.items() if values and isinstance(values[0], str)}
        named = [name for name in self._corpus.source.audio_columns if name in texts]
        by_path = [name for name, values in texts.items() if 2 * sum(map(names_audio, values)) > len(values)]
        if candidates := named or by_path:
            return roles.find(roles.AUDIO, candidates) or candidates[0]
        by_id = filter(None, (roles.find(role, columns) for role in (roles.AUDIO, roles.ID)))
        return next((name for name in by_id if self._corpus.find_root(self.path, list(map(str, columns[name])))), None)

    def _mentions_audio(self) -> bool:
        """Tells a list from prose or another table, before its delimiter and columns have to be known."""
        try:
            first_lines = delimited.head(self.path)[:_PROBED_ROWS]
        except DataError:
            if self.format == "csv":
                raise
            return False
        rows = list(map(delimited.rough_cells, first_lines))
        if 2 * sum(any(map(names_audio, row)) for row in rows) >= max(len(rows), 1):
            return True
        if self.format == "csv" and self.has_header:
            return True
        is_table = self.format == "csv" or all("|" in line or "\t" in line for line in first_lines[:3])
        ids = [row[0] for row in rows if len(row) > 1 and 0 < len(row[0]) < 200]
        return is_table and self._corpus.find_root(self.path, ids) is not None

    @property
    def has_text(self) -> bool:
        return roles.find(roles.TEXT, self.first_rows) is not None

    def records(self) -> Iterator[tuple[Utterance, Any]]:
        """Each row without its audio, and its cell in the column of audio."""
        for rows in self.batches():
            columns = {name: cells(column) for name, column in rows.columns.items()}
            written = cells(rows.column(self.audio_column or ""))
            for row in range(len(rows)):
                values = {name: column[row] for name, column in columns.items()}
                utterance = Utterance(self.path, rows.place(row), values, fault=rows.rejected.get(row))
                if rows.untyped:
                    self._tidy(utterance)
                yield utterance, written[row]

    def _tidy(self, utterance: Utterance) -> None:
        utterance.untyped, values = True, utterance.values
        for name, cell in values.items():
            if cell and "\n" in cell and _SWALLOWED_ROW.search(cell):
                raise DataError(
                    f"{self.path}, {utterance.place}: a quotation mark opens here, and closes in a later row. "
                    "If its quotation marks are plain text, set options.quoted=false."
                )
            values[name] = (cell and cell.strip()) or None
        if "original_text" in values and "text" in values:
            values["text"] = values["text"] or values["original_text"]

    def utterances(self) -> list[Utterance]:
        """An utterance for each row, with its path still as the list writes it."""
        found, list_split = [], self._corpus.split_of(self.path)
        for utterance, written in self.records():
            utterance.path = str(written) if isinstance(written, str | int) else None
            own = utterance.values.get("split")
            in_path = split_of_folders(re.split(r"[/\\]", utterance.path or "")[-3:-1])
            utterance.split = own if isinstance(own, str) and own[:1].isalpha() else list_split or in_path
            found.append(utterance)
        channel = roles.find(["channel"], dict.fromkeys(name for each in found for name in each.values))
        self._corpus.options_used |= {"segments"}
        if self._corpus.options.segments is not False:
            for each in found if channel else ():
                each.channel = times.channel_number(each.values.get(channel or ""))
            self._add_segments(found)
        self._add_other_audio(found)
        return found

    def _add_segments(self, utterances: list[Utterance]) -> None:
        """A duration alone only describes a file. It cuts one that other rows have segments of."""
        rows = [each.values for each in utterances]
        struct = (self.audio_column or "").rpartition(".")[0]
        columns = times.TimeColumns.among(rows, struct, self._corpus.options.times_per_second)
        if columns.start or columns.end:
            self._corpus.options_used |= {"times_per_second"}
        cut = {each.path for each in utterances if columns.is_segment(each.values)}
        for each in utterances:
            if each.path in cut:
                each.cut(columns.times_of, each.values)
        whole = {(each.path, each.channel, str(each.text)) for each in utterances if each.path not in cut}
        counts = Counter((path, channel) for path, channel, _ in whole if path)
        if counts and counts.total() >= 2 * len(counts):
            (path, _), count = counts.most_common(1)[0]
            raise DataError(
                f"{self.path} has {count} transcripts for {os.path.basename(path)}, and no column says where each "
                "starts. For segments, name the columns `offset` and `duration`, or `start` and `end`, in seconds. "
                "If each is of the whole file, set options.segments=false."
            )

    def _add_other_audio(self, utterances: list[Utterance]) -> None:
        """Further columns that the user's fields read audio from, such as a reference for each clip."""
        named = self._corpus.source.audio_columns
        for column in (name for name in named if name in self.first_rows and name != self.audio_column):
            having = [each for each in utterances if isinstance(each.values.get(column), str)]
            root = self._corpus.root_of(self.path, [each.values[column] for each in having])
            for each in having:
                try:
                    each.other_paths = (each.other_paths or {}) | {column: root.locate(each.values[column])}
                except BadRow as fault:
                    each.audio_fault = fault.reason, f"{column}: {fault.detail}"


def _is_embedded(column: str, values: list[Any]) -> bool:
    if not values or isinstance(values[0], str):
        return False
    return column.endswith((".bytes", ".array")) or is_audio(values[0])
