"""What `plan` says without a record is compared with the batches that the pipeline then gives."""

import collections
import itertools
import json
import math
import shutil
import sys

import numpy as np
import pytest
import yaml

import jaxdata
from jaxdata import views
from jaxdata.history.state import sealed
from jaxdata.pipeline.preview import replay, sightings
from tests import fixtures
from tests.runs import state_at

FIELDS = {
    "text": {"kind": "tokens"},
    "codes": {"kind": "codes", "width": 4, "size": 1024, "frame_rate": 25},
    "latents": {"kind": "latents", "width": 3},
}
PACK = {"mode": "pack", "rows": 4, "length": 128}
TEXT = {"name": "text", "eos": 1000}
MIXED = [{"path": "one", "weight": 3}, {"path": "other", "weight": 1}]
CONFIGS = {
    "packed": {"layout": "higgs_v3", "reference": "same_group", "epochs": 2},
    "padded": {"layout": "csm", "batch": PACK | {"mode": "pad"}},
    "buckets": {"layout": "higgs_v3", "batch": PACK | {"mode": "bucket", "buckets": 3, "rows": 2}},
    "repeats dropped": {"layout": "kani", "batch": PACK | {"length": 256}},
    "stream": {"layout": TEXT, "batch": {"mode": "stream", "rows": 4, "length": 6}, "epochs": 2},
    "encoder": {"layout": "dia", "batch": PACK | {"side_lengths": {"encoder": 16}}},
    "latents": {"layout": "latent"},
    "concatenated": {"layout": "higgs_v3", "sources": ["one", "other"], "shuffle": False},
    "mixed": {"layout": "higgs_v3", "sources": MIXED, "epochs": 2},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The datasets under `whole`, and under `bare` without their records."""
    folder = tmp_path_factory.mktemp("plans")
    for name, count in (("one", 301), ("other", 60)):
        rows = fixtures.clips(count, seed=count, prefix=name, frames=(8, 40), codebooks=4)
        for row in rows:
            row["codes"][3], row["latents"] = row["codes"][2], row["codes"][:, :3]
        fixtures.write(folder / "whole" / name, rows, FIELDS)
    shutil.copytree(folder / "whole", folder / "bare", ignore=shutil.ignore_patterns("parts"))
    return folder


def written(folder, where="bare", **config):
    path = folder / where / "pipeline.yaml"
    path.write_text(yaml.safe_dump({"sources": ["one"], "layout": "higgs_v3", "batch": PACK} | config))
    return path


def labels_of(batch):
    labels = batch.get("labels", batch.get("targets"))
    return (batch["segment_ids"] > 0).astype(int) if labels is None else (np.atleast_3d(labels) != -100).sum(axis=-1)


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("steps", [None, 5])
def test_totals_equal_those_of_the_real_batches(folder, name, steps):
    found = views.plan(written(folder, **CONFIGS[name]), steps=steps, hosts=2)
    pipeline = jaxdata.Pipeline.from_config(written(folder, "whole", **CONFIGS[name]))
    batches = list(itertools.islice(pipeline.host_batches(), steps))
    filled = [(batch["segment_ids"] > 0).ravel() for batch in batches]
    assert found["planned_steps"] == len(batches)
    assert found["positions"] == sum(each.sum() for each in filled)
    assert found["fill"] == pytest.approx(np.concatenate(filled if steps else filled[:-1]).mean())
    assert found["supervised_positions"] == sum(np.count_nonzero(labels_of(batch)) for batch in batches)
    assert found["labels"] == sum(labels_of(batch).sum() for batch in batches)
    assert [each["examples"] for each in found["sources"]] == [each.examples for each in pipeline.shares(len(batches))]
    for shape in found["shapes"]:
        own = [batch for batch in batches if batch["segment_ids"].shape == (shape["rows"], shape["length"])]
        assert shape["steps"] == len(own)
        for batch in own[:1]:
            assert shape["bytes_per_host"] == sum(array.nbytes for array in batch.values()) // 2
            assert shape["arrays"] == {
                key: {"shape": [*each.shape], "dtype": each.dtype} for key, each in batch.items()
            }
    if steps is None:
        assert (found["steps"], found["estimated"]) == (len(batches), [])
        assert [each["epochs"] for each in found["sources"]] == [pipeline.config.epochs] * len(found["sources"])


@pytest.mark.parametrize("name", CONFIGS)
def test_a_steps_examples_parts_and_labels_lie_where_the_real_batch_has_them(folder, name):
    pipeline = jaxdata.Pipeline.from_config(written(folder, "whole", **CONFIGS[name]))
    for step in (1, pipeline.num_steps - 1):
        rows, batch = views.step(written(folder, **CONFIGS[name]), step)["rows"], pipeline.batch_at(step)
        assert [[each["id"] for each in row["segments"]] for row in rows] == pipeline.explain(step)
        segments, labelled, audio = np.zeros((3, *batch["segment_ids"].shape), int)
        for number, row in enumerate(rows):
            for start, end in row["supervised"]:
                labelled[number, start:end] = 1
            for segment, each in enumerate(row["segments"], 1):
                kinds = [part["kind"].endswith("audio") for part in each["parts"] for _ in range(part["positions"])]
                place = number, slice(each["start"], each["start"] + each["positions"])
                segments[place], audio[place] = segment, kinds
        np.testing.assert_array_equal(segments, batch["segment_ids"])
        np.testing.assert_array_equal(labelled, labels_of(batch) > 0)
        if "audio_mask" in batch:
            np.testing.assert_array_equal(audio, batch["audio_mask"])


@pytest.mark.parametrize("sources", [["one"], MIXED])
def test_an_endless_run_is_replayed_until_each_source_has_had_an_epoch(folder, sources):
    config = written(folder, sources=sources, epochs=None, batch=PACK | {"rows": 1, "length": 64})
    found, pipeline = views.plan(config), jaxdata.Pipeline.from_config(config)
    assert (found["endless"], found["steps"], found["estimated"]) == (True, None, [])
    for number, source in enumerate(found["sources"]):
        before, after = (pipeline.shares(source["steps_per_epoch"] - back)[number] for back in (1, 0))
        assert before.epochs < 1 <= after.epochs <= source["epochs"]


@pytest.mark.parametrize("name", ["packed", "padded", "buckets", "stream", "mixed"])
def test_what_lies_beyond_the_replay_is_estimated_and_says_so(folder, monkeypatch, name):
    config = written(folder, **CONFIGS[name] | {"epochs": 40})
    exact = views.plan(config)
    monkeypatch.setattr(replay, "MAX_SEGMENTS", 2000)
    monkeypatch.setattr(replay, "MAX_RENDERED", 0)
    monkeypatch.setattr(replay, "_RENDERED_PER_WINDOW", 1000)
    found = views.plan(config)
    assert found["estimated"] == ["supervised_positions", "labels", "steps"]
    assert found["planned_steps"] < found["steps"] == pytest.approx(exact["steps"], rel=0.03)
    assert found["labels"] / found["positions"] == pytest.approx(exact["labels"] / exact["positions"], rel=0.1)


def test_a_schedule_that_ends_a_source_early_is_foreseen(folder):
    config = written(folder, sources=[{"path": "one", "weight": {0: 1, 4: 0}}, {"path": "other", "weight": 1}])
    found = views.plan(config)
    assert (found["steps"], found["estimated"]) == (jaxdata.Pipeline.from_config(config).num_steps, [])
    assert found["sources"][0]["epochs"] < 1 and found["sources"][0]["steps_per_epoch"] is None
    assert views.plan(config, steps=1)["steps"] == pytest.approx(found["steps"], abs=1)


STAGED = {
    "sources": [
        {"name": "web", "path": "one", "weight": 3, "epochs": 6.5},
        {"name": "code", "path": "other", "weight": 1},
    ],
    "epochs": 12,
    "stages": [
        {"step": 40, "batch": {"rows": 8}},
        {"positions": 50000, "batch": {"length": 200}, "weights": {"code": 9}},
    ],
}


def test_a_staged_run_is_replayed_and_foreseen(folder, tmp_path, command):
    found, pipeline = (
        views.plan(written(folder, **STAGED)),
        jaxdata.Pipeline.from_config(written(folder, "whole", **STAGED)),
    )
    batches = [batch["segment_ids"] for batch in pipeline.host_batches()]
    shapes = [batch.shape for batch in batches]
    assert (found["steps"], found["positions"]) == (len(batches), sum(map(np.count_nonzero, batches)))
    assert {(each["rows"], each["length"]): each["steps"] for each in found["shapes"]} == collections.Counter(shapes)
    firsts = {period["stage"]: period["first_step"] for period in reversed(found["periods"])}
    assert firsts == pytest.approx({0: 0, 1: 40, 2: shapes.index((8, 200))}, abs=2)
    for number, source in enumerate(found["sources"]):
        epochs = [pipeline.shares(step)[number].epochs for step in range(len(batches) + 1)]
        assert source["repeats_at"] == pytest.approx(np.searchsorted(epochs, 1), abs=2)
        assert source["runs_out_at"] == pytest.approx(np.searchsorted(epochs, epochs[-1]), rel=0.1)
    text = command("plan", written(folder, **STAGED), "--image", tmp_path / "mixture.svg").stdout
    assert "Mixture over time" in text and "█" in text and "code" in (tmp_path / "mixture.svg").read_text()


@pytest.mark.parametrize("shuffle", [True, {"pool": 64}])
def test_an_example_is_found_by_replay_and_without(folder, tmp_path, command, shuffle):
    config = {"epochs": None, "shuffle": shuffle, "batch": PACK | {"mode": "pad", "rows": 16}, "sources": MIXED}
    first = jaxdata.Pipeline.from_config(written(folder, "whole", **config))
    path = written(folder, "whole", **config | {"filter": {"id": {"not": "one-7"}}})
    run = jaxdata.Pipeline.from_config(path).change(state_at(first, 100))
    run = run.resume(state_at(run, 250))
    held = [(step, each) for step in range(250) for row in run.segments(step) for each in row]
    for id in ("one-7", "one-8", "one-300"):
        expected = sorted((each.epoch, step) for step, each in held if each.id == id)
        exact, quick = (sightings(run, id, seconds)["sightings"] for seconds in (math.inf, 0))
        assert sorted((each["epoch"], each["step"]) for each in exact) == expected
        epochs, steps = zip(*sorted((each["epoch"], each["step"]) for each in quick), strict=True)
        assert list(epochs) == [epoch for epoch, _ in expected] and not all(each["exact"] for each in quick)
        assert steps == pytest.approx([step for _, step in expected], abs=32)
    (tmp_path / "state.json").write_text(json.dumps(run.first_state))
    text = command("plan", path, "--state", tmp_path / "state.json", "--id", "one-300").stdout
    assert "has seen one-300 before step 250" in text and f" {expected[0][1]}  0 " in text
    assert "No source has the id x" in command("plan", path, "--state", tmp_path / "state.json", "--id", "x").stdout


def test_examples_that_are_left_out_are_counted_by_reason(folder, command):
    rows = list(jaxdata.open(folder / "whole/one"))
    kept = [row for row in rows if len(row["codes"]) >= 10]
    long = sum(3 + len(row["text"]) + len(row["codes"]) + 3 > 40 for row in kept)
    config = written(folder, filter={"codes": {"min": 10}})
    refused = command("plan", config, "batch.length=40")
    assert refused.exit_code == 1 and "`too_long: skip`" in refused.stderr
    source = json.loads(command("plan", config, "batch.length=40", "too_long=skip", "--json").stdout)["sources"][0]
    assert source["left_out"] == {"filtered": len(rows) - len(kept), "too_long": long}
    assert f"too_long {long}" in command("plan", config, "batch.length=40", "too_long=skip").stdout


def test_payload_bytes_are_those_of_the_fields_that_the_layout_reads(folder):
    found = views.plan(written(folder), hosts=4)
    total = sum(4 * row["text"].size + 2 * row["codes"].size for row in jaxdata.open(folder / "whole/one"))
    assert found["payload_bytes_per_host"] == round(total / found["steps"] / 4)


def test_the_terminal_draws_parts_and_labels(tmp_path, command):
    fixtures.write(tmp_path / "bare/one", [{"id": "a\x1b[2J", "text": [5, 6], "codes": np.ones((3, 8))}])
    text = command("plan", written(tmp_path, batch={"rows": 2, "length": 20}), "--step", 0).stdout
    assert "row 0     |+tt+AAAAAAAAAA.....\n              ^^^^^^^^^^^\nrow 1     " + "." * 20 in text
    assert r"a\x1b[2J" in text


def test_the_picture_shows_ids_as_text(tmp_path, command):
    fixtures.write(tmp_path / "bare/one", [row | {"id": rf"$\{row['id']}$"} for row in fixtures.clips(9)])
    for name, start in (("step.png", b"\x89PNG"), ("step.svg", b"<?xml")):
        assert command("plan", written(tmp_path), "--step", 0, "--image", tmp_path / name).exit_code == 0
        assert (tmp_path / name).read_bytes().startswith(start)
    assert r"$\clip-" in (tmp_path / "step.svg").read_text()


def test_a_mistake_gives_one_message(folder, command, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    for arguments, words in [
        (["--step", 999], "after the run's last"),
        (["--hosts", 3], "multiple of 3"),
        (["bach.rows=2"], "Did you mean 'batch'?"),
        (["--step", 0, "--rows", "7:9"], "which are 0:4"),
        (["--step", 0, "--image", "step.bmp"], ".png, .svg or .pdf"),
        (["--step", 0, "--image", "step.png"], 'pip install "jaxdata[plots]"'),
    ]:
        result = command("plan", written(folder), *arguments)
        assert result.exit_code == 1 and words in result.stderr


@pytest.mark.parametrize("form", ["json", "loader", "trainer", "orbax folder", "orbax step"])
def test_a_checkpoint_tells_what_a_step_held_before_a_change(folder, tmp_path, command, form):
    first = jaxdata.Pipeline.from_config(written(folder, "whole"))
    config = written(folder, "whole", batch=PACK | {"rows": 6}, filter={"group": {"not": "one-speaker-0"}})
    second = jaxdata.Pipeline.from_config(config).change(state_at(first, 3))
    iterator, checkpoint = iter(second.host_batches()), tmp_path / "saved"
    next(iterator)
    if form.startswith("orbax"):
        from flax import nnx

        jaxdata.jax.save(checkpoint, iterator, nnx.Linear(1, 1, rngs=nnx.Rngs(0)))
        checkpoint /= "4" if form == "orbax step" else ""
    elif form == "trainer":
        checkpoint.mkdir()
        trainer_state = {"stateful_callbacks": {"jaxdata": sealed(iterator.get_state())}}
        (checkpoint / "trainer_state.json").write_text(json.dumps(trainer_state))
    else:
        state = iterator.get_state()
        checkpoint.write_text(json.dumps(state if form == "json" else sealed(state)), "utf-8-sig")
    for run, step in [(first, 1), (second, 3)]:
        view = json.loads(command("plan", config, "--state", checkpoint, "--step", step, "--json").stdout)
        assert [[each["id"] for each in row["segments"]] for row in view["rows"]] == run.explain(step)
    summary = command("plan", config, "--state", checkpoint).stdout
    assert "Before step 4" in summary and "batch.rows, sources.0.filter" in summary
    assert "no iterator state" in command("plan", config, "--state", tmp_path / "none").stderr
