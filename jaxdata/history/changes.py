"""A deliberate change: works out the header of the next phase from the config, the newest data and the saved run."""

import itertools
from collections.abc import Collection
from typing import Any

import numpy as np

from jaxdata.errors import StateError
from jaxdata.history import guards
from jaxdata.history.binding import History
from jaxdata.history.data_versions import SourceChange
from jaxdata.history.handover import Leftovers, ends_a_chain
from jaxdata.history.header import SavedSource, StateHeader
from jaxdata.history.resuming import check_stages, resumed
from jaxdata.history.run import Run
from jaxdata.history.settings import differences_between, settings_of
from jaxdata.history.sources import OpenSources
from jaxdata.history.statistics import with_values
from jaxdata.history.versions import FIRST_PAGED_FORMAT, PLAN_VERSION
from jaxdata.layouts.latents import LatentStats
from jaxdata.plan.config import PipelineConfig
from jaxdata.plan.cursor import Cursor, Tally


def changed(
    sources: OpenSources, statistics: LatentStats | None, state: Any, skip_steps: int, allow: Collection[str]
) -> tuple[Run, Cursor]:
    """The run under the sources' config and on their newest data, from where the state's run stands."""
    old, cursor = resumed(sources, state, statistics, changing=True)
    guards.check_transform(old, allow)
    run, cursor = _Change(old, cursor, allow).next_phase(skips=skip_steps > 0)
    check_stages(run)
    return _skipping(run, cursor, cursor.step + skip_steps) if skip_steps else (run, cursor)


def _skipping(run: Run, cursor: Cursor, step: int) -> tuple[Run, Cursor]:
    """Goes on at a later step, through any stages on the way. What is passed over counts for no source."""
    before, later = np.array(run.planner.tallies(cursor)), cursor
    while True:
        *_, later = later, *run.forward(later, step)
        if later.step >= step or (following := run.following(later)) is None:
            break
        run, later = following
    skipped = run.planner.tallies(later) - before
    tallies = tuple(Tally(*each) for each in (later.window.tallies - skipped).tolist())
    start = Cursor(later.step, later.window._replace(tallies=tallies))
    return run.going_on(run.header, run.history, start, run.staged_config, later.step - cursor.step), start


class _Change:
    """Makes one change. The next phase lists the config's sources, and then those that the config has dropped."""

    def __init__(self, old: Run, cursor: Cursor, allow: Collection[str]) -> None:
        self._old, self._cursor, self._allow = old, cursor, allow
        self._sources, self._config, header = old.sources, old.sources.config, old.header
        self._leftovers, self._settings = Leftovers(old, cursor), settings_of(self._config)
        earlier = {number: header.numbers[serial] for serial, number in old.history.listed.items()}
        places: list[tuple[int | None, int | None]] = [(at, earlier.get(at)) for at in range(len(self._config.sources))]
        places += [(None, at) for at in range(len(header.snapshots)) if at not in earlier.values()]
        self._changes = [SourceChange(self._leftovers, *each) for each in places]
        going_on = [each for each in self._changes if each.number in earlier]
        self._narrowed = {each for each in going_on if each.is_moved or self._has_new_filter(each)}
        """The sources that may lose examples."""
        self._plan_version = PLAN_VERSION if self._takes_todays_rules() else header.plan_version
        if self._plan_version != header.plan_version:
            self._narrowed = set(going_on)

    def next_phase(self, skips: bool) -> tuple[Run, Cursor]:
        old, cursor = self._old, self._cursor
        if len(old.config.sources) > 1 and old.config.mixed != self._config.mixed:
            raise StateError(
                "Concatenated sources share their epochs and mixed ones do not, so a run cannot turn from one into the "
                "other. Keep the state's form: a `weight` for every source, or for none."
            )
        guards.check_not_overruled(old, self._config, min(old.header.stage, self._stage()))
        self._check()
        header = self._header()
        if skips and header.replace(stage=old.header.stage).as_json() == old.header.as_json():
            return old, cursor  # a stage that begins here is then entered as the original run enters it
        listed = {saved.serial: number for number, saved in enumerate(header.saved_sources) if not saved.dropped}
        history = History(self._sources, header, listed, old.statistics)
        config = history.config(header)
        if not self._keeps_the_plan(header, config):
            return old.succeeded_by(header, history, config, self._leftovers)
        return old.going_on(header, history, cursor, config, skipped=0), cursor

    def _keeps_the_plan(self, header: StateHeader, config: PipelineConfig) -> bool:
        """Whether the change is only to names, paths or later stages, so that the open window stays as it is."""
        old, count = self._old.header, len(self._changes)
        if (header.snapshots, header.numbers, header.states_lengths) != (
            old.snapshots,
            old.numbers,
            old.states_lengths,
        ):
            return False
        found = differences_between(
            self._old.config, config.in_stage(header.stage), dict(enumerate(range(count))), count
        )
        # The window that ends a chain follows no weights, so new ones can wait for the next.
        weights_wait = ends_a_chain(self._old, self._cursor.window)
        return all(key.endswith(".name") or (weights_wait and _is_reweighting(key, *values)) for key, *values in found)

    def _header(self) -> StateHeader:
        """The next phase's header, but for its `phases`."""
        old, header, sources = self._old, self._old.header, self._sources
        serials = itertools.count(len(header.snapshots))
        saved, settings, versions = [], list(self._settings["sources"]), []
        for change in self._changes:
            source = (
                SavedSource(serial=next(serials)) if change.earlier is None else header.saved_sources[change.earlier]
            )
            if change.number is None:
                saved.append(source.model_copy(update={"dropped": True}))
                settings.append(
                    header.settings["sources"][change.earlier] | ({"weight": 0} if self._config.mixed else {})
                )
            else:
                saved.append(source.model_copy(update=sources.described(change.number)))
            peers = [change] if self._config.mixed else self._changes
            versions.append(change.versions(change in self._narrowed, self._plan_version, peers))
        origin = header.statistics
        return header.replace(
            plan_version=self._plan_version,
            settings=self._settings | {"sources": settings},
            snapshots=tuple(versions),
            sources=tuple(saved),
            stage=self._stage(),
            statistics=origin and old.statistics and with_values(origin, old.statistics, len(saved)),
            transformed=sources.transform is not None,
            states_lengths=sources.stated_lengths is not None,
            list_files=header.list_files | sources.list_paths,
        )

    def _stage(self) -> int:
        """How many of the config's stages have begun. One that the run has reached stays so."""
        stages, count = self._config.stages, self._old.header.stage
        before, now = (
            [(each.step, each.positions) for each in listed[:count]]
            for listed in (self._old.staged_config.stages, stages)
        )
        count = count if before == now else 0
        positions = sum(tally.positions for tally in self._old.planner.tallies(self._cursor))
        for stage in stages[count:]:
            if self._cursor.step < (stage.step or 0) or positions < (stage.positions or 0):
                break
            count += 1
        return count

    def _check(self) -> None:
        for number, source in self._sources.bound_newest.items():
            change = self._changes[number]
            if change.earlier is None or change.is_new:
                guards.check_added(self._old, source, self._allow)
            elif change in self._narrowed:
                guards.check_narrowed(self._old, change.earlier, source, self._allow)

    def _has_new_filter(self, change: SourceChange) -> bool:
        before, now = self._old.header.settings["sources"][change.earlier], self._settings["sources"][change.number]
        return bool(before.get("filter", {}) != now.get("filter", {}))

    def _takes_todays_rules(self) -> bool:
        """A run of an earlier release takes them once it finds a dataset with today's index."""
        if any(each.manifest.format_version >= FIRST_PAGED_FORMAT for each in self._sources.newest.values()):
            return True
        # Plan version 1 lets a speaker who is filtered out return as a named reference.
        sources = self._sources.bound_newest.values()
        leaks = any(
            each.config.reference and each.config.reference.field and each.filter.tests_names for each in sources
        )
        return self._old.header.plan_version == 1 and (leaks or bool(self._narrowed))


def _is_reweighting(key: str, before: Any, now: Any) -> bool:
    """Whether a difference is in the weight of a source that is drawn from both before and after."""
    return key.endswith((".weight", ".temperature")) and all(isinstance(each, float) and each for each in (before, now))
