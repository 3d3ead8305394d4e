import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxdata
from jaxdata.store.format.records import FieldRanges
from jaxdata.store.reading.snapshot import Snapshot
from tests.fixtures import clips, write

both_stores = pytest.mark.parametrize("store", ["array_record", "tensorstore"])

EVERY_KIND = {
    "text": {"kind": "tokens", "size": 1000},
    "codes": {"kind": "codes", "width": 3, "size": 100_000, "optional": True},
    "latents": {"kind": "latents", "width": 5, "dtype": "float16"},
    "note": {"kind": "string", "optional": True},
    "voice": {"kind": "vector", "width": 2, "optional": True},
    "score": {"kind": "number", "optional": True},
    "count": {"kind": "number"},
    "rate": {"kind": "category", "optional": True},
}


def every_kind(count):
    rng = np.random.default_rng(0)
    return [
        {
            "id": f"é{i}",
            "split": ["train", "val"][i % 2],
            "text": rng.integers(0, 1000, [0, 3, 40_000, 98_304][i % 4]),
            "codes": None if i % 3 == 0 else rng.integers(0, 100_000, (i, 3)),
            "latents": rng.normal(size=(i + 1, 5)).astype(np.float16),
            "note": [None, "", "naïve"][i % 3],
            "voice": None if i % 5 == 0 else np.float32([i, 0.5]),
            "score": None if i < 4 else i / 4,
            "count": 2**60 + i,
            "rate": [10, 9, None][i % 3],
        }
        for i in range(count)
    ]


@both_stores
def test_every_kind_reads_back(tmp_path, store):
    rows = every_kind(14)
    dataset = jaxdata.open(write(tmp_path, rows, EVERY_KIND, store, per_part=4))
    assert dataset.fields["rate"].classes == ("9", "10")
    for row, example in zip(rows, pickle.loads(pickle.dumps(dataset)), strict=True):
        expected = row | {"rate": {9: 0, 10: 1, None: 2}[row["rate"]]}
        del expected["split"]
        np.testing.assert_equal(example, expected)
    assert [example["id"] for example in jaxdata.open(tmp_path, "val")] == [row["id"] for row in rows[1::2]]
    assert len(jaxdata.open(tmp_path / "parts" / "..")) == 14
    assert dataset.by_id("é5")["count"] == 2**60 + 5


@both_stores
def test_any_byte_range_reads_back(tmp_path, store):
    rng = np.random.default_rng(1)
    sizes = [0, 1, 9000, 16384, 32768, 16385, 70_000, 0, 5, 4096, 0]
    rows = [{"id": str(i), "text": rng.integers(0, 2**31, size)} for i, size in enumerate(sizes)]
    snapshot = Snapshot(write(tmp_path, rows, {"text": {"kind": "tokens"}}, store, per_part=3))
    records = rng.integers(0, len(rows), 300)
    first, end = np.sort(rng.integers(0, np.array(sizes)[records] + 1, (2, 300)), axis=0)
    read = snapshot.locate([FieldRanges("text", records, first, end - first)])
    data = read.read()
    for record, a, b, start in zip(records, first, end, read.starts[0], strict=True):
        assert data[start : start + 4 * (b - a)].tobytes() == rows[record]["text"][a:b].astype("<i4").tobytes()
    assert snapshot.locate([FieldRanges("text", np.array([6]), np.array([30_000]), np.array([9]))]).size == 16 << 10


def test_fingerprint_follows_the_examples_alone(tmp_path):
    rows = clips(30)
    variants = [
        write(tmp_path / "a", rows),
        write(tmp_path / "b", rows, store="tensorstore", per_part=7),
        write(write(tmp_path / "c", rows[:11]), rows[11:], append=True),
    ]
    assert len({jaxdata.open(path).fingerprint for path in variants}) == 1
    changes = [{"id": "x"}, {"group": "x"}, {"text": rows[0]["text"] + 1}, {"group": None, "split": "val"}]
    others = [write(tmp_path / str(i), [rows[0] | change, *rows[1:]]) for i, change in enumerate(changes)]
    others.append(write(tmp_path / "reversed", rows[::-1]))
    assert len({jaxdata.open(path).fingerprint for path in [variants[0], *others]}) == 6


def flip(path):
    data = bytearray(path.read_bytes())
    data[min(len(data) // 3, 1000)] ^= 1
    path.write_bytes(data)


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@both_stores
@pytest.mark.parametrize("damage", [flip, cut, Path.unlink])
def test_damage_to_any_file_that_is_read_names_it(tmp_path, store, damage):
    clean = Path(write(tmp_path / "clean", clips(60), store=store, per_part=30))
    patterns = ["manifest.json", "parts/*.array_record", "parts/*/c/0/0", "index/*"]
    files = [file.relative_to(clean) for pattern in patterns for file in clean.glob(pattern)]
    assert len(files) == 12
    for number, file in enumerate(files):
        copy = shutil.copytree(clean, tmp_path / str(number))
        damage(copy / file)
        with pytest.raises(jaxdata.DataError) as error:
            dataset, records = jaxdata.open(copy), np.arange(60)
            list(dataset), dataset.by_id("clip-3"), dataset.snapshot.groups(), dataset.snapshot.id_hashes(records)
            dataset.snapshot.index["digest"][records], dataset.snapshot.manifest.shards
        assert str(copy.joinpath(*file.parts[:2])) in str(error.value)


def test_repeated_id_and_leaking_group_are_refused(tmp_path):
    rows = clips(10, speakers=2)
    with pytest.raises(jaxdata.DataError, match=r"'clip-2' appears in rows from 0 and again in rows from 10"):
        write(tmp_path, [*rows, rows[2]], per_part=5)
    with pytest.raises(jaxdata.DataError, match=r"'clip-speaker-1' is in split 'train'.*'test'"):
        write(tmp_path, [*rows[:9], rows[9] | {"split": "test"}])
    with pytest.raises(jaxdata.DataError, match="has not finished"):
        jaxdata.open(tmp_path)
