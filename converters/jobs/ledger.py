"""The ledger of a dataset's rejected rows, and the limit on their share."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from converters.jobs.lock import Lock
from converters.jobs.plan import JobPlan
from converters.jobs.work import JOBS, Outcome
from converters.report import listed
from jaxdata.checksums import file_checksum
from jaxdata.errors import DataError
from jaxdata.store.format.manifest import LEDGER, MANIFEST, checksum
from jaxdata.store.format.notes import ConversionNotes, LedgerFile
from jaxdata.store.io.location import Location

REWRITTEN_BYTES = 1 << 20
"""An append adds its rejections to a `rejects.jsonl` of up to this size. It leaves a larger one as it is."""


def gather(plan: JobPlan, outcomes: Sequence[Outcome], path: Path) -> None:
    """Writes the rejections of all tasks to one local file."""
    location = plan.work.location
    with path.open("wb") as file:
        for task, outcome in zip(plan.tasks, outcomes, strict=True):
            if outcome.ledger:
                key = plan.work.file(task, "jsonl")
                if checksum(text := location.read(key) or b"") != outcome.ledger:
                    raise DataError(f"{location / key} changed during the conversion. Run again.")
                file.write(text)


def add(location: Location, before: ConversionNotes, path: Path) -> tuple[LedgerFile, tuple[LedgerFile, ...]]:
    """Adds the gathered rejections to those of a dataset, and returns its `ledger` and `later_ledgers`.

    The file at `path` is afterwards the new `rejects.jsonl`, or gone if the old one stays.
    """
    if before.ledger is None or before.ledger.size <= REWRITTEN_BYTES:
        if before.ledger is not None:
            path.write_bytes(_read(location, before.ledger, LEDGER) + path.read_bytes())
        return _described(path), before.later_ledgers
    if not path.stat().st_size:
        path.unlink()
        return before.ledger, before.later_ledgers
    later = _described(path)
    key = f"sources/{later.checksum}.{LEDGER}"
    location.move_in({key: path})
    path.unlink(missing_ok=True)
    return before.ledger, (*before.later_ledgers, later.model_copy(update={"key": key}))


def rejected_ids(location: Location, notes: ConversionNotes) -> Iterator[str]:
    for ledger in (notes.ledger, *notes.later_ledgers) if notes.ledger else ():
        yield from (json.loads(line)["id"] for line in _read(location, ledger, ledger.key or LEDGER).splitlines())


def _described(path: Path) -> LedgerFile:
    return LedgerFile(size=path.stat().st_size, checksum=file_checksum(path))


def _read(location: Location, stated: LedgerFile, key: str) -> bytes:
    text = (location.read(key) or b"")[: stated.size]  # in format 1, an append that was killed may have left more
    if checksum(text) != stated.checksum:
        raise location.damaged(key, "its checksum differs")
    return text


def check_share(plan: JobPlan, outcomes: Sequence[Outcome], ledger: Path, lock: Lock) -> None:
    """Refuses too many rejections among this run's rows, so that a bad shard cannot hide behind a large dataset."""
    location, limit = plan.work.location, plan.config["max_rejected"]
    reasons = sum((Counter(each.reasons) for each in outcomes), Counter[str]())
    written = sum(each.written for each in outcomes)
    faults = {reason: count for reason, count in reasons.most_common() if reason not in plan.work.deliberate}
    rejected, read = sum(faults.values()), written + reasons.total()
    if not rejected or (rejected / read <= limit and (written or plan.base)):
        return
    with ledger.open("rb") as file:
        first = next(each for each in map(json.loads, file) if each["reason"] == next(iter(faults)))
    lock.confirm()
    key = LEDGER if location.size_of(MANIFEST) is None else f"{JOBS}/{LEDGER}"  # a dataset keeps its own
    location.move_in({key: ledger})
    verdict = f"more than `max_rejected` ({limit:g})" if rejected / read > limit else "which leaves no example"
    raise DataError(
        f"{rejected:,} of {read:,} rows were rejected ({rejected / read:.1%}), {verdict}: {listed(faults)}.\n"
        f"For example {first['file']}, {first['place']}: {first['detail']}\n"
        f"All are in {location / key}. Mend the config or the source"
        + (", or raise `max_rejected`: finished work is kept." if written else ".")
    )
