"""Inference gives the right dataset, or refuses and says why."""

import io
import pickle

import numpy as np
import pytest
import safetensors.numpy

import converters
import jaxdata
from converters.reading.splits import named_splits
from jaxdata.errors import ConfigError, DataError
from tests.converters.corpora.speech.published import put
from tests.converters.sources import clips, column, examples, ledger, tar_bytes, write


def infer(source, *overrides):
    output = source.parent / "out"
    return converters.convert({"source": source, "output": output}, ["workers=1", "overwrite=true", *overrides])


def test_a_field_among_the_overrides_adds_to_the_inferred_ones(tmp_path):
    source, field = write(tmp_path / "a.jsonl", clips(3)), "fields.who={kind: category, from: speaker}"
    assert list(examples(infer(source, field))[0]) == ["id", "text", "speaker", "codes", "who"]
    assert list(examples(infer(source, field, "infer=false"))[0]) == ["id", "who"]
    named = converters.convert({"source": source, "output": tmp_path / "named", "fields": {"text": "string"}}, [field])
    assert list(examples(named)[0]) == ["id", "text", "who"]


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("data/validation-00000-of-00001.parquet", "validation"),
        ("split=holdout/part-0.parquet", "holdout"),
        ("en/dev/0.tar", "dev"),
        ("wiki.Test.jsonl", "test"),
        ("test/train-00000.parquet", "test"),
        ("eval_data/training_3.tar", "eval"),
        ("train_dev/wav.scp", "dev"),
        ("contest/latest-device.tar", None),
    ],
)
def test_the_split_of_a_name(name, split):
    assert named_splits({f"/test_run/{name}": name}).get(f"/test_run/{name}") == split


def test_held_out_rows_stay_out_of_train(tmp_path):
    for name, count in {"train": 3, "test": 2, "other": 1}.items():
        write(tmp_path / f"hub/data/{name}-00000-of-00001.parquet", clips(count, prefix=name))
    assert infer(tmp_path / "hub").splits == {"train": 3, "test": 2, "other": 1}
    assert infer(tmp_path / "hub", "split=null").splits == {"train": 6}
    assert infer(tmp_path / "hub", "infer=false", "fields.text=string").splits["test"] == 2
    rows = [{"text": "a", "split": split} for split in ("train", "val", "train")]
    assert infer(write(tmp_path / "a.jsonl", rows)).splits == {"train": 2, "val": 1}
    assert infer(put(tmp_path / "notes", {"blood test.txt": "a", "b.txt": "b"})).splits == {"train": 2}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"shard.00000.mds": b"", "index.json": '{"shards": []}'}, "MosaicML"),
        ({"chunk-0-0.bin": b"", "index.json": '{"chunks": []}'}, "LitData"),
        ({"a-train.tfrecord-00000-of-00001": b"", "features.json": '{\n"a": 1}'}, "TFRecord"),
        ({"a_text_document.bin": b"", "a_text_document.idx": b""}, "Megatron"),
        ({"about.json": '{"version": 2, "data": [{"text": "a"}]}'}, "one JSON object"),
        ({"a.jsonl": '{"text": "a"}\r{"text": "b"}\r'}, "carriage return"),
        ({"a.jsonl": "{'text': 'a'}\n"}, "line 1: malformed: not valid JSON"),
        ({"a.tar": tar_bytes({"a.codes.pth": b"x", "a.txt": b"a"})}, "pickle"),
    ],
)
def test_what_is_not_rows_of_examples_is_refused_by_name(tmp_path, files, message):
    with pytest.raises((ConfigError, DataError), match=message):
        infer(put(tmp_path / "source", files))


def test_an_index_beside_json_lines_is_no_row(tmp_path):
    source = put(
        tmp_path / "source", {"a.jsonl": [{"text": "a"}], "stats.json": '{"rows": 1}', "scores.csv": "id\n1\n"}
    )
    assert examples(infer(source)) == [{"id": "a.jsonl/0", "text": "a"}]


def test_codes_come_out_of_containers_and_floats(tmp_path):
    codes = np.array([3, 65535, 7], np.int32)
    np.savez(npz := io.BytesIO(), codes=codes)
    sources = [
        write(tmp_path / "a.tar", tar_bytes({"a.codes.safetensors": safetensors.numpy.save({"codes": codes})})),
        write(tmp_path / "npz.parquet", [{"codes": npz.getvalue()}]),
        write(tmp_path / "safe.parquet", [{"codes": safetensors.numpy.save({"x": codes})}]),
        write(tmp_path / "a.jsonl", [{"codes": [[3.0], [65535.0], [7.0]]}]),
        write(tmp_path / "a.csv", b'codes\n"[3, 65535, 7]"\n'),
    ]
    for source in sources:
        report = infer(source, "fields.codes.codebooks=1", "fields.codes.codebook_size=65536")
        assert column(report, "codes") == [[[3], [65535], [7]]]


def test_no_other_file_passes_for_raw_codes(tmp_path):
    cells = [b"\x80\x02\x01\x00", pickle.dumps([1, 2, 3, 4]), b"\0\0\0\x1cftypM4A ", b"\x1a\x45\xdf\xa3\0\0"]
    field = "fields.codes={kind: codes, codebooks: 1, codebook_size: 65536}"
    report = infer(write(tmp_path / "a.parquet", [{"codes": cell} for cell in cells]), field, "max_rejected=1")
    assert column(report, "codes") == [[[640], [1]]]
    assert [each["reason"] for each in ledger(report)] == ["pickled", "wrong_type", "wrong_type"]
    members = {"a.codec.webm": b"ab", "a.codes.h5": b"\x89HDF", "a.txt": b"hello"}
    assert list(examples(infer(write(tmp_path / "a.tar", tar_bytes(members))))[0]) == ["id", "text"]


def test_tar_members_are_read_as_webdataset_reads_them(tmp_path):
    members = {"__meta__/about.json": b"{}", "a.txt": b"hello", "a.speaker.id": b"17"}
    fields = "fields.speaker={kind: number, from: speaker.id}"
    report = infer(write(tmp_path / "a.tar", tar_bytes(members)), fields)
    assert [(each["text"], each["speaker"]) for each in examples(report)] == [("hello", 17)]


def test_masks_beside_input_ids_are_applied(tmp_path):
    ids = [11, 12, 21, 22, 99]
    rows = [
        {"input_ids": ids, "labels": [-100, -100, 21, 22, 99], "attention_mask": [True] * 4 + [False]},
        {"input_ids": ids, "labels": [12, 21, 22, 99, -100], "attention_mask": [True] * 5},
        {"input_ids": ids, "labels": [-100] * 5, "attention_mask": [True] * 5},
        {"input_ids": ids, "labels": ids, "attention_mask": [True] * 3},
    ]
    for source, *keys in ([write(tmp_path / "a.jsonl", rows)], [write(tmp_path / "a.parquet", rows), "infer=false"]):
        report = infer(source, "fields.input_ids=tokens", "max_rejected=1", *keys)
        assert [each["reason"] for each in ledger(report)] == ["labels_mismatch", "no_loss", "bad_mask"]
        config = {"sources": [report.output], "layout": {"name": "text", "text": "input_ids"}, "epochs": 1}
        batch = jaxdata.Pipeline.from_config(config | {"batch": {"rows": 1, "length": 8}}).batch_at(0)
        assert batch["targets"][batch["targets"] != -100].tolist() == [21, 22]
    padded = write(tmp_path / "b.jsonl", [{"input_ids": ids, "attention_mask": [0, 1, 1, 1, 1], "labels": 2}])
    assert examples(infer(padded)) == [{"id": "b.jsonl/0", "input_ids": ids[1:], "labels": 2}]


def test_a_separator_parts_documents_unless_it_is_only_mentioned(tmp_path):
    text = 'one\n<|endoftext|>\ntwo<|endoftext|>the "<|endoftext|>" token\n<|endoftext|>\n'
    source = write(tmp_path / "a.txt", text.encode())
    assert column(infer(source), "text") == ["one", "two", 'the "<|endoftext|>" token']
    assert column(infer(source, "options.separator=false"), "text") == [text]
    assert column(infer(source, "options.separator=two"), "id") == ["a.txt/0", "a.txt/1"]


def test_a_csv_has_numbers_where_all_values_are_numbers(tmp_path):
    source = write(tmp_path / "a.csv", b'id,text,score,zip\n007,1,0.5,01234\n8,"two\nlines",,99999\n9, NA,NaN,1\n')
    assert examples(infer(source)) == [
        {"id": "007", "text": "1", "score": 0.5, "zip": "01234"},
        {"id": "8", "text": "two\nlines", "score": None, "zip": "99999"},
        {"id": "9", "text": " NA", "score": None, "zip": "1"},
    ]


def test_text_that_would_be_the_same_or_absent_in_every_row_is_refused(tmp_path):
    source = write(tmp_path / "a.jsonl", [{"words": f"sentence {i}"} for i in range(3)])
    with pytest.raises(ConfigError, match="names no column"):
        infer(source, "tokenizer=bytes", "fields.text={kind: text, template: words}")
    with pytest.raises(ConfigError, match=r"found no text.*words"):
        infer(source, "tokenizer=bytes")


@pytest.mark.parametrize("by", ["file", "column"])
@pytest.mark.parametrize("keys", [{}, {"fields": {"text": "string"}}])
def test_shares_are_drawn_from_train_alone(tmp_path, by, keys):
    for split in ("train", "test"):
        rows = [{"text": f"{split} {i}"} | ({"split": split} if by == "column" else {}) for i in range(40)]
        write(tmp_path / "in" / f"{split if by == 'file' else len(split)}.jsonl", rows)

    def origins(name, **split):
        report = converters.convert({"source": tmp_path / "in", "output": tmp_path / name, **keys, **split})
        return {
            split: {each["text"].split()[0] for each in jaxdata.open(report.output, split)} for split in report.splits
        }

    assert origins("own") == {"train": {"train"}, "test": {"test"}}
    assert origins("shares", split={"val": 0.5}) == {"train": {"train"}, "val": {"train"}, "test": {"test"}}
    assert origins("none", split=None) == {"train": {"train", "test"}}


def test_one_bad_cell_does_not_turn_numbers_into_strings(tmp_path):
    lines = [f"a;{'#DIV/0!' if i == 7 else i / 2};3,{i}" for i in range(30)]
    config = {
        "source": write(tmp_path / "a.csv", "\n".join(["text;score;comma", *lines]).encode()),
        "output": tmp_path / "out",
    }
    with pytest.raises(ConfigError, match=r"'3,0'.*fields\.comma=string"):
        converters.convert(config)
    report = converters.convert(config, ["fields.comma=string"])
    assert column(report, "score") == [i / 2 for i in range(30) if i != 7]
    assert "#DIV/0!" in ledger(report)[0]["detail"]


def test_a_word_without_times_takes_the_gap_between_its_neighbours(tmp_path):
    words = [{"word": "9"}, {"word": "a", "start": 1, "end": 2}, {"word": "8"}, {"word": "b", "start": 3, "end": 4}]
    config = {"source": [{"words": words}], "output": tmp_path, "tokenizer": "bytes", "fields": {"words": "words"}}
    found = [(chr(int(token)), start, end) for token, start, end, *_ in column(converters.convert(config), "words")[0]]
    assert found == [("9", 1, 1), ("a", 1, 2), ("8", 2, 3), ("b", 3, 4)]


@pytest.mark.parametrize("keys", [lambda s: {"Split": s}, lambda s: {"subset": s}, lambda s: {"meta": {"split": s}}])
def test_a_column_of_the_usual_splits_counts_under_other_names(tmp_path, keys):
    source = write(tmp_path / "a.jsonl", [{"text": each, **keys(each)} for each in ("train", "test", "train")])
    assert infer(source, "tokenizer=bytes").splits == {"train": 2, "test": 1}


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_row_is_held_out_by_its_file_or_by_its_column(tmp_path, suffix):
    write(tmp_path / f"in/train.{suffix}", [{"text": each, "split": each} for each in ("train", "val")])
    write(tmp_path / f"in/test.{suffix}", [{"text": "a", "split": "train"}])
    assert infer(tmp_path / "in", "tokenizer=bytes", "fields.split=null").splits == {"train": 1, "val": 1, "test": 1}


@pytest.mark.parametrize(
    ("name", "rows", "ids"),
    [
        ("a.csv", b'input_ids,labels\n"[5, 6, 7]","[-100, 6, 7]"\n', "input_ids"),
        ("a.csv", b'input_ids,loss_mask\n"[5, 6, 7]","[False, True, True]"\n', "input_ids"),
        ("a.jsonl", [{"Tokens": [5, 6, 7], "Labels": [-100, 6, 7]}], "Tokens"),
        ("a.jsonl", [{"input_ids": [5, 6, 7], "label_mask": [False, True, True]}], "input_ids"),
    ],
)
def test_the_masks_beside_ids_take_effect_in_any_table(tmp_path, name, rows, ids):
    (example,) = examples(infer(write(tmp_path / name, rows)))
    assert example == {"id": f"{name}/0", ids: [5, 6, 7], f"{ids}_loss": [False, True, True]}


def test_a_file_of_the_same_name_in_another_folder_can_be_appended(tmp_path):
    for day in ("monday", "tuesday"):
        source = write(tmp_path / day / "part.jsonl", [{"text": day}])
        report = converters.convert({"source": source, "output": tmp_path / "out", "append": True})
    assert column(report, "id") == ["part.jsonl/0", "part.jsonl-1/0"]


def test_a_title_above_a_table_is_no_header(tmp_path):
    with pytest.raises(DataError, match="line 1: expected the names of the columns"):
        infer(write(tmp_path / "a.csv", b"Our report,,\n,,\nname,body,score\na,b,1\n"))


def test_a_split_that_only_later_rows_name_is_not_lost(tmp_path):
    write(tmp_path / "in/a.jsonl", [{"text": "a"}] * 1000)
    write(tmp_path / "in/b.jsonl", [{"text": "b", "split": "test"}])
    with pytest.raises(ConfigError, match=r"b\.jsonl: line 1 has 'test' in the column split"):
        infer(tmp_path / "in")
    assert infer(tmp_path / "in", "split=null").splits == {"train": 1001}


def test_a_kind_of_ones_own_is_told_which_method_it_lacks(tmp_path):
    with pytest.raises(ConfigError, match="has no `describe`"):
        infer(write(tmp_path / "a.jsonl", [{"text": "a"}]), "fields.text.kind=jaxdata.extend:Field")
