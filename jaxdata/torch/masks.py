"""What torch's attention kernels need to keep the examples of a packed row apart."""

from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


def attention_mask(segment_ids: torch.Tensor, causal: bool = True) -> torch.Tensor:
    """Bool `[rows, 1, length, length]`, as `scaled_dot_product_attention` takes it: true where a query may attend.

    ```python
    scaled_dot_product_attention(query, key, value, attention_mask(batch["segment_ids"]))
    ```

    Padding attends to padding alone, so every query has a key and no softmax gives NaN.
    """
    mask = segment_ids[..., None, :, None] == segment_ids[..., None, None, :]
    return mask.tril_() if causal else mask


def block_mask(segment_ids: torch.Tensor, causal: bool = True, block: int = 128) -> "BlockMask":
    """The same mask for FlexAttention, which skips the blocks that hold no pair of one example.

    It is worked out from each block's first and last segment, so nothing of size `[length, length]` is built.

    ```python
    flex_attention(query, key, value, block_mask=block_mask(batch["segment_ids"]))
    ```
    """
    from torch.nn.attention.flex_attention import BlockMask

    length = segment_ids.shape[1]
    # Numbered anew so that they never fall, with padding as a segment. The last block is filled up with one more.
    segments = _segment_starts(segment_ids).cumsum(1)
    segments = torch.nn.functional.pad(segments, (0, -length % block), value=length + 1)
    first, last = segments[:, ::block], segments[:, block - 1 :: block]
    last_in_row = torch.minimum(last, segments[:, length - 1 : length])

    # These are [rows, query blocks, key blocks].
    touching = (first[:, :, None] <= last_in_row[:, None, :]) & (first[:, None, :] <= last_in_row[:, :, None])
    within_one_segment = (first[:, :, None] == last[:, None, :]) & (first[:, None, :] == last[:, :, None])
    if causal:
        touching, within_one_segment = touching.tril(), within_one_segment.tril(-1)

    def may_attend(row: Any, head: Any, query: Any, key: Any) -> torch.Tensor:
        same = segments[row, query] == segments[row, key]
        return same & (key <= query) if causal else same

    return BlockMask.from_kv_blocks(
        *_listed(touching & ~within_one_segment),
        *_listed(within_one_segment),
        BLOCK_SIZE=block,
        mask_mod=may_attend,
        seq_lengths=(length, length),
    )


def cumulative_lengths(segment_ids: torch.Tensor) -> tuple[torch.Tensor, int]:
    """For variable-length attention over the rows laid end to end: int32 borders from 0 on, and the longest stretch.

    Each row's padding counts as one more sequence, so `[rows, length, ...]` only needs flattening.

    ```python
    borders, longest = cumulative_lengths(batch["segment_ids"])
    flat = [each.flatten(0, 1) for each in (query, key, value)]  # [rows * length, heads, head_dim]
    attended = varlen_attn(*flat, borders, borders, longest, longest, window_size=(-1, 0))  # causal
    ```
    """
    starts = _segment_starts(segment_ids).flatten().nonzero().flatten()
    borders = torch.nn.functional.pad(starts, (0, 1), value=segment_ids.numel()).int()
    return borders, int(borders.diff().max())


def _segment_starts(segment_ids: torch.Tensor) -> torch.Tensor:
    """True at each row's first position, and wherever the segment changes."""
    return torch.nn.functional.pad(segment_ids.diff() != 0, (1, 0), value=True)


def _listed(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """FlexAttention's form, with one head for all: per query block, how many key blocks, and their numbers first."""
    blocks = blocks[:, None].int()
    return blocks.sum(-1).int(), blocks.argsort(dim=-1, descending=True, stable=True).int()
