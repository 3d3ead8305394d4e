"""`jaxdata upgrade`"""

import click

from jaxdata.errors import printable


@click.command()
@click.argument("dataset")
@click.option("--workers", type=click.IntRange(1), help="Processes to use. Default: one for each core.")
def upgrade(dataset: str, workers: int | None) -> None:
    """Give a dataset of an earlier release the paged index, in place. Nothing is encoded again."""
    import converters

    done = "now has" if converters.upgrade(dataset, workers) else "already has"
    click.echo(f"{printable(dataset)} {done} the current format.")
