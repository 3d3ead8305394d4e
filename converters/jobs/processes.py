"""Running tasks on this machine: in the calling process, and in more as soon as there is enough to do.

Workers are fresh interpreters that never import the caller's script. Forking would abort TensorStore and JAX, and
`multiprocessing`'s spawn runs a script without a `__main__` guard again. loky has neither fault, but it converted
at 60 to 75% of this pool's rate, and it leaves a process of its own running.
"""

import collections
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from multiprocessing.connection import Pipe
from typing import Any

import cloudpickle

from converters.jobs.tasks import Task
from converters.jobs.work import Calls, Outcome, Progress, Work
from converters.reading.reader import UNIT_BYTES
from jaxdata.errors import DataError
from jaxdata.machine import cores

_PATIENCE = 0.5
"""Seconds of work before workers start, unless their number was given or the sources are large."""
_LARGE_BYTES = 64 << 20
_MOST_AT_ONCE = 64
_WORKER = (
    "import gc, signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); gc.disable(); "
    "from converters.jobs.worker import serve; serve(int(sys.argv[1]))"
)


class LocalProcesses:
    """The executor for this machine. `workers` counts the calling process too, and the first failure ends all work.

    For each unit's worth of `source_bytes`, a worker starts at once, and does its imports while the job is planned.
    """

    def __init__(self, workers: int | None, source_bytes: int = 0) -> None:
        self._workers = workers
        count = workers or cores()
        self._early = [
            _WorkerProcess(_share_of_cores(count)) for _ in range(min(count - 1, source_bytes // UNIT_BYTES))
        ]

    def close(self) -> None:
        while self._early:
            self._early.pop().close()

    def run(self, work: Work, tasks: Sequence[Task], progress: Progress) -> list[Outcome]:
        gpus = _gpus() if work.devices & {"auto", "cuda"} else []
        # A codec uses every core, or a GPU, by itself.
        count = self._workers or len(gpus) or (1 if work.recipe.encodes_audio else cores())
        count = min(count, len(tasks)) if all(task.file for task in tasks) else 1
        if not self._workers and work.runs_the_callers_script:
            count = 1
        environments = [_share_of_cores(count) for _ in range(1, count)]
        for number, environment in enumerate(environments if gpus else (), 1):
            environment["CUDA_VISIBLE_DEVICES"] = gpus[number % len(gpus)]  # the calling process has the first
        if gpus:
            self.close()  # the early workers see all GPUs
        eager = self._workers or sum(task.size for task in tasks) >= _LARGE_BYTES
        pool = _Pool(work, tasks, progress, self._early, several_at_once=work.recipe.encodes_audio)
        return pool.run(environments, delay=0 if eager else _PATIENCE)

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        count = min(self._workers or cores(), len(items))
        environments = [_share_of_cores(count) for _ in range(1, count)]
        return _Pool(Calls(function), items, lambda *step: None, []).run(environments, _PATIENCE) if items else []


def _gpus() -> list[str]:
    """The GPUs, as `CUDA_VISIBLE_DEVICES` names them. A model on torch has imported it while the job was planned."""
    count = sys.modules["torch"].cuda.device_count() if "torch" in sys.modules else 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(number) for number in range(count)]


def _share_of_cores(count: int) -> dict[str, str]:
    """The settings that give each of this many processes its share of the cores."""
    threads = max(1, cores() // count)
    shares = dict.fromkeys(("RAYON_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))
    parallel = os.environ.get("TOKENIZERS_PARALLELISM", "true") if threads > 1 else "false"
    return shares | {"TOKENIZERS_PARALLELISM": parallel}


class _WorkerProcess:
    def __init__(self, environment: dict[str, str]) -> None:
        self._connection, theirs = Pipe()
        path = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "PYDANTIC_DISABLE_PLUGINS": "__all__"}
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _WORKER, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | environment | path,
            )

    def ask(self, request: Work | Calls | list[Any], progress: Progress) -> list[Any]:
        """Sends the work or some tasks, and waits for the answer."""
        try:
            self._connection.send_bytes(cloudpickle.dumps(request))
            while isinstance(answer := self._connection.recv(), tuple):
                progress(*answer)
        except (EOFError, ConnectionError):
            tasks = [each for each in request if isinstance(each, Task)] if isinstance(request, list) else []
            doing = f" on {tasks[0].file}" if tasks else ""
            if len(tasks) > 1:
                doing += f" or one of the {len(tasks) - 1} tasks after it"
            raise DataError(
                f"A worker ended with status {self.process.wait()}{doing}. If memory ran out, lower `workers`. "
                "Run again to resume."
            ) from None
        if isinstance(answer, BaseException):
            raise answer
        return answer

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._connection.close()


class _Pool:
    """The calling process takes tasks from one queue, and so does a thread for each worker."""

    def __init__(
        self,
        work: Work | Calls,
        tasks: Sequence[Any],
        progress: Progress,
        early: list[_WorkerProcess],
        several_at_once: bool = False,
    ) -> None:
        self._work, self._tasks, self._progress, self._early = work, tasks, progress, early
        self._several_at_once, self._processes = several_at_once, 1
        self._waiting = collections.deque(range(len(tasks)))
        self._outcomes: dict[int, Any] = {}
        self._failure: BaseException | None = None
        self._workers: list[_WorkerProcess] = []
        self._lock = threading.Lock()
        self._over = threading.Event()

    def run(self, environments: Sequence[dict[str, str]], delay: float) -> list[Any]:
        self._processes, threads = 1 + len(environments), []
        try:
            for environment in environments:
                thread = threading.Thread(target=self._drive, args=(environment, delay), daemon=True)
                thread.start()
                threads.append(thread)
            self._serve(self._work.run)
            self._over.wait()
            self._report(0, 0, 0)
            return [self._outcomes[number] for number in range(len(self._tasks))]
        finally:
            with self._lock:
                self._over.set()
                for worker in self._workers:
                    worker.process.kill()
            for thread in threads:
                thread.join()

    def _drive(self, environment: dict[str, str], delay: float) -> None:
        """Starts a worker if there are still tasks after the delay, and gives it tasks once it is ready."""
        worker = None
        try:
            self._over.wait(0 if self._early else delay)
            with self._lock:
                if self._over.is_set() or not self._waiting:
                    return
                worker = self._early.pop() if self._early else _WorkerProcess(environment)
                self._workers.append(worker)
            worker.ask(self._work, self._report)
            self._serve(worker.ask)
        except BaseException as error:
            with self._lock:
                if not self._over.is_set():
                    self._failure = error
                    self._over.set()
        finally:
            if worker:
                worker.close()

    def _serve(self, run: Callable[[list[Any], Progress], list[Any]]) -> None:
        while numbers := self._take():
            outcomes = run([self._tasks[number] for number in numbers], self._report)
            with self._lock:
                self._outcomes.update(zip(numbers, outcomes, strict=True))
                if len(self._outcomes) == len(self._tasks):
                    self._over.set()

    def _take(self) -> list[int]:
        """One task, or several if they have audio to decode ahead. Few are taken near the end, so all end together."""
        with self._lock:
            if self._over.is_set() or not self._waiting:
                return []
            share = len(self._waiting) // (2 * self._processes - 1) if self._several_at_once else 1
            return [self._waiting.popleft() for _ in range(min(max(share, 1), _MOST_AT_ONCE))]

    def _report(self, size: int, rows: int, rejected: int) -> None:
        """Passes progress on. A worker's failure is raised here, so that the calling process stops within a batch."""
        with self._lock:
            if self._failure is not None:
                raise self._failure
            self._progress(size, rows, rejected)
