"""One phase of a run: its config and its data, with the plan that they give, and the way to the phases beside it."""

import bisect
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from jaxdata.errors import DataError
from jaxdata.history import state as states
from jaxdata.history.binding import History
from jaxdata.history.caching import cached
from jaxdata.history.handover import Handover, Leftovers, ends_a_chain, waiting_streams, window_of_carried
from jaxdata.history.header import Phase, SavedVersion, StateHeader
from jaxdata.history.packing import pack_window
from jaxdata.history.released import ReleasedCursor, ReleasedStart, released_window
from jaxdata.history.settings import lengths_of, sound_paths
from jaxdata.history.streams import BoundVersion, ContinuedStream, StreamData, pool_of
from jaxdata.plan.config import PipelineConfig
from jaxdata.plan.cursor import NEVER, Cursor, Shapes, Tally, WindowStart
from jaxdata.plan.examples import PlannedExamples
from jaxdata.plan.mixture import for_each
from jaxdata.plan.modes import MODES
from jaxdata.plan.planner import Planner
from jaxdata.plan.source import BoundSource
from jaxdata.plan.window import Step, Window
from jaxdata.store.reading.snapshot import Snapshot


class Run:
    """A phase of a history, by default its last. Every result follows from the header, so threads may share it."""

    def __init__(self, history: History, header: StateHeader, config: PipelineConfig | None = None) -> None:
        self.history, self.header = history, header
        self.sources, self.statistics = history.sources, history.statistics
        self.staged_config = config or history.config(header)
        """The config with all its stages."""
        self.config = self.staged_config.in_stage(header.stage)
        """The config that holds in this phase. Sources that have been dropped come after the others."""
        self.carried: dict[int, PlannedExamples | None] = {}
        """The examples that come first in each stream, as far as they have been worked out."""
        self.known: Cursor | None = None
        """The cursor at which the phase was last begun or resumed. A replay can start there."""
        self.batchers: dict[Any, Any] = {}
        """The pipeline keeps this phase's batchers here, so that they live as long as the phase."""
        self._bound: dict[tuple[int, int, int | None], BoundVersion] = {}
        self._end_in_window: tuple[int, int] = -1, 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Run, (self.history, self.header, self.staged_config)

    @cached
    def state(self) -> states.StateEncoder:
        """Called with a cursor, it gives the iterator state."""
        return states.StateEncoder(self.header)

    # The plan of this phase

    @cached
    def planner(self) -> "PhasePlanner":
        listed = [number for number, saved in enumerate(self.header.saved_sources) if not saved.dropped]
        present = dict(zip(listed, for_each(self._newest_if_there, listed), strict=True))
        if not any(present.values()):
            self.newest(0)  # says why not
        sources = [present.get(number) for number in range(len(self.config.sources))]
        return PhasePlanner(self, sources)

    @cached
    def streams(self) -> list[ContinuedStream]:
        """A mixture has one for each source, and concatenated sources share one."""
        config, header = self.config, self.header
        if config.mixed:
            data = [
                StreamData(config, config.source(number).epochs, serial, {number: header.snapshots[number]}, self.bind)
                for serial, number in header.numbers.items()
            ]
        else:
            versions = {number: header.snapshots[number] for _, number in sorted(header.numbers.items())}
            data = [StreamData(config, config.epochs, header.order_number, versions, self.bind)]
        return [ContinuedStream(each, functools.partial(self.carried_examples, at)) for at, each in enumerate(data)]

    @cached
    def sounds(self) -> dict[tuple[int, str], Snapshot]:
        """By the source's number and the effect, the datasets that `augment` names."""
        sounds = {}
        for source in filter(None, self.planner.sources):
            saved = self.header.saved_sources[source.number]
            for effect, path in sound_paths(source.config).items():
                name = f"{self.config.names[source.number]}'s {effect}"
                if not path:
                    raise DataError(f"The config no longer names the dataset of source {name}.")
                dataset = self.sources.unlisted(path)
                sounds[source.number, effect] = self.sources.snapshot(dataset, saved.sounds[effect], name)
        return sounds

    def bind(self, number: int, version: SavedVersion, length: int | None = None) -> BoundVersion:
        """A version of a source, under this phase's config or under another length."""
        config = self.config
        if length is not None:
            config = config.with_batch(length=length)
        key = number, self.header.snapshots[number].index(version), length
        if key not in self._bound:
            self._bound[key] = self.history.bind(self.header, config, number, version)
        return self._bound[key]

    def newest(self, number: int) -> BoundSource:
        """The last version of a source, from which its records are read."""
        ordered, source = self.bind(number, self.header.snapshots[number][-1])
        return source or ordered

    def has_weight(self, stream: int, step: int) -> bool:
        """Whether this phase draws from a stream at this step or at a later one."""
        return not self.config.mixed or self.config.sources[stream].has_weight_from(step)

    def stream_in(self, other: StateHeader, stream: int) -> int | None:
        """The number that one of this phase's streams has in an earlier phase, if it is there."""
        return other.numbers.get(self.header.saved_sources[stream].serial) if self.config.mixed else 0

    # Its steps, and the stages after it

    @property
    def has_next_stage(self) -> bool:
        return self.header.stage < len(self.staged_config.stages)

    @property
    def endless(self) -> bool:
        """Whether some source without an end keeps a weight in the last stage."""
        sources = self.staged_config.in_last_stage().all_sources()[: self.header.listed_count]
        return any(source.epochs is None and source.weight_at(NEVER) != 0 for source in sources)

    @property
    def shapes(self) -> Shapes:
        """The shapes that this phase's batches can have. Only in bucket mode does this open the data."""
        batch = self.config.batch
        return self.planner.shapes if MODES[batch.mode].shapes_follow_data else ((batch.rows, batch.length),)

    def in_stage(self, count: int) -> "Run":
        """This phase's data under the config of another stage. It tells that stage's shapes, and has no steps."""
        if count == self.header.stage:
            return self
        header = self._with_subsets_kept(self.header.replace(stage=count, shapes=None), self.staged_config)
        return Run(self.history, header, self.staged_config)

    def steps(self, cursor: Cursor) -> Iterator[Step]:
        """The steps from the cursor on, up to the next stage."""
        for step in self.planner.steps(cursor):
            if step.number >= self.next_stage_at(step.pieces[0][0]):
                return
            yield step

    def forward(self, cursor: Cursor, step: int) -> Iterator[Cursor]:
        """A cursor in each window from this one's on. The last is at `step`, or where the phase ends before that."""
        per_step = self.planner.cells_per_step
        for window in self.planner.windows(cursor.window):
            stop = max(min(step, self.next_stage_at(window)), cursor.step)
            if window.end > stop * per_step:
                yield Cursor(stop, window.start)
                return
            yield Cursor(max(-(-window.end // per_step), cursor.step), window.following())

    def next_stage_at(self, window: Window) -> int:
        """The first step of the next stage, or `NEVER` as long as that is not known by the end of this window."""
        stages, per_step = self.staged_config.stages, self.planner.cells_per_step
        if self.header.stage == len(stages):
            return NEVER
        stage = stages[self.header.stage]
        if stage.positions is None:
            return stage.step or 0
        number, end = self._end_in_window
        if number != window.start.number:

            def positions(cells: int) -> int:
                return sum(tally.positions for tally in window.tallies(cells))

            end = NEVER
            if positions(window.order.cells) >= stage.positions:
                cells = bisect.bisect_left(range(window.order.cells), stage.positions, key=positions)
                end = -(-(window.start.first_cell + cells) // per_step)
            self._end_in_window = window.start.number, end
        return end

    def following(self, cursor: Cursor) -> "tuple[Run, Cursor] | None":
        """The next stage and its first cursor, or None if the run ends with this one.

        A stage also begins before its time once all the sources that have a weight have finished.
        """
        if not self.has_next_stage:
            return None
        *_, cursor = cursor, *self.forward(cursor, NEVER)
        places = zip(self.streams, cursor.window.places, self.planner.sources, strict=False)
        is_spent = all((self.config.mixed and not source) or stream.finished(at) for stream, at, source in places)
        if is_spent and self.planner.window(cursor.window) is None:
            return None
        header = self.header.replace(stage=self.header.stage + 1)
        return self.succeeded_by(header, self.history, self.staged_config, Leftovers(self, cursor))

    # The phases beside it

    def succeeded_by(
        self, header: StateHeader, history: History, config: PipelineConfig, leftovers: Leftovers
    ) -> "tuple[Run, Cursor]":
        """Begins the phase that has this header, with this one's leftovers. `history` knows where its sources lie."""
        header, cursor = self._with_subsets_kept(header.replace(shapes=None), config), leftovers.cursor
        links = self.header.phases[-1].links + 1 if waiting_streams(self, cursor.window) else 0
        run = self._next_phase(header, history, cursor, config, links=links)
        if self.planner.mode.shapes_follow_data:
            run = self._next_phase(header.replace(shapes=run.planner.shapes), history, cursor, config, links=links)
        start = Handover(leftovers, run).start()
        run.check_data_exists(start)
        run.known = start
        return run, start

    def going_on(
        self, header: StateHeader, history: History, cursor: Cursor, config: PipelineConfig, skipped: int
    ) -> "Run":
        """As `succeeded_by`, for a header under which the plan stays the same. It keeps the cursor."""
        links = self.header.phases[-1].links
        run = self._next_phase(header, history, cursor, config, goes_on=True, skipped=skipped, links=links)
        run.carried = dict(self.carried)
        return run

    @cached
    def earliest(self) -> Cursor:
        """The first cursor of this phase that the state knows."""
        if self.header.start:
            return self.header.start.plain()
        if self.header.phases[-1].met is None:
            return self.planner.first
        return self.met_at if self.header.phases[-1].goes_on else self._handover.start()

    @property
    def met_at(self) -> Cursor:
        """Where the phase before stood when this one began."""
        return self.header.carried_from.plain() if self.header.carried_from else self.header.phases[-1].met_at

    def of_phase(self, number: int) -> "Run | None":
        """The run as it was in an earlier phase, or None if the state does not reach back so far."""
        header = self.history.header(number)
        return None if header is None else Run(self.history, header)

    def carried_examples(self, stream: int) -> PlannedExamples:
        """The examples that come first in a stream, because the phase before had drawn them and not delivered them.

        They may rest on what that phase carried in its turn. The oldest phase is worked out first, to spare the stack.
        """
        chain, run, number = [], self, stream
        while number not in run.carried:
            before = run._before
            earlier = run.stream_in(before.header, number)
            assert earlier is not None
            chain.append((run, number, before, earlier))
            if not run.met_at.window.places[earlier].carried:
                break
            run, number = before, earlier
        for run, number, before, earlier in reversed(chain):
            goes_on = run.header.phases[-1].goes_on
            run.carried[number] = before.carried.get(earlier) if goes_on else run._handover.take_over(number)[0]
        carried = self.carried[stream]
        if carried is None:
            raise states.damaged(f"step {self.header.phases[-1].first_step} left no examples over for this phase")
        return carried

    def epochs_given(self, start: WindowStart, number: int, tally: Tally) -> float:
        """How many epochs of a source a tally stands for, which was taken in the window that has this start."""
        count = self.newest(number).estimated_count
        if len({phase.length for phase in self.header.phases} - {None}) < 2:
            return tally.examples / count
        # Under another length an epoch had another number of pieces, so only the place in the order tells.
        stream = number if self.config.mixed else 0
        place, size = start.places[stream], count if self.config.mixed else self.streams[0].size
        in_window = (tally.examples - start.tallies[number].examples) / count
        return max(self.streams[stream].progress(place) - place.carried / size + in_window, 0)

    # What is checked before the first batch

    def check_data_exists(self, cursor: Cursor) -> None:
        """Refuses a cursor from which the run would need a dataset that is gone."""
        config = self.staged_config
        for count in range(self.header.stage, len(config.stages) + 1):
            self.check_sources(cursor.window, config.in_stage(count))
        for stream in waiting_streams(self, cursor.window):
            self.carried_examples(stream)
        if not config.mixed and not self.streams[0].finished(cursor.window.places[0]):
            self.streams[0].span_at(pool_of(cursor.window.places[0])).bound  # noqa: B018 - it may hold a dropped source
        if isinstance(cursor.window, ReleasedStart):
            self.planner.window(cursor.window)
        for name in ("_handover", "_before"):  # they hold the windows of earlier phases
            vars(self).pop(name, None)

    def check_first_pools(self) -> None:
        """Opens the first pool of each large source, which logs what it leaves out."""
        drawn = [stream for stream, source in zip(self.streams, self.planner.sources, strict=False) if source]
        for_each(ContinuedStream.check_first_pool, drawn)

    def check_sources(self, start: WindowStart, config: PipelineConfig) -> None:
        """Refuses a window from which, under this config, a mixture would draw from a source that is gone."""
        step = start.first_cell // self.planner.cells_per_step
        for number, source in enumerate(self.planner.sources if config.mixed else ()):
            is_wanted = source is None and config.sources[number].has_weight_from(step)
            if is_wanted and not self.streams[number].finished(start.places[number]):
                self.newest(number)  # says why it is not there

    def _next_phase(
        self, header: StateHeader, history: History, cursor: Cursor, config: PipelineConfig, **keys: Any
    ) -> "Run":
        batch = config.in_stage(header.stage).batch
        phase = Phase(
            first_step=cursor.step, rows=batch.rows, length=batch.length, met=pack_window(cursor.window), **keys
        )
        *earlier, last = self.header.phases
        previous = self.header.replace(phases=(*earlier, last.model_copy(update={"length": self.config.batch.length})))
        released = ReleasedCursor(*cursor) if isinstance(cursor.window, ReleasedStart) else None
        header = header.replace(start=None, carried_from=released).after(previous, phase)
        return Run(History(history.sources, header, history.listed, history.statistics), header, config)

    def _with_subsets_kept(self, header: StateHeader, config: PipelineConfig) -> StateHeader:
        """Notes the lengths under which each `subset` was drawn, since other lengths would draw another."""
        if lengths_of(config.in_stage(header.stage)) == lengths_of(self.config):
            return header
        drawn = {serial for serial, number in self.header.numbers.items() if self.config.source(number).subset}
        sources = tuple(
            saved.model_copy(update={"subset_lengths": saved.subset_lengths or lengths_of(self.config)})
            if saved.serial in drawn
            else saved
            for saved in header.saved_sources
        )
        return header.replace(sources=sources)

    def _newest_if_there(self, number: int) -> BoundSource | None:
        try:
            self.history.dataset(self.header.saved_sources[number].serial)
        except DataError:
            return None
        return self.newest(number) if self.header.snapshots[number][-1].fingerprint else None

    @cached
    def _before(self) -> "Run":
        before = self.of_phase(len(self.header.phases) - 2)
        if before is None:
            raise states.damaged(f"it has lost what came before step {self.header.phases[-1].first_step}")
        return before

    @cached
    def _handover(self) -> Handover:
        return Handover(Leftovers(self._before, self.met_at), self)


class PhasePlanner(Planner):
    """The plan of a phase. It also plans the windows that a change has shaped, and refuses those that lack a source."""

    def __init__(self, run: Run, sources: Sequence[BoundSource | None]) -> None:
        super().__init__(run.config, sources, run.streams, run.header.shapes)
        self.run = run

    def plan_window(self, start: WindowStart) -> Window | None:
        self.run.check_sources(start, self.config)
        if isinstance(start, ReleasedStart):
            return released_window(self.run, start)
        return window_of_carried(self.run, start) if ends_a_chain(self.run, start) else super().plan_window(start)
