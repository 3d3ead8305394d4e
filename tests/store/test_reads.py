"""Reads by position: the byte layouts that they rely on, and what they do with damaged files and distant ones."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorstore as ts
from array_record.python.array_record_module import ArrayRecordReader

import jaxdata
from jaxdata.store.format import tensorstore
from jaxdata.store.format.records import DamagedRecordsError, FieldRanges
from jaxdata.store.reading import local_files, mapped_files
from jaxdata.store.reading.checks import damaged_records
from jaxdata.store.reading.snapshot import Snapshot
from tests import servers
from tests.fixtures import SPEECH, clips, write

both_stores = pytest.mark.parametrize("store", ["array_record", "tensorstore"])
NOTE = {"kind": "string"}
TOKENS = {"text": {"kind": "tokens"}}


@pytest.fixture(params=["mapped", "kept open", "opened for each read"])
def access(request, monkeypatch):
    if request.param != "mapped":
        monkeypatch.setattr(mapped_files, "_MOST_MAPPED", 0)
    if request.param == "opened for each read":
        monkeypatch.setattr(local_files, "_MOST_KEPT", 0)


def documents(sizes):
    rng = np.random.default_rng(0)
    return [{"id": str(i), "text": rng.integers(0, 2**31, size, np.int32)} for i, size in enumerate(sizes)]


def read_all(path, field="text"):
    snapshot = Snapshot(path)
    return snapshot.read([field], np.arange(snapshot.record_count))[field].values.tobytes()


def test_positions_agree_with_the_array_record_library(tmp_path):
    # Sizes round each varint's limit and the limit of a whole record. The run of tiny ones puts a block's border at
    # every byte of a chunk's header and of its record, since 47 bytes a chunk share no factor with a block.
    sizes = [0, 31, 32, 4095, 4096, 16383, 16384, 16385, 20480, 0, *[1] * (65512 + 1)]
    rows = documents(sizes)
    write(tmp_path, rows, TOKENS, per_part=len(rows))
    (file,) = tmp_path.glob("parts/*.array_record")
    entries = ArrayRecordReader(str(file)).read_all()
    assert len(entries) == len(rows) + 4 + 4
    assert read_all(tmp_path) == b"".join(entries) == b"".join(row["text"].tobytes() for row in rows)


def test_positions_agree_with_tensorstore_across_shards(tmp_path):
    rows = documents([5, tensorstore.FRAMING.file_bytes // 4 - 1000, 3000, 7])
    write(tmp_path, rows, TOKENS, "tensorstore")
    (folder,) = tmp_path.glob("parts/*.zarr")
    stored = ts.open({"driver": "zarr3", "kvstore": f"file://{folder}"}).result().read().result().tobytes()
    assert stored.startswith(ours := read_all(tmp_path)) and ours == b"".join(row["text"].tobytes() for row in rows)
    np.testing.assert_array_equal(jaxdata.open(tmp_path)[2]["text"], rows[2]["text"])


@both_stores
def test_a_file_that_is_cut_while_it_is_read_is_named_and_can_be_restored(tmp_path, store, access):
    dataset = jaxdata.open(write(tmp_path, rows := documents([700] * 50), TOKENS, store))
    read = dataset.snapshot.locate([FieldRanges("text", np.arange(50))])
    read.read()
    whole = read.read()  # by now the file is mapped, if it may be
    (file,) = [*tmp_path.glob("parts/*.array_record"), *tmp_path.glob("parts/*/c/0/0")]
    shutil.copy(file, tmp_path / "copy")
    os.truncate(file, 70_000)
    for attempt in (read.read, lambda: dataset[49]):
        with pytest.raises(jaxdata.DataError, match=rf"{file} is damaged: expected \d+ bytes, found 70000"):
            attempt()
    os.replace(tmp_path / "copy", file)
    np.testing.assert_array_equal(read.read(), whole)
    np.testing.assert_array_equal(dataset[49]["text"], rows[49]["text"])


CUT_WHILE_THREADS_COPY = """
import faulthandler, mmap, os, sys, threading, numpy as np, jaxdata
from jaxdata.store.reading.mapped_files import guard
from jaxdata.store.format.records import FieldRanges

read = jaxdata.open(sys.argv[1]).snapshot.locate([FieldRanges("text", np.arange(300))])
read.read(), read.read()
faulthandler.enable()

def read_on():
    try:
        while True:
            started.set()
            read.read()
    except jaxdata.DataError as error:
        os.write(1, f"{error}\\n".encode())

started, threads = threading.Event(), [threading.Thread(target=read_on) for _ in range(3)]
for thread in threads:
    thread.start()
started.wait()
with open(sys.argv[2], "r+b") as file:
    foreign = mmap.mmap(file.fileno(), 0)
    file.truncate(5000)
for thread in threads:
    thread.join()
with guard():
    foreign[-1]
"""


@pytest.mark.skipif(not mapped_files.worth_mapping(1), reason="files are not mapped here")
def test_a_cut_under_a_copy_is_an_error_and_other_bus_errors_reach_the_programs_handler(tmp_path):
    write(tmp_path, documents([5000] * 300), TOKENS)
    (file,) = tmp_path.glob("parts/*.array_record")
    done = subprocess.run(
        [sys.executable, "-c", CUT_WHILE_THREADS_COPY, tmp_path, file], capture_output=True, text=True
    )
    assert done.stdout.count(f"{file} is damaged") == 3
    assert done.returncode == -signal.SIGBUS and done.stderr.count("Fatal Python error: Bus error") == 1


def test_files_that_are_not_in_memory_give_the_same_bytes(tmp_path, access):
    write(tmp_path, rows := documents([5000] * 300), TOKENS, per_part=100)
    for file in tmp_path.glob("parts/*.array_record") if hasattr(os, "posix_fadvise") else ():
        with file.open() as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    records = np.arange(0, 300, 7)
    found = Snapshot(tmp_path).read(["text"], records)["text"].values
    np.testing.assert_array_equal(found, np.concatenate([rows[record]["text"] for record in records]))


def test_a_layout_reads_no_column_group_that_it_does_not_use(tmp_path):
    rows = [row | {"latents": np.ones((3, 4)), "note": "hello"} for row in clips(9)]
    snapshot = Snapshot(write(tmp_path, rows, SPEECH | {"latents": {"kind": "latents", "width": 4}, "note": NOTE}))
    assert [group.fields for group in snapshot.manifest.column_groups] == [("text", "codes"), ("latents",), ("note",)]
    for file in tmp_path.glob("parts/*.[12].array_record"):
        file.unlink()
    assert read_all(tmp_path, "codes") == b"".join(row["codes"].astype(np.uint16).tobytes() for row in rows)


def test_a_long_record_of_format_1_is_checked_before_a_piece_of_it_is_used(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "released/format-1.tar.xz", tmp_path, filter="data")
    crop = [FieldRanges("codes", np.array([0]), np.array([8000]), np.array([4]))]
    for name, pattern in [("a", "parts/{}.array_record"), ("b", "parts/{}.zarr/c/0/0")]:
        snapshot = Snapshot(tmp_path / name)
        read = snapshot.locate(crop)
        assert read.size == 16 << 10 and read.read()[read.starts[0][0] :][:32].view(np.uint16).tolist() == [1] * 16
        file = tmp_path / name / pattern.format(snapshot.manifest.shards[0].name)
        with file.open("r+b") as opened:
            opened.seek(64_500)
            opened.write(b"\x07")
        for each in (snapshot, Snapshot(tmp_path / name)):
            with pytest.raises(jaxdata.DataError, match=str(file)):
                each.locate(crop).read()


@both_stores
def test_requests_over_http_fetch_about_what_is_used(tmp_path, store):
    write(tmp_path, rows := documents([600] * 2000), TOKENS, store, per_part=1000)
    with servers.serving(servers.folder_answer(tmp_path)) as server:
        snapshot = Snapshot(server.url)
        scattered = np.random.default_rng(0).permutation(2000)[:100]
        for records, most_requests in [(scattered, 100), (np.delete(np.arange(900, 1100), [30, 31, 150]), 2)]:
            server.requests.clear()
            found = snapshot.read(["text"], records)["text"].values
            np.testing.assert_array_equal(found, np.concatenate([rows[record]["text"] for record in records]))
            spans = [each.headers["Range"][6:].split("-") for each in server.requests if "/parts/" in each.path]
            assert len(spans) <= most_requests and sum(int(b) - int(a) for a, b in spans) < 1.2 * found.nbytes
        for file in [*tmp_path.glob("parts/*.array_record"), *tmp_path.glob("parts/*/c/0/0")]:
            file.write_bytes(bytes(file.stat().st_size))
        with pytest.raises(jaxdata.DataError, match=f"{server.url}/parts/.* is damaged"):
            jaxdata.open(server.url)[0]


@pytest.mark.parametrize("size", [50, 20_000])
def test_a_read_names_all_its_damaged_records_and_fills_in_the_others(tmp_path, size):
    write(tmp_path, rows := documents([size] * 9), TOKENS)
    (file,) = tmp_path.glob("parts/*.array_record")
    data = bytearray(file.read_bytes())
    for record in (2, 7):
        data[data.index(rows[record]["text"][-2:].tobytes())] ^= 1
    file.write_bytes(data)
    read = Snapshot(tmp_path).locate([FieldRanges("text", np.array([7, 8, 2]))])
    with pytest.raises(DamagedRecordsError, match=str(file)) as error:
        read.read_into(buffer := np.zeros(read.size, np.uint8))
    assert error.value.records.tolist() == damaged_records(Snapshot(tmp_path), 0) == [2, 7]
    assert buffer[read.starts[0][1] :][: 4 * size].tobytes() == rows[8]["text"].tobytes()
