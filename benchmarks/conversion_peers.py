"""The same conversions as people write them today, on all cores. Each returns the job to time."""

import json
import multiprocessing
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks.conversion_data import LAYERS, TOKENIZER
from converters.jobs.processes import cores
from jaxdata.store.tokenizer import load_tokenizer

Job = Callable[[], object]
_OFFSETS = 64410 + 4032 * np.arange(4)


def webdataset_loop(source: Path, output: Path) -> Job:
    import webdataset  # noqa: F401  (imported before the clock starts, and inherited by the workers)

    os.environ["TOKENIZERS_PARALLELISM"] = "false"

    def job() -> None:
        with multiprocessing.get_context("fork").Pool(cores(), _load) as pool:
            pool.starmap(_write_shard, [(shard, output) for shard in sorted(source.iterdir())], chunksize=1)

    return job


_loaded: dict[str, Any] = {}


def _load() -> None:
    _loaded["tokenizer"] = load_tokenizer(TOKENIZER)[0]


def _write_shard(shard: Path, output: Path) -> None:
    import webdataset
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(str(output / f"{shard.stem}.array_record"), "group_size:1,uncompressed")
    for sample in webdataset.WebDataset(str(shard), shardshuffle=False).decode():
        ids = np.array(_loaded["tokenizer"].encode(sample["json"]["text"], add_special_tokens=False).ids, np.uint16)
        codes = sample["codes.npy"]
        writer.write(np.array([len(ids), len(codes)], np.int32).tobytes() + ids.tobytes() + codes.tobytes())
    writer.close()


def _audio_tokens(layers: list[Any]) -> np.ndarray:
    return (np.array(layers).T + _OFFSETS).ravel()


def _without_repeats(tokens: Any) -> np.ndarray:
    frames = np.asarray(tokens).reshape(-1, 4)
    return frames[np.append(True, (frames[1:] != frames[:-1]).any(axis=1))].ravel()


def _sequence(text: list[int], audio: Any) -> np.ndarray:
    return np.concatenate([[64403], text, [2, 64404, 64405, 64401], audio, [64402, 64406]]).astype(np.int32)


def _mapped(source: Path, output: Path, steps: Callable[[Any, Any], Any]) -> Job:
    import datasets

    datasets.disable_progress_bars()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"

    def job() -> None:
        shards = sorted(map(str, source.iterdir()))
        dataset = datasets.Dataset.from_parquet(shards, cache_dir=str(output), num_proc=cores())
        steps(dataset, load_tokenizer(TOKENIZER)[0])

    return job


def map_rows(source: Path, output: Path) -> Job:
    """A step for each of interleaving, dropping repeats and building the sequence."""

    def steps(dataset: Any, tokenizer: Any) -> None:
        def build(row: dict[str, Any]) -> dict[str, Any]:
            return {"input_ids": _sequence(tokenizer.encode(row["text"]).ids, row["audio"])}

        dataset = dataset.map(
            lambda row: {"audio": _audio_tokens([row[name] for name in LAYERS])},
            remove_columns=LAYERS,
            num_proc=cores(),
        )
        dataset = dataset.map(lambda row: {"audio": _without_repeats(row["audio"])}, num_proc=cores())
        dataset.map(build, remove_columns=["audio", "text"], num_proc=cores())

    return _mapped(source, output, steps)


def map_batches(source: Path, output: Path) -> Job:
    """All in one step, from Arrow to Arrow, so that no code becomes a Python integer."""

    def steps(dataset: Any, tokenizer: Any) -> None:
        def build(batch: pa.Table) -> pa.Table:
            texts = tokenizer.encode_batch_fast(batch["text"].to_pylist())
            rows = zip(texts, *(batch[name].to_numpy() for name in LAYERS), strict=True)
            ids = [_sequence(text.ids, _without_repeats(_audio_tokens(codes))) for text, *codes in rows]
            return batch.drop_columns([*LAYERS, "text"]).append_column("input_ids", pa.array(ids))

        dataset.with_format("arrow").map(build, batched=True, num_proc=cores())

    return _mapped(source, output, steps)


def tokenizer_alone(source: Path, output: Path) -> Job:
    """The texts are in memory already, and the ids are thrown away."""
    tokenizer = load_tokenizer(TOKENIZER)[0]
    with source.open() as file:
        texts = [json.loads(line)["text"] for line in file]

    def job() -> None:
        for first in range(0, len(texts), 1000):
            tokenizer.encode_batch_fast(texts[first : first + 1000], add_special_tokens=False)

    return job
