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
_TABLES = (".csv", ".parquet")
SHORT_LIST = 1000
"""A file with at most so many values becomes a plain list, which iterator states hold in full."""

Value = int | float | str


class ListFile(Strict):
    """A list of values in a file: `{file: removed.txt}`. A state knows a long list by its length and its checksum."""

    file: Annotated[str, pydantic.BeforeValidator(str)] = pydantic.Field("", exclude=True)
    """A UTF-8 file with one value to a line, or a `.csv` or `.parquet` table. It may have up to 1 GiB. A CSV file's
    columns may be separated by commas, semicolons or tabs."""
    column: str = ""
    """The column of a table that holds the values. By default it is named like the field that is tested."""
    count: int = 0
    """The number of values, as a state has it."""
    checksum: str = ""
    """Their checksum, as a state has it."""

    def values(self) -> list[str]:
        """The values that the file had when it was counted. More may have been added at its end since."""
        values = _read_values(self.file, self.column)[: self.count]
        if _checksum(values) != self.checksum:
            raise ConfigError(f"filter: {self.file} was rewritten while the run was using it. Restore it.")
        return values

    def found_among(self, files: Iterable[str]) -> "ListFile | None":
        """This list in the first of these files that begins with it."""
        for file in files:
            try:
                if _checksum(_read_values(file, self.column)[: self.count]) == self.checksum:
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
    """A test of one field: `{min: 0.3, max: 30}`, or `{not: [george]}`. A bare list stands for `{in: LIST}`.

    A number is tested by its value, where a float32 0.7 in the corpus counts as 0.7. Text, tokens, codes and latents
    are tested by their length, and `duration` by the seconds of the layout's own audio. Strings, categories, `id` and
    `group` are tested by name, whichever way Unicode spells an accent. A field of that name comes before `id`, `group`
    and `duration`. A null passes `not`, and no other condition.
    """

    min: float | None = None
    """The least value that passes."""
    max: float | None = None
    """The greatest value that passes."""
    among: Values | None = pydantic.Field(None, alias="in")
    """The values that pass: a list, `{file: PATH}`, or in Python an Arrow table with a column of the field's name. A
    listed name that no example has is an error, because it is probably misspelt. In a file, which several datasets may
    share, it is logged instead."""
    excluded: Values | None = pydantic.Field(None, alias="not")
    """The values that do not pass, written like `in`."""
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


def _as_condition(name: str, data: Any) -> Any:
    """A bare list stands for `in`, and an Arrow table for its column of the tested name."""
    if not (isinstance(data, Condition) or (isinstance(data, Mapping) and "file" not in data)):
        data = {"in": data}
    return {key: _from_arrow(name, value) for key, value in data.items()} if isinstance(data, Mapping) else data


def _from_arrow(name: str, values: Any) -> Any:
    if hasattr(values, "column_names"):
        if name not in values.column_names:
            raise ValueError(f"the table has no column {name!r}, only {values.column_names}")
        values = values[name]
    return values.drop_null().unique().to_pylist() if hasattr(values, "to_pylist") else values


def _as_conditions(data: Any) -> Any:
    return {name: _as_condition(name, each) for name, each in data.items()} if isinstance(data, Mapping) else data


Conditions = Annotated[dict[str, Condition], pydantic.BeforeValidator(_as_conditions)]
"""By the name of a field, or `id`, `group` or `duration`. An example must pass all of them."""


def both(top: Conditions, own: Conditions) -> Conditions:
    """The filter that holds where the config has `top` for all sources, and one source has `own`."""
    return top | {name: _joined(name, top[name], each) if name in top else each for name, each in own.items()}


def _joined(name: str, top: Condition, own: Condition) -> Condition:
    """Both conditions as one. It refuses what one of them would undo, so that neither is ignored."""
    looser_min = top.min is not None and own.min is not None and own.min < top.min
    looser_max = top.max is not None and own.max is not None and own.max > top.max
    if looser_min or looser_max:
        raise ValueError(
            f"filter: a source's bound on {name!r} is looser than the one at the top, which holds for all sources. "
            "Move that one into the sources that it is meant for"
        )
    keys = {key: value for each in (top, own) for key, value in each if value is not None}
    for key in top.lists.keys() & own.lists.keys():
        ours, theirs = top.lists[key], own.lists[key]
        if isinstance(ours, ListFile) or isinstance(theirs, ListFile):
            raise ValueError(
                f"filter: {name!r} has a list both at the top and in a source, and one is a file. Give it in one place"
            )
        in_top = set(map(str, ours))
        if key == "excluded":
            keys[key] = (*ours, *(value for value in theirs if str(value) not in in_top))
        else:
            keys[key] = tuple(value for value in theirs if str(value) in in_top)
    joined = own.model_copy(update=keys)
    joined._is_from_file = top.is_from_file or own.is_from_file
    return joined


def with_files(conditions: Conditions, folder: Path) -> Conditions:
    """The conditions once their files have been read. Relative paths start at `folder`."""
    loaded = {}
    for name, condition in conditions.items():
        files = {key: values for key, values in condition.lists.items() if isinstance(values, ListFile)}
        loaded[name] = condition.model_copy(update={key: _load(each, name, folder) for key, each in files.items()})
        loaded[name]._is_from_file = bool(files)
    return loaded


def values_of(listed: tuple[Value, ...] | ListFile) -> Iterable[Value]:
    return listed.values() if isinstance(listed, ListFile) else listed


def hash_values(values: Iterable[Value]) -> np.ndarray:
    """Hashes values as the index hashes ids, groups and strings."""
    return np.fromiter(map(xxhash.xxh3_64_intdigest, map(str.encode, map(str, values))), np.uint64)


def _load(listed: ListFile, name: str, folder: Path) -> tuple[str, ...] | ListFile:
    if not listed.file:
        raise ConfigError("filter: expected a list of values, or `{file: PATH}`.")
    file = resolve(listed.file, folder)
    column = (listed.column or name) if file.lower().endswith(_TABLES) else ""
    if listed.column and not column:
        raise ConfigError(f"filter: `column` is for a .csv or .parquet table, found {file}.")
    values = _read_values(file, column)
    if len(values) <= SHORT_LIST:
        return tuple(sorted(set(values)))
    return ListFile(file=file, column=column, count=len(values), checksum=_checksum(values))


def _read_values(file: str, column: str) -> list[str]:
    """The lines of a file, or with `column`, the cells of a table."""
    folder, _, name = file.rpartition("/")
    location = Location(folder or "/")
    if location.folder and Path(file).is_file() and Path(file).stat().st_size > MAX_LIST_BYTES:
        raise ConfigError(f"filter: {file} has more than {MAX_LIST_BYTES >> 30} GiB. Is this a list of values?")
    data = location.read(name)
    if data is None:
        raise ConfigError(f"filter: {location / name} does not exist. Expected a file with one value to a line.")
    if column and len(data) and (cells := _cells(bytes(data), column, location / name)) is not None:
        return cells
    try:
        text = bytes(data).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ConfigError(f"filter: {location / name} is not UTF-8 (byte {error.start}). Save it as UTF-8.") from None
    if "\0" in text:
        raise ConfigError(f"filter: {location / name} has NUL bytes, as UTF-16 has. Save it as UTF-8.")
    return list(filter(None, map(str.strip, text.replace("\r", "\n").split("\n"))))


def _cells(data: bytes, column: str, where: str) -> list[str] | None:
    """The cells of a table's column, or None for a CSV file that is a plain list without a title."""
    import pyarrow as pa
    from pyarrow import csv, parquet

    try:
        if data.startswith(b"PAR1"):
            table = parquet.read_table(pa.BufferReader(data))
        else:
            options = csv.ConvertOptions(column_types={column: pa.string()})
            titles = data.partition(b"\n")[0].decode(errors="replace")
            parsing = csv.ParseOptions(delimiter=max(",;\t", key=titles.count), newlines_in_values=True)
            table = csv.read_csv(pa.BufferReader(data), None, parsing, options)
            if table.num_columns == 1 and column not in table.column_names:
                return None
        if column not in table.column_names:
            raise ConfigError(
                f"filter: {where} has no column {column!r}. Name one of {table.column_names} as `column`."
            )
        return list(filter(None, map(str.strip, table[column].drop_null().cast(pa.string()).to_pylist())))
    except pa.ArrowException as error:
        raise ConfigError(f"filter: cannot read the table {where}: {error}") from None


def _checksum(values: list[str]) -> str:
    """A checksum of some values, which is the same in any order of them."""
    return xxhash.xxh3_128_hexdigest(np.sort(hash_values(values)).data)
