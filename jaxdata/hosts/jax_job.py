"""The processes of a JAX job: they agree on their batches, and they end together when one cannot read its data."""

import atexit
import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src import distributed, xla_bridge
from jax.experimental import multihost_utils

from jaxdata.errors import Error
from jaxdata.hosts.job import Job, State, check_agreement, summarize

_FAILURE_KEY = "jaxdata/failure"
_POLL_SECONDS = 2.0
_GRACE_SECONDS = 5.0
"""Between a failure's announcement and the forced exit. Every process polls in that time, and prints the cause."""


def process_count() -> int | None:
    """The job's processes, or None where asking would start the devices before `jax.distributed.initialize`.

    A TPU slice has several processes even without that call.
    """
    if jax.distributed.is_initialized() or xla_bridge.backends_are_initialized():
        return jax.process_count()
    return None


class JaxJob(Job):
    """All processes of the job iterate together. `join` and `check` are collectives."""

    def __init__(self) -> None:
        self._process_id = os.getpid()

    def join(self, state: State) -> None:
        _failures()
        with jax.transfer_guard("allow"):  # the gathered array comes back to the host by an implicit transfer
            summaries = multihost_utils.process_allgather(np.array(summarize(state), np.int32))
        check_agreement(state, jax.process_index(), dict(enumerate(summaries.tolist())))

    def check(self, get_state: Callable[[], State]) -> bool:
        # On another thread, a collective could pass those of the training step. Grain's workers are outside the job.
        if threading.current_thread() is threading.main_thread() and os.getpid() == self._process_id:
            self.join(get_state())
        return True

    def report(self, failure: Exception | None) -> None:
        if os.getpid() == self._process_id:
            _failures().unmended = failure


class _Failures:
    """Ends the job when a process exits over its data.

    JAX would hold that process at its shutdown barrier for five minutes, and the others in their next collective. So
    the process leaves the cause with the job's coordinator, where a thread of each process looks for it.
    """

    def __init__(self, coordinator: Any) -> None:
        self.unmended: Exception | None = None
        """The failure of the latest read. A script may catch it and try again, so it counts only at the exit."""
        self._process = jax.process_index()
        if coordinator is not None:
            atexit.register(self._announce)  # runs before JAX's own handler, which was registered earlier
            threading.Thread(target=self._watch, name="jaxdata-failures", daemon=True).start()

    def _announce(self) -> None:
        uncaught = getattr(sys, "last_value", None)
        failure = uncaught if isinstance(uncaught, Error) else self.unmended
        if failure is not None and (coordinator := distributed.global_state.client) is not None:
            cause = f"process {self._process} has failed: {failure}"
            coordinator.key_value_set(_FAILURE_KEY, cause, allow_overwrite=True)

    def _watch(self) -> None:
        while not (cause := _announced_cause()):
            if not jax.distributed.is_initialized():
                return
            time.sleep(_POLL_SECONDS)
        sys.stderr.write(f"jaxdata: the job ends, because {cause}\n")  # in one piece, since processes may share a log
        time.sleep(_GRACE_SECONDS)
        sys.stdout.flush()
        os._exit(1)  # the main thread waits inside XLA, where no exception reaches it


@functools.cache
def _failures() -> _Failures:
    return _Failures(distributed.global_state.client)


def _announced_cause() -> str | None:
    coordinator = distributed.global_state.client
    try:
        return coordinator.key_value_try_get(_FAILURE_KEY) if coordinator else None
    except jax.errors.JaxRuntimeError:  # the key is not there
        return None
