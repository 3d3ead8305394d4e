"""Made-up documents, and pipelines over them at a size that suits the device."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jaxdata.pipeline.pipeline import Pipeline

VOCABULARY = 32_000
RANKS = 8
"""The ranks whose work one device does in turn, to find the slowest."""


@dataclasses.dataclass(frozen=True)
class TrialSize:
    """The batch and the model of a training step, the steps that are timed, and the batch whose attention is."""

    rows: int
    length: int
    width: int
    layers: int
    steps: int
    long_rows: int
    long_length: int


ON_ACCELERATOR = TrialSize(rows=32, length=1024, width=512, layers=6, steps=100, long_rows=64, long_length=8192)
ON_CPU = TrialSize(rows=8, length=256, width=64, layers=1, steps=20, long_rows=16, long_length=2048)


class Workload:
    """Converts made-up documents into `folder`, and gives pipelines over them. `convert` is `converters.convert`."""

    def __init__(self, folder: Path, size: TrialSize, convert: Callable[[dict[str, Any]], Any]) -> None:
        self.size, self._path = size, str(folder)
        random = np.random.RandomState(0)
        lengths = random.lognormal(np.log(size.long_length / 12), 1.2, 4000).astype(int).clip(2, size.long_length - 1)
        documents = ({"text": random.randint(1, VOCABULARY, length)} for length in lengths)
        convert({"source": documents, "output": self._path, "fields": {"text": "tokens"}})

    def training(self) -> Pipeline:
        return self._pipeline({"mode": "stream", "rows": self.size.rows, "length": self.size.length})

    def long_rows(self, balanced: bool = False) -> Pipeline:
        """A pipeline of packed batches that are large enough for their buffers to be reused."""
        batch = {"mode": "pack", "rows": self.size.long_rows, "length": self.size.long_length}
        return self._pipeline(batch | ({"balance": "attention"} if balanced else {}))

    def _pipeline(self, batch: dict[str, Any]) -> Pipeline:
        config = {"sources": [self._path], "layout": {"name": "text", "eos": 0}, "batch": batch, "epochs": None}
        return Pipeline.from_config(config)
