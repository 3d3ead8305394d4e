import os
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import converters
import jaxdata
from converters.exports import writer
from jaxdata.audio.wav import wav_bytes
from jaxdata.cli import main
from tests import fixtures
from tests.converters.sources import CODES, clips, convert, train_tokenizer
from tests.test_manual import blocks


def speech_rows():
    rng, rows = np.random.default_rng(0), []
    for i in range(12):
        sound = rng.integers(-999, 999, 300 + i) / (32768 if i % 2 else 1001)
        rows.append(
            {
                "name": f"clip-{i}",
                "subset": ["train", "dev-clean", "train", "val"][i % 4],
                "speaker": None if i == 0 else f"s{i % 4}",
                "transcript": f"The Stone </s> {i}",
                "lang": ["en", None][i % 2],
                "codes": rng.integers(0, 1024, (4, 4)),
                "latents": rng.normal(size=(i + 1, 3)).astype(np.float16),
                "voice": None if i % 3 else rng.normal(size=2).astype(np.float32),
                "words": [["the", [0, 0.5]], ["stone", [0.5, 0.75], "B"], ["paper", [1, 2]]][: i % 4],
                "ids": [1, 2, i],
                "mask": [0, 1, 1],
                "audio": wav_bytes(sound, 8000, as_float=True),
                "score": None if i == 2 else i / 3,
                "mood": ["sad", None, "glad"][i % 3],
                "split": "a field, and not the split",
            }
        )
    return rows


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    train_tokenizer(folder / "tokenizer")
    text = {"kind": "text", "tokenizer": str(folder / "tokenizer")}
    fields = {
        "text": text | {"from": "transcript", "language_from": "lang"},
        "prompt": text | {"template": "{{{speaker}}} says {transcript}</s>", "defaults": {"speaker": "nobody"}},
        "codes": CODES | {"axes": "codebooks_first", "frame_rate": 12.5},
        "latents": {"kind": "latents", "axes": "frames_first"},
        "voice": {"kind": "vector", "optional": True},
        "words": text | {"kind": "words"},
        "ids": {"kind": "tokens", "loss_mask": "mask"},
        "audio": {"kind": "audio", "sample_rate": 16000},
        "score": {"kind": "number", "optional": True},
        "mood": {"kind": "category", "optional": True},
        "split": "string",
    }
    keys = {"id": "name", "split": "subset", "group": "speaker", "fields": fields}
    path = converters.convert({"source": speech_rows(), "output": folder / "data"} | keys).output
    return path, writer.export(path, folder / "export").output


def test_converting_an_export_gives_the_same_dataset(exported, tmp_path):
    path, export = exported
    again = jaxdata.open(converters.convert({"source": export, "output": tmp_path}).output)
    np.testing.assert_equal(list(again), list(jaxdata.open(path)))
    assert again.fingerprint == jaxdata.open(path).fingerprint


def test_pandas_and_datasets_read_it_as_it_is(exported, tmp_path):
    import datasets
    import pandas

    path, export = exported
    frame = pandas.read_parquet(export).sort_values("record")
    for found, row, example in zip(frame.to_dict("records"), speech_rows(), jaxdata.open(path), strict=True):
        assert (found["id"], found["split_"], found["text"]) == (row["name"], row["subset"], row["transcript"])
        assert found["text_tokens"].tolist() == example["text"].tolist() and found["audio"]["bytes"][:4] == b"RIFF"
        np.testing.assert_array_equal(np.stack(found["codes"]), row["codes"].T)
    splits = datasets.load_dataset(export, cache_dir=str(tmp_path))
    assert {name: len(each) for name, each in splits.items()} == {"train": 6, "dev_clean": 3, "val": 3}
    assert splits["val"][0]["group"] == "s3" and splits["val"][0]["ids_loss"] == [False, True, True]


def test_references_and_the_order_survive_many_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_FILE_SET_BYTES", 4000)
    rows = [row | {"group": None, "split": ["train", "val", None][i % 3]} for i, row in enumerate(fixtures.clips(40))]
    path = fixtures.write(tmp_path / "data", rows, per_part=5)
    done = writer.export(path, tmp_path / "export")
    assert done.examples == 27 and len(done.files) > 6
    assert pq.read_table(done.output).num_rows == 40
    again = converters.convert({"source": done.output, "output": tmp_path / "again", "workers": 1})
    assert again.fingerprint == jaxdata.open(path).fingerprint


def test_text_without_its_raw_form_is_decoded_and_converts_by_its_ids(tmp_path):
    shutil.unpack_archive(os.path.dirname(fixtures.__file__) + "/released/format-1.tar.xz", tmp_path, filter="data")
    export = writer.export(tmp_path / "a", tmp_path / "export").output
    assert set(pq.read_table(export)["text"].to_pylist()) == {"w", "wo", "wor", "word"}
    again = converters.convert({"source": export, "output": tmp_path / "again"}).output
    np.testing.assert_equal(list(jaxdata.open(again)), list(jaxdata.open(tmp_path / "a")))


def test_no_one_elses_file_is_replaced(tmp_path):
    path = fixtures.write(tmp_path / "data", fixtures.clips(3))
    with pytest.raises(jaxdata.ConfigError, match="holds other files"):
        writer.export(path, path, overwrite=True)
    first = writer.export(path, tmp_path / "export")
    with pytest.raises(jaxdata.ConfigError, match="--overwrite"):
        writer.export(path, tmp_path / "export")
    assert writer.export(path, tmp_path / "export", overwrite=True) == first
    (tmp_path / "export/notes.txt").touch()
    with pytest.raises(jaxdata.ConfigError, match=r"notes\.txt"):
        writer.export(path, tmp_path / "export", overwrite=True)


def test_the_commands_and_the_code_of_the_page_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    original = convert(clips(5), "data/speech")
    for language, text in blocks("docs/exporting.md"):
        if language == "sh":
            assert {CliRunner().invoke(main, line.split()[1:]).exit_code for line in text.splitlines()} == {0}
        else:
            exec(text, {})
    assert jaxdata.open("data/speech-again").fingerprint == original.fingerprint


def test_only_the_chosen_fields_are_written(tmp_path):
    fields = {"text": {"kind": "text", "tokenizer": "bytes"}, "speaker": "string", "n": "number"}
    convert([{"text": "hi", "speaker": "ann", "n": 3}], tmp_path / "data", fields)
    arguments = ["export", str(tmp_path / "data"), "-o", str(tmp_path / "export"), "--fields"]
    assert "Did you mean 'text'" in CliRunner().invoke(main, [*arguments, "txet"]).output
    assert CliRunner().invoke(main, [*arguments, "n,text"]).exit_code == 0
    again = converters.convert({"source": tmp_path / "export", "output": tmp_path / "again"})
    assert list(jaxdata.open(again.output).fields) == ["n", "text"]
