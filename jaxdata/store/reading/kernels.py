"""The loop that fills a buffer with entries and takes their digests, without the GIL.

It calls the C library, and the XXH3 that the package `xxhash` ships. A digest is taken right after its entry has
arrived, while the bytes are in the processor's cache.
"""

import ctypes
import mmap
import os
import time
from typing import Any

import llvmlite.binding
import numpy as np
import xxhash._xxhash
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from jaxdata.jit import bare_kernel, inner_kernel

_SLOW_NANOSECONDS = 40_000
"""A read that takes longer has waited for the disk, unless its thread was set aside."""
_NEAR_READS = 16
"""Two slow reads this close together show that the files are not in memory."""
_ADVICE_BYTES = 128 << 10
"""Neighbours share one piece of advice up to this size. Linux may ignore the rest of a larger one."""
_PREFETCHED_AHEAD = 4

_READ_ONLY = os.O_RDONLY | os.O_CLOEXEC
_CLOCK = time.CLOCK_MONOTONIC
_CAN_ADVISE = hasattr(os, "posix_fadvise")  # macOS cannot
_WILL_NEED = mmap.MADV_WILLNEED  # on Linux also POSIX_FADV_WILLNEED
_PAGE = mmap.PAGESIZE


def _external(library: ctypes.CDLL, names: list[str], signature: Any) -> Any:
    """The first of these functions that the library has, under a name that cached machine code can refer to."""
    function = next(getattr(library, name) for name in names if hasattr(library, name))
    symbol = f"jaxdata_{names[0]}"
    llvmlite.binding.add_symbol(symbol, ctypes.cast(function, ctypes.c_void_p).value)
    return types.ExternalFunction(symbol, signature)


_libc, _libxxhash = ctypes.CDLL(None), ctypes.CDLL(xxhash._xxhash.__file__)
_int, _long = types.int32, types.int64  # an address is passed as a long
_open = _external(_libc, ["open"], _int(_long, _int))
_close = _external(_libc, ["close"], _int(_int))
_pread = _external(_libc, ["pread"], _long(_int, _long, _long, _long))
_memcpy = _external(_libc, ["memcpy"], _long(_long, _long, _long))
_clock_gettime = _external(_libc, ["clock_gettime"], _int(_int, _long))
_madvise = _external(_libc, ["madvise"], _int(_long, _long, _int))
# The stand-in is never called: it only lets the kernel link where there is no such function.
_fadvise = _external(_libc, ["posix_fadvise", "getpid"], _int(_int, _long, _long, _int))
_xxh3 = _external(_libxxhash, ["XXH3_64bits_dispatch", "XXH3_64bits"], types.uint64(_long, _long))


@intrinsic
def _prefetch(_typing_context: Any, address: Any) -> Any:
    """Asks the processor to load this address into its cache. It never faults."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        pointer, word = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        for_reading, all_levels, data = word(0), word(3), word(1)
        builder.call(function, [builder.inttoptr(arguments[0], pointer), for_reading, all_levels, data])

    return types.void(_long), generate


@bare_kernel
def read_entries(
    per_entry: np.ndarray,
    files: np.ndarray,
    positions: np.ndarray,
    sizes: np.ndarray,
    addresses: np.ndarray,
    descriptors: np.ndarray,
    paths: np.ndarray,
    buffer: int,
    digests: np.ndarray,
    clock: np.ndarray,
    clock_address: int,
) -> None:
    """Reads `Extents` to the address `buffer`, end to end. An entry that cannot be read whole keeps its old digest.

    A file is copied from its address in memory. If that is 0, it is read by its descriptor. If that is -1, it is opened
    by the address of its path, and closed again. `clock` is empty if no disk is involved. Otherwise it is room for a
    timespec and one more number, which is set to 1 if the read had to wait for the disk.
    """
    extent, opened_file, opened = 0, -1, -1
    watching, last_slow, before = _CAN_ADVISE and len(clock) > 0, -_NEAR_READS, 0
    for entry in range(len(per_entry)):
        start, whole = buffer, True
        for _ in range(per_entry[entry]):
            file, position, size = files[extent], positions[extent], sizes[extent]
            address, descriptor = addresses[file], descriptors[file]
            if address:
                ahead = min(extent + _PREFETCHED_AHEAD, len(files) - 1)
                coming = addresses[files[ahead]] + positions[ahead]
                _prefetch(coming)
                _prefetch(coming + sizes[ahead] - 1)
                _memcpy(buffer, address + position, size)
            else:
                if descriptor < 0 and file != opened_file:
                    _close(opened)
                    opened_file, opened = file, _open(paths[file], _READ_ONLY)
                done = 0
                while done < size and whole:
                    count = _pread(
                        opened if descriptor < 0 else descriptor, buffer + done, size - done, position + done
                    )
                    done, whole = done + count, count > 0
            buffer += size
            extent += 1
        if whole:
            digests[entry] = _xxh3(start, buffer - start)

        if watching:
            _clock_gettime(_CLOCK, clock_address)
            now = clock[0] * 1_000_000_000 + clock[1]
            if entry and now - before > _SLOW_NANOSECONDS:
                if entry - last_slow < _NEAR_READS:
                    _advise(extent, files, positions, sizes, addresses, descriptors, paths)
                    watching, clock[2] = False, 1
                last_slow = entry
            before = now
    _close(opened)


@inner_kernel
def _advise(
    extent: int,
    files: np.ndarray,
    positions: np.ndarray,
    sizes: np.ndarray,
    addresses: np.ndarray,
    descriptors: np.ndarray,
    paths: np.ndarray,
) -> None:
    """Tells the system of the extents from this one on, so that it has many reads in flight."""
    while extent < len(files):
        file, first, end = files[extent], positions[extent] // _PAGE * _PAGE, positions[extent] + sizes[extent]
        extent += 1
        while extent < len(files) and files[extent] == file and positions[extent] - end < _PAGE:
            if positions[extent] + sizes[extent] - first > _ADVICE_BYTES:
                break
            end = positions[extent] + sizes[extent]
            extent += 1
        if addresses[file]:
            _madvise(addresses[file] + first, end - first, _WILL_NEED)
        else:
            opened = _open(paths[file], _READ_ONLY) if descriptors[file] < 0 else -1
            _fadvise(max(opened, descriptors[file]), first, end - first, _WILL_NEED)
            _close(opened)
