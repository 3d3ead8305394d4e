"""What a conversion tells its caller."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal

import yaml

from jaxdata.errors import printable
from jaxdata.store.format.manifest import LEDGER, Manifest
from jaxdata.store.io.location import Location

Status = Literal["converted", "appended", "unchanged", "partial"]


@dataclasses.dataclass(frozen=True)
class Report:
    """What `convert` returns. Printing it gives the summary that the command shows.

    ```python
    report = converters.convert("speech.yaml")
    print(report.status, report.written, report.reasons)
    ```

    Counts are of the whole dataset, appends included. A `partial` job of a job array counts only its own tasks.
    """

    output: str
    """The dataset's folder or URL."""
    status: Status
    """What this run did. `partial` says that other jobs of the array are still at work."""
    fingerprint: str | None
    """The hash of the dataset's contents, or None if the status is `partial`."""
    written: int
    """The number of examples."""
    reasons: dict[str, int]
    """The number of rejected rows for each reason."""
    references: int = 0
    """The number of records that only serve as references. They count as neither read nor written."""
    splits: dict[str, int] = dataclasses.field(default_factory=dict)
    """The number of examples in each split."""
    accounting: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The source format's own figures."""
    resumed: int = 0
    """The number of tasks that an earlier run, or another job of the array, had finished."""
    warnings: tuple[str, ...] = ()
    """What is probably not as the user meant it."""

    @classmethod
    def of(cls, location: Location, manifest: Manifest, status: Status, resumed: int = 0) -> "Report":
        notes = manifest.conversion
        return cls(
            str(location),
            status,
            manifest.fingerprint,
            notes.written,
            notes.reasons,
            notes.references,
            {name: split.count for name, split in manifest.splits.items()},
            notes.accounting,
            resumed,
            (*_empty_splits(manifest), *notes.warnings, *_later_ledgers(location, manifest)),
        )

    @property
    def rejected(self) -> int:
        return sum(self.reasons.values())

    @property
    def read(self) -> int:
        return self.written + self.rejected

    def __str__(self) -> str:
        heading = {
            "converted": f"Converted to {self.output}.",
            "appended": f"Appended to {self.output}.",
            "unchanged": f"{self.output} is up to date.",
            "partial": f"This task is done. The last one to finish publishes {self.output}.",
        }
        lines = [heading[self.status], f"read {self.read:,}, written {self.written:,}, rejected {self.rejected:,}"]
        if self.reasons:
            lines.append(f"rejected: {listed(self.reasons)}" + (f" (see {LEDGER})" if self.fingerprint else ""))
        if self.references:
            lines.append(f"records that are only references: {self.references:,}")
        if self.fingerprint:
            lines += [f"splits: {listed(self.splits)}", f"fingerprint: {self.fingerprint}"]
        if self.accounting:
            lines.append(yaml.safe_dump(self.accounting, sort_keys=False, allow_unicode=True).rstrip())
        return printable("\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)]))


def listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items())


def _later_ledgers(location: Location, manifest: Manifest) -> Iterator[str]:
    if later := manifest.conversion.later_ledgers:
        yield f"{LEDGER} is large, so appends list their rejections apart, the last in {location}/{later[-1].key}."


def _empty_splits(manifest: Manifest) -> Iterator[str]:
    """A share is a chance for each group, so with few groups it may draw none."""
    shares = manifest.conversion.config.get("split")
    if not isinstance(shares, dict):
        return
    shares = {"train": 1 - sum(shares.values())} | shares
    if groups := sum(split.groups or 0 for split in manifest.splits.values()):
        drawn = f"Whole groups go to a split, and there are only {groups:,}."
    else:
        drawn = f"There are only {manifest.count:,} examples."
    for name, share in shares.items():
        if share > 1e-9 and name not in manifest.splits:
            yield (
                f"the split {name} is empty, although its share is {share:g}. {drawn} "
                "Raise its share, or take the splits from a column."
            )
