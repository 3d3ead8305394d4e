"""How much of each codebook a dataset uses. The only view that reads many records."""

from typing import Any

import numpy as np

from jaxdata.store.reading.snapshot import Snapshot
from jaxdata.views.columns import SplitColumns

SAMPLE_BYTES = 64 << 20
_RUNS = 128


def usage(snapshot: Snapshot, columns: SplitColumns, name: str) -> dict[str, Any] | None:
    """From all examples, or from `SAMPLE_BYTES` of them in evenly spread runs of neighbours. None without frames."""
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
        runs = min(_RUNS, wanted)
        places = (np.arange(runs)[:, None] * columns.count // runs + np.arange(wanted // runs)).reshape(-1)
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
