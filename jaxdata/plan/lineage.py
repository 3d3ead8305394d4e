"""Which datasets a snapshot came from: by appends, which keep every record, or by deriving, which may not."""

import numpy as np

from jaxdata.plan.pages import SMALL_SOURCE, numbered_pages, records_of
from jaxdata.store.reading.snapshot import Snapshot


def lineage(snapshot: Snapshot) -> tuple[str, ...]:
    """A snapshot's fingerprint, and those of all the snapshots that it came from."""
    return snapshot.fingerprint, *snapshot.manifest.history, *snapshot.manifest.ancestors


def derives_from(snapshot: Snapshot, fingerprint: str) -> bool:
    is_appended_to = fingerprint in (snapshot.fingerprint, *snapshot.manifest.history)
    return fingerprint in snapshot.manifest.ancestors and not is_appended_to


def ancestors(snapshot: Snapshot) -> list[Snapshot]:
    """The datasets that it was derived from. It keeps their indexes, and none of their records."""
    return [Snapshot(snapshot.location.url, fingerprint) for fingerprint in snapshot.manifest.ancestors]


def same_records(records: np.ndarray, snapshot: Snapshot, other: Snapshot) -> np.ndarray:
    """For records of `snapshot`, the records of `other` that have the same ids, or -1."""
    if _is_prefix(snapshot, other) or _is_prefix(other, snapshot):
        return np.where(records < other.record_count, records, -1)
    hashes = snapshot.id_hashes(records)
    if other.record_count <= SMALL_SOURCE:
        return other.find(hashes)
    # Deriving keeps the stored order, so one record that is found shows where the rest of its page lies.
    found, pages, asked = np.full(len(records), -1), records // snapshot.page_size, np.zeros(len(records), bool)
    only_lost_records = snapshot.fingerprint in other.manifest.ancestors
    tries = 1
    while len(waiting := np.flatnonzero(~asked)):
        waiting = waiting[np.argsort(pages[waiting], kind="stable")]
        probes = waiting[np.arange(len(waiting)) - np.searchsorted(pages[waiting], pages[waiting]) < tries]
        found[probes], asked[probes], tries = other.find(hashes[probes]), True, 8 * tries
        hits = probes[found[probes] >= 0]
        near = np.flatnonzero(~asked & np.isin(pages, pages[hits]))
        around = found[hits] // other.page_size + np.array([[-1], [0], [1]])
        found[near] = find_in_pages(other, hashes[near], np.unique(around.clip(0, other.page_count - 1)))
        asked[near] = (found[near] >= 0) | only_lost_records
    return found


def find_in_pages(snapshot: Snapshot, hashes: np.ndarray, pages: np.ndarray) -> np.ndarray:
    """The record in these pages of the index whose id has each hash, or -1. It costs one request for each page."""
    found = np.full(len(hashes), -1)
    if len(hashes) and len(pages):
        for records in records_of(numbered_pages(pages, snapshot.page_size, snapshot)):
            known = snapshot.id_hashes(records)
            order = np.argsort(known)
            at = order[np.searchsorted(known[order], hashes).clip(max=len(known) - 1)]
            found = np.where(known[at] == hashes, records[at], found)
    return found


def _is_prefix(snapshot: Snapshot, other: Snapshot) -> bool:
    """Whether `other` is this snapshot, or this snapshot with appended records."""
    return snapshot.fingerprint in (other.fingerprint, *other.manifest.history)
