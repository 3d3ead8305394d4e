"""An audit from start to end, and its table of findings."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from converters.auditing.clips import ClipChecks, Finding
from converters.auditing.contents import ContentKeys, held_out_splits, map_shards
from converters.auditing.duplicates import KeyFiles, Repeats
from jaxdata.errors import ConfigError, printable
from jaxdata.store.reading.snapshot import Snapshot

FINDINGS = ("duplicate", "leak", "silent", "clipped", "text_rate")
_SCHEMA = pa.schema({"record": pa.int64(), "finding": pa.string(), "detail": pa.string()})
_RECORDS_AT_ONCE = 1 << 19


class Audit(NamedTuple):
    table: pa.Table
    heading: str
    limits: list[str]
    """Sentences on what could not be checked."""

    def __str__(self) -> str:
        lines = [self.heading]
        for finding in FINDINGS:
            rows = self.table.filter(pc.equal(self.table["finding"], finding))
            first = [f"  such as {row['id']!r:.100}: {row['detail']:.200}" for row in rows[:1].to_pylist()]
            lines.append(f"  {finding:<10}{len(rows):>12,}{''.join(first)}")
        return "\n".join(printable(line, keep="") for line in (*lines, *self.limits))


def audit(path: str | os.PathLike[str], compare: Sequence[str] = ()) -> pa.Table:
    """Checks every example of a dataset, and returns a table of `id`, `finding` and `detail`, in stored order.

    ```python
    findings = converters.audit("data/speech")
    bad = findings["id"].to_pylist()
    converters.convert({"source": "data/speech", "output": "data/clean", "filter": {"id": {"not": bad}}})
    ```

    | Finding | The example |
    |---|---|
    | `duplicate` | equals an earlier one of its split, or of another training split. |
    | `leak` | equals a held-out one of another split. |
    | `silent` | has audio below -60 dBFS. |
    | `clipped` | has audio with more than 0.1% of its samples cut off. |
    | `text_rate` | has no transcript, or one that is far too long or too short for its audio. |

    Of equal examples, one is never listed, and that is a held-out one if there is any. Leaving out all listed ids so
    keeps one copy of everything, and keeps a test set whole.

    Examples with audio are compared by their decoded samples, or by their codes if those came ready made. Others are
    compared by their tokens. `compare` names the fields to compare instead, such as `["text"]` for speech. Memory
    does not grow with the dataset, but only with the findings.
    """
    return run_audit(path, compare).table


def run_audit(path: str | os.PathLike[str], compare: Sequence[str] = ()) -> Audit:
    snapshot = Snapshot(path)
    compare = [compare] if isinstance(compare, str) else compare
    for name in compare:
        if not snapshot.field(name).in_record:
            raise ConfigError(f"compare: {name!r} is a {snapshot.fields[name].kind}. Name fields of text or audio.")
    contents, clips = ContentKeys(snapshot, compare), ClipChecks(snapshot)
    tables, unmeasured = [], 0
    with KeyFiles(snapshot) as files:
        for shard, keys, (found, count) in map_shards(
            snapshot, lambda each: (each, contents.of(each), clips.findings(each))
        ):
            files.add(shard, keys)
            tables.append(pa.Table.from_pylist(list(map(Finding._asdict, found)), _SCHEMA))
            unmeasured += count
        tables += [_describe(snapshot, repeats, contents.fields) for repeats in files.repeats()]
    table = pa.concat_tables(tables).sort_by("record")
    table = table.set_column(0, "id", _ids(snapshot, table["record"].to_numpy()))
    heading = (
        f"{snapshot}: {snapshot.manifest.count:,} examples, compared by {' and '.join(contents.fields) or 'nothing'}"
    )
    return Audit(table, heading, list(clips.limits(unmeasured)))


def _describe(snapshot: Snapshot, repeats: Repeats, fields: Sequence[str]) -> pa.Table:
    is_leak = (repeats.splits != repeats.original_splits) & held_out_splits(snapshot)[repeats.original_splits]
    splits = pa.array(list(snapshot.manifest.splits), pa.string()).take(repeats.original_splits)
    same = f"the same {' and '.join(fields)} as"
    details = pc.binary_join_element_wise(same, _ids(snapshot, repeats.originals), "in", splits, " ")
    findings = pc.if_else(pa.array(is_leak), "leak", "duplicate")
    return pa.table([np.ascontiguousarray(repeats.records), findings, details], schema=_SCHEMA)


def _ids(snapshot: Snapshot, records: np.ndarray) -> pa.ChunkedArray:
    """They are read in stored order, a stretch of records at a time, so that few pages of the index are open."""
    ascending, places = np.unique(records, return_inverse=True)
    stretches = np.split(ascending, np.flatnonzero(np.diff(ascending // _RECORDS_AT_ONCE)) + 1)
    chunks = [pa.array(snapshot.ids(each), pa.string()) for each in stretches if len(each)]
    return pa.chunked_array(chunks, pa.string()).take(places)
