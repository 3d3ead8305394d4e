"""The trials' models and kernels in JAX, on this host's devices."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata.checkup.workload import TrialSize
from jaxdata.demo import training
from jaxdata.pipeline.pipeline import Pipeline


class WithJax:
    name = "JAX"

    def __init__(self) -> None:
        devices = jax.local_devices()
        self.device = f"{len(devices)} x {devices[0].device_kind}"
        self.accelerated = devices[0].platform != "cpu"
        # A power of two, up to eight, divides the rows of every trial.
        self._mesh = jax.sharding.Mesh(devices[: min(8, 1 << len(devices).bit_length() - 1)], "data")

    def batches(self, pipeline: Pipeline) -> Iterable[dict[str, Any]]:
        return pipeline.device_batches(jax.NamedSharding(self._mesh, jax.P("data")))

    def to_numpy(self, array: jax.Array) -> np.ndarray:
        return np.asarray(array)

    def training_step(self, pipeline: Pipeline, size: TrialSize) -> Callable[[dict[str, Any]], float]:
        model, optimizer = training.create(pipeline, self._mesh, size.width, size.layers, 1e-3)
        return lambda batch: float(training.update(model, optimizer, batch, 0))

    def attention(self, rows: int, length: int) -> Callable[[np.ndarray], None]:
        heads, head_dim, block, dtype = (32, 128, 512, jnp.bfloat16) if self.accelerated else (1, 32, 128, jnp.float32)
        states = jax.random.normal(jax.random.key(0), (rows, length, heads, head_dim), dtype)
        attend = jax.jit(blockwise_attention, static_argnums=2)
        return lambda segment_ids: attend(states, segment_ids, block).block_until_ready()


def blockwise_attention(states: jax.Array, segment_ids: jax.Array, block: int) -> jax.Array:
    """Causal self-attention of `[rows, length, heads, head_dim]`, with the states as queries, keys and values.

    Each block of queries looks back only as far as the start of its first document, as a block-sparse kernel does.
    """
    _, length, heads, head_dim = states.shape

    def attend_in_row(row: tuple[jax.Array, jax.Array]) -> jax.Array:
        blocks, segments = row[0].reshape(-1, block, heads, head_dim), row[1].reshape(-1, block)
        places = jnp.arange(length).reshape(-1, block)

        def attend_from_block(own: jax.Array) -> jax.Array:
            def add_block(other: jax.Array, running: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
                """One step of a softmax that is computed piece by piece."""
                weighted_sum, total_weight, peak = running
                allowed = (segments[own][:, None] == segments[other]) & (places[own][:, None] >= places[other])
                scores = jnp.einsum("qhd,khd->hqk", blocks[own], blocks[other], preferred_element_type=jnp.float32)
                scores = jnp.where(allowed, scores * head_dim**-0.5, -jnp.inf)
                new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
                weights, fading = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
                weighted = jnp.einsum("hqk,khd->hqd", weights.astype(states.dtype), blocks[other])
                return (
                    fading * weighted_sum + weighted,
                    fading * total_weight + weights.sum(-1, keepdims=True),
                    new_peak,
                )

            earliest = jnp.argmax(row[1] == segments[own, 0]) // block
            nothing = (
                jnp.zeros((heads, block, head_dim)),
                jnp.zeros((heads, block, 1)),
                jnp.full((heads, block, 1), -1e30),
            )
            weighted_sum, total_weight, _ = jax.lax.fori_loop(earliest, own + 1, add_block, nothing)
            return (weighted_sum / total_weight).swapaxes(0, 1).astype(states.dtype)

        return jax.lax.map(attend_from_block, jnp.arange(length // block)).reshape(length, heads, head_dim)

    return jax.lax.map(attend_in_row, (states, segment_ids))
