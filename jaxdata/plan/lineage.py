"""Which datasets a snapshot came from: by appends, which keep every record, or by deriving, which may not."""

from jaxdata.store.reading.snapshot import Snapshot


def lineage(snapshot: Snapshot) -> tuple[str, ...]:
    """Its own fingerprint, and those of all that it came from."""
    return snapshot.fingerprint, *snapshot.manifest.history, *snapshot.manifest.ancestors


def derives_from(snapshot: Snapshot, fingerprint: str) -> bool:
    is_appended_to = fingerprint in (snapshot.fingerprint, *snapshot.manifest.history)
    return fingerprint in snapshot.manifest.ancestors and not is_appended_to


def ancestors(snapshot: Snapshot) -> list[Snapshot]:
    """The datasets that it was derived from. It keeps their indexes, and none of their records."""
    return [Snapshot(snapshot.location.url, fingerprint) for fingerprint in snapshot.manifest.ancestors]
