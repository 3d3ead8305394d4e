"""Sources and outputs at URLs, on an S3 server and HTTP servers on loopback."""

import concurrent.futures
import contextlib
import http.server
import re
import threading

import pytest

import converters
import jaxdata
from converters.jobs import lock
from converters.reading.files import MARKER
from jaxdata.store.location import Location
from jaxdata.store.snapshot import Snapshot
from tests import s3
from tests.converters.sources import SPEECH, TAR_SPEECH, as_stored, clips, convert, examples, write

ROWS = clips(40)
FORMATS = [("tar", TAR_SPEECH, "__key__"), ("parquet", SPEECH, "id"), ("jsonl", SPEECH, "id")]


@pytest.fixture(scope="module")
def bucket():
    with s3.server() as environment, pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        yield Location("s3://bucket")


def upload(bucket, tmp_path, key, rows):
    bucket.write(key, write(tmp_path / key, rows).read_bytes())


@pytest.mark.parametrize(("suffix", "fields", "id"), FORMATS)
def test_sources_in_a_bucket_give_what_they_give_on_disk(bucket, tmp_path, suffix, fields, id):
    for number in range(2):
        upload(bucket, tmp_path, f"{suffix}/{number}.{suffix}", ROWS[20 * number : 20 * number + 20])
    local = convert(tmp_path / suffix, tmp_path / "local", fields)
    for number, pattern in enumerate(["", f"/*.{suffix}", f"/{{0..1}}.{suffix}"]):
        assert convert(bucket / suffix + pattern, tmp_path / str(number), fields).fingerprint == local.fingerprint
    upload(bucket, tmp_path, f"{suffix}/1.{suffix}", ROWS[:19:-1])
    with pytest.raises(jaxdata.DataError, match="has changed"):
        convert(bucket / suffix, tmp_path / "0", fields)
    with pytest.raises(jaxdata.Error, match=rf"2\.{suffix}"):
        convert(bucket / f"{suffix}/{{0..2}}.{suffix}", tmp_path / "3", fields)


def test_an_output_in_a_bucket_is_written_once_appended_to_and_verified(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 6.0)
    monkeypatch.setattr("converters.jobs.tasks.SHARED_BYTES", 1)
    write(tmp_path / "in/0.parquet", ROWS[:20])
    config = {"source": tmp_path / "in", "output": bucket / "out", "id": "id", "fields": SPEECH}
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert sorted(report.status for report in pool.map(converters.convert, [config] * 2)) == [
            "converted",
            "unchanged",
        ]
    assert Snapshot(bucket / "out").manifest.store == "tensorstore"
    write(tmp_path / "in/1.parquet", ROWS[20:30])
    write(tmp_path / "in/2.parquet", ROWS[30:])
    first, last = (converters.convert(config | {"task": f"{index}/2"}) for index in range(2))
    assert (first.status, last.status, examples(last)) == ("partial", "appended", as_stored(ROWS))
    assert converters.verify(last.output, deep=True).ok
    assert not [key for key in bucket.kvstore.list().result() if key.startswith(b"out/jobs")]


def test_a_dead_jobs_lease_runs_out_and_a_foreign_prefix_is_refused(bucket, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.6)
    bucket.write(f"dead/{MARKER}", b"held")
    assert convert(ROWS, bucket / "dead").written == 40
    bucket.write("foreign/notes.txt", b"mine")
    with pytest.raises(jaxdata.ConfigError, match="holds other files"):
        convert(ROWS, bucket / "foreign", overwrite=True)


@contextlib.contextmanager
def serving(data, ranges=True, fault=lambda first, end: None):
    """One file at every path. `fault` gives a status to answer with, or "cut" to break off the body."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.answer(200, data, {}, 0)

        def do_GET(self):
            match = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "") if ranges else None
            first, end = (int(match[1]), min(int(match[2]) + 1, len(data))) if match else (0, len(data))
            status = fault(first, end) or (416 if first >= len(data) else 206 if match else 200)
            body = data[first:end] if status in (200, 206, "cut") else b""
            headers = {"Content-Range": f"bytes {first}-{end - 1}/{len(data)}"} if match and body else {}
            self.answer(*((206, body, headers, len(body) // 2) if status == "cut" else (status, body, headers, None)))

        def answer(self, status, body, headers, sent):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body), "ETag": '"1"'}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body[:sent])

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize(("suffix", "fields", "id"), FORMATS)
def test_sources_over_http_are_read_with_or_without_ranges(tmp_path, suffix, fields, id, ranges):
    with serving(write(tmp_path / f"a.{suffix}", ROWS).read_bytes(), ranges) as url:
        assert examples(convert(f"{url}/a.{suffix}", tmp_path / "out", fields, id=id)) == as_stored(ROWS)
        with pytest.raises(jaxdata.ConfigError, match="read-only"):
            convert(ROWS, f"{url}/out")


@pytest.mark.parametrize("status", [403, 404, 416, "cut"])
def test_an_error_is_never_taken_for_the_end_of_the_data(tmp_path, status):
    data = write(tmp_path / "a.jsonl", ROWS).read_bytes()
    failures = iter([status] * (2 if status == "cut" else 100))
    with serving(data, fault=lambda first, end: next(failures, None) if end - first > 1 else None) as url:
        try:
            assert convert(f"{url}/a.jsonl", tmp_path / "out").written == 40
        except jaxdata.DataError as error:
            assert "a.jsonl" in str(error)
            assert not (tmp_path / "out/manifest.json").exists()
        else:
            assert status == "cut"


def test_a_passing_failure_is_retried(tmp_path):
    failures = iter([503, None, 500, None, None, 429])
    with serving(write(tmp_path / "a.jsonl", ROWS).read_bytes(), fault=lambda *_: next(failures, None)) as url:
        assert convert(f"{url}/a.jsonl", tmp_path / "out").written == 40
