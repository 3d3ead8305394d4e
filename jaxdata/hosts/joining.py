"""Finds the JAX or torch job that this process belongs to, without importing either library or starting a device."""

import sys
from collections.abc import Callable

from jaxdata.errors import ConfigError
from jaxdata.hosts.job import Host, Job, State


def place_in_job(host_index: int | None, host_count: int | None) -> tuple[Host, Job]:
    """Turns the arguments of `Pipeline.host_batches` into this host's rows, and the job whose hosts must agree."""
    if host_count is None:
        _refuse_whole_batches(process_count())
        return Host(host_index or 0, 1), _BelievedAlone()
    if host_index is None:
        _refuse_whole_batches(host_count)
    return Host(host_index or 0, host_count), _job_of(host_count)


def process_count() -> int:
    return max(_jax_processes() or 1, _torch_processes())


def _job_of(host_count: int) -> Job:
    if host_count > 1 and host_count == _jax_processes():
        from jaxdata.hosts.jax_job import JaxJob

        return JaxJob()
    if host_count > 1 and _torch_processes() > 1:
        from jaxdata.hosts.ranks import TorchJob

        return TorchJob()
    return Job()


def _jax_processes() -> int | None:
    """The processes of the JAX job, or None while JAX has not looked for its devices."""
    if "jax" not in sys.modules:
        return None
    from jaxdata.hosts import jax_job

    return jax_job.process_count()


def _torch_processes() -> int:
    torch = sys.modules.get("torch.distributed")
    return torch.get_world_size() if torch and torch.is_available() and torch.is_initialized() else 1


def _refuse_whole_batches(processes: int) -> None:
    if processes > 1:
        raise ConfigError(
            f"This job has {processes} processes, and each would get the same rows. Pass both host_index and "
            "host_count (0 and 1 for whole batches), or use `device_batches`."
        )


class _BelievedAlone(Job):
    """A TPU slice shows its other processes only once JAX has started, which may be after the first batch."""

    def check(self, get_state: Callable[[], State]) -> bool:
        _refuse_whole_batches(process_count())
        return _jax_processes() is not None
