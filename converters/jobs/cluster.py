"""Running tasks on Ray. Sources and output must have the same paths on every node."""

from collections.abc import Sequence

import cloudpickle

from converters.jobs.interpreter import rare_collections
from converters.jobs.saver import Saver
from converters.jobs.tasks import Task
from converters.jobs.work import Outcome, Progress, Work
from jaxdata.errors import ConfigError, DataError, require

_IN_FLIGHT = 10_000
_loaded: dict[bytes, Work] = {}


def run(work: Work, tasks: Sequence[Task], workers: int | None, progress: Progress) -> dict[str, Outcome]:
    """Uses the caller's Ray session, else the cluster at RAY_ADDRESS. Ray runs a dead worker's task again."""
    ray = require("ray", "ray")
    if not all(task.file for task in tasks):
        raise ConfigError("executor: a Python iterable is read in the calling process, so it cannot run on Ray.")
    ours = not ray.is_initialized()
    if ours:
        try:
            ray.init(address="auto")
        except ConnectionError as error:
            raise ConfigError(
                f"executor: no Ray cluster was found. Set RAY_ADDRESS, or call ray.init(). {error}"
            ) from None
    gpus = any(str(spec.codec_options.get("device")).startswith("cuda") for spec in work.recipe.specs.values())
    remote, shared = ray.remote(num_gpus=int(gpus))(_run), ray.put(cloudpickle.dumps(work))
    waiting, running, outcomes = list(reversed(tasks)), dict[object, Task](), {}
    try:
        while waiting or running:
            while waiting and len(running) < (workers or _IN_FLIGHT):
                task = waiting.pop()
                running[remote.remote(shared, task)] = task
            (ready,), _ = ray.wait(list(running))
            task = running.pop(ready)
            try:
                outcome = outcomes[task.key] = ray.get(ready)
            except ray.exceptions.RayTaskError as error:
                raise error.cause from None
            except ray.exceptions.RayError as error:
                raise DataError(f"Ray could not finish {task.file}: {error} Run again to resume.") from None
            rejected = sum(outcome.reasons.values())
            progress(task.size, outcome.written + rejected, rejected)
        return outcomes
    finally:
        for reference in running:
            ray.cancel(reference, force=True)
        if ours:
            ray.shutdown()


@rare_collections()
def _run(pickled: bytes, task: Task) -> Outcome:
    """A worker keeps the job that it last saw, with its tokenizers loaded."""
    if pickled not in _loaded:
        _loaded.clear()
        _loaded[pickled] = cloudpickle.loads(pickled)
    with Saver() as saver:
        return _loaded[pickled].run(task, lambda *step: None, saver).result()
