"""A run that meets every kind of fault, compared batch by batch with one that meets none.

    python -m benchmarks.soak [--throttle 120]

Three JAX processes train with Orbax checkpoints through three stages, from an S3 server on loopback. The server
throttles for two minutes, breaks off one answer in twenty, and holds one damaged record. The job is killed twice, and
resumes on two processes. It exits with 0 if all batches equal those of an undisturbed run, but for that record.
"""

import argparse
import contextlib
import http.client
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import converters
import jaxdata
from jaxdata.store.io.location import Location
from tests import s3, servers

_STEPS, _SAVE_EVERY, _DAMAGED_STEP, _THROTTLE_FROM_STEP = 450, 40, 200, 20
_JOBS = [(3, 170), (2, 310), (2, None)]
"""For each start of the job: its processes, and the step at which it is killed."""
_SOURCES = {"web": 30_000, "code": 6000}


def _config(root: str) -> dict[str, Any]:
    return {
        "sources": [{"name": name, "path": f"{root}/{name}", "weight": size} for name, size in _SOURCES.items()],
        "layout": {"name": "text", "eos": 1},
        "too_long": "split",
        "shuffle": {"block": 64},
        "batch": {"rows": 6, "length": 256},
        "stages": [
            {"step": 150, "batch": {"rows": 12}},
            {"step": 300, "batch": {"rows": 6, "length": 1024}, "weights": {"web": 1, "code": 3}},
        ],
        "epochs": None,
        "damaged": {"skip": 1},
    }


def _train(folder: Path, port: int, processes: int, index: int) -> None:
    """One process of the job. It saves the rows that it holds of each step."""
    import jax
    import optax
    from flax import nnx

    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, processes, index, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    mesh = jax.sharding.Mesh(jax.devices(), "data")
    model = nnx.Embed(16, 16, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
    for each in (model, optimizer):
        nnx.update(each, jax.device_put(nnx.state(each), jax.NamedSharding(mesh, jax.P())))

    @nnx.jit
    def update(model: Any, optimizer: Any, batch: Any) -> Any:
        def loss(model: Any) -> Any:
            losses = optax.softmax_cross_entropy_with_integer_labels(model(batch["inputs"] % 16), batch["targets"] % 16)
            return losses.mean(where=batch["targets"] >= 0)

        value, gradients = nnx.value_and_grad(loss)(model)
        optimizer.update(model, gradients)
        return value

    pipeline = jaxdata.Pipeline.from_config(_config("s3://bucket"))
    batches = iter(pipeline.device_batches(jax.NamedSharding(mesh, jax.P("data"))))
    jaxdata.jax.restore(folder.parent / "checkpoints", batches, model, optimizer=optimizer)
    while (step := batches.step) < _STEPS:
        batch = next(batches)
        assert np.isfinite(float(update(model, optimizer, batch)))
        draft = folder / f"draft-{index}.npz"
        np.savez(draft, **{name: np.asarray(array.addressable_data(0)) for name, array in batch.items()})
        draft.rename(folder / f"{step}-{index}.npz")
        if batches.step % _SAVE_EVERY == 0:
            jaxdata.jax.save(folder.parent / "checkpoints", batches, model, optimizer=optimizer)
    print(f"process {index}: {json.dumps(batches.stats())}", flush=True)


class _Faults:
    """Passes requests on to the S3 server, except while it throttles. It breaks off some answers."""

    def __init__(self, upstream: str, throttle_seconds: float, trigger: Path) -> None:
        self._upstream, self._seconds, self._trigger = upstream.removeprefix("http://"), throttle_seconds, trigger
        self._until: float | None = None
        self._random = random.Random(0)
        self.throttled = self.broken = 0

    def __call__(self, request: servers.Request) -> tuple[int, dict[str, str], bytes]:
        if self._until is None and self._trigger.exists():
            self._until = time.monotonic() + self._seconds
        if self._until and time.monotonic() < self._until:
            self.throttled += 1
            return 503, {}, b"<Error><Code>SlowDown</Code></Error>"
        with contextlib.closing(http.client.HTTPConnection(self._upstream)) as connection:
            connection.request(request.method, request.target, request.body, dict(request.headers))
            answer = connection.getresponse()
            headers, body = {name.title(): value for name, value in answer.getheaders()}, answer.read()
        is_broken = self._random.random() < 0.05
        self.broken += is_broken
        return answer.status, headers, body[: len(body) // 2] if is_broken else body


def _run_job(folder: Path, processes: int, killed_at: int | None, endpoint: str) -> None:
    folder.mkdir()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "benchmarks.soak", "--host", str(folder), str(port), str(processes)]
    environment = os.environ | {"AWS_ENDPOINT_URL": endpoint, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    hosts = [subprocess.Popen([*command, str(index)], env=environment) for index in range(processes)]
    try:
        while not (folder / f"{killed_at}-0.npz").exists() and any(host.poll() is None for host in hosts):
            if any(host.poll() for host in hosts):
                raise SystemExit("A process of the job has failed.")
            time.sleep(0.02)
    finally:
        for host in hosts:
            host.kill()
            host.wait()


def _upload_with_damage(folder: Path, tokens: np.ndarray) -> None:
    stored, damaged = tokens.astype(np.uint16).tobytes()[:16], 0
    for file in (each for name in _SOURCES for each in (folder / name).rglob("*") if each.is_file()):
        data = file.read_bytes()
        damaged += data.count(stored)
        flipped = data.replace(stored, bytes([stored[0] ^ 1]) + stored[1:])
        Location("s3://bucket").write(file.relative_to(folder).as_posix(), flipped)
    assert damaged == 1


def _compare(folder: Path, pipeline: jaxdata.Pipeline, victim: str) -> tuple[int, int]:
    """Returns how many steps were compared, those that ran twice included, and how many held the damaged record."""
    compared = with_damage = 0
    for step, expected in zip(range(_STEPS), pipeline.host_batches(), strict=False):
        for row, ids in enumerate(pipeline.explain(step)):
            if victim in ids:
                own = expected["segment_ids"][row] == ids.index(victim) + 1
                for name, array in expected.items():
                    array[row, own] = pipeline.blank_batches()[0][name][0, 0]
                with_damage += 1
        before = compared
        for number, (processes, _) in enumerate(_JOBS):
            files = [folder / f"job-{number}/{step}-{index}.npz" for index in range(processes)]
            if all(file.exists() for file in files):
                hosts = [dict(np.load(file)) for file in files]
                found = {name: np.concatenate([each[name] for each in hosts]) for name in hosts[0]}
                np.testing.assert_equal(found, expected, f"step {step} of job {number}")
                compared += 1
        assert compared > before, f"no job has run step {step}"
    return compared, with_damage


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--throttle", type=float, default=120, help="seconds")
    parser.add_argument("--host", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.host:
        _train(Path(args.host[0]), *map(int, args.host[1:]))
        return

    with tempfile.TemporaryDirectory(prefix="jaxdata-soak-") as scratch, s3.server() as environment:
        folder, rng = Path(scratch), np.random.default_rng(0)
        os.environ.update(environment, JAXDATA_CACHE=f"{scratch}/cache")
        for name, size in _SOURCES.items():
            rows = ({"id": f"{name}-{n}", "text": rng.integers(2, 50_000, rng.integers(10, 400))} for n in range(size))
            fields = {"text": {"kind": "tokens", "vocab_size": 50_000}}
            converters.convert({"source": rows, "output": f"{scratch}/{name}", "id": "id", "fields": fields})
        undisturbed = jaxdata.Pipeline.from_config(_config(scratch))
        victim = undisturbed.explain(_DAMAGED_STEP)[0][0]
        _upload_with_damage(folder, jaxdata.open(folder / victim.partition("-")[0]).by_id(victim)["text"])

        trigger = folder / f"job-0/{_THROTTLE_FROM_STEP}-0.npz"
        with servers.serving(faults := _Faults(environment["AWS_ENDPOINT_URL"], args.throttle, trigger)) as server:
            for number, (processes, killed_at) in enumerate(_JOBS):
                _run_job(folder / f"job-{number}", processes, killed_at, server.url)
        compared, with_damage = _compare(folder, undisturbed, victim)
    assert with_damage and faults.broken and (faults.throttled or not args.throttle)
    print(
        f"All {_STEPS} steps equal an undisturbed run's, and so do the {compared - _STEPS} that ran twice. Of "
        f"{len(server.requests)} requests, {faults.throttled} were throttled and {faults.broken} broken off. "
        f"Example {victim} was padding in {with_damage} rows."
    )


if __name__ == "__main__":
    main()
