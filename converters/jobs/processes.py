"""Running tasks on this machine: in the calling process, and in more as soon as there is enough to do.

Workers are fresh interpreters that never import the caller's script. Forking would abort TensorStore and
JAX, and `multiprocessing`'s spawn runs a script without a `__main__` guard again.
"""

import collections
import contextlib
import os
import pickle
import subprocess
import sys
import threading
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection, Pipe

import cloudpickle

from converters.jobs.interpreter import rare_collections, spare_pandas
from converters.jobs.work import Outcome, Progress, Task, Work
from jaxdata.errors import DataError

_PATIENCE = 0.5
"""Seconds of work before workers start, unless their number was given or the sources are large."""
_LARGE_BYTES = 64 << 20
_WORKER = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    "from converters.jobs.processes import serve; serve(int(sys.argv[1]))"
)


def cores() -> int:
    """That this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def run(work: Work, tasks: Sequence[Task], workers: int | None, progress: Progress) -> dict[str, Outcome]:
    """The outcomes by key. No process or thread outlives the call, and the first failure ends it."""
    count = min(workers or cores(), len(tasks)) if all(task.unit.files for task in tasks) else 1
    eager = workers or sum(task.unit.size for task in tasks) >= _LARGE_BYTES
    return _Pool(work, tasks, progress).run(count, 0 if eager else _PATIENCE)


class _Pool:
    def __init__(self, work: Work, tasks: Sequence[Task], progress: Progress) -> None:
        self._work, self._progress = work, progress
        self._waiting = collections.deque(tasks)
        self._total = len(tasks)
        self._outcomes: dict[str, Outcome] = {}
        self._failure: BaseException | None = None
        self._processes: list[subprocess.Popen[bytes]] = []
        self._lock = threading.Lock()
        self._over = threading.Event()

    def run(self, count: int, delay: float) -> dict[str, Outcome]:
        threads = [threading.Thread(target=self._drive, args=(count, delay), daemon=True) for _ in range(count - 1)]
        try:
            for thread in threads:
                thread.start()
            while task := self._take():
                self._finish(task, self._work.run(task, self._report))
            if self._total:
                self._over.wait()
            self._report(0, 0, 0)
            return self._outcomes
        finally:
            with self._lock:
                self._over.set()
                for process in self._processes:
                    process.kill()
            for thread in threads:
                if thread.ident:
                    thread.join()

    def _take(self) -> Task | None:
        with self._lock:
            return self._waiting.popleft() if self._waiting and not self._over.is_set() else None

    def _finish(self, task: Task, outcome: Outcome) -> None:
        with self._lock:
            self._outcomes[task.key] = outcome
            if len(self._outcomes) == self._total:
                self._over.set()

    def _report(self, size: int, rows: int, rejected: int) -> None:
        with self._lock:
            if self._failure is not None:
                raise self._failure
            self._progress(size, rows, rejected)

    def _drive(self, count: int, delay: float) -> None:
        """Starts one worker, and gives it tasks once it is ready."""
        self._over.wait(delay)
        task = process = None
        ours, theirs = Pipe()
        try:
            with self._lock, theirs:
                if self._over.is_set() or not self._waiting:
                    return
                process = _start(theirs, max(1, cores() // count))
                self._processes.append(process)
            ours.send_bytes(cloudpickle.dumps(self._work))
            self._receive(ours)
            while task := self._take():
                ours.send_bytes(cloudpickle.dumps(task))
                self._finish(task, self._receive(ours))
        except BaseException as error:
            if process and isinstance(error, EOFError | ConnectionError):
                doing = f" on {task.unit.files[0]}" if task else ""
                error = DataError(
                    f"A worker ended with status {process.wait()}{doing}. If memory ran out, lower `workers`. "
                    "Run again to resume."
                )
            with self._lock:
                if not self._over.is_set():
                    self._failure = error
                    self._over.set()
        finally:
            ours.close()
            if process:
                process.kill()
                process.communicate()

    def _receive(self, connection: Connection) -> Outcome:
        while isinstance(message := connection.recv(), tuple):
            self._report(*message)
        if isinstance(message, BaseException):
            raise message
        return message


def _start(connection: Connection, threads: int) -> subprocess.Popen[bytes]:
    shares = dict.fromkeys(("RAYON_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))
    if threads == 1:
        shares["TOKENIZERS_PARALLELISM"] = "false"
    environment = os.environ | shares | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [sys.executable, "-P", "-c", _WORKER, str(connection.fileno())]
    return subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[connection.fileno()], env=environment)


@rare_collections()
def serve(descriptor: int) -> None:
    """A worker's life. Its input closes when its parent dies, however that happens."""

    def end_with_parent() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    connection = Connection(descriptor)
    spare_pandas()
    try:
        work: Work = pickle.loads(connection.recv_bytes())
        work.recipe.texts  # noqa: B018  (loaded before the worker says that it is ready)
        connection.send(None)
        while True:
            connection.send(work.run(pickle.loads(connection.recv_bytes()), lambda *step: connection.send(step)))
    except Exception as error:
        error.add_note(f"In a worker:\n{traceback.format_exc()}")
        with contextlib.suppress(OSError):
            connection.send_bytes(cloudpickle.dumps(error))
