"""Which rows a host gets, and the check that all hosts of a JAX job plan the same batches."""

import dataclasses
import functools
import sys
from typing import Any

import jax
import numpy as np

from jaxdata.errors import ConfigError
from jaxdata.store.manifest import digest


def process_count() -> int:
    """Of a JAX or torch job, without starting either."""
    if jax.distributed.is_initialized():
        return jax.process_count()
    distributed = sys.modules.get("torch.distributed")
    return (
        distributed.get_world_size()
        if distributed and distributed.is_available() and distributed.is_initialized()
        else 1
    )


@dataclasses.dataclass(frozen=True)
class Host:
    """Called with a global batch's number of rows, gives this host's."""

    index: int
    count: int

    def check(self, rows: int) -> None:
        if not 0 <= self.index < self.count:
            raise ConfigError(f"Expected 0 <= host_index < host_count, found {self.index} and {self.count}.")
        if rows % self.count:
            raise ConfigError(
                f"The {self.count} hosts cannot share the {rows} rows of a batch equally. "
                f"Make `batch.rows` a multiple of {self.count}."
            )

    @functools.cache  # noqa: B019 - hosts are few, and equal by value
    def __call__(self, rows: int) -> np.ndarray:
        return np.arange(self.index * rows // self.count, (self.index + 1) * rows // self.count)


def check_hosts_agree(state: dict[str, Any]) -> None:
    """A collective: every process of the job calls it, from its main thread."""
    from jax.experimental import multihost_utils

    settings = state["settings"]
    aspects = {
        "data (by fingerprint)": state["snapshots"],
        "seed": settings.get("seed"),
        "batch": settings["batch"],
        "layout": [source["layout"] for source in settings["sources"]],
        "config": settings,
        "latent statistics": state["statistics"],
        "step": [state["plan_version"], state["step"], state["window"]],
    }
    own = np.array([int(digest(value)[:7], 16) for value in aspects.values()], np.int32)
    for (name, value), column in zip(aspects.items(), multihost_utils.process_allgather(own).T, strict=True):
        camps = sorted(
            (np.flatnonzero(column == each).tolist() for each in np.unique(column)), key=lambda camp: (-len(camp), camp)
        )
        if len(camps) > 1:
            raise ConfigError(
                f"The hosts disagree on the {name}: processes {' and '.join(map(str, camps[1:]))} differ from "
                f"{camps[0]}. Process {jax.process_index()} has {value}. Give all hosts the same datasets, config "
                "and state."
            )
