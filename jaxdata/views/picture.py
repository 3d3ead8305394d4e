"""Pictures of the rows of a step, and of a run's mixture over time."""

import os
from pathlib import Path
from typing import Any

from jaxdata.errors import ConfigError, require
from jaxdata.views.plan_tables import drawn_steps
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
"""So many characters of the examples' ids fit into the width of a row."""
_IN_LEGEND = 20
MAX_ROWS = 512


def draw(view: View, path: str | os.PathLike[str], rows: range | None = None) -> None:
    """Draws what `views.step` or `views.plan` found, as .png, .svg or .pdf. It needs the extra `plots`.

    ```python
    views.draw(views.step("run.yaml", 3), "step.png")
    ```

    Of a step it draws `rows`, by default the first 64. Of a plan it draws the mixture over time.
    """
    if Path(path).suffix.lower() not in (".png", ".svg", ".pdf") or not (rows is None or 0 < len(rows) <= MAX_ROWS):
        raise ConfigError(f"{path}: a picture is a .png, .svg or .pdf of 1 to {MAX_ROWS} rows.")
    require("matplotlib", "plots")
    figure = _mixture(view) if "periods" in view else _step(view, rows or range(min(len(view["rows"]), 64)))
    try:
        figure.savefig(path)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None


def _mixture(view: View) -> Any:
    from matplotlib.figure import Figure

    figure, periods, sources = Figure((12, 5), dpi=120, layout="constrained"), view["periods"], view["sources"]
    axes, edges = figure.subplots(), [*(period["first_step"] for period in periods), drawn_steps(view)]
    shares = list(zip(*(period["shares"] for period in [*periods, periods[-1]]), strict=True))
    areas = axes.stackplot(edges, shares, step="post", alpha=0.8)
    for place, source in enumerate(sources):
        if (step := source["repeats_at"]) is not None:
            then = next(period["shares"] for period in reversed(periods) if period["first_step"] <= step)
            axes.vlines(step, sum(then[:place]), sum(then[: place + 1]), "black", linestyles="dotted")
    for before, period in zip([None, *periods], periods, strict=False):
        if before is None or before["stage"] != period["stage"]:
            axes.axvline(period["first_step"], color="black", linewidth=0.9)
            axes.text(period["first_step"], 1.01, f" {period['rows']:,} x {period['length']:,}", size=8, va="bottom")
    axes.set(
        xlim=(0, edges[-1]), ylim=(0, 1), xlabel="step (a dotted line: the source repeats)", ylabel="share of positions"
    )
    largest = sorted(range(len(sources)), key=lambda place: -max(shares[place]))[:_IN_LEGEND]
    figure.legend([areas[at] for at in largest], [sources[at]["name"] for at in largest], loc="outside right upper")
    return figure


def _step(view: View, rows: range) -> Any:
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
    return figure
