"""Datasets of any size that take little room, and a distant server for them.

A large dataset repeats the pages and the shards of a small one that `convert` wrote. A reader cannot tell: it fetches
and checks every page and record as if each were a file of its own. Only ids and groups repeat too.
"""

import contextlib
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.corpus import DOCUMENTS, FOLDER, HEADLINE, Corpus, built
from jaxdata.checksums import digest
from jaxdata.store.format.manifest import FORMAT_VERSION, SplitInfo, write_manifest
from jaxdata.store.format.pages import PAGE_SIZE, Volume, read_volumes
from jaxdata.store.index.groups import Links
from jaxdata.store.index.lookup import encode_lookup, sorted_rows
from jaxdata.store.io.location import Location
from jaxdata.store.reading.snapshot import Snapshot
from jaxdata.store.writing.sharing import share_files, store_index_file
from tests import servers

DELAY = 0.03
_REAL_PAGES = 8
REAL: dict[str, Corpus] = {
    kind: Corpus(**vars(corpus) | {"count": _REAL_PAGES * PAGE_SIZE})
    for kind, corpus in {"text": DOCUMENTS, "speech": HEADLINE}.items()
}


def repeated(kind: str, records: int) -> Path:
    """A dataset of `text` or `speech` with this many records, rounded up to whole pages. It lies in `FOLDER`."""
    real = REAL[kind].dataset()
    pages = -(-records // PAGE_SIZE)
    name = f"repeated-{kind}-{pages}-format-{FORMAT_VERSION}"
    return FOLDER / name if (FOLDER / f"{name}.done").exists() else built(name, lambda path: _repeat(real, path, pages))


def _repeat(real_path: str, path: Path, pages: int) -> None:
    real, location = Snapshot(real_path), Location(path)
    manifest, index = real.manifest, real.manifest.index
    assert index is not None
    share_files(location, real.location, [key for key in real.location.sizes_below() if re.match("parts/|index/", key)])
    (volume,) = read_volumes(location, index.volumes)

    def volume_of(count: int) -> Any:
        repeats = Volume(files=volume.files, pages=[volume.pages[page % _REAL_PAGES] for page in range(count)])
        return store_index_file(location, repeats.model_dump_json().encode(), "volume", None)

    full, rest = divmod(pages, index.volume_pages)
    volumes = (*[volume_of(index.volume_pages)] * full, *([volume_of(rest)] if rest else []))
    links, starts = real.group_links(np.arange(_REAL_PAGES)), np.arange(0, pages, _REAL_PAGES)[:, None]
    links = Links((starts + links.page).ravel(), np.tile(links.group, len(starts)), (starts + links.other).ravel())
    rows, link_files = sorted_rows(links.to_rows()[np.maximum(links.page, links.other) < pages]), []
    if len(rows):
        file, data = encode_lookup(rows)
        location.write(file.file.key, data)
        link_files.append(file)

    count, factor = pages * PAGE_SIZE, pages / _REAL_PAGES
    lengths = {name: round(total * factor) for name, total in manifest.splits["train"].lengths.items()}
    record_files = {number: (files, round(size * factor)) for number, (files, size) in index.record_files.items()}
    changes = {
        "fingerprint": digest([manifest.fingerprint, pages]),
        "splits": {"train": SplitInfo(count=count, lengths=lengths, groups=manifest.splits["train"].groups)},
        "columns": {name: info.model_copy(update={"count": count}) for name, info in manifest.columns.items()},
        "index": index.model_copy(
            update={"volumes": volumes, "links": tuple(link_files), "record_files": record_files}
        ),
    }
    write_manifest(location, manifest.model_copy(update=changes))


class Distant(NamedTuple):
    url: str
    """Serves `FOLDER`, so a dataset is at `f"{url}/{path.name}"`."""
    answers: list[int]
    """The bytes of each answer so far. Clear it before a measurement."""


@contextlib.contextmanager
def distant() -> Iterator[Distant]:
    """A server on loopback that takes 30 ms for each request. Run the client in another process."""
    answers: list[int] = []

    def answer(request: servers.Request) -> tuple[int, dict[str, str], bytes]:
        time.sleep(DELAY)
        path = FOLDER / request.path.lstrip("/")
        if not path.is_file():
            answers.append(0)
            return 404, {}, b""
        size, wanted = path.stat().st_size, re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers["Range"] or "")
        first, end = (int(wanted[1]), min(int(wanted[2]) + 1, size)) if wanted else (0, size)
        with path.open("rb") as file:
            file.seek(first)
            body = file.read(end - first)
        answers.append(len(body))
        return (206, {"Content-Range": f"bytes {first}-{end - 1}/{size}"}, body) if wanted else (200, {}, body)

    with servers.serving(answer) as server:
        yield Distant(server.url, answers)
