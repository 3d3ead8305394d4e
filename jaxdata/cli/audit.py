"""`jaxdata audit`"""

import errno
import os
from pathlib import Path

import click

from jaxdata.errors import printable


@click.command()
@click.argument("dataset")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the findings to a .parquet or .csv file.",
)
@click.option(
    "--compare",
    multiple=True,
    metavar="A,B",
    help="Find duplicates by these fields. Default: the audio, or else the tokens.",
)
def audit(dataset: str, output: Path | None, compare: tuple[str, ...]) -> None:
    """Find duplicates, leaks between splits, silent or clipped audio, and transcripts that do not fit.

    \b
      jaxdata audit data/speech --output findings.parquet
      jaxdata convert data/speech --output data/clean filter.id.not.file=findings.parquet
    """
    import pyarrow.csv
    import pyarrow.parquet

    from converters.auditing.table import run_audit

    writers = {".parquet": pyarrow.parquet.write_table, ".csv": pyarrow.csv.write_csv}
    if output is not None and (output.suffix.lower() not in writers or not output.parent.is_dir()):
        raise click.BadParameter("expected a .parquet or .csv file in a folder that exists.", param_hint="--output")
    result = run_audit(dataset, [name.strip() for names in compare for name in names.split(",")])
    click.echo(str(result))
    if output is not None:
        try:
            writers[output.suffix.lower()](result.table, output)
        except OSError as error:
            raise click.FileError(printable(str(output)), os.strerror(error.errno or errno.EIO)) from None
        click.echo(f"Wrote {printable(str(output))}. A filter leaves these out with `id: {{not: {{file: FILE}}}}`.")
