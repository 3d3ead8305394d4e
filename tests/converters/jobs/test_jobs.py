"""Reruns, changes, appends, kills, full disks, rival jobs and job arrays."""

import concurrent.futures
import gc
import json
import os
import pickle
import random
import re
import shutil
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

import converters
import jaxdata
from converters.formats.shards import Shards
from converters.jobs.processes import LocalProcesses
from jaxdata.store.io.location import Location
from jaxdata.store.reading.snapshot import Snapshot
from tests.converters.jobs.support import contents, shard
from tests.converters.sources import (
    CODES,
    SPEECH,
    clips,
    column,
    examples,
    file_states,
    ledger,
    train_tokenizer,
    write,
)


def test_a_rerun_writes_nothing_even_after_a_copy(tmp_path, config):
    first = converters.convert(config)
    before = file_states(tmp_path / "out")
    shutil.copytree(tmp_path / "in", tmp_path / "copy")
    os.utime(tmp_path / "in/01.parquet")
    explicit = SPEECH | {"codes": CODES | {"axes": "frames_first", "from": "codes"}}
    for keys in (
        {},
        {"workers": 5, "max_rejected": 0.5, "overwrite": True},
        {"source": tmp_path / "copy"},
        {"fields": explicit},
    ):
        again = converters.convert(config | keys)
        assert (again.status, again.fingerprint, again.read, again.rejected) == ("unchanged", first.fingerprint, 93, 3)
    assert file_states(tmp_path / "out") == before


def change_in_place(tmp_path, config):
    path = tmp_path / "in/04.jsonl"
    status = path.stat()
    path.write_bytes(path.read_bytes().replace(b"paper", b"piper"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


CHANGES = {
    "04.jsonl, which has changed": change_in_place,
    "02.parquet, which is no longer": lambda tmp_path, config: (tmp_path / "in/02.parquet").unlink(),
    'group was null, and is now "speaker"': lambda tmp_path, config: config.update(group="speaker"),
    "fields.text.tokenizer was and is .*tokenizer, whose files have changed": lambda tmp_path, config: train_tokenizer(
        tmp_path / "tokenizer", specials=["<s>"]
    ),
}


@pytest.mark.parametrize("message", CHANGES)
def test_a_change_is_named_and_replaces_the_dataset_only_when_asked(tmp_path, config, message):
    write(tmp_path / "in/04.jsonl", clips(9))
    train_tokenizer(tmp_path / "tokenizer")
    config["source"] += "/*"
    config["fields"] = SPEECH | {"text": {"kind": "text", "tokenizer": tmp_path / "tokenizer"}}
    first = converters.convert(config)
    before = file_states(tmp_path / "out")
    CHANGES[message](tmp_path, config)
    with pytest.raises(jaxdata.Error, match=f"{message}.*overwrite"):
        converters.convert(config)
    assert file_states(tmp_path / "out") == before
    clean = converters.convert(config | {"output": tmp_path / "clean"})
    assert converters.convert(config | {"overwrite": True}).fingerprint == clean.fingerprint != first.fingerprint
    assert contents(tmp_path / "out") == contents(tmp_path / "clean")


def test_a_damaged_dataset_is_noticed_and_mended_when_asked(tmp_path, config):
    first = converters.convert(config)
    next((tmp_path / "out/parts").glob("*.array_record")).unlink()
    with pytest.raises(jaxdata.DataError, match=r"missing.*overwrite"):
        converters.convert(config)
    for path in (tmp_path / "out/index").rglob("zarr.json"):
        path.write_text("{")
    assert converters.convert(config | {"overwrite": True}).fingerprint == first.fingerprint
    assert converters.verify(first.output, deep=True).ok


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json", "parts/mine.bin"])
def test_a_foreign_folder_is_never_touched(tmp_path, config, name):
    write(tmp_path / "out" / name, b"{}")
    with pytest.raises(jaxdata.ConfigError, match="holds other files"):
        converters.convert(config | {"overwrite": True})
    assert contents(tmp_path / "out") == [name]


def test_a_users_files_inside_a_dataset_outlast_an_overwrite(tmp_path, config):
    converters.convert(config)
    mine = [
        write(tmp_path / "out" / folder / "mine.txt", b"") for folder in ("", "sources", "jobs", "scratch", "parts")
    ]
    assert converters.convert(config | {"group": "speaker", "overwrite": True}).status == "converted"
    assert all(path.exists() for path in mine)


@pytest.mark.parametrize("store", ["array_record", "tensorstore"])
def test_new_shards_are_appended_under_a_running_reader(tmp_path, config, store):
    first = converters.convert(config | {"store": store})
    earlier, parts = examples(first), file_states(tmp_path / "out/parts")
    reader = jaxdata.open(first.output)
    saved = pickle.dumps(reader)
    added = shard(tmp_path / "in", 0)
    second = converters.convert(config | {"store": store})
    assert (second.status, second.read, examples(second)) == ("appended", 124, earlier + added)
    added += shard(tmp_path / "other", 7)
    elsewhere = config | {"store": store, "source": tmp_path / "other"}
    with pytest.raises(jaxdata.DataError, match="append: true"):
        converters.convert(elsewhere)
    third = converters.convert(elsewhere | {"append": True})
    assert examples(third) == earlier + added
    assert [line["id"] for line in ledger(third)] == ["bad-1", "bad-2", "bad-3", "bad-0", "bad-7"]
    assert converters.convert(elsewhere | {"append": True}).status == "unchanged"
    assert parts.items() <= file_states(tmp_path / "out/parts").items()
    for dataset in (reader, pickle.loads(saved)):
        assert [row["codes"].tolist() for row in dataset] == [row["codes"] for row in earlier]
    assert Snapshot(first.output).manifest.history == (first.fingerprint, second.fingerprint)
    assert converters.verify(first.output, deep=True).ok


def test_another_tokenizer_is_named_beside_the_old_one(tmp_path, config):
    converters.convert(config)
    train_tokenizer(tmp_path / "mine")
    with pytest.raises(jaxdata.ConfigError, match=r"tokenizer was bytes, and is now \S+/mine.* again for text, codes"):
        converters.convert(config, [f"fields.text.tokenizer={tmp_path}/mine"])


def test_a_renamed_or_copied_file_is_never_appended_again(tmp_path, config):
    config |= {"id": None, "append": True}
    first = converters.convert(config)
    (tmp_path / "in/01.parquet").rename(tmp_path / "in/001.parquet")
    assert converters.convert(config).status == "unchanged"
    added = shard(tmp_path / "in", 4)
    assert converters.convert(config).written == first.written + len(added)
    assert converters.convert(config | {"append": False}).status == "unchanged"
    shutil.copy(tmp_path / "in/02.parquet", tmp_path / "in/02 copy.parquet")
    with pytest.raises(jaxdata.DataError, match=r"02 copy.parquet holds the same bytes as \S+/02.parquet"):
        converters.convert(config)
    (warning,) = converters.convert(config | {"output": tmp_path / "twice"}).warnings
    assert "02 copy.parquet" in warning


@pytest.mark.parametrize(
    ("shares", "empty"), [({"val": 0.001}, ["val"]), ({"val": 0.999}, ["train"]), ({"val": 0.5}, [])]
)
def test_a_split_that_draws_no_group_is_named(config, shares, empty):
    for _ in ("converted", "unchanged"):
        said = str(converters.convert(config | {"group": "speaker", "split": shares}))
        assert re.findall(r"the split (\w+) is empty.*only 30", said) == empty


def test_held_out_files_can_be_appended_to_a_dataset_of_train_files(tmp_path, config):
    converters.convert(config)
    write(tmp_path / "in/test.parquet", clips(4, prefix="held"))
    assert converters.convert(config).splits == {"test": 4, "train": 90}
    shard(tmp_path / "more", 5)
    more = config | {"source": tmp_path / "more", "append": True}
    assert converters.convert(more).splits == {"test": 4, "train": 120}
    assert converters.convert(more).status == "unchanged"


def test_the_callers_collector_is_left_alone(tmp_path):
    seen = []

    def rows():
        seen.append(gc.get_threshold())
        yield {"n": 1}

    converters.convert({"source": rows(), "output": tmp_path, "fields": {"n": "number"}})
    assert seen == [gc.get_threshold()]


def test_an_append_that_fails_leaves_the_dataset_as_it_was(tmp_path, config):
    first = converters.convert(config)
    for rows, cause in [(clips(3, prefix="shard1"), "ids must be unique"), (clips(3, codebooks=30), "max_rejected")]:
        write(tmp_path / "in/04.parquet", rows)
        with pytest.raises(jaxdata.DataError, match=cause):
            converters.convert(config)
        assert jaxdata.open(first.output).fingerprint == first.fingerprint
        assert converters.verify(first.output, deep=True).ok


def test_an_iterable_is_compared_by_its_rows_and_appended_when_asked(tmp_path):
    config = {"output": tmp_path, "fields": {"n": "number"}}
    converters.convert(config | {"source": [{"n": 1}]})
    assert converters.convert(config | {"source": [{"n": 1}]}).status == "unchanged"
    with pytest.raises(jaxdata.DataError, match="other rows"):
        converters.convert(config | {"source": [{"n": 2}]})
    assert column(converters.convert(config | {"source": [{"n": 2}], "append": True}), "n") == [1, 2]


def test_too_many_rejections_publish_nothing_and_keep_the_work(tmp_path, config):
    with pytest.raises(jaxdata.DataError, match=r"3 of 93 rows .*no_frames 3"):
        converters.convert(config | {"max_rejected": 0.01})
    assert len((tmp_path / "out/rejects.jsonl").read_text().splitlines()) == 3
    with pytest.raises(jaxdata.DataError, match="has not finished"):
        jaxdata.open(tmp_path / "out")
    next((tmp_path / "out/parts").glob("*.array_record")).write_bytes(b"cut")
    report = converters.convert(config)
    assert report.resumed == 2
    assert converters.verify(report.output, deep=True).ok


SCRIPT = """
import json, pathlib, resource, sys, time
import converters, jaxdata
from converters.formats.shards import Shards

class Slow(Shards):
    sized = False

    def read(self, unit, columns, sample=False):
        time.sleep(0 if sample else 600 if unit.name == "39.parquet" else 0.03)  # a kill always comes before the end
        return super().read(unit, columns)

config = json.loads(sys.argv[1])
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]), -1))
try:
    converters.convert(config | {"source": Slow(converters.Source((config["source"],), pathlib.Path()))})
except jaxdata.Error as error:
    sys.exit(str(error))
assert not {"jax", "grain", "torch"} & set(sys.modules)
"""


def start(tmp_path, config, file_size=-1):
    """A script without a `__main__` guard."""
    script = write(tmp_path / "script.py", SCRIPT.encode())
    return subprocess.Popen(
        [sys.executable, script, json.dumps(config), str(file_size)], stderr=subprocess.PIPE, text=True
    )


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_kill_9_at_random_moments_loses_nothing_and_leaves_no_worker(tmp_path, config):
    for number in range(4, 40):
        shard(tmp_path / "in", number)
    clean, rng = converters.convert(config | {"output": tmp_path / "clean"}), random.Random(0)
    for workers, units in [(1, 2), (3, 5), (2, 30)]:
        process = start(tmp_path, config | {"workers": workers})
        wait_until(lambda units=units: len(list(tmp_path.glob("out/jobs/*/*.json"))) >= units)
        time.sleep(rng.random() / 10)
        children = psutil.Process(process.pid).children()
        process.kill()
        process.communicate(timeout=60)  # ends only when the workers, which share its stderr, have ended
        assert len(children) == workers - 1
        with pytest.raises(jaxdata.DataError):
            jaxdata.open(config["output"])
    report = converters.convert(config)
    assert (report.fingerprint, report.resumed >= 30) == (clean.fingerprint, True)
    assert contents(tmp_path / "out") == contents(tmp_path / "clean")


@pytest.mark.parametrize(("store", "file_size"), [("array_record", 3000), ("tensorstore", 5000)])
def test_a_full_disk_is_one_message_and_loses_nothing(tmp_path, config, store, file_size):
    config["store"] = store
    clean = converters.convert(config | {"output": tmp_path / "clean"})
    message = start(tmp_path, config, file_size).communicate()[1]
    assert message.startswith("Cannot write") and "Traceback" not in message
    assert not (tmp_path / "out/manifest.json").exists()
    assert converters.convert(config).fingerprint == clean.fingerprint


class Meeting(converters.Reader):
    """The calling process waits in its unit until a worker has begun the other."""

    def __init__(self, folder, fault=None):
        super().__init__()
        self.folder, self.fault, self.parent = folder, fault, os.getpid()

    def units(self):
        return [converters.Unit("unit", (__file__,), 1, piece) for piece in range(2)]

    def sample(self, unit, columns):
        yield converters.Rows({"n": [unit.piece]}, [unit.piece])

    def read(self, unit, columns):
        if os.getpid() != self.parent:
            (self.folder / "met").touch()
            if self.fault == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            if self.fault:
                raise jaxdata.DataError(self.fault)
        wait_until((self.folder / "met").exists)
        return self.sample(unit, columns)


@pytest.mark.parametrize(("fault", "message"), [("broken shard", "broken shard"), ("killed", "status -9.*resume")])
def test_a_workers_failure_ends_the_job_and_leaves_nothing_running(tmp_path, fault, message):
    config = {"output": tmp_path / "out", "fields": {"n": "number"}, "workers": 2}
    threads, children = threading.enumerate(), psutil.Process().children()
    with pytest.raises(jaxdata.DataError, match=message):
        converters.convert(config | {"source": Meeting(tmp_path, fault)})
    assert (threading.enumerate(), psutil.Process().children()) == (threads, children)
    assert column(converters.convert(config | {"source": Meeting(tmp_path), "workers": 1}), "n") == [0, 1]


def test_workers_started_for_the_planning_do_the_work_or_end_with_a_refusal(tmp_path, config, monkeypatch):
    monkeypatch.setattr("converters.jobs.processes.UNIT_BYTES", 1)
    threads, children = threading.enumerate(), psutil.Process().children()
    with pytest.raises(jaxdata.ConfigError, match="no column"):
        converters.convert(config | {"workers": 3, "id": "absent"})
    report = converters.convert(
        config | {"source": Meeting(tmp_path), "id": None, "fields": {"n": "number"}, "workers": 3}
    )
    assert column(report, "n") == [0, 1]
    assert (threading.enumerate(), psutil.Process().children()) == (threads, children)


def test_a_log_gets_lines_of_progress_only_from_a_slow_job(config, monkeypatch, capsys):
    converters.convert(config)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr("converters.jobs.progress.LOG_SECONDS", 1e-9)
    converters.convert(config | {"group": "speaker", "overwrite": True})
    log = capsys.readouterr().err
    assert "\r" not in log and re.fullmatch(r"100%.* 93 rows, 3 rejected\]", log.splitlines()[-1])


def test_a_unit_whose_part_cannot_be_saved_is_not_recorded(tmp_path, config, monkeypatch):
    move_in, moved = Location.move_in, []

    def fail_once(location, files):
        moved.append(files)
        if len(moved) == 2:
            raise jaxdata.DataError("no room")
        move_in(location, files)

    monkeypatch.setattr(Location, "move_in", fail_once)
    with pytest.raises(jaxdata.DataError, match="no room"):
        converters.convert(config)
    assert len(list(tmp_path.glob("out/jobs/*/*.json"))) == 1 and not list(tmp_path.glob("out/scratch/*"))
    assert converters.convert(config).resumed == 1


def test_small_shards_share_parts_and_are_still_named_and_resumed(tmp_path, config, monkeypatch):
    for number in range(4, 100):
        shard(tmp_path / "in", number, count=3)
    config |= {"id": None, "max_rejected": 0.5}
    apart = converters.convert(config | {"output": tmp_path / "apart"})
    monkeypatch.setattr(Shards, "sized", True)
    monkeypatch.setattr("converters.jobs.tasks._SHARED_UNITS", 8)
    with pytest.raises(jaxdata.DataError, match="max_rejected"):
        converters.convert(config | {"max_rejected": 0})
    aside = (tmp_path / "in/05.parquet").rename(tmp_path / "05.parquet")
    with pytest.raises(jaxdata.DataError, match="max_rejected"):
        converters.convert(config | {"max_rejected": 0})
    aside.rename(tmp_path / "in/05.parquet")
    shared = converters.convert(config | {"workers": 2})
    assert (shared.fingerprint, ledger(shared)) == (apart.fingerprint, ledger(apart))
    assert 5 < len(Snapshot(shared.output).manifest.shards) == shared.resumed + 1 < 25
    write(tmp_path / "in/77.parquet", clips(1, prefix="shard76"))
    with pytest.raises(jaxdata.DataError, match=r"in \S+/76.parquet and again in \S+/77.parquet"):
        converters.convert(config | {"id": "id", "output": tmp_path / "repeated"})


def test_of_several_jobs_on_one_output_one_does_the_work(config):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        reports = list(pool.map(converters.convert, [config] * 4))
    assert sorted(report.status for report in reports) == ["converted", "unchanged", "unchanged", "unchanged"]
    assert converters.verify(config["output"], deep=True).ok


def test_of_two_jobs_with_different_configs_one_is_refused(config):
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(converters.convert, config | keys) for keys in ({}, {"group": "speaker"})]
    (winner,) = [job.result() for job in jobs if not isinstance(job.exception(), jaxdata.ConfigError)]
    assert jaxdata.open(config["output"]).fingerprint == winner.fingerprint
    assert converters.verify(config["output"], deep=True).ok


def test_the_last_task_of_a_job_array_publishes(tmp_path, config):
    clean = converters.convert(config | {"output": tmp_path / "clean"})
    reports = [converters.convert(config | {"task": f"{index}/4"}) for index in (3, 1, 1, 0, 2, 0)]
    assert [report.status for report in reports] == ["partial"] * 4 + ["converted", "unchanged"]
    assert reports[-1].fingerprint == clean.fingerprint
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(converters.convert, [config | {"task": f"{i}/3", "output": tmp_path / "b"} for i in range(3)]))
    assert contents(tmp_path / "b") == contents(tmp_path / "clean")


def test_a_script_called_converters_is_named(tmp_path):
    write(tmp_path / "converters.py", b"raise SystemExit('it was run')")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "jaxdata", "verify", "data"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (result.returncode, str(tmp_path / "converters.py") in result.stderr) == (1, True)


def test_an_append_writes_only_what_it_adds_to_the_lists_of_sources_and_rejections(tmp_path, config, monkeypatch):
    monkeypatch.setattr("converters.jobs.ledger.REWRITTEN_BYTES", 10)
    converters.convert(config)
    before = file_states(tmp_path / "out")
    shard(tmp_path / "in", 4)
    report = converters.convert(config)
    written = [path for path, time in file_states(tmp_path / "out").items() if before.get(path) != time]
    notes = b"".join(path.read_bytes() for path in written if path.parent.name == "sources" or path.suffix == ".jsonl")
    assert [name in notes for name in (b"04.parquet", b"bad-4", b"01.parquet", b"bad-1")] == [True, True, False, False]
    assert (report.rejected, converters.convert(config).status) == (4, "unchanged")
    assert converters.verify(report.output, deep=True).problems == []


def test_the_processes_share_the_calls_that_build_an_index(tmp_path):
    parent = os.getpid()

    def meet(number):
        if os.getpid() != parent:
            (tmp_path / "met").touch()
        wait_until((tmp_path / "met").exists)
        return number, os.getpid()

    numbers, pids = zip(*LocalProcesses(2).map(meet, range(5)), strict=True)
    assert (numbers, len(set(pids))) == (tuple(range(5)), 2)
