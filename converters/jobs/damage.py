"""Finding the files of a dataset that are missing, cut or changed."""

import concurrent.futures
import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import xxhash

from converters.jobs import sources
from jaxdata.errors import DataError
from jaxdata.store.format.manifest import LEDGER, FileInfo, Manifest, checksum, read_manifest
from jaxdata.store.format.notes import LedgerFile, SourceNotes
from jaxdata.store.io.location import Location
from jaxdata.store.reading.checks import damaged_records, index_checks
from jaxdata.store.reading.snapshot import Snapshot
from jaxdata.store.writing.commit import companion_key

_THREADS = 8


def caught(check: Callable[[], object]) -> list[str]:
    try:
        check()
    except DataError as error:
        return [str(error)]
    return []


def problems(location: Location, manifest: Manifest, deep: bool, with_index: bool = True) -> list[str]:
    """A message for each damaged file. `deep` compares checksums, and not only sizes."""
    notes = manifest.conversion
    stated: dict[str, FileInfo | LedgerFile] = {
        key: info for shard in manifest.shards for key, info in shard.files.items()
    }
    for ledger in (notes.ledger, *notes.later_ledgers) if with_index and notes.ledger else ():
        stated[ledger.key or companion_key(location, manifest, LEDGER)] = ledger
    checks: list[Callable[[], object]] = [partial(_check_file, location, *each, deep) for each in stated.items()]
    checks.append(partial(_check_source_lists, location, notes.sources))
    checks += [partial(read_manifest, location, each) for each in (*manifest.history, manifest.fingerprint)]
    checks += _index_checks(location, manifest, deep, columns=with_index)
    checks += [partial(_check_ancestor, location, each, deep) for each in manifest.ancestors if with_index]
    with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
        found = list(pool.map(caught, checks) if deep or location.folder is None else map(caught, checks))
    return [problem for some in found for problem in some]


def damaged_examples(snapshot: Snapshot, problems: Sequence[str]) -> Iterator[str]:
    """A message for each damaged record of the shards whose files these problems name."""
    for number, shard in enumerate(snapshot.manifest.shards):
        if any(f"parts/{files.name}." in problem for files in shard.records.values() for problem in problems):
            with contextlib.suppress(DataError):  # a missing or cut file has been named as a whole
                records = damaged_records(snapshot, number)
                for record, id in zip(records, snapshot.ids(np.array(records)) if records else (), strict=True):
                    yield f"The example {id!r} (record {record:,} of {snapshot}, from {shard.source}) is damaged."


def _check_source_lists(location: Location, notes: SourceNotes) -> None:
    for key in sources.keys_of(location, notes):
        sources.read_list(location, key)


def _index_checks(location: Location, manifest: Manifest, deep: bool, columns: bool) -> list[Callable[[], object]]:
    used = {(each.tokenizer.file, each.tokenizer.identity) for each in manifest.fields.values() if each.tokenizer}
    checks: list[Callable[[], object]] = [partial(_check_tokenizer, location, each) for each in used]
    return checks + (index_checks(location, manifest, deep) if columns else [])


def _check_ancestor(location: Location, fingerprint: str, deep: bool) -> None:
    for check in _index_checks(location, read_manifest(location, fingerprint), deep, columns=True):
        check()


def _check_tokenizer(location: Location, stated: tuple[str, str]) -> None:
    text = location.read(stated[0])
    if text is None or checksum(text) != stated[1]:
        raise location.damaged(stated[0], "it is missing" if text is None else "it is not the dataset's tokenizer")


def _check_file(location: Location, key: str, info: FileInfo | LedgerFile, deep: bool) -> None:
    if (size := location.size_of(key)) != info.size:
        raise location.damaged(key, "it is missing" if size is None else f"expected {info.size} bytes, found {size}")
    if deep:
        hasher = xxhash.xxh3_128()
        with location.naming(key, "read"), location.open(key) as file:
            while block := file.read(4 << 20):
                hasher.update(block)
        if hasher.hexdigest() != info.checksum:
            raise location.damaged(key, f"expected checksum {info.checksum}, found {hasher.hexdigest()}")
