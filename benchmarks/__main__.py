"""Prints a table of benchmarks in Markdown, a row as soon as it is measured.

python -m benchmarks loading --only headline --prepare   # builds the data, which is kept in $JAXDATA_BENCH
python -m benchmarks loading --only headline
"""

import importlib
import re
from collections.abc import Iterator

import click

from benchmarks import corpus, timing
from benchmarks.timing import Benchmark, Row

GROUPS = (
    "loading",
    "conversations",
    "torch_loaders",
    "waveforms",
    "post_training",
    "examples",
    "interfaces",
    "conversion",
    "conversion.release",
    "conversion.audio",
    "conversion.chat",
    "real_text",
    "deriving",
    "auditing",
    "endurance",
    "scale",
    "pools",
    "object_storage",
)
_HEADER = "| Case | jaxdata | Fastest peer | Ratio | Fill | Peak MB |\n" + "|---" * 6 + "|"


def _number(value: float) -> str:
    if value >= 1e6:
        return f"{value / 1e6:,.3g} M" if value < 1e9 else f"{value / 1e6:,.0f} M"
    if value >= 1e4:
        return f"{value / 1e3:.3g} k"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _line(row: Row) -> str:
    ours, peer, fill, peak = (row.get(key) for key in ("ours", "peer", "fill", "peak_mb"))
    cells = [
        row["name"],
        f"{_number(ours)} {row['unit']}".strip(),
        f"{_number(peer)} ({row['peer_name']})" if peer else "",
        f"{ours / peer:.2f}" if peer else "",
        f"{fill:.2%}" if fill else "",
        f"{peak:.0f}" if peak else "",
    ]
    return "| " + " | ".join(cells) + " |"


def _benchmarks(groups: tuple[str, ...]) -> Iterator[Benchmark]:
    for group in groups or GROUPS:
        module = importlib.import_module(f"benchmarks.{group}")
        yield from module.benchmarks() if hasattr(module, "benchmarks") else [Benchmark(group, module.rows)]


@click.command()
@click.argument("groups", nargs=-1, type=click.Choice(GROUPS))
@click.option("--only", default="", metavar="PATTERN", help="Run the cases whose names match this regular expression.")
@click.option("--list", "listing", is_flag=True, help="Print the cases' names.")
@click.option("--prepare", is_flag=True, help="Build the data and compile the kernels, but time nothing.")
@click.option("--convert-again", is_flag=True, help="With --prepare, replace the datasets that `convert` has written.")
@click.option(
    "--peers",
    type=click.Choice(["none", "best", "all"]),
    default="best",
    help="Time no peer, each in the setting that is known to be its best, or each in every setting.",
)
def main(groups: tuple[str, ...], only: str, listing: bool, prepare: bool, convert_again: bool, peers: str) -> None:
    """Run some groups of benchmarks, or all. Nothing else should run meanwhile."""
    timing.peer_choice, corpus.convert_again = peers, convert_again
    if not (listing or prepare):
        print(_HEADER)
    for benchmark in (each for each in _benchmarks(groups) if re.search(only, each.name)):
        if listing or prepare:
            print(benchmark.name, flush=True)
        if listing:
            continue
        if prepare:
            benchmark.prepare()
            continue
        for row in benchmark.run():
            print(_line(row), flush=True)


if __name__ == "__main__":
    main()
