"""A pipeline's examples as a map-style dataset, for those who keep their own sampler."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from jaxdata.errors import ConfigError
from jaxdata.pipeline.examples import ExampleReader
from jaxdata.pipeline.pipeline import Pipeline
from jaxdata.torch.tensors import as_tensor
from jaxdata.torch.wrappers import SharedIntegers


class Examples(Dataset):
    """A pipeline's examples as a map-style dataset. `examples[i]` is a dict of the layout's tensors, unpadded.

    ```python
    examples = Examples(pipeline)
    batches = DataLoader(examples, batch_size=8, shuffle=True, collate_fn=examples.collate)
    ```

    Sources follow each other, in stored order. Splits, filters, references, crops, dropout and `batch.length` are the
    pipeline's. Its `shuffle`, `epochs`, `batch.mode` and `batch.rows` give way to the sampler, and a config with
    weights or `mode: stream` is refused.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._reader = pipeline, ExampleReader(pipeline, np.int64)
        self._padding = {name: as_tensor(value) for name, value in self._reader.padding().items()}
        self._epoch = SharedIntegers(1)

    def __reduce__(self) -> tuple[Any, ...]:
        return Examples, (self._pipeline,), {"_epoch": self._epoch}

    def __len__(self) -> int:
        return len(self._reader)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, torch.Tensor]]:
        """One batched read. DataLoader calls it."""
        numbers = np.array([operator.index(index) for index in indices], np.int64)
        outside = numbers[(numbers < -len(self)) | (numbers >= len(self))]
        if len(outside):
            raise IndexError(f"Index {outside[0]} is out of range for {len(self)} examples.")
        if not len(numbers):
            return []
        examples = self._reader.read(numbers % len(self), int(self._epoch.values[0]))
        return [{name: as_tensor(array) for name, array in example.items()} for example in examples]

    def set_epoch(self, epoch: int) -> None:
        """References, crops and dropout are drawn anew for each epoch. Workers see the change, persistent ones too."""
        if epoch < 0:
            raise ConfigError(f"Expected epoch >= 0, found {epoch}.")
        self._epoch.values[0] = epoch

    def lengths(self) -> np.ndarray:
        """Each example's positions in this epoch. Reads no record."""
        return self._reader.lengths(int(self._epoch.values[0]))

    def collate(self, examples: Sequence[Mapping[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        """A row for each example, padded on the right to the longest, as in `mode: pad`."""
        sequence = next(iter(self._padding))
        batch, lengths = {}, np.array([len(example[sequence]) for example in examples])
        filled = torch.from_numpy(np.flatnonzero(np.arange(lengths.max()) < lengths[:, None]))
        for name, first in examples[0].items():
            tensors = [example[name] for example in examples]
            if name in self._padding:
                batch[name] = first.new_empty((len(tensors), lengths.max(), *first.shape[1:]))
                batch[name][:] = self._padding[name]
                batch[name].flatten(0, 1).index_copy_(0, filled, torch.cat(tensors))
            else:
                batch[name] = torch.stack(tensors)
        return batch
