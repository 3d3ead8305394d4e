"""Each published form of a speech corpus gives the same transcripts and codes, with its own speakers and splits."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import converters
from jaxdata.fields.ragged import hash_text
from jaxdata.store.reading.snapshot import Snapshot
from tests.converters.corpora.speech.published import (
    CLIPS,
    EXPECTED,
    STARTS,
    audio_in,
    convert,
    joined,
    lines,
    put,
    stored,
)
from tests.converters.sources import column, tar_bytes

WAVS = audio_in("wavs/{name}.wav")
TIMES = list(zip(CLIPS, STARTS, STARTS[1:], strict=False))


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def rows(key, pattern, clips=CLIPS, **others):
    return [
        {key: pattern.format(name=clip.name), "text": clip.text, "speaker": clip.speaker} | others for clip in clips
    ]


SUBJECTS = ["talk.wav", *(f"talk-sub{number}.wav" for number in range(1, len(CLIPS)))]
WITH_SPEAKERS = {
    "vits": WAVS | {"filelists/all.txt": lines("wavs/{name}.wav|{speaker}|{text}")},
    "styletts": WAVS | {"list.txt": lines("{name}.wav|{text}|{speaker}")},
    "piper": audio_in("wav/{name}.wav") | {"metadata.csv": lines("{name}|{speaker}|{text}")},
    "sovits": WAVS | {"all.list": lines("D:\\voices\\wavs\\{name}.wav|{speaker}|EN|{text}")},
    "common voice": audio_in("clips/{name}.wav")
    | {"validated.tsv": "client_id\tpath\tsentence\tage\n" + lines("{speaker}\t{name}.wav\t{text}\t")},
    "audiofolder csv": WAVS
    | {"metadata.csv": "file_name,transcription,speaker_id\n" + lines("wavs/{name}.wav,{csv},{speaker}")},
    "audiofolder jsonl": WAVS | {"metadata.jsonl": rows("file_name", "wavs/{name}.wav")},
    "audiofolder parquet": WAVS | {"metadata.parquet": parquet(rows("file_name", "wavs/{name}.wav"))},
    "excel": WAVS
    | {"a.csv": "\ufeffsep=;\r\nFile Name;Speaker;Text;\r\n" + lines("wavs\\{name}.wav;{speaker};{csv};\r") + ";;;"},
    "pandas tsv": WAVS | {"a.tsv": "\tid\tspeaker\ttext\n" + lines("0\t{name}\t{speaker}\t{csv}")},
    "nemo": WAVS | {"manifest.json": rows("audio_filepath", "wavs/{name}.wav", duration=0.01)},
    "nemo segments": {
        "talk.wav": joined(),
        "manifest.json": [
            {"audio_filepath": "talk.wav", "offset": start, "duration": clip.seconds} | clip._asdict() | {"codes": None}
            for clip, start, _ in TIMES
        ],
    },
    "nemo tarred": {
        "audio_0.tar": tar_bytes(audio_in("{name}.wav", CLIPS[:2])),
        "audio_1.tar": tar_bytes(audio_in("{name}.wav", CLIPS[2:]) | {"unlisted.wav": b""}),
        "tarred_audio_manifest.json": rows("audio_filepath", "{name}.wav", CLIPS[:2], shard_id=0)
        + rows("audio_filepath", "{name}.wav", CLIPS[2:], shard_id=1),
        "sharded_manifests/manifest_0.json": rows("audio_filepath", "{name}.wav", CLIPS[:2], shard_id=0),
    },
    "nemo tarred segments": {
        "audio_0.tar": tar_bytes({"talk.wav": joined()}),
        "tarred_audio_manifest.json": [
            {"audio_filepath": f"talk-sub{i}.wav" if i else "talk.wav", "offset": start, "duration": clip.seconds}
            | {"text": clip.text, "speaker": clip.speaker, "shard_id": 0}
            for i, (clip, start, _) in enumerate(TIMES)
        ],
    },
    "nemo tarred, with files that are named like segments": {
        "audio_0.tar": tar_bytes({name: clip.audio() for name, clip in zip(SUBJECTS, CLIPS, strict=True)}),
        "tarred_audio_manifest.json": [
            {"audio_filepath": name, "text": clip.text, "speaker": clip.speaker, "shard_id": 0}
            for name, clip in zip(SUBJECTS, CLIPS, strict=True)
        ],
    },
    "tar and table": {
        "audio/a.tar": tar_bytes(audio_in("part/{name}.flac")),
        "all.tsv": "path\tsentence\tclient_id\n" + lines("{name}.flac\t{text}\t{speaker}"),
    },
    "kaldi": WAVS
    | {
        "data/all/wav.scp": lines("{name} wavs/{name}.wav"),
        "data/all/text": lines("{name} {text}", CLIPS[::-1]),
        "data/all/utt2spk": lines("{name}\t{speaker}"),
    },
    "kaldi segments": {
        "talk.wav": joined(),
        "wav.scp": "talk talk.wav\n",
        "segments": "".join(
            f"{clip.name} talk {start} {-1 if end == STARTS[-1] else end}\n" for clip, start, end in TIMES
        ),
        "text": lines("{name} {text}"),
        "utt2spk": lines("{name} {speaker}"),
    },
    "vctk": audio_in("wav48/{speaker}/{name}_mic1.flac")
    | audio_in("wav48/{speaker}/{name}_mic2.flac")
    | {f"txt/{clip.speaker}/{clip.name}.txt": clip.text + "\n" for clip in CLIPS}
    | {"speaker-info.txt": "ID  AGE\nann 23\n"},
    "libritts": audio_in("{speaker}/1/{name}.wav")
    | {f"{clip.speaker}/1/{clip.name}.normalized.txt": clip.text for clip in CLIPS}
    | {f"{clip.speaker}/1/{clip.name}.original.txt": "other" for clip in CLIPS}
    | {"ann/1/ann_1.trans.tsv": lines("{name}\tother\t{text}", CLIPS[:2]), "SPEAKERS.txt": ";ID |SEX\n14 | F\n"},
    "librispeech": audio_in("{speaker}/7/{name}.flac")
    | {
        "ann/7/ann-7.trans.txt": lines("{name} {text}", CLIPS[:2]),
        "bob/7/bob-7.trans.txt": lines("{name} {text}", CLIPS[2:]),
    },
    "mls": audio_in("audio/{speaker}/7/{name}.flac")
    | {
        "transcripts.txt": lines("{name}\t{text}"),
        "segments.txt": lines("{name}\thttp://127.0.0.1/book.mp3\t1.0\t2.0"),
    },
    "json beside audio": audio_in("{name}.wav")
    | {f"{clip.name}.json": json.dumps({"text": clip.text, "speaker": clip.speaker}) for clip in CLIPS},
    "emilia": {
        "a.tar": tar_bytes(
            audio_in("{name}.wav", CLIPS[:1])
            | audio_in("{name}.flac", CLIPS[1:])
            | {
                f"{clip.name}.json": json.dumps({"id": clip.name, "text": clip.text, "speaker": clip.speaker}).encode()
                for clip in CLIPS
            }
        )
    },
    "hub parquet": {
        "data/train-00000-of-00001.parquet": parquet(
            [
                {"path": "/gone/a.wav", "audio": {"bytes": clip.audio(), "path": "a.wav"}}
                | {"sentence": clip.text, "client_id": clip.speaker}
                for clip in CLIPS
            ]
        )
    },
}
WITHOUT_SPEAKERS = {
    "ljspeech": WAVS | {"metadata.csv": lines("{name}|{text}|{text}"), "README": "LJ Speech"},
    "two formats": audio_in("{name}.wav", CLIPS[:3])
    | audio_in("{name}.flac", CLIPS[3:])
    | {"metadata.csv": lines("{name}|{text}")},
    "text first": WAVS | {"metadata.txt": lines("{text}|{name}.wav")},
    "wenet": WAVS | {"data.list": [{"key": c.name, "wav": f"wavs/{c.name}.wav", "txt": c.text} for c in CLIPS]},
    "kaldi, with commands that only decode": audio_in("{name}.flac")
    | {"wav.scp": lines("{name} flac -c -d -s {name}.flac |"), "text": lines("{name} {text}")},
    "times beside the path": {
        "talk.wav": joined(),
        "a.jsonl": [
            {"audio": {"path": "talk.wav", "start_time": start, "end_time": end}, "text": clip.text, "duration": 9}
            for clip, start, end in TIMES
        ],
    },
    **{
        f"times as {name}": {
            "talk.wav": joined(),
            "a.jsonl": [{"audio": "talk.wav", "text": clip.text} | keys(start, end) for clip, start, end in TIMES],
        }
        for name, keys in {
            "clock times": lambda start, end: {"start": f"0:00:0{start}", "end": f"00:00:0{end}"},
            "a pair": lambda *both: {"timestamp": both},
            "onset and offset": lambda start, end: {"onset": start, "offset": end},
        }.items()
    },
    "milliseconds": {
        "talk.wav": joined(),
        "a.csv": "path|Start (ms)|End (ms)|text\n"
        + "".join(f"talk.wav|{1000 * start}|{1000 * end}|{clip.text}\n" for clip, start, end in TIMES),
    },
    "moved": WAVS | {"list.txt": lines("DUMMY1/{name}.wav|{text}")},
    "pairs": audio_in("{name}.wav") | {f"{clip.name}.txt": f"\ufeff{clip.text}\r\n" for clip in CLIPS},
    "list of pairs": WAVS
    | {f"wavs/{clip.name}.lab": clip.text for clip in CLIPS}
    | {"all.txt": lines("wavs/{name}.wav")},
}


@pytest.mark.parametrize("form", [*WITH_SPEAKERS, *WITHOUT_SPEAKERS])
def test_a_folder_and_a_codec_are_enough(tmp_path, form):
    source = put(tmp_path / "corpus", (WITH_SPEAKERS | WITHOUT_SPEAKERS)[form])
    report = convert(source, tmp_path / "out")
    assert (stored(report), report.rejected) == (EXPECTED, 0)
    if form in WITH_SPEAKERS:
        groups = Snapshot(report.output).group_hashes(np.arange(4))
        assert groups.tolist() == [hash_text(clip.speaker) for clip in CLIPS]
    assert convert(source, tmp_path / "out").status == "unchanged"


@pytest.mark.parametrize(
    ("form", "file"),
    [("vits", "filelists/all.txt"), ("nemo tarred", "tarred_audio_manifest.json"), ("kaldi", "data/all/wav.scp")],
)
def test_a_list_is_a_source_too_and_the_stored_config_gives_the_same(tmp_path, form, file):
    report = convert(put(tmp_path / "corpus", WITH_SPEAKERS[form]) / file, tmp_path / "out")
    assert stored(report) == EXPECTED and column(report, "id") == [clip.name for clip in CLIPS]
    again = converters.convert(tmp_path / "out/config.yaml", [f"output={tmp_path / 'again'}"])
    assert again.fingerprint == report.fingerprint


def test_a_pattern_for_the_audio_finds_the_transcripts_beside_it(tmp_path):
    source = put(tmp_path / "corpus", WITHOUT_SPEAKERS["pairs"]) / "*.wav"
    assert stored(convert(source, tmp_path / "out")) == EXPECTED


def test_common_voice_gives_each_validated_clip_once(tmp_path):
    def tsv(clips):
        return "client_id\tpath\tsentence\n" + lines("{speaker}\t{name}.wav\t{text}", clips)

    lists = {
        "validated.tsv": tsv(CLIPS),
        "train.tsv": tsv(CLIPS[:1]),
        "dev.tsv": tsv(CLIPS[1:2]),
        "test.tsv": tsv(CLIPS[2:3]),
    }
    others = {
        "invalidated.tsv": tsv([CLIPS[0]._replace(text="wrong")]),
        "clip_durations.tsv": "clip\tduration[ms]\n" + lines("{name}.wav\t50"),
        "reported.tsv": "sentence_id\tsentence\treason\nab\tHello\tgrammar\n",
    }
    report = convert(put(tmp_path / "cv", audio_in("clips/{name}.wav") | lists | others), tmp_path / "out")
    assert [stored(report, split) for split in ("train", "dev", "test", "validated")] == [[each] for each in EXPECTED]
    assert report.read == 4


@pytest.mark.parametrize(
    "files",
    [
        audio_in("train/{name}.wav", CLIPS[:3])
        | audio_in("test/{name}.wav", CLIPS[3:])
        | {"train/metadata.jsonl": rows("file_name", "{name}.wav", CLIPS[:3])}
        | {"test/metadata.jsonl": rows("file_name", "{name}.wav", CLIPS[3:])},
        audio_in("train/{name}.wav", CLIPS[:3])
        | audio_in("test/{name}.wav", CLIPS[3:])
        | {
            "metadata.jsonl": rows("file_name", "train/{name}.wav", CLIPS[:3])
            + rows("file_name", "test/{name}.wav", CLIPS[3:])
        },
        WAVS
        | {"vctk_train_filelist.txt": lines("{name}.wav|{speaker}|{text}", CLIPS[:3])}
        | {"vctk_test_filelist.txt": lines("{name}.wav|{speaker}|{text}", CLIPS[3:])},
        audio_in("train-clean-100/{speaker}/{name}.wav", CLIPS[:3])
        | audio_in("test-other/{speaker}/{name}.wav", CLIPS[3:])
        | {"train-clean-100/a.trans.txt": lines("{name} {text}", CLIPS[:3])}
        | {"test-other/a.trans.txt": lines("{name} {text}", CLIPS[3:])},
    ],
)
def test_a_corpus_keeps_its_splits_though_a_speaker_is_in_two(tmp_path, files):
    report = convert(put(tmp_path / "corpus", files), tmp_path / "out")
    assert (stored(report, "train"), stored(report, "test")) == (EXPECTED[:3], EXPECTED[3:])


@pytest.mark.parametrize("form", ["cuts", "supervisions", "kaldi"])
def test_what_lhotse_writes(tmp_path, form):
    lhotse = pytest.importorskip("lhotse")
    recording = lhotse.Recording.from_file(put(tmp_path / "audio", {"talk.wav": joined()}) / "talk.wav")
    supervisions = lhotse.SupervisionSet.from_segments(
        lhotse.SupervisionSegment(clip.name, "talk", start, clip.seconds, text=clip.text, speaker=clip.speaker)
        for clip, start, _ in TIMES
    )
    recordings, corpus = lhotse.RecordingSet.from_recordings([recording]), tmp_path / "corpus"
    corpus.mkdir()
    if form == "kaldi":
        lhotse.kaldi.export_to_kaldi(recordings, supervisions, corpus)
    else:
        recordings.to_file(corpus / "talks_recordings_all.jsonl.gz")
        supervisions.to_file(corpus / "talks_supervisions_all.jsonl.gz")
    if form == "cuts":
        lhotse.CutSet.from_manifests(recordings, supervisions).trim_to_supervisions().to_file(corpus / "cuts.jsonl.gz")
    report = convert(corpus, tmp_path / "out")
    assert stored(report) == EXPECTED and column(report, "id") == [clip.name for clip in CLIPS]
