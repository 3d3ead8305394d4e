"""Publishing is all or nothing: under kills, lost leases, lost replies and rivals. It stores no secret."""

import itertools
import shutil
import threading
import time

import pytest
import yaml

import converters
import jaxdata
from converters.jobs import finish, lock, output
from converters.reading.files import MARKER
from jaxdata.errors import DataError
from jaxdata.store.format.manifest import read_manifest
from jaxdata.store.io.location import Location
from jaxdata.store.reading.snapshot import Snapshot
from tests import servers
from tests.converters.jobs.support import contents, shard, stops_of
from tests.converters.sources import SPEECH, clips, convert, ledger, write


def companions(folder):
    config = yaml.safe_load((folder / "config.yaml").read_text())
    return config | {"output": None}, (folder / "rejects.jsonl").read_bytes()


@pytest.mark.parametrize("kind", ["first", "append", "overwrite", "the same examples in another store"])
def test_a_kill_at_every_write_leaves_the_old_dataset_or_the_new(tmp_path, config, monkeypatch, kind):
    (tmp_path / "in/03.parquet").unlink()
    out, old, old_companions = tmp_path / "out", None, None
    if kind != "first":
        converters.convert(config)
        old, old_companions = read_manifest(Location(out)), companions(out)
    if kind == "append":
        shard(tmp_path / "in", 4)
    elif kind == "overwrite":
        shard(tmp_path / "other", 5)
        config |= {"source": str(tmp_path / "other"), "overwrite": True}
    elif kind != "first":
        config |= {"store": "tensorstore", "overwrite": True}
    clean, stops = stops_of(config, tmp_path, monkeypatch)
    new, states = read_manifest(Location(out)), []
    for number, stop in enumerate(stops):
        found = read_manifest(Location(stop)) if (stop / "manifest.json").exists() else None
        states.append([old, new].index(found))
        if found is not None:
            assert converters.verify(stop, deep=True).problems == []
            assert len(list(jaxdata.Dataset(Snapshot(stop, found.fingerprint)))) == found.count
        if found is not None and found == old:
            assert companions(stop) == old_companions
        elif found is not None and not list(stop.glob("pending/*")):
            assert companions(stop) == companions(out)
        for record in list(stop.glob("jobs/*/*.json"))[: number % 2]:
            record.write_bytes(record.read_bytes()[:-20])
        report = converters.convert(config | {"output": stop})
        assert (report.fingerprint, ledger(report)) == (clean.fingerprint, ledger(clean))
        assert (contents(stop), companions(stop)) == (contents(out), companions(out))
    assert [state for state, _ in itertools.groupby(states)] == [0, 1]


def test_a_job_publishes_only_over_the_snapshot_that_it_began_from(tmp_path, config, monkeypatch):
    """As on a file system whose locks do not reach across machines."""
    converters.convert(config)
    rival = convert(clips(3), tmp_path / "rival")
    commit = finish.commit

    def after_the_rival(*arguments):
        shutil.copytree(rival.output, tmp_path / "out", dirs_exist_ok=True)
        return commit(*arguments)

    monkeypatch.setattr(finish, "commit", after_the_rival)
    shard(tmp_path / "in", 4)
    with pytest.raises(DataError, match="Another job changed"):
        converters.convert(config)
    assert jaxdata.open(config["output"]).fingerprint == rival.fingerprint
    assert converters.verify(config["output"], deep=True).ok


@pytest.mark.parametrize("stalls", ["before its commit", "at the manifest", "before its sweep"])
def test_a_job_that_has_lost_its_lease_changes_nothing(bucket, monkeypatch, stalls):
    place = Location(bucket / stalls.replace(" ", "-"))
    convert(clips(3), place.url)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.3)
    monkeypatch.setattr(lock._Lease, "_keep_renewing", lambda lease: None)
    owner, name = {
        "before its commit": (finish, "commit"),
        "at the manifest": (Location, "write_if"),
        "before its sweep": (output, "sweep"),
    }[stalls]
    original, left = getattr(owner, name), {}

    def everything():
        return {key: place.read(key) for key in place.sizes_below() if not key.startswith(("pending/", MARKER))}

    def stalling(*arguments):
        if name != "write_if" or arguments[1] == "manifest.json":
            monkeypatch.setattr(owner, name, original)
            with lock.locked(place):  # the rival has begun, and has published nothing yet
                place.write(f"parts/{'0' * 24}.arrow", b"the rival's")
            left.update(everything())
        return original(*arguments)

    monkeypatch.setattr(owner, name, stalling)
    with pytest.raises(DataError, match="Another job"):
        convert(clips(4, seed=1), place.url, overwrite=True)
    assert everything() == left
    assert len(jaxdata.open(place.url)) == (4 if stalls == "before its sweep" else 3)


def test_lost_replies_do_not_end_the_renewals(bucket, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.3)
    place, write_if, calls, renewed = Location(bucket / "replies"), Location.write_if, [], threading.Event()

    def losing(location, key, value, version):
        calls.append(write_if(location, key, value, version))
        if len(calls) in (2, 4):
            raise DataError("the connection broke")
        if len(calls) > 6:
            renewed.set()
        return calls[-1]

    monkeypatch.setattr(Location, "write_if", losing)
    with lock.locked(place) as lease:
        assert renewed.wait(60)
        lease.confirm()
    assert None not in calls
    assert place.read(MARKER) == b""


def test_a_job_stops_working_once_its_lease_is_taken(bucket, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.3)
    place = Location(bucket / "taken")

    def endless():
        for number in itertools.count():
            if number % 1000 == 0 and place.size_of(MARKER):
                place.write(MARKER, b"a rival")
                time.sleep(0.01)
            yield {"n": number}

    with pytest.raises(DataError, match="took over"):
        convert(endless(), place.url, {"n": "number"})
    assert place.read(MARKER) == b"a rival"


@pytest.mark.parametrize("form", ["http://user:hunter2@{host}/{name}", "http://{host}/{name}?token=hunter2"])
def test_no_secret_of_a_url_is_stored_or_printed(tmp_path, capsys, form):
    data = write(tmp_path / "a.jsonl", [*clips(40), {"text": None}]).read_bytes()

    def answer(request):
        admitted = "hunter2" in request.target or request.headers["Authorization"]
        return (
            servers.file_answer(request, data if request.path == "/a.jsonl" else None) if admitted else (401, {}, b"")
        )

    with servers.serving(answer) as server:
        url, absent = (form.format(host=server.url[7:], name=name) for name in ("a.jsonl", "b.jsonl"))
        said = [str(convert(url, tmp_path / "out")), str(convert(url, tmp_path / "out"))]
        assert "written 40" in said[0] and "up to date" in said[1]
        for keys in ({"source": absent}, {"output": url}, {"max_rejected": 0}, {"workers": url}):
            with pytest.raises(jaxdata.Error) as refusal:
                converters.convert({"source": url, "output": tmp_path / "other", "fields": SPEECH} | keys)
            said.append(str(refusal.value))
    stored = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert [text for text in (*said, *capsys.readouterr()) if "hunter2" in text] == []
    assert not any(b"hunter2" in each for each in stored)
