"""From a sharding to the rows that this host reads, and from those rows to global arrays."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxdata.errors import ConfigError


class Placement:
    """Rows come from the sharding's map of devices, since hosts may share rows or hold scattered ones."""

    def __init__(
        self,
        sharding: NamedSharding,
        microbatches: int | None,
        shapes: Sequence[tuple[int, int]],
        sequences: Collection[str],
    ) -> None:
        if not isinstance(sharding, NamedSharding):
            raise ConfigError(f"Expected a jax.sharding.NamedSharding, found {sharding!r}.")
        self._sharding, self._microbatches, self._sequences = sharding, microbatches, sequences
        self._axes = 1 if microbatches is None else 2
        self.spans_job = len({device.process_index for device in sharding.mesh.devices.flat}) == jax.process_count() > 1
        self._held: dict[int, list[np.ndarray]] = {}
        """By global rows: along each leading axis, the indices that this host holds."""
        self._rows: dict[int, np.ndarray] = {}
        self._routes: dict[tuple[Any, ...], tuple[NamedSharding, tuple[int, ...], list[Any], list[Any]]] = {}
        for rows, length in shapes:
            if microbatches is not None and (microbatches < 1 or rows % microbatches):
                raise ConfigError(f"A batch of {rows} rows does not divide into {microbatches} microbatches.")
            lead = self._lead(rows)
            indices = self._indices(self._sharding_for(self._axes + 1), (*lead, length)).values()
            self._held[rows] = held = [
                np.unique(np.concatenate([np.arange(size)[index[axis]] for index in indices]))
                for axis, size in enumerate(lead)
            ]
            # With microbatches, a host that held only a diagonal of the grid would read the rectangle round it.
            self._rows[rows] = np.arange(rows).reshape(lead)[np.ix_(*held)].reshape(-1)

    def host_rows(self, rows: int) -> np.ndarray:
        return self._rows[rows]

    def put(self, batch: dict[str, np.ndarray], rows: int) -> dict[str, jax.Array]:
        """Copies to this host's devices only, so it runs no collective and is safe on any thread."""
        lead = tuple(len(held) for held in self._held[rows])
        arrays: dict[str, jax.Array] = {}
        for name, array in batch.items():
            key = rows, array.shape[1:], name in self._sequences
            if key not in self._routes:
                self._routes[key] = self._route(*key)
            sharding, shape, devices, slices = self._routes[key]
            local = array.reshape(lead + array.shape[1:])
            shards = jax.device_put([local[each] for each in slices], devices)
            arrays[name] = jax.make_array_from_single_device_arrays(shape, sharding, shards)
        return arrays

    def _lead(self, rows: int) -> tuple[int, ...]:
        return (rows,) if self._microbatches is None else (self._microbatches, rows // self._microbatches)

    def _sharding_for(self, axes: int) -> NamedSharding:
        spec = self._sharding.spec
        return self._sharding if len(spec) <= axes else self._sharding.update(spec=PartitionSpec(*tuple(spec)[:axes]))

    def _indices(self, sharding: NamedSharding, shape: tuple[int, ...]) -> dict[Any, Any]:
        try:
            sharding.shard_shape(shape)
        except ValueError as error:
            raise ConfigError(
                f"A batch of shape {shape} does not divide over {sharding.spec} on {dict(sharding.mesh.shape)}. "
                "Make `batch.rows` and `batch.length` multiples of their mesh axes."
            ) from error
        return dict(sharding.addressable_devices_indices_map(shape))

    def _route(
        self, rows: int, tail: tuple[int, ...], sequence: bool
    ) -> tuple[NamedSharding, tuple[int, ...], list[Any], list[Any]]:
        """Per-example values and sides are sharded by rows alone."""
        shape = self._lead(rows) + tail
        sharding = self._sharding_for(len(shape) if sequence else self._axes)
        indices, slices = self._indices(sharding, shape), []
        for index in indices.values():
            bounds = [
                np.searchsorted(held, each.indices(size)[:2])
                for held, each, size in zip(self._held[rows], index, shape, strict=False)
            ]
            slices.append((*(slice(*each.tolist()) for each in bounds), *index[self._axes :]))
        return sharding, shape, list(indices), slices
