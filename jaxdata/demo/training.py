"""The training loop: batches on a mesh, and checkpoints that hold the iterator beside the model."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

import jax
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdata.demo.channels import Batch, Channels
from jaxdata.demo.model import TinyModel
from jaxdata.jax import restore, save
from jaxdata.pipeline.pipeline import Pipeline


class Trained(NamedTuple):
    """One step of training that is done."""

    step: int
    loss: float
    """The mean loss of a label or a latent frame, before the step's update."""
    batch: Batch


def train(
    pipeline: Pipeline,
    steps: int | None = None,
    checkpoints: str | os.PathLike[str] | None = None,
    save_every: int = 1000,
    width: int = 64,
    layers: int = 2,
    learning_rate: float = 3e-3,
) -> Iterator[Trained]:
    """Trains on all devices until the data ends or `steps` are done, from the latest of the `checkpoints` if any."""
    mesh = Mesh(jax.devices(), "data")
    model, optimizer = create(pipeline, mesh, width, layers, learning_rate)
    with contextlib.closing(iter(pipeline.device_batches(NamedSharding(mesh, PartitionSpec("data"))))) as batches:
        if checkpoints:
            restore(checkpoints, batches, model, optimizer=optimizer)
        saved = batches.step
        while (steps is None or batches.step < steps) and (batch := next(batches, None)):
            step = batches.step - 1
            yield Trained(step, float(update(model, optimizer, batch, step)), batch)
            if checkpoints and batches.step % save_every == 0:
                save(checkpoints, batches, model, optimizer=optimizer)
                saved = batches.step
        if checkpoints and batches.step > saved:
            save(checkpoints, batches, model, optimizer=optimizer)


def create(
    pipeline: Pipeline, mesh: Mesh, width: int, layers: int, learning_rate: float
) -> tuple[TinyModel, nnx.Optimizer]:
    """A model for this pipeline's batches and its optimiser, with a copy on each device."""
    on_devices = jax.jit(_create, static_argnums=range(4), out_shardings=NamedSharding(mesh, PartitionSpec()))
    return on_devices(Channels.of(pipeline), width, layers, learning_rate)


def _create(channels: Channels, width: int, layers: int, learning_rate: float) -> tuple[TinyModel, nnx.Optimizer]:
    model = TinyModel(channels, width, layers, nnx.Rngs(jax.random.key(0, impl="unsafe_rbg")))
    return model, nnx.Optimizer(model, optax.adam(learning_rate), wrt=nnx.Param)


@nnx.jit
def update(model: TinyModel, optimizer: nnx.Optimizer, batch: Batch, step: int) -> jax.Array:
    """One training step. Returns the loss before it."""

    def mean_loss(model: TinyModel) -> jax.Array:
        total, terms = model(batch, jax.random.key(step))
        return total / terms.clip(1)

    loss, gradients = nnx.value_and_grad(mean_loss)(model)
    optimizer.update(model, gradients)
    return loss
