import json
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxdata
from jaxdata import DataError
from tests.converters.corpora.producers import convert, latent_dir, segment, text_of, timing

GOLDEN = json.loads((Path(__file__).parents[2] / "golden/latent_stats.json").read_text())["cases"]
META = {"frame_hop_ms": 40, "rate_bucket_edges_chars_per_s": [9, 12], "loudness_bucket_edges_dbfs": [-30, -20]}


@pytest.mark.parametrize("dtype", ["float16", "float32", ">f4"])
@pytest.mark.parametrize("order", "CF")
def test_rows_read_back_with_their_conditions(tmp_path, dtype, order):
    full = {"emotion": "sad", "intensity": 1, "rate_bucket": 4, "loudness_bucket": 0, "language": "en", "text": "şu"}
    shard = np.arange(60).reshape(20, 3).astype(dtype, order)
    latent_dir(tmp_path / "a", [segment("x", 15, 5, **full), segment("y", 2, 3, split="val")], shard, meta=META)
    _, examples, _ = convert(tmp_path / "a", tmp_path / "out")
    np.testing.assert_array_equal(examples["x"]["latents"], shard[15:])
    np.testing.assert_array_equal(examples["y"]["latents"], shard[2:5])
    assert examples["x"]["latents"].dtype.name == shard.dtype.name and text_of(examples["x"]["text"]) == "şu"
    assert [examples["x"][name] for name in list(full)[:5]] == [5, 1, 4, 0, 1]
    assert [examples["y"][name] for name in list(full)[:5]] == [7, None, 5, 3, 0]
    validation = jaxdata.open(tmp_path / "out", "val")
    assert len(validation) == 1 and validation.fields["latents"].frame_rate == 25


@pytest.mark.parametrize("case", GOLDEN, ids=lambda case: case["name"])
def test_statistics_are_those_of_accepted_train_frames(tmp_path, case):
    given, expected = case["inputs"], case["expected"]
    rows = [segment(each["segment_id"], each["offset"], each["num_frames"], text="a") for each in given["segments"]]
    rows += [segment("held out", 0, 1, text="a", split="test"), segment("rejected", 0, 1, text="")]
    latent_dir(tmp_path / "a", rows, np.array(given["shard"], given["dtype"]))
    convert(tmp_path / "a", tmp_path / "out")
    moments = jaxdata.open(tmp_path / "out").snapshot.manifest.moments["latents"]
    np.testing.assert_allclose(moments.mean, expected["mean"], rtol=1e-12)
    np.testing.assert_allclose(np.sqrt(np.divide(moments.squares, moments.count)).clip(0.001), expected["std"], 1e-9)


def test_rejections_have_their_names(tmp_path):
    shard = np.ones((40, 3), np.float32)
    shard[30, 1] = np.inf
    rows = {
        "good": ({}, {}),
        "text_encoding_error": ({"text": "a\ud800"}, None),
        "empty_text": ({"text": " "}, None),
        "text_longer_than_frames": ({"text": "abcdef", "offset": 30}, None),
        "no_timings": ({}, None),
        "non_finite_latents": ({"offset": 26}, {}),
        "timings_mismatch tokens": ({"text": "abcd"}, {}),
        "timings_mismatch frames": ({}, {"frames": 6}),
        "timings_mismatch gap": ({}, {"units": [(0, 1, 0), (2, 3, 2)]}),
        "timings_mismatch short": ({}, {"units": [(0, 2, 0)]}),
        "timings_mismatch late": ({}, {"units": [(0, 3, 1)]}),
        "timings_mismatch backwards": ({}, {"units": [(0, 1, 0), (1, 2, 3), (2, 3, 2)]}),
        "timings_mismatch beyond": ({}, {"units": [(0, 1, 0), (1, 3, 5)]}),
        "timings_mismatch none": ({}, {"units": []}),
    }
    timings = [timing(name, **keys) for name, (_, keys) in rows.items() if keys is not None]
    latent_dir(tmp_path / "a", [segment(name, **keys) for name, (keys, _) in rows.items()], shard, timings[::-1])
    _, examples, rejected = convert(tmp_path / "a", tmp_path / "out")
    assert rejected == {name: name.split()[0] for name in rows if name != "good"}
    assert examples["good"]["timings"].tolist() == [[0, 1, 0], [1, 3, 2]]
    assert len(convert(tmp_path / "a", tmp_path / "untimed", fields={"timings": None})[1]) == 10


def test_a_vocabulary_has_characters_and_inline_tags(tmp_path):
    (tmp_path / "vocabulary.json").write_text(json.dumps(["a", "b", " ", "[laugh]"]))
    latent_dir(tmp_path / "a", [segment("x", text="b [laugh]a", frames=4), segment("y", text="abc")])
    _, examples, rejected = convert(tmp_path / "a", tmp_path / "out", tokenizer=str(tmp_path / "vocabulary.json"))
    assert examples["x"]["text"].tolist() == [1, 2, 3, 0] and rejected == {"y": "text_encoding_error"}


def test_windows_line_ends_and_marks_change_nothing(tmp_path):
    for name in "ab":
        latent_dir(tmp_path / name, [segment("x"), segment("y", 3)], timings=[timing("x"), timing("y")], meta=META)
    for path in (tmp_path / "b").glob("*.json*"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    for name in "ab":
        assert len(convert(tmp_path / name, tmp_path / f"{name}-out")[1]) == 2
    assert jaxdata.open(tmp_path / "a-out").fingerprint == jaxdata.open(tmp_path / "b-out").fingerprint


def test_folders_merge_in_the_order_given_and_are_reported_each(tmp_path):
    latent_dir(tmp_path / "b", [segment("b1"), segment("b2", text="")], meta=META | {"note": 1})
    wide = latent_dir(tmp_path / "a", [segment("a1", frames=7)], np.full((9, 3), 1e6, np.float32), meta=META)
    report, examples, _ = convert([tmp_path / "b", tmp_path / "a"], tmp_path / "out")
    assert list(examples) == ["b1", "a1"]
    np.testing.assert_array_equal(examples["a1"]["latents"], wide[:7])
    each, total = report.accounting["folders"], report.accounting["total"]
    assert [each[str(tmp_path / "b")][key] for key in ("read", "written", "reasons")] == [2, 1, {"empty_text": 1}]
    assert [total[key] for key in ("read", "written", "frames", "splits")] == [3, 2, 12, {"train": 2}]
    assert list(convert(tmp_path / "[ab]", tmp_path / "matched")[1]) == ["a1", "b1"]


def test_a_folder_can_be_appended(tmp_path):
    latent_dir(tmp_path / "a", [segment("x")])
    latent_dir(tmp_path / "b", [segment("y")])
    convert(tmp_path / "a", tmp_path / "out")
    assert list(convert([tmp_path / "a", tmp_path / "b"], tmp_path / "out", append=True)[1]) == ["x", "y"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rows": [segment("x")]}, r"b/index.jsonl, line 1: duplicate segment_id 'x', first in .*a/index.jsonl"),
        ({"rows": [segment("y", group="group of x", split="val")]}, "'group of x' is in split 'val' here"),
        ({"shard": np.zeros((9, 4), np.float16)}, "dim 4, and .* dim 3"),
        ({"rows": []}, "b/index.jsonl has no rows"),
        ({"meta": None}, "b/meta.json is missing"),
        *(({"meta": META | {key: 7}}, f"{key} is") for key in META),
        ({"rows": [segment("y", mood="sad")]}, "line 1: mood: Extra"),
        ({"rows": [{"segment_id": "y"}]}, "shard: Field required"),
        ({"rows": [segment("y", offset="3")]}, "offset: .* found '3'"),
        ({"rows": [segment("y", offset=-1)]}, "offset: .* found -1"),
        ({"rows": [segment("y", frames=True)]}, "num_frames: .* found True"),
        ({"rows": [segment("y", emotion="bored")]}, "emotion: .* found 'bored'"),
        ({"rows": [segment("y", intensity=1.5)]}, "intensity: .* found 1.5"),
        ({"rows": [segment("y", split="dev")]}, "split: .* found 'dev'"),
        ({"rows": [segment("y", 36)]}, "ends at frame 41, but shard-0.npy has 40"),
        ({"rows": [segment("y", shard="gone.npy")]}, "gone.npy is missing"),
        ({"rows": [segment("y", shard="../a/shard-0.npy")]}, "plain file name"),
        ({"shard": np.zeros((9, 3))}, "expected float16 or float32"),
        ({"shard": np.full((9, 3), None)}, "nothing is unpickled"),
        ({"timings": [timing("y"), timing("y")]}, "timings.jsonl, line 2: the segment_id 'y' is in line 1 too"),
        ({"timings": [timing("y") | {"units": [{"start": 0}]}]}, "timings.jsonl, line 1: units: expected"),
    ],
)
def test_a_broken_or_unfitting_folder_stops_the_conversion(tmp_path, keys, message):
    latent_dir(tmp_path / "a", [segment("x")], meta=META)
    latent_dir(tmp_path / "b", **{"rows": [segment("y")], "meta": META} | keys)
    with pytest.raises(DataError, match=message):
        convert([tmp_path / "a", tmp_path / "b"], tmp_path / "out")


def test_cut_files_and_repeated_folders_are_refused(tmp_path):
    latent_dir(tmp_path / "a", [segment("x"), segment("y")])
    (tmp_path / "link").symlink_to(tmp_path / "a")
    with pytest.raises(jaxdata.ConfigError, match="given twice"):
        convert([tmp_path / "a", tmp_path / "link"], tmp_path / "out")
    latent_dir(tmp_path / "empty", [], timings=[timing("x")])
    with pytest.raises(DataError, match="has no rows"):
        convert(tmp_path / "empty", tmp_path / "out")
    for name, message in [("shard-0.npy", "Is it cut"), ("index.jsonl", "line 2: not valid JSON")]:
        (tmp_path / "a" / name).write_bytes((tmp_path / "a" / name).read_bytes()[:-9])
        with pytest.raises(DataError, match=message):
            convert(tmp_path / "a", tmp_path / "out")


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from([0, 3, 6]), st.sampled_from([3, 6])), min_size=1))
def test_segments_may_adjoin_overlap_or_hop_between_shards_of_any_layout(places):
    values = np.arange(108).reshape(3, 12, 3)
    shards = [values[0].astype("f2"), values[1].astype("f2"), values[2].astype(">f4", "F")]
    rows = [segment(str(n), first, count, shard=f"{home}.npy") for n, (home, first, count) in enumerate(places)]
    with tempfile.TemporaryDirectory() as folder, mock.patch("converters.corpora.folders._LONG_BYTES", 30):
        latent_dir(Path(folder, "a"), rows)
        for number, shard in enumerate(shards):
            np.save(f"{folder}/a/{number}.npy", shard)
        examples = convert(Path(folder, "a"), Path(folder, "out"))[1]
    assert [each["latents"].tolist() for each in examples.values()] == [
        values[home, first : first + count].tolist() for home, first, count in places
    ]
