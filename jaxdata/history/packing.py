"""Packs the bulky parts of a state into short texts: its earlier phases, and the places of many sources."""

import base64
import json
import zlib
from typing import Any

import numpy as np

from jaxdata.plan.cursor import Place, Tally, WindowStart

_MOST_BYTES = 256 << 20


def pack_json(value: Any) -> str:
    return _pack(json.dumps(value, separators=(",", ":")).encode())


def unpack_json(text: str) -> Any:
    return json.loads(_unpack(text))


def pack_window(start: WindowStart) -> str:
    """Stores the lowest bytes of all its numbers first, and so on, with the sign as the lowest bit."""
    columns = [np.array(rows, np.int64).T.ravel() for rows in (start.places, start.tallies)]
    values = np.concatenate([[len(start.places), start.number, start.first_cell], *columns])
    folded = (values << 1) ^ (values >> 63)
    return _pack(folded.astype("<i8").view(np.uint8).reshape(-1, 8).T.tobytes())


def unpack_window(text: str) -> WindowStart:
    folded = np.frombuffer(_unpack(text), np.uint8).reshape(8, -1).T.copy().view("<i8").ravel()
    values = (folded >> 1) ^ -(folded & 1)
    streams, number, first_cell = values[:3].tolist()
    places, tallies = np.split(values[3:], [streams * len(Place._fields)])
    return WindowStart(
        number,
        first_cell,
        tuple(Place(*each) for each in places.reshape(-1, streams).T.tolist()),
        tuple(Tally(*each) for each in tallies.reshape(len(Tally._fields), -1).T.tolist()),
    )


def _pack(data: bytes) -> str:
    return base64.b85encode(zlib.compress(data, 9, wbits=-15)).decode()


def _unpack(text: str) -> bytes:
    return zlib.decompressobj(wbits=-15).decompress(base64.b85decode(text), _MOST_BYTES)
