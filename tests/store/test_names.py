"""Another person's dataset is only data: no name in it reaches outside its folder, or the terminal raw."""

import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

import converters
import jaxdata
from jaxdata.cli.inspect import inspect
from jaxdata.store.format import manifest as manifests
from jaxdata.store.index import cache
from tests.fixtures import SPEECH, clips, write
from tests.store.test_pages import RELEASED


def rewrite_manifest(path, change):
    """Changes a manifest as its author could, with a checksum that fits."""
    body = json.loads((path / "manifest.json").read_text())
    del body["checksum"]
    change(body)
    (path / "manifest.json").write_text(json.dumps(body | {"checksum": manifests._checksum_of(body)}))


def use_in_every_way(path, output):
    list(dataset := jaxdata.open(path))
    dataset.by_id(dataset[0]["id"]), dataset.snapshot.tokenizer("text")
    if problems := converters.verify(path, deep=True).problems:
        raise jaxdata.DataError(problems[0])
    converters.convert({"source": str(path), "output": output, "filter": {"id": {"not": [dataset[0]["id"]]}}})


def move_a_shards_file(body):
    files = body["parts"][-1]["files"]
    files["../outside"] = files[body["parts"][-1]["table"]]


CHANGES = {
    "a shard's file": move_a_shards_file,
    "a tokenizer": lambda body: body["fields"]["text"]["tokenizer"].update(identity="../../outside"),
    "a column": lambda body: body["columns"]["field0.length"].update(stored_as="../../outside"),
    "an earlier snapshot": lambda body: body.update(history=["../../outside"]),
    "an ancestor": lambda body: body.update(ancestors=["../../outside"]),
    "a list of sources": lambda body: body["conversion"]["sources"].update(list="/outside"),
}


@pytest.mark.parametrize("what", CHANGES)
def test_a_name_in_a_manifest_of_format_2_stays_inside(tmp_path, what):
    shutil.unpack_archive(RELEASED / "format-2.tar.xz", tmp_path, filter="data")
    rewrite_manifest(tmp_path / "a", CHANGES[what])
    with pytest.raises(jaxdata.DataError, match="lies outside it"):
        use_in_every_way(tmp_path / "a", tmp_path / "mine/data")
    assert not list(tmp_path.rglob("outside*"))


@pytest.mark.parametrize(
    "file_of",
    [
        lambda body: body["shard_lists"][0],
        lambda body: body["index"]["volumes"][0],
        lambda body: body["index"]["ids"][0][0],
    ],
)
def test_a_name_in_a_manifest_of_format_3_stays_inside(tmp_path, file_of):
    write(tmp_path / "data", clips(5))

    def move_out(body):
        shutil.move(tmp_path / "data/index" / file_of(body)[0], tmp_path)
        file_of(body)[0] = f"../../{file_of(body)[0]}"

    rewrite_manifest(tmp_path / "data", move_out)
    with pytest.raises(jaxdata.DataError, match="lies outside it"):
        use_in_every_way(tmp_path / "data", tmp_path / "mine")


def test_a_name_does_not_lead_out_of_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "LARGE_BYTES", 1)
    monkeypatch.setenv("JAXDATA_CACHE", str(tmp_path / "cache"))
    cache.kept("../outside", 1, np.uint8, lambda: [np.ones(1)])
    assert [each.name for each in tmp_path.iterdir()] == ["cache"]


def test_no_name_reaches_the_terminal_raw(tmp_path):
    odd = "x\x1b]0;title\x07\u202e"
    rows = [row | {"id": odd + row["id"], "split": odd, "group": odd, odd: odd} for row in clips(3)]
    path = write(tmp_path, rows, SPEECH | {odd: {"kind": "category"}})
    for arguments in ([], ["--json"], ["--id", rows[0]["id"]]):
        output = CliRunner().invoke(inspect, [path, *arguments], color=True).output
        assert "title" in output and not {"\x07", "\u202e"} & set(output)
    with pytest.raises(jaxdata.ConfigError, match=r"Known: x\\x1b"):
        jaxdata.open(path, "train")
