"""The outputs of Moshi's, CosyVoice's, VoxCPM's and CSM's own code, through `convert` and `Pipeline`."""

import numpy as np
import pytest
import tokenizers

import jaxdata
import jaxdata.views
from tests.layouts.test_golden import TOKENS, both_modes, by_id, byte_tokenizer, codes, convert, golden
from tests.runs import pipeline, unpack


def cases(name, *left_out):
    chosen = [case for case in golden(name)["cases"] if case["name"] not in left_out]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case["name"])


def word_tokenizer(path):
    """The golden files' table of words and their ids. A word's characters are split evenly among its ids."""
    pieces = {"hi": 101, "the": 102, "re": 103, "a": 104, "l": 105, "o": 106, "n": 107, "g": 108}
    pieces |= {"ok": 109, "y": 110, "es": 111}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(pieces, "a"))
    pattern = tokenizers.Regex("|".join(sorted(pieces, key=len, reverse=True)))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(pattern, "isolated")
    tokenizer.save(str(path))
    return str(path)


def call(folder, alignments, frames):
    """A dataset of one call with these `[frames, 16]` codes, and another that has words."""
    words = {"kind": "words", "from": "alignments", "tokenizer": word_tokenizer(folder / "t.json"), "optional": True}
    rows = [
        {"id": "x", "alignments": alignments, "codes": np.asarray(frames).tolist()},
        {"id": "other", "alignments": [["a", [0, 1], "SPEAKER_MAIN"]], "codes": [[1] * 16]},
    ]
    return convert(folder, rows, {"words": words, "codes": codes(16, 2048, frame_rate=12.5)})


@both_modes
@cases("moshi_windows")
def test_moshi_windows(tmp_path, case, mode):
    given, expected = case["inputs"], np.array(case["expected"]["codes"]).T
    own = np.concatenate(given["channel_codes"]).T
    earlier = round(given["start_sec"] * 12.5)
    path = call(tmp_path, given["alignments"], np.concatenate([np.zeros((earlier, 16), int), own]))
    run = pipeline(path, layout="moshi", mode=mode, length=len(expected), too_long="split", shuffle=False)
    found = [arrays for segment, arrays in unpack(run) if segment.id == "x"][-1]

    # Upstream's text runs on past the end of the audio. Here it is padding there.
    np.testing.assert_array_equal(found["codes"], expected[: len(own)])
    np.testing.assert_array_equal(found["labels"][1:], expected[1 : len(own), :9])
    batch = run.batch_at(0)
    assert (batch["codes"][batch["segment_ids"] == 0] == -1).all()


@both_modes
@cases("moshi_text_stream")
def test_moshi_text_streams(tmp_path, case, mode):
    options, expected = case["inputs"]["options"], case["expected"]["text"]
    words = {
        "words": "words",
        "pad": 3,
        "before_word": 0,
        "speaker": 0 if options.get("keep_main_only") else None,
        "queue": options.get("keep_and_shift", False),
        "in_word": options.get("in_word_padding"),
        "turn_tokens": (1, 2) if options.get("use_bos_eos") else None,
        "advance": options.get("audio_delay", 0),
    }
    layout = {"parts": [{"stack": [words, {"codes": "codes", "pattern": "parallel"}]}], "pad": -1}
    path = call(tmp_path, case["inputs"]["alignments"], np.ones((len(expected), 16), int))
    assert by_id(path, mode, layout=layout)["x"]["input_ids"].tolist() == expected


def test_text_that_trails_the_audio_begins_with_padding(tmp_path):
    path = call(tmp_path, [["there", [0.1, 0.3], "SPEAKER_MAIN"]], np.ones((9, 16), int))
    found = by_id(path, "pad", layout={"name": "moshi", "advance": -0.32})["x"]
    assert found["codes"][:, 0].tolist() == [-1, -1, -1, -1, 0, 102, 103, 3, 3]
    assert found["labels"][:, 0].tolist() == [-100] * 4 + [0, 102, 103, 3, 3]


def test_a_random_crop_keeps_the_streams_together(tmp_path):
    # Word w starts in frame 4 w + 1, and each frame's codes are its number.
    alignments = [["hi", [0.32 * word + 0.1, 0.32 * word + 0.2], "SPEAKER_MAIN"] for word in range(50)]
    path = call(tmp_path, alignments, np.arange(200).repeat(16).reshape(200, 16))
    run, firsts = pipeline(path, layout="moshi", mode="pad", length=12, crop=12, epochs=30), set()
    for found in (arrays["codes"] for segment, arrays in unpack(run) if segment.id == "x"):
        frames = found[0, 1] + np.arange(12)
        assert (found[:, 1:] == frames[:, None]).all()
        assert ((found[:, 0] == 101) == (frames % 4 == 1)).all()
        firsts.add(frames[0])
    assert len(firsts) > 20


@both_modes
@cases("cosyvoice")
def test_cosyvoice(tmp_path, case, mode):
    given, expected = case["inputs"], case["expected"]
    row = {"id": "x", "text": given["text"], "codes": [[code] for code in given["speech"]], "instruct": [0]}
    layout = {"name": "cosyvoice", "bistream": float(given["coin"] < 0.5)}
    if given["model"] != "Qwen2LM":
        row["instruct"], layout = given["instruct"], layout | {"version": 3, "instruction": "instruct"}
    path = convert(tmp_path, [row], {"text": TOKENS, "instruct": TOKENS, "codes": codes(1, 6561)})
    found = by_id(path, mode, layout=layout)["x"]
    assert found["input_ids"].tolist() == expected["input_ids"]
    assert found["input_table"].tolist() == expected["input_table"]
    assert found["labels"].tolist() == [-100 if target == -1 else target for target in expected["target"]]


@both_modes
@cases("voxcpm", "cut_loses_stop")
def test_voxcpm(tmp_path, case, mode):
    def frames(samples):
        return np.pad(samples, (0, len(samples) % 2)).reshape(-1, 2).astype(float).tolist() or None

    given, expected = case["inputs"]["rows"], case["expected"]
    rows = [
        {"id": str(number), "text": row["text"], "latents": frames(row["audio"]), "voice": frames(row["reference"])}
        for number, row in enumerate([*given, {"text": [1], "audio": [1], "reference": [1]}])
    ]
    latents = {"kind": "latents", "dim": 2, "axes": "frames_first"}
    path = convert(tmp_path, rows, {"text": TOKENS, "latents": latents, "voice": latents | {"optional": True}})
    layout = {"name": "voxcpm", "is_prompt": given[0]["is_prompt"]}
    run = pipeline(path, layout=layout, mode=mode, reference={"codes": "voice"})
    found = {segment.id: arrays for segment, arrays in unpack(run)}
    for number in range(len(given)):
        length = np.add(expected["text_mask"][number], expected["audio_mask"][number]).sum()
        for name, array in expected.items():
            own = found[str(number)]["positions" if name == "position_ids" else name]
            np.testing.assert_array_equal(own, array[number][:length], err_msg=name)
    batch = run.batch_at(0)
    assert not any(array[batch["segment_ids"] == 0].any() for array in batch.values())


def test_voxcpms_markers_may_lie_among_its_tokenizers_own_tokens(tmp_path):
    fields = {"text": {"kind": "text", "tokenizer": "bytes"}, "latents": {"kind": "latents", "dim": 1}}
    path = convert(tmp_path, [{"id": "a", "text": "hi", "latents": [[0.5], [1.5]]}], fields)
    assert pipeline(path, layout="voxcpm").batch_at(0)["text_tokens"][0, :5].tolist() == [*b"hi", 101, 0, 102]


def conversations(folder, given):
    specials = {"<|begin_of_text|>": 128000, "<|end_of_text|>": 128001}
    tokenizer = tokenizers.Tokenizer.from_file(byte_tokenizer(folder / "t.json", specials=specials))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|begin_of_text|> $A <|end_of_text|>", special_tokens=list(specials.items())
    )
    tokenizer.save(str(folder / "t.json"))
    rows = [
        {"id": f"{call}-{number}", "call": str(call), "turn": number, **turn}
        for call, turns in enumerate(given)
        for number, turn in enumerate(turns)
        if turn.get("codes")
    ]
    text = {"kind": "text", "template": "[{speaker}]{text}", "tokenizer": str(folder / "t.json")}
    return convert(folder, rows[::-1], {"text": text, "codes": codes(4, 2048), "call": "string", "turn": "number"})


@both_modes
@cases("csm_turns", "last_turn_text_only")
def test_csm_with_any_number_of_turns(tmp_path, case, mode):
    given, expected = (
        case["inputs"],
        {name: np.array(each) for name, each in case["expected"].items() if "cut" not in name},
    )
    layout = {"name": "csm", "depth_decoder_labels_ratio": given["depth_decoder_labels_ratio"]}
    context = {"by": "call", "order": "turn", "windows": True}
    found = by_id(conversations(tmp_path, given["rows"]), mode, layout=layout, context=context)
    for number, turns in enumerate(given["rows"]):
        own, kept = found[f"{number}-{len(turns) - 1}"], expected["attention_mask"][number] > 0
        frames, labels = expected["frame_codes"][number][kept], expected["labels"][number][kept]
        np.testing.assert_array_equal(own["input_ids"], expected["input_ids"][number][kept])
        np.testing.assert_array_equal(own["frame_codes"], frames)
        np.testing.assert_array_equal(own["labels"][:, 0], labels[:, 0])

        # Which frames lose their depth labels is drawn, so only their number and their form are compared.
        thinned = (own["labels"][:, 0] >= 0) & (own["labels"][:, 1:] == -100).all(axis=1)
        assert thinned.sum() == (expected["processor_labels"][number] == -101).sum()
        assert (own["input_ids"][thinned] == 128002).all()
        np.testing.assert_array_equal(own["labels"][~thinned], np.where(frames < 0, -100, frames)[~thinned])


def test_a_csm_prompt_has_the_earlier_turns_and_the_text_to_speak(tmp_path):
    (case,) = (case for case in golden("csm_turns")["cases"] if case["name"] == "last_turn_text_only")
    path, last = conversations(tmp_path, case["inputs"]["rows"]), case["inputs"]["rows"][0][-1]
    example = {"context": [jaxdata.open(path)[0]], "text": {"speaker": last["speaker"], "text": last["text"]}}
    prompt = pipeline(path, layout="csm").layout.prompt(example)
    assert prompt["input_ids"].tolist() == case["expected"]["input_ids"][0]
    assert prompt["frame_codes"].tolist() == case["expected"]["frame_codes"][0]


def test_every_frame_is_as_likely_to_keep_its_depth_labels(tmp_path):
    path = convert(tmp_path, [{"id": "x", "text": [1], "codes": [[5, 6]] * 16}], {"text": TOKENS, "codes": codes(2, 8)})
    run = pipeline(path, layout={"name": "csm", "depth_decoder_labels_ratio": 0.25}, mode="pad", rows=2000, epochs=2000)
    kept = run.batch_at(0)["labels"][:, 1:17, 1] == 6
    assert (kept.sum(axis=1) == 4).all()
    np.testing.assert_allclose(kept.mean(axis=0), 0.25, atol=0.04)


def test_a_call_is_the_same_alone_through_a_transform_and_in_the_outline(tmp_path):
    path = call(tmp_path, [["there", [0.1, 0.3], "SPEAKER_MAIN"]], np.ones((9, 16), int))
    config = {"sources": [path], "layout": "moshi", "shuffle": False, "batch": {"mode": "pad", "rows": 2, "length": 9}}
    run = jaxdata.Pipeline.from_config(config, transform=lambda example, _: example)
    assert run.batch_at(0)["codes"][0, :, 0].tolist() == [0, 102, 103, 3, 3, 3, 3, 3, 3]
    np.testing.assert_array_equal(run.layout(jaxdata.open(path)[0])["codes"], run.batch_at(0)["codes"][0])
    (segment,) = jaxdata.views.step(config, 0)["rows"][0]["segments"]
    assert segment["parts"] == [{"kind": "audio", "name": "words + codes", "positions": 9}]
