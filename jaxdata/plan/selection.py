"""Which records of a source take part in a run: those of its split that are eligible, or a `subset` of them."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxdata.errors import ConfigError
from jaxdata.plan import hashing
from jaxdata.plan.config import SourceConfig
from jaxdata.plan.eligibility import Eligibility
from jaxdata.plan.lineage import same_records
from jaxdata.plan.pages import PAGE, SMALL_SOURCE, Pages, Pooling, deal, holds, pages_of_split, record_count, records_of
from jaxdata.rules import Rules
from jaxdata.store.index.columns import look_up
from jaxdata.store.reading.snapshot import Snapshot

_NOT_REPORTED = ("members", "positions", "too_long_positions")
_LARGEST_UNCUT = 8 * SMALL_SOURCE
"""Up to so many records, a small source is taken as one page. Beyond, only the pages of its split are read."""


class Members(NamedTuple):
    """The records of some pages that take part, numbered from 0 in stored order."""

    ascending: np.ndarray | None
    """The records in ascending order. None stands for all records from 0 to `size`."""
    size: int

    def records(self, places: np.ndarray) -> np.ndarray:
        return places if self.ascending is None else look_up(self.ascending, places)

    def all(self) -> np.ndarray:
        return np.arange(self.size) if self.ascending is None else self.ascending.astype(np.int64)

    def places(self, records: np.ndarray) -> np.ndarray:
        """The inverse of `records`, with -1 for a record that is no member."""
        if self.ascending is None or not self.size:
            return np.where(records < self.size, records, -1)
        wanted = np.maximum(records, 0).astype(self.ascending.dtype)
        places = np.minimum(np.searchsorted(self.ascending, wanted), self.size - 1)
        return np.where(look_up(self.ascending, places) == records, places, -1)


class Selection:
    """Tests records, and lists the *members* of any pages, which are the records that take part.

    With `subset_of`, the subset is the one that an earlier selection has drawn, perhaps from an ancestor of the data.
    """

    def __init__(
        self,
        config: SourceConfig,
        snapshot: Snapshot,
        eligibility: Eligibility,
        rules: Rules,
        subset_key: np.uint64,
        subset_of: "Selection | None",
    ) -> None:
        self._config, self._snapshot, self._eligibility = config, snapshot, eligibility
        self._subset_key, self._subset_of = subset_key, subset_of
        self.in_split = snapshot.count(config.split)
        self.is_small = self.in_split <= SMALL_SOURCE or not rules.has("pools")
        """Whether the whole index may be looked at before the first batch."""
        self._subset: tuple[Pages | None, int] | None = None
        self._totals: collections.Counter[str] | None = None

    @property
    def keeps_all(self) -> bool:
        """Whether the manifest alone shows that every example of the split takes part."""
        return self._eligibility.all_pass and self._config.subset is None

    def pages(self, pooling: Pooling | None) -> Pages:
        """The pages that may hold members."""
        if isinstance(self._config.subset, int) and not self._subset_of and (chosen := self._drawn()[0]) is not None:
            return chosen
        if pooling is None and self.is_small and self._snapshot.record_count <= _LARGEST_UNCUT:
            return np.array([[0, self._snapshot.record_count]])
        return pages_of_split(self._snapshot, self._config.split, pooling.page if pooling else PAGE)

    def eligible(self, records: np.ndarray) -> np.ndarray:
        """Whether each record is eligible. A record of -1 is not."""
        found = np.flatnonzero(records >= 0)
        found = found[self._snapshot.in_split(records[found], self._config.split)]
        passed = np.zeros(len(records), bool)
        passed[found] = self._eligibility.examine(records[found], collections.Counter())
        return passed

    def takes_part(self, records: np.ndarray) -> np.ndarray:
        """Whether each record is eligible, and in the subset if there is one."""
        passed = self.eligible(records)
        passed[passed] = self._in_subset(records[passed])
        return passed

    def members(self, pages: Pages | None, ignore_subset: bool = False) -> tuple[Members, collections.Counter[str]]:
        """The members of some pages or of the whole source, and counts of what is left out there.

        With `ignore_subset`, they are all the eligible records.
        """
        counts: collections.Counter[str] = collections.Counter()
        if pages is None and self.keeps_all and self.in_split == self._snapshot.record_count:
            members = Members(None, self.in_split)
        else:
            dtype = np.promote_types(np.uint32, np.min_scalar_type(self._snapshot.record_count))
            chunks = self._scan(self.pages(None) if pages is None else pages, counts, ignore_subset)
            records = np.concatenate([chunk.astype(dtype) for chunk in chunks])
            members = Members(records, len(records))
        if pages is None and not ignore_subset:
            self._totals = counts + collections.Counter(members=members.size)
            if not members.size:
                raise self.none_left()
        return members, counts

    def chunks(self) -> Iterator[np.ndarray]:
        """All the members, a bounded number at a time. This reads the whole index."""
        return self._scan(self.pages(None), collections.Counter())

    @property
    def left_out(self) -> dict[str, int]:
        """The examples of the split that do not take part, by reason. This may read the whole index, once."""
        totals = self._count_all()
        left_out = reported(totals)
        if self._config.subset is not None:
            gone = sum(count for reason, count in left_out.items() if not reason.startswith("truncated"))
            if outside := self.in_split - gone - totals["members"]:
                left_out["outside_subset"] = outside
        return left_out

    @property
    def too_long_share(self) -> float:
        """The share of the positions that lie in examples which are too long, among those that pass the filter."""
        return too_long_share(self._count_all())

    def check_longest(self) -> None:
        """Refuses before the first batch what a later pool would refuse, as far as the index's summaries show it."""
        if (pages := self._eligibility.suspect_pages()) is not None:
            self.members(pages, ignore_subset=True)

    def none_left(self) -> ConfigError:
        return ConfigError(
            f"None of the {self.in_split} examples in split {self._config.split!r} of {self._snapshot} is "
            f"left: {self.left_out}. Loosen the `filter`, or raise `batch.length`."
        )

    def _count_all(self) -> collections.Counter[str]:
        if self._totals is None:
            counts: collections.Counter[str] = collections.Counter()
            members = self.in_split if self.keeps_all else sum(map(len, self._scan(self.pages(None), counts)))
            self._totals = counts + collections.Counter(members=members)
        return self._totals

    def _scan(
        self, pages: Pages, counts: collections.Counter[str], ignore_subset: bool = False
    ) -> Iterator[np.ndarray]:
        for records in records_of(pages):
            if self.in_split < self._snapshot.record_count:
                records = records[self._snapshot.in_split(records, self._config.split)]
            if not self._eligibility.all_pass:
                records = records[self._eligibility.examine(records, counts)]
            yield records if ignore_subset or self._config.subset is None else records[self._in_subset(records)]

    def _in_subset(self, records: np.ndarray) -> np.ndarray:
        """Whether each of these eligible records is in the subset."""
        if earlier := self._subset_of:
            return earlier.takes_part(same_records(records, self._snapshot, earlier._snapshot))
        if self._config.subset is None:
            return np.ones(len(records), bool)
        pages, highest = self._drawn()
        chosen = hashing.noise(self._subset_key, records) <= highest
        return chosen if pages is None else chosen & holds(pages, records)

    def _drawn(self) -> tuple[Pages | None, int]:
        """The pages that the subset is drawn from, or None for all, and the highest hash that it takes.

        A record's hash does not depend on its neighbours, so appended data displaces as few as it can.
        """
        if self._subset is None:
            self._subset = self._draw_subset(self._config.subset or 1.0)
        return self._subset

    def _draw_subset(self, subset: int | float) -> tuple[Pages | None, int]:
        if not self.is_small and isinstance(subset, float):
            return None, min(int(subset * 2**63), 2**63 - 1)
        pages = pages_of_split(self._snapshot, self._config.split, PAGE)
        rounds = 1 if self.is_small else -(-record_count(pages) // SMALL_SOURCE)
        round_of_page, found = deal(len(pages), rounds, self._subset_key, 0), []
        for number in range(rounds):
            eligible = self._scan(pages[round_of_page == number], collections.Counter(), ignore_subset=True)
            found += [hashing.noise(self._subset_key, records) for records in eligible]
            if sum(map(len, found)) >= subset:
                break
        hashes = np.concatenate(found)
        wanted = subset if isinstance(subset, int) else max(round(subset * len(hashes)), 1)
        highest = int(np.partition(hashes, wanted - 1)[wanted - 1]) if wanted < len(hashes) else 2**63 - 1
        return None if self.is_small else pages[round_of_page <= number], highest


def reported(counts: collections.Counter[str]) -> dict[str, int]:
    """Those of a scan's counts that `pipeline.left_out` shows."""
    return {reason: count for reason, count in counts.items() if count and reason not in _NOT_REPORTED}


def too_long_share(counts: collections.Counter[str]) -> float:
    """The share of a scan's positions that lie in examples which are too long."""
    return counts["too_long_positions"] / max(counts["positions"], 1)
