"""Refuses a change that would bring a removed example back, alter what a batch means, or have no effect.

A removal is a fact about examples. So these checks compare which examples two filters pass on two datasets, and look at
the spelling of the filters only to spare that work.
"""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from jaxdata.errors import ConfigError, DataError, StateError
from jaxdata.history.compatibility import differing_meanings
from jaxdata.history.header import StateHeader
from jaxdata.history.run import Run
from jaxdata.history.versions import rules_of
from jaxdata.plan.conditions import Condition, Conditions, values_of
from jaxdata.plan.config import PipelineConfig
from jaxdata.plan.filters import Filter
from jaxdata.plan.lineage import lineage, same_records
from jaxdata.plan.pages import PAGE, SMALL_SOURCE, pages_between, records_of, spread
from jaxdata.plan.source import BoundSource
from jaxdata.store.reading.snapshot import Snapshot

MEANINGS = ("tokenizer", "codec", "classes", "transform")
"""What `change` refuses to alter, unless it is named in `allow`."""


def check_transform(old: Run, allow: Collection[str]) -> None:
    if unknown := [each for each in allow if each not in MEANINGS]:
        raise ConfigError(f"allow: expected a list of some of {list(MEANINGS)}, found {unknown[0]!r}.")
    if old.header.transformed and old.sources.transform is None and "transform" not in allow:
        raise StateError(
            "The run has a `transform`, and this pipeline has none. Pass it to `from_config`, or if it is meant to go, "
            'call `change(state, allow=["transform"])`.'
        )


def check_not_overruled(run: Run, config: PipelineConfig, stage_count: int) -> None:
    """Refuses a new value that would be ignored, because one of the stages that have begun sets the same key."""
    given_before, held_before = _staged_keys(run.staged_config), _staged_keys(run.config)
    held = _staged_keys(config.in_stage(stage_count))
    for key, value in _staged_keys(config).items():
        if given_before.get(key, value) != value != held[key] == held_before[key]:
            raise StateError(
                f"The new {key} would have no effect, because a stage that has begun sets it to {held[key]}. Change it "
                "in that stage, or add a stage after it."
            )


def _staged_keys(config: PipelineConfig) -> dict[str, Any]:
    """The values that a stage can set."""
    keys = {f"`batch.{key}`": value for key, value in config.batch} | {"`mix.temperature`": config.mix.temperature}
    return keys | {
        f"weight of source {name}": each.weight for name, each in zip(config.names, config.sources, strict=True)
    }


def check_narrowed(run: Run, number: int, new: BoundSource, allow: Collection[str]) -> None:
    """Checks a source of the run that goes on under another filter, or on a derived dataset."""
    old, name = run.newest(number), run.config.names[number]
    is_moved = old.snapshot.fingerprint not in (new.snapshot.fingerprint, *new.snapshot.manifest.history)
    if is_moved:
        _check_meaning(old, new, allow)
    if is_moved or not _is_tighter(old.config.filter, new.config.filter):
        _check_nothing_returns(old, new, _first_filter(run, number), name)
    if is_moved and new.divides_records:
        _check_same_sizes(old, new)


def check_added(run: Run, new: BoundSource, allow: Collection[str]) -> None:
    """Checks a source that joins the run. It may read a dataset from which another source has lost examples."""
    _check_meaning(next(filter(None, run.planner.sources)), new, allow)
    related = set(lineage(new.snapshot))
    for number, versions in enumerate(run.header.snapshots):
        with contextlib.suppress(DataError):
            if versions[-1].fingerprint and related.intersection(lineage(run.newest(number).snapshot)):
                _check_holds_nothing_removed(run, number, new)


def _check_meaning(old: BoundSource, new: BoundSource, allow: Collection[str]) -> None:
    for meaning, before, now in differing_meanings(old, new):
        if meaning not in allow:
            raise StateError(
                f"The run has trained on {before}, and {new.snapshot} has {now}, so the same numbers in a batch would "
                f'mean something else. If that is meant, call `change(state, allow=["{meaning}"])`.'
            )


def _is_tighter(old: Conditions, new: Conditions) -> bool:
    """Whether the spelling alone shows that `new` passes nothing that `old` does not."""
    return all(name in new and _implies(new[name], condition) for name, condition in old.items())


def _implies(new: Condition, old: Condition) -> bool:
    if old.min is not None and (new.min is None or new.min < old.min):
        return False
    if old.max is not None and (new.max is None or new.max > old.max):
        return False
    for key, listed in old.lists.items():
        if key not in new.lists:
            return False
        before, now = set(values_of(listed)), set(values_of(new.lists[key]))
        if not (now <= before if key == "among" else before <= now):
            return False
    return True


def _first_filter(run: Run, number: int) -> Conditions:
    serial = run.header.saved_sources[number].serial
    return run.history.filter(next(each for each in run.history.headers() if serial in each.numbers), serial)


def _check_nothing_returns(old: BoundSource, new: BoundSource, first: Conditions, name: str) -> None:
    """Looks at the records of all splits, since a later dataset may move them into the run's."""
    # A bound that has held from the start removed nothing, so new scores or lengths may take examples across it.
    standing = {
        key
        for key, condition in first.items()
        if not condition.lists and all(each.config.filter.get(key) == condition for each in (old, new))
    }
    # An id means the same in every dataset, so there the spelling does tell.
    tests_ids = all("id" in each.config.filter and "id" not in each.snapshot.fields for each in (old, new))
    keeps_ids_out = tests_ids and _implies(new.config.filter["id"], old.config.filter["id"])
    if old.config.filter.keys() - standing <= ({"id"} if keeps_ids_out else set()):
        return
    before, now = (
        Filter(source.snapshot, _without(source.config.filter, standing), source.audio_fields, new.rules)
        for source in (old, new)
    )
    for records, earlier in _shared_records(new.snapshot, old.snapshot):
        returns = now.passes(records) & ~before.passes(earlier)
        if new.config.reference and new.config.reference.field:
            returns |= now.passes_by_name(records) & ~before.passes_by_name(earlier)
        if returns.any():
            raise StateError(
                f"The filter of source {name} is looser on {new.snapshot} than the state's was: it would bring back "
                f"example {_first_id(new, records[returns])!r}. What a run has left out stays out. Keep the state's "
                "conditions and add to them. If the dataset has new names or values, filter by those too."
            )


def _check_same_sizes(old: BoundSource, new: BoundSource) -> None:
    """A field that was written anew lies in a new column group. If none was, a sample of a large dataset will do."""
    before, now = (
        {name: group.number for group in source.snapshot.manifest.column_groups for name in group.fields}
        for source in (old, new)
    )
    is_rewritten = any(before.get(name) != now.get(name) for name in new.layout.fields)
    for records, earlier in _shared_records(new.snapshot, old.snapshot, sample=not is_rewritten):
        resized = records[(old.sizes.own(earlier) != new.sizes.own(records)).any(axis=1)]
        if len(resized := resized[new.selection.eligible(resized)]):
            raise StateError(
                f"Example {_first_id(new, resized)!r} has another length in {new.snapshot} than the run knows. "
                "This run cuts its examples by length, so it cannot tell what is left of them. Derive the dataset "
                "with the same tokenizer and codec, or start a new run."
            )


def _check_holds_nothing_removed(run: Run, number: int, new: BoundSource) -> None:
    """An example is removed if a source of the run had it once, and has it no longer."""
    old, serial = run.newest(number), run.header.saved_sources[number].serial
    first_headers: dict[str, StateHeader] = {}
    for header in (each for each in run.history.headers() if serial in each.numbers):
        first_headers.setdefault(header.snapshots[header.numbers[serial]][-1].fingerprint, header)
    for fingerprint, header in first_headers.items():
        conditions = run.sources.with_lists(run.history.filter(header, serial), run.header.list_files)
        if not fingerprint or (fingerprint, conditions) == (old.snapshot.fingerprint, old.config.filter):
            continue
        snapshot = run.sources.snapshot(run.history.dataset(serial), fingerprint, run.config.names[number])
        then = Filter(snapshot, conditions, old.audio_fields, rules_of(header.plan_version))
        for records, earlier in _shared_records(new.snapshot, snapshot):
            records = records[then.passes(earlier) & new.filter.passes(records)]
            still = same_records(records, new.snapshot, old.snapshot)
            is_removed = still < 0
            is_removed[~is_removed] = ~old.filter.passes(still[~is_removed])
            if is_removed.any():
                raise StateError(
                    f"The new source {new.snapshot} would bring back example {_first_id(new, records[is_removed])!r}, "
                    f"which was removed from source {run.config.names[number]}. Give it a `filter` that leaves out the "
                    "removed examples too."
                )


def _shared_records(
    snapshot: Snapshot, other: Snapshot, sample: bool = False
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The records that two related datasets both have, by their numbers in each, a bounded number at a time."""
    pages = pages_between(0, snapshot.record_count, PAGE)
    for records in records_of(spread(pages, SMALL_SOURCE // PAGE) if sample else pages):
        theirs = same_records(records, snapshot, other)
        yield records[theirs >= 0], theirs[theirs >= 0]


def _without(conditions: Conditions, keys: Collection[str]) -> Conditions:
    return {key: condition for key, condition in conditions.items() if key not in keys}


def _first_id(source: BoundSource, records: np.ndarray) -> str:
    return source.snapshot.ids(records[:1])[0]
