"""Tables and the rows of a step as lines for a terminal. `click.echo` drops the colours where there is none."""

import itertools
from collections.abc import Iterable, Iterator

import click
import numpy as np

from jaxdata.views.tables import Table, View, printable

_MARKS = {
    "literal": ("+", "white"),
    "reference_text": ("r", "cyan"),
    "reference_audio": ("R", "blue"),
    "text": ("t", "yellow"),
    "audio": ("A", "green"),
    "first": ("|", None),
    "padding": (".", "bright_black"),
}
_COLOURS = dict(_MARKS.values())
_MARGIN = 10


def tables(found: Iterable[Table]) -> str:
    return "\n\n".join("\n".join(_table(table)) for table in found)


def _table(table: Table) -> Iterator[str]:
    header = [[name.removeprefix(">") for name in table.header]] if table.header else []
    rows = header + [[printable(cell) for cell in row] for row in table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligned = [str.rjust if name[:1] == ">" else str.ljust for name in table.header or [""] * len(widths)]
    yield click.style(printable(table.title), bold=True)
    for place, row in enumerate(rows):
        line = "  ".join(align(cell, width) for align, cell, width in zip(aligned, row, widths, strict=True)).rstrip()
        yield "  " + (click.style(line, dim=True) if header and not place else line)
    if table.note:
        yield "  " + click.style(table.note, dim=True)


def step(view: View, rows: range, columns: int) -> str:
    """Draws these rows so many characters wide, then lists their examples."""
    length, width = view["length"], min(view["length"], max(columns - _MARGIN, 20))
    legend = [f"{_coloured(mark)} {kind.replace('_', ' ')}" for kind, (mark, _) in _MARKS.items() if kind != "first"]
    lines = [
        click.style(f"Step {view['step']:,}: {len(view['rows']):,} rows of {length:,}", bold=True),
        "  ".join([*legend, "^ has a label"]),
        "| begins an example. " + (f"A character is {length / width:.3g} positions." if width < length else ""),
        "",
    ]
    shown = (np.arange(width) * 2 + 1) * length // (2 * width)
    listed = []
    for number in rows:
        row = view["rows"][number]
        labelled = np.searchsorted(np.ravel(row["supervised"]), shown, side="right") % 2
        lines.append(f"row {number:<{_MARGIN - 4}}{_coloured(_drawn(row, shown, length))}")
        lines.append((" " * _MARGIN + "".join(" ^"[each] for each in labelled)).rstrip())
        for each in row["segments"]:
            sizes = " ".join(f"{_MARKS[part['kind']][0]}{part['positions']}" for part in each["parts"])
            place = str(number), f"{each['start']}-{each['start'] + each['positions'] - 1}"
            source = view["source_names"][each["source"]]
            listed.append((*place, each["id"], source, str(each["epoch"]), each["reference"] or "-", sizes))
    header = (">row", ">positions", "id", "source", ">epoch", "reference", "parts")
    found = []
    if listed:
        found.append(Table("Examples", header, listed, "Under parts, each mark is followed by its positions."))
        first = next(each for number in rows for each in view["rows"][number]["segments"])
        parts = [(each["kind"].replace("_", " "), each["name"], str(each["positions"])) for each in first["parts"]]
        parts += [("side", name, str(positions)) for name, positions in first["sides"].items()]
        found.append(Table(f"Parts of {first['id']}", ("kind", "name", ">positions"), parts))
    if not view["labels_known"]:
        lines += ["", "The records of this step are gone, so a chat is shown with loss on all its tokens."]
    return "\n".join([*lines, "", tables(found)])


def _drawn(row: View, shown: np.ndarray, length: int) -> str:
    parts = [part for each in row["segments"] for part in each["parts"]]
    marks = np.array([_MARKS[kind][0] for kind in (*(part["kind"] for part in parts), "padding")])
    cells = marks[np.searchsorted(np.cumsum([part["positions"] for part in parts]), shown, side="right")]
    cells[[each["start"] * len(shown) // length for each in row["segments"]]] = _MARKS["first"][0]
    return "".join(cells)


def _coloured(marks: str) -> str:
    return "".join(click.style("".join(run), fg=_COLOURS[mark]) for mark, run in itertools.groupby(marks))
