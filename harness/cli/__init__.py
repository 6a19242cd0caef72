"""The `golden` command. Each command imports what it needs when it runs, so that `--help` is instant."""

from typing import Any

import click

from harness.cli import bundles, look, manage, releases, review
from harness.core.errors import GoldenError


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (GoldenError, OSError) as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="kernel-golden")
def main() -> None:
    """Golden-output regression tests for GPU kernel compilers. `pytest` runs the cases; these commands do the rest."""


for module in (look, bundles, manage, releases, review):
    for command in vars(module).values():
        if isinstance(command, click.Command):
            main.add_command(command)
