"""The files of one latent folder: its index, shards, timings and description."""

import io
import operator
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import pydantic

from converters.corpora import folders, schemas
from converters.corpora.folders import ByteRange
from converters.corpora.schemas import Count, Name, Positive, Schema
from converters.formats import jsonl
from converters.formats.members import MAX_VALUE_BYTES, npy_layout
from converters.reading import files
from converters.reading.rows import BadRow
from jaxdata.errors import DataError

INDEX, TIMINGS, META = "index.jsonl", "timings.jsonl", "meta.json"
Emotion = Literal["angry", "disgusted", "fearful", "happy", "neutral", "sad", "surprised"]
Language = Literal["tr", "en"]
_UNIT_KEYS = ("char_start", "char_end", "frame_start")
_unit_values = operator.itemgetter(*_UNIT_KEYS)


class LatentRow(Schema):
    """One line of `index.jsonl`."""

    model_config = pydantic.ConfigDict(extra="forbid")
    segment_id: Name
    shard: str
    offset: Count
    num_frames: Positive
    text: str
    emotion: Emotion | None
    intensity: Annotated[float, pydantic.Field(ge=0, le=1)] | None
    rate_bucket: Annotated[int, pydantic.Field(ge=0, le=4)] | None
    loudness_bucket: Annotated[int, pydantic.Field(ge=0, le=2)] | None
    group: Name
    split: Literal["train", "val", "test"]
    language: Language = "tr"


class Meta(Schema):
    """The keys in which merged folders must agree."""

    frame_hop_ms: Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)] | None = None
    rate_bucket_edges_chars_per_s: Any = None
    loudness_bucket_edges_dbfs: Any = None


class _Named(Schema):
    segment_id: str


class Timing(_Named):
    """One line of `timings.jsonl`."""

    n_tokens: int
    num_frames: int
    units: list[Annotated[list[int], pydantic.Field(min_length=3, max_length=3)]]

    @pydantic.field_validator("units", mode="before")
    @classmethod
    def _units_as_lists(cls, units: Any) -> Any:
        try:
            return [list(_unit_values(unit)) if isinstance(unit, dict) else unit for unit in units]
        except (KeyError, TypeError):
            raise ValueError(f"expected a list of units, each with {', '.join(_UNIT_KEYS)}") from None

    def fault(self, frames: int) -> str | None:
        """Why the units do not tile `n_tokens` tokens and this many frames."""
        if self.num_frames != frames:
            return f"the timings have {self.num_frames} frames, and the segment {frames}"
        starts, ends, firsts = ([unit[i] for unit in self.units] for i in range(3))
        if [*starts, self.n_tokens] != [0, *ends] or not all(map(operator.lt, starts, ends)):
            return f"the units do not tile the {self.n_tokens} tokens"
        if firsts[:1] != [0] or not all(map(operator.lt, firsts, [*firsts[1:], frames])):
            return f"the units do not tile the {frames} frames"
        return None


def timing_lines(path: str) -> dict[str, tuple[int, ByteRange]]:
    """Where each segment's timings lie. They are large, so workers read them for themselves."""
    found: dict[str, tuple[int, ByteRange]] = {}
    with files.naming(path), files.open_file(path) as file:
        jsonl.skip_mark(file)
        start = file.tell()
        for number, offset, line in (each for lines in jsonl.batches(file, path) for each in zip(*lines, strict=True)):
            name = schemas.parse(_Named, line, f"{path}, line {number}").segment_id
            if name in found:
                raise DataError(f"{path}, line {number}: the segment_id {name!r} is in line {found[name][0]} too.")
            found[name] = number, ByteRange(path, start + offset, len(line))
    return found


class Shard(NamedTuple):
    """A .npy file, of which only the header has been read."""

    path: str
    start: int
    frames: int
    dim: int
    dtype: np.dtype
    by_channel: bool

    @classmethod
    def open(cls, path: str) -> "Shard":
        with files.naming(path), files.open_file(path) as file:
            head, size = file.read(1 << 14), file.seek(0, io.SEEK_END)
        try:
            start, shape, order, dtype, stated = npy_layout(head)
        except BadRow as fault:
            raise DataError(f"{path}: {fault.detail}.") from None
        if len(shape) != 2 or not shape[1] or dtype.name not in ("float16", "float32"):
            raise DataError(f"{path}: expected float16 or float32 [total_frames, dim], found {dtype}{list(shape)}.")
        if size != start + stated:
            raise DataError(f"{path}: {dtype}{list(shape)} takes {start + stated} bytes, found {size}. Is it cut?")
        return cls(path, start, *shape, dtype, order == "F")

    def size(self, frames: int) -> int:
        return frames * self.dim * self.dtype.itemsize

    def spans(self, offset: int, frames: int) -> list[ByteRange]:
        if not self.by_channel:
            return [ByteRange(self.path, self.start + self.size(offset), self.size(frames))]
        item = self.dtype.itemsize
        return [
            ByteRange(self.path, self.start + (k * self.frames + offset) * item, frames * item) for k in range(self.dim)
        ]

    def array(self, data: np.ndarray) -> np.ndarray:
        """The frames, from the bytes of their `spans`."""
        return data.view(self.dtype).reshape(-1, self.dim, order="F" if self.by_channel else "C")


def segments(folder: str) -> dict[str, list[Any]]:
    """The index in columns, checked against its shards: a `LatentRow`'s keys, `line` and `shard_file`."""
    path, shards = f"{folder}/{INDEX}", dict[str, Shard]()
    table: dict[str, list[Any]] = {name: [] for name in (*LatentRow.model_fields, "line", "shard_file")}
    for numbers, some in schemas.columns(LatentRow, path):
        for number, name, offset, frames in zip(
            numbers, some["shard"], some["offset"], some["num_frames"], strict=True
        ):
            if (shard := shards.get(name)) is None:
                shard = shards[name] = Shard.open(folders.child(folder, name, f"{path}, line {number}"))
            if (end := offset + frames) > shard.frames:
                raise DataError(
                    f"{path}, line {number}: the segment ends at frame {end}, but {name} has {shard.frames}."
                )
            if shard.size(frames) > MAX_VALUE_BYTES:
                raise DataError(
                    f"{path}, line {number}: a segment's latents may have {MAX_VALUE_BYTES >> 20} MiB at most."
                )
        some["line"], some["shard_file"] = numbers, list(map(shards.get, some["shard"]))
        for name, column in some.items():
            table[name] += column
    return table


def read_frames(homes: list[Shard], offsets: list[int], counts: list[int]) -> np.ndarray:
    """The segments' frames end to end."""
    stripes = list(folders.adjoining(homes, offsets, counts))
    data = folders.read_joined([span for shard, offset, count in stripes for span in shard.spans(offset, count)])
    if len({shard.dtype for shard, _, _ in stripes}) == 1 and not any(shard.by_channel for shard, _, _ in stripes):
        frames = homes[0].array(data)
    else:
        pieces = np.split(data, np.cumsum([shard.size(count) for shard, _, count in stripes[:-1]], dtype=np.int64))
        frames = np.concatenate([shard.array(piece) for (shard, _, _), piece in zip(stripes, pieces, strict=True)])
    return np.ascontiguousarray(frames, frames.dtype.newbyteorder("="))
