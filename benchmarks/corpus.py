"""Generated corpora. They are kept between runs in $JAXDATA_BENCH, or in the temporary folder."""

import dataclasses
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import filelock
import numpy as np

FOLDER = Path(os.environ.get("JAXDATA_BENCH") or Path(tempfile.gettempdir(), "jaxdata-bench"))
CLIPS_PER_SPEAKER = 100
CHUNK = 2000
"""Examples that are drawn together."""

convert_again = False
"""What `--convert-again` says."""
_converted: set[str] = set()


def built(name: str, build: Callable[[Path], object], again: bool = False) -> Path:
    """A folder that `build` fills once, with its files in the page cache."""
    path, done = FOLDER / name, FOLDER / f"{name}.done"
    FOLDER.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(FOLDER / f"{name}.lock"):
        if again or not done.exists():
            done.unlink(missing_ok=True)
            shutil.rmtree(path, ignore_errors=True)
            path.mkdir()
            build(path)
            done.touch()
    scratch = bytearray(1 << 20)
    for file in filter(Path.is_file, path.rglob("*")):
        with file.open("rb", buffering=0) as opened:
            while opened.readinto(scratch):
                pass
    return path


def converted(name: str, config: Callable[[], dict[str, object]]) -> str:
    """The dataset that `convert` makes of a config, built once for each version of the format."""
    import converters
    from jaxdata.store.format.manifest import FORMAT_VERSION

    def build(path: Path) -> None:
        converters.convert(config() | {"output": path}, progress=False)

    again = convert_again and name not in _converted
    _converted.add(name)
    return str(built(f"{name}-format-{FORMAT_VERSION}", build, again))


class Column(NamedTuple):
    """One field of some examples, end to end."""

    values: np.ndarray
    lengths: np.ndarray


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Clips with lognormal lengths, sorted by speaker. The defaults are the headline's."""

    count: int = 200_000
    kind: str = "codes"
    """`codes`, `latents` (float16), or `text` for documents alone."""
    width: int = 8
    size: int = 1024
    median: int = 170
    sigma: float = 0.55
    shortest: int = 25
    longest: int = 750
    vocabulary: int = 128_000
    """Of the text beside codes or latents."""

    @property
    def name(self) -> str:
        return "-".join(map(str, dataclasses.astuple(self)))

    def chunk(self, number: int) -> dict[str, Column]:
        rng = np.random.default_rng(number)
        draws = rng.lognormal(np.log(self.median), self.sigma, min(CHUNK, self.count - number * CHUNK))
        frames = np.clip(draws.round(), self.shortest, self.longest).astype(np.int64)
        if self.kind == "text":
            return {"text": Column(rng.integers(0, 50256, frames.sum(), np.uint16), frames)}
        words = np.maximum((0.13 * frames).round().astype(np.int64), 1)
        shape = (frames.sum(), self.width)
        if self.kind == "codes":
            audio = rng.integers(0, self.size, shape, np.uint16)
        else:
            audio = rng.standard_normal(shape, np.float32).astype(np.float16)
        text = rng.integers(0, self.vocabulary, words.sum(), np.int32)
        return {"text": Column(text, words), self.kind: Column(audio, frames)}

    def columns(self) -> Iterator[dict[str, Column]]:
        return map(self.chunk, range(-(-self.count // CHUNK)))

    def examples(self) -> Iterator[dict[str, np.ndarray]]:
        """The same data one example at a time, for the peers' own formats. Example i is by speaker i // 100."""
        for columns in self.columns():
            pieces = {name: np.split(each.values, np.cumsum(each.lengths)[:-1]) for name, each in columns.items()}
            yield from (dict(zip(pieces, values, strict=True)) for values in zip(*pieces.values(), strict=True))

    def dataset(self, store: str = "array_record", shards: int = 5) -> str:
        """As `convert` writes it from a source of this many shards."""
        from benchmarks.generated import conversion

        return converted(f"{self.name}-{store}-{shards}", lambda: conversion(self, shards) | {"store": store})


HEADLINE = Corpus()
DOCUMENTS = Corpus(kind="text", median=400, sigma=0.9, shortest=10, longest=4000)
LATENTS = Corpus(30_000, kind="latents", width=64)
LONG = Corpus(5000, median=3000, shortest=500, longest=7000)
TINY = {"median": 8, "shortest": 1, "longest": 40}


def headline_config(store: str = "array_record", shards: int = 1000) -> dict[str, object]:
    return {
        "sources": [{"path": HEADLINE.dataset(store, shards)}],
        "layout": {"name": "higgs_v3"},
        "reference": "same_group",
        "batch": {"mode": "pack", "rows": 32, "length": 4096},
        "epochs": None,
    }
