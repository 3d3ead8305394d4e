"""Parquet, JSON, text, iterables and custom readers; finding files; ids and splits; inference."""

import contextlib
import csv
import gzip
import io
import json
import re
import subprocess
import sys
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import converters
import jaxdata
from converters.formats import delimited, jsonl, parquet
from converters.reading import files
from tests.converters.sources import (
    CODES,
    SPEECH,
    TAR_SPEECH,
    as_stored,
    clips,
    column,
    convert,
    examples,
    file_states,
    ledger,
    tar_bytes,
    write,
)

ROWS = clips(12)
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
AS_SAVED = {
    "plain.jsonl": "\n".join(LINES).encode(),
    "windows.JSONL": ("\r\n".join(LINES) + "\r\n").encode("utf-8-sig"),
    "blanks.ndjson": ("\n \n" + "\n\n".join(LINES) + "\n\t\n").encode(),
    "lines.json": "\n".join(LINES).encode(),
    "array.json": json.dumps(ROWS).encode(),
    "indented.json": json.dumps(ROWS, indent=2).encode("utf-8-sig"),
    "packed.jsonl.gz": gzip.compress("\n".join(LINES).encode()),
    "nan.jsonl": "\n".join(json.dumps(row | {"score": float("nan")}) for row in ROWS).encode(),
}


@pytest.mark.parametrize("store", ["array_record", "tensorstore"])
def test_every_format_gives_one_fingerprint(tmp_path, store):
    fingerprints = set()
    for name, fields in [("a.tar", TAR_SPEECH), ("a.parquet", SPEECH), ("a.jsonl", SPEECH)]:
        keys = {"id": "json.id" if fields is TAR_SPEECH else "id", "store": store}
        report = convert(write(tmp_path / name, ROWS), tmp_path / f"{name}.out", fields, **keys)
        assert examples(report) == as_stored(ROWS)
        fingerprints.add(report.fingerprint)
    assert fingerprints == {convert(iter(ROWS), tmp_path / "iterable", id="id").fingerprint}


@pytest.mark.parametrize("name", AS_SAVED)
def test_json_as_people_save_it_gives_the_same_rows(tmp_path, name):
    report = convert(write(tmp_path / name, AS_SAVED[name]), tmp_path / "out")
    assert examples(report) == [row | {"id": f"{name}/{i}"} for i, row in enumerate(as_stored(ROWS))]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("\n".join(LINES).encode("utf-16"), "UTF-16"),
        (json.dumps(ROWS).encode()[:-9], "not valid JSON"),
        (b"", "no rows"),
    ],
)
def test_json_that_cannot_be_read_names_the_cause(tmp_path, data, cause):
    with pytest.raises(jaxdata.DataError, match=cause):
        convert(write(tmp_path / "a.json", data), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_bad_line_is_one_rejection(tmp_path):
    bad = [b"{", b"[1]", b'{"text": "\xe9"}', b'{"a":' * 5000, b'{"text": "\\ud800", "codes": [1, 2, 3, 4]}']
    source = write(tmp_path / "a.jsonl", b"\n".join([LINES[0].encode(), b"", *bad, LINES[1].encode()]))
    report = convert(source, tmp_path / "out", max_rejected=0.9)
    assert column(report, "id") == ["a.jsonl/0", "a.jsonl/6"]
    reasons = ["malformed", "malformed", "bad_encoding", "malformed", "text_encoding_error"]
    assert [(line["place"], line["reason"]) for line in ledger(report)] == [
        (f"line {3 + i}", each) for i, each in enumerate(reasons)
    ]


@pytest.mark.parametrize("name", ["windows.JSONL", "blanks.ndjson", "a.parquet"])
def test_one_large_file_is_cut_into_units_that_give_the_same_dataset(tmp_path, monkeypatch, name):
    source = write(tmp_path / name, AS_SAVED.get(name, ROWS), **({} if name in AS_SAVED else {"row_group_size": 2}))
    whole = convert(source, tmp_path / "whole")
    monkeypatch.setattr(jsonl, "UNIT_BYTES", 300)
    monkeypatch.setattr(parquet, "UNIT_BYTES", 300)
    monkeypatch.setattr("converters.jobs.tasks.SHARED_BYTES", 75)
    assert convert(source, tmp_path / "cut", workers=1).fingerprint == whole.fingerprint
    assert len(list((tmp_path / "cut/parts").glob("*.arrow"))) > 3


def test_damaged_parquet_is_refused(tmp_path):
    table = pa.table({"n": np.arange(5000)})
    data = bytearray(write(tmp_path / "a.parquet", table, write_page_checksum=True, compression="none").read_bytes())
    with pytest.raises(jaxdata.DataError, match=r"cut\.parquet"):
        convert(write(tmp_path / "cut.parquet", bytes(data[:-100])), tmp_path / "out", {"n": "number"})
    data[1000] ^= 1
    with pytest.raises(jaxdata.DataError, match=r"flipped\.parquet.*checksum"):
        convert(write(tmp_path / "flipped.parquet", bytes(data)), tmp_path / "out", {"n": "number"})


def test_a_text_file_is_one_document(tmp_path):
    for name, data in {
        "a.txt": "é\r\n\r\nb\r\n".encode("utf-8-sig"),
        "b.txt": b"\xe9",
        "c/d.txt.gz": gzip.compress(b""),
    }.items():
        write(tmp_path / "in" / name, data)
    report = convert(tmp_path / "in", tmp_path / "out", {"text": "string"}, max_rejected=0.5)
    assert examples(report) == [{"id": "a.txt/0", "text": "é\n\nb\n"}, {"id": "c/d.txt.gz/0", "text": ""}]
    assert [(line["file"], line["reason"]) for line in ledger(report)] == [(str(tmp_path / "in/b.txt"), "bad_encoding")]


def test_a_generator_may_reuse_its_buffers(tmp_path):
    def rows():
        row = {"t": np.zeros(2, np.int32)}
        for i in range(3000):
            row["t"][:] = i
            yield row

    assert column(convert(rows(), tmp_path, {"t": "tokens"}), "t") == [[i, i] for i in range(3000)]


class Lines(converters.Reader):
    def units(self):
        return [converters.Unit(name, (path,), 1) for path, name in files.source_files(self.source).items()]

    def read(self, unit, columns):
        with files.open_stream(unit.files[0]) as file:
            lines = file.read().decode().splitlines()
        yield converters.Rows({"text": lines}, range(len(lines)))


def test_a_config_names_a_reader_of_ones_own(tmp_path):
    source = write(tmp_path / "a.log", b"one\ntwo\n")
    report = convert(source, tmp_path / "out", {"text": "string"}, format=f"{__name__}:Lines", workers=1)
    assert examples(report) == [{"id": "a.log/0", "text": "one"}, {"id": "a.log/1", "text": "two"}]
    assert converters.convert(tmp_path / "out/config.yaml").status == "unchanged"


@given(st.lists(st.text('ab"\t\n ,', min_size=1).filter(str.strip), min_size=1, max_size=5))
def test_a_table_that_a_writer_has_quoted_reads_back_or_is_asked_about(tmp_path_factory, texts):
    path, rows = tmp_path_factory.getbasetemp() / "quoted.tsv", [["id", "text"], *(["x", text] for text in texts)]
    with open(path, "w", newline="") as file:
        csv.writer(file, delimiter="\t", lineterminator="\n").writerows(rows)
    with mock.patch.object(delimited, "_HEAD_CHARACTERS", 1), contextlib.suppress(jaxdata.ConfigError):
        dialect = delimited.dialect_of(str(path), delimited.CsvOptions())
        assert [line.cells for line in delimited.lines(str(path), dialect)] == rows


def test_a_member_without_a_suffix_is_a_counted_rejection(tmp_path):
    source = write(tmp_path / "a.tar", tar_bytes({"a.txt": b"one", "b": b"two", "README": b"About"}))
    report = convert(source, tmp_path / "out", {"txt": "string"}, max_rejected=1)
    assert (column(report, "txt"), report.reasons) == (["one"], {"no_suffix": 1})


def test_a_reader_of_ones_own_rejects_counts_and_keeps_references(tmp_path):
    class Squares(converters.Reader):
        deliberate = frozenset({"odd"})

        def defaults(self):
            return {"fields": {"n": {"kind": "number"}}}

        def units(self):
            return [converters.Unit("squares", (__file__,), 1, piece=first) for first in (0, 4)]

        def read(self, unit, columns):
            keys = np.arange(unit.piece, unit.piece + 4)
            rows = converters.Rows({"n": pa.array(keys**2)}, keys.tolist(), reference_only=keys == 0)
            rows.reject(keys % 2 == 1, "odd", "not wanted")
            yield rows

        def account(self, rows, fields):
            return {"kept": {"rows": rows.kept.sum()}}

    report = converters.convert({"source": Squares(), "output": tmp_path, "workers": 1})
    assert (report.read, report.written, report.references, report.accounting) == (7, 3, 1, {"kept": {"rows": 4}})
    assert column(report, "n") == [4, 16, 36]
    assert jaxdata.open(tmp_path).by_id("squares/0")["n"] == 0


@pytest.mark.parametrize(
    "source", ["in", "in/**/*.jsonl", "in/{b/{1..0},a}.jsonl", ["in/b", "in/a.jsonl", "in/a.jsonl"]]
)
def test_files_are_stored_by_name_however_they_are_given(tmp_path, source):
    for name in ("b/1.jsonl", "a.jsonl", "b/0.jsonl"):
        write(tmp_path / "in" / name, ROWS[:1])
    for name in ("._a.jsonl", "README.txt", ".ipynb_checkpoints/a.jsonl"):
        write(tmp_path / "in" / name, b"\0")
    config = write(tmp_path / "c.yaml", json.dumps({"source": source, "output": "in/out", "fields": SPEECH}).encode())
    assert column(converters.convert(config), "id") == ["a.jsonl/0", "b/0.jsonl/0", "b/1.jsonl/0"]
    assert converters.convert(config).status == "unchanged"


def test_paths_may_hold_wildcard_characters_or_come_from_a_generator(tmp_path):
    folder = write(tmp_path / "take[1]/a.jsonl", ROWS).parent
    assert (
        convert(folder / "*.jsonl", tmp_path / "a").fingerprint == convert(folder.glob("*"), tmp_path / "b").fingerprint
    )


def test_splits_keep_groups_whole_and_have_their_shares(tmp_path):
    rows = [{"id": i, "speaker": i // 2} for i in range(6000)]
    keys = {"id": "id", "group": "speaker", "split": {"val": 0.1, "test": 0.2}}
    report = convert(rows, tmp_path / "a", {"speaker": "number"}, **keys)
    speakers = {split: {row["speaker"] for row in jaxdata.open(report.output, split)} for split in report.splits}
    assert sum(map(len, speakers.values())) == 3000
    assert [len(speakers[name]) / 3000 for name in ("val", "test")] == pytest.approx([0.1, 0.2], abs=0.02)
    fewer = convert(rows[:1000][::-1], tmp_path / "b", {"speaker": "number"}, **keys)
    assert {row["speaker"] for row in jaxdata.open(fewer.output, "val")} <= speakers["val"]


def test_a_group_is_one_group_however_its_accents_are_composed(tmp_path):
    rows = [{"g": f"{accent}{i}"} for i in range(20) for accent in ("\xe9", "e\u0301")]
    report = convert(rows, tmp_path, {"g": "category"}, group="g", split={"val": 0.5})
    val = [row["g"] for row in jaxdata.open(report.output, "val")]
    assert val[::2] == val[1::2]


def test_a_repeated_id_or_a_group_in_two_splits_publishes_nothing(tmp_path):
    rows = [{"id": "a", "g": 1, "s": "train"}, {"id": "a", "g": 1, "s": "test"}]
    for keys, cause in [({"id": "id"}, "ids must be unique"), ({"group": "g", "split": "s"}, "one split")]:
        with pytest.raises(jaxdata.DataError, match=cause):
            convert(rows, tmp_path, {"g": "number"}, **keys)
        assert not (tmp_path / "manifest.json").exists()
    assert convert(rows, tmp_path, {"g": "number"}, split="s").splits == {"test": 1, "train": 1}


MISTAKES = [
    ({"sourse": 1}, "Did you mean 'source'"),
    ({"group": "speakr"}, "group: .* no column 'speakr'. Did you mean 'speaker'"),
    ({"format": "parqet"}, "Did you mean 'parquet'"),
    ({"fields": {"codes": CODES | {"from": "Codes"}}}, "Did you mean 'codes'"),
    ({"fields": {"codes": CODES | {"from": "code", "optional": True}}}, "Did you mean 'codes'"),
    ({"fields": {"codes": CODES | {"codebok_size": 2}}}, "Did you mean 'codebook_size'"),
    ({"fields": {"codes": {"kind": "code"}}}, "Did you mean 'codes'"),
    ({"fields": {"codes": {"kind": "codes"}}}, "needs `codebook_size`"),
    ({"fields": {"codes": CODES | {"codebooks": 40}}}, r"wrong_codebooks 12"),
    ({"fields": {"text": {"kind": "text"}}}, "needs a `tokenizer`"),
    ({"fields": {"text": {"kind": "string", "tokenizer": "bytes"}}}, "takes no 'tokenizer'"),
    ({"fields": {"text": SPEECH["text"] | {"template": "{txt}"}}}, "Did you mean 'text'"),
    ({"fields": {"text": SPEECH["text"] | {"template": "{text!r}"}}}, "name alone"),
    ({"split": {"val": 0.6, "test": 0.6}}, "add up to 1.2"),
    ({"task": "2/2"}, "from 0 to N-1"),
    ({"source": "nothing/*.tar"}, "no source files"),
    ({"options": {"delimiter": ";"}}, "options.delimiter has no effect"),
    ({"options": {"dotted_keys": True}}, "options.dotted_keys has no effect"),
    ({"source": ROWS, "format": "csv"}, "format: the source is a Python iterable"),
    ({"format": "os:getcwd"}, "format: expected .* subclass"),
    ({"source": None}, "source: expected"),
]


@pytest.mark.parametrize(("keys", "message"), MISTAKES)
def test_a_mistake_in_the_config_is_named(tmp_path, keys, message):
    config = {"source": write(tmp_path / "a.parquet", ROWS), "output": tmp_path / "out", "fields": SPEECH}
    with pytest.raises(jaxdata.Error, match=message):
        converters.convert(config | keys)


def test_inferred_fields_are_printed_and_stored_as_a_config_that_gives_the_same_dataset(tmp_path, capsys):
    rows = [
        row
        | {f"layer_{k + 1}": codes for k, codes in enumerate(np.array(row.pop("codes")).T.tolist())}
        | {"meta": {"score": None if i else 0.5}, "emb": [0.5, 1.5], "x": [[0.5, 1, 2]] * (i + 1), "words": ["a"]}
        for i, row in enumerate(clips(12))
    ]
    config = {"source": write(tmp_path / "a.parquet", rows), "output": tmp_path / "out", "tokenizer": "bytes"}
    report = converters.convert(config)
    kinds = {name: field.kind for name, field in jaxdata.open(report.output).fields.items()}
    assert kinds == {
        "text": "text",
        "speaker": "string",
        "score": "number",
        "emb": "vector",
        "latents": "latents",
        "codes": "codes",
    }
    assert [{key: row[key] for key in ("id", "text", "codes")} for row in examples(report)] == as_stored(ROWS)
    printed = capsys.readouterr().out
    assert all(each in printed for each in ("meta.score", "words is left out", "fields.codes.codebook_size"))
    assert converters.convert(tmp_path / "out/config.yaml").status == "unchanged"
    assert converters.convert(tmp_path / "out/config.yaml", ["output=../again"]).fingerprint == report.fingerprint


def test_a_dry_run_reports_on_the_text_and_the_size_and_writes_nothing(tmp_path):
    vocabulary = write(tmp_path / "v.txt", b"<unk>\na\nb\n")
    rows = [{"text": "ab?b" * 50}] * 3000 + [{"text": ""}]
    source = write(
        tmp_path / "a.jsonl", write(tmp_path / "a.jsonl", rows[::-1]).read_bytes().replace(b"\n", b"\n{\n\xff\n", 1)
    )
    config = {"source": source, "output": tmp_path / "out", "tokenizer": vocabulary}
    before = file_states(tmp_path)
    dry = converters.dry_run(config)
    assert file_states(tmp_path) == before
    assert (dry.reasons, dry.problems) == ({"malformed": 1, "bad_encoding": 1}, [])
    assert "1 empty documents, 1.00 characters per token, unknown tokens 25.0% (suspect" in str(dry)
    assert dry.expected_examples == converters.convert(config).written
    assert dry.expected_bytes == pytest.approx(
        sum(path.stat().st_size for path in file_states(tmp_path / "out")), rel=0.2
    )
    write(source, rows[1:])
    assert "a.jsonl, which has changed" in converters.dry_run(config).problems[0]


@given(st.lists(st.sampled_from([b"\n", b"\r\n", b" ", b"\r", b"ab"]), max_size=40).map(b"".join), st.integers(1, 9))
def test_lines_keep_their_numbers_and_offsets_wherever_blocks_end(text, block):
    lines = re.finditer(rb"[^\n]*\n|[^\n]+", text)
    expected = [(number, line.start(), line[0]) for number, line in enumerate(lines, 1) if line[0].strip()]
    with mock.patch.multiple(jsonl, _BLOCK_BYTES=block, BATCH_ROWS=2):
        batches = list(jsonl.batches(io.BytesIO(text), "a.jsonl"))
    assert [each for batch in batches for each in zip(*batch, strict=True)] == expected


def test_times_in_nanoseconds_need_no_pandas(tmp_path):
    ticks = [10**18, 10**18 + 123_456_789, None]
    table = {"t": pa.array(ticks, pa.timestamp("ns")), "d": pa.array([1000, 5, None], pa.duration("ns"))}
    source = write(tmp_path / "a.parquet", pa.table(table))
    script = """
import sys
class NoPandas:
    def find_spec(self, name, *_):
        if name == "pandas":
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, NoPandas())
from jaxdata.cli import main
main()
"""
    field = "fields.x={kind: text, tokenizer: bytes, template: '{t}', optional: true}"
    for output, *keys in (["inferred"], ["named", field]):
        subprocess.run([sys.executable, "-c", script, "convert", source, "-o", tmp_path / output, *keys], check=True)
    assert jaxdata.open(tmp_path / "inferred")[1]["t"] == "2001-09-09 01:46:40.123456789"
    texts = [row["x"] if row["x"] is None else bytes(row["x"].tolist()) for row in jaxdata.open(tmp_path / "named")]
    assert texts == [b"2001-09-09 01:46:40", b"2001-09-09 01:46:40.123456789", None]
