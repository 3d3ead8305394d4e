"""What the names of files mean: which of them a pattern takes, and which split they are in."""

import pytest

from converters.corpora import folders
from converters.reading import files
from converters.reading.reader import Source
from converters.reading.splits import is_held_out, named_splits
from tests.converters.sources import write

NAMES = [
    *("en/train.jsonl", "en/train/a.jsonl", "en/pretrain.jsonl", "en/not_train/b.jsonl", "train.jsonl"),
    *("en/train/.ipynb_checkpoints/a.jsonl", "en/.hidden.jsonl", "en/._a.jsonl", "de/deep/er/c.jsonl"),
    *("out/jaxdata.lock", "out/train.jsonl"),
]


@pytest.mark.parametrize(
    "pattern", ["**/train.jsonl", "**/train/*.jsonl", "**/train*.jsonl", "en/train", "", "??", "d*/", "e[n]/*", "en/**"]
)
def test_a_pattern_names_the_same_files_in_a_bucket_as_in_a_folder(tmp_path, monkeypatch, pattern):
    def list_below(url):
        prefix = f"{url.rstrip('/')}/".removeprefix("gs://bucket/")
        return {name.removeprefix(prefix): 1 for name in NAMES if name.startswith(prefix)}

    monkeypatch.setattr(files.remote, "list_below", list_below)
    monkeypatch.setattr(files.remote, "sizes_of", lambda urls: [None])
    for name in NAMES:
        write(tmp_path / name, b"{}")
    on_disk, in_bucket = (Source((f"{root}/{pattern}",), tmp_path) for root in (tmp_path, "gs://bucket"))
    assert list(files.source_files(on_disk).values()) == list(files.source_files(in_bucket).values()) != []
    if pattern == "??":
        assert folders.folders(in_bucket) == ["gs://bucket/de", "gs://bucket/en"]


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("tr_no_dev/wav.scp", "train"),
        ("train_nodev/wav.scp", "train"),
        ("tst-COMMON/wav.scp", "test"),
        ("TestSet/0.tar", "test"),
        ("libri_devset.jsonl", "dev"),
        ("devel.tsv", "dev"),
        ("myTestSet.jsonl", "test"),
        ("validate.jsonl", "validate"),
        ("flores/devtest/0.txt", "devtest"),
        ("web.held-out.jsonl", "heldout"),
        ("subset=test/0.parquet", "test"),
        ("train/val.jsonl", "val"),
        ("test_tr.jsonl", "test"),
        ("eng.testa.jsonl", "testa"),
        ("child_development.jsonl", None),
        ("tests/0.txt", None),
        ("évaluer.jsonl", None),
    ],
)
def test_every_usual_name_of_a_split(name, split):
    assert named_splits({f"/data/{name}": name}).get(f"/data/{name}") == split
    assert split is None or is_held_out(split) == (split != "train")


def test_a_file_of_everything_stays_out_of_train_and_a_buckets_name_is_no_split():
    names = {f"s3://dev/{name}": name for name in ("all.jsonl", "test.jsonl", "web.jsonl")}
    assert named_splits(names) == {"s3://dev/all.jsonl": "all", "s3://dev/test.jsonl": "test"}
