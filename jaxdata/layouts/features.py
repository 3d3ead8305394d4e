"""Turns the clips of a batch of audio chats into the arrays that each model's encoder takes."""

from collections.abc import Mapping
from typing import Any

from jaxdata.audio.features import HOP, MEL_SETTINGS, log_mel
from jaxdata.errors import ConfigError, suggest
from jaxdata.layouts.presets.audio_chats import RULES

_GEMMA_AUDIO_TYPE = 3


def clip_features(batch: Mapping[str, Any], model: str, static: bool = False) -> dict[str, Any]:
    """The audio inputs of a model, named as its processor names them, on the device that holds the batch.

    ```python
    features = clip_features(batch, "qwen2_audio")  # input_features and feature_attention_mask
    ```

    `model` is the name of the batch's preset. The arrays may be numpy's, JAX's or torch's. The clips of all rows are
    listed in reading order. With `static`, which `jax.jit` needs, the unused places of each row's budget stay in that
    list, and their masks are all zero.
    """
    if model not in RULES:
        raise ConfigError(f"clip_features: {model!r} is no preset for audio in chats. {suggest(model, RULES)}")
    lengths = batch["audio_lengths"]

    def listed(array: Any) -> Any:
        return array.reshape(-1, *array.shape[2:]) if static else array[lengths > 0]

    if model == "gemma4":
        features = log_mel(listed(batch["audio"]), settings=model, lengths=listed(lengths))
        mask = _first(MEL_SETTINGS[model].frames(listed(lengths)), features[:, :, 0])
        types = batch["audio_mask"] * _GEMMA_AUDIO_TYPE
        return {"input_features": features, "input_features_mask": mask, "mm_token_type_ids": types}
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
