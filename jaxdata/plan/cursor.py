"""Where a run stands. A cursor names a window, which is planned again from it alone.

A window is the stretch of a run that is planned in one go. A run is a grid with a line of *cells* for each step. A cell
is a batch row, except in bucket mode, where the number of rows varies and a step is a single cell.
"""

from typing import NamedTuple

Shapes = tuple[tuple[int, int], ...]
"""(rows, length) of each batch shape, by rising length."""
CREDIT = 1 << 16
"""What a mixture credits a stream with for one example or position."""
NEVER = 2**62
"""A step, an epoch or a pool that no run reaches."""


class Place(NamedTuple):
    """Where a stream of epochs stands."""

    epoch: int = 0
    position: int = 0
    """The next place in the order of the pool."""
    skip: int = 0
    """In stream mode: the tokens of the example at `position` that earlier windows took."""
    credit: int = 0
    """What the mixture owes the stream, in units of `CREDIT`."""
    pool: int = 0
    carried: int = 0
    """How many examples that an earlier phase drew and did not deliver still come first. The plan passes it on."""


class Tally(NamedTuple):
    """The totals of what a source has given."""

    examples: int = 0
    positions: int = 0
    frames: int = 0
    without_reference: int = 0


class WindowStart(NamedTuple):
    """All that is needed to plan a window."""

    number: int
    first_cell: int
    """The number of the window's first cell in the run. After a change of `batch.rows`, earlier steps count with the
    new size."""
    places: tuple[Place, ...]
    """Where each stream stands."""
    tallies: tuple[Tally, ...]
    """What each source has given before this window."""


class Cursor(NamedTuple):
    """The next step to be delivered, and the start of the window in which that step begins."""

    step: int
    window: WindowStart
