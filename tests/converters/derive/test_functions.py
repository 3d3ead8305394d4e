"""Fields that a function makes from stored fields."""

import io
import os
import sys
import types

import numpy as np
import pytest
import soundfile
import yaml

import converters
import jaxdata
from converters.formats.shards import Shards
from converters.jobs import processes
from tests.converters.jobs.support import HOP, recording
from tests.converters.sources import column, write
from tests.test_manual import blocks

TEXT = {"kind": "text", "tokenizer": "bytes"}
MODULE = """
import os

def log(values):
    with open("calls.log", "a") as file:
        file.write(f"{os.getpid()}\\n" * len(values))

def samples(waveforms):
    log(waveforms)
    if os.path.exists("fail") and max(map(len, waveforms)) > 1000:
        raise RuntimeError("out of memory")
    return [len(each) for each in waveforms]

def shout(texts):
    log(texts)
    return [text.upper() for text in texts]

def weights(texts):
    return [[0.5] * len(text) for text in texts]
"""


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """Makes the dataset `v1` of three shards, and the module `mine`. Counts the rows that its functions get."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "mine", raising=False)  # other tests have a module of this name
    monkeypatch.setattr(Shards, "sized", False)
    write(tmp_path / "mine.py", MODULE.encode())
    for first in (1, 5, 9):
        rows = [{"id": f"c{i}", "text": f"clip {i}", "audio": recording(i, i)[0]} for i in range(first, first + 4)]
        write(tmp_path / f"in/{first}.parquet", rows)
    converters.convert({"source": "in", "output": "v1", "id": "id", "fields": {"text": TEXT, "audio": "audio"}})

    log = write(tmp_path / "calls.log", b"")

    def count():
        lines = log.read_text().splitlines()
        log.write_text("")
        return len(lines)

    yield count
    sys.modules.pop("mine", None)
    converters.fields.functions._load.cache_clear()


def derive(fields, source="v1", output="v2", **keys):
    return converters.convert({"source": source, "output": output, "fields": fields, "workers": 1} | keys)


SAMPLES = {"n": {"kind": "number", "from": "audio", "function": "mine:samples"}}


def test_each_example_is_computed_once_though_the_job_fails_and_filters(tmp_path, calls):
    write(tmp_path / "fail", b"")
    with pytest.raises(jaxdata.DataError, match="out of memory"):
        derive(SAMPLES, filter={"n": {"min": 6 * HOP}})
    os.remove("fail")
    assert calls() == 12
    report = derive(SAMPLES, filter={"n": {"min": 6 * HOP}})
    assert (calls(), report.resumed, report.written, report.accounting["removed by the filter"]) == (4, 2, 7, 5)
    assert column(report, "n") == [len(each) for each in column(report, "audio")] == [HOP * i for i in range(6, 13)]
    assert (converters.convert("v2/config.yaml").status, calls()) == ("unchanged", 0)
    write(tmp_path / "mine.py", MODULE.replace("len(each)", "2 * len(each)").encode())
    with pytest.raises(jaxdata.ConfigError, match="code of the functions"):
        derive(SAMPLES, filter={"n": {"min": 6 * HOP}})


def test_a_function_that_has_imported_torch_gets_a_worker_for_each_gpu(calls, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2,7")
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(cuda=types.SimpleNamespace(device_count=lambda: 3)))
    run, seen = processes._Pool.run, []
    monkeypatch.setattr(processes._Pool, "run", lambda pool, settings, delay: seen.extend(settings) or run(pool, [], 0))
    derive(SAMPLES, workers=None)
    assert [each["CUDA_VISIBLE_DEVICES"] for each in seen if "CUDA_VISIBLE_DEVICES" in each] == ["2", "7"]


def test_the_function_that_a_dataset_or_an_export_names_is_never_called(tmp_path, calls):
    derive({"text": {"function": "mine:shout"}})
    calls()
    report = derive({"text": {"template": "<{text}>"}}, "v2", "v3")
    converters.export("v2", "parquet")
    again = converters.convert({"source": "parquet", "output": "again"})
    assert [bytes(column(each, "text")[0]) for each in (report, again)] + [calls()] == [b"<CLIP 1>", b"CLIP 1", 0]
    description = tmp_path / "parquet/.jaxdata/export.json"
    description.write_text(
        description.read_text().replace('"kind": "text"', '"kind": "text", "function": "mine:shout"')
    )
    with pytest.raises(jaxdata.DataError, match=r"sets fields\.text\.function"):
        converters.convert({"source": "parquet", "output": "other"})


def test_an_array_stays_as_long_as_the_stored_field_that_it_follows(calls):
    weights = {"kind": "array", "per": "text", "from": "text", "function": "mine:weights"}
    report = derive({"weights": weights})
    assert column(report, "weights")[0] == [0.5] * len("clip 1")
    converters.export("v2", "parquet")
    assert converters.convert({"source": "parquet", "output": "again"}).fingerprint == report.fingerprint
    for change in (None, {"template": "<{text}>"}):
        with pytest.raises(jaxdata.ConfigError, match=r"fields\.weights counts the tokens of text"):
            derive({"text": change}, "v2", "v3")
    derive({"text": {"template": "<{text}>"}}, "v1", "v3")
    with pytest.raises(jaxdata.DataError, match="wrong_length"):
        derive({"weights": weights}, "v3", "v4")


def test_the_manuals_filter_by_whispers_error_rate(tmp_path, monkeypatch):
    """Whisper hears some words in any sound. One transcript is what it hears, and the other is not."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    page = blocks("docs/changing.md")
    write(tmp_path / "asr.py", next(text for language, text in page if language == "python").encode())
    config = yaml.safe_load(next(text for language, text in page if language == "yaml" and "function" in text))
    samples, file = np.zeros(16000, np.float32), io.BytesIO()
    soundfile.write(file, samples, 16000, format="WAV")
    (heard,) = __import__("asr").Whisper()([samples])
    texts = [heard.upper() + "!", "Printing, in the only sense."]
    rows = [{"id": f"c{i}", "text": text, "audio": file.getvalue()} for i, text in enumerate(texts)]
    converters.convert(
        {"source": rows, "output": config["source"], "id": "id", "fields": {"text": TEXT, "audio": "audio"}}
    )
    report = converters.convert(config)
    assert [column(report, name) for name in ("id", "heard", "wer")] == [["c0"], [heard], [0]]


def test_a_function_in_the_callers_script_starts_no_worker(calls, monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "lengths", lambda texts: list(map(len, texts)), raising=False)
    run, seen = processes._Pool.run, []
    monkeypatch.setattr(processes._Pool, "run", lambda pool, settings, delay: seen.append(settings) or run(pool, [], 0))
    report = derive({"n": {"kind": "number", "from": "text", "function": "__main__:lengths"}}, workers=None)
    assert (column(report, "n")[0], seen[0]) == (len("clip 1"), [])


def test_a_name_that_the_function_never_gives_is_warned_of(calls):
    fields = {"loud": {"kind": "category", "from": "text", "function": "mine:shout"}}
    removed = {"loud": {"not": ["CLIP 1", "clip 2"]}}
    report = converters.convert({"source": "v1", "output": "v2", "fields": fields, "filter": removed})
    assert (report.written, report.warnings) == (11, ("filter: no example has the loud 'clip 2'. Is it misspelt?",))
