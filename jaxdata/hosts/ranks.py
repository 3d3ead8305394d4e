"""Which share of each batch a process of a torch job takes, and the check that the ranks agree."""

import collections
import hashlib
import json
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from jaxdata.errors import ConfigError, suggest
from jaxdata.hosts.job import Host, Job, State, check_agreement, summarize
from jaxdata.hosts.joining import process_count

_DATA_DIMS = {"dp", "data", "batch", "ddp", "fsdp", "hsdp", "replicate", "shard", "dp_replicate", "dp_shard"}
_DATA_DIMS |= {"data_parallel"}
_MODEL_DIMS = {"tp", "tensor", "model", "mp", "pp", "pipeline", "cp", "context", "sp", "sequence", "tensor_parallel"}

_visits: collections.Counter[str] = collections.Counter()
"""By place in the program, how often this process has compared a state there."""


def chosen_host(
    group: Any, mesh: Any, data_dims: str | Sequence[str] | None, rank: int | None, world_size: int | None
) -> Host | None:
    """The share of each batch that a loader's arguments ask for. None where they leave it to the job."""
    if (rank is None) != (world_size is None) or sum(each is not None for each in (group, mesh, rank)) > 1:
        raise ConfigError("Pass one of `group`, `mesh`, and `rank` with `world_size`, or none of them.")
    if data_dims is not None and mesh is None:
        raise ConfigError("`data_dims` names dimensions of a DeviceMesh. Pass that as `mesh`.")
    if mesh is not None:
        return _host_in_mesh(mesh, [data_dims] if isinstance(data_dims, str) else data_dims)
    if group is not None:
        if dist.get_rank(group) < 0:
            raise ConfigError(f"Rank {dist.get_rank()} is not in `group`. Pass each rank its own data-parallel group.")
        return Host(dist.get_rank(group), dist.get_world_size(group))
    return None if rank is None or world_size is None else Host(rank, world_size)


def host_in_job() -> Host | None:
    """This rank's share by Accelerate's mesh, or else by the default process group. None without a process group."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    accelerate = sys.modules.get("accelerate.state")
    if accelerate and accelerate.is_initialized():
        state = accelerate.AcceleratorState()
        if (tensor_parallel := getattr(state, "ds_device_mesh", None)) is not None:
            # DeepSpeed's mesh has that one dimension, and its peers are neighbouring ranks.
            peers = tensor_parallel.size()
            return Host(dist.get_rank() // peers, dist.get_world_size() // peers)
        if (mesh := getattr(state, "device_mesh", None)) is not None:
            return _host_in_mesh(mesh, None)
    return Host(dist.get_rank(), dist.get_world_size())


def lone_host() -> Host:
    """The host that takes whole batches. It is refused in a job of several processes that have not yet met."""
    if (processes := max(int(os.environ.get("WORLD_SIZE") or 1), process_count())) > 1:
        raise ConfigError(
            f"This job has {processes} processes and no process group, so each would get the same rows. Call "
            "`torch.distributed.init_process_group` before iterating, or pass `rank` and `world_size` (0 and 1 for "
            "whole batches)."
        )
    return Host(0, 1)


class TorchJob(Job):
    """Compares a rank's state with that of the first rank to reach the same place in the program.

    It waits for nobody, since one rank alone may make a loader or look at a batch. So the later rank of two that
    disagree is refused, and the launcher then stops the job. `members` are the ranks that must agree, if not all.
    """

    def __init__(self, members: Sequence[int] = ()) -> None:
        self._members, self._process_id = list(members), os.getpid()

    def join(self, state: State) -> None:
        if not (dist.is_available() and dist.is_initialized()) or os.getpid() != self._process_id:
            return  # a forked worker must not use its parent's connection
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # torchrun may keep its store over a restart
        place = hashlib.sha256(repr((attempt, self._members, _call_stack())).encode()).hexdigest()[:32]
        _visits[place] += 1
        rank, summary = dist.get_rank(), summarize(state)
        store = dist.distributed_c10d._get_default_store()
        first = store.compare_set(f"jaxdata/{place}/{_visits[place]}", "", json.dumps([rank, summary]))
        first_rank, first_summary = json.loads(first)
        check_agreement(state, rank, {first_rank: first_summary, rank: summary})

    def check(self, get_state: Callable[[], State]) -> bool:
        self.join(get_state())
        return True


def job_of(group: Any, mesh: Any, world_size: int | None) -> Job:
    """The ranks that must agree, by a loader's arguments. Those outside its group or mesh may have other data."""
    if group is not None:
        return TorchJob(dist.get_process_group_ranks(group))
    if mesh is not None:
        return TorchJob(mesh.mesh.flatten().tolist())
    return Job() if world_size == 1 else TorchJob()


def _call_stack() -> list[tuple[str, int]]:
    """Names a place in the program. It has no file names or lines of libraries, in which hosts may differ."""
    libraries = (sys.prefix + os.sep + "lib", sys.base_prefix + os.sep + "lib")
    return [
        (frame.f_code.co_name, 0 if frame.f_code.co_filename.startswith(libraries) else line)
        for frame, line in traceback.walk_stack(sys._getframe())
    ]


def _host_in_mesh(mesh: Any, data_dims: Sequence[str] | None) -> Host:
    names, place = mesh.mesh_dim_names or [""] * mesh.ndim, mesh.get_coordinate()
    if place is None:
        raise ConfigError(f"Rank {dist.get_rank()} is not in `mesh`. Pass the mesh that it belongs to.")
    if data_dims is None:
        if mesh.ndim > 1 and any(name.lower() not in _DATA_DIMS | _MODEL_DIMS for name in names):
            raise ConfigError(
                f"The mesh has the dimensions {mesh.mesh_dim_names}, and it is not clear which are data-parallel. "
                'Name them in `data_dims`, or pass only that part of the mesh, such as `mesh["dp"]`.'
            )
        data_dims = [name for name in names if name.lower() not in _MODEL_DIMS]
    if unknown := [name for name in data_dims if name not in names]:
        raise ConfigError(f"data_dims: the mesh has no dimension {unknown[0]!r}. {suggest(unknown[0], names)}")
    index, count = 0, 1
    for name, at, size in zip(names, place, mesh.shape, strict=True):
        if name in data_dims:
            index, count = index * size + at, count * size
    return Host(index, count)
