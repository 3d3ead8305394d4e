"""Draws references: another example of the same group with which the pair fits, and a new one each epoch."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxdata.jit import kernel
from jaxdata.plan import hashing
from jaxdata.plan.cursor import Shapes
from jaxdata.plan.members import Members
from jaxdata.plan.sizes import Sizes
from jaxdata.store.format.records import ranges
from jaxdata.store.index import cache
from jaxdata.store.index.columns import look_up

Blocks = tuple[np.ndarray, np.ndarray]
"""Under block shuffle: where each example's block begins and ends among the source's members."""


class _Candidates(NamedTuple):
    """The candidates of example i are `records[first[i]:end[i]]`, by rising cost."""

    records: np.ndarray
    costs: np.ndarray
    first: np.ndarray
    end: np.ndarray


class GroupReferences:
    """A group's candidates are a list. Where a pair can be too long, it is sorted by cost, so those that fit lead."""

    def __init__(self, sizes: Sizes, members: Members, capacity: int, plan_version: int) -> None:
        self._sizes, self._members, self._capacity = sizes, members, capacity
        self._index = sizes.layout.snapshot.index
        self._length = sizes.layout.length
        self._can_be_too_long = bool(self._length(sizes.bounds(1))[1] > capacity)
        self._with_shortest = sizes.with_shortest_reference(sizes.bounds(1)[:1])
        self._no_group = self._index.columns["group.start"].count - 2
        self._stays_in_block = plan_version == 1

    def draw(
        self, records: np.ndarray, epochs: np.ndarray, sizes: np.ndarray, blocks: Blocks | None, shapes: Shapes
    ) -> np.ndarray:
        """A record for each example, or -1. One from the example's own block is preferred, as that is read anyway."""
        groups = look_up(self._index["group"], records)
        if blocks is None:
            return self._choose(self._in_groups(groups), records, epochs, sizes, shapes)
        chosen = self._choose(self._in_blocks(groups, *blocks), records, epochs, sizes, shapes)
        if not self._stays_in_block:
            alone = np.flatnonzero(chosen < 0)
            in_groups = self._in_groups(groups[alone])
            chosen[alone] = self._choose(in_groups, records[alone], epochs[alone], sizes[alone], shapes)
        return chosen

    def _choose(
        self, candidates: _Candidates, records: np.ndarray, epochs: np.ndarray, sizes: np.ndarray, shapes: Shapes
    ) -> np.ndarray:
        """With several `shapes`, an epoch has two turns, and takes the candidate that leaves less padding."""
        listed, costs, first, end = candidates
        if not len(listed):
            return np.full(len(records), -1)
        lists_itself = end > first
        if self._can_be_too_long:
            room = self._capacity - self._length(self._sizes.with_shortest_reference(sizes))
            end = _end_of_those_that_fit(costs, first, end, room)
            lists_itself &= self._costs(records) <= room
        others = end - first - lists_itself
        phase = hashing.noise(self._sizes.key("reference"), records) >> 1

        def candidate(turn: np.ndarray) -> np.ndarray:
            chosen = look_up(listed, np.minimum(first + (phase + turn) % np.maximum(others, 1), len(listed) - 1))
            # The list's last record, which no turn reaches, stands in for the example itself.
            itself = np.flatnonzero(chosen == records)
            chosen[itself] = listed[end[itself] - 1]
            chosen[others < 1] = -1
            return chosen

        if len(shapes) < 2:
            return candidate(epochs)
        turns = np.where(others >= 4, 2, 1)  # with fewer, an epoch's two would overlap the next one's
        one, other = candidate(epochs * turns), candidate((epochs + 1) * turns - 1)
        return np.where(self._padding(sizes, other, shapes) < self._padding(sizes, one, shapes), other, one)

    def _padding(self, sizes: np.ndarray, references: np.ndarray, shapes: Shapes) -> np.ndarray:
        sizes = sizes.copy()
        self._sizes.add_references(sizes, references)
        lengths, ends = self._length(sizes), np.array([length for _, length in shapes])
        return ends[np.searchsorted(ends, lengths)] - lengths

    def _costs(self, records: np.ndarray) -> np.ndarray:
        """The positions that each takes as a reference, beyond what the shortest possible one takes."""
        if not self._can_be_too_long:
            return np.zeros(len(records), np.int64)
        sizes = np.repeat(self._with_shortest, len(records), axis=0)
        self._sizes.add_references(sizes, records)
        return np.clip(self._length(sizes) - self._length(self._with_shortest), 0, self._capacity)

    def _in_groups(self, groups: np.ndarray) -> _Candidates:
        records, costs, starts = self._all_groups
        return _Candidates(records, costs, look_up(starts, groups), look_up(starts[1:], groups))

    @functools.cached_property
    def _all_groups(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The candidates of all groups, their costs, and where each group's begin."""
        members = self._members
        whole_split = members.size == self._sizes.layout.snapshot.manifest.splits[self._sizes.config.split].count
        if whole_split and not self._can_be_too_long:
            return self._index["group.members"], np.empty(0), self._index["group.start"]
        table = cache.kept(f"references-{members.identity}", 2 * members.size, members.dtype, self._sort_by_group)
        records, costs, starts = np.split(table, [members.size, 2 * members.size])
        return records, costs, starts

    def _sort_by_group(self) -> Iterator[np.ndarray]:
        members, group_of = self._members, self._index["group"]
        counts = np.zeros(self._no_group + 2, np.int64)
        for chunk in members.chunks():
            np.add.at(counts, look_up(group_of, chunk) + 1, 1)
        starts = np.cumsum(counts)
        records, costs = np.empty((2, members.size), members.dtype)
        free = starts.copy()
        for chunk in members.chunks():
            _deal(look_up(group_of, chunk), chunk, self._costs(chunk), free, records, costs)
        starts[-1] = starts[-2]  # examples without a group are no candidates for each other
        if self._can_be_too_long:
            _sort_by_cost(starts, records, costs)
        yield from (records, costs, starts)

    def _in_blocks(self, groups: np.ndarray, low: np.ndarray, high: np.ndarray) -> _Candidates:
        lows, an_example, block = np.unique(low, return_index=True, return_inverse=True)
        counts = high[an_example] - lows
        records = self._members.records(ranges(lows, counts))
        # One key stands for a group within a block.
        keys_per_block = self._no_group + 1
        keys = np.repeat(np.arange(len(lows)), counts) * keys_per_block + look_up(self._index["group"], records)
        costs = self._costs(records)
        order = np.lexsort((costs, keys))
        keys, wanted = keys[order], block * keys_per_block + groups
        first = np.searchsorted(keys, wanted)
        end = np.where(groups == self._no_group, first, np.searchsorted(keys, wanted, "right"))
        return _Candidates(records[order], costs[order], first, end)


@kernel
def _end_of_those_that_fit(costs: np.ndarray, first: np.ndarray, end: np.ndarray, room: np.ndarray) -> np.ndarray:
    out = end.copy()
    for i in range(len(first)):
        if end[i] > first[i] and costs[end[i] - 1] > room[i]:
            low, high = first[i], end[i] - 1
            while low < high:
                middle = (low + high) // 2
                if costs[middle] > room[i]:
                    high = middle
                else:
                    low = middle + 1
            out[i] = low
    return out


@kernel
def _deal(
    groups: np.ndarray,
    new_records: np.ndarray,
    new_costs: np.ndarray,
    free: np.ndarray,
    records: np.ndarray,
    costs: np.ndarray,
) -> None:
    """Puts each new record and its cost at the next free place of its group."""
    for i, group in enumerate(groups):
        records[free[group]] = new_records[i]
        costs[free[group]] = new_costs[i]
        free[group] += 1


def _sort_by_cost(starts: np.ndarray, records: np.ndarray, costs: np.ndarray) -> None:
    """Stably, within each group. Groups go some million records at a time."""
    edges = np.unique(np.append(np.searchsorted(starts, np.arange(0, starts[-1], 1 << 20)), len(starts) - 1))
    for first_group, end_group in itertools.pairwise(edges.tolist()):
        some = slice(starts[first_group], starts[end_group])
        groups = np.repeat(np.arange(end_group - first_group), np.diff(starts[first_group : end_group + 1]))
        order = np.argsort(groups << 32 | costs[some].astype(np.int64), kind="stable")
        records[some], costs[some] = records[some][order], costs[some][order]
