"""The rows of a step as a picture."""

import os
from pathlib import Path

from jaxdata.errors import ConfigError, require
from jaxdata.views.tables import View, printable

_COLOURS = {
    "literal": "#555555",
    "reference_text": "#d9c7ee",
    "reference_audio": "#a9cdec",
    "text": "#f2b84b",
    "audio": "#7cc8a0",
}
_PADDING, _LABEL = "#f0f0f0", "#c0392b"
_WIDTH, _ROW_HEIGHT = 15, 0.48
_CHARACTERS = 220
"""Of ids, that fit into a row."""
MAX_ROWS = 512


def draw(view: View, path: str | os.PathLike[str], rows: range | None = None) -> None:
    """Draws rows of what `step` found, by default the first 64, as .png, .svg or .pdf. Needs the extra `plots`."""
    rows = range(min(len(view["rows"]), 64)) if rows is None else rows
    if Path(path).suffix.lower() not in (".png", ".svg", ".pdf") or not 0 < len(rows) <= MAX_ROWS:
        raise ConfigError(f"{path}: a picture is a .png, .svg or .pdf of 1 to {MAX_ROWS} rows.")
    require("matplotlib", "plots")
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    figure = Figure((_WIDTH, 1.3 + _ROW_HEIGHT * len(rows)), dpi=120, layout="constrained")
    axes, length, kinds = figure.subplots(), view["length"], set()
    for number in rows:
        row, top = view["rows"][number], number - 0.14
        spans, colours = [(0, length)], [_PADDING]
        for each in row["segments"]:
            start = each["start"]
            for part in each["parts"]:
                spans.append((start, part["positions"]))
                colours.append(_COLOURS[part["kind"]])
                kinds.add(part["kind"])
                start += part["positions"]
            if (room := each["positions"] * _CHARACTERS // length - 1) > 3:
                name = each["id"] if len(each["id"]) <= room else f"…{each['id'][1 - room :]}"
                label = f" {printable(name)}"
                axes.text(each["start"], top, label, size=7, va="bottom", parse_math=False, in_layout=False)
        axes.broken_barh(spans, (top, 0.38), facecolors=colours, linewidth=0)
        labelled = [(start, end - start) for start, end in row["supervised"]]
        axes.broken_barh(labelled, (top + 0.41, 0.08), facecolors=_LABEL, linewidth=0)
        axes.vlines([each["start"] for each in row["segments"]], top - 0.28, top + 0.49, "black", linewidth=0.9)
    axes.set(xlim=(0, length), ylim=(rows[-1] + 0.5, rows[0] - 0.5), yticks=rows, xlabel="position", ylabel="row")
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    axes.set_title(f"Step {view['step']:,}: {len(view['rows']):,} rows of {length:,}", loc="left", weight="bold")
    keys = {kind.replace("_", " "): colour for kind, colour in _COLOURS.items() if kind in kinds}
    keys |= {"padding": _PADDING, "has a label": _LABEL}
    handles = [Patch(facecolor=colour, label=name) for name, colour in keys.items()]
    axes.legend(handles=handles, ncols=len(keys), frameon=False, loc="lower right", bbox_to_anchor=(1, 1), borderpad=0)
    try:
        figure.savefig(path)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None
