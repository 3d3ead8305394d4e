"""Tells which source of a config is which source of a state."""

from collections.abc import Callable

from jaxdata.history.header import StateHeader
from jaxdata.history.sources import OpenSources
from jaxdata.plan.lineage import lineage


def matched(header: StateHeader, sources: OpenSources) -> dict[int, int]:
    """For each source of the config that the state knows, its number in the state.

    Sources are known by their names. The others are known by their data, so that a new name neither repeats what a
    source has given nor undoes a removal. Failing that, a source without a name is known by its place.
    """
    config, saved = sources.config, header.settings["sources"]
    lineages = {number: set(lineage(snapshot)) for number, snapshot in sources.newest.items()}
    splits = [source.split for source in config.all_sources()]

    def has_the_name(number: int, earlier: int) -> bool:
        name = config.sources[number].name
        return name is not None and name == saved[earlier].get("name")

    def has_the_data(number: int, earlier: int) -> bool:
        is_related = header.snapshots[earlier][-1].fingerprint in lineages.get(number, ())
        return is_related and splits[number] == saved[earlier].get("split", "train")

    def has_the_place(number: int, earlier: int) -> bool:
        has_no_name = not (config.sources[number].name and saved[earlier].get("name"))
        return number == earlier and has_no_name and not header.saved_sources[earlier].dropped

    tests: list[Callable[[int, int], bool]] = [
        has_the_name,
        lambda number, earlier: number == earlier and has_the_data(number, earlier),
        has_the_data,
        has_the_place,
    ]
    pairs: dict[int, int] = {}
    unmatched = list(range(len(saved)))
    for test in tests:
        for number in (each for each in range(len(config.sources)) if each not in pairs):
            earlier = next((each for each in unmatched if test(number, each)), None)
            if earlier is not None:
                pairs[number] = earlier
                unmatched.remove(earlier)
    return dict(sorted(pairs.items()))
