"""Finds the records outside a pool that share a group, a speaker or a conversation with records inside it."""

import logging
from collections.abc import Sequence

import numpy as np

from jaxdata.plan import hashing
from jaxdata.plan.filters import is_among, is_group, name_keys, present
from jaxdata.plan.pages import SMALL_SOURCE, numbered_pages, records_of
from jaxdata.store.reading.snapshot import Snapshot

_log = logging.getLogger("jaxdata")
_JOINING = hashing.key(0, "same")


class Sameness:
    """Says which records belong together: those that agree in all of some fields, or in `group`.

    A null in one of `names` agrees with nothing, and a null in one of `also` with the other nulls.
    """

    def __init__(self, snapshot: Snapshot, names: Sequence[str], also: Sequence[str] = ()) -> None:
        self.snapshot, self._names, self._also = snapshot, names, also
        self._within_groups = any(is_group(snapshot, name) for name in names)
        self._pages_by_key: tuple[np.ndarray, np.ndarray] | None = None

    def keys(self, records: np.ndarray) -> np.ndarray:
        """A uint64 for each record, which is equal for those that belong together, and 0 for one that stands alone."""
        columns = [self._column(name, records) for name in (*self._names, *self._also)]
        keys = columns[0]
        for column in columns[1:]:
            keys = joined_keys(keys, column)
        for column in columns[: len(self._names)] if len(columns) > 1 else ():
            keys[column == 0] = 0
        return keys

    def matching(self, pages: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """The records in these pages of the index that have one of these ascending keys."""
        chunks = records_of(numbered_pages(pages, self.snapshot.page_size, self.snapshot))
        return np.concatenate([records[is_among(self.keys(records), keys)] for records in chunks])

    def next_pages(self, records: np.ndarray, reached: np.ndarray, seen: np.ndarray, exact: bool) -> np.ndarray:
        """The next pages, other than those `seen`, in which to look for records that belong together with these.

        `reached` are the pages that were looked at last. The index links each page to the previous and the next one
        with the same group. For a field it has no links, so the nearest pages are tried, or with `exact`, the field is
        read whole, once.
        """
        snapshot = self.snapshot
        if self._within_groups:
            links = snapshot.group_links(reached)
            pages = links.other[is_among(links.group, np.unique(snapshot.group_hashes(records)))]
        elif exact:
            keys, pages = self._all_pages_by_key()
            pages = pages[is_among(keys, np.unique(self.keys(records)))]
        else:
            steps = np.arange(1, max(SMALL_SOURCE // 8 // snapshot.page_size // len(reached), 1) + 1)[:, None]
            pages = np.clip([reached - steps, reached + steps], 0, snapshot.page_count - 1)
        return np.setdiff1d(pages.astype(np.int64), seen)

    def _column(self, name: str, records: np.ndarray) -> np.ndarray:
        snapshot = self.snapshot
        if is_group(snapshot, name):
            return snapshot.group_hashes(records)
        # Hashed, so that no class or number has the key 0.
        keys = hashing.noise(_JOINING, name_keys(snapshot, name, records).view(np.int64)).view(np.uint64)
        return keys * present(snapshot, name, records)

    def _all_pages_by_key(self) -> tuple[np.ndarray, np.ndarray]:
        """Each key with each page that has it."""
        if self._pages_by_key is None:
            if self.snapshot.record_count > SMALL_SOURCE:
                _log.warning(
                    "%s: every host reads all of the field %r, to find the turns of each conversation. To spare that, "
                    "derive a dataset with this field as its `group`, and set `context.by: group`.",
                    self.snapshot,
                    self._names[0],
                )
            found_keys, found_pages = [], []
            for records in records_of(np.array([[0, self.snapshot.record_count]])):
                keys, pages = self.keys(records), records // self.snapshot.page_size
                _, once = np.unique(joined_keys(keys, pages), return_index=True)
                found_keys.append(keys[once])
                found_pages.append(pages[once])
            self._pages_by_key = np.concatenate(found_keys), np.concatenate(found_pages)
        return self._pages_by_key


def joined_keys(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """One uint64 for each pair of 64-bit keys."""
    return hashing.hashes(_JOINING, one.view(np.int64), other.view(np.int64)).view(np.uint64)
