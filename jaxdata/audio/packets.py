"""Blocks of stored audio that keep a lossy source's own packets, which no lossless form could match in size."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgpack
import numpy as np

from jaxdata.errors import require

CODECS = ("mp3float", "aac", "opus", "vorbis")
"""FFmpeg's names of the decoders whose packets are kept."""
BLOCK_SAMPLES = 1 << 16
LEAD_SECONDS = 0.5
"""A decoder that starts in the middle of a stream needs this much to reach the state that it would have had."""

Picks = Sequence[Sequence[int]]
"""For each channel of a clip, the channels of the recording whose mean it is."""


class Setup(NamedTuple):
    """What a decoder needs before its first packet."""

    codec: str
    extradata: bytes
    layout: str
    picks: Picks


class Packet(NamedTuple):
    """One packet of a lossy file."""

    data: bytes
    end: int
    """The position in samples that the decoder's output has reached after this packet."""


def mix(samples: np.ndarray, picks: Picks) -> np.ndarray:
    """The picked channels of float32 `[channels, samples]`."""
    if len(picks) == len(picks[0]) == 1:
        return samples[picks[0][0]][None]
    return np.stack([samples[list(channels)].mean(axis=0) for channels in picks])


def to_blocks(packets: Iterable[Packet], samples: int) -> list[bytes]:
    """Each packet joins the block in which it begins. Positions count from the clip's start."""
    groups: list[list[Packet]] = [[] for _ in range(-(-samples // BLOCK_SAMPLES))]
    start = 0
    for packet in packets:
        groups[min(max(start, 0) // BLOCK_SAMPLES, len(groups) - 1)].append(packet)
        start = packet.end
    return [msgpack.packb([group[-1].end, [each.data for each in group]]) if group else b"" for group in groups]


def decode_blocks(setup: Setup, rate: int, blocks: Iterable[np.ndarray], start: int, output: np.ndarray) -> bool:
    """Fills `output`, `[channels, samples]`, from `start` on, and returns whether the blocks held those samples.

    Decoders differ in how much they give for their first packets, so the samples are placed by where they end.
    """
    av = require("av", "audio")
    if setup.codec not in CODECS:
        return False
    decoder = av.CodecContext.create(setup.codec, "r")
    decoder.extradata, decoder.layout, decoder.sample_rate = setup.extradata, setup.layout, rate
    decoder.options = {"flags2": "+skip_manual"}
    filled = 0
    try:
        for first, samples in _decoded(av, decoder, blocks):
            piece = mix(samples[:, max(0, start - first) : max(0, start + output.shape[1] - first)], setup.picks)
            place = max(0, first - start)
            output[:, place : place + piece.shape[1]] = piece
            filled += piece.shape[1]
    except av.FFmpegError:
        return False
    return filled == output.shape[1]


def _decoded(av: Any, decoder: Any, blocks: Iterable[np.ndarray]) -> Iterator[tuple[int, np.ndarray]]:
    """Each block's samples with their position, and then those that the decoder has held back."""
    position, queue = None, av.AudioFifo()

    def decode(packets: Iterable[Any]) -> np.ndarray:
        for packet in packets:
            for frame in decoder.decode(packet):
                frame.pts = None
                queue.write(frame)
        return queue.read().to_ndarray() if queue.samples else np.zeros((decoder.channels, 0), np.float32)

    for block in blocks:
        if len(block):
            end, packets = msgpack.unpackb(block)
            samples = decode(map(av.Packet, packets))
            first = end - samples.shape[1] if position is None else position
            position = first + samples.shape[1]
            yield first, samples
    yield position or 0, decode([None])
