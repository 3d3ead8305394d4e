"""A strict walk over a tar archive's headers: ustar, GNU and PAX.

Python's `tarfile` takes a cut, damaged or joined archive for a shorter one, and is eight times slower.
"""

import functools
import re
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from converters.formats.members import MAX_VALUE_BYTES
from jaxdata.errors import DataError

BLOCK = 512
MAX_HEADER_BYTES = 1 << 20
"""The limit for one long name, or for one member's PAX records."""

FILE, LINK = "file", "link"
_ZEROS = bytes(BLOCK)
_RECORD = 20 * BLOCK
_MAX_PADDING = 64 << 20
_ADLER = 65521
_ONLY_TIME = re.compile(rb"\d+ mtime=[\d.]+\n")
"""What Python's `tarfile`, and so webdataset, puts before every member."""
_LONG_NAME = ord("L")
_WITHOUT_DATA = b"123456"


def members(file: BinaryIO, path: str) -> Iterator[tuple[str, int, int, str]]:
    """Each file's or link's name, offset, size and type. The archive is known to be whole only at the end.

    The caller may read a file's data from the stream before it asks for the next member.
    """
    read, seekable = file.read, file.seekable()
    place, extended = 0, dict[bytes, bytes]()
    while True:
        header = read(BLOCK)
        if header == _ZEROS and not extended:
            return _check_end(file, path, place)
        if len(header) < BLOCK:
            raise _fault(path, place, "it ends here, without the end-of-archive mark")
        try:
            # Started from 0, Adler-32's low half is the sum of the bytes.
            if zlib.adler32(header, 0) & 0xFFFF != _sum_of(header[148:156]) and not _has_signed_sum(header):
                raise ValueError
            size, kind = _number(header[124:136]), header[156]
            if kind in b"xXgLK":
                if size > MAX_HEADER_BYTES:
                    raise _fault(path, place, f"an extended header has {size} bytes; the limit is {MAX_HEADER_BYTES}")
                data = read(size + -size % BLOCK)[:size]
                if kind == _LONG_NAME:
                    extended[b"path"] = data.removesuffix(b"\0")
                    if not data or b"\0" in extended[b"path"]:
                        raise ValueError
                elif kind in b"xX" and not _ONLY_TIME.fullmatch(data):
                    extended |= _pax(data)
                place += BLOCK + size + -size % BLOCK
                continue
            name = header[:100].partition(b"\0")[0]
            if header[345] and header[257:263] == b"ustar\0":
                name = header[345:500].partition(b"\0")[0] + b"/" + name
            if extended:
                if b"size" in extended:
                    size = _decimal(extended[b"size"])
                name, kind = extended.get(b"path", name), ord("S") if b"sparse" in extended else kind
                extended = {}
        except ValueError:
            raise _fault(path, place, "expected a tar header, found other bytes") from None
        text = name.decode("utf-8", "backslashreplace")
        place += BLOCK
        if kind in _WITHOUT_DATA or (kind == 0 and text.endswith("/")):
            if kind in b"12":
                yield text, place, 0, LINK
            continue
        if kind in b"SM":
            raise _fault(path, place - BLOCK, f"{text} is sparse or continues another volume, which is not supported")
        if kind in b"\x0007":
            yield text, place, size, FILE
        end = place + size + -size % BLOCK
        if not seekable:
            _skip(file, end - file.tell())
        elif end < 1 << 62:
            file.seek(end)
        else:
            raise _fault(path, place - BLOCK, f"{text} claims {size} bytes")
        place = end


def check_size(path: str, name: str, size: int) -> None:
    """Refuses a member that is too large to be read into memory."""
    if size > MAX_VALUE_BYTES:
        raise DataError(
            f"{path}: member {name} has {size} bytes; the limit is {MAX_VALUE_BYTES >> 20} MiB. "
            "Cut it into smaller samples, or leave it out. If the archive is damaged, restore it."
        )


@functools.lru_cache(1 << 14)
def _number(field: bytes) -> int:
    if field[0] == 0x80:
        return int.from_bytes(field[1:])
    digits = field.partition(b"\0")[0].strip() or b"0"
    if not digits.isdigit():
        raise ValueError
    return int(digits, 8)


@functools.lru_cache(1 << 14)
def _sum_of(stated: bytes) -> int:
    """The sum that a header's bytes must have, modulo Adler's prime. A checksum counts its own field as spaces."""
    return (_number(stated) - 8 * ord(" ") + sum(stated)) % _ADLER


def _decimal(digits: bytes) -> int:
    if not digits.isdigit():
        raise ValueError
    return int(digits)


def _has_signed_sum(header: bytes) -> bool:
    """Old Sun and NeXT tars add the bytes as signed numbers."""
    return sum(memoryview(header[:148] + b" " * 8 + header[156:]).cast("b")) == _number(header[148:156])


def _pax(data: bytes) -> dict[bytes, bytes]:
    """The records "<length> <key>=<value>\\n" that change how a member is read."""
    records, first = {}, 0
    while first < len(data):
        space = data.index(b" ", first, first + 20)
        end = first + _decimal(data[first:space])
        key, equals, value = data[space + 1 : end].partition(b"=")
        if not equals or end > len(data) or not value.endswith(b"\n"):
            raise ValueError
        if key in (b"path", b"size"):
            records[key] = value[:-1]
        elif key.startswith(b"GNU.sparse."):
            records[b"sparse"] = b""
        first = end
    return records


def _skip(file: BinaryIO, count: int) -> None:
    while count and (piece := file.read(min(count, 1 << 20))):
        count -= len(piece)


def _check_end(file: BinaryIO, path: str, place: int) -> None:
    """After the first block of zeros come only zeros, and no more than fill up a record."""
    zeros = BLOCK
    while zeros <= _MAX_PADDING and (piece := file.read(1 << 16)):
        if piece.strip(b"\0"):
            raise DataError(
                f"{path}, byte {place}: the archive ends here, but more data follows: it is two archives joined, "
                "or damaged. Keep archives as separate files, or join them with `tar --concatenate`."
            )
        zeros += len(piece)
    whole = place + zeros
    if zeros > _MAX_PADDING or zeros >= 2 * BLOCK + max(_RECORD, min(whole & -whole, 1 << 20)):
        raise _fault(path, place, "only zeros follow, more than pad an archive, as after an unfinished download")


def _fault(path: str, place: int, detail: str) -> DataError:
    return DataError(f"{path}, byte {place}: {detail}. If the archive is cut or damaged, restore it or leave it out.")
