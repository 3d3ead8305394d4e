"""Running tasks on Ray. Sources and output must have the same paths on every node."""

import collections
import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle

from converters.jobs.tasks import Task
from converters.jobs.work import Calls, Outcome, Progress, Work
from jaxdata.errors import ConfigError, DataError, require

_IN_FLIGHT = 10_000
_RETRIES = 3
_loaded: dict[bytes, Work | Calls] = {}

Submit = Callable[[Any, Any], Any]
"""Starts a task of the pickled work, and returns Ray's reference to its outcome."""


class RayCluster:
    """The executor for the caller's Ray session, or else for the cluster at RAY_ADDRESS.

    `workers` bounds the tasks in flight. Ray runs the task of a dead worker again.
    """

    def __init__(self, workers: int | None) -> None:
        self._workers, self._owns_session = workers, False

    def close(self) -> None:
        if self._owns_session:
            self._connected().shutdown()

    def run(self, work: Work, tasks: Sequence[Task], progress: Progress) -> list[Outcome]:
        if not all(task.file for task in tasks):
            raise ConfigError("executor: a Python iterable is read in the calling process, so it cannot run on Ray.")
        ray, actors = self._connected(), []

        def report(task: Task, outcome: Outcome) -> None:
            rejected = sum(outcome.reasons.values())
            progress(task.size, outcome.written + rejected, rejected)

        try:
            if count := _gpu_workers(ray, work, self._workers):
                # It asks for no CPU, since a worker that Ray could not place would hold its task for ever.
                actor = ray.remote(num_gpus=1, num_cpus=0, max_restarts=_RETRIES, max_task_retries=_RETRIES)(_GpuWorker)
                actors = [actor.remote() for _ in range(min(count, len(tasks)))]
            return _distribute(ray, work, tasks, [each.run.remote for each in actors] or self._slots(), report)
        finally:
            for each in actors:
                ray.kill(each)

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        if len(items) < 2:
            return list(map(function, items))
        return _distribute(self._connected(), Calls(function), items, self._slots(), lambda item, result: None)

    def _slots(self) -> list[Submit]:
        return [self._connected().remote(_run).remote] * (self._workers or _IN_FLIGHT)

    def _connected(self) -> Any:
        """The module `ray`, with a session. A job that has nothing to do never gets here."""
        ray = require("ray", "ray")
        if not ray.is_initialized():
            try:
                ray.init(address="auto")
            except ConnectionError as error:
                raise ConfigError(
                    f"executor: no Ray cluster was found. Set RAY_ADDRESS, or call ray.init(). {error}"
                ) from None
            self._owns_session = True
        return ray


def _gpu_workers(ray: Any, work: Work, workers: int | None) -> int:
    """One for each GPU that is free, or 0 if the job runs on CPUs. Ray makes a worker see only its own GPU."""
    demanded = any(device.startswith("cuda") for device in work.devices)
    if not demanded and not ("auto" in work.devices and ray.cluster_resources().get("GPU")):
        return 0
    # With none free, one worker waits, which also makes a cluster that scales start a node.
    free = max(1, int(ray.available_resources().get("GPU", 0)))
    return min(free, workers or free)


def _distribute(
    ray: Any, work: Work | Calls, tasks: Sequence[Any], slots: list[Submit], report: Callable[[Any, Any], None]
) -> list[Any]:
    """Each slot has one task at a time. `report` gets each task with its outcome, once it is finished."""
    pickled = ray.put(cloudpickle.dumps(work))
    waiting = collections.deque(range(len(tasks)))
    running: dict[Any, tuple[int, Submit]] = {}
    outcomes: list[Any] = [None] * len(tasks)
    try:
        while waiting or running:
            while waiting and slots:
                number, submit = waiting.popleft(), slots.pop()
                running[submit(pickled, tasks[number])] = number, submit
            (ready,), _ = ray.wait(list(running))
            number, submit = running.pop(ready)
            slots.append(submit)
            try:
                outcomes[number] = ray.get(ready)
            except ray.exceptions.RayTaskError as error:
                raise error.cause from None
            except ray.exceptions.RayError as error:
                what = getattr(tasks[number], "file", "the index")
                raise DataError(f"Ray could not finish {what}: {error} Run again to resume.") from None
            report(tasks[number], outcomes[number])
        return outcomes
    finally:
        for reference in running:
            with contextlib.suppress(ValueError):  # an actor's task cannot be forced, and ends with its actor
                ray.cancel(reference, force=True)


def _run(pickled: bytes, task: Any) -> Any:
    """A worker keeps the job that it last saw, with its tokenizers loaded."""
    if pickled not in _loaded:
        _loaded.clear()
        _loaded[pickled] = cloudpickle.loads(pickled)
    return _loaded[pickled].run([task], lambda *step: None)[0]


class _GpuWorker:
    """An actor, since Ray ends a plain worker after each task that has a GPU, and the model would be loaded again."""

    def run(self, pickled: bytes, task: Task) -> Outcome:
        return _run(pickled, task)
