"""Arrays that run along another field, fields from a user's function, and a user's own kind."""

import sys

import numpy as np
import pytest

import converters
import jaxdata
from tests.converters.audio.sounds import audio_file, sound
from tests.converters.sources import CODES, column, convert, ledger, write

HERE = "tests.converters.fields.test_own_code"
TEXT = {"kind": "text", "tokenizer": "bytes"}


def test_an_array_has_one_value_for_each_token_or_frame(tmp_path):
    good = {"text": "ab", "codes": [[1] * 4] * 3, "weights": [0.5, 1], "top": [[1, -2]] * 3, "mask": [True, False]}
    faults = [
        {"weights": [1.0]},
        {"top": [[1, 2]] * 2},
        {"top": [[1, 2, 3]] * 3},
        {"weights": [1, 1e60]},
        {"top": [[1 << 40, 0]] * 3},
    ]
    fields = {"weights": {"kind": "array", "per": "text"}, "text": TEXT, "codes": CODES}
    fields |= {"top": {"kind": "array", "per": "codes"}, "mask": {"kind": "array", "per": "text", "optional": True}}
    rows = [good, *(good | each for each in faults), good | {"mask": None}]
    report = convert(rows, tmp_path / "out", fields, max_rejected=1)
    reasons = ["wrong_length", "wrong_length", "wrong_shape", "non_finite_number", "number_out_of_range"]
    assert [each["reason"] for each in ledger(report)] == reasons
    first = jaxdata.open(report.output)[0]
    assert (first["weights"].dtype, first["top"].dtype) == (np.float32, np.int32)
    assert [column(report, name) for name in ("weights", "top", "mask")] == [
        [[0.5, 1]] * 2,
        [good["top"]] * 2,
        [[1, 0], None],
    ]
    for per, message in [("txet", "Did you mean 'text'"), ("top", "tokens or frames")]:
        with pytest.raises(jaxdata.ConfigError, match=message):
            convert([good], tmp_path / "other", fields | {"weights": {"kind": "array", "per": per}})


def test_an_array_that_began_with_integers_is_never_rounded(tmp_path):
    shards = [write(tmp_path / f"{n}.jsonl", [{"w": [value]}] * 300) for n, value in enumerate([1, 0.5])]
    with pytest.raises(jaxdata.DataError, match="dtype=float32"):
        convert(shards, tmp_path / "out", {"w": "array"}, workers=1)


def shout(texts):
    assert len(texts) <= 3 and None not in texts
    return [text.upper() for text in texts]


def same_length(texts, others):
    return np.array([len(one) == len(other) for one, other in zip(texts, others, strict=True)])


class Embedder:
    def __call__(self, clips):
        return np.array([[len(clip), clip.dtype == np.float32] for clip in clips], np.float32)


def one_result(texts):
    return [1]


def test_a_function_gets_batches_of_values_and_later_fields_get_its_results(tmp_path):
    sentences = ["ab", "straße", None, "c", "d", "e"]
    loud = {"from": "sentence", "function": f"{HERE}:shout", "batch_size": 3, "optional": True}
    fields = {
        "text": TEXT | loud,
        "same": {"kind": "number", "from": ["sentence", "text"], "function": f"{HERE}:same_length", "optional": True},
        "voice": {"kind": "vector", "from": "audio", "function": f"{HERE}:Embedder", "sample_rate": 16000},
    }
    rows = [{"sentence": each, "audio": audio_file(sound(80 + n), 8000)} for n, each in enumerate(sentences)]
    rows.append({"sentence": "f", "audio": b"RIFF"})
    report = convert(write(tmp_path / "a.parquet", rows), tmp_path / "out", fields, max_rejected=1)
    assert column(report, "text") == [each and list(each.upper().encode()) for each in sentences]
    assert column(report, "same") == [1, 0, None, 1, 1, 1]
    assert (column(report, "voice"), report.rejected) == ([[160 + 2 * n, 1] for n in range(6)], 1)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("one_result", "a list of 2 results, found 1"),
        ("same_length", "failed on 2 rows from row 0"),
        ("absent", "cannot import"),
    ],
)
def test_a_function_that_fails_stops_the_conversion(tmp_path, function, message):
    with pytest.raises(jaxdata.Error, match=message):
        convert([{"n": "a"}] * 2, tmp_path, {"n": {"kind": "number", "function": f"{HERE}:{function}"}})


def test_an_edited_function_is_another_config(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    source, fields = write(tmp_path / "a.jsonl", [{"n": 1}]), {"n": {"kind": "number", "function": "edited:f"}}
    write(tmp_path / "edited.py", b"def f(values): return values")
    convert(source, tmp_path / "out", fields, workers=1)
    write(tmp_path / "edited.py", b"def f(values): return values  # and more")
    with pytest.raises(jaxdata.ConfigError, match=r"fields\.n\.function"):
        convert(source, tmp_path / "out", fields, workers=1)


DIGITS = b"""
from jaxdata.configuration import Strict
from jaxdata.fields import Field

class Digits(Field):
    class Options(Strict):
        scale: int = 1

    @classmethod
    def describe(cls, options):
        return {"dtype": "uint8"}

    @classmethod
    def convert(cls, cell, options):
        return [options.scale * int(char) for char in cell]
"""


def test_a_kind_of_the_users_converts_and_its_dataset_opens_without_it(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(write(tmp_path / "code/own_digits.py", DIGITS).parent)
    rows = [{"n": each, "score": 1} for each in ("12", "x", "9", "")]
    fields = {"n": {"kind": "own_digits:Digits", "scale": 100}, "score": "number"}
    with pytest.raises(jaxdata.ConfigError, match="Did you mean 'scale'"):
        convert(rows, tmp_path / "out", {"n": {"kind": "own_digits:Digits", "scales": 2}})
    report = convert(rows, tmp_path / "out", fields, max_rejected=1)
    del sys.modules["own_digits"]
    assert [each["reason"] for each in ledger(report)] == ["bad_value", "number_out_of_range"]
    derived = converters.convert({"source": report.output, "output": tmp_path / "new", "fields": {"score": None}})
    assert column(report, "n") == column(derived, "n") == [[100, 200], []]
    assert "own_digits" not in sys.modules
