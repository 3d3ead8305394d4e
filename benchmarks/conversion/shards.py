"""Source shards, with the lengths of a generated corpus and text of real words."""

import itertools
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.corpus import CLIPS_PER_SPEAKER, Corpus, built
from jaxdata.store.format.tokenizer import load_tokenizer

TOKENIZER = "openai-community/gpt2"
CHAT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHARDS = 20
LAYERS = [f"nano_layer_{number}" for number in (1, 2, 3, 4)]


def examples(corpus: Corpus) -> Iterator[dict[str, Any]]:
    """Each text id becomes one of the tokenizer's 20,000 commonest words, by Zipf's law."""
    tokenizer = load_tokenizer(TOKENIZER)[0]
    pieces = (tokenizer.decode([number]) for number in range(tokenizer.get_vocab_size()))
    words = np.array([piece for piece in pieces if piece[:1] == " " and piece[1:].isalpha()][:20_000], object)
    for number, example in enumerate(corpus.examples()):
        ranks = (len(words) ** (example["text"] % 50_000 / 50_000)).astype(int) - 1
        text = "".join(words[ranks]).strip() + "."
        yield example | {"id": f"clip-{number:08}", "text": text, "speaker": f"s{number // CLIPS_PER_SPEAKER}"}


def in_shards(corpus: Corpus, count: int = SHARDS) -> Iterator[tuple[int, list[dict[str, Any]]]]:
    left = examples(corpus)
    return ((shard, list(itertools.islice(left, corpus.count // count))) for shard in range(count))


def json_lines(rows: Any) -> bytes:
    return b"".join(orjson.dumps(row, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE) for row in rows)


def tars(corpus: Corpus) -> Path:
    import webdataset

    def build(folder: Path) -> None:
        for shard, some in in_shards(corpus):
            with webdataset.TarWriter(str(folder / f"{shard:05}.tar")) as writer:
                for each in some:
                    about = {"text": each["text"], "speaker": each["speaker"]}
                    writer.write({"__key__": each["id"], "codes.npy": each["codes"], "json": about})

    return built(f"source-tar-{corpus.name}", build)


def parquets(corpus: Corpus) -> Path:
    """As Kani's trainers get them: a column of int64 lists for each of four codebooks."""

    def build(folder: Path) -> None:
        for shard, some in in_shards(corpus):
            columns = {name: [each[name] for each in some] for name in ("id", "text", "speaker")}
            columns["encoded_len"] = [len(each["codes"]) for each in some]
            for k, name in enumerate(LAYERS):
                columns[name] = [each["codes"][:, k].astype(np.int64) for each in some]
            pq.write_table(pa.table(columns), folder / f"{shard:05}.parquet", row_group_size=1000)

    return built(f"source-parquet-{corpus.name}", build)


def lines(corpus: Corpus) -> Path:
    """JSONL shards, in which codes are lists of frames."""

    def build(folder: Path) -> None:
        for shard, some in in_shards(corpus):
            (folder / f"{shard:05}.jsonl").write_bytes(json_lines(some))

    return built(f"source-lines-{corpus.name}", build)


def documents(corpus: Corpus) -> Path:
    """One JSONL file."""

    def build(folder: Path) -> None:
        (folder / "documents.jsonl").write_bytes(json_lines({"text": each["text"]} for each in examples(corpus)))

    return built(f"source-documents-{corpus.name}", build)


def chats(corpus: Corpus) -> Path:
    """Parquet shards of conversations. Each document is cut into one to four questions, each with a longer answer."""

    def messages(number: int, text: str) -> list[dict[str, str]]:
        turns = []
        for words in np.array_split(np.array(text.split(), object), 1 + number % 4):
            question, answer = np.split(words, [len(words) // 4 + 1])
            turns += [
                {"role": "user", "content": " ".join(question)},
                {"role": "assistant", "content": " ".join(answer)},
            ]
        return turns

    def build(folder: Path) -> None:
        for shard, some in in_shards(corpus):
            table = pa.table({"messages": [messages(number, each["text"]) for number, each in enumerate(some)]})
            pq.write_table(table, folder / f"{shard:05}.parquet", row_group_size=1000)

    return built(f"source-chats-{corpus.name}", build)


def source_code(count: int) -> Path:
    """Real text, with few words that repeat: modules of Python's own library, a .txt file each."""

    def build(folder: Path) -> None:
        modules = (path for path in Path(sysconfig.get_path("stdlib")).rglob("*.py") if "-packages" not in str(path))
        texts = [text for path in sorted(modules) if (text := path.read_text(errors="ignore")).strip()]
        for number, text in zip(range(count), itertools.cycle(texts)):
            (folder / f"{number:05}.txt").write_text(text)

    return built(f"source-code-{count}", build)


def repeated(folder: Path, times: int) -> Path:
    """Links to a folder's shards, each many times over."""

    def build(links: Path) -> None:
        for turn, shard in itertools.product(range(times), folder.iterdir()):
            (links / f"{turn}-{shard.name}").symlink_to(shard)

    return built(f"{folder.name}-times-{times}", build)
