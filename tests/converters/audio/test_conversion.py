import hashlib
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import xxhash

import jaxdata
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
