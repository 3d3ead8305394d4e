"""Source shards written by the standard libraries, and ways to look at what a conversion made of them."""

import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tokenizers

import converters
import jaxdata

CODES = {"kind": "codes", "codebooks": 4, "codebook_size": 1024}
SPEECH = {"text": {"kind": "text", "tokenizer": "bytes"}, "codes": CODES}
TAR_SPEECH = {"text": SPEECH["text"] | {"from": "json.text"}, "codes": CODES | {"from": "codes.npy"}}


def clips(count, seed=0, prefix="clip", codebooks=4):
    rng = np.random.default_rng(seed)
    return [
        {
            "id": f"{prefix}-{i}",
            "text": " ".join(rng.choice(["paper", "stone", "çay", "音"], rng.integers(1, 5))),
            "speaker": f"{prefix}-speaker-{i // 3}",
            "codes": rng.integers(0, 1024, (2 + (i + seed) % 9, codebooks)).tolist(),
        }
        for i in range(count)
    ]


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def tar_bytes(members, format=tarfile.PAX_FORMAT):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=format) as archive:
        for name, data in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return file.getvalue()


def tar_members(rows):
    for row in rows:
        yield f"{row['id']}.codes.npy", npy(np.array(row["codes"], np.int16))
        yield f"{row['id']}.json", json.dumps({key: row[key] for key in row if key != "codes"}).encode()


def write(path, rows, **options):
    """By the path's suffix. Bytes are written as they are."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(rows, bytes):
        path.write_bytes(rows)
    elif path.suffix == ".tar":
        path.write_bytes(tar_bytes(tar_members(rows), **options))
    elif path.suffix == ".parquet":
        pq.write_table(rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows), path, **options)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def convert(source, output, fields=SPEECH, **keys):
    return converters.convert({"source": source, "output": output, "fields": fields, **keys})


def examples(report):
    """With arrays as lists."""
    dataset = jaxdata.open(report.output)
    return [
        {key: value.tolist() if hasattr(value, "tolist") else value for key, value in row.items()} for row in dataset
    ]


def column(report, name):
    return [row[name] for row in examples(report)]


def ledger(report):
    with open(f"{report.output}/rejects.jsonl", encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def as_stored(rows):
    """What `SPEECH` with `id: id` must give."""
    return [{"id": row["id"], "text": list(row["text"].encode()), "codes": row["codes"]} for row in rows]


def file_states(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def train_tokenizer(folder, style="bytes", specials=("<s>", "</s>", "<|audio|>")):
    """A small BPE like GPT-2's (`bytes`) or Llama's (`metaspace`), which puts <s> before a text."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    if style == "bytes":
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
    else:
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        alphabet = [chr(code) for code in (10, *range(33, 127))]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=330, special_tokens=list(specials), initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(["paper stone, the stone and the paper.\n\n  Text: one two three"] * 3, trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer
