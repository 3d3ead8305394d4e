"""Data that does not suit a layout is named: streams that drift apart, and codes of another codec."""

import numpy as np
import pytest

import converters
import jaxdata
from jaxdata.layouts.engine.bound import BoundLayout
from jaxdata.layouts.presets import resolve
from jaxdata.rules import Rules
from tests.fixtures import write
from tests.runs import pipeline, state_at


def streams(folder, rates, lengths):
    fields = {
        name: {"kind": "codes", "width": 1, "size": 8, "frame_rate": rate}
        for name, rate in zip("ab", rates, strict=True)
    }
    rows = [{"id": "even", "a": [1] * 4, "b": [2] * 4}, {"id": "odd", "a": [1] * lengths[0], "b": [2] * lengths[1]}]
    return write(folder, rows, fields)


def stack(**keys):
    return {"parts": [{"stack": [{"codes": name, "pattern": "parallel"} for name in "ab"], **keys}]}


@pytest.mark.parametrize(
    ("rates", "lengths", "message"),
    [
        ((25, 50), (4, 4), "'a' of .* takes 25 positions a second, and 'b' takes 50"),
        ((25, 25), (6, 4), "'odd' .* has 6 frames of 'a' and 4 of 'b'"),
        ((None, None), (4, 9), "'odd' .* has 4 frames of 'a' and 9 of 'b'"),
    ],
)
def test_streams_that_do_not_keep_time_are_refused_unless_that_is_meant(tmp_path, rates, lengths, message):
    path = streams(tmp_path, rates, lengths)
    with pytest.raises(jaxdata.ConfigError, match=message):
        pipeline(path, layout=stack()).batch_at(0)
    assert pipeline(path, layout=stack(aligned=False)).batch_at(0)["audio_mask"].sum() == 4 + max(lengths)


def test_streams_may_be_a_frame_apart_and_the_check_is_no_part_of_a_state(tmp_path):
    path = streams(tmp_path, (25, 25), (5, 4))
    checked, unchecked = pipeline(path, layout=stack()), pipeline(path, layout=stack(aligned=False))
    assert checked.batch_at(0)["audio_mask"].sum() == 9
    assert state_at(checked, 0) == state_at(unchecked, 0)


@pytest.mark.parametrize(
    ("preset", "width", "size", "right", "wrong"),
    [
        ("kani", 4, 1024, "nvidia/nemo-nano-codec-22khz-0.6kbps-12.5fps", "facebook/encodec_24khz"),
        ("orpheus", 7, 2048, "hubertsiuzdak/snac_24khz", "kyutai/mimi"),
        ("orpheus", 7, 2048, "snac-0123abcd", "dac-0123abcd"),
        ("orpheus", 7, 2048, "my own", "acme/other"),
        ("llasa", 1, 65536, "HKUSTAudio/xcodec2-hf", "neuphonic/neucodec"),
    ],
)
def test_a_preset_whose_ids_mean_one_codec_refuses_another(tmp_path, preset, width, size, right, wrong):
    def dataset(name, codec):
        fields = {"text": {"kind": "tokens"}, "codes": {"kind": "codes", "width": width, "size": size, "codec": codec}}
        return write(tmp_path / name, [{"id": "x", "text": [1], "codes": np.ones((2, width))}], fields)

    expected = pipeline(dataset("right", right), layout=preset).batch_at(0)["input_ids"]
    with pytest.raises(jaxdata.ConfigError, match=f"has codes of {wrong}.*add `codec: {wrong}`"):
        pipeline(dataset("wrong", wrong), layout=preset)
    meant = pipeline(str(tmp_path / "wrong"), layout={"name": preset, "codec": wrong})
    np.testing.assert_array_equal(meant.batch_at(0)["input_ids"], expected)


@pytest.mark.parametrize("options", [{}, {"audio_channels": 2}])
def test_stereo_musicgen_alternates_left_and_right(tmp_path, options):
    frame = [100, 101, 102, 103, 200, 201, 202, 203]
    fields = {"codes": {"kind": "codes", "width": 8, "size": 2048, "channels": 2}}
    path = write(tmp_path, [{"id": "x", "codes": [frame] * 9}], fields)
    run = pipeline(path, layout={"name": "musicgen", **options}, mode="pad")
    inputs = run.batch_at(0)["input_ids"][0]
    assert inputs[2].tolist() == [100, 200, 101, 201, *[2048] * 4]
    assert run.layout.decode(inputs[1:]).tolist() == [frame] * 9
    released = resolve({"name": "musicgen", **options}, jaxdata.open(path).snapshot, Rules(only=()))
    assert released.parts[0].order is None


def test_a_null_text_is_refused_only_where_its_part_is_there(tmp_path):
    text, codes = {"kind": "tokens", "optional": True}, {"kind": "codes", "width": 1, "size": 8, "optional": True}
    rows = [
        {"id": "one", "text": [1], "codes": [1]},
        {"id": "two", "text": [1], "codes": [1], "text_2": [], "codes_2": [2]},
    ]
    fields = {"text": text, "codes": codes, "text_2": text, "codes_2": codes}
    run = pipeline(write(tmp_path / "good", rows, fields), layout="csm")
    kept = jaxdata.Pipeline.from_config(
        {"sources": [str(tmp_path / "good")], "layout": "csm", "batch": {"rows": 4, "length": 256}},
        transform=lambda example, _: example,
    )
    assert run.batch_at(0)["audio_mask"].sum() == kept.batch_at(0)["audio_mask"].sum() == 6
    rows[0]["codes_2"] = [3]
    with pytest.raises(jaxdata.ConfigError, match=r"'one' .* has 'codes_2' and a null in 'text_2'"):
        pipeline(write(tmp_path / "bad", rows, fields), layout="csm").batch_at(0)


def test_chats_without_replies_give_prompts_and_are_not_trained_on(tmp_path):
    template = "{% for m in messages %}{{ m.content }}{% endfor %}{% if add_generation_prompt %}>{% endif %}"
    text = {"kind": "chat", "from": "prompt", "chat_template": template, "prompt_only": True, "eos": 0}
    rows = [{"prompt": [{"role": "user", "content": "hi"}]}]
    converters.convert({"source": iter(rows), "output": str(tmp_path), "tokenizer": "bytes", "fields": {"text": text}})
    run = pipeline(str(tmp_path), layout="text")
    assert len(run.layout.prompt(jaxdata.open(tmp_path)[0])["inputs"]) == 3
    with pytest.raises(jaxdata.ConfigError, match="holds prompts without replies"):
        run.batch_at(0)


@pytest.mark.parametrize(
    ("keys", "message"), [({"eos": 8}, "end with 7 already"), ({"special_tokens": True}, "no tokenizer")]
)
def test_an_option_of_the_text_preset_that_cannot_act_is_refused(tmp_path, keys, message):
    path = write(tmp_path, [{"id": "x", "text": [1, 7]}], {"text": {"kind": "tokens", "eos": 7, "holds_eos": True}})
    assert pipeline(path, layout={"name": "text", "eos": 7}).batch_at(0)["targets"][0, :2].tolist() == [7, -100]
    with pytest.raises(jaxdata.ConfigError, match=message):
        pipeline(path, layout={"name": "text", **keys})


def test_a_released_run_is_spared_the_new_refusals(tmp_path):
    snapshot = jaxdata.open(streams(tmp_path, (25, 50), (6, 4))).snapshot
    layout = resolve(stack() | {"specials": {"unused": 1}, "normalize": False}, snapshot)
    with pytest.raises(jaxdata.ConfigError):
        BoundLayout(layout, snapshot)
    bound = BoundLayout(layout, snapshot, rules=Rules(only=()))
    assert not any(each.broken(np.array([[6, 4]])).any() for each in bound.requirements)
