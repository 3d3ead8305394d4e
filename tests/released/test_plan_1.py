"""plan-1.tar.xz has states that release 0.1 saved in runs whose rules plan version 2 mends.

test_released.py checks that they keep their batches. These tests check how such a run goes on.
"""

import copy
import json
import shutil
from pathlib import Path

import pytest

import jaxdata
from tests.runs import all_segments, assert_same, state_at


@pytest.fixture
def runs(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("plan-1.tar.xz"), tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return {run["name"]: (run["config"], run["state"]) for run in json.loads(Path("record.json").read_text())["runs"]}


def test_the_states_that_it_saves_later_keep_the_old_rules(runs):
    for config, state in runs.values():
        run = jaxdata.Pipeline.from_config(config, state=state)
        later = state_at(run, run.first_step + 5)
        assert later["plan_version"] == 1
        assert_same(jaxdata.Pipeline.from_config(config).resume(later).batch_at(200), run.batch_at(200))


def test_a_change_takes_a_filtered_speaker_out_of_the_references(runs):
    config, state = runs["named"]
    filtered = {f"e{i}" for i in range(120) if i * 7 % 40 in (0, 7)}
    old, new = jaxdata.Pipeline.from_config(config).resume(state), jaxdata.Pipeline.from_config(config).change(state)
    assert filtered & {each.reference for each in all_segments(old, range(3, 30))}
    assert not filtered & {each.reference for each in all_segments(new, range(3, 30))}
    first_epoch = [each.id for each in all_segments(new, range(30)) if each.epoch == 0]
    appended = {each.id for each in all_segments(jaxdata.Pipeline.from_config(config), range(60))}
    assert sorted(first_epoch) == sorted(({f"e{i}" for i in range(120)} - filtered) | appended)


def test_an_order_that_was_keyed_by_the_second_source_stays_so_through_a_change(runs):
    config, state = runs["order"]
    old = jaxdata.Pipeline.from_config(config).resume(state)
    new = jaxdata.Pipeline.from_config(config, ["batch.rows=16"]).change(state)
    rests = [[each.id for each in all_segments(run, range(47, 200)) if each.epoch == 1] for run in (old, new)]
    assert sorted(rests[0]) == sorted(rests[1])
    with pytest.raises(jaxdata.ConfigError, match="before the first that this state can tell"):
        new.explain(3)


def test_a_filter_that_new_runs_refuse_does_not_stop_an_old_one(runs):
    config, state = copy.deepcopy(runs["named"])
    config["filter"]["who"]["not"].append("nobody")
    state["settings"]["sources"][0]["filter"]["who"]["excluded"].append("nobody")
    with pytest.raises(jaxdata.ConfigError, match="'nobody'"):
        jaxdata.Pipeline.from_config(config)
    expected = jaxdata.Pipeline.from_config(runs["named"][0]).resume(runs["named"][1]).batch_at(9)
    assert_same(jaxdata.Pipeline.from_config(config, state=state).batch_at(9), expected)


@pytest.mark.parametrize(
    "edit",
    [
        lambda state: state["window"]["places"][0].__setitem__(1, -1),
        lambda state: state["window"]["places"][0].__setitem__(1, 10**6),
        lambda state: state["settings"].update(sources=None),
        lambda state: state.update(snapshots=[[]]),
        lambda state: state.update(window=None),
    ],
)
def test_impossible_values_are_refused_though_there_is_no_checksum(runs, edit):
    config, state = runs["float32"]
    edit(state)
    with pytest.raises(jaxdata.StateError, match="damaged"):
        jaxdata.Pipeline.from_config(config).resume(state)
