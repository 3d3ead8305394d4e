"""WebDataset shards. One pass indexes the members, so that those of a sample need not be adjacent."""

import array
import contextlib
import functools
import os
import re
import tempfile
from collections.abc import Collection, Iterator
from typing import Any, BinaryIO

import numpy as np

from converters.audio import SUFFIXES as AUDIO_SUFFIXES
from converters.formats import tar_headers
from converters.formats.members import MAX_VALUE_BYTES, decoder
from converters.reading import files
from converters.reading.reader import Unit
from converters.reading.rows import BATCH_BYTES, BATCH_ROWS, KEY, BadRow, Rows, rough_size
from jaxdata.configuration import is_url
from jaxdata.errors import DataError

MAX_SUFFIXES = 1000
ANY_AUDIO = "audio"
"""The column of a sample's audio, whether it is .wav, .flac or another format."""
_LINK = -1
"""The index has this in place of the size of a member that is a link."""
_UNWANTED, _ENDS_LIKE_WANTED = -1, -2
"""These stand for a suffix that is not read. The second may come of a dot in a key, as `05.npy` in `22.05.npy`."""
_METADATA = re.compile(r"(\./)?__[^/]*__($|/)")
"""Members about the archive itself, such as those in `__meta__/`, which webdataset skips too."""
_FOR_PEOPLE = re.compile(r"readme|licen[cs]e|copying|notice", re.I)


def units(path: str, name: str) -> list[Unit]:
    return [Unit(name, (path,), files.size_of(path))]


def read(
    unit: Unit, columns: Collection[str] | None, dotted_keys: bool = False, sample: bool = False
) -> Iterator[Rows]:
    """With `sample`, the first batch comes before the rest of the archive is checked, where its order allows."""
    path = unit.files[0]
    with contextlib.ExitStack() as stack:
        stream = stack.enter_context(files.open_stream(path))
        in_place = stream.seekable() and not is_url(path)
        store: Any = stream if in_place else stack.enter_context(tempfile.TemporaryFile())
        index, done = _TarIndex(path, columns, dotted_keys), 0
        for _ in index.scan(stream, None if in_place else store):
            if sample and not done and index.adjacent:
                yield from index.batches(store, 0, BATCH_ROWS, unit.size)
                done = BATCH_ROWS
        yield from index.batches(store, done, len(index.keys), unit.size)


class _TarIndex:
    """Where each wanted member of an archive lies, by its sample and its suffix."""

    def __init__(self, path: str, columns: Collection[str] | None, dotted_keys: bool) -> None:
        self._path, self._dotted_keys = path, dotted_keys
        self._wanted = None if columns is None else [column for column in columns if column != KEY]
        self.keys: dict[str, int] = {}
        self._suffixes: dict[str, int] = {}
        self._names: list[list[str]] = []
        self._members = array.array("q")  # sample, suffix, offset and size of each
        self._span = 0  # the bytes of the archive that have been walked
        self._names_of = functools.cache(self._column_names)
        self._walked, self._in_order = 0, True  # of all members, wanted or not
        self._without_suffix: set[str] = set()
        self._suspects: dict[int, str] = {}  # samples with a member whose key may hold a dot

    @property
    def adjacent(self) -> bool:
        """Whether the members so far came sample by sample, so that none of those samples has one further on."""
        is_all_wanted = len(self._members) > 0 and self._wanted is not None and len(self._wanted) == 1
        return self._in_order and (self._walked > len(self.keys) or is_all_wanted)

    def scan(self, stream: BinaryIO, spool: BinaryIO | None) -> Iterator[None]:
        """Indexes the archive, copying wanted members to `spool`. Pauses once, after a batch of samples."""
        keys, suffixes, add = self.keys, self._suffixes, self._members.extend
        paused = False
        for name, offset, size, kind in tar_headers.members(stream, self._path):
            self._span = offset + size
            base = name.rfind("/") + 1
            if (dot := name.find(".", base)) == base or files.is_leftover(name):
                continue
            if "__" in name and _METADATA.match(name):
                continue
            if dot < 0:
                if not _FOR_PEOPLE.fullmatch(name, base):
                    self._without_suffix.add(key := name.removeprefix("./"))
                    keys.setdefault(key, len(keys))
                continue
            if self._dotted_keys:
                dot = self._last_dot(name, dot)
            sample = keys.setdefault(name[:dot].removeprefix("./"), len(keys))
            self._walked, self._in_order = self._walked + 1, self._in_order and sample == len(keys) - 1
            suffix = name[dot + 1 :].lower()
            number = suffixes.get(suffix)
            if number is None:
                number = self._add_suffix(suffix, name)
            if size > MAX_VALUE_BYTES and (number >= 0 or (spool is None and self._span > files.size_of(self._path))):
                tar_headers.check_size(self._path, name, size)
            if number == _ENDS_LIKE_WANTED:
                self._suspects[sample] = name
            elif number != _UNWANTED:
                if kind == tar_headers.LINK:
                    size = _LINK
                elif spool is not None:
                    offset = spool.tell()
                    self._copy(stream.read(size), spool)
                add((sample, number, offset, size))
            if not paused and len(keys) > BATCH_ROWS:
                paused = True
                yield

    def _copy(self, data: bytes, spool: BinaryIO) -> None:
        try:
            spool.write(data)
        except OSError as error:
            raise DataError(
                f"Cannot unpack {self._path} in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with room."
            ) from None

    def _column_names(self, suffix: str) -> list[str]:
        """The names under which a member is wanted: `codes.npy.gz` also answers to `codes.npy` and `codes`."""
        plain = suffix.removesuffix(".gz")
        if self._wanted is None:
            return [plain]
        if plain in AUDIO_SUFFIXES and ANY_AUDIO in self._wanted:
            return [ANY_AUDIO, *(column for column in self._wanted if column.lower() == plain)]
        spellings = (suffix, plain, plain.rpartition(".")[0])
        found = {
            column[: len(name)]
            for column in self._wanted
            for name in spellings
            if name
            and (column.lower() == name or column.lower().startswith(name + "."))
            # A name without the extension reaches inside .json and .npz only, never to another member.
            and (name != spellings[2] or column.lower() == name)
        }
        return sorted(found)

    def _last_dot(self, name: str, first: int) -> int:
        """Where the longest wanted suffix begins, or else the extension."""
        dot = first if self._wanted is not None else -1
        while dot >= 0:
            if self._names_of(name[dot + 1 :].lower()):
                return dot
            dot = name.find(".", dot + 1)
        last = name.rfind(".", first, len(name.removesuffix(".gz")))
        return first if last < 0 else last

    def _add_suffix(self, suffix: str, name: str) -> int:
        """Numbers a suffix that is seen for the first time."""
        pieces = suffix.split(".")
        if self._wanted is None and len(pieces) > 1 and pieces[0].isdigit():
            raise self._dotted(name)
        if names := self._names_of(suffix):
            if len(self._names) >= MAX_SUFFIXES:
                raise self._dotted(name)
            self._suffixes[suffix] = len(self._names)
            self._names.append(names)
        else:
            tails = (".".join(pieces[first:]) for first in range(max(1, len(pieces) - 8), len(pieces)))
            self._suffixes[suffix] = _ENDS_LIKE_WANTED if any(map(self._names_of, tails)) else _UNWANTED
        return self._suffixes[suffix]

    def _dotted(self, name: str) -> DataError:
        return DataError(
            f"{self._path}: a key ends at the first dot of a member's name, so {name} has the suffix "
            f"{name.rpartition('/')[2].partition('.')[2]!r}. If that is right, name it under `from`. "
            "If the dot belongs to the key, set `options: {dotted_keys: true}` (options.dotted_keys=true)."
        )

    def batches(self, store: BinaryIO, first: int, end: int, source_size: int) -> Iterator[Rows]:
        store.flush()
        table = np.array(self._members, np.int64).reshape(-1, 4)
        table = table[np.argsort(table[:, 0], kind="stable")]
        starts = np.searchsorted(table[:, 0], np.arange(len(self.keys) + 1))
        for sample, name in self._suspects.items():
            if first <= sample < end and starts[sample] == starts[sample + 1]:
                raise self._dotted(name)
        bytes_before = np.append(0, np.cumsum(np.maximum(table[:, 3], 0)))[starts]
        keys = list(self.keys)
        while first < end:
            fitting = int(np.searchsorted(bytes_before, bytes_before[first] + BATCH_BYTES))
            last = min(first + BATCH_ROWS, max(fitting, first + 1), end)
            members = table[starts[first] : starts[last]] - (first, 0, 0, 0)
            rows = self._decode(store.fileno(), members, keys[first:last])
            rows.size = min(self._span, source_size) * len(rows) // len(keys)
            first += len(rows)
            yield rows

    def _decode(self, descriptor: int, members: np.ndarray, keys: list[str]) -> Rows:
        """The samples as one batch, or the first of them if compressed members grow too large."""
        columns: dict[str, list[Any]] = {}
        kinds = {}
        for suffix, number in self._suffixes.items():
            if number >= 0 and number in members[:, 1]:
                targets = [(name, columns.setdefault(name, [None] * len(keys))) for name in self._names[number]]
                kinds[number] = suffix, decoder(suffix), suffix.endswith(("gz", "npz")), targets
        faults: dict[int, tuple[str, str]] = {}
        grown, previous = 0, -1
        for row, number, offset, size in zip(*members.T.tolist(), strict=True):
            if grown > 4 * BATCH_BYTES and row != previous:
                keys, columns = keys[:row], {name: column[:row] for name, column in columns.items()}
                break
            previous, (suffix, decode, compressed, targets) = row, kinds[number]
            try:
                if size == _LINK:
                    raise BadRow("link", "it is a link; pack with `tar --dereference --hard-dereference`")
                data = os.pread(descriptor, size, offset)
                if len(data) != size:
                    raise DataError(f"{self._path} ends inside {keys[row]}.{suffix}. Restore it, or leave it out.")
                value = decode(data)
                if compressed:
                    grown += rough_size(value)
            except BadRow as fault:
                value = None
                if self._wanted is not None:
                    faults.setdefault(row, (fault.reason, f"{suffix}: {fault.detail}"))
            for name, column in targets:
                if column[row] is not None:
                    raise DataError(
                        f"{self._path}: sample {keys[row]!r} has two members for {name!r}. "
                        "Remove the repeat, or give the whole suffix under `from`."
                    )
                column[row] = value
        rows = Rows(columns, keys, place=lambda row: f"sample {keys[row]}", faults=map(faults.get, range(len(keys))))
        if self._without_suffix:
            unnamed = [row for row, key in enumerate(keys) if key in self._without_suffix]
            rows.reject(unnamed, "no_suffix", "its member has no suffix, such as .txt, to name its column")
        return rows
