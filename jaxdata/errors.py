"""The errors that a user can mend, and the wording that they share."""

import difflib
import importlib.util
import logging
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from jaxdata.urls import scrub


def printable(text: str, keep: str = "\n\t") -> str:
    """The text with its control characters spelt out, so that a name in it cannot move a cursor or reorder a line."""
    return "".join(char if char.isprintable() or char in keep else repr(char)[1:-1] for char in text)


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), None
    return True


logging.getLogger("jaxdata").addFilter(_make_printable)


class Error(Exception):
    """The base of every error that the user can mend.

    Its message is safe to print: it holds no password or token of a URL, and no control characters.
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*(printable(scrub(each)) if isinstance(each, str) else each for each in args))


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


def check_converters() -> None:
    """Refuses where a user's `converters.py` or `converters/` would be imported in place of jaxdata's."""
    spec = importlib.util.find_spec("converters")
    folders = list(spec.submodule_search_locations or ()) if spec else []
    if spec and not (folders and Path(folders[0], "jobs").is_dir()):
        raise Error(f"{spec.origin or folders[0]} hides jaxdata's own package `converters`. Rename it.")
