import gc
import itertools
import pickle
import subprocess
import sys
import threading
import weakref
from concurrent.futures import Future
from pathlib import Path

import grain
import numpy as np
import pytest

import jaxdata
from jaxdata.pipeline.batchers import batcher_of
from jaxdata.pipeline.buffers import Buffers
from jaxdata.pipeline.prefetch import Demand
from jaxdata.pipeline.tasks import ReadScheduler
from tests.fixtures import clips, write
from tests.runs import assert_same, pipeline, saved


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return pipeline(
        write(tmp_path_factory.mktemp("run"), clips(400)), rows=8, length=512, reference="same_group", epochs=4
    )


def threads():
    """Those of iterators. The one that serves all remote files belongs to the process."""
    return {each for each in threading.enumerate() if each.name == "jaxdata"}


def count_tokens(batch):
    return batch | {"tokens": np.count_nonzero(batch["segment_ids"], axis=1)}


@pytest.mark.parametrize(
    "prefetched",
    [
        lambda batches: grain.experimental.ThreadPrefetchIterDataset(batches, prefetch_buffer_size=5),
        lambda batches: grain.experimental.multithread_prefetch(batches, num_threads=3, buffer_size=2),
        lambda batches: batches.mp_prefetch(grain.MultiprocessingOptions(num_workers=2)),
    ],
    ids=["thread", "threads", "processes"],
)
def test_grains_map_and_prefetch_compose_with_the_state(run, prefetched):
    batches = prefetched(run.host_batches().map(count_tokens))
    assert isinstance(run.host_batches(), grain.IterDataset)
    iterator = iter(batches)
    for step in range(3):
        assert_same(next(iterator), count_tokens(run.batch_at(step)))
    state = saved(iterator)
    next(iterator)
    iterator.set_state(state)
    for step, batch in zip(range(3, run.num_steps), iterator, strict=True):
        assert_same(batch, count_tokens(run.batch_at(step)))
    iterator.close()


def test_a_batch_stays_intact_while_any_view_of_it_lives(run):
    kept = [batch["labels"][3:5, ::2] for batch in run.host_batches()]
    for step, view in enumerate(kept):
        np.testing.assert_array_equal(view, run.batch_at(step)["labels"][3:5, ::2])


def test_memory_is_reused_only_once_it_is_free():
    allocate = Buffers()
    view = allocate(100_000, np.dtype(np.int32))[:-8].reshape(-1, 8)[1:]
    address = view.ctypes.data - 32
    assert allocate(100_000, np.dtype(np.int32)).ctypes.data != address
    del view
    assert allocate(100_000, np.dtype(np.int32)).ctypes.data == address and address % 64 == 0


@pytest.mark.parametrize("shuffle", [True, {"block": 4}])
def test_no_thread_outlives_an_iterator(run, shuffle):
    batches = pipeline(run.config.sources[0].path, shuffle=shuffle).host_batches()
    gc.collect()
    gc.disable()
    of_other_tests = threads()
    try:
        for _ in batches:
            assert threads() - of_other_tests
            break
        assert threads() <= of_other_tests
    finally:
        gc.enable()
    iterator = iter(batches)
    assert len(list(iterator)) > 1 and threads() <= of_other_tests


@pytest.mark.parametrize("store", ["array_record", "tensorstore"])
@pytest.mark.parametrize("damage", ["flip", "cut", "remove"])
def test_a_damaged_shard_is_named_and_its_batch_is_not_skipped(tmp_path, store, damage):
    path = write(tmp_path, clips(320), store=store, per_part=301)
    shard = jaxdata.open(path).snapshot.manifest.shards[1]
    file = next(tmp_path / key for key in shard.files if key.endswith((".array_record", "/0")))
    whole = file.read_bytes()
    if damage == "remove":
        file.unlink()
    else:
        file.write_bytes(
            whole[: len(whole) // 2] if damage == "cut" else whole[:140] + bytes([whole[140] ^ 1]) + whole[141:]
        )
    run, batches = pipeline(path, mode="pad", rows=2, shuffle=False), []
    iterator = iter(run.host_batches())
    for _ in range(3):
        with pytest.raises(jaxdata.DataError, match=shard.name):
            batches.extend(iterator)
        assert len(batches) == iterator.get_state()["step"] == 150
    file.write_bytes(whole)
    batches.extend(iterator)
    for batch, expected in zip(batches, pipeline(path, mode="pad", rows=2, shuffle=False).host_batches(), strict=True):
        assert_same(batch, expected)


@pytest.mark.parametrize("shuffle", [True, {"block": 4}])
def test_tasks_that_wait_hold_on_to_no_planning_window(run, shuffle):
    endless = pipeline(run.config.sources[0].path, rows=8, length=512, epochs=None, shuffle=shuffle).run
    windows = weakref.WeakSet()

    def steps():
        for step in endless.planner.steps(endless.planner.first):
            windows.update(window for window, _ in step.pieces)
            numbers.update(window.start.number for window, _ in step.pieces)
            yield step

    numbers = set()
    scheduler = ReadScheduler(batcher_of(endless), np.arange, np.empty, lambda *_: None, 100, shuffle is not True, 0)
    waiting = list(itertools.islice(tasks := scheduler.tasks(steps(), lambda *_: Future().result, Demand()), 200))
    assert len(waiting) == 200 and len(numbers) > 5 and len(windows) <= 2
    tasks.close()


def test_explain_reads_no_record(tmp_path):
    path = write(tmp_path, clips(20))
    for file in Path(path, "parts").iterdir():
        file.unlink()
    run = pipeline(path, reference="same_group")
    assert sum(len(row) for step in range(run.num_steps) for row in run.explain(step)) == 20


def test_stats_count_batches_fill_and_bytes(run):
    iterator = iter(run.host_batches(1, 2))
    used = [batch["segment_ids"] > 0 for batch in iterator]
    stats = iterator.stats()
    assert (stats.batches, stats.fill) == (run.num_steps, pytest.approx(np.mean(used[:-1])))
    assert stats.wait_seconds > 0 and 5 < stats.bytes_read / np.sum(used) < 16


def test_wrong_host_arguments_are_refused(run):
    for arguments, message in [
        ((0, 3), "multiple of 3"),
        ((2, 2), "host_index < host_count"),
        ((None, 2), "Pass both"),
    ]:
        with pytest.raises(jaxdata.ConfigError, match=message):
            run.host_batches(*arguments)


def test_blank_batches_have_the_shapes_and_types_of_real_ones(run):
    bucketed = pipeline(run.config.sources[0].path, mode="bucket", random_key=True)

    def kind(batch):
        return frozenset((name, array.shape, array.dtype) for name, array in batch.items())

    assert {kind(batch) for batch in bucketed.host_batches()} <= {kind(batch) for batch in bucketed.blank_batches()}
    assert_same(pickle.loads(pickle.dumps(bucketed)).batch_at(1), bucketed.batch_at(1))


def test_more_shards_than_the_limit_on_open_files(tmp_path):
    path = write(tmp_path, clips(150), per_part=1)
    script = f"""
import resource, jaxdata
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
config = dict(sources=[{path!r}], layout="higgs_v3", batch=dict(rows=8, length=512), epochs=3)
run = jaxdata.Pipeline.from_config(config)
print(sum(batch["segment_ids"].max(axis=1).sum() for batch in run.host_batches()))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "450\n"
