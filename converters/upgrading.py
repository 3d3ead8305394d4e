"""Gives a dataset of an earlier format the current index, without reading a record or encoding anything."""

import contextlib
import os
from pathlib import Path

from converters.jobs.finish import CONFIG, scratch_folder
from converters.jobs.lock import locked
from converters.jobs.processes import LocalProcesses
from jaxdata.store.format.manifest import read_manifest
from jaxdata.store.io.location import Location
from jaxdata.store.writing import commit
from jaxdata.store.writing.publish import upgraded


def upgrade(path: str | os.PathLike[str], workers: int | None = None) -> bool:
    """Upgrades a dataset in place, and returns False if it has the current format already.

    ```python
    converters.upgrade("data/speech")
    ```

    The shards and the fingerprint stay, so saved states still belong to the dataset, and it can still be appended to.
    The old index stays too, until an overwrite, so that a job which is reading it is not disturbed.
    Earlier releases cannot open the upgraded dataset.
    """
    location = Location(path)
    read_manifest(location)  # nothing is written to a folder that is no dataset
    with locked(location) as lock, contextlib.closing(LocalProcesses(workers)) as processes:
        version, previous = commit.manifest_version(location), read_manifest(location)
        if not commit.is_complete(location, previous):
            commit.complete(location, previous, lock.confirm)
        if previous.index is not None:
            return False
        manifest = upgraded(location, previous, processes.map)
        with scratch_folder(location) as folder:
            # A manifest with a companion is completed by the next job, should this one be killed as it publishes.
            config = Path(folder, CONFIG)
            config.write_bytes(location.read(CONFIG) or b"")
            commit.commit(location, manifest, {CONFIG: config}, previous, version, lock.confirm)
    return True
