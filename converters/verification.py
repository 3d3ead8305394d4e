"""Checking a dataset: its files, its tokenizers, and whether its sources have changed."""

import dataclasses
import os

from converters.jobs import audio_files, damage, sources
from jaxdata.errors import printable
from jaxdata.store.format.tokenizer import load_tokenizer
from jaxdata.store.reading.snapshot import Snapshot
from jaxdata.urls import is_http


@dataclasses.dataclass
class Verification:
    """What `verify` found. The dataset is `ok` if there are no `problems`."""

    problems: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    """What was found in order, and what could not be checked."""

    @property
    def ok(self) -> bool:
        return not self.problems


def verify(path: str | os.PathLike[str], deep: bool = False, tokenizer: str | None = None) -> Verification:
    """Checks that a dataset's files are whole, and that its sources have not changed since the conversion.

    ```python
    result = converters.verify("data/speech", deep=True)
    assert result.ok, result.problems
    ```

    By default it compares sizes, and the checksums of the small files. `deep` reads everything, and names the example
    of each damaged record. With `tokenizer`, the dataset must have been made with that one. Sources that are missing
    or on a web server are only noted.
    """
    snapshot, result = Snapshot(path), Verification()
    manifest = snapshot.manifest
    result.problems += damage.problems(snapshot.location, manifest, deep)
    if deep and result.problems:
        result.problems += list(damage.damaged_examples(snapshot, result.problems))
    if result.ok:
        checked = "every checksum matches" if deep else "all files have their sizes"
        result.notes.append(f"{snapshot}: {manifest.count:,} examples in {manifest.shard_count:,} shards; {checked}.")
    _check_tokenizers(snapshot, tokenizer, result)
    result.problems += damage.caught(lambda: _check_sources(snapshot, deep, result))
    # A damaged list of sources is found twice.
    return Verification([*map(printable, dict.fromkeys(result.problems))], [*map(printable, result.notes)])


def _check_tokenizers(snapshot: Snapshot, expected: str | None, result: Verification) -> None:
    used = {name: field.tokenizer for name, field in snapshot.fields.items() if field.tokenizer}
    result.notes += [f"Field {name!r} has the tokenizer {info.name} ({info.identity})." for name, info in used.items()]
    if expected is not None:
        identity = load_tokenizer(expected)[1].identity
        if identity not in {info.identity for info in used.values()}:
            result.problems.append(f"No field of {snapshot} was made with the tokenizer {expected} ({identity}).")


def _check_sources(snapshot: Snapshot, deep: bool, result: Verification) -> None:
    """A dataset may be someone else's, so no web server that it names is contacted."""
    listed = sources.load(snapshot.location, snapshot.manifest.conversion.sources)
    earlier = [each for each in listed.files if not is_http(each.path)]
    if on_the_web := len(listed.files) - len(earlier):
        result.notes.append(f"{on_the_web:,} source files are on web servers, and not compared.")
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
    audio = audio_files.compare(snapshot.location, listed.audio_tables, deep=deep, on_the_web=False)
    result.problems += [f"The source {path} has changed since the conversion." for path in audio.changed]
    if audio.same:
        result.notes.append(f"{audio.same:,} audio files are as they were.")
    if audio.gone:
        result.notes.append(f"{len(audio.gone):,} audio files are missing and not compared, such as {audio.gone[0]}.")
