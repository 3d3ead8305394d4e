"""Works out from a sharding which rows this host reads, and turns those rows into global arrays."""

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxdata.errors import ConfigError
from jaxdata.hosts.jax_job import JaxJob
from jaxdata.hosts.job import Job

_Bounds = tuple[tuple[int, int], ...]


class _Route(NamedTuple):
    """How the host's part of one array reaches its devices."""

    sharding: NamedSharding
    global_shape: tuple[int, ...]
    pieces: dict[_Bounds, tuple[slice, ...]]
    """For each piece of the global array that this host holds, where it lies in the host's array."""

    def put(self, own: np.ndarray) -> jax.Array:
        def piece(index: Any) -> np.ndarray:
            return own[self.pieces[_bounds(index, self.global_shape)]]

        # One call for all devices takes a fifth of the time of `device_put` on each.
        return jax.make_array_from_callback(self.global_shape, self.sharding, piece)


class Placement:
    """Rows come from the sharding's map of devices, since hosts may share rows or hold scattered ones.

    The row axes of an array are `[rows]`, or `[microbatches, rows / microbatches]`. `shapes` are checked at once, and
    any other that a restored run brings, when it comes.
    """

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
        self._held = functools.cache(self._find_held)
        self._route = functools.cache(self._find_route)
        self.host_rows = functools.cache(self._find_host_rows)
        spans_job = len({device.process_index for device in sharding.mesh.devices.flat}) == jax.process_count() > 1
        self.job = JaxJob() if spans_job else Job()
        for rows, length in shapes:
            self._indices((*self._row_axes(rows), length))

    def put(self, batch: dict[str, np.ndarray], rows: int) -> dict[str, jax.Array]:
        """Copies to this host's devices only, so it runs no collective and is safe on any thread."""
        own_row_axes = tuple(len(held) for held in self._held(rows))
        arrays: dict[str, jax.Array] = {}
        with jax.transfer_guard_host_to_device("allow"):  # these transfers are meant, as those of `device_put` are
            for name, array in batch.items():
                route = self._route(rows, array.shape[1:], name in self._sequences)
                arrays[name] = route.put(array.reshape(own_row_axes + array.shape[1:]))
        return arrays

    def _row_axes(self, rows: int) -> tuple[int, ...]:
        if self._microbatches is None:
            return (rows,)
        if self._microbatches < 1 or rows % self._microbatches:
            raise ConfigError(f"A batch of {rows} rows does not divide into {self._microbatches} microbatches.")
        return self._microbatches, rows // self._microbatches

    def _find_held(self, rows: int) -> list[np.ndarray]:
        """Along each row axis, the indices that this host's devices hold."""
        row_axes = self._row_axes(rows)
        indices = self._indices(row_axes).values()
        return [
            np.unique(np.concatenate([np.arange(size)[index[axis]] for index in indices]))
            for axis, size in enumerate(row_axes)
        ]

    def _find_host_rows(self, rows: int) -> np.ndarray:
        # With microbatches, a host that held only a diagonal of the grid would read the rectangle round it.
        return np.arange(rows).reshape(self._row_axes(rows))[np.ix_(*self._held(rows))].reshape(-1)

    def _find_route(self, rows: int, row_shape: tuple[int, ...], is_sequence: bool) -> _Route:
        """Works out how one array reaches the devices. Values and sides are sharded by rows alone."""
        row_axes = self._row_axes(rows)
        sharded_shape = row_axes + row_shape if is_sequence else row_axes
        self._indices(sharded_shape)  # refuses a shape that does not divide
        sharding, shape, pieces = self._sharding_for(sharded_shape), row_axes + row_shape, {}
        for index in sharding.addressable_devices_indices_map(shape).values():
            bounds = _bounds(index, shape)
            among_own_rows = [
                np.searchsorted(held, among_all).tolist()
                for held, among_all in zip(self._held(rows), bounds, strict=False)
            ]
            pieces[bounds] = tuple(slice(*each) for each in (*among_own_rows, *bounds[len(row_axes) :]))
        return _Route(sharding, shape, pieces)

    def _sharding_for(self, shape: tuple[int, ...]) -> NamedSharding:
        """The user's sharding, without the axes that this shape lacks."""
        spec = tuple(self._sharding.spec)
        return (
            self._sharding
            if len(spec) <= len(shape)
            else self._sharding.update(spec=PartitionSpec(*spec[: len(shape)]))
        )

    def _indices(self, shape: tuple[int, ...]) -> dict[Any, Any]:
        """By device of this host, its slices of an array of this shape."""
        sharding = self._sharding_for(shape)
        try:
            sharding.shard_shape(shape)
        except ValueError as error:
            raise ConfigError(
                f"A batch of shape {shape} does not divide over {sharding.spec} on {dict(sharding.mesh.shape)}. "
                "Make `batch.rows` and `batch.length` multiples of their mesh axes."
            ) from error
        return dict(sharding.addressable_devices_indices_map(shape))


def _bounds(index: Any, shape: tuple[int, ...]) -> _Bounds:
    """Slices as a key, which before Python 3.12 they cannot be themselves."""
    return tuple(along.indices(size)[:2] for along, size in zip(index, shape, strict=True))
