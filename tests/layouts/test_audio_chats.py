"""Chats with clips, against each model's own processor and a tiny random model of its class."""

import numpy as np
import pytest
import tokenizers

import converters
import jaxdata
from jaxdata.layouts import audio_chat_inputs
from jaxdata.store.format.tokenizer import load_tokenizer
from tests.runs import pipeline, unpack

MARKERS = {
    "qwen2_audio": "<|AUDIO|>",
    "qwen2_5_omni": "<|AUDIO|>",
    "qwen3_omni": "<|audio_pad|>",
    "gemma4": "<|audio|>",
    "ultravox": "<|audio|>",
}
OTHERS = ["<end>", "<|audio>", "<audio|>", "<start>", "<stop>", "<image>", "<video>", "<|video|>"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ 'BEFORE MARKER AFTER' if p.type == 'audio' else p.text }}{% endfor %}{% endif %}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
LENGTHS = [(), (1600,), (1601, 959), (1279, 1281, 1280), (15999,), (16161, 4000), (481, 961), (640,), (17281,)]
CLIPS = [[np.random.default_rng(n).integers(-9000, 9000, n) / 32768 for n in lengths] for lengths in LENGTHS]
SIDE = dict.fromkeys(["audio", "audio_lengths", "clips_segment_ids", "clips_positions"], "clips")


def written(preset):
    """What the chat's template writes for a clip."""
    return MARKERS[preset] if preset in ("gemma4", "ultravox") else f"<start>{MARKERS[preset]}<stop>"


def rendered(preset, number):
    return (
        "user:"
        + "".join(f"{written(preset)}{k}?" for k in range(len(CLIPS[number])))
        + f"Say<end>assistant:No. {number}<end>"
    )


def chats(folder, preset, clips=CLIPS):
    tokenizer = tokenizers.Tokenizer.from_buffer(load_tokenizer("bytes")[2])
    tokenizer.add_special_tokens([MARKERS[preset], *OTHERS])
    tokenizer.save(str(folder / "tokenizer.json"))
    rows = []
    for number, own in enumerate(clips):
        content = []
        for k, clip in enumerate(own):
            audio = {"array": np.float32(clip), "sampling_rate": 16000}
            content += [{"type": "audio", "audio": audio}, {"type": "text", "text": f"{k}?"}]
        user = {"role": "user", "content": [*content, {"type": "text", "text": "Say"}]}
        rows.append({"id": str(number), "messages": [user, {"role": "assistant", "content": f"No. {number}"}]})
    text = {"kind": "chat", "from": "messages", "tokenizer": str(folder / "tokenizer.json"), "eos": "<end>"}
    text["chat_template"] = TEMPLATE.replace("BEFORE MARKER AFTER", written(preset))
    config = {"source": iter(rows), "output": str(folder / "data"), "id": "id", "fields": {"text": text}}
    assert converters.convert(config).written == len(rows)
    return str(folder / "data"), tokenizer


@pytest.fixture(scope="module", params=["qwen2_audio", "qwen2_5_omni", "qwen3_omni", "gemma4"])
def data(request, tmp_path_factory):
    return request.param, *chats(tmp_path_factory.mktemp(request.param), request.param)


def processor(preset, tokenizer):
    transformers = pytest.importorskip("transformers")
    tokens = {"audio_token": MARKERS[preset], "audio_bos_token": "<start>", "audio_eos_token": "<stop>"}
    tokens |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "image_token": "<image>", "video_token": "<video>"}
    tokens |= dict.fromkeys(["vision_bos_token", "vision_eos_token", "boi_token", "eoi_token"], "<video>")
    fast = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<end>", extra_special_tokens=tokens
    )
    names = {
        "qwen2_audio": "Qwen2Audio",
        "qwen2_5_omni": "Qwen2_5Omni",
        "qwen3_omni": "Qwen3OmniMoe",
        "gemma4": "Gemma4",
    }

    class WithoutImages(getattr(transformers, f"{names[preset]}Processor")):
        def check_argument_for_proper_class(self, *_):
            pass

    features = (
        transformers.Gemma4AudioFeatureExtractor() if preset == "gemma4" else transformers.WhisperFeatureExtractor(128)
    )
    images = {} if preset == "qwen2_audio" else {"image_processor": None, "video_processor": None}
    return WithoutImages(feature_extractor=features, tokenizer=fast, **images)


def test_ids_masks_and_features_equal_the_processors(data):
    preset, path, tokenizer = data
    process = processor(preset, tokenizer)
    run = pipeline(path, layout={"name": preset, "seconds": 2}, length=200, batch={"side_lengths": {"clips": 5}})
    padding = {} if preset in ("qwen2_audio", "gemma4") else {"padding": "max_length", "max_length": 32000}
    seen = []
    for segment, found in unpack(run, SIDE):
        number = int(segment.id)
        clips = [np.float32(clip) for clip in CLIPS[number]]
        expected = process(
            text=[rendered(preset, number)], audio=clips or None, audio_kwargs=padding, return_tensors="np"
        )
        assert found["input_ids"].tolist() == expected["input_ids"][0].tolist()
        assert (found["audio_mask"] == (found["input_ids"] == tokenizer.token_to_id(MARKERS[preset]))).all()
        assert tokenizer.decode(found["labels"][found["labels"] >= 0].tolist(), False) == f"No. {number}<end>"
        assert found["audio_lengths"].tolist() == list(LENGTHS[number])
        seen.append(number)
        if not clips:
            continue
        features = audio_chat_inputs({name: array[None] for name, array in found.items()}, preset)
        if preset == "gemma4":
            mask = expected["input_features_mask"]
            np.testing.assert_array_equal(features["input_features_mask"][:, : mask.shape[1]], mask)
            np.testing.assert_array_equal(features["mm_token_type_ids"], expected["mm_token_type_ids"])
            ours, theirs = features["input_features"][features["input_features_mask"]], expected["input_features"][mask]
        else:
            np.testing.assert_array_equal(features["feature_attention_mask"], expected["feature_attention_mask"])
            ours, theirs = features["input_features"], expected["input_features"]
        np.testing.assert_allclose(ours, theirs, atol=2e-3)
    assert sorted(seen) == list(range(len(CLIPS)))


def tiny_model(preset, marker):
    transformers = pytest.importorskip("transformers")
    text = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
    audio = {
        "d_model": 16,
        "encoder_layers": 1,
        "encoder_attention_heads": 2,
        "encoder_ffn_dim": 16,
        "num_mel_bins": 128,
    }
    if preset == "qwen2_audio":
        config = transformers.Qwen2AudioConfig(audio_config=audio, text_config=text, audio_token_index=marker)
        return transformers.Qwen2AudioForConditionalGeneration(config)
    if preset == "gemma4":
        text |= {
            "head_dim": 16,
            "global_head_dim": 16,
            "vocab_size_per_layer_input": 300,
            "hidden_size_per_layer_input": 4,
        }
        audio = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}
        config = transformers.Gemma4Config(text_config=text, audio_config=audio, audio_token_id=marker)
        return transformers.Gemma4ForConditionalGeneration(config)
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    keys = {"audio_config": audio | {"output_dim": 32}, "text_config": text, "vision_config": vision}
    if preset == "qwen2_5_omni":
        config = transformers.Qwen2_5OmniThinkerConfig(**keys, audio_token_index=marker)
        return transformers.Qwen2_5OmniThinkerForConditionalGeneration(config)
    text |= {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    keys["audio_config"]["downsample_hidden_size"] = 4
    config = transformers.Qwen3OmniMoeThinkerConfig(**keys, audio_token_id=marker)
    return transformers.Qwen3OmniMoeThinkerForConditionalGeneration(config)


def test_a_packed_row_has_the_loss_of_its_chats_alone(data):
    torch = pytest.importorskip("torch")
    preset, path, tokenizer = data
    torch.manual_seed(0)
    model, process = tiny_model(preset, tokenizer.token_to_id(MARKERS[preset])).eval(), processor(preset, tokenizer)
    model.config.audio_start_token_id = tokenizer.token_to_id("<start>")
    model.config.vision_start_token_id = tokenizer.token_to_id("<video>")
    run = pipeline(
        path, layout={"name": preset, "seconds": 2}, rows=1, length=250, filter={"id": {"in": ["0", "2", "5"]}}
    )
    batch = run.batch_at(0)
    batch = {
        name: torch.from_numpy(array.astype(np.int64) if array.dtype.kind == "i" else array)
        for name, array in batch.items()
    }
    assert batch["segment_ids"].max() == 3

    def losses(labels, inputs):
        logits = model(**inputs).logits[0, :-1]
        return torch.nn.functional.cross_entropy(logits, labels[1:], reduction="none")

    with torch.no_grad():
        packed, total = (
            losses(batch["labels"][0], audio_chat_inputs(batch, preset)),
            model(**audio_chat_inputs(batch, preset)).loss,
        )
        assert total.item() == pytest.approx(packed.sum().item() / (batch["labels"] >= 0).sum().item(), rel=1e-4)
        for number, segment in enumerate(run.segments(0)[0], 1):
            own, clips = batch["segment_ids"][0] == number, [np.float32(clip) for clip in CLIPS[int(segment.id)]]
            padding = {} if preset in ("qwen2_audio", "gemma4") else {"padding": "max_length", "max_length": 32000}
            alone = process(
                text=[rendered(preset, int(segment.id))], audio=clips or None, audio_kwargs=padding, return_tensors="pt"
            )
            expected = losses(batch["labels"][0, own], alone).sum().item()
            assert packed[own[1:]].sum().item() == pytest.approx(expected, rel=1e-3)


def test_ultravox_cuts_long_clips_into_chunks_and_tells_where_each_begins(tmp_path):
    path, tokenizer = chats(tmp_path, "ultravox", [[], [np.zeros(2561), np.zeros(480_161)], [np.zeros(2560)]])
    run = pipeline(
        path, layout="ultravox", mode="pad", rows=3, length=300, shuffle=False, batch={"side_lengths": {"clips": 4}}
    )
    batch = run.batch_at(0)
    features = audio_chat_inputs(batch, "ultravox")
    assert features["audio_values"].shape == (4, 128, 3000)
    assert features["audio_lens"].tolist() == [17, 3000, 2, 16]
    assert features["audio_token_len"].tolist() == [2, 188, 1, 1]
    assert features["audio_token_start_idx"].tolist() == [5, 9, 197, 5]
    assert features["audio_batch_size"].tolist() == [0, 3, 1]
    assert (batch["input_ids"][batch["audio_mask"]] == tokenizer.token_to_id("<end>")).all()
    with pytest.raises(jaxdata.ConfigError, match="not known to keep packed examples apart"):
        pipeline(path, layout="ultravox", length=300)


def test_ultravox_gets_the_features_of_whispers_extractor_as_its_processor_calls_it(tmp_path):
    transformers = pytest.importorskip("transformers")
    path, _ = chats(tmp_path, "ultravox")
    batch = pipeline(path, layout="ultravox", mode="pad", rows=len(CLIPS), length=300, shuffle=False).batch_at(0)
    ours = audio_chat_inputs(batch, "ultravox")
    keys = {"padding": "longest", "pad_to_multiple_of": 160, "truncation": False, "return_attention_mask": True}
    clips = [np.float32(clip) for own in CLIPS for clip in own]
    # The longest clip of a call is mirrored at its end, where all others are followed by silence.
    theirs = transformers.WhisperFeatureExtractor(128)([*clips, np.zeros(20_000)], sampling_rate=16_000, **keys)
    frames = np.sum(theirs.attention_mask, axis=1)[:-1]
    assert ours["audio_lens"].tolist() == frames.tolist()
    assert ours["audio_token_len"].tolist() == np.ceil(frames / 16).tolist()
    for mine, expected, count in zip(ours["audio_values"], theirs.input_features[:-1], frames, strict=True):
        np.testing.assert_allclose(mine[:, :count], expected[:, :count], atol=1e-3)


def test_prompts_static_features_and_refusals(tmp_path):
    jax = pytest.importorskip("jax")
    path, tokenizer = chats(tmp_path, "qwen3_omni")
    layout = {"name": "qwen3_omni", "seconds": 1}
    with pytest.raises(jaxdata.ConfigError, match=r"has a clip of 1.* samples in 'audio', and the layout takes 16000"):
        pipeline(path, layout=layout)
    run = pipeline(path, layout=layout, too_long="skip", rows=1, batch={"side_lengths": {"clips": 4}})
    assert run.left_out == [{"too_long": 2}]

    example = jaxdata.open(path).by_id("2")
    prompt, whole = run.layout.prompt(example), run.layout(example)
    assert prompt["input_ids"].tolist() == whole["input_ids"][: (whole["labels"] >= 0).argmax()].tolist()
    assert tokenizer.decode(prompt["input_ids"].tolist()).endswith("assistant:") and prompt["audio"].shape == (2, 16000)

    batch = run.batch_at(0)
    static = jax.jit(lambda batch: audio_chat_inputs(batch, "qwen3_omni", static=True))(batch)
    used = np.asarray(static["feature_attention_mask"]).any(axis=1)
    assert used.tolist() == (batch["audio_lengths"][0] > 0).tolist()
    np.testing.assert_allclose(
        static["input_features"][used], audio_chat_inputs(batch, "qwen3_omni")["input_features"], atol=1e-3
    )

    with pytest.raises(jaxdata.ConfigError, match="a first axis"):
        audio_chat_inputs(whole, "qwen3_omni")
    with pytest.raises(jaxdata.DataError, match=r"has the marker '<image>' 0 times, and . clips"):
        pipeline(path, layout={"name": "qwen3_omni", "marker": "<image>"}).batch_at(0)
