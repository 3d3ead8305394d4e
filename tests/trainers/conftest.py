"""Each of these tests needs a trainer that has an environment of its own: `make test-trainers` runs them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import converters

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def config(tmp_path):
    """Documents that count upwards, so that a model can learn something. Every token is below 64."""
    rng = np.random.default_rng(0)
    rows = ({"text": 2 + (rng.integers(62) + np.arange(rng.integers(1, 25))) % 62} for _ in range(200))
    converters.convert({"source": rows, "output": str(tmp_path / "data"), "fields": {"text": "tokens"}})
    keys = {
        "sources": ["data"],
        "layout": {"name": "text", "eos": 1},
        "batch": {"rows": 4, "length": 64},
        "epochs": None,
    }
    (tmp_path / "run.yaml").write_text(json.dumps(keys))
    return tmp_path / "run.yaml"


@pytest.fixture
def pairs_config(tmp_path):
    """Pairs whose chosen reply has low tokens, and whose rejected reply has high ones."""
    rng, ranges = np.random.default_rng(0), {"prompt": (2, 64), "good": (2, 8), "bad": (58, 64)}
    rows = ({name: rng.integers(*ranges[name], rng.integers(2, 8)) for name in ranges} for _ in range(200))
    converters.convert({"source": rows, "output": str(tmp_path / "data"), "fields": dict.fromkeys(ranges, "tokens")})
    layout = {"parts": [{"text": "prompt", "loss": False}, {"text": "good"}], "pair": {"good": "bad"}}
    keys = {"sources": ["data"], "layout": layout, "batch": {"mode": "pad", "rows": 4, "length": 16}}
    (tmp_path / "run.yaml").write_text(json.dumps(keys))
    return tmp_path / "run.yaml"


@pytest.fixture
def run_example():
    def run(name, *arguments, devices):
        offline = {"DECOUPLE_GCLOUD": "TRUE", "HF_HUB_OFFLINE": "1", "NO_GCE_CHECK": "true"}
        environment = os.environ | offline | {"JAX_NUM_CPU_DEVICES": str(devices)}
        command = [sys.executable, EXAMPLES / name, *map(str, arguments)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-5000:]
        return done.stdout

    return run
