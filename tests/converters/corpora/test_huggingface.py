import hashlib
import http.server
import io
import json
import os
import subprocess
import sys
import threading
import urllib.parse

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxdata
from tests.converters.corpora.producers import convert, edit_json

TEXT = {"text": {"kind": "string"}}


def texts(source, output, **keys):
    return [each["text"] for each in convert(source, output, fields=TEXT, overwrite=True, **keys)[1].values()]


@pytest.fixture
def saved(tmp_path, datasets):
    splits = {name: {"text": [f"{name} {i}" for i in range(count)]} for name, count in [("train", 2500), ("test", 9)]}
    dataset = datasets.DatasetDict({name: datasets.Dataset.from_dict(rows) for name, rows in splits.items()})
    dataset.save_to_disk(tmp_path / "saved", num_shards={"train": 2, "test": 1})
    return dataset


def test_a_saved_dataset_needs_no_config(tmp_path, datasets):
    codes = [np.random.default_rng(i).integers(0, 1024, (3 + i, 4)) for i in range(5)]
    features = datasets.Features(text=datasets.Value("string"), codes=datasets.Array2D((None, 4), "int16"))
    dataset = datasets.Dataset.from_dict({"text": list("abcde"), "codes": codes}, features).shuffle(seed=0)
    dataset.save_to_disk(tmp_path / "saved", num_shards=2)
    _, examples, _ = convert(tmp_path / "saved", tmp_path / "out")
    assert list(examples) == [f"train/{i}" for i in range(5)]
    assert [(each["text"], each["codes"].tolist()) for each in examples.values()] == [
        tuple(row.values()) for row in dataset
    ]
    assert list(jaxdata.open(tmp_path / "out", "train").fields) == ["text", "codes"]


def test_splits_are_kept_however_the_files_are_cut_into_units(tmp_path, saved, monkeypatch):
    monkeypatch.setattr("converters.corpora.arrow_sets.UNIT_BYTES", 1000)
    texts(tmp_path / "saved", tmp_path / "out")
    for split, rows in saved.items():
        assert [each["text"] for each in jaxdata.open(tmp_path / "out", split)] == list(rows["text"])


@pytest.mark.parametrize(
    ("split", "parts"),
    [
        ("test", [("test", slice(None))]),
        ("train[1240:1260]", [("train", slice(1240, 1260))]),
        ("test[-2:] + train[:1%]", [("test", slice(-2, None)), ("train", slice(25))]),
    ],
)
def test_a_split_is_named_as_in_load_dataset(tmp_path, saved, split, parts):
    expected = [text for name, rows in parts for text in saved[name][rows]["text"]]
    assert texts(tmp_path / "saved", tmp_path / "out", options={"split": split}) == expected


def test_faults_are_named(tmp_path, saved):
    folder = tmp_path / "saved"
    with pytest.raises(jaxdata.ConfigError, match=r"no split 'tset'. Did you mean 'test'"):
        texts(folder, tmp_path / "out", options={"split": "tset"})
    path = next(folder.glob("train/*0-of-*.arrow"))
    with pa.memory_map(str(path)) as file:
        pa.ipc.open_stream(file).read_next_batch()
        between_batches = file.tell()
    os.truncate(path, between_batches)
    with pytest.raises(jaxdata.DataError, match=f"{path.name} lacks the mark"):
        texts(folder, tmp_path / "out")
    edit_json(folder / "train/state.json", _data_files=[{"filename": "../test/data-00000-of-00001.arrow"}])
    with pytest.raises(jaxdata.DataError, match=r"state.json: expected a plain file name"):
        texts(folder, tmp_path / "out")
    edit_json(folder / "dataset_dict.json", splits=["../saved/test"])
    with pytest.raises(jaxdata.DataError, match=r"dataset_dict.json: expected a plain file name"):
        texts(folder, tmp_path / "out")


def parquet(*lines):
    file = io.BytesIO()
    pq.write_table(pa.table({"text": lines}), file)
    return file.getvalue()


class Hub(http.server.BaseHTTPRequestHandler):
    """The few routes of the hub that `load_dataset` needs, for the one dataset owner/name."""

    COMMIT = "a" * 40
    CARD = "".join(f"- config_name: {name}\n  data_files: {name}.parquet\n" for name in ("en", "de"))
    FILES = {
        "README.md": f"---\nconfigs:\n{CARD}---\n".encode(),
        "en.parquet": parquet("one"),
        "de.parquet": parquet("eins", "zwei"),
    }

    def answer(self):
        path = urllib.parse.urlsplit(self.path).path
        posted = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        listing = [{"type": "file", "path": name, "size": len(data), "oid": name} for name, data in self.FILES.items()]
        body = self.FILES.get(path.rpartition("/")[2])
        if path.startswith("/api/datasets/owner/name"):
            about = {"id": "owner/name", "sha": self.COMMIT, "siblings": [{"rfilename": name} for name in self.FILES]}
            named = [each for each in listing if each["path"] in posted]
            body = json.dumps(listing if "/tree/" in path else named if posted else about).encode()
        self.send_response(200 if body else 404)
        self.send_header("X-Repo-Commit", self.COMMIT)
        self.send_header(*("ETag", hashlib.sha1(body).hexdigest()) if body else ("X-Error-Code", "EntryNotFound"))
        self.send_header("Content-Length", len(body or b""))
        self.end_headers()
        self.wfile.write(body if body and self.command != "HEAD" else b"")

    do_GET = do_HEAD = do_POST = answer

    def log_message(self, *_):
        pass


def test_a_hub_dataset_is_named_by_repository_config_and_split(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever).start()
        hub = f"http://127.0.0.1:{server.server_port}"
        # As a proxy, it also gets what would go to any other host.
        settings = {"HF_ENDPOINT": hub, "HF_HOME": str(tmp_path / "home"), "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        settings |= {"HTTPS_PROXY": hub, "HF_HUB_DISABLE_TELEMETRY": "1"}
        others = {
            key: value for key, value in os.environ.items() if not key.upper().startswith(("HF_", "HTTP", "NO_PROXY"))
        }
        arguments = ["hf://owner/name", "--output", str(tmp_path / "out"), "options.name=de", "options.split=train"]
        try:
            subprocess.run([sys.executable, "-m", "jaxdata", "convert", *arguments], env=others | settings, check=True)
        finally:
            server.shutdown()
    assert [each["text"] for each in jaxdata.open(tmp_path / "out", "train")] == ["eins", "zwei"]
