"""The statistics with which latents are normalised."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxdata.dataset import Dataset
from jaxdata.errors import ConfigError
from jaxdata.layouts.engine.bound import BoundLayout
from jaxdata.layouts.engine.floats import scale_values
from jaxdata.store.format.manifest import checksum
from jaxdata.store.format.moments import Moments
from jaxdata.store.reading.snapshot import Snapshot

MIN_STD = 0.001


@dataclasses.dataclass(frozen=True, eq=False)
class LatentStats:
    """The mean and the standard deviation of each channel of some latents, in float64. No deviation is below 0.001.

    ```python
    frames = pipeline.statistics.denormalize(generated)
    ```
    """

    mean: np.ndarray
    std: np.ndarray

    @classmethod
    def pooled(cls, moments: Iterable[Moments]) -> "LatentStats":
        """The statistics over the frames of several datasets together."""
        moments = list(moments)
        if len(dims := {len(each.mean) for each in moments}) != 1:
            raise ConfigError(f"Latents with {sorted(dims)} channels cannot be pooled or mixed.")
        total = functools.reduce(Moments.merge, moments)
        return cls(np.array(total.mean), np.maximum(np.sqrt(np.divide(total.squares, total.count)), MIN_STD))

    @classmethod
    def of(cls, *datasets: Dataset, field: str = "latents") -> "LatentStats":
        """The statistics over the train splits of these datasets, whichever split each was opened with."""
        for dataset in datasets:
            if field not in dataset.snapshot.manifest.moments:
                raise ConfigError(f"{dataset.snapshot} has no latents field {field!r} with examples in split 'train'.")
        return cls.pooled(dataset.snapshot.manifest.moments[field] for dataset in datasets)

    @classmethod
    def from_json(cls, saved: dict[str, list[float]]) -> "LatentStats":
        """The inverse of `to_json`."""
        return cls(np.array(saved["mean"]), np.array(saved["std"]))

    def to_json(self) -> dict[str, list[float]]:
        """The mean and the deviation as lists, to be saved beside a model."""
        return {"mean": self.mean.tolist(), "std": self.std.tolist()}

    @functools.cached_property
    def float32(self) -> np.ndarray:
        """The mean and the deviation as they are applied: `[2, dim]`."""
        return np.stack([self.mean, self.std]).astype(np.float32)

    @property
    def identity(self) -> str:
        """A checksum, by which a state knows that it is resumed with the same statistics."""
        return checksum(self.float32)

    def normalize(self, latents: Any) -> Any:
        """`(latents - mean) / std` in float32, for `[..., dim]` in numpy or JAX, also inside `jax.jit`."""
        self._check(latents)
        if not isinstance(latents, np.ndarray):
            return (latents.astype(np.float32) - self.float32[0]) / self.float32[1]
        frames = np.ascontiguousarray(latents, np.float16 if latents.dtype == np.float16 else np.float32)
        out = np.empty(frames.shape, np.float32)
        data = np.frombuffer(frames.tobytes() + bytes(frames.nbytes % 4), np.uint8)
        scale_values(data, 0, frames.itemsize, self.float32, out.reshape(-1))
        return out

    def denormalize(self, latents: Any) -> Any:
        """The inverse of `normalize`."""
        self._check(latents)
        return latents.astype(np.float32) * self.float32[1] + self.float32[0]

    def _check(self, latents: Any) -> None:
        if latents.shape[-1:] != self.mean.shape:
            raise ConfigError(f"Expected latents of shape [..., {len(self.mean)}], found {latents.shape}.")


def statistics_of(layouts: Sequence[BoundLayout], snapshots: Sequence[Snapshot] = ()) -> LatentStats | None:
    """The statistics of the latents that these layouts read, by default in their own snapshots. None without any."""
    found = {
        (snapshot.fingerprint, slot.field): snapshot.manifest.moments[slot.field]
        for layout, snapshot in zip(layouts, snapshots or [each.snapshot for each in layouts], strict=True)
        for slot in layout.slots
        if slot.field in snapshot.manifest.moments
    }
    return LatentStats.pooled(found.values()) if found else None
