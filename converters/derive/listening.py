"""Taking the parent's listening samples over, without those of removed examples."""

import json
from typing import Any

import numpy as np

from converters.jobs import output
from converters.jobs.listening import FOLDER, INDEX, read_index
from converters.jobs.lock import locked
from jaxdata.fields import audio_field
from jaxdata.store.format.manifest import REFERENCE_ONLY
from jaxdata.store.io.location import Location
from jaxdata.store.reading.snapshot import Snapshot
from jaxdata.store.writing.sharing import share_files


def carry_over(parent: Location, location: Location) -> None:
    """Brings the output's samples up to date with its published dataset, which may have replaced the parent."""
    if parent.size_of(INDEX) is None and not location.sizes_below(FOLDER):
        return
    with locked(location) as lock:
        original, snapshot = read_index(parent), Snapshot(location.url)
        if original is None or audio_field(snapshot.fields) is None:  # the samples go when the audio is dropped
            output.remove(location, FOLDER, lock.confirm)
            return
        index = _still_there(original, snapshot)
        files = {clip["file"] for clips in index["clips"].values() for clip in clips.values()}
        text = json.dumps(index, indent=2, ensure_ascii=False).encode()
        if location.read(INDEX) != text:
            lock.confirm()
            share_files(location, parent, files)
            location.write(INDEX, text)
        output.remove(location, FOLDER, lock.confirm, sparing={*files, INDEX})


def _still_there(index: dict[str, Any], snapshot: Snapshot) -> dict[str, Any]:
    """The samples of the examples that are still in the split that they were chosen from."""
    splits = dict(enumerate(snapshot.manifest.splits)) | {REFERENCE_ONLY: None}

    def is_in(id: str, split: str) -> bool:
        record = snapshot.record_of(id)
        return record >= 0 and splits[snapshot.split_numbers(np.array([record])).item()] == split

    examples = [dict(each) for each in index["examples"] if is_in(each["id"], each["split"])]
    for each in examples:
        if each["reference"] is not None and snapshot.record_of(each["reference"]) < 0:
            each["reference"] = None
    wanted = {id for each in examples for id in (each["id"], each["reference"])}
    clips = {id: files for id, files in index["clips"].items() if id in wanted}
    return index | {"fingerprint": snapshot.fingerprint, "examples": examples, "clips": clips}
