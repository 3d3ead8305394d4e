"""The training loop: batches on a mesh, and checkpoints that hold the iterator beside the model."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import NamedTuple

import jax
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdata.demo.channels import Batch
from jaxdata.demo.model import TinyModel
from jaxdata.jax import restore, save
from jaxdata.pipeline.pipeline import Pipeline

_adam = functools.cache(optax.adam)  # equal optimisers share a compiled step


class Trained(NamedTuple):
    step: int
    loss: float
    """Per label or latent frame, before the step's update."""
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

    @functools.partial(jax.jit, out_shardings=NamedSharding(mesh, PartitionSpec()))
    def create() -> tuple[TinyModel, nnx.Optimizer]:
        model = TinyModel(pipeline, width, layers, nnx.Rngs(0))
        return model, nnx.Optimizer(model, _adam(learning_rate), wrt=nnx.Param)

    model, optimizer = create()
    with contextlib.closing(iter(pipeline.device_batches(NamedSharding(mesh, PartitionSpec("data"))))) as batches:
        if checkpoints:
            restore(checkpoints, batches, model, optimizer=optimizer)
        saved = batches.step
        while (steps is None or batches.step < steps) and (batch := next(batches, None)):
            step = batches.step - 1
            yield Trained(step, float(_update(model, optimizer, batch, step)), batch)
            if checkpoints and batches.step % save_every == 0:
                save(checkpoints, batches, model, optimizer=optimizer)
                saved = batches.step
        if checkpoints and batches.step > saved:
            save(checkpoints, batches, model, optimizer=optimizer)


@nnx.jit
def _update(model: TinyModel, optimizer: nnx.Optimizer, batch: Batch, step: int) -> jax.Array:
    def mean_loss(model: TinyModel) -> jax.Array:
        total, count = model(batch, jax.random.key(step))
        return total / count.clip(1)

    loss, gradients = nnx.value_and_grad(mean_loss)(model)
    optimizer.update(model, gradients)
    return loss
