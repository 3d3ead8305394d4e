import itertools
import os
import threading
from pathlib import Path
from unittest import mock

import pytest

import jaxdata
from jaxdata.store.io import location
from tests import proxy, s3, servers
from tests.fixtures import clips, write
from tests.runs import all_segments, assert_same, pipeline, state_at

BLOCKS = {"shuffle": {"block": 256}, "reference": "same_group", "rows": 16, "length": 2048}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """One dataset on disk and in a bucket."""
    rows = clips(24_000, speakers=240, frames=(20, 120))
    path = write(tmp_path_factory.mktemp("disk"), rows, per_part=3000)
    with s3.server() as environment, mock.patch.dict(os.environ, environment):
        for file in Path(path).rglob("*"):
            if file.is_file():
                location.Location("s3://bucket/moved").write(file.relative_to(path).as_posix(), file.read_bytes())
        yield path, rows


def test_a_slow_and_failing_bucket_gives_the_disks_batches_in_few_requests(data, monkeypatch):
    path, rows = data
    local = pipeline(path, epochs=None, **BLOCKS)
    sizes = {row["id"]: 4 * row["text"].size + 2 * row["codes"].size for row in rows}
    with proxy.distant(os.environ["AWS_ENDPOINT_URL"], delay=0.03, failures=0.05) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        failed = 0
        for host in range(8):
            iterator = iter(pipeline("s3://bucket/moved", epochs=None, **BLOCKS).host_batches(host, 8))
            iterator.set_state(state_at(local, 0))
            for batch, expected in itertools.islice(zip(iterator, local.host_batches(host, 8), strict=True), 60):
                assert_same(batch, expected)
            iterator.close()
            own = [each for step in range(60) for row in local.segments(step)[2 * host :][:2] for each in row]
            used = [id for each in own for id in (each.id, each.reference) if id]
            traffic = proxy.traffic(url)
            assert len(used) / traffic["requests"] >= 32 and traffic["bytes"] / sum(map(sizes.get, used)) <= 1.5
            failed += traffic["failed"]
        assert failed


def test_a_bucket_that_keeps_failing_is_an_error_and_not_the_end(data, monkeypatch):
    monkeypatch.setenv("JAXDATA_RETRY_SECONDS", "0.1")
    server = os.environ["AWS_ENDPOINT_URL"]
    with proxy.distant(server, delay=0, failures=0) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        run = pipeline("s3://bucket/moved", rows=1, length=200)
        iterator = iter(run.host_batches(threads=0))
        next(iterator)
    for _ in range(2):
        with pytest.raises(jaxdata.DataError, match="Cannot read s3://bucket/moved/"):
            next(iterator)
    assert iterator.step == 1
    with proxy.distant(server, delay=0, failures=1) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        with pytest.raises(jaxdata.DataError, match=r"Cannot read s3://bucket/moved/manifest.json.*503"):
            jaxdata.open("s3://bucket/moved")


def test_http_serves_a_dataset(data):
    with servers.serving(servers.folder_answer(Path(data[0]))) as server:
        assert_same(pipeline(server.url, **BLOCKS).batch_at(5), pipeline(data[0], **BLOCKS).batch_at(5))
        assert jaxdata.open(server.url)[-1]["codes"].tolist() == data[1][-1]["codes"].tolist()


def test_closing_an_iterator_does_not_wait_for_a_server_that_has_stalled(data):
    answer, stalled, ended = servers.folder_answer(Path(data[0])), threading.Event(), threading.Event()

    def stall_at_records(request):
        if "/parts/" in request.path:
            stalled.set()
            ended.wait()
        return answer(request)

    of_other_tests = set(threading.enumerate())
    with servers.serving(stall_at_records) as server:
        try:
            iterator = iter(pipeline(server.url, rows=1, length=200).host_batches())
            iterator.start_prefetch()
            assert stalled.wait(60)
            iterator.close()
            assert not [thread for thread in set(threading.enumerate()) - of_other_tests if thread.name == "jaxdata"]
        finally:
            ended.set()


def test_block_shuffle_gives_a_batch_many_speakers(data):
    groups = {row["id"]: row["group"] for row in data[1]}
    assert len({groups[each.id] for each in all_segments(pipeline(data[0], **BLOCKS), [3])}) > 64
