"""Grain datasets whose iterators Orbax's v1 API saves in one file, which any number of hosts can load.

Grain's own iterators write a file per process, with the number of processes in its name.
"""

import functools
import json
from collections.abc import Awaitable, Callable
from typing import Any

import grain

_STATE_FILE = "state.json"


class CheckpointableIterator(grain.DatasetIterator):
    """An iterator whose state is equal on all hosts, so that one file holds it."""

    async def save(self, directory: Any) -> Awaitable[None]:
        from orbax.checkpoint import multihost

        text = json.dumps(self.get_state())

        async def write() -> None:
            folder = await directory.await_creation()
            if multihost.process_index() == 0:
                (folder / _STATE_FILE).write_text(text)

        return write()

    async def load(self, directory: Any) -> Awaitable[None]:
        if not (directory / _STATE_FILE).exists():
            return await super().load(directory)  # saved in Grain's way

        async def read() -> None:
            self.set_state(json.loads((directory / _STATE_FILE).read_text()))

        return read()


def _kept_checkpointable(transform: Callable[..., grain.IterDataset]) -> Any:
    @functools.wraps(transform)
    def transformed(self: grain.IterDataset, *args: Any, **kwargs: Any) -> grain.IterDataset:
        return _Transformed(transform(self, *args, **kwargs))

    return transformed


class CheckpointableDataset(grain.IterDataset):
    """A dataset whose iterators stay checkpointable through each transform that acts alike on every host.

    `filter` is not among them: the hosts' states then differ, and each needs its own file.
    """

    batch = _kept_checkpointable(grain.IterDataset.batch)
    map = _kept_checkpointable(grain.IterDataset.map)
    map_with_index = _kept_checkpointable(grain.IterDataset.map_with_index)
    mp_prefetch = _kept_checkpointable(grain.IterDataset.mp_prefetch)
    random_map = _kept_checkpointable(grain.IterDataset.random_map)
    seed = _kept_checkpointable(grain.IterDataset.seed)


class _Transformed(CheckpointableDataset):
    def __iter__(self) -> grain.DatasetIterator:
        return _TransformedIterator(self._parent.__iter__())


class _TransformedIterator(CheckpointableIterator):
    def __next__(self) -> Any:
        return next(self._parent)

    def get_state(self) -> dict[str, Any]:
        return self._parent.get_state()

    def set_state(self, state: dict[str, Any]) -> None:
        self._parent.set_state(state)
