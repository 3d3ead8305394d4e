"""Plain files of rows. Each is read by its suffix, so one source may mix tar, parquet, JSON and text."""

import itertools
import os
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from converters.formats import jsonl, parquet, tar, text
from converters.reading import files
from converters.reading.reader import Reader, Source, Unit
from converters.reading.rows import Rows
from jaxdata.configuration import Strict
from jaxdata.errors import ConfigError

_COMPRESSED = r"(\.(gz|bz2|xz|zst|zstd))?"
SUFFIXES = {
    "tar": re.compile(rf"\.(tar{_COMPRESSED}|tgz|tbz2|txz|tzst)$", re.I),
    "parquet": re.compile(r"\.(parquet|parq|pq)$", re.I),
    "jsonl": re.compile(rf"\.(jsonl|ndjson|json){_COMPRESSED}$", re.I),
    "text": re.compile(rf"\.(txt|text){_COMPRESSED}$", re.I),
}
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)\.", re.I)


class Shards(Reader):
    name = "shards"
    sized = True

    class Options(Strict):
        dotted_keys: bool = False

    def __init__(self, source: Source, format: str | None = None) -> None:
        super().__init__(source)
        self._format = format
        self.left_out: list[str] = []
        """Files of a folder that have a known suffix, and yet are not read."""
        self._names = files.expand(source, self._choose)
        for path in self._names:
            if self._format_of(path) is None:
                raise ConfigError(f"{path}: cannot tell its format from its name. Set `format`: {', '.join(SUFFIXES)}.")

    def identity(self) -> Any:
        against_suffix = self._format and any(_by_suffix(path) != self._format for path in self._names)
        return [self._format if against_suffix else self.name, self.options.model_dump(exclude_defaults=True)]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_names": {}, "left_out": []}  # workers need the units alone

    def _choose(self, paths: list[str]) -> list[str]:
        """Beside tar or parquet shards, JSON and text files are taken to describe them."""
        known = {path: kind for path in paths if (kind := _by_suffix(path))}
        known = {path: kind for path, kind in known.items() if not _ABOUT_THE_DATA.match(os.path.basename(path))}
        binary = {"tar", "parquet"}.intersection(known.values())
        wanted = {self._format} if self._format else binary or set(SUFFIXES)
        self.left_out += [path for path, kind in known.items() if kind not in wanted and not self._format]
        chosen = [path for path, kind in known.items() if kind in wanted]
        return chosen or (paths if self._format and not known else [])

    def _format_of(self, path: str) -> str | None:
        return self._format or _by_suffix(path)

    def files(self) -> Sequence[str]:
        return list(self._names)

    def units(self) -> Sequence[Unit]:
        return self.new_units(())

    def new_units(self, converted: Collection[str]) -> Sequence[Unit]:
        found = []
        for kind, paths in itertools.groupby((path for path in self._names if path not in converted), self._format_of):
            if kind == "text":
                found += text.units({path: self._names[path] for path in paths})
            else:
                module: Any = {"tar": tar, "parquet": parquet, "jsonl": jsonl}[str(kind)]
                found += [unit for path in paths for unit in module.units(path, self._names[path])]
        return found

    def read(self, unit: Unit, columns: Collection[str] | None, sample: bool = False) -> Iterator[Rows]:
        kind = self._format_of(unit.files[0])
        if kind == "tar":
            return tar.read(unit, columns, self.options.dotted_keys, sample)
        return {"parquet": parquet.read, "jsonl": jsonl.read, "text": text.read}[str(kind)](unit, columns)

    def sample(self, unit: Unit, columns: Collection[str] | None) -> Iterator[Rows]:
        return self.read(unit, columns, sample=True)


def _by_suffix(path: str) -> str | None:
    return next((kind for kind, pattern in SUFFIXES.items() if pattern.search(path)), None)
