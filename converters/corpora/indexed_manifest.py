"""MOSS corpora: an index of rows that point into other people's tars and parquet files."""

import collections
import decimal
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pydantic

from converters.corpora import folders, locators, manifest_rows, schemas
from converters.corpora.locators import CODEBOOKS, Fetched
from converters.corpora.manifest_rows import Row
from converters.corpora.schemas import Count, Name, Schema, Seconds
from converters.formats.members import MAX_VALUE_BYTES, load_npy
from converters.reading import files
from converters.reading.reader import Reader, Source, Unit
from converters.reading.rows import BATCH_ROWS, BadRow, Rows
from jaxdata import moss_prompt
from jaxdata.errors import DataError

MANIFEST = "manifest.json"
MODES = ("instruction", "reference", "score")
FRAME_RATE = 12.5
UNIT_BYTES = 64 << 20
"""More than elsewhere, since each unit opens every shard that its rows point into."""

AFTER_REFERENCE = moss_prompt.request(instruction="{conditioned_prompt}", tokens="{moss_frames}", language="{lang}")


class _MossManifest(Schema):
    records: str
    offsets: str
    samples: Count
    modes: dict[str, Count]
    target_audio_hours: Seconds
    records_sha256: str


class _Head(Schema):
    """What the checks of the whole corpus need of a row. The rest is the row's own affair."""

    model_config = pydantic.ConfigDict(extra="allow")
    uid: Name
    mode: Any = None
    dur_s: Any = None


class _ManifestEntry(NamedTuple):
    number: int
    line: bytes
    size: int
    paths: tuple[str, ...]
    """The target's shard first."""
    members: tuple[tuple[str, str], ...]


class IndexedManifest(Reader):
    """Reads a corpus of the MOSS speech models: `manifest.json`, `records.jsonl` and `offsets.npy`.

    Its rows hold only locators, which point at a JSON record and at codes of 12 codebooks of 1024. Those lie in
    uncompressed tars (by `offset` and `size`, or by `member`) or in parquet cells. A locator's path is absolute or
    starts at the manifest. The id is `uid`. A row's `mode` says what the model is given beside the text: an
    `instruction`, a `reference` clip, or a `score` of measurements.

    `text` is the whole user turn without a reference, and `text_after_reference` the same from `- Instruction:` on.
    Both are templates, which `configs/convert/indexed_manifest.yaml` spells out. A template may name any key of the
    record or the row, and `conditioned_prompt`: the record's `prompt`, then in score mode the sorted `name: value`
    lines of `conditioning_measurements`. The frame of the turn is MOSS's own. Which key fills which slot is
    jaxdata's choice.

    Up to 16,384 rows with targets in the same shards make a unit, and keep the manifest's order within it, so a
    larger corpus is stored grouped by shard.

    The conversion stops if `records_sha256`, `samples`, `modes` or an offset is wrong, or if `target_audio_hours` is
    over 1% off, rounding aside. It also stops on bad JSON, a repeated `uid`, and a missing or cut shard. The report
    has examples, frames, reference frames and hours per mode. A row is rejected as:

    - `malformed` for an unknown mode or kind, or a missing or mistyped key;
    - `bad_locator` if there is no such member or row;
    - `record_mismatch` if the record has another `uid`, or a `dur_s` more than 0.05 s off;
    - `frames_mismatch` if `moss_frames`, `full_frames` or `frames_field` disagrees with the codes;
    - `bad_crop` if the crop reaches past the last frame;
    - `missing_reference` without a `reference_uid`, evidence or locator, and `own_reference` for its own `uid`;
    - `bad_reference` unless the reference has 1 to 37 frames after the crop;
    - `no_measurements` in score mode without `conditioning_measurements`;
    - `wrong_codebooks` or `code_out_of_range` unless its codes are `[frames, 12]`, from 0 to 1023.
    """

    name = "indexed_manifest"
    bulk = 10

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._folder = folders.only_folder(source, self.name, MANIFEST)
        self._path = folders.existing(f"{self._folder}/{MANIFEST}", "source")
        self._manifest = schemas.document(_MossManifest, self._path)
        self._records = folders.child(self._folder, self._manifest.records, f"{self._path}, records")
        self._offsets = folders.child(self._folder, self._manifest.offsets, f"{self._path}, offsets")

    @classmethod
    def detects(cls, source: Source) -> bool:
        path = folders.first_with(source, MANIFEST)
        keys = schemas.keys_of(path) & {"records", "offsets", "records_sha256"}
        return len(keys) > 1 or bool(path and folders.first_with(source, "offsets.npy"))

    def defaults(self) -> dict[str, Any]:
        codes = {"kind": "codes", "codebooks": CODEBOOKS, "codebook_size": 1024, "frame_rate": FRAME_RATE}
        fields: dict[str, Any] = {
            "text": {"kind": "string"},
            "codes": codes | {"axes": "frames_first"},
            "ref_codes": codes | {"axes": "frames_first", "optional": True},
            "mode": {"kind": "category", "classes": list(MODES)},
        }
        if tokenizer := self.source.text_tokenizer:
            text = {"kind": "text", "tokenizer": tokenizer, "defaults": {"conditioned_prompt": "None", "lang": "None"}}
            fields["text"] = text | {"template": moss_prompt.without_reference(AFTER_REFERENCE)}
            fields["text_after_reference"] = text | {"template": AFTER_REFERENCE}
        return {"fields": fields}

    def files(self) -> Sequence[str]:
        return [self._records, self._offsets, self._path]

    def units(self) -> Sequence[Unit]:
        by_shard = collections.defaultdict(list)
        paths: dict[str, str] = {}
        for entry in self._entries():
            by_shard[entry.paths[:1]].append(entry)
            for path in set(entry.paths).difference(paths):
                where = f"{self._records}, line {entry.number}"
                paths[path] = folders.existing(locators.shard_path(self._folder, path), where)
        entries = list(itertools.chain.from_iterable(by_shard.values()))
        members = locators.find_members(self._folder, (name for entry in entries for name in entry.members))
        found = []
        for rows, size in folders.chunks((entry.size for entry in entries), UNIT_BYTES):
            some = entries[rows]
            shards = sorted({paths[path] for entry in some for path in entry.paths})
            places = {name: members[name] for entry in some for name in entry.members if name in members}
            lines = sorted((entry.number, entry.line) for entry in some)
            found.append(Unit(self._manifest.records, (*self.files(), *shards), size, rows.start, (lines, places)))
        return found

    def _entries(self) -> Iterator[_ManifestEntry]:
        folders.check_sha256(self._records, self._manifest.records_sha256, self._path)
        uids: dict[str, int] = {}
        modes: collections.Counter[str] = collections.Counter()
        seconds = 0.0
        for number, line in enumerate(self._lines(), 1):
            head = schemas.parse(_Head, line, f"{self._records}, line {number} by {self._manifest.offsets}")
            if uids.setdefault(head.uid, number) != number:
                raise DataError(
                    f"{self._records}, line {number}: the uid {head.uid!r} is in line {uids[head.uid]} too."
                )
            modes[str(head.mode)] += 1
            seconds += head.dur_s if isinstance(head.dur_s, int | float) and 0 <= head.dur_s < 1e9 else np.nan
            try:
                pointers = Row.model_validate(dict(head)).locators
            except pydantic.ValidationError:
                pointers = []  # `read` rejects it
            size = len(line) + sum(each.size or 4096 for each in pointers)
            named = tuple(each.by_name for each in pointers if each.by_name)
            yield _ManifestEntry(number, line, size, tuple(each.path for each in pointers), named)
        self._check_totals(modes, seconds / 3600)

    def _lines(self) -> Iterator[bytes]:
        try:
            offsets = load_npy(schemas.contents(self._offsets))
        except BadRow as fault:
            raise DataError(f"{self._offsets}: {fault.detail}.") from None
        if offsets.dtype.kind not in "iu" or offsets.shape != (self._manifest.samples + 1,):
            samples, found = self._manifest.samples, f"{offsets.dtype}{list(offsets.shape)}"
            raise DataError(f"{self._offsets}: expected int64[{samples + 1}] for {samples} samples, found {found}.")
        sizes, size = np.diff(offsets.astype(np.int64)), files.size_of(self._records)
        if offsets[0] != 0 or offsets[-1] != size or ((sizes <= 0) | (sizes > MAX_VALUE_BYTES)).any():
            raise DataError(
                f"{self._offsets}: expected offsets that rise from 0 to {size}, the size of {self._records}."
            )
        with files.naming(self._records), files.open_file(self._records) as file:
            yield from map(file.read, sizes.tolist())

    def _check_totals(self, modes: collections.Counter[str], hours: float) -> None:
        if modes != collections.Counter(self._manifest.modes):
            raise DataError(f"{self._path}: modes is {self._manifest.modes}, but the rows have {dict(modes)}.")
        stated = self._manifest.target_audio_hours
        rounding = 10.0 ** min(0, int(decimal.Decimal(repr(stated)).normalize().as_tuple().exponent)) / 2
        if abs(stated - hours) > rounding + 0.01 * hours:
            raise DataError(f"{self._path}: target_audio_hours is {stated}, but the rows' dur_s add up to {hours:g}.")

    def read(self, unit: Unit, columns: Collection[str] | None) -> Iterator[Rows]:
        lines, members = unit.detail
        parsed = [manifest_rows.parse(line) for _, line in lines]
        fetched = Fetched(
            self._folder, [each for row in parsed if isinstance(row, Row) for each in row.locators], members
        )
        for first in range(0, len(lines), BATCH_ROWS):
            some = slice(first, first + BATCH_ROWS)
            yield manifest_rows.batch(lines[some], parsed[some], fetched, unit.size * len(lines[some]) // len(lines))

    def account(self, rows: Rows, fields: Mapping[str, Any]) -> dict[str, Any]:
        totals: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        table = zip(*(rows.column(name) for name in ("mode", "codes", "ref_codes", "dur_s")), strict=True)
        for mode, codes, reference, seconds in itertools.compress(table, rows.kept):
            reference_frames = len(reference) if isinstance(reference, np.ndarray) else 0
            totals[mode].update(examples=1, frames=len(codes), reference_frames=reference_frames, hours=seconds / 3600)
        return {"modes": {mode: dict(counts) for mode, counts in totals.items()}}
