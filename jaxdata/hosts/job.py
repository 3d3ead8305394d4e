"""Which rows a host gets, and what the hosts of a training job must agree on."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata.checksums import digest
from jaxdata.errors import ConfigError

State = dict[str, Any]
Summary = Sequence[int]
"""A 28-bit digest of each thing that hosts compare. Such integers pass through any collective unchanged."""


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
                f"Make `batch.rows` a multiple of {self.count}, also in each stage."
            )

    @functools.cache  # noqa: B019 - hosts are few, and equal by value
    def __call__(self, rows: int) -> np.ndarray:
        self.check(rows)
        return np.arange(self.index * rows // self.count, (self.index + 1) * rows // self.count)


class Job:
    """An iterator's link to the other processes of its training job. This one has none: JAX and torch add them."""

    def join(self, state: State) -> None:
        """Called where the batches are asked for, with the state that they begin at."""

    def check(self, get_state: Callable[[], State]) -> bool:
        """Called before the first batch, and before the first after `set_state`. False asks for another call."""
        return True

    def report(self, failure: Exception | None) -> None:
        """Called when a read has failed, and with None when one has succeeded."""


def summarize(state: State) -> Summary:
    return [int(digest(value)[:7], 16) for value in _compared(state).values()]


def check_agreement(state: State, process: int, summaries: Mapping[int, Summary]) -> None:
    """Raises if any processes plan different batches. `state` is this process's, and `summaries` includes its own."""
    for column, (name, value) in enumerate(_compared(state).items()):
        by_digest: dict[int, list[int]] = {}
        for each in sorted(summaries):
            by_digest.setdefault(summaries[each][column], []).append(each)
        majority, *others = sorted(by_digest.values(), key=len, reverse=True)
        if others:
            raise ConfigError(
                f"The hosts disagree on the {name}: processes {' and '.join(map(str, others))} differ from {majority}. "
                f"Process {process} has {value}. They would lose and repeat examples. Give all the same datasets, "
                "config, seed and state: each takes its own rows of one global batch."
            )


def _compared(state: State) -> dict[str, Any]:
    """The parts of a state by the names that users know, the likeliest cause of a difference first."""
    settings = state["settings"]
    return {
        "data (by fingerprint)": state["snapshots"],
        "seed": settings.get("seed", 0),
        "batch": settings["batch"],
        "layout": [source["layout"] for source in settings["sources"]],
        "config": settings,
        "latent statistics": state["statistics"],
        "transform": state.get("transformed"),
        "step": state["step"],
        "plan version": state["plan_version"],
        "place in the data": state["window"],
    }
