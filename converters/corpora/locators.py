"""The locators of an indexed manifest, which point at bytes in a tar or at a cell in a parquet file."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Any, Literal

import numpy as np
import pydantic

from converters.corpora import folders
from converters.corpora.folders import ByteRange
from converters.corpora.schemas import Count, Name, Positive, Schema
from converters.formats import parquet, tar_headers
from converters.formats.members import MAX_VALUE_BYTES, NPY_MAGIC, load_npy
from converters.reading import files
from converters.reading.rows import BadRow
from jaxdata.configuration import is_url
from jaxdata.errors import DataError, suggest

CODEBOOKS = 12

Members = Mapping[tuple[str, str], tuple[int, int]]
"""The offset and size of each member, by its tar's path as locators spell it, and by its name."""


class Locator(Schema):
    """Points at a record or at codes, in a tar or in a parquet cell."""

    path: Name
    kind: Literal["tar_moss_npy", "local_moss_parquet"] = "tar_moss_npy"
    offset: Count | None = None
    size: Annotated[Count, pydantic.Field(le=MAX_VALUE_BYTES)] | None = None
    member: str | None = None
    row_index: Count | None = None
    codes_field: str | None = None
    frames_field: str | None = None
    full_frames: Count | None = None
    crop_start_frame: Count | None = None
    crop_frames: Positive | None = None

    @pydantic.model_validator(mode="after")
    def _points_somewhere(self) -> "Locator":
        if self.kind == "local_moss_parquet":
            if self.row_index is None or self.codes_field is None:
                raise ValueError("a parquet locator needs `row_index` and `codes_field`")
        elif self.member is None and (self.offset is None or self.size is None):
            raise ValueError("a locator needs `offset` with `size`, or `member`")
        return self

    @property
    def by_name(self) -> tuple[str, str] | None:
        """Its key in `Members`, if it needs one."""
        if self.kind == "tar_moss_npy" and self.member is not None and (self.offset is None or self.size is None):
            return self.path, self.member.removeprefix("./")
        return None


def shard_path(folder: str, path: str) -> str:
    """A locator may name any local file, but no corpus makes the converter fetch a URL outside its own."""
    if is_url(path) or "\0" in path or (is_url(folder) and (path.startswith("/") or ".." in path.split("/"))):
        expected = "a path below the manifest" if is_url(folder) else "a path, absolute or from the manifest"
        raise DataError(f"{folder}: expected {expected} in a locator, found {path!r:.200}.")
    return os.path.join(folder, path.removeprefix("./"))


def find_members(folder: str, wanted: Iterable[tuple[str, str]]) -> Members:
    """Walks the headers of each tar once."""
    by_tar = defaultdict(set)
    for path, member in wanted:
        by_tar[path].add(member)
    found = {}
    for written, names in by_tar.items():
        path = shard_path(folder, written)
        with files.naming(path), files.open_file(path) as file:
            for name, offset, size, kind in tar_headers.members(file, path):
                if kind == tar_headers.FILE and (name := name.removeprefix("./")) in names:
                    tar_headers.check_size(path, name, size)
                    found[written, name] = offset, size
    return found


class Fetched:
    """What many locators point at, read shard by shard."""

    def __init__(self, folder: str, locators: Collection[Locator], members: Members) -> None:
        self._members = members
        self._paths = {path: shard_path(folder, path) for path in {locator.path for locator in locators}}
        tables, spans = defaultdict(list), []
        for locator in locators:
            if locator.kind == "local_moss_parquet":
                tables[locator.path].append(locator)
            elif span := self._span(locator):
                spans.append(span)
        self._spans = folders.read_spans(spans)
        self._cells = {path: _read_cells(self._paths[path], some) for path, some in tables.items()}

    def _span(self, locator: Locator) -> ByteRange | None:
        name = locator.by_name
        place: Any = self._members.get(name) if name else (locator.offset, locator.size)
        return ByteRange(self._paths[locator.path], *place) if place else None

    def bytes(self, locator: Locator) -> bytes:
        if locator.kind == "local_moss_parquet":
            cell = self._cell(locator, locator.codes_field)
            if not isinstance(cell, bytes):
                raise BadRow("wrong_type", f"expected bytes in {locator.codes_field}, found {type(cell).__name__}")
            return cell
        if not (span := self._span(locator)):
            raise BadRow("bad_locator", f"{locator.path} has no member {locator.member!r}")
        return bytes(self._spans[span])

    def _cell(self, locator: Locator, column: str | None) -> Any:
        if (row := self._cells[locator.path].get(locator.row_index)) is None:
            raise BadRow("bad_locator", f"{locator.path} has no row {locator.row_index}")
        return row[column]

    def codes(self, locator: Locator) -> np.ndarray:
        """`[frames, 12]`, checked and then cropped."""
        data, in_table = self.bytes(locator), locator.kind == "local_moss_parquet"
        if data.startswith(NPY_MAGIC):
            codes = load_npy(data)
        elif len(data) % (2 * CODEBOOKS):
            raise BadRow("wrong_codebooks", f"{len(data)} bytes are no whole number of frames of {CODEBOOKS} codes")
        else:
            codes = np.frombuffer(data, "<i2" if in_table else "<u2").reshape(-1, CODEBOOKS)
        if codes.shape[1:] != (CODEBOOKS,):
            raise BadRow("wrong_codebooks", f"expected [frames, {CODEBOOKS}], found {list(codes.shape)}")
        stated = {} if locator.full_frames is None else {"full_frames": locator.full_frames}
        if in_table and locator.frames_field is not None:
            stated[locator.frames_field] = self._cell(locator, locator.frames_field)
        for name, frames in stated.items():
            if frames != len(codes):
                raise BadRow("frames_mismatch", f"{name} is {frames!r:.40}, but the codes have {len(codes)} frames")
        first = locator.crop_start_frame or 0
        end = len(codes) if locator.crop_frames is None else first + locator.crop_frames
        if max(first, end) > len(codes):
            raise BadRow("bad_crop", f"the crop takes frames {first} to {end}, but the codes have {len(codes)}")
        return codes[first:end]


def _read_cells(path: str, locators: list[Locator]) -> dict[int | None, dict[Any, Any]]:
    """The rows that the locators name. Row groups without any are not read."""
    wanted = np.unique([each.row_index or 0 for each in locators])
    names = sorted({name for each in locators for name in (each.codes_field, each.frames_field) if name is not None})
    found: dict[int | None, dict[Any, Any]] = {}
    with parquet.opened(path) as file:
        if missing := set(names).difference(file.schema_arrow.names):
            name = min(missing)
            raise DataError(
                f"{path} has no column {name!r}, which a locator names. {suggest(name, file.schema_arrow.names)}"
            )
        starts = np.cumsum([0, *(file.metadata.row_group(i).num_rows for i in range(file.num_row_groups))])
        for group in np.unique(np.searchsorted(starts, wanted[wanted < starts[-1]], side="right") - 1).tolist():
            first = int(starts[group])
            for batch in file.iter_batches(1024, [group], names, use_threads=False):
                some = wanted[slice(*np.searchsorted(wanted, [first, first + len(batch)]))]
                found.update(zip(some.tolist(), batch.take(some - first).to_pylist(), strict=True))
                first += len(batch)
    return found
