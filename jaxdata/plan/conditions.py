"""The conditions of a `filter` as a config states them, and the files that hold long lists of values."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pydantic
import xxhash

from jaxdata.configuration import Strict, as_tuple, resolve
from jaxdata.errors import ConfigError
from jaxdata.store.io.location import Location

MAX_LIST_BYTES = 1 << 30
SHORT_LIST = 1000
"""A file with at most so many values becomes a plain list, which iterator states hold in full."""

Value = int | float | str


class ListFile(Strict):
    """A file with one value to a line. A state knows a long one by its number of values and their checksum."""

    file: Annotated[str, pydantic.BeforeValidator(str)] = pydantic.Field("", exclude=True)
    count: int = 0
    checksum: str = ""

    def values(self) -> list[str]:
        """The values that the file had when it was counted. More may have been added at its end since."""
        values = _read_lines(self.file)[: self.count]
        if _checksum(values) != self.checksum:
            raise ConfigError(f"filter: {self.file} was rewritten while the run was using it. Restore it.")
        return values

    def found_among(self, files: Iterable[str]) -> "ListFile | None":
        """This list in the first of these files that begins with it."""
        for file in files:
            try:
                if _checksum(_read_lines(file)[: self.count]) == self.checksum:
                    return self.model_copy(update={"file": file})
            except ConfigError:
                continue
        return None


def _kind_of_list(value: Any) -> str:
    return "file" if isinstance(value, Mapping | ListFile) else "list"


Values = Annotated[
    Annotated[Annotated[tuple[Value, ...], as_tuple], pydantic.Tag("list")] | Annotated[ListFile, pydantic.Tag("file")],
    pydantic.Discriminator(_kind_of_list),
]


class Condition(Strict):
    """A test of one column. Bounds are inclusive, and a null passes none."""

    min: float | None = None
    max: float | None = None
    among: Values | None = pydantic.Field(None, alias="in")
    excluded: Values | None = pydantic.Field(None, alias="not")
    _is_from_file: bool = False

    @property
    def is_from_file(self) -> bool:
        return self._is_from_file

    @property
    def lists(self) -> dict[str, tuple[Value, ...] | ListFile]:
        """Those of `among` and `excluded` that are given."""
        given = {"among": self.among, "excluded": self.excluded}
        return {key: values for key, values in given.items() if values is not None}

    @property
    def files(self) -> list[ListFile]:
        return [values for values in self.lists.values() if isinstance(values, ListFile)]


def _bare_values_are_wanted(data: Any) -> Any:
    is_condition = isinstance(data, Condition) or (isinstance(data, Mapping) and "file" not in data)
    return data if is_condition else {"in": data}


Conditions = dict[str, Annotated[Condition, pydantic.BeforeValidator(_bare_values_are_wanted)]]
"""By the name of a field, or `id`, `group` or `duration`. An example must pass all of them."""


def with_files(conditions: Conditions, folder: Path) -> Conditions:
    """The conditions once their files have been read. Relative paths start at `folder`."""
    loaded = {}
    for name, condition in conditions.items():
        files = {key: values for key, values in condition.lists.items() if isinstance(values, ListFile)}
        loaded[name] = condition.model_copy(update={key: _load(each, folder) for key, each in files.items()})
        loaded[name]._is_from_file = bool(files)
    return loaded


def values_of(listed: tuple[Value, ...] | ListFile) -> Iterable[Value]:
    return listed.values() if isinstance(listed, ListFile) else listed


def hash_values(values: Iterable[Value]) -> np.ndarray:
    """As the index hashes ids, groups and strings."""
    return np.fromiter(map(xxhash.xxh3_64_intdigest, map(str.encode, map(str, values))), np.uint64)


def _load(listed: ListFile, folder: Path) -> tuple[str, ...] | ListFile:
    if not listed.file:
        raise ConfigError("filter: expected a list of values, or `{file: PATH}`.")
    file = resolve(listed.file, folder)
    values = _read_lines(file)
    if len(values) <= SHORT_LIST:
        return tuple(sorted(set(values)))
    return ListFile(file=file, count=len(values), checksum=_checksum(values))


def _read_lines(file: str) -> list[str]:
    folder, _, name = file.rpartition("/")
    location = Location(folder or "/")
    if location.folder and Path(file).is_file() and Path(file).stat().st_size > MAX_LIST_BYTES:
        raise ConfigError(f"filter: {file} has more than {MAX_LIST_BYTES >> 30} GiB. Is this a list of values?")
    data = location.read(name)
    if data is None:
        raise ConfigError(f"filter: {location / name} does not exist. Expected a file with one value to a line.")
    try:
        text = bytes(data).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ConfigError(f"filter: {location / name} is not UTF-8 (byte {error.start}). Save it as UTF-8.") from None
    if "\0" in text:
        raise ConfigError(f"filter: {location / name} has NUL bytes, as UTF-16 has. Save it as UTF-8.")
    return list(filter(None, map(str.strip, text.replace("\r", "\n").split("\n"))))


def _checksum(values: list[str]) -> str:
    """The same in any order of the lines."""
    return xxhash.xxh3_128_hexdigest(np.sort(hash_values(values)).data)
