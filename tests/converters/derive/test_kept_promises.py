"""What a derivation must not lose: a run's place, class numbers, corrections, removals and held-out data."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import converters
import jaxdata
from jaxdata.store.reading.snapshot import Snapshot
from tests.converters.jobs.support import stored_bytes
from tests.converters.sources import column, file_states, write

TOKENS = {"text": {"kind": "tokens", "vocab_size": 1000}}
TEXT = {"kind": "text", "tokenizer": "bytes"}
RUN = {"layout": {"parts": [{"text": "text"}]}, "batch": {"mode": "pad", "rows": 4, "length": 8}, "epochs": 2}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def add_shard(folder, first, fields=TOKENS):
    """Converts or appends 30 examples, whose tokens are 100 plus their number."""
    rows = [{"id": f"e{i}", "who": "gab"[i % 3], "text": [100 + i] * 3} for i in range(first, first + 30)]
    write(folder / f"in/{first}.jsonl", rows)
    return converters.convert({"source": "in", "output": "v1", "id": "id", "group": "who", "fields": fields})


def derive(source="v1", output="v2", **keys):
    return converters.convert({"source": source, "output": output} | keys)


def texts(report):
    return [bytes(tokens).decode() for tokens in column(report, "text")]


def state_after_a_step(source):
    batches = iter(jaxdata.Pipeline.from_config(RUN | {"sources": [source]}).host_batches(0, 1))
    next(batches)
    state = batches.get_state()
    batches.close()
    return state


def numbers_after_a_change(source, state):
    batches = jaxdata.Pipeline.from_config(RUN | {"sources": [source]}).change(state).host_batches(0, 1)
    return {token - 100 for batch in batches for token in batch["input_ids"][:, 0].tolist() if token}


@pytest.mark.parametrize("overwrite", [False, True])
def test_an_append_reaches_derived_datasets_and_their_runs(tmp_path, overwrite):
    write(tmp_path / "scores.jsonl", [{"id": f"e{i}", "score": i} for i in range(60)])
    steps = [("v1", "v2", {"filter": {"group": {"not": ["g"]}}}), ("v2", "v3", {"join": "scores.jsonl"})]
    add_shard(tmp_path, 0)
    for source, output, keys in steps:
        derive(source, output, **keys)
    state, shards = state_after_a_step("v3"), file_states(tmp_path / "v3/parts")
    add_shard(tmp_path, 30)
    for source, output, keys in steps:
        report = derive(source, output, overwrite=overwrite, **keys)
        fresh = derive(source, f"fresh-{output}", **keys)
        assert (report.status, report.written, report.fingerprint) == ("appended", 40, fresh.fingerprint)
        assert derive(source, output, **keys).status == "unchanged"
        assert converters.verify(output, deep=True).problems == []
    assert shards.items() <= file_states(tmp_path / "v3/parts").items()
    assert numbers_after_a_change("v3", state) == {i for i in range(60) if i % 3}


def test_a_run_follows_a_longer_list_of_removals_and_never_a_shorter_one(tmp_path):
    add_shard(tmp_path, 0)
    first = derive(filter={"group": {"not": ["g"]}})
    state = state_after_a_step("v2")
    derive(filter={"group": {"not": ["g", "a"]}}, overwrite=True)
    assert numbers_after_a_change("v2", state) == set(range(2, 30, 3))
    derive(filter={"group": {"not": ["a"]}}, overwrite=True)
    assert first.fingerprint not in Snapshot("v2").manifest.ancestors
    with pytest.raises(jaxdata.StateError):
        numbers_after_a_change("v2", state)


@pytest.mark.parametrize("keys", [{}, {"filter": {"id": {"not": ["e5"]}}}])
def test_classes_keep_their_numbers_unless_all_are_renamed(tmp_path, keys):
    add_shard(tmp_path, 0, TOKENS | {"who": "category"})
    derive(join=write(tmp_path / "one.csv", b"id,who\ne0,A\n"), **keys)
    assert jaxdata.open("v2").fields["who"].classes == ("a", "b", "g", "A")
    pseudonyms = [{"id": f"e{i}", "who": f"voice {i % 3}"} for i in range(30)]
    derive(output="v3", join=write(tmp_path / "all.jsonl", pseudonyms), **keys)
    assert jaxdata.open("v3").fields["who"].classes == ("voice 0", "voice 1", "voice 2")


def test_a_joined_column_corrects_the_text_that_reads_it_or_is_refused(tmp_path):
    rows = [{"id": f"e{i}", "speaker": "ann", "sentence": "helo"} for i in range(2)]
    fields = {"text": TEXT | {"template": "[{speaker}] {sentence}"}, "speaker": "string"}
    converters.convert({"source": rows, "output": "v1", "id": "id", "fields": fields})
    with pytest.raises(jaxdata.ConfigError, match="made from the columns speaker, sentence"):
        derive(join=write(tmp_path / "a.csv", b"id,text\ne0,hello\n"))
    assert texts(derive(join=write(tmp_path / "b.csv", b"id,sentence\ne0,hello\n"))) == ["[ann] hello", "[ann] helo"]
    report = derive(output="v3", join=write(tmp_path / "c.csv", b"id,speaker\ne1,bo\n"))
    assert (texts(report), column(report, "speaker")) == (["[ann] helo", "[bo] helo"], ["ann", "bo"])


@pytest.mark.parametrize("name", ["text", "transcript"])
def test_a_tokenizer_takes_joined_transcripts_and_leaves_no_column_out(tmp_path, name):
    converters.convert({"source": [{"id": "a", "n": 1}], "output": "v1", "id": "id", "fields": {"n": "number"}})
    report = derive(join=write(tmp_path / "t.jsonl", [{"id": "a", name: "hello", "score": 2}]), tokenizer="bytes")
    assert (texts(report), column(report, "score")) == (["hello"], [2])


def test_the_export_of_a_derived_dataset_has_the_text_and_takes_corrections(tmp_path):
    rows = [{"id": f"e{i}", "speaker": "ann", "text": "helo"} for i in range(2)]
    fields = {"text": TEXT | {"template": "[{speaker}] {text}"}}
    converters.convert({"source": rows, "output": "v1", "id": "id", "fields": fields})
    derive(filter={"id": {"not": ["e1"]}})
    path = tmp_path / "parquet" / converters.export("v2", "parquet").files[0]
    table = pq.read_table(path)
    assert table["text"].to_pylist() == ["helo"]
    pq.write_table(table.set_column(table.column_names.index("text"), "text", pa.array(["hello"])), path)
    assert texts(derive("parquet", "again")) == ["[ann] hello"]


@pytest.mark.parametrize("name", ["../mine.py", "/mine.py", "listening/../manifest.json", "config.yaml"])
def test_a_listening_sample_cannot_name_another_file(tmp_path, name):
    add_shard(tmp_path, 0)
    index = {"examples": [{"id": "e0", "split": "train", "reference": None}], "clips": {"e0": {"a": {"file": name}}}}
    write(tmp_path / "v1/listening/index.json", json.dumps(index).encode())
    with pytest.raises(jaxdata.DataError, match="no listening sample"):
        derive(output="project/v2", split={"val": 0})
    assert not (tmp_path / "project/mine.py").exists()


@pytest.mark.parametrize("steps", [["join"], ["template", "drop"]])
def test_text_that_was_redacted_or_dropped_is_in_no_file(tmp_path, steps):
    rows = [{"id": f"e{i}", "text": f"card SECRET{i}", "codes": [[i] * 4] * 200} for i in range(20)]
    fields = {"text": TEXT, "codes": {"kind": "codes", "codebook_size": 99, "axes": "frames_first"}}
    converters.convert({"source": rows, "output": "v1", "id": "id", "fields": fields})
    changes = {
        "join": {"join": write(tmp_path / "t.jsonl", [{"id": row["id"], "text": "card"} for row in rows])},
        "template": {"fields": {"text": {"template": "<{text}>"}}},
        "drop": {"fields": {"text": None}},
    }

    def holds_a_secret():
        stored = stored_bytes(tmp_path / "v1")
        return b"SECRET" in stored or "SECRET".encode("utf-16-le") in stored

    assert holds_a_secret()
    for step in steps:
        report = derive(output="v1", overwrite=True, **changes[step])
    assert (holds_a_secret(), column(report, "codes")) == (False, [row["codes"] for row in rows])


def test_a_new_split_leaves_held_out_examples_held_out(tmp_path):
    for name in ("train", "test", "dev"):
        write(tmp_path / f"in/{name}.jsonl", [{"id": f"{name}{i}", "text": f"{name} {i}"} for i in range(100)])
    converters.convert({"source": "in", "output": "v1", "id": "id", "tokenizer": "bytes"})

    def origins(split):
        return sorted({each["id"].rstrip("0123456789") for each in jaxdata.open("v1", split)})

    first = derive(output="v1", overwrite=True, split={"val": 0.3, "dev": 0.1})
    assert [origins(split) for split in ("train", "val", "test", "dev")] == [
        ["train"],
        ["train"],
        ["test"],
        ["dev", "train"],
    ]
    second = derive(output="v1", overwrite=True, split={"val": 0.1, "dev": 0.01})
    assert (origins("train"), second.splits["test"]) == (["train"], 100)
    assert second.splits["val"] < first.splits["val"] and second.splits["dev"] >= first.splits["dev"]
    derive(output="v1", overwrite=True, split={"test": 0})
    assert origins("train") == ["test", "train"]


def test_a_removed_name_matches_however_it_is_composed_and_takes_no_null_along(tmp_path):
    rows = [{"who": who, "text": [number]} for number, who in enumerate(["Zoe\u0308", "ann", None])]
    fields = TOKENS | {"who": {"kind": "string", "optional": True}}
    converters.convert({"source": rows, "output": "v1", "group": "who", "fields": fields})
    for key in ("group", "who"):
        for name in ("Zoe\u0308", "Zo\u00eb"):
            listed = {"file": str(write(tmp_path / "removed.txt", name.encode()))}
            assert column(derive(filter={key: {"not": listed}}, overwrite=True), "text") == [[1], [2]]


def test_an_append_of_which_nothing_passes_changes_no_example(tmp_path):
    add_shard(tmp_path, 0)
    first = derive(filter={"id": ["e1", "e2"]})
    add_shard(tmp_path, 30)
    reports = [derive(filter={"id": ["e1", "e2"]}) for _ in range(2)]
    assert [(each.status, each.fingerprint) for each in reports][1] == ("unchanged", first.fingerprint)
    assert converters.verify("v2", deep=True).problems == []


def test_raw_text_can_be_left_behind(tmp_path):
    converters.convert({"source": [{"text": "hello"}], "output": "v1", "fields": {"text": TEXT}})
    derive(raw_text=False)
    report = derive("v2", "v3", fields={"text": {"template": "<{text}>"}})
    assert [len(list(tmp_path.glob(f"{name}/parts/*.text*"))) for name in ("v1", "v2", "v3")] == [1, 0, 0]
    assert (texts(report), converters.convert("v3/config.yaml").status) == (["<hello>"], "unchanged")


def test_a_second_held_out_split_gets_its_share_of_what_is_left():
    rows = [{"text": [i]} for i in range(1000)]
    converters.convert({"source": rows, "output": "v1", "fields": TOKENS, "split": {"test": 0.2}})
    report = derive(split={"val": 0.2})
    assert [each["id"] for each in jaxdata.open("v2", "test")] == [each["id"] for each in jaxdata.open("v1", "test")]
    assert 120 < report.splits["val"] < 200


def test_a_split_that_was_drawn_beside_a_published_one_can_be_drawn_again(tmp_path):
    for name in ("train", "test"):
        write(tmp_path / f"in/{name}.jsonl", [{"text": [i]} for i in range(100)])
    config = {"source": "in", "fields": TOKENS}
    converters.convert(config | {"output": "v1", "split": {"val": 0.5}})
    fresh = converters.convert(config | {"output": "fresh", "split": {"val": 0.1}})
    assert (derive(split={"val": 0.1}).fingerprint, fresh.splits["test"]) == (fresh.fingerprint, 100)


def test_a_dataset_that_lost_examples_in_place_takes_new_files_and_never_those_examples(tmp_path):
    add_shard(tmp_path, 0)
    for name in "ga":
        derive(output="v1", overwrite=True, filter={"group": {"not": [name]}})
    state = state_after_a_step("v1")
    with pytest.raises(jaxdata.ConfigError, match=r"would bring back.*append: true"):
        add_shard(tmp_path, 30)
    config = {"source": "in", "output": "v1", "id": "id", "group": "who", "fields": TOKENS, "append": True}
    assert converters.convert(config).written == 40
    write(tmp_path / "in/again.jsonl", [{"id": "e0", "who": "g", "text": [100]}])
    with pytest.raises(jaxdata.DataError, match="'e0' was removed"):
        converters.convert(config)
    assert numbers_after_a_change("v1", state) == {*range(2, 30, 3), *range(30, 60)}
    assert converters.verify("v1", deep=True).problems == []
