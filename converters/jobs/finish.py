"""From the outcomes of all tasks to a published dataset, with its ledger and the config that it used."""

import copy
import json
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from converters.jobs import audio_files, sources
from converters.jobs.lock import Lock
from converters.jobs.plan import JobPlan
from converters.jobs.sources import SourceFile
from converters.jobs.work import JOBS, Outcome, add_numbers
from converters.recipes.recipe import printable
from converters.report import listed
from jaxdata.errors import DataError
from jaxdata.store.format.manifest import LEDGER, MANIFEST, Manifest, checksum, file_checksum
from jaxdata.store.io.location import Location
from jaxdata.store.io.remote import Version
from jaxdata.store.writing.commit import commit
from jaxdata.store.writing.shard import SCRATCH

CONFIG = "config.yaml"


def finish(
    plan: JobPlan, outcomes: Sequence[Outcome], previous: Manifest | None, version: Version | None, lock: Lock
) -> Manifest:
    """Publishes in place of `previous`, whose manifest has this version. Until then, readers see that dataset."""
    work, location = plan.work, plan.work.location
    for path, now in sources.stat_all(plan.new_files).items():
        if now != plan.new_files[path]:
            raise DataError(f"{path} changed during the conversion. Run again once it is at rest.")
    lock.confirm()
    with _scratch_folder(location) as folder:
        ledger, config = Path(folder, LEDGER), Path(folder, CONFIG)
        with location.naming(SCRATCH, "write"):
            _gather_ledger(plan, outcomes, ledger)
            config.write_text(yaml.safe_dump(plan.config, sort_keys=False, allow_unicode=True), encoding="utf-8")
        _check_share(plan, outcomes, ledger, lock)
        for key, text in work.recipe.tokenizers.items():
            location.write(key, text)
        parts = [*(plan.base.parts if plan.base else ()), *(part for each in outcomes for part in each.parts)]
        manifest = work.build_snapshot(parts, _conversion_notes(plan, outcomes, ledger), plan.base)
        return commit(location, manifest, {LEDGER: ledger, CONFIG: config}, previous, version, lock.confirm)


def _scratch_folder(location: Location) -> tempfile.TemporaryDirectory[str]:
    """On the output's own file system, if it has one."""
    with location.naming(SCRATCH, "write"):
        scratch = location.folder and location.folder / SCRATCH
        if scratch:
            scratch.mkdir(exist_ok=True)
        return tempfile.TemporaryDirectory(dir=scratch)


def _conversion_notes(plan: JobPlan, outcomes: Sequence[Outcome], ledger: Path) -> dict[str, Any]:
    """What the manifest says of the conversion. Counts are of the whole dataset, earlier appends included."""
    before = plan.base.conversion if plan.base else {}
    reasons = sum((Counter(each.reasons) for each in outcomes), Counter(before.get("reasons")))
    written = sum((each.written for each in outcomes), before.get("written", 0))
    sums = copy.deepcopy(before.get("sums", {}))
    for each in outcomes:
        add_numbers(sums, each.accounting)
    files = [*plan.kept_files, *_with_checksums(plan, outcomes)]
    audio = audio_files.tables_of(plan.base) if plan.base else []
    audio += [each.audio_files for each in outcomes if each.audio_files]
    return {
        "read": written + reasons.total(),
        "written": written,
        "rejected": reasons.total(),
        "reasons": dict(sorted(reasons.items(), key=lambda pair: (-pair[1], pair[0]))),
        "references": sum((each.references for each in outcomes), before.get("references", 0)),
        "accounting": plan.work.reader.summarise(copy.deepcopy(sums)),
        "config": plan.config,
        "sources": sources.save(plan.work.location, files, plan.named) | {"audio": audio},
        "warnings": _repeated_files(plan, files),
        "ledger": {"size": ledger.stat().st_size, "checksum": file_checksum(ledger)},
        "sums": sums,
        "guessed": plan.work.recipe.guessed,
        "identities": plan.identities,
        "job": plan.work.name,
    }


def _with_checksums(plan: JobPlan, outcomes: Sequence[Outcome]) -> list[SourceFile]:
    blocks: dict[tuple[str, int], str] = {}
    for task, outcome in zip(plan.tasks, outcomes, strict=True):
        blocks |= dict(zip(task.blocks, outcome.block_checksums, strict=True))
    return [each.with_checksum(blocks[path, block] for block in each.blocks) for path, each in plan.new_files.items()]


def _repeated_files(plan: JobPlan, files: Sequence[SourceFile]) -> list[str]:
    """A warning if named files are copies of each other. A first conversion takes all that it is given."""
    originals: dict[tuple[int, str | None], str] = {}
    copies = [
        (each.path, original)
        for each in files
        if each.path in plan.named and each.size and each.contents
        if (original := originals.setdefault((each.size, each.contents), each.path)) != each.path
    ]
    if not copies:
        return []
    more = f" {len(copies) - 1:,} more files repeat another." if len(copies) > 1 else ""
    return [printable(f"{copies[0][0]} holds the same bytes as {copies[0][1]}, so its rows are there twice.{more}")]


def _gather_ledger(plan: JobPlan, outcomes: Sequence[Outcome], path: Path) -> None:
    """Writes the base's rejections and the tasks' to a file."""
    location = plan.work.location
    with path.open("wb") as file:
        if plan.base:
            # In format 1, an append that was killed may have left more lines.
            stated = plan.base.conversion["ledger"]
            text = (location.read(LEDGER) or b"")[: stated["size"]]
            if checksum(text) != stated["checksum"]:
                raise location.damaged(LEDGER, "its checksum differs")
            file.write(text)
        for task, outcome in zip(plan.tasks, outcomes, strict=True):
            if outcome.ledger:
                key = plan.work.file(task, "jsonl")
                if checksum(text := location.read(key) or b"") != outcome.ledger:
                    raise DataError(f"{location / key} changed during the conversion. Run again.")
                file.write(text)


def _check_share(plan: JobPlan, outcomes: Sequence[Outcome], ledger: Path, lock: Lock) -> None:
    """Refuses too many rejections among this run's rows, so that a bad shard cannot hide behind a large dataset."""
    location, limit = plan.work.location, plan.config["max_rejected"]
    reasons = sum((Counter(each.reasons) for each in outcomes), Counter[str]())
    written = sum(each.written for each in outcomes)
    faults = {reason: count for reason, count in reasons.most_common() if reason not in plan.work.reader.deliberate}
    rejected, read = sum(faults.values()), written + reasons.total()
    if not rejected or (rejected / read <= limit and (written or plan.base)):
        return
    with ledger.open("rb") as file:
        file.seek(plan.base.conversion["ledger"]["size"] if plan.base else 0)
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
