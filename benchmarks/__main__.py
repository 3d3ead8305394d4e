"""Prints the table of all benchmarks, in Markdown, a row as soon as it is measured."""

import importlib
from typing import Any

import click

GROUPS = (
    "loading",
    "examples",
    "torch_loaders",
    "conversion",
    "conversion.audio",
    "endurance",
    "scale",
    "object_storage",
)


def _number(value: float | None) -> str:
    if value is None:
        return ""
    size, suffix = next(each for each in ((1e6, " M"), (1e4, " k"), (0, "")) if value >= each[0])
    return f"{value / (1e3 if suffix == ' k' else size or 1):,.{4 if 1e3 <= value < 1e4 else 3}g}{suffix}"


def _line(row: dict[str, Any]) -> str:
    ours, peer, bare, fill = (row.get(key) for key in ("ours", "peer", "bare", "fill"))
    cells = [
        row["name"],
        f"{_number(ours)} {row['unit']}".strip(),
        peer and f"{_number(peer)} ({row['peer_name']})",
        peer and f"{ours / peer:.2f}",
        bare and f"{ours / bare:.0%}",
        fill and f"{fill:.2%}",
        row.get("peak_mb") and f"{row['peak_mb']:.0f}",
    ]
    return "| " + " | ".join(cell or "" for cell in cells) + " |"


@click.command()
@click.argument("groups", nargs=-1, type=click.Choice(GROUPS))
@click.option("--only", default="", help="Of `loading` and `conversion`, run only the cases with this in their name.")
def main(groups: tuple[str, ...], only: str) -> None:
    """Run some groups of benchmarks, or all. Nothing else should run meanwhile."""
    print("| Case | jaxdata | Fastest peer | Ratio | Of a bare read | Fill | Peak MB |\n" + "|---" * 7 + "|")
    for group in groups or GROUPS:
        for row in importlib.import_module(f"benchmarks.{group}").rows(*[only] * (group in ("loading", "conversion"))):
            print(_line(row), flush=True)


if __name__ == "__main__":
    main()
