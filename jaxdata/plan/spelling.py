"""Finds the values of a filter that no example has. A misspelt speaker in `not` would otherwise stay in the run."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np

from jaxdata.errors import ConfigError
from jaxdata.fields import CategoryField
from jaxdata.plan.conditions import Condition, hash_values, values_of
from jaxdata.plan.filters import is_among, is_group, name_keys, spellings, tested_field
from jaxdata.plan.lineage import ancestors
from jaxdata.plan.pages import SMALL_SOURCE, pages_between, records_of, spread
from jaxdata.store.reading.snapshot import Snapshot

_log = logging.getLogger("jaxdata")


def check_values_exist(name: str, condition: Condition, snapshots: Sequence[Snapshot], key: str = "filter") -> None:
    """Each listed id, group or string occurs in one of the datasets, or in one that they were derived from.

    A file may be a list that many datasets share, and of a large dataset's strings only a sample is read. In those
    cases, unknown values are named in a warning.
    """
    tested = [each for each in snapshots if _holds_hashes(each, name)]
    if not tested:
        return
    values = [value for listed in condition.lists.values() for value in values_of(listed)]
    hashes = hash_values(spelling for value in values for spelling in spellings(value))
    owners = np.repeat(np.arange(len(values)), [len(spellings(value)) for value in values])
    is_known = np.zeros(len(values), bool)
    for snapshot in tested:
        for each in _with_ancestors(snapshot):
            unknown = np.flatnonzero(~is_known[owners])
            is_known[owners[unknown[_occur(each, name, hashes[unknown])]]] = True
            if is_known.all():
                return
    missing = list(dict.fromkeys(values[at] for at in np.flatnonzero(~is_known).tolist()))
    named = ", ".join(map(repr, missing[:5]))
    more = f", or {len(missing) - 5:,} more of the listed values" if len(missing) > 5 else ""
    message = f"{key}: no example of {', '.join(map(str, tested))} has the {name} {named}{more}."
    if any(name in each.fields and each.record_count > SMALL_SOURCE for each in tested):
        _log.warning("%s Only a sample of the examples was looked at.", message)
    elif condition.is_from_file:
        _log.warning("%s", message)
    else:
        raise ConfigError(f"{message} Correct the spelling, or remove the value.")


def _holds_hashes(snapshot: Snapshot, name: str) -> bool:
    """Whether a name means ids, groups or strings. The filter itself refuses a class that is not there."""
    field = tested_field(snapshot, name)
    return name != "duration" if field is None else bool(field.key_column) and not isinstance(field, CategoryField)


def _with_ancestors(snapshot: Snapshot) -> Iterator[Snapshot]:
    yield snapshot
    yield from ancestors(snapshot)


def _occur(snapshot: Snapshot, name: str, hashes: np.ndarray) -> np.ndarray:
    """Whether some record has each of these hashes."""
    found = np.zeros(len(hashes), bool)
    if is_group(snapshot, name) and snapshot.record_count > SMALL_SOURCE:
        return is_among(hashes, np.unique(snapshot.find_groups(hashes).hash))
    if name not in snapshot.fields and name != "group":
        return snapshot.find(hashes) >= 0 if name == "id" else found
    pages = pages_between(0, snapshot.record_count, snapshot.page_size)
    # The names that most examples have show in a few pages.
    for count in (4, max(SMALL_SOURCE // snapshot.page_size + 1, 4)):
        for records in records_of(spread(pages, count)) if not found.all() else ():
            found |= is_among(hashes, np.unique(name_keys(snapshot, name, records)))
    return found
