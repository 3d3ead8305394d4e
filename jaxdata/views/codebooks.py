"""How much of each codebook a dataset uses. The only view that reads many records."""

from typing import Any

import numpy as np

from jaxdata.store.records import padded
from jaxdata.store.snapshot import Snapshot
from jaxdata.views.columns import Columns

SAMPLE_BYTES = 64 << 20
_RUNS = 128


def usage(snapshot: Snapshot, columns: Columns, name: str) -> dict[str, Any] | None:
    """From all examples, or from `SAMPLE_BYTES` of them in evenly spread runs of neighbours. None without frames."""
    field, records = snapshot.fields[name], _sample(snapshot, columns)
    first = np.zeros(len(records), np.int64)
    for other, earlier in snapshot.fields.items():
        if other == name:
            break
        if earlier.in_record:
            first += padded(snapshot.column(other)[records].astype(np.int64) * earlier.unit_bytes)
    sizes = snapshot.column(name)[records].astype(np.int64) * field.unit_bytes
    if not sizes.any():
        return None
    request = snapshot.records.request(records, first, first + sizes)
    data = request.read().data
    pieces = [data[start : start + size] for start, size in zip(request.starts.tolist(), sizes.tolist(), strict=True)]
    codes = np.frombuffer(b"".join(pieces), field.dtype).reshape(-1, field.width or 1)
    return {
        "examples": len(records),
        "frames": len(codes),
        "exact": len(records) == columns.count,
        "codebooks": [_codebook(column) for column in codes.T],
    }


def _sample(snapshot: Snapshot, columns: Columns) -> np.ndarray:
    wanted = max(int(SAMPLE_BYTES / max(snapshot.mean_record_bytes, 256)), 1)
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
