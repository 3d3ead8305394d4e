"""Source shards for the conversion benchmarks, with the headline corpus's lengths and text of real words."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.corpus import CLIPS_PER_SPEAKER, Corpus, built
from jaxdata.store.tokenizer import load_tokenizer

TOKENIZER = "openai-community/gpt2"
SHARDS = 20
LAYERS = [f"nano_layer_{number}" for number in (1, 2, 3, 4)]


def _examples(corpus: Corpus) -> Iterator[dict[str, Any]]:
    """Each text id becomes one of the tokenizer's 20,000 commonest words, by Zipf's law."""
    tokenizer = load_tokenizer(TOKENIZER)[0]
    pieces = (tokenizer.decode([number]) for number in range(tokenizer.get_vocab_size()))
    words = np.array([piece for piece in pieces if piece[:1] == " " and piece[1:].isalpha()][:20_000], object)
    for number, example in enumerate(corpus.examples()):
        ranks = (len(words) ** (example["text"] % 50_000 / 50_000)).astype(int) - 1
        text = "".join(words[ranks]).strip() + "."
        yield example | {"id": f"clip-{number:08}", "text": text, "speaker": f"s{number // CLIPS_PER_SPEAKER}"}


def _shards(corpus: Corpus) -> Iterator[tuple[int, list[dict[str, Any]]]]:
    examples = _examples(corpus)
    return ((shard, list(itertools.islice(examples, corpus.count // SHARDS))) for shard in range(SHARDS))


def tars(count: int) -> Path:
    import webdataset

    def build(folder: Path) -> None:
        for shard, examples in _shards(Corpus(count)):
            with webdataset.TarWriter(str(folder / f"{shard:05}.tar")) as writer:
                for each in examples:
                    about = {"text": each["text"], "speaker": each["speaker"]}
                    writer.write({"__key__": each["id"], "codes.npy": each["codes"], "json": about})

    return built(f"source-tar-{count}", build)


def parquets(count: int) -> Path:
    """As Kani's trainers get them: a column of int64 lists for each of four codebooks."""

    def build(folder: Path) -> None:
        for shard, examples in _shards(Corpus(count, width=4, size=4032)):
            columns = {name: [each[name] for each in examples] for name in ("id", "text", "speaker")}
            columns["encoded_len"] = [len(each["codes"]) for each in examples]
            for k, name in enumerate(LAYERS):
                columns[name] = [each["codes"][:, k].astype(np.int64) for each in examples]
            pq.write_table(pa.table(columns), folder / f"{shard:05}.parquet", row_group_size=1000)

    return built(f"source-parquet-{count}", build)


def documents(count: int) -> Path:
    """One JSONL file."""

    def build(folder: Path) -> None:
        with (folder / "documents.jsonl").open("wb") as file:
            file.writelines(orjson.dumps({"text": each["text"]}) + b"\n" for each in _examples(Corpus(count, "text")))

    return built(f"source-jsonl-{count}", build) / "documents.jsonl"


def repeated(folder: Path, times: int) -> Path:
    """Links to a folder's shards, each many times over."""

    def build(links: Path) -> None:
        for turn, shard in itertools.product(range(times), folder.iterdir()):
            (links / f"{turn}-{shard.name}").symlink_to(shard)

    return built(f"{folder.name}-times-{times}", build)
