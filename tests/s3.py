"""A real S3 server on loopback: moto, in a process of its own."""

import contextlib
import os
import socket
import subprocess
import sys
import time
import urllib.request

BUCKET = "bucket"


@contextlib.contextmanager
def server(bucket=BUCKET):
    """Yields the environment variables under which s3://bucket is an empty bucket of this server."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    # Naming the service spares moto from loading all the others.
    process = subprocess.Popen(
        [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)],
        env=os.environ | environment | {"MOTO_SERVICE": "s3"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        _make_bucket(f"{environment['AWS_ENDPOINT_URL']}/{bucket}", process)
        yield environment
    finally:
        process.kill()
        process.wait()


def _make_bucket(url, process):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + 120
    while True:
        try:
            return opener.open(urllib.request.Request(url, method="PUT")).close()
        except OSError:
            if process.poll() is not None or time.monotonic() > deadline:
                raise
            time.sleep(0.1)
