"""Each converter beside its peers, all on all cores and with one tokenizer."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.conversion import corpora, loops, peers, shards, token_files
from benchmarks.conversion.timing import Contender, Job, compare, ours, timed
from benchmarks.corpus import DOCUMENTS, HEADLINE, LATENTS, LONG, TINY, Corpus
from benchmarks.timing import Benchmark, figure

_TEXT = {"kind": "text", "tokenizer": shards.TOKENIZER}
_CODES = {"kind": "codes", "codebooks": 8, "codebook_size": 1024}
_CLIPS = {"id": "id", "group": "speaker", "fields": {"text": _TEXT, "codes": _CODES}}
_TAR = {
    "id": "__key__",
    "group": "json.speaker",
    "fields": {"text": _TEXT | {"from": "json.text"}, "codes": _CODES | {"from": "codes.npy"}},
}
_LAYERED = _CLIPS | {
    "fields": {
        "text": _TEXT,
        "codes": {"kind": "codes", "from": shards.LAYERS, "codebook_size": 4032},
        "encoded_len": {"kind": "number"},
    },
}
_DOCUMENTS, _TOKENIZED = {"fields": {"text": _TEXT}}, {"tokenizer": shards.TOKENIZER}
_KANI = Corpus(width=4, size=4032)
_WEBDATASET = {"webdataset loop": peers.webdataset_loop}
_MAPS = {"datasets.map, per row": peers.map_rows, "datasets.map, batched": peers.map_batches}
_TOKENIZER = {"the tokenizer alone": peers.tokenizer_alone}


class Case(NamedTuple):
    name: str
    corpus: Corpus
    build: Callable[[Corpus], Path]
    config: dict[str, Any]
    peers: dict[str, Contender]
    cold: bool = False


def _corpus(name: str, corpus: Corpus, config: dict[str, Any]) -> Case:
    return Case(name, corpus, getattr(corpora, name), config, {"a plain loop": getattr(loops, name)})


CASES = [
    Case("tar", HEADLINE, shards.tars, _TAR, _WEBDATASET),
    Case("tar, to tensorstore", HEADLINE, shards.tars, _TAR | {"store": "tensorstore"}, _WEBDATASET),
    Case("tar, cold page cache", HEADLINE, shards.tars, _TAR, _WEBDATASET, cold=True),
    Case("tar, 1,000 clips", Corpus(1000), shards.tars, _TAR, _WEBDATASET),
    Case("tar, long clips", LONG, shards.tars, _TAR, _WEBDATASET),
    Case("parquet", _KANI, shards.parquets, _LAYERED, _MAPS),
    Case(
        "parquet, 2,000,000 tiny clips",
        Corpus(2_000_000, width=4, size=4032, **TINY),
        shards.parquets,
        _LAYERED,
        {"datasets.map, batched": peers.map_batches},
    ),
    Case("jsonl with codes", Corpus(50_000), shards.lines, _CLIPS, {"a plain loop": loops.jsonl}),
    Case("jsonl with text", Corpus(kind="text"), shards.documents, _DOCUMENTS, _TOKENIZER),
    Case("text files", Corpus(1500), lambda corpus: shards.source_code(corpus.count), _DOCUMENTS, _TOKENIZER),
    _corpus("indexed_manifest", Corpus(width=12), _TOKENIZED),
    _corpus("codec_cache", HEADLINE, {}),
    _corpus("token_shards", DOCUMENTS, {}),
    _corpus("latent_dir", LATENTS, {}),
    _corpus("lhotse_shar", HEADLINE, {"fields": _CLIPS["fields"]}),
    Case("huggingface", _KANI, corpora.huggingface, _LAYERED, {"datasets.map, batched": peers.map_saved}),
    Case("kani", _KANI, corpora.kani, _TOKENIZED, {"datasets.map, batched": peers.map_kani}),
]


def _from_memory(contender: Callable[[Any, Path], Job], _: Path, output: Path) -> Job:
    return contender(iter(list(shards.examples(HEADLINE))), output)


def _iterable(name: str) -> Iterator[dict[str, Any]]:
    mine, theirs = (partial(_from_memory, each) for each in (partial(ours, _CLIPS), loops.iterable))
    return compare(name, HEADLINE.count, Path(), mine, {"a plain loop": theirs})


def _memory(name: str) -> Iterator[dict[str, Any]]:
    mine, source = partial(ours, _LAYERED | {"id": None}), shards.parquets(_KANI)
    once, tenfold = (timed(mine, each)[1] for each in (source, shards.repeated(source, 10)))
    yield figure(name, "MB", tenfold, peer=once, peer_name="itself on a tenth of the input", peak_mb=tenfold)


def _case(case: Case, name: str) -> Iterator[dict[str, Any]]:
    return compare(name, case.corpus.count, case.build(case.corpus), partial(ours, case.config), case.peers, case.cold)


def benchmarks() -> Iterator[Benchmark]:
    for case in CASES:
        name = f"convert {case.name}"
        yield Benchmark(name, partial(_case, case, name), partial(case.build, case.corpus))
    for name, run in {"convert a Python iterable": _iterable, "convert parquet, ten times the input": _memory}.items():
        yield Benchmark(name, partial(run, name))
    yield from token_files.benchmarks()
