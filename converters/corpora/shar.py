"""Lhotse Shar: shards of cuts, each with one tar or JSON file per field that follows the cuts in step."""

import itertools
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pydantic

from converters.corpora import schemas
from converters.corpora.cuts import Cut
from converters.corpora.schemas import Schema
from converters.formats import tar_headers
from converters.formats.members import decode, load_json
from converters.reading import files
from converters.reading.reader import Reader, Source, Unit
from converters.reading.rows import SPLIT, BadRow, Rows, in_batches
from converters.reading.splits import TRAIN, held_out
from jaxdata.errors import ConfigError, DataError

CUTS = "cuts"
_SHARD = re.compile(r"(?P<folder>.*)/(?P<field>[^/.]+)\.(?P<number>[0-9]{6,})\.(tar|jsonl(\.gz)?)", re.S)


class _Value(Schema):
    model_config = pydantic.ConfigDict(extra="allow")
    cut_id: str


class _FieldValue(NamedTuple):
    """What one field's file has for one cut."""

    cut_id: str | None
    value: Any
    """A `BadRow` if it cannot be decoded."""
    size: int = 0


_ENDED = _FieldValue(None, None)


class _CutRecord(NamedTuple):
    id: str
    line: int
    columns: dict[str, Any]
    fault: tuple[str, str] | None
    size: int


class Shar(Reader):
    """Reads Lhotse's Shar: `cuts.NNNNNN.jsonl.gz` beside `<field>.NNNNNN.tar` or `<field>.NNNNNN.jsonl.gz`.

    The id is the cut's, and the group its speaker. A missing shard, or a field that is out of step with the cuts,
    stops the conversion. A row has these columns:

    - `text`: the supervisions' texts, joined in order of time;
    - `speaker` and `language`, which are null unless all supervisions agree;
    - `duration`, and the cut's plain custom values;
    - each field, such as `codes` or `recording`: audio for a `codec`, or an array whose `temporal_dim` and
      `frame_shift` give its axes and its frame rate;
    - `cut`, the whole cut, as in `from: cut.recording.id`.

    A cut with a supervision that reaches past its edge is rejected as `supervision_past_cut` if its text is read,
    because that text has words that the audio lacks. Arrays that are compressed with lilcom are not read: write such
    fields with Lhotse's `numpy` writer.
    """

    name = "lhotse_shar"

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._names = files.source_files(source, _shards)
        self._cuts = [path for path in self._names if _field(path) == CUTS]
        if not self._cuts:
            raise ConfigError("source: format lhotse_shar needs files named cuts.NNNNNN.jsonl.gz, and found none.")
        self._held_out = held_out({path: self._names[path] for path in self._cuts})

    @classmethod
    def detects(cls, source: Source) -> bool:
        cuts = next((path for path in files.source_files(source) if _field(path) == CUTS), None)
        # Cuts may be in shards and still name audio files, which `SpeechCorpus` reads.
        return cuts is not None and (not source.encodes_audio or bool(_beside(os.path.dirname(cuts))))

    def defaults(self) -> dict[str, Any]:
        has_speakers = any("speaker" in cut.columns() for cut in self._first_cuts())
        keys: dict[str, Any] = {"group": "speaker"} if has_speakers else {}
        return keys | ({"split": SPLIT, "groups_cross_splits": has_speakers} if self._held_out else {})

    def frame_keys(self, column: str) -> dict[str, Any]:
        for cut in self._first_cuts():
            about = dict(cut).get(column) or (cut.custom or {}).get(column)
            if isinstance(about, dict) and isinstance(shift := about.get("frame_shift"), int | float) and shift > 0:
                return {"axes": "frames_first", "frame_rate": round(1 / shift, 6)}
        return {}

    def _first_cuts(self) -> Iterator[Cut]:
        return (cut for _, cut in itertools.islice(schemas.records(Cut, self._cuts[0]), 100))

    def units(self) -> Sequence[Unit]:
        paths = list(self._names)
        if paths == self._cuts:  # then the fields are those that lie beside them
            paths += [path for folder in sorted(set(map(os.path.dirname, paths))) for path in _beside(folder)]
        shards: dict[tuple[str, str], dict[str, str]] = {}
        fields: dict[str, set[str]] = {}
        for match in filter(None, map(_SHARD.fullmatch, paths)):
            shard = shards.setdefault((match["folder"], match["number"]), {})
            if shard.setdefault(match["field"], match[0]) != match[0]:
                raise DataError(f"{match[0]} and {shard[match['field']]} are the same shard. Remove either.")
            fields.setdefault(match["folder"], {CUTS}).add(match["field"])
        found = []
        for (folder, number), shard in sorted(shards.items()):
            if CUTS not in shard and len(self._names) == len(self._cuts):
                continue
            if lacking := fields[folder].difference(shard):
                raise DataError(f"{folder}: shard {number} has no file for {min(lacking)}, which other shards have.")
            some = (shard.pop(CUTS), *(shard[field] for field in sorted(shard)))
            found.append(Unit(self._names[some[0]], some, sum(map(files.size_of, some))))
        return found

    def read(self, unit: Unit, columns: Collection[str] | None) -> Iterator[Rows]:
        heads = None if columns is None else {column.partition(".")[0] for column in columns}
        return itertools.starmap(_rows, in_batches(self._records(unit, heads), lambda each: each.size))

    def _records(self, unit: Unit, heads: Collection[str] | None) -> Iterator[_CutRecord]:
        """Joins each cut with its values in the files of the fields that `heads` names."""
        paths = {str(_field(path)): path for path in unit.files[1:] if heads is None or _field(path) in heads}
        streams = {name: self._stream(name, path) for name, path in paths.items()}
        for line, cut in schemas.records(Cut, unit.files[0]):
            record, size = _columns(cut, heads), 0
            fault = cut.text_fault() if heads is None or "text" in heads else None
            for name, stream in streams.items():
                key, value, weight = next(stream, _ENDED)
                if key != cut.id:
                    found = "nothing more" if key is None else repr(key)
                    raise DataError(
                        f"{paths[name]}: expected cut {cut.id!r} of {unit.files[0]}, line {line}, found {found}."
                    )
                if isinstance(value, BadRow):
                    fault, value = fault or (value.reason, f"{name}: {value.detail}"), None
                record[name] = value
                size += weight
            if heads and SPLIT in heads:
                record[SPLIT] = self._held_out.get(unit.files[0], TRAIN)
            yield _CutRecord(cut.id, line, record, fault, size)
        for name, stream in streams.items():
            if (key := next(stream, _ENDED).cut_id) is not None:
                raise DataError(f"{paths[name]} holds {key!r} after the last cut of {unit.files[0]}. Is that file cut?")

    def _stream(self, field: str, path: str) -> Iterator[_FieldValue]:
        if not path.endswith(".tar"):
            return (_FieldValue(line.cut_id, dict(line).get(field)) for _, line in schemas.records(_Value, path))
        axes = {
            keys.get("axes") for name, keys in self.source.fields.items() if keys and keys.get("from", name) == field
        }
        return _members(path, 0 if axes <= {None, "frames_first"} else -1)


def _field(path: str) -> str | None:
    match = _SHARD.fullmatch(path)
    return match["field"] if match else None


def _shards(paths: list[str]) -> list[str]:
    return [path for path in paths if _field(path)]


def _beside(folder: str) -> list[str]:
    return [
        path for path in _shards(files.files_below(folder)) if os.path.dirname(path) == folder and _field(path) != CUTS
    ]


def _columns(cut: Cut, heads: Collection[str] | None) -> dict[str, Any]:
    """The cut's id and the whole cut are there only for a config that names them."""
    named = {} if heads is None else {"id": cut.id} | ({"cut": cut.model_dump()} if "cut" in heads else {})
    return cut.columns() | named


def _rows(batch: list[_CutRecord], size: int) -> Rows:
    ids, lines, records, faults, _ = zip(*batch, strict=True)
    return Rows.from_dicts(records, ids, place=lambda row: f"line {lines[row]}", ids=ids, size=size, faults=faults)


def _members(path: str, time_axis: int) -> Iterator[_FieldValue]:
    """Each value in the tar is followed by the JSON that describes it."""
    contents = _contents(path)
    for name, data in contents:
        (key, _, suffix), (following, about) = name.rpartition("."), next(contents, ("nothing", b""))
        if following not in (f"{key}.json", f"{key}.nometa"):
            raise DataError(f"{path}: expected {key}.json after {name}, found {following}.")
        try:
            value = None if suffix == "nodata" else _value(suffix, data, load_json(about), time_axis)
            yield _FieldValue(key, value, len(data))
        except BadRow as fault:
            yield _FieldValue(key, fault)


def _contents(path: str) -> Iterator[tuple[str, bytes]]:
    with files.naming(path), files.open_file(path) as file:
        for name, _, size, _ in tar_headers.members(file, path):
            tar_headers.check_size(path, name, size)
            if not files.is_leftover(name):
                yield name.removeprefix("./"), file.read(size)


def _value(suffix: str, data: bytes, about: Any, time_axis: int) -> Any:
    if suffix == "llc":
        raise BadRow("wrong_type", "lilcom is not read; export this field with the `numpy` writer")
    value = decode(suffix, data)
    axis = about.get("temporal_dim") if isinstance(about, Mapping) else None
    if isinstance(value, np.ndarray) and isinstance(axis, int) and -value.ndim <= axis < value.ndim:
        value = np.moveaxis(value, axis, 0)
        value = value[:, 0] if value.ndim == 3 and value.shape[1] == 1 else value  # a batch of one
        return np.moveaxis(value, 0, time_axis)
    return value
