"""Latent normalisation as part of a Flax NNX model."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxdata.layouts import LatentStats


class Statistic(nnx.Variable):
    """Saved with the model, and no `nnx.Param`, so no optimiser touches it."""


class Normalizer(nnx.Module):
    """Normalises latents on the device, and keeps the statistics in the model's checkpoints.

    ```python
    normalizer = Normalizer(pipeline.statistics)
    latents = normalizer(batch["latents"], batch["segment_ids"])
    ```

    Use it with `normalize: false` in the layout, so that float16 latents cross to the device as they are stored.
    """

    def __init__(self, statistics: LatentStats) -> None:
        self.mean, self.std = (Statistic(jnp.asarray(row)) for row in statistics.float32)

    def normalize(self, latents: jax.Array, segment_ids: jax.Array | None = None) -> jax.Array:
        """Gives float32. With `segment_ids`, padding stays zero, as it does when the host normalises."""
        normal = (latents.astype(jnp.float32) - self.mean[...]) / self.std[...]
        return normal if segment_ids is None else jnp.where(segment_ids[..., None] > 0, normal, 0)

    def denormalize(self, latents: jax.Array) -> jax.Array:
        """The inverse of `normalize`, for latents that a model has generated."""
        return latents.astype(jnp.float32) * self.std[...] + self.mean[...]

    __call__ = normalize
