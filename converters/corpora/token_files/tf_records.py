"""Files of `tf.train.Example` records, as MaxText and TensorFlow Datasets have them: ArrayRecord and TFRecord."""

import contextlib
import re
import shutil
import struct
import tempfile
from collections.abc import Collection, Iterator
from typing import Any

from converters.corpora import folders
from converters.corpora.token_files.base import TokenTables, document_ranges
from converters.formats.members import MAX_VALUE_BYTES
from converters.reading import files
from converters.reading.reader import Unit
from converters.reading.rows import BATCH_BYTES, BATCH_ROWS, Rows
from jaxdata.configuration import is_url
from jaxdata.errors import DataError

_NAME = re.compile(r"\.(array_?record|tfrecords?|tfrec)(-\d+(-of-\d+)?)?(\.gz)?$", re.I)
_FRAME = struct.Struct("<8sI")  # the record's length, and the checksum of that
_FIRST_BATCH = 64
"""A sample reads only the first batch."""


class TfRecords(TokenTables):
    """Reads `tf.train.Example` records from ArrayRecord or TFRecord files, without TensorFlow.

    A feature is an `int64_list` of ids, a `bytes_list` of text, or numbers. A record that is no `Example` is
    rejected as `malformed`, and a wrong checksum stops the conversion. A TFRecord file may be gzipped. It has no
    index, so it is one unit, and one that is cut exactly between two records cannot be told from a whole one. An
    ArrayRecord file in a bucket is fetched whole into the temporary folder.
    """

    name, title = "tf_example", "TFRecord or ArrayRecord"

    @classmethod
    def choose(cls, paths: list[str]) -> list[str]:
        return [path for path in paths if _NAME.search(path)]

    def units_of(self, path: str) -> list[Unit]:
        size = files.size_of(path)
        if is_url(path) or not _is_array_record(path):
            return [Unit(self.names[path], (path,), size)]
        with _array_record(path) as reader:
            ranges = document_ranges(reader.num_records(), size)
        return [Unit(self.names[path], (path,), share, piece) for piece, share in ranges]

    def batches(self, unit: Unit, columns: Collection[str] | None) -> Iterator[Rows]:
        from converters.corpora.token_files import tf_examples  # it loads numba

        path, first = unit.files[0], unit.piece[0] if unit.piece else 0
        for records in _array_records(path, unit.piece) if _is_array_record(path) else _tf_records(path):
            yield tf_examples.rows_of(records, first, columns)
            first += len(records)


def _is_array_record(path: str) -> bool:
    """Tells an ArrayRecord file by its name, or else by the signature that begins a Riegeli file."""
    if named := _NAME.search(path):
        return named[1].lower().startswith("array")
    return folders.head_and_size(path, 8)[0] == bytes.fromhex("83af70d10d884a3f")


@contextlib.contextmanager
def _array_record(path: str) -> Iterator[Any]:
    from array_record.python.array_record_module import ArrayRecordReader

    with contextlib.ExitStack() as stack:
        local = path
        if is_url(path):
            copy = stack.enter_context(tempfile.NamedTemporaryFile())
            with files.naming(path), files.open_file(path) as file:
                shutil.copyfileobj(file, copy, 4 << 20)
                copy.flush()
            local = copy.name
        try:
            reader = ArrayRecordReader(local, "max_parallelism:0")
            if not reader.ok():  # a cut file opens, and then has no records
                raise RuntimeError("its index, at its end, cannot be read")
            with contextlib.closing(reader):
                yield reader
        except RuntimeError as error:
            raise DataError(
                f"Cannot read the ArrayRecord file {path}: {error!s:.200}. If it is cut or damaged, restore it or "
                "leave it out."
            ) from None


def _array_records(path: str, piece: list[int] | None) -> Iterator[list[bytes]]:
    with _array_record(path) as reader:
        (first, end), count = piece or (0, reader.num_records()), _FIRST_BATCH
        while first < end:
            records = reader.read(first, min(first + count, end))
            yield records
            first += len(records)
            count = max(1, min(8 * BATCH_ROWS, BATCH_BYTES // 2 * len(records) // max(sum(map(len, records)), 1)))


def _tf_records(path: str) -> Iterator[list[bytes]]:
    """A record is its length, its bytes, and a checksum after each of the two."""
    from google_crc32c import value as crc32c

    def checksum(data: bytes) -> int:
        crc = crc32c(data)
        return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFF_FFFF

    records: list[bytes] = []
    number = held = 0
    with files.open_stream(path) as file:
        while frame := file.read(_FRAME.size):
            length, stated = _FRAME.unpack(frame.ljust(_FRAME.size, b"\0"))
            size = int.from_bytes(length, "little")
            if stated != checksum(length) or size > MAX_VALUE_BYTES:
                raise _damaged(path, number, f"expected a length of up to {MAX_VALUE_BYTES >> 20} MiB and its checksum")
            record, ending = file.read(size), file.read(4)
            if len(ending) < 4 or int.from_bytes(ending, "little") != checksum(record):
                raise _damaged(path, number, "the file ends in it" if len(ending) < 4 else "its checksum differs")
            records.append(record)
            number, held = number + 1, held + size
            if number == _FIRST_BATCH or len(records) == 8 * BATCH_ROWS or held >= BATCH_BYTES // 2:
                yield records
                records, held = [], 0
    if records:
        yield records


def _damaged(path: str, number: int, how: str) -> DataError:
    return DataError(
        f"{path}, record {number}: {how}. If the TFRecord file is cut or damaged, restore it or leave it out."
    )
