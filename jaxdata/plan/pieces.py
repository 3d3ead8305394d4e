"""`too_long: split`: a record that exceeds a row becomes several examples, which are shuffled like any others."""

from collections.abc import Iterator

import numpy as np

from jaxdata.plan.examples import Picks
from jaxdata.plan.members import Members
from jaxdata.plan.sizes import Sizes
from jaxdata.store.index import cache


class Pieces:
    """Numbers the pieces of all members, in stored order."""

    def __init__(self, sizes: Sizes, members: Members, length: int) -> None:
        def running_totals() -> Iterator[np.ndarray]:
            totals = np.zeros(1, np.int64)
            yield totals
            for records in members.chunks():
                totals = totals[-1] + np.cumsum(sizes.piece_counts(sizes.own(records), length))
                yield totals

        self._members = members
        self._firsts = cache.kept(f"pieces-{members.identity}-{length}", members.size, np.int64, running_totals)
        self.count = int(self._firsts[-1])

    def pick(self, places: np.ndarray) -> Picks:
        owners = np.searchsorted(self._firsts, places, side="right") - 1
        return Picks(self._members.records(owners), places - self._firsts[owners])
