"""Stages, changes of length, and sources that come and go by name."""

import collections
import itertools
import json
import shutil

import numpy as np
import pytest

import jaxdata
from jaxdata.pipeline.preview import sightings
from jaxdata.plan.planner import Planner
from tests.fixtures import clips, write
from tests.runs import all_segments, assert_same, pipeline, saved, state_at

TEXT = {"text": {"kind": "tokens"}}
LAYOUT = {"parts": [{"text": "text"}], "labels": "shifted"}


def documents(path, count, first=0, longest=40):
    """Token t of document i is 100 i + t."""
    lengths = {i: 3 + i * 7919 % (longest - 2) for i in range(first, first + count)}
    return write(path, [{"id": str(i), "text": 100 * i + np.arange(n)} for i, n in lengths.items()], TEXT)


def targets(batches):
    return collections.Counter(token for batch in batches for token in batch["labels"][batch["labels"] >= 0].tolist())


def all_targets(*paths):
    return [token for path in paths for example in jaxdata.open(path) for token in example["text"][1:].tolist()]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stages")
    return [
        documents(folder / name, count, 1000 * at)
        for at, (name, count) in enumerate([("a", 400), ("b", 90), ("c", 60)])
    ]


def named(paths, **weights):
    return [{"name": name, "path": paths["abc".index(name)], "weight": weight} for name, weight in weights.items()]


STAGES = [
    {"step": 3, "batch": {"rows": 8}},
    {"step": 10, "batch": {"rows": 2, "length": 64}, "weights": {"b": 6}},
    {"positions": 4000, "batch": {"length": 12}, "temperature": 2},
]


@pytest.mark.parametrize("shuffle", [True, {"block": 8}, {"pool": 64}])
def test_a_staged_run_gives_each_target_once_and_resumes_anywhere(paths, shuffle):
    def staged():
        config = {"layout": LAYOUT, "length": 16, "too_long": "split", "epochs": 2, "shuffle": shuffle}
        return pipeline(*named(paths, a=3, b=1), stages=STAGES, **config)

    run, batches, states = staged(), [], []
    iterator = iter(run.host_batches())
    for batch in iterator:
        batches.append(batch)
        states.append(saved(iterator))
    assert targets(batches) == dict.fromkeys(all_targets(*paths[:2]), 2)
    assert [share.epochs for share in run.shares(len(batches))] == pytest.approx([2, 2])
    filled = np.cumsum([np.count_nonzero(batch["segment_ids"]) for batch in batches])
    third = int(np.searchsorted(filled, 4000)) + 1
    expected = [(4, 16)] * 3 + [(8, 16)] * 7 + [(2, 64)] * (third - 10) + [(2, 12)] * (len(batches) - third)
    assert [batch["labels"].shape for batch in batches] == expected and run.num_steps == len(batches)
    assert run.shapes == [batch["labels"].shape for batch in run.blank_batches()] == list(dict.fromkeys(expected))

    for step in (2, 3, 4, 10, 11, third - 1, third, third + 1, len(batches) - 3):
        resumed = staged().resume(states[step - 1])
        for batch, again in zip(batches[step : step + 3], resumed.host_batches(threads=0), strict=False):
            assert_same(batch, again)
        assert_same(resumed.batch_at(1), batches[1])
        assert_same(run.batch_at(step), batches[step])


def test_a_new_value_that_a_stage_overrules_is_refused(paths):
    def staged(rows=4, b=1, stages=STAGES):
        return pipeline(*named(paths, a=3, b=b), layout=LAYOUT, rows=rows, length=16, too_long="split", stages=stages)

    early, late = state_at(staged(), 2), state_at(staged(), 11)
    assert len(staged(rows=6, b=2).change(early).explain(2)) == 6
    for keys, message in [({"rows": 6}, "`batch.rows` .* sets it to 2"), ({"b": 2}, "weight of source b")]:
        with pytest.raises(jaxdata.StateError, match=message):
            staged(**keys).change(late)
    edited = [STAGES[0], STAGES[1] | {"batch": {"rows": 6, "length": 64}}, STAGES[2]]
    assert len(staged(rows=16, stages=edited).change(late).explain(11)) == 6


def test_a_stage_is_the_change_that_one_would_make_by_hand(paths):
    config = {"layout": LAYOUT, "too_long": "split", "epochs": None}
    stage = {"step": 7, "batch": {"length": 48}, "weights": {"b": 4}}
    staged = pipeline(*named(paths, a=1, b=1), length=16, stages=[stage], **config)
    first = pipeline(*named(paths, a=1, b=1), length=16, **config)
    second = pipeline(*named(paths, a=1, b=4), length=48, **config).change(state_at(first, 7))
    by_hand = itertools.chain(itertools.islice(first.host_batches(), 7), second.host_batches())
    for _, one, other in zip(range(90), staged.host_batches(), by_hand, strict=False):
        assert_same(one, other)
    assert max(each.positions for each in all_segments(second, range(7, 12))) > 16


@pytest.mark.parametrize("mixed", [False, True])
def test_a_longer_row_takes_in_the_documents_that_were_skipped(paths, mixed):
    sources = named(paths, a=1, b=1) if mixed else paths[:2]
    stages = [{"step": 4, "batch": {"length": 64}}]
    run = pipeline(*sources, layout=LAYOUT, length=20, too_long="skip", stages=stages)
    assert targets(run.host_batches()) == dict.fromkeys(all_targets(*paths[:2]), 1)


def test_a_stream_goes_on_inside_its_documents(paths):
    stages = [{"step": 5, "batch": {"length": 50}}, {"step": 9, "batch": {"length": 3, "rows": 32}}]
    run = pipeline(paths[1], layout=LAYOUT, mode="stream", length=7, stages=stages)
    seen = collections.Counter()
    for batch in run.host_batches():
        seen += targets([batch]) + collections.Counter(batch["input_ids"][batch["segment_ids"][:, 0] > 0, 0].tolist())
    assert seen == dict.fromkeys(np.concatenate([each["text"] for each in jaxdata.open(paths[1])]).tolist(), 1)


def test_buckets_have_the_shapes_that_were_announced(paths):
    stages = [{"step": 3, "batch": {"rows": 6, "buckets": 2}}]
    run = pipeline(paths[0], layout=LAYOUT, mode="bucket", length=48, batch={"buckets": 3}, stages=stages)
    shapes = [batch["labels"].shape for batch in run.host_batches()]
    assert set(shapes[:3]) <= set(run.shapes[:3]) and set(shapes[3:]) == set(run.shapes[3:])


def test_a_stage_begins_early_once_only_its_sources_are_left(paths):
    run = pipeline(*named(paths, c=1, b=0), layout=LAYOUT, length=64, stages=[{"step": 10**6, "weights": {"b": 1}}])
    assert targets(run.host_batches()) == dict.fromkeys(all_targets(*paths[1:]), 1)


def test_skipped_steps_may_cross_a_stage(paths):
    run = pipeline(*named(paths, a=3, b=1), layout=LAYOUT, length=16, too_long="split", stages=STAGES[:2])
    skipped = run.change(state_at(run, 2), skip_steps=12)
    for step, batch in zip(range(14, 20), run.resume(skipped.first_state).host_batches(), strict=False):
        assert_same(batch, run.batch_at(step))
    with pytest.raises(jaxdata.ConfigError, match="Step 5 was skipped"):
        skipped.explain(5)


@pytest.mark.parametrize(
    "stages", [[{"step": 2, "batch": {"rows": 4}}], [STAGES[0] | {"step": 2}, {"positions": 1, "batch": {"length": 8}}]]
)
def test_skipping_from_the_first_step_of_a_stage_keeps_the_later_batches(paths, stages):
    run = pipeline(paths[0], layout=LAYOUT, length=16, too_long="split", stages=stages)
    assert run.change(state_at(run, 2), skip_steps=1).explain(3) == run.explain(3)


@pytest.mark.parametrize(
    ("batch", "message"), [({"mode": "pad"}, "keeps its `mode`"), ({"length": 8}, "too long.*`batch.length` is 8")]
)
def test_what_would_stop_a_later_stage_is_refused_at_the_start(paths, batch, message):
    with pytest.raises(jaxdata.ConfigError, match=message):
        pipeline(paths[0], layout=LAYOUT, stages=[{"step": 10**6, "batch": batch}])


def test_a_stage_with_other_max_segments_has_a_blank_batch_or_is_refused(paths):
    config = {"layout": LAYOUT, "stages": [{"step": 1, "batch": {"max_segments": 2}}]}
    run = pipeline(paths[0], random_key=True, **config)
    for batches in (run.blank_batches(), itertools.islice(run.host_batches(), 2)):
        assert [batch["random_key"].shape for batch in batches] == [(4, 64, 2), (4, 2, 2)]
    with pytest.raises(jaxdata.ConfigError, match=r"stages\.0\.batch: `max_segments` is for `mode: pack`"):
        pipeline(paths[0], mode="pad", **config)


@pytest.mark.parametrize("mixed", [False, True])
def test_named_sources_come_and_go_at_any_place(paths, mixed):
    def run_of(names):
        sources = named(paths, **dict.fromkeys(names, 1 if mixed else None))
        return pipeline(*sources, layout=LAYOUT, length=64, source_ids=True, epochs=2)

    run, batches = run_of("ab"), []
    for names in ("cab", "bc", "cb", "cab"):
        batches += itertools.islice(run.host_batches(), 3)
        state = state_at(run, run.first_step + 3)
        with pytest.raises(jaxdata.StateError, match=r"the list of sources.*pipeline.change"):
            run_of(names).resume(state)
        run = run_of(names).resume(run_of(names).change(state).first_state)
        batch = next(iter(run.host_batches()))
        filled = batch["segment_ids"] > 0
        assert [names[at] for at in batch["source_ids"][filled]] == [
            "abc"[at] for at in batch["input_ids"][filled] // 10**5
        ]
    seen = targets([*batches, *run.host_batches()])
    assert {seen[token] for token in all_targets(*paths[1:])} == {2}
    assert {seen[token] for token in all_targets(paths[0])} == ({2} if mixed else {1, 2})
    assert [(share.name, share.epochs) for share in run.shares(run.num_steps)][::2] == [("c", 2), ("b", 2)]
    assert run.explain(0) == run_of("ab").explain(0)


def test_a_dropped_source_can_be_deleted_some_steps_later(tmp_path, paths):
    gone = {"name": "gone", "path": shutil.copytree(paths[1], tmp_path / "gone"), "weight": 1}
    config = {"layout": LAYOUT, "length": 64, "epochs": None}
    run = pipeline(*named(paths, a=1), **config).change(state_at(pipeline(gone, *named(paths, a=1), **config), 3))
    early, late, expected = state_at(run, 4), state_at(run, 150), run.batch_at(150)
    shutil.rmtree(gone["path"])
    assert_same(next(iter(pipeline(*named(paths, a=1), **config).resume(late).host_batches())), expected)
    with pytest.raises(jaxdata.DataError, match="still draws from source gone"):
        pipeline(*named(paths, a=1), **config).resume(early)


def test_a_new_name_does_not_begin_a_source_again(paths):
    first = pipeline(*named(paths, a=1, b=1), layout=LAYOUT, length=64)
    renamed = [source | {"name": source["name"] + "2"} for source in named(paths, b=1, a=1)]
    second = pipeline(*renamed, layout=LAYOUT, length=64).change(state_at(first, 4))
    seen = targets([*itertools.islice(first.host_batches(), 4), *second.host_batches()])
    assert seen == dict.fromkeys(all_targets(*paths[:2]), 1)


def test_a_fraction_of_an_epoch_can_be_completed_later(paths):
    first = pipeline(paths[0], layout=LAYOUT, length=64, epochs=1.5)
    assert collections.Counter(each.epoch for each in all_segments(first)) == {0: 400, 1: 200}
    second = pipeline(paths[0], layout=LAYOUT, length=64, epochs=2).change(state_at(first, first.num_steps))
    assert targets([*first.host_batches(), *second.host_batches()]) == dict.fromkeys(all_targets(paths[0]), 2)


def test_a_change_adds_about_a_kilobyte_to_the_state_of_200_sources(paths):
    def mixture(turn):
        sources = [{"name": f"s{at}", "path": paths[0], "weight": 1 + at % 7 + (at == turn)} for at in range(200)]
        return pipeline(*sources[::-1], layout=LAYOUT, rows=64, length=64, epochs=None)

    before = state_at(mixture(0), 40)
    after = mixture(1).change(before)
    assert len(json.dumps(after.first_state)) - len(json.dumps(before)) < 1700
    assert_same(next(iter(after.resume(after.first_state).host_batches())), after.batch_at(40))


@pytest.mark.parametrize("mode", ["pack", "stream"])
def test_a_change_at_every_step_loses_nothing_and_stays_cheap(paths, mode, monkeypatch):
    def mixture(weight):
        return pipeline(*named(paths, a=weight, b=1), layout=LAYOUT, mode=mode, rows=8, length=48, epochs=3)

    run, planned, plan = mixture(1), [], Planner.plan_window
    for step in range(1, 21):
        run = mixture(1 + step % 3).change(state_at(run, step))
    monkeypatch.setattr(Planner, "plan_window", lambda self, start: planned.append(start) or plan(self, start))
    run = mixture(3).resume(run.first_state)
    assert len(planned) <= 9
    monkeypatch.undo()
    seen = collections.Counter()
    for batch in (*map(run.batch_at, range(20)), *run.host_batches()):
        seen += targets([batch])
        seen.update(batch["input_ids"][batch["segment_ids"][:, 0] > 0, 0].tolist() if mode == "stream" else [])
    assert {seen[token] for token in all_targets(*paths[:2])} == {3}


def test_a_paused_source_wakes_although_another_has_been_deleted(tmp_path, paths, caplog):
    gone = {"name": "gone", "path": shutil.copytree(paths[2], tmp_path / "gone"), "weight": 1}
    config = {"layout": LAYOUT, "length": 64, "epochs": None}
    first = pipeline(gone, *named(paths, a=1, b=1), **config)
    paused = pipeline(*named(paths, a=1, b=0), **config).change(state_at(first, 3))
    state, epochs = state_at(paused, 200), [each.epoch for each in all_segments(paused, range(200)) if each.id == "7"]
    shutil.rmtree(gone["path"])
    state = pipeline(*named(paths, a=1, b=0), rows=8, **config).change(state).first_state
    woken = pipeline(*named(paths, a=1, b=1), **config)
    woken = woken.resume(woken.change(state).first_state)
    assert "Source b passes over" in caplog.text and 1 in {each.source for each in all_segments(woken, range(200, 203))}
    assert sorted(each["epoch"] for each in sightings(woken, "7")["sightings"]) == sorted(epochs)


@pytest.mark.parametrize("shuffle", [True, {"pool": 32}])
def test_each_frame_of_split_audio_comes_once_under_all_lengths(tmp_path, shuffle):
    rows = [{"id": str(i), "codes": (100 * i + np.arange(1 + i * 7 % 60))[:, None]} for i in range(100)]
    path = write(tmp_path, rows, {"codes": {"kind": "codes", "width": 1, "size": 10**4}})
    stages = [{"step": 6, "batch": {"length": 40}}, {"step": 12, "batch": {"length": 7}}]
    layout = {"parts": [{"tokens": [1]}, {"codes": "codes", "offset": 2}]}
    run = pipeline(path, layout=layout, length=16, too_long="split", shuffle=shuffle, stages=stages)
    frames = [each - 2 for batch in run.host_batches() for each in batch["input_ids"][batch["positions"] > 0].tolist()]
    assert sorted(frames) == [frame for row in rows for frame in row["codes"][:, 0].tolist()]


@pytest.mark.parametrize("shuffle", [True, {"pool": 64}])
def test_each_turn_of_a_conversation_comes_once_under_all_lengths(tmp_path, monkeypatch, shuffle):
    rows = [row | {"group": f"talk-{i % 33}"} for i, row in enumerate(clips(300, frames=(2, 12)))]
    monkeypatch.setattr("jaxdata.plan.order.LARGE_POOL", 1)  # so that a window ends with its pool
    stages = [{"step": 3, "batch": {"length": 200}}, {"step": 5, "batch": {"length": 48}}]
    config = {"layout": "csm", "length": 96, "context": {"by": "group", "windows": True}, "shuffle": shuffle}
    run = pipeline(write(tmp_path, rows), stages=stages, **config)
    turns = [id for each in all_segments(run) for id in (*each.context, each.id)]
    assert sorted(turns) == sorted(row["id"] for row in rows) and len(list(run.host_batches())) == run.num_steps > 5
