"""Follows docs/pretraining.md against a real S3 server, at a smaller size."""

import re
import shlex
import struct
from pathlib import Path

import boto3
import numpy as np

import jaxdata
from jaxdata.cli import main
from tests import s3

SMALLER = {"rows: 512": "rows: 8", "rows: 1024": "rows: 16", "rows: 128": "rows: 8", "4096": "64", "32768": "256"}
SMALLER |= {"step: 2000": "step: 2", "9e12": "4e3", "openai-community/gpt2": "bytes fields.text.eos=0"}


def upload_as_megatron(name, documents):
    lengths = np.array(list(map(len, documents)), "<i4")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(lengths) + 1)
    starts, borders = 2 * (lengths.cumsum() - lengths).astype("<i8"), np.arange(len(lengths) + 1, dtype="<i8")
    files = {"bin": np.concatenate(documents).astype("<u2").tobytes()}
    files["idx"] = header + lengths.tobytes() + starts.tobytes() + borders.tobytes()
    for suffix, data in files.items():
        boto3.client("s3").put_object(Bucket=s3.BUCKET, Key=f"megatron/{name}/part.{suffix}", Body=data)


def test_token_files_in_a_bucket_become_a_staged_run(tmp_path, monkeypatch):
    page = (Path(__file__).parents[1] / "docs/pretraining.md").read_text()
    for large, small in SMALLER.items():
        page = page.replace(large, small)
    monkeypatch.chdir(tmp_path)
    rng, names = np.random.default_rng(0), {}
    with s3.server() as environment:
        for key, value in environment.items():
            monkeypatch.setenv(key, value)
        for name in ("web", "code"):
            documents = [rng.integers(1, 256, rng.integers(5, 150)) for _ in range(300)]
            upload_as_megatron(name, [*documents, documents[0]])
        for language, text in re.findall(r"```(\w+)\n(.*?)```", page, re.S):
            if language == "yaml":
                Path("run.yaml").write_text(text)
            elif language == "python":
                exec(text, names)
            else:
                for line in text.splitlines():
                    assert not main(shlex.split(line)[1:], standalone_mode=False)

        assert names["pipeline"].left_out[0]["filtered"] == 1
        later = [np.asarray(next(names["batches"])["inputs"]) for _ in range(7)]
        assert list(dict.fromkeys(each.shape for each in later)) == [(8, 64), (16, 64), (8, 256)]
        resumed = jaxdata.Pipeline.from_config("run.yaml", state=names["state"]).host_batches(1, 2)
        for whole, half in zip(later, resumed, strict=False):
            np.testing.assert_array_equal(half["inputs"], whole[len(whole) // 2 :])
        names["batches"].close()
