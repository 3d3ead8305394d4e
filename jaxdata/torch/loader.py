"""A pipeline's batches as tensors, for each rank of a torch job."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from jaxdata.conventions import CONVENTIONS
from jaxdata.errors import ConfigError, suggest
from jaxdata.history.state import sealed
from jaxdata.hosts import ranks
from jaxdata.hosts.job import Host, State
from jaxdata.pipeline.examples import prepare_for_fork
from jaxdata.pipeline.iterator import BatchIterator, Options
from jaxdata.pipeline.pipeline import Pipeline
from jaxdata.pipeline.stats import Stats
from jaxdata.torch import wrappers
from jaxdata.torch.tensors import Transfer, transfer_to

_log = logging.getLogger("jaxdata")


class Loader(IterableDataset):
    """Gives this rank's rows of each global batch as a dict of tensors. It needs no DataLoader.

    ```python
    for batch in Loader(pipeline, device="cuda", convention="huggingface"):
        model(**batch).loss.backward()
    ```

    Integers are int64, masks are bool, and floats keep their type. For a GPU, batches are written as int32 into pinned
    memory, copied ahead on a side stream, and widened there. `convention` is `huggingface`, `huggingface_padded`,
    `maxtext` or `trl`. `threads` and `prefetch` are those of `Pipeline.host_batches`.

    A pass goes through all the pipeline's epochs. It begins at the first step or, until a pass has reached the end, at
    the state that was loaded. Its threads stop when the loop is left.

    The rows are divided among the ranks of `group`, along the data-parallel dimensions of `mesh`, or by `rank` and
    `world_size`. The default is the process group as it is when a pass begins, and under Accelerate its device mesh or
    DeepSpeed's tensor-parallel size. A mesh's dimensions are told apart by these names, unless `data_dims` lists the
    data-parallel ones:

    - Divide the rows: `dp`, `data`, `batch`, `ddp`, `fsdp`, `hsdp`, `replicate`, `shard`, `dp_replicate`, `dp_shard`,
      `data_parallel`.
    - Get equal rows: `tp`, `tensor`, `model`, `mp`, `pp`, `pipeline`, `cp`, `context`, `sp`, `sequence`,
      `tensor_parallel`.

    Ranks compare their data, config and step when a loader is made, when it loads a state, and when a pass begins. The
    comparison waits for nobody, so one rank alone may look at a batch. It pairs loaders by the place in the program
    that calls them, so ranks that run different scripts are not compared. A DataLoader's workers compare nothing, so
    make such a loader after the process group.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        *,
        device: torch.device | str | int | None = None,
        convention: str | None = None,
        group: Any = None,
        mesh: Any = None,
        data_dims: str | Sequence[str] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        threads: int | None = None,
        prefetch: int | None = None,
    ) -> None:
        if not isinstance(pipeline, Pipeline):
            raise ConfigError(f"Expected a pipeline from `jaxdata.Pipeline.from_config`, found {pipeline!r:.200}.")
        if convention is not None and convention not in CONVENTIONS:
            raise ConfigError(f"There is no convention {convention!r}. {suggest(convention, CONVENTIONS)}")
        self.pipeline, self.device = pipeline, torch.device("cpu" if device is None else device)
        if self.device.type == "cuda" and not torch.cuda.is_available():
            raise ConfigError(f"The device is {self.device}, and torch finds no GPU. Leave `device` out for the CPU.")
        self.convention = CONVENTIONS[convention](pipeline) if convention else None
        self._threads, self._prefetch = threads, prefetch
        self._chosen_host = ranks.chosen_host(group, mesh, data_dims, rank, world_size)
        self._job = ranks.job_of(group, mesh, world_size)
        self._parents_host: Host | None = None
        """The parent's rank, for a spawned worker, which is in no process group."""
        self._resumed: Pipeline | None = None
        """Where passes begin after `load_state_dict`, until one reaches the end."""
        self._latest = _at_start(pipeline)
        """The iterator that gave the latest batch, and so holds the state."""
        self._before_held_batch: State | None = None
        """The state to save while Lightning holds the latest batch and has not yet trained on it."""
        self._last_step: int | None = None
        """The number of the run's last step, once `len` has been asked."""
        self._first_step_of_workers: int | None = None
        """The step that went to worker 0 when the pass began. The workers take the later ones in rotation."""
        self._restored_worker: tuple[Pipeline, int] | None = None
        self._copies, self._warned = wrappers.WorkerCopies(), False
        if self._chosen_host or ranks.host_in_job():
            self._host(checked_shapes=pipeline.shapes[-1:])  # a state that is loaded later may be past the other stages
        self._job.join(self._latest.get_state())
        prepare_for_fork(pipeline, np.int64)

    def __len__(self) -> int:
        """The steps of a whole pass. The first call replays the plan. An endless run raises `TypeError`."""
        steps = (self._resumed or self.pipeline).num_steps
        if steps is None:
            raise EndlessError("The run never ends, so its loader has no len. Set `epochs` in the pipeline config.")
        self._last_step = steps - 1
        return steps - self.pipeline.first_step

    def __iter__(self) -> Iterator[dict[str, Any]]:
        wrappers.refuse_accelerate()
        wrappers.refuse_batching()
        try:
            wrappers.refuse_data_loaders_that_lose_batches()
        except ConfigError as refusal:
            return _raising(refusal)  # Lightning would hide an error from here behind one of its own
        worker = get_worker_info()
        if worker is not None and self.device.type != "cpu":
            raise ConfigError(f"DataLoader workers cannot copy to {self.device}. Use num_workers=0, or no `device`.")
        self._copies.pass_begins(worker)
        pipeline = self._start_of_pass()
        pipeline, self._first_step_of_workers = self._restored_worker or (pipeline, pipeline.first_step)
        self._restored_worker = self._before_held_batch = None
        transfer, convention = transfer_to(self.device), self.convention

        def finish(batch: dict[str, np.ndarray], rows: int) -> dict[str, Any]:
            return transfer.send(convention(batch) if convention else batch)

        options = Options(
            self._host(pipeline.shapes_ahead),
            self._threads,
            self._prefetch,
            finish,
            transfer.integers,
            transfer.memory,
            self._job,
        )
        batches = pipeline.batches(options)
        if worker is not None:
            first = (self._first_step_of_workers + worker.id - pipeline.first_step) % worker.num_workers
            batches.set_slice(slice(first, None, worker.num_workers))
        self._latest = batches.__iter__()
        return LoaderIterator(self, self._latest, transfer)

    def state_dict(self) -> dict[str, Any]:
        """The state after the last batch taken, which is equal on all ranks.

        Its keys are `step`, the number of the next batch, and `json`. `pipeline.resume` and `pipeline.change` take it.
        """
        state = sealed(self._state())
        if get_worker_info() is not None:
            return state | {"turns_from": self._first_step_of_workers}
        self._copies.check_state_is_here()
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the state of a loader, or of a JAX or numpy iterator. A pass that is under way goes on from there."""
        if get_worker_info() is not None and "turns_from" in state_dict:  # from a StatefulDataLoader
            state = dict(state_dict)
            turns_from = state.pop("turns_from")
            self._restored_worker = self.pipeline.resume(state), turns_from
            return
        self._resumed = self.pipeline.resume(state_dict)
        self._latest.set_state(state_dict)
        self._before_held_batch = self._last_step = None
        if get_worker_info() is None:
            self._copies.state_loaded()
            prepare_for_fork(self._resumed, np.int64)
            self._job.join(self._latest.get_state())

    def stats(self) -> Stats:
        """What the latest pass has done and waited for in this process, as flat numbers."""
        return self._latest.stats()

    def set_epoch(self, epoch: int) -> None:
        """Changes nothing, since the config holds the epochs. Accelerate calls it on every rank before it iterates."""
        wrappers.refuse_accelerate()

    def __getstate__(self) -> dict[str, Any]:
        wrappers.refuse_accelerate()
        wrappers.refuse_data_loaders_that_lose_batches()
        return self.__dict__ | {"_latest": None, "_parents_host": ranks.host_in_job()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._latest = _at_start(self._resumed or self.pipeline)

    def _state(self) -> State:
        return self._before_held_batch or self._latest.get_state()

    def _host(self, checked_shapes: Sequence[tuple[int, int]]) -> Host:
        """This rank's rows. They are looked up for each pass, as a loader is often made before the process group."""
        parents_host = self._parents_host if get_worker_info() is not None else None
        host = self._chosen_host or ranks.host_in_job() or parents_host or ranks.lone_host()
        for rows, _ in checked_shapes:
            host.check(rows)
        return host

    def _start_of_pass(self) -> Pipeline:
        # A caller that counts to `len`, as Lightning does, never asks for the batch after the last.
        ended = self._last_step is not None and self._latest.step > self._last_step
        if ended and self._latest.stats().batches:
            self._pass_ends()
        elif not ended and get_worker_info() is None and wrappers.lightning_begins_another_epoch():
            return self.pipeline.resume(self._state())  # `limit_train_batches` has cut the pass short
        pipeline = self._resumed or self.pipeline
        self._warn_of_repeats(pipeline)
        return pipeline

    def _warn_of_repeats(self, pipeline: Pipeline) -> None:
        """Warns once when a shuffled run is gone through again. A look at the first batch does not count."""
        repeated = min(self._latest.step - pipeline.first_step, self._latest.stats().batches)
        if repeated > 1 and pipeline.config.shuffle.order == "random" and not self._warned:
            self._warned = True
            _log.warning(
                "A new pass over the loader gives the same batches again, from step %d. For new epochs, set `epochs` "
                "in the pipeline config and iterate once; for evaluation, set `shuffle: false`.",
                pipeline.first_step,
            )

    def _pass_ends(self) -> None:
        if self._resumed is not None:
            worker = get_worker_info()
            self._copies.resumed_pass_ends(worker)
            if worker is None:
                self._resumed = None


class LoaderIterator:
    """One pass. Its threads stop when it is dropped, as by a `break`, and the loader keeps its state."""

    def __init__(self, loader: Loader, batches: BatchIterator, transfer: Transfer) -> None:
        self._loader, self._batches, self._transfer = loader, batches, transfer
        self._ended = False
        self._held_ahead: bool | None = None
        """Whether the caller keeps the latest batch for later. Found out at the first."""

    def __iter__(self) -> "LoaderIterator":
        return self

    def __next__(self) -> dict[str, Any]:
        if self._ended:
            raise StopIteration
        loader = self._loader
        if (worker := get_worker_info()) is not None:
            loader._copies.check_worker(worker)
        if self._held_ahead is None:
            self._held_ahead = worker is None and wrappers.lightning_holds_a_batch()
        before = self._batches.get_state() if self._held_ahead else None
        batch = next(self._batches, None)
        loader._before_held_batch = before
        if batch is None:
            self._ended = True
            loader._pass_ends()
            raise StopIteration
        loader._latest = self._batches
        return self._transfer.receive(batch)

    def close(self) -> None:
        self._ended = True
        self._batches.close()

    __del__ = close


class EndlessError(ConfigError, TypeError):
    """A TypeError is how `len` says that there is no length."""


def _at_start(pipeline: Pipeline) -> BatchIterator:
    """An iterator that only holds the state of the first step, and reads nothing."""
    return pipeline.batches(Options(Host(0, 1))).__iter__()


def _raising(error: Exception) -> Iterator[Any]:
    yield from ()
    raise error
