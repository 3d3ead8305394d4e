"""The cache of Higgs trainers: bare codes, an index of records, and the pairs that are its examples."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from converters.corpora import codec_records, folders, schemas
from converters.corpora.codec_records import CODEBOOK_SIZE, CODEBOOKS, FRAME_BYTES, RECORDS, STATS, Fault, Records
from converters.corpora.folders import ByteRange
from converters.corpora.schemas import Name, Schema
from converters.reading.reader import Reader, Source, Unit
from converters.reading.rows import Rows
from jaxdata.fields import Ragged

PAIRS = "pairs.jsonl"
MARKERS = STATS, RECORDS, PAIRS


class _Row(NamedTuple):
    """A pair, or a record that is only a reference."""

    record: int | None
    """Its target's row in the table of records. None if the pair is rejected."""
    id: str
    line: int
    split: str | None = None
    """None for a record that is only a reference."""
    reference: str | None = None
    speaker: str | int | None = None
    fault: Fault | None = None


class _Pair(Schema):
    target: Name
    reference: Name | None
    speaker: str | int | None
    split: Literal["train", "validation", "test"]


class CodecCache(Reader):
    """Reads the cache of a Higgs Audio trainer: `tokens/*.codes`, `tokens.jsonl`, `pairs.jsonl` and their stats.

    The codes have 8 codebooks of 1024. The examples are the pairs, in their order and their splits, grouped by
    `speaker`. If speakers are meant to cross splits, set `groups_cross_splits: true`, or `group: null` to have no
    groups. An example's id is its target's `record_id`, and further pairs with that target get `<record_id>#2`, `#3`
    and so on.

    A record that is only a reference is stored in no split, and counts as neither read nor written. So is a record
    whose own pair was rejected, if another pair needs it. A record in no pair is left out.

    Everything is checked before the first shard is written, so that no stored pair lacks its reference. The
    conversion stops on a wrong checksum of the index or of any shard, a repeated `record_id`, and a record outside
    its file. `config_hash` must be there, though the cache holds nothing to compare it with. The report has
    examples, frames and hours per split. A pair is rejected as:

    - `missing_target` or `missing_reference` if there is no such record;
    - `no_frames`, `code_out_of_range`, `empty_text` or `token_out_of_range` for such a fault of the target, and
      `bad_reference` for one of the reference;
    - `own_reference` if the target is its own reference;
    - `split_leak` if the target or the reference already belongs to another split.
    """

    name = "codec_cache"

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._folder = folders.only_folder(source, self.name, *MARKERS)
        self._stats, self._index, self._pairs = (folders.child(self._folder, name, "source") for name in MARKERS)

    @classmethod
    def detects(cls, source: Source) -> bool:
        return bool(folders.first_with(source, STATS)) or all(folders.first_with(source, name) for name in MARKERS[1:])

    def defaults(self) -> dict[str, Any]:
        codes = {"codebooks": CODEBOOKS, "codebook_size": CODEBOOK_SIZE, "axes": "frames_first", "frame_rate": 25}
        fields = {
            "text": {"kind": "tokens", "from": "text_ids"},
            "codes": {"kind": "codes", **codes},
            "ref_id": {"kind": "string", "optional": True},
        }
        return {"group": "speaker", "split": "split", "fields": fields}

    def files(self) -> Sequence[str]:
        shards = codec_records.shards(self._folder).values()
        return [self._pairs, self._index, self._stats, *(path for path, _ in shards)]

    def units(self) -> Sequence[Unit]:
        records, found = codec_records.load(self._folder), []
        frames, tokens = records.table["frames"].to_numpy(), pc.list_value_length(records.table["text_ids"]).to_numpy()
        sizes = (FRAME_BYTES * frames + 4 * tokens).tolist()
        planned = list(self._rows(records))
        for some, size in folders.chunks([0 if row.record is None else sizes[row.record] for row in planned]):
            table = records.table.take(pa.array([row.record for row in planned[some]], pa.int64()))
            paths = {number: records.paths[number] for number in table["shard"].unique().drop_null().to_pylist()}
            named = self._pairs, self._index, self._stats, *sorted(paths.values())
            # In columns, which pickle far faster than named tuples.
            columns = dict(zip(_Row._fields, map(list, zip(*planned[some], strict=True)), strict=True))
            found.append(Unit(PAIRS, named, size, some.start, (table, paths, columns)))
        return found

    def _rows(self, records: Records) -> Iterator[_Row]:
        """A target's first accepted pair takes its id, and so serves wherever that record is the reference."""
        pairs: list[tuple[Any, ...]] = []
        for lines, some in schemas.columns(_Pair, self._pairs):
            pairs += zip(lines, *some.values(), strict=True)
        splits = {target: split for _, target, _, _, split in reversed(pairs)}
        uses: dict[str, int] = {}
        references: dict[str, int] = {}
        for line, target, reference, speaker, split in pairs:
            if fault := _pair_fault(target, reference, split, records, splits):
                yield _Row(None, target, line, split, fault=fault)
                continue
            uses[target] = use = uses.get(target, 0) + 1
            if reference is not None:
                splits[reference], references[reference] = split, records.numbers[reference]
            name = target if use == 1 else f"{target}#{use}"
            yield _Row(records.numbers[target], name, line, split, reference, speaker)
        record_lines = records.table["line"].to_numpy()
        for name, number in references.items():
            if name not in uses:
                yield _Row(number, name, int(record_lines[number]))

    def read(self, unit: Unit, columns: Collection[str] | None) -> Iterator[Rows]:
        records, paths, pairs = unit.detail
        ids, lines, splits = pairs["id"], pairs["line"], pairs["split"]
        shards, firsts, frames = (
            records[name].fill_null(0).to_numpy() for name in ("shard", "offset_frames", "frames")
        )
        stripes = folders.adjoining(shards.tolist(), (firsts * FRAME_BYTES).tolist(), (frames * FRAME_BYTES).tolist())
        codes = np.frombuffer(
            folders.read_joined([ByteRange(paths[shard], *place) for shard, *place in stripes]), "<u2"
        )
        table = {name: records[name] for name in ("text_ids", "duration_s", "audio_sha256")}
        table |= {"ref_id": pairs["reference"], "speaker": pairs["speaker"], "split": splits}
        yield Rows(
            table | {"codes": Ragged(codes.reshape(-1, CODEBOOKS), frames)},
            ids,
            place=lambda row: f"line {lines[row]}",
            files=[self._pairs if split else self._index for split in splits],
            ids=ids,
            reference_only=np.array([split is None for split in splits]),
            size=unit.size,
            faults=pairs["fault"],
        )

    def account(self, rows: Rows, fields: Mapping[str, Any]) -> dict[str, Any]:
        table: Any = rows.columns
        splits, seconds = np.array(table["split"], object), table["duration_s"].to_numpy(zero_copy_only=False)
        totals = {}
        for split in dict.fromkeys(splits[rows.kept]):
            own = rows.kept & (splits == split)
            counts = {"examples" if split else "records": own.sum(), "frames": table["codes"].lengths[own].sum()}
            totals[split or "reference_only"] = counts | {"hours": seconds[own].sum() / 3600}
        return totals


def _pair_fault(
    target: str, reference: str | None, split: str, records: Records, splits: dict[str, str]
) -> Fault | None:
    if reference == target:
        return "own_reference", "the target is its own reference"
    for role, name in (("target", target), ("reference", reference)):
        if name is None:
            continue
        if name not in records.numbers:
            return f"missing_{role}", f"{RECORDS} has no record {name!r}"
        if fault := records.faults.get(name):
            return fault[0] if role == "target" else "bad_reference", f"the {role} {name!r}: {fault[1]}"
        if splits.get(name, split) != split:
            return "split_leak", f"the pair is in {split}, and its {role} {name!r} in {splits[name]}"
    return None
