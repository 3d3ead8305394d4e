"""Which records of a source take part in a run, and how many do not, by reason.

Taking part is a test of each record by itself, so nothing here needs more of the index than it is asked about.
"""

import collections
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxdata.errors import ConfigError, suggest
from jaxdata.layouts.engine.requirements import NotEmpty, Requirement
from jaxdata.plan import hashing
from jaxdata.plan.choices.named_references import NamedReferences
from jaxdata.plan.choices.pieces import Pieces
from jaxdata.plan.config import SourceConfig
from jaxdata.plan.filters import Filter, present
from jaxdata.plan.lineage import same_records
from jaxdata.plan.pages import (
    PAGE,
    SMALL_SOURCE,
    Pages,
    Pooling,
    deal,
    holds,
    numbered_pages,
    pages_of_split,
    record_count,
    records_of,
)
from jaxdata.plan.sizes import Sizes
from jaxdata.rules import Rules
from jaxdata.store.index.columns import look_up

_MOST_SUMMARIZED = 1 << 26
"""The summaries of so many records take 64 requests."""
_EXAMINED_AHEAD = 1 << 18
_NOT_REPORTED = ("members", "positions", "too_long_positions")


class RowFit(NamedTuple):
    """What an example must fit, and what can be done for one that does not."""

    capacity: np.ndarray | None
    """A row's length in the main sequence and in each side. None in stream mode, where any length fits."""
    pieces: Pieces | None
    """How long examples are cut, if they are."""
    why_not_cut: str
    """For the error that names an example which is too long."""


class Members(NamedTuple):
    """The records of some pages that take part, numbered from 0 in stored order."""

    ascending: np.ndarray | None
    """None stands for all records from 0 to `size`."""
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
    """A record is *eligible* if it is in the split, passes the filter and fits a row. A `subset` is taken from those.

    With `subset_of`, the subset is the one that an earlier selection has drawn, perhaps from an ancestor of the data.
    """

    def __init__(
        self,
        config: SourceConfig,
        sizes: Sizes,
        filter: Filter,
        named: NamedReferences | None,
        fit: RowFit,
        rules: Rules,
        subset_key: np.uint64,
        subset_of: "Selection | None",
    ) -> None:
        self._config, self._sizes, self._filter, self._named, self._fit = config, sizes, filter, named, fit
        self._layout, self._snapshot, self._skip = sizes.layout, sizes.snapshot, config.too_long == "skip"
        self._subset_key, self._subset_of = subset_key, subset_of
        splits = self._snapshot.manifest.splits
        if config.split not in splits:
            raise ConfigError(
                f"{self._snapshot} has no examples in split {config.split!r}. {suggest(config.split, splits)}"
            )
        self.in_split = splits[config.split].count
        self.is_small = self.in_split <= SMALL_SOURCE or not rules.has("pools")
        """Whether the whole index may be looked at before the first batch."""
        self._nullable = self._nullable_fields() if rules.has("nulls_are_refused") else []
        self._all_pass = not (config.filter or (config.reference and config.reference.field)) and self._vouched_for()
        self._subset: tuple[Pages | None, int] | None = None
        self._totals: collections.Counter[str] | None = None

    @property
    def keeps_all(self) -> bool:
        """Whether the manifest alone shows that every example of the split takes part."""
        return self._all_pass and self._config.subset is None

    def pages(self, pooling: Pooling | None) -> Pages:
        """The pages that may hold members."""
        if isinstance(self._config.subset, int) and not self._subset_of and (chosen := self._drawn()[0]) is not None:
            return chosen
        if pooling is None and self.is_small and self._snapshot.record_count <= 8 * SMALL_SOURCE:
            return np.array([[0, self._snapshot.record_count]])
        return pages_of_split(self._snapshot, self._config.split, pooling or Pooling(SMALL_SOURCE, PAGE))

    def eligible(self, records: np.ndarray) -> np.ndarray:
        """Whether each record is eligible. A record of -1 is not."""
        found = np.flatnonzero(records >= 0)
        found = found[self._is_in_split(records[found])]
        passed = np.zeros(len(records), bool)
        passed[found] = self._examine(records[found], collections.Counter())
        return passed

    def takes_part(self, records: np.ndarray) -> np.ndarray:
        """Whether each record is eligible, and in the subset if there is one."""
        passed = self.eligible(records)
        passed[passed] = self._in_subset(records[passed])
        return passed

    def members(self, pages: Pages | None, whole_subset: bool = False) -> tuple[Members, collections.Counter[str]]:
        """The members of some pages or of the whole source, and counts of what is left out there.

        With `whole_subset`, they are all the eligible records.
        """
        counts: collections.Counter[str] = collections.Counter()
        if pages is None and self.keeps_all and self.in_split == self._snapshot.record_count:
            members = Members(None, self.in_split)
        else:
            dtype = np.promote_types(np.uint32, np.min_scalar_type(self._snapshot.record_count))
            chunks = self._scan(self.pages(None) if pages is None else pages, counts, whole_subset)
            records = np.concatenate([chunk.astype(dtype) for chunk in chunks])
            members = Members(records, len(records))
        if pages is None and not whole_subset:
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
        """Of the positions of the examples that pass the filter, the share in examples that are too long."""
        return too_long_share(self._count_all())

    def check_longest(self) -> None:
        """Refuses before the first batch what a later pool would refuse, as far as the summaries of the index show it.

        It examines those pages whose least and greatest lengths leave room for a fault, the longest first.
        """
        snapshot, least, greatest = self._snapshot, self._sizes.least()[:1], self._sizes.greatest()[:1]
        if not (self._nullable or self._may_be_refused(least, greatest)[0]):
            return
        if snapshot.record_count > _MOST_SUMMARIZED:
            # Only the manifest is at hand. It tells for certain where one field decides, and no filter helps.
            if len(self._sizes.own_slots) == 1 and not self._config.filter and self._may_be_too_long(greatest)[0]:
                raise self._too_long_error(f"The longest example of {snapshot}", self._layout.length(greatest)[0], 0)
            return
        numbers = np.flatnonzero(snapshot.page_counts(self._config.split))
        least, greatest = self._sizes.in_pages(numbers)
        suspect = self._may_be_refused(least, greatest)
        for field in self._nullable:
            suspect |= snapshot.page_bounds(field, "present", numbers)[0] == 0
        worst = numbers[suspect][np.argsort(-self._layout.length(greatest)[suspect], kind="stable")]
        if len(examined := np.sort(worst[: max(_EXAMINED_AHEAD // snapshot.page_size, 1)])):
            self.members(numbered_pages(examined, snapshot.page_size, snapshot), whole_subset=True)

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

    def _scan(self, pages: Pages, counts: collections.Counter[str], whole_subset: bool = False) -> Iterator[np.ndarray]:
        for records in records_of(pages):
            if self.in_split < self._snapshot.record_count:
                records = records[self._is_in_split(records)]
            if not self._all_pass:
                records = records[self._examine(records, counts)]
            yield records if whole_subset or self._config.subset is None else records[self._in_subset(records)]

    def _is_in_split(self, records: np.ndarray) -> np.ndarray:
        number = list(self._snapshot.manifest.splits).index(self._config.split)
        return self._snapshot.split_numbers(records) == number

    # Eligibility

    def _nullable_fields(self) -> list[str]:
        """The fields that hold a null somewhere, and that the layout reads without asking whether they are there."""
        layout = self._layout
        tested = {layout.slots[slot].field for slot in layout.conditions}
        tested |= {each.fields[0] for each in layout.requirements if isinstance(each, NotEmpty)}  # refused as empty
        read = [layout.slots[slot] for slot in self._sizes.own_slots]
        names = {slot.field for slot in read if slot.role != "value" and slot.column != "present"} - tested
        fields = self._snapshot.fields
        return sorted(name for name in names if fields[name].optional and not self._snapshot.bounds(name, "present")[0])

    def _vouched_for(self) -> bool:
        """Whether the manifest's least and greatest lengths show that every example fits, and none is truncated."""
        least, greatest, capacity = self._sizes.least(), self._sizes.greatest(), self._fit.capacity
        longest = greatest if self._named else greatest[:1]
        splits = self._fit.pieces if self._config.too_long == "split" else None
        lengths = splits.first_lengths(longest) if splits else self._layout.lengths(longest)
        return bool(
            (capacity is None or (lengths <= capacity).all())
            and self._layout.length(least)[0] > 0
            and not self._nullable
            and not any(_may_be_broken(each, least, greatest)[0] for each in self._layout.requirements)
        )

    def _may_be_refused(self, least: np.ndarray, greatest: np.ndarray) -> np.ndarray:
        """For each row of bounds, whether an example within them could be an error."""
        errors = [each for each in self._layout.requirements if not (self._skip and each.reason)]
        broken = [_may_be_broken(each, least, greatest) for each in errors]
        return np.logical_or.reduce([self._may_be_too_long(greatest), *broken])

    def _may_be_too_long(self, greatest: np.ndarray) -> np.ndarray:
        capacity, pieces, _ = self._fit
        if capacity is None or self._skip:
            return np.zeros(len(greatest), bool)
        return ((pieces.first_lengths(greatest) if pieces else self._layout.lengths(greatest)) > capacity).any(axis=1)

    def _examine(self, records: np.ndarray, counts: collections.Counter[str]) -> np.ndarray:
        """Which of these records of the split are eligible. The others are added to `counts`."""
        if self._all_pass:
            return np.ones(len(records), bool)
        passed = self._filter.passes(records)
        counts["filtered"] += len(records) - int(passed.sum())
        records = records[passed]
        sizes = self._sizes.at_slowest(self._sizes.own(records))
        self._refuse_nulls(records)
        broken = self._broken_requirements(records, sizes)
        whole = lengths = self._layout.lengths(sizes)
        if self._named:
            self._sizes.add_references(sizes, self._named.of(records)[0])
            whole = lengths = np.maximum(lengths, self._layout.lengths(sizes))
        if self._fit.pieces:
            lengths = self._fit.pieces.first_lengths(sizes)
        if self._config.too_long == "truncate":
            counts["truncated"] += int((whole != lengths).any(axis=1).sum())
            counts["truncated_positions"] += int((whole - lengths)[:, 0].sum())
        too_long = self._too_long(records, lengths) | broken.pop("too_long", False)
        faults = {"too_long": too_long, **broken, "empty": lengths[:, 0] == 0}
        kept = np.ones(len(records), bool)
        for reason, found in faults.items():
            counts[reason] += int((found & kept).sum())
            kept &= ~found
        counts["too_long_positions"] += int(whole[too_long, 0].sum())
        counts["positions"] += int(whole[:, 0].sum())
        passed[passed] = kept
        return passed

    def _broken_requirements(self, records: np.ndarray, sizes: np.ndarray) -> dict[str, np.ndarray]:
        """By reason, the records that break a requirement of the layout and may be skipped. Any other is refused."""
        found: dict[str, np.ndarray] = {}
        for requirement in self._layout.requirements:
            broken = requirement.broken(sizes)
            if self._skip and requirement.reason:
                found[requirement.reason] = found.get(requirement.reason, False) | broken
            elif broken.any():
                at = broken.argmax()
                raise ConfigError(f"{self._name(records[at])} {requirement.describe(sizes[at])}")
        return found

    def _refuse_nulls(self, records: np.ndarray) -> None:
        for field in self._nullable:
            if len(nulls := records[~present(self._snapshot, field, records)]):
                raise ConfigError(
                    f"{self._name(nulls[0])} has a null in {field!r}, which would be trained as an empty value. Leave "
                    f"such examples out with `filter: {{{field}: {{min: 0}}}}`, or give the layout's part "
                    f"`when: {field}` if it may be missing."
                )

    def _too_long(self, records: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        if self._fit.capacity is None:
            return np.zeros(len(records), bool)
        over = lengths > self._fit.capacity
        if over.any() and not self._skip:
            sequence = int(over.any(axis=0).argmax())
            longest = lengths[:, sequence].argmax()
            raise self._too_long_error(self._name(records[longest]), lengths[longest, sequence], sequence)
        return np.asarray(over.any(axis=1))

    def _too_long_error(self, example: str, length: int, sequence: int) -> ConfigError:
        assert self._fit.capacity is not None
        key = f"batch.side_lengths.{self._layout.sides[sequence - 1]}" if sequence else "batch.length"
        return ConfigError(
            f"{example} is too long: it takes {length} positions, and `{key}` is {self._fit.capacity[sequence]}. "
            f"Raise that, or leave such examples out with `too_long: skip`. {self._fit.why_not_cut}"
        )

    def _name(self, record: int) -> str:
        return f"Example {self._snapshot.ids(np.array([record]))[0]!r} of {self._snapshot}"

    # The subset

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
        pages = pages_of_split(self._snapshot, self._config.split, Pooling(SMALL_SOURCE, PAGE))
        rounds = 1 if self.is_small else -(-record_count(pages) // SMALL_SOURCE)
        round_of_page, found = deal(len(pages), rounds, self._subset_key, 0), []
        for number in range(rounds):
            eligible = self._scan(pages[round_of_page == number], collections.Counter(), whole_subset=True)
            found += [hashing.noise(self._subset_key, records) for records in eligible]
            if sum(map(len, found)) >= subset:
                break
        hashes = np.concatenate(found)
        wanted = subset if isinstance(subset, int) else max(round(subset * len(hashes)), 1)
        highest = int(np.partition(hashes, wanted - 1)[wanted - 1]) if wanted < len(hashes) else 2**63 - 1
        return None if self.is_small else pages[round_of_page <= number], highest


def _may_be_broken(requirement: Requirement, least: np.ndarray, greatest: np.ndarray) -> np.ndarray:
    """For each row of bounds, whether an extreme of the sizes breaks it. As 0 may be a special case, 1 is tried too."""
    extremes = [
        (least[:, slot], np.minimum(np.maximum(least[:, slot], 1), greatest[:, slot]), greatest[:, slot])
        for slot in requirement.slots
    ]
    return np.logical_or.reduce([requirement.fails(*sizes) for sizes in itertools.product(*extremes)])


def reported(counts: collections.Counter[str]) -> dict[str, int]:
    """Those of a scan's counts that `pipeline.left_out` shows."""
    return {reason: count for reason, count in counts.items() if count and reason not in _NOT_REPORTED}


def too_long_share(counts: collections.Counter[str]) -> float:
    return counts["too_long_positions"] / max(counts["positions"], 1)
