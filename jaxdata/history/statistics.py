"""A run keeps the latent statistics that it began with, whatever happens to its data."""

import base64
from collections.abc import Mapping

import numpy as np

from jaxdata.errors import StateError
from jaxdata.history.header import StatisticsOrigin
from jaxdata.history.sources import OpenSources
from jaxdata.layouts.latents import LatentStats, statistics_of


def initial_statistics(
    sources: OpenSources, given: LatentStats | None
) -> tuple[LatentStats | None, StatisticsOrigin | None]:
    """The statistics of a new run, and their origin. Unless they were given, they are pooled over the sources."""
    statistics = given or statistics_of([source.layout for source in sources.bound_newest.values()])
    if statistics is None:
        return None, None
    newest = [sources.newest.get(number) for number in range(len(sources.config.sources))]
    snapshots = () if given else tuple(each.fingerprint if each else "" for each in newest)
    origin = StatisticsOrigin(identity=statistics.identity, snapshots=snapshots)
    return statistics, with_values(origin, statistics, len(newest))


def with_values(origin: StatisticsOrigin, statistics: LatentStats, source_count: int) -> StatisticsOrigin:
    """Adds the statistics themselves where they could not be pooled again once a source has been deleted."""
    if not origin.snapshots or source_count == 1:
        return origin
    return origin.model_copy(update={"values": base64.b64encode(statistics.float32.tobytes()).decode()})


def restored_statistics(
    origin: StatisticsOrigin | None, known: LatentStats | None, sources: OpenSources, listed: Mapping[int, int]
) -> LatentStats | None:
    """The statistics that a state names. `known` are those of the pipeline that loads it.

    `listed` gives, by a source's serial, its number in the config.
    """
    statistics = known
    if origin and origin.snapshots and (not known or known.identity != origin.identity):
        pooled = [(listed.get(serial, -1), each) for serial, each in enumerate(origin.snapshots) if each]
        if all(number in sources.newest for number, _ in pooled):
            layouts = [sources.bound_newest[number].layout for number, _ in pooled]
            snapshots = [sources.snapshot(sources.newest[number], each, str(number)) for number, each in pooled]
            statistics = statistics_of(layouts, snapshots)
        elif origin.values:
            mean, std = np.frombuffer(base64.b64decode(origin.values), np.float32).reshape(2, -1).astype(np.float64)
            statistics = LatentStats(mean, std)
    saved, now = origin and origin.identity, statistics and statistics.identity
    if saved != now:
        raise StateError(
            f"The state belongs to another run: the latent statistics are {saved} in the state and {now} here. "
            "Pass the saved ones as `statistics=`."
        )
    return statistics
