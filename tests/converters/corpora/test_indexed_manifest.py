import collections
import json
from pathlib import Path

import numpy as np
import pytest

import jaxdata
from converters.reading import files
from jaxdata import DataError
from tests.converters.corpora import producers
from tests.converters.corpora.producers import edit_json, moss_corpus, text_of, write_moss_index


def convert(tmp_path, **keys):
    return producers.convert(tmp_path / "moss", tmp_path / "out", tokenizer="bytes", **keys)


def assert_codes(examples, expected):
    for uid, example in examples.items():
        np.testing.assert_array_equal(example["codes"], expected[uid][0])
        np.testing.assert_array_equal(example["ref_codes"], expected[uid][1])


def test_every_mode_and_locator_reads_back_in_order(tmp_path):
    rows, expected = moss_corpus(tmp_path / "moss")
    report, examples, _ = convert(tmp_path)
    assert list(examples) == list(expected)
    assert_codes(examples, expected)
    fields = jaxdata.open(tmp_path / "out").fields
    assert [fields["mode"].classes[each["mode"]] for each in examples.values()] == [row["mode"] for row in rows]
    assert (fields["codes"].width, fields["codes"].size, fields["codes"].frame_rate) == (12, 1024, 12.5)
    for mode, counts in report.accounting["modes"].items():
        frames = sum(len(expected[row["uid"]][0]) for row in rows if row["mode"] == mode)
        stated = {"examples": 4, "frames": frames, "reference_frames": 20 * (mode == "reference")}
        assert counts == stated | {"hours": pytest.approx(frames / 12.5 / 3600)}


def test_the_prompt_is_that_of_upstream_moss(tmp_path):
    golden = json.loads((Path(__file__).parents[2] / "golden/moss_local_v15.json").read_text())
    ids = [row[0] for row in golden["cases"][0]["expected"]["input_ids"]]
    turn = bytes(ids[1 : ids.index(151645)]).decode().replace("Tokens:\nNone", "Tokens:\n12")
    moss_corpus(tmp_path / "moss", records={0: {"text": "green green", "prompt": None, "lang": None}})
    _, examples, _ = convert(tmp_path)
    assert text_of(examples["u0"]["text"]) == turn
    assert text_of(examples["u0"]["text_after_reference"]) == turn[turn.index("\n- Instruction:") :]
    assert "Instruction:\nprompt 2\narousal: 2\nsnr: 31.5\n- Tokens:" in text_of(examples["u2"]["text"])
    assert "- Language:\nen\n- Text:\ntext 2\n" in text_of(examples["u2"]["text"])


def test_the_template_is_the_users_to_change(tmp_path):
    moss_corpus(tmp_path / "moss", records={0: {"text": "{prompt}"}})
    fields = {"text": {"template": "[{lang}] {text}"}, "text_after_reference": None, "dur_s": {"kind": "number"}}
    _, examples, _ = convert(tmp_path, fields=fields)
    assert text_of(examples["u0"]["text"]) == "[en] {prompt}" and examples["u0"]["dur_s"] == 12 / 12.5


def test_scattered_rows_are_read_shard_by_shard(tmp_path, monkeypatch):
    _, expected = moss_corpus(tmp_path / "moss", count=600, shards=10)
    monkeypatch.setattr("converters.corpora.folders.UNIT_ROWS", 150)
    opened, open_file = collections.Counter(), files.open_file
    monkeypatch.setattr(files, "open_file", lambda path: opened.update([path]) or open_file(path))
    _, examples, _ = convert(tmp_path)
    assert len(examples) == 600
    assert_codes(examples, expected)
    assert max(count for path, count in opened.items() if path.endswith(".tar")) <= 10


@pytest.mark.parametrize(
    ("uid", "change", "reason"),
    [
        (0, lambda row: row.update(mode="karaoke"), "malformed"),
        (0, lambda row: row.pop("target_locator"), "malformed"),
        (0, lambda row: row["target_locator"].update(kind="zip"), "malformed"),
        (0, lambda row: row["target_locator"].update(size=1 << 40), "malformed"),
        (0, lambda row: row.update(uid="other"), "record_mismatch"),
        (0, lambda row: row.update(dur_s=9), "record_mismatch"),
        (0, lambda row: row["target_locator"].update(crop_frames=3), "frames_mismatch"),
        (0, lambda row: row["target_locator"].update(full_frames=3), "frames_mismatch"),
        (1, lambda row: row["reference_locator"].update(full_frames=5), "frames_mismatch"),
        (1, lambda row: row["target_locator"].update(member="9.txt"), "bad_locator"),
        (1, lambda row: row.update(reference_uid="u1"), "own_reference"),
        (1, lambda row: row.update(reference_evidence={}), "missing_reference"),
        (1, lambda row: row.pop("reference_locator"), "missing_reference"),
        (1, lambda row: row["reference_locator"].update(crop_start_frame=10), "bad_crop"),
        (1, lambda row: row["reference_locator"].update(crop_start_frame=12, crop_frames=None), "bad_reference"),
        (
            1,
            lambda row: row.update(reference_locator={"path": "shards/0.tar", "offset": 0, "size": 38 * 24}),
            "bad_reference",
        ),
        (2, lambda row: row.pop("conditioning_measurements"), "no_measurements"),
        (2, lambda row: row["target_locator"].update(size=100), "wrong_codebooks"),
        (2, lambda row: row["target_locator"].update(offset=row["target_locator"]["offset"] + 1), "code_out_of_range"),
        (3, lambda row: row["target_locator"].update(row_index=99), "bad_locator"),
        (3, lambda row: row["target_locator"].update(codes_field="n"), "wrong_type"),
    ],
)
def test_a_fault_of_one_row_rejects_that_row(tmp_path, uid, change, reason):
    rows, expected = moss_corpus(tmp_path / "moss")
    change(rows[uid])
    write_moss_index(tmp_path / "moss", rows)
    _, examples, rejected = convert(tmp_path)
    assert rejected == {rows[uid]["uid"]: reason} and len(examples) == 11
    assert_codes(examples, expected)
    (line,) = producers.read_lines(tmp_path / "out/rejects.jsonl")
    assert line["file"].endswith("records.jsonl") and line["place"] == f"line {uid + 1}"


def rewrite(change):
    return lambda folder, rows: (change(rows), write_moss_index(folder, rows))


def shift_offset(folder, rows):
    np.save(folder / "offsets.npy", np.load(folder / "offsets.npy") + 9 * (np.arange(13) == 5))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder, _: producers.flip(folder / "records.jsonl", 10), "records.jsonl: .* SHA-256"),
        (lambda folder, _: edit_json(folder / "manifest.json", samples=11), r"offsets.npy: .* 11 samples"),
        (lambda folder, _: edit_json(folder / "manifest.json", modes={"score": 12}), "modes is"),
        (lambda folder, _: edit_json(folder / "manifest.json", target_audio_hours=2.5), "target_audio_hours is"),
        (lambda folder, _: edit_json(folder / "manifest.json", records="../moss/records.jsonl"), "plain file name"),
        (lambda folder, _: (folder / "manifest.json").write_text("{"), "manifest.json: not valid JSON"),
        (lambda folder, _: np.save(folder / "offsets.npy", np.arange(13)), "offsets that rise from 0 to"),
        (lambda folder, _: np.save(folder / "offsets.npy", np.array([{}] * 13)), "nothing is unpickled"),
        (shift_offset, "line 5 by offsets.npy: not valid JSON"),
        (lambda folder, _: (folder / "shards/1.tar").unlink(), r"line 2: the file .*1.tar is missing"),
        (lambda folder, _: (folder / "shards/0.tar").write_bytes(b"\0" * 600), "0.tar"),
        (rewrite(lambda rows: rows[7].update(uid="u1")), "line 8: the uid 'u1' is in line 2 too"),
        (rewrite(lambda rows: rows[3]["target_locator"].update(codes_field="cel")), "Did you mean 'cell'"),
        (rewrite(lambda rows: rows[0]["target_locator"].update(path="http://127.0.0.1:1/a")), "expected a path"),
    ],
)
def test_a_broken_corpus_stops_the_conversion(tmp_path, damage, message):
    damage(tmp_path / "moss", moss_corpus(tmp_path / "moss")[0])
    with pytest.raises(DataError, match=message):
        convert(tmp_path)
    assert not (tmp_path / "out/manifest.json").exists()
