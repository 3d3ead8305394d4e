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
from pathlib import Path
from typing import Any

import boto3
import numpy as np
from botocore.config import Config

import jaxdata
from benchmarks.corpus import CLIPS_PER_SPEAKER, HEADLINE, headline_config
from benchmarks.timing import Measured, figure, isolated, measure, row
from jaxdata.store.location import Location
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


def _pipeline(path: str, shuffle: Any = None) -> jaxdata.Pipeline:
    return jaxdata.Pipeline.from_config(headline_config() | {"sources": [path], "shuffle": shuffle or {"block": 256}})


def _upload(path: str) -> None:
    for file in filter(Path.is_file, Path(path).rglob("*")):
        Location(_URL).write(file.relative_to(path).as_posix(), file.read_bytes())


def _host(path: str, host: int) -> tuple[int, int]:
    """Takes the host's first steps from the bucket. Returns the records that they use, and their bytes."""
    local = _pipeline(path)
    for batch, expected in itertools.islice(
        zip(*(each.host_batches(host, _HOSTS) for each in (_pipeline(_URL), local)), strict=True), _STEPS
    ):
        np.testing.assert_equal(batch, expected)
    rows = [row for step in range(_STEPS) for row in local.segments(step)[4 * host :][:4]]
    records = [int(id) for row in rows for each in row for id in (each.id, each.reference) if id]
    return len(records), int(np.diff(jaxdata.open(path).snapshot.index["offset"])[records].sum())


def _rate(path: str, hosts: int) -> Measured:
    return measure(_pipeline(path).host_batches(0, hosts), warm=4)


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


def rows() -> Iterator[dict[str, Any]]:
    path = HEADLINE.dataset("tensorstore")
    # SeaweedFS makes an account of the credentials that it is started with.
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_ACCESS_KEY_ID="testing", AWS_SECRET_ACCESS_KEY="testing")
    with _seaweed() as server, proxy.distant(server) as distant:
        os.environ["AWS_ENDPOINT_URL"] = server
        isolated(_upload, path)
        os.environ["AWS_ENDPOINT_URL"] = distant
        hosts = [(*isolated(_host, path, host), proxy.traffic(distant)) for host in range(_HOSTS)]
        yield figure(
            "s3: examples per request, worst host", "", min(used / seen["requests"] for used, _, seen in hosts)
        )
        yield figure(
            "s3: bytes read per byte used, worst host", "", max(seen["bytes"] / size for _, size, seen in hosts)
        )
        for count in (_HOSTS, 1):
            yield row(
                f"s3: one host of {count}",
                "positions/s",
                isolated(_rate, _URL, count),
                {"disk": isolated(_rate, path, count)},
            )
    for span, blocks, full in zip(
        ("a row", "a batch", "100 batches"), _speakers(path, None), _speakers(path, True), strict=True
    ):
        yield figure(f"s3: speakers in {span}", "", blocks, peer=full, peer_name="full shuffle")
