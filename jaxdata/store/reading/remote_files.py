"""Reads extents from the record files at a URL, with near ones merged into one request."""

import numpy as np

from jaxdata.store.format.framing import Extents
from jaxdata.store.io.location import Location

_HEADER_BYTES = 128
"""A gap of up to this size holds headers alone, and is always read."""
_WIDEST_GAP = 256 << 10
_SPARE_SHARE = 0.15
"""To save requests, the gaps that are read may add this share to the wanted bytes."""
_REQUEST_BYTES = 8 << 20


class RemoteFiles:
    def __init__(self, location: Location, keys: list[str]) -> None:
        self._location, self._keys = location, keys

    def read(self, extents: Extents, buffer: np.ndarray) -> np.ndarray:
        """Fills the buffer from ascending extents, and returns the digest of each entry."""
        from jaxdata.store.reading import kernels  # numba takes long to import, and a conversion does not need it

        opens = opens_request(extents)
        requests = np.cumsum(opens) - 1
        starts, ends = extents.positions[opens], (extents.positions + extents.sizes)[np.roll(opens, -1)]
        keys = [self._keys[file] for file in extents.files[opens].tolist()]
        wanted = list(zip(keys, starts.tolist(), ends.tolist(), strict=True))
        answers = [np.frombuffer(each, np.uint8) for each in self._location.read_ranges(wanted)]
        assert [len(each) for each in answers] == (ends - starts).tolist()

        # To the kernel, each answer is a file in memory.
        addresses = np.array([each.ctypes.data for each in answers], np.int64)
        within = extents._replace(files=requests, positions=extents.positions - starts[requests])
        digests, unused = np.zeros(len(extents.per_entry), np.uint64), np.full(len(answers), -1)
        kernels.read_entries(*within, addresses, unused, unused, buffer.ctypes.data, digests, unused[:0], 0)
        return digests

    def recover(self, file: int, position: int, size: int) -> None:
        """Nothing is kept from one request to the next."""


def opens_request(extents: Extents) -> np.ndarray:
    """Whether each of some ascending extents begins a request. The smallest gaps are read, as far as there is room."""
    files, positions, sizes = extents.files, extents.positions, extents.sizes
    gaps = positions[1:] - (positions + sizes)[:-1]
    apart = (files[1:] != files[:-1]) | (np.diff(positions // _REQUEST_BYTES) != 0) | (gaps > _WIDEST_GAP) | (gaps < 0)
    optional = np.flatnonzero(~apart & (gaps > _HEADER_BYTES))
    optional = optional[np.argsort(gaps[optional], kind="stable")]
    apart[optional[np.cumsum(gaps[optional]) > _SPARE_SHARE * sizes.sum()]] = True
    return np.append(True, apart)[: len(files)]
