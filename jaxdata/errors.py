"""The errors that a user can mend, and the wording that they share."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class Error(Exception):
    """Base of every error that the user can mend."""


class ConfigError(Error):
    """A config or an argument is wrong, or does not suit the data."""


class DataError(Error):
    """A source or a dataset is missing, damaged or inconsistent."""


class StateError(Error):
    """An iterator state belongs to another run."""


class MissingExtraError(Error, ImportError):
    """An optional dependency is not installed."""


def suggest(name: object, known: Iterable[object]) -> str:
    """The end of a message about an unknown name: the nearest known one, and what there is."""
    names = [str(each) for each in known]
    folded = {each.casefold(): each for each in names}
    nearest = difflib.get_close_matches(str(name).casefold(), folded, n=1)
    guess = f"Did you mean {folded[nearest[0]]!r}? " if nearest else ""
    listing = ", ".join(names[:30]) + (", ..." if len(names) > 30 else "")
    return f"{guess}Known: {listing or 'none'}."


def require(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs {error.name or module}, which is not installed. "
            f'Run: pip install "jaxdata[{extra}]" (in a checkout: pip install ".[{extra}]")'
        ) from error
