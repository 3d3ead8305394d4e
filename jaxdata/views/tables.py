"""Tables of text, which the terminal and the page both show."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxdata import errors

View = dict[str, Any]


class Table(NamedTuple):
    """Rows of text under a title, with an optional note below them."""

    title: str
    header: Sequence[str]
    """A column whose name begins with ">" holds numbers. Empty for a list of facts."""
    rows: Sequence[Sequence[str]]
    note: str = ""


def printable(text: object, most: int = 300) -> str:
    """Users' text with its control characters spelt out, so that it cannot move a cursor or reorder a line."""
    whole = str(text)
    return errors.printable(whole[:most], keep="") + "..." * (len(whole) > most)


def number(value: float | None) -> str:
    if value is None:
        return "-"
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def size(count: float) -> str:
    power = min(len(str(int(count))) - 1, 15) // 3
    return f"{count / 1000**power:.{1 if power else 0}f} {('B', 'kB', 'MB', 'GB', 'TB', 'PB')[power]}"
