import contextlib
import functools
import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed import fake_pg  # noqa: F401 - registers the backend

import jaxdata
from examples.torch_ddp import Model
from jaxdata.hosts import ranks
from jaxdata.torch import Loader
from tests import fixtures
from tests.torch import support
from tests.torch.support import ROOT, assert_same


@contextlib.contextmanager
def as_rank(rank, world_size, store=None):
    """torch's own process group without communication. Real ones are below."""
    ranks._visits.clear()
    dist.init_process_group("fake", store=store or dist.HashStore(), rank=rank, world_size=world_size)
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


def run_on_two_ranks(program):
    """One after the other, which the check allows since it waits for nobody."""
    store = dist.HashStore()
    for rank in range(2):
        with as_rank(rank, 2, store):
            program(rank)


@pytest.mark.parametrize("keys", [{"seed": 1}, {"length": 300}, {"epochs": 3}, {"sources": "other"}])
@pytest.mark.parametrize("how", ["default", "rank", "group", "mesh", "numpy"])
def test_ranks_that_plan_different_batches_are_refused(clips, tmp_path, keys, how):
    cause = {"seed": "seed", "length": "batch", "epochs": "config", "sources": "data"}[next(iter(keys))]
    keys = {"sources": [fixtures.write(tmp_path, fixtures.clips(20))]} if "sources" in keys else keys

    def program(rank):
        pipeline = support.speech(clips, **(keys if rank else {}))
        {
            "default": lambda: Loader(pipeline),
            "rank": lambda: Loader(pipeline, rank=rank, world_size=2),
            "group": lambda: Loader(pipeline, group=dist.group.WORLD),
            "mesh": lambda: Loader(pipeline, mesh=init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))),
            "numpy": lambda: pipeline.host_batches(rank, 2),
        }[how]()

    with pytest.raises(jaxdata.ConfigError, match=rf"disagree on the {cause}.*processes \[1\] differ from \[0\]"):
        run_on_two_ranks(program)


@pytest.mark.parametrize("in_the_loop", [False, True])
def test_a_rank_that_has_not_loaded_the_state_is_refused(pipeline, in_the_loop):
    ahead = iter(pipeline.host_batches())
    next(ahead)

    def program(rank):
        loader = Loader(pipeline)
        batches = iter(loader) if in_the_loop else None
        if rank == 0:
            loader.load_state_dict(ahead.get_state())
        next(batches or iter(loader))

    with pytest.raises(jaxdata.ConfigError, match="disagree on the step"):
        run_on_two_ranks(program)


def test_one_rank_may_look_at_other_batches_and_groups_may_have_their_own_data(clips, pipeline):
    def program(rank):
        if rank == 0:
            list(Loader(support.speech(clips, seed=9)))
        Loader(support.speech(clips, seed=rank), rank=0, world_size=1)
        Loader(support.speech(clips, seed=rank), group=dist.new_group([rank]))
        assert_same(Loader(pipeline), support.numpy_batches(pipeline, rank, 2))

    run_on_two_ranks(program)


def test_tensor_parallel_peers_under_deepspeed_get_equal_rows(pipeline, monkeypatch):
    from accelerate import state

    for rank, share in enumerate([0, 0, 1, 1]):
        with as_rank(rank, 4):
            peers = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))["tp"]
            monkeypatch.setattr(state, "is_initialized", lambda: True)
            monkeypatch.setattr(state, "AcceleratorState", functools.partial(SimpleNamespace, ds_device_mesh=peers))
            assert_same(Loader(pipeline), support.numpy_batches(pipeline, share, 2))


def test_two_real_ranks_under_accelerate(clips):
    output = support.torchrun(2, ROOT / "tests/torch/two_ranks.py", clips, ACCELERATE_USE_CPU="true")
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
