"""The attention mask that keeps the examples of a packed row apart."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def attention_mask(segment_ids: ArrayLike, causal: bool = True) -> jax.Array:
    """Bool `[rows, 1, length, length]`: true where a query (third axis) may attend to a key (fourth).

    ```python
    jax.nn.dot_product_attention(query, key, value, mask=attention_mask(batch["segment_ids"]))
    ```

    Padding attends to padding alone, so every query has a key and no softmax gives NaN.
    """
    segments = jnp.asarray(segment_ids)
    mask = segments[..., None, :, None] == segments[..., None, None, :]
    return jnp.tril(mask) if causal else mask
