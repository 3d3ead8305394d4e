"""Whether a record can be an example: it passes the filter, has what the layout needs, and fits a row.

That is a test of each record by itself, so it needs no more of the index than it is asked about.
"""

import collections
import itertools
from typing import NamedTuple

import numpy as np

from jaxdata.errors import ConfigError
from jaxdata.layouts.engine.requirements import NotEmpty, Requirement
from jaxdata.plan.choices.named_references import NamedReferences
from jaxdata.plan.choices.pieces import Pieces
from jaxdata.plan.config import SourceConfig
from jaxdata.plan.filters import Filter, present
from jaxdata.plan.pages import Pages, numbered_pages
from jaxdata.plan.sizes import Sizes
from jaxdata.rules import Rules

_MOST_SUMMARIZED = 1 << 26
"""The summaries of so many records take 64 requests."""
_EXAMINED_AHEAD = 1 << 18


class RowFit(NamedTuple):
    """What an example must fit, and what can be done for one that does not."""

    capacity: np.ndarray | None
    """A row's length in the main sequence and in each side. None in stream mode, where any length fits."""
    pieces: Pieces | None
    """How long examples are cut, if they are."""
    why_not_cut: str
    """Says why it is not cut, in the error that names an example which is too long."""


class Eligibility:
    """Examines records of the split. One that fails is left out and counted, or refused, as the config says."""

    def __init__(
        self,
        config: SourceConfig,
        sizes: Sizes,
        filter: Filter,
        named: NamedReferences | None,
        fit: RowFit,
        rules: Rules,
    ) -> None:
        self._config, self._sizes, self._filter, self._named, self._fit = config, sizes, filter, named, fit
        self._layout, self._snapshot, self._skip = sizes.layout, sizes.snapshot, config.too_long == "skip"
        self._nullable = self._nullable_fields() if rules.has("nulls_are_refused") else []
        is_tested = config.filter or (config.reference and config.reference.field)
        self.all_pass = not is_tested and self._vouched_for()
        """Whether the manifest alone shows that every record is eligible."""

    def examine(self, records: np.ndarray, counts: collections.Counter[str]) -> np.ndarray:
        """Which of these records of the split are eligible. The others are added to `counts`."""
        if self.all_pass:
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

    def suspect_pages(self) -> Pages | None:
        """A few pages whose summaries leave room for a record that is refused, chosen by their greatest lengths.

        Where the source is too large for its summaries to be read, it refuses what the manifest shows for certain.
        """
        snapshot, least, greatest = self._snapshot, self._sizes.least()[:1], self._sizes.greatest()[:1]
        if not (self._nullable or self._may_be_refused(least, greatest)[0]):
            return None
        if snapshot.record_count > _MOST_SUMMARIZED:
            # Only the manifest is at hand. It tells for certain where one field decides, and no filter helps.
            if len(self._sizes.own_slots) == 1 and not self._config.filter and self._may_be_too_long(greatest)[0]:
                raise self._too_long_error(f"The longest example of {snapshot}", self._layout.length(greatest)[0], 0)
            return None
        numbers = np.flatnonzero(snapshot.page_counts(self._config.split))
        least, greatest = self._sizes.in_pages(numbers)
        suspect = self._may_be_refused(least, greatest)
        for field in self._nullable:
            suspect |= snapshot.page_bounds(field, "present", numbers)[0] == 0
        worst = numbers[suspect][np.argsort(-self._layout.length(greatest)[suspect], kind="stable")]
        examined = np.sort(worst[: max(_EXAMINED_AHEAD // snapshot.page_size, 1)])
        return numbered_pages(examined, snapshot.page_size, snapshot) if len(examined) else None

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
        lengths = pieces.first_lengths(greatest) if pieces else self._layout.lengths(greatest)
        return np.asarray((lengths > capacity).any(axis=1))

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


def _may_be_broken(requirement: Requirement, least: np.ndarray, greatest: np.ndarray) -> np.ndarray:
    """For each row of bounds, whether an extreme of the sizes breaks it. As 0 may be a special case, 1 is tried too."""
    extremes = [
        (least[:, slot], np.minimum(np.maximum(least[:, slot], 1), greatest[:, slot]), greatest[:, slot])
        for slot in requirement.slots
    ]
    return np.logical_or.reduce([requirement.fails(*sizes) for sizes in itertools.product(*extremes)])
