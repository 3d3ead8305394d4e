"""A run: a config bound to snapshots of its data. It begins anew, or is taken up again from a state."""

import functools
import logging
from collections.abc import Iterator
from typing import Any

import pydantic

from jaxdata.errors import DataError, StateError
from jaxdata.history import state as states
from jaxdata.history.compatibility import check_compatible
from jaxdata.history.settings import check_same_run, saved_config, settings_of
from jaxdata.history.sources import OpenSources
from jaxdata.history.state import Header, Phase, SavedVersion
from jaxdata.history.statistics import initial_statistics, restored_statistics
from jaxdata.layouts.latents import LatentStats
from jaxdata.pipeline.batcher import Batcher
from jaxdata.plan import PLAN_VERSION
from jaxdata.plan.conditions import Conditions
from jaxdata.plan.config import PipelineConfig
from jaxdata.plan.cursor import Cursor
from jaxdata.plan.lineage import derives_from
from jaxdata.plan.order import SourceVersion
from jaxdata.plan.planner import History, Past, Planner
from jaxdata.plan.source import BoundSource
from jaxdata.plan.window import Step
from jaxdata.urls import without_secrets

_log = logging.getLogger("jaxdata")
_CHOSEN = ("filtered", "outside_subset")


class Run:
    """One phase of a run, as a state's header describes it. Immutable."""

    def __init__(
        self, sources: OpenSources, config: PipelineConfig, header: Header, statistics: LatentStats | None
    ) -> None:
        self.sources, self.config, self.statistics = sources, config, statistics
        self.deleted = _deleted(sources, header)
        """The sources whose datasets are gone."""
        past = Past(header.shapes, header.order_number, self.deleted, self._before_phase)
        self.planner = Planner(config, self._histories(header), past)
        if self.planner.mode.shapes_follow_data:
            header = header.model_copy(update={"shapes": self.planner.shapes})
        self.header = header
        self.state = states.Encoder(header)
        """From a cursor to the iterator state."""
        self.batcher = functools.cache(
            functools.partial(Batcher, self.planner, statistics, transform=sources.transform)
        )
        """By integer dtype."""
        self.of_phase = functools.lru_cache(4)(self._of_phase)
        """The run as it was in an earlier phase, or None if the state does not reach back so far."""

    @classmethod
    def begin(cls, sources: OpenSources, statistics: LatentStats | None) -> "Run":
        config, newest = sources.config, [sources.bind_newest(number) for number in sources.newest]
        check_compatible(config, newest)
        for source in newest:
            _warn_of_left_out(source)
        statistics, origin = initial_statistics(sources, statistics)
        opened = [sources.newest.get(number) for number in range(len(config.sources))]
        header = Header(
            plan_version=PLAN_VERSION,
            settings=settings_of(config),
            snapshots=tuple((SavedVersion(0, each.fingerprint if each else ""),) for each in opened),
            statistics=origin,
            phases=(phase_of(config, 0, 0),),
            list_files=list_paths(sources),
        )
        return cls(sources, config, header, statistics)

    @classmethod
    def from_state(
        cls, sources: OpenSources, state: Any, statistics: LatentStats | None, changing: bool = False
    ) -> tuple["Run", Cursor]:
        """The run that saved this state, and its place. With `changing`, its config may differ as a change allows."""
        header, cursor = states.decode(state)
        config = saved_config(header.settings, sources.config)
        check_same_run(config, sources.config, changing)
        if len(header.snapshots) != len(config.sources):
            raise states.damaged(f"it names {len(header.snapshots)} datasets for {len(config.sources)} sources")
        if not changing:
            _refuse_derived_data(sources, header)
        run = cls(sources, config, header, restored_statistics(header.statistics, statistics, sources))
        run._check_cursor(cursor)
        return run, cursor

    def restored(self, state: Any) -> tuple["Run", Cursor]:
        """As `from_state`, but it is this very run where the state is one of its own."""
        header, cursor = states.decode(state)
        if header != self.header:
            return Run.from_state(self.sources, state, self.statistics)
        self._check_cursor(cursor)
        return self, cursor

    def steps(self, cursor: Cursor) -> Iterator[Step]:
        """The steps from the cursor on, up to the next stage."""
        return self.planner.steps(cursor)

    def following(self, cursor: Cursor) -> "tuple[Run, Cursor] | None":
        """The next stage and its first cursor, or None if the run ends with this one."""
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return Run, (self.sources, self.config, self.header, self.statistics)

    @property
    def earliest(self) -> Cursor:
        """The first cursor from which this phase can be planned."""
        return self.header.start or self.planner.first

    def _of_phase(self, number: int) -> "Run | None":
        if number == len(self.header.phases) - 1:
            return self
        header = self.header.of_phase(number)
        if header is None:
            return None
        return Run(self.sources, saved_config(header.settings, self.config), header, self.statistics)

    def _before_phase(self, number: int) -> tuple[Planner, Cursor]:
        header, earlier = self.header.of_phase(number), self.of_phase(number - 1)
        if header is None or header.carried_from is None or earlier is None:
            raise states.damaged(f"it has lost what came before phase {number}")
        return earlier.planner, header.carried_from

    def _histories(self, header: Header) -> list[History]:
        histories = {
            number: [self._source_version(number, saved, header) for saved in versions]
            for number, versions in enumerate(header.snapshots)
            if number not in self.deleted
        }
        if not histories:
            raise next(iter(self.deleted.values()))
        stand_in = [SourceVersion(0, next(iter(histories.values()))[-1].source)]
        return [histories.get(number, stand_in) for number in range(len(header.snapshots))]

    def _source_version(self, number: int, saved: SavedVersion, header: Header) -> SourceVersion:
        bind = functools.partial(self.sources.bind, self.config, number, list_paths=header.list_files)
        config, earlier = self.config.source(number), None
        if saved.earlier:
            filter = pydantic.TypeAdapter(Conditions).validate_python(saved.earlier.filter)
            earlier = bind(saved.earlier.fingerprint, filter, saved.earlier.plan_version)
        subset_of = earlier if config.subset is not None else None
        source = bind(saved.fingerprint, config.filter, header.plan_version, subset_of=subset_of)
        return SourceVersion(saved.first_epoch, source, earlier)

    def _check_cursor(self, cursor: Cursor) -> None:
        """States of release 0.1 have no checksum, so this is all that guards them."""
        window, planner = cursor.window, self.planner
        counts = len(window.places), len(window.takes or window.places), len(window.tallies)
        if counts != (len(planner.streams), len(planner.streams), len(planner.sources)):
            raise states.damaged(f"its window does not go with {len(planner.sources)} sources")
        if planner.ticks_into_window(cursor) < 0 or min(window.number, window.tick) < 0:
            raise states.damaged(f"its window does not go with step {cursor.step}")
        for number, (stream, place) in enumerate(zip(planner.streams, window.places, strict=True)):
            if number not in self.deleted and not stream.holds(place):
                raise states.damaged(f"the data has no position {place.position} in epoch {place.epoch}")
        planner.check_data_exists(window)


def phase_of(config: PipelineConfig, step: int, skipped: int) -> Phase:
    weights = tuple(source.weight for source in config.sources)
    return Phase(first_step=step, rows=config.batch.rows, weights=weights, skipped=skipped)


def list_paths(sources: OpenSources) -> dict[str, str]:
    return {listed.checksum: without_secrets(listed.file) for listed in sources.list_files}


def _deleted(sources: OpenSources, header: Header) -> dict[int, DataError]:
    never_opened = DataError("Its dataset was missing when the run began. Continue with `pipeline.change(state)`.")
    return {
        number: sources.deleted.get(number, never_opened)
        for number, versions in enumerate(header.snapshots)
        if number in sources.deleted or not versions[-1].fingerprint
    }


def _refuse_derived_data(sources: OpenSources, header: Header) -> None:
    for number, snapshot in sources.newest.items():
        fingerprint = header.snapshots[number][-1].fingerprint
        if derives_from(snapshot, fingerprint):
            raise StateError(
                f"The state belongs to other data: source {number} had the fingerprint {fingerprint}, and {snapshot} "
                "was derived from that dataset. To move the run onto it, continue with `pipeline.change(state)`."
            )


def _warn_of_left_out(source: BoundSource) -> None:
    selection = source.selection
    if faults := {reason: count for reason, count in selection.left_out.items() if reason not in _CHOSEN}:
        share = f" Those that are too long hold {selection.too_long_share:.1%} of the positions."
        _log.warning("%s: examples left out of the run: %s.%s", source.snapshot, faults, share * ("too_long" in faults))
