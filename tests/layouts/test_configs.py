"""Every preset has a config, and every config gives batches."""

from pathlib import Path

import numpy as np
import pytest
import tokenizers
import yaml

import converters
import jaxdata
from jaxdata.layouts import PRESETS
from jaxdata.store.format.tokenizer import load_tokenizer
from tests import oracle
from tests.fixtures import clips

CONFIGS = Path(__file__).parents[2] / "configs"
CODECS = {name: each[1:3] for name, each in oracle.PRESETS.items()}
CODECS |= {"moshi": (16, 2048), "cosyvoice": (1, 6561), "glm_4_voice": (1, 16384), "qwen3_tts": (16, 2048)}
FIRST_CODES = {"llasa": "s_0", "neutts": "speech_0", "glm_4_voice": "audio_0", "fish_speech": "semantic:0"}
MARKERS = [
    *oracle.HIGGS,
    *(
        f"{task}_{edge}"
        for task in ("TEXT_PROMPT", "TEXT_UNDERSTANDING", "SPEECH_GENERATION")
        for edge in ("START", "END")
    ),
    *("startoftranscript", "en", "transcribe", "notimestamps", "endoftext", "user", "assistant"),
    *("im_end", "end_of_text", "AUDIO", "audio_pad"),
]


@pytest.mark.parametrize("name", sorted({*PRESETS, *(path.stem for path in CONFIGS.glob("*.yaml"))}))
def test_a_ready_config_gives_batches(tmp_path, name):
    codebooks, size = CODECS.get(name, CODECS["higgs_v3"])
    tokenizer = tokenizers.Tokenizer.from_buffer(load_tokenizer("bytes")[2])
    tokenizer.add_special_tokens([f"<|{each}|>" for each in (*MARKERS, FIRST_CODES.get(name, "unused"))])
    tokenizer.add_special_tokens(["<|audio>", "<audio|>"] * (name == "gemma4"))
    if name == "voxcpm":  # its markers are 101 to 104
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"hello": 0}, "hello"))
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    text = {"kind": "text", "from": "words", "tokenizer": str(tmp_path / "tokenizer.json"), "eos": 0}
    codes = {"kind": "codes", "from": "codes", "codebook_size": size, "axes": "frames_first", "frame_rate": 25}
    fields = dict.fromkeys(["text", "text_after_reference", "description", "question"], text)
    fields |= {"codes": codes, "ref_codes": codes, "latents": {"kind": "latents", "axes": "frames_first"}}
    fields["words"] = {"kind": "words", "from": "alignments", "tokenizer": text["tokenizer"]}
    columns = {"words": "hello", "alignments": [["hello", [0, 0.1], "SPEAKER_MAIN"]]}
    if name in ("waveform", "whisper"):
        fields["audio"], columns["audio"] = "audio", {"array": np.zeros(99, np.float32), "sampling_rate": 16000}
    if name == "preference":
        fields = {half: {"kind": "tokens", "from": "ids", "loss_mask": "mask"} for half in ("chosen", "rejected")}
        columns |= {"ids": [5, 6, 7], "mask": [0, 1, 1]}
    rows = clips(9, frames=(5, 9), codebooks=codebooks, size=size)
    rows = [row | columns | {"latents": row["codes"] / 3} for row in rows]
    converters.convert({"source": iter(rows), "output": str(tmp_path / "data"), "group": "group", "fields": fields})

    file = CONFIGS / f"{name}.yaml"
    sources = range(len(yaml.safe_load(file.read_text())["sources"]))
    overrides = [f"sources.{number}.path={tmp_path / 'data'}" for number in sources]
    pipeline = jaxdata.Pipeline.from_config(file, [*overrides, "epochs=1", "batch.rows=2"])
    assert pipeline.shares(pipeline.num_steps)[0].examples == 9
    assert all(batch.get("segment_ids", batch.get("attention_mask")).any() for batch in pipeline.host_batches())
