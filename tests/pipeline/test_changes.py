"""Changes of a run, one kind at a time. test_chains.py combines them."""

import collections
import copy
import gc
import itertools
import json
import pickle
import shutil
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

import converters
import jaxdata
from jaxdata.history.state import StateEncoder
from jaxdata.plan.cursor import Cursor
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


def test_skipping_keeps_the_later_batches_also_epochs_after_an_append(tmp_path):
    config = {"layout": "text", "mode": "pad", "length": 16, "epochs": None}
    state = state_at(pipeline(documents(tmp_path, 40), **config), 2)
    run = pipeline(documents(tmp_path, 8, first=40, append=True), **config).change(state)
    assert_same(run.change(state_at(run, 40), skip_steps=2).batch_at(42), run.batch_at(42))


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


def converted(folder, **keys):
    rows = [
        {"id": f"e{i}", "who": ["george", "ann", "bob"][i % 3], "text": "x" * (1 + i % 7), "score": i % 10}
        for i in range(60)
    ]
    fields = {"text": {"kind": "text", "tokenizer": "bytes", "eos": 0}, "who": "category", "score": "number"}
    converters.convert({"source": rows, "output": folder / "v1", "id": "id", "fields": fields} | keys)
    return str(folder / "v1")


def with_column(source, column, values):
    table = Path(source).with_name(f"{column}.csv")
    table.write_text(f"id,{column}\n" + "".join(f"e{i},{value}\n" for i, value in enumerate(values)))
    converters.convert({"source": source, "output": f"{source}-{column}", "join": table})
    return f"{source}-{column}"


def test_new_names_for_the_speakers_undo_no_removal(tmp_path):
    old, config = converted(tmp_path, group="who"), {"layout": "text", "filter": {"group": {"not": ["george"]}}}
    state = pipeline(old, **config).change(state_at(pipeline(old, layout="text"), 0)).first_state
    renamed = with_column(old, "group", [f"voice-{i % 3}" for i in range(60)])
    with pytest.raises(jaxdata.StateError, match="bring back example 'e0'"):
        pipeline(renamed, **config).change(state)
    moved = pipeline(renamed, layout="text", filter={"group": {"not": ["voice-0"]}}).change(state)
    assert sorted(int(each.id[1:]) for each in all_segments(moved)) == [i for i in range(60) if i % 3]


def test_new_scores_may_cross_a_bound_that_held_from_the_start_and_no_other(tmp_path):
    old, config = converted(tmp_path), {"layout": "text", "filter": {"score": {"min": 5}}, "epochs": 2}
    rescored = pipeline(with_column(old, "score", [9] * 60), **config)
    moved = rescored.change(pipeline(old, **config).first_state)
    assert len(all_segments(moved)) == 120
    tightened = pipeline(old, **config).change(pipeline(old, layout="text", epochs=2).first_state)
    with pytest.raises(jaxdata.StateError, match="bring back"):
        rescored.change(tightened.first_state)


def test_a_second_source_brings_no_removed_example_back(speech):
    first, without = {"path": speech[0], "weight": 1}, {"path": speech[0], "weight": 1, "filter": WITHOUT_SPEAKER}
    state = pipeline(without).change(state_at(pipeline(first), 2)).first_state
    with pytest.raises(jaxdata.StateError, match="bring back example 'clip-0'"):
        pipeline(without, first).change(state)
    assert pipeline(without, without).change(state).num_steps
    assert pipeline(without, first).change(pipeline(without).first_state).num_steps  # nobody was removed from this run


@pytest.mark.parametrize("meaning", ["tokenizer", "classes"])
def test_numbers_keep_their_meaning_unless_the_change_is_allowed(tmp_path, meaning):
    old, layout = converted(tmp_path), {"parts": [{"text": "text"}], "values": ["who"]}
    if meaning == "classes":
        new = with_column(old, "who", ["zyx"[i % 3] for i in range(60)])
    else:
        from tokenizers import Tokenizer, models

        new, file = f"{old}-words", str(tmp_path / "tokenizer.json")
        Tokenizer(models.BPE({"x": 0, "xx": 1}, [("x", "x")])).save(file)
        converters.convert({"source": old, "output": new, "fields": {"text": {"tokenizer": file, "eos": 0}}})
    state = pipeline(old, layout=layout).first_state
    with pytest.raises(jaxdata.StateError, match=rf'mean something else.*allow=\["{meaning}"\]'):
        pipeline(new, layout=layout).change(state)
    assert len(all_segments(pipeline(new, layout=layout).change(state, allow=[meaning]))) == 60


def test_a_transform_is_neither_lost_nor_gained_in_silence(speech):
    plain = pipeline(speech[0])
    transformed = jaxdata.Pipeline.from_config(
        plain.config.model_dump(exclude_unset=True), transform=lambda each, _: each
    )
    for load in (plain.resume, plain.change):
        with pytest.raises(jaxdata.StateError, match="this pipeline has none"):
            load(transformed.first_state)
    with pytest.raises(jaxdata.StateError, match="transform"):
        transformed.resume(plain.first_state)
    assert plain.resume(plain.change(transformed.first_state, allow=["transform"]).first_state).num_steps
    assert transformed.resume(transformed.change(plain.first_state).first_state).num_steps


@pytest.mark.parametrize("how", ["derived", "converted again"])
def test_a_dataset_is_not_mixed_with_a_copy_that_was_split_anew(tmp_path, how):
    whole, split = converted(tmp_path), {"split": {"val": 0.2}}
    if how == "derived":
        copy = converters.convert({"source": whole, "output": tmp_path / "v2"} | split).output
    else:
        copy = converted(tmp_path / "again", **split)
    with pytest.raises(jaxdata.ConfigError, match=r"in split 'train' of .*v1 and in split 'val'"):
        pipeline({"path": whole, "weight": 1}, {"path": copy, "weight": 1}, layout="text")


def test_a_state_grows_evenly_with_a_list_of_removed_ids(tmp_path):
    path, order, sizes = documents(tmp_path, 1200, 3), np.random.RandomState(0).permutation(1200), []
    run = pipeline(path, layout="text", mode="pad", rows=512, epochs=None)
    for count in range(30, 600, 30):
        filter = {"id": {"not": sorted(map(str, order[:count]))}}
        state = state_at(run, run.first_step + 2)
        run = pipeline(path, layout="text", mode="pad", rows=512, epochs=None, filter=filter).change(state)
        sizes.append(len(json.dumps(run.first_state)))
    assert sizes[-1] - sizes[-7] < 1.3 * (sizes[7] - sizes[1])


def test_a_state_names_no_code_that_is_then_imported(speech, monkeypatch):
    sources = [{"name": name, "path": speech[0], "weight": 1} for name in "ab"]
    run = pipeline(*sources).run
    settings = copy.deepcopy(run.header.settings)
    settings["sources"][1]["layout"] = {"name": "this:d"}
    state = StateEncoder(run.header.replace(settings=settings))(Cursor(1, run.planner.first.window))
    monkeypatch.delitem(sys.modules, "this", raising=False)
    for load in (pipeline(*sources).resume, pipeline(sources[0]).change):
        with pytest.raises(jaxdata.Error):
            load(state)
    assert "this" not in sys.modules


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
