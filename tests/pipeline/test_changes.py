"""Changes of a run, one kind at a time. test_chains.py combines them."""

import collections
import copy
import gc
import itertools
import json
import pickle
import shutil
import weakref

import numpy as np
import pytest

import jaxdata
from tests.fixtures import SPEECH, clips, derive, write
from tests.runs import all_segments, assert_same, pipeline, saved, state_at

TEXT = {"text": {"kind": "tokens"}}
WITHOUT_SPEAKER = {"group": {"not": "clip-speaker-0"}}


def documents(path, count, length=10, first=0, **keys):
    """Document i is the token i, repeated."""
    rows = [{"id": str(i), "text": np.full(length, i)} for i in range(first, first + count)]
    return write(path, rows, TEXT, **keys)


def firsts(batches):
    return [i for batch in batches for i in batch["inputs"][(batch["positions"] == 0) & (batch["segment_ids"] > 0)]]


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    rows = clips(400)
    return write(tmp_path_factory.mktemp("speech"), rows), rows


@pytest.mark.parametrize("steps", [1, 3, 4])
@pytest.mark.parametrize("mixed", [False, True])
def test_more_epochs_give_every_example_once_more(tmp_path, steps, mixed):
    sources = [documents(tmp_path / "a", 90), documents(tmp_path / "b", 10, first=90)]
    sources = [{"path": path, "weight": 1} for path in sources] if mixed else sources
    config = {"layout": "text", "mode": "pad", "rows": 32}
    iterator = iter(pipeline(*sources, epochs=1, **config).host_batches())
    seen = firsts(itertools.islice(iterator, steps))
    seen += firsts(pipeline(*sources, epochs=2, **config).change(saved(iterator)).host_batches())
    assert sorted(seen) == sorted([*range(100)] * 2)


def test_the_order_survives_an_append_to_the_first_of_two_sources(tmp_path):
    paths = [documents(tmp_path / "a", 1500), documents(tmp_path / "b", 1500, first=1500)]
    config = {"layout": "text", "mode": "pad", "length": 16, "epochs": 2}
    iterator = iter(pipeline(*paths, rows=32, **config).host_batches())
    seen = firsts(itertools.islice(iterator, 5))
    documents(paths[0], 50, first=3000, append=True)
    iterator = iter(pipeline(*paths, rows=32, **config).change(saved(iterator)).host_batches())
    seen += firsts(itertools.islice(iterator, 135))
    seen += firsts(pipeline(*paths, rows=64, **config).change(saved(iterator)).host_batches())
    assert sorted(seen) == sorted([*range(3050)] * 2)


def test_a_small_source_keeps_its_share_under_frequent_changes(tmp_path):
    large, small = documents(tmp_path / "a", 500, 100), documents(tmp_path / "b", 50, 100, first=500)

    def mixture(weight):
        sources = {"path": large, "weight": weight}, {"path": small, "weight": 0.003}
        return pipeline(*sources, layout="text", mode="stream", rows=8, mix={"by": "positions"}, epochs=None)

    run = mixture(1)
    for turn in range(1, 21):
        run = mixture(1 + turn * 1e-6).change(state_at(run, 32 * turn))
    assert run.shares(640)[1].position_share == pytest.approx(0.003, rel=0.1)
    assert len(json.dumps(run.first_state)) < 20 * 500


def test_after_set_state_the_pipeline_describes_the_restored_run(tmp_path):
    paths = documents(tmp_path / "a", 600), documents(tmp_path / "b", 70, first=600)

    def mixture(weight):
        return pipeline(
            {"path": paths[0], "weight": 1}, {"path": paths[1], "weight": weight}, layout="text", epochs=None
        )

    restored = mixture(3)
    iterator = iter(restored.host_batches())
    iterator.set_state(state_at(mixture(3).change(state_at(mixture(1), 1)), 200))
    assert restored.shares(200) == iterator.shares()
    assert_same(restored.batch_at(200), next(iterator))
    assert_same(restored.batch_at(0), mixture(1).batch_at(0))
    next(iter(restored.host_batches()))
    assert_same(restored.batch_at(200), mixture(3).batch_at(200))


def leaves(value, path=()):
    if isinstance(value, dict | list) and value:
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(each, (*path, key))
    else:
        yield path, value


def test_a_state_with_any_one_value_changed_is_refused(speech):
    config = {"epochs": 2, "filter": WITHOUT_SPEAKER}
    run = pipeline(speech[0], rows=8, **config).change(state_at(pipeline(speech[0], epochs=2), 3))
    state = state_at(run, 5)
    for (*parents, key), value in leaves(state):
        for new in (None, value + 1 if type(value) is int else [[]], -1):
            node = edited = copy.deepcopy(state)
            for parent in parents:
                node = node[parent]
            node[key] = new
            if new != value:
                with pytest.raises(jaxdata.StateError):
                    run.resume(edited)
    assert run.resume(json.loads(json.dumps(state, sort_keys=True))).first_step == 5


def test_a_looser_filter_is_refused(speech):
    state = state_at(pipeline(speech[0], filter=WITHOUT_SPEAKER), 2)
    for filter in ({}, {"group": {"not": "clip-speaker-1"}}):
        with pytest.raises(jaxdata.StateError, match=r"looser.*'clip-0'"):
            pipeline(speech[0], filter=filter).change(state)


@pytest.mark.parametrize("keeps_filter", [False, True])
@pytest.mark.parametrize("shuffle", [True, "id_hash"])
def test_a_run_moves_to_a_derived_dataset_and_the_old_one_can_go(tmp_path, speech, keeps_filter, shuffle):
    old, rows = shutil.copytree(speech[0], tmp_path / "old"), speech[1]
    config = {"reference": "same_group", "epochs": 2, "shuffle": shuffle}
    first = pipeline(old, **config)
    second = pipeline(old, filter=WITHOUT_SPEAKER, **config).change(state_at(first, 3))
    state, before = state_at(second, 6), all_segments(second, range(6))
    assert before[: len(all_segments(first, range(3)))] == all_segments(first, range(3))
    others = [row | {"text": [5] * 9} for row in rows if row["group"] != "clip-speaker-0" and row["id"] != "clip-99"]
    new = derive(old, tmp_path / "new", others, changed=["text"])
    shutil.rmtree(old)

    moved = pipeline(new, filter=WITHOUT_SPEAKER if keeps_filter else {}, **config)
    with pytest.raises(jaxdata.StateError):
        moved.resume(state)
    third = pickle.loads(pickle.dumps(moved.change(state)))
    after, ids = all_segments(third), {row["id"] for row in others}
    assert {id for each in after for id in (each.id, each.reference)} <= ids
    given = collections.Counter((each.id, each.epoch) for each in before + after if each.id in ids)
    assert given == dict.fromkeys(itertools.product(ids, [0, 1]), 1)
    restored = moved.resume(state_at(third, 8))
    assert_same(next(iter(restored.host_batches())), third.batch_at(8))
    assert all_segments(restored, range(6)) == before
    with pytest.raises(jaxdata.DataError):
        restored.batch_at(0)


def test_a_stream_cannot_move_onto_other_tokens(tmp_path, speech):
    config = {"layout": "text", "mode": "stream", "length": 8}
    new = derive(speech[0], tmp_path, [row | {"text": [5] * 9} for row in speech[1]], changed=["text"])
    with pytest.raises(jaxdata.StateError, match="another length"):
        pipeline(new, **config).change(state_at(pipeline(speech[0], **config), 2))


@pytest.mark.parametrize("mode", ["pack", "bucket"])
@pytest.mark.parametrize("ending", [{"weight": 0}, {"weight": {0: 1, 5: 0}}, {"weight": 1, "epochs": 1}])
def test_a_source_that_the_run_is_done_with_can_be_deleted(tmp_path, mode, ending):
    def latents(name, count, frames):
        rows = [{"id": f"{name}{i}", "latents": np.full((1 + i % frames, 2), i)} for i in range(count)]
        return write(tmp_path / name, rows, {"latents": {"kind": "latents", "width": 2}})

    gone, stays = latents("gone", 20, 60), latents("stays", 300, 30)

    def mixture(own):
        sources = {"path": gone, **own}, {"path": stays, "weight": 1}
        return pipeline(*sources, layout={"name": "latent", "text": None}, mode=mode, length=64, epochs=None)

    run = mixture(ending).change(state_at(mixture({"weight": 1}), 2)) if ending == {"weight": 0} else mixture(ending)
    early, late, expected = state_at(run, 2), state_at(run, 200), [run.batch_at(step) for step in range(200, 203)]
    shutil.rmtree(gone)
    with pytest.raises(jaxdata.DataError, match=r"still draws from source 0.*gone"):
        mixture(ending).resume(early)
    iterator = iter(mixture(ending).host_batches())
    iterator.set_state(late)
    for batch in expected:
        assert_same(next(iterator), batch)
    assert iterator.shares()[0].examples == run.shares(203)[0].examples > 0
    assert next(iter(mixture({"weight": 0}).change(saved(iterator)).host_batches()))["segment_ids"].any()


def test_a_deleted_source_keeps_no_iterator_alive(tmp_path, speech):
    def first_batch():
        sources = {"path": speech[0], "weight": 1}, {"path": str(tmp_path / "gone"), "weight": 0}
        iterator = iter(pipeline(*sources, epochs=None).host_batches())
        next(iterator)
        return weakref.ref(iterator)

    iterator = first_batch()
    gc.collect()
    assert iterator() is None


def test_a_state_tells_every_earlier_step_but_the_skipped_ones(speech):
    first = pipeline(speech[0], epochs=None)
    second = pipeline(speech[0], epochs=None, rows=6).change(state_at(first, 3), skip_steps=2)
    third = pipeline(speech[0], epochs=None, rows=6, filter=WITHOUT_SPEAKER).change(state_at(second, 9))
    restored = pipeline(speech[0], epochs=None, rows=6, filter=WITHOUT_SPEAKER).resume(state_at(third, 12))
    for run, steps in [(first, range(3)), (second, range(5, 9)), (third, range(9, 12))]:
        for step, batch in zip(steps, run.host_batches(), strict=False):
            assert_same(restored.batch_at(step), batch)
    with pytest.raises(jaxdata.ConfigError, match="Step 4 was skipped"):
        restored.explain(4)


@pytest.mark.parametrize("related", ["appended", "derived", "filtered"])
def test_sources_that_share_examples_are_not_concatenated(tmp_path, speech, related):
    path, rows = speech
    if related == "appended":
        other = {"path": write(shutil.copytree(path, tmp_path / "v2"), clips(3, prefix="new"), append=True)}
    elif related == "derived":
        other = {"path": derive(path, tmp_path / "v2", rows[:50])}
    else:
        other = {"path": path, "filter": {"codes": {"min": 20}}}
    with pytest.raises(jaxdata.ConfigError, match="twice per epoch"):
        pipeline(path, other)
    assert pipeline({"path": path, "weight": 1}, other | {"weight": 1}).num_steps


def test_disjoint_shares_of_one_dataset_are_concatenated(speech):
    halves = [{"path": speech[0], "filter": {"codes": bound}} for bound in ({"max": 19}, {"min": 20})]
    assert sorted(each.id for each in all_segments(pipeline(*halves))) == sorted(row["id"] for row in speech[1])


def test_two_sources_may_each_have_codes_of_two_widths(tmp_path):
    fields = {"semantic": SPEECH["codes"] | {"width": 1}, "codes": SPEECH["codes"]}
    paths = [
        write(tmp_path / name, [{"id": name, "semantic": np.ones((9, 1)), "codes": np.ones((9, 8))}], fields)
        for name in "ab"
    ]
    layout = {"parts": [{"codes": "semantic", "offset": 300}, {"codes": "codes", "offset": 2000}]}
    assert len(all_segments(pipeline(*paths, layout=layout))) == 2
