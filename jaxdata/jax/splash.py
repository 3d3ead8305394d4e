"""Splash attention over packed rows. It never builds a `[length, length]` mask, so it suits long rows on a TPU."""

import jax
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from jaxdata.errors import ConfigError

_LANES = 128


def splash_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segment_ids: jax.Array,
    *,
    causal: bool = True,
    block: int = 512,
    interpret: bool = False,
) -> jax.Array:
    """As `jax.nn.dot_product_attention` with `attention_mask(segment_ids)`, for `[rows, length, heads, head_dim]`.

    `key` and `value` may have fewer heads than `query`. `interpret` runs the kernel without a TPU, slowly. On several
    devices, call it inside `jax.shard_map` over the rows, with `check_vma=False` as every Pallas kernel of JAX needs:

    ```python
    rows = jax.P("data")
    attend = jax.shard_map(splash_attention, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
    attended = attend(query, key, value, batch["segment_ids"])
    ```
    """
    _, length, heads, head_dim = query.shape
    block = min(block, length)
    if length % block or block % _LANES:
        raise ConfigError(
            f"Splash attention needs a row length that is a multiple of `block`, which is a multiple of {_LANES}. "
            f"Found {length} and {block}: change `batch.length` or `block`."
        )
    mask = splash.CausalMask((length, length)) if causal else splash.FullMask((length, length))
    sizes = splash.BlockSizes(
        block_q=block, block_kv=block, block_q_dkv=block, block_kv_dkv=block, block_q_dq=block, block_kv_dq=block
    )
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads), block_sizes=sizes, interpret=interpret
    )

    def attend_in_row(query: jax.Array, key: jax.Array, value: jax.Array, segments: jax.Array) -> jax.Array:
        heads_first = [each.swapaxes(0, 1) for each in (query, key, value)]
        return kernel(*heads_first, splash.SegmentIds(segments, segments)).swapaxes(0, 1)

    scaled_query = query * head_dim**-0.5  # the kernel does not scale
    return jax.vmap(attend_in_row)(scaled_query, key, value, segment_ids)
