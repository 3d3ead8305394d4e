"""Changing a dataset of a million clips, beside converting it and beside Hugging Face datasets.

Each job is timed as a conversion is: from a warm source to durable files. Hugging Face datasets gets its best case:
codes as uint16, and the scores in memory and in the dataset's order. jaxdata reads them from a shuffled parquet file.
"""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import converters
from benchmarks.conversion import CASES, shards
from benchmarks.conversion.timing import Job, ours, timed
from benchmarks.corpus import FOLDER, built, converted
from benchmarks.timing import Benchmark, Row, figure, with_peers
from jaxdata.store.reading.snapshot import Snapshot

_CASE = next(case for case in CASES if case.name == "parquet")
_COPIES = 5
_COUNT = _COPIES * _CASE.corpus.count
_REMOVED = ["0-s17", "2-s900", "4-s1500"]
_FILTER = {"filter": {"group": {"not": _REMOVED}}}


def _parquets() -> Path:
    """The conversion benchmark's shards several times over, each time with other ids and speakers."""

    def build(folder: Path) -> None:
        for path in sorted(_CASE.build(_CASE.corpus).iterdir()):
            original = pq.read_table(path)
            for copy in range(_COPIES):
                table = original
                for name in ("id", "speaker"):
                    renamed = pc.binary_join_element_wise(str(copy), table[name], "-")
                    table = table.set_column(table.column_names.index(name), name, renamed)
                pq.write_table(table, folder / f"{copy}-{path.name}", row_group_size=1000)

    return built("source-deriving", build)


def _dataset() -> Path:
    return Path(converted("deriving", lambda: _CASE.config | {"source": _parquets()}))


def _scores() -> Path:
    def build(folder: Path) -> None:
        ids, rng = pq.read_table(_parquets(), columns=["id"])["id"], np.random.default_rng(0)
        table = pa.table({"id": ids.take(rng.permutation(_COUNT)), "score": rng.random(_COUNT)})
        pq.write_table(table, folder / "scores.parquet")

    return built("source-deriving-scores", build) / "scores.parquet"


def _saved_by_datasets() -> Path:
    import datasets

    def build(folder: Path) -> None:
        schema = pq.read_schema(next(_parquets().iterdir()))
        narrow = pa.schema(
            [each.with_type(pa.list_(pa.uint16())) if each.name in shards.LAYERS else each for each in schema]
        )
        tables = [pq.read_table(path).cast(narrow) for path in sorted(_parquets().iterdir())]
        datasets.Dataset(pa.concat_tables(tables), fingerprint="deriving").save_to_disk(folder)

    return built("deriving-datasets", build)


def _add_column(source: Path, output: Path) -> Job:
    import datasets

    datasets.disable_progress_bars()
    scores = np.random.default_rng(0).random(_COUNT)
    return lambda: datasets.load_from_disk(source).add_column("score", scores).save_to_disk(output)


def _filter(source: Path, output: Path) -> Job:
    import datasets

    datasets.disable_progress_bars()

    def job() -> None:
        dataset = datasets.load_from_disk(source).with_format("arrow")
        stays = lambda speakers: pc.invert(pc.is_in(speakers, pa.array(_REMOVED)))  # noqa: E731
        kept = dataset.filter(stays, input_columns="speaker", batched=True, batch_size=100_000, keep_in_memory=True)
        kept.with_format(None).save_to_disk(output, num_proc=2)

    return job


def _new_bytes_and_shards(change: dict[str, Any]) -> tuple[float, int, int]:
    """The share that the derived dataset adds to the disk, its shards with new records, and all its shards."""
    source = _dataset()
    with tempfile.TemporaryDirectory(dir=FOLDER) as output:
        converters.convert(change | {"source": source, "output": output}, progress=False)
        old, new = (
            {status.st_ino: status.st_size for status in map(Path.stat, filter(Path.is_file, Path(folder).rglob("*")))}
            for folder in (source, output)
        )
        before, after = (Snapshot(each).manifest.shards for each in (source, output))
    rewritten = sum(one.records != other.records for one, other in zip(before, after, strict=True))
    return sum(size for inode, size in new.items() if inode not in old) / sum(old.values()), rewritten, len(after)


def _run(name: str, change: dict[str, Any], peer_name: str, peer: Any) -> Iterator[Row]:
    seconds, peak = timed(partial(ours, change), _dataset())
    theirs = {"peer": _COUNT / timed(peer, _saved_by_datasets())[0], "peer_name": peer_name} if with_peers() else {}
    yield figure(name, "rows/s", _COUNT / seconds, peak_mb=peak, **theirs)
    added, rewritten, shards_in_all = _new_bytes_and_shards(change)
    yield figure(f"{name}, added to the disk", "%", 100 * added)
    yield figure(f"{name}, shards rewritten", f"of {shards_in_all}", rewritten)


def _convert(name: str) -> Iterator[Row]:
    seconds, peak = timed(partial(ours, _CASE.config), _parquets())
    yield figure(name, "rows/s", _COUNT / seconds, peak_mb=peak)


def _prepare() -> None:
    _dataset()
    _scores()
    _saved_by_datasets()


def benchmarks() -> Iterator[Benchmark]:
    converting, scoring, removing = (
        f"derive: {name}" for name in ("convert a million from parquet", "add a score", "drop three speakers")
    )
    yield Benchmark(converting, partial(_convert, converting), _parquets)
    yield Benchmark(
        scoring, lambda: _run(scoring, {"join": _scores()}, "add_column, save_to_disk", _add_column), _prepare
    )
    yield Benchmark(removing, partial(_run, removing, _FILTER, "filter, save_to_disk", _filter), _prepare)
