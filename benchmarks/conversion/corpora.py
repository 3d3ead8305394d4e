"""Generated corpora in the formats that trainers have of their own."""

import gzip
import json
from pathlib import Path

import numpy as np
import yaml

from benchmarks.conversion import shards
from benchmarks.conversion.shards import SHARDS, in_shards, json_lines
from benchmarks.corpus import CLIPS_PER_SPEAKER, Corpus, built
from tests.converters.corpora import producers

EOS = 50256
_MOSS_SHARDS = 200


def indexed_manifest(corpus: Corpus) -> Path:
    """The rows are shuffled over the shards. A third have a reference, which lies in their target's shard."""

    def build(folder: Path) -> None:
        rows = []
        for shard, some in in_shards(corpus, _MOSS_SHARDS):
            members, path = {}, f"{shard:05}.tar"
            for each in some:
                record = {"uid": each["id"], "moss_frames": len(each["codes"]), "dur_s": len(each["codes"]) / 12.5}
                record |= {"text": each["text"], "prompt": "A calm voice.", "lang": "en"}
                members |= {
                    f"{each['id']}.json": json_lines([record]),
                    f"{each['id']}.npy": producers.npy(each["codes"]),
                }
            places = {
                name: {"path": path, **place} for name, place in producers.write_tar(folder / path, members).items()
            }
            for number, each in enumerate(some):
                mode, other = ("instruction", "reference", "score")[number % 3], some[number - 1]["id"]
                row = {"uid": each["id"], "mode": mode, "dur_s": len(each["codes"]) / 12.5}
                row |= {"record_locator": places[f"{each['id']}.json"], "target_locator": places[f"{each['id']}.npy"]}
                if mode == "reference":
                    row |= {"reference_uid": other, "reference_evidence": "same speaker"}
                    row["reference_locator"] = places[f"{other}.npy"] | {"crop_frames": 25}
                rows.append(row | ({"conditioning_measurements": {"snr": number / 10}} if mode == "score" else {}))
        producers.write_moss_index(folder, [rows[i] for i in np.random.default_rng(0).permutation(len(rows))])

    return built(f"source-moss-{corpus.name}", build)


def codec_cache(corpus: Corpus) -> Path:
    def build(folder: Path) -> None:
        clips = {f"clip-{i:08}": (each["codes"], each["text"].tolist()) for i, each in enumerate(corpus.examples())}
        pairs = [(name, f"clip-{i ^ 1:08}", f"s{i // CLIPS_PER_SPEAKER}", "train") for i, name in enumerate(clips)]
        producers.codec_cache(folder, clips, pairs, SHARDS, in_turn=False)

    return built(f"source-higgs-{corpus.name}", build)


def token_shards(corpus: Corpus) -> Path:
    def build(folder: Path) -> None:
        stream = np.concatenate([np.append(each["text"], np.uint16(EOS)) for each in corpus.examples()])
        producers.token_shards(folder / "shards", stream, len(stream) // SHARDS + 1, EOS + 1, eos_id=EOS)

    return built(f"source-tokens-{corpus.name}", build) / "shards"


def latent_dir(corpus: Corpus) -> Path:
    def build(folder: Path) -> None:
        rows = []
        for shard, some in in_shards(corpus):
            np.save(folder / f"{shard}.npy", np.concatenate([each["latents"] for each in some]))
            for each, end in zip(some, np.cumsum([len(each["latents"]) for each in some]).tolist(), strict=True):
                frames = len(each["latents"])
                keys = {"shard": f"{shard}.npy", "text": each["text"][:frames], "group": each["speaker"]}
                rows.append(producers.segment(each["id"], end - frames, frames, **keys, emotion="sad", intensity=0.5))
        (folder / "index.jsonl").write_bytes(json_lines(rows))

    return built(f"source-latents-{corpus.name}", build)


def huggingface(corpus: Corpus) -> Path:
    """The parquet shards, as `save_to_disk` writes them."""
    import datasets

    def build(folder: Path) -> None:
        files = sorted(map(str, shards.parquets(corpus).iterdir()))
        datasets.Dataset.from_parquet(files, cache_dir=str(folder / "cache")).save_to_disk(folder / "saved")

    return built(f"source-saved-{corpus.name}", build) / "saved"


def kani(corpus: Corpus) -> Path:
    """That dataset, with a language tag and without its clips over 30 seconds."""
    entry = producers.kani_entry(huggingface(corpus), speaker_emb=None, language_tag="EN")
    text = yaml.safe_dump({"max_duration_sec": 30, "hf_datasets": [entry]})
    return built(f"source-kani-{corpus.name}", lambda folder: (folder / "dataset_config.yaml").write_text(text))


def lhotse_shar(corpus: Corpus) -> Path:
    def build(folder: Path) -> None:
        for shard, some in in_shards(corpus):
            cuts, members = [], []
            for each in some:
                array = {"storage_type": "shar", "shape": each["codes"].shape}
                about, seconds = {"array": array, "temporal_dim": 0, "frame_shift": 0.04}, len(each["codes"]) / 25
                said = {
                    "id": each["id"],
                    "start": 0,
                    "duration": seconds,
                    "text": each["text"],
                    "speaker": each["speaker"],
                }
                cuts.append({"id": each["id"], "duration": seconds, "supervisions": [said], "custom": {"codes": about}})
                members += [(f"{each['id']}.npy", producers.npy(each["codes"]))]
                members += [(f"{each['id']}.json", json.dumps(about).encode())]
            (folder / f"cuts.{shard:06}.jsonl.gz").write_bytes(gzip.compress(json_lines(cuts)))
            producers.write_tar(folder / f"codes.{shard:06}.tar", members)

    return built(f"source-shar-{corpus.name}", build)
