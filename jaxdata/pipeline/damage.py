"""Keeps a damaged record from failing any step but its own, and lets a run go on without it.

One read serves many steps. When a record in it fails its checksum, the other examples are read again, and made-up
values stand in for the damaged one. Its own step then either fails or gets padding in its place.
"""

import logging
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jaxdata.errors import DataError
from jaxdata.plan.examples import PlannedExamples
from jaxdata.store.format.records import DamagedRecordsError
from jaxdata.store.reading.snapshot import Snapshot

_log = logging.getLogger("jaxdata")


class DamagedExample(NamedTuple):
    """An example that cannot be read. Its message is the same wherever the example comes up."""

    dataset: str
    id: str
    message: str


class DamagedExamplesError(DataError):
    """Some examples of a read need a damaged record. `examples` has them by their place in the read."""

    def __init__(self, message: str, examples: dict[int, DamagedExample] | None = None) -> None:
        super().__init__(message)
        self.examples = examples or {}

    @classmethod
    def among(
        cls, planned: PlannedExamples, places: np.ndarray, snapshot: Snapshot, error: DamagedRecordsError
    ) -> "DamagedExamplesError":
        """Finds the examples whose own record, reference or earlier turn is damaged. They lie at `places`."""
        everyone = np.arange(planned.size)
        needs = [(everyone, planned.reference, "its reference"), (everyone, planned.record, "")]
        if planned.turns:
            needs.insert(0, (np.repeat(everyone, planned.turns.counts), planned.turns.records, "its earlier turn"))
        examples = {}
        for owners, records, role in needs:
            damaged = np.isin(records, error.records)
            ids, needed_ids = snapshot.ids(planned.record[owners[damaged]]), snapshot.ids(records[damaged])
            for owner, id, needed in zip(owners[damaged].tolist(), ids, needed_ids, strict=True):
                what = f"{role} {needed!r}" if role else "its record"
                message = f"Example {id!r} of {snapshot} cannot be read, since {what} is damaged. {error}"
                examples[int(places[owner])] = DamagedExample(str(snapshot), id, message)
        return cls(str(error), examples)


class SkippedExamples:
    """The damaged examples that have become padding, of which there may be so many. Each counts once."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._seen: set[tuple[str, str]] = set()

    def __len__(self) -> int:
        return len(self._seen)

    def add(self, examples: Iterable[DamagedExample], step: int | None = None) -> None:
        """Logs the new ones, or raises at the first that is beyond the limit."""
        for dataset, id, message in examples:
            if (dataset, id) in self._seen:
                continue
            where = "" if step is None else f"Step {step}: "
            if len(self._seen) >= self.limit:
                remedy = "To make padding of up to N such examples, set `damaged: {skip: N}` in the pipeline config."
                if self.limit:
                    remedy = f"That is more damaged examples than the {self.limit} that `damaged.skip` allows."
                raise DataError(f"{where}{message} {remedy}")
            self._seen.add((dataset, id))
            _log.warning("%s%s It is padding now (%d of at most %d).", where, message, len(self._seen), self.limit)
