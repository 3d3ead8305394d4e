"""plan-2.tar.xz has states that release 0.2 saved soon after one or more changes, from its own model-based test.

Most stand in a window that a change had interrupted, which that release finished in another way than today's does.
"""

import collections
import hashlib
import itertools
import json
import shutil
from pathlib import Path

import pytest

import converters
import jaxdata
from tests.runs import all_segments, state_at


@pytest.fixture
def runs(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("plan-2.tar.xz"), tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("record.json").read_text())


def digest(pipeline):
    hasher = hashlib.sha256()
    for batch in itertools.islice(pipeline.host_batches(threads=0), 60):
        for name, array in sorted(batch.items()):
            hasher.update(f"{name}{array.dtype}{array.shape}".encode() + array.tobytes())
    return hasher.hexdigest()[:16]


def counted(segments):
    return collections.Counter((each.id, each.epoch) for each in segments)


def rest_of(pipeline):
    return counted(all_segments(pipeline))


def test_they_give_the_same_batches_and_tell_the_same_past(runs):
    for run in runs:
        pipeline = jaxdata.Pipeline.from_config(run["config"], state=run["state"])
        pipeline = jaxdata.Pipeline.from_config(run["config"], state=state_at(pipeline, pipeline.first_step))
        assert (digest(pipeline), pipeline.explain(run["step"])) == (run["digest"], run["ids"]), run["config"]


@pytest.mark.parametrize("upgraded", [False, True])
def test_a_change_takes_over_from_them_and_onto_the_new_index(runs, upgraded):
    for path in Path("array_record").iterdir() if upgraded else ():
        converters.upgrade(path)
    for run in runs[upgraded::2]:
        config = run["config"] | {"epochs": run["config"]["epochs"] + 1}
        if "mix" in config:
            config["sources"] = [source | {"weight": 1} for source in config["sources"]]
        old = jaxdata.Pipeline.from_config(run["config"], state=run["state"])
        assert digest(old) == run["digest"]
        new = jaxdata.Pipeline.from_config(config, ["batch.rows=64"]).change(run["state"])
        new = new.resume(new.first_state)
        assert new.first_state["plan_version"] == (3 if upgraded else 2)
        assert new.explain(run["step"]) == run["ids"] or run["step"] >= new.first_step
        before, after = (rest_of(each) for each in (old, new))
        assert before.keys() <= after.keys(), config
        assert config["batch"]["mode"] == "stream" or set(after.values()) == {1}
        past = [step for step in range(new.first_step) if not is_skipped(run["state"], step)]
        assert config["batch"]["mode"] == "stream" or not after.keys() & counted(all_segments(new, past)).keys()


def is_skipped(state, step):
    return any(0 < phase["first_step"] - step <= phase.get("skipped", 0) for phase in state["phases"])
