"""Reads extents from the record files in a folder."""

import os
import resource
import weakref

import numpy as np

from jaxdata.store.format.framing import Extents
from jaxdata.store.index.positions import FileTable
from jaxdata.store.io.location import Location
from jaxdata.store.reading.mapped_files import MappedFiles, guard, worth_mapping

_MOST_KEPT = 16384
_MAPPED_AFTER = 8
"""A file is mapped once an eighth of its size has been read without a wait for the disk. The first touch of a mapped
page costs three `pread`s, so a host that takes a thin share of a large dataset is better off without."""
_NEVER = 1 << 62
_kept_by_all: set[int] = set()


class LocalFiles:
    """A file is read with `pread` at first. Once it is much used, it is mapped into memory, if all files fit there.

    For `pread`, files stay open from their first use until they take half of the process's limit. Others are opened for
    each read. None is closed to make room: under a shuffle every file is as likely to be next, and no lock is needed.
    """

    def __init__(self, location: Location, table: FileTable) -> None:
        self._location, self._keys, self._sizes, count = location, table.keys, table.sizes, len(table.sizes)
        self._mapped, self._worth_mapping = MappedFiles(count), worth_mapping(table.total_bytes)
        self._until_mapped = np.zeros(count, np.int64)
        """The bytes that each file has yet to be read for."""
        self._descriptors = np.full(count, -1, np.int64)
        self._paths: dict[int, np.ndarray] = {}
        self._path_addresses = np.zeros(count, np.int64)
        """The address of each file's path as a C string, or 0 before the file's first use."""
        self.kept: dict[int, int] = {}
        """The descriptor of each file that stays open."""
        weakref.finalize(self, _close_all, self.kept).atexit = False

    def read(self, extents: Extents, buffer: np.ndarray) -> np.ndarray:
        """Fills the buffer, and returns the digest of each entry: 0 where it could not be read."""
        from jaxdata.store.reading import kernels  # numba takes long to import, and a conversion does not need it

        beyond = np.flatnonzero(
            (extents.positions + extents.sizes > self._sizes[extents.files]) | (extents.positions < 0)
        )
        if len(beyond):
            raise self._location.damaged(self._keys[extents.files[beyond[0]]], "the index has records beyond its end")
        if not (all_mapped := self._mapped.addresses[extents.files].all()):
            self._prepare(extents)
        files = self._mapped.addresses, self._descriptors, self._path_addresses
        digests, clock = np.zeros(len(extents.per_entry), np.uint64), np.zeros(3, np.int64)
        with guard():
            kernels.read_entries(*extents, *files, buffer.ctypes.data, digests, clock, clock.ctypes.data)
        if not (all_mapped or clock[2]):
            np.subtract.at(self._until_mapped, extents.files, extents.sizes)
        return digests

    def keep_open(self, file: int) -> int | None:
        """A descriptor that stays open, if there is room for it."""
        if file not in self.kept and len(_kept_by_all) < _share_of_limit():
            descriptor = self._open(file)
            if self.kept.setdefault(file, descriptor) == descriptor:
                _kept_by_all.add(descriptor)
                self._descriptors[file] = descriptor
            else:
                os.close(descriptor)  # another thread came first
        return self.kept.get(file)

    def recover(self, file: int, position: int, size: int) -> None:
        """After a failed read, opens the file anew, since it may have been restored. Raises what the system reports."""
        self._mapped.addresses[file], self._until_mapped[file] = 0, _NEVER
        descriptor = self._open(file)
        try:
            with self._location.naming(self._keys[file], "read"):
                os.pread(descriptor, size, position)
            if file in self.kept:
                os.dup2(descriptor, self.kept[file], inheritable=False)  # in one step, for the other threads
        finally:
            os.close(descriptor)

    def _prepare(self, extents: Extents) -> None:
        """Checks each file's size before its first use, and maps those whose time has come."""
        for file in np.unique(extents.files[self._path_addresses[extents.files] == 0]).tolist():
            if self.keep_open(file) is None:
                os.close(self._open(file))
            self._until_mapped[file] = self._sizes[file] // _MAPPED_AFTER if self._worth_mapping else _NEVER
            path = np.frombuffer(os.fsencode(self._location.path(self._keys[file])) + b"\0", np.uint8)
            self._path_addresses[file] = self._paths.setdefault(file, path).ctypes.data
        for file in np.unique(extents.files[self._until_mapped[extents.files] < 0]).tolist():
            if self._until_mapped[file] < 0:  # unless another thread has just done it
                self._until_mapped[file] = _NEVER
                descriptor = self._open(file)
                self._mapped.add(file, descriptor, self._sizes.item(file))
                os.close(descriptor)

    def _open(self, file: int) -> int:
        key = self._keys[file]
        try:
            descriptor = os.open(self._location.path(key), os.O_RDONLY)
            size = os.fstat(descriptor).st_size
        except OSError:
            with self._location.naming(key, "read"):
                raise
        if size != self._sizes[file]:
            os.close(descriptor)
            raise self._location.damaged(key, f"expected {self._sizes[file]} bytes, found {size}")
        return descriptor


def _share_of_limit() -> int:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _MOST_KEPT if limit == resource.RLIM_INFINITY else min(limit // 2, _MOST_KEPT)


def _close_all(kept: dict[int, int]) -> None:
    for descriptor in kept.values():
        _kept_by_all.discard(descriptor)
        os.close(descriptor)
