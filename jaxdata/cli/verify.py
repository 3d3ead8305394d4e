"""`jaxdata verify`"""

import click

_SHOWN = 20


@click.command()
@click.argument("dataset")
@click.option("--deep", is_flag=True, help="Read everything, and check every checksum.")
@click.option("--tokenizer", metavar="NAME", help="Also check that the dataset was made with this tokenizer.")
def verify(dataset: str, deep: bool, tokenizer: str | None) -> None:
    """Check a dataset's files and tokenizers, and whether its sources have changed."""
    import converters

    result = converters.verify(dataset, deep, tokenizer)
    for note in result.notes:
        click.echo(note)
    if not result.ok:
        more = [f"... and {len(result.problems) - _SHOWN:,} more."] if len(result.problems) > _SHOWN else []
        raise click.ClickException("\n".join(result.problems[:_SHOWN] + more))
    click.echo("OK")
