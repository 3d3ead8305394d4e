"""The format `export`: a folder that `jaxdata export` wrote. It converts with no further keys."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import pyarrow as pa

from converters.corpora import folders, schemas
from converters.exports.description import DESCRIPTION, TOKENIZERS, Description
from converters.fields.kinds import SPECS, spec_class
from converters.formats import parquet
from converters.reading import files
from converters.reading.reader import Reader, Source, Unit
from converters.reading.rows import BATCH_BYTES, BATCH_ROWS, Rows
from jaxdata.configuration import is_url
from jaxdata.errors import DataError
from jaxdata.store.format.tokenizer import BYTES
from jaxdata.store.index import cache
from jaxdata.store.io.location import Location


class Export(Reader):
    """A unit is one shard's files, a file for each split. Their rows are put back into the dataset's order."""

    name = "export"
    sized = True

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._folder = folders.only_folder(source, self.name, DESCRIPTION)
        self._path = folders.existing(f"{self._folder}/{DESCRIPTION}", "source")
        self._description = schemas.document(Description, self._path)
        if self._description.version != 1:
            raise DataError(f"{self._path} has version {self._description.version}, not 1. Upgrade jaxdata.")
        self._refuse_other_keys()

    def _refuse_other_keys(self) -> None:
        """An export may be someone else's, so it must not name Python code, or any file outside its folder."""
        config = self._description.config
        others = sorted(config.keys() - {"id", "split", "group", "groups_cross_splits", "fields"})
        for name, keys in config.get("fields", {}).items():
            others += [f"fields.{name}.{key}" for key in ("function", "codec", "chat_template") if key in keys]
            others += [f"fields.{name}.kind"] * (keys.get("kind") not in SPECS)
        if others:
            raise DataError(f"{self._path} sets {others[0]} as `jaxdata export` never does, so it is not used.")

    @classmethod
    def detects(cls, source: Source) -> bool:
        return folders.first_with(source, DESCRIPTION) is not None

    def defaults(self) -> dict[str, Any]:
        config = dict(self._description.config)
        config["fields"] = {
            name: keys | ({"tokenizer": self._tokenizer(name, keys["tokenizer"])} if "tokenizer" in keys else {})
            for name, keys in config["fields"].items()
        }
        for name, keys in config["fields"].items():
            given = (self.source.fields.get(name) or {}).get("tokenizer", self.source.tokenizer)
            if given is not None and spec_class(keys["kind"]).tokenises:
                # Another tokenizer has its own end token.
                config["fields"][name] = {key: keys[key] for key in keys.keys() - {"eos"}} | {"tokenizer": given}
        return config

    def _tokenizer(self, field: str, name: str) -> str:
        """A local file, since that is what a config can name."""
        if name == BYTES:
            return name
        path = folders.child(f"{self._folder}/{TOKENIZERS}", name, f"{self._path}, {field}")
        if not is_url(path):
            return path
        copies = Location(cache.folder() / "tokenizers")
        with files.open_file(path) as file:
            copies.write(name, file.read())
        return copies / name

    def units(self) -> Sequence[Unit]:
        units = []
        for names in self._description.shards:
            paths = [folders.child(self._folder, name, self._path) for name in names]
            units.append(Unit(names[0], (*paths, self._path), sum(map(files.size_of, paths))))
        return units

    def read(self, unit: Unit, columns: Collection[str] | None) -> Iterator[Rows]:
        config, tables = self._description.config, []
        for path in unit.files[:-1]:
            with parquet.opened(path) as file:
                tables.append(file.read(use_threads=False))
        try:
            table = pa.concat_tables(tables, promote_options="permissive")
        except pa.ArrowException as error:
            raise DataError(f"{', '.join(unit.files[:-1])} have columns of different types: {error}") from None
        if len(tables) > 1 and self._description.order in table.column_names:
            table = table.sort_by(self._description.order)
        del tables
        step = max(1, min(BATCH_ROWS, BATCH_BYTES * len(table) // max(table.nbytes, 1)))
        for first in range(0, len(table), step):
            batch = table.slice(first, step).combine_chunks().to_batches()[0]
            rows = parquet.arrow_rows(batch, first, unit.size * len(batch) // len(table))
            if config["split"] in batch.schema.names:
                rows.reference_only = batch[config["split"]].is_null().to_numpy(zero_copy_only=False)
            yield rows
