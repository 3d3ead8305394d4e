import itertools
import os
import threading
from pathlib import Path
from unittest import mock

import pytest
import werkzeug

import jaxdata
from jaxdata.store import location
from tests import proxy, s3
from tests.fixtures import clips, write
from tests.runs import all_segments, assert_same, pipeline, state_at

BLOCKS = {"shuffle": {"block": 256}, "reference": "same_group", "rows": 16, "length": 2048}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """One dataset on disk and in a bucket."""
    rows = clips(24_000, speakers=240, frames=(20, 120))
    path = write(tmp_path_factory.mktemp("disk"), rows, store="tensorstore", per_part=3000)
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
    monkeypatch.setitem(location._RETRIES, "max_delay", "0.05s")
    impatient = location._shared_context.__wrapped__()
    monkeypatch.setattr(location, "_shared_context", lambda: impatient)
    server = os.environ["AWS_ENDPOINT_URL"]
    with proxy.distant(server, delay=0, failures=0) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        run = pipeline("s3://bucket/moved", rows=1, length=200)
        iterator = iter(run.host_batches(threads=0))
        next(iterator)
    for _ in range(2):
        with pytest.raises(jaxdata.DataError, match="Cannot read s3://bucket/moved/parts/"):
            next(iterator)
    assert iterator.step == 1
    with proxy.distant(server, delay=0, failures=1) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        with pytest.raises(jaxdata.DataError, match=r"Cannot read s3://bucket/moved/manifest.json.*503"):
            jaxdata.open("s3://bucket/moved")


def test_http_serves_a_dataset_and_array_record_is_refused_with_the_remedy(data, tmp_path):
    folders = {"chunks": data[0], "records": write(tmp_path, clips(3))}

    @werkzeug.Request.application
    def serve(request):
        _, name, key = request.path.split("/", 2)
        response = werkzeug.utils.send_from_directory(folders[name], key, request.environ)
        del response.headers["Date"]  # the server adds its own, and TensorStore refuses two that differ
        return response

    server = werkzeug.serving.make_server("127.0.0.1", 0, serve, threaded=True)
    threading.Thread(target=server.serve_forever).start()
    try:
        url = f"http://127.0.0.1:{server.port}"
        assert_same(pipeline(f"{url}/chunks", **BLOCKS).batch_at(5), pipeline(data[0], **BLOCKS).batch_at(5))
        assert jaxdata.open(f"{url}/chunks")[-1]["codes"].tolist() == data[1][-1]["codes"].tolist()
        with pytest.raises(jaxdata.ConfigError, match="store: tensorstore"):
            jaxdata.open(f"{url}/records")
    finally:
        server.shutdown()


def test_block_shuffle_gives_a_batch_many_speakers(data):
    groups = {row["id"]: row["group"] for row in data[1]}
    assert len({groups[each.id] for each in all_segments(pipeline(data[0], **BLOCKS), [3])}) > 64
