"""`jaxdata plan`"""

import json
import math
import re
import shutil

import click

_ROWS_SHOWN = 64


@click.command()
@click.argument("config", metavar="CONFIG.yaml")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--hosts", type=click.IntRange(1), default=1, help="Give bytes per host for this many. Default: 1.")
@click.option("--steps", type=click.IntRange(1), help="Replay this many steps, however long it takes.")
@click.option("--step", type=click.IntRange(0), help="Draw this step's rows, and list their examples.")
@click.option("--state", metavar="CHECKPOINT_OR_JSON", help="Show the run of this checkpoint, with its changes.")
@click.option("--id", metavar="ID", help="With --state: say whether and at which steps the run has seen this example.")
@click.option("--exact", is_flag=True, help="With --id: replay the whole run, however long it takes.")
@click.option("--rows", metavar="FIRST:END", help=f"With --step: the rows to draw. Default: 0:{_ROWS_SHOWN}.")
@click.option("--image", metavar="FILE", help="Also draw the mixture over time, or the --step, as .png, .svg or .pdf.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
def plan(
    config: str,
    overrides: tuple[str, ...],
    hosts: int,
    steps: int | None,
    step: int | None,
    state: str | None,
    id: str | None,
    exact: bool,
    rows: str | None,
    image: str | None,
    as_json: bool,
) -> None:
    """Show what a run will get, without reading a record.

    \b
      jaxdata plan pipeline.yaml batch.rows=256 --hosts 8
      jaxdata plan pipeline.yaml --step 0 --image step.png
      jaxdata plan pipeline.yaml --state checkpoints --step 41250
      jaxdata plan pipeline.yaml --state checkpoints --id doc-17
    """
    if step is None and (rows or (image and state)):
        raise click.UsageError("--rows goes with --step N, and so does --image with --state.")
    if (id is not None and (not state or step is not None)) or (exact and id is None):
        raise click.UsageError("--id goes with --state and without --step, and --exact goes with --id.")
    if state and (steps or hosts > 1):
        raise click.UsageError("--steps and --hosts sum up a new run, and do not go with --state.")
    if step is not None and steps:
        raise click.UsageError("--steps sums up a run, and --step draws one batch. Give one of them.")
    bounds = re.fullmatch(r"([0-9]{1,9}):([0-9]{1,9})", rows or f"0:{_ROWS_SHOWN}")
    if not bounds:
        raise click.UsageError(f"Expected --rows FIRST:END, such as 64:128, found {rows!r}.")

    from jaxdata import views
    from jaxdata.pipeline.preview import sightings
    from jaxdata.views import checkpoints, plan_tables, terminal

    saved = checkpoints.saved_run(config, state, overrides) if state else None
    if saved and id is not None:
        view = sightings(saved, id, math.inf) if exact else sightings(saved, id)
        click.echo(json.dumps(view, indent=2) if as_json else terminal.tables(plan_tables.of_sightings(view)))
        return
    if saved and step is None:
        view = views.history(saved)
        click.echo(json.dumps(view, indent=2) if as_json else terminal.tables(plan_tables.of_history(view)))
        return
    if step is None:
        view = views.plan(config, overrides, steps=steps, hosts=hosts)
        click.echo(json.dumps(view, indent=2) if as_json else terminal.tables(plan_tables.of_plan(view)))
        if image:
            views.draw(view, image)
            click.echo(f"Wrote {image}", err=True)
        return
    view = views.step(saved, step) if saved else views.step(config, step, overrides)
    count = len(view["rows"])
    shown = range(count)[int(bounds[1]) : int(bounds[2])]
    if not shown:
        raise click.ClickException(f"--rows {rows} holds none of the step's rows, which are 0:{count}.")
    click.echo(json.dumps(view) if as_json else terminal.step(view, shown, shutil.get_terminal_size((120, 24)).columns))
    if len(shown) < count and not as_json:
        click.echo(f"\nThese are rows {shown.start}:{shown.stop} of {count:,}. Choose others with --rows FIRST:END.")
    if image:
        views.draw(view, image, shown)
        click.echo(f"Wrote {image}", err=True)
