"""Runs the code of the README and the tutorial as it stands, in this process."""

import re
import shlex
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import soundfile
import transformers

from jaxdata.cli import main

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = {0: "zero", 3: "three", 7: "seven"}


def follow(page):
    """Runs the page's jaxdata commands and Python, and saves its YAML as run.yaml. Gives the names that it defined."""
    names = {"__name__": "page"}
    for language, text in re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(), re.S):
        if language == "yaml":
            Path("run.yaml").write_text(text)
        elif language == "python":
            exec(text.replace("max_steps=80", "max_steps=2"), names)
        elif language == "sh":
            for program, *arguments in (shlex.split(line, comments=True) for line in text.splitlines()):
                if program == "jaxdata":
                    assert not main(arguments, standalone_mode=False)
    return names


@pytest.fixture
def newcomer(tmp_path, monkeypatch):
    """Works in a folder with six made-up clips, and with a tiny model under the name of the real one."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        huggingface_hub.hf_hub_download("kyutai/mimi", "model.safetensors")
    except OSError as error:
        pytest.skip(str(error))
    monkeypatch.chdir(tmp_path)
    tokenizer.save_pretrained(MODEL)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(MODEL)

    Path("clips/wavs").mkdir(parents=True)
    lines = ["file_name,text,speaker"]
    for digit, word in WORDS.items():
        for pitch, speaker in {110: "george", 150: "jackson"}.items():
            name = f"wavs/{digit}_{speaker}_0.wav"
            seconds = np.arange(2400 + 200 * digit) / 8000
            soundfile.write(f"clips/{name}", np.sin(2 * np.pi * pitch * (1 + digit) * seconds) / 2, 8000)
            lines.append(f"{name},{word},{speaker}")
    Path("clips/metadata.csv").write_text("\n".join(lines))


def test_the_readme_gives_packed_batches(newcomer):
    names = follow("README.md")
    assert names["state"] and np.asarray(names["batch"]["segment_ids"]).max() > 1


def test_the_tutorial_ends_with_sound(newcomer):
    names = follow("docs/tutorial.md")
    assert names["smol"].config.vocab_size == 49152 + 8 * 2048
    np.testing.assert_array_equal(
        names["layout"].decode(names["generated"]), names["dataset"].by_id("7_george_0")["codes"]
    )
    frames = len(names["layout"].decode(names["generated"]))
    assert soundfile.info("seven.wav").frames == frames * 1920 > 0
    assert soundfile.info("seven_smol.wav").frames > 0
    assert soundfile.info("recorded.wav").duration == pytest.approx(0.48)
