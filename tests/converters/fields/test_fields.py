"""Each kind of field gives the source's exact values, or rejects the row by name."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxdata
from converters.fields.arrays import gather
from converters.reading.rows import Rows
from jaxdata.store.format.moments import Moments
from jaxdata.store.reading.snapshot import Snapshot
from tests.converters.sources import CODES, as_stored, clips, column, convert, examples, ledger, npy, write

ROWS = clips(20)
WANTED = [row["codes"] for row in ROWS]
SPELLINGS = {
    "frames first": lambda codes: codes.tolist(),
    "codebooks first": lambda codes: codes.T.tolist(),
    "flat": lambda codes: codes.ravel().tolist(),
    "whole floats": lambda codes: codes.astype(float).tolist(),
    "raw": lambda codes: codes.astype("<i2").tobytes(),
    "npy": lambda codes: npy(codes.astype(np.uint16)),
    "npy, big-endian and transposed": lambda codes: npy(codes.astype(">i4").T),
    "npy, a batch of one": lambda codes: npy(codes.T[None]),
    "lists, a batch of one": lambda codes: codes.T[None].tolist(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("through", ["parquet", "iterable"])
def test_every_spelling_of_codes_gives_frames_by_codebooks(tmp_path, spelling, through):
    assert any(len(codes) == 4 for codes in WANTED)
    rows = [{"codes": SPELLINGS[spelling](np.array(codes))} for codes in WANTED]
    source = write(tmp_path / "a.parquet", rows) if through == "parquet" else iter(rows)
    assert column(convert(source, tmp_path / "out", {"codes": CODES}), "codes") == WANTED


@pytest.mark.parametrize("type", [pa.large_list(pa.list_(pa.uint16(), 4)), pa.list_(pa.large_list(pa.int32()))])
def test_arrow_list_types_and_integer_widths_agree(tmp_path, type):
    source = write(tmp_path / "a.parquet", pa.table({"codes": pa.array(WANTED, type)}))
    assert column(convert(source, tmp_path / "out", {"codes": CODES}), "codes") == WANTED


def test_an_arrow_tensor_keeps_its_shape(tmp_path):
    codes = np.arange(24).reshape(2, 4, 3)
    source = write(tmp_path / "a.parquet", pa.table({"codes": pa.FixedShapeTensorArray.from_numpy_ndarray(codes)}))
    assert column(convert(source, tmp_path / "out", {"codes": CODES}), "codes") == codes.transpose(0, 2, 1).tolist()


def test_a_column_per_codebook_is_stacked(tmp_path):
    rows = [dict(zip("abcd", np.array(codes).T.tolist(), strict=True)) for codes in WANTED]
    rows[3]["c"].pop()
    rows[5]["b"] = None
    fields = {"codes": {"kind": "codes", "from": list("abcd"), "codebook_size": 1024}}
    report = convert(write(tmp_path / "a.parquet", rows), tmp_path / "out", fields, max_rejected=1)
    assert column(report, "codes") == [codes for i, codes in enumerate(WANTED) if i not in (3, 5)]
    assert [line["reason"] for line in ledger(report)] == ["uneven_lengths", "null_value"]


@pytest.mark.parametrize("columns", ["levels", ["a", "b", "c"], "arrays"])
def test_snac_levels_are_stored_in_frame_order(tmp_path, columns):
    a, b, c = [10, 11], [20, 21, 22, 23], list(range(30, 38))
    row = {"a": a, "b": b, "c": c, "levels": [a, b, c], "arrays": [np.array([each]) for each in (a, b, c)]}
    report = convert([row] * 2, tmp_path, {"codes": {"kind": "codes", "from": columns, "codebook_size": 4096}})
    assert column(report, "codes") == [[[10, 20, 30, 31, 21, 32, 33], [11, 22, 34, 35, 23, 36, 37]]] * 2


def test_square_codes_follow_their_column_however_late_it_tells(tmp_path):
    square = np.arange(16).reshape(4, 4)
    write(tmp_path / "in/a.parquet", [{"codes": square.T.tolist()}] * 3000)
    with pytest.raises(jaxdata.ConfigError, match="set `axes`"):
        convert(tmp_path / "in", tmp_path / "out", {"codes": CODES})
    write(tmp_path / "in/b.parquet", [{"codes": square[:3].T.tolist()}])
    assert (
        jaxdata.open(convert(tmp_path / "in", tmp_path / "out", {"codes": CODES}).output)[0]["codes"].tolist()
        == square.tolist()
    )


def test_a_shard_of_the_other_orientation_is_never_misread(tmp_path):
    write(tmp_path / "in/a.parquet", clips(1100))
    write(tmp_path / "in/b.parquet", [{"codes": np.array(codes).T.tolist()} for codes in WANTED])
    report = convert(tmp_path / "in", tmp_path / "out", {"codes": CODES})
    assert (report.written, report.reasons) == (1100, {"wrong_codebooks": 18, "ambiguous_axes": 2})


BAD_CODES = [
    ([[0, 1, 2, 1024]], "code_out_of_range"),
    ([[0, 1, 2, -1]], "code_out_of_range"),
    ([[0, 1, 2, 65536 + 5]], "code_out_of_range"),
    ([[0, 1, 2, 1.5]], "not_an_integer"),
    ([[0, 1, 2, float("nan")]], "not_an_integer"),
    ([[0, 1, 2, None]], "null_value"),
    ([[0, 1, 2]], "wrong_codebooks"),
    ([[0, 1, 2, 3], [0, 1]], "uneven_lengths"),
    ([[0, 1, 2, 3], None], "uneven_lengths"),
    ([0, 1, 2], "wrong_codebooks"),
    ([], "no_frames"),
    (None, "null_value"),
    ("[[0, 1, 2, 3]]", "wrong_type"),
    ([["0", "1", "2", "3"]], "wrong_type"),
    ([[True, False, True, False]], "wrong_type"),
    ([[0, 1, 2, 10**30]], "code_out_of_range"),
    ([[[0] * 4] * 2] * 2, "wrong_shape"),
    ({"a": 1}, "wrong_type"),
    (7, "wrong_type"),
]


@pytest.mark.parametrize(("cell", "reason"), BAD_CODES)
def test_a_bad_row_is_rejected_by_name_and_its_neighbours_stay(tmp_path, cell, reason):
    rows = [*ROWS[:7], ROWS[0] | {"id": "bad", "codes": cell}, *ROWS[7:]]
    source = write(tmp_path / "a.jsonl", rows)
    report = convert(source, tmp_path / "out", id="id")
    assert examples(report) == as_stored(ROWS)
    assert (report.read, report.written, report.rejected) == (21, 20, 1)
    (line,) = ledger(report)
    assert line | {"detail": ""} == {
        "id": "bad",
        "file": str(source),
        "place": "line 8",
        "reason": reason,
        "detail": "",
    }


def test_ids_never_wrap(tmp_path):
    rows = [{"t": [70000, 1]}, {"t": []}, {"t": [2**31]}, {"t": [-1]}]
    report = convert(rows, tmp_path / "a", {"t": "tokens"}, max_rejected=1)
    assert (column(report, "t"), report.reasons) == ([[70000, 1], []], {"token_out_of_range": 2})
    report = convert(rows, tmp_path / "b", {"t": {"kind": "tokens", "vocab_size": 65536}}, max_rejected=1)
    assert column(report, "t") == [[]]
    narrow = [{"t": np.array([-1], np.int16)}, {"t": np.array([5], np.int16)}]
    assert column(
        convert(narrow, tmp_path / "c", {"t": {"kind": "tokens", "vocab_size": 65536}}, max_rejected=1), "t"
    ) == [[5]]


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_a_null_does_not_turn_integers_into_floats(tmp_path, suffix):
    source = write(tmp_path / f"a.{suffix}", [{"n": 2**62 + 1}, {"n": None}, {"n": -3}])
    assert column(convert(source, tmp_path / "out", {"n": {"kind": "number", "optional": True}}), "n") == [
        2**62 + 1,
        None,
        -3,
    ]


def test_numbers_are_exact_or_rejected(tmp_path):
    rows = [{"n": each} for each in (1.5, 2, float("inf"), 2**62 + 1, 2**64, "3", True, None)]
    report = convert(rows, tmp_path, {"n": "number"}, max_rejected=1)
    assert column(report, "n") == [1.5, 2, 1]
    reasons = ["non_finite_number", "inexact_number", "number_out_of_range", "wrong_type", "null_value"]
    assert [line["reason"] for line in ledger(report)] == reasons


@pytest.mark.parametrize(("given", "stored"), [("float16", "float16"), ("float32", "float32"), ("float64", "float32")])
def test_latents_keep_their_precision_and_non_finite_ones_are_rejected(tmp_path, given, stored):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(3, 2, (2 + i, 5)).astype(given) for i in range(30)]
    arrays[4][1, 2] = np.inf
    report = convert(({"latents": each.T} for each in arrays), tmp_path, {"latents": "latents"})
    del arrays[4]
    assert report.reasons == {"non_finite_latents": 1}
    assert jaxdata.open(tmp_path)[0]["latents"].dtype == stored
    assert column(report, "latents") == [each.astype(stored).tolist() for each in arrays]
    mean = np.concatenate(arrays).astype(stored).mean(0, np.float64)
    np.testing.assert_allclose(Snapshot(tmp_path).manifest.moments["latents"].mean, mean, rtol=1e-12)


def test_latents_are_never_rounded_unasked(tmp_path):
    rows = [{"x": np.ones((3, 2), np.float16)}] * 2100 + [{"x": np.full((3, 2), 0.1, np.float32)}]
    with pytest.raises(jaxdata.DataError, match="began as float16"):
        convert(rows, tmp_path, {"x": {"kind": "latents", "dim": 2}})
    assert convert(rows, tmp_path, {"x": {"kind": "latents", "dim": 2, "dtype": "float16"}}).written == 2101


def test_vectors_strings_categories_and_timings(tmp_path):
    rows = [
        {"v": [0.5, 1], "s": "ä", "c": "b", "n": 10, "t": [[0, 2, 0], [2, 3, 5], [3, 4, 6]]},
        {"v": None, "s": None, "c": None, "n": 9.0, "t": []},
        {"v": [1, 2, 3], "s": "", "c": "a", "n": 1, "t": []},
        {"v": [1, float("nan")], "s": "", "c": "a", "n": 1, "t": []},
        {"v": [1, 2], "s": 12, "c": "z", "n": 1, "t": []},
    ]
    fields = {
        "v": {"kind": "vector", "optional": True},
        "s": {"kind": "string", "optional": True},
        "c": {"kind": "category", "classes": ["b", "a"], "optional": True},
        "n": "category",
        "t": "timings",
    }
    report = convert(write(tmp_path / "a.jsonl", rows), tmp_path / "out", fields, max_rejected=1)
    assert examples(report) == [
        rows[0] | {"id": "a.jsonl/0", "c": 0, "n": 1},
        rows[1] | {"id": "a.jsonl/1", "c": 2, "n": 0},
    ]
    assert jaxdata.open(report.output).fields["n"].classes == ("9", "10")
    assert [line["reason"] for line in ledger(report)] == ["wrong_dim", "non_finite_vector", "unknown_class"]


def test_parquet_text_that_is_not_utf8_is_rejected(tmp_path):
    texts = pa.array([b"fine", b"\xff\xfe"]).view(pa.string())
    report = convert(
        write(tmp_path / "a.parquet", pa.table({"s": texts})), tmp_path / "out", {"s": "string"}, max_rejected=1
    )
    assert (column(report, "s"), report.reasons) == (["fine"], {"bad_encoding": 1})


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 1030) | st.integers() | st.floats() | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=10,
)
KINDS = {
    "codes": CODES | {"codebooks": 2, "axes": "frames_first"},
    "latents": {"kind": "latents", "dim": 2, "axes": "frames_first", "dtype": "float32"},
    "vector": {"kind": "vector", "dim": 2},
    "text": {"kind": "text", "tokenizer": "bytes"},
    **{kind: {"kind": kind} for kind in ("tokens", "string", "category", "timings")},
}


@given(st.lists(JSON, min_size=1, max_size=4), st.sampled_from(sorted(KINDS)))
def test_a_row_has_one_fate_whatever_its_neighbours(tmp_path_factory, cells, kind):
    def stored(rows):
        rows = [{"id": "first", "x": None}, *rows]
        fields = {"x": KINDS[kind] | {"optional": True}}
        report = convert(rows, tmp_path_factory.mktemp("out"), fields, id="id", max_rejected=1)
        assert report.read == len(rows)
        return [row["id"] if kind == "category" else row for row in examples(report)[1:]]

    rows = [{"id": i, "x": cell} for i, cell in enumerate(cells)]
    assert stored(rows) == [each for row in rows for each in stored([row])]


ODD = st.sampled_from([True, None, -1, 1.5, 2.0, 1 << 63, 1 << 64, "1", b"1", {}, {1: 1}, [], [[1]]])
VALUES = st.lists(st.integers(0, 3) | st.integers(0, 3) | ODD, max_size=3)


@settings(max_examples=500)
@given(st.lists(VALUES, max_size=3) | st.lists(st.lists(VALUES | ODD, max_size=2), max_size=3))
def test_a_row_of_lists_fares_the_same_among_any_others(cells):
    """Alone and as a tuple, a row takes none of the shortcuts for whole columns."""

    def outcomes(cells):
        rows = Rows({}, range(len(cells)))
        arrays = gather(cells, rows, "x", None)
        values = np.split(arrays.values, arrays.starts[1:])
        return [None if row in rows.rejected else values[row].tolist() or None for row in range(len(cells))]

    assert outcomes(cells) == [outcomes([tuple(cell)])[0] for cell in cells]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_largest_floats_pass_and_no_infinity_or_nan_does(tmp_path, dtype):
    largest = np.finfo(dtype).max
    for number, value in enumerate([largest, -largest, -0.0, np.inf, -np.inf, np.nan, -np.nan]):
        rows = [{"x": np.array([[1, each]], dtype)} for each in (-1, value)]
        report = convert(rows, tmp_path / str(number), {"x": {"kind": "latents", "dim": 2}}, max_rejected=1)
        assert report.written == 1 + np.isfinite(value)


@pytest.mark.parametrize(("dtype", "mean", "spread"), [("float16", 1000, 0.3), ("float32", 1e6, 0.1)])
def test_moments_hold_where_the_mean_dwarfs_the_spread(dtype, mean, spread):
    frames = np.random.default_rng(0).normal(mean, spread, (100_000, 3)).astype(dtype)
    frames[:, 2] = mean + 1
    moments = Moments().add(frames[:777]).add(frames[777:])
    exact = frames.astype(np.float64) - mean
    np.testing.assert_allclose(moments.mean, exact.mean(0) + mean, rtol=1e-14)
    np.testing.assert_allclose(moments.squares, exact.var(0) * len(frames), rtol=1e-8)


@pytest.mark.parametrize("shared_bytes", [1, 1 << 20])
def test_a_file_of_nulls_turns_no_integers_into_floats_wherever_parts_end(tmp_path, monkeypatch, shared_bytes):
    monkeypatch.setattr("converters.jobs.tasks.SHARED_BYTES", shared_bytes)
    write(tmp_path / "in/a.parquet", pa.table({"n": pa.array([None], pa.float64())}))
    write(tmp_path / "in/b.parquet", pa.table({"n": [(1 << 53) + 1]}))
    report = convert(tmp_path / "in", tmp_path / "out", {"n": {"kind": "number", "optional": True}})
    assert len(Snapshot(report.output).manifest.shards) == 1 + (shared_bytes == 1)
    assert column(report, "n") == [None, (1 << 53) + 1]
