"""Begins a run, or takes one up again from its state."""

from collections.abc import Mapping
from typing import Any

from jaxdata.errors import ConfigError, StateError
from jaxdata.history import state as states
from jaxdata.history.binding import History
from jaxdata.history.compatibility import check_compatible
from jaxdata.history.header import Phase, SavedSource, SavedVersion, StateHeader
from jaxdata.history.matching import matched
from jaxdata.history.run import Run
from jaxdata.history.settings import can_change, differences_between, refusal, settings_of
from jaxdata.history.sources import OpenSources
from jaxdata.history.statistics import initial_statistics, restored_statistics
from jaxdata.history.versions import PLAN_VERSION
from jaxdata.layouts.latents import LatentStats
from jaxdata.plan.cursor import Cursor
from jaxdata.plan.lineage import derives_from


def begun(sources: OpenSources, statistics: LatentStats | None) -> Run:
    """A new run of the config, on the newest data."""
    config, numbers = sources.config, range(len(sources.config.sources))
    check_compatible(config, list(sources.bound_newest.values()))
    statistics, origin = initial_statistics(sources, statistics)
    fingerprints = [sources.newest[number].fingerprint if number in sources.newest else "" for number in numbers]
    header = StateHeader(
        plan_version=PLAN_VERSION,
        settings=settings_of(config),
        snapshots=tuple((SavedVersion(0, each, None, sources.pooling(at)),) for at, each in enumerate(fingerprints)),
        statistics=origin,
        phases=(Phase(first_step=0, rows=config.batch.rows, length=config.batch.length),),
        sources=tuple(SavedSource(serial=number, **sources.described(number)) for number in numbers),
        transformed=sources.transform is not None,
        states_lengths=sources.stated_lengths is not None,
        list_files=sources.list_paths,
    )
    run = _with_shapes(Run(History(sources, header, dict(enumerate(numbers)), statistics), header, config))
    run.planner.check()
    check_stages(run)
    return run


def check_stages(run: Run) -> None:
    """Refuses now what would stop the run in a later stage."""
    config, shortest = run.staged_config, run.config.batch.length
    for count in range(run.header.stage + 1, len(config.stages) + 1):
        for key in config.stages[count - 1].batch:
            if not can_change(f"batch.{key}"):
                raise ConfigError(f"stages.{count - 1}.batch: a run keeps its `{key}` from beginning to end.")
            if key == "max_segments" and config.batch.mode != "pack":
                raise ConfigError(f"stages.{count - 1}.batch: `{key}` is for `mode: pack`, found {config.batch.mode}.")
        staged = run.in_stage(count)
        if staged.config.batch.length < shortest or staged.config.batch.side_lengths != run.config.batch.side_lengths:
            shortest = min(shortest, staged.config.batch.length)
            staged.planner.check()


def resumed(
    sources: OpenSources, state: Any, statistics: LatentStats | None, changing: bool = False
) -> tuple[Run, Cursor]:
    """The run that saved this state, and its place. With `changing`, the config may differ as a change allows."""
    header, cursor = states.decode(state)
    pairs = matched(header, sources)
    listed = {header.saved_sources[earlier].serial: number for number, earlier in pairs.items()}
    history = History(sources, header, listed, statistics)
    config = history.config(header)
    found = differences_between(config, sources.config, pairs, header.listed_count)
    gains_lengths = sources.stated_lengths is not None and not header.states_lengths
    if (header.transformed not in (None, sources.transform is not None) or gains_lengths) and not changing:
        raise _other_transform(sources)
    if refused := [each for each in found if not (changing and can_change(each[0]))]:
        raise refusal(refused)
    if not changing:
        _refuse_derived_data(sources, header, pairs)
    history.statistics = restored_statistics(header.statistics, statistics, sources, listed)
    run = Run(history, header, config)
    _check_cursor(run, cursor)
    return run, cursor


def restored(run: Run, state: Any) -> tuple[Run, Cursor]:
    """As `resumed`, but it gives this very run where the state is one of its own."""
    header, cursor = states.decode(state)
    if header.as_json() != run.header.as_json():
        return resumed(run.sources, state, run.statistics)
    _check_cursor(run, cursor)
    return run, cursor


def _with_shapes(run: Run) -> Run:
    """Bucket shapes follow from a sample of the data, so a state notes them."""
    if not run.planner.mode.shapes_follow_data:
        return run
    header, history = run.header.replace(shapes=run.planner.shapes), run.history
    return Run(History(run.sources, header, history.listed, history.statistics), header, run.staged_config)


def _check_cursor(run: Run, cursor: Cursor) -> None:
    """States of release 0.1 have no checksum, so this is all that guards them."""
    window, planner = cursor.window, run.planner
    counts = len(window.places), len(getattr(window, "takes", ()) or window.places), len(window.tallies)
    if counts != (len(run.streams), len(run.streams), len(planner.sources)):
        raise states.damaged(f"its window does not go with {len(planner.sources)} sources")
    if planner.cells_into_window(cursor) < 0 or min(window.number, window.first_cell) < 0:
        raise states.damaged(f"its window does not go with step {cursor.step}")
    if run.header.plan_version == 1:
        for stream, place, source in zip(run.streams, window.places, planner.sources, strict=False):
            if source is not None and not stream.holds(place):
                raise states.damaged(f"the data has no position {place.position} in epoch {place.epoch}")
    run.check_data_exists(cursor)
    run.known = cursor


def _refuse_derived_data(sources: OpenSources, header: StateHeader, pairs: Mapping[int, int]) -> None:
    for number, snapshot in sources.newest.items():
        fingerprint = header.snapshots[pairs[number]][-1].fingerprint
        if derives_from(snapshot, fingerprint):
            raise StateError(
                f"The state belongs to other data: source {sources.config.names[number]} had the fingerprint "
                f"{fingerprint}, and {snapshot} was derived from that dataset. To move the run onto it, continue with "
                "`pipeline.change(state)`."
            )


def _other_transform(sources: OpenSources) -> StateError:
    if sources.transform is None:
        return StateError(
            "The state belongs to a run with a `transform`, and this pipeline has none. Pass it to `from_config`. To "
            'go on without it, continue with `pipeline.change(state, allow=["transform"])`.'
        )
    return StateError(
        "The state belongs to a run without this pipeline's `transform`. If the change is meant, continue "
        "with `pipeline.change(state)`."
    )
