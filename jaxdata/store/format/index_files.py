"""The files of an index. Each is named by its checksum and never rewritten, and all that is read of it is checked."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import xxhash

from jaxdata.store.io.location import Location


def checksum(data: Any) -> str:
    """The XXH3-128 of anything that holds bytes."""
    return xxhash.xxh3_128_hexdigest(data)


class CheckedBytes(NamedTuple):
    """Some bytes of a file, with their own checksum."""

    key: str
    start: int
    size: int
    checksum: str


class IndexFile(NamedTuple):
    """A whole file, whose name is its checksum and a suffix that says what it holds."""

    name: str
    size: int

    @classmethod
    def of(cls, data: bytes, suffix: str) -> "IndexFile":
        return cls(f"{checksum(data)}.{suffix}", len(data))

    @property
    def key(self) -> str:
        return f"index/{self.name}"

    @property
    def whole(self) -> CheckedBytes:
        return CheckedBytes(self.key, 0, self.size, self.name.partition(".")[0])


def read_checked(location: Location, wanted: Sequence[CheckedBytes]) -> list[memoryview]:
    """Reads and checks some bytes of files, with many requests in flight. Those that touch share a request."""
    requests: list[tuple[str, int, int]] = []
    places = []
    for key, start, size, _ in wanted:
        if requests and requests[-1][0] == key and requests[-1][2] == start:
            requests[-1] = key, requests[-1][1], start + size
        else:
            requests.append((key, start, start + size))
        places.append((len(requests) - 1, start - requests[-1][1]))
    answers, found = location.read_ranges(requests), []
    for each, (request, start) in zip(wanted, places, strict=True):
        found.append(answers[request][start : start + each.size])
        if checksum(found[-1]) != each.checksum:
            raise location.damaged(each.key, f"the {each.size} bytes from byte {each.start} have changed")
    return found
