"""Counts how much of each codebook a dataset uses. This is the only view that reads many records."""

from typing import Any

import numpy as np

from jaxdata.store.reading.snapshot import Snapshot
from jaxdata.views.columns import SplitColumns

SAMPLE_BYTES = 64 << 20
_STRIPES = 128


def usage(snapshot: Snapshot, columns: SplitColumns, name: str) -> dict[str, Any] | None:
    """The usage of a field's codebooks, or None if it has no frames.

    A large field is sampled: `SAMPLE_BYTES` of it are read, in evenly spread stripes of neighbouring records.
    """
    records = _sample(snapshot, columns, name)
    codes = snapshot.read([name], records)[name].values
    if not len(codes):
        return None
    return {
        "examples": len(records),
        "frames": len(codes),
        "exact": len(records) == columns.count,
        "codebooks": [_codebook(column) for column in codes.T],
    }


def _sample(snapshot: Snapshot, columns: SplitColumns, name: str) -> np.ndarray:
    wanted = max(int(SAMPLE_BYTES / max(snapshot.mean_bytes([name]), 256)), 1)
    if wanted >= columns.count:
        places = np.arange(columns.count)
    else:
        stripes = min(_STRIPES, wanted)
        places = (np.arange(stripes)[:, None] * columns.count // stripes + np.arange(wanted // stripes)).reshape(-1)
    return columns.records_at(places)


def _codebook(codes: np.ndarray) -> dict[str, Any]:
    values, counts = np.unique(codes, return_counts=True)
    shares = counts / len(codes)
    return {
        "used": len(values),
        "perplexity": float(np.exp(-(shares * np.log(shares)).sum())),
        "top_code": int(values[counts.argmax()]),
        "top_share": float(shares.max()),
    }
