import gzip

import numpy as np
import pytest

import converters
import jaxdata
from jaxdata import DataError
from tests.converters.audio.sounds import LOUDNESS, audio_file
from tests.converters.corpora.producers import convert, shar, text_of
from tests.converters.sources import column, write

CODES = [np.random.default_rng(i).integers(0, 1024, (4, 4 + i)).astype(np.int16) for i in range(5)]
FIELDS = {"codes": {"kind": "codes", "codebook_size": 1024}, "text": {"kind": "text", "tokenizer": "bytes"}}


def cut(i):
    """As Lhotse 1.33 writes it."""
    stored = {"storage_type": "shar", "storage_path": "", "storage_key": "", "shape": list(CODES[i].shape)}
    supervisions = [
        {"id": f"s{i}", "start": start, "duration": 0.5, "text": text, "speaker": f"speaker {i % 2}", "language": "en"}
        for start, text in [(0.5, str(i)), (0, "cut")]
    ]
    return {
        "id": f"v1.{i}",
        "start": 0,
        "duration": 1.0,
        "supervisions": supervisions,
        "recording": {"id": f"r{i}", "sources": [{"type": "shar", "channels": [0], "source": ""}]},
        "custom": {"codes": {"array": stored, "temporal_dim": 1, "frame_shift": 0.02, "start": 0}, "snr": i / 2},
        "type": "MonoCut",
    }


CUTS = [cut(i) for i in range(5)]


@pytest.mark.parametrize(("source", "keys"), [("", {}), ("cuts.*.jsonl.gz", {}), ("*", {}), ("", {"format": "tar"})])
def test_cuts_are_joined_with_their_fields(tmp_path, source, keys):
    shar(tmp_path / "shar", CUTS, {"codes": CODES})
    _, examples, _ = convert(tmp_path / "shar" / source, tmp_path / "out", fields=FIELDS, **keys)
    assert list(examples) == [each["id"] for each in CUTS]
    for i, example in enumerate(examples.values()):
        np.testing.assert_array_equal(example["codes"], CODES[i].T)
        assert text_of(example["text"]) == f"cut {i}"
    groups = jaxdata.open(tmp_path / "out").snapshot.group_hashes(np.arange(5))
    assert sorted(np.unique(groups, return_counts=True)[1]) == [2, 3]


@pytest.mark.parametrize("fields", [{}, {"codes": {"kind": "codes", "codebook_size": 1024, "axes": "codebooks_first"}}])
def test_the_cuts_tell_the_time_axis_where_shapes_cannot(tmp_path, fields):
    shar(tmp_path / "shar", CUTS[:1], {"codes": CODES})
    _, examples, _ = convert(tmp_path / "shar", tmp_path / "out", fields=fields)
    np.testing.assert_array_equal(examples["v1.0"]["codes"], CODES[0].T)
    assert jaxdata.open(tmp_path / "out").fields["codes"].frame_rate == 50


def test_audio_and_values_of_every_kind_of_field(tmp_path):
    recordings = [audio_file(np.full(200, i / 10 + 0.01), 8000) for i in range(3)]
    shar(tmp_path / "shar", CUTS[:3], {"codes": CODES, "recording": [*recordings[:2], None]})
    lines = b'{"cut_id": "v1.0", "mos": 4}\n{"cut_id": "v1.1"}\n{"cut_id": "v1.2", "mos": 1}\n'
    (tmp_path / "shar/mos.000000.jsonl.gz").write_bytes(gzip.compress(lines))
    fields = {
        "codes": {"kind": "codes", "from": "recording", "codec": LOUDNESS},
        "mos": {"kind": "number", "optional": True},
        "snr": {"kind": "number"},
        "origin": {"kind": "string", "from": "cut.recording.id"},
    }
    _, examples, rejected = convert(tmp_path / "shar", tmp_path / "out", fields=fields)
    found = [[each["codes"].tolist(), each["mos"], each["snr"], each["origin"]] for each in examples.values()]
    assert found == [[[[0], [0]], 4, 0, "r0"], [[[1], [1]], None, 0.5, "r1"]] and rejected == {"v1.2": "null_value"}


def write_cuts(path, *ids):
    path.write_bytes(gzip.compress("".join(f'{{"id": "{name}"}}\n' for name in ids).encode()))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "codes.000001.tar").unlink(), "shard 000001 has no file for codes"),
        (lambda folder: (folder / "cuts.000001.jsonl.gz").unlink(), "shard 000001 has no file for cuts"),
        (lambda folder: write_cuts(folder / "cuts.000001.jsonl.gz", "v1.4", "v1.3"), "expected cut 'v1.4' .* 'v1.3'"),
        (lambda folder: write_cuts(folder / "cuts.000001.jsonl.gz", "v1.3"), "holds 'v1.4' after the last cut"),
        (lambda folder: write_cuts(folder / "cuts.000001.jsonl.gz", "v1.3", "v1.4", "x"), "found nothing more"),
        (lambda folder: (path := folder / "codes.000001.tar").write_bytes(path.read_bytes()[:2048]), "codes.000001"),
    ],
)
def test_shards_out_of_step_stop_the_conversion(tmp_path, damage, message):
    shar(tmp_path / "shar", CUTS, {"codes": CODES})
    damage(tmp_path / "shar")
    with pytest.raises(DataError, match=message):
        convert(tmp_path / "shar", tmp_path / "out", fields=FIELDS)


def test_a_supervision_that_reaches_past_its_cut_is_rejected(tmp_path):
    said = {"id": "said", "duration": 2.0, "text": "first half second half"}
    starts = {"left": 1.0, "right": -1.0, "whole": 0.0}
    cuts = [{"id": name, "duration": 2.0, "supervisions": [said | {"start": start}]} for name, start in starts.items()]
    source = write(tmp_path / "shar/cuts.000000.jsonl", cuts).parent
    report = converters.convert({"source": source, "output": tmp_path / "out", "max_rejected": 1})
    assert column(report, "id") == ["whole"] and report.reasons == {"supervision_past_cut": 2}


def test_folders_of_shards_keep_their_splits(tmp_path):
    for split in ("train", "dev"):
        cut = {"id": split, "supervisions": [{"text": "hello", "speaker": "ann"}]}
        write(tmp_path / f"shar/{split}/cuts.000000.jsonl", [cut])
    assert converters.convert({"source": tmp_path / "shar", "output": tmp_path / "out"}).splits == {
        "train": 1,
        "dev": 1,
    }
