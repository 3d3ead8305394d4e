"""From the outcomes of all tasks to a published dataset, with its ledger and the config that it used."""

import copy
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import yaml

from converters.auditing.duplicates import leak_warning
from converters.jobs import ledger, sources
from converters.jobs.lock import Lock
from converters.jobs.plan import JobPlan
from converters.jobs.sources import SourceFile, SourceList
from converters.jobs.work import Executor, Outcome, add_numbers
from jaxdata.errors import DataError, printable
from jaxdata.store.format.manifest import LEDGER, Manifest
from jaxdata.store.format.notes import ConversionNotes
from jaxdata.store.io.location import Location
from jaxdata.store.io.remote import Version
from jaxdata.store.reading.snapshot import Snapshot
from jaxdata.store.writing.commit import commit
from jaxdata.store.writing.shard import SCRATCH

CONFIG = "config.yaml"
_COMPARED_AT_AN_APPEND = 5_000_000


def finish(
    plan: JobPlan,
    outcomes: Sequence[Outcome],
    previous: Manifest | None,
    version: Version | None,
    lock: Lock,
    executor: Executor,
) -> Manifest:
    """Publishes in place of `previous`, whose manifest has this version. Until then, readers see that dataset."""
    work, location = plan.work, plan.work.location
    for path, now in sources.stat_all(plan.new_files).items():
        if now != plan.new_files[path]:
            raise DataError(f"{path} changed during the conversion. Run again once it is at rest.")
    lock.confirm()
    with scratch_folder(location) as folder:
        rejects, config = Path(folder, LEDGER), Path(folder, CONFIG)
        with location.naming(SCRATCH, "write"):
            ledger.gather(plan, outcomes, rejects)
            config.write_text(yaml.safe_dump(plan.config, sort_keys=False, allow_unicode=True), encoding="utf-8")
        ledger.check_share(plan, outcomes, rejects, lock)
        for key, text in work.recipe.tokenizers.items():
            location.write(key, text)
        shards = [*(plan.base.shards if plan.base else ()), *(shard for each in outcomes for shard in each.shards)]
        manifest = work.build_snapshot(
            shards, _conversion_notes(plan, outcomes, rejects), plan.base, outcomes, executor
        )
        if plan.base and manifest.conversion.derived_from is None:
            _refuse_removed_ids(Snapshot.of(location, manifest), plan.base)
        manifest = _with_leak_warning(location, manifest, plan.base)
        companions = {path.name: path for path in (rejects, config) if path.exists()}
        return commit(location, manifest, companions, previous, version, lock.confirm)


def _refuse_removed_ids(appended: Snapshot, base: Manifest) -> None:
    """An append cannot repeat an id of `base`, so a new example with an id of an ancestor is one that was removed."""
    records = np.arange(base.columns["split"].count, appended.record_count) if base.ancestors else np.arange(0)
    for fingerprint in base.ancestors:
        returning = records[Snapshot(appended.location.url, fingerprint).find(appended.id_hashes(records)) >= 0]
        if len(returning):
            raise DataError(
                f"The example {appended.ids(returning[:1])[0]!r} was removed from {appended}, and this append would "
                "bring it back. Take it out of the new source files."
            )


def _with_leak_warning(location: Location, manifest: Manifest, base: Manifest | None) -> Manifest:
    """An append to a large dataset compares only its own examples, so that its time follows what it adds."""
    first_shard = base.shard_count if base and base.count > _COMPARED_AT_AN_APPEND else 0
    warning = leak_warning(Snapshot.of(location, manifest), first_shard)
    if warning is None:
        return manifest
    notes = manifest.conversion
    notes = notes.model_copy(update={"warnings": (*notes.warnings, warning)})
    return manifest.model_copy(update={"conversion": notes})


def scratch_folder(location: Location) -> tempfile.TemporaryDirectory[str]:
    """A temporary folder, on the output's own file system if it has one."""
    with location.naming(SCRATCH, "write"):
        scratch = location.folder and location.folder / SCRATCH
        if scratch:
            scratch.mkdir(exist_ok=True)
        return tempfile.TemporaryDirectory(dir=scratch)


def _conversion_notes(plan: JobPlan, outcomes: Sequence[Outcome], rejects: Path) -> ConversionNotes:
    """What the manifest says of the conversion. Counts are of the whole dataset, earlier appends included."""
    work, before = plan.work, plan.base.conversion if plan.base else ConversionNotes()
    reasons = sum((Counter(each.reasons) for each in outcomes), Counter(before.reasons))
    sums = copy.deepcopy(before.sums)
    for each in outcomes:
        add_numbers(sums, each.accounting)
    files = [*plan.kept.files, *_with_checksums(plan, outcomes)]
    audio_tables = [*plan.kept.audio_tables, *(each.audio_files for each in outcomes if each.audio_files)]
    listed = SourceList(files, plan.kept.named, audio_tables)
    with work.location.naming(SCRATCH, "write"):
        first_ledger, later_ledgers = ledger.add(work.location, before, rejects)
    return ConversionNotes(
        written=before.written + sum(each.written for each in outcomes),
        reasons=dict(sorted(reasons.items(), key=lambda pair: (-pair[1], pair[0]))),
        references=before.references + sum(each.references for each in outcomes),
        accounting=work.reader.summarise(copy.deepcopy(sums)),
        sums=sums,
        warnings=_repeated_files(plan, files),
        config=plan.config,
        guessed=work.recipe.guessed,
        drawn_splits=_drawn_splits(plan, outcomes, before),
        identities=plan.identities,
        sources=sources.save(work.location, listed, before.sources if plan.base else None),
        ledger=first_ledger,
        later_ledgers=later_ledgers,
        job=work.name,
    )


def _drawn_splits(plan: JobPlan, outcomes: Sequence[Outcome], before: ConversionNotes) -> tuple[str, ...]:
    shares = plan.work.recipe.split if isinstance(plan.work.recipe.split, dict) else {}
    published = {name for each in outcomes for name in each.own_splits}
    return tuple(
        name for name in (shares if before.drawn_splits is None else before.drawn_splits) if name not in published
    )


def _with_checksums(plan: JobPlan, outcomes: Sequence[Outcome]) -> list[SourceFile]:
    blocks: dict[tuple[str, int], str] = {}
    for task, outcome in zip(plan.tasks, outcomes, strict=True):
        blocks |= dict(zip(task.blocks, outcome.block_checksums, strict=True))
    return [each.with_checksum(blocks[path, block] for block in each.blocks) for path, each in plan.new_files.items()]


def _repeated_files(plan: JobPlan, files: Sequence[SourceFile]) -> tuple[str, ...]:
    """A warning if named files are copies of each other. A first conversion takes all that it is given."""
    originals: dict[tuple[int, str | None], str] = {}
    copies = [
        (each.path, original)
        for each in files
        if each.path in plan.kept.named and each.size and each.contents and plan.work.reader.holds_rows(each.path)
        if (original := originals.setdefault((each.size, each.contents), each.path)) != each.path
    ]
    if not copies:
        return ()
    more = f" {len(copies) - 1:,} more files repeat another." if len(copies) > 1 else ""
    return (printable(f"{copies[0][0]} holds the same bytes as {copies[0][1]}, so its rows are there twice.{more}"),)
