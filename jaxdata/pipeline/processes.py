"""Calls the user's transform on examples: on the calling thread, or in worker processes.

Workers import this module, so it imports nothing that takes long to load.
"""

import functools
import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from jaxdata.errors import ConfigError, DataError
from jaxdata.machine import cores

Function = Callable[[dict[str, Any], np.random.Generator], Mapping[str, Any]]

SEED_WORDS = 4
"""The 64-bit words from which an example's generator starts."""
_LIBRARY_THREADS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")

_function_of_worker: Any = None


def call_on_each(function: Any, examples: Sequence[dict[str, Any]], seeds: np.ndarray, dataset: str) -> list[Any]:
    """What a transform gives for each example. `seeds` is `[examples, SEED_WORDS]`."""
    if isinstance(function, InProcesses):
        return function.call_on_each(examples, seeds, dataset)
    results = []
    for example, seed in zip(examples, seeds, strict=True):
        id = example["id"]
        try:
            results.append(function(example, np.random.Generator(np.random.PCG64(cast(Any, _Seed(seed))))))
        except Exception as error:
            error.add_note(f"The transform was given example {id!r} of {dataset}.")
            raise
    return results


def as_function(transform: Any) -> Function:
    """Takes a function of an example and a generator, or Grain's `Map` or `RandomMap`."""
    if hasattr(transform, "random_map"):
        return transform.random_map
    if hasattr(transform, "map"):
        return lambda example, _: transform.map(example)
    if not callable(transform):
        raise ConfigError(
            f"transform: expected a function of an example and a generator, or Grain's Map or RandomMap, found "
            f"{transform!r}."
        )
    return transform


class InProcesses:
    """Runs a transform in worker processes, so that slow Python code uses all cores. The batches stay the same.

    ```python
    pipeline = jaxdata.Pipeline.from_config("run.yaml", transform=jaxdata.InProcesses(add_typos))
    ```

    `workers` defaults to the number of cores. They start with the first batch, and end with the pipeline. Each gets a
    copy of the transform, which may be a lambda or a closure. Every example is copied there and back, so this pays off
    for a transform that takes more than about 0.1 ms.
    """

    def __init__(self, transform: Any, workers: int | None = None) -> None:
        if workers is not None and workers < 1:
            raise ConfigError(f"Expected workers >= 1, found {workers}.")
        self._transform, self._function, self._workers = transform, as_function(transform), workers
        self._pool: Any = None
        self._pool_of_process, self._lock = 0, threading.Lock()
        if hasattr(transform, "lengths"):
            self.lengths = transform.lengths

    def __reduce__(self) -> tuple[Any, ...]:
        return InProcesses, (self._transform, self._workers)

    def __call__(self, example: dict[str, Any], rng: np.random.Generator) -> Mapping[str, Any]:
        return self._function(example, rng)

    def call_on_each(self, examples: Sequence[dict[str, Any]], seeds: np.ndarray, dataset: str) -> list[Any]:
        if multiprocessing.current_process().daemon:  # a DataLoader's worker, which may have no children
            return call_on_each(self._function, examples, seeds, dataset)
        import loky

        workers = self._workers or cores()
        with self._lock:
            if self._pool_of_process != os.getpid():
                self._pool = loky.ProcessPoolExecutor(
                    workers,
                    initializer=_start_worker,
                    initargs=(self._function, os.getpid()),
                    env=dict.fromkeys(_LIBRARY_THREADS, "1") | {"JAX_PLATFORMS": "cpu"},  # the TPU is the parent's
                )
                self._pool_of_process = os.getpid()
            pool = self._pool
        size = max(-(-len(examples) // workers), 1)
        try:
            calls = [
                pool.submit(_call_in_worker, examples[first : first + size], seeds[first : first + size], dataset)
                for first in range(0, len(examples), size)
            ]
            return [result for call in calls for result in call.result()]
        except loky.BrokenProcessPool as error:
            self._pool_of_process = 0
            raise DataError(f"A worker process of the transform has died, on examples of {dataset}: {error}") from error


def _start_worker(function: Function, parent: int) -> None:
    global _function_of_worker
    _function_of_worker = function

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _call_in_worker(examples: Sequence[dict[str, Any]], seeds: np.ndarray, dataset: str) -> list[Any]:
    return call_on_each(_function_of_worker, examples, seeds, dataset)


class _Seed(np.random.bit_generator.ISpawnableSeedSequence):
    """Seeds a generator with words that are mixed already, which saves a third of the time of an example."""

    def __init__(self, words: np.ndarray) -> None:
        self._words = words

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        is_for_pcg64 = (n_words, dtype) == (SEED_WORDS, np.uint64)
        return self._words if is_for_pcg64 else self._mixed.generate_state(n_words, dtype)

    def spawn(self, n_children: int) -> Any:
        return self._mixed.spawn(n_children)

    @functools.cached_property
    def _mixed(self) -> np.random.SeedSequence:
        return np.random.SeedSequence(self._words.tolist())
