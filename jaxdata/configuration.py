"""Reading and validating configs, for conversions and pipelines alike."""

import copy
import itertools
import os
from collections.abc import Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import pydantic
import yaml

from jaxdata.errors import ConfigError, suggest
from jaxdata.urls import is_storage, without_secrets

MAX_CONFIG_BYTES = 16 << 20
MAX_CONFIG_DEPTH = 32
MAX_CONFIG_VALUES = 1_000_000
_RESPELT_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("int", "float", "bool", "timestamp")}

ConfigLike = str | os.PathLike[str] | Mapping[str, Any]
Difference = tuple[str, Any, Any]
"""A dotted key, its value before, and its value now."""

as_tuple = pydantic.BeforeValidator(lambda value: (value,) if isinstance(value, str | int | float) else value)
"""Lets one value stand for a list of one."""


class Strict(pydantic.BaseModel):
    """An immutable model that answers an unknown key with the nearest known one."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", defer_build=True, populate_by_name=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if isinstance(data, Mapping):
            known = [field.alias or name for name, field in cls.model_fields.items()]
            for key in data:
                if key not in known and key not in cls.model_fields:
                    raise ValueError(f"unknown key {key!r}. {suggest(key, known)}")
        return data


Model = TypeVar("Model", bound=pydantic.BaseModel)


def validate(model: type[Model], data: Any, where: str) -> Model:
    """`data` as a `model`, or a `ConfigError` that names each wrong key."""
    try:
        return model.model_validate(data)
    except pydantic.ValidationError as error:
        raise ConfigError(f"{where}: {describe(error)}") from None


def describe(error: pydantic.ValidationError) -> str:
    """One line per fault: the key, what was expected and what was found."""
    lines = []
    for fault in error.errors()[:10]:
        key = ".".join(str(step) for step in fault["loc"])
        message = fault["msg"].removeprefix("Value error, ")
        if fault["type"] not in ("value_error", "missing"):
            message += f", found {fault['input']!r:.80}"
        lines.append(f"{key}: {message}" if key else message)
    return "\n  ".join(lines)


def load(config: ConfigLike, overrides: Iterable[str] = (), folder: Path | None = None) -> tuple[dict[str, Any], Path]:
    """A config's keys with `key.path=value` overrides, and the folder where its relative paths start.

    That is a file's own folder. For a dict it is `folder`, or else the current one.
    """
    if isinstance(config, Mapping):
        data, folder = copy.deepcopy(dict(config)), folder or Path.cwd()
    else:
        data, folder = _read(Path(config)), Path(config).absolute().parent
    for override in overrides:
        _override(data, override)
    return data, folder


def differences(before: Any, now: Any, key: str = "") -> Iterator[Difference]:
    """The dotted keys in which two nested dicts differ, each with both values."""
    if isinstance(before, dict) and isinstance(now, dict):
        for name in before | now:
            yield from differences(before.get(name), now.get(name), f"{key}.{name}" if key else name)
    elif before != now:
        yield key, before, now


def require_storage(url: str) -> None:
    if not is_storage(url):
        raise ConfigError(f"{without_secrets(url)}: expected a path, or an s3://, gs:// or http(s):// URL.")


def is_url(path: str | os.PathLike[str]) -> bool:
    return "://" in os.fspath(path)


def resolve(path: str | os.PathLike[str], folder: Path) -> str:
    """A URL as it is, and a path made absolute from `folder`."""
    return os.fspath(path) if is_url(path) else os.path.abspath(folder / os.path.expanduser(path))


class _Loader(yaml.SafeLoader):
    """PyYAML keeps the last of two equal keys; a config that has them is ambiguous."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"key {key.value!r} is given twice", key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot read the config: {error.strerror}.") from None
    if len(text) > MAX_CONFIG_BYTES:
        raise ConfigError(f"{path}: a config may have {MAX_CONFIG_BYTES >> 20} MiB at most. Is this a config?")
    data = _parse(text, str(path))
    if not isinstance(data, dict):
        raise ConfigError(f"{path}: expected a YAML mapping of keys to values, found {data!r:.60}.")
    return data


def _parse(text: str | bytes, where: str, keys: tuple[str, ...] = ()) -> Any:
    """The value of some YAML. `keys` lead to its place in the config, if it is only a piece of one."""
    try:
        _check_size(yaml.parse(text, _Loader), where)
        loader = _Loader(text)
        node = loader.get_single_node()
        return node and loader.construct_document(_with_names_as_typed(node, keys))
    except (yaml.YAMLError, ValueError) as error:
        has_odd_space = "\xa0" in (text if isinstance(text, str) else text.decode(errors="replace"))
        hint = "\nIt holds a no-break space (U+00A0), as text copied from a page may." if has_odd_space else ""
        raise ConfigError(f"{where}: not valid YAML: {error}{hint}") from None


def _with_names_as_typed(node: yaml.Node, keys: tuple[str, ...]) -> yaml.Node:
    """Keeps the values in a `filter` or a `context.loss` as text wherever YAML would change their spelling.

    YAML reads the speaker `010` as 8, the language `no` as false, and the id `1_2` as 12. A filter on a number field
    reads its numbers from such text.
    """
    if isinstance(node, yaml.MappingNode):
        node.value = [(key, _with_names_as_typed(value, (*keys, str(key.value)))) for key, value in node.value]
    elif isinstance(node, yaml.SequenceNode):
        node.value = [_with_names_as_typed(each, keys) for each in node.value]
    elif _is_in_a_condition(keys) and keys[-1] not in ("min", "max") and node.tag in _RESPELT_TAGS:
        value = _Loader("").construct_object(node)
        is_flag = node.value.lower() in ("true", "false")
        if not is_flag and (not isinstance(value, int | float) or str(value) != node.value):
            return yaml.ScalarNode("tag:yaml.org,2002:str", node.value, node.start_mark, node.end_mark)
    return node


def _is_in_a_condition(keys: tuple[str, ...]) -> bool:
    return "filter" in keys[:-1] or ("context", "loss") in itertools.pairwise(keys[:-1])


def _check_size(events: Iterable[yaml.Event], where: str) -> None:
    """Counts values as if aliases were written out, before anything is built from them."""
    count = 0
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in events:
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            sizes[event.anchor] = MAX_CONFIG_VALUES  # an alias inside its own anchor never ends
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, first = opened.pop()
            sizes[anchor] = count - first
        if count > MAX_CONFIG_VALUES or len(opened) > MAX_CONFIG_DEPTH:
            raise ConfigError(
                f"{where}: a config may nest {MAX_CONFIG_DEPTH} levels and hold "
                f"{MAX_CONFIG_VALUES:,} values at most, aliases written out."
            )


def _override(data: dict[str, Any], override: str) -> None:
    path, equals, text = override.partition("=")
    if not equals or not path:
        raise ConfigError(f"Expected an override such as batch.rows=64, found {override!r}.")
    *parents, last = path.split(".")
    node: Any = data
    try:
        for key in parents:
            node = node[int(key)] if isinstance(node, list) else node.setdefault(key, {})
        node[int(last) if isinstance(node, list) else last] = _parse(text, override, (*parents, last))
    except (AttributeError, IndexError, TypeError, ValueError):
        raise ConfigError(f"{override}: the config has no mapping or list item at {path!r}.") from None
