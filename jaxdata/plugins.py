"""Finds the user's own Python code, such as a codec or a part, which a config names as `module:name`.

Only a config that the user passes may lead here. A dataset or a state can hold such a name, and it is never imported.
"""

import pkgutil
import re
from typing import Any

from jaxdata.errors import ConfigError


def is_plugin(name: object) -> bool:
    """Whether a value of a config names Python code, as in `package.module:name`."""
    return isinstance(name, str) and re.fullmatch(r"[\w.]+:[\w.]+", name) is not None


def load_plugin(name: str, key: str, base: type | None = None) -> Any:
    """Imports what `name` names. `key` is the config's key that holds the name, for the message of an error.

    With `base`, it must be a subclass of that class. Otherwise it must be callable.
    """
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"{key}: cannot import {name!r}: {error}. Is it on PYTHONPATH?") from None
    is_right = isinstance(found, type) and issubclass(found, base) if base else callable(found)
    if not is_right:
        expected = f"a subclass of jaxdata.extend.{base.__name__}" if base else "a function or a class"
        raise ConfigError(f"{key}: expected {name!r} to be {expected}, found {found!r:.80}.")
    return found
