"""Block shuffle against SeaweedFS on loopback, behind a proxy that adds 30 ms to each request and fails 1% of them.

Needs `weed` on the PATH (conda-forge: seaweedfs).
"""

import contextlib
import itertools
import os
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import boto3
import numpy as np
from botocore.config import Config

import jaxdata
from benchmarks.corpus import CLIPS_PER_SPEAKER, HEADLINE
from benchmarks.timing import Benchmark, Measured, Row, figure, forked, measure, row, with_peers
from jaxdata.store.io.location import Location
from tests import proxy

_URL, _HOSTS, _STEPS = "s3://bucket/headline", 8, 100


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def _seaweed() -> Iterator[str]:
    ports = {
        f"{role}.port{suffix}": _free_port() for role in ("master", "volume", "filer", "s3") for suffix in ("", ".grpc")
    }
    options = ["-s3.port.iceberg=0", *(f"-{key}={port}" for key, port in ports.items())]
    with tempfile.TemporaryDirectory() as folder:
        command = [
            "weed",
            "server",
            "-s3",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.telemetry=false",
            f"-dir={folder}",
        ]
        with subprocess.Popen(
            [*command, *options], cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as server:
            try:
                url, patient = f"http://127.0.0.1:{ports['s3.port']}", Config(retries={"max_attempts": 8})
                boto3.client("s3", "us-east-1", endpoint_url=url, config=patient).create_bucket(Bucket="bucket")
                yield url
            finally:
                server.kill()


@contextlib.contextmanager
def _in_bucket(path: str) -> Iterator[str]:
    """Copies a dataset to `_URL`, and yields the proxy that the environment now points to."""
    # SeaweedFS makes an account of the credentials that it is started with.
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_ACCESS_KEY_ID="testing", AWS_SECRET_ACCESS_KEY="testing")
    with _seaweed() as server, proxy.distant(server) as distant:
        os.environ["AWS_ENDPOINT_URL"] = server
        local = Location(path)
        for key in local.sizes_below():
            Location(_URL).copy_in(key, local, key)
        os.environ["AWS_ENDPOINT_URL"] = distant
        yield distant


def _pipeline(path: str, shuffle: Any = None) -> jaxdata.Pipeline:
    config = {"layout": "higgs_v3", "reference": "same_group", "batch": {"rows": 32, "length": 4096}, "epochs": None}
    return jaxdata.Pipeline.from_config(config | {"sources": [path], "shuffle": shuffle or {"block": 256}})


def _host(path: str, host: int) -> list[int]:
    """Takes the host's first steps from the bucket. Returns the examples that they use."""
    local = _pipeline(path)
    for batch, expected in itertools.islice(
        zip(*(each.host_batches(host, _HOSTS) for each in (_pipeline(_URL), local)), strict=True), _STEPS
    ):
        np.testing.assert_equal(batch, expected)
    rows = [row for step in range(_STEPS) for row in local.segments(step)[4 * host :][:4]]
    return [int(id) for row in rows for each in row for id in (each.id, each.reference) if id]


def _traffic(store: str) -> Iterator[Row]:
    """Counts, which do not depend on what else the machine does."""
    path = HEADLINE.dataset(store)
    sizes = np.concatenate([4 * each["text"].lengths + 16 * each["codes"].lengths for each in HEADLINE.columns()])
    with _in_bucket(path) as distant:
        hosts = [(forked(_host, path, host), proxy.traffic(distant)) for host in range(_HOSTS)]
    per_request = min(len(used) / seen["requests"] for used, seen in hosts)
    yield figure(f"s3, {store}: examples per request, worst host", "", per_request)
    per_byte = max(seen["bytes"] / sizes[used].sum() for used, seen in hosts)
    yield figure(f"s3, {store}: bytes read per byte used, worst host", "", per_byte)


def _rate(path: str, hosts: int) -> Measured:
    return measure(_pipeline(path).host_batches(0, hosts), warm=4)


def _rates(store: str) -> Iterator[Row]:
    path = HEADLINE.dataset(store)
    with _in_bucket(path):
        for hosts in (_HOSTS, 1):
            disk = {"disk": forked(_rate, path, hosts)} if with_peers() else {}
            yield row(f"s3, {store}: one host of {hosts}", "positions/s", forked(_rate, _URL, hosts), disk)


def _speakers(path: str, shuffle: Any) -> list[float]:
    """Distinct speakers in a row, in a batch, and in 100 batches."""
    pipeline = _pipeline(path, shuffle)
    steps = [[{int(id) // CLIPS_PER_SPEAKER for id in row} for row in pipeline.explain(step)] for step in range(_STEPS)]
    batches = [set().union(*rows) for rows in steps]
    return [
        np.mean([len(row) for rows in steps for row in rows]),
        np.mean(list(map(len, batches))),
        len(set().union(*batches)),
    ]


def _mixing() -> Iterator[Row]:
    path = HEADLINE.dataset()
    spans = ("a row", "a batch", "100 batches")
    for span, blocks, full in zip(spans, _speakers(path, None), _speakers(path, True), strict=True):
        yield figure(f"blocks: speakers in {span}", "", blocks, peer=full, peer_name="full shuffle")


def benchmarks() -> Iterator[Benchmark]:
    for store in ("array_record", "tensorstore"):
        yield Benchmark(f"s3 traffic, {store}", partial(_traffic, store), partial(HEADLINE.dataset, store))
        yield Benchmark(f"s3 rate, {store}", partial(_rates, store), partial(HEADLINE.dataset, store))
    yield Benchmark("blocks", _mixing, HEADLINE.dataset)
