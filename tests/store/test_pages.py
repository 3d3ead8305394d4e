"""The index of format 3, with pages, volumes, blocks and buckets so small that every dataset crosses many."""

import itertools
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import jaxdata
from jaxdata.fields.ragged import hash_text
from jaxdata.store.format import pages
from jaxdata.store.format.manifest import read_manifest, write_manifest
from jaxdata.store.index import cache, lookup, memory
from jaxdata.store.index.columns import PagedColumn
from jaxdata.store.io.location import Location
from jaxdata.store.reading.snapshot import Snapshot
from jaxdata.store.writing import index_builder, lookups, publish
from jaxdata.store.writing.lineage import files_in_use
from tests import s3, servers
from tests.fixtures import derive, write

FIELDS = {
    "text": {"kind": "tokens"},
    "score": {"kind": "number"},
    "mood": {"kind": "category", "classes": ["a", "b"]},
}
RELEASED = Path(__file__).parents[1] / "released"


@pytest.fixture
def tiny(monkeypatch):
    monkeypatch.setenv("JAXDATA_PAGE_SIZE", "5")
    monkeypatch.setattr(pages, "VOLUME_SIZE", 20)
    monkeypatch.setattr(lookup, "BLOCK_ROWS", 3)
    monkeypatch.setattr(lookups, "BUCKET_ROWS", 24)
    monkeypatch.setattr(index_builder, "_SHARDS_PER_LIST", 3)
    monkeypatch.setattr(memory, "GENERATION_BYTES", 500)
    monkeypatch.setattr(os, "fsync", lambda _: None)


def as_in_workers(function, tasks):
    return [pickle.loads(pickle.dumps(function(pickle.loads(pickle.dumps(task))))) for task in tasks]


def random_rows(rng, count, crossing=False):
    rows = []
    for i in range(count):
        group = int(rng.integers(9))
        split = ["train", "val", "a"][rng.integers(3) if crossing else group % 3] if i > 20 else "train"
        rows.append(
            {
                "id": f"é{i}",
                "group": f"g{group if crossing or i > 20 else group * 3}" if group else None,
                "split": None if i and rng.random() < 0.1 else split,
                "text": rng.integers(0, 99, 20_000 if rng.random() < 0.05 else rng.integers(0, 4 + 9 * i)),
                "score": i / 4 if i < 50 else i / 3,
                "mood": "ab"[i % 2],
            }
        )
    return rows


def check_against_rows(snapshot, rows):
    """Everything that an index answers, against plain loops over the rows."""
    size, everything, splits = snapshot.page_size, np.arange(len(rows)), list(snapshot.manifest.splits)
    all_pages = np.arange(snapshot.page_count)
    assert snapshot.ids(everything[::-1]) == [row["id"] for row in rows[::-1]]
    hashes = np.array([hash_text(row["id"]) for row in rows], np.uint64)
    assert snapshot.id_hashes(everything).tolist() == hashes.tolist()
    assert snapshot.find(np.append(hashes, hashes[:3] + np.uint64(1))).tolist() == [*everything, -1, -1, -1]
    assert np.concatenate(list(snapshot.records_by_id_hash())).tolist() == np.argsort(hashes).tolist()
    for split in splits:
        members = [i for i, row in enumerate(rows) if row["split"] == split]
        assert snapshot.records_in(all_pages, split).tolist() == members
        assert snapshot.page_counts(split).tolist() == [sum(i // size == p for i in members) for p in all_pages]
        assert snapshot.manifest.splits[split].lengths == {"text": sum(len(rows[i]["text"]) for i in members)}
        assert snapshot.index.group_counts()[splits.index(split)] == len({rows[i]["group"] for i in members} - {None})
        assert [each["id"] for each in jaxdata.Dataset(snapshot, split)] == [rows[i]["id"] for i in members]
    lengths = [[len(row["text"]) for row in rows[p * size : (p + 1) * size]] for p in all_pages]
    np.testing.assert_equal(
        snapshot.page_bounds("text", "length", all_pages), [[*map(min, lengths)], [*map(max, lengths)]]
    )
    np.testing.assert_equal(
        snapshot.read(["text"], everything)["text"].values, np.concatenate([row["text"] for row in rows])
    )
    assert snapshot.column("score", "value")[everything].tolist() == [row["score"] for row in rows]

    firsts, pages_of = {}, {}
    for i, row in enumerate(rows):
        if row["group"] and row["split"]:
            firsts.setdefault((hash_text(row["group"]), splits.index(row["split"]), i // size), i)
            pages_of.setdefault(hash_text(row["group"]), {})[i // size] = None
    expected = sorted((group, record, split) for (group, split, _), record in firsts.items())
    assert list(zip(*snapshot.groups(), strict=True)) == expected
    assert list(zip(*snapshot.find_groups([expected[0][0], 5]), strict=True)) == [
        e for e in expected if e[0] == expected[0][0]
    ]
    links = [
        (a, group, b)
        for group, held in pages_of.items()
        for pair in itertools.pairwise(held)
        for a, b in (pair, pair[::-1])
    ]
    assert sorted(zip(*snapshot.group_links(all_pages[1::2]), strict=True)) == sorted(
        each for each in links if each[0] % 2
    )


@pytest.mark.parametrize("seed", range(6))
def test_any_appends_and_a_removal_give_the_index_of_one_conversion(tmp_path, tiny, seed):
    rng, store, crossing = np.random.default_rng(seed), ["array_record", "tensorstore"][seed == 2], seed % 2 == 1
    rows, path = random_rows(rng, 80, crossing), tmp_path / "appended"
    cuts = sorted({0, 40, *rng.integers(1, 80, 4).tolist(), 80})
    for first, end in itertools.pairwise(cuts):
        write(
            path,
            rows[first:end],
            FIELDS,
            store,
            rng.integers(3, 30),
            bool(first),
            groups_cross_splits=crossing,
            run=as_in_workers,
        )
    fresh = Snapshot(write(tmp_path / "fresh", rows, FIELDS, store, 33, groups_cross_splits=crossing))
    for snapshot in (fresh, Snapshot(path)):
        check_against_rows(snapshot, rows)
        assert (snapshot.fingerprint, snapshot.float_type("score")) == (fresh.fingerprint, np.float64)
    earlier = Snapshot(path, Snapshot(path).manifest.history[cuts.index(40) - 1])
    check_against_rows(earlier, rows[:40])
    assert earlier.float_type("score") == np.float16
    assert not list(path.glob("scratch/*.rows"))

    kept = rows[:23] + rows[24:]
    check_against_rows(Snapshot(derive(path, tmp_path / "derived", kept, FIELDS)), kept)
    shutil.rmtree(path)
    ancestor = Snapshot(tmp_path / "derived", fresh.fingerprint)
    assert ancestor.ids([23]) == ["é23"] and ancestor.groups().hash.tolist() == fresh.groups().hash.tolist()


def test_an_index_of_several_volumes_is_built_and_read_in_a_bucket(tiny, monkeypatch):
    rows, url = random_rows(np.random.default_rng(0), 50), "s3://bucket/data"
    with s3.server() as environment:
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(memory, "GENERATION_BYTES", 1 << 30)
        write(url, rows[:25], FIELDS)
        check_against_rows(Snapshot(write(url, rows[25:], FIELDS, append=True)), rows)
        assert not Location(url).sizes_below("scratch")


def test_a_scratch_file_that_changes_is_noticed(tmp_path, tiny):
    def with_a_flipped_bit(function, tasks):
        for file in list(tmp_path.glob("scratch/*.rows"))[:1]:
            file.write_bytes(bytes([file.read_bytes()[0] ^ 1]) + file.read_bytes()[1:])
        return list(map(function, tasks))

    rows = [row | {"group": None} for row in random_rows(np.random.default_rng(0), 50)]
    with pytest.raises(jaxdata.DataError, match="changed while the index was built"):
        write(tmp_path, rows, FIELDS, run=with_a_flipped_bit)


def test_the_fingerprint_covers_every_volume_and_not_the_size_of_a_page(tmp_path, tiny, monkeypatch):
    rows = random_rows(np.random.default_rng(0), 45)
    changed = [[*rows[:at], rows[at] | {"score": 0.125}, *rows[at + 1 :]] for at in (3, 30, 44)]
    found = [Snapshot(write(tmp_path / str(i), each, FIELDS)).fingerprint for i, each in enumerate([rows, *changed])]
    monkeypatch.setenv("JAXDATA_PAGE_SIZE", "4")
    assert len(set(found)) == 4 and Snapshot(write(tmp_path / "other", rows, FIELDS)).fingerprint == found[0]


def test_an_append_refuses_an_id_or_a_group_that_an_earlier_volume_has(tmp_path, tiny):
    rows = random_rows(np.random.default_rng(0), 70)
    write(tmp_path, rows, FIELDS)
    with pytest.raises(jaxdata.DataError, match="'é2' appears in rows from 0 and again"):
        write(tmp_path, [rows[2]], FIELDS, append=True)
    with pytest.raises(jaxdata.DataError, match=r"'g3' is in split 'train'.*in split 'test' \(example 'new'"):
        write(tmp_path, [rows[2] | {"id": "new", "group": "g3", "split": "test"}], FIELDS, append=True)


def test_an_append_and_a_read_cost_the_same_however_large_the_dataset_is(tmp_path, tiny, monkeypatch):
    monkeypatch.setattr(memory, "GENERATION_BYTES", 1 << 30)
    costs = []
    for count in (47, 407):
        rows = [{"id": f"{i:03}", "text": [i % 5 + 1] * (i % 5 + 1), "score": 1, "mood": "a"} for i in range(count + 2)]
        path = Path(write(tmp_path / str(count), rows[:count], FIELDS, per_part=count))
        before = set(path.glob("index/*"))
        write(path, rows[count:], FIELDS, append=True)
        with servers.serving(servers.folder_answer(path)) as server:
            assert Snapshot(server.url).read(["text"], np.array([31, 33]))["text"].lengths.tolist() == [2, 4]
        costs.append((len(set(path.glob("index/*")) - before), len(server.requests)))
    # The reader asks for the manifest, one volume, the page's lengths, its positions, and the two near records.
    assert costs[0] == costs[1] and costs[0][1] == 5


def test_a_column_holds_what_is_in_use_and_little_else(monkeypatch):
    monkeypatch.setattr(memory, "GENERATION_BYTES", 8 * 10 * 20)
    loaded = []

    def load(numbers):
        loaded.extend(numbers)
        return [np.arange(10 * page, min(10 * page + 10, 9995)) * 3 for page in numbers]

    column = PagedColumn(9995, 10, np.int64, load)
    for page in range(1, 1000):
        records = np.array([10 * page + 4, 2])
        assert column[records].tolist() == (3 * records).tolist() and column._slots <= 42
    assert loaded.count(0) == 1 and column[-1] == 3 * 9994
    with pytest.raises(IndexError):
        column[9995]

    def gathers(seed):
        draws = np.random.default_rng(seed).integers(0, 9995, (300, 6))
        return all((column[records] == 3 * records).all() for records in draws)

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(gathers, range(4)))
    np.testing.assert_equal(np.asarray(column), 3 * np.arange(9995))


@pytest.mark.parametrize("archive", ["format-1", "format-2"])
def test_an_earlier_format_answers_as_its_upgrade_does(tmp_path, monkeypatch, archive):
    monkeypatch.setenv("JAXDATA_PAGE_SIZE", "16")
    shutil.unpack_archive(RELEASED / f"{archive}.tar.xz", tmp_path, filter="data")
    for name in ("a", "b"):
        old, location = Snapshot(tmp_path / name), Location(tmp_path / name)
        write_manifest(location, publish.upgraded(location, read_manifest(location)))
        new, all_pages = Snapshot(tmp_path / name), np.arange(old.page_count)
        assert (new.manifest.format_version, new.fingerprint) == (3, old.fingerprint)
        assert new.manifest.shards == old.manifest.shards and new.manifest.history == old.manifest.history
        stored = set(location.sizes_below("index"))
        assert stored <= files_in_use(location, new.manifest), "a running job still has its index"
        questions = [
            lambda each: list(jaxdata.Dataset(each)),
            lambda each: (each.groups(), each.group_links(all_pages), each.index.group_counts()),  # noqa: B023
            lambda each: (each.page_counts("train"), each.page_bounds("codes", "length", all_pages)),  # noqa: B023
            lambda each: each.find(each.id_hashes(np.arange(9))),
        ]
        for ask in questions:
            np.testing.assert_equal(ask(new), ask(old))


def test_the_cache_rebuilds_a_changed_file_and_keeps_to_its_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "LARGE_BYTES", 1)
    monkeypatch.setenv("JAXDATA_CACHE", str(tmp_path))
    monkeypatch.setenv("JAXDATA_CACHE_LIMIT", "2.5kB")
    built = []

    def kept(number):
        return cache.kept(f"../{number}", 1000, np.uint8, lambda: built.append(number) or [np.full(1000, number)])

    assert [kept(number)[0] for number in (1, 2, 1, 3, 1, 2)] == [1, 2, 1, 3, 1, 2]
    files = list(tmp_path.glob("*.bin"))
    assert built == [1, 2, 3, 2] and len(files) == 2
    for file in files:
        with file.open("r+b") as opened:
            opened.write(b"\x09")
    assert kept(1)[0] == 1 and built[-1] == 1
