"""Kernels for long rows, fed from `segment_ids`, against attention over each document alone."""

import itertools

import jax
import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import jaxdata
from jaxdata.torch import block_mask, cumulative_lengths

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

LENGTHS = [[1, 127, 1, 100], [256], [128, 128], []]
"""The documents of each row. Padding fills it up to 256."""
SEGMENTS = np.array([np.repeat([*range(1, len(row) + 1), 0], [*row, 256 - sum(row)]) for row in LENGTHS], np.int32)
QUERY, KEY, VALUE = np.random.default_rng(0).standard_normal((3, 4, 256, 2, 16), np.float32)


def each_document_alone(query, key, value, causal):
    """Of torch tensors, `[rows, length, heads, head_dim]`."""
    rows = []
    for row, lengths in enumerate(LENGTHS):
        pieces = [each[row].transpose(0, 1).split([*lengths, 256 - sum(lengths)], 1) for each in (query, key, value)]
        attend = torch.nn.functional.scaled_dot_product_attention
        rows.append(torch.cat([attend(*piece, is_causal=causal) for piece in zip(*pieces, strict=True)], 1))
    return torch.stack(rows).transpose(1, 2)


@pytest.mark.parametrize("causal", [True, False])
def test_splash_attention_and_its_gradients(causal):
    def attend(*inputs):
        return jaxdata.jax.splash_attention(*inputs, SEGMENTS, causal=causal, block=128, interpret=True)

    outputs, backward = jax.vjp(attend, QUERY, KEY, VALUE)
    tensors = [torch.tensor(each, requires_grad=True) for each in (QUERY, KEY, VALUE)]
    expected = each_document_alone(*tensors, causal)
    np.testing.assert_allclose(outputs, expected.detach(), atol=1e-5)
    expected.backward(torch.tensor(KEY))
    np.testing.assert_allclose(backward(KEY), [each.grad for each in tensors], atol=1e-4)


def test_splash_attention_under_shard_map_lowers_for_a_tpu_with_its_gradients():
    mesh, rows = jax.make_mesh((4,), ("data",)), jax.P("data")
    attend = jax.shard_map(jaxdata.jax.splash_attention, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
    states, segments = jax.device_put((np.tile(QUERY, 8), SEGMENTS), jax.NamedSharding(mesh, rows))
    with jax.set_mesh(mesh):
        step = jax.jit(jax.value_and_grad(lambda *inputs: attend(*inputs).sum(), (0, 1, 2)))
        lowered = step.trace(states, states, states, segments).lower(lowering_platforms=("tpu",)).as_text()
    assert lowered.count("tpu_custom_call") == 3 and "all_gather" not in lowered


def test_splash_attention_refuses_a_length_that_its_blocks_do_not_divide():
    with pytest.raises(jaxdata.ConfigError, match="Found 200 and 200"):
        jaxdata.jax.splash_attention(QUERY[:, :200], KEY[:, :200], VALUE[:, :200], SEGMENTS[:, :200])


@pytest.mark.parametrize("causal", [True, False])
def test_flex_attention(causal):
    tensors = [torch.tensor(each) for each in (QUERY, KEY, VALUE)]
    mask = block_mask(torch.tensor(SEGMENTS), causal)
    with torch.compiler.set_stance("force_eager"):
        outputs = flex_attention(*(each.transpose(1, 2) for each in tensors), block_mask=mask).transpose(1, 2)
    torch.testing.assert_close(outputs, each_document_alone(*tensors, causal))


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("length", [5, 64, 70])
def test_the_blocks_are_those_that_torch_finds_in_the_dense_mask(causal, length):
    """Without a GPU's compiler, FlexAttention ignores the blocks, so the test above cannot see them."""
    rng = np.random.default_rng(length)
    segments = torch.tensor(1 + (rng.random((40, length)) < rng.random((40, 1)) ** 3).cumsum(1))
    segments[torch.arange(length) >= torch.tensor(rng.integers(0, 2 * length, (40, 1)))] = 0
    dense = jaxdata.torch.attention_mask(segments, causal)
    expected = create_block_mask(lambda row, _, q, k: dense[row, 0, q, k], 40, None, length, length, "cpu", 8)
    found = block_mask(segments, causal, block=8)
    for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"):
        torch.testing.assert_close(getattr(found, name), getattr(expected, name))


def test_cumulative_lengths_part_documents_rows_and_padding():
    borders, longest = cumulative_lengths(torch.tensor(SEGMENTS))
    assert borders.tolist() == [0, *itertools.accumulate([1, 127, 1, 100, 27, 256, 128, 128, 256])]
    assert (borders.dtype, longest) == (torch.int32, 256)


@pytest.mark.parametrize("device", ["meta", "cuda"])
def test_variable_length_attention(device):
    """Its only kernel is for CUDA. On the meta device, torch checks the call and the shapes."""
    varlen = pytest.importorskip("torch.nn.attention.varlen")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    tensors = [torch.tensor(each).bfloat16() for each in (QUERY, KEY, VALUE)]
    borders, longest = cumulative_lengths(torch.tensor(SEGMENTS))
    flat, borders = [each.flatten(0, 1).to(device) for each in tensors], borders.to(device)
    outputs = varlen.varlen_attn(*flat, borders, borders, longest, longest, window_size=(-1, 0)).unflatten(0, (4, 256))
    assert outputs.shape == QUERY.shape
    if device == "cuda":
        torch.testing.assert_close(outputs.cpu(), each_document_alone(*tensors, True), atol=0.03, rtol=0.03)
