"""`Location` behaves alike on a folder, on an S3 server and on a mock of GCS, all on loopback."""

import concurrent.futures
import contextlib
import contextvars
import gzip
import os
import pickle
import random
import threading
import traceback
import uuid

import pytest

from jaxdata import DataError, Error
from jaxdata.store.io.location import Location
from jaxdata.store.io.remote import RemoteFile
from jaxdata.store.io.transfers import stop_reading
from jaxdata.urls import scrub, without_secrets
from tests import s3
from tests.servers import Gcs, file_answer, serving

DATA = random.Random(0).randbytes(200_000)


@pytest.fixture(scope="module", autouse=True)
def gcs():
    bucket = Gcs()
    with s3.server() as environment, serving(bucket) as server, pytest.MonkeyPatch.context() as patch:
        for name, value in (environment | {"STORAGE_EMULATOR_HOST": server.url}).items():
            patch.setenv(name, value)
        yield bucket


def fresh(kind, tmp_path):
    name = f"a b%20#{uuid.uuid4().hex}"
    return Location(tmp_path / name if kind == "folder" else f"{kind}://bucket/{name}")


@pytest.fixture(params=["folder", "s3", "gs"])
def location(request, tmp_path):
    return fresh(request.param, tmp_path)


def test_values_are_written_read_listed_and_deleted_under_any_name(location):
    values = {"empty": b"", "x/100%20 #1?.bin": DATA, "x/y/é+=&.txt": b"text", "xy": b"beside"}
    for key, value in values.items():
        assert (location.read(key), location.size_of(key)) == (None, None)
        location.write(key, value)
        with location.open(key) as file:
            assert (location.read(key), file.read(), location.size_of(key)) == (value, value, len(value))
    assert location.sizes_below() == {key: len(value) for key, value in values.items()}
    assert list(location.sizes_below("x")) == ["x/100%20 #1?.bin", "x/y/é+=&.txt"]
    location.delete(["xy", "never there", "x/y/é+=&.txt"])
    location.write("empty", None)
    assert list(location.sizes_below()) == ["x/100%20 #1?.bin"]


@pytest.mark.parametrize("key", ["../beside", "parts/../../beside", "/beside"])
def test_no_key_leads_outside(location, key):
    for use in (location.read, location.size_of, location.open, lambda key: location.write(key, b"x")):
        with pytest.raises(DataError, match="lies outside it"):
            use(key)


def test_ranges_come_in_order_and_a_missing_or_cut_file_is_named(location):
    values, rng = {"a": DATA, "b": DATA[::-1]}, random.Random(1)
    for key, value in values.items():
        location.write(key, value)
    ranges = [(rng.choice("ab"), start := rng.randrange(190_000), start + size) for size in range(0, 9000, 900)]
    assert [bytes(each) for each in location.read_ranges(ranges)] == [values[k][start:end] for k, start, end in ranges]
    for key, start, cause in [("c", 0, "missing"), ("a", 199_999, "found 200000"), ("a", 200_000, "Restore it")]:
        with pytest.raises(DataError, match=f"/{key}.*{cause}"):
            location.read_ranges([("b", 0, 5), (key, start, start + 2)])


def test_a_conditional_write_loses_to_an_earlier_one(location):
    first = location.write_if("lock", b"1", None)
    assert location.read_versioned("lock") == (b"1", first)
    assert location.write_if("lock", b"2", None) is None
    second = location.write_if("lock", b"3", first)
    assert location.write_if("lock", b"4", first) is None
    assert location.read_versioned("lock") == (b"3", second)
    location.delete(["lock"])
    assert location.write_if("lock", b"5", second) is None


def test_a_conditional_write_whose_answer_is_lost_is_known_to_have_won(gcs, monkeypatch):
    failures = iter([(503, {}, b"")])
    with serving(lambda request: next(failures, gcs(request))) as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        location = Location("gs://bucket/lost")
        assert location.write_if("lock", b"mine", None) == location.read_versioned("lock").version


@pytest.mark.parametrize("kind", ["folder", "s3", "gs"])
def test_a_copy_outlives_its_original(location, kind, tmp_path):
    source = fresh(kind, tmp_path)
    source.write("parts/a", DATA)
    for _ in range(2):
        location.copy_in("parts/b", source, "parts/a")
    source.delete(["parts/a"])
    assert (location.read("parts/b"), list(location.sizes_below())) == (DATA, ["parts/b"])


def test_a_folders_placeholder_is_no_file(gcs):
    for key in ("made/", "made/sub/", "made/empty"):
        gcs.put(key, b"")
    assert Location("gs://bucket/made").sizes_below() == {"empty": 0}


def test_a_listing_has_all_its_pages_and_keys_that_are_no_paths(gcs):
    keys = ["logs//run.txt", "./a", "up/../b", *map(str, range(1500))]
    for key in keys:
        gcs.put(f"odd/{key}", b"x")
    assert Location("gs://bucket/odd").sizes_below() == dict.fromkeys(keys, 1)
    with pytest.raises(DataError, match=r"odd/logs//run\.txt"):
        Location("gs://bucket/odd").read("logs//run.txt")


def test_what_gcs_stores_compressed_is_read_as_stored_and_refused_in_a_dataset(monkeypatch):
    packed = gzip.compress(DATA)

    def answer(request):
        if "gzip" not in (request.headers["Accept-Encoding"] or ""):
            return 200, {"Content-Length": None}, DATA
        headers = {"Content-Encoding": "gzip", "Last-Modified": "Fri, 01 Jan 2027 00:00:00 GMT"}
        return file_answer(request, packed, **headers)

    with serving(answer) as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        with RemoteFile("gs://bucket/a.jsonl") as file:
            assert file.read() == packed
        with pytest.raises(DataError, match="Upload it again without compression"):
            Location("gs://bucket").read("manifest.json")


@pytest.mark.parametrize(("status", "words"), [(403, "403.*denied"), (401, "401.*denied"), (503, "503")])
def test_a_refusal_is_named_without_the_secrets(status, words, monkeypatch):
    monkeypatch.setenv("JAXDATA_RETRY_SECONDS", "0" if status == 503 else "")
    password = "hunter" + "2"
    with serving(lambda request: (status, {}, request.target.encode())) as server:
        location = Location(server.url.replace("://", f"://ann:{password}@") + f"/data?token={password}")
        with pytest.raises(DataError, match=f"{server.url}/data/a: .*{words}") as caught:
            pickle.loads(pickle.dumps(location)).read_ranges([("a", 0, 1)])
    assert password not in "".join(traceback.format_exception(caught.value)) + str(location)
    assert len(server.requests) == 1
    assert server.requests[0].target == f"/data/a?token={password}"
    assert server.requests[0].headers["Authorization"] == "Basic YW5uOmh1bnRlcjI="


def test_many_ranges_are_in_flight_and_a_stalled_read_can_be_stopped():
    together, stop, released = threading.Barrier(50), threading.Event(), threading.Event()

    def answer(request):
        if request.path == "/stalled":
            stop.set()
            released.wait()
        else:
            together.wait(20)
        return file_answer(request, DATA)

    with serving(answer) as server, contextlib.ExitStack() as stack:
        stack.callback(released.set)
        assert b"".join(Location(server.url).read_ranges([("a", n, n + 1) for n in range(50)])) == DATA[:50]
        with pytest.raises(concurrent.futures.CancelledError):
            context = contextvars.copy_context()
            context.run(stop_reading.set, stop)
            context.run(Location(server.url).read_ranges, [("stalled", 0, 1)])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_reads_folders_and_is_told_about_urls(tmp_path):
    local, distant = Location(tmp_path), Location("s3://bucket/forked")
    for each in (local, distant):
        each.write("a", b"abc")
    if not (child := os.fork()):
        try:
            assert local.read("a") == b"abc"
            with pytest.raises(Error, match="spawn"):
                distant.read("a")
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    ("url", "public"),
    [
        ("https://ann:p@ss@host:8/a.tar?sig=a/b@c", "https://host:8/a.tar"),
        ("http://ann:p/w#d?@host/a@2.tar", "http://host/a@2.tar"),
        ("http://host:80/a@2.tar", "http://host:80/a@2.tar"),
        ("HTTP://host?mail=a@b", "HTTP://host"),
        ("s3://key:secret@bucket/a?.tar#1", "s3://bucket/a?.tar#1"),
        ("/data/a?@b.tar", "/data/a?@b.tar"),
    ],
)
def test_secrets_are_taken_out_of_urls_and_messages(url, public):
    assert without_secrets(url) == public
    assert scrub(f"Cannot read {url}: no. See ('{url}').") == f"Cannot read {public}: no. See ('{public}')."


def test_a_file_that_is_read_straight_through_is_read_ahead_and_fetched_once():
    with serving(lambda request: file_answer(request, DATA)) as server, RemoteFile(f"{server.url}/a") as file:
        file.seek(100_000)
        assert b"".join(iter(lambda: file.read(7000), b"")) == DATA[100_000:]
        assert len(server.requests) == 1 + 15
        rng = random.Random(2)
        for _ in range(10):
            start, size = file.seek(rng.randrange(200_000)), rng.choice([1, 3000])
            assert b"".join(file.read(size) for _ in range(8)) == DATA[start : start + 8 * size]
