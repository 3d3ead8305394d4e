"""Keeping a few held-out clips as WAV files beside a dataset, for listening tests."""

import contextlib
import hashlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from converters.config import Config
from converters.jobs import output
from converters.jobs.lock import locked
from converters.reading.reader import Reader, Unit
from converters.reading.rows import BadRow, Rows
from converters.reading.splits import is_held_out
from converters.recipes.recipe import Recipe
from converters.recipes.request import requested_keys
from converters.recipes.resolve import resolve_schema
from jaxdata.audio.wav import wav_bytes
from jaxdata.dataset import Dataset
from jaxdata.errors import DataError
from jaxdata.fields.ragged import hash_text
from jaxdata.store.io.location import Location
from jaxdata.store.reading.snapshot import Snapshot

FOLDER, INDEX = "listening", "listening/index.json"
REFERENCE = "ref_id"


def keep(location: Location, config: Config, reader: Reader) -> None:
    """Brings the folder up to date with the published dataset. Its index is written last, so a rerun resumes."""
    if not config.listening and location.read(INDEX) is None:
        return
    with locked(location) as lock:
        snapshot, earlier = Snapshot(location.url), read_index(location) or {}
        if earlier.get("fingerprint") not in (snapshot.fingerprint, *snapshot.manifest.history):
            output.remove(location, FOLDER, lock.confirm)
            earlier = {}
        stamp = {"fingerprint": snapshot.fingerprint, "count": config.listening}
        if not config.listening or all(earlier.get(key) == value for key, value in stamp.items()):
            return
        examples = list(_chosen(snapshot, config.listening))
        wanted = {name for each in examples for name in (each["id"], each["reference"]) if name is not None}
        clips = {name: files for name, files in earlier.get("clips", {}).items() if name in wanted}
        clips |= _write_clips(location, config, reader, wanted.difference(clips))
        index = stamp | {"examples": examples, "clips": clips}
        location.write(INDEX, json.dumps(index, indent=2, ensure_ascii=False).encode())
        listed = {clip["file"] for files in clips.values() for clip in files.values()}
        for key in set(location.sizes_below(FOLDER)) - listed - {INDEX}:
            location.write(key, None)


def read_index(location: Location) -> dict[str, Any] | None:
    """The list of a dataset's samples. It has no checksum and may be someone else's, so each file's name is checked."""
    if (text := location.read(INDEX)) is None:
        return None
    try:
        index: dict[str, Any] = json.loads(text)
        names = [clip["file"] for clips in index["clips"].values() for clip in clips.values()]
        strange = [name for name in names if not re.fullmatch(rf"{FOLDER}/[0-9a-f]{{16}}-\d+\.wav", name)]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise location.damaged(INDEX, "it is no list of listening samples") from None
    if strange:
        raise location.damaged(INDEX, f"it names {strange[0]!r:.100}, which is no listening sample")
    return index


def _chosen(snapshot: Snapshot, count: int) -> Iterator[dict[str, Any]]:
    """The first of each held-out split in the order of their ids' hashes, which no other example changes."""
    dataset, named = Dataset(snapshot), REFERENCE in snapshot.fields
    for number, split in enumerate(snapshot.manifest.splits):
        records = (
            each for some in snapshot.records_by_id_hash() for each in some[snapshot.split_numbers(some) == number]
        )
        for name in snapshot.ids(np.fromiter(itertools.islice(records, count), np.int64)) if is_held_out(split) else ():
            reference = dataset.by_id(name)[REFERENCE] if named else None
            stored = isinstance(reference, str) and snapshot.record_of(reference) >= 0
            yield {"id": name, "split": split, "reference": reference if stored else None}


def _write_clips(location: Location, config: Config, reader: Reader, wanted: set[str]) -> dict[str, Any]:
    """For each id, a file per column of audio. Only the units that hold one of the ids have their audio read."""
    if not wanted:
        return {}
    units = reader.units()
    recipe, _ = resolve_schema(requested_keys(config, reader), reader, units)
    audio = recipe.audio
    fields = {audio.sources[name]: name for name in audio.specs if recipe.fields[name].holds_frames}
    id_columns, clips = [recipe.id] if recipe.id else [], dict[str, Any]()
    for unit in units:
        if not any(_found(recipe, unit, rows, wanted) for rows in reader.read(unit, id_columns)):
            continue
        for rows in recipe.read(reader, unit):
            for row, name in _found(recipe, unit, rows, wanted).items():
                for number, (column, field) in enumerate(fields.items()):
                    with contextlib.suppress(BadRow):  # an optional column may hold none
                        samples, rate = audio.codec_input(field, rows.slice(row, row + 1).audio(column)[0])
                        key = f"{FOLDER}/{hash_text(name):016x}-{number}.wav"  # no name from a source is a path
                        clips.setdefault(name, {})[column] = _write(location, key, samples, rate)
    if missing := wanted.difference(clips):
        raise DataError(
            f"listening: {location} is converted, but its source has no readable audio with the id {min(missing)!r}. "
            "Name all of the dataset's files in `source`, or leave `listening` out."
        )
    return clips


def _found(recipe: Recipe, unit: Unit, rows: Rows, wanted: set[str]) -> dict[int, str]:
    return {row: name for row, name in enumerate(recipe.ids(unit, rows).to_pylist()) if name in wanted}


def _write(location: Location, key: str, samples: np.ndarray, rate: int) -> Mapping[str, str]:
    data = wav_bytes(samples, rate, as_float=True)
    location.write(key, data)
    return {"file": key, "sha256": hashlib.sha256(data).hexdigest()}
