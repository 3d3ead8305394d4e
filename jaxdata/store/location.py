"""A folder or a URL, read and written through TensorStore's key-value stores."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tensorstore as ts

from jaxdata.configuration import is_url
from jaxdata.errors import ConfigError, DataError, Error

_RETRIES = {"max_retries": 7, "initial_delay": "0.05s", "max_delay": "4s"}
_CACHE_BYTES = 64 << 20


@functools.cache
def _shared_context() -> tuple[int, ts.Context]:
    limits: dict[str, Any] = {f"{driver}_request_retries": _RETRIES for driver in ("s3", "gcs", "http")}
    return os.getpid(), ts.Context(limits | {"cache_pool": {"total_bytes_limit": _CACHE_BYTES}})


def check_process() -> None:
    """Refuses in a forked child, which TensorStore would abort."""
    if _shared_context()[0] != os.getpid():
        raise Error(
            "This read needs TensorStore, which cannot run in a forked process. Use no worker processes "
            "(num_workers=0), or start them with multiprocessing_context='spawn'."
        )


def context() -> ts.Context:
    """Bounded retries, and a cache for shard indexes, shared by the whole process."""
    check_process()
    return _shared_context()[1]


class Location:
    """A local folder, or an s3://, gs:// or http(s):// prefix. Keys are paths below it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        text = os.fspath(path).removeprefix("file://")
        self.folder = None if is_url(text) else Path(os.path.abspath(os.path.expanduser(text)))
        self.url = text.rstrip("/") if self.folder is None else str(self.folder)
        if self.folder is None and not text.startswith(("s3://", "gs://", "http://", "https://")):
            raise ConfigError(f"{text}: expected a path, or an s3://, gs:// or http(s):// URL.")

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, key: str) -> str:
        return f"{self.url}/{key}"

    def __reduce__(self) -> tuple[type["Location"], tuple[str]]:
        return Location, (self.url,)

    def spec(self, prefix: str = "") -> dict[str, Any]:
        """The TensorStore key-value spec of a folder below this one. `prefix` ends in a slash."""
        if self.folder is not None:
            return {"driver": "file", "path": self / prefix}
        spec = dict(ts.KvStore.Spec(self / prefix).to_json())
        if spec["driver"] == "s3":
            endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
            region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
            if endpoint:
                spec |= {"endpoint": endpoint.rstrip("/"), "aws_region": "us-east-1"}
            if region:
                spec["aws_region"] = region
        return spec

    @property
    def kvstore(self) -> ts.KvStore:
        check_process()
        return self._kvstore

    @functools.cached_property
    def _kvstore(self) -> ts.KvStore:
        return ts.KvStore.open(self.spec(), context=context()).result()

    def read(self, key: str, byte_range: slice | None = None) -> bytes | None:
        """The value, or None where there is no such key. Any other failure raises."""
        with self.naming(key, "read"):
            result = self.kvstore.read(key, byte_range=byte_range).result()
        return result.value if result.state == "value" else None

    def write(self, key: str, value: bytes | None) -> None:
        """Replaces the value atomically and durably. None deletes it."""
        with self.naming(key, "write"):
            self.kvstore.write(key, value).result()

    def move_in(self, files: Mapping[str, Path]) -> None:
        """Makes finished local files the values of their keys. For a folder, they are on the same file system."""
        if self.folder is None:
            for key, file in files.items():
                self.write(key, file.read_bytes())
            return
        for key, file in files.items():
            with self.naming(key, "write"):
                (self.folder / key).parent.mkdir(parents=True, exist_ok=True)
                _sync(file)
                file.replace(self.folder / key)
        for folder in {folder for key in files for folder in Path(key).parents}:
            with self.naming(str(folder), "write"):
                _sync(self.folder / folder)

    @contextlib.contextmanager
    def naming(self, key: str, verb: str) -> Iterator[None]:
        """Turns a library's failure into a `DataError` that names the file."""
        try:
            yield
        except (OSError, RuntimeError, ValueError) as error:
            cause = re.sub(r" \[(source locations|tensorstore_spec|os_error_code)=.*", "", str(error), flags=re.S)
            remedy = (
                "If it is missing or damaged, restore it from a copy or convert again."
                if verb == "read"
                else "Check free space and permissions, then run again."
            )
            raise DataError(f"Cannot {verb} {self / key}: {cause}. {remedy}") from error

    def damaged(self, key: str, detail: str) -> DataError:
        return DataError(f"{self / key} is damaged: {detail}. Restore it from a copy, or convert again.")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
