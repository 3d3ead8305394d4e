"""Recognising a dataset as the source, and what it says of how its fields were made."""

import os
import re

from converters.config import Config
from converters.exports.field_keys import keys_without_code
from converters.fields.kinds import spec_class
from converters.fields.spec import Keys
from converters.formats.listing import format_of
from converters.reading import files
from converters.reading.keyring import unlock
from converters.reading.reader import Source
from jaxdata.configuration import is_url
from jaxdata.errors import ConfigError, DataError
from jaxdata.store.format.manifest import MANIFEST, Manifest
from jaxdata.store.reading.snapshot import Snapshot

FORMAT = "jaxdata"
_FIRST_KEYS = re.compile(rb'\s*\{\s*"format_version":\s*\d+,\s*"fingerprint":')


def open_parent(config: Config, source: Source) -> Snapshot | None:
    """The dataset that the config's source names, or None if it names source files."""
    paths = [path.removesuffix(f"/{MANIFEST}") for path in source.paths]
    if config.format == FORMAT:
        datasets = paths
    else:
        # At a URL, each look costs a request, so only a source of one entry is looked at.
        candidates = [path for path in paths if len(source.items) == 1 or not is_url(path)]
        datasets = [path for path in candidates if config.format is None and _is_dataset(path)]
    if not datasets:
        for key in ("join", "filter"):
            if getattr(config, key):
                raise ConfigError(
                    f"`{key}` changes a dataset, and `source` names none. Check its path, or convert the source "
                    f"files without `{key}` first and name the result as the source."
                )
        return None
    if len(source.items) > 1:
        raise ConfigError(
            f"source: {datasets[0]} is a dataset, which must be the only source. "
            "To train on several datasets, list them under a pipeline's `sources`."
        )
    return Snapshot(unlock(datasets[0]) if is_url(datasets[0]) else datasets[0])


def _is_dataset(path: str) -> bool:
    """Other corpora have a manifest.json too, so its first keys decide."""
    if is_url(path) and (format_of(path) or any(char in path for char in "*{")):
        return False
    manifest = os.path.join(path.removeprefix("file://"), MANIFEST)
    try:
        if not files.exists(manifest):
            return False
        with files.open_file(manifest).detach() as file:
            return bool(_FIRST_KEYS.match(file.read(128) or b""))
    except DataError:
        return False  # reading it as source files tells why it cannot be read


def stored_specs(manifest: Manifest) -> dict[str, Keys]:
    """Each field as the config that made it spelled it, without what names Python code."""
    notes = manifest.conversion
    return {name: keys_without_code(notes.spec(name), field) for name, field in manifest.fields.items()}


def is_tokenised(keys: Keys) -> bool:
    """Whether jaxdata makes the tokens of such a field from text."""
    return spec_class(keys.get("kind")).tokenises
