"""Finds the iterator state in a checkpoint."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxdata.configuration import ConfigLike, is_url
from jaxdata.errors import StateError
from jaxdata.pipeline.pipeline import Pipeline

MAX_STATE_BYTES = 256 << 20
_STATE_FILES = ("trainer_state.json", "iterator/metadata", "state.json", "*/state.json")
"""In one step's checkpoint: the Hugging Face Trainer's, `jaxdata.jax.save`'s, and that of Orbax's v1 API."""


def saved_run(config: ConfigLike, checkpoint: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Pipeline:
    """The run of a checkpoint, to look at. The config may be from before or after any change of that run."""
    return Pipeline.describing(config, overrides, read_state(checkpoint))


def read_state(checkpoint: str | os.PathLike[str]) -> dict[str, Any]:
    """Reads the state from a JSON file, one step's checkpoint, or the latest in a folder of Orbax checkpoints."""
    path = Path(checkpoint)
    if path.is_file():
        return _from_json(path)
    for pattern in _STATE_FILES:
        if found := sorted(path.glob(pattern)):
            return _from_json(found[0])
    if is_url(checkpoint) or (path.is_dir() and any(path.glob("*/iterator"))):
        from jaxdata.jax import saved_state

        return saved_state(checkpoint)
    raise StateError(
        f"{checkpoint} holds no iterator state. Expected a JSON file with what `get_state` gave, a folder that "
        "`jaxdata.jax.save` wrote, or a checkpoint folder of `jaxdata.torch.Trainer`."
    )


def _from_json(path: Path) -> dict[str, Any]:
    remedy = "Save the iterator's `get_state()` or the loader's `state_dict()` with `json.dump`, and pass that file."
    if path.stat().st_size > MAX_STATE_BYTES:
        raise StateError(f"{path} has over {MAX_STATE_BYTES >> 20} MiB, so it is no iterator state. {remedy}")
    try:
        saved = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise StateError(f"{path} is not JSON: {error}. {remedy}") from None
    if isinstance(saved, dict) and "stateful_callbacks" in saved:
        return saved["stateful_callbacks"].get("jaxdata")
    return saved
