"""Conversations as lists of turns, and calls with a speaker on each channel."""

import json

import numpy as np
import pytest

import converters
import jaxdata
from jaxdata.errors import ConfigError
from tests.converters.audio.sounds import audio_file
from tests.converters.corpora.speech.published import (
    CLIPS,
    EXPECTED,
    RATE,
    STARTS,
    audio_in,
    convert,
    joined,
    put,
    stored,
)
from tests.converters.corpora.speech.test_forms import parquet
from tests.converters.sources import column, ledger, tar_bytes

TIMED = [
    {"id": 0, "text": clip.text, "speaker": clip.speaker, "start": start, "end": end}
    for clip, start, end in zip(CLIPS, STARTS, STARTS[1:], strict=False)
]


def stereo():
    """Ann on the left and Bob on the right, each over the other's loud noise."""
    sides = [
        [clip.samples if clip.speaker == name else 0 * clip.samples + 0.99 for clip in CLIPS] for name in ("ann", "bob")
    ]
    return audio_file(np.stack([np.concatenate(side) for side in sides], axis=1), RATE)


def side(turn):
    return int(turn["speaker"] == "bob")


def as_csm(clip):
    content = [{"type": "text", "text": clip.text}, {"type": "audio", "path": f"{clip.name}.wav"}]
    return {"role": clip.speaker, "content": content}


def cues(pattern):
    return "".join(pattern.format(n=n, **turn) for n, turn in enumerate(TIMED, 1))


def textgrid(tiers):
    """In Praat's short form."""
    head = f'File type = "ooTextFile"\nObject class = "TextGrid"\n\n0\n{STARTS[-1]}\n<exists>\n{len(tiers)}\n'
    return head + "".join(
        f'"IntervalTier"\n"{name}"\n0\n{STARTS[-1]}\n{len(turns)}\n'
        + "".join('{start}\n{end}\n"{}"\n'.format(turn["text"].replace('"', '""'), **turn) for turn in turns)
        for name, turns in tiers.items()
    )


FORMS = {
    "srt": {
        "talk.wav": joined(),
        "talk.srt": "\ufeff" + cues("{n}\r\n00:00:0{start:.3f} --> 00:00:0{end:.3f}\r\n<i>{text}</i>\r\n\r\n"),
        "talk.txt": cues("{text}\n"),
    },
    "vtt": {
        "talk.wav": joined(),
        "talk.vtt": "WEBVTT\n\n" + cues("NOTE a\n\nc{n}\n00:0{start:.3f} --> 00:0{end:.3f}\n<v {speaker}>{text}\n\n"),
    },
    "textgrid": {"talk.wav": joined(), "talk.TextGrid": textgrid({"said": TIMED}).encode("utf-16")},
    "whisperx": {
        "talk.wav": joined(),
        "talk.json": json.dumps({"segments": TIMED}),
        "talk.txt": cues("[SPEAKER_00]: {text}\n"),
    },
    "timed": {"talk.wav": joined(), "a.jsonl": [{"id": "talk", "audio": "talk.wav", "turns": TIMED[::-1]}]},
    "embedded": {"a.parquet": parquet([{"id": "talk", "audio": {"bytes": joined()}, "segments": TIMED}])},
    "tar": {"a.tar": tar_bytes({"talk.wav": joined(), "talk.json": json.dumps({"turns": TIMED}).encode()})},
    "clips": {
        "a.parquet": parquet(
            [{"id": "talk", "turns": [{"text": clip.text, "audio": {"bytes": clip.audio()}} for clip in CLIPS]}]
        )
    },
    "csm": audio_in("{name}.wav") | {"a.jsonl": [{"id": "talk", "conversation": list(map(as_csm, CLIPS))}]},
    "call": {
        "talk.wav": stereo(),
        "talk.json": json.dumps({"turns": [turn | {"channel": side(turn)} for turn in TIMED]}),
    },
    "fisher": {
        "audio/talk.wav": stereo(),
        "trans/talk.txt": "# talk.sph\n\n"
        + "".join(f"{turn['start']} {turn['end']} {'AB'[side(turn)]}: {turn['text']}\n\n" for turn in TIMED),
    },
    "lhotse": {
        "talk.wav": stereo(),
        "cuts.jsonl": [
            {"id": "talk", "type": "MultiCut", "start": 0, "duration": STARTS[-1], "channel": [0, 1]}
            | {
                "supervisions": [
                    turn | {"duration": turn["end"] - turn["start"], "channel": side(turn)} for turn in TIMED
                ]
            }
            | {
                "recording": {
                    "id": "talk",
                    "duration": STARTS[-1],
                    "sources": [{"type": "file", "channels": [0, 1], "source": "talk.wav"}],
                }
            }
        ],
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_each_turn_is_an_example_with_its_conversation_and_order(tmp_path, form):
    report = convert(put(tmp_path / "corpus", FORMS[form]), tmp_path / "out")
    name = "a.tar/talk" if form == "tar" else "talk"
    assert stored(report) == EXPECTED and column(report, "id") == [f"{name}/{turn}" for turn in range(4)]
    assert (column(report, "conversation"), column(report, "turn")) == ([name] * 4, [0, 1, 2, 3])
    again = converters.convert(tmp_path / "out/config.yaml", [f"output={tmp_path / 'again'}"])
    assert again.fingerprint == report.fingerprint


def test_the_tiers_of_a_textgrid_are_asked_for_unless_an_aligner_wrote_it(tmp_path):
    source = put(tmp_path / "a", {"a.wav": joined(), "a.TextGrid": textgrid({"bob": TIMED[2:], "ann": TIMED[:2]})})
    with pytest.raises(jaxdata.DataError, match=r"options\.tiers"):
        convert(source, tmp_path / "out")
    report = convert(source, tmp_path / "out", "options.tiers=[ann, bob]")
    assert (stored(report), column(report, "speaker")) == (EXPECTED, [clip.speaker for clip in CLIPS])
    put(source, {"a.TextGrid": textgrid({"words": TIMED[2:], "phones": TIMED})})
    assert [text for text, _ in stored(convert(source, tmp_path / "aligned"))] == ["Número 3 NA"]


def test_a_turns_words_are_timed_from_its_own_start(tmp_path):
    turns = [turn | {"words": [{"word": "a", "start": turn["start"] + 0.01, "end": turn["end"]}]} for turn in TIMED]
    source = put(tmp_path / "a", {"a.wav": joined(), "a.json": json.dumps({"segments": turns})})
    found = [words[0][1:3] for words in column(convert(source, tmp_path / "out"), "words")]
    assert found == [pytest.approx([0.01, clip.seconds]) for clip in CLIPS]


def test_turns_with_codes_keep_their_conversations_values_and_split(tmp_path):
    turns = [{"text": clip.text, "speaker": 1, "codes": [[code, 0] for code in clip.codes]} for clip in CLIPS]
    rows = [{"id": i, "topic": "tea", "turns": turns} for i in range(20)] + [{"id": 20, "turns": []}]
    config = {"source": put(tmp_path, {"a.jsonl": rows}) / "a.jsonl", "output": tmp_path / "out", "tokenizer": "bytes"}
    report = converters.convert(config | {"split": {"val": 0.5}})
    assert stored(report) == EXPECTED * 20 and set(column(report, "topic")) == {"tea"}
    assert [(each["id"], each["reason"]) for each in ledger(report)] == [("20", "null_value")]
    held_out = [each["turn"] for each in jaxdata.open(report.output, "val")]
    assert 0 < len(held_out) < 80 and held_out == [0, 1, 2, 3] * (len(held_out) // 4)
    whole = converters.convert(config | {"output": tmp_path / "whole", "turns": False, "tokenizer": None})
    assert whole.written == 21


def test_a_moshi_call_gives_both_channels_and_timed_words(tmp_path):
    words = [["yo", [0.2, 0.25], "OTHER"], [" hi ", [0.08, 0.1], "SPEAKER_MAIN"]]
    files = {"calls/a.wav": stereo(), "calls/a.json": json.dumps({"alignments": words})}
    source = put(tmp_path, files | {"all.jsonl": [{"path": "calls/a.wav", "duration": STARTS[-1]}]}) / "all.jsonl"
    (example,) = jaxdata.open(convert(source, tmp_path / "out").output)
    ann, bob = (CLIPS[i].codes + CLIPS[i + 1].codes for i in (0, 2))
    assert example["codes"].T.tolist() == [ann + [9] * 12, [9] * 12 + bob]
    assert example["words"].tolist() == [
        [ord("h"), 0.08, 0.1, 0, 1],
        [ord("i"), 0.08, 0.1, 0, 0],
        [ord("y"), 0.2, 0.25, 1, 1],
        [ord("o"), 0.2, 0.25, 1, 0],
    ]
    vocabulary = put(tmp_path, {"vocabulary.txt": "h\ni\ny\no\n"}) / "vocabulary.txt"
    config = {
        "source": tmp_path / "out",
        "output": tmp_path / "derived",
        "fields": {"words": {"tokenizer": vocabulary}},
    }
    assert jaxdata.open(converters.convert(config).output)[0]["words"][:, 0].tolist() == [0, 1, 2, 3]


def test_the_main_speaker_is_asked_for(tmp_path):
    words = [{"word": "a", "start": 0, "end": 0.1, "speaker": name} for name in ("ann", "bob")]
    source = put(tmp_path / "calls", {"a.wav": stereo(), "a.json": json.dumps({"words": words})})
    with pytest.raises(ConfigError, match="main_speaker"):
        convert(source, tmp_path / "out")
    (example,) = jaxdata.open(convert(source, tmp_path / "out", "fields.words.main_speaker=bob").output)
    assert example["words"][:, 3].tolist() == [1, 0]
