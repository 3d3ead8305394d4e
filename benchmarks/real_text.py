"""Parquet of real text to tokens, beside a bare script on tokenizers 1.0 and beside datatrove, and the dataset's size.

The text is the source files of the installed packages, each once. tokenizers 1.0 cannot lie beside transformers, so the
peers are installed into a folder of their own. `JAXDATA_BENCH_TEXT_MB` sets another size than 300 MB.
"""

import functools
import os
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import converters
import jaxdata
from benchmarks.conversion.shards import CHAT_TOKENIZER, TOKENIZER
from benchmarks.conversion.timing import level_the_field, ours, timed
from benchmarks.corpus import FOLDER, built
from benchmarks.timing import Benchmark, Row, figure, with_peers
from jaxdata.machine import cores

_MEGABYTES = int(os.environ.get("JAXDATA_BENCH_TEXT_MB", 300))
_SHARDS, _MAX_FILE_BYTES = 32, 1 << 20
_SUFFIXES = (".py", ".pyi", ".h", ".hpp", ".md", ".rst", ".txt")
_BARE_SCRIPT = """
import numpy as np, pyarrow.parquet as pq, tokenizers
began = time.monotonic()
tokenizer = tokenizers.Tokenizer.from_pretrained(model).compile()
with open(f"{output}/tokens.bin", "wb") as file:
    for path in paths:
        encodings = tokenizer.encode_batch(pq.read_table(path)["text"].to_pylist(), add_special_tokens=False)
        np.concatenate([np.from_dlpack(each.ids_dlpack) for each in encodings]).astype(np.uint16).tofile(file)
"""
_DATATROVE = """
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import ParquetReader
from datatrove.pipeline.tokens import DocumentTokenizer
began = time.monotonic()
os.environ["TOKENIZERS_PARALLELISM"] = "false"
reader = ParquetReader(os.path.dirname(paths[0]), glob_pattern=f"0[0-{len(paths) - 1}].parquet")
steps = [reader, DocumentTokenizer(output, model, eos_token="<|endoftext|>", shuffle_documents=False)]
LocalPipelineExecutor(steps, tasks=min(cores, len(paths)), logging_dir=f"{output}/logs", start_method="fork").run()
"""
_PEERS = {
    "a bare script on tokenizers 1.0": (_BARE_SCRIPT, ("tokenizers>=1.0,<2",), _SHARDS),
    # It takes minutes for all shards, so its rate is that on the first four.
    "datatrove": (_DATATROVE, ("datatrove", "dill", "humanize", "loguru", "multiprocess"), 4),
}


def _source() -> Path:
    def build(folder: Path) -> None:
        texts: dict[str, None] = {}
        size = 0
        for path in sorted(Path(sysconfig.get_path("purelib")).rglob("*")):
            if path.suffix in _SUFFIXES and path.is_file() and path.stat().st_size <= _MAX_FILE_BYTES:
                text = path.read_text(errors="ignore")
                size += len(text.encode()) * (text not in texts)
                texts[text] = None
            if size >= _MEGABYTES * 1e6:
                break
        for shard in range(_SHARDS):
            pq.write_table(pa.table({"text": list(texts)[shard::_SHARDS]}), folder / f"{shard:02}.parquet")

    return built(f"source-real-text-{_MEGABYTES}", build)


def _installed(requirements: tuple[str, ...]) -> Path:
    def install(folder: Path) -> None:
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(folder)]
        subprocess.run([*command, *requirements], check=True)

    return built(f"peer-{requirements[0].partition('>')[0]}", install)


def _prepare() -> None:
    _source()
    for _, requirements, _ in _PEERS.values() if with_peers() else ():
        _installed(requirements)


def _megabytes(paths: list[Path]) -> float:
    return sum(pq.read_table(path)["text"].nbytes for path in paths) / 1e6


def _peer_seconds(script: str, packages: Path, model: str, paths: list[Path]) -> float:
    """From after its imports until its files are durable, as for jaxdata."""
    with tempfile.TemporaryDirectory(dir=FOLDER) as output:
        given = f"import os, time\nmodel, output, paths, cores = {(model, output, list(map(str, paths)), cores())!r}"
        program = f"{given}\n{script}\nos.sync()\nprint(time.monotonic() - began)"
        level_the_field()
        environment = os.environ | {"PYTHONPATH": str(packages)}
        done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    return float(done.stdout.split()[-1])


def _rate(name: str, model: str) -> Iterator[Row]:
    """Each side gets the faster of two runs. The peers keep no raw text, so jaxdata is timed without it too."""
    paths = sorted(_source().iterdir())
    peers = []
    for peer_name, (script, requirements, shards) in _PEERS.items() if with_peers() else ():
        theirs = min(_peer_seconds(script, _installed(requirements), model, paths[:shards]) for _ in range(2))
        peers.append({"peer": _megabytes(paths[:shards]) / theirs, "peer_name": peer_name})
    for label, keys in {name: {}, f"{name}, without raw text": {"raw_text": False}}.items():
        seconds, peak = min(timed(functools.partial(ours, {"tokenizer": model} | keys), _source()) for _ in range(2))
        for peer in peers or [{}]:
            yield figure(label, "MB/s", _megabytes(paths) / seconds, peak_mb=peak, **peer)


def _size(name: str, model: str) -> Iterator[Row]:
    for raw_text in (True, False):
        with tempfile.TemporaryDirectory(dir=FOLDER) as output:
            converters.convert(
                {"source": _source(), "output": output, "tokenizer": model, "raw_text": raw_text}, progress=False
            )
            size = sum(path.stat().st_size for path in Path(output).rglob("*") if path.is_file())
            tokens = sum(len(example["text"]) for example in jaxdata.open(output))
        label = name if raw_text else f"{name}, without raw text"
        yield figure(label, "MB", size / 1e6, peer=2 * tokens / 1e6, peer_name="its tokens, at two bytes each")


def benchmarks() -> Iterator[Benchmark]:
    for label, model in {"GPT-2": TOKENIZER, "SmolLM2": CHAT_TOKENIZER}.items():
        for name, run in {f"convert real text, {label}": _rate, f"size of real text, {label}": _size}.items():
            yield Benchmark(name, functools.partial(run, name, model), _prepare)
