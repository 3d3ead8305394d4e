"""Which examples of a source take part in a run, and how many do not, by reason."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from jaxdata.errors import ConfigError
from jaxdata.plan import hashing
from jaxdata.plan.filters import Filter
from jaxdata.plan.members import Members
from jaxdata.plan.named_references import NamedReferences
from jaxdata.plan.sizes import Sizes
from jaxdata.store.format.manifest import digest
from jaxdata.store.index import cache

REASONS = ("filtered", "too_long", "text_longer_than_frames", "empty")


class Selection:
    """The split's members, less those left out. The index is scanned only where the manifest cannot vouch for all.

    `capacity` is a row's length in the main sequence and in each side, or None where examples are cut to fit.
    """

    def __init__(
        self,
        sizes: Sizes,
        filter: Filter,
        named: NamedReferences | None,
        capacity: np.ndarray | None,
        too_long: Literal["error", "skip", "split"],
        plan_version: int,
    ) -> None:
        self._sizes, self._filter, self._named, self._capacity = sizes, filter, named, capacity
        self._layout, self._snapshot, self._skip = sizes.layout, sizes.layout.snapshot, too_long == "skip"
        config = sizes.config
        choices = config.model_dump(mode="json", include={"split", "reference", "filter", "crop"})
        limits = [None if capacity is None else capacity.tolist(), self._skip]
        identity = digest([plan_version, self._snapshot.fingerprint, choices, self._layout.identity, limits])
        dtype = np.promote_types(np.uint32, np.min_scalar_type(self._snapshot.record_count))
        in_split = self._snapshot.members(config.split)
        self.in_split = self._snapshot.manifest.splits[config.split].count
        self.eligible = Members(in_split, self.in_split, dtype, identity)
        """All that pass the filter and fit a row. A `subset` is taken from these."""
        self.left_out: dict[str, int] = {}
        self.too_long_share = 0.0
        """Of the positions of the examples that pass the filter, those in examples that are too long."""
        if config.filter or (config.reference and config.reference.field) or not self._vouched_for():
            self._apply_scan()
        self.members = self.eligible
        self._check_any_is_left()

    def take_subset(self, subset: int | float) -> None:
        """Narrows `members` to a seeded random number or share of them."""
        wanted = subset if isinstance(subset, int) else max(round(subset * self.eligible.size), 1)
        if wanted < self.eligible.size:
            key = self._sizes.key("subset")
            self._set_members(self.eligible.narrowed([wanted, int(key)], lambda: self._lowest_hashes(wanted, key)))

    def keep_within(self, earlier: "Selection") -> None:
        """Narrows `members` to those of an earlier selection, which may be of a dataset that this one derives from."""

        def shared() -> Iterator[np.ndarray]:
            for records in self.eligible.chunks():
                yield records[earlier.members.places(earlier._snapshot.find(self._snapshot.id_hashes(records))) >= 0]

        self._set_members(self.eligible.narrowed(earlier.members.identity, shared))

    def _set_members(self, members: Members) -> None:
        self.members = members
        self.left_out["outside_subset"] = self.eligible.size - members.size
        self._check_any_is_left()

    def _check_any_is_left(self) -> None:
        if not self.members.size:
            raise ConfigError(
                f"None of the {self.in_split} examples in split {self._sizes.config.split!r} of {self._snapshot} is "
                f"left: {self.left_out}. Loosen the `filter`, or raise `batch.length`."
            )

    def _vouched_for(self) -> bool:
        """Whether the manifest's least and greatest lengths show that no example can be left out."""
        least, most = self._sizes.bounds(0), self._sizes.bounds(1)
        longest = self._sizes.lengths(most if self._named else most[:1])
        return bool(
            (self._capacity is None or (longest <= self._capacity).all())
            and self._sizes.lengths(least)[0, 0] > 0
            and all(least[0, slot] for slot in self._layout.required)
            and all(most[0, text] <= least[0, frames] for text, frames in self._layout.overlays)
        )

    def _apply_scan(self) -> None:
        split = self.eligible
        scanned = cache.kept(f"members-{split.identity}", split.size, split.dtype, lambda: self._scan(split))
        kept, totals = np.split(scanned, [-(len(REASONS) + 2) * 8 // split.dtype.itemsize])
        *counts, too_long_positions, positions = np.frombuffer(totals.tobytes(), np.int64).tolist()
        self.eligible = split._replace(ascending=kept, size=len(kept))
        self.left_out = {reason: count for reason, count in zip(REASONS, counts, strict=True) if count}
        self.too_long_share = too_long_positions / max(positions, 1)

    def _scan(self, split: Members) -> Iterator[np.ndarray]:
        """The members that stay. Then, as int64: the count for each of `REASONS`, and two sums of positions."""
        counts = dict.fromkeys(REASONS, 0)
        too_long_positions = positions = 0
        for chunk in split.chunks():
            records = chunk[self._filter.passes(chunk)]
            counts["filtered"] += len(chunk) - len(records)
            sizes = self._sizes.own(records)
            self._check_required_fields(records, sizes)
            lengths = self._sizes.lengths(sizes)
            if self._named:
                self._sizes.add_references(sizes, self._named.of(records)[0])
                lengths = np.maximum(lengths, self._sizes.lengths(sizes))
            faults = {
                "too_long": self._too_long(records, lengths),
                "text_longer_than_frames": self._text_longer_than_frames(records, sizes),
                "empty": lengths[:, 0] == 0,
            }
            kept = np.ones(len(records), bool)
            for reason, found in faults.items():
                counts[reason] += int((found & kept).sum())
                kept &= ~found
            too_long_positions += int(lengths[faults["too_long"], 0].sum())
            positions += int(lengths[:, 0].sum())
            yield records[kept]
        yield np.array([*counts.values(), too_long_positions, positions], np.int64).view(split.dtype)

    def _check_required_fields(self, records: np.ndarray, sizes: np.ndarray) -> None:
        for slot in sorted(self._layout.required):
            empty = records[sizes[:, slot] == 0]
            if len(empty):
                field = self._layout.slots[slot].field
                raise ConfigError(
                    f"{self._name(empty[0])} has an empty {field!r}, which the layout needs. "
                    f"Leave such examples out with `filter: {{{field}: {{min: 1}}}}`."
                )

    def _too_long(self, records: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        if self._capacity is None:
            return np.zeros(len(records), bool)
        over = lengths > self._capacity
        if over.any() and not self._skip:
            track = int(over.any(axis=0).argmax())
            longest = lengths[:, track].argmax()
            key = f"batch.side_lengths.{self._layout.sides[track - 1]}" if track else "batch.length"
            raise ConfigError(
                f"{self._name(records[longest])} is too long: it takes {lengths[longest, track]} positions, and "
                f"`{key}` is {self._capacity[track]}. Raise that, or leave such examples out with `too_long: skip`. "
                "Documents and untranscribed audio can be cut with `too_long: split`."
            )
        return np.asarray(over.any(axis=1))

    def _text_longer_than_frames(self, records: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        found = np.zeros(len(records), bool)
        for text, frames in self._layout.overlays:
            found |= sizes[:, text] > sizes[:, frames]
            if found.any() and not self._skip:
                at = found.argmax()
                raise ConfigError(
                    f"{self._name(records[at])} has {sizes[at, text]} text ids for {sizes[at, frames]} frames "
                    "(text_longer_than_frames). Leave such examples out with `too_long: skip`."
                )
        return found

    def _lowest_hashes(self, wanted: int, key: np.uint64) -> Iterator[np.ndarray]:
        # A record's hash does not depend on its neighbours, so appended data displaces as few as it can.
        hashes = np.concatenate([hashing.noise(key, records) for records in self.eligible.chunks()])
        hashes.partition(wanted - 1)
        highest, missing = hashes[wanted - 1], wanted
        for records in self.eligible.chunks():
            chosen = records[hashing.noise(key, records) <= highest][:missing]
            missing -= len(chosen)
            yield chosen

    def _name(self, record: int) -> str:
        return f"Example {self._snapshot.ids(np.array([record]))[0]!r} of {self._snapshot}"
