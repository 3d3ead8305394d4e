"""Generated corpora. They are kept between runs in $JAXDATA_BENCH, or in the temporary folder."""

import dataclasses
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from jaxdata.store.examples import Examples, Ragged
from jaxdata.store.fields import Field
from jaxdata.store.location import Location
from jaxdata.store.manifest import StoreName
from jaxdata.store.part import PartWriter
from jaxdata.store.publish import publish

FOLDER = Path(os.environ.get("JAXDATA_BENCH") or Path(tempfile.gettempdir(), "jaxdata-bench"))
CLIPS_PER_SPEAKER = 100
_AT_ONCE = 2000
_PART_BYTES = 128 << 20


def built(name: str, build: Callable[[Path], object]) -> Path:
    """A folder that `build` fills once, with its files in the page cache."""
    path = FOLDER / name
    if not (done := FOLDER / f"{name}.done").exists():
        shutil.rmtree(path, ignore_errors=True)
        path.mkdir(parents=True)
        build(path)
        done.touch()
    scratch = bytearray(1 << 20)
    for file in filter(Path.is_file, path.rglob("*")):
        with file.open("rb", buffering=0) as opened:
            while opened.readinto(scratch):
                pass
    return path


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

    @property
    def name(self) -> str:
        return "-".join(map(str, dataclasses.astuple(self)))

    def columns(self) -> Iterator[dict[str, Ragged]]:
        rng = np.random.default_rng(0)
        for first in range(0, self.count, _AT_ONCE):
            draws = rng.lognormal(np.log(self.median), self.sigma, min(_AT_ONCE, self.count - first))
            frames = np.clip(draws.round(), self.shortest, self.longest).astype(np.int64)
            if self.kind == "text":
                yield {"text": Ragged(rng.integers(0, 50256, frames.sum(), np.uint16), frames)}
                continue
            words = np.maximum((0.13 * frames).round().astype(np.int64), 1)
            shape = (frames.sum(), self.width)
            if self.kind == "codes":
                audio = rng.integers(0, self.size, shape, np.uint16)
            else:
                audio = rng.standard_normal(shape, np.float32).astype(np.float16)
            yield {
                "text": Ragged(rng.integers(0, 128_000, words.sum(), np.int32), words),
                self.kind: Ragged(audio, frames),
            }

    def examples(self) -> Iterator[dict[str, np.ndarray]]:
        """The same data one example at a time, for the peers' own formats. Example i is by speaker i // 100."""
        for columns in self.columns():
            pieces = {name: np.split(each.values, np.cumsum(each.lengths)[:-1]) for name, each in columns.items()}
            yield from (dict(zip(pieces, values, strict=True)) for values in zip(*pieces.values(), strict=True))

    def dataset(self, store: StoreName = "array_record") -> str:
        return str(built(f"{self.name}-{store}", lambda path: self._write(Location(path), store)))

    def _write(self, location: Location, store: StoreName) -> None:
        fields = {"text": Field(kind="tokens", size=50257 if self.kind == "text" else None)}
        if self.kind == "codes":
            fields["codes"] = Field(kind="codes", width=self.width, size=self.size, frame_rate=25)
        elif self.kind == "latents":
            fields["latents"] = Field(kind="latents", width=self.width, dtype="float16")
        fields = {name: field.with_defaults() for name, field in fields.items()}
        batches, parts, done = self.columns(), [], 0
        while done < self.count:
            with PartWriter(location, store, fields) as writer:
                while writer.size < _PART_BYTES and (columns := next(batches, None)):
                    numbers = np.arange(done, done + len(columns["text"].lengths))
                    ids, speakers = pa.array(numbers), pa.array(numbers // CLIPS_PER_SPEAKER)
                    writer.write(Examples(ids, pa.repeat("train", len(ids)), dict(columns), speakers))
                    done += len(ids)
                parts.append(writer.finish("generated"))
        publish(location, store, fields, parts, {})


HEADLINE = Corpus()
DOCUMENTS = Corpus(kind="text", median=400, sigma=0.9, shortest=10, longest=4000)
LATENTS = Corpus(30_000, kind="latents", width=64)
LONG = Corpus(5000, median=3000, shortest=500, longest=7000)
TINY = {"median": 8, "shortest": 1, "longest": 40}


def headline_config(corpus: Corpus = HEADLINE, store: StoreName = "array_record") -> dict[str, object]:
    return {
        "sources": [{"path": corpus.dataset(store)}],
        "layout": {"name": "higgs_v3"},
        "reference": "same_group",
        "batch": {"mode": "pack", "rows": 32, "length": 4096},
        "epochs": None,
    }
