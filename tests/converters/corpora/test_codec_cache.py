import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxdata
from jaxdata import DataError
from tests.converters.corpora.producers import codec_cache, convert, flip, higgs_clips, write_cache_index

PAIRS = [("r0", "r1", "ann", "train"), ("r1", "r2", "ann", "train"), ("r3", "r4", "bob", "validation")]


def test_pairs_are_the_examples_and_references_are_stored(tmp_path):
    clips = higgs_clips()
    codec_cache(tmp_path / "cache", clips, PAIRS)
    report, examples, _ = convert(tmp_path / "cache", tmp_path / "out")
    assert {name: each["ref_id"] for name, each in examples.items()} == {"r0": "r1", "r1": "r2", "r3": "r4"}
    assert [each["id"] for each in jaxdata.open(tmp_path / "out", "validation")] == ["r3"]
    dataset = jaxdata.open(tmp_path / "out")
    for name in ("r0", "r1", "r2", "r3", "r4"):
        np.testing.assert_array_equal(dataset.by_id(name)["codes"], clips[name][0])
        assert dataset.by_id(name)["text"].tolist() == clips[name][1]
    frames = len(clips["r2"][0]) + len(clips["r4"][0])
    hours = pytest.approx(frames / 25 / 3600)
    assert report.accounting["reference_only"] == {"records": 2, "frames": frames, "hours": hours}
    assert report.accounting["train"]["examples"] == 2


def test_a_target_is_an_example_once_per_pair(tmp_path):
    clips = higgs_clips()
    codec_cache(tmp_path / "cache", clips, [("r0", reference, "ann", "train") for reference in ("r1", "r2", None)])
    _, examples, _ = convert(tmp_path / "cache", tmp_path / "out")
    assert {name: each["ref_id"] for name, each in examples.items()} == {"r0": "r1", "r0#2": "r2", "r0#3": None}
    assert all((each["codes"] == clips["r0"][0]).all() for each in examples.values())


def test_faulty_pairs_are_rejected_by_name(tmp_path):
    clips = higgs_clips(11)
    clips["r9"], clips["r10"] = (clips["r9"][0], [3, -1]), (clips["r10"][0][:0], [])
    clips["r2"][0][-1, 7] = 1024
    clips["r8"] = clips["r8"][0], []
    faulty = [("r2", "r0"), ("r4", "gone"), ("lost", "r0"), ("r5", "r5"), ("r8", "r0"), ("r9", "r0"), ("r10", "r0")]
    pairs = [*PAIRS[:2], *((*pair, "ann", "train") for pair in faulty), ("r6", "r0", "bob", "test")]
    codec_cache(tmp_path / "cache", clips, pairs)
    _, examples, rejected = convert(tmp_path / "cache", tmp_path / "out")
    assert list(examples) == ["r0"]
    assert rejected == {
        "r1": "bad_reference",
        "r2": "code_out_of_range",
        "r4": "missing_reference",
        "lost": "missing_target",
        "r5": "own_reference",
        "r8": "empty_text",
        "r9": "token_out_of_range",
        "r10": "no_frames",
        "r6": "split_leak",
    }
    np.testing.assert_array_equal(jaxdata.open(tmp_path / "out").by_id("r1")["codes"], clips["r1"][0])


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6), st.sampled_from(["train", "test"])), max_size=12))
def test_every_stored_pair_finds_its_reference_in_its_split(drawn):
    clips = higgs_clips()
    clips["r5"][0][0, 0] = 5000
    pairs = [(f"r{target}", f"r{other}", split, split) for target, other, split in [(0, 1, "train"), *drawn]]
    pairs = [pair for pair in pairs if pair[0] != "r1" or pair[3] == "train"]
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr("converters.corpora.folders.UNIT_ROWS", 3)
        codec_cache(Path(folder, "cache"), clips, pairs)
        report, _, _ = convert(Path(folder, "cache"), Path(folder, "out"))
        assert report.read == len(pairs)
        for split in jaxdata.open(f"{folder}/out").snapshot.manifest.splits:
            dataset = jaxdata.open(f"{folder}/out", split)
            for example in dataset:
                np.testing.assert_array_equal(dataset.by_id(example["ref_id"])["codes"], clips[example["ref_id"]][0])


def reindex(**keys):
    return lambda folder, rows: write_cache_index(folder, [*rows[:3], rows[3] | keys])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder, _: flip(folder / "tokens/shard-1.codes"), "shard-1.codes: .* SHA-256"),
        (lambda folder, _: flip(folder / "tokens.jsonl", 15), "tokens.jsonl: .* SHA-256"),
        (lambda folder, _: (folder / "tokens/shard-1.codes").write_bytes(b"1" * 18), "no whole number of frames"),
        (lambda folder, _: (folder / "tokens/shard-0.codes").unlink(), "shard-0.codes is missing"),
        (lambda folder, _: (folder / "tokens.stats.json").unlink(), "tokens.stats.json is missing"),
        (lambda folder, _: (folder / "pairs.jsonl").write_text('\n{"target": "r0"}'), "line 2: reference: Field"),
        (reindex(file="../tokens/shard-0.codes"), "line 4: expected a plain name"),
        (reindex(offset_frames=1000), "line 4: the record ends at frame"),
        (reindex(record_id="r0"), "line 4: record_id 'r0' is in line 1 too"),
        (lambda folder, _: (folder / "pairs.jsonl").write_text("[1]"), "line 1: Input should be"),
        (reindex(text_ids=[1.5]), "line 4: text_ids.0"),
    ],
)
def test_a_broken_cache_stops_the_conversion(tmp_path, damage, message):
    damage(tmp_path / "cache", codec_cache(tmp_path / "cache", higgs_clips(), PAIRS))
    with pytest.raises(DataError, match=message):
        convert(tmp_path / "cache", tmp_path / "out")


def test_a_speaker_stays_in_one_split_unless_the_user_says_otherwise(tmp_path):
    codec_cache(tmp_path / "cache", higgs_clips(), [PAIRS[0], ("r3", "r4", "ann", "test")])
    with pytest.raises(DataError, match="'ann' is in split"):
        convert(tmp_path / "cache", tmp_path / "out")
    assert list(convert(tmp_path / "cache", tmp_path / "other", group=None)[1]) == ["r0", "r3"]
