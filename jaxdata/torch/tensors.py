"""From numpy batches to tensors, on the CPU or on a device."""

from typing import Any

import ml_dtypes
import numpy as np
import torch

from jaxdata.pipeline.buffers import aligned_bytes

_STAY_INT32 = ("cu_seq_lens_q", "cu_seq_lens_k")


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """Shares the array's memory and keeps it alive, except for uint32, which torch can hardly compute with."""
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array.astype(np.int64) if array.dtype == np.uint32 else array)


class Transfer:
    """`send` runs on the prefetch threads, and `receive` where the batch is used.

    Here the kernel writes int64 itself, so nothing is copied unless the device is not the CPU.
    """

    integers: Any = np.int64

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def memory(self, size: int) -> np.ndarray:
        return aligned_bytes(size)

    def send(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {name: as_tensor(each) if isinstance(each, np.ndarray) else each for name, each in batch.items()}

    def receive(self, batch: dict[str, Any]) -> dict[str, Any]:
        if self._device.type == "cpu":
            return batch
        return {name: each.to(self._device) if torch.is_tensor(each) else each for name, each in batch.items()}


class CudaTransfer(Transfer):
    """The kernel writes int32 into pinned memory. A side stream copies it, and widens it on the device."""

    integers = np.int32

    def __init__(self, device: torch.device) -> None:
        super().__init__(torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index))
        self._stream = torch.cuda.Stream(self._device, priority=-1)

    def memory(self, size: int) -> np.ndarray:
        with torch.cuda.device(self._device):  # on another thread, pinning would make a context on device 0
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()

    def send(self, batch: dict[str, Any]) -> dict[str, Any]:
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            sent = {
                name: self._copy(each, name not in _STAY_INT32) if isinstance(each, np.ndarray) else each
                for name, each in batch.items()
            }
            # The buffers are reused as soon as `batch` is gone. Waiting here also spares the consumer's stream a wait.
            self._stream.record_event(torch.cuda.Event(blocking=True)).synchronize()
        return sent

    def receive(self, batch: dict[str, Any]) -> dict[str, Any]:
        stream = torch.cuda.current_stream(self._device)
        for each in batch.values():
            if torch.is_tensor(each):
                each.record_stream(stream)  # or the next copy could take its memory while a step still reads it
        return batch

    def _copy(self, array: np.ndarray, widen: bool) -> torch.Tensor:
        if array.dtype == np.int64:  # a convention widened it
            tensor = torch.empty(array.shape, dtype=torch.int32, device="cpu", pin_memory=True)
            np.copyto(tensor.numpy(), array, casting="same_kind")
        else:
            tensor = as_tensor(array)
        if not tensor.is_pinned():
            tensor = tensor.pin_memory()
        tensor = tensor.to(self._device, non_blocking=True)
        return tensor.long() if widen and tensor.dtype == torch.int32 else tensor


def transfer_to(device: torch.device) -> Transfer:
    return CudaTransfer(device) if device.type == "cuda" else Transfer(device)
