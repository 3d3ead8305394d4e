"""The record of a `kind: audio` field: a clip at its source's own rate, in blocks that can be read one by one.

    header | setup | table | blocks | 8 zero bytes

The header has 20 bytes: `JDA1`, the sample rate (uint32), the samples (uint64), the channels (uint16) and the size of a
lossy decoder's setup (uint16), all little-endian.

The table holds where each block begins, and where the last one ends, as uint32 offsets in the record. A record
without a setup has the lossless blocks of `flac`. One with a setup has those of `packets`. A clip is brought to
the field's sample rate when it is read, so resampling loses nothing.

Lossless blocks are decoded without the GIL. Packets go through FFmpeg one by one, which is slower. A whole clip reads
back exactly. A crop starts its decoder half a second early, which is exact for MP3 and Vorbis. In Opus it leaves a
difference far below the codec's own error, and in AAC the bands that are filled with noise get other noise.
"""

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgpack
import numpy as np

from jaxdata.audio import flac, packets, resampling
from jaxdata.errors import DataError

SIGNATURE = b"JDA1"
MAX_SETUP_BYTES = 12 << 10
HEAD_BYTES = 16 << 10
"""The header and the setup lie within this many bytes."""
MAX_BYTES = 1 << 30

_HEADER = struct.Struct("<4sIQHH")  # signature, sample rate, samples, channels, bytes of the setup
_OFFSET = np.dtype("<u4")


class UndecodableError(DataError):
    """A record's bytes are no stored audio."""

    def __str__(self) -> str:
        return "A record of stored audio cannot be decoded. Restore the dataset, or convert it again."


class Header(NamedTuple):
    """What the start of a record says about its clip."""

    rate: int
    samples: int
    """The samples of each channel, at `rate`."""
    channels: int
    setup: packets.Setup | None
    table_start: int

    @classmethod
    def parse(cls, head: np.ndarray) -> "Header":
        """Reads the header from the first `HEAD_BYTES` of a record, or from all of a shorter one."""
        if len(head) < _HEADER.size:
            raise UndecodableError
        signature, rate, samples, channels, setup_bytes = _HEADER.unpack_from(head.data)
        if signature != SIGNATURE or not rate or not channels:
            raise UndecodableError
        table_start = _HEADER.size + setup_bytes
        setup = packets.Setup(*msgpack.unpackb(head[_HEADER.size : table_start])) if setup_bytes else None
        return cls(rate, samples, channels, setup, table_start)

    def samples_at(self, rate: int) -> int:
        return resampling.resampled_length(self.samples, self.rate, rate)


class Stretch:
    """The samples from `start` to `stop` of a stored clip, counted at `rate`, and the bytes that hold them.

    Read `table_range` of the record, then the `data_range` that follows from those bytes, and `decode` the two.
    """

    def __init__(self, header: Header, start: int, stop: int, rate: int) -> None:
        if not 0 <= start <= stop <= header.samples_at(rate):
            raise UndecodableError
        self._header, self._start, self._rate = header, start, rate
        if rate != header.rate:
            start, stop = resampling.input_range(start, stop, header.rate, rate)
        self._stored = range(max(start, 0), min(stop, header.samples))
        size, lead = flac.BLOCK_SAMPLES, 0
        if header.setup:
            size, lead = packets.BLOCK_SAMPLES, int(packets.LEAD_SECONDS * header.rate)
        self._blocks = range(max(self._stored.start - lead, 0) // size, -(-self._stored.stop // size))

    def table_range(self) -> tuple[int, int]:
        start = self._header.table_start + self._blocks.start * _OFFSET.itemsize
        return start, start + (len(self._blocks) + 1) * _OFFSET.itemsize

    def data_range(self, table: np.ndarray) -> tuple[int, int]:
        if len(table) != (len(self._blocks) + 1) * _OFFSET.itemsize:
            raise UndecodableError
        offsets = table.view(_OFFSET)
        return int(offsets[0]), int(offsets[-1]) + flac.PADDING

    def decode(self, table: np.ndarray, data: np.ndarray, output: np.ndarray) -> None:
        """Fills `output`, which is contiguous float32 `[channels, stop - start]`."""
        header, stored = self._header, self._stored
        if len(output) != header.channels:
            raise UndecodableError
        samples = output if self._rate == header.rate else np.empty((header.channels, len(stored)), np.float32)
        offsets = table.view(_OFFSET).astype(np.int64)
        offsets -= offsets[0]
        if header.setup:
            blocks = np.split(data, offsets)[1:-1]
            is_sound = packets.decode_blocks(header.setup, header.rate, blocks, stored.start, samples)
        else:
            first = self._blocks.start * flac.BLOCK_SAMPLES
            data = np.frombuffer(data.data.toreadonly(), np.uint8)  # one type of array, so one compilation
            is_sound = flac.decode_blocks(data, offsets, header.samples - first, stored.start - first, samples)
        if not is_sound:
            raise UndecodableError
        if samples is not output:
            for own, channel in zip(samples, output, strict=True):
                resampling.resample_stretch(own, stored.start, header.rate, channel, self._start, self._rate)


def decode(
    record: bytes | memoryview | np.ndarray, sample_rate: int | None = None, start: int = 0, stop: int | None = None
) -> np.ndarray:
    """A stored clip as float32 `[samples]`, or `[samples, channels]` if it has several. The default rate is its own."""
    data = np.frombuffer(record, np.uint8)
    header = Header.parse(data)
    rate = sample_rate or header.rate
    stop = header.samples_at(rate) if stop is None else stop
    stretch = Stretch(header, start, stop, rate)
    table = data[slice(*stretch.table_range())]
    blocks = data[slice(*stretch.data_range(table))]
    output = np.empty((header.channels, stop - start), np.float32)
    stretch.decode(table, blocks, output)
    return output[0] if header.channels == 1 else np.ascontiguousarray(output.T)


def encode_samples(pieces: Iterable[np.ndarray], rate: int, channels: int) -> bytes | None:
    """The record of a clip that comes as float32 `[channels, samples]` pieces. None if it exceeds `MAX_BYTES`."""
    encoder, blocks = flac.BlockEncoder(channels), []
    samples = size = 0
    for block in _in_blocks(pieces, channels):
        blocks.append(encoder.encode(block))
        samples, size = samples + block.shape[1], size + len(blocks[-1])
        if size > MAX_BYTES:
            return None
    return _record(rate, samples, channels, b"", blocks)


def encode_packets(source: Iterable[packets.Packet], setup: packets.Setup, rate: int, samples: int) -> bytes | None:
    """The record of a clip in a lossy source's own packets. None if it exceeds `MAX_BYTES`."""
    blocks = packets.to_blocks(source, samples)
    if sum(map(len, blocks)) > MAX_BYTES:
        return None
    return _record(rate, samples, len(setup.picks), msgpack.packb(setup), blocks)


def _in_blocks(pieces: Iterable[np.ndarray], channels: int) -> Iterator[np.ndarray]:
    rest = np.zeros((channels, 0), np.float32)
    for piece in pieces:
        rest = np.concatenate([rest, piece], axis=1) if rest.size else piece
        while rest.shape[1] >= flac.BLOCK_SAMPLES:
            yield rest[:, : flac.BLOCK_SAMPLES]
            rest = rest[:, flac.BLOCK_SAMPLES :]
    if rest.size:
        yield rest


def _record(rate: int, samples: int, channels: int, setup: bytes, blocks: list[bytes]) -> bytes:
    head = _HEADER.pack(SIGNATURE, rate, samples, channels, len(setup)) + setup
    first = len(head) + (len(blocks) + 1) * _OFFSET.itemsize
    table = np.cumsum([first, *map(len, blocks)]).astype(_OFFSET)
    return b"".join([head, table.tobytes(), *blocks, bytes(flac.PADDING)])
