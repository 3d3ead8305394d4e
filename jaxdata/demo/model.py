"""A tiny transformer for any layout. The layout's channels tell it which arrays are inputs and which are labels."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jaxdata.demo.channels import Batch, Channels
from jaxdata.errors import ConfigError
from jaxdata.jax.masks import attention_mask
from jaxdata.layouts import IGNORED

_HEADS = 2
_LABELS = {"tokens": "token_labels", "codes": "code_labels"}


class Loss(NamedTuple):
    """A sum of losses, and what to divide it by."""

    total: jax.Array
    terms: jax.Array
    """The number of labels and latent frames."""


class Ids(nnx.Module):
    """Embeds and predicts columns of ids. Each id is spelt as digits, which keeps a large vocabulary cheap."""

    def __init__(self, columns: int, digits: int, base: int, width: int, rngs: nnx.Rngs) -> None:
        self.base, self.digits = base, digits
        self.table = nnx.Param(rngs.params.normal((columns, digits, base, width)) / (columns * digits) ** 0.5)
        self.head = nnx.Param(jnp.zeros((columns, digits, width, base)))

    def embed(self, ids: jax.Array) -> jax.Array:
        return self._spell(ids)[1].sum(axis=(2, 3))

    def loss(self, hidden: jax.Array, labels: jax.Array) -> Loss:
        """The cross-entropy of each digit, given those before it."""
        digits, vectors = self._spell(labels)
        given = hidden[:, :, None, None]
        if self.digits > 1:
            given = nnx.gelu(given + vectors.cumsum(axis=3) - vectors)
        head = self.head[: labels.shape[-1]]  # the last columns may be inputs alone
        logits = jnp.einsum("rlcdw,cdwb->rlcdb", jnp.broadcast_to(given, vectors.shape), head)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, digits).sum(axis=-1)
        return Loss(losses.sum(where=labels != IGNORED), (labels != IGNORED).sum())

    def _spell(self, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
        places = jnp.arange(self.digits)
        digits = ids[..., None] // self.base ** places[::-1] % self.base
        return digits, self.table[...][jnp.arange(ids.shape[-1])[:, None], places, digits]


class Block(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.norms = nnx.List([nnx.RMSNorm(width, rngs=rngs) for _ in range(2)])
        self.attention = nnx.MultiHeadAttention(_HEADS, width, decode=False, rngs=rngs)
        self.up, self.down = nnx.Linear(width, 4 * width, rngs=rngs), nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, hidden: jax.Array, mask: jax.Array) -> jax.Array:
        hidden += self.attention(self.norms[0](hidden), mask=mask)
        return hidden + self.down(nnx.gelu(self.up(self.norms[1](hidden))))


class TinyModel(nnx.Module):
    """Learns a layout's labels by cross-entropy, and its latents by flow matching. Ignores per-example values.

    A side, such as an encoder's text, goes before the main sequence: its segment ids match those of the same examples.
    """

    def __init__(self, channels: Channels, width: int, layers: int, rngs: nnx.Rngs) -> None:
        self.channels, columns = channels, channels.columns()
        if not any(("", channel) in columns for channel in ("latents", *_LABELS.values())):
            raise ConfigError(
                "The tiny model learns `token_labels`, `code_labels` or `latents`, and the layout has none."
            )
        spellings = {"tokens": (4, 256), "codes": (1, channels.code_values)}
        self.ids = nnx.Dict(
            {
                f"{side}_{channel}": Ids(count, *spellings[channel], width, rngs)
                for (side, channel), count in columns.items()
                if channel in spellings
            }
        )
        if dim := columns.get(("", "latents")):
            self.from_latents = nnx.Linear(dim + 1, width, rngs=rngs)
            self.to_velocity = nnx.Linear(width, dim, kernel_init=nnx.initializers.zeros, rngs=rngs)
        self.blocks = nnx.List([Block(width, rngs) for _ in range(layers)])
        self.norm, self.width = nnx.RMSNorm(width, rngs=rngs), width

    def __call__(self, batch: Batch, key: jax.Array) -> Loss:
        """The batch's summed loss. `key` draws the noise for latents."""
        sequences = self.channels.split(batch)
        main, hidden = sequences[""], {side: self._embed(side, found) for side, found in sequences.items()}
        if "latents" in main:
            noisy, velocity = _noised(main["latents"].astype(jnp.float32), main["segment_ids"], key)
            hidden[""] += self.from_latents(noisy)

        labelled = [channel for channel, labels in _LABELS.items() if labels in main]
        order = sorted(sequences, reverse=True)
        state = jnp.concatenate([hidden[side] for side in order], axis=1)
        segments = jnp.concatenate([sequences[side]["segment_ids"] for side in order], axis=1)
        mask = attention_mask(segments, causal=bool(labelled))
        for block in self.blocks:
            state = block(state, mask)
        state = self.norm(state[:, -main["segment_ids"].shape[1] :])

        losses = []
        for channel in labelled:
            ids, labels = self.ids[f"_{channel}"], main[_LABELS[channel]]
            losses.append(ids.loss(state, labels) if self.channels.shifted else ids.loss(state[:, :-1], labels[:, 1:]))
        if "latents" in main:
            learnt = main.get("loss_mask", main.get("audio_mask"))
            frames = main["segment_ids"] > 0 if learnt is None else learnt[..., 0]
            losses.append(Loss(jnp.square(self.to_velocity(state) - velocity).mean(-1).sum(where=frames), frames.sum()))
        return jax.tree.map(lambda *each: sum(each), *losses)

    def _embed(self, side: str, found: Batch) -> jax.Array:
        angles = found["positions"][..., None] * jnp.geomspace(1, 1e-3, self.width // 2)
        if "tables" in found:  # equal ids of different tables are different tokens
            found = {**found, "tokens": found["tokens"] + (found["tables"] << 24)}
        vectors = [self.ids[f"{side}_{channel}"].embed(found[channel]) for channel in _LABELS if channel in found]
        return sum(vectors, jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1))


def _noised(latents: jax.Array, segment_ids: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each example at a random time between noise and itself, with that time, and the velocity that leads to it."""
    noise_key, time_key = jax.random.split(key)
    noise, times = jax.random.normal(noise_key, latents.shape), jax.random.uniform(time_key, segment_ids.shape)
    time = jnp.take_along_axis(times, segment_ids - 1, axis=1)[..., None]
    return jnp.concatenate([time * latents + (1 - time) * noise, time], axis=-1), latents - noise
