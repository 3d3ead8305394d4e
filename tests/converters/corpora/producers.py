"""Small corpora as their producers write them, with the standard library, numpy and pyarrow alone."""

import collections
import hashlib
import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import converters
import jaxdata


def convert(source, output, **keys):
    """The report, the examples by id in stored order, and the ledger's reason for each rejected id."""
    source = [str(each) for each in source] if isinstance(source, list) else str(source)
    report = converters.convert({"source": source, "output": str(output), "workers": 1, "max_rejected": 1} | keys)
    examples = {example["id"]: example for example in jaxdata.open(output)}
    ledger = read_lines(output / "rejects.jsonl")
    assert (report.read, report.written, report.rejected) == (len(examples) + len(ledger), len(examples), len(ledger))
    return report, examples, {line["id"]: line["reason"] for line in ledger}


def text_of(ids):
    return bytes(ids.tolist()).decode()


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def edit_json(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def flip(path, place=0):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def write_tar(path, members):
    """Returns each member's offset and size."""
    with tarfile.open(path, "w") as tar:
        for name, data in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    with tarfile.open(path) as tar:
        return {info.name: {"offset": info.offset_data, "size": info.size} for info in tar}


def moss_corpus(folder, count=12, shards=3, records=None):
    """Every mode and kind of locator, scattered over the shards. Returns the rows and their codes.

    `records` maps a row's number to keys that replace those of its JSON record.
    """
    (folder / "shards").mkdir(parents=True)
    rng = np.random.default_rng(0)
    # A clip of 12 frames has the same shape in either orientation.
    codes = [rng.integers(0, 1024, (12 if i < 4 else rng.integers(8, 60), 12)).astype("<u2") for i in range(count)]
    places = {}
    for shard in range(shards):
        mine, members = range(shard, count, shards), {}
        for i in reversed(mine):
            record = {"uid": f"u{i}", "moss_frames": len(codes[i]), "dur_s": len(codes[i]) / 12.5}
            record |= {"text": f"text {i}", "prompt": f"prompt {i}", "lang": "en"} | (records or {}).get(i, {})
            members |= {f"{i}.json": json.dumps(record).encode(), f"{i}.npy": npy(codes[i])}
            members[f"{i}.raw"] = codes[i].tobytes()
        places |= write_tar(folder / f"shards/{shard}.tar", members)
        table = pa.table({"cell": [codes[i].tobytes() for i in mine], "n": [len(codes[i]) for i in mine]})
        pq.write_table(table, folder / f"shards/{shard}.parquet", row_group_size=max(2, len(mine) // 4))

    def locator(i):
        tar, parquet = f"shards/{i % shards}.tar", f"shards/{i % shards}.parquet"
        cell = {"row_index": i // shards, "codes_field": "cell", "frames_field": "n"}
        return [
            {"path": tar, **places[f"{i}.npy"]},
            {"path": str(folder / tar), "member": f"{i}.npy", "kind": "tar_moss_npy"},
            {"path": tar, **places[f"{i}.raw"], "full_frames": len(codes[i])},
            {"path": parquet, "kind": "local_moss_parquet", **cell},
        ][i % 4]

    rows, expected = [], {}
    for i in range(count):
        mode, other = ("instruction", "reference", "score")[i % 3], (i + 1) % count
        place = {"member": f"{i}.json"} if i % 2 else places[f"{i}.json"]
        row = {"uid": f"u{i}", "mode": mode, "dur_s": len(codes[i]) / 12.5, "target_locator": locator(i)}
        row["record_locator"] = {"path": f"shards/{i % shards}.tar", **place}
        if mode == "reference":
            row |= {"reference_uid": f"elsewhere-{i}", "reference_evidence": "same speaker"}
            row["reference_locator"] = locator(other) | {"crop_start_frame": 2, "crop_frames": 5}
        if mode == "score":
            row["conditioning_measurements"] = {"snr": 31.5, "arousal": 2}
        rows.append(row)
        expected[f"u{i}"] = codes[i], codes[other][2:7] if mode == "reference" else None
    write_moss_index(folder, rows)
    return rows, expected


def write_moss_index(folder, rows):
    write_lines(folder / "records.jsonl", rows)
    lines = (folder / "records.jsonl").read_bytes().splitlines(keepends=True)
    np.save(folder / "offsets.npy", np.cumsum([0, *map(len, lines)]))
    manifest = {
        "records": "records.jsonl",
        "offsets": "offsets.npy",
        "samples": len(rows),
        "modes": collections.Counter(row["mode"] for row in rows),
        "target_audio_hours": sum(row["dur_s"] for row in rows) / 3600,
        "records_sha256": sha256(folder / "records.jsonl"),
        "free": "key",
    }
    (folder / "manifest.json").write_text(json.dumps(manifest))


def higgs_clips(count=6):
    rng = np.random.default_rng(0)
    frames = [8, *rng.integers(1, 30, count - 1)]
    return {f"r{i}": (rng.integers(0, 1024, (n, 8)), [151000 + i, 7][: 1 + i % 2]) for i, n in enumerate(frames)}


def codec_cache(folder, clips, pairs, shards=2, in_turn=True):
    """`clips` maps ids to codes and text ids, and a pair is (target, reference, speaker, split)."""
    (folder / "tokens").mkdir(parents=True)
    rows, ends = [], collections.Counter()
    for i, (name, (codes, text)) in enumerate(clips.items()):
        file = f"shard-{i % shards if in_turn else i * shards // len(clips)}.codes"
        with (folder / "tokens" / file).open("ab") as out:
            out.write(codes.astype("<u2").tobytes())
        row = {"record_id": name, "file": file, "offset_frames": ends[file], "frames": len(codes), "text_ids": text}
        row |= {"audio_sha256": "0" * 64, "duration_s": len(codes) / 25, "padding_samples": 0}
        rows.append(row | {"evaluation_waveform_sha256": None})
        ends[file] += len(codes)
    keys = ("target", "reference", "speaker", "split")
    write_lines(folder / "pairs.jsonl", [dict(zip(keys, pair, strict=True)) for pair in pairs])
    write_cache_index(folder, rows)
    return rows


def write_cache_index(folder, rows):
    write_lines(folder / "tokens.jsonl", rows)
    files = [{"file": path.name, "sha256": sha256(path)} for path in sorted((folder / "tokens").iterdir())]
    stats = {"config_hash": "c0ffee", "index_sha256": sha256(folder / "tokens.jsonl"), "files": files}
    (folder / "tokens.stats.json").write_text(json.dumps(stats))


def token_shards(folder, stream, shard_tokens, vocab_size=1000, insert_eos=True, **keys):
    folder.mkdir(parents=True)
    dtype, shards = "uint16" if vocab_size <= 65535 else "uint32", []
    for number, first in enumerate(range(0, len(stream), shard_tokens)):
        path, tokens = folder / f"shard-w000-{number:05d}.bin", np.array(stream[first : first + shard_tokens], dtype)
        tokens.tofile(path)
        shards.append({"file": path.name, "token_count": len(tokens), "dtype": dtype, "checksum": sha256(path)})
    manifest = {
        "format_version": 1,
        "tokenizer_identity": {"type": "bytebpe", "vocab_size": vocab_size, "fingerprint": "ab12"},
        "vocab_size": vocab_size,
        "dtype": dtype,
        "insert_eos": insert_eos,
        "corpus_version": "cd34",
        "source_files": ["corpus.txt"],
        "total_tokens": len(stream),
        "shards": shards,
    }
    (folder / "manifest.json").write_text(json.dumps(manifest | keys))
    return shards


def segment(name, offset=0, frames=5, **keys):
    row = {"segment_id": name, "shard": "shard-0.npy", "offset": offset, "num_frames": frames, "text": "abc"}
    row |= {"emotion": None, "intensity": None, "rate_bucket": None, "loudness_bucket": None}
    return row | {"group": f"group of {name}", "split": "train"} | keys


def timing(name, units=((0, 1, 0), (1, 3, 2)), tokens=3, frames=5):
    units = [dict(zip(("char_start", "char_end", "frame_start"), unit, strict=True)) for unit in units]
    return {"segment_id": name, "n_tokens": tokens, "num_frames": frames, "units": units}


def latent_dir(folder, rows, shard=None, timings=None, meta=None):
    folder.mkdir(parents=True)
    shard = np.random.default_rng(0).standard_normal((40, 3)).astype(np.float16) if shard is None else shard
    np.save(folder / "shard-0.npy", shard)
    write_lines(folder / "index.jsonl", rows)
    if timings is not None:
        write_lines(folder / "timings.jsonl", timings)
    if meta is not None:
        (folder / "meta.json").write_text(json.dumps(meta))
    return shard


def kani_rows(frames, seed=0):
    rng = np.random.default_rng(seed)
    return [
        {"text": f"clip {i}", "encoded_len": n, "speaker_emb": [i / 4, -1.0, 0.5]}
        | {f"nano_layer_{k}": rng.integers(0, 4032, n).tolist() for k in (1, 2, 3, 4)}
        for i, n in enumerate(frames)
    ]


def kani_entry(reponame, **keys):
    names = [*(f"nano_layer_{k}" for k in (1, 2, 3, 4)), "encoded_len", "speaker_emb"]
    entry = {"reponame": str(reponame), "name": None, "split": "train", "text_col_name": "text"}
    return entry | {name: name for name in names} | keys


def shar(folder, cuts, fields, per_shard=3):
    """`fields` maps a name to one value per cut: an array, the bytes of a WAV, or None."""
    import gzip

    folder.mkdir(parents=True)
    for number, first in enumerate(range(0, len(cuts), per_shard)):
        some = cuts[first : first + per_shard]
        lines = "".join(json.dumps(cut) + "\n" for cut in some)
        (folder / f"cuts.{number:06d}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
        for field, values in fields.items():
            members = []
            for cut, value in zip(some, values[first:], strict=False):
                if value is None:
                    members += [(f"{cut['id']}.nodata", b""), (f"{cut['id']}.nometa", b"")]
                    continue
                suffix, data = ("wav", value) if isinstance(value, bytes) else ("npy", npy(value))
                about = cut.get(field) or cut["custom"][field]
                members += [(f"{cut['id']}.{suffix}", data), (f"{cut['id']}.json", json.dumps(about).encode())]
            write_tar(folder / f"{field}.{number:06d}.tar", members)
