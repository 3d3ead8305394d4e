"""Folders of latents for flow-matching TTS, merged in the order given."""

import collections
import os
import typing
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from converters.corpora import folders, latent_files, schemas
from converters.corpora.latent_files import INDEX, META, TIMINGS, Emotion, Language, LatentRow, Meta, Shard, Timing
from converters.reading import files
from converters.reading.reader import ListOnceReader, Source, Unit
from converters.reading.rows import Rows
from jaxdata.errors import ConfigError, DataError
from jaxdata.fields import Ragged

_Table = dict[str, list[Any]]
"""Rows of an index as `latent_files.segments` gives them, with the line and span of each one's `timing`."""


class LatentDir(ListOnceReader):
    """Reads folders that each have an `index.jsonl` and float16 or float32 `.npy` shards of latents.

    Several folders merge in the order given. The id is `segment_id`, and `group` and `split` are the row's.
    `frame_hop_ms` in `meta.json` gives the frame rate. Beside `latents`, the fields are:

    - `text`: UTF-8 bytes, or the ids of `tokenizer`, which may be a vocabulary file of characters and inline tags;
    - `emotion`: angry, disgusted, fearful, happy, neutral, sad or surprised, in id order, or null;
    - `intensity` from 0 to 1, `rate_bucket` from 0 to 4 and `loudness_bucket` from 0 to 2, or null;
    - `language`: tr (the default) or en;
    - `timings`, if a folder has a `timings.jsonl`: `[spans, 3]` of `char_start`, `char_end` and `frame_start`.

    A line of `timings.jsonl` has `segment_id`, `n_tokens`, `num_frames` and `units`, a list of spans. Each span is
    an object with those three keys, or a list of their values. The spans cover the text's ids and the frames without
    gaps, and none is empty. `fields: {timings: null}` ignores the timings.

    The conversion stops on bad JSON, a missing or unknown key, a wrong type or value, a repeated id, a missing or
    cut shard, a row outside its shard, differing dims, and a group in two splits. Folders do not merge if one is
    given twice, if only some have a `meta.json`, or if those differ in `frame_hop_ms`,
    `rate_bucket_edges_chars_per_s` or `loudness_bucket_edges_dbfs`.

    A row is rejected for the first of `text_encoding_error`, `empty_text`, `text_longer_than_frames`, `no_timings`,
    `timings_mismatch` and `non_finite_latents` that applies. The report is per folder and in total.
    """

    name = "latent_dir"
    bulk = 100

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._folders = folders.folders(source, INDEX)
        seen: set[str] = set()
        for folder in self._folders:
            folders.existing(f"{folder}/{INDEX}", "source")
            if os.path.realpath(folder) in seen:
                raise ConfigError(f"source: the folder {folder} is given twice. List each once.")
            seen.add(os.path.realpath(folder))
        self._meta = self._agreed_meta()

    @classmethod
    def detects(cls, source: Source) -> bool:
        if not (path := folders.first_with(source, INDEX)):
            return False
        with files.open_stream(path) as file:
            head = file.read(1 << 16)
        keys = sum(f'"{key}"'.encode() in head for key in ("segment_id", "shard", "num_frames", "rate_bucket"))
        # Beside an empty index, the folder's other JSON files would otherwise pass for its rows.
        return keys > 2 or not head.strip()

    def _agreed_meta(self) -> Meta:
        paths = [f"{folder}/{META}" for folder in self._folders]
        found = {path: schemas.document(Meta, path) for path in paths if files.exists(path)}
        if not found:
            return Meta()
        first, meta = next(iter(found.items()))
        for path in paths:
            if path not in found:
                raise DataError(f"{path} is missing, though {first} exists. Folders merge if all or none have one.")
            for key, value in found[path]:
                if value != getattr(meta, key):
                    raise DataError(
                        f"{key} is {getattr(meta, key)!r:.200} in {first} and {value!r:.200} in {path}. "
                        "Their frames or buckets mean different things, so the folders cannot merge."
                    )
        return meta

    def defaults(self) -> dict[str, Any]:
        shards = {shard for unit in self.units() for shard in unit.detail["shard_file"]}
        dtype = np.result_type(*{shard.dtype for shard in shards}).name
        latents = {"kind": "latents", "dim": shards.pop().dim, "dtype": dtype, "axes": "frames_first"}
        condition = {"kind": "category", "optional": True}
        fields = {
            "text": {"kind": "text", "tokenizer": self.source.tokenizer or "bytes"},
            "latents": latents | ({"frame_rate": 1000 / self._meta.frame_hop_ms} if self._meta.frame_hop_ms else {}),
            "emotion": condition | {"classes": list(typing.get_args(Emotion))},
            "intensity": {"kind": "number", "optional": True},
            "rate_bucket": condition | {"classes": list(range(5))},
            "loudness_bucket": condition | {"classes": list(range(3))},
            "language": condition | {"classes": list(typing.get_args(Language))},
        }
        if any(files.exists(f"{folder}/{TIMINGS}") for folder in self._folders):
            fields["timings"] = {"kind": "timings"}
        return {"group": "group", "split": "split", "fields": fields}

    def files(self) -> Sequence[str]:
        return [path for folder in self._folders for path in _index_files(folder)]

    def _list_units(self) -> list[Unit]:
        found, merged = list[Unit](), _Merged()
        for folder in self._folders:
            index, table = _index_files(folder), merged.add(folder)
            if not table["line"]:
                raise DataError(f"{index[0]} has no rows. Export the folder again, or leave it out.")
            for rows, size in folders.chunks(map(Shard.size, table["shard_file"], table["num_frames"])):
                some = {name: column[rows] for name, column in table.items()}
                paths = sorted({shard.path for shard in some["shard_file"]})
                found.append(Unit(INDEX, (*index, *paths), size, rows.start, some))
        return found

    def read(self, unit: Unit, columns: Collection[str] | None) -> Iterator[Rows]:
        index: _Table = unit.detail
        table: dict[str, Any] = {name: index[name] for name in LatentRow.model_fields}
        frames = latent_files.read_frames(index["shard_file"], index["offset"], index["num_frames"])
        table["latents"] = Ragged(frames, np.array(index["num_frames"]))
        if columns is None or "timings" in columns:
            table |= _timing_columns(index)
        ids, paths = index["segment_id"], [unit.files[0]] * len(index["line"])
        yield Rows(table, ids, place=lambda row: f"line {index['line'][row]}", files=paths, ids=ids, size=unit.size)

    def check(self, rows: Rows, fields: Mapping[str, Any]) -> None:
        """A row with several faults gets the first reason in the order here."""
        table: Any = rows.columns
        non_finite = [row for row, (reason, _) in rows.rejected.items() if reason == "non_finite_latents"]
        put_off = {row: rows.rejected.pop(row) for row in non_finite}
        tokens = fields["text"].lengths.tolist() if isinstance(fields.get("text"), Ragged) else None
        for row, (text, frames) in enumerate(zip(table["text"], table["num_frames"], strict=True)):
            if tokens is not None and not (tokens[row] and text.strip()):
                rows.reject(row, "empty_text", "the text is empty")
            if tokens is not None and tokens[row] > frames:
                rows.reject(row, "text_longer_than_frames", f"{tokens[row]} text ids for {frames} frames")
            if "timings" not in table:
                continue
            if table["n_tokens"][row] is None:
                rows.reject(
                    row, "no_timings", f"no {TIMINGS} has this segment; `fields: {{timings: null}}` does without"
                )
            elif table["timings_fault"][row]:
                rows.reject(row, "timings_mismatch", table["timings_fault"][row])
            elif tokens is not None and tokens[row] != table["n_tokens"][row]:
                detail = f"n_tokens is {table['n_tokens'][row]}, but this tokenizer gives {tokens[row]}"
                rows.reject(row, "timings_mismatch", detail)
        for row, (reason, detail) in put_off.items():
            rows.reject(row, reason, detail)

    def account(self, rows: Rows, fields: Mapping[str, Any]) -> dict[str, Any]:
        table: Any = rows.columns
        kept = np.flatnonzero(rows.kept).tolist()
        frames = sum(table["num_frames"][row] for row in kept)
        counts = {"read": len(rows), "written": len(kept), "rejected": len(rows.rejected), "frames": frames}
        totals = counts | {
            "splits": dict(collections.Counter(table["split"][row] for row in kept)),
            "reasons": dict(collections.Counter(reason for reason, _ in rows.rejected.values())),
        }
        if self._meta.frame_hop_ms:
            totals["hours"] = frames * self._meta.frame_hop_ms / 3.6e6
        return {"folders": {os.path.dirname(path): totals for path in (rows.files or ())[:1]}, "total": totals}


def _index_files(folder: str) -> list[str]:
    return [path for name in (INDEX, TIMINGS, META) if files.exists(path := f"{folder}/{name}")]


class _Merged:
    """Checks each row against all earlier ones, of any folder."""

    def __init__(self) -> None:
        self._ids: dict[str, tuple[str, int]] = {}
        self._groups: dict[str, tuple[str, str, int]] = {}
        self._first: Shard | None = None

    def add(self, folder: str) -> _Table:
        index, timed = f"{folder}/{INDEX}", f"{folder}/{TIMINGS}"
        timings = latent_files.timing_lines(timed) if files.exists(timed) else {}
        table = latent_files.segments(folder)
        for shard in dict.fromkeys(table["shard_file"]):
            first = self._first = self._first or shard
            if shard.dim != first.dim:
                raise DataError(f"{shard.path} has latents of dim {shard.dim}, and {first.path} of dim {first.dim}.")
        for line, name, group, own in zip(
            *(table[key] for key in ("line", "segment_id", "group", "split")), strict=True
        ):
            first_path, first_line = self._ids.setdefault(name, (index, line))
            if (first_path, first_line) != (index, line):
                raise DataError(
                    f"{index}, line {line}: duplicate segment_id {name!r}, first in {first_path}, line {first_line}."
                )
            split, path, number = self._groups.setdefault(group, (own, index, line))
            if split != own:
                raise DataError(
                    f"{index}, line {line}: the group {group!r} is in split {own!r} here, and in {split!r} "
                    f"in {path}, line {number}. Keep each group in one split."
                )
        return table | {"timing": list(map(timings.get, table["segment_id"]))}


def _timing_columns(index: _Table) -> dict[str, list[Any]]:
    """Timings that are absent or unsound have no spans here, so that `check` can name the reason."""
    data = folders.read_spans(span for _, span in filter(None, index["timing"]))
    timings, tokens, faults = [], [], []
    for place, frames in zip(index["timing"], index["num_frames"], strict=True):
        timing = fault = None
        if place:
            line, span = place
            timing = schemas.parse(Timing, bytes(data[span]), f"{span.path}, line {line}")
            fault = timing.fault(frames)
        sound = timing is not None and not fault and timing.n_tokens <= frames
        timings.append(np.array(timing.units if timing and sound else [], np.int32).reshape(-1, 3))
        tokens.append(timing.n_tokens if timing else None)
        faults.append(fault)
    return {"timings": timings, "n_tokens": tokens, "timings_fault": faults}
