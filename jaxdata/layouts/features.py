"""Turns a batch of audio chats into the arrays that each model takes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxdata.audio.features import HOP, MEL_SETTINGS, log_mel
from jaxdata.errors import ConfigError, suggest
from jaxdata.layouts.presets.audio_chats import RULES

_GEMMA_AUDIO_TYPE = 3


def audio_chat_inputs(batch: Mapping[str, Any], preset: str, static: bool = False) -> dict[str, Any]:
    """A batch of audio chats as the model of its `preset` takes it, with the features of its clips.

    ```python
    loss = model(**audio_chat_inputs(batch, "qwen2_audio")).loss
    ```

    The arrays may be numpy's, JAX's or torch's, and the work is done on the device that holds them. The names are
    those of the model's processor. A packed batch gets `position_ids` and no `attention_mask`, by which transformers
    keeps its chats apart.

    The clips of all rows are listed in reading order. With `static`, which `jax.jit` needs, the unused places of each
    row's budget stay in that list, and their masks are all zero.
    """
    if preset not in RULES:
        raise ConfigError(f"{preset!r} is no preset for audio in chats. {suggest(preset, RULES)}")
    if "audio_lengths" not in batch or batch["audio_lengths"].ndim != 2:
        raise ConfigError(
            f"Expected a batch of the layout {preset}, with `audio_lengths [rows, clips]`, found the arrays "
            f"{list(batch)}. Give the arrays of a single example a first axis."
        )
    inputs = {name: batch[name] for name in ("input_ids", "labels", "attention_mask") if name in batch}
    if "attention_mask" not in batch:
        positions = batch["positions"]
        # The Omni models have positions for the mask and for three rotary axes, which are all the same without video.
        on_four_axes = preset.endswith("omni")
        inputs |= {"position_ids": positions[None][np.zeros(4, int)] if on_four_axes else positions, "use_cache": False}
    if preset == "gemma4":
        inputs["mm_token_type_ids"] = batch["audio_mask"] * _GEMMA_AUDIO_TYPE
    return inputs | _features(batch, preset, static) if static or batch["audio_lengths"].any() else inputs


def _features(batch: Mapping[str, Any], model: str, static: bool) -> dict[str, Any]:
    lengths = batch["audio_lengths"]

    def listed(array: Any) -> Any:
        return array.reshape(-1, *array.shape[2:]) if static else array[lengths > 0]

    if model == "gemma4":
        features = log_mel(listed(batch["audio"]), settings=model, lengths=listed(lengths))
        mask = _first(MEL_SETTINGS[model].frames(listed(lengths)), features[:, :, 0])
        return {"input_features": features, "input_features_mask": mask}
    features, frames = log_mel(listed(batch["audio"]), settings=model), -(-lengths // HOP)
    if model != "ultravox":
        return {"input_features": features, "feature_attention_mask": _first(listed(frames), features[:, 0]) * 1}
    positions = -(-lengths // RULES[model]["samples_per_position"])
    # A clip begins at the first marked position that the clips before it have not used up.
    marked, used = batch["audio_mask"].cumsum(-1), positions.cumsum(-1) - positions
    return {
        "audio_values": features,
        "audio_lens": listed(frames),
        "audio_token_len": listed(positions),
        "audio_token_start_idx": listed((marked[:, None, :] <= used[:, :, None]).sum(-1)),
        "audio_batch_size": (lengths >= 0).sum(-1) if static else (lengths > 0).sum(-1),
    }


def _first(counts: Any, like: Any) -> Any:
    """A mask of the shape of `like`, which is true on the first `counts[i]` places of row i."""
    return (like * 0 == 0).cumsum(-1) <= counts[:, None]
