"""Saves and restores an iterator beside Flax NNX objects, in one Orbax checkpoint that any number of hosts can load."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import grain
import orbax.checkpoint as ocp
from flax import nnx

from jaxdata import configuration
from jaxdata.errors import ConfigError, StateError
from jaxdata.layouts import LatentStats
from jaxdata.pipeline.iterator import BatchIterator

Directory: TypeAlias = str | os.PathLike[str] | ocp.CheckpointManager
"""Pass a manager of your own to save in the background, or to keep only some steps."""

_ITERATOR, _STATISTICS = "iterator", "latent_statistics"


def save(
    directory: Directory, iterator: grain.DatasetIterator, model: Any, step: int | None = None, **others: Any
) -> None:
    """Saves the model, `others` such as `optimizer=`, the iterator's state and any latent statistics.

    ```python
    jaxdata.jax.save("checkpoints", batches, model, optimizer=optimizer)
    ```

    Every process calls it. `step` names the checkpoint, and defaults to the number of the iterator's next batch.
    """
    state, source = iterator.get_state(), _source(iterator)
    if step is None:
        if source is None or source.get_state() != state:
            raise ConfigError("This iterator wraps jaxdata's and keeps a state of its own. Pass `step=`.")
        step = source.step
    items: dict[str, Any] = {
        name: ocp.args.StandardSave(nnx.state(each)) for name, each in {"model": model, **others}.items()
    }
    items[_ITERATOR] = ocp.args.JsonSave(state)
    if source and source.statistics:
        items[_STATISTICS] = ocp.args.JsonSave(source.statistics.to_json())
    with _manager(directory) as manager:
        if step in manager.all_steps():
            raise ConfigError(
                f"{manager.directory} has a checkpoint of step {step} already. Remove it, or save elsewhere."
            )
        manager.save(step, args=ocp.args.Composite(**items), force=True)


def restore(
    directory: Directory, iterator: grain.DatasetIterator | None, model: Any, step: int | None = None, **others: Any
) -> int | None:
    """Loads the latest checkpoint, or `step`, into the objects given, each array with the sharding that it has now.

    ```python
    first_step = jaxdata.jax.restore("checkpoints", batches, model, optimizer=optimizer) or 0
    ```

    Returns its step, or None if there is no checkpoint yet. If the iterator refuses the state, nothing is changed.
    """
    objects = {"model": model, **others}
    with _manager(directory) as manager:
        if step is None and (step := manager.latest_step()) is None:
            return None
        state = _json(manager, step, _ITERATOR)
        targets = {name: ocp.args.StandardRestore(nnx.state(each)) for name, each in objects.items()}
        try:
            loaded = manager.restore(step, args=ocp.args.Composite(**targets))
        except ValueError as error:
            raise StateError(
                f"Checkpoint {step} in {manager.directory} does not load into this {' and '.join(objects)}. Build them "
                f"as the run that saved it did, or use another folder. Orbax says: {error!s:.300}"
            ) from error
    if iterator is not None:
        iterator.set_state(state)
    for name, each in objects.items():
        nnx.update(each, loaded[name])
    return step


def saved_state(directory: Directory, step: int | None = None) -> dict[str, Any]:
    """Reads only the iterator's state from the latest checkpoint, or from that of `step`.

    ```python
    changed = pipeline.change(jaxdata.jax.saved_state("checkpoints"))
    ```
    """
    with _manager(directory) as manager:
        return _json(manager, step, _ITERATOR)


def saved_statistics(directory: Directory, step: int | None = None) -> LatentStats:
    """Reads only the latent statistics from a checkpoint, for inference without the dataset.

    ```python
    latents = jaxdata.jax.saved_statistics("checkpoints").denormalize(generated)
    ```
    """
    with _manager(directory) as manager:
        return LatentStats.from_json(_json(manager, step, _STATISTICS))


def _json(manager: ocp.CheckpointManager, step: int | None, item: str) -> Any:
    step = manager.latest_step() if step is None else step
    if step not in manager.all_steps():
        raise ConfigError(f"{manager.directory} has no checkpoint of step {step}. It has: {list(manager.all_steps())}.")
    try:
        return manager.restore(step, args=ocp.args.Composite(**{item: ocp.args.JsonRestore()}))[item]
    except KeyError:
        raise ConfigError(f"Checkpoint {step} in {manager.directory} holds no {item}.") from None


@contextlib.contextmanager
def _manager(directory: Directory) -> Iterator[ocp.CheckpointManager]:
    if isinstance(directory, ocp.CheckpointManager):
        yield directory
    else:
        with ocp.CheckpointManager(configuration.resolve(directory, Path.cwd())) as manager:
            yield manager


def _source(iterator: Any) -> BatchIterator | None:
    """Grain's transforms keep the iterators that they wrap in `_parents`."""
    while not isinstance(iterator, BatchIterator) and len(getattr(iterator, "_parents", ())) == 1:
        iterator = iterator._parents[0]
    return iterator if isinstance(iterator, BatchIterator) else None
