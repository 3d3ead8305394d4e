import re

import jax
import numpy as np
import pytest
import transformers
from click.testing import CliRunner

import jaxdata
from jaxdata.audio import comparison
from jaxdata.checkup import codecs, workload
from jaxdata.checkup.with_jax import blockwise_attention
from jaxdata.checkup.with_torch import WithTorch
from jaxdata.cli.check import check
from jaxdata.torch import Loader


@pytest.fixture(autouse=True)
def smallest(monkeypatch):
    size = workload.TrialSize(rows=8, length=16, width=8, layers=1, steps=8, long_rows=32, long_length=256)
    monkeypatch.setattr(workload, "ON_CPU", size)


def test_the_check_prints_each_trial_for_jax_and_torch():
    result = CliRunner().invoke(check, ["--only=jax", "--only=torch"], catch_exceptions=False)
    assert result.exit_code == 0 and "JAX on 8 x cpu" in result.output and "torch on cpu" in result.output
    for row in (r"16 of 16 batches +ok", r"[\d.]+% of a \d+ ms step", r"[\d.]+ ms, and [\d.]+ ms when balanced"):
        assert len(re.findall(row, result.output)) == 2


def test_the_check_fails_if_a_buffer_is_reused_too_early(monkeypatch):
    def through_ten_buffers(self, pipeline):
        ring = {}
        for step, batch in enumerate(Loader(pipeline)):
            yield {name: ring.setdefault((step % 10, name), each.clone()).copy_(each) for name, each in batch.items()}

    monkeypatch.setattr(WithTorch, "batches", through_ten_buffers)
    result = CliRunner().invoke(check, ["--only=torch"])
    assert result.exit_code == 1 and "FAILED" in result.output


def test_a_codec_is_compared_with_its_owners_or_skipped_with_the_reason(tmp_path, monkeypatch):
    sizes = {"hidden_size": 8, "num_filters": 2, "codebook_size": 16, "num_lstm_layers": 1, "target_bandwidths": [1.5]}
    transformers.EncodecModel(transformers.EncodecConfig(**sizes)).save_pretrained(tmp_path)
    monkeypatch.setattr(comparison, "CODECS", (str(tmp_path), "nobody/absent", "nobody/small"))
    monkeypatch.setitem(codecs._SMALL, "nobody/small", {"model_type": "encodec"} | sizes)
    output = CliRunner().invoke(check, ["--only=codecs"], catch_exceptions=False).output
    assert re.search(r"\d+ times real time, and its owner's \d+; 100.00% of codes equal +ok", output)
    assert "skipped: the weights of nobody/absent are not on this machine" in output
    assert re.search(r"nobody/small, with random weights .* 100.00% of codes equal +ok", output)


def test_the_timed_kernel_is_attention_within_documents():
    segments = np.array([np.repeat([1, 2, 3, 0], [3, 14, 1, 14]), np.repeat([1, 2], 16)])
    states = np.random.default_rng(0).standard_normal((2, 32, 2, 4), np.float32)
    expected = jax.nn.dot_product_attention(states, states, states, mask=jaxdata.jax.attention_mask(segments))
    np.testing.assert_allclose(blockwise_attention(states, segments, 8), expected, atol=1e-5)
