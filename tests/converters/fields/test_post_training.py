"""Preference pairs, prompts, and chats with audio."""

import base64
import json
from pathlib import Path

import numpy as np
import pytest

import converters
import jaxdata
from jaxdata.errors import ConfigError
from jaxdata.store.format.raw_text import read_raw_text
from jaxdata.store.format.tokenizer import load_tokenizer
from jaxdata.store.reading.snapshot import Snapshot
from tests.converters.audio.sounds import audio_file, sound
from tests.converters.fields.test_chat import SMOL, chat, convert, model, shown
from tests.converters.fields.test_chat_content import ASK, PLAIN, outcomes, reply
from tests.converters.sources import ledger, write

WITH_AUDIO = (
    "{% for m in messages %}<|turn|>{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ '<s>' if part.type == 'audio' else part.text }}{% endfor %}{% endif %}"
    "</s>{% endfor %}" + ASK
)


def halves(report):
    """For each pair, the ids of the prompt and the reply of `chosen`, and then those of `rejected`."""
    return [
        [each[name][each[f"{name}_loss"] == on].tolist() for name in ("chosen", "rejected") for on in (False, True)]
        for each in jaxdata.open(report.output)
    ]


def test_pairs_have_the_ids_of_trl(tmp_path):
    cases = json.loads((Path(__file__).parent / "golden/dpo.json").read_text())["cases"]
    try:
        report = convert(write(tmp_path / "pairs.jsonl", [case["inputs"] for case in cases]), tmp_path / "out", SMOL)
    except ConfigError as error:
        if "Hugging Face hub" not in str(error):
            raise
        pytest.skip(f"{SMOL} cannot be fetched")
    keys = ("prompt_ids", "chosen_ids", "prompt_ids", "rejected_ids")
    assert halves(report) == [[case["expected"]["trl_row"][key] for key in keys] for case in cases]


EARLIER = chat("x", "y", "a")
TURNS = "<|turn|>user:x</s><|turn|>assistant:y</s><|turn|>user:a</s><|turn|>assistant:"


@pytest.mark.parametrize(
    ("row", "prompt", "replies"),
    [
        ({"chosen": [*EARLIER, reply("b")], "rejected": [*EARLIER, reply("c")]}, TURNS, "b|c"),
        ({"prompt": "x", "chosen": [*EARLIER, reply("b")], "rejected": [*EARLIER, reply("c")]}, TURNS, "b|c"),
        ({"prompt": EARLIER, "chosen": "b", "rejected": "c"}, TURNS, "b|c"),
        ({"prompt": "x\n", "chosen": [*EARLIER, reply("b")], "rejected": [*EARLIER, reply("c")]}, TURNS, "b|c"),
        ({"Prompt": EARLIER, "Chosen_Response": "b", "Rejected_Response": "c"}, TURNS, "b|c"),
        (
            {"input": {"messages": EARLIER}, "preferred_output": [reply("b")], "non_preferred_output": [reply("c")]},
            TURNS,
            "b|c",
        ),
        (
            {
                "conversations": EARLIER,
                "chosen": {"from": "gpt", "value": "b"},
                "rejected": {"from": "gpt", "value": "c"},
            },
            TURNS,
            "b|c",
        ),
        ({"instruction": "a", "history": [["x", "y"]], "chosen": "b", "rejected": "c"}, TURNS, "b|c"),
        ({"chosen": "one the stone", "rejected": "one the paper"}, "<s>one the", " stone| paper"),
        # The space is a token of its own before the one reply, and part of a token in the other.
        ({"prompt": "the ", "chosen": "stone", "rejected": "#"}, "<s>the", " stone| #"),
    ],
)
def test_both_halves_of_a_pair_have_one_prompt(tmp_path, row, prompt, replies):
    tokenizer = model(tmp_path / "model", PLAIN)
    report = convert(write(tmp_path / "a.parquet", [row | {"margin": 0.5}]), tmp_path / "out", tmp_path / "model")
    texts = [tokenizer.decode(ids, False) for ids in halves(report)[0]]
    assert texts == [text for each in replies.split("|") for text in (prompt, f"{each}</s>")]
    assert set(jaxdata.open(report.output).fields) == {"chosen", "rejected", "margin"}
    again = {"source": report.output, "output": tmp_path / "again", "tokenizer": tmp_path / "model"}
    (tmp_path / "model/tokenizer_config.json").write_text(
        json.dumps({"eos_token": "</s>", "chat_template": PLAIN, "pad_token": "<p>"})
    )
    assert halves(converters.convert(again)) == halves(report)


@pytest.mark.parametrize("row", [{"prompt": EARLIER}, {"messages": chat("a")}, {"prompt": "a"}])
def test_a_prompt_ends_with_the_header_of_a_reply_and_has_no_loss(tmp_path, row):
    wanted = (
        TURNS if row.get("prompt") == EARLIER else "<s>a" if "prompt" in row else TURNS[TURNS.index("<|turn|>user:a") :]
    )
    assert outcomes(tmp_path, PLAIN, [row | {"answer": "4"}]) == [(wanted, "")]
    assert jaxdata.open(tmp_path / "out")[0]["answer"] == "4"


def in_parts(clips):
    return {
        "messages": chat([*({"type": "audio", "audio": each} for each in clips), {"type": "text", "text": "a"}], "b")
    }


def in_a_list(clips):
    return {"messages": chat("<audio>" * len(clips) + "a", "b"), "audios": clips}


def in_messages(clips):
    turns = [*(("User", "audio", each) for each in clips), ("User", "text", "a"), ("Assistant", "text", "b")]
    return {"conversations": [dict(zip(("from", "type", "value"), each, strict=True)) for each in turns]}


@pytest.mark.parametrize(
    ("form", "file"),
    [
        (in_parts, "a.jsonl"),
        (in_a_list, "a.jsonl"),
        (in_messages, "a.jsonl"),
        (in_a_list, "a.parquet"),
        (in_parts, "b.jsonl"),
    ],
)
def test_a_chat_has_a_marker_and_a_field_for_each_of_its_clips(tmp_path, form, file):
    tokenizer = model(tmp_path / "model", WITH_AUDIO)
    sounds = [sound(800 + 100 * number, number) for number in range(4)]
    cells = []
    for number, samples in enumerate(sounds):
        data = write(tmp_path / f"in/clips/{number}.wav", audio_file(samples, 16000, subtype="FLOAT")).read_bytes()
        embedded = {"a.parquet": {"bytes": data, "path": "x.wav"}, "b.jsonl": {"data": base64.b64encode(data).decode()}}
        cells.append(embedded.get(file, f"clips/{number}.wav"))
    wanted = [[0], [], [3, 1, 2]]
    source = write(tmp_path / "in" / file, [form([cells[number] for number in each]) for each in wanted])
    report = convert(source, tmp_path / "out", tmp_path / "model")
    assert shown(report, tokenizer) == [
        (f"<|turn|>user:{'<s>' * len(each)}a</s><|turn|>assistant:b</s>", "b</s>") for each in wanted
    ]
    for example, numbers in zip(jaxdata.open(report.output), wanted, strict=True):
        clips = [example[name] for name in ("audio", "audio_2", "audio_3")]
        assert [clip is None for clip in clips] == [place >= len(numbers) for place in range(3)]
        for clip, number in zip(clips, numbers, strict=False):
            np.testing.assert_allclose(clip, sounds[number], atol=1e-4)
    again = converters.convert(tmp_path / "out/config.yaml", [f"output={tmp_path / 'again'}"])
    assert again.fingerprint == report.fingerprint


def test_audio_that_cannot_reach_the_model_costs_its_row(tmp_path):
    clip = str(write(tmp_path / "a.wav", audio_file(sound(800), 16000)))
    spoken_reply = {"messages": chat("a", "<audio>"), "audios": [clip]}
    rows = [
        in_a_list([]),
        in_a_list([clip]),
        in_a_list([clip]) | {"audios": [clip] * 2},
        in_a_list([f"{clip}.wav"]),
        spoken_reply,
    ]
    assert outcomes(tmp_path, WITH_AUDIO, rows)[2:] == ["wrong_clips", "audio_missing", "wrong_clips"]
    for template in (PLAIN, WITH_AUDIO.replace("'<s>'", "''")):
        model(tmp_path / "model", template)
        report = convert(iter(rows[:2]), tmp_path / "out", tmp_path / "model", "overwrite=true")
        assert [each["reason"] for each in ledger(report)] == ["content_dropped"]


def test_a_template_that_takes_only_text_gets_the_tokenizers_token_for_a_clip(tmp_path):
    model(tmp_path / "model", PLAIN)
    settings = {"eos_token": "</s>", "chat_template": PLAIN, "additional_special_tokens": ["<|audio|>"]}
    (tmp_path / "model/tokenizer_config.json").write_text(json.dumps(settings))
    report = convert(iter([in_a_list([audio_file(sound(800), 16000)] * 2)]), tmp_path / "out", tmp_path / "model")
    tokenizer = load_tokenizer(tmp_path / "model").tokenizer
    marker = tokenizer.token_to_id("<|audio|>")
    assert shown(report, tokenizer)[0][0].startswith("<|turn|>user:<|audio|><|audio|>a</s>")
    assert jaxdata.open(report.output)[0]["text"].tolist().count(marker) == 2


def test_the_halves_of_a_pair_answer_one_question(tmp_path):
    model(tmp_path / "model", PLAIN)
    questions = [("a", "a", "a"), ("a", "a", "x"), ("x", "a", "a")]
    rows = [{"prompt": each, "chosen": chat(one, "b"), "rejected": chat(other, "c")} for each, one, other in questions]
    report = convert(iter(rows), tmp_path / "out", tmp_path / "model")
    assert (report.written, report.reasons) == (1, {"different_prompts": 2})


def test_a_clip_is_cut_at_its_times_also_in_a_prompt(tmp_path):
    samples = sound(1600)
    clip = str(write(tmp_path / "a.wav", audio_file(samples, 16000, subtype="FLOAT")))
    times = {"offset": 0.025, "duration": 0.05}
    in_part = {"messages": chat([{"type": "audio", "audio": clip, **times}, {"type": "text", "text": "a"}])}
    in_message = {"messages": [{"role": "user", "type": "audio", "value": clip, **times}, *chat("a")]}
    prompt = "<|turn|>user:<s>a</s><|turn|>assistant:"
    assert outcomes(tmp_path, WITH_AUDIO, [in_part, in_message]) == [(prompt, "")] * 2
    for example in jaxdata.open(tmp_path / "out"):
        np.testing.assert_allclose(example["audio"], samples[400:1200], atol=1e-4)


def test_audio_beside_a_chat_needs_a_place_in_it(tmp_path):
    clip = str(write(tmp_path / "a.wav", audio_file(sound(800), 16000)))
    rows = [{"prompt": prompt, "completion": "b", "audio": clip} for prompt in ("<audio>a", "a")]
    assert outcomes(tmp_path, WITH_AUDIO, rows) == [
        ("<|turn|>user:<s>a</s><|turn|>assistant:b</s>", "b</s>"),
        "wrong_clips",
    ]


def test_chats_with_audio_can_be_appended_audited_and_stripped_of_it(tmp_path):
    tokenizer, output = model(tmp_path / "model", WITH_AUDIO), tmp_path / "out"
    loud, silent = (base64.b64encode(audio_file(each, 16000)).decode() for each in (sound(800), np.zeros(800)))
    convert(write(tmp_path / "a.jsonl", [in_parts([{"data": loud}, {"data": silent}])]), output, tmp_path / "model")
    report = convert(write(tmp_path / "b.jsonl", [in_parts([])]), output, tmp_path / "model", "append=true")
    assert (report.status, report.written) == ("appended", 2)
    assert converters.audit(output).select([0, 1]).to_pylist() == [{"id": "a.jsonl/0", "finding": "silent"}]
    snapshot = Snapshot(output)
    assert loud[:64] not in str(read_raw_text(snapshot.location, snapshot.manifest.shards[0], "text").to_pylist())
    again = {"source": output, "output": tmp_path / "again", "fields": {"text": {"chat_template": f"#{WITH_AUDIO}"}}}
    assert shown(converters.convert(again), tokenizer)[0][0] == "#<|turn|>user:<s><s>a</s><|turn|>assistant:b</s>"
