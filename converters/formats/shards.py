"""Plain files of rows. Each is read by its suffix, so one source may mix tar, parquet, JSON, CSV and text."""

import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Annotated, Any, Literal

import pyarrow as pa
import pydantic

from converters.formats import delimited, jsonl, listing, parquet, tar, text
from converters.reading import files
from converters.reading.reader import Reader, Source, Unit
from converters.reading.rows import SPLIT, Rows, cells
from converters.reading.splits import TRAIN, named_splits, split_of_folders
from converters.reading.times import TimeOptions
from jaxdata.errors import ConfigError

_OPTIONS = {"csv": tuple(delimited.CsvOptions.model_fields), "tar": ("dotted_keys",), "text": ("separator",)}


class ShardOptions(delimited.CsvOptions, TimeOptions):
    """The `options` of plain shards. One that can have no effect on the source's files is refused."""

    dotted_keys: bool = False
    """For tars: whether a sample's key may hold dots, as in `22.05.npy`. By default it ends at the first dot."""
    separator: Annotated[str, pydantic.Field(min_length=1)] | Literal[False] | None = None
    """For text files: the text between documents. The default is `<|endoftext|>`, and false keeps files whole."""


class Shards(Reader):
    """The splits that the files' names tell are the column `__split__`."""

    name = "shards"
    sized = True
    Options = ShardOptions

    def __init__(self, source: Source, format: str | None = None) -> None:
        super().__init__(source)
        self._format = format
        self.left_out: list[str] = []
        """Files of a folder that have a known suffix, and yet are not read."""
        self._names = files.source_files(source, self._choose)
        for path in self._names:
            if self._format_of(path) is None:
                known = ", ".join(listing.SUFFIXES)
                raise ConfigError(f"{path}: cannot tell its format from its name. Set `format`: {known}.")
        for format in _OPTIONS.keys() - set(map(self._format_of, self._names)):
            self.refuse_options(_OPTIONS[format], f"the source has no {format} file")
        self._held_out = {path: split for path, split in self._named_splits().items() if split != TRAIN}

    def _choose(self, paths: list[str]) -> list[str]:
        chosen, left_out = listing.choose(paths, self._format)
        self.left_out += left_out
        return chosen

    def _format_of(self, path: str) -> str | None:
        return self._format or listing.format_of(path)

    def _named_splits(self) -> dict[str, str]:
        """A document's own title, as in `blood test.txt`, names no split, unless all the files are so named."""
        splits = named_splits(self._names)
        if len(splits) < len(self._names):
            documents = {path: name for path, name in self._names.items() if self._format_of(path) == "text"}
            splits = {path: split for path, split in splits.items() if path not in documents}
            splits |= named_splits(documents, by_file_name=False)
        return splits

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_names": {}, "left_out": []}  # workers need the units alone

    def identity(self) -> Any:
        against_suffix = self._format and any(listing.format_of(path) != self._format for path in self._names)
        options = self.options.model_dump(mode="json", exclude_defaults=True)
        return [self._format if against_suffix else self.name, options]

    def defaults(self) -> dict[str, Any]:
        return {"split": SPLIT} if self._held_out else {}

    def notes(self) -> list[str]:
        if not self.left_out:
            return []
        return [f"{len(self.left_out)} JSON or text files beside the shards are not read, such as {self.left_out[0]}."]

    def files(self) -> Sequence[str]:
        return list(self._names)

    def units(self) -> Sequence[Unit]:
        return self.new_units(())

    def new_units(self, converted: Collection[str]) -> Sequence[Unit]:
        found = []
        for kind, paths in itertools.groupby((path for path in self._names if path not in converted), self._format_of):
            if kind == "text":
                found += text.units({path: self._names[path] for path in paths})
            elif kind == "csv":
                found += [unit for path in paths for unit in delimited.units(path, self._names[path], self.options)]
            else:
                module: Any = {"tar": tar, "parquet": parquet, "jsonl": jsonl}[str(kind)]
                found += [unit for path in paths for unit in module.units(path, self._names[path])]
        return found

    def read(self, unit: Unit, columns: Collection[str] | None, sample: bool = False) -> Iterator[Rows]:
        if not columns or SPLIT not in columns:
            yield from self._batches(unit, columns, sample)
            return
        for rows in self._batches(unit, ["split", *(each for each in columns if each != SPLIT)], sample):
            rows.add_columns({SPLIT: self._splits_of(unit, rows)})
            yield rows

    def _splits_of(self, unit: Unit, rows: Rows) -> pa.Array:
        """A row is held out if its file's name says so, or else if its own column `split` does."""
        splits = [self._held_out.get(path, TRAIN) for path in rows.files or unit.files[:1] * len(rows)]
        if (own := rows.find("split") or rows.find("json.split")) is not None:
            stated = map(functools.cache(lambda name: split_of_folders([name]) or TRAIN), map(str, cells(own)))
            splits = [other if split == TRAIN else split for split, other in zip(splits, stated, strict=True)]
        return pa.array(splits, pa.string())

    def sample(self, unit: Unit, columns: Collection[str] | None) -> Iterator[Rows]:
        return self.read(unit, columns, sample=True)

    def _batches(self, unit: Unit, columns: Collection[str] | None, sample: bool) -> Iterator[Rows]:
        match self._format_of(unit.files[0]):
            case "tar":
                return tar.read(unit, columns, self.options.dotted_keys, sample)
            case "parquet":
                return parquet.read(unit, columns)
            case "csv":
                return delimited.read(unit, self.options)
            case "text":
                return text.read(unit, self.options.separator)
            case _:
                return jsonl.read(unit)
