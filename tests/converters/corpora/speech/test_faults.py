"""Lists that are ambiguous, wrong or changed."""

import json

import numpy as np
import pytest

import converters
import jaxdata
from converters.corpora.speech import corpus
from converters.detect import open_reader
from jaxdata.errors import ConfigError, DataError
from tests.converters.audio.sounds import LOUDNESS, audio_file
from tests.converters.corpora.speech.published import (
    CLIPS,
    EXPECTED,
    RATE,
    audio_in,
    convert,
    joined,
    lines,
    put,
    stored,
)
from tests.converters.corpora.speech.test_forms import parquet
from tests.converters.sources import column, ledger, tar_bytes
from tests.servers import folder_answer, serving

WAVS = audio_in("{name}.wav")


def cut(name, source="ann_1.wav", type="file", transforms=None, **keys):
    recording = {"id": "r", "sources": [{"type": type, "channels": [0], "source": source}], "duration": 0.05}
    said = {"id": name, "start": 0, "duration": 0.05, "custom": {"texts": [name, "RECOGNISED"]}}
    own = {"id": name, "start": 0, "duration": 0.05, "channel": 0, "supervisions": [said], "type": "MonoCut"}
    return own | {"recording": recording | {"transforms": transforms}} | keys


@pytest.mark.parametrize(
    ("files", "reasons"),
    [
        (
            {"wav.scp": "a ann_1.wav\nb touch ran |\nc x.ark:12\n", "text": "a good\nb no\nc no\nd no\n"},
            ["audio_command", "bad_audio", "audio_missing"],
        ),
        (
            {
                "wav.scp": "r ann_1.wav\n",
                "segments": "a r 0 0.05\nb r 0.04 0.02\nc r 0,01 1\nd other 0 1\ne r 0\nf r 0.01 0.02\n",
                "text": "a good\nb no\nc no\nd no\ne no\n",
            },
            ["bad_segment", "bad_segment", "null_value", "audio_missing", "malformed"],
        ),
        (
            {"a.csv": b"path,text\nann_1.wav,good\nann_2.wav,a,b\nbob_1.wav,\xe9\nbob_2.wav,\nann_1.wav,good\n,no\n"},
            ["repeated_clip", "malformed", "bad_encoding", "null_value", "null_value"],
        ),
        (
            {
                "cuts.jsonl": [
                    cut("good"),
                    cut("b", "touch ran", "command"),
                    cut("c", "ann_2.wav", transforms=[{"name": "Speed", "kwargs": {"factor": 1.1}}]),
                    cut("d", "bob_1.wav", duration=0.02),
                    {"id": "e", "type": "MixedCut", "tracks": []},
                ]
            },
            ["audio_command", "unsupported_cut", "supervision_past_cut", "unsupported_cut"],
        ),
        (
            {
                "audio_0.tar": tar_bytes({"a.wav": CLIPS[0].audio()}),
                "m.json": [{"audio_filepath": f"{name}.wav", "text": "good", "shard_id": 0} for name in "ab"],
            },
            ["audio_missing"],
        ),
        ({"ann_1.txt": "good", "ann_2.txt": "\n", "bob_1.txt": b"\xff"}, ["null_value", "bad_encoding", "null_value"]),
    ],
)
def test_a_bad_row_is_counted_and_no_command_runs(tmp_path, monkeypatch, files, reasons):
    monkeypatch.chdir(tmp_path)
    report = convert(put(tmp_path / "corpus", WAVS | files), tmp_path / "out", "max_rejected=1")
    assert stored(report) == [("good", CLIPS[0].codes)]
    assert [each["reason"] for each in ledger(report)] == reasons
    assert not list(tmp_path.rglob("ran"))


@pytest.mark.parametrize(
    ("text", "message", "remedy", "first"),
    [
        ("path;text,x\nann_1.wav;a,b\n", "options.delimiter", "options.delimiter=semicolon", None),
        ("ann_1.wav|one|two\n", "options.columns", "options.columns=[path, speaker, text]", "two"),
        ('path,text\nann_1.wav,"Well\nann_2.wav,late\n', "line 2.*options.quoted", "options.quoted=false", '"Well'),
        ('path,text\nann_1.wav,"Well\nann_2.wav,late"\n', "line 2.*options.quoted", "options.quoted=false", '"Well'),
        ("path,text,ms\nann_1.wav,a,0\nann_1.wav,b,9\n", "2 transcripts", "options.segments=false", "a"),
        ("path,words\nann_1.wav,a\n", "found no text", "fields.text={kind: text, from: words}", "a"),
        ("path,text\nann_1.wav,a\n".encode("utf-16"), "UTF-16", None, None),
        ("Our clips,\n,\npath,text\nann_1.wav,a\n", "no title above it", None, None),
        ("name,text\nfirst,a\n", "no column of it names them", None, None),
        ("ann_1.wav|Hi there|1.05\n", "options.columns", "options.columns=[path, text, seconds]", "Hi there"),
        ("ann_1.wav|Hi there|haɪ ðɛə\n", "options.columns", "options.columns=[path, text, ipa]", "Hi there"),  # noqa: RUF001
        (
            "path,start,stop,dur,text\nann_1.wav,0,400,0.05,a\n",
            "times_per_second",
            "options.times_per_second=8000",
            "a",
        ),
        ("path,start_sample,text\nann_1.wav,0,a\n", "times_per_second", "options.times_per_second=8000", "a"),
        ("path,start,end,text\nann_1.wav,,0.01,a\n", "it has no start", "options.segments=false", "a"),
    ],
)
def test_what_a_list_does_not_tell_is_asked_for(tmp_path, text, message, remedy, first):
    source = put(tmp_path / "corpus", WAVS | {"a.csv": text})
    with pytest.raises(jaxdata.errors.Error, match=message):
        convert(source, tmp_path / "out")
    if first:
        assert stored(convert(source, tmp_path / "out", remedy))[0] == (first, CLIPS[0].codes)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"ann_1.TXT": "0 16000 She had your suit.\n"}, "markup.*lhotse prepare timit"),
        ({"ann_1.lab": "#\n0.21 125 pau\n0.31 125 dh\n"}, "markup"),
        ({"ann_1.txt": "<speak>Hello.</speak>"}, "markup"),
        ({"ann_1.txt": "[SPEAKER_00]: Hello.\n"}, "markup"),
        ({"ann_1.txt": "0.00\t1.50\tHello\n"}, "markup"),
        ({"ann_1.txt": "[00:00] Hello\n[00:04] there\n"}, "markup"),
        ({"ann_1.srt": "1\n00:00:00,000 --> 00:00:00,020\nHi\n\n2\n00:00:00 --> 00:00:01\nthere\n"}, "1 of its 2 cues"),
        ({"ann_1.TextGrid": "no grid"}, "not a valid TextGrid"),
        ({"ann_1.TextGrid": 'intervals: size = 2\ntext = "a"\n'}, "states 2 intervals, and ends after 1"),
        ({"stm/ann_1.stm": "ann_1 1 ann 0 1 <o> hi\n"}, "lhotse prepare tedlium"),
        ({"ann_1.eaf": "<xml/>"}, r"ann_1\.eaf is named like an audio file"),
    ],
)
def test_markup_is_never_a_transcript(tmp_path, files, message):
    with pytest.raises(DataError, match=f"(?s){message}"):
        convert(put(tmp_path / "corpus", audio_in("{name}.wav", CLIPS[:1]) | files), tmp_path / "out")


@pytest.mark.parametrize("text", ["1999 2000 were good years.", "It was 10:30.\n12 men came.", "3 2 1 go"])
def test_numbers_that_are_spoken_are_no_markup(tmp_path, text):
    source = put(tmp_path / "corpus", audio_in("{name}.wav", CLIPS[:1]) | {"ann_1.txt": text})
    assert stored(convert(source, tmp_path / "out")) == [(text, CLIPS[0].codes)]


@pytest.mark.parametrize(
    ("text", "message"), [("", "is empty"), ("Our clips\n\nMade in May\nby us\nfor you\npath\ttext\n", "no title")]
)
def test_a_list_that_cannot_be_read_is_named_beside_audio_root(tmp_path, text, message):
    with pytest.raises(jaxdata.Error, match=message):
        convert(put(tmp_path, {"a.tsv": text}) / "a.tsv", tmp_path / "out", f"options.audio_root={tmp_path}")


@pytest.mark.parametrize("option", ["audio_root=.", "segments=false", "delimiter=tab", "tiers=a", "times_per_second=9"])
def test_an_option_without_effect_is_refused(tmp_path, option):
    source = put(tmp_path / "pairs", WAVS | {f"{clip.name}.txt": clip.text for clip in CLIPS})
    with pytest.raises(ConfigError, match=f"options.{option.partition('=')[0]} has no effect"):
        convert(source, tmp_path / "out", f"options.{option}")


def test_a_clip_is_in_one_split_however_the_lists_spell_its_text(tmp_path):
    lists = {
        "metadata.csv": lines("{name}|{text} indeed"),
        "metadata_train.csv": lines("{name}|{text}", CLIPS[:2]) + "bob_1|other words\n",
        "metadata_val.csv": lines("{name}|{text}", CLIPS[2:]),
    }
    report = convert(put(tmp_path / "corpus", WAVS | lists), tmp_path / "out", "max_rejected=1")
    assert (stored(report, "train"), stored(report, "val")) == (EXPECTED[:2], EXPECTED[2:])
    assert report.reasons == {"repeated_clip": 1}


@pytest.mark.parametrize("form", ["paths", "bytes", "parquet", "tar", "json beside audio"])
def test_a_rows_own_audio_is_cut_at_its_times_unless_it_is_cut_already(tmp_path, form):
    row = {"text": CLIPS[1].text, "start": 1.0, "end": 1.1}
    recording = audio_file(np.concatenate([np.zeros(RATE), CLIPS[1].samples, np.zeros(RATE)]), RATE)

    def converted(name, audio, *overrides):
        members = {"a.wav": audio, "a.json": json.dumps(row).encode()}
        files = {
            "parquet": {"a.parquet": parquet([row | {"audio": {"bytes": audio}}])},
            "tar": {"a.tar": tar_bytes(members)},
        }
        source = put(tmp_path / name, files.get(form, members))
        if form in ("paths", "bytes"):
            source = iter([row | {"audio": audio if form == "bytes" else str(source / "a.wav")}])
        return stored(convert(source, tmp_path / f"{name}-out", *overrides))

    assert converted("long", recording) == converted("cut", CLIPS[1].audio()) == EXPECTED[1:2]
    assert len(converted("kept", recording, "options.segments=false")[0][1]) == 168


def test_audio_that_no_list_names_is_counted(tmp_path, capsys):
    convert(put(tmp_path / "corpus", WAVS | {"a.csv": lines("{name}|{text}", CLIPS[:3])}), tmp_path / "out")
    assert "No list names 1 of the audio files" in capsys.readouterr().out


def test_audio_that_lies_elsewhere_needs_its_folder(tmp_path):
    source = put(tmp_path / "lists", {"a.txt": lines("{name}.wav|{text}")}) / "a.txt"
    put(tmp_path / "sounds", WAVS)
    with pytest.raises(DataError, match=r"ann_1\.wav.*options\.audio_root"):
        convert(source, tmp_path / "out")
    assert stored(convert(source, tmp_path / "out", f"options.audio_root={tmp_path / 'sounds'}")) == EXPECTED


def test_a_corpus_without_a_codec_is_refused_unless_only_its_text_is_wanted(tmp_path):
    config = {
        "source": put(tmp_path / "lj", WAVS | {"metadata.csv": lines("{name}|{text}")}),
        "output": tmp_path / "out",
    }
    with pytest.raises(ConfigError, match="--codec"):
        converters.convert(config)
    assert column(converters.convert(config, ["fields.codes=null"]), "text") == [clip.text for clip in CLIPS]


def test_fields_read_audio_by_any_column_of_paths(tmp_path):
    rows = [{"said": "ann_1.wav", "like": "bob_1.wav"}]
    fields = {
        name: {"kind": "codes", "from": key, "codec": LOUDNESS} for name, key in (("codes", "said"), ("ref", "like"))
    }
    put(tmp_path, WAVS | {"a.jsonl": rows})
    for number, source in enumerate([tmp_path / "a.jsonl", iter(rows)]):
        config = {"source": source, "output": tmp_path / f"out{number}", "fields": fields | {"said": "string"}}
        (example,) = jaxdata.open(converters.convert(config, folder=tmp_path).output)
        found = example["codes"].ravel().tolist(), example["ref"].ravel().tolist(), example["said"]
        assert found == (CLIPS[0].codes, CLIPS[2].codes, "ann_1.wav")


def test_a_row_picks_its_channel(tmp_path):
    call = audio_file(np.stack([CLIPS[0].samples, CLIPS[2].samples], axis=1), RATE)
    source = put(
        tmp_path / "calls", {"call.wav": call, "a.csv": "path,channel,text\ncall.wav,B,right\ncall.wav,A,left\n"}
    )
    assert stored(convert(source, tmp_path / "out")) == [("right", CLIPS[2].codes), ("left", CLIPS[0].codes)]


def test_new_pairs_are_appended(tmp_path):
    for clips, status in ((CLIPS[:2], "converted"), (CLIPS[2:], "appended")):
        files = audio_in("{name}.wav", clips) | {f"{clip.name}.txt": clip.text for clip in clips}
        report = convert(put(tmp_path / "pairs", files), tmp_path / "out")
        assert report.status == status
    assert stored(report) == EXPECTED


def test_a_recording_is_in_one_unit_and_one_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "UNIT_CLIPS", 2)
    monkeypatch.setattr(corpus, "_BATCH_CLIPS", 2)
    rows = [{"audio_filepath": f"{i % 3}.wav", "offset": i / 100, "duration": 0.05, "text": "a"} for i in range(12)]
    put(tmp_path, {"m.json": rows} | {f"{i}.wav": joined() for i in range(3)})
    reader = open_reader(None, converters.Source((tmp_path,), tmp_path, codec=LOUDNESS), None)
    batches = [
        [clip.source for clip in rows.audio("audio")] for unit in reader.units() for rows in reader.read(unit, None)
    ]
    assert batches == [[f"{tmp_path}/{i}.wav"] * 4 for i in range(3)]


def test_a_list_at_a_url_reads_audio_there_and_opens_no_local_file(tmp_path):
    put(tmp_path / "site", audio_in("wavs/{name}.wav"))
    secret = put(tmp_path, {"secret.wav": CLIPS[1].audio()}) / "secret.wav"
    paths = ["wavs/ann_1.wav", str(secret), f"file://{secret}"]
    put(tmp_path / "site", {"m.json": [{"audio_filepath": path, "text": "good"} for path in paths]})
    with serving(folder_answer(tmp_path / "site")) as server:
        report = convert(f"{server.url}/m.json", tmp_path / "out", "max_rejected=1")
    assert stored(report) == [("good", CLIPS[0].codes)] and report.reasons == {"audio_not_allowed": 2}


def test_a_changed_audio_file_is_noticed(tmp_path):
    source = put(tmp_path / "lj", WAVS | {"metadata.csv": lines("{name}|{text}")})
    convert(source, tmp_path / "out")
    put(source, {"ann_1.wav": CLIPS[2].audio()})
    with pytest.raises(DataError, match=r"ann_1\.wav, which has changed"):
        convert(source, tmp_path / "out")
    assert stored(convert(source, tmp_path / "out", "overwrite=true"))[0] == (CLIPS[0].text, CLIPS[2].codes)


@pytest.mark.parametrize(
    ("name", "cue", "text"),
    [
        ("ann_1.srt", "if a < b and <i>c</i> > d", "if a < b and c > d"),
        ("ann_1.srt", "Hi\n\n2\n00:00:01,000 --> 00:00:02,000\n", "Hi"),
        ("ann_1.en-GB.srt", "<ruby>漢<rt>kan</rt></ruby>", "漢"),
    ],
)
def test_subtitles_give_all_that_is_said_and_no_more(tmp_path, name, cue, text):
    subtitles = f"1\n00:00:00,000 --> 00:00:00,{round(1000 * CLIPS[0].seconds):03}\n{cue}\n"
    source = put(tmp_path / "corpus", audio_in("{name}.wav", CLIPS[:1]) | {name: subtitles})
    assert stored(convert(source, tmp_path / "out")) == [(text, CLIPS[0].codes)]
