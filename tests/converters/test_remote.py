"""Sources and outputs at URLs, on an S3 server, a mock of GCS and HTTP servers, all on loopback."""

import concurrent.futures
import random

import pytest

import converters
import jaxdata
from converters.jobs import lock
from converters.reading import files
from converters.reading.files import MARKER
from jaxdata.store.io.location import Location
from tests import s3
from tests.converters.sources import SPEECH, TAR_SPEECH, as_stored, clips, convert, examples, write
from tests.servers import Gcs, file_answer, folder_answer, serving

ROWS = clips(40)
FORMATS = [("tar", TAR_SPEECH, "__key__"), ("parquet", SPEECH, "id"), ("jsonl", SPEECH, "id")]
SECRET = "hunter" + "2"


@pytest.fixture(scope="module")
def gcs():
    mock = Gcs()
    with s3.server() as environment, serving(mock) as server, pytest.MonkeyPatch.context() as patch:
        for name, value in (environment | {"STORAGE_EMULATOR_HOST": server.url}).items():
            patch.setenv(name, value)
        yield mock


@pytest.fixture(params=["s3", "gs"])
def bucket(request, gcs):
    return Location(f"{request.param}://bucket/a b%20#1")


def upload(bucket, tmp_path, key, rows):
    bucket.write(key, write(tmp_path / key, rows).read_bytes())


@pytest.mark.parametrize(("scheme", "suffix", "fields"), [("s3", "tar", TAR_SPEECH), ("gs", "parquet", SPEECH)])
def test_sources_in_a_bucket_give_what_they_give_on_disk(gcs, tmp_path, scheme, suffix, fields):
    bucket = Location(f"{scheme}://bucket/a b%20#1")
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


def test_an_output_in_a_bucket_is_written_once_appended_to_and_verified(bucket, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 6.0)
    monkeypatch.setattr("converters.jobs.tasks.SHARED_BYTES", 1)
    write(tmp_path / "in/0.parquet", ROWS[:20])
    config = {"source": tmp_path / "in", "output": bucket / "out", "id": "id", "fields": SPEECH}
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert sorted(report.status for report in pool.map(converters.convert, [config] * 2)) == [
            "converted",
            "unchanged",
        ]
    write(tmp_path / "in/1.parquet", ROWS[20:30])
    write(tmp_path / "in/2.parquet", ROWS[30:])
    first, last = (converters.convert(config | {"task": f"{index}/2"}) for index in range(2))
    assert (first.status, last.status, examples(last)) == ("partial", "appended", as_stored(ROWS))
    assert converters.verify(last.output, deep=True).ok
    assert not bucket.sizes_below("out/jobs")
    assert "credentials" not in capfd.readouterr().err.lower()


def test_a_dead_jobs_lease_runs_out_and_a_foreign_prefix_is_refused(bucket, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.6)
    bucket.write(f"dead/{MARKER}", b"held")
    assert convert(ROWS, bucket / "dead").written == 40
    bucket.write("foreign/notes.txt", b"mine")
    with pytest.raises(jaxdata.ConfigError, match="holds other files"):
        convert(ROWS, bucket / "foreign", overwrite=True)


def test_a_folders_placeholder_does_not_make_an_output_foreign(gcs):
    gcs.put("made/", b"")
    gcs.put("made/in the console/", b"")
    assert examples(convert(ROWS, "gs://bucket/made", id="id")) == as_stored(ROWS)


def test_array_record_on_gcs_is_read_in_merged_ranges_and_a_refusal_is_no_damage(gcs, monkeypatch):
    convert(clips(2000), "gs://bucket/merged", store="array_record")
    refusing = []
    with serving(lambda request: (403, {}, b"") if refusing else gcs(request)) as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        config = {"layout": "musicgen", "batch": {"rows": 8, "length": 512}, "shuffle": {"block": 256}}
        pipeline = jaxdata.Pipeline.from_config(config | {"sources": ["gs://bucket/merged"]})
        batches = list(pipeline.host_batches())
        assert sum(batch["segment_ids"].max(axis=1).sum() for batch in batches) == 2000
        assert sum("/parts/" in request.path for request in server.requests) <= 2000 / 32
        refusing.append(True)
        with pytest.raises(jaxdata.DataError, match=r"gs://bucket/merged/parts/.*403.*denied") as caught:
            pipeline.batch_at(0)
    assert "damaged" not in str(caught.value)


def test_stamps_have_the_form_that_released_datasets_hold(gcs):
    Location("s3://bucket").write("stamped", b"x")
    assert files.size_and_stamp("s3://bucket/stamped") == (1, b'\0"9dd4e461268c8034f5c8564e155c67a6"'.hex())
    with serving(lambda request: file_answer(request, b"x" if request.path == "/a" else None, ETag='"xyz"')) as server:
        assert files.stat_all([f"{server.url}/a", f"{server.url}/b"]) == [(1, b"\0xyz".hex()), None]


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize(("suffix", "fields", "id"), FORMATS)
def test_sources_over_http_are_read_with_or_without_ranges(tmp_path, suffix, fields, id, ranges):
    rows = clips(1500)
    write(tmp_path / f"a.{suffix}", rows, **({"compression": "none"} if suffix == "parquet" else {}))
    with serving(folder_answer(tmp_path, ranges=ranges)) as server:
        assert examples(convert(f"{server.url}/a.{suffix}", tmp_path / "out", fields, id=id)) == as_stored(rows)
        assert len(server.requests) <= (15 if ranges else 25)
        with pytest.raises(jaxdata.ConfigError, match="read-only"):
            convert(ROWS, f"{server.url}/out")


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ("/a.jsonl?download=true", "/a.jsonl?download=true"),
        ("/my%20clips/a%2Bb.jsonl", "/my%20clips/a%2Bb.jsonl"),
        ("/my clips/a#1.jsonl", "/my%20clips/a%231.jsonl"),
        ("/refs%2Fconvert/{0..0}.jsonl?Expires=1&Sig=a%2Fb%3D~*", "/refs%2Fconvert/0.jsonl?Expires=1&Sig=a%2Fb%3D~*"),
    ],
)
def test_a_url_is_sent_as_it_was_signed(tmp_path, given, sent):
    data = write(tmp_path / "a.jsonl", ROWS).read_bytes()

    def answer(request):
        return file_answer(request, data) if (request.method, request.target) == ("GET", sent) else (403, {}, b"")

    with serving(answer) as server:
        assert convert(server.url + given, tmp_path / "out").written == 40


@pytest.mark.parametrize("variables", [{"JAXDATA_HTTP_TOKENS": "other=x,{host}=t0"}, {"HF_ENDPOINT": "http://{host}"}])
def test_a_token_goes_to_its_host_and_not_along_a_redirect(tmp_path, monkeypatch, variables):
    write(tmp_path / "blob", ROWS)
    with serving(folder_answer(tmp_path)) as cdn:

        def redirect(request):
            known = request.headers["Authorization"] == "Bearer t0"
            return (302, {"Location": f"{cdn.url}/blob?signature=1"}, b"") if known else (401, {}, b"")

        with serving(redirect) as hub:
            url = f"{hub.url}/resolve/main/a.jsonl"
            monkeypatch.setenv("HF_TOKEN", "t0")
            with pytest.raises(jaxdata.DataError, match=r"a\.jsonl: the server answered 401"):
                convert(url, tmp_path / "out")
            for name, value in variables.items():
                monkeypatch.setenv(name, value.format(host=hub.url.removeprefix("http://")))
            assert convert(url, tmp_path / "out").written == 40
    assert {request.headers["Authorization"] for request in cdn.requests} == {None}


def _holds_no_secret(folder, *texts):
    stored = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    return SECRET.encode() not in stored and SECRET not in "".join(map(str, texts))


def test_secrets_reach_the_workers_are_never_kept_and_may_be_renewed(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr("converters.jobs.tasks.SHARED_BYTES", 1)
    for number in range(2):
        write(tmp_path / f"{number}.jsonl", [*ROWS[20 * number :][:20], {"text": None}])
    valid = [f"{SECRET}-first"]

    def answer(request):
        allowed = request.query.get("token") == valid[0] and request.headers["Authorization"]
        return folder_answer(tmp_path)(request) if allowed else (403, {}, request.target.encode())

    with serving(answer) as server:
        url = server.url.replace("://", f"://ann:{SECRET}@") + "/{0,1}.jsonl?token="
        first = convert(url + valid[0], tmp_path / "out", workers=2)
        expired, valid[0] = valid[0], f"{SECRET}-second"
        with pytest.raises(jaxdata.DataError, match=r"403.*expired") as caught:
            convert(url + expired, tmp_path / "out")
        again = convert(url + valid[0], tmp_path / "out")
    assert (first.written, first.rejected, again.status) == (40, 2, "unchanged")
    assert _holds_no_secret(tmp_path / "out", first, repr(first), caught.value, *capfd.readouterr())


def test_a_dataset_behind_a_password_resumes_with_another_and_shows_neither(tmp_path):
    convert(ROWS, tmp_path / "data")
    with serving(folder_answer(tmp_path)) as server:

        def pipeline(token, name="data"):
            url = server.url.replace("://", f"://ann:{SECRET}@") + f"/{name}?token={SECRET}{token}"
            config = {"sources": [url], "layout": "musicgen", "batch": {"rows": 1, "length": 64}}
            return jaxdata.Pipeline.from_config(config)

        first, second = (iter(pipeline(token).host_batches(threads=0)) for token in "ab")
        next(first)
        second.set_state(state := first.get_state())
        assert str(next(second)) == str(next(first))
        assert all(SECRET in request.target and request.headers["Authorization"] for request in server.requests)
        with pytest.raises(jaxdata.DataError) as caught:
            pipeline("a", "missing")
        assert _holds_no_secret(tmp_path, state, caught.value, repr(pipeline("a")))


def test_urls_that_differ_only_in_their_query_are_refused(tmp_path):
    with serving(folder_answer(tmp_path)) as server, pytest.raises(jaxdata.ConfigError, match="differ only after"):
        convert([f"{server.url}/get?file=1", f"{server.url}/get?file=2"], tmp_path / "out", format="jsonl")


@pytest.mark.parametrize("tag", [None, 'W/"1"'])
def test_a_change_of_the_same_size_is_noticed_without_a_strong_etag(tmp_path, tag):
    with serving(folder_answer(tmp_path, ETag=tag)) as server:
        write(tmp_path / "a.jsonl", ROWS)
        assert [convert(f"{server.url}/a.jsonl", tmp_path / "out").status for _ in "12"] == ["converted", "unchanged"]
        write(tmp_path / "a.jsonl", ROWS[::-1])
        with pytest.raises(jaxdata.DataError, match="has changed"):
            convert(f"{server.url}/a.jsonl", tmp_path / "out")


@pytest.mark.parametrize("fault", [403, 404, 416, "changed", "unsized"])
def test_an_error_is_never_taken_for_the_end_of_the_data(tmp_path, fault):
    data = write(tmp_path / "a.jsonl", clips(1000)).read_bytes()

    def answer(request):
        if fault == "unsized":
            return 200, {"Content-Length": None}, data
        if request.headers["Range"] in ("bytes=0-0", "bytes=0-65535"):
            return file_answer(request, data)
        return file_answer(request, data[::-1]) if fault == "changed" else (fault, {}, b"")

    with serving(answer) as server, pytest.raises(jaxdata.DataError, match=r"a\.jsonl"):
        convert(f"{server.url}/a.jsonl", tmp_path / "out")
    assert not (tmp_path / "out/manifest.json").exists()


def test_passing_failures_and_broken_answers_are_retried(tmp_path):
    data = random.Random(0).randbytes(200_000)
    faults = iter([503, "cut", 429, None, "cut", 500])

    def answer(request):
        fault, (status, headers, body) = next(faults, None), file_answer(request, data)
        if fault == "cut":
            return status, headers | {"Content-Length": len(body)}, body[: len(body) // 2]
        return (fault, {}, b"") if fault else (status, headers, body)

    with serving(answer) as server, files.open_file(f"{server.url}/a.tar") as file:
        assert file.read() == data
