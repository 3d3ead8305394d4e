"""A deliberate change: works out the header of the next phase from the config, the newest data and the saved run."""

import logging
from collections.abc import Collection
from typing import Any

import numpy as np

from jaxdata.errors import DataError, StateError
from jaxdata.history import guards
from jaxdata.history.binding import History
from jaxdata.history.handover import Leftovers
from jaxdata.history.header import EarlierSelection, SavedSource, SavedVersion, StateHeader
from jaxdata.history.released import ReleasedStart
from jaxdata.history.resuming import check_stages, resumed
from jaxdata.history.run import NEVER, Run
from jaxdata.history.settings import differences_between, settings_of
from jaxdata.history.sources import OpenSources
from jaxdata.history.statistics import with_values
from jaxdata.history.streams import PoolKey, pool_of, version_at
from jaxdata.history.versions import FIRST_PAGED_FORMAT, PLAN_VERSION
from jaxdata.layouts.latents import LatentStats
from jaxdata.plan.cursor import Cursor, Tally
from jaxdata.plan.lineage import derives_from, lineage
from jaxdata.plan.pages import Pooling

_log = logging.getLogger("jaxdata")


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
    """Sources are named by their number in the new list, which is the config's and then those that it has dropped."""

    def __init__(self, old: Run, cursor: Cursor, allow: Collection[str]) -> None:
        self._old, self._cursor, self._allow = old, cursor, allow
        self._sources, self._config, header = old.sources, old.sources.config, old.header
        self._leftovers = Leftovers(old, cursor)
        self._earlier = {number: header.numbers[serial] for serial, number in old.history.listed.items()}
        """For each source that the run knows, its number so far."""
        dropped = [earlier for earlier in range(len(header.snapshots)) if earlier not in self._earlier.values()]
        self._listed = len(self._config.sources)
        self._earlier |= dict(enumerate(dropped, self._listed))
        self._count = self._listed + len(dropped)
        self._settings = settings_of(self._config)
        going_on = [number for number in self._earlier if number < self._listed]
        self._narrowed = {number for number in going_on if self._has_new_filter(number) or self._is_moved(number)}
        """The sources that may lose examples."""
        self._plan_version = PLAN_VERSION if self._takes_todays_rules(going_on) else header.plan_version
        if self._plan_version != header.plan_version:
            self._narrowed = set(going_on)

    def next_phase(self, skips: bool) -> tuple[Run, Cursor]:
        old, cursor = self._old, self._cursor
        if len(old.config.sources) > 1 and old.config.mixed != self._config.mixed:
            raise StateError(
                "Concatenated sources share their epochs and mixed ones do not, so a run cannot turn from one into the "
                "other. Keep the state's form: a `weight` for every source, or for none."
            )
        self._check()
        header = self._header()
        listed = {saved.serial: number for number, saved in enumerate(header.saved_sources[: self._listed])}
        history = History(self._sources, header, listed, old.statistics)
        config = history.config(header)
        in_place = dict(enumerate(range(self._count)))
        found = differences_between(old.config, config.in_stage(header.stage), in_place, self._count)
        same_data = header.snapshots == old.header.snapshots and header.numbers == old.header.numbers
        same_data &= header.states_lengths == old.header.states_lengths
        if not same_data or any(not key.endswith(".name") for key, _, _ in found):
            return old.succeeded_by(header, history, cursor, config, self._leftovers)
        if skips and header.as_json() == old.header.as_json():
            return old, cursor
        return old.going_on(header, history, cursor, config, skipped=0), cursor

    def _header(self) -> StateHeader:
        """The next phase's header, but for its `phases`."""
        old, header, sources = self._old, self._old.header, self._sources
        serials = iter(range(len(header.snapshots), NEVER))
        saved, settings = [], list(self._settings["sources"])
        for number in range(self._count):
            earlier = self._earlier.get(number)
            source = SavedSource(serial=next(serials)) if earlier is None else header.saved_sources[earlier]
            if number < self._listed:
                saved.append(source.model_copy(update=sources.described(number)))
            else:
                saved.append(source.model_copy(update={"dropped": True}))
                settings.append(self._saved_settings(number) | ({"weight": 0} if self._config.mixed else {}))
        origin = header.statistics
        return header.replace(
            plan_version=self._plan_version,
            settings=self._settings | {"sources": settings},
            snapshots=tuple(map(self._versions, range(self._count))),
            sources=tuple(saved),
            stage=self._stage(),
            statistics=origin and old.statistics and with_values(origin, old.statistics, self._count),
            transformed=sources.transform is not None,
            states_lengths=sources.stated_lengths is not None,
            list_files=header.list_files | sources.list_paths,
        )

    def _stage(self) -> int:
        """How many of the config's stages have begun. One that the run has reached stays so."""
        stages, count = self._config.stages, self._old.header.stage
        if [(each.step, each.positions) for each in stages[:count]] != [
            (each.step, each.positions) for each in self._old.staged_config.stages[:count]
        ]:
            count = 0
        positions = sum(tally.positions for tally in self._old.planner.tallies(self._cursor))
        for stage in stages[count:]:
            if self._cursor.step < (stage.step or 0) or positions < (stage.positions or 0):
                break
            count += 1
        return count

    def _check(self) -> None:
        for number in self._sources.newest:
            if number not in self._earlier or not self._saved_versions(number)[-1].fingerprint:
                guards.check_added(self._old, self._sources.bound_newest[number], self._allow)
            elif number in self._narrowed:
                guards.check_narrowed(self._old, self._earlier[number], self._sources.bound_newest[number], self._allow)

    # What has changed

    def _saved_settings(self, number: int) -> dict[str, Any]:
        settings: dict[str, Any] = self._old.header.settings["sources"][self._earlier[number]]
        return settings

    def _saved_versions(self, number: int) -> list[SavedVersion]:
        return list(self._old.header.snapshots[self._earlier[number]]) if number in self._earlier else []

    def _has_new_filter(self, number: int) -> bool:
        return self._saved_settings(number).get("filter", {}) != self._settings["sources"][number].get("filter", {})

    def _is_moved(self, number: int) -> bool:
        newest = self._sources.newest.get(number)
        return newest is not None and derives_from(newest, self._saved_versions(number)[-1].fingerprint)

    def _takes_todays_rules(self, going_on: list[int]) -> bool:
        """A run of an earlier release takes them once it finds a dataset with today's index."""
        if any(each.manifest.format_version >= FIRST_PAGED_FORMAT for each in self._sources.newest.values()):
            return True
        # Plan version 1 lets a speaker who is filtered out return as a named reference.
        sources = [self._sources.bound_newest[number] for number in going_on if number in self._sources.newest]
        leaks = any(
            each.config.reference and each.config.reference.field and each.filter.tests_names for each in sources
        )
        return self._old.header.plan_version == 1 and (leaks or bool(self._narrowed))

    # The versions of each source

    def _versions(self, number: int) -> tuple[SavedVersion, ...]:
        """The versions of a source that the run draws from, from the open window on."""
        versions, newest = self._saved_versions(number), self._sources.newest.get(number)
        is_new = not versions or not versions[-1].fingerprint
        if is_new and (self._config.mixed or newest is None):
            return (SavedVersion(0, newest.fingerprint if newest else "", None, self._pooling(number)),)
        if number >= self._listed:
            return tuple(versions if self._config.mixed or versions[-1].dropped else self._dropped(number, versions))
        fingerprint = newest.fingerprint if newest else versions[-1].fingerprint
        if newest and versions and versions[-1].fingerprint not in lineage(newest):
            raise StateError(f"{newest} has changed since this pipeline opened it. Make the pipeline again.")

        has_more = (
            is_new or versions[-1].dropped or (versions[-1].fingerprint != fingerprint and not self._is_moved(number))
        )
        joining = self._joining(number, versions) if has_more else None
        if number in self._narrowed:
            versions = [self._with_gaps(each, fingerprint) for each in versions]
        # A subset that is drawn anew would swap examples, so it keeps its first order for good.
        if has_more or (number in self._narrowed and self._config.source(number).subset is None):
            epoch = joining.first_epoch + 1 if joining else self._next_epoch(number)
            begins = joining.begins if joining else (epoch, 0)
            versions = [each for each in versions if each.begins < begins] + ([joining] if joining else [])
            versions.append(SavedVersion(epoch, fingerprint, None, self._pooling(number)))
            if has_more and not joining and epoch >= (self._config.source(number).epochs or NEVER):
                _log.warning("%s: new data joins in epoch %d, which `epochs` does not reach.", newest, epoch + 1)
        return self._still_needed(number, versions)

    def _with_gaps(self, version: SavedVersion, fingerprint: str) -> SavedVersion:
        header = self._old.header
        earlier = version.earlier or EarlierSelection(
            fingerprint=version.fingerprint, plan_version=header.plan_version, phase=len(header.phases) - 1
        )
        return (
            version
            if version.dropped and not version.earlier
            else version._replace(fingerprint=fingerprint, earlier=earlier)
        )

    def _dropped(self, number: int, versions: list[SavedVersion]) -> list[SavedVersion]:
        """A source that leaves a concatenation leaves gaps in the epoch that is running."""
        last = versions[-1]
        gone = SavedVersion(self._next_epoch(number), last.fingerprint, None, last.pooling, dropped=True)
        running = [each for each in versions if each.begins < gone.begins]
        return [*(self._with_gaps(each, each.fingerprint)._replace(dropped=True) for each in running), gone]

    def _still_needed(self, number: int, versions: list[SavedVersion]) -> tuple[SavedVersion, ...]:
        """Appended data may prolong the epoch before the one in which the stream stands, so that one stays too."""
        epoch = self._cursor.window.places[self._stream(number)].epoch
        is_in_released_window = isinstance(self._cursor.window, ReleasedStart)
        past = [at for at, each in enumerate(versions) if each.first_epoch < epoch and not each.first_pool]
        return tuple(versions[past[-1] :] if past and not is_in_released_window else versions)

    def _stream(self, number: int) -> int:
        """A source's stream in the phase that ends."""
        return self._earlier[number] if self._old.config.mixed and number in self._earlier else 0

    def _next_epoch(self, number: int) -> int:
        """The first epoch of which a source's stream has drawn nothing."""
        place = self._leftovers.place(self._stream(number))
        return place.epoch + bool(place.pool or place.position or (place.skip and not place.carried))

    def _pooling(self, number: int) -> Pooling | None:
        """A stream keeps its pooling, unless it comes from a release that had no pools."""
        header = self._old.header
        if self._plan_version < PLAN_VERSION:
            return None
        if header.plan_version < PLAN_VERSION or (self._config.mixed and number not in self._earlier):
            return self._sources.pooling(number) if number < self._listed else None
        return header.snapshots[self._stream(number)][-1].pooling

    # Data that joins the running epoch

    def _joining(self, number: int, versions: list[SavedVersion]) -> SavedVersion | None:
        """The version under which a source's new records join the running epoch, if they can."""
        source, newest = self._config.source(number), self._sources.newest[number]
        if source.subset is not None or (source.context and source.context.windows):
            return None  # its examples are chosen from the whole dataset, or joined from all over it
        try:
            begins = self._first_unopened_pool(number)
        except DataError:
            return None
        if begins is None:
            return None
        first_record = 0
        if running := version_at(versions, begins):
            known = running.ordered_fingerprint if self._only_grew(number, begins) else running.fingerprint
            if running.dropped or known not in newest.manifest.history:
                return None
            first_record = self._sources.snapshot(newest, known, str(number)).record_count
            if running.begins == begins:
                first_record = running.first_record
        pooling = self._old.streams[self._stream(number)].span_at(begins).pooling
        return SavedVersion(begins[0], newest.fingerprint, None, pooling, begins[1], first_record)

    def _first_unopened_pool(self, number: int) -> PoolKey | None:
        """Where in the running epoch a source's stream takes new pages. None if no epoch is running."""
        at = self._stream(number)
        stream, place = self._old.streams[at], self._leftovers.place(at)
        epoch = self._next_epoch(number) - 1
        is_over = place.epoch >= (self._config.source(number).epochs or NEVER)
        if epoch < place.epoch and not (epoch >= 0 and (is_over or place.carried or self._leftovers.in_window(at))):
            return None
        last = stream.span_at((epoch, NEVER))
        peers = [number] if self._config.mixed else [each for each in self._sources.newest if each in self._earlier]
        # Pages of a dataset and of one that was derived from it cannot share a pool, so the new ones then come last.
        if epoch < place.epoch or not all(self._only_grew(each, (epoch, NEVER)) for each in peers):
            return epoch, last.end_pool
        is_open = bool(place.position or (place.skip and not place.carried))
        return max((epoch, pool_of(place)[1] + is_open), last.begins)

    def _only_grew(self, number: int, pool: PoolKey) -> bool:
        """Whether the records that a pool's order was made of have the same numbers in the newest data."""
        running, newest = version_at(self._saved_versions(number), pool), self._sources.newest[number]
        return running is None or running.ordered_fingerprint in (newest.fingerprint, *newest.manifest.history)
