"""`stats()` and the profilers say where an iterator's time goes."""

import gzip
import itertools
import json
import pickle

import jax
import pytest
import torch

import jaxdata
from jaxdata.torch import Loader
from tests import servers
from tests.fixtures import clips, write

ACTIVITIES = ("plan", "read", "transform", "layout", "transfer")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write(folder := tmp_path_factory.mktemp("stats"), clips(40))
    return folder


def run(path, **keys):
    config = {"sources": [str(path)], "layout": "higgs_v3", "batch": {"rows": 2, "length": 256}} | keys
    return jaxdata.Pipeline.from_config(config, transform=lambda example, _: example)


@pytest.mark.parametrize("shuffle", [True, {"block": 4}])
@pytest.mark.parametrize("threads", [0, 2])
def test_stats_are_flat_numbers_with_start_up_apart_from_waiting(folder, threads, shuffle):
    loader = Loader(run(folder, shuffle=shuffle), threads=threads)
    next(batches := iter(loader))
    first = loader.stats()
    assert first.startup_seconds > 0 and first.wait_seconds == 0 and first.requests == 0
    list(batches)
    stats = loader.stats()
    assert stats.startup_seconds == first.startup_seconds and stats.wait_seconds > 0 and stats.queued_batches == 0
    assert all(stats[f"{activity}_seconds"] > 0 for activity in ACTIVITIES)
    assert {type(value) for value in stats.values()} == {int, float}
    assert json.loads(json.dumps(stats)) == vars(stats) == vars(pickle.loads(pickle.dumps(stats)))


def test_the_queue_counts_the_batches_that_are_ready(folder):
    iterator = iter(run(folder, epochs=None).host_batches(threads=1, prefetch=3))
    next(iterator)
    for made_ahead in iterator._prefetch._results:
        made_ahead.result()
    assert iterator.stats().queued_batches == 3


def test_each_iterator_counts_its_own_requests_and_retries(folder):
    numbers, answer = itertools.count(), servers.folder_answer(folder)

    def fails_twice(request):
        return (503, {}, b"") if "/parts/" in request.path and next(numbers) < 2 else answer(request)

    with servers.serving(fails_twice) as server:
        pipeline = run(server.url)
        for retries in (2, 0):
            iterator = iter(pipeline.host_batches())
            server.requests.clear()
            list(iterator)
            stats = iterator.stats()
            assert (stats.requests, stats.retries) == (len(server.requests), retries)
            assert 0 < stats.request_seconds_median <= stats.request_seconds_p99


def test_the_activities_show_in_jaxs_profiler(folder, tmp_path):
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("data",)), jax.P("data"))
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with jax.profiler.trace(tmp_path, profiler_options=options):
        list(run(folder).device_batches(sharding))
    trace = gzip.decompress(next(tmp_path.rglob("*.trace.json.gz")).read_bytes()).decode()
    assert all(f"jaxdata.{activity}" in trace for activity in ACTIVITIES)


def test_the_activities_show_in_torchs_profiler(folder):
    all_threads = torch.profiler._ExperimentalConfig(profile_all_threads=True)
    with torch.profiler.profile(experimental_config=all_threads) as profile:
        list(Loader(run(folder)))
    assert {f"jaxdata.{activity}" for activity in ACTIVITIES} <= {event.name for event in profile.events()}
