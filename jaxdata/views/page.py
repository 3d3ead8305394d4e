"""What `inspect` found, as one HTML page that loads nothing and runs nothing."""

from collections.abc import Sequence
from importlib import resources
from xml.etree.ElementTree import Element, SubElement, tostring

from jaxdata.views import dataset_tables
from jaxdata.views.tables import Table, View, number, printable

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 340, 150, 52, 12, 128


def html(view: View) -> str:
    """Turns what `inspect` returns into one HTML page with plots.

    ```python
    Path("page.html").write_text(views.html(views.inspect("data/speech")))
    ```

    The page has no scripts and loads nothing. It is built as a tree of elements, so a dataset's text stays text.
    """
    tables = dataset_tables.of_dataset(view)
    facts, page = tables.pop("facts"), Element("html", lang="en")
    head, body = SubElement(page, "head"), SubElement(page, "body")
    SubElement(head, "meta", charset="utf-8")
    SubElement(head, "meta", {"http-equiv": "Content-Security-Policy", "content": _POLICY})
    SubElement(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    _add(head, "title", facts.title)
    SubElement(head, "style").text = resources.files(__package__).joinpath("page.css").read_text("utf-8")
    _add(body, "h1", facts.title)
    listing = SubElement(body, "dl")
    for name, value in facts.rows:
        _add(pair := SubElement(listing, "div"), "dt", name)
        _add(pair, "dd", value)
    for key, table in tables.items():
        section = _section(body, table)
        if plots := _plots(view, key):
            SubElement(section, "div", {"class": "plots"}).extend(plots)
    return "<!doctype html>\n" + tostring(page, "unicode", method="html") + "\n"


def _add(parent: Element, tag: str, text: object = "", **attributes: object) -> Element:
    child = SubElement(parent, tag, {key.strip("_").replace("_", "-"): str(each) for key, each in attributes.items()})
    child.text = printable(text)
    return child


def _section(body: Element, table: Table) -> Element:
    section = SubElement(body, "section")
    _add(section, "h2", table.title)
    grid = SubElement(section, "table")
    kinds = ["number" if name[:1] == ">" else "text" for name in table.header or ("", "")]
    header = [("th", [name.removeprefix(">") for name in table.header])] if table.header else []
    for tag, cells in header + [("td", list(row)) for row in table.rows]:
        line = SubElement(grid, "tr")
        for kind, cell in zip(kinds, cells, strict=True):
            _add(line, tag, cell, class_=kind)
    if table.note:
        _add(section, "p", table.note)
    return section


def _plots(view: View, key: str) -> list[Element]:
    kind, _, name = key.partition(":")
    if kind == "lengths":
        found = dataset_tables.distributions(view).items()
        return [_histogram(title, **each["histogram"]) for title, each in found if each["min"] < each["max"]]
    if kind == "usage":
        field = view["fields"][name]
        series = {"codes used": "used", "perplexity": "perplexity"}
        return [
            _series(title, "codebook", [each[key] for each in field["usage"]["codebooks"]], field.get("size", 0))
            for title, key in series.items()
        ]
    if kind == "statistics":
        return [_series(key, "channel", view["fields"][name]["statistics"][key]) for key in ("mean", "std")]
    return []


def _histogram(title: str, edges: Sequence[float], counts: Sequence[int]) -> Element:
    names = [f"from {number(edge)}" for edge in edges[:-1]]
    ticks = {place / len(counts): edges[place] for place in (0, len(counts) // 2, len(counts))}
    return _bars(f"Examples by {title}", counts, names, ticks)


def _series(title: str, unit: str, values: Sequence[float], top: float = 0) -> Element:
    places = range(0, len(values), -(-len(values) // 8))
    ticks: dict[float, float] = {(place + 0.5) / len(values): place for place in places}
    return _bars(f"{title.capitalize()} by {unit}", values, [f"{unit} {k}" for k in range(len(values))], ticks, top)


def _bars(
    title: str, values: Sequence[float], names: Sequence[str], ticks: dict[float, float], top: float = 0
) -> Element:
    """A bar chart whose scale reaches at least `top`. `ticks` maps shares of the axis's width to their labels."""
    low, high, across = min(*values, 0), max(*values, top), _WIDTH - _LEFT - 14

    def height(value: float) -> float:
        return round(_BOTTOM - (value - low) / (high - low or 1) * (_BOTTOM - _TOP), 2)

    figure = Element("figure")
    _add(figure, "figcaption", title)
    svg = _add(figure, "svg", viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=printable(title))
    for level in sorted({low, high}):
        _add(svg, "line", x1=_LEFT, x2=_LEFT + across, y1=height(level), y2=height(level))
        label = f"{level:.3g}" if level >= 1e6 else number(level)
        _add(svg, "text", label, x=_LEFT - 6, y=height(level) + 4, text_anchor="end")
    step = across / len(values)
    gap = step * 0.12 if step > 3 else 0
    for place, (name, value) in enumerate(zip(names, values, strict=True)):
        if value:
            # A bar is never too low to see: the rare cases are those that one looks for.
            tall = max(abs(height(value) - height(0)), 1)
            x, y = _LEFT + place * step + gap / 2, height(0) - tall * (value > 0)
            bar = _add(svg, "rect", x=f"{x:.2f}", y=f"{y:.2f}", width=f"{step - gap:.2f}", height=f"{tall:.2f}")
            _add(bar, "title", f"{name}: {number(value)}")
    for share, value in ticks.items():
        _add(svg, "text", number(value), x=f"{_LEFT + share * across:.1f}", y=_BOTTOM + 16, text_anchor="middle")
    return figure
