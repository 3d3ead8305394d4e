"""The trials' models and kernels in torch, on the first GPU or else the CPU."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

from jaxdata.checkup.workload import TrialSize
from jaxdata.pipeline.pipeline import Pipeline
from jaxdata.torch import Loader, attention_mask, cumulative_lengths

_HEADS = 4
_CLASSES = 1024
"""Tokens are folded onto so many, which keeps the output layer smaller than the transformer."""


class WithTorch:
    name = "torch"

    def __init__(self) -> None:
        self.accelerated = torch.cuda.is_available()
        self.device = torch.cuda.get_device_name() if self.accelerated else "cpu"
        self.torch_device = torch.device("cuda" if self.accelerated else "cpu")

    def batches(self, pipeline: Pipeline) -> Iterable[dict[str, Any]]:
        return Loader(pipeline, device=self.torch_device, rank=0, world_size=1)

    def to_numpy(self, array: torch.Tensor) -> np.ndarray:
        return array.cpu().numpy()

    def training_step(self, pipeline: Pipeline, size: TrialSize) -> Callable[[dict[str, Any]], float]:
        layer = nn.TransformerEncoderLayer(size.width, _HEADS, 4 * size.width, dropout=0.0, batch_first=True)
        embed, predict = nn.Embedding(_CLASSES, size.width), nn.Linear(size.width, _CLASSES)
        layers = nn.TransformerEncoder(layer, size.layers, enable_nested_tensor=False)
        optimizer = torch.optim.AdamW(nn.ModuleList([embed, layers, predict]).to(self.torch_device).parameters())

        def train(batch: dict[str, Any]) -> float:
            forbidden = ~attention_mask(batch["segment_ids"])[:, 0].repeat_interleave(_HEADS, 0)
            logits = predict(layers(embed(batch["inputs"] % _CLASSES), forbidden, is_causal=False))
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten() % _CLASSES)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss.item()

        return train

    def attention(self, rows: int, length: int) -> Callable[[np.ndarray], None]:
        heads, head_dim, dtype = (32, 128, torch.bfloat16) if self.accelerated else (1, 32, torch.float32)
        states = torch.randn(1, heads, rows * length, head_dim, dtype=dtype, device=self.torch_device)

        def attend(segment_ids: np.ndarray) -> None:
            borders, _ = cumulative_lengths(torch.from_numpy(segment_ids))
            for document in states.split(borders.diff().tolist(), dim=2):
                nn.functional.scaled_dot_product_attention(document, document, document, is_causal=True)
            if self.accelerated:
                torch.cuda.synchronize()

        return attend
