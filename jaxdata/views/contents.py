"""What a dataset holds: as a whole, and in one example."""

import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import orjson

from jaxdata.dataset import Dataset
from jaxdata.fields import Field, audio_field
from jaxdata.store.format.manifest import LEDGER
from jaxdata.store.reading.snapshot import Snapshot
from jaxdata.views import codebooks
from jaxdata.views.columns import SplitColumns, scaled

_LEDGER_BLOCK, _LEDGER_SEARCHED = 1 << 20, 64 << 20
_REJECTS_SHOWN = 3
_REFERENCE = re.compile(r"(^|[\W_])(ref|reference|prompt)s?($|[\W_\d])", re.IGNORECASE)


def inspect(path: str | os.PathLike[str], split: str | None = None) -> dict[str, Any]:
    """Describes a dataset: its fields, splits, statistics and rejections. This is what `jaxdata inspect --json` prints.

    ```python
    view = views.inspect("data/speech", split="train")
    print(view["hours"], view["duration_seconds"]["median"])
    ```

    The statistics are of one split, or of all examples. The result has these keys:

    - `total_samples` and `hours`. `reference_only` counts the records that are no examples, and `examples_read` the
      examples that the statistics come from, which are about eight million at most.
    - `encoded_length`: a distribution of each example's frames over all its turns, or of its samples for stored audio.
    - `duration_seconds`: the same in seconds. Without a rate it is the number field `duration`, or else None.
    - `splits`: each split's `examples`, `groups`, `hours`, and the total of each field in `lengths`.
    - `fields`: each field's definition, its `nulls`, and a distribution under `length`, `samples` or `value`, or counts
      under `classes`. Codes have `usage`, with each codebook's `used`, `perplexity`, `top_code` and `top_share`.
      Latents have `statistics`, with each channel's `mean` and `std` over the train split.
    - `rejected`, and `rejections` with a `count` and up to three `examples` for each reason.
    - `accounting`: the source format's own figures.
    - `path`, `fingerprint`, `store`, `format_version`, `column_groups`, `parts` (the number of shards) and `bytes`.

    A distribution has `count`, `sum`, `mean`, `std` (of the population), `min`, `max`, `median`, `quartiles` and
    `histogram`, and leaves nulls out. Its `exact` is false where it comes from a sample.
    """
    snapshot = Snapshot(path)
    manifest, columns = snapshot.manifest, SplitColumns(snapshot, split)
    fields = {name: _field(snapshot, columns, name, field) for name, field in snapshot.fields.items()}
    audio = audio_field(snapshot.fields)
    turns = _turns(snapshot.fields, audio)
    frames = columns.distribution_of_sum(turns, snapshot.fields[audio].count_column) if audio else None
    rate = snapshot.fields[audio].rate if audio else None
    seconds = scaled(frames, rate) if frames and rate else fields.get("duration", {}).get("value")

    groups = snapshot.index.group_counts() if snapshot.has_groups else None
    splits: dict[str, Any] = {}
    for number, (name, info) in enumerate(manifest.splits.items()):
        hours = None
        if audio and rate:
            hours = SplitColumns(snapshot, name).total(turns, snapshot.fields[audio].count_column) / rate / 3600
        elif seconds and (own := SplitColumns(snapshot, name).distribution("duration", "value")):
            hours = own["sum"] / 3600
        grouped = None if groups is None else groups[number]
        splits[name] = {"examples": info.count, "groups": grouped, "hours": hours, "lengths": info.lengths}

    return {
        "path": str(snapshot),
        "fingerprint": snapshot.fingerprint,
        "store": manifest.store,
        "format_version": manifest.format_version,
        "column_groups": [[name for name in group.fields if name] for group in manifest.column_groups],
        "parts": manifest.shard_count,
        "bytes": manifest.record_bytes,
        "split": split,
        "total_samples": columns.count,
        "examples_read": columns.read,
        "reference_only": snapshot.record_count - manifest.count,
        "hours": seconds and sum(each["hours"] or 0 for name, each in splits.items() if split in (None, name)),
        "duration_seconds": seconds,
        "encoded_length": frames,
        "splits": splits,
        "fields": fields,
        "rejected": manifest.conversion.rejected,
        "rejections": _rejections(snapshot),
        "accounting": manifest.conversion.accounting,
    }


def example(path: str | os.PathLike[str], id: str, split: str | None = None) -> dict[str, Any]:
    """One example with its `split`, `group`, `source` and `fields`, as `jaxdata inspect --id ID --json` prints it.

    ```python
    print(views.example("data/speech", "LJ001-0001")["decoded"]["text"])
    ```

    Arrays are lists, and a category is its class. `decoded` has the text that each field's tokens spell, and `raw_text`
    the source's columns that they were made from.
    """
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
        fields[name] = field.plain(values[name])
        if (text := as_text(snapshot, name, values[name])) is not None:
            decoded[name] = text
        if field.tokenizer and (table := read_raw_text(snapshot.location, shard, name)) is not None:
            raw_text[name] = table.slice(row, 1).to_pylist()[0]
    place = {"id": id, "split": labels["split"], "group": labels["group"], "source": source}
    return place | {"fields": fields, "decoded": decoded, "raw_text": raw_text}


def as_text(snapshot: Snapshot, name: str, value: Any) -> str | None:
    """One example's value of a field through the field's tokenizer. None for a null, or without a tokenizer."""
    ids = None if value is None else snapshot.fields[name].token_ids(value)
    if ids is None or (tokenizer := snapshot.tokenizer(name)) is None:
        return None
    return tokenizer.decode(ids.tolist(), skip_special_tokens=False)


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


class _FieldStatistics(NamedTuple):
    """The `Statistics` of one field."""

    snapshot: Snapshot
    columns: SplitColumns
    name: str

    def distribution(self, column: str) -> dict[str, Any] | None:
        return self.columns.distribution(self.name, column)

    def counts(self, size: int) -> np.ndarray:
        return self.columns.counts(self.name, size)

    def codebook_usage(self) -> dict[str, Any] | None:
        return codebooks.usage(self.snapshot, self.columns, self.name)

    def moments(self) -> dict[str, Any] | None:
        if (moments := self.snapshot.manifest.moments.get(self.name)) is None:
            return None
        std = np.sqrt(np.divide(moments.squares, moments.count)).tolist()
        return {"frames": moments.count, "mean": list(moments.mean), "std": std}


def _field(snapshot: Snapshot, columns: SplitColumns, name: str, field: Field) -> dict[str, Any]:
    found = field.model_dump(mode="json", exclude_defaults=True) | {"nulls": columns.count - columns.present(name)}
    return found | field.summary(_FieldStatistics(snapshot, columns, name))


def _rejections(snapshot: Snapshot) -> dict[str, Any]:
    reasons = snapshot.manifest.conversion.reasons
    found: dict[str, Any] = {reason: {"count": count, "examples": []} for reason, count in reasons.items()}
    wanted = {reason: min(count, _REJECTS_SHOWN) for reason, count in reasons.items()}
    for line in _ledger_lines(snapshot) if wanted else ():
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


def _ledger_lines(snapshot: Snapshot) -> Iterator[bytes]:
    """The first lines of the files of rejected rows."""
    notes, budget = snapshot.manifest.conversion, _LEDGER_SEARCHED
    for ledger in filter(None, (notes.ledger, *notes.later_ledgers)):
        key = ledger.key or LEDGER
        size, rest = min(ledger.size, budget, snapshot.location.size_of(key) or 0), b""
        budget -= size
        for first in range(0, size, _LEDGER_BLOCK):
            (block,) = snapshot.location.read_ranges([(key, first, min(first + _LEDGER_BLOCK, size))])
            *lines, rest = (rest + block).split(b"\n")
            yield from lines
