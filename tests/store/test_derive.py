import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import converters
import jaxdata
from jaxdata.fields.ragged import hash_text
from jaxdata.store.format.records import FieldRanges
from jaxdata.store.io.location import Location
from jaxdata.store.reading.snapshot import Snapshot
from jaxdata.store.writing.lineage import files_in_use
from jaxdata.store.writing.publish import build_snapshot
from tests.fixtures import SPEECH, clips, derive, fields_of, write

KINDS = {
    "text": {"kind": "tokens", "size": 1000},
    "codes": {"kind": "codes", "width": 3, "size": 1000},
    "other": {"kind": "codes", "width": 1, "size": 1000, "optional": True},
    "latents": {"kind": "latents", "width": 2, "dtype": "float16"},
    "note": {"kind": "string", "optional": True},
    "score": {"kind": "number", "optional": True},
    "mood": {"kind": "category", "optional": True, "classes": ("a", "b")},
}


def draw(rng, name):
    if KINDS[name].get("optional") and rng.random() < 0.3:
        return None
    return {
        "text": lambda: rng.integers(0, 1000, rng.integers(0, 5)),
        "codes": lambda: rng.integers(0, 1000, (12_000 if rng.random() < 0.1 else rng.integers(5, 9), 3)),
        "other": lambda: rng.integers(0, 1000, (rng.integers(0, 9), 1)),
        "latents": lambda: rng.normal(size=(rng.integers(1, 4), 2)).astype(np.float16),
        "note": lambda: "é" * int(rng.integers(0, 4)),
        "score": lambda: float(rng.integers(0, 9)) / 4,
        "mood": lambda: "ab"[rng.integers(2)],
    }[name]()


def label(rng, rows):
    splits = [str(each) for each in rng.choice(["train", "val", "test"], 4)]
    for row in rows:
        group = int(rng.integers(4))
        row |= {"group": f"g{group}" if group else None, "split": None if rng.random() < 0.1 else splits[group]}
    rows[0] |= {"group": None, "split": "train"}


@pytest.mark.parametrize("seed", range(6))
def test_any_chain_of_derivations_and_appends_equals_a_fresh_conversion(tmp_path, seed):
    rng, store = np.random.default_rng(seed), ["array_record", "tensorstore"][seed % 3 == 2]
    names = [str(name) for name in rng.permutation(list(KINDS))[:4]]
    rows = [{"id": f"clip-{i}"} | {name: draw(rng, name) for name in KINDS} for i in range(12)]
    rows[0]["score"] = 0.5
    label(rng, rows)
    path, earlier = write(tmp_path / "0", rows, {name: KINDS[name] for name in names}, store, per_part=4), set()
    for turn in range(1, 4):
        before = Snapshot(path)
        names = [name for name in names if rng.random() > 0.15]
        changed = [str(name) for name in rng.permutation(list(KINDS))[: rng.integers(0, 3)]]
        names = list(dict.fromkeys([*names, *changed]))
        fields = {name: KINDS[name] for name in names}
        rows = [row | {name: draw(rng, name) for name in changed} for row in rows]
        rows[0]["score"] = 0.5
        if rng.random() < 0.4:
            rows = [rows[0], *(row for row in rows[1:] if rng.random() > 0.15)]
        if rng.random() < 0.4:
            label(rng, rows)
        derived = derive(path, tmp_path / str(turn), rows, fields, changed)
        shutil.rmtree(path)
        path = derived
        earlier |= {before.fingerprint, *before.manifest.history}
        if rng.random() < 0.4:
            rows = [*rows, rows[0] | {"id": f"appended-{turn}"}]
            write(path, rows[-1:], fields, store, append=True)

        ours, fresh = Snapshot(path), Snapshot(write(tmp_path / f"fresh-{turn}", rows, fields, store))
        assert ours.fingerprint == fresh.fingerprint and ours.manifest.splits == fresh.manifest.splits
        np.testing.assert_equal(list(jaxdata.Dataset(ours)), list(jaxdata.Dataset(fresh)))
        groups = [hash_text(row["group"]) if row["group"] else 0 for row in rows]
        assert ours.group_hashes(np.arange(len(rows))).tolist() == groups
        for name, moments in fresh.manifest.moments.items():
            np.testing.assert_allclose(ours.manifest.moments[name].mean, moments.mean, atol=1e-12)
        assert earlier <= {*ours.manifest.ancestors, *ours.manifest.history, ours.fingerprint}
    assert converters.verify(path, deep=True).ok


def new_files(path):
    return {file.name.partition(".")[2] for file in Path(path, "parts").iterdir() if file.stat().st_nlink == 1}


def test_files_that_do_not_change_are_shared(tmp_path):
    rows = clips(30)
    source = write(tmp_path / "source", rows, per_part=10)
    scored = [row | {"score": i / 7} for i, row in enumerate(rows)]
    path = derive(source, tmp_path / "scored", scored, SPEECH | {"score": {"kind": "number"}}, ["score"])
    keys = files_in_use(Location(path), Snapshot(path).manifest)
    fresh = [key for key in keys if key.startswith("index/") and Path(path, key).stat().st_nlink == 1]
    assert sorted(key.split(".")[1] for key in fresh) == ["pages", "volume"]
    assert all(Path(path, key).stat().st_nlink > 1 for key in keys if key.startswith("parts/"))

    retokenised = derive(source, tmp_path / "text", [row | {"text": [1, 2]} for row in rows], changed=["text"])
    assert new_files(retokenised) == {"arrow", "1.array_record"}
    fewer = Snapshot(derive(source, tmp_path / "fewer", rows[:12] + rows[13:])).manifest.shards
    assert [new == old for new, old in zip(fewer, Snapshot(source).manifest.shards, strict=True)] == [True, False, True]


def test_numbers_and_categories_can_be_given_for_all_records_at_once(tmp_path):
    rows = [row | {"score": [None, 0.5, 2][i % 3], "mood": "ab"[i % 2]} for i, row in enumerate(clips(9))]
    specs = SPEECH | {"score": KINDS["score"], "mood": {"kind": "category"}}
    parent, location = Snapshot(write(tmp_path / "source", rows, per_part=4)), Location(tmp_path / "derived")
    shards = [shard.model_copy(update={"inherits": number}) for number, shard in enumerate(parent.manifest.shards)]
    values = {name: pa.array([row[name] for row in rows]) for name in ("score", "mood")}
    manifest = build_snapshot(location, "array_record", fields_of(specs), shards, {}, parent=parent, values=values)
    assert manifest.fingerprint == Snapshot(write(tmp_path / "fresh", rows, specs)).fingerprint


def test_a_dropped_field_leaves_no_byte_behind(tmp_path):
    secret = np.frombuffer(b"secret words", np.int32)
    rows = [row | {"text": secret, "mood": "unspeakable"} for row in clips(5)]
    source = write(tmp_path / "source", rows, SPEECH | {"mood": {"kind": "category"}})
    path = derive(source, tmp_path / "derived", rows, {"codes": SPEECH["codes"]})
    stored = b"".join(file.read_bytes() for file in Path(path, "parts").iterdir())
    stored += str([pa.ipc.open_file(file).read_all().to_pylist() for file in Path(path).glob("parts/*.arrow")]).encode()
    assert b"secret" not in stored and b"unspeakable" not in stored


def test_an_ancestor_can_be_planned_with_once_it_is_deleted(tmp_path):
    rows = clips(40)
    source = write(tmp_path / "source", rows[:30], per_part=10)
    first = Snapshot(source).fingerprint
    second = Snapshot(write(source, rows[30:], append=True)).fingerprint
    path = derive(source, tmp_path / "derived", rows[5:])
    shutil.rmtree(source)

    derived, old = Snapshot(path), Snapshot(path, first)
    assert derived.manifest.ancestors == (first, second) and Snapshot(path, second).manifest.history == (first,)
    assert old.column("codes")[:].tolist() == [len(row["codes"]) for row in rows[:30]]
    assert old.ids(np.array([2])) == ["clip-2"]
    assert derived.find(old.id_hashes(np.arange(7))).tolist() == [-1] * 5 + [0, 1]
    with pytest.raises(jaxdata.DataError, match=f"examples of the earlier dataset {first} are gone"):
        old.locate([FieldRanges("text", np.array([0]))])


def test_a_group_in_two_splits_is_a_group_in_each_where_that_is_allowed(tmp_path):
    rows = [row | {"split": ["train", "val"][i % 2]} for i, row in enumerate(clips(8, speakers=1))]
    snapshot = Snapshot(write(tmp_path, rows, groups_cross_splits=True))
    assert snapshot.groups().split.tolist() == [0, 1] and snapshot.index.group_counts() == [1, 1]


def test_dropping_a_field_also_removes_its_earlier_version(tmp_path):
    rows = [row | {"text": np.frombuffer(b"secret words", np.int32)} for row in clips(5, frames=(30, 40))]
    redacted = derive(write(tmp_path / "source", rows), tmp_path / "redacted", clips(5), changed=["text"])
    dropped = derive(redacted, tmp_path / "dropped", rows, {"codes": SPEECH["codes"]})
    found = [
        any(b"secret" in file.read_bytes() for file in Path(each, "parts").iterdir()) for each in (redacted, dropped)
    ]
    assert found == [True, False]
