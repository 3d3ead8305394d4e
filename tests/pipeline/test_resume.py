import collections
import itertools
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxdata
from jaxdata.plan.cursor import Cursor, Place, Tally, WindowStart
from jaxdata.plan.planner import Planner
from tests.fixtures import clips, write
from tests.runs import all_segments, assert_same, joined, pipeline, saved, state_at, unpack

MODES = {
    "pack": {"reference": "same_group", "dropout": {"reference": 0.2}, "random_key": True, "length": 150},
    "pad": {"mode": "pad", "length": 64},
    "bucket": {"mode": "bucket", "reference": "same_group", "length": 96},
    "stream": {"mode": "stream", "layout": {"name": "text", "eos": 0}, "length": 7},
    "block": {"shuffle": {"block": 8}, "reference": "same_group", "length": 150},
}
every_mode = pytest.mark.parametrize("config", MODES.values(), ids=MODES)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return [
        write(tmp_path_factory.mktemp(name), clips(count, count, name), per_part=40)
        for name, count in [("a", 101), ("b", 30), ("c", 900)]
    ]


@every_mode
@pytest.mark.parametrize("mixed", [False, True])
def test_a_state_from_any_step_continues_on_any_host_count(paths, config, mixed):
    sources = [{"path": paths[0], "weight": 2}, {"path": paths[1], "weight": 1}] if mixed else paths[:1]
    run = pipeline(*sources, rows=8, epochs=2, **config)
    iterator = iter(run.host_batches())
    states, batches = [saved(iterator)], []
    for batch in iterator:
        batches.append(batch)
        states.append(saved(iterator))
    assert len(batches) == run.num_steps and iterator.get_state() == states[-1]
    fresh = pipeline(*sources, rows=8, epochs=2, **config)
    for step, (state, hosts, threads) in enumerate(
        zip(states, itertools.cycle([1, 2, 4, 8]), itertools.cycle([0, 1, 3]))
    ):
        iterators = [iter(fresh.host_batches(host, hosts, threads=threads)) for host in range(hosts)]
        for each in iterators:
            each.set_state(state)
        rest = list(itertools.islice(zip(*iterators, strict=True), None if step % 8 == 0 else 2))
        assert len(rest) == len(batches[step:][: None if step % 8 == 0 else 2])
        for shares, batch in zip(rest, batches[step:], strict=False):
            assert_same(joined(shares), batch)
        assert all(each.get_state() == states[step + len(rest)] for each in iterators)
    for step in reversed(range(len(batches))):
        assert_same(fresh.batch_at(step), batches[step])


@every_mode
def test_both_stores_a_moved_dataset_and_long_runs_give_the_same_batches(tmp_path, paths, config):
    other = shutil.move(
        write(tmp_path / "here", clips(900, 900, "c"), store="tensorstore", per_part=333), tmp_path / "there"
    )
    one, two = pipeline(paths[2], rows=2, epochs=None, **config), pipeline(other, rows=2, epochs=None, **config)
    iterator = iter(two.host_batches())
    iterator.set_state(state_at(one, 0))
    for step, batch in zip(range(600), iterator, strict=False):
        if step % 7 == 0:
            assert_same(batch, one.batch_at(step))
    assert one.num_steps is None


def test_three_examples_on_eight_hosts(tmp_path):
    run = pipeline(write(tmp_path, clips(3)), mode="pad", rows=8)
    hosts = [list(run.host_batches(host, 8)) for host in range(8)]
    assert [[batch["labels"].shape for batch in batches] for batches in hosts] == [[(1, 256, 8)]] * 8
    assert sum(int(batches[0]["segment_ids"].max()) for batches in hosts) == 3


def test_a_late_resume_plans_one_window_from_a_small_state(paths, monkeypatch):
    run = pipeline(paths[2], mode="pad", rows=1, epochs=None)
    epochs = 10**7 // 900
    window = WindowStart(epochs, epochs * 900, (Place(epochs),), (Tally(),))
    state = run.run.state(Cursor(10 + epochs * 900, window))
    planned, plan = [], Planner.plan_window
    monkeypatch.setattr(Planner, "plan_window", lambda self, start: planned.append(start) or plan(self, start))
    iterator = iter(run.host_batches(threads=0))
    iterator.set_state(state)
    next(iterator)
    assert len(planned) == 1 and run.resume(state).segments(state["step"])[0][0].epoch == epochs
    assert len(str(iterator.get_state())) < 1000


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed is 0 in the state and 1 here. Restore"),
        ({"rows": 8}, r"batch.rows is 4 in the state and 8 here.*pipeline.change"),
        ({"length": 300}, "batch.length is 256 in the state and 300 here"),
        ({"mode": "pad"}, "batch.mode"),
        ({"layout": "text"}, "layout is .*higgs_v3.* in the state and .*text"),
        ({"layout": {"name": "higgs_v3", "specials": {"tts": 1}}}, "layout is"),
        ({"reference": "same_group"}, "reference is null"),
        ({"shuffle": False}, "shuffle.order"),
        ({"filter": {"codes": {"min": 2}}}, "filter.codes"),
        ({"epochs": 2}, "epochs is 1"),
    ],
)
def test_a_state_of_another_config_is_refused_by_name(paths, change, message):
    state, iterator = state_at(pipeline(paths[0]), 1), iter(pipeline(paths[0], **change).host_batches())
    before = iterator.get_state()
    with pytest.raises(jaxdata.StateError, match=message):
        iterator.set_state(state)
    assert iterator.get_state() == before


def test_other_data_and_damaged_states_are_refused(paths):
    run = pipeline(paths[2], mode="pad", epochs=2)
    state = state_at(run, 230)
    with pytest.raises(jaxdata.StateError, match=f"other data.*{jaxdata.open(paths[2]).fingerprint}"):
        pipeline(paths[1], mode="pad", epochs=2).resume(state)
    with pytest.raises(jaxdata.StateError, match="seed"):
        pipeline(paths[2], mode="pad", epochs=2, seed=1).change(state)
    for damaged in [{}, None, state | {"window": {}}, state | {"step": 3}, state | {"plan_version": 99}]:
        with pytest.raises(jaxdata.StateError):
            run.resume(damaged)
    spelt_out = pipeline(
        paths[2], mode="pad", epochs=2, seed=0, layout={"name": "higgs_v3", "codes": "codes"}, too_long="skip"
    )
    assert_same(next(iter(spelt_out.resume(state).host_batches())), run.batch_at(230))


@settings(max_examples=25)
@given(
    config=st.sampled_from(list(MODES.values())),
    phases=st.lists(
        st.tuples(
            st.integers(0, 25),
            st.sampled_from([2, 4, 12]),
            st.lists(st.integers(1, 5), min_size=3, max_size=3),
            st.booleans(),
        ),
        min_size=2,
        max_size=4,
    ),
)
def test_deliberate_changes_repeat_and_lose_nothing(paths, config, phases):
    state, delivered, sources = None, collections.Counter(), 1
    for number, (steps, rows, weights, add) in enumerate(phases):
        sources = min(sources + add, 3)
        run = fresh = pipeline(
            *[{"path": path, "weight": weight} for path, weight in zip(paths[:sources], weights, strict=False)],
            rows=rows,
            epochs=2,
            **config,
        )
        if state:
            run = fresh.change(state)
            assert run.first_step == state["step"]
        end = run.num_steps if number == len(phases) - 1 else min(run.first_step + steps, run.num_steps)
        for segment in all_segments(run, range(run.first_step, end)):
            delivered[segment.id, segment.epoch] += 1 if config.get("mode") != "stream" else 0
        state = state_at(run, end) if number < len(phases) - 1 else None
        if state and end < run.num_steps:
            assert_same(next(iter(fresh.resume(state).host_batches())), run.batch_at(end))
    sizes = [101, 30, 900][:sources]
    assert [share.examples for share in run.shares(end)] == [2 * size for size in sizes]
    if config.get("mode") == "stream":
        tokens = [sum(len(each["text"]) + 1 for each in jaxdata.open(path)) for path in paths[:sources]]
        assert [share.positions for share in run.shares(end)] == [2 * each for each in tokens]
    else:
        assert set(delivered.values()) == {1} and len(delivered) == 2 * sum(sizes)


@pytest.mark.parametrize("shuffle", [True, {"block": 16}])
def test_new_weights_act_at_once(paths, shuffle):
    def mixture(weight):
        sources = {"path": paths[0], "weight": weight}, {"path": paths[2], "weight": 1}
        return pipeline(*sources, rows=16, epochs=None, shuffle=shuffle)

    changed = mixture(9).change(state_at(mixture(1), 5))
    assert np.mean([each.source for each in all_segments(changed, range(5, 9))]) == pytest.approx(0.1, abs=0.04)
    assert np.mean([each.source for each in all_segments(changed, range(5, 105))]) == pytest.approx(0.1, abs=0.01)
    assert_same(changed.batch_at(4), mixture(1).batch_at(4))


@every_mode
def test_skipping_steps_leaves_out_those_alone(paths, config):
    run = pipeline(paths[2], epochs=None, **config)
    skipped = run.change(state_at(run, 3), skip_steps=300)
    for step, batch in zip(range(303, 310), skipped.host_batches(), strict=False):
        assert_same(batch, run.batch_at(step))
    assert skipped.shares(303)[0].examples == run.shares(3)[0].examples


@pytest.mark.parametrize("store", ["array_record", "tensorstore"])
def test_an_append_joins_the_running_epoch_but_only_when_asked(tmp_path, store):
    old, new = clips(60), clips(25, 1, "new")
    path, config = write(tmp_path, old, store=store), {"reference": "same_group", "epochs": 3, "mode": "pad"}
    before = pipeline(path, **config)
    state, running = state_at(before, 20), iter(before.host_batches())
    first = next(running)
    write(path, new, store=store, append=True)
    after, expected = pipeline(path, **config), [first, *running]
    resumed = iter(after.host_batches())
    resumed.set_state(state)
    assert len(expected) == 45 == after.num_steps < pipeline(path, **config).num_steps
    for batch, earlier in zip(resumed, expected[20:], strict=True):
        assert_same(batch, earlier)

    changed = after.change(state)
    rows = {row["id"]: row for row in old + new}
    delivered = all_segments(before, range(20))
    for segment, arrays in unpack(changed):
        assert rows[segment.id]["codes"][0, 0] in arrays["labels"][:, 0]
        delivered.append(segment)
    for epoch, expected in enumerate([old, old + new, old + new]):
        assert sorted(each.id for each in delivered if each.epoch == epoch) == sorted(row["id"] for row in expected)
    assert_same(next(iter(before.resume(state_at(changed, 35)).host_batches())), changed.batch_at(35))


def test_a_source_added_to_a_concatenation_joins_the_running_epoch(paths):
    run = pipeline(paths[0], epochs=2)
    delivered = all_segments(run, range(2)) + all_segments(pipeline(*paths[:2], epochs=2).change(state_at(run, 2)))
    assert collections.Counter((each.source, each.epoch) for each in delivered) == {
        (0, 0): 101,
        (0, 1): 101,
        (1, 0): 30,
        (1, 1): 30,
    }
    assert len({(each.id, each.epoch) for each in delivered}) == len(delivered)


def test_a_finished_run_can_be_given_more_epochs(paths):
    run = pipeline(paths[0], rows=7)
    longer = pipeline(paths[0], rows=7, epochs=2).change(state_at(run, run.num_steps))
    assert sorted((each.epoch, each.id) for each in all_segments(longer)) == sorted(
        (1, each.id) for each in all_segments(run)
    )


def test_latent_statistics_stay_as_they_were_when_the_run_began(tmp_path):
    def rows(prefix, centre):
        return [{"id": f"{prefix}{i}", "latents": np.full((3, 2), centre + i)} for i in range(9)]

    fields, config = (
        {"latents": {"kind": "latents", "width": 2}},
        {"layout": {"name": "latent", "text": None}, "epochs": 3},
    )
    before = pipeline(write(tmp_path, rows("a", 0), fields), mode="pad", **config)
    after = pipeline(write(tmp_path, rows("b", 100), fields, append=True), mode="pad", **config)
    changed = after.change(state_at(before, 1))
    assert after.statistics.mean[0] == 54
    assert (
        before.statistics.mean[0]
        == changed.statistics.mean[0]
        == after.resume(state_at(changed, 9)).statistics.mean[0]
        == 4
    )
