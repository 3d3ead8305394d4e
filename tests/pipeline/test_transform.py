"""The user's function on each example, between the read and the layout."""

import gc
import os

import grain
import numpy as np
import psutil
import pytest

import jaxdata
import jaxdata.views
from jaxdata.pipeline.processes import InProcesses
from tests import oracle
from tests.fixtures import SPEECH, clips, write
from tests.runs import assert_same, joined, unpack

FIELDS = SPEECH | {"text": {"kind": "tokens", "size": 1000}, "score": {"kind": "number"}}
ROWS = {row["id"]: row | {"score": 0.5} for row in clips(40, frames=(2, 20))}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write(tmp_path_factory.mktemp("transform"), list(ROWS.values()), FIELDS)


def run(path, transform, **config):
    defaults = {"sources": [path], "layout": "higgs_v3", "batch": {"rows": 4, "length": 128}}
    return jaxdata.Pipeline.from_config(defaults | config, transform=transform)


def noisy(example, rng):
    return example | {"text": rng.integers(0, 1000, len(example["text"]))}


@pytest.mark.parametrize(
    "config",
    [
        {"reference": {"max_frames": 8}, "dropout": {"all": 0.3}},
        {"layout": {"name": "csm", "values": "score"}, "context": {"by": "group", "turns": 3}},
        {"layout": "musicgen", "crop": 5},
        {"layout": {"parts": [{"codes": "codes", "drop_repeats": "first_code"}]}, "batch": {"rows": 4, "length": 200}},
        {"layout": "text", "batch": {"mode": "stream", "rows": 2, "length": 5}},
        {"layout": "text", "too_long": "split", "batch": {"rows": 2, "length": 3}},
    ],
)
def test_a_transform_that_changes_nothing_gives_the_same_batches_and_views(path, config):
    plain, transformed = (run(path, each, **config) for each in (None, lambda example, _: example))
    for one, other in zip(plain.host_batches(), transformed.host_batches(), strict=True):
        assert_same(one, other)
    assert jaxdata.views.plan(transformed) == jaxdata.views.plan(plain)
    assert jaxdata.views.step(transformed, 1) == jaxdata.views.step(plain, 1)


def test_generators_and_their_children_are_uniform_and_never_repeat(path):
    draws = []

    def note(example, rng):
        draws.extend(each.random() for each in (rng, *rng.spawn(1), *rng.spawn(1)))
        return example

    list(run(path, note, epochs=20).host_batches(threads=0))
    assert len(set(draws)) == len(draws) == 3 * 20 * len(ROWS)
    assert np.abs(np.sort(draws) - np.linspace(0, 1, len(draws))).max() < 0.04  # Kolmogorov and Smirnov, at 0.1%


def test_changes_to_fields_references_and_values_reach_the_batch(path):
    def change(example, _):
        np.testing.assert_array_equal(example["codes"], ROWS[example["id"]]["codes"].astype(np.int32), strict=True)
        example["text"] += 70_000  # beyond the stored type, and within the layout's vocabulary
        example["reference"]["codes"][:] = 3
        return example | {"score": example["score"] * 4}

    layout = {"name": "higgs_v3", "values": "score"}
    for segment, found in unpack(run(path, change, layout=layout, reference="same_group")):
        own, voice = ROWS[segment.id], ROWS[segment.reference]
        expected = oracle.higgs_v3(own["text"] + 70_000, own["codes"], voice["text"], np.full_like(voice["codes"], 3))
        for name, array in (expected | {"score": 2}).items():
            np.testing.assert_array_equal(found[name], array)


def test_its_randomness_follows_the_seed_the_epoch_and_the_example(path):
    def texts(**config):
        laid_out = unpack(run(path, noisy, layout={"parts": [{"text": "text"}]}, epochs=2, **config))
        return {(segment.id, segment.epoch): tuple(found["input_ids"]) for segment, found in laid_out}

    found = texts()
    assert found == texts(shuffle=False, batch={"mode": "pad", "rows": 3, "length": 9})
    assert len({*found.values(), *texts(seed=1).values()}) > 0.95 * 4 * len(ROWS)
    whole = run(path, noisy)
    assert_same(joined([next(iter(whole.host_batches(host, 2))) for host in range(2)]), whole.batch_at(0))


def test_grain_transforms_run_too(path):
    class Noisy(grain.transforms.RandomMap):
        def random_map(self, element, rng):
            return noisy(element, rng)

    class Sevens(grain.transforms.Map):
        def map(self, element):
            return element | {"text": np.full_like(element["text"], 7)}

    assert_same(run(path, Noisy()).batch_at(0), run(path, noisy).batch_at(0))
    assert set(run(path, Sevens(), layout="text").batch_at(0)["inputs"].flat) == {0, 7}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda example: example | {"codes": example["codes"][1:]}, r"length of field 'codes' in example 'clip-7'"),
        (lambda example: example | {"codes": example["codes"][:, 1:]}, r"'clip-7', field 'codes'"),
        (lambda example: example | {"context": []}, r"number of turns .* 'clip-7'"),
        (lambda example: example | {"codes": example["codes"] * 0 + 1024}, r"'codes' of example 'clip-7' .* 0 to 1023"),
        (lambda example: example | {"text": example["text"] + np.int64(2**32)}, r"'text' of example 'clip-7'"),
        (lambda example: example | {"text": -1 - example["text"]}, r"'text' of example 'clip-7'"),
        (lambda _: None, r"gave None for example 'clip-7'"),
    ],
)
def test_a_changed_length_or_an_id_out_of_range_is_an_error_that_names_the_example(path, change, message):
    def transform(example, _):
        return change(example) if example["id"] == "clip-7" else example

    with pytest.raises(jaxdata.DataError, match=message):
        list(run(path, transform, layout="csm", context={"by": "group"}).host_batches())


def test_in_processes_it_gives_the_same_batches_and_leaves_no_worker(path, tmp_path):
    def noting(example, rng):
        (tmp_path / str(os.getpid())).touch()
        return noisy(example, rng)

    pipeline = run(path, InProcesses(noting, workers=2))
    for batch, expected in zip(pipeline.host_batches(), run(path, noisy).host_batches(), strict=True):
        assert_same(batch, expected)
    workers = [psutil.Process(int(file.name)) for file in tmp_path.iterdir()]
    assert workers and psutil.Process() not in workers
    del pipeline
    gc.collect()
    gc.collect()  # the first frees the run, and the second the batcher that was kept for it
    assert not psutil.wait_procs(workers, 30)[1]


def test_a_failure_in_a_worker_names_its_example_and_a_dead_worker_is_an_error(path):
    with pytest.raises(KeyError, match=r"absent'\nThe transform was given example 'clip-"):
        run(path, InProcesses(lambda example, _: example["absent"], workers=1)).batch_at(0)
    with pytest.raises(jaxdata.DataError, match="worker process of the transform has died"):
        run(path, InProcesses(lambda *_: os._exit(1), workers=1)).batch_at(0)
