"""Draws references: another example of the same voice with which the pair fits, and a new one in each epoch."""

import logging
from typing import NamedTuple

import numpy as np

from jaxdata.errors import ConfigError
from jaxdata.jit import kernel
from jaxdata.plan import hashing
from jaxdata.plan.choices.chance import Chance
from jaxdata.plan.config import Reference
from jaxdata.plan.cursor import Shapes
from jaxdata.plan.filters import GROUP, check_names_records, is_among, names_records
from jaxdata.plan.neighbours import Sameness, joined_keys
from jaxdata.plan.pages import SMALL_SOURCE
from jaxdata.plan.selection import Members, Selection
from jaxdata.plan.sizes import Sizes
from jaxdata.rules import Rules
from jaxdata.store.format.records import ranges
from jaxdata.store.index.columns import look_up
from jaxdata.store.index.groups import begins_anew

_log = logging.getLogger("jaxdata")

Blocks = tuple[np.ndarray, np.ndarray]
"""Under block shuffle: where each example's block begins and ends among the pool's members."""


class Candidates(NamedTuple):
    """Records that can be references, in one list for each key. Each list is sorted by cost, so those that fit lead."""

    records: np.ndarray
    costs: np.ndarray
    keys: np.ndarray
    """The key of each list, ascending."""
    starts: np.ndarray
    """Where each list begins, and the last one ends."""
    directory: np.ndarray
    """By the top bits of a key, the first list that has them. Keys are hashes, so few lists share these bits."""

    @classmethod
    def of(cls, records: np.ndarray, keys: np.ndarray, costs: np.ndarray) -> "Candidates":
        order = np.flatnonzero(keys)
        if costs.any():
            order = order[np.argsort(costs[order].astype(np.min_scalar_type(costs.max())), kind="stable")]
        order = order[np.argsort(keys[order], kind="stable")]
        keys = keys[order]
        starts = np.flatnonzero(begins_anew(keys))
        bits = len(starts).bit_length() + 2
        counts = np.bincount((keys[starts] >> np.uint64(64 - bits)).view(np.int64), minlength=1 << bits)
        directory = np.minimum(np.cumsum(counts) - counts, len(starts) - 1)
        return cls(records[order], costs[order].astype(np.int32), keys[starts], np.append(starts, len(keys)), directory)

    def lists(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where the list of each key begins and ends. It is empty for a key that no record has."""
        at = self.directory.take((keys >> np.uint64(65 - len(self.directory).bit_length())).view(np.int64))
        behind = np.flatnonzero(self.keys.take(at) < keys)
        while len(behind := behind[at[behind] < len(self.keys) - 1]):
            at[behind] += 1
            behind = behind[self.keys[at[behind]] < keys[behind]]
        return self.starts.take(at), self.starts.take(at + (self.keys.take(at) == keys))


class DrawnReferences:
    """Chooses each example's reference among the candidates of its pool."""

    def __init__(self, config: Reference, sizes: Sizes, capacity: np.ndarray, chance: Chance, rules: Rules) -> None:
        self._sizes, self._layout, self._chance = sizes, sizes.layout, chance
        self._same = _sameness(config, sizes, rules)
        greatest = sizes.greatest()
        lengths = self._layout.lengths(greatest)
        self._sequences = np.flatnonzero((lengths[1] > lengths[0]) & (lengths[1] > capacity))
        """The main sequence and the sides in which a reference may not fit."""
        self._capacity = capacity[self._sequences]
        self._with_shortest = sizes.with_shortest_reference(greatest[:1])
        self._stays_in_block = not rules.has("references_leave_blocks")
        self._has_warned = False

    def candidates(self, members: Members, selection: Selection | None) -> Candidates:
        """The candidates of a pool. With a `selection`, a member that is alone in the pool finds some outside it."""
        records = members.all()
        keys = self._same.keys(records)
        if selection is not None:
            _, first, counts = np.unique(keys, return_index=True, return_counts=True)
            guests = self._guests(records[first[(counts == 1) & (keys[first] != 0)]], selection)
            records, keys = np.append(records, guests), np.append(keys, self._same.keys(guests))
        return Candidates.of(records, keys, self._costs(records))

    def draw(
        self,
        candidates: Candidates,
        records: np.ndarray,
        epochs: np.ndarray,
        sizes: np.ndarray,
        shapes: Shapes,
        in_blocks: tuple[Members, Blocks] | None,
    ) -> np.ndarray:
        """A record for each example, or -1. One from the example's own block is preferred, as that is read anyway."""
        keys = self._same.keys(records)
        if in_blocks is None:
            return self._choose(candidates, keys, records, epochs, sizes, shapes)
        members, (low, high) = in_blocks
        lows, an_example = np.unique(low, return_index=True)
        counts = high[an_example] - lows
        neighbours = members.records(ranges(lows, counts))
        own_keys = self._same.keys(neighbours)
        block_keys = joined_keys(own_keys, np.repeat(lows, counts)) * (own_keys != 0)
        in_block = Candidates.of(neighbours, block_keys, self._costs(neighbours))
        chosen = self._choose(in_block, joined_keys(keys, low), records, epochs, sizes, shapes)
        if not self._stays_in_block:
            alone = np.flatnonzero(chosen < 0)
            chosen[alone] = self._choose(candidates, keys[alone], records[alone], epochs[alone], sizes[alone], shapes)
        return chosen

    def _choose(
        self,
        candidates: Candidates,
        keys: np.ndarray,
        records: np.ndarray,
        epochs: np.ndarray,
        sizes: np.ndarray,
        shapes: Shapes,
    ) -> np.ndarray:
        """Picks a reference for each record. In bucket mode it tries two, and keeps the one that needs less padding."""
        listed = candidates.records
        if not len(listed):
            return np.full(len(records), -1)
        first, end = candidates.lists(keys)
        lists_itself = end > first
        if len(self._sequences):
            room = (self._capacity - self._lengths(self._sizes.with_shortest_reference(sizes))).min(axis=1)
            end = _end_of_those_that_fit(candidates.costs, first, end, room)
            lists_itself &= self._costs(records) <= room
        others = end - first - lists_itself
        phase = hashing.noise(self._chance.key("reference"), records) >> 1

        def candidate(attempt: np.ndarray) -> np.ndarray:
            chosen = look_up(listed, np.minimum(first + (phase + attempt) % np.maximum(others, 1), len(listed) - 1))
            # The list's last record, which no attempt reaches, stands in for the example itself.
            itself = np.flatnonzero(chosen == records)
            chosen[itself] = listed[end[itself] - 1]
            chosen[others < 1] = -1
            return chosen

        if len(shapes) < 2:
            return candidate(epochs)
        attempts = np.where(others >= 4, 2, 1)  # with fewer candidates, an epoch's two would overlap the next one's
        one, other = candidate(epochs * attempts), candidate((epochs + 1) * attempts - 1)
        return np.where(self._padding(sizes, other, shapes) < self._padding(sizes, one, shapes), other, one)

    def _padding(self, sizes: np.ndarray, references: np.ndarray, shapes: Shapes) -> np.ndarray:
        sizes = sizes.copy()
        self._sizes.add_references(sizes, references)
        lengths, ends = self._layout.length(sizes), np.array([length for _, length in shapes])
        return ends[np.searchsorted(ends, lengths)] - lengths

    def _lengths(self, sizes: np.ndarray) -> np.ndarray:
        return self._layout.lengths(sizes)[:, self._sequences]

    def _costs(self, records: np.ndarray) -> np.ndarray:
        """The positions that each record takes as a reference, beyond what the shortest possible one takes."""
        if not len(self._sequences):
            return np.zeros(len(records), np.int64)
        sizes = np.repeat(self._with_shortest, len(records), axis=0)
        self._sizes.add_references(sizes, records)
        costs = (self._lengths(sizes) - self._lengths(self._with_shortest)).max(axis=1)
        return np.clip(costs, 0, self._capacity.max())

    def _guests(self, alone: np.ndarray, selection: Selection) -> np.ndarray:
        """Searches a bounded number of other pages for candidates for these records, which have none in their pool."""
        same, snapshot = self._same, self._same.snapshot
        guests, pages = [alone[:0]], np.unique(alone // snapshot.page_size)
        seen, allowed = pages, len(pages) + max(SMALL_SOURCE // snapshot.page_size, 1)
        was_cut_short = False
        while len(pages):
            keys = same.keys(alone)
            found = np.setdiff1d(same.matching(pages, np.sort(keys)), alone)
            guests.append(found[selection.takes_part(found)])
            alone = alone[~is_among(keys, np.unique(same.keys(guests[-1])))]
            if not len(alone):
                break
            wanted = same.next_pages(alone, pages, seen, exact=False)
            # Where there are too many, each pool tries other ones.
            order = np.argsort(hashing.hashes(self._chance.key("guests"), alone[:1], wanted), kind="stable")
            pages = np.sort(wanted[order[: allowed - len(seen)]])
            seen, was_cut_short = np.append(seen, pages), was_cut_short or len(pages) < len(wanted)
        if was_cut_short and len(alone) and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "%s: %d examples of a pool have no candidate in it or near it, and go without a reference. Convert the "
                "corpus sorted by speaker, with the speaker as its group, or raise `shuffle.pool`.",
                snapshot,
                len(alone),
            )
        return np.concatenate(guests)


def _sameness(config: Reference, sizes: Sizes, rules: Rules) -> Sameness:
    snapshot = sizes.snapshot
    for name in config.same:
        check_names_records(snapshot, name, "reference.same")
    if config.same:
        return Sameness(snapshot, config.same)
    if not snapshot.has_groups:
        raise ConfigError(f"`reference: same_group` needs groups. Convert {snapshot} with `group: COLUMN`.")
    # A group can be a conversation or a book, in which several people speak.
    speaker = snapshot.fields.get("speaker") if rules.has("references_keep_speaker") else None
    return Sameness(snapshot, [GROUP], ["speaker"] if speaker and names_records(speaker) else [])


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
