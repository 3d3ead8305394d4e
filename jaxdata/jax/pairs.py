"""The log-probabilities of preference pairs, from which DPO and its relatives make their loss."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jaxdata.pairs import Half, PairLogProbs, halves, pairs_in_a_row
from jaxdata.pipeline.description import BatchDescription


def pair_log_probs(
    description: BatchDescription,
    batch: Mapping[str, jax.Array],
    logits: jax.Array,
    rejected_logits: jax.Array,
    labels: str | None = None,
) -> PairLogProbs:
    """Sums the log-probabilities of each pair's two halves, packed or not. It works under `jax.jit`.

    ```python
    own = pair_log_probs(pipeline.description, batch, logits, rejected_logits)
    margins = (own.chosen - reference.chosen) - (own.rejected - reference.rejected)
    dpo_loss = -jax.nn.log_sigmoid(0.1 * margins).mean(where=own.present)
    ```

    The logits are the model's as they come, in the shape of the labels with one more axis. They are shifted here if
    the layout's labels are not. Where a layout has several arrays of labels, call this for each, with its name.
    """
    pairs = pairs_in_a_row(description, batch)
    both = [_sums(half, pairs) for half in halves(description, batch, logits, rejected_logits, labels)]
    (chosen, has_chosen), (rejected, has_rejected) = both
    return PairLogProbs(chosen, rejected, has_chosen | has_rejected)


def _sums(half: Half, pairs: int) -> tuple[jax.Array, jax.Array]:
    """For each segment, its log-probability and whether it has a label."""
    logits, labels = half.logits.astype(jnp.float32), half.labels
    # Comparing in place of gathering needs no layout of the result under any sharding, and fuses into one pass.
    picked = jnp.where(labels[..., None] == jnp.arange(logits.shape[-1]), logits, 0).sum(-1)
    within_position = tuple(range(2, labels.ndim))
    log_probs = jnp.where(labels >= 0, picked - jax.nn.logsumexp(logits, -1), 0).sum(within_position)
    terms = jnp.stack([log_probs, (labels >= 0).any(within_position)], -1)
    places = jnp.zeros_like(log_probs, int) if half.segment_ids is None else half.segment_ids - 1
    sums = jax.vmap(functools.partial(jax.ops.segment_sum, num_segments=pairs))(terms, places)
    return sums[..., 0], sums[..., 1] > 0
