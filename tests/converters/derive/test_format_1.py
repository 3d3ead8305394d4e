"""Datasets that the release of format 1 converted, with their configs, sources and tokenizers."""

import itertools
import pathlib
import shutil

import pytest

import converters
import jaxdata
from jaxdata.store.format.manifest import FORMAT_VERSION
from jaxdata.store.reading.snapshot import Snapshot
from tests.converters.sources import as_stored, clips, column, examples, file_states, ledger, write

ROWS = clips(12)
ROWS[0]["text"] = "  Paper\tSTONE </s> \n"


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    """`old` has a template and a tokenizer that loses nothing. That of `lossy` lowers the case."""
    shutil.unpack_archive(pathlib.Path(__file__).with_name("format-1.tar.xz"), tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["old", "inferred"])
def test_its_conversion_finds_nothing_to_do_and_then_appends(tmp_path, name):
    before = file_states(tmp_path / name)
    first = converters.convert(f"{name}.yaml")
    assert (first.status, file_states(tmp_path / name)) == ("unchanged", before)
    earlier = examples(first)
    write(tmp_path / "in/1.jsonl", [*clips(5, prefix="more"), {"id": "worse"}])
    report = converters.convert(f"{name}.yaml")
    assert (report.status, examples(report)[:12], len(ledger(report))) == ("appended", earlier, 2)
    assert column(report, "codes")[12:] == [row["codes"] for row in clips(5)]
    assert converters.verify(name, deep=True).ok


def test_text_is_recovered_from_tokens_where_that_is_exact_and_from_raw_text_once_appended(tmp_path):
    more = clips(2, prefix="more")
    write(tmp_path / "in/1.jsonl", more)
    converters.convert("old.yaml")
    fields = {"text": {"tokenizer": "bytes", "from": "text"}, "lowered": None, "speaker": None}
    report = converters.convert(
        {"source": "old", "output": "new", "fields": fields, "filter": {"id": {"not": "clip-5"}}}
    )
    assert examples(report) == as_stored(ROWS[:5] + ROWS[6:] + more)


def test_text_that_a_tokenizer_changed_is_refused_unless_a_table_supplies_it(tmp_path):
    config = {"source": "lossy", "output": "new", "tokenizer": "bytes"}
    with pytest.raises(jaxdata.ConfigError, match=r"cannot be recovered exactly.*normalises"):
        converters.convert(config)
    report = converters.convert(config | {"join": write(tmp_path / "texts.jsonl", ROWS), "fields": {"text": {}}})
    assert examples(report) == [{"id": row["id"], "text": list(row["text"].encode())} for row in ROWS]


def test_a_score_shares_its_files(tmp_path):
    table = write(tmp_path / "t.jsonl", [{"id": row["id"], "score": n} for n, row in enumerate(ROWS)])
    report = converters.convert({"source": "old", "output": "new", "join": table})
    (part,) = tmp_path.glob("old/parts/*.array_record")
    assert part.samefile(tmp_path / "new/parts" / part.name)
    shutil.rmtree("old")
    assert (column(report, "score"), column(report, "codes")) == (list(range(12)), [row["codes"] for row in ROWS])
    assert converters.verify("new", deep=True).ok


def test_an_upgrade_keeps_the_shards_the_batches_and_the_conversion(tmp_path):
    run = {"sources": ["old"], "layout": {"parts": [{"text": "text"}]}, "batch": {"rows": 2, "length": 64}}
    batches = iter(jaxdata.Pipeline.from_config(run).host_batches(0, 1))
    next(batches)
    state, shards = batches.get_state(), file_states(tmp_path / "old/parts")
    reader, index = jaxdata.open("old"), file_states(tmp_path / "old/index")
    assert [converters.upgrade("old", workers=1) for _ in range(2)] == [True, False]
    assert (Snapshot("old").manifest.format_version, file_states(tmp_path / "old/parts")) == (FORMAT_VERSION, shards)
    assert reader.by_id("clip-3")["codes"].tolist() == ROWS[3]["codes"]
    resumed = iter(jaxdata.Pipeline.from_config(run).host_batches(0, 1))
    resumed.set_state(state)
    assert [each["input_ids"].tolist() for each in itertools.islice(resumed, 5)] == [
        each["input_ids"].tolist() for each in itertools.islice(batches, 5)
    ]
    assert converters.convert("old.yaml").status == "unchanged"
    write(tmp_path / "in/1.jsonl", clips(5, prefix="more"))
    assert (converters.convert("old.yaml").written, converters.verify("old", deep=True).problems) == (17, [])
    assert index.items() <= file_states(tmp_path / "old/index").items()
