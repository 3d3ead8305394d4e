import logging
import unicodedata

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv, parquet

import jaxdata
from jaxdata.plan import conditions
from tests.fixtures import SPEECH, clips, derive, write
from tests.runs import all_segments, assert_same, pipeline, state_at, unpack

TIMED = SPEECH["codes"] | {"frame_rate": 10}


def kept(run):
    return sorted(segment.id for segment in all_segments(run))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Speakers 0 to 3 with ten clips each, of which the last has no group."""
    rows = [row | {"room": f"r{i % 3}"} for i, row in enumerate(clips(40, speakers=4))]
    rows[-1]["group"] = None
    return write(tmp_path_factory.mktemp("filters"), rows, SPEECH | {"room": {"kind": "string"}}), rows


@pytest.mark.parametrize(
    ("filter", "numbers"),
    [
        ({"id": ["clip-3", "clip-20"]}, [3, 20]),
        ({"id": {"not": "clip-0"}}, range(1, 40)),
        ({"group": "clip-speaker-3"}, range(30, 39)),
        ({"group": {"not": ["clip-speaker-0", "clip-speaker-3"]}}, [*range(10, 30), 39]),
    ],
)
def test_ids_and_groups_are_tested_and_no_group_is_no_speaker(data, filter, numbers):
    assert kept(pipeline(data[0], filter=filter)) == sorted(f"clip-{number}" for number in numbers)


def test_a_field_named_group_keeps_its_meaning(tmp_path):
    rows = [row | {"group": "a" if i < 2 else "b"} for i, row in enumerate(clips(5))]
    path = write(tmp_path, rows, SPEECH | {"group": {"kind": "category"}})
    with pytest.raises(jaxdata.ConfigError, match="no class 'c'"):
        pipeline(path, filter={"group": "c"})
    assert kept(pipeline(path, filter={"group": "a"})) == ["clip-0", "clip-1"]


@pytest.mark.parametrize("short_list", [1000, 1])
@pytest.mark.parametrize("saved", [b"clip-1\nclip-2\n", b"\xef\xbb\xbfclip-2\r\n\r\n clip-1 ", b"clip-1\rclip-2\r"])
def test_a_list_in_a_file_is_read_as_people_save_it(data, tmp_path, monkeypatch, saved, short_list):
    monkeypatch.setattr(conditions, "SHORT_LIST", short_list)
    (tmp_path / "ids.txt").write_bytes(saved)
    listed = {"file": tmp_path / "ids.txt"}
    assert kept(pipeline(data[0], filter={"id": listed})) == ["clip-1", "clip-2"]
    assert len(kept(pipeline(data[0], filter={"id": {"not": listed}}))) == 38


@pytest.mark.parametrize(
    ("encoding", "message"), [("utf-16", "not UTF-8"), ("utf-16-le", "UTF-16"), (None, "not exist")]
)
def test_a_list_that_cannot_be_read_is_named(data, tmp_path, encoding, message):
    if encoding:
        (tmp_path / "ids.txt").write_text("clip-1\n", encoding)
    with pytest.raises(jaxdata.ConfigError, match=f"ids.txt.*{message}"):
        pipeline(data[0], filter={"id": {"not": {"file": tmp_path / "ids.txt"}}})


@pytest.mark.parametrize(("name", "value"), [("id", "clip-40"), ("group", "clip-speeker-1"), ("room", "R1")])
@pytest.mark.parametrize("key", ["in", "not"])
def test_a_value_that_no_example_has_is_named(data, tmp_path, caplog, name, value, key):
    known = data[1][0][name]
    with pytest.raises(jaxdata.ConfigError, match=f"has the {name} '{value}'"):
        pipeline(data[0], filter={name: {key: [known, value]}})
    (tmp_path / "list").write_text(f"{known}\n{value}\n")
    with caplog.at_level(logging.WARNING):
        pipeline(data[0], filter={name: {key: {"file": tmp_path / "list"}}})
    assert value in caplog.text


def test_a_value_may_be_in_another_source_or_in_the_dataset_before_a_removal(data, tmp_path):
    path, rows = data
    filter = {"group": {"not": "clip-speaker-0"}}
    assert len(kept(pipeline(path, write(tmp_path / "b", clips(5, prefix="b")), filter=filter))) == 35
    assert len(kept(pipeline(derive(path, tmp_path / "less", rows[10:]), filter=filter))) == 30


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(
    ("condition", "numbers"),
    [({"min": 0.7, "max": 0.8}, [1, 2]), ({"in": [0.6, 0.9]}, [0, 3]), ({"not": 0.7}, [0, 2, 3])],
)
def test_a_bound_means_the_value_that_the_source_wrote_for_it(tmp_path, dtype, condition, numbers):
    rows = [row | {"score": float(dtype(score))} for row, score in zip(clips(4), [0.6, 0.7, 0.8, 0.9], strict=True)]
    path = write(tmp_path, rows, SPEECH | {"score": {"kind": "number"}})
    assert kept(pipeline(path, filter={"score": condition})) == [f"clip-{number}" for number in numbers]


def test_a_float64_just_outside_a_bound_stays_outside(tmp_path):
    rows = [row | {"score": score} for row, score in zip(clips(2), [float(np.float32(0.7)), 0.71], strict=True)]
    assert kept(
        pipeline(write(tmp_path, rows, SPEECH | {"score": {"kind": "number"}}), filter={"score": {"min": 0.7}})
    ) == ["clip-1"]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"layout": "higgs_v3", "reference": {"codes": "ref_codes"}}, ["a", "c"]),
        ({"layout": {"name": "higgs_v3", "codes": "ref_codes"}}, ["b"]),
        ({"layout": "text"}, ["a", "c"]),
        ({"layout": "csm"}, ["a"]),
    ],
)
def test_duration_is_that_of_the_layouts_own_audio_in_all_its_turns(tmp_path, config, expected):
    frames = {"a": (90, 10, 5), "b": (10, 90, 5), "c": (90, 10, 50)}
    names = ("ref_codes", "codes", "codes_2")
    rows = [
        {"id": id, "text": [1, 2], "text_2": [3]} | {name: np.ones((n, 8)) for name, n in zip(names, each, strict=True)}
        for id, each in frames.items()
    ]
    path = write(tmp_path, rows, dict.fromkeys(["text", "text_2"], SPEECH["text"]) | dict.fromkeys(names, TIMED))
    assert kept(pipeline(path, filter={"duration": {"max": 2}}, **config)) == expected


@pytest.mark.parametrize(
    ("filter", "with_reference"),
    [
        ({"who": {"not": "b"}}, False),
        ({"language": "en"}, False),
        ({"group": {"not": "b"}}, False),
        ({"id": ["a"]}, False),
        ({"score": {"min": 1}}, True),
        ({"codes": {"max": 3}}, True),
    ],
)
@pytest.mark.parametrize("split", ["train", None])
def test_a_filter_on_names_holds_for_named_references_and_one_on_numbers_does_not(
    tmp_path, filter, with_reference, split
):
    rows = [
        {"id": "a", "who": "a", "language": "en", "score": 1, "codes": np.full((3, 8), 7), "ref": "b"},
        {"id": "b", "who": "b", "language": "tr", "score": 0, "codes": np.full((5, 8), 9), "split": split},
    ]
    fields = {"who": {"kind": "string"}, "language": {"kind": "category"}, "score": {"kind": "number"}}
    fields |= SPEECH | {"ref": {"kind": "string", "optional": True}}
    path = write(tmp_path, [row | {"text": [1], "group": row["who"]} for row in rows], fields)
    run = pipeline(path, reference={"field": "ref"}, filter=filter)
    ((segment, arrays),) = unpack(run)
    assert (segment.id, 9 in arrays["audio_codes"]) == ("a", with_reference)
    assert run.shares(1)[0].without_reference == (not with_reference)


@pytest.mark.parametrize("kind", ["string", "category", "number"])
def test_removing_one_value_keeps_the_nulls(tmp_path, kind):
    values = [1, 2, None] if kind == "number" else ["1", "2", None]
    rows = [row | {"who": who} for row, who in zip(clips(3), values, strict=True)]
    path = write(tmp_path, rows, SPEECH | {"who": {"kind": kind, "optional": True}})
    assert kept(pipeline(path, filter={"who": {"not": ["1"]}})) == ["clip-1", "clip-2"]
    assert kept(pipeline(path, filter={"who": ["1"]})) == ["clip-0"]


@pytest.mark.parametrize("name", ["id", "group", "room", "who"])
@pytest.mark.parametrize(("stored", "typed"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_an_accent_matches_however_it_is_spelt(tmp_path, name, stored, typed):
    rows = [row | {"room": "r", "who": "w"} for row in clips(2)]
    rows[0][name] = unicodedata.normalize(stored, "Zoë")
    path = write(tmp_path, rows, SPEECH | {"room": {"kind": "string"}, "who": {"kind": "category"}})
    assert kept(pipeline(path, filter={name: {"not": unicodedata.normalize(typed, "Zoë")}})) == ["clip-1"]


@pytest.mark.parametrize(
    ("top", "own", "rooms"),
    [({"not": "r0"}, {"not": "r1"}, [2]), ({"not": "r0"}, ["r0", "r1"], [1]), (["r0", "r1"], ["r1", "r2"], [1])],
)
def test_the_filters_at_the_top_and_in_a_source_both_hold(data, top, own, rooms):
    run = pipeline({"path": data[0], "filter": {"room": own}}, filter={"room": top})
    assert kept(run) == sorted(f"clip-{i}" for i in range(40) if i % 3 in rooms)


def test_a_bound_in_a_source_cannot_loosen_the_one_at_the_top(data):
    with pytest.raises(jaxdata.ConfigError, match="looser than the one at the top"):
        pipeline({"path": data[0], "filter": {"codes": {"max": 30}}}, filter={"codes": {"max": 20}})


@pytest.mark.parametrize("form", ["table", "column", "parquet", "csv", "plain.csv", "semicolons.csv"])
@pytest.mark.parametrize("ids", [["clip-1", "clip-2", "clip-1"], []])
def test_a_list_can_be_the_column_of_a_table(data, tmp_path, form, ids):
    table, file = (
        pa.table({"detail": pa.array(["a,\nb"] * len(ids), "str"), "id": pa.array(ids, "str")}),
        tmp_path / f"list.{form}",
    )
    if form == "plain.csv":
        file.write_text("".join(f"{id}\n" for id in ids))
    elif form == "semicolons.csv":
        csv.write_csv(table, file, csv.WriteOptions(delimiter=";"))
    else:
        (parquet.write_table if form == "parquet" else csv.write_csv)(table, file)
    listed = {"table": table, "column": table["id"]}.get(form, {"file": file})
    assert kept(pipeline(data[0], filter={"id": {"not": listed}})) == sorted({row["id"] for row in data[1]} - set(ids))


def test_a_null_is_not_trained_as_an_empty_text(tmp_path):
    rows = clips(3)
    rows[1]["text"] = None
    path = write(tmp_path, rows, SPEECH | {"text": {"kind": "tokens", "optional": True}})
    config = {"layout": {"parts": [{"codes": "codes", "offset": 1000, "loss": False}, {"text": "text"}]}, "length": 512}
    with pytest.raises(jaxdata.ConfigError, match=r"'clip-1'.*has a null in 'text'"):
        pipeline(path, **config)
    assert kept(pipeline(path, filter={"text": {"min": 0}}, **config)) == ["clip-0", "clip-2"]
    parts = [{"text": "text", "when": "text"}, {"codes": "codes", "offset": 1000}]
    assert len(kept(pipeline(path, layout={"parts": parts}, length=512))) == 3


def test_skipping_long_examples_reports_their_share_of_the_positions(tmp_path, caplog):
    path = write(
        tmp_path, [{"id": str(i), "text": np.ones(11 if i else 31)} for i in range(8)], {"text": SPEECH["text"]}
    )
    run = pipeline(path, layout="text", length=16, too_long="skip")
    assert run.left_out == [{"too_long": 1}] and "30.0% of the positions" in caplog.text
    assert jaxdata.views.plan(run)["sources"][0]["too_long_share"] == 0.3


def test_a_long_list_stays_out_of_the_state_and_may_grow_at_its_end(tmp_path):
    path, file = write(tmp_path / "data", clips(300)), tmp_path / "removed.txt"
    file.write_text("".join(f"elsewhere-{i}\n" for i in range(5000)) + "clip-0\n")
    config = {"filter": {"id": {"not": {"file": file}}}, "mode": "pad", "epochs": 2}
    before = pipeline(path, **config)
    state, seen = state_at(before, 10), [each.id for each in all_segments(before, range(10))]
    assert len(str(state)) < 1000
    with file.open("a") as lines:
        lines.writelines(f"clip-{i}\n" for i in range(100))
    with pytest.raises(jaxdata.StateError, match=r"pipeline\.change"):
        pipeline(path, **config).resume(state)
    after = pipeline(path, **config).change(state)
    later = [each.id for each in all_segments(after)]
    assert set(later) == {f"clip-{i}" for i in range(100, 300)} and {(seen + later).count(id) for id in later} == {2}
    assert_same(pipeline(path, **config).resume(state_at(after, 20)).batch_at(5), before.batch_at(5))
    file.write_text("".join(reversed(file.read_text().splitlines(keepends=True))))
    with pytest.raises(jaxdata.StateError, match=r"5,001 values.*removed.txt.*rewritten"):
        pipeline(path, **config).change(state)
