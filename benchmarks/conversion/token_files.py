"""Other trainers' token files: Megatron's beside a synced copy, and tf.Example and MDS beside their owners' readers.

The readers only read, on all cores, while jaxdata also writes a dataset. MDS's needs `mosaicml-streaming`, and is left
out without it. TOKEN_FILES_SCALE shrinks the files, for a quick try.
"""

import importlib.util
import multiprocessing
import os
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.conversion.shards import TOKENIZER
from benchmarks.conversion.timing import Job, compare, ours
from benchmarks.corpus import built
from benchmarks.timing import Benchmark
from tests.converters.corpora.token_files import writers

_EOS, _FILES = 50256, 16
_SCALE = float(os.environ.get("TOKEN_FILES_SCALE", 1))
_DOCUMENTS = {
    name: int(count * _SCALE) // _FILES * _FILES for name, count in {"large": 800_000, "small": 320_000}.items()
}


def _documents(count: int, seed: int) -> list[np.ndarray]:
    """As long as web pages, about 1,000 tokens on average, with ids by Zipf's law."""
    rng = np.random.default_rng(seed)
    ends = np.cumsum(rng.lognormal(6.4, 1.0, count).astype(np.int64) + 2)
    tokens = np.resize((_EOS ** rng.random(1_000_003) - 1).astype(np.uint16), ends[-1])
    tokens[ends - 1] = _EOS
    return np.split(tokens, ends[:-1])


def _megatron(count: int, folder: Path) -> None:
    for number in range(2):
        writers.megatron(folder / f"web{number}_text_document", [[each] for each in _documents(count // 2, number)])


def _array_record(count: int, folder: Path) -> None:
    for number in range(_FILES):
        records = writers.tf_examples({"text": each.tolist()} for each in _documents(count // _FILES, number))
        writers.array_record(folder / f"train.array_record-{number:05}-of-{_FILES:05}", records)


def _mds(count: int, folder: Path) -> None:
    writers.mds(folder, [_documents(count // _FILES, number) for number in range(_FILES)])


def _copy(source: Path, output: Path) -> Job:
    """The timing ends with a sync."""
    return partial(shutil.copytree, source, output / "copy")


def _on_all_cores(read: Callable[[Path, int], Any], source: Path, _: Path) -> Job:
    pool = multiprocessing.get_context("fork").Pool()
    return partial(pool.map, partial(read, source), range(_FILES), 1)


def _read_examples(source: Path, number: int) -> None:
    """ArrayRecord's reader in large batches, and protobuf's parser, which is the one behind `tf.train.Example`."""
    from array_record.python.array_record_module import ArrayRecordReader

    example, reader = writers.example_class(), ArrayRecordReader(str(sorted(source.iterdir())[number]))
    for first in range(0, reader.num_records(), 2048):
        for record in reader.read(first, min(first + 2048, reader.num_records())):
            np.asarray(example.FromString(record).features.feature["text"].int64_list.value, np.int32)


def _read_mds(source: Path, number: int) -> None:
    """`LocalDataset` is MosaicML's quickest reader: it has none of `StreamingDataset`'s locks and shared memory."""
    from streaming.base.local import LocalDataset

    shard = LocalDataset(str(source)).shards[number]
    for index in range(len(shard)):
        shard[index]


def _mosaic(source: Path, output: Path) -> Job:
    from benchmarks.torch_peers import import_streaming

    import_streaming()  # off the clock
    return _on_all_cores(_read_mds, source, output)


def benchmarks() -> Iterator[Benchmark]:
    cases: dict[str, tuple[Any, str, dict[str, Any]]] = {
        "Megatron": (_megatron, "large", {"a synced copy": _copy}),
        "tf.Example in ArrayRecord": (
            _array_record,
            "small",
            {"ArrayRecord and protobuf": partial(_on_all_cores, _read_examples)},
        ),
        "MDS": (_mds, "large", {"MosaicML's reader": _mosaic} if importlib.util.find_spec("streaming") else {}),
    }
    for form, (write, size, peers) in cases.items():
        name, count = f"convert token files of {form}", _DOCUMENTS[size]
        build = partial(built, f"source{write.__name__}-{count}", partial(write, count))
        yield Benchmark(name, partial(_run, name, count, build, peers), build)


def _run(name: str, count: int, build: Callable[[], Path], peers: dict[str, Any]) -> Iterator[dict[str, Any]]:
    return compare(name, count, build(), partial(ours, {"tokenizer": TOKENIZER}), peers)
