"""Megatron's and NeMo's indexed datasets: bare tokens in a `.bin`, and where each document lies in an `.idx`.

An index has a header, then each sequence's length (int32) and byte offset (int64), and then the number of each
document's first sequence (int64), with the count of sequences last.
"""

import dataclasses
import os
import struct
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from converters.corpora import folders
from converters.corpora.folders import ByteRange
from converters.corpora.token_files.base import TEXT, TokenFiles, batch_ranges, document_ranges
from converters.formats import listing
from converters.reading import files
from converters.reading.patterns import braces
from converters.reading.reader import Source, Unit
from converters.reading.rows import Rows
from jaxdata.errors import ConfigError, DataError
from jaxdata.fields import Ragged

_HEADER = struct.Struct("<9sQBQQ")  # signature, version, type of the tokens, sequences, borders of documents
_SIGNATURE = b"MMIDIDX\0\0"
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class _MegatronIndex(NamedTuple):
    """An `.idx`, of which only the header is held."""

    path: str
    dtype: np.dtype
    sequences: int
    documents: int
    data_bytes: int
    """The size of its `.bin`."""

    @classmethod
    def open(cls, path: str, data_bytes: int) -> "_MegatronIndex":
        head, size = folders.head_and_size(path, _HEADER.size)
        signature, version, code, sequences, borders = _HEADER.unpack(head.ljust(_HEADER.size, b"\0"))
        if (signature, version) != (_SIGNATURE, 1):
            raise DataError(
                f"{path}: expected a Megatron index, which begins with MMIDIDX and version 1, found {head!r}."
            )
        if code not in _DTYPES:
            raise DataError(f"{path}: expected the code of a type of integers, such as 4 or 8, found {code}.")
        if size != (expected := _HEADER.size + 12 * sequences + 8 * borders) or not borders:
            cause = (
                "It is multimodal, which is not read" if size == expected + sequences else "If it is cut, restore it"
            )
            raise DataError(f"{path}: its header states {expected:,} bytes, and it has {size:,}. {cause}.")
        return cls(path, np.dtype(_DTYPES[code]), sequences, borders - 1, data_bytes)

    def offsets(self, first: int, end: int) -> np.ndarray:
        """The byte in the `.bin` at which each of these documents begins, and that at which the last one ends."""
        borders = self._read(12 * self.sequences + 8 * first, end - first + 1, "<i8")
        low, high = int(borders[0]), int(borders[-1])
        is_whole = (first > 0 or low == 0) and (end < self.documents or high == self.sequences)
        if not is_whole or not 0 <= low <= high <= self.sequences or (np.diff(borders) < 0).any():
            raise self._unfit(f"its documents {first:,} to {end:,} do not follow each other in its sequences")
        lengths = self._read(4 * low, high - low, "<i4")
        stated = self._read(4 * self.sequences + 8 * low, min(high + 1, self.sequences) - low, "<i8")
        start = 0 if low == 0 else stated[0] if len(stated) else self.data_bytes
        offsets = start + np.append(0, np.cumsum(lengths, dtype=np.int64)) * self.dtype.itemsize
        if start < 0 or (lengths < 0).any() or (offsets[: len(stated)] != stated).any():
            raise self._unfit(f"the lengths and the offsets of its sequences {low:,} to {high:,} disagree")
        if offsets[-1] > self.data_bytes or (high == self.sequences and offsets[-1] != self.data_bytes):
            raise self._unfit(f"its sequences reach byte {offsets[-1]:,} of the .bin, which has {self.data_bytes:,}")
        return offsets[borders - low]

    def _read(self, start: int, count: int, dtype: str) -> np.ndarray:
        span = ByteRange(self.path, _HEADER.size + start, count * np.dtype(dtype).itemsize)
        return folders.read_joined([span]).view(dtype)

    def _unfit(self, how: str) -> DataError:
        return DataError(f"{self.path} does not fit its data: {how}. If a file is cut, restore it or tokenise again.")


class Megatron(TokenFiles):
    """Reads the `.bin` and `.idx` files of Megatron and NeMo.

    The source names folders, either file of a pair, or their prefixes as Megatron's `--data-path` does. The
    sequences of a document are joined. The conversion stops unless every length, offset and border of the index fits
    the others and the size of the `.bin`. Multimodal indexes, and those of floats, are not read.
    """

    name, title, states_dtype = "megatron", "Megatron", True

    def __init__(self, source: Source) -> None:
        super().__init__(self.with_suffixes(source))
        if other := next((path for path in self.names if not path.endswith((".bin", ".idx"))), None):
            raise ConfigError(f"{other}: the format megatron takes .bin and .idx files.")
        self.names = {f"{path[:-4]}.bin": f"{name[:-4]}.bin" for path, name in self.names.items()}

    @staticmethod
    def with_suffixes(source: Source) -> Source:
        """The source with `.idx` after each prefix."""

        def completed(path: str) -> str:
            is_other = listing.format_of(path) or path.endswith("/") or set(path) & set("*?[") or os.path.exists(path)
            return path if is_other or not files.exists(f"{braces(path)[0]}.idx") else f"{path}.idx"

        return dataclasses.replace(source, items=tuple(map(completed, source.paths)))

    @classmethod
    def choose(cls, paths: list[str]) -> list[str]:
        """A `.bin` that has lost its index is chosen too, so that it is missed."""
        return [path for path in paths if path.endswith((".bin", ".idx"))]

    @classmethod
    def recognises(cls, paths: Sequence[str]) -> bool:
        chosen = cls.choose(list(paths))
        if any(path.endswith(("_document.bin", "_document.idx", "_sentence.bin")) for path in chosen):
            return True
        return bool(chosen) and all(files.exists(chosen[0][:-4] + suffix) for suffix in (".bin", ".idx"))

    def files(self) -> Sequence[str]:
        indexes = self.for_each_new(_index_of, ())
        return [path for pair in indexes.items() for path in pair]

    def units_of(self, path: str) -> list[Unit]:
        index = _MegatronIndex.open(_index_of(path), files.size_of(folders.existing(path, "source")))
        index.offsets(max(index.documents - 1, 0), index.documents)  # a cut file shows before any work is done
        ranges = document_ranges(index.documents, index.data_bytes)
        return [Unit(self.names[path], (path, index.path), size, piece, index) for piece, size in ranges]

    def batches(self, unit: Unit, columns: Collection[str] | None) -> Iterator[Rows]:
        index, (before, end) = unit.detail, unit.piece
        offsets = index.offsets(before, end)
        for first, last in batch_ranges(offsets):
            size = int(offsets[last] - offsets[first])
            tokens = folders.read_joined([ByteRange(unit.files[0], int(offsets[first]), size)]).view(index.dtype)
            lengths = np.diff(offsets[first : last + 1]) // index.dtype.itemsize
            yield Rows({TEXT: Ragged(tokens, lengths)}, range(before + first, before + last), size=size)


def _index_of(path: str) -> str:
    return folders.existing(f"{path.removesuffix('.bin')}.idx", path)
