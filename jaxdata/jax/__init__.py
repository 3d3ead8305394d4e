"""The JAX edge: checkpoints, attention over packed rows, and normalisation on the device."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxdata.jax.checkpoint import restore, save, saved_state, saved_statistics
    from jaxdata.jax.masks import attention_mask
    from jaxdata.jax.normalizer import Normalizer
    from jaxdata.jax.pairs import pair_log_probs
    from jaxdata.jax.splash import splash_attention

__all__ = [
    "Normalizer",
    "attention_mask",
    "pair_log_probs",
    "restore",
    "save",
    "saved_state",
    "saved_statistics",
    "splash_attention",
]

# Orbax, Flax and Pallas take a second to import, which `device_batches` should not pay.
_HOMES = {
    "Normalizer": "normalizer",
    "attention_mask": "masks",
    "pair_log_probs": "pairs",
    "restore": "checkpoint",
    "save": "checkpoint",
    "saved_state": "checkpoint",
    "saved_statistics": "checkpoint",
    "splash_attention": "splash",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"jaxdata.jax.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'jaxdata.jax' has no attribute {name!r}")
