"""What a dataset holds: as a whole, and in one example."""

import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson

from jaxdata.dataset import Dataset
from jaxdata.fields import Field, audio_field
from jaxdata.store.format.manifest import LEDGER
from jaxdata.store.reading.snapshot import Snapshot
from jaxdata.views import codebooks
from jaxdata.views.columns import Columns, scaled

_LEDGER_BLOCK, _LEDGER_SEARCHED = 1 << 20, 64 << 20
_REJECTS_SHOWN = 3
_REFERENCE = re.compile(r"(^|[\W_])(ref|reference|prompt)s?($|[\W_\d])", re.IGNORECASE)


def inspect(path: str | os.PathLike[str], split: str | None = None) -> dict[str, Any]:
    """Fields, splits, statistics and rejections. Costs one pass over a few index columns, and a bounded read.

    The statistics are of one split, or of all examples. docs/inspecting.md lists the keys.
    """
    snapshot = Snapshot(path)
    manifest, columns = snapshot.manifest, Columns(snapshot, split)
    fields = {name: _field(snapshot, columns, name, field) for name, field in snapshot.fields.items()}
    audio = audio_field(snapshot.fields)
    turns = _turns(snapshot.fields, audio)
    frames = columns.distribution_of_sum(turns, _frames_aspect(snapshot.fields[audio])) if audio else None
    rate = snapshot.fields[audio].frame_rate if audio else None
    seconds = scaled(frames, rate) if frames and rate else fields.get("duration", {}).get("value")

    groups = np.bincount(snapshot.index["group.split"], minlength=256) if "group" in snapshot.index.columns else None
    splits = {}
    for number, (name, info) in enumerate(manifest.splits.items()):
        hours = None
        if audio and rate:
            hours = Columns(snapshot, name).total(turns, _frames_aspect(snapshot.fields[audio])) / rate / 3600
        elif seconds and (own := Columns(snapshot, name).distribution("duration", "value")):
            hours = own["sum"] / 3600
        grouped = None if groups is None else int(groups[number])
        splits[name] = {"examples": info.count, "groups": grouped, "hours": hours, "lengths": info.lengths}

    return {
        "path": str(snapshot),
        "fingerprint": snapshot.fingerprint,
        "store": manifest.store,
        "format_version": manifest.format_version,
        "column_groups": [[name for name in group.fields if name] for group in manifest.column_groups],
        "parts": len(manifest.shards),
        "bytes": sum(shard.size for shard in manifest.shards),
        "split": split,
        "total_samples": columns.count,
        "reference_only": snapshot.record_count - manifest.count,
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
    from jaxdata.store.format.raw_text import read_raw_text
    from jaxdata.store.format.shard_table import read_row, shard_of

    snapshot = Snapshot(path)
    values = Dataset(snapshot, split).by_id(id)
    record = snapshot.record_of(id)
    labels, source = read_row(snapshot.location, snapshot.manifest.shards, record)
    shard, row = shard_of(snapshot.manifest.shards, record)

    fields = {name: each.tolist() if isinstance(each, np.ndarray) else each for name, each in values.items()}
    del fields["id"]
    decoded, raw_text = {}, {}
    for name, field in snapshot.fields.items():
        if field.kind == "category":
            fields[name] = (*(field.classes or ()), None)[fields[name]]
        if fields[name] is not None and (tokenizer := snapshot.tokenizer(name)):
            ids = [int(token[0]) for token in fields[name]] if field.kind == "words" else fields[name]
            decoded[name] = tokenizer.decode(ids, skip_special_tokens=False)
        if (table := read_raw_text(snapshot.location, shard, name)) is not None:
            raw_text[name] = table.slice(row, 1).to_pylist()[0]
    place = {"id": id, "split": labels["split"], "group": labels["group"], "source": source}
    return place | {"fields": fields, "decoded": decoded, "raw_text": raw_text}


def _turns(fields: dict[str, Field], audio: str | None) -> list[str]:
    """The fields that hold an example's own speech, each stretch of it once.

    Further turns are the fields from the same codec as `audio`, such as `codes_2`, unless their name calls them a
    reference. A field of another codec or kind is taken to hold the same speech again.
    """
    if audio is None:
        return []

    def codec_of(name: str) -> tuple[Any, ...]:
        field = fields[name]
        return field.kind, field.width, field.size, field.frame_rate, field.codec

    others = [name for name in fields if name != audio and not _REFERENCE.search(name)]
    return [audio, *(name for name in others if codec_of(name) == codec_of(audio))]


def _frames_aspect(field: Field) -> str:
    return "samples" if field.kind == "audio" else "length"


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
    if field.kind == "audio":
        found["samples"] = columns.distribution(name, "samples")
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
