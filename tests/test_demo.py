import re
import runpy
import subprocess
import sys
import wave
from pathlib import Path

import jax
import numpy as np
import pytest
import yaml
from click.testing import CliRunner
from flax import nnx

import converters
import jaxdata
from jaxdata.cli import main
from jaxdata.conventions import HuggingFace
from jaxdata.demo.channels import Channels
from jaxdata.demo.model import TinyModel
from jaxdata.layouts import PRESETS
from tests import fixtures

ROOT = Path(__file__).parents[1]
CODEBOOKS = {"orpheus": 7, "llasa": 1, "neutts": 1, "cosyvoice": 1, "moshi": 16}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """Its folder and what it printed."""
    folder = tmp_path_factory.mktemp("demo")
    command = [sys.executable, "-m", "jaxdata", "demo", "--output", "tour"]
    return folder, subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_the_demo_learns_and_resumes_with_the_same_batches_and_losses(demo):
    first, last = map(float, re.search(r"loss (\S+) at the first step, (\S+) at the last", demo[1]).groups())
    assert last < first / 2 and "on 4 CPU devices" in demo[1]
    compared = re.findall(r"^ +\d+  (\S+  \w{8}) +(\S+  \w{8})$", demo[1], re.M)
    assert len(set(compared)) > 3 and all(unbroken == resumed for unbroken, resumed in compared)


def test_the_demo_leaves_a_folder_with_files_alone(demo):
    result = CliRunner().invoke(main, ["demo", "--output", str(demo[0])])
    assert result.exit_code == 1 and "is not empty" in result.stderr


def test_the_code_in_the_page_on_inspecting_runs(demo, monkeypatch):
    monkeypatch.chdir(demo[0])
    page = (ROOT / "docs/inspecting.md").read_text()
    commands = [line.partition("#")[0].split()[1:] for line in page.splitlines() if line.startswith("jaxdata ")]
    assert commands[0] == ["demo", "--output", "tour"]
    for arguments in commands[1:]:
        assert CliRunner().invoke(main, arguments, catch_exceptions=False).exit_code == 0, arguments
    for code in re.findall(r"```python\n(.*?)```", page, re.S):
        exec(code, {})


def test_the_example_trains_and_resumes_where_it_stopped(tmp_path):
    rows = [
        row | {"latents": np.sin(row["codes"][:, :1] + [0, 0.1, 0.2])} for row in fixtures.clips(40, frames=(8, 12))
    ]
    fixtures.write(tmp_path / "data", rows, {"text": {"kind": "tokens"}, "latents": {"kind": "latents", "width": 3}})
    config = {"sources": ["data"], "layout": "latent", "batch": {"rows": 8, "length": 24}}
    (tmp_path / "pipeline.yaml").write_text(yaml.safe_dump(config))
    script = runpy.run_path(ROOT / "examples/train.py")["main"]

    def train(*arguments):
        small = ["epochs=null", "--width=16", "--layers=1", "--learning-rate=0.02"]
        return CliRunner().invoke(script, [str(tmp_path / "pipeline.yaml"), *small, *arguments], catch_exceptions=False)

    unbroken, saved = train("--steps=21").stdout.splitlines(), f"--checkpoints={tmp_path / 'checkpoints'}"
    assert float(unbroken[-1].split()[-1]) < 0.9 * float(unbroken[0].split()[-1])
    assert train("--steps=11", saved).stdout.splitlines() + train("--steps=21", saved).stdout.splitlines() == unbroken
    refused = train("seed=1", saved)
    assert refused.exit_code == 1 and "seed" in refused.stderr
    refused = train("--layers=2", saved)
    assert refused.exit_code == 1 and "does not load into this model" in refused.stderr


WITH_WAVEFORMS = ("waveform", "whisper", "qwen2_audio", "qwen2_5_omni", "qwen3_omni", "gemma4", "ultravox")


@pytest.mark.parametrize("name", [name for name in PRESETS if name not in (*WITH_WAVEFORMS, "preference")])
def test_the_model_takes_every_preset(tmp_path, name):
    width = CODEBOOKS.get(name, 4)
    codes = {"kind": "codes", "codebook_size": 16, "axes": "frames_first", "frame_rate": 25}
    fields = {key: {"kind": "tokens", "from": "text"} for key in ("text", "text_after_reference", "description")}
    fields |= {"codes": codes, "latents": {"kind": "latents", "axes": "frames_first"}}
    if name == "moshi":
        fields["words"] = {"kind": "words", "tokenizer": "bytes"}
    rows = [
        {
            "text": [50, 60],
            "codes": row["codes"],
            "latents": row["codes"] / 3,
            "words": [["a", [0, 0.1], "SPEAKER_MAIN"]],
        }
        for row in fixtures.clips(3, frames=(8, 9), codebooks=width, size=16)
    ]
    converters.convert({"source": iter(rows), "output": str(tmp_path / "data"), "fields": fields})
    moss = {"\n": 1, "assistant\n": 2}
    neutts = ["user: Convert the text to speech:", "\nassistant:", "speech_0", "text_prompt_start", "text_prompt_end"]
    neutts = [*neutts, "speech_generation_start", "speech_generation_end"]
    neutts = {name: 2000 + 100 * number for number, name in enumerate(neutts)}
    specials = {"moss_local": moss, "moss_delay": moss, "neutts": neutts, "moshi": {"pad": 300, "epad": 301}}.get(
        name, {}
    )
    pipeline = jaxdata.Pipeline.from_config(
        {
            "sources": [str(tmp_path / "data")],
            "layout": {"name": name, "specials": specials},
            "batch": {"rows": 2, "length": 96},
        }
    )
    loss = jax.eval_shape(
        lambda batch: TinyModel(Channels.of(pipeline), 8, 1, nnx.Rngs(0))(batch, jax.random.key(0)),
        pipeline.batch_at(0),
    )
    assert (loss.total.shape, loss.total.dtype, loss.terms.dtype) == ((), np.float32, np.int32)


def test_neither_the_model_nor_a_convention_takes_a_waveform(tmp_path):
    with wave.open(str(tmp_path / "clip.wav"), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(200))
    rows = iter([{"audio": (tmp_path / "clip.wav").read_bytes()}])
    fields = {"audio": {"kind": "audio", "sample_rate": 8000}}
    pytest.importorskip("av")
    converters.convert({"source": rows, "output": str(tmp_path / "data"), "fields": fields})
    config = {"sources": [str(tmp_path / "data")], "layout": "waveform", "batch": {"rows": 1, "length": 128}}
    for taker in (Channels.of, HuggingFace):
        with pytest.raises(jaxdata.ConfigError, match=r"this layout gives (a waveform|audio)"):
            taker(jaxdata.Pipeline.from_config(config))
