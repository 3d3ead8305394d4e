"""The attention mask that keeps the examples of a packed row apart."""

import torch


def attention_mask(segment_ids: torch.Tensor, causal: bool = True) -> torch.Tensor:
    """Bool `[rows, 1, length, length]`, as `scaled_dot_product_attention` takes it: true where a query may attend.

    Padding attends to padding alone, so every query has a key and no softmax gives NaN.
    """
    mask = segment_ids[..., None, :, None] == segment_ids[..., None, None, :]
    return mask.tril_() if causal else mask
