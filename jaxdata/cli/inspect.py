"""`jaxdata inspect`"""

import json
from pathlib import Path

import click


@click.command()
@click.argument("dataset")
@click.option("--split", metavar="NAME", help="Take the statistics of this split alone.")
@click.option("--id", metavar="ID", help="Show this one example.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
@click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    is_flag=False,
    flag_value="inspect.html",
    help="Also write a self-contained page with plots. Default: inspect.html.",
)
def inspect(dataset: str, split: str | None, id: str | None, as_json: bool, html: Path | None) -> None:
    """Show a dataset's fields, splits, statistics and rejections."""
    if id is not None and html:
        raise click.UsageError("--html shows a whole dataset, and --id one example. Give one of them.")

    from jaxdata import views
    from jaxdata.views import dataset_tables, terminal

    if id is None:
        view = views.inspect(dataset, split)
        tables = list(dataset_tables.of_dataset(view).values())
    else:
        view = views.example(dataset, id, split)
        tables = dataset_tables.of_example(view)
    click.echo(json.dumps(view, indent=2 if id is None else None) if as_json else terminal.tables(tables))
    if html:
        try:
            html.write_text(views.html(view), "utf-8")
        except OSError as error:
            raise click.ClickException(f"Cannot write {html}: {error.strerror}.") from None
        click.echo(f"Wrote {html}", err=True)
