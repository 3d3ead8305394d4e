"""Jobs that encode audio: files named by a list, units shared among workers, and overwrites that encode nothing."""

import gzip
import os
import shutil
import sys
import threading
import types

import numpy as np
import pytest

import converters
import jaxdata
from converters.audio.segments import OpenClip
from converters.formats.shards import Shards
from converters.jobs import processes, tasks
from jaxdata.store.reading.snapshot import Snapshot
from tests.converters.jobs.support import CODEC, HOP, OTHER_CODEC, recording
from tests.converters.sources import column, examples, tar_bytes, train_tokenizer, write

TEXT = {"kind": "text", "tokenizer": "bytes"}


def listed(folder, count=6):
    """A config for a JSONL list beside its WAV files."""
    rows = [{"id": f"c{i}", "text": f"clip {i}", "speaker": f"s{i % 3}", "path": f"wavs/{i}.wav"} for i in range(count)]
    for number in range(count):
        write(folder / f"wavs/{number}.wav", recording(number)[0])
    write(folder / "list.jsonl", rows)
    fields = {"text": TEXT, "codes": {"kind": "codes", "from": "path", "codec": CODEC}}
    return {"source": folder / "list.jsonl", "output": folder.parent / "out", "id": "id", "fields": fields}


def test_a_changed_audio_file_is_noticed_and_only_it_is_encoded_again(tmp_path, encoded):
    config = listed(tmp_path / "in")
    converters.convert(config)
    assert encoded() == 6
    (tmp_path / "in/wavs/1.wav").touch()
    assert converters.convert(config).status == "unchanged"
    config["source"] = shutil.copytree(tmp_path / "in", tmp_path / "copy") / "list.jsonl"
    assert converters.convert(config).status == "unchanged"
    for folder in ("in", "copy"):
        path = tmp_path / folder / "wavs/2.wav"
        times = path.stat()
        path.write_bytes(recording(99)[0])
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    with pytest.raises(jaxdata.DataError, match=r"copy/wavs/2.wav, which has changed"):
        converters.convert(config)
    assert "in/wavs/2.wav has changed" in converters.verify(config["output"]).problems[0]
    report = converters.convert(config | {"overwrite": True})
    assert (encoded(), column(report, "codes")) == (1, [recording(seed)[1] for seed in (0, 1, 99, 3, 4, 5)])
    (tmp_path / "copy/wavs/4.wav").unlink()
    again = converters.convert(config)
    assert (again.status, "4.wav, which has been deleted" in again.warnings[0]) == ("unchanged", True)
    assert converters.verify(report.output, deep=True).ok
    report = converters.convert(config | {"overwrite": True, "max_rejected": 0.2})
    assert (encoded(), column(report, "id")) == (0, ["c0", "c1", "c2", "c3", "c5"])


def test_a_missing_file_that_appears_is_noticed_also_by_a_job_that_resumes(tmp_path):
    config = listed(tmp_path / "in")
    (tmp_path / "in/wavs/3.wav").unlink()
    with pytest.raises(jaxdata.DataError, match="max_rejected"):
        converters.convert(config)
    converters.convert(config | {"output": tmp_path / "lenient", "max_rejected": 0.5})
    write(tmp_path / "in/wavs/3.wav", recording(3)[0])
    assert converters.convert(config).written == 6
    with pytest.raises(jaxdata.DataError, match=r"3.wav, which has changed"):
        converters.convert(config | {"output": tmp_path / "lenient", "max_rejected": 0.5})


@pytest.mark.parametrize("id", ["id", None])
def test_an_overwrite_encodes_only_the_fields_whose_definition_changed(tmp_path, encoded, id):
    config = listed(tmp_path / "in") | {"id": id}
    converters.convert(config)
    train_tokenizer(tmp_path / "tokenizer")
    codes = config["fields"]["codes"]
    changes = [
        ({"fields": {"text": TEXT | {"tokenizer": tmp_path / "tokenizer"}, "codes": codes}}, 0),
        ({"split": {"val": 0.5}, "group": "speaker"}, 0),
        ({"id": "text", "fields": {"renamed": codes | {"optional": True}, "speaker": "string"}}, 0),
        ({"fields": {"codes": codes, "more": codes | {"codec": OTHER_CODEC}}}, 6),
        ({"fields": {"codes": codes | {"channel": 0}}}, 6),
    ]
    for number, (keys, clips) in enumerate(changes):
        with pytest.raises(jaxdata.ConfigError, match="An overwrite") as refusal:
            converters.convert(config | keys)
        assert ("encodes the audio again" in str(refusal.value)) == bool(clips)
        clean = converters.convert(config | keys | {"output": tmp_path / f"clean-{number}"})
        encoded()
        assert converters.convert(config | keys | {"overwrite": True}).fingerprint == clean.fingerprint
        assert encoded() == clips


def test_an_overwrite_never_gives_a_row_the_codes_of_another_with_its_old_id(tmp_path):
    rows = [{"id": "same", "n": n, "text": text, "audio": recording(n)[0]} for n, text in enumerate([None, "kept"])]
    codes = {"kind": "codes", "from": "audio", "codec": CODEC}
    config = {"source": write(tmp_path / "a.parquet", rows), "output": tmp_path / "out", "max_rejected": 0.5}
    converters.convert(config | {"id": "id", "fields": {"text": TEXT, "codes": codes}})
    report = converters.convert(config | {"id": "n", "fields": {"codes": codes}, "overwrite": True})
    assert column(report, "codes") == [recording(0)[1], recording(1)[1]]

    inner = write(tmp_path / "p/q/a.parquet", rows[1:])
    config = {"output": tmp_path / "named", "id": None, "fields": {"codes": codes}, "overwrite": True}
    converters.convert(config | {"source": [write(tmp_path / "p/a.parquet", rows[:1]), inner]})
    assert column(converters.convert(config | {"source": inner}), "codes") == [recording(1)[1]]


def one_large_file(path, count=40):
    clips = [recording(number, frames=1 + number % 7) for number in range(count)]
    if path.suffix == ".parquet":
        write(path, [{"wav": data} for data, _ in clips])
    else:
        archive = tar_bytes({f"{number:03}.wav": data for number, (data, _) in enumerate(clips)})
        write(path, gzip.compress(archive) if path.suffix == ".gz" else archive)
    fields = {"codes": {"kind": "codes", "from": "wav", "codec": CODEC}}
    return {"source": path, "output": path.parent / "out", "fields": fields}, [codes for _, codes in clips]


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a.parquet"])
def test_one_file_is_cut_into_tasks_and_each_clip_is_encoded_once(tmp_path, monkeypatch, encoded, name):
    config, codes = one_large_file(tmp_path / name)
    whole = converters.convert(config | {"output": tmp_path / "whole"})
    monkeypatch.setattr(tasks, "SMALLEST_STRETCH", 4096)
    monkeypatch.setattr("converters.formats.parquet.BATCH_ROWS", 7)
    read, passes = Shards.read, []
    monkeypatch.setattr(Shards, "read", lambda *all, **sample: passes.append(sample) or read(*all, **sample))
    encoded()
    reports = [converters.convert(config | {"task": f"{index}/3"}) for index in (2, 0, 1)]
    assert (reports[-1].fingerprint, column(reports[-1], "codes"), encoded()) == (whole.fingerprint, codes, 40)
    assert len(Snapshot(config["output"]).manifest.shards) > 3
    assert passes.count({}) == 3


def test_the_segments_of_a_recording_stay_in_one_task(tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "SMALLEST_STRETCH", 16)
    config = listed(tmp_path / "in", 4)
    rows = [
        {"id": f"{n}-{k}", "text": "a", "path": f"wavs/{n}.wav", "offset": k / 80, "duration": 1 / 80}
        for n in range(4)
        for k in range(5)
    ]
    write(config["source"], rows)
    report = converters.convert(config)
    assert [row["codes"] for row in examples(report)] == [[frame] for n in range(4) for frame in recording(n)[1]]
    assert {part.count % 5 for part in Snapshot(report.output).manifest.shards} == {0}


def recordings_in_tasks_of_their_own(folder, monkeypatch, frames):
    """A config for recordings of so many frames, in segments of one frame, and the codes of those."""
    monkeypatch.setattr("converters.corpora.speech.corpus.UNIT_CLIPS", 1)
    monkeypatch.setattr("converters.audio.decoding._SEGMENTS_PER_THREAD", 1000)
    rows, codes = [], []
    for number, count in enumerate(frames):
        data, own = recording(number, count)
        write(folder / f"{number}.wav", data)
        rows += [{"path": f"{number}.wav", "text": "a", "offset": k / 80, "duration": 1 / 80} for k in range(count)]
        codes += [[frame] for frame in own]
    fields = {"codes": {"kind": "codes", "from": "path", "codec": CODEC}}
    return {"source": write(folder / "list.jsonl", rows), "output": folder.parent / "out", "fields": fields}, codes


def test_the_recordings_of_several_tasks_are_decoded_at_once(tmp_path, monkeypatch):
    """Each thread's last segment waits for the others', while little decoded audio may wait for the codec."""
    config, codes = recordings_in_tasks_of_their_own(tmp_path / "in", monkeypatch, [30] * 6)
    monkeypatch.setattr("converters.audio.decoding.cores", lambda: 3)
    monkeypatch.setattr("converters.audio.waiting.GROUP_BYTES", 1)
    together, waveforms = threading.Barrier(3, timeout=20), OpenClip.waveforms

    def waits_at_the_end(segment, *arguments):
        if threading.current_thread().name.startswith("audio") and segment._start == 29 * HOP:
            together.wait()
        return waveforms(segment, *arguments)

    monkeypatch.setattr(OpenClip, "waveforms", waits_at_the_end)
    report = converters.convert(config)
    assert column(report, "codes") == codes
    assert len(Snapshot(report.output).manifest.shards) >= 6


@pytest.mark.parametrize("seed", range(6))
def test_threads_and_the_bound_on_memory_change_nothing(tmp_path, monkeypatch, encoded, seed):
    rng = np.random.default_rng(seed)
    config, codes = recordings_in_tasks_of_their_own(tmp_path / "in", monkeypatch, rng.integers(2, 25, 12))
    monkeypatch.setattr("converters.audio.decoding.cores", lambda: 1 + seed)
    monkeypatch.setattr("converters.audio.waiting.GROUP_BYTES", int(4 * HOP * rng.uniform(0.5, 20)))
    assert (column(converters.convert(config), "codes"), encoded()) == (codes, len(codes))


def test_each_worker_sees_a_gpu_of_its_own(tmp_path, monkeypatch):
    config, _ = one_large_file(tmp_path / "a.tar")
    monkeypatch.setattr(tasks, "SMALLEST_STRETCH", 4096)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2,7")
    cuda = types.SimpleNamespace(device_count=lambda: 3)
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(cuda=cuda))
    run, seen = processes._Pool.run, []
    monkeypatch.setattr(processes._Pool, "run", lambda pool, settings, delay: seen.extend(settings) or run(pool, [], 0))
    converters.convert(config)
    assert [each["CUDA_VISIBLE_DEVICES"] for each in seen] == ["2", "7"]
