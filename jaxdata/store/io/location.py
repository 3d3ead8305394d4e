"""A local folder or a URL prefix, with the same reads and writes for both."""

import contextlib
import fcntl
import io
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

import xxhash

from jaxdata.configuration import is_url, require_storage
from jaxdata.errors import DataError
from jaxdata.store.io import remote
from jaxdata.store.io.remote import Version, Versioned
from jaxdata.urls import is_http, split_secrets, with_secrets

DRAFT_SUFFIX = ".draft"
"""Ends the name of a local file that is still being written, or whose writer was killed."""


class Location:
    """A local folder, or an s3://, gs:// or http(s):// prefix. Keys are paths below it.

    ```python
    location = Location("s3://bucket/speech")
    location.write("notes/a.txt", b"hello")
    location.read_ranges([("notes/a.txt", 1, 4)])
    ```

    `str(location)` and `location / key` are for messages and records: they hold no password or query.
    `url` and `url_of(key)` hold them, and serve only to open the same place again.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        text = os.fspath(path).removeprefix("file://")
        self.folder = None if is_url(text) else Path(os.path.abspath(os.path.expanduser(text)))
        public, self._secrets = split_secrets(text if self.folder is None else str(self.folder))
        self._public = public.rstrip("/") if self.folder is None else public
        self.url = with_secrets(self._public, self._secrets)
        if self.folder is None:
            require_storage(public)

    def __str__(self) -> str:
        return self._public

    def __truediv__(self, key: str) -> str:
        return f"{self._public}/{key}"

    def __reduce__(self) -> tuple[type["Location"], tuple[str]]:
        return Location, (self.url,)

    def url_of(self, key: str) -> str:
        key = self._inside(key)
        return with_secrets(self / (quote(key) if is_http(self._public) else key), self._secrets)

    def path(self, key: str) -> Path:
        """The file of a key in a local folder."""
        assert self.folder is not None
        return self.folder / self._inside(key)

    def _inside(self, key: str) -> str:
        """Keys come from manifests and other files of a dataset, which may be anyone's."""
        if key.startswith("/") or ".." in key.split("/") or "\0" in key:
            raise DataError(f"{self} names the file {key!r}, which lies outside it. A dataset may name only its own.")
        return key

    def read(self, key: str) -> bytes | None:
        """The value, or None where there is no such key. Any other failure raises."""
        if self.folder is None:
            found = remote.read(self.url_of(key))
            return None if found is None else found.value
        with self.naming(key, "read"), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return self.path(key).read_bytes()
        return None

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[memoryview]:
        """The bytes of each (key, start, end). A missing or shorter file is an error that names it.

        At a URL each range is a request, and many are in flight, so merge near ones first. Ctrl-C ends the wait on the
        main thread. On another, the event in `transfers.stop_reading` ends it.
        """
        if self.folder is None:
            urls = {key: self.url_of(key) for key in {key for key, _, _ in ranges}}
            return remote.read_ranges([(urls[key], int(start), int(end)) for key, start, end in ranges])
        pieces = []
        for key, start, end in ranges:
            with self.naming(key, "read"), self.path(key).open("rb") as file:
                file.seek(start)
                pieces.append(memoryview(file.read(end - start)))
                if len(pieces[-1]) != end - start:
                    raise remote.cut_short(self / key, end, file.seek(0, io.SEEK_END))
        return pieces

    def open(self, key: str) -> io.BufferedReader:
        """A seekable file, for a value too large to read at once."""
        if self.folder is None:
            return io.BufferedReader(remote.RemoteFile(self.url_of(key)), 8 << 20)
        with self.naming(key, "read"):
            return self.path(key).open("rb")

    def size_of(self, key: str) -> int | None:
        """The bytes of a key's value, or None where there is no such key."""
        if self.folder is None:
            return self.sizes_of([key])[0]
        with self.naming(key, "read"):
            return self.path(key).stat().st_size if self.path(key).is_file() else None

    def sizes_of(self, keys: Iterable[str]) -> list[int | None]:
        """Like `size_of`, with many requests in flight."""
        if self.folder is None:
            return remote.sizes_of([self.url_of(key) for key in keys])
        return [self.size_of(key) for key in keys]

    def sizes_below(self, folder: str = "") -> dict[str, int]:
        """The size of every file below a folder, by its whole key, in the keys' order. HTTP cannot list."""
        prefix = f"{folder}/" if folder else ""
        if self.folder is None:
            return {prefix + key: size for key, size in remote.list_below(self.url_of(folder)).items()}
        sizes, root_length = {}, len(os.path.join(self.folder, ""))
        for parent, _, names in os.walk(self.path(folder)):
            for path in (os.path.join(parent, name) for name in names):
                with contextlib.suppress(FileNotFoundError):  # another process has just moved it
                    sizes[path[root_length:]] = os.stat(path).st_size
        return dict(sorted(sizes.items()))

    def write(self, key: str, value: bytes | None) -> None:
        """Replaces the value atomically and durably. None deletes it."""
        if value is None:
            self.delete([key])
        elif self.folder is None:
            remote.write(self.url_of(key), value)
        else:
            with self._replacing(key) as draft:
                draft.write_bytes(value)

    def read_versioned(self, key: str) -> Versioned | None:
        """The value, and the version that `write_if` takes. In a folder, equal values have equal versions."""
        if self.folder is None:
            return remote.read(self.url_of(key))
        value = self.read(key)
        return None if value is None else Versioned(value, _version_of(value))

    def write_if(self, key: str, value: bytes, version: Version | None) -> Version | None:
        """Writes only if the key still has that version, or for None if there is no such key.

        Returns the new version, or None if another writer came first. A write whose answer was lost is recognised by
        its value, so writers that compete must write different values.
        """
        if self.folder is None:
            return remote.write_if(self.url_of(key), value, version)
        with self.naming(key, "write"):
            self.folder.mkdir(parents=True, exist_ok=True)
            with _opened(self.folder) as descriptor:
                with contextlib.suppress(OSError):  # NFS locks no folder; a conversion's own file lock holds there
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
                found = self.read_versioned(key)
                if (found and found.version) != version:
                    return None
                self.write(key, value)
        return _version_of(value)

    def delete(self, keys: Iterable[str]) -> None:
        """A key that is already gone is no error. Local folders stay, even if they are now empty."""
        if self.folder is None:
            remote.delete(map(self.url_of, keys))
            return
        for key in keys:
            with self.naming(key, "write"):
                self.path(key).unlink(missing_ok=True)

    def copy_in(self, key: str, source: "Location", source_key: str) -> None:
        """Gives `key` the value of another location's key, atomically. It outlives the original.

        On one file system this is a hard link, and in one bucket a copy that the server makes.
        """
        if self.folder is None:
            if source.folder is None:
                remote.copy(source.url_of(source_key), self.url_of(key))
            else:
                remote.write(self.url_of(key), source.path(source_key))
            return
        with self._replacing(key) as draft:
            if source.folder is not None:
                with contextlib.suppress(OSError):  # another file system, or one without links
                    os.link(source.path(source_key), draft)
            if not draft.exists():
                with source.open(source_key) as original, draft.open("wb") as file:
                    shutil.copyfileobj(original, file, 8 << 20)

    def move_in(self, files: Mapping[str, Path]) -> None:
        """Makes finished local files the values of their keys. For a folder, they are on the same file system."""
        if self.folder is None:
            for key, file in files.items():
                remote.write(self.url_of(key), file)
        else:
            self._rename_in(files)

    def _rename_in(self, files: Mapping[str, Path]) -> None:
        assert self.folder is not None
        for key, file in files.items():
            with self.naming(key, "write"):
                self.path(key).parent.mkdir(parents=True, exist_ok=True)
                _sync(file)
                file.replace(self.path(key))
        for folder in {folder for key in files for folder in Path(key).parents}:
            with self.naming(str(folder), "write"):
                _sync(self.folder / folder)

    @contextlib.contextmanager
    def _replacing(self, key: str) -> Iterator[Path]:
        """Yields a new path beside the key's. The file that the block leaves there becomes the key's value."""
        assert self.folder is not None
        draft = self.path(f"{key}.{secrets.token_hex(8)}{DRAFT_SUFFIX}")
        with self.naming(key, "write"):
            draft.parent.mkdir(parents=True, exist_ok=True)
            try:
                yield draft
                self._rename_in({key: draft})
            finally:
                draft.unlink(missing_ok=True)

    @contextlib.contextmanager
    def naming(self, key: str, verb: str) -> Iterator[None]:
        """Turns a library's failure into a `DataError` that names the file."""
        try:
            yield
        except (OSError, RuntimeError, ValueError) as error:
            cause = re.sub(r" \[(source locations|tensorstore_spec|os_error_code)=.*", "", str(error), flags=re.S)
            remedy = (
                "If it is missing or damaged, restore it from a copy or convert again."
                if verb == "read"
                else "Check free space and permissions, then run again."
            )
            raise DataError(f"Cannot {verb} {self / key}: {cause}. {remedy}") from error

    def damaged(self, key: str, detail: str) -> DataError:
        return DataError(f"{self / key} is damaged: {detail}. Restore it from a copy, or convert again.")


def _version_of(value: bytes) -> Version:
    return {"e_tag": xxhash.xxh3_128_hexdigest(value)}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync(path: Path) -> None:
    with _opened(path) as descriptor:
        os.fsync(descriptor)
