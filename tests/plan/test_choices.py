import collections

import numpy as np
import pytest

import jaxdata
from tests import oracle
from tests.fixtures import SPEECH, clips, write
from tests.runs import all_segments, pipeline, unpack


def pair_length(own, reference):
    return len(oracle.higgs_v3(own["text"], own["codes"], reference["text"], reference["codes"])["text_ids"])


@pytest.mark.parametrize("length", [70, 256])
@pytest.mark.parametrize("block", [None, 16])
@pytest.mark.parametrize("filtered", [False, True])
def test_a_reference_is_another_of_the_group_that_fits_and_changes_each_epoch(tmp_path, length, block, filtered):
    rows = clips(150, speakers=25)
    for row in rows[:30]:
        row["split"] = "val"
    rows[40]["group"], rows[41]["group"], rows[42]["group"] = None, None, "alone"
    config = {"filter": {"codes": {"min": 4}}} if filtered else {}
    run = pipeline(
        write(tmp_path, rows), reference="same_group", length=length, epochs=4, shuffle={"block": block}, **config
    )
    train = [row for row in rows[30:] if not filtered or len(row["codes"]) >= 4]
    chosen = collections.defaultdict(dict)
    for segment in all_segments(run):
        chosen[segment.id][segment.epoch] = segment.reference
    for place, row in enumerate(train):
        near = train[place - place % block :][:block] if block else train
        peers = [each for each in train if each is not row and row["group"] and each["group"] == row["group"]]
        anywhere = {each["id"] for each in peers if pair_length(row, each) <= length}
        fitting = anywhere & {each["id"] for each in near} or anywhere or {None}
        references = [chosen[row["id"]][epoch] for epoch in range(4)]
        assert set(references) <= fitting and len(set(references[: len(fitting)])) == min(len(fitting), 4)
    without = sum(reference is None for each in chosen.values() for reference in each.values())
    assert run.shares(run.num_steps)[0].without_reference == without >= 8


def test_in_buckets_too_a_reference_changes_each_epoch(tmp_path):
    rows = {row["id"]: row for row in clips(200, speakers=45)}
    chosen = collections.defaultdict(dict)
    for each in all_segments(
        pipeline(write(tmp_path, list(rows.values())), reference="same_group", mode="bucket", epochs=6)
    ):
        assert each.reference != each.id and rows[each.reference]["group"] == rows[each.id]["group"]
        chosen[each.id][each.epoch] = each.reference
    assert all(references[epoch] != references[epoch + 1] for references in chosen.values() for epoch in range(5))


def test_a_cropped_reference_loses_its_transcript(tmp_path):
    rows = {row["id"]: row for row in clips(80)}
    run = pipeline(write(tmp_path, list(rows.values())), reference={"same_group": True, "max_frames": 10})
    offsets = set()
    for segment, arrays in unpack(run):
        own, reference = rows[segment.id], rows[segment.reference]
        spare = max(len(reference["codes"]) - 10, 0)
        options = [
            oracle.higgs_v3(
                own["text"], own["codes"], () if spare else reference["text"], reference["codes"][first : first + 10]
            )
            for first in range(spare + 1)
        ]
        offsets.add([all(np.array_equal(arrays[key], each[key]) for key in each) for each in options].index(True))
    assert len(offsets) > 8


def test_dropout_removes_references_and_text_independently(tmp_path):
    run = pipeline(
        write(tmp_path, clips(2000)), reference="same_group", dropout={"reference": 0.3, "text": 0.5}, rows=32
    )
    found = collections.Counter()
    for segment, arrays in unpack(run):
        ids = arrays["text_ids"].tolist()
        assert (151679 in ids) == (segment.reference is not None)
        found[151679 in ids, ids[ids.index(151672) + 1] != 151670] += 1 / 2000
    assert found == pytest.approx(
        {(True, True): 0.35, (True, False): 0.35, (False, True): 0.15, (False, False): 0.15}, abs=0.03
    )
    assert run.shares(run.num_steps)[0].without_reference == 0


def test_named_references(tmp_path):
    fields = SPEECH | {"ref_id": {"kind": "string", "optional": True}}
    rows = [row | {"group": None} for row in clips(5)]
    rows[0]["ref_id"], rows[1]["ref_id"], rows[3]["split"], rows[4]["split"] = "clip-1", "clip-3", None, "val"
    path = write(tmp_path / "good", rows, fields)
    assert len(jaxdata.open(path)) == 4
    run = pipeline(path, reference={"field": "ref_id"})
    assert {each.id: each.reference for each in all_segments(run)} == {
        "clip-0": "clip-1",
        "clip-1": "clip-3",
        "clip-2": None,
    }
    lengths = {segment.id: len(arrays["labels"]) for segment, arrays in unpack(run)}
    assert lengths["clip-1"] == pair_length(rows[1], rows[3])
    with pytest.raises(jaxdata.ConfigError, match="too long"):
        pipeline(path, reference={"field": "ref_id"}, length=max(lengths.values()) - 1)
    for name, fault in [
        ("clip-9", "not in the dataset"),
        ("clip-4", "in split 'val'"),
        ("clip-2", "the example itself"),
    ]:
        rows[2]["ref_id"] = name
        with pytest.raises(jaxdata.DataError, match=f"'clip-2'.*'{name}', which is {fault}"):
            pipeline(write(tmp_path / name, rows, fields), reference={"field": "ref_id"})


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    rows = clips(300)
    for i, row in enumerate(rows):
        row |= {
            "score": None if i % 10 == 0 else i % 7 / 2,
            "language": ["en", "tr", "de", None][i % 4],
            "set": f"s{i % 3}",
        }
    fields = {
        "text": {"kind": "tokens"},
        "set": {"kind": "string"},
        "codes": SPEECH["codes"] | {"frame_rate": 12.5},
        "score": {"kind": "number", "optional": True},
        "language": {"kind": "category", "optional": True},
    }
    return write(tmp_path_factory.mktemp("scored"), rows, fields), rows


@pytest.mark.parametrize(
    ("filter", "passes"),
    [
        ({"duration": {"min": 0.8, "max": 2}}, lambda row: 10 <= len(row["codes"]) <= 25),
        ({"score": {"max": 1}}, lambda row: row["score"] is not None and row["score"] <= 1),
        ({"language": ["en", "de"]}, lambda row: row["language"] in ("en", "de")),
        ({"language": {"not": "en"}, "set": "s1"}, lambda row: row["language"] != "en" and row["set"] == "s1"),
    ],
)
def test_filters_keep_what_passes_and_count_the_rest(scored, filter, passes):
    path, rows = scored
    run, expected = pipeline(path, filter=filter), sorted(row["id"] for row in rows if passes(row))
    assert sorted(each.id for each in all_segments(run)) == expected
    assert run.left_out == [{"filtered": len(rows) - len(expected)}]


def test_a_subset_is_seeded_taken_after_the_filter_and_the_same_in_every_epoch(scored):
    def ids(**config):
        run = pipeline(scored[0], filter={"language": "en"}, epochs=3, **config)
        counts = collections.Counter(each.id for each in all_segments(run))
        assert set(counts.values()) == {3} and run.left_out == [{"filtered": 225, "outside_subset": 60}]
        return set(counts)

    assert ids(subset=15) == ids(subset=0.2) != ids(subset=15, seed=1)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"filter": {"scor": 1}}, "Did you mean 'score'"),
        ({"filter": {"language": "EN"}}, "Did you mean 'en'"),
        ({"filter": {"score": {"min": 99}}}, "None of the 300 examples"),
        ({"split": "val"}, "no examples in split 'val'"),
        ({"dropout": {"reference": 0.1}}, "no 'reference' to drop"),
        ({"reference": "same-group"}, "Did you mean 'same_group'"),
        ({"reference": "same_group", "layout": "text"}, "no part for one"),
        ({"mode": "stream"}, "one text field"),
        ({"sede": 1}, "Did you mean 'seed'"),
        ({"rows": 0}, "batch.rows: Input should be greater"),
    ],
)
def test_a_wrong_config_is_refused_with_the_key(scored, config, message):
    with pytest.raises(jaxdata.ConfigError, match=message):
        pipeline(scored[0], **config)


def test_block_shuffle_finds_references_where_speakers_are_scattered(tmp_path):
    speakers = np.random.default_rng(0).permutation(600) // 3
    rows = {row["id"]: row | {"group": str(speaker)} for row, speaker in zip(clips(600), speakers, strict=True)}
    run = pipeline(write(tmp_path, list(rows.values())), reference="same_group", shuffle={"block": 16})
    assert all(rows[each.reference]["group"] == rows[each.id]["group"] for each in all_segments(run))


@pytest.mark.parametrize(
    ("reference", "alike"),
    [
        ("same_group", ["group", "speaker"]),
        ({"same": "group"}, ["group"]),
        ({"same": ["speaker", "room"]}, ["speaker", "room"]),
    ],
)
def test_a_reference_agrees_in_the_named_fields_and_by_default_in_the_speaker(tmp_path, reference, alike):
    rows = {
        row["id"]: row | {"speaker": i % 2, "room": [None, "a", "b"][i % 3]}
        for i, row in enumerate(clips(30, speakers=3))
    }
    fields = SPEECH | {"speaker": {"kind": "number"}, "room": {"kind": "string", "optional": True}}
    drawn = collections.defaultdict(set)
    for each in all_segments(pipeline(write(tmp_path, list(rows.values()), fields), reference=reference, epochs=9)):
        drawn[each.id].add(each.reference)
    for id, row in rows.items():
        fellows = {
            other for other in rows if all(row[key] is not None and rows[other][key] == row[key] for key in alike)
        }
        assert drawn[id] == (fellows - {id} or {None})


@pytest.mark.parametrize(("name", "left"), [("text", {2}), ("style", {1}), ("all", set())])
def test_dropout_takes_only_the_field_that_it_names(tmp_path, name, left):
    rows = [row | {"text": [1], "style": [2]} for row in clips(4)]
    layout = {"parts": [{"text": "style"}, {"text": "text"}, {"codes": "codes", "offset": 9}]}
    run = pipeline(
        write(tmp_path, rows, SPEECH | {"style": SPEECH["text"]}), layout=layout, length=512, dropout={name: 1}
    )
    assert set(run.batch_at(0)["input_ids"].ravel()) & {1, 2} == left
