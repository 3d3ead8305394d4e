"""Trains a tiny model on any pipeline config. Run it again with the same --checkpoints to resume.

    python examples/train.py CONFIG.yaml batch.rows=4 batch.length=512 epochs=null --steps 300 --checkpoints DIR

On a CPU, keep the batch as small as that. The loop is `jaxdata/demo/training.py`, and the model
`jaxdata/demo/model.py`: copy them to begin your own.
"""

import statistics
from typing import Any

import click

import jaxdata
from jaxdata.demo.training import train

POSITIVE = click.IntRange(1)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("config")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--steps", type=POSITIVE, help="Stop after this many in all. Default: when the data ends.")
@click.option("--checkpoints", metavar="DIR", help="Save here, and resume from the latest that is here.")
@click.option("--save-every", type=POSITIVE, default=1000)
@click.option("--log-every", type=POSITIVE, default=10)
@click.option("--width", type=click.Choice([16, 32, 64, 128, 256, 512, 1024]), default=64)
@click.option("--layers", type=POSITIVE, default=2)
@click.option("--learning-rate", default=3e-3)
def main(config: str, overrides: tuple[str, ...], log_every: int, **options: Any) -> None:
    losses: dict[int, float] = {}

    def log() -> None:
        click.echo(f"step {max(losses)}: loss {statistics.fmean(losses.values()):.4f}")
        losses.clear()

    try:
        for step, loss, _ in train(jaxdata.Pipeline.from_config(config, overrides), **options):
            losses[step] = loss
            if step % log_every == 0:
                log()
    except jaxdata.Error as error:
        raise click.ClickException(str(error)) from None
    if losses:
        log()


if __name__ == "__main__":
    main()
