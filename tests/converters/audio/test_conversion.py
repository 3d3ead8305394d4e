import hashlib
import io
import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.signal
import soundfile
import xxhash

import jaxdata
from jaxdata.audio import stored
from jaxdata.store.format.records import FieldRanges
from jaxdata.store.reading.samples import locate_samples
from tests.converters.audio.sounds import LOUDNESS, Loudness, audio_file, sound
from tests.converters.corpora.producers import convert, write_tar

CODES = {"kind": "codes", "from": "audio", "codec": LOUDNESS}


def write_clips(path, numbers):
    """Clip i has i % 5 + 1 frames, and its reference is in its own split."""
    rows = [
        {
            "id": f"../clip/{i}",
            "ref_id": f"../clip/{i + 3 if i + 3 in numbers else i - 3}",
            "split": ("train", "val", "test")[i % 3],
            "audio": {"bytes": audio_file(samples(i), 8000, subtype="FLOAT"), "path": f"../{i}.wav"},
        }
        for i in numbers
    ]
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=4)


def samples(i):
    return sound(100 * (i % 5 + 1), seed=i)


def test_codes_and_latents_come_from_one_pass(tmp_path):
    write_clips(tmp_path / "a.parquet", range(6))
    Loudness.calls = 0
    fields = {"codes": CODES, "latents": CODES | {"kind": "latents"}}
    _, examples, _ = convert(tmp_path / "a.parquet", tmp_path / "out", fields=fields)
    assert Loudness.calls == len(examples) == 6
    for i, example in enumerate(examples.values()):
        frames = samples(i).reshape(-1, 100)
        assert example["codes"][:, 0].tolist() == [int(10 * abs(frame).max()) for frame in frames]
        np.testing.assert_array_equal(example["latents"][:, 0], frames.mean(1))
    field = jaxdata.open(tmp_path / "out").fields["codes"]
    assert (field.codec, field.frame_rate, field.size) == ("loudness", 80, 11)


def test_bad_clips_in_a_tar_are_rejected_by_name(tmp_path):
    clips = {"good": sound(4000), "large": sound(90000)}
    members = {f"{name}.mp3": audio_file(clip, 16000, "MP3") for name, clip in clips.items()} | {"junk.mp3": b"?" * 99}
    write_tar(tmp_path / "a.tar", members)
    codes = CODES | {"from": "mp3", "codec_options": {"max_clip_bytes": 10000}}
    _, examples, rejected = convert(tmp_path / "a.tar", tmp_path / "out", id="__key__", fields={"codes": codes})
    assert len(examples["good"]["codes"]) == 20 and rejected == {"large": "audio_too_large", "junk": "bad_audio"}


def assert_listening(output, numbers, count):
    index = json.loads((output / "listening/index.json").read_text())
    for place, split in [(1, "val"), (2, "test")]:
        ids = sorted(
            (f"../clip/{i}" for i in numbers if i % 3 == place), key=lambda i: xxhash.xxh3_64(i.encode()).digest()
        )
        assert [each["id"] for each in index["examples"] if each["split"] == split] == ids[:count]
    assert set(index["clips"]) == {each[key] for each in index["examples"] for key in ("id", "reference")}
    for name, clips in index["clips"].items():
        path = output / clips["audio"]["file"]
        found, rate = soundfile.read(path, dtype="float32")
        np.testing.assert_array_equal(found, samples(int(name.rpartition("/")[2])))
        assert rate == 8000 and hashlib.sha256(path.read_bytes()).hexdigest() == clips["audio"]["sha256"]
    assert len(list((output / "listening").iterdir())) == len(index["clips"]) + 1


def test_listening_clips_follow_the_dataset(tmp_path):
    output = tmp_path / "out"
    keys = {"id": "id", "split": "split", "fields": {"codes": CODES, "ref_id": {"kind": "string"}}}
    write_clips(tmp_path / "a.parquet", range(18))
    write_clips(tmp_path / "b.parquet", range(18, 36))
    convert(tmp_path / "a.parquet", output, listening=3, **keys)
    assert_listening(output, range(18), 3)
    assert convert(tmp_path / "a.parquet", output, listening=2, **keys)[0].status == "unchanged"
    assert_listening(output, range(18), 2)
    convert(tmp_path / "b.parquet", output, listening=2, append=True, **keys)
    assert_listening(output, range(36), 2)
    convert(tmp_path / "b.parquet", output, overwrite=True, **keys)
    assert not (output / "listening").exists()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.parquet", "b.parquet", "out"]


def test_listening_needs_audio(tmp_path):
    with pytest.raises(jaxdata.ConfigError, match="needs a field with a `codec`"):
        convert(tmp_path, tmp_path / "out", listening=2)


def write_recordings(folder):
    """A minute of FLAC, a short stereo WAV at another rate, an MP3, and a row without audio."""
    files = {
        "long": audio_file(np.tile(sound(16000), 60) * np.linspace(0.1, 1, 960_000), 16000, "FLAC"),
        "stereo": audio_file(np.stack([sound(9000, 1), sound(9000, 2)], axis=1), 22050),
        "lossy": audio_file(sound(90_000), 44100, "MP3"),
    }
    pq.write_table(pa.table({"id": [*files, "none"], "audio": [*files.values(), None]}), folder / "a.parquet")
    decoded = {name: soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True) for name, data in files.items()}
    return {name: scipy.signal.resample_poly(each.mean(axis=1), 16000, rate) for name, (each, rate) in decoded.items()}


def test_stored_audio_takes_the_first_clips_rate_and_a_crop_reads_its_stretch(tmp_path, monkeypatch):
    expected = write_recordings(tmp_path)
    convert(tmp_path / "a.parquet", tmp_path / "out", id="id", fields={"audio": {"kind": "audio", "optional": True}})
    snapshot = jaxdata.open(tmp_path / "out").snapshot
    assert snapshot.fields["audio"].sample_rate == 16000
    assert snapshot.column("audio", "samples")[:].tolist() == [*map(len, expected.values()), 0]
    sizes, locate = [], snapshot.locate
    monkeypatch.setattr(snapshot, "locate", lambda wanted: sizes.append(locate(wanted).size) or locate(wanted))
    monkeypatch.setattr(stored, "HEAD_BYTES", 100)  # as if the recording were hours long
    crops = [(0, 700_001, 8000), (1, 0, 6531), (3, 0, 0), (2, 20_000, 999), (0, 959_999, 1)]
    records, first, count = np.array(crops).T
    output = locate_samples(snapshot, FieldRanges("audio", records, first, count)).read().view(np.float32)
    wholes = [*expected.values(), np.zeros(0)]
    slices = [wholes[record][start : start + length] for record, start, length in crops]
    np.testing.assert_allclose(output, np.concatenate(slices), atol=2e-6)  # the oracle has another MP3 decoder
    assert sum(sizes) < snapshot.column("audio")[0] / 8


def test_both_channels_stand_side_by_side(tmp_path):
    both = np.stack([sound(800, 1), 0.3 * sound(800, 2)], axis=1)
    pq.write_table(pa.table({"audio": [audio_file(both, 8000, subtype="FLOAT")]}), tmp_path / "a.parquet")
    fields = {name: CODES | {"channel": channel} for name, channel in (("both", [0, 1]), ("left", 0), ("right", 1))}
    _, examples, _ = convert(tmp_path / "a.parquet", tmp_path / "out", fields=fields)
    [example] = examples.values()
    np.testing.assert_array_equal(example["both"], (10 * abs(both).reshape(8, 100, 2).max(axis=1)).astype(int))
    np.testing.assert_array_equal(example["both"], np.hstack([example["left"], example["right"]]))


def test_a_conversion_without_audio_does_not_wait_for_its_decoders():
    code = "import sys, converters.jobs.job; assert not {'av', 'numba', 'torch'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
