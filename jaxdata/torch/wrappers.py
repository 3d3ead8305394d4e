"""What a loader must know of those who wrap it: DataLoader, its workers, Accelerate and Lightning.

None of them has a hook through which a dataset could learn how it is used, and each can lose or repeat batches in
silence. So the few questions below look for these libraries on the call stack. Workers report in shared memory.
"""

import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch

from jaxdata.errors import ConfigError, StateError

_LOADS, _IN_WORKERS, _ENDED = range(3)
_DATA_LOADERS = ("torch.utils.data.dataloader", "stateful_dataloader.stateful_dataloader")
_LIGHTNING_LOOPS = (".loops.fit_loop", ".loops.training_epoch_loop", ".loops.evaluation_loop")


def _callers(*module_endings: str) -> Iterator[FrameType]:
    """The frames of these modules on the stack, innermost first. A forked worker still has its parent's stack."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").endswith(module_endings):
            yield frame


def refuse_accelerate() -> None:
    """Refuses to be read through one of Accelerate's data loaders, also behind a dataset of the user's."""
    if any(_callers("accelerate.data_loader")):
        raise ConfigError(
            "Accelerate would split these batches between the ranks a second time, and read ahead of the saved state. "
            "Iterate over the jaxdata Loader itself, with `device=accelerator.device`, and wrap it in no DataLoader. "
            "In place of transformers.Trainer, use jaxdata.torch.Trainer."
        )


def refuse_batching() -> None:
    """Refuses a DataLoader with a `batch_size`. Only `Loader.__iter__` may call this, since it looks at its caller."""
    caller = sys._getframe(2)
    if caller.f_globals.get("__name__") == "torch.utils.data._utils.fetch" and caller.f_locals.get("auto_collation"):
        raise ConfigError(
            "The jaxdata Loader gives whole batches, which this DataLoader would stack. Pass it `batch_size=None`, and "
            "set the size with `batch.rows` in the pipeline config."
        )


def refuse_data_loaders_that_lose_batches() -> None:
    """Refuses a DataLoader under Lightning, or one that is out of order.

    It is called where a pass begins, and in the parent while that pickles the loader for a spawned worker.
    """
    for frame in _callers(*_DATA_LOADERS):
        if _lightning_training_frame():
            raise ConfigError(
                "Lightning cannot save the exact state of a jaxdata Loader inside a DataLoader, so a resume would "
                "repeat or skip batches. Give Lightning the Loader itself: it has its own threads."
            )
        outer = frame.f_locals.get("loader")
        if not getattr(outer, "in_order", True) and getattr(outer, "num_workers", 0) > 1:
            raise ConfigError(
                "With `in_order=False`, the fastest worker's batch comes first, so the ranks would train on different "
                "steps and a resume would lose batches. Leave `in_order` on."
            )


def lightning_holds_a_batch() -> bool:
    """Whether Lightning fetches one batch ahead of its training step, as it does where a loader has no length."""
    for frame in _callers("lightning.pytorch.loops.fetchers", "pytorch_lightning.loops.fetchers"):
        fetcher = frame.f_locals.get("self")
        return getattr(fetcher, "prefetch_batches", 0) > 0 and getattr(fetcher, "length", 0) is None
    return False


def lightning_begins_another_epoch() -> bool:
    """Whether this pass is for a later epoch of training. Lightning asks for its first one in `setup_data`."""
    frame = _lightning_training_frame()
    return frame is not None and frame.f_code.co_name == "on_run_start"


def _lightning_training_frame() -> FrameType | None:
    """The innermost of Lightning's loops, unless that validates."""
    frame = next(_callers(*_LIGHTNING_LOOPS), None)
    return None if frame is None or frame.f_globals["__name__"].endswith("evaluation_loop") else frame


class SharedIntegers:
    """A few integers that a process shares with the DataLoader workers that it starts."""

    def __init__(self, count: int) -> None:
        self.__setstate__(torch.zeros(count, dtype=torch.int64, device="cpu"))

    def __getstate__(self) -> torch.Tensor:
        return self._tensor

    def __setstate__(self, tensor: Any) -> None:
        self._tensor = tensor.share_memory_()
        self.values: np.ndarray = tensor.numpy()


class WorkerCopies:
    """Workers iterate over copies of a loader. This refuses where one would act on what another has outdated."""

    def __init__(self) -> None:
        self._shared, self._loads = SharedIntegers(3), 0

    def state_loaded(self) -> None:
        self._loads += 1
        self._shared.values[:] = self._loads, 0, 0

    def pass_begins(self, worker: Any) -> None:
        self._shared.values[_IN_WORKERS] = worker is not None

    def check_worker(self, worker: Any) -> None:
        """Refuses an outdated copy. It runs for each batch, as an error in `__iter__` kills a persistent worker."""
        shared = self._shared.values
        if shared[_LOADS] != self._loads:
            raise StateError(
                "The Loader was given a state after the DataLoader's workers had started, and they cannot see it. Load "
                "the state first, or make a new DataLoader."
            )
        if worker.id == 0 and shared[_ENDED]:
            raise StateError(
                "A second pass through workers would begin at the loaded state again, and miss the steps before it. "
                "Set `epochs` in the pipeline config and iterate once, or use num_workers=0."
            )

    def resumed_pass_ends(self, worker: Any) -> None:
        """Worker 0 alone looks at this, so it cannot see the end of a pass that it has yet to begin."""
        if worker is None or worker.id == 0:
            self._shared.values[_ENDED] = worker is not None

    def check_state_is_here(self) -> None:
        if self._shared.values[_IN_WORKERS]:
            raise StateError(
                "This Loader's batches went through DataLoader workers, so it does not know how many were used. Save "
                "the state of a torchdata StatefulDataLoader, or use num_workers=0: the Loader has its own threads."
            )
