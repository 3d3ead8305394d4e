"""A Hugging Face dataset as ranges of rows in Arrow stream files, which pyarrow alone then reads."""

import contextlib
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pydantic

from converters.corpora import folders, schemas
from converters.corpora.schemas import Schema
from converters.formats.parquet import arrow_rows
from converters.reading import files
from converters.reading.reader import UNIT_BYTES
from converters.reading.rows import BATCH_BYTES, BATCH_ROWS, Rows, outer_columns
from jaxdata.configuration import is_url
from jaxdata.errors import ConfigError, DataError, require, suggest

DICTIONARY, STATE = "dataset_dict.json", "state.json"
UNNAMED = "train"
"""The split of a folder that holds a single dataset."""


class _Dictionary(Schema):
    splits: list[str]


class _DataFile(Schema):
    filename: str


class _SavedState(Schema):
    data_files: list[_DataFile] = pydantic.Field(alias="_data_files")
    indices: None = pydantic.Field(None, alias="_indices_data_files")


class RowRange(NamedTuple):
    """Rows `first` to `end` of a file. The first of them is row `number` of its split."""

    path: str
    split: str
    number: int
    first: int
    end: int
    size: int


def is_saved(folder: str) -> bool:
    """Whether `save_to_disk` wrote this folder. A name on the hub is no folder."""
    if not is_url(folder) and not folder.startswith("/"):
        return False
    state = f"{folder}/{STATE}"
    return files.exists(f"{folder}/{DICTIONARY}") or (files.exists(state) and "_data_files" in schemas.keys_of(state))


def slices(where: str, name: str | None, split: str | None, revision: str | None = None) -> list[RowRange]:
    """Cuts a `save_to_disk` folder, or what `load_dataset` loads, into ranges. A `split` of None takes all."""
    by_split = _saved_files(where, split) if is_saved(where) else _loaded_files(where, name, revision)
    terms = [term.strip() for term in split.split("+")] if split and split != "all" else list(by_split)
    found = []
    for term in terms:
        label, bracket, _ = term.partition("[")
        if label not in by_split:
            raise ConfigError(f"{where} has no split {label!r}. {suggest(label, by_split)}")
        whole = list(_whole(by_split[label], label))
        found += _sliced(whole, term) if bracket else whole
    return found


def _saved_files(folder: str, split: str | None) -> dict[str, list[str]]:
    if files.exists(path := f"{folder}/{DICTIONARY}"):
        homes = {name: f"{folder}/{folders.plain(name, path)}" for name in schemas.document(_Dictionary, path).splits}
    else:
        homes = {re.split(r"[\[+]", split)[0].strip() if split else UNNAMED: folder}
    found = {}
    for name, home in homes.items():
        state = folders.child(home, STATE, folder)
        found[name] = [
            folders.child(home, each.filename, state) for each in schemas.document(_SavedState, state).data_files
        ]
    return found


def _loaded_files(where: str, name: str | None, revision: str | None) -> dict[str, list[str]]:
    datasets = require("datasets", "datasets")
    try:
        loaded = datasets.load_dataset(where, name, revision=revision)
    except Exception as error:  # it passes on those of the hub, of the network and of every file format
        cause = " ".join(f"{error} {error.__cause__ or ''}".split())
        raise DataError(f"Cannot load the Hugging Face dataset {where}: {cause:.600}") from error
    if any(len(each) and not each.cache_files for each in loaded.values()):
        raise ConfigError(f"{where} was loaded into memory, not from files. Unset HF_DATASETS_IN_MEMORY_MAX_SIZE.")
    return {str(label): [file["filename"] for file in each.cache_files] for label, each in loaded.items()}


def _whole(paths: list[str], split: str) -> Iterator[RowRange]:
    number = 0
    for path in paths:
        first = end = size = 0
        with _opened(path) as reader:
            for batch in reader:
                end, size = end + len(batch), size + batch.get_total_buffer_size()
                # Only a mapped file lets a reader pass over earlier rows for nothing.
                if size >= UNIT_BYTES and not is_url(path):
                    yield RowRange(path, split, number + first, first, end, size)
                    first, size = end, 0
        if end > first:
            yield RowRange(path, split, number + first, first, end, size)
        number += end


def _sliced(whole: list[RowRange], term: str) -> list[RowRange]:
    """The rows of a term such as `train[:10%]`."""
    datasets = require("datasets", "datasets")
    count = sum(each.end - each.first for each in whole)
    try:
        (span,) = datasets.ReadInstruction.from_spec(term).to_absolute({term.partition("[")[0]: count})
    except ValueError as error:
        raise ConfigError(f"split: {error}") from None
    found = []
    for each in whole:
        rows = each.end - each.first
        low, high = max(span.from_ - each.number, 0), min(span.to - each.number, rows)
        if low < high:
            size = each.size * (high - low) // rows
            found.append(RowRange(each.path, each.split, each.number + low, each.first + low, each.first + high, size))
    return found


def column_names(piece: RowRange) -> list[str]:
    with _opened(piece.path) as reader:
        return list(reader.schema.names)


def read(piece: RowRange, columns: Collection[str] | None) -> Iterator[Rows]:
    """A row's key is its number in its split."""
    count, place = piece.end - piece.first, 0
    step = max(1, min(BATCH_ROWS, BATCH_BYTES * count // max(piece.size, 1)))
    with _opened(piece.path) as reader:
        names, batches = outer_columns(reader.schema.names, columns), []
        for batch in reader:
            low, high = max(piece.first - place, 0), min(piece.end - place, len(batch))
            if low < high:
                batches.append(batch.select(names).slice(low, high - low))
            if (place := place + len(batch)) >= piece.end:
                break
        else:
            raise DataError(f"{piece.path} changed while it was read. Run again once it is at rest.")
        table = pa.Table.from_batches(batches)
        for first in range(0, count, step):
            some = table.slice(first, min(step, count - first)).to_batches()
            for batch in some:
                batch.validate(full=True)  # a file's offsets are otherwise trusted
            batch = pa.concat_batches(some)
            yield arrow_rows(batch, piece.number + first, piece.size * len(batch) // count)


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Any]:
    with files.naming(path), files.open_file(path) if is_url(path) else pa.memory_map(path) as file:
        # Arrow reads a stream that was cut between two batches as a shorter one.
        file.seek(max(files.size_of(path) - 8, 0))
        if file.read(8) != b"\xff\xff\xff\xff\0\0\0\0":
            raise DataError(f"{path} lacks the mark that ends an Arrow stream. If it is cut, restore it.")
        file.seek(0)
        yield pa.ipc.open_stream(file)
