"""Parquet files, with page checksums verified. A large file is cut at its row groups."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from converters.reading import files
from converters.reading.reader import UNIT_BYTES, Unit
from converters.reading.rows import BATCH_BYTES, BATCH_ROWS, Rows, outer_columns
from jaxdata.configuration import is_url
from jaxdata.errors import DataError

MAX_ROW_BYTES = 1 << 30
"""The limit for a row group's average row, once it is decoded."""


def units(path: str, name: str) -> list[Unit]:
    """A piece is the first row group, the one after the last, and the first row's number."""
    found, first, first_row, rows, size = [], 0, 0, 0, 0
    with opened(path) as file:
        count = file.metadata.num_row_groups
        for number in range(count):
            group = file.metadata.row_group(number)
            rows += group.num_rows
            size += sum(group.column(i).total_compressed_size for i in range(group.num_columns))
            if size >= UNIT_BYTES or number == count - 1:
                found.append(Unit(name, (path,), size, [first, number + 1, first_row]))
                first, first_row, size = number + 1, rows, 0
        if rows != file.metadata.num_rows:
            raise DataError(f"{path} is damaged: it states {file.metadata.num_rows} rows, and its row groups {rows}.")
    return found


def read(unit: Unit, columns: Collection[str] | None) -> Iterator[Rows]:
    path, (first, end, first_row) = unit.files[0], unit.piece
    with opened(path) as file:
        names = file.schema_arrow.names
        if len(set(names)) != len(names):
            raise DataError(f"{path} has two columns of one name, among {names}. Rename either.")
        names = outer_columns(names, columns)
        groups = [file.metadata.row_group(number) for number in range(first, end)]
        count = sum(group.num_rows for group in groups)
        row_bytes = max(_decoded_bytes(group, names) // max(group.num_rows, 1) for group in groups)
        if row_bytes > MAX_ROW_BYTES:
            raise DataError(
                f"{path}: its rows decode to {row_bytes} bytes each; the limit is {MAX_ROW_BYTES >> 20} MiB."
            )
        size = max(1, min(BATCH_ROWS, 2 * BATCH_BYTES // max(row_bytes, 1)))
        row = first_row
        for batch in file.iter_batches(size, range(first, end), names, use_threads=False):
            yield arrow_rows(batch, row, unit.size * len(batch) // max(count, 1))
            row += len(batch)
        if row - first_row != count:
            raise DataError(f"{path} is damaged: expected {count} rows from row {first_row}, found {row - first_row}.")


def arrow_rows(batch: pa.RecordBatch, first: int, size: int = 0) -> Rows:
    """An Arrow batch whose first row has this number."""
    return Rows(dict(zip(batch.schema.names, batch.columns, strict=True)), range(first, first + len(batch)), size=size)


def _decoded_bytes(group: Any, names: list[str]) -> int:
    chunks = (group.column(i) for i in range(group.num_columns))
    starts = tuple(f"{name}." for name in names)
    wanted = (chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(starts))
    return sum(max(chunk.total_uncompressed_size, 8 * chunk.num_values) for chunk in wanted)


@contextlib.contextmanager
def opened(path: str) -> Iterator[pq.ParquetFile]:
    """Failures to read inside the block name the file."""
    with files.naming(path), files.open_file(path).detach() if is_url(path) else pa.OSFile(path) as stream:
        try:
            file = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
            file.schema_arrow.names  # noqa: B018
        except UnicodeDecodeError:
            raise DataError(f"{path} is damaged: a column's name is not UTF-8.") from None
        yield file
