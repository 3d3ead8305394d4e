"""`jaxdata audit`, and the report's warning of leaks. The oracle is plain Python over the source rows."""

import io
import random

import numpy as np
import pyarrow.parquet as pq
import pytest
import soundfile
from click.testing import CliRunner

import converters
import jaxdata
from converters.audio import CodecInfo
from converters.formats.shards import Shards
from jaxdata.cli import main
from tests.converters.sources import convert, write

RATE = 8000
TEXT = {"kind": "text", "tokenizer": "bytes"}
CODES = {"kind": "codes", "from": "audio", "codec": f"{__name__}:Blind"}


class Blind:
    """A codec whose codes say nothing of the audio but its length."""

    info = CodecInfo("blind", "blind-1", RATE, 80, 1, 4, 0)

    def __init__(self, codebooks=None, device="auto"):
        pass

    def encode(self, waveforms):
        return [(np.zeros((len(samples) // 100, 1), np.int64), None) for samples in waveforms]


def clip(seed, seconds=1.0, gain=0.1, format="WAV"):
    samples = np.random.default_rng(seed).normal(0, gain, int(seconds * RATE)).clip(-1, 1)
    file = io.BytesIO()
    soundfile.write(file, (samples * 32767).astype(np.int16), RATE, format=format)
    return file.getvalue()


def found(path, **options):
    table = converters.audit(path, **options)
    assert table.column_names == ["id", "finding", "detail"]
    return [(row["id"], row["finding"]) for row in table.to_pylist()]


@pytest.fixture
def speech(tmp_path):
    """All clips have one transcript, as when many speakers read the same sentence."""
    clips = {
        "good": clip(0),
        "copy": clip(0, format="FLAC"),
        "zeros": clip(1, gain=0),
        "quiet": clip(2, gain=0.005),
        "loud": clip(3, gain=1),
        "wordy": clip(4, 0.5),
        "terse": clip(5, 20),
        "seen": clip(6),
        "held": clip(6),
    }
    rows = [{"id": id, "text": "good day", "split": "train", "audio": audio} for id, audio in clips.items()]
    rows[5]["text"], rows[8]["split"] = "word " * 300, "test"
    return write(tmp_path / "in.parquet", rows)


SPEECH_FINDINGS = [
    *[("copy", "duplicate"), ("zeros", "silent"), ("loud", "clipped")],
    *[("wordy", "text_rate"), ("terse", "text_rate"), ("seen", "leak")],
]


@pytest.mark.parametrize("audio", [{"codes": CODES}, {"audio": "audio"}])
def test_each_fault_of_speech_is_found_in_codes_and_waveforms_and_after_changes(tmp_path, speech, audio):
    keys = {"id": "id", "split": "split"}
    report = convert(speech, tmp_path / "v1", {"text": TEXT} | audio, **keys)
    assert found(report.output) == SPEECH_FINDINGS
    assert ["1 held-out example equals" in each and "'held'" in each for each in report.warnings] == [True]
    assert len([each for each in found(report.output, compare=["text"]) if each[1] == "leak"]) == 7

    convert(speech, tmp_path / "v1", {"text": "string"} | audio, overwrite=True, **keys)
    assert found(report.output) == SPEECH_FINDINGS
    change = {"source": report.output, "output": tmp_path / "v2", "tokenizer": "bytes"}
    derived = converters.convert(change | {"filter": {"id": {"not": ["quiet", "zeros"]}}})
    assert found(derived.output) == [each for each in SPEECH_FINDINGS if each[0] != "zeros"]


def test_the_command_writes_a_table_that_a_filter_takes(tmp_path, speech):
    convert(speech, tmp_path / "v1", {"text": TEXT, "codes": CODES}, id="id", split="split")
    table = tmp_path / "findings.parquet"
    result = CliRunner().invoke(main, ["audit", str(tmp_path / "v1"), "-o", str(table)], catch_exceptions=False)
    assert "such as 'seen': the same codes as held in test" in result.output
    assert pq.read_table(table) == converters.audit(tmp_path / "v1")
    change = {"source": tmp_path / "v1", "output": tmp_path / "v2", "filter": {"id": {"not": {"file": str(table)}}}}
    clean = converters.convert(change)
    assert [each["id"] for each in jaxdata.open(clean.output)] == ["good", "quiet", "held"]
    assert (found(clean.output), clean.warnings) == ([], ())
    change |= {"output": tmp_path / "v3", "filter": {"id": {"not": converters.audit(tmp_path / "v1")}}}
    assert converters.convert(change).fingerprint == clean.fingerprint
    assert converters.convert(tmp_path / "v3/config.yaml").status == "unchanged"


@pytest.mark.parametrize("seed", range(3))
def test_duplicates_of_text_equal_those_of_plain_python(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("converters.auditing.duplicates.KEYS_IN_MEMORY", 40)
    monkeypatch.setattr(Shards, "sized", False)
    rng, splits = random.Random(seed), ["test", "val", "train"]
    rows = [
        {"id": f"e{i}", "text": f"text {rng.randrange(150)}", "url": f"u{i}", "split": rng.choice(splits + splits[2:])}
        for i in range(200)
    ]
    for first in range(0, 200, 50):
        write(tmp_path / f"in/{first:03}.jsonl", rows[first : first + 50])
    fields = {"text": TEXT, "url": "string"} | ({"again": TEXT | {"from": "text"}} if seed else {})
    report = convert(tmp_path / "in", tmp_path / "out", fields, id="id", split="split", workers=1)

    kept = {}
    for row in sorted(rows, key=lambda row: splits.index(row["split"])):
        kept.setdefault(row["text"], row)
    repeats = [row for row in rows if kept[row["text"]] is not row]
    expected = [(row["id"], "duplicate" if row["split"] == kept[row["text"]]["split"] else "leak") for row in repeats]
    assert found(report.output) == expected
    trained = {row["text"] for row in rows if row["split"] == "train"}
    leaked = sum(row["split"] != "train" and row["text"] in trained for row in rows)
    assert report.warnings[0].startswith(f"{leaked} held-out examples equal")


def test_ready_made_codes_are_compared_and_the_summary_says_what_was_not_checked(tmp_path):
    rows = [{"id": id, "text": id, "codes": [[code]] * 5} for id, code in zip("abc", (1, 2, 1), strict=True)]
    codes = {"kind": "codes", "codebook_size": 4, "axes": "frames_first"}
    report = convert(rows, tmp_path / "out", {"text": TEXT, "codes": codes}, id="id")
    assert found(report.output) == [("c", "duplicate")]
    said = CliRunner().invoke(main, ["audit", report.output]).output
    assert "not checked for 3 clips" in said and "no `frame_rate`" in said


def test_a_last_token_of_zero_is_not_taken_for_a_records_padding(tmp_path):
    rows = [{"text": [5], "split": "train"}, {"text": [5, 0], "split": "test"}]
    report = convert(rows, tmp_path / "out", {"text": {"kind": "tokens", "vocab_size": 9}}, split="split")
    assert (found(report.output), report.warnings) == ([], ())
