"""Each key of a conversion's config, and of each kind of field, changes the dataset or is refused by name."""

import itertools

import numpy as np
import pytest

import converters
import jaxdata
from converters.config import Config, JoinSpec
from converters.fields.kinds import SPECS
from jaxdata.store.reading.snapshot import Snapshot
from tests.converters.audio.sounds import LOUDNESS, audio_file, sound
from tests.converters.fields.test_chat import chat, model
from tests.converters.fields.test_chat_content import KNOWS_TOOLS, PLAIN
from tests.converters.sources import write

HERE = "tests.converters.recipes.test_keys"
MEANT_TO_CHANGE_NOTHING = {"output", "workers", "executor", "task", "batch_size"}
"""They say where and how the work is done. `batch_size` is refused without a `function`."""


def row(number):
    square = (np.arange(4).reshape(2, 2) + number).tolist()
    said = [{"word": f"w{number}", "start": at, "end": at + 1, "speaker": who} for at, who in enumerate("AB")]
    stereo = np.stack([sound(400, number), sound(400, number + 9)], axis=1)
    ways = {
        "text": ("the stone", "a <|turn|> [S1]"),
        "chat": (chat("a <s>.", "b"), chat("c", "d")),
        "tokens": ([5, 6 + number, 7], [8, 9, 9]),
        "words": (said, said[:1]),
        "codes": (square, [[0, 0]]),
        "latents": (np.divide(square, 3).tolist(), [[0.0, 0.0]]),
        "audio": (audio_file(stereo, 8000), audio_file(stereo[:300], 8000)),
        "array": ([1, 2], [3]),
        "vector": ([0.5, 1.0], [1.5, 1.0]),
        "timings": ([[0, 1, 0]], [[0, 2, 0]]),
        "number": (1, 2),
        "category": ("b", "c"),
        "string": ("b", "c"),
    }
    columns = {
        kind + suffix: value for kind, pair in ways.items() for suffix, value in zip(("", "_other"), pair, strict=True)
    }
    columns["text"] += columns["text_other"] * (number % 2)
    others = {
        "name": f"n{number}",
        "half": f"h{number % 2}",
        "good": number > 0,
        "options": {"mood": "glad"},
        "nothing": None if number else "x",
    }
    masks = {
        "mask": [1, 1, 0],
        "targets": [-100, 6 + number, 7],
        "raw": bytes([1, 0, 2, 0]),
        "tools": '[{"name": "f"}]',
    }
    return columns | others | masks | {"clips": [columns["audio"]], "parts": [{"text": "a"}, {"text": "b"}]}


def second(_, values):
    return values


REQUIRED = {"codes": {"codebook_size": 99, "axes": "frames_first"}, "latents": {"axes": "frames_first"}}
FRAMES = {
    "axes": "channels_first",
    "frame_rate": 50,
    "codec_name": "mine",
    "channel": 1,
    "codec_options": {"device": "cpu"},
}
OTHER_VALUES = {
    "text": {
        "template": "Say {text}",
        "defaults": ({"from": "nothing", "optional": True}, {"nothing": "y"}),
        "language_tag": "EN",
        "language_from": "half",
        "allow_special": ["<|turn|>"],
        "tags": {"[S1]": 5},
        "tokenizer": "bytes",
        "eos": 0,
        "holds_eos": True,
    },
    "chat": {
        "tokenizer": "bytes",
        "chat_template": PLAIN.replace(":", " "),
        "tools": "tools",
        "template_options": ({"chat_template": "{{ mood }}" + PLAIN}, "options"),
        "as_messages": ({"from": ["string", "string_other"]}, True),
        "prompt_only": True,
        "versus": ({"from": "text"}, "text_other"),
        "label": "good",
        "audios": "clips",
        "clips": 2,
        "allow_special": ["<s>"],
        "eos": 0,
    },
    "tokens": {
        "tokenizer": "bytes",
        "vocab_size": 8,
        "eos": 9,
        "holds_eos": True,
        "dtype": ({"from": "raw", "dtype": "uint8"}, "uint16"),
        "labels": "targets",
        "loss_mask": "mask",
        "attention_mask": "mask",
    },
    "words": {"tokenizer": "bytes", "main_speaker": "B"},
    "codes": FRAMES
    | {
        "codec": ({"from": "audio", "axes": None, "codebook_size": None}, LOUDNESS),
        "codebooks": 4,
        "codebook_size": 4,
        "dtype": ({"from": "raw", "codebooks": 1}, "uint8"),
    },
    "latents": FRAMES | {"codec": ({"from": "audio", "axes": None}, LOUDNESS), "dim": 4, "dtype": "float16"},
    "audio": {"channel": 1, "codec_options": {"max_clip_bytes": 10}},
    "array": {"per": "absent", "dim": 2, "dtype": "float16"},
    "vector": {"dim": 3},
    "category": {"classes": ["c", "b"]},
}
"""For each key a value other than its default, or the keys that it needs beside it and that value."""


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    """A function from a config's keys to what its dataset holds, or to the message that refuses it."""
    folder, numbers = tmp_path_factory.mktemp("keys"), itertools.count()
    model(folder / "model", KNOWS_TOOLS)
    source = write(folder / "rows.parquet", [row(number) for number in range(4)])

    def convert(**keys):
        config = {"source": source, "output": folder / f"out-{next(numbers)}", "workers": 1, "max_rejected": 0.9}
        try:
            snapshot = Snapshot(converters.convert(config | keys, progress=False).output)
        except jaxdata.Error as error:
            return str(error)
        manifest = snapshot.manifest
        return manifest.fingerprint, manifest.store, [sorted(shard.raw_text) for shard in manifest.shards]

    convert.folder, convert.source = folder, source
    return convert


def keys_of(model):
    return {field.alias or name for name, field in model.model_fields.items()}


@pytest.mark.parametrize("kind", SPECS)
def test_each_key_of_a_field(outcome, kind):
    common = {
        "from": f"{kind}_other",
        "optional": True,
        "sample_rate": 16000,
        "batch_size": 2,
    }
    changes = common | OTHER_VALUES.get(kind, {})
    assert {"kind", "function", *changes} == keys_of(SPECS[kind]) - {"ignored"}  # it only lets a conversion go on
    base = {"kind": kind, **REQUIRED.get(kind, {})} | (
        {"tokenizer": outcome.folder / "model"} if SPECS[kind].tokenises else {}
    )
    plain = outcome(fields={kind: base})
    assert not isinstance(plain, str), plain
    called = outcome(fields={kind: base | {"from": [kind, f"{kind}_other"], "function": f"{HERE}:second"}})
    assert (
        "no `function`" in called
        if kind == "audio"
        else called == outcome(fields={kind: base | {"from": f"{kind}_other"}})
    )
    for key, change in changes.items():
        beside, value = change if isinstance(change, tuple) else ({}, change)
        before = outcome(fields={kind: base | beside}) if beside else plain
        assert outcome(fields={kind: base | beside | {key: value}}) != before, key


@pytest.mark.parametrize(
    "keys", [{"axes": "frames_first"}, {"frame_rate": 50}, {"dtype": "uint8"}, {"sample_rate": 8000}]
)
def test_a_key_that_a_codec_overrules_is_refused(outcome, keys):
    message = outcome(fields={"codes": {"kind": "codes", "from": "audio", "codec": LOUDNESS} | keys})
    assert f"fields.codes.{next(iter(keys))} has no effect" in message


def test_each_key_of_the_config(outcome):
    folder = outcome.folder
    base = {"fields": {"text": {"kind": "text", "tokenizer": "bytes"}}}
    converted = folder / "parent"
    plain = outcome(**base, output=converted)
    table = write(folder / "scores.jsonl", [{"id": "rows.parquet/0", "other": "rows.parquet/1", "score": 1}])
    derived = {"source": converted, "fields": {}}
    changes = {
        "source": write(folder / "more.parquet", [row(7)]),
        "format": "jsonl",
        "options": {"delimiter": "tab"},
        "store": "tensorstore",
        "id": "name",
        "group": "half",
        "split": {"val": 0.5},
        "max_rejected": ({"fields": {"nothing": "string"}}, 0.5),
        "groups_cross_splits": ({"group": "half", "split": "name"}, True),
        "turns": "parts",
        "tokenizer": folder / "model",
        "codec": LOUDNESS,
        "raw_text": False,
        "infer": True,
        "fields": {"string": "string"},
        "join": (derived, table),
        "filter": (derived, {"text": {"max": 9}}),
        "append": ({"source": write(folder / "b.parquet", [row(8)]), "output": converted}, True),
        "overwrite": ({"source": write(folder / "c.parquet", [row(9)]), "output": converted}, True),
        "listening": 2,
    }
    assert {*changes} == keys_of(Config) - MEANT_TO_CHANGE_NOTHING
    join_changes = {"source": outcome.source, "id": "other", "format": "csv", "options": {"delimiter": "tab"}}
    assert {*join_changes} == keys_of(JoinSpec)
    joined = outcome(**derived, join=table)
    for key, value in join_changes.items():
        assert outcome(**derived, join={"source": table, key: value}) != joined, key
    for key, change in changes.items():
        beside, value = change if isinstance(change, tuple) else ({}, change)
        before = outcome(**base | beside) if beside else plain
        assert outcome(**base | beside | {key: value}) != before, key


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"infer": True, "fields": {"numbr": None}}, "Did you mean 'number'"),
        ({"fields": {"tokens": {"kind": "tokens", "dtype": "uint16"}}}, "dtype has no effect"),
        ({"fields": {"number": "number"}, "groups_cross_splits": True}, "groups_cross_splits has no effect"),
        ({"fields": {"number": "number"}, "raw_text": False}, "raw_text has no effect"),
    ],
)
def test_a_key_with_nothing_to_act_on_is_refused(outcome, keys, message):
    assert message in outcome(**keys)
