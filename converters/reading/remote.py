"""Source files at s3://, gs:// and http(s):// URLs, read in ranges through TensorStore."""

import io
import re
from typing import Any

from jaxdata.errors import DataError
from jaxdata.store.location import Location
from jaxdata.store.manifest import checksum

_BEYOND_ANY_FILE = 1 << 50


def list_below(folder: str) -> list[str]:
    """The URLs of all objects below a prefix."""
    if folder.startswith(("http://", "https://")):
        raise DataError(
            f"{folder}: HTTP cannot list files. Name each one, or a brace range such as shard-{{000..127}}.tar."
        )
    location = Location(folder)
    with location.naming("", "read"):
        return [location / key.decode() for key in location.kvstore.list().result() if not key.endswith(b"/")]


def exists(url: str) -> bool:
    folder, _, key = url.rpartition("/")
    return bool(key) and folder.count("/") >= 2 and Location(folder).read(key, slice(0, 0)) is not None


class RemoteFile(io.RawIOBase):
    """One version of an object. Its size is known beforehand, so no failure can pass for its end."""

    def __init__(self, url: str) -> None:
        folder, _, self._key = url.rpartition("/")
        self._url, self._location, self._place = url, Location(folder), 0
        self._whole: bytes | None = None
        with self._location.naming(self._key, "read"):
            head = self._fetch(0, 0)
            if head.state != "value":
                raise DataError(f"{url} does not exist. Check `source`.")
            self._generation = head.stamp.generation
            try:
                self.size = self._measure() if self._has_byte(0) else 0
            except ValueError as error:
                if "ignored by server" not in str(error):
                    raise
                self._whole = self._location.kvstore.read(self._key).result().value
                self.size = len(self._whole)
        self.version = self._generation.hex() if self._whole is None else checksum(self._whole)

    def _fetch(self, first: int, end: int) -> Any:
        return self._location.kvstore.read(self._key, byte_range=slice(first, end)).result()

    def _has_byte(self, place: int) -> bool:
        try:
            self._fetch(place, place + 1)
        except ValueError as error:
            if not str(error).startswith("OUT_OF_RANGE"):
                raise
            self._refusal = str(error)
            return False
        return True

    def _measure(self) -> int:
        """TensorStore reports no sizes. S3 states one when it refuses a range; elsewhere it is bisected."""
        self._has_byte(_BEYOND_ANY_FILE)
        if stated := re.search(r"<ActualObjectSize>(\d+)<", self._refusal):
            return int(stated[1])
        last, size = 0, 1 << 20
        while self._has_byte(size):
            last, size = size, size * 16
        while size - last > 1:
            middle = (last + size) // 2
            last, size = (middle, size) if self._has_byte(middle) else (last, middle)
        return size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._place = offset + (0, self._place, self.size)[whence]
        return self._place

    def readall(self) -> bytes:
        return self.read(max(0, self.size - self._place)) or b""

    def readinto(self, buffer: Any) -> int:
        first, end = self._place, min(self._place + len(buffer), self.size)
        if end <= first:
            return 0
        if self._whole is None:
            with self._location.naming(self._key, "read"):
                result = self._fetch(first, end)
            if result.stamp.generation != self._generation or len(result.value) != end - first:
                raise DataError(f"{self._url} changed or vanished while it was read. Run again once it is at rest.")
            buffer[: end - first] = result.value
        else:
            buffer[: end - first] = self._whole[first:end]
        self._place = end
        return end - first
