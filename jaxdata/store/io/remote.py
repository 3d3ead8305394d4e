"""Objects at s3://, gs:// and http(s):// URLs. Every failure is a `DataError` that names the URL without its secrets.

Most callers want `Location`, which does the same for local folders too.
"""

import asyncio
import functools
import io
import shutil
import tempfile
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

import obstore
import xxhash

from jaxdata.errors import DataError
from jaxdata.store.io import clients
from jaxdata.store.io.clients import Client
from jaxdata.store.io.retries import RequestError
from jaxdata.store.io.transfers import RangesIgnoredError, RemoteObject, begin, for_each, wait
from jaxdata.urls import is_http, without_secrets

T = TypeVar("T")

Version = Mapping[str, str]
"""Names one write of an object: its `e_tag`, and the `version` that GCS calls its generation."""

_PIECE_BYTES = 8 << 20
_FIRST_BYTES = 64 << 10
"""What opening a file reads of it, along with its size."""
_STRAIGHT_READS, _MOST_AHEAD = 3, 4
"""A file reads one more piece ahead for each so many that were asked for in a row, up to this many."""


class Versioned(NamedTuple):
    value: bytes
    version: Version


class Stat(NamedTuple):
    size: int
    stamp: str
    """Changes whenever the contents do."""


def _ask(url: str, call: Callable[[Client, str], Awaitable[T]], verb: str = "read") -> T:
    target = RemoteObject(url, verb)
    return wait(lambda: target.request(call))


def _version(described: Any) -> Version:
    return {name: described[name] for name in ("e_tag", "version") if described[name]}


def read(url: str) -> Versioned | None:
    """The whole object, or None where there is none."""

    async def get(client: Client, key: str) -> Versioned:
        answer = await obstore.get_async(client, key)
        if answer.attributes.get("Content-Encoding") == "gzip":
            raise DataError(
                f"{without_secrets(url)} is stored with `Content-Encoding: gzip`, and a dataset's files must be stored "
                "as they are. Upload it again without compression (without `-Z` or `-z`, for gcloud)."
            )
        version = _version(answer.meta)
        return Versioned(bytes(await answer.bytes_async()), version)

    try:
        return _ask(url, get)
    except RequestError as error:
        if error.status == 404:
            return None
        raise


def read_ranges(ranges: Sequence[tuple[str, int, int]]) -> list[memoryview]:
    """The bytes of each (URL, start, end), one request each and many at a time. A short answer is an error."""
    targets = {url: RemoteObject(url) for url in {url for url, _, _ in ranges}}
    pieces = [memoryview(b"")] * len(ranges)

    async def fetch(number: int) -> None:
        url, start, end = ranges[number]
        try:
            data = await targets[url].request(lambda at, key: obstore.get_range_async(at, key, start=start, end=end))
        except RangesIgnoredError:
            raise DataError(
                f"Cannot read {without_secrets(url)}: the server does not serve byte ranges. "
                "Use one that does, such as nginx, or copy the dataset to a folder."
            ) from None
        if len(data) != end - start:
            raise cut_short(without_secrets(url), end, start + len(data))
        pieces[number] = memoryview(data)

    wait(lambda: for_each((number for number, (_, start, end) in enumerate(ranges) if end > start), fetch))
    return pieces


def cut_short(name: str, expected: int, found: int) -> DataError:
    return DataError(
        f"{name} is damaged: expected at least {expected} bytes, found {found}. "
        "Restore it from a copy, or convert again."
    )


def write(url: str, value: bytes | Path) -> None:
    """Replaces the object atomically. A large one is sent in pieces."""

    def put(client: Client, key: str) -> Awaitable[object]:
        return obstore.put_async(client, key, value, chunk_size=_PIECE_BYTES * 2, max_concurrency=4)

    _ask(url, put, "write")


def write_if(url: str, value: bytes, version: Version | None) -> Version | None:
    """Writes only over that version, or with None only where there is no object. Returns the new version, or None."""
    mode: Any = "create" if version is None else dict(version)
    try:
        return _version(_ask(url, lambda client, key: obstore.put_async(client, key, value, mode=mode), "write"))
    except RequestError as error:
        if error.transient:
            raise
        # The write may have been made and only its answer lost. A retry is then refused because of that very write.
        found = read(url)
        if found is not None and found.value == value:
            return found.version
        if error.status in (404, 409, 412):
            return None
        raise


def delete(urls: Iterable[str]) -> None:
    """Deletes objects. One that is already gone is no error."""

    async def remove(target: RemoteObject) -> None:
        try:
            await target.request(obstore.delete_async)
        except RequestError as error:
            if error.status != 404:
                raise

    targets = [RemoteObject(url, "delete") for url in urls]
    wait(lambda: for_each(targets, remove))


def copy(source: str, destination: str) -> None:
    """Within a bucket, the server makes the copy."""
    origin = RemoteObject(source)
    if origin.client is RemoteObject(destination).client:
        _ask(destination, lambda client, key: obstore.copy_async(client, origin.key, key), f"copy {source} to")
        return
    with tempfile.NamedTemporaryFile() as spool, RemoteFile(source) as file:
        shutil.copyfileobj(file, spool, _PIECE_BYTES)
        spool.flush()
        write(destination, Path(spool.name))


def list_below(folder: str) -> dict[str, int]:
    """The size of each object below a prefix, by its key below that prefix, in the order of the keys."""
    if is_http(folder):
        raise DataError(
            f"{without_secrets(folder)}: HTTP cannot list files. "
            "Name each one, or a brace range such as shard-{000..127}.tar."
        )
    target = RemoteObject(folder.rstrip("/"), "list")

    def list_page(token: str | None, *_: object) -> Awaitable[tuple[dict[str, int], str | None]]:
        return asyncio.to_thread(clients.list_page, folder, token)

    async def list_all() -> dict[str, int]:
        sizes, token = {}, None
        while True:
            page, token = await target.request(functools.partial(list_page, token))
            sizes.update(page)
            if not token:
                return sizes

    # A console marks a folder with an empty object whose key ends in a slash.
    return {key: size for key, size in sorted(wait(list_all).items()) if key and not key.endswith("/")}


class _Start(NamedTuple):
    """The answer to a first request. Where the server ignores ranges, `rest` streams the whole object."""

    meta: Any
    data: bytes
    rest: Any = None


async def _read_start(target: RemoteObject, count: int) -> _Start | None:
    """Asks with GET, since a signed URL allows no HEAD."""

    async def ranged(client: Client, key: str) -> _Start:
        answer = await obstore.get_async(client, key, options={"range": (0, count)})
        return _Start(answer.meta, bytes(await answer.bytes_async()))

    async def whole(client: Client, key: str) -> _Start:
        answer = await obstore.get_async(client, key)
        return _Start(answer.meta, b"", answer.stream(_PIECE_BYTES))

    try:
        return await target.request(ranged)
    except RequestError as error:
        if error.status == 404:
            return None
        if not isinstance(error, RangesIgnoredError) and error.status != 416:  # an empty object has no first byte
            raise
    return await target.request(whole)


def _stated_stamp(url: str, start: _Start) -> str | None:
    """The server's version of an object, if that is sure to change with the contents.

    Datasets store stamps, so their form is fixed: a zero byte and the version, in hexadecimal.
    """
    tag, generation = start.meta["e_tag"], start.meta["version"]
    if url.startswith("gs://") and generation:
        return "00" + int(generation).to_bytes(8, "little").hex()
    if not tag or tag.startswith("W/") or (start.rest is not None and start.meta["size"]):
        return None
    return "00" + (tag.strip('"') if is_http(url) else tag).encode().hex()


def _describe(urls: Sequence[str]) -> list[tuple[int, str | None] | None]:
    """Each object's size and stated stamp, asked for many at a time."""
    targets = [RemoteObject(url) for url in urls]
    described: list[tuple[int, str | None] | None] = [None] * len(urls)

    async def describe(number: int) -> None:
        if start := await _read_start(targets[number], 1):
            described[number] = start.meta["size"], _stated_stamp(urls[number], start)

    wait(lambda: for_each(range(len(urls)), describe))
    return described


def sizes_of(urls: Sequence[str]) -> list[int | None]:
    """The size of each object, or None where there is no such object."""
    return [None if each is None else each[0] for each in _describe(urls)]


def stat_all(urls: Sequence[str]) -> list[Stat | None]:
    """The size and stamp of each object, or None. One without a strong ETag is read whole for its checksum."""
    stats: list[Stat | None] = []
    for url, described in zip(urls, _describe(urls), strict=True):
        stats.append(None if described is None else Stat(described[0], described[1] or _checksum(url)))
    return stats


def _checksum(url: str) -> str:
    hasher = xxhash.xxh3_128()
    with RemoteFile(url) as file:
        while piece := file.read(min(_PIECE_BYTES, file.size)):
            hasher.update(piece)
    return hasher.hexdigest()


class RemoteFile(io.RawIOBase):
    """One version of an object, as a seekable file. Its size is known beforehand, so no failure can pass for its end.

    Each read is a request, so wrap it in a large buffer.
    """

    def __init__(self, url: str) -> None:
        self._url, self._place = url, 0
        self._copy: IO[bytes] | None = None
        self._requests: dict[tuple[int, int], Future[tuple[Any, memoryview]]] = {}
        self._straight, self._last_end = 0, -1
        self._target = RemoteObject(url)
        start = wait(lambda: _read_start(self._target, _FIRST_BYTES))
        if start is None:
            raise DataError(f"{without_secrets(url)} does not exist. Check the URL.")
        self._start, self.size = start, start.meta["size"]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._place = offset + (0, self._place, self.size)[whence]
        return self._place

    def readall(self) -> bytes:
        data = bytes(self._read(self._place, self.size))
        self._place += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self._read(self._place, min(self._place + len(buffer), self.size))
        buffer[: len(data)] = data
        self._place += len(data)
        return len(data)

    def close(self) -> None:
        while self._requests:
            self._requests.popitem()[1].cancel()
        if self._copy is not None:
            self._copy.close()
        super().close()

    def _read(self, first: int, end: int) -> bytes | memoryview:
        if end <= max(first, len(self._start.data)):
            return self._start.data[first:end]
        if self._start.rest is not None:
            return self._read_copy(first, end)

        meta, data = self._read_ahead(first, end).result()
        identity = ("size", "e_tag") if meta["e_tag"] else ("size", "last_modified")
        if any(meta[name] != self._start.meta[name] for name in identity) or len(data) != end - first:
            raise self._changed()
        return data

    def _read_ahead(self, first: int, end: int) -> Future[tuple[Any, memoryview]]:
        """Starts this read if need be, and the next few once the caller has gone straight on for a while."""
        self._straight = self._straight + 1 if first == self._last_end else 0
        self._last_end = end
        starts = range(first, self.size, end - first)[: 1 + min(self._straight // _STRAIGHT_READS, _MOST_AHEAD)]
        spans = [(start, min(start + end - first, self.size)) for start in starts]
        earlier, self._requests = self._requests, {}
        for span in spans:
            self._requests[span] = earlier.pop(span) if span in earlier else self._request(*span)
        for unwanted in earlier.values():
            unwanted.cancel()
        return self._requests.pop((first, end))

    def _request(self, first: int, end: int) -> Future[tuple[Any, memoryview]]:
        async def get(client: Client, key: str) -> tuple[Any, memoryview]:
            answer = await obstore.get_async(client, key, options={"range": (first, end)})
            return answer.meta, memoryview(await answer.bytes_async())

        return begin(lambda: self._target.request(get))

    def _read_copy(self, first: int, end: int) -> bytes:
        """For a server without ranges: what has been streamed so far is kept in a temporary file."""
        if self._copy is None:
            self._copy = tempfile.TemporaryFile()  # noqa: SIM115
        while self._copy.seek(0, io.SEEK_END) < end:
            piece = wait(lambda: self._target.request_once(lambda *_: anext(self._start.rest, b"")))
            if not piece:
                raise self._changed()
            self._copy.write(piece)
        self._copy.seek(first)
        return self._copy.read(end - first)

    def _changed(self) -> DataError:
        return DataError(f"{without_secrets(self._url)} changed while it was read. Run again once it is at rest.")
