"""On a GPU: how long a training step waits for a batch of the headline run, and the rate without any step.

    python -m benchmarks.torch_wait [torch] [jax]

The step is a small codec model's forward and backward pass, and its loss is read each time, so nothing but the
loader's own prefetch can hide a wait. Each framework runs in a process of its own.
"""

import itertools
import json
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from benchmarks import timing
from benchmarks.corpus import HEADLINE, headline_config

_STEPS, _WARM = 300, 50
_WIDTH, _CODES = 256, HEADLINE.size + 2


def _timed(batches: Iterable[Any], step: Callable[[Any], object], ready: Callable[[Any], object]) -> dict[str, float]:
    """`ready` returns once the batch is on the device."""
    iterator, waits, steps = iter(batches), [], []
    for _ in range(_WARM + _STEPS):
        began = time.perf_counter()
        ready(batch := next(iterator))
        waits.append((arrived := time.perf_counter()) - began)
        step(batch)
        steps.append(time.perf_counter() - arrived)
    began, count = time.perf_counter(), 0
    for batch in itertools.islice(iterator, 10 * _STEPS):
        ready(batch)
        count += np.prod(batch["segment_ids"].shape)
    rate, waits_ms = count / (time.perf_counter() - began), 1e3 * np.array(waits[_WARM:])
    return {
        "step_ms": 1e3 * np.median(steps[_WARM:]),
        "wait_median_ms": np.median(waits_ms),
        "wait_mean_ms": waits_ms.mean(),
        "wait_p99_ms": np.quantile(waits_ms, 0.99),
        "positions_per_second_without_a_step": rate,
    }


def _torch(prefetch_to_device: bool) -> dict[str, Any]:
    import torch
    from torch import nn

    import jaxdata

    embed = nn.EmbeddingBag(HEADLINE.width * _CODES, _WIDTH).cuda()
    head = nn.Linear(_WIDTH, HEADLINE.width * _CODES).cuda()
    offsets = torch.arange(HEADLINE.width).cuda() * _CODES

    def step(batch: dict[str, torch.Tensor]) -> float:
        with torch.autocast("cuda", torch.bfloat16):
            logits = head(embed(batch["audio_codes"].flatten(0, 1) + offsets))
            loss = nn.functional.cross_entropy(logits.view(-1, _CODES), batch["labels"].flatten())
        loss.backward()
        return loss.item()

    def ready(batch: dict[str, torch.Tensor]) -> None:
        batch.update({name: tensor.cuda() for name, tensor in batch.items()})
        torch.cuda.current_stream().synchronize()

    pipeline = jaxdata.Pipeline.from_config(headline_config())
    loader = jaxdata.torch.Loader(pipeline, device="cuda" if prefetch_to_device else None)
    name = 'Loader(device="cuda")' if prefetch_to_device else "Loader, then .cuda()"
    return {"name": name, "device": torch.cuda.get_device_name(), **_timed(loader, step, ready)}


def _jax() -> dict[str, Any]:
    import jax
    import jax.numpy as jnp
    import optax

    import jaxdata

    weights = jnp.zeros((HEADLINE.width * _CODES, _WIDTH)), jnp.zeros((_WIDTH, HEADLINE.width, _CODES), jnp.bfloat16)

    @jax.jit
    @jax.value_and_grad
    def loss_and_gradient(weights: Any, batch: dict[str, jax.Array]) -> jax.Array:
        x = weights[0][batch["audio_codes"] + jnp.arange(HEADLINE.width) * _CODES].mean(axis=2)
        logits = jnp.einsum("rlw,wkc->rlkc", x.astype(jnp.bfloat16), weights[1]).astype(jnp.float32)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(batch["labels"], 0))
        return losses.mean(where=batch["labels"] >= 0)

    device = jax.devices()[0]
    sharding = jax.NamedSharding(jax.sharding.Mesh([device], ("data",)), jax.P("data"))
    batches = jaxdata.Pipeline.from_config(headline_config()).device_batches(sharding)
    figures = _timed(batches, lambda batch: float(loss_and_gradient(weights, batch)[0]), jax.block_until_ready)
    return {"name": "device_batches", "device": device.device_kind, **figures}


def rows(frameworks: Iterable[str] = ("torch", "jax")) -> list[dict[str, Any]]:
    runs = {"torch": [(_torch, True), (_torch, False)], "jax": [(_jax,)]}
    return [timing.isolated(*run) for framework in frameworks for run in runs[framework]]


if __name__ == "__main__":
    print(json.dumps(rows(sys.argv[1:] or ("torch", "jax")), indent=2))
