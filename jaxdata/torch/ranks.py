"""Which share of each batch a process of a torch job takes."""

import collections
import os
import sys
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from jaxdata.errors import ConfigError, suggest
from jaxdata.pipeline.hosts import Host, process_count
from jaxdata.store.manifest import digest

_DATA_DIMS = {"dp", "data", "batch", "ddp", "fsdp", "hsdp", "replicate", "shard", "dp_replicate", "dp_shard"}
_MODEL_DIMS = {"tp", "tensor", "model", "mp", "pp", "pipeline", "cp", "context", "sp", "sequence"}

_seen: collections.Counter[str] = collections.Counter()


def chosen_host(
    group: Any, mesh: Any, data_dims: str | Sequence[str] | None, rank: int | None, world_size: int | None
) -> Host | None:
    """From a loader's arguments. None where they leave it to the job."""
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
    """By Accelerate's mesh, else by the default process group. None without a process group."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    accelerate = sys.modules.get("accelerate.state")
    if accelerate and accelerate.is_initialized() and (mesh := accelerate.AcceleratorState().device_mesh) is not None:
        return _host_in_mesh(mesh, None)
    return Host(dist.get_rank(), dist.get_world_size())


def lone_host() -> Host:
    """Refuses in a job whose processes have not yet met."""
    if (processes := max(int(os.environ.get("WORLD_SIZE") or 1), process_count())) > 1:
        raise ConfigError(
            f"This job has {processes} processes and no process group, so each would get the same rows. Call "
            "`torch.distributed.init_process_group` before iterating, or pass `rank` and `world_size` (0 and 1 for "
            "whole batches)."
        )
    return Host(0, 1)


def check_seed(state: dict[str, Any]) -> None:
    """Catches the habit of `seed + rank`. It waits for nobody, since some ranks may never make this loader."""
    seed = str(state["settings"].get("seed", 0))
    run = digest([state["snapshots"], {**state["settings"], "seed": None}])
    _seen[run] += 1
    first = dist.group.WORLD.get_group_store().compare_set(f"jaxdata/{run}/{_seen[run]}", "", seed).decode()
    if first != seed:
        raise ConfigError(
            f"The ranks disagree on the seed: rank {dist.get_rank()} has {seed}, and another has {first}. They would "
            "lose and repeat examples. Give all the same `seed`: each takes its own rows of one global batch."
        )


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
    for name in set(data_dims) - set(names):
        raise ConfigError(f"data_dims: the mesh has no dimension {name!r}. {suggest(name, names)}")
    index, count = 0, 1
    for name, at, size in zip(names, place, mesh.shape, strict=True):
        if name in data_dims:
            index, count = index * size + at, count * size
    return Host(index, count)
