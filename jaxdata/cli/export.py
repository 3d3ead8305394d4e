"""`jaxdata export`"""

import click

from jaxdata.errors import printable


@click.command()
@click.argument("dataset")
@click.option("--output", "-o", required=True, metavar="DIR", help="A new or empty folder, which may be in a bucket.")
@click.option("--overwrite", is_flag=True, help="Replace an earlier export in that folder.")
@click.option("--fields", multiple=True, metavar="A,B", help="Write only these fields, with ids, splits and groups.")
def export(dataset: str, output: str, overwrite: bool, fields: tuple[str, ...]) -> None:
    """Write a dataset as parquet files, for pandas, Hugging Face datasets or `jaxdata convert`."""
    from converters.exports import writer

    done = writer.export(dataset, output, overwrite, [name.strip() for names in fields for name in names.split(",")])
    click.echo(f"Wrote {printable(done.output)}. Examples: {done.examples:,}. Parquet files: {len(done.files):,}.")
