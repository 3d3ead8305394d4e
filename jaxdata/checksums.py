"""The hashes by which bytes, files and JSON values are known."""

import hashlib
import json
from pathlib import Path
from typing import Any

import xxhash


def file_checksum(*paths: Path) -> str:
    """The `checksum` of some files' bytes, end to end."""
    hasher: Any = xxhash.xxh3_128()
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: hasher)
    return str(hasher.hexdigest())


def digest(value: Any) -> str:
    """A hash of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()[:32]
