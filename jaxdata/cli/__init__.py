"""The `jaxdata` command. Each command imports what it needs when it runs, so that help is instant."""

from typing import Any

import click

from jaxdata.cli import audit, check, convert, demo, export, inspect, listen, plan, upgrade, verify
from jaxdata.errors import Error, check_converters


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Error as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="jaxdata")
@click.pass_context
def main(context: click.Context) -> None:
    """Convert shards into datasets, check them, and see what a training run will get."""
    if context.invoked_subcommand in ("convert", "verify", "audit", "upgrade", "export", "check", "demo"):
        check_converters()


main.add_command(convert.convert)
main.add_command(verify.verify)
main.add_command(audit.audit)
main.add_command(inspect.inspect)
main.add_command(plan.plan)
main.add_command(listen.listen)
main.add_command(export.export)
main.add_command(upgrade.upgrade)
main.add_command(check.check)
main.add_command(demo.demo)
