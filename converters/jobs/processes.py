"""Running tasks on this machine: in the calling process, and in more as soon as there is enough to do.

Workers are fresh interpreters that never import the caller's script. Forking would abort TensorStore and
JAX, and `multiprocessing`'s spawn runs a script without a `__main__` guard again.
"""

import collections
import contextlib
import functools
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from multiprocessing.connection import Pipe

import cloudpickle

from converters.jobs.saver import Saver
from converters.jobs.tasks import Task
from converters.jobs.work import Outcome, Progress, Work
from converters.jobs.worker import DONE
from converters.reading.reader import UNIT_BYTES
from jaxdata.errors import DataError

_PATIENCE = 0.5
"""Seconds of work before workers start, unless their number was given or the sources are large."""
_LARGE_BYTES = 64 << 20
_WORKER = (
    "import gc, signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); gc.disable(); "
    "from converters.jobs.worker import serve; gc.freeze(); gc.enable(); serve(int(sys.argv[1]))"
)


def cores() -> int:
    """That this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class Processes:
    """The workers of one conversion. None outlives the `with`."""

    def __init__(self) -> None:
        self._early: list[_Worker] = []
        self._endings = contextlib.ExitStack()

    def __enter__(self) -> "Processes":
        return self

    def __exit__(self, *_: object) -> None:
        self._endings.close()

    def expect(self, size: int, workers: int | None) -> None:
        """Starts some workers for sources of this size, which do their imports while the job is planned."""
        count = workers or cores()
        for _ in range(min(count - 1, size // UNIT_BYTES)):
            self._early.append(worker := _Worker(count))
            self._endings.callback(worker.close)

    def run(self, work: Work, tasks: Sequence[Task], workers: int | None, progress: Progress) -> dict[str, Outcome]:
        """The outcomes by key. The first failure ends it. Nothing is written once it has returned or raised."""
        count = min(workers or cores(), len(tasks)) if all(task.file for task in tasks) else 1
        eager = workers or sum(task.size for task in tasks) >= _LARGE_BYTES
        early, self._early = self._early, []
        for worker in early[count - 1 :]:
            worker.process.kill()
        pool = _Pool(work, tasks, progress, count)
        self._endings.callback(pool.join)
        return pool.run(early[: count - 1], 0 if eager else _PATIENCE)


class _Worker:
    def __init__(self, count: int) -> None:
        """One of `count` processes."""
        self.converting: collections.deque[Task] = collections.deque()
        self.saving: collections.deque[Task] = collections.deque()
        self.connection, theirs = Pipe()
        path = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "PYDANTIC_DISABLE_PLUGINS": "__all__"}
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _WORKER, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | _shares(count) | path,
            )

    def send(self, message: object) -> None:
        self.connection.send_bytes(cloudpickle.dumps(message))

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()


def _shares(count: int) -> dict[str, str]:
    """The settings that give each of this many processes its share of the cores."""
    threads = max(1, cores() // count)
    shares = dict.fromkeys(("RAYON_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))
    parallel = os.environ.get("TOKENIZERS_PARALLELISM", "true") if threads > 1 else "false"
    return shares | {"TOKENIZERS_PARALLELISM": parallel}


class _Pool:
    def __init__(self, work: Work, tasks: Sequence[Task], progress: Progress, count: int) -> None:
        self._work, self._progress, self._count = work, progress, count
        self._waiting = collections.deque(tasks)
        self._total = len(tasks)
        self._outcomes: dict[str, Outcome] = {}
        self._failure: BaseException | None = None
        self._workers: list[_Worker] = []
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._over = threading.Event()

    def run(self, early: Sequence[_Worker], delay: float) -> dict[str, Outcome]:
        self._workers += early
        try:
            for worker in (*early, *[None] * (self._count - 1 - len(early))):
                self._threads.append(threading.Thread(target=self._drive, args=(worker, delay), daemon=True))
                self._threads[-1].start()
            with Saver() as saver:
                while task := self._take():
                    self._work.run(task, self._report, saver).add_done_callback(functools.partial(self._saved, task))
            self._over.wait()
            self._report(0, 0, 0)
            return self._outcomes
        finally:
            with self._lock:
                self._over.set()
                for worker in self._workers:
                    worker.process.kill()
            if len(self._outcomes) < self._total:  # idle workers may take their time to end, but no others
                self.join()

    def join(self) -> None:
        for thread in self._threads:
            if thread.ident:
                thread.join()

    def _take(self, leaving: int = 0) -> Task | None:
        with self._lock:
            return self._waiting.popleft() if len(self._waiting) > leaving and not self._over.is_set() else None

    def _saved(self, task: Task, outcome: Future[Outcome]) -> None:
        if error := outcome.exception():
            self._fail(error)
        else:
            self._finish(task, outcome.result())

    def _finish(self, task: Task, outcome: Outcome) -> None:
        with self._lock:
            self._outcomes[task.key] = outcome
            if len(self._outcomes) == self._total:
                self._over.set()

    def _fail(self, error: BaseException) -> None:
        with self._lock:
            if not self._over.is_set():
                self._failure = error
                self._over.set()

    def _report(self, size: int, rows: int, rejected: int) -> None:
        with self._lock:
            if self._failure is not None:
                raise self._failure
            self._progress(size, rows, rejected)

    def _drive(self, worker: _Worker | None, delay: float) -> None:
        """Starts one worker if need be, and gives it tasks once it is ready."""
        try:
            if worker is None:
                self._over.wait(delay)
                with self._lock:
                    if self._over.is_set() or not self._waiting:
                        return
                    self._workers.append(worker := _Worker(self._count))
            worker.send(_shares(self._count))
            worker.send(self._work)
            self._converse(worker)
        except BaseException as error:
            if worker and isinstance(error, EOFError | ConnectionError):
                doing = f" on {worker.converting[0].file}" if worker.converting else ""
                error = DataError(
                    f"A worker ended with status {worker.process.wait()}{doing}. If memory ran out, lower `workers`. "
                    "Run again to resume."
                )
            self._fail(error)
        finally:
            if worker:
                worker.close()

    def _converse(self, worker: _Worker) -> None:
        """While many tasks are left, the worker holds one in reserve, so that it never waits for this thread."""
        held = worker.converting
        while True:
            match worker.connection.recv():
                case tuple(step):
                    self._report(*step)
                case BaseException() as error:
                    raise error
                case Outcome() as outcome:
                    self._finish(worker.saving.popleft(), outcome)
                case word:
                    if word == DONE:
                        worker.saving.append(held.popleft())
                    while len(held) < 2 and (task := self._take(leaving=2 * self._count if held else 0)):
                        held.append(task)
                        worker.send(task)
            if not held and not worker.saving:
                return
