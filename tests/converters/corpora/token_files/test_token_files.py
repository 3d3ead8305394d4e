"""Other trainers' token files become documents that keep their borders, and end with exactly one end token.

`owners.tar.xz` holds `DOCUMENTS` as these wrote them: IndexedDatasetBuilder of megatron-core 0.16.1, MDSWriter of
mosaicml-streaming 0.13.0, JaggedArrayStore of marin-levanter 0.2.227 (the ledgers are ours), and tfrecord 1.14.6.
"""

import json
import pickle
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import converters
import jaxdata
from converters.corpora.token_files import base, flat, tf_examples
from converters.reading.rows import cells
from jaxdata import DataError
from jaxdata.store.io import remote
from tests import s3
from tests.converters.corpora.token_files import writers
from tests.converters.corpora.token_files.writers import DOCUMENTS, EOS, TEXTS, VOCABULARY
from tests.converters.sources import column, ledger, npy, train_tokenizer, write

ENDED = [[*document, EOS] for document in DOCUMENTS]
FORMS = [
    *("megatron", "megatron-int32", "tfrecord", "tfrecord-gz", "array_record", "levanter", "levanter-sharded"),
    *("mds", "mds-zstd", "mds-gz", "mds-br", "mds-snappy", "mds-bytes", "olmo", "npy", "nanogpt", "llm.c"),
]


def stream(documents, dtype):
    return np.concatenate(documents).astype(dtype)


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpora")
    with tarfile.open(Path(__file__).with_name("owners.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    records = writers.tf_examples({"input_ids": each, "url": "a"} for each in [*DOCUMENTS[:2], *ENDED[2:]])
    writers.array_record(folder / "array_record/train.array_record-00000-of-00001", records)
    write(folder / "olmo/part-0-00000.npy", stream(ENDED, np.uint32).tobytes())
    write(folder / "olmo/part-0-00000.csv.gz", b"")
    write(folder / "npy/0.npy", npy(stream(ENDED, np.int64)[:-1]))
    write(folder / "nanogpt/train.bin", stream(ENDED, np.uint16).tobytes())
    write(folder / "nanogpt/meta.pkl", b"never loaded")
    before_each = stream([[EOS, *each] for each in DOCUMENTS], int)
    for number, tokens in enumerate(np.array_split(before_each, 3)):
        writers.llm_c(folder / f"llm.c/web_train_{number:06}.bin", tokens)
    return folder


def convert(source, output, *overrides, **text):
    fields = {"text": {"eos": EOS, "vocab_size": VOCABULARY} | text}
    return converters.convert({"source": source, "output": output, "fields": fields, "workers": 1}, overrides)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_documents_in_units_of_any_size(corpora, tmp_path, monkeypatch, form):
    report = convert(corpora / form, tmp_path / "out")
    assert (column(report, "text"), report.rejected) == (ENDED, 0)
    assert converters.convert(tmp_path / "out/config.yaml").status == "unchanged"
    monkeypatch.setattr(base, "MAX_UNIT_DOCUMENTS", 2)
    monkeypatch.setattr(base, "BATCH_BYTES", 64)
    monkeypatch.setattr(flat, "STRETCH", 310)
    assert convert(corpora / form, tmp_path / "cut").fingerprint == report.fingerprint


def test_a_bucket_gives_the_same_as_a_folder_on_several_workers(corpora, tmp_path, monkeypatch):
    with s3.server() as environment:
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        for form in ("megatron", "array_record", "tfrecord", "mds-zstd", "levanter-sharded", "llm.c"):
            for path in filter(Path.is_file, (corpora / form).rglob("*")):
                remote.write(f"s3://{s3.BUCKET}/{path.relative_to(corpora)}", path.read_bytes())
            workers = f"workers={2 if form == 'mds-zstd' else 1}"
            in_bucket = convert(f"s3://{s3.BUCKET}/{form}", tmp_path / f"{form}-1", workers)
            assert in_bucket.fingerprint == convert(corpora / form, tmp_path / f"{form}-2").fingerprint


@pytest.mark.parametrize("form", FORMS)
def test_a_reader_that_is_sent_to_a_worker_reads_the_same(corpora, form):
    from converters.detect import open_reader

    source = converters.Source((corpora / form,), corpora, fields={"text": {"eos": EOS, "vocab_size": VOCABULARY}})
    reader = open_reader(None, source, None)
    sent, units = pickle.loads(pickle.dumps((reader, reader.units())))
    batches = (rows.column(reader.token_column) for unit in units for rows in sent.read(unit, None))
    assert [each.tolist() for documents in batches for each in cells(documents)] == ENDED


def test_training_sees_each_end_token_once(corpora, tmp_path):
    report = convert(corpora / "megatron", tmp_path / "out")
    batch = {"mode": "pad", "rows": 5, "length": 320}
    config = {"sources": [report.output], "layout": "text", "shuffle": False, "batch": batch}
    assert (jaxdata.Pipeline.from_config(config).batch_at(0)["targets"] == EOS).sum(axis=1).tolist() == [1] * 5


@pytest.mark.parametrize("form", [form for form in FORMS if form != "nanogpt"])
def test_a_cut_file_is_an_error_that_names_it(corpora, tmp_path, form):
    shutil.copytree(corpora / form, tmp_path / form)
    files = sorted(path for path in (tmp_path / form).rglob("*") if path.is_file())
    for path in (path for path in files if not path.name.endswith((".json", ".csv.gz"))):
        whole = path.read_bytes()
        path.write_bytes(whole[:-6])
        with pytest.raises(DataError, match=path.stem.replace(".", r"\.")):
            convert(tmp_path / form, tmp_path / "out")
        path.write_bytes(whole)


@pytest.mark.parametrize(
    ("form", "name", "place"),
    [
        ("megatron", "*.idx", 34),  # a length
        ("megatron", "*.idx", 34 + 4 * 6 + 8),  # an offset
        ("megatron", "*.idx", -8),  # the last border
        ("megatron", "*.idx", -17),  # another border
        ("tfrecord", "*", 20),
        ("array_record", "*", 110),
        ("mds", "*0.mds", -1),
        ("mds-bytes", "*0.mds", 4),
    ],
)
def test_damage_is_an_error(corpora, tmp_path, form, name, place):
    path = next(shutil.copytree(corpora / form, tmp_path / form).glob(name))
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)
    with pytest.raises(DataError, match=path.name):
        convert(tmp_path / form, tmp_path / "out")


@pytest.mark.parametrize(
    ("form", "name"),
    [
        ("megatron", "*.idx"),
        ("mds", "*1.mds"),
        ("levanter", "*/input_ids/data/c/0"),
        ("levanter-sharded", "*/*1/*.json"),
    ],
)
def test_a_missing_file_is_an_error(corpora, tmp_path, form, name):
    next(shutil.copytree(corpora / form, tmp_path / form).glob(name)).unlink()
    with pytest.raises(DataError, match="is missing"):
        convert(tmp_path / form, tmp_path / "out")


def test_our_writer_gives_the_bytes_of_megatrons(corpora, tmp_path):
    documents = [[ENDED[0][:2], ENDED[0][2:]], [DOCUMENTS[1]], *([each] for each in ENDED[2:])]
    writers.megatron(tmp_path / "web_text_document", documents)
    assert all((tmp_path / path.name).read_bytes() == path.read_bytes() for path in (corpora / "megatron").iterdir())


def test_megatrons_prefixes_splits_appends_and_rejections(tmp_path):
    documents = [[[1, 2, EOS, EOS]], [[VOCABULARY, 3]], [], [[EOS]], [[-1]], [[4]]]
    writers.megatron(tmp_path / "in/train", documents, np.int32)
    writers.megatron(tmp_path / "in/val", [[[7]]])
    report = convert([tmp_path / "in/train", tmp_path / "in/val.bin"], tmp_path / "out", "max_rejected=1")
    assert (column(report, "text"), report.splits) == ([[1, 2, EOS], [4, EOS], [7, EOS]], {"train": 2, "val": 1})
    reasons = ["token_out_of_range", "empty_text", "empty_text", "token_out_of_range"]
    assert [each["reason"] for each in ledger(report)] == reasons
    writers.megatron(tmp_path / "in/z", [[[8]]])  # its index has the same bytes as another
    report = convert(tmp_path / "in", tmp_path / "out", "max_rejected=1")
    assert (report.status, column(report, "text")[-1]) == ("appended", [8, EOS])


def test_the_end_token_is_the_special_one_that_the_documents_end_in(tmp_path):
    train_tokenizer(tmp_path / "tokenizer")
    (tmp_path / "tokenizer/tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))
    for name, last, expected in (("other", 2, [[9, 2], [8, 2]]), ("plain", 40, [[9, 40, 1], [8, 40, 1]])):
        source = writers.megatron(tmp_path / name / "a", [[[9, last]], [[8, last]]])
        config = {"source": source, "output": tmp_path / f"out-{name}", "tokenizer": tmp_path / "tokenizer"}
        assert column(converters.convert(config), "text") == expected


def test_flat_tokens_need_an_end_token(corpora, tmp_path):
    with pytest.raises(jaxdata.ConfigError, match=r"fields\.text\.eos"):
        converters.convert({"source": corpora / "nanogpt", "output": tmp_path})
    with pytest.raises(jaxdata.ConfigError, match="50256 is not among"):
        converters.convert({"source": corpora / "llm.c", "output": tmp_path})


@pytest.mark.parametrize("form", ["mds-text", "tfrecord-text"])
def test_a_column_of_text_is_tokenised(corpora, tmp_path, form):
    report = converters.convert({"source": corpora / form, "output": tmp_path, "tokenizer": "bytes"})
    assert [bytes(each).decode() for each in column(report, "text")] == TEXTS
    assert (column(report, "number"), column(report, "score")) == ([0, -1, -2], [0, 0.5, 1])


def test_a_pickle_is_never_loaded(tmp_path):
    writers.mds(tmp_path / "in", [[pickle.dumps([1, 2])]], "pkl")
    with pytest.raises(DataError, match="never loaded"):
        converters.convert({"source": tmp_path / "in", "output": tmp_path / "out"})


def test_packed_windows_are_cut_into_their_documents(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "BATCH_BYTES", 2000)
    documents = [[*range(count), EOS] for count in (2, 9, 1, 20, 3, 7, 30)]
    windows = np.append(stream(documents, np.uint16), np.uint16(EOS)).reshape(-1, 8)
    source = writers.mds(tmp_path / "in", [list(windows)])
    assert column(convert(source, tmp_path / "out"), "text") == documents
    assert convert(source, tmp_path / "kept", "options.packed=false").written == len(windows)


@pytest.mark.parametrize(("form", "dtype"), [("olmo", "uint32"), ("mds-bytes", "int64")])
def test_the_type_of_bare_ids_can_be_named(corpora, tmp_path, form, dtype):
    assert column(convert(corpora / form, tmp_path, dtype=dtype), "text") == ENDED


@pytest.mark.parametrize("ids", ["input_ids", "tokens"])
def test_the_masks_beside_the_ids_take_effect(tmp_path, ids):
    rows = [{ids: [4, 5, 6], "labels": [-100, 5, 6]}, {ids: [7, 8], "labels": [-100, -100]}]
    source = writers.array_record(tmp_path / "a.array_record", writers.tf_examples(rows))
    report = converters.convert({"source": source, "output": tmp_path / "out", "max_rejected": 1})
    assert (column(report, "text"), report.reasons) == ([[4, 5, 6]], {"no_loss": 1})


INTEGERS = st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(0, 70_000), min_size=2, max_size=6)
FLOATS = st.lists(st.floats(width=32, allow_nan=False), min_size=2, max_size=3)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(
    st.lists(st.fixed_dictionaries({}, optional={"a": INTEGERS, "b": FLOATS, "c": st.text()}), min_size=1), st.data()
)
def test_examples_parse_as_protobuf_wrote_them_and_damage_stays_in_its_row(rows, data):
    records = list(writers.tf_examples(rows))
    damaged = bytearray(data.draw(st.sampled_from(records)) or b"\0")
    damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    assert len(tf_examples.rows_of([bytes(damaged), *records], 0, None)) == len(rows) + 1
    parsed = tf_examples.rows_of([*records, b"\x0a\x7f"], 0, None)
    assert list(parsed.rejected) == [len(rows)]
    for name in "abc":
        found = [each.tolist() if isinstance(each, np.ndarray) else each for each in cells(parsed.column(name))]
        assert found[:-1] == [row.get(name) for row in rows]


def test_token_files_beside_their_text_are_asked_about(tmp_path):
    write(tmp_path / "in/input.txt", b"all of the text, that of val.bin too")
    for name in ("train", "val"):
        stream(ENDED, "<u2").tofile(tmp_path / f"in/{name}.bin")
    config = {"source": tmp_path / "in", "output": tmp_path / "out", "fields": {"text": {"eos": EOS}}}
    with pytest.raises(jaxdata.ConfigError, match="--format flat_tokens or --format text"):
        converters.convert(config)
    assert converters.convert(config | {"format": "flat_tokens"}).splits == {"train": len(ENDED), "val": len(ENDED)}


def test_an_end_token_that_a_flat_file_lacks_is_asked_about(tmp_path):
    np.full(1 << 17, 5, "<u2").tofile(tmp_path / "a.bin")
    train_tokenizer(tmp_path / "model")
    with pytest.raises(jaxdata.ConfigError, match="is not among its first 131,072 tokens"):
        converters.convert({"source": tmp_path / "a.bin", "output": tmp_path / "out", "tokenizer": tmp_path / "model"})
