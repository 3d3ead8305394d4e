"""Every key of a layout and of every part gives other batches or is refused."""

import copy

import numpy as np
import pytest
import tokenizers

import converters
import jaxdata
from jaxdata.layouts import Layout
from jaxdata.layouts.layout import DeclaredChannel
from jaxdata.layouts.parts.base import KINDS, Part
from jaxdata.store.format.tokenizer import load_tokenizer
from tests.runs import pipeline

TEXT, END = {"text": "text"}, {"tokens": 300}
AS_TOKENS = {"codes": "codes", "offset": 400}
PARALLEL, DELAYED = ({"codes": "codes", "pattern": pattern} for pattern in ("parallel", "delayed"))
CHAT = {"audio_chat": "chat", "clips": ["audio"], "marker": "<a>", "samples_per_position": 400}
CLIPS = {"clips": ["audio"], "samples": 1800}

ONLY_CHECK = {
    "codec": "refuses codes of another codec",
    "default_specials": "is for datasets without a tokenizer",
    "tokens.ordinary": "lets the tokenizer's ordinary tokens through",
    "text.required": "refuses an empty text",
    "text.transcript": "refuses a crop",
    "stack.aligned": "refuses streams that drift apart",
    "clips.chunked": "lets a longer clip through",
    "table": "lets ids be shared, and shows only in the channel `tables`",
}
"""The keys that may change nothing, with what they are for. `test_a_key_that_only_checks_does_check` shows that."""

LAYOUT = {
    "parts": [END, TEXT],
    "channels": {"more": {}},
    "arrays": {"x": "tokens", "y": "token_labels"},
    "labels": "shifted",
    "drop_last": True,
    "loss": "audio",
    "pad": 299,
    "audio_pad": 9,
    "specials": {"<a>": 298},
    "default_specials": {"<a>": 298},
    "along": ["weights"],
    "pair": {"text": "other"},
    "values": ["score"],
    "presence": True,
    "normalize": False,
    "dtype": "bfloat16",
    "first_codebooks": 2,
    "codec": "snac",
    "packs": False,
    "depth_label_share": 0.5,
    "counters": False,
    "length": 77,
    "sides": {"more": {"parts": [TEXT], "arrays": {"z": "tokens"}}},
}
COMMON = {
    "loss": False,
    "when": "sometimes",
    "unless": "sometimes",
    "table": 1,
    "into": "second",
    "write": {"second": 7},
}
PARTS = {
    "tokens": (END, {"tokens": 301, "ordinary": True}),
    "string": ({"string": "a"}, {"string": "b"}),
    "text": (TEXT, {"text": "other", "reference": True, "special_tokens": True, "required": True, "transcript": False}),
    "codes": (
        AS_TOKENS,
        {"codes": "worse", "reference": True, "pattern": "flat", "codebooks": 3, "first_codebooks": 2, "channel": 1}
        | {"offset": 500, "stride": 20, "drop_repeats": "frame", "order": [1, 0, 2, 3], "delays": [0, 2, 4, 6]}
        | {"before": 17, "after": 18, "end": 19, "token": 301, "tail_token": 302},
    ),
    "latents": (
        {"latents": "latents"},
        {"latents": "codes", "reference": True, "token": 301, "text": "text", "timings": "text", "patch": 2},
    ),
    "audio": ({"audio": "audio"}, {"audio": "audio_b", "reference": True, "token": 301}),
    "words": (
        {"words": "words", "pad": 301},
        {"words": "text", "pad": 302, "before_word": 303, "in_word": 304, "speaker": None, "turn_tokens": [305, 306]}
        | {"queue": True, "advance": 0.2},
    ),
    "fim": (
        {"fim": "text", "tokens": [301, 302, 303]},
        {"fim": "other", "rate": 1, "suffix_first": 1, "tokens": [304, 305, 306]},
    ),
    "audio_chat": (
        CHAT,
        {"audio_chat": "text", "clips": ["audio_b"], "marker": 1, "samples_per_position": 100, "round_up": 399}
        | {"chunk": 700, "token": 301, "around": [302, 303]},
    ),
    "clips": (CLIPS, {"clips": ["audio_b"], "samples": 2000, "chunked": True}),
    "section": ({"section": [TEXT]}, {"section": [END, TEXT]}),
    "repeat": ({"repeat": [TEXT]}, {"repeat": [END, TEXT], "turns": "earlier"}),
    "choice": ({"choice": [[TEXT], [END]]}, {"choice": [[END], [TEXT]], "weights": [0, 1]}),
    "stack": ({"stack": [TEXT, PARALLEL]}, {"stack": [END, PARALLEL], "aligned": False}),
    "interleave": (
        {"interleave": [TEXT, AS_TOKENS], "ratio": [1, 30]},
        {"interleave": [AS_TOKENS, TEXT], "ratio": [2, 1], "strict": True, "before_rest": [END], "round_label": 301},
    ),
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("keys"), np.random.default_rng(0)
    tokenizer = tokenizers.Tokenizer.from_buffer(load_tokenizer("bytes")[2])
    tokenizer.add_special_tokens(["<a>"])
    special = [("<a>", tokenizer.token_to_id("<a>"))]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(single="<a> $A", special_tokens=special)
    tokenizer.save(str(folder / "t.json"))
    words = [["hello", [0.2, 0.3], "SPEAKER_MAIN"], ["a", [0.3, 0.7], "SPEAKER_MAIN"], ["b", [0.9, 1], "OTHER"]]
    rows = []
    for number in range(8):
        codes, sound = np.repeat(rng.integers(0, 16, (6, 4)), 2, axis=0), rng.uniform(-1, 1, 1700).astype(np.float32)
        row = {"text": f"no {number}", "other": "else", "sometimes": "x" * (number % 2), "chat": [5, special[0][1], 6]}
        row |= {"codes": codes, "worse": codes[::-1], "latents": codes / 3, "weights": [1.0] * 4, "score": number}
        row |= {
            name: {"array": sound[:size], "sampling_rate": 16000} for name, size in (("audio", 1700), ("audio_b", 900))
        }
        rows.append(row | {"words": words})
    text, frames = (
        {"kind": "text", "tokenizer": str(folder / "t.json"), "eos": 0},
        {"axes": "frames_first", "frame_rate": 10},
    )
    fields = {name: dict(text) for name in ("text", "other", "sometimes")}
    fields |= {name: {"kind": "codes", "codebook_size": 16, **frames} for name in ("codes", "worse")}
    fields |= {"latents": {"kind": "latents", **frames}, "weights": {"kind": "array", "per": "text"}, "score": "number"}
    fields |= {
        "audio": "audio",
        "audio_b": "audio",
        "chat": "tokens",
        "words": {"kind": "words", "tokenizer": text["tokenizer"]},
    }
    converters.convert({"source": iter(rows), "output": str(folder / "data"), "fields": fields})
    return str(folder / "data")


def outcome(path, layout, **config):
    """The bytes of the first batch, or None if the layout is refused."""
    try:
        batch = pipeline(path, layout=copy.deepcopy(layout), rows=8, length=2000, **config).batch_at(0)
    except (jaxdata.ConfigError, jaxdata.DataError):
        return None
    return {name: (array.shape, array.tobytes()) for name, array in batch.items()}


def without_effect(path, before, changes, **config):
    """The names of the changed layouts that give the batch of the layout `before`."""
    unchanged = outcome(path, before, **config)
    assert unchanged is not None
    return {name for name, layout in changes.items() if outcome(path, layout, **config) == unchanged}


def test_the_tables_have_every_key():
    assert LAYOUT.keys() == Layout.model_fields.keys() and COMMON.keys() == Part.model_fields.keys()
    kinds = {key: kind for key, kind in KINDS.items() if kind.__module__.startswith("jaxdata.")}
    own = {key: kind.model_fields.keys() - COMMON.keys() for key, kind in kinds.items()}
    assert {key: values.keys() for key, (_, values) in PARTS.items()} == own


@pytest.mark.parametrize("parts", [[TEXT], [TEXT, AS_TOKENS], [TEXT, PARALLEL], [TEXT, {"latents": "latents"}]])
def test_each_key_of_a_layout(path, parts):
    before = {"parts": parts}
    assert (
        without_effect(path, before, {key: before | {key: value} for key, value in LAYOUT.items()}) <= ONLY_CHECK.keys()
    )


def test_each_key_of_a_channel(path):
    values = {"dtype": "float32", "shape": 2, "padding": 3, "label": True}
    assert values.keys() == DeclaredChannel.model_fields.keys()
    layout = {"parts": [TEXT | {"write": {"more": 1}}], "channels": {"more": {}}}
    assert not without_effect(
        path, layout, {key: layout | {"channels": {"more": {key: values[key]}}} for key in values}
    )


@pytest.mark.parametrize(
    ("kind", "part"), [*((kind, part) for kind, (part, _) in PARTS.items()), ("codes", PARALLEL), ("codes", DELAYED)]
)
def test_each_key_of_a_part(path, kind, part):
    def layout(part):
        parts = [{"text": "other"}, {"stack": [part, PARALLEL]} if kind == "words" else part]
        return {"parts": parts, "channels": {"second": {}}}

    changes = {f"{kind}.{key}": layout(part | {key: value}) for key, value in PARTS[kind][1].items()}
    changes |= {key: layout(part | {key: value}) for key, value in COMMON.items()}
    assert without_effect(path, layout(part), changes) <= ONLY_CHECK.keys()


@pytest.mark.parametrize(
    ("before", "after", "config"),
    [
        ([TEXT, {"tokens": 65}], [TEXT, {"tokens": 65, "ordinary": True}], {}),
        ([{"text": "sometimes", "required": True}, END], [{"text": "sometimes"}, END], {}),
        ([TEXT, AS_TOKENS], [TEXT | {"transcript": False}, AS_TOKENS], {"crop": 3}),
        ([TEXT, {"codes": "codes"}], [TEXT, {"codes": "codes", "table": 1}], {}),
        ([TEXT, CLIPS | {"samples": 500}], [TEXT, CLIPS | {"samples": 500, "chunked": True}], {}),
    ],
)
def test_a_key_that_only_checks_does_check(path, before, after, config):
    """`test_refusals.py` shows it for `aligned` and `codec`."""
    assert outcome(path, {"parts": before}, **config) is None
    assert outcome(path, {"parts": after}, **config) is not None
