"""`jaxdata export`"""

import click

from jaxdata.errors import printable


@click.command()
@click.argument("dataset")
@click.option("--output", "-o", required=True, metavar="DIR", help="A new or empty folder, which may be in a bucket.")
@click.option("--overwrite", is_flag=True, help="Replace an earlier export in that folder.")
def export(dataset: str, output: str, overwrite: bool) -> None:
    """Write a dataset as parquet files, for pandas, Hugging Face datasets or `jaxdata convert`."""
    from converters.exports import writer

    done = writer.export(dataset, output, overwrite)
    click.echo(f"Wrote {printable(done.output)}. Examples: {done.examples:,}. Parquet files: {len(done.files):,}.")
