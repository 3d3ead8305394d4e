import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxdata
from jaxdata import DataError
from tests.converters.corpora.producers import convert, edit_json, flip, token_shards

GOLDEN = json.loads((Path(__file__).parents[2] / "golden/text_shards.json").read_text())["cases"]


def documents(folder, **keys):
    return [each["text"].tolist() for each in convert(folder / "shards", folder / "out", **keys)[1].values()]


@pytest.mark.parametrize("case", GOLDEN, ids=lambda case: case["name"])
def test_the_producers_shards_come_back_token_for_token(tmp_path, case):
    given, shards = case["inputs"], case["expected"]["shards"]
    stream = [token for shard in shards for token in shard["tokens"]]
    written = token_shards(tmp_path / "shards", stream, given["shard_tokens"], given["vocab_size"], given["insert_eos"])
    assert [shard["checksum"] for shard in written] == [shard["checksum"] for shard in shards]
    assert documents(tmp_path) == [stream]
    field = jaxdata.open(tmp_path / "out").fields["text"]
    assert (field.kind, field.size, field.holds_eos) == ("tokens", given["vocab_size"], given["insert_eos"])
    if given["insert_eos"]:
        found = documents(tmp_path, fields={"text": {"eos": given["eos_id"]}}, overwrite=True)
        assert found == [[*document, given["eos_id"]] for document in given["documents"] if document]


@settings(max_examples=25)
@given(st.lists(st.integers(0, 20), min_size=1, max_size=8), st.integers(1, 30), st.booleans())
def test_only_documents_longer_than_a_stretch_are_cut(lengths, shard_tokens, unfinished):
    whole = [[*range(1, length + 1), 0] for length in lengths] + [[5, 6]] * unfinished
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr("converters.corpora.token_shards.STRETCH", 8)
        token_shards(Path(folder, "shards"), [n for each in whole for n in each], shard_tokens, eos_id=0)
        pieces = documents(Path(folder))
    assert max(map(len, pieces)) < 16
    for document in whole:
        joined = pieces.pop(0)
        while len(document) > 8 and len(joined) < len(document):
            joined += pieces.pop(0)
        assert joined == document
    assert not pieces


def test_a_stream_without_boundaries_is_held_a_stretch_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr("converters.corpora.token_shards.STRETCH", 8)
    token_shards(tmp_path / "shards", list(range(20)), 6, insert_eos=False)
    assert documents(tmp_path) == [list(range(8)), list(range(8, 16)), list(range(16, 20))]


def test_the_named_tokenizer_gives_the_eos(tmp_path):
    (tmp_path / "vocabulary.txt").write_text("a\nb\n</s>\n")
    token_shards(tmp_path / "shards", [0, 2, 1, 1, 2], 3, vocab_size=3)
    assert documents(tmp_path, tokenizer=str(tmp_path / "vocabulary.txt")) == [[0, 2], [1, 1, 2]]


def test_a_token_outside_the_vocabulary_rejects_its_document(tmp_path):
    token_shards(tmp_path / "shards", [1, 0, 2, 2, 0, 1000, 0, 3, 0], 4, eos_id=0)
    report, _, rejected = convert(tmp_path / "shards/manifest.json", tmp_path / "out")
    assert rejected == {"document/5": "token_out_of_range"}
    assert (report.accounting["documents"], report.accounting["tokens"]) == (3, 7)
    line = json.loads((tmp_path / "out/rejects.jsonl").read_text())
    assert line["file"].endswith("shard-w000-00001.bin") and line["place"] == "token 1"


def edit(**keys):
    return lambda folder, shards: edit_json(folder / "manifest.json", **keys)


def edit_shard(**keys):
    return lambda folder, shards: edit_json(folder / "manifest.json", shards=[shards[0] | keys, *shards[1:]])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder, shards: flip(folder / shards[2]["file"]), "00002.bin: .* SHA-256"),
        (lambda folder, shards: (folder / shards[1]["file"]).unlink(), "00001.bin is missing"),
        (lambda folder, shards: np.zeros(3, "u2").tofile(folder / shards[1]["file"]), "takes 8 bytes, found 6"),
        (edit(total_tokens=11), "total_tokens is 11, but the shards hold 10"),
        (edit(format_version=2), "format_version"),
        (edit(vocab_size=65536), "needs the dtype uint32"),
        (edit_shard(dtype="uint32"), "has the dtype uint32"),
        (edit_shard(file="../shards/shard-w000-00000.bin"), "plain file name"),
        (edit_shard(file="shard-w000-00001.bin"), "listed twice"),
    ],
)
def test_broken_shards_stop_the_conversion(tmp_path, damage, message):
    damage(tmp_path / "shards", token_shards(tmp_path / "shards", list(range(10)), 4))
    with pytest.raises(DataError, match=message):
        documents(tmp_path)
    assert not (tmp_path / "out/manifest.json").exists()
