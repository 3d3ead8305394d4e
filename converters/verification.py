"""Checking a dataset: its files, its tokenizers, and whether its sources have changed."""

import concurrent.futures
import dataclasses
import os
from collections.abc import Callable, Iterator
from functools import partial

import xxhash

from converters.jobs import audio_files, sources
from jaxdata.errors import DataError
from jaxdata.store.format.manifest import LEDGER, FileInfo, Manifest, checksum, read_manifest
from jaxdata.store.format.tokenizer import load_tokenizer
from jaxdata.store.index.columns import check_column, column_folder
from jaxdata.store.io.location import Location
from jaxdata.store.reading.snapshot import Snapshot
from jaxdata.store.writing.commit import companion_key

_THREADS = 8


@dataclasses.dataclass
class Verification:
    problems: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    """What was found in order, and what could not be checked."""

    @property
    def ok(self) -> bool:
        return not self.problems


def verify(path: str | os.PathLike[str], deep: bool = False, tokenizer: str | None = None) -> Verification:
    """Checks structure and sizes, or with `deep` every checksum. A changed source is a problem too.

    With `tokenizer`, the dataset must have been made with that one.
    """
    snapshot, result = Snapshot(path), Verification()
    manifest = snapshot.manifest
    result.problems += _problems(snapshot.location, manifest, deep)
    if result.ok:
        checked = "every checksum matches" if deep else "all files have their sizes"
        result.notes.append(f"{snapshot}: {manifest.count:,} examples in {len(manifest.parts):,} parts; {checked}.")
    _check_tokenizers(snapshot, tokenizer, result)
    result.problems += _caught(lambda: _check_sources(snapshot, deep, result))
    return result


def check_files(location: Location, manifest: Manifest, deep: bool) -> None:
    """Raises for the first fault in the dataset's own files."""
    for problem in _problems(location, manifest, deep, index=deep):
        raise DataError(problem)


def _caught(check: Callable[[], object]) -> list[str]:
    try:
        check()
    except DataError as error:
        return [str(error)]
    return []


def _problems(location: Location, manifest: Manifest, deep: bool, index: bool = True) -> Iterator[str]:
    stated = {key: info for part in manifest.parts for key, info in part.files.items()}
    if index and "ledger" in manifest.conversion:
        stated[companion_key(location, manifest, LEDGER)] = FileInfo(**manifest.conversion["ledger"])
    checks: list[Callable[[], object]] = [partial(_check_file, location, *each, deep) for each in stated.items()]
    checks += [partial(read_manifest, location, each) for each in (*manifest.history, manifest.fingerprint)]
    checks += _index_checks(location, manifest, deep, columns=index)
    checks += [partial(_check_ancestor, location, each, deep) for each in manifest.ancestors if index]
    with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
        found = list(pool.map(_caught, checks) if deep or location.folder is None else map(_caught, checks))
    return (problem for problems in found for problem in problems)


def _index_checks(location: Location, manifest: Manifest, deep: bool, columns: bool) -> list[Callable[[], object]]:
    used = {(each.tokenizer.file, each.tokenizer.identity) for each in manifest.fields.values() if each.tokenizer}
    checks: list[Callable[[], object]] = [partial(_check_tokenizer, location, each) for each in used]
    stored = {column_folder(name, info): name for name, info in manifest.columns.items() if columns}
    return checks + [partial(check_column, location, name, manifest.columns[name], deep) for name in stored.values()]


def _check_ancestor(location: Location, fingerprint: str, deep: bool) -> None:
    for check in _index_checks(location, read_manifest(location, fingerprint), deep, columns=True):
        check()


def _check_tokenizer(location: Location, stated: tuple[str, str]) -> None:
    text = location.read(stated[0])
    if text is None or checksum(text) != stated[1]:
        raise location.damaged(stated[0], "it is missing" if text is None else "it is not the dataset's tokenizer")


def _check_file(location: Location, key: str, info: FileInfo, deep: bool) -> None:
    if (size := location.size_of(key)) != info.size:
        raise location.damaged(key, "it is missing" if size is None else f"expected {info.size} bytes, found {size}")
    if deep:
        hasher = xxhash.xxh3_128()
        with location.naming(key, "read"), location.open(key) as file:
            while block := file.read(4 << 20):
                hasher.update(block)
        if hasher.hexdigest() != info.checksum:
            raise location.damaged(key, f"expected checksum {info.checksum}, found {hasher.hexdigest()}")


def _check_tokenizers(snapshot: Snapshot, expected: str | None, result: Verification) -> None:
    used = {name: field.tokenizer for name, field in snapshot.fields.items() if field.tokenizer}
    result.notes += [f"Field {name!r} has the tokenizer {info.name} ({info.identity})." for name, info in used.items()]
    if expected is not None:
        identity = load_tokenizer(expected)[1].identity
        if identity not in {info.identity for info in used.values()}:
            result.problems.append(f"No field of {snapshot} was made with the tokenizer {expected} ({identity}).")


def _check_sources(snapshot: Snapshot, deep: bool, result: Verification) -> None:
    earlier, _ = sources.load(snapshot.location, snapshot.manifest)
    changes = sources.compare(
        earlier, sources.stat_all(each.path for each in earlier if sources.exists(each.path)), deep
    )
    result.problems += [f"The source {path} has changed since the conversion." for path in changes.changed]
    if changes.same:
        result.notes.append(f"{len(changes.same):,} of {len(earlier):,} source files are as they were.")
    if changes.gone:
        result.notes.append(
            f"{len(changes.gone):,} source files are missing and not compared, such as {changes.gone[0].path}."
        )
    audio = audio_files.compare(snapshot.location, audio_files.tables_of(snapshot.manifest), deep=deep)
    result.problems += [f"The source {path} has changed since the conversion." for path in audio.changed]
    if audio.same:
        result.notes.append(f"{audio.same:,} audio files are as they were.")
    if audio.gone:
        result.notes.append(f"{len(audio.gone):,} audio files are missing and not compared, such as {audio.gone[0]}.")
