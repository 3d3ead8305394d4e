"""Conversations: the earlier turns that an example sees, and the excerpts into which whole conversations are cut."""

from typing import NamedTuple

import numpy as np

from jaxdata.errors import ConfigError
from jaxdata.fields import NumberField
from jaxdata.jit import kernel
from jaxdata.plan.config import Context
from jaxdata.plan.examples import BareExamples, EarlierTurns
from jaxdata.plan.filters import check_names_records, is_group, name_keys, present
from jaxdata.plan.neighbours import Sameness
from jaxdata.plan.selection import Members
from jaxdata.plan.sizes import Sizes
from jaxdata.store.format.records import ranges
from jaxdata.store.index.groups import begins_anew


def check_context(config: Context, sizes: Sizes) -> None:
    snapshot = sizes.snapshot
    if not sizes.layout.has_turns:
        raise ConfigError("`context` needs a layout with a `repeat` part, such as `csm`.")
    check_names_records(snapshot, config.by, "context.by")
    if config.order and not isinstance(field := snapshot.field(config.order), NumberField):
        raise ConfigError(
            f"context.order: expected a number field, and {config.order!r} of {snapshot} is {field.kind}."
        )


def whole_conversations(records: np.ndarray, same: Sameness) -> np.ndarray:
    """These records, and all others of their conversations, in whichever pages they lie."""
    keys = np.setdiff1d(same.keys(records), np.zeros(1, np.uint64))
    found = [records]
    seen = pages = np.unique(records // same.snapshot.page_size)
    while len(pages):
        found.append(same.matching(pages, keys))
        pages = same.next_pages(records, pages, seen, exact=True)
        seen = np.append(seen, pages)
    return np.unique(np.concatenate(found))


def with_first_turns(records: np.ndarray, same: Sameness, split: str) -> tuple[np.ndarray, np.ndarray]:
    """A split's turns in the conversations of these records, and for each, the turn of its own that is stored first."""
    turns = whole_conversations(records, same)
    turns = turns[same.snapshot.in_split(turns, split)]
    keys = same.keys(turns)
    _, firsts, conversations = np.unique(keys, return_index=True, return_inverse=True)
    return turns, np.where(keys == 0, turns, turns[firsts][conversations])


class Conversations:
    """Lists some turns conversation by conversation, each in its order. A turn's place in that list is its rank."""

    def __init__(self, config: Context, sizes: Sizes, turns: Members, capacity: np.ndarray) -> None:
        self._config, self._sizes, self._turns, self._capacity = config, sizes, turns, capacity
        records = turns.all()
        conversations, times, known = self._conversations_and_times(records)
        order = np.lexsort((times, conversations, ~known))
        self._records, conversations, times = records[order], conversations[order], times[order]
        self._ranks, ranks = np.argsort(order), np.arange(len(records))
        # A turn without a conversation or a time stands alone. Turns of one time do not precede each other.
        begins_conversation = begins_anew(conversations) | ~known[order]
        self._first_of_conversation = np.maximum.accumulate(ranks * begins_conversation)
        self._first_of_moment = np.maximum.accumulate(ranks * (begins_conversation | begins_anew(times)))
        self._positions_before = _positions_before(sizes, self._records)

    def earlier_turns(self, records: np.ndarray, lengths: np.ndarray) -> EarlierTurns:
        """For examples of these `[examples, 1 + sides]` lengths, the latest earlier turns that fit the row too."""
        ranks = self._ranks[self._turns.places(records)]
        first, end = self._first_of_conversation[ranks], self._first_of_moment[ranks]
        for before, room in zip(self._positions_before, (self._capacity - lengths).T, strict=True):
            first = np.clip(np.searchsorted(before, before[end] - room), first, end)
        if self._config.turns is not None:
            first = np.maximum(first, end - self._config.turns)
        return EarlierTurns(end - first, self._records[ranges(first, end - first)])

    def excerpts(self) -> "Excerpts":
        """Cuts all these conversations into excerpts that fit a row."""
        return cut_excerpts(self._records, self._first_of_conversation, self._sizes, self._capacity, self._config)

    def _conversations_and_times(self, records: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each record's conversation and time, and whether it has both."""
        snapshot, by, order = self._sizes.snapshot, self._config.by, self._config.order
        is_number = isinstance(snapshot.fields.get(by), NumberField)
        conversations = snapshot.column(by, "value")[records] if is_number else name_keys(snapshot, by, records)
        known = conversations != 0 if is_group(snapshot, by) else present(snapshot, by, records)
        if order is None:
            return conversations, records, known
        return conversations, snapshot.column(order, "value")[records], known & present(snapshot, order, records)


class Excerpts(NamedTuple):
    """Numbers some stretches of a list of turns."""

    records: np.ndarray
    firsts: np.ndarray
    lasts: np.ndarray

    def __len__(self) -> int:
        return len(self.firsts)

    def pick(self, places: np.ndarray) -> BareExamples:
        first, last = self.firsts[places], self.lasts[places]
        return BareExamples(
            self.records[last], turns=EarlierTurns(last - first, self.records[ranges(first, last - first)])
        )


def cut_excerpts(
    records: np.ndarray, first_of_conversation: np.ndarray, sizes: Sizes, capacity: np.ndarray, config: Context
) -> Excerpts:
    """Cuts a list of turns into excerpts that fit a row. Each turn is in one."""
    before = _positions_before(sizes, records)
    room = np.ascontiguousarray((capacity - sizes.layout.lengths(sizes.own(records))).T)
    begins = _begins_excerpt(first_of_conversation, before, room, config.turns or len(records))
    return Excerpts(records, np.flatnonzero(begins), np.flatnonzero(np.roll(begins, -1)))


def _positions_before(sizes: Sizes, records: np.ndarray) -> np.ndarray:
    """`[1 + sides, turns + 1]`: the positions that all the turns before each one take at most as context."""
    lengths = sizes.layout.all_turn_lengths(sizes.own(records))
    return np.ascontiguousarray(np.pad(np.cumsum(lengths, axis=0), ((1, 0), (0, 0))).T)


@kernel
def _begins_excerpt(first_of_conversation: np.ndarray, before: np.ndarray, room: np.ndarray, turns: int) -> np.ndarray:
    """An excerpt takes the turns of its conversation for as long as they fit."""
    begins = np.zeros(len(first_of_conversation), np.bool_)
    first = 0
    for rank in range(len(begins)):
        begins[rank] = first_of_conversation[rank] == rank or rank - first >= turns
        for sequence in range(len(before)):
            begins[rank] |= before[sequence, rank] - before[sequence, first] > room[sequence, rank]
        if begins[rank]:
            first = rank
    return begins
