"""A dataset as the source. The oracle is a fresh conversion of rows that were changed in plain Python."""

import json
import pathlib
import random
import re
import shlex
import shutil

import pandas as pd
import pytest
import yaml
from click.testing import CliRunner

import converters
import jaxdata
from converters.formats.shards import Shards
from jaxdata.cli import main
from jaxdata.store.format.manifest import read_manifest
from jaxdata.store.io.location import Location
from jaxdata.store.reading.snapshot import Snapshot
from tests.converters.jobs.support import CODEC, OTHER_CODEC, contents, recording, stops_of, stored_bytes
from tests.converters.sources import column, examples, file_states, ledger, train_tokenizer, write

TEXT = {"kind": "text", "tokenizer": "bytes"}
CODES = {"kind": "codes", "from": "audio", "codec": CODEC}
FIELDS = {"text": TEXT | {"from": "sentence"}, "codes": CODES, "speaker": "string", "age": "number"}
ROWS = [
    {"id": f"c{i}", "sentence": f"çay number {i:02}!", "speaker": f"s{i // 4}", "age": i, "audio": recording(i, 30)[0]}
    for i in range(24)
]


def converted(rows, folder, fields=FIELDS, **keys):
    """A part for each eight rows."""
    for first in range(0, len(rows), 8):
        write(folder.with_suffix(".in") / f"{first:02}.parquet", rows[first : first + 8])
    config = {"source": folder.with_suffix(".in"), "output": folder, "id": "id", "group": "speaker", "fields": fields}
    return converters.convert(config | keys)


@pytest.fixture
def derive(tmp_path, encoded):
    """Derives `new` from `old`, and checks that no clip is encoded and that the result verifies."""
    converted(ROWS, tmp_path / "old")

    def run(**keys):
        encoded()
        report = converters.convert({"source": tmp_path / "old", "output": tmp_path / "new"} | keys, folder=tmp_path)
        assert encoded() == 0
        assert report.status == "partial" or converters.verify(report.output, deep=True).problems == []
        return report

    return run


def scores(rows=ROWS):
    return [{"id": row["id"], "score": row["age"] / 4} for row in reversed(rows)]


def inodes(folder, pattern="parts/*.array_record"):
    return {path.stat().st_ino for path in folder.glob(pattern)}


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "csv", "tsv"])
def test_a_score_joins_from_any_table_and_no_record_is_written(tmp_path, derive, suffix):
    table = tmp_path / f"scores.{suffix}"
    if suffix in ("csv", "tsv"):
        separator = "," if suffix == "csv" else "\t"
        pd.DataFrame(scores()).to_csv(table, sep=separator, encoding="utf-8-sig", lineterminator="\r\n")
    else:
        write(table, scores())
    report = derive(join=table.name)
    scored = [row | {"score": row["age"] / 4} for row in ROWS]
    assert report.fingerprint == converted(scored, tmp_path / "fresh", FIELDS | {"score": "number"}).fingerprint
    assert (report.warnings, inodes(tmp_path / "new")) == ((), inodes(tmp_path / "old"))
    before = file_states(tmp_path / "new")
    assert derive(join=table.name).status == converters.convert(tmp_path / "new/config.yaml").status == "unchanged"
    assert file_states(tmp_path / "new") == before
    shutil.rmtree(tmp_path / "old")
    assert column(report, "score") == [row["score"] for row in scored]


def test_missing_and_left_over_ids_are_reported_and_cost_no_example(tmp_path, derive):
    table = [row | {"sentence": "mended", "age": 99} for row in [*scores(ROWS[2:]), {"id": "stranger", "score": 1}]]
    report = derive(join=write(tmp_path / "t.jsonl", table), fields={"score": "number", "text": {}, "age": {}})
    assert [(row["score"], row["age"], bytes(row["text"]).decode()) for row in examples(report)[1:3]] == [
        (None, 1, ROWS[1]["sentence"]),
        (0.5, 99, "mended"),
    ]
    missing, left_over = report.warnings
    assert ("2 ids are missing" in missing, "'c0', 'c1'" in missing, "'stranger'" in left_over) == (True,) * 3
    listed = pathlib.Path(missing.rpartition("See ")[2].removesuffix(".")).read_text().splitlines()
    assert [json.loads(line)["id"] for line in listed] == ["c0", "c1", "stranger"]

    strict = {"join": "t.jsonl", "fields": {"score": {"kind": "number", "optional": False}}, "overwrite": True}
    with pytest.raises(jaxdata.DataError, match=r"2 of 24 rows were rejected"):
        derive(**strict)
    report = derive(**strict, max_rejected=0.1)
    assert ([line["id"] for line in ledger(report)], column(report, "age")) == (["c0", "c1"], list(range(2, 24)))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"join": "twice.jsonl"}, "'c3' is in .* more than once"),
        ({"join": "strangers.jsonl"}, "no id of .* such as '7'.* such as 'c0'"),
        ({"join": "keyed.jsonl"}, "no column 'id'.*id: COLUMN"),
        ({"join": "broken.jsonl"}, "cannot read .*line 2"),
        ({"join": "commas.csv"}, "column score of .*have a comma"),
        ({"join": "error.csv"}, "(?s)1 of 24 rows were rejected.*#DIV/0!"),
        ({"join": "nan.parquet"}, "1 of 24 rows were rejected"),
        ({"join": "scores.jsonl", "fields": {"scroe": "number"}}, "Did you mean 'score'"),
        ({"fields": {"txet": {"tokenizer": "bytes"}}}, "Did you mean 'text'"),
        ({"fields": {"spaeker": None}}, "Did you mean 'speaker'"),
        ({"filter": {"group": {"not": ["s77"]}}}, "no example .* has the group 's77'"),
        ({"filter": {"age": {"min": 100}}}, "no example .* passes"),
        ({"codec": OTHER_CODEC}, "stores no audio"),
        ({"append": True}, "takes no `append`"),
        ({"source": ["old", "old"]}, "must be the only source"),
        ({"source": "old.in", "filter": {"age": {"min": 1}}}, "`filter` changes a dataset"),
    ],
)
def test_a_mistake_is_named_and_publishes_nothing(tmp_path, derive, keys, message):
    write(tmp_path / "scores.jsonl", scores())
    write(tmp_path / "twice.jsonl", scores() + scores(ROWS[3:4]))
    write(tmp_path / "strangers.jsonl", [{"id": 7, "score": 1}])
    write(tmp_path / "keyed.jsonl", [{"key": "c1", "score": 1}])
    write(tmp_path / "broken.jsonl", b'{"id": "c1", "score": 1}\n{"id": "c2", "sc\n')
    write(tmp_path / "commas.csv", b"id;score\n" + b"".join(b"c%d;3,%d5\n" % (i, i) for i in range(24)))
    write(tmp_path / "error.csv", b"id,score\nc0,#DIV/0!\n" + b"".join(b"c%d,3.%d\n" % (i, i) for i in range(1, 24)))
    write(tmp_path / "nan.parquet", [{"id": "c1", "score": float("nan")}])
    with pytest.raises(jaxdata.Error, match=message):
        derive(**keys)
    assert not (tmp_path / "new/manifest.json").exists()


@pytest.mark.parametrize("in_place", [False, True])
def test_no_byte_of_a_removed_speaker_is_left_and_other_parts_are_shared(tmp_path, in_place):
    bad = {"id": "bad", "sentence": "çay number 04!", "speaker": "s1", "age": None, "audio": b"RIFF"}
    fields = FIELDS | {"audio": "audio"}
    old = converted([*ROWS, bad], tmp_path / "old", fields, split={"val": 1.0}, listening=24)
    out = tmp_path / ("old" if in_place else "new")
    snapshot, before = Snapshot(old.output), inodes(tmp_path / "old")
    stored = [
        snapshot.read([name], snapshot.find(snapshot.id_hashes([4])))[name] for name in ("text", "codes", "audio")
    ]
    secrets = [each.values.tobytes() for each in stored] + [ROWS[4]["sentence"].encode()]

    def holders():
        return [secret in stored_bytes(out) for secret in secrets]

    config = {"source": old.output, "output": out, "filter": {"group": {"not": ["s1"]}}}
    if in_place:
        assert holders() == [True] * 4
        with pytest.raises(jaxdata.ConfigError, match=r"both the source and the output.*overwrite"):
            converters.convert(config)
    report = converters.convert(config | {"overwrite": in_place})
    fresh = converted(ROWS[:4] + ROWS[8:], tmp_path / "fresh", fields, split={"val": 1.0}, listening=24)
    assert (report.fingerprint, holders()) == (fresh.fingerprint, [False] * 4)
    assert 3 * len(inodes(out) & before) == 2 * len(before)
    assert contents(out / "listening") == contents(tmp_path / "fresh/listening")
    assert converters.convert(config).status == "unchanged"
    assert converters.verify(out, deep=True).ok
    if in_place:
        with pytest.raises(jaxdata.ConfigError, match="would bring back what was removed"):
            converted([], tmp_path / "old", fields)


def test_a_reference_goes_with_the_examples_that_named_it(tmp_path):
    class WithReferences(Shards):
        def read(self, unit, columns, sample=False):
            for rows in super().read(unit, columns):
                rows.reference_only = [id.startswith("ref") for id in rows.column("id").to_pylist()]
                yield rows

    rows = [
        ("a", "x", "ref-a"),
        ("b", "y", "ref-b"),
        ("ref-a", None, None),
        ("ref-b", None, None),
        ("ref-x", "x", None),
    ]
    source = write(tmp_path / "a.parquet", [dict(zip(("id", "who", "ref_id"), row, strict=True)) for row in rows])
    config = {"id": "id", "group": "who", "fields": {"ref_id": {"kind": "string", "optional": True}}}
    reader = WithReferences(converters.Source((source,), tmp_path))
    converters.convert(config | {"source": reader, "output": tmp_path / "old"})
    converters.convert({"source": tmp_path / "old", "output": tmp_path / "new", "filter": {"group": {"not": "x"}}})
    assert [id for id, _, _ in rows if Snapshot(tmp_path / "new").record_of(id) >= 0] == ["b", "ref-b"]


def test_another_codec_is_computed_from_the_stored_audio(tmp_path, encoded):
    fields = FIELDS | {"audio": "audio"}
    converted(ROWS, tmp_path / "old", fields)
    encoded()
    config = {"source": tmp_path / "old", "output": tmp_path / "new", "filter": {"age": {"max": 9}}}
    report = converters.convert(config | {"codec": OTHER_CODEC})
    assert encoded() == 10
    fresh = converted(ROWS[:10], tmp_path / "fresh", fields | {"codes": CODES | {"codec": OTHER_CODEC}})
    assert report.fingerprint == fresh.fingerprint


@pytest.mark.parametrize("seed", range(2, 5))
def test_a_chain_of_changes_equals_a_fresh_conversion(tmp_path, derive, seed):
    rng, rows, fields, keys = random.Random(seed), ROWS, dict(FIELDS), {}
    train_tokenizer(tmp_path / "tokenizer")
    source = tmp_path / "old"
    for step in range(3):
        change = {"fields": {}}
        for kind in rng.sample(["score", "tokenizer", "template", "split", "speakers", "category", "store"], 3):
            if kind == "score":
                rows = [row | {"score": rng.random()} for row in rows]
                table = rng.sample([{"id": row["id"], "score": row["score"]} for row in rows], len(rows))
                change["join"], fields["score"] = write(tmp_path / f"{step}.parquet", table), "number"
                change.setdefault("filter", {})["score"] = {"min": 0.1}
            elif kind in ("tokenizer", "template"):
                value = rng.choice(["bytes", str(tmp_path / "tokenizer")]) if kind == "tokenizer" else None
                value = value or f"{step} {{speaker}} says {{sentence}}"
                change["fields"].setdefault("text", {})[kind] = value
                fields["text"] = fields["text"] | {kind: value} | ({"from": None} if kind == "template" else {})
            elif kind == "split":
                change["split"] = keys["split"] = {"val": rng.random()}
            elif kind == "speakers":
                change.setdefault("filter", {})["group"] = {"not": [rng.choice(rows)["speaker"]]}
            elif kind == "category":
                fields["who"] = change["fields"]["who"] = {"kind": "category", "from": "speaker"}
                fields["who"]["classes"] = [f"s{number}" for number in range(6)]
            else:
                change["store"] = rng.choice(["array_record", "tensorstore"])
        conditions = change.get("filter", {})
        rows = [row for row in rows if row["speaker"] not in conditions.get("group", {"not": []})["not"]]
        rows = [row for row in rows if "score" not in conditions or row["score"] >= 0.1]
        output = rng.choice([source, tmp_path / f"step-{step}"])
        report = derive(**change, source=source, output=output, overwrite=output == source)
        if output != source:
            shutil.rmtree(source)
        source = output
        in_order = {name: fields[name] for name in Snapshot(output).fields}
        assert in_order == fields
        assert report.fingerprint == converted(rows, tmp_path / f"fresh-{step}", in_order, **keys).fingerprint


def test_another_template_needs_only_the_datasets_own_tokenizer(tmp_path):
    train_tokenizer(tmp_path / "tokenizer")
    text = {"kind": "text", "tokenizer": tmp_path / "tokenizer"}
    converted(ROWS[:8], tmp_path / "old", {"text": text | {"from": "sentence"}})
    fresh = converted(ROWS[:8], tmp_path / "fresh", {"text": text | {"template": "<s>{sentence}"}})
    shutil.rmtree(tmp_path / "tokenizer")
    change = {"source": tmp_path / "old", "output": tmp_path / "new", "fields": {"text": {"template": "<s>{text}"}}}
    assert converters.convert(change).fingerprint == fresh.fingerprint


def test_fields_are_dropped_and_groups_and_splits_come_from_a_table(tmp_path, derive):
    table = [{"key": row["id"], "team": row["age"] % 2, "fold": ["train", "test"][row["age"] % 2]} for row in ROWS]
    join = {"source": write(tmp_path / "t.parquet", table), "id": "key"}
    report = derive(join=join, group="team", split="fold", fields={"text": None}, filter={"group": [1]})
    assert (report.splits, list(examples(report)[0])) == ({"test": 12}, ["id", "codes", "speaker", "age"])
    assert b"number 01" not in stored_bytes(tmp_path / "new")


def test_a_changed_source_table_or_config_is_named(tmp_path, derive):
    table = write(tmp_path / "t.jsonl", scores())
    derive(join=table)
    with pytest.raises(jaxdata.ConfigError, match="another config, in split"):
        derive(join=table, split={"val": 0.5})
    write(table, [row | {"score": 7} for row in scores()])
    with pytest.raises(jaxdata.ConfigError, match=r"joined table .*t.jsonl"):
        derive(join=table)
    assert set(column(derive(join=table, overwrite=True), "score")) == {7}
    converted(ROWS[:16], tmp_path / "old", overwrite=True, split={"val": 0.5})
    with pytest.raises(jaxdata.ConfigError, match="another state of"):
        derive(join=table)


def test_a_kill_at_every_write_in_place_leaves_the_old_dataset_or_the_new(tmp_path, monkeypatch):
    out = tmp_path / "out"
    converted(ROWS[:12], out, {"text": FIELDS["text"], "codes": CODES})
    old = read_manifest(Location(out))
    table = write(tmp_path / "t.parquet", scores(ROWS[:12]))
    config = {"join": table, "filter": {"id": {"not": "c9"}}, "overwrite": True}
    clean, stops = stops_of(config | {"source": out, "output": out}, tmp_path, monkeypatch)
    for stop in stops:
        assert jaxdata.open(stop).fingerprint in (old.fingerprint, clean.fingerprint)
        assert converters.verify(stop, deep=True).problems == []
        assert converters.convert(config | {"source": stop, "output": stop}).fingerprint == clean.fingerprint
        assert contents(stop / "parts") == contents(out / "parts")


def test_it_runs_on_workers_as_a_job_array_and_through_a_bucket(tmp_path, derive, bucket):
    change = {"join": write(tmp_path / "t.parquet", scores()), "filter": {"group": {"not": "s2"}}}
    local = derive(**change, workers=2)
    first, last = (derive(**change, output=bucket / "v2", task=f"{index}/2") for index in range(2))
    assert (first.status, last.fingerprint) == ("partial", local.fingerprint)
    back = derive(source=bucket / "v2", output=tmp_path / "back", split={"val": 0.5})
    assert (examples(back), set(back.splits)) == (examples(local), {"train", "val"})


def test_a_dry_run_writes_nothing(tmp_path, derive):
    config = {"source": tmp_path / "old", "output": tmp_path / "new", "join": write(tmp_path / "t.csv", b"id,x\nc1,2")}
    assert converters.dry_run(config).problems == []
    assert not (tmp_path / "new").exists()


def test_the_examples_in_the_docs_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    converted([row | {"speaker": ["george", "ada"][row["age"] % 2]} for row in ROWS[:8]], tmp_path / "data/speech")
    write(tmp_path / "scores.parquet", scores(ROWS[:8]))
    write(tmp_path / "ratings.csv", b"utterance,rating\nc1,4\n")
    page = pathlib.Path(__file__).parents[3] / "docs/changing.md"
    blocks = re.findall(r"```(yaml|sh)\n(.*?)```", page.read_text(), re.S)
    assert blocks
    for language, text in blocks:
        if language == "yaml" and "function" not in text:  # test_functions.py runs that one
            assert converters.convert(yaml.safe_load(text)).status == "converted"
        for line in text.splitlines() if language == "sh" else ():
            result = CliRunner().invoke(main, shlex.split(line)[1:], catch_exceptions=False)
            assert "Converted to" in result.output, result.output
