"""Layouts with channels of their own: Qwen3-TTS and Fish-Speech in plain YAML, sides of any kind, and a user's part."""

from pathlib import Path

import numpy as np
import pytest
import yaml

import jaxdata
from jaxdata.fields import ArrayField
from jaxdata.layouts import ApplyLayout, Layout, Text
from jaxdata.layouts.engine.channels import Channel
from jaxdata.layouts.engine.instructions import copy
from jaxdata.layouts.engine.spans import Size, Spans
from jaxdata.layouts.parts import Part
from tests.fixtures import clips, write
from tests.layouts.test_golden import golden
from tests.runs import all_segments, pipeline, unpack

FIELDS = {"text": {"kind": "tokens", "size": 1000}, "codes": {"kind": "codes", "width": 2, "size": 16}}


def ready(name):
    return yaml.safe_load((Path(__file__).parents[2] / "configs" / f"{name}.yaml").read_text())["layout"]


def speech(folder, texts, codes, size):
    rows = [{"id": str(n), "text": text, "codes": own} for n, (text, own) in enumerate(zip(texts, codes, strict=True))]
    fields = {
        "text": {"kind": "tokens", "size": 7000},
        "codes": {"kind": "codes", "width": len(codes[0][0]), "size": size},
    }
    return write(folder, rows, fields)


@pytest.mark.parametrize("mode", ["pad", "pack"])
@pytest.mark.parametrize("case", golden("qwen3_tts")["cases"], ids=lambda case: case["name"])
def test_qwen3_tts(tmp_path, case, mode):
    texts, codes = (
        [each["text_ids"][0][3:] for each in case["inputs"]],
        [each["audio_codes"] for each in case["inputs"]],
    )
    run = pipeline(speech(tmp_path, texts, codes, 2048), layout=ready("qwen3_tts"), mode=mode, length=60)
    for segment, found in unpack(run):
        number = int(segment.id)
        for name, expected in case["expected"].items():
            if name != "attention_mask" or mode == "pad":
                np.testing.assert_array_equal(found[name], np.array(expected[number])[: segment.positions], name)
        assert segment.positions == len(texts[number]) + len(codes[number]) + 11
    batch = run.batch_at(0)
    padding = batch["segment_ids"] == 0
    assert all((array[padding] == (-100 if "labels" in name else 0)).all() for name, array in batch.items())

    layout, whole = run.layout, run.layout({"text": texts[0], "codes": codes[0]})
    prompt = layout.prompt({"text": texts[0]})
    length = len(texts[0]) + 10
    assert prompt.keys() == whole.keys() - {"codec_0_labels"}
    assert all(np.array_equal(array, whole[name][:length]) for name, array in prompt.items())
    first = whole["input_ids"][length:, 1]
    assert all(layout.allowed(position)[token] for position, token in enumerate(first))
    assert [np.flatnonzero(layout.allowed(position)[2048:]).tolist() for position in (0, 1)] == [[], [4198 - 2048]]
    assert layout.allowed(0, "codes").shape == (16, 2048)
    frames = np.column_stack([first, whole["codec_ids"][length:, 1:]])  # as the model gives them
    for generated in (frames, whole["codec_ids"][length:], {name: array[length:] for name, array in whole.items()}):
        assert layout.decode(generated).tolist() == codes[0]


@pytest.mark.parametrize("case", golden("fish_speech")["cases"], ids=lambda case: case["name"])
def test_fish_speech(tmp_path, case):
    params, rows = golden("fish_speech")["params"], case["inputs"]["rows"]
    texts = [params["pieces"][f"<|speaker:user|> {row['text']}"] for row in rows]
    codes = [np.transpose(row["codes"]).tolist() for row in rows]
    specials = {
        piece: ids[0] if len(ids) == 1 else ids for piece, ids in params["pieces"].items() if "user" not in piece
    }
    layout = ready("fish_speech") | {"specials": specials | {"<|semantic:0|>": params["semantic_begin_id"]}}
    length = len(case["expected"]["attention_masks"][0])
    run = pipeline(speech(tmp_path, texts, codes, 1024), layout=layout, mode="pad", rows=len(rows), length=length)
    batch, order = run.batch_at(0), [int(segment.id) for segment in all_segments(run)]
    for name, expected in case["expected"].items():
        np.testing.assert_array_equal(np.moveaxis(batch[name], 1, -1), np.array(expected)[order], name)

    prompt = run.layout.prompt({"text": texts[0]})["inputs"]
    assert prompt[:, 0].tolist() == [11, 12, *texts[0], 4, 22, 23]
    generated = batch["labels"][order.index(0), len(prompt) - 1 :]
    assert run.layout.decode(generated).tolist() == codes[0]
    assert np.flatnonzero(run.layout.allowed(1)).tolist() == [4, *range(5000, 6024)]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    rows = clips(24, speakers=4, frames=(1, 6), codebooks=2, size=16)
    for row in rows:
        row["image"] = np.arange(len(row["text"]) * 9).reshape(-1, 9) * 3 % 256
    fields = FIELDS | {"image": {"kind": "array", "dtype": "uint8", "width": 9}}
    return write(tmp_path_factory.mktemp("channels"), rows, fields), {row["id"]: row for row in rows}


def test_any_part_writes_a_literal_into_a_channel_of_any_type(data):
    layout = {
        "channels": {"gain": {"dtype": "float32", "shape": 2, "padding": -1.5}, "kind": {"label": True, "padding": 9}},
        "parts": [
            {"tokens": [1, 2], "write": {"gain": [0.25, 0.5], "kind": 5}},
            {"text": "text", "write": {"kind": 6}, "loss": False},
            {"codes": "codes", "pattern": "parallel", "write": {"gain": 2, "kind": 7, "audio_mask": False}},
        ],
        "labels": "shifted",
    }
    for segment, found in unpack(pipeline(data[0], layout=layout)):
        text, frames = (len(data[1][segment.id][name]) for name in ("text", "codes"))
        assert found["gain"].tolist() == [[each] * 2 for each in [0.25, 0.5, *[-1.5] * text, *[2] * (frames - 1)]]
        assert found["kind"].tolist() == [5, *[9] * text, *[7] * frames]
        assert not found["audio_mask"].any()


def test_a_side_holds_codes_and_the_reference(data):
    voice = {"parts": [{"codes": "codes", "reference": True, "pattern": "parallel"}], "arrays": {"voice": "codes"}}
    layout = {"parts": [{"tokens": 7, "when": "reference"}, {"text": "text"}, {"codes": "codes", "offset": 2000}]}
    layout["sides"] = {"voice": voice | {"length": 8}}
    run = pipeline(data[0], layout=layout, reference="same_group", dropout={"reference": 0.3})
    seen = list(unpack(run, dict.fromkeys(["voice", "voice_segment_ids", "voice_positions"], "voice")))
    assert len(seen) == 24 and 0 < sum(segment.reference is None for segment, _ in seen) < 24
    for segment, found in seen:
        assert found["voice"].tolist() == (data[1][segment.reference]["codes"].tolist() if segment.reference else [])
        assert (found["input_ids"][0] == 7) == bool(segment.reference)


def test_each_turn_comes_as_text_or_as_audio(data):
    path, rows = data
    turn = [{"choice": [[{"text": "text"}], [{"codes": "codes", "offset": 2000, "stride": 0}]]}, {"tokens": 1999}]
    run = pipeline(path, layout={"parts": [{"repeat": turn}]}, context={"by": "group", "turns": 3}, length=30, epochs=3)
    ids, kinds = list(rows), set()
    for segment, found in unpack(run):
        turns = np.split(found["input_ids"], np.flatnonzero(found["input_ids"] == 1999) + 1)[:-1]
        for id, tokens in zip(ids[ids.index(segment.id) + 1 - len(turns) :], turns, strict=False):
            assert tokens[:-1].tolist() in (rows[id]["text"].tolist(), (rows[id]["codes"].ravel() + 2000).tolist())
        kinds.add(tuple(tokens[0] >= 2000 for tokens in turns[-2:]))
    assert kinds >= {(False, False), (False, True), (True, False), (True, True)}


def test_a_choice_that_opens_another_has_a_draw_of_its_own(data):
    inner = {"choice": [[{"tokens": 1}], [{"tokens": 2}]]}
    layout = ApplyLayout({"parts": [{"choice": [[inner], [{"tokens": 3}]]}, {"text": "text"}]}, jaxdata.open(data[0]))
    assert {layout({"id": str(id), "text": [5]})["input_ids"][0] for id in range(60)} == {1, 2, 3}


class Pixels(Part):
    key = "pixels"
    pixels: str
    token: int | str = 0

    def bind(self, binder):
        image = binder.read(self.pixels, ArrayField)
        channel = Channel("pixels", np.float32, (image.field.width,), padding=-1)
        return Spans([binder.span({channel: copy(image.stored)}, Size(image.slot), token=self.token)])


def captions(data, image: str = "image", marker: int = 1001):
    return Layout(parts=[Pixels(image, token=marker, loss=False), Text("text")])


@pytest.mark.parametrize(
    "layout",
    [
        {
            "parts": [{f"{__name__}:Pixels": "image", "token": "eye", "loss": False}, {"text": "text"}],
            "specials": {"eye": 1002},
        },
        {"name": f"{__name__}:captions", "marker": 1002},
    ],
)
def test_a_config_names_a_users_part_or_preset(data, layout):
    for segment, found in unpack(pipeline(data[0], layout=layout)):
        image, text = data[1][segment.id]["image"].tolist(), data[1][segment.id]["text"].tolist()
        assert found["pixels"].dtype == np.float32 and found["pixels"].tolist() == image + [[-1] * 9] * len(text)
        assert found["input_ids"].tolist() == [1002] * len(image) + text
        assert found["labels"].tolist() == [-100] * len(image) + text


@pytest.mark.parametrize(
    ("part", "keys", "message"),
    [
        ({"write": {"codek": 1}}, {"channels": {"codec": {}}}, "Did you mean 'codec'"),
        ({"write": {"positions": 1}}, {}, "no channel"),
        ({"write": {"text_mask": 3}}, {}, "writes 3 into 'text_mask', which is bool"),
        ({"write": {"tokens": 0.5}}, {}, "writes 0.5 into 'tokens', which is int"),
        ({"write": {"tokens": [1, 2]}}, {}, "A list needs a part with as many literal tokens"),
        ({"write": {"tables": 1}}, {}, "`write: tables` has no effect"),
        ({"into": "gain"}, {"channels": {"gain": {"dtype": "float32"}}}, "`into` needs a channel of single integers"),
        ({}, {"channels": {"tokens": {"dtype": "bool"}}}, "'tokens' as int and as bool"),
        ({}, {"arrays": {"x": "tokens+token_labels"}}, "all labels or all inputs"),
        ({}, {"arrays": {"x": "tokens", "y": "token_lables"}}, "Did you mean 'token_labels'"),
        ({}, {"counters": False}, "`mode: pad`"),
        ({}, {"sides": {"x": {"parts": [{"text": "text"}], "values": ["a"]}}}, "not to its side 'x'"),
        ({}, {"name": "text"}, "found both"),
    ],
)
def test_a_wrong_channel_is_named(data, part, keys, message):
    with pytest.raises(jaxdata.ConfigError, match=message):
        pipeline(data[0], layout={"parts": [{"text": "text"} | part], **keys})
