"""A run keeps the latent statistics that it began with, whatever happens to its data."""

import base64

import numpy as np

from jaxdata.errors import StateError
from jaxdata.history.sources import OpenSources
from jaxdata.history.state import StatisticsOrigin
from jaxdata.layouts.latents import LatentStats, statistics_of


def initial_statistics(
    sources: OpenSources, given: LatentStats | None
) -> tuple[LatentStats | None, StatisticsOrigin | None]:
    """Those that were given, or else the ones pooled over the sources."""
    statistics = given or statistics_of([sources.bind_newest(number).layout for number in sources.newest])
    if statistics is None:
        return None, None
    newest = [sources.newest.get(number) for number in range(len(sources.config.sources))]
    snapshots = () if given else tuple(each.fingerprint if each else "" for each in newest)
    origin = StatisticsOrigin(identity=statistics.identity, snapshots=snapshots)
    return statistics, with_values(origin, statistics, sources)


def with_values(origin: StatisticsOrigin, statistics: LatentStats, sources: OpenSources) -> StatisticsOrigin:
    """Adds the statistics themselves where they could not be pooled again once a source has been deleted."""
    if not (origin.snapshots and sources.config.mixed and len(sources.config.sources) > 1):
        return origin
    return origin.model_copy(update={"values": base64.b64encode(statistics.float32.tobytes()).decode()})


def restored_statistics(
    origin: StatisticsOrigin | None, known: LatentStats | None, sources: OpenSources
) -> LatentStats | None:
    """The statistics that a state names. `known` are those of the pipeline that loads it."""
    statistics = known
    if origin and origin.snapshots and (not known or known.identity != origin.identity):
        pooled = {number: fingerprint for number, fingerprint in enumerate(origin.snapshots) if fingerprint}
        if pooled.keys() <= sources.newest.keys():
            layouts = [sources.bind_newest(number).layout for number in pooled]
            statistics = statistics_of(layouts, [sources.snapshot(*each) for each in pooled.items()])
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
