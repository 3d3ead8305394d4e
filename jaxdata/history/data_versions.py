"""Works out from where in its stream each source has which data, after a change.

An order that has begun is never drawn again, or examples would be lost and repeated. So a removal leaves gaps in it,
and new records join only the pools that have not been opened.
"""

import logging

from jaxdata.errors import DataError, StateError
from jaxdata.history.handover import Leftovers
from jaxdata.history.header import EarlierSelection, SavedVersion
from jaxdata.history.released import ReleasedStart
from jaxdata.history.streams import PoolKey, version_at
from jaxdata.history.versions import PLAN_VERSION
from jaxdata.plan.cursor import NEVER
from jaxdata.plan.lineage import derives_from, lineage
from jaxdata.plan.pages import Pooling
from jaxdata.store.reading.snapshot import Snapshot

_log = logging.getLogger("jaxdata")


class SourceChange:
    """One source at a change. `number` is its place in the config, and `earlier` its place in the phase that ends.

    A source that is added has no `earlier`, and one that is dropped has no `number`.
    """

    def __init__(self, leftovers: Leftovers, number: int | None, earlier: int | None) -> None:
        self.number, self.earlier = number, earlier
        self._leftovers, self._old, self._sources = leftovers, leftovers.run, leftovers.run.sources
        self._saved = [] if earlier is None else list(self._old.header.snapshots[earlier])
        self._stream = earlier if earlier is not None and self._old.config.mixed else 0
        self.newest: Snapshot | None = None if number is None else self._sources.newest.get(number)

    @property
    def is_new(self) -> bool:
        """Whether the run has never opened it."""
        return not self._saved or not self._saved[-1].fingerprint

    @property
    def is_moved(self) -> bool:
        """Whether its dataset is now one that was derived from the run's."""
        return bool(self.newest and self._saved and derives_from(self.newest, self._saved[-1].fingerprint))

    def versions(self, is_narrowed: bool, plan_version: int, peers: "list[SourceChange]") -> tuple[SavedVersion, ...]:
        """The versions of its data from the open window on. `peers` are the sources that share its stream."""
        newest, versions, is_mixed = self.newest, self._saved, self._sources.config.mixed
        if self.is_new and (is_mixed or newest is None):
            return (SavedVersion(0, newest.fingerprint if newest else "", None, self._pooling(plan_version)),)
        if self.number is None:
            return tuple(versions if is_mixed or versions[-1].dropped else self._dropped())
        if newest and versions and versions[-1].fingerprint not in lineage(newest):
            raise StateError(f"{newest} has changed since this pipeline opened it. Make the pipeline again.")

        source = self._sources.config.source(self.number)
        fingerprint = newest.fingerprint if newest else versions[-1].fingerprint
        has_more = (
            self.is_new or versions[-1].dropped or (versions[-1].fingerprint != fingerprint and not self.is_moved)
        )
        if is_narrowed:
            versions = [self._with_gaps(each, fingerprint) for each in versions]
        # A subset that is drawn anew would swap examples, so after a removal it keeps its first order for good.
        if has_more or (is_narrowed and source.subset is None):
            # The examples of a subset, or the excerpts of conversations, follow from the whole dataset.
            can_join = has_more and source.subset is None and not (source.context and source.context.windows)
            joining = self._joining(source.epochs or NEVER, peers) if can_join else None
            epoch = joining.first_epoch + 1 if joining else self._next_epoch()
            added = [*filter(None, [joining]), SavedVersion(epoch, fingerprint, None, self._pooling(plan_version))]
            versions = [each for each in versions if each.begins < added[0].begins] + added
            if has_more and not joining and epoch >= (source.epochs or NEVER):
                _log.warning("%s: new data joins in epoch %d, which `epochs` does not reach.", newest, epoch + 1)
        return tuple(versions) if versions == self._saved else self._still_needed(versions)

    def _with_gaps(self, version: SavedVersion, fingerprint: str) -> SavedVersion:
        """The version with its order as it is, and with only those examples that this dataset still passes."""
        if version.dropped and not version.earlier:
            return version
        header = self._old.header
        earlier = version.earlier or EarlierSelection(
            fingerprint=version.fingerprint, plan_version=header.plan_version, phase=len(header.phases) - 1
        )
        return version._replace(fingerprint=fingerprint, earlier=earlier)

    def _dropped(self) -> list[SavedVersion]:
        """A source that leaves a concatenation leaves gaps in the epoch that is running."""
        last = self._saved[-1]
        gone = SavedVersion(self._next_epoch(), last.fingerprint, None, last.pooling, dropped=True)
        running = [each for each in self._saved if each.begins < gone.begins]
        return [*(self._with_gaps(each, each.fingerprint)._replace(dropped=True) for each in running), gone]

    def _still_needed(self, versions: list[SavedVersion]) -> tuple[SavedVersion, ...]:
        """Appended data may prolong the epoch before the one in which the stream stands, so that one stays too."""
        start = self._leftovers.cursor.window
        epoch = start.places[self._stream].epoch
        past = [at for at, each in enumerate(versions) if each.first_epoch < epoch and not each.first_pool]
        return tuple(versions[past[-1] :] if past and not isinstance(start, ReleasedStart) else versions)

    def _pooling(self, plan_version: int) -> Pooling | None:
        """A stream keeps its pooling, unless it comes from a release that had no pools."""
        if plan_version < PLAN_VERSION or self.number is None:
            return None
        if self._old.header.plan_version < PLAN_VERSION or (self._sources.config.mixed and self.earlier is None):
            return self._sources.pooling(self.number)
        return self._old.header.snapshots[self._stream][-1].pooling

    def _next_epoch(self) -> int:
        """The first epoch of which the stream has drawn nothing."""
        place = self._leftovers.place(self._stream)
        return place.epoch + bool(place.pool or self._is_inside_a_pool())

    def _is_inside_a_pool(self) -> bool:
        place = self._leftovers.place(self._stream)
        return bool(place.position or (place.skip and not place.carried))

    def _joining(self, epochs: float, peers: "list[SourceChange]") -> SavedVersion | None:
        """The version under which the new records join the running epoch, if they can."""
        try:
            begins = self._first_unopened_pool(epochs, peers)
        except DataError:  # the epoch's order rests on a dataset that is gone
            return None
        if begins is None or self.newest is None:
            return None
        first_record = 0
        if running := version_at(self._saved, begins):
            known = running.ordered_fingerprint if self._has_only_grown(begins) else running.fingerprint
            if running.dropped or known not in self.newest.manifest.history:
                return None
            first_record = self._sources.snapshot(self.newest, known, str(self.number)).record_count
            if running.begins == begins:  # an earlier append waits at the same place
                first_record = running.first_record
        pooling = self._old.streams[self._stream].span_at(begins).pooling
        return SavedVersion(begins[0], self.newest.fingerprint, None, pooling, begins[1], first_record)

    def _first_unopened_pool(self, epochs: float, peers: "list[SourceChange]") -> PoolKey | None:
        """Where in the running epoch the stream takes new pages. None if no epoch is running."""
        place, epoch = self._leftovers.place(self._stream), self._next_epoch() - 1
        is_drawn_whole = epoch < place.epoch
        # Such an epoch still runs while some of its examples wait, and the last one does so for good.
        still_runs = place.epoch >= epochs or place.carried or self._leftovers.in_window(self._stream)
        if epoch < 0 or (is_drawn_whole and not still_runs):
            return None
        last = self._old.streams[self._stream].span_at((epoch, NEVER))
        # Pages of a dataset and of one that was derived from it cannot share a pool, so the new ones then come last.
        if is_drawn_whole or not all(each._has_only_grown((epoch, NEVER)) for each in peers):
            return epoch, last.end_pool
        return max((epoch, place.pool + self._is_inside_a_pool()), last.begins)

    def _has_only_grown(self, pool: PoolKey) -> bool:
        """Whether the records that a pool's order was made of have the same numbers in the newest data."""
        running, newest = version_at(self._saved, pool), self.newest
        if running is None or newest is None:
            return True
        return running.ordered_fingerprint in (newest.fingerprint, *newest.manifest.history)
