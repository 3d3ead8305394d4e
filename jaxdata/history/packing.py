"""Packs what a state keeps of its earlier phases into short texts, since it keeps that for good."""

import base64
import json
import zlib
from typing import Any

import numpy as np

_MOST_BYTES = 256 << 20


def pack_json(value: Any) -> str:
    return _pack(json.dumps(value, separators=(",", ":")).encode())


def unpack_json(text: str) -> Any:
    return json.loads(_unpack(text))


def pack_integers(values: np.ndarray) -> str:
    """Stores all lowest bytes first, and so on, with the sign as the lowest bit. Most later bytes are then zero."""
    folded = (values << 1) ^ (values >> 63)
    return _pack(folded.astype("<i8").view(np.uint8).reshape(-1, 8).T.tobytes())


def unpack_integers(text: str) -> np.ndarray:
    folded = np.frombuffer(_unpack(text), np.uint8).reshape(8, -1).T.copy().view("<i8").ravel()
    return (folded >> 1) ^ -(folded & 1)


def _pack(data: bytes) -> str:
    return base64.b85encode(zlib.compress(data, 9, wbits=-15)).decode()


def _unpack(text: str) -> bytes:
    return zlib.decompressobj(wbits=-15).decompress(base64.b85decode(text), _MOST_BYTES)
