"""What a dataset holds: as a whole, and in one example."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson

from jaxdata.dataset import Dataset
from jaxdata.store.fields import FRAME_KINDS, Field
from jaxdata.store.manifest import LEDGER
from jaxdata.store.snapshot import Snapshot
from jaxdata.views import codebooks
from jaxdata.views.columns import Columns, scaled

_LEDGER_BLOCK, _LEDGER_SEARCHED = 1 << 20, 64 << 20
_REJECTS_SHOWN = 3


def inspect(path: str | os.PathLike[str], split: str | None = None) -> dict[str, Any]:
    """Fields, splits, statistics and rejections. Costs one pass over a few index columns, and a bounded read.

    The statistics are of one split, or of all examples. docs/inspecting.md lists the keys.
    """
    snapshot = Snapshot(path)
    manifest, columns = snapshot.manifest, Columns(snapshot, split)
    fields = {name: _field(snapshot, columns, name, field) for name, field in snapshot.fields.items()}
    audio = _audio_field(snapshot.fields)
    frames = fields[audio]["length"] if audio else None
    rate = snapshot.fields[audio].frame_rate if audio else None
    seconds = scaled(frames, rate) if frames and rate else fields.get("duration", {}).get("value")

    groups = np.bincount(snapshot.index["group.split"], minlength=256) if "group" in snapshot.index.columns else None
    splits = {}
    for number, (name, info) in enumerate(manifest.splits.items()):
        hours = info.lengths[audio] / rate / 3600 if audio and rate else None
        if hours is None and seconds and (own := Columns(snapshot, name).distribution("duration", "value")):
            hours = own["sum"] / 3600
        grouped = None if groups is None else int(groups[number])
        splits[name] = {"examples": info.count, "groups": grouped, "hours": hours, "lengths": info.lengths}

    return {
        "path": str(snapshot),
        "fingerprint": snapshot.fingerprint,
        "store": manifest.store,
        "parts": len(manifest.parts),
        "bytes": sum(part.size for part in manifest.parts),
        "split": split,
        "total_samples": columns.count,
        "reference_only": snapshot.index.columns["split"].count - manifest.count,
        "hours": seconds and seconds["sum"] / 3600,
        "duration_seconds": seconds,
        "encoded_length": frames,
        "splits": splits,
        "fields": fields,
        "rejected": manifest.conversion.get("rejected", 0),
        "rejections": _rejections(snapshot),
        "accounting": manifest.conversion.get("accounting", {}),
    }


def example(path: str | os.PathLike[str], id: str, split: str | None = None) -> dict[str, Any]:
    """One example with its split and group. Arrays are lists, a category is its class, and text is also decoded."""
    from jaxdata.store.part import read_row

    snapshot = Snapshot(path)
    values = Dataset(snapshot, split).by_id(id)
    record = snapshot.record_of(id)
    row, source = read_row(snapshot.location, snapshot.manifest.parts, record)

    fields, decoded = {}, {}
    for name, field in snapshot.fields.items():
        value = values[name]
        if field.kind == "category":
            value = (*(field.classes or ()), None)[value]
        fields[name] = value.tolist() if isinstance(value, np.ndarray) else value
        if value is not None and (tokenizer := snapshot.tokenizer(name)):
            decoded[name] = tokenizer.decode(fields[name], skip_special_tokens=False)
    place = {"id": id, "split": row["split"], "group": row["group"], "source": source}
    return place | {"fields": fields, "decoded": decoded}


def _audio_field(fields: dict[str, Field]) -> str | None:
    """The example's own audio, as against a reference's: by its usual name, or else the first that is never null."""
    names = [name for name, field in fields.items() if field.kind in FRAME_KINDS]
    return min(names, key=lambda name: (name not in FRAME_KINDS, fields[name].optional), default=None)


def _field(snapshot: Snapshot, columns: Columns, name: str, field: Field) -> dict[str, Any]:
    found = field.model_dump(mode="json", exclude_defaults=True)
    if field.kind == "category":
        classes = field.classes or ()
        *counts, nulls = columns.counts(name, len(classes) + 1).tolist()
        return found | {"nulls": nulls, "classes": dict(zip(classes, counts, strict=True))}
    found["nulls"] = columns.count - columns.present(name)
    if field.kind != "vector":
        aspect = "length" if field.in_record else "value"
        found[aspect] = columns.distribution(name, aspect)
    if field.kind == "codes":
        found["usage"] = codebooks.usage(snapshot, columns, name)
    if moments := snapshot.manifest.moments.get(name):
        std = np.sqrt(np.divide(moments.squares, moments.count)).tolist()
        found["statistics"] = {"frames": moments.count, "mean": list(moments.mean), "std": std}
    return found


def _rejections(snapshot: Snapshot) -> dict[str, Any]:
    reasons: dict[str, int] = snapshot.manifest.conversion.get("reasons", {})
    found: dict[str, Any] = {reason: {"count": count, "examples": []} for reason, count in reasons.items()}
    wanted = {reason: min(count, _REJECTS_SHOWN) for reason, count in reasons.items()}
    for line in _ledger(snapshot) if wanted else ():
        try:
            reject = orjson.loads(line)
            reason = reject.pop("reason")
        except (ValueError, KeyError, TypeError, AttributeError):
            raise snapshot.location.damaged(LEDGER, f"expected a rejection, found {line[:60]!r}") from None
        if wanted.get(reason):
            found[reason]["examples"].append(reject)
            wanted[reason] -= 1
            if not any(wanted.values()):
                break
    return found


def _ledger(snapshot: Snapshot) -> Iterator[bytes]:
    size, rest = min(snapshot.manifest.conversion["ledger"]["size"], _LEDGER_SEARCHED), b""
    for first in range(0, size, _LEDGER_BLOCK):
        block = snapshot.location.read(LEDGER, slice(first, min(first + _LEDGER_BLOCK, size)))
        *lines, rest = (rest + (block or b"")).split(b"\n")
        yield from lines
