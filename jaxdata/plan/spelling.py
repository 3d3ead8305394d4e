"""Finds the values of a filter that no example has. A misspelt speaker in `not` would otherwise stay in the run."""

import logging
from collections.abc import Sequence

import numpy as np

from jaxdata.errors import ConfigError
from jaxdata.plan.conditions import Condition, hash_values, values_of
from jaxdata.plan.filters import column_kind, is_among, name_keys
from jaxdata.plan.lineage import ancestors
from jaxdata.store.reading.snapshot import Snapshot

_log = logging.getLogger("jaxdata")
_AT_ONCE = 1 << 20


def check_values_exist(name: str, condition: Condition, snapshots: Sequence[Snapshot]) -> None:
    """Each listed id, group or string occurs in one of the datasets, or in one that they were derived from.

    A file may be a list that many datasets share, so its unknown values are named in a warning.
    """
    tested = [each for each in snapshots if column_kind(each, name) in ("id", "group", "string")]
    if not tested:
        return
    values = [value for listed in condition.lists.values() for value in values_of(listed)]
    hashes = hash_values(values)
    unknown = np.unique(hashes)
    for snapshot in tested:
        unknown = _absent(snapshot, name, unknown)
        for ancestor in ancestors(snapshot) if len(unknown) else ():
            unknown = _absent(ancestor, name, unknown)
    if not len(unknown):
        return
    named = ", ".join(repr(values[at]) for at in np.flatnonzero(is_among(hashes, unknown))[:5])
    more = f", or {len(unknown) - 5:,} more of the listed values" if len(unknown) > 5 else ""
    message = f"filter: no example of {', '.join(map(str, tested))} has the {name} {named}{more}."
    if condition.is_from_file:
        _log.warning("%s", message)
    else:
        raise ConfigError(f"{message} Correct the spelling, or remove the value. In YAML, quote one such as '007'.")


def _absent(snapshot: Snapshot, name: str, ascending: np.ndarray) -> np.ndarray:
    """Those of these hashes that no record has."""
    if name not in snapshot.fields and name not in ("id", "group"):
        return ascending
    if column_kind(snapshot, name) == "id":
        return ascending[snapshot.find(ascending) < 0]
    count = snapshot.record_count
    for first in range(0, count, _AT_ONCE):
        if not len(ascending):
            break
        found = name_keys(snapshot, name, np.arange(first, min(first + _AT_ONCE, count)))
        ascending = ascending[~is_among(ascending, np.unique(found[is_among(found, ascending)]))]
    return ascending
