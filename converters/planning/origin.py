"""What the planner needs from the place that a job's examples come from."""

import abc

from converters.jobs.plan import JobPlan
from jaxdata.store.format.manifest import Manifest


class ConflictError(Exception):
    """The output holds a dataset that this job can neither keep nor extend. Only `overwrite` gets past it."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Origin(abc.ABC):
    """Source files, or another dataset. In each method, `previous` is the dataset that the output holds."""

    source_bytes = 0
    """About how much the job will read. If that is a lot, workers start while the job is still being planned."""
    is_the_output = False
    """Whether the job replaces the very dataset that it reads."""
    warnings: tuple[str, ...] = ()
    """What `extend` noticed, although it is no reason to refuse."""

    @abc.abstractmethod
    def create(self) -> JobPlan:
        """Plans a dataset from nothing."""

    @abc.abstractmethod
    def extend(self, previous: Manifest) -> JobPlan | None:
        """Plans an append of what is new. Returns None if nothing is, and raises `ConflictError` for other changes."""

    @abc.abstractmethod
    def replace(self, previous: Manifest) -> JobPlan:
        """Plans a dataset in place of an undamaged one that `extend` has refused."""

    @abc.abstractmethod
    def keep_listening_samples(self) -> None:
        """Brings the output's listening samples up to date with its published dataset."""
