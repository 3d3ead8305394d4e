"""A pipeline's examples one by one, for callers that choose the order themselves."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdata.errors import ConfigError
from jaxdata.pipeline.batcher import Batch, Batcher
from jaxdata.pipeline.batchers import batcher_of
from jaxdata.pipeline.buffers import Buffers
from jaxdata.plan.examples import PlannedExamples, concatenate
from jaxdata.plan.source import BoundSource

if TYPE_CHECKING:
    from jaxdata.pipeline.pipeline import Pipeline

_AT_ONCE = 1 << 16
_PADDED_BYTES = 4 << 20


class ExampleReader:
    """Numbers the examples of all sources in stored order, and lays out any of them as an epoch would.

    ```python
    reader = ExampleReader(pipeline)
    first, last = reader.read(np.array([0, len(reader) - 1]), epoch=0)
    ```
    """

    def __init__(self, pipeline: "Pipeline", integers: Any = np.int32) -> None:
        config, self._sources = pipeline.config, pipeline.run.planner.sources
        if config.mixed or pipeline.run.planner.mode.cuts_examples:
            raise ConfigError(
                "A sampler takes the place of weights and of `mode: stream`, and this config has one of them. Remove "
                "it, or use jaxdata.torch.Loader."
            )
        planner = pipeline.run.planner.padded()
        self._batcher = Batcher(
            planner, pipeline.statistics, integers, pipeline.run.sources.transform, pipeline.run.sounds
        )
        self._buffers = Buffers()
        self._first_numbers = np.cumsum([0, *(source.count if source else 0 for source in self._sources)])
        prepare_for_fork(pipeline, integers)

    def __len__(self) -> int:
        return int(self._first_numbers[-1])

    def read(self, numbers: np.ndarray, epoch: int) -> list[Batch]:
        """Each example's arrays, without a row axis and without padding. They come from one batched read."""
        planned = self._plan(numbers, epoch)
        loaded = self._batcher.load_examples(planned, np.ones(len(numbers), np.int64))
        lengths, sequences = planned.lengths[:, 0].tolist(), self._batcher.description.sequences
        # One pass for many rows, as far as padding them to the longest takes little memory.
        step = max(_PADDED_BYTES // (self._batcher.row_bytes(max(lengths, default=1)) or 1), 1)
        examples = []
        for first in range(0, len(lengths), step):
            some = lengths[first : first + step]
            batch = self._batcher.render(loaded, first, len(some), max(some), self._buffers).items()
            examples += [
                {name: (array[row, :length] if name in sequences else array[row, ...]).copy() for name, array in batch}
                for row, length in enumerate(some)
            ]
        return examples

    def lengths(self, epoch: int) -> np.ndarray:
        """Each example's positions. Reads no record."""
        pieces = (np.arange(first, min(first + _AT_ONCE, len(self))) for first in range(0, len(self), _AT_ONCE))
        return np.concatenate([self._plan(numbers, epoch).lengths[:, 0] for numbers in pieces])

    def padding(self) -> Batch:
        """What one position of padding holds, in each array that runs along the row."""
        blank = self._batcher.render(self._batcher.blank(1), 0, 1, 1)
        return {name: blank[name][0, 0, ...].copy() for name in self._batcher.description.sequences}

    def _plan(self, numbers: np.ndarray, epoch: int) -> PlannedExamples:
        sources = np.searchsorted(self._first_numbers, numbers, side="right") - 1
        by_source = []
        for source in np.unique(sources).tolist():
            own = numbers[sources == source] - self._first_numbers[source]
            by_source.append(_planned(self._sources[source], own, epoch))
        as_asked = np.argsort(np.argsort(sources, kind="stable"))
        return concatenate(by_source).take(as_asked)


def prepare_for_fork(pipeline: "Pipeline", integers: Any) -> None:
    """Loads the index columns that batches need of a dataset of format 1 or 2. Reads no record.

    They are read with TensorStore, which cannot run in a forked worker. A worker reads later formats itself.
    """
    first = np.zeros(1, np.int64)
    for source in filter(None, pipeline.run.planner.sources):
        if source.snapshot.manifest.format_version < 3 and source.count:
            batcher_of(pipeline.run, integers).load_examples(_planned(source, first, 0).take(slice(0)), first[:0])
            if pipeline.run.sources.transform is not None:
                source.snapshot.ids(first)


def _planned(source: BoundSource | None, places: np.ndarray, epoch: int) -> PlannedExamples:
    """The examples at these places in stored order, as this epoch has them."""
    assert source is not None, "a source that is gone has no places"
    pool = source.pool(None)
    return pool.plan(pool.pick(places), np.full(len(places), epoch), ())
