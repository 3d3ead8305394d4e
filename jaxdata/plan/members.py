"""A set of a dataset's records, numbered from 0 in stored order."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxdata.store.format.manifest import digest
from jaxdata.store.index import cache
from jaxdata.store.index.columns import look_up

_AT_ONCE = 1 << 18


class Members(NamedTuple):
    ascending: np.ndarray | None
    """The records. None stands for all from 0 to `size`."""
    size: int
    dtype: np.dtype
    """The narrowest that holds any record of the dataset."""
    identity: str
    """Equal for equal sets, under equal layouts. It names what is cached about them."""

    def records(self, places: np.ndarray) -> np.ndarray:
        return places if self.ascending is None else look_up(self.ascending, places)

    def places(self, records: np.ndarray) -> np.ndarray:
        """The inverse of `records`, with -1 for a record that is no member."""
        if self.ascending is None:
            return np.where(records < self.size, records, -1)
        if not self.size:
            return np.full(len(records), -1)
        wanted = np.maximum(records, 0).astype(self.dtype)
        places = np.minimum(np.searchsorted(self.ascending, wanted), self.size - 1)
        return np.where(look_up(self.ascending, places) == records, places, -1)

    def chunks(self) -> Iterator[np.ndarray]:
        """All the records, a bounded number at a time."""
        for first in range(0, self.size, _AT_ONCE):
            yield self.records(np.arange(first, min(first + _AT_ONCE, self.size)))

    def narrowed(self, rule: object, choose: Callable[[], Iterator[np.ndarray]]) -> "Members":
        """The members that `choose` gives in chunks. `rule` is JSON that says which those are."""
        identity = digest([self.identity, rule])
        chosen = cache.kept(f"subset-{identity}", self.size, self.dtype, choose)
        return Members(chosen, len(chosen), self.dtype, identity)
