"""A deliberate change: the next phase of a run takes over where the last one stands, and nothing is lost or repeated.

The examples that the open window has drawn are delivered first. After a removal they are planned again without those
that are gone, and the rest of the epoch keeps its order, with gaps. New data joins with the next epoch.
"""

import logging
from typing import Any

import numpy as np

from jaxdata.errors import StateError
from jaxdata.history.run import Run, list_paths, phase_of
from jaxdata.history.settings import settings_of
from jaxdata.history.sources import OpenSources
from jaxdata.history.state import EarlierSelection, Header, SavedVersion
from jaxdata.history.statistics import with_values
from jaxdata.layouts.latents import LatentStats
from jaxdata.plan import PLAN_VERSION
from jaxdata.plan.cursor import Cursor, Place, Take, Tally, WindowStart
from jaxdata.plan.filters import Filter
from jaxdata.plan.lineage import derives_from, lineage
from jaxdata.plan.source import BoundSource

_log = logging.getLogger("jaxdata")


def changed(sources: OpenSources, statistics: LatentStats | None, state: Any, skip_steps: int) -> tuple[Run, Cursor]:
    """The run under the sources' config and on their newest data, from where the state's run stands."""
    old, cursor = Run.from_state(sources, state, statistics, changing=True)
    header, cursor = _Change(old, cursor).take_over()
    run = _next_phase(old, header, cursor, 0)
    if not skip_steps:
        return run, cursor
    planner = run.planner
    *_, later = cursor, *planner.forward(cursor, cursor.step + skip_steps)
    skipped = np.subtract(planner.tallies(later), planner.tallies(cursor))
    tallies = tuple(Tally(*each) for each in (later.window.tallies - skipped).tolist())
    start = Cursor(later.step, later.window._replace(tallies=tallies))
    return _next_phase(old, header, start, later.step - cursor.step), start


def _next_phase(old: Run, header: Header, start: Cursor, skipped: int) -> Run:
    config = old.sources.config
    header = header.model_copy(update={"start": start}).after(old.header, phase_of(config, start.step, skipped))
    return Run(old.sources, config, header, old.statistics)


class _Change:
    def __init__(self, old: Run, cursor: Cursor) -> None:
        self._old, self._cursor = old, cursor
        self._sources, self._config = old.sources, old.sources.config
        self._settings = settings_of(self._config)
        self._going_on = [number for number in range(len(old.config.sources)) if number not in old.deleted]
        self._narrowed = {number for number in self._going_on if self._loses_examples(number)}
        """The sources that lose examples."""
        if self._narrowed and old.header.plan_version < PLAN_VERSION:
            self._narrowed = set(self._going_on)  # a removal needs today's rules, and they hold for all sources

    def take_over(self) -> tuple[Header, Cursor]:
        """The next phase's header, but for its `phases` and `start`, and its first cursor."""
        old, header = self._old, self._old.header.model_copy(update={"carried_from": None})
        if header.settings == self._settings and not self._narrowed and not self._has_new_data():
            return header, self._cursor
        if len(old.config.sources) > 1 and old.config.mixed != self._config.mixed:
            raise StateError(
                "Concatenated sources share their epochs and mixed ones do not, so a run cannot turn from one into the "
                "other. Keep the state's form: a `weight` for every source, or for none."
            )
        for number in self._narrowed:
            self._check_removal(number)
        start, after = self._rest_of_window()
        snapshots = tuple(self._versions(number, start, after) for number in range(len(self._config.sources)))
        update = {
            "plan_version": PLAN_VERSION if self._narrowed else header.plan_version,
            "settings": self._settings,
            "snapshots": snapshots,
            "list_files": header.list_files | list_paths(self._sources),
            "carried_from": self._cursor if self._narrowed and start.interruptions else None,
            "shapes": None,
        }
        if header.statistics and old.statistics:
            update["statistics"] = with_values(header.statistics, old.statistics, self._sources)
        header = header.model_copy(update=update)
        if self._narrowed:
            places = tuple(self._without_removed_document(stream, place) for stream, place in enumerate(after))
            carried = len(header.phases) if header.carried_from else 0
            start = WindowStart(start.number, 0, places, start.tallies, carried=carried)
        planner = Run(self._sources, self._config, header, old.statistics).planner
        if planner.mode.shapes_follow_data:
            header = header.model_copy(update={"shapes": planner.shapes})
        start = start._replace(tick=self._cursor.step * planner.ticks_per_step)
        planner.check_data_exists(start)
        return header, Cursor(self._cursor.step, start)

    def _has_new_data(self) -> bool:
        saved = self._old.header.snapshots
        return any(each.fingerprint != saved[number][-1].fingerprint for number, each in self._sources.newest.items())

    def _loses_examples(self, number: int) -> bool:
        source = self._old.planner.sources[number]
        # Plan version 1 lets a speaker who is filtered out return as a named reference.
        named = source.config.reference and source.config.reference.field
        leaks = bool(source.plan_version == 1 and named and source.filter.tests_names)
        return leaks or self._has_new_filter(number) or self._is_moved(number)

    def _has_new_filter(self, number: int) -> bool:
        return self._saved_filter(number) != self._settings["sources"][number].get("filter", {})

    def _saved_filter(self, number: int) -> dict[str, Any]:
        return self._old.header.settings["sources"][number].get("filter", {})

    def _is_moved(self, number: int) -> bool:
        return derives_from(self._sources.newest[number], self._old.header.snapshots[number][-1].fingerprint)

    def _rest_of_window(self) -> tuple[WindowStart, tuple[Place, ...]]:
        """What is left of the open window, and where the streams stand after it. Added sources begin at 0."""
        start, after = self._old.planner.interrupted(self._cursor)
        added_sources = len(self._config.sources) - len(start.tallies)
        added_streams = added_sources if self._config.mixed else 0
        # Credit keeps a small source's share across changes. It means nothing without a mixture, or in another unit.
        if len(after) == 1 or self._old.config.mix.by != self._config.mix.by:
            takes = tuple(take._replace(credit=0) for take in start.takes)
            start, after = start._replace(places=_without_credit(start.places), takes=takes), _without_credit(after)
        start = start._replace(
            places=(*start.places, *[Place()] * added_streams),
            tallies=(*start.tallies, *[Tally()] * added_sources),
            takes=(*start.takes, *[Take()] * added_streams) if start.takes else (),
        )
        return start, (*after, *[Place()] * added_streams)

    def _versions(self, number: int, start: WindowStart, after: tuple[Place, ...]) -> tuple[SavedVersion, ...]:
        """The versions of a source that the open window and all later ones draw from."""
        saved = self._old.header.snapshots
        versions = list(saved[number]) if number < len(saved) else []
        if number in self._sources.deleted:
            return tuple(versions) or (SavedVersion(0, ""),)
        versions = [each for each in versions if each.fingerprint]
        newest, source = self._sources.newest[number], self._config.source(number)
        if versions and versions[-1].fingerprint not in lineage(newest):
            raise StateError(f"{newest} has changed since this pipeline opened it. Make the pipeline again.")
        begins_anew = not versions or versions[-1].fingerprint != newest.fingerprint
        has_more = begins_anew and not (number in self._narrowed and self._is_moved(number))
        if number in self._narrowed:
            versions = [self._with_gaps(number, each) for each in versions]
            # A subset drawn anew would swap examples, so it keeps its first order for good.
            begins_anew = has_more or source.subset is None
        stream = number if self._config.mixed else 0
        if begins_anew:
            epoch = after[stream].epoch + bool(after[stream].position or after[stream].skip)
            versions = [
                *(each for each in versions if each.first_epoch < epoch),
                SavedVersion(epoch, newest.fingerprint),
            ]
            if has_more and source.epochs is not None and epoch >= source.epochs:
                _log.warning("%s: new data joins in epoch %d, which `epochs` does not reach.", newest, epoch + 1)
        # A carried window may hold examples of epochs that its streams have left.
        while len(versions) > 1 and versions[1].first_epoch <= start.places[stream].epoch and not start.carried:
            del versions[0]
        return tuple(versions)

    def _with_gaps(self, number: int, version: SavedVersion) -> SavedVersion:
        earlier = version.earlier or EarlierSelection(
            fingerprint=version.fingerprint,
            filter=self._saved_filter(number),
            plan_version=self._old.header.plan_version,
        )
        return SavedVersion(version.first_epoch, self._sources.newest[number].fingerprint, earlier)

    def _without_removed_document(self, stream: int, place: Place) -> Place:
        """A stream that stands inside a removed document goes on at the start of the next."""
        if not place.skip or stream in self._old.deleted:
            return place
        document = self._old.planner.streams[stream].draw(place, 1, ()).examples
        number = int(document.source[0])
        if number not in self._narrowed:
            return place
        old, new = self._old.planner.sources[number], self._sources.bind_newest(number)
        record = new.snapshot.find(old.snapshot.id_hashes(document.record))
        return place if new.selection.eligible.places(record)[0] >= 0 else place._replace(skip=0)

    def _check_removal(self, number: int) -> None:
        old, new = self._old.planner.sources[number], self._sources.bind_newest(number)
        old_filter = Filter(old.snapshot, old.config.filter, old.audio_fields)
        has_new_filter, needs_same_sizes = self._has_new_filter(number), self._is_moved(number) and new.divides_records
        for records in new.selection.eligible.chunks() if has_new_filter or needs_same_sizes else ():
            before = old.snapshot.find(new.snapshot.id_hashes(records))
            records, before = records[before >= 0], before[before >= 0]
            if has_new_filter and len(returning := records[~old_filter.passes(before)]):
                raise StateError(
                    f"The filter of source {number} is looser than the state's: it would bring back example "
                    f"{_first_id(new, returning)!r}. A run's filter can only become tighter. Keep the state's "
                    "conditions and add to them, or start a new run."
                )
            if needs_same_sizes and len(resized := records[(old.sizes.own(before) != new.sizes.own(records)).any(1)]):
                raise StateError(
                    f"Example {_first_id(new, resized)!r} has another length in {new.snapshot} than the run knows. "
                    "This run cuts its examples by length, so it cannot tell what is left of them. Derive the dataset "
                    "with the same tokenizer and codec, or start a new run."
                )


def _without_credit(places: tuple[Place, ...]) -> tuple[Place, ...]:
    return tuple(place._replace(credit=0) for place in places)


def _first_id(source: BoundSource, records: np.ndarray) -> str:
    return source.snapshot.ids(records[:1])[0]
