"""Runs the code in the pipeline's pages."""

import io
import json
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

import jaxdata
from tests.fixtures import clips

ROOT = Path(__file__).parents[1]


def blocks(page):
    return re.findall(r"```(yaml|sh|python)\n(.*?)```", (ROOT / page).read_text(), re.S)


def shell(command, folder):
    path = f"PATH={Path(sys.executable).parent}:$PATH"
    subprocess.run(["bash", "-ec", f"{path}\n{command}"], cwd=folder, check=True)


@pytest.fixture(scope="module")
def newcomer(tmp_path_factory):
    """A folder with shards, and the dataset that the pages read."""
    folder = tmp_path_factory.mktemp("manual")
    (folder / "shards").mkdir()
    with tarfile.open(folder / "shards/a.tar", "w") as tar:
        for row in clips(300, frames=(9, 30), size=2048):
            members = {"json": json.dumps({"text": "a word", "speaker": row["group"], "duration": 1.5}).encode()}
            for name, array in {"codes": row["codes"], "latents": np.float16(row["codes"] / 7)}.items():
                np.save(file := io.BytesIO(), array)
                members[f"{name}.npy"] = file.getvalue()
            for suffix, data in members.items():
                member = tarfile.TarInfo(f"{row['id']}.{suffix}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
    options = "--tokenizer openai-community/gpt2 group=json.speaker fields.codes.codebook_size=2048"
    shell(f"jaxdata convert shards/*.tar --output data/speech {options}", folder)
    return folder


@pytest.mark.parametrize(
    "page", ["docs/layouts.md", "docs/parts.md", "docs/pods.md", "docs/resuming.md", "docs/config.md"]
)
def test_the_code_of_a_page_runs(newcomer, monkeypatch, page):
    monkeypatch.chdir(newcomer)
    names = {}
    for language, text in blocks(page):
        if language == "yaml":
            Path("run.yaml").write_text(text)
            assert jaxdata.Pipeline.from_config("run.yaml").batch_at(0)["segment_ids"].any()
        elif language == "python":
            exec(text, names)
