"""`jaxdata demo`"""

import tempfile
from pathlib import Path

import click

_DEVICES = 4


@click.command()
@click.option("-o", "--output", type=click.Path(path_type=Path), help="Keep the files in this new folder.")
def demo(output: Path | None) -> None:
    """Convert made-up shards, train a tiny model, stop and resume.

    Runs offline on the CPU, in under a minute.
    """
    if output is not None:
        try:
            output.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise click.ClickException(f"Cannot make the folder {output}: {error.strerror}.") from None
        if any(output.iterdir()):
            raise click.ClickException(f"{output} is not empty. Name a new folder.")

    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", _DEVICES)

    import converters
    from jaxdata.demo.tour import tour

    with tempfile.TemporaryDirectory(prefix="jaxdata-demo-") as scratch:
        tour(output or Path(scratch), converters.convert, click.echo)
    if output is None:
        click.echo("To keep the data and the configs, run: jaxdata demo --output DIR")
    else:
        click.echo(f"Next:\n  jaxdata inspect {output}/data/tar\n  jaxdata plan {output}/pipeline.yaml --step 0")
