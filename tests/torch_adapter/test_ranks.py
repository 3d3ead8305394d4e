import contextlib
import json
import re

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed import fake_pg  # noqa: F401 - registers the backend

import jaxdata
from examples.torch_ddp import Model
from jaxdata.torch import Loader
from tests.torch_adapter import support
from tests.torch_adapter.support import ROOT, assert_same


@contextlib.contextmanager
def as_rank(rank, world_size):
    """torch's own process group without communication. Real ones are below."""
    dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=world_size)
    try:
        yield
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("shape", "names", "data_dims", "shares"),
    [
        ((4,), None, None, [0, 1, 2, 3]),
        ((2,), ("tp",), None, [0, 0]),
        ((2, 2), ("dp", "tp"), None, [0, 0, 1, 1]),
        ((2, 2), ("tensor", "data"), None, [0, 1, 0, 1]),
        ((2, 2, 2), ("dp_replicate", "pp", "dp_shard"), None, [0, 1, 0, 1, 2, 3, 2, 3]),
        ((2, 2), ("x", "y"), "y", [0, 1, 0, 1]),
    ],
)
def test_only_the_data_dimensions_of_a_mesh_divide_the_rows(pipeline, shape, names, data_dims, shares):
    by_share = [support.numpy_batches(pipeline, share, max(shares) + 1) for share in range(max(shares) + 1)]
    for rank, share in enumerate(shares):
        with as_rank(rank, len(shares)):
            mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
            assert_same(Loader(pipeline, mesh=mesh, data_dims=data_dims), by_share[share])


def test_a_group_or_a_part_of_a_mesh_gives_the_rank(pipeline):
    with as_rank(2, 4):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("x", "y"))
        assert_same(Loader(pipeline, mesh=mesh["x"]), support.numpy_batches(pipeline, 1, 2))
        assert_same(Loader(pipeline, group=mesh.get_group("y")), support.numpy_batches(pipeline, 0, 2))
        with pytest.raises(jaxdata.ConfigError, match="not clear which are data-parallel"):
            Loader(pipeline, mesh=mesh)
        with pytest.raises(jaxdata.ConfigError, match="no dimension 'dp'"):
            Loader(pipeline, mesh=mesh, data_dims=["dp"])
        with pytest.raises(jaxdata.ConfigError, match="Rank 2 is not in `group`"):
            Loader(pipeline, group=dist.new_group([0, 1]))


def test_a_loader_made_before_the_process_group_waits_for_it(pipeline, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    loader = Loader(pipeline)
    with pytest.raises(jaxdata.ConfigError, match="2 processes and no process group"):
        iter(loader)
    with as_rank(1, 2):
        assert_same(loader, support.numpy_batches(pipeline, 1, 2))


def test_two_real_ranks_under_accelerate(clips):
    output = support.torchrun(2, ROOT / "tests/torch_adapter/two_ranks.py", clips, ACCELERATE_USE_CPU="true")
    assert sorted(re.findall(r"seed (refused|taken)", output)) == ["refused", "taken"]


def test_the_ddp_example_stops_on_two_ranks_and_resumes_on_three(text, tmp_path):
    config = support.text_config(text, epochs=2)
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    command = [ROOT / "examples/torch_ddp.py", tmp_path / "config.yaml", "--checkpoints", tmp_path, "--vocabulary", 64]
    output = support.torchrun(2, *command, "--steps", 7) + support.torchrun(3, *command)
    printed = np.array(re.findall(r"step (\d+) loss (\S+) targets (\d+)", output), float)

    # The same run in one process, with no loader and no stop.
    torch.manual_seed(0)
    model, expected = Model(64, 32), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step, arrays in enumerate(jaxdata.Pipeline.from_config(config).host_batches()):
        batch = {name: torch.tensor(array).long() for name, array in arrays.items()}
        logits = model(batch["inputs"], batch["positions"], batch["segment_ids"])
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append((step, loss.item(), (arrays["targets"] != -100).sum()))
    np.testing.assert_allclose(printed, expected, atol=2e-4)
    assert expected[-1][1] < expected[0][1] - 0.5
