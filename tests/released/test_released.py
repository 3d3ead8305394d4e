"""Datasets and states of each released format still open, and give the batches that they gave then.

A release with a new format adds its own archive, and changes none: python -m tests.released.test_released NAME
"""

import contextlib
import hashlib
import itertools
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import converters
import jaxdata
from jaxdata.audio.wav import wav_bytes
from jaxdata.store.format import pages
from jaxdata.store.reading.snapshot import Snapshot
from tests.fixtures import clips
from tests.runs import state_at

HERE = Path(__file__).parent


def digests(pipeline, steps):
    """Of every 50 steps' batches."""
    batches, found = iter(pipeline.host_batches()), []
    for _ in range(0, steps, 50):
        hasher = hashlib.sha256()
        for batch in itertools.islice(batches, 50):
            for name, array in sorted(batch.items()):
                hasher.update(f"{name}{array.dtype}{array.shape}".encode() + array.tobytes())
        found.append(hasher.hexdigest()[:16])
    return found


def digest_of_examples(path):
    values = [{name: np.asarray(value).tolist() for name, value in example.items()} for example in jaxdata.open(path)]
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]


@pytest.mark.parametrize("archive", sorted(HERE.glob("format-*.tar.xz")), ids=lambda path: path.name)
def test_a_release_opens_whole_and_gives_the_same_batches(tmp_path, monkeypatch, archive):
    shutil.unpack_archive(archive, tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    record = json.loads(Path("record.json").read_text())
    for name, fingerprint in record["datasets"].items():
        assert converters.verify(name, deep=True).ok and jaxdata.open(name).fingerprint == fingerprint
        assert len(list(jaxdata.open(name))) == len(jaxdata.open(name))
    for name, expected in record.get("examples", {}).items():
        assert digest_of_examples(name) == expected
    for run in record["runs"]:
        assert digests(jaxdata.Pipeline.from_config(run["config"]).resume(run["state"]), 300) == run["digests"], run[
            "config"
        ]


def test_format_1_keeps_its_fingerprints_and_can_be_appended_to(tmp_path, monkeypatch):
    shutil.unpack_archive(HERE / "format-1.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    record = json.loads(Path("record.json").read_text())
    assert _convert("fresh", "array_record", 60, prefix="b") == record["datasets"]["b"]
    assert len(Snapshot("fresh").manifest.column_groups) == 2
    assert _convert("b", "tensorstore", 60) == record["datasets"]["b"]

    assert _convert("b", "tensorstore", 9, append=True) == _convert("fresh", "array_record", 9, "b", append=True)
    assert len(Snapshot("b").manifest.column_groups) == 1 and converters.verify("b", deep=True).ok
    np.testing.assert_equal(list(jaxdata.open("b")), list(jaxdata.open("fresh")))


def _convert(name, store, count, prefix=None, **keys):
    rows = [
        row
        | {
            "text": f"word {i}"[: 1 + i % 4],
            "latents": np.float16(row["codes"][:, :2] / 9),
            "mood": [None, "a", "b"][i % 3],
        }
        for i, row in enumerate(clips(count, count, f"{prefix or name}{count}", frames=(4, 12), codebooks=4, size=64))
    ]
    rows[0] |= {"split": "long", "group": None, "codes": np.ones((9000, 4), int)}
    fields = {
        "text": {"kind": "text", "tokenizer": "bytes", "eos": 0},
        "codes": {"kind": "codes", "codebook_size": 64, "axes": "frames_first", "frame_rate": 25},
        "latents": {"kind": "latents", "axes": "frames_first"},
        "mood": {"kind": "category", "optional": True},
    }
    config = {"output": name, "store": store, "id": "id", "group": "group", "split": "split", "fields": fields}
    return converters.convert(config | {"source": ({"split": "train"} | row for row in rows)} | keys).fingerprint


def _every_kind():
    rows = [
        {
            "id": str(i),
            "audio": wav_bytes(np.sin(np.arange(300 + i)) / 2, 8000),
            "words": [["hi", [0, 0.01]], ["there", [0.02, 0.03], "B"]],
            "ids": [1, 2, i],
            "mask": [0, 1, 1],
            "note": "é" * i,
            "voice": [0.5, i],
        }
        for i in range(4)
    ]
    fields = {
        "audio": "audio",
        "words": {"kind": "words", "tokenizer": "bytes"},
        "ids": {"kind": "tokens", "loss_mask": "mask"},
        "note": "string",
        "voice": "vector",
    }
    return converters.convert({"source": rows, "output": "kinds", "id": "id", "fields": fields}).fingerprint


def _derived():
    changes = {"fields": {"text": {"template": "{text}!"}}, "filter": {"id": {"not": ["a20-3"]}}}
    return converters.convert({"source": "a", "output": "derived"} | changes).fingerprint


def _staged_runs():
    """States before and within a stage, after a removal, and of excerpts and truncation, in pools of two pages."""
    named = [{"name": "a", "path": "a", "weight": 2}, {"name": "b", "path": "b", "weight": 1, "epochs": 40.5}]
    stages = [{"step": 20, "batch": {"length": 5}, "weights": {"a": 5}}, {"positions": 3000, "batch": {"rows": 6}}]
    keys = {"sources": named, "layout": "text", "too_long": "split", "shuffle": {"pool": 32}, "stages": stages}
    runs = []
    for mode in ("pack", "stream"):
        staged = keys | {"epochs": None, "batch": {"mode": mode, "rows": 4, "length": 3}}
        runs += [(staged, state_at(jaxdata.Pipeline.from_config(staged), step)) for step in (7, 22)]
        fewer = staged | {"filter": {"id": {"not": ["a150-3"]}}}
        runs.append((fewer, state_at(jaxdata.Pipeline.from_config(fewer).change(runs[-1][1]), 24)))
    turns = {"parts": [{"repeat": [{"tokens": [256]}, {"text": "text"}]}]}
    excerpts = {"layout": turns, "context": {"by": "group", "windows": True}}
    for length, own in [(12, excerpts), (3, {"too_long": "truncate"})]:
        pooled = keys | own | {"stages": [], "epochs": None, "batch": {"rows": 4, "length": length}}
        runs.append((pooled, state_at(jaxdata.Pipeline.from_config(pooled), 7)))
    return runs


def _record():
    higgs = {
        "name": "higgs_v3",
        "specials": {name: 300 + i for i, name in enumerate(["tts", "text", "audio", "ref_text", "ref_audio"])},
    }
    speech = {"layout": higgs, "reference": "same_group", "dropout": {"reference": 0.2}, "random_key": True}
    mixed = [{"path": "a", "weight": {0: 1, 90: 3}}, {"path": "b", "weight": 1}]
    own = {"parts": [{"text": "text"}, {"codes": "codes", "offset": 256}], "labels": "shifted"}
    variants = [
        ("pack", 96, speech),
        ("pack", 36, speech | {"sources": mixed, "mix": {"by": "positions"}}),
        ("pack", 96, speech | {"sources": ["a", "b"], "shuffle": {"block": 8}}),
        ("bucket", 64, speech | {"sources": mixed, "subset": 0.8}),
        ("pad", 64, {"layout": own, "shuffle": "id_hash", "filter": {"duration": {"min": 0.2}}}),
        ("pad", 16, {"layout": "musicgen", "crop": 8, "split": "long"}),
        ("pack", 96, speech | {"shuffle": {"pool": 32}}),
        ("pack", 32, {"layout": "latent", "dropout": {"all": 0.3}}),
        ("stream", 9, {"layout": "text", "sources": mixed}),
    ]
    configs = [
        {"sources": ["a"], "epochs": None, "batch": {"mode": mode, "rows": 4, "length": length}} | keys
        for mode, length, keys in variants
    ]
    datasets = {"a": _convert("a", "array_record", 150), "b": _convert("b", "tensorstore", 60)}
    states = [state_at(jaxdata.Pipeline.from_config(config), 7) for config in configs]
    datasets["a"] = _convert("a", "array_record", 20, append=True)
    runs = list(zip(configs, states, strict=True))
    for config, state in zip(configs, states, strict=True):
        larger = config | {"batch": config["batch"] | {"rows": 6}}
        changed = jaxdata.Pipeline.from_config(larger).change(state, skip_steps=1)
        runs.append((larger, state_at(changed, 9)))
    datasets |= {"kinds": _every_kind(), "derived": _derived()}
    moved = configs[0] | {"sources": ["derived"]}
    runs.append((moved, state_at(jaxdata.Pipeline.from_config(moved).change(states[0]), 9)))
    runs += _staged_runs()
    return {
        "datasets": datasets,
        "examples": {name: digest_of_examples(name) for name in datasets},
        "runs": [
            {
                "config": config,
                "state": state,
                "digests": digests(jaxdata.Pipeline.from_config(config).resume(state), 300),
            }
            for config, state in runs
        ],
    }


if __name__ == "__main__":
    os.environ["JAXDATA_PAGE_SIZE"] = "16"
    pages.VOLUME_SIZE = 64
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("record.json").write_text(json.dumps(_record()))
        shutil.make_archive(str(HERE / sys.argv[1]), "xztar")
