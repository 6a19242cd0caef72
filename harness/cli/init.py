"""`golden init`."""

import os
import shlex

import click

from harness.backends.base import locate
from harness.cli.common import configuration
from harness.core import Settings
from harness.scaffold import project, workflow


@click.command()
@click.option("--ci", type=click.Choice(["github"]), help="Also write a workflow for this repository.")
@click.option("--shards", type=click.IntRange(1, 64), default=1, help="Into how many jobs the workflow splits an arch.")
def init_command(ci: str | None, shards: int) -> None:
    """Start a project here: a first case, the ini options and the .gitattributes lines. It replaces nothing."""
    path = project.configuration_file(configuration("."))
    if not path.exists():
        path.touch()
    for line in project.start(configuration("-c", path)):
        click.echo(line)
    settings = Settings.of(configuration("-c", path))
    for line in workflow.write(settings, shards) if ci else ():
        click.echo(line)
    if not any(map(locate, ("tilelang", "torch"))):
        click.echo("the first case needs a compiler: `pip install tilelang`, or `pip install torch`")
    check = shlex.join(["pytest", *map(os.path.relpath, settings.case_folders)])
    click.echo(f"next: `{check} --snapshot-update` records the goldens, and `{check}` checks them")
