"""Telling from its structure that an audio file was cut. FFmpeg reads most such files as shorter ones."""

import functools
import os
import re
import struct
import zlib
from collections.abc import Callable, Iterator

import numpy as np

from converters.reading.rows import BadRow
from jaxdata.jit import bare_kernel

MP4, MATROSKA = "mov,mp4,m4a,3gp,3g2,mj2", "matroska,webm"
"""FFmpeg's names of two demuxers."""

STREAMED_SIZE = 0x7FFF_0000
"""A WAV that was written to a pipe declares at least this many bytes, for want of its real size."""
_ZEROED_TAIL = 16 << 10
"""No block of a Matroska file holds so many zeros."""
_MAX_OGG_PAGE = 27 + 255 + 255 * 255
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_ID3V1_BYTES, _APE_FOOTER_BYTES = 128, 32
_CRC_PERIOD = 32767
"""Bytes this far apart count alike in FLAC's CRC-16, because its polynomial divides x^32767 + 1."""
_MP3_TAILS = (6 << 10, 1 << 20)
"""How far from the end frames are looked for: first as far as four of the largest reach."""
_MP3_SYNC = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")
_MP3_KILOBITS = {
    True: (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    False: (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
}
"""An MP3 frame's bit rate, by whether the frame is MPEG-1, and then by the index in its header."""


class _Bytes:
    """A file that is read by slices."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self.size = descriptor, os.fstat(descriptor).st_size

    def read(self, start: int, count: int) -> bytes:
        return os.pread(self._descriptor, count, start) if start < self.size else b""

    def after_tags(self) -> int:
        """Where the ID3v2 tags at the start end. Their sizes have seven bits to a byte."""
        start = 0
        while len(head := self.read(start, 10)) == 10 and head.startswith(b"ID3"):
            start += (20 if head[5] & 0x10 else 10) + functools.reduce(lambda size, byte: size << 7 | byte, head[6:])
        return start

    def before_tags(self) -> int:
        """Where the APE and ID3v1 tags at the end begin. An APE tag's footer has its size without its header."""
        end = self.size
        if end > _ID3V1_BYTES and self.read(end - _ID3V1_BYTES, 3) == b"TAG":
            end -= _ID3V1_BYTES
        if end > _APE_FOOTER_BYTES and (footer := self.read(end - _APE_FOOTER_BYTES, 24)).startswith(b"APETAGEX"):
            size, _items, flags = struct.unpack_from("<III", footer, 12)
            end = max(0, end - size - (_APE_FOOTER_BYTES if flags >> 31 else 0))
        return end

    def require(self, end: int) -> None:
        if end > self.size:
            raise BadRow("bad_audio", f"the file is cut: it declares {end:,} bytes and holds {self.size:,}")


def check_whole(demuxer: str, descriptor: int) -> None:
    """Rejects a file that is known to be cut. `demuxer` is FFmpeg's name for its format."""
    if demuxer in _CHECKS:
        _CHECKS[demuxer](_Bytes(descriptor))


def mp3_samples(descriptor: int) -> int:
    """The least that an MP3 holds by its Xing frame, or 0 without one. FFmpeg's length may be an estimate."""
    file = _Bytes(descriptor)
    frame = file.read(_mp3_start(file), 200)
    xing = re.search(rb"(?s)(?:Xing|Info)\0\0\0(.)(.{4})", frame[:60])
    if not xing or not xing[1][0] & 1 or not _mp3_frame_bytes(frame):
        return 0
    frames_of_padding = 5  # the encoder's delay and padding are dropped
    return max(0, int.from_bytes(xing[2]) - frames_of_padding) * (1152 if frame[1] & 0x08 else 576)


def mp3_frames(descriptor: int) -> range:
    """The bytes from an MP3's first frame to the end of its last.

    FFmpeg would miss the frame that states the length if zeros came before it, and would take padding or lyrics at
    the end for a damaged frame.
    """
    file = _Bytes(descriptor)
    return range(_mp3_start(file), _mp3_end(file))


def _mp3_start(file: _Bytes) -> int:
    start = file.after_tags()
    while (head := file.read(start, 4096)).startswith(b"\0"):
        start += len(head) - len(head.lstrip(b"\0"))
    return start


def _mp3_end(file: _Bytes) -> int:
    end = file.before_tags()
    for size in _MP3_TAILS:
        start = max(0, end - size)
        if frames_end := _end_of_mp3_frames(file.read(start, end - start)):
            if (missing := start + frames_end - end) > 0:
                raise BadRow("bad_audio", f"the file is cut: its last MP3 frame lacks {missing} bytes")
            return start + frames_end
    return end


def has_one_audio_page(descriptor: int) -> bool:
    """Whether the first page of an Ogg file that tells a position in the audio is also its last."""
    file, position = _Bytes(descriptor), 0
    while len(page := file.read(position, 27 + 255)) >= 27 and page.startswith(b"OggS"):
        if int.from_bytes(page[6:14], "little", signed=True) > 0:
            return _ends_stream(page)
        position += _ogg_page_bytes(page)
    return False


def wav_chunks(descriptor: int) -> Iterator[tuple[bytes, range]]:
    """The name of each chunk of a WAV file, and the bytes that it declares, which may reach past the file's end."""
    return _wav_chunks(_Bytes(descriptor))


def _wav_chunks(file: _Bytes) -> Iterator[tuple[bytes, range]]:
    start = file.after_tags()
    order = ">" if file.read(start, 4) == b"RIFX" else "<"
    position = start + 12
    while len(head := file.read(position, 8)) == 8:
        name, size = struct.unpack(f"{order}4sI", head)
        yield name, range(position + 8, position + 8 + size)
        position += 8 + size + size % 2


def _wav(file: _Bytes) -> None:
    large_size = None
    for name, body in _wav_chunks(file):
        if name == b"ds64":  # RF64 has the size of the data here
            large_size = int.from_bytes(file.read(body.start + 8, 8), "little")
        if name == b"data":
            file.require(body.start + (large_size or (0 if len(body) >= STREAMED_SIZE else len(body))))
            return


def _w64(file: _Bytes) -> None:
    size = int.from_bytes(file.read(16, 8), "little")
    file.require(size if size < 1 << 62 else 0)


def _mp4(file: _Bytes) -> None:
    position = 0
    while len(box := file.read(position, 16)) == 16:
        size = int.from_bytes(box[:4])
        size = int.from_bytes(box[8:]) if size == 1 else size
        if size < 8:  # it runs to the end of the file
            return
        position += size
        if box[4:8] in (b"mdat", b"moof", b"moov"):
            file.require(position)


def _matroska(file: _Bytes) -> None:
    """The segment's size is a number whose leading zeros give its width. All ones means that it is unknown."""
    if file.size > _ZEROED_TAIL and not any(file.read(file.size - _ZEROED_TAIL, _ZEROED_TAIL)):
        raise BadRow("bad_audio", "the file ends in zeros, as after an unfinished download")
    before, _, size = file.read(0, 256).partition(b"\x18\x53\x80\x67")
    if size and size[0]:
        width = 9 - size[0].bit_length()
        unknown = (1 << 7 * width) - 1
        if (stated := int.from_bytes(size[:width]) & unknown) != unknown:
            file.require(len(before) + 4 + width + stated)


def _ogg(file: _Bytes) -> None:
    tail = file.read(max(0, file.size - _MAX_OGG_PAGE - _ID3V1_BYTES), _MAX_OGG_PAGE + _ID3V1_BYTES)
    page = tail[tail.rfind(b"OggS\0") :]
    if len(page) < 27 or not _ends_stream(page) or len(page) < _ogg_page_bytes(page):
        raise BadRow("bad_audio", "the file is cut: it lacks the whole last page of an Ogg stream")
    _check_first_ogg_pages(file)


def _check_first_ogg_pages(file: _Bytes) -> None:
    """FFmpeg skips a damaged page. Later ones leave a gap in time, but a first one only makes the audio start late."""
    position, next_numbers = file.after_tags(), dict[bytes, int]()
    while len(head := file.read(position, 27 + 255)) >= 27:
        page = file.read(position, _ogg_page_bytes(head))
        stream, number = page[14:18], int.from_bytes(page[18:22], "little")
        if not page.startswith(b"OggS") or not _has_ogg_checksum(page) or next_numbers.get(stream, number) != number:
            raise BadRow("bad_audio", f"the file is damaged: the Ogg page at byte {position:,} is not the next one")
        if int.from_bytes(page[6:14], "little", signed=True) > 0:
            return
        position, next_numbers[stream] = position + len(page), number + 1


def _has_ogg_checksum(page: bytes) -> bool:
    """Ogg's CRC is zlib's with the bits of each byte in the other order, and without its two inversions."""
    blanked = (page[:22] + bytes(4) + page[26:]).translate(_REVERSED_BITS)
    crc = zlib.crc32(blanked, 0xFFFF_FFFF) ^ 0xFFFF_FFFF
    return crc.to_bytes(4).translate(_REVERSED_BITS) == page[22:26]


def _ogg_page_bytes(page: bytes) -> int:
    """A header of 27 bytes ends with the count of the lengths that follow it."""
    return 27 + page[26] + sum(page[27 : 27 + page[26]])


def _ends_stream(page: bytes) -> bool:
    return bool(page[5] & 0x04)


def _end_of_mp3_frames(data: bytes) -> int:
    """Where the last series of frames ends by its headers, which may be past the data. 0 if there is none."""
    end = searched = 0
    while sync := _MP3_SYNC.search(data, searched):
        position, frames = sync.start(), 0
        while size := _mp3_frame_bytes(data[position : position + 4]):
            position, frames = position + size, frames + 1
        if frames >= 3:  # fewer may be chance
            end = position
        searched = max(end, sync.start() + 1)
    return end


def _mp3_frame_bytes(header: bytes) -> int:
    """The size of the layer III frame that has this header, or 0 if the bytes are no such header."""
    if len(header) < 4 or header[0] != 0xFF or header[1] & 0xE6 != 0xE2:
        return 0
    version, bit_rate, rate, padding = header[1] >> 3 & 3, header[2] >> 4, header[2] >> 2 & 3, header[2] >> 1 & 1
    if version == 1 or bit_rate in (0, 15) or rate == 3:
        return 0
    is_mpeg1 = version == 3
    hertz = (44100, 48000, 32000)[rate] // {3: 1, 2: 2, 0: 4}[version]
    return (144_000 if is_mpeg1 else 72_000) * _MP3_KILOBITS[is_mpeg1][bit_rate] // hertz + padding


def sound_flac_frames(descriptor: int) -> range | None:
    """The bytes of a FLAC file's frames, or None if their checksums do not match."""
    return _sound_flac_frames(_Bytes(descriptor))


def _flac(file: _Bytes) -> None:
    if _sound_flac_frames(file) is None:
        raise BadRow("bad_audio", "the file is cut or damaged: the checksums of its FLAC frames do not match")


def _sound_flac_frames(file: _Bytes) -> range | None:
    """Each frame ends in its own CRC, so the CRC of all frames together is zero. FFmpeg's filter checks none."""
    position, is_last = file.after_tags() + 4, False
    while not is_last and len(block := file.read(position, 4)) == 4:
        position, is_last = position + 4 + int.from_bytes(block[1:]), block[0] >= 0x80
    folded, end = np.zeros(_CRC_PERIOD, np.uint8), file.before_tags()
    for start in range(position, end, _CRC_PERIOD):
        piece = np.frombuffer(file.read(start, min(_CRC_PERIOD, end - start)), np.uint8)
        folded[: len(piece)] ^= piece
    return None if _crc16(folded, _crc16_table()) else range(position, end)


@functools.cache
def _crc16_table() -> np.ndarray:
    table = np.arange(256) << 8
    for _ in range(8):
        table = (table << 1 ^ np.where(table & 0x8000, 0x8005, 0)) & 0xFFFF
    return table


@bare_kernel
def _crc16(data: np.ndarray, table: np.ndarray) -> int:
    crc = 0
    for byte in data:
        crc = (crc << 8 & 0xFFFF) ^ table[np.uint8(crc >> 8 ^ byte)]
    return crc


_CHECKS: dict[str, Callable[[_Bytes], None]] = {
    "wav": _wav,
    "w64": _w64,
    MP4: _mp4,
    MATROSKA: _matroska,
    "ogg": _ogg,
    "flac": _flac,
}
