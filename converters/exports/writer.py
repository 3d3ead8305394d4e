"""Writes a dataset as parquet files."""

import concurrent.futures
import contextlib
import dataclasses
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import yaml

from converters.exports.columns import ColumnNames, field_export
from converters.exports.description import DESCRIPTION, FOLDER, Description
from jaxdata.errors import ConfigError
from jaxdata.fields.ragged import offsets
from jaxdata.machine import cores
from jaxdata.store.format.examples import ExampleColumns
from jaxdata.store.io.location import Location
from jaxdata.store.reading.snapshot import Snapshot
from jaxdata.store.writing.derive import read_examples

_FILE_SET_BYTES = 128 << 20
"""Small shards share a file, until their records have this size."""
_ROW_GROUP_BYTES = 32 << 20
_MOST_THREADS = 8
_LABELS = ("id", "split", "group")
"""These columns are always written, so `fields` may name them too."""
_BEGUN = f"{FOLDER}/begun"
_HUB_CONFIG = ".huggingface.yaml"
"""Tells Hugging Face datasets which files make up which split."""
_OURS = re.compile(rf"\w+-\d{{5,}}-of-\d{{5,}}\.parquet|{re.escape(FOLDER)}/.*|{re.escape(_HUB_CONFIG)}")


@dataclasses.dataclass(frozen=True)
class Exported:
    """What `export` wrote."""

    output: str
    examples: int
    files: list[str]
    """The parquet files, by name."""


def export(
    dataset: str | os.PathLike[str], output: str | os.PathLike[str], overwrite: bool = False, fields: Sequence[str] = ()
) -> Exported:
    """Writes a dataset as parquet files, into a new or empty folder, which may be in a bucket.

    ```python
    converters.export("data/speech", "speech-parquet", fields=["text", "speaker"])
    ```

    `fields` chooses some fields, and the others are then not read. Ids, splits and groups are always written.
    `overwrite` replaces an earlier export.
    """
    snapshot, location = Snapshot(dataset), Location(output)
    names = [fields] if isinstance(fields, str) else fields or snapshot.fields
    chosen = {name: snapshot.field(name) for name in names if name in snapshot.fields or name not in _LABELS}
    for name, field in chosen.items():
        if field.per is not None and field.per not in chosen:
            raise ConfigError(f"fields: {name} has a value for each unit of {field.per}, so export that field too.")
    _clear(location, overwrite)
    location.write(_BEGUN, b"")
    writer = _ParquetExport(snapshot, location, list(chosen))
    with concurrent.futures.ThreadPoolExecutor(min(cores(), _MOST_THREADS)) as threads:
        shards = list(threads.map(writer.write_file_set, range(len(writer.file_sets))))

    for key in {field.tokenizer.file for field in chosen.values() if field.tokenizer}:
        location.copy_in(f"{FOLDER}/{key}", snapshot.location, key)
    splits = [{"split": stem, "path": f"{stem}-*.parquet"} for split, stem in writer.stems.items() if split is not None]
    location.write(
        _HUB_CONFIG, yaml.safe_dump({"configs": [{"config_name": "default", "data_files": splits}]}).encode()
    )
    description = Description(
        fingerprint=snapshot.fingerprint, shards=shards, order=writer.order, config=writer.config()
    )
    location.write(DESCRIPTION, description.model_dump_json(indent=2).encode())
    return Exported(str(location), snapshot.manifest.count, [name for shard in shards for name in shard])


def _clear(location: Location, overwrite: bool) -> None:
    """Deletes an unfinished export, or with `overwrite` a finished one. Other files are refused."""
    if location.folder is not None and location.folder.is_file():
        raise ConfigError(f"--output: {location} is a file. Name a new or empty folder.")
    keys = list(location.sizes_below())
    foreign = [key for key in keys if _BEGUN not in keys or not _OURS.fullmatch(key)]
    if foreign:
        raise ConfigError(f"--output: {location} holds other files, such as {foreign[0]}. Name a new or empty folder.")
    if DESCRIPTION in keys and not overwrite:
        raise ConfigError(f"--output: {location} holds an export already. To replace it, add --overwrite.")
    location.delete([DESCRIPTION])
    location.delete(key for key in keys if key != _BEGUN)


class _ParquetExport:
    def __init__(self, snapshot: Snapshot, location: Location, fields: Sequence[str]) -> None:
        self._snapshot, self._location = snapshot, location
        names = ColumnNames(snapshot.fields)
        self._split, self._group, self.order = map(names.new, ("split", "group", "record"))
        self._fields = [field_export(snapshot, name, names) for name in fields]

        shards = snapshot.manifest.shards
        self._first_records = offsets(np.array([shard.count for shard in shards]))
        starts = offsets(np.array([shard.size for shard in shards]))[:-1]
        self.file_sets = np.split(np.arange(len(shards)), np.flatnonzero(np.diff(starts // _FILE_SET_BYTES)) + 1)
        """The numbers of the shards that go into each set of files. A set has a file for each split."""
        stems = ColumnNames(())
        self.stems = {
            split: stems.new(re.sub(r"\W", "_", split or "references", flags=re.ASCII))
            for split in (*snapshot.manifest.splits, None)
        }
        """How each split's file names begin. None stands for the records that are only references."""

    def config(self) -> dict[str, object]:
        fields = {
            each.name: {key: value for key, value in each.keys().items() if value is not None or key == "codebook_size"}
            for each in self._fields
        }
        config: dict[str, object] = {"id": "id", "split": self._split, "group": self._group, "fields": fields}
        if self._snapshot.manifest.groups_cross_splits:
            config["groups_cross_splits"] = True
        return config

    def write_file_set(self, number: int) -> list[str]:
        """Returns the names of its files."""
        scratch = self._location.folder and self._location.folder / FOLDER
        with self._location.naming(FOLDER, "write"), tempfile.TemporaryDirectory(dir=scratch) as folder:
            files: dict[str, _ParquetFile] = {}
            with contextlib.ExitStack() as stack:
                for shard in self.file_sets[number].tolist():
                    record = int(self._first_records[shard])
                    for examples in read_examples(self._snapshot, shard, [each.name for each in self._fields]):
                        table = self._table(examples, record)
                        record += len(table)
                        for split in examples.splits.unique().to_pylist():
                            name = f"{self.stems[split]}-{number:05}-of-{len(self.file_sets):05}.parquet"
                            if name not in files:
                                files[name] = stack.enter_context(
                                    contextlib.closing(_ParquetFile(Path(folder, name), table))
                                )
                            own = examples.splits.is_null() if split is None else pc.equal(examples.splits, split)
                            files[name].write(table.filter(own))
            self._location.move_in({name: Path(folder, name) for name in files})
        return list(files)

    def _table(self, examples: ExampleColumns, first_record: int) -> pa.Table:
        columns = {"id": examples.ids, self._split: examples.splits, self._group: examples.groups}
        for field in self._fields:
            columns |= field.columns(examples.columns[field.name])
        columns[self.order] = first_record + np.arange(len(examples.ids))
        return pa.table(columns)


class _ParquetFile:
    """A parquet file that gathers small tables into row groups of a useful size."""

    def __init__(self, path: Path, like: pa.Table) -> None:
        self._writer = pq.ParquetWriter(path, like.schema, compression="zstd", write_page_checksum=True)
        self._waiting: list[pa.Table] = []
        self._size = 0

    def write(self, table: pa.Table) -> None:
        self._waiting.append(table)
        self._size += table.nbytes
        if self._size > _ROW_GROUP_BYTES:
            self._flush()

    def close(self) -> None:
        self._flush()
        self._writer.close()

    def _flush(self) -> None:
        if self._waiting:
            self._writer.write_table(pa.concat_tables(self._waiting))
        self._waiting, self._size = [], 0
