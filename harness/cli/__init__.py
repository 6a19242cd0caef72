"""The `golden` command."""

from importlib import import_module
from typing import Any

import click

from harness.pool import garbage

# Each command's module and line of help. A module is imported only when needed, so that `--help` is instant.
COMMANDS = {
    "init": ("init", "Start a project here, or give it a CI workflow."),
    "targets": ("look", "What this machine can build and execute."),
    "list": ("look", "The selected cells, and what is recorded for each."),
    "show": ("look", "Recorded outcomes, with evidence and values."),
    "code": ("look", "A cell's generated source, PTX or machine code."),
    "diff": ("review", "What changed in the goldens, by value."),
    "report": ("review", "A page or a summary of a run."),
    "repro": ("review", "A standalone script that shows one cell's fault."),
    "prune": ("prune", "Delete the records of cases and tests that are gone."),
    "build": ("bundles", "Compile cells into a bundle."),
    "run": ("bundles", "Execute a bundle."),
    "history": ("releases", "The selected cells under every release in a range."),
    "bisect": ("releases", "The first release in which a result changed."),
    "probe": ("probe", "One step of `git bisect run`."),
    "fuzz": ("fuzz", "Generate programs, and shrink those that go wrong."),
}
# Their first server starts while they are still being imported.
_WITH_WORKERS = "build", "run", "code", "fuzz"


class _Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> Any:
        if cmd_name not in COMMANDS:
            return None
        with garbage.making_lasting_objects():
            return getattr(import_module(f"harness.cli.{COMMANDS[cmd_name][0]}"), f"{cmd_name}_command")

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if args[0] in _WITH_WORKERS and not ctx.resilient_parsing:
            from harness.pool import spare

            spare.spawn()
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except Exception as error:
            # Not earlier, since it brings NumPy.
            from harness.core.errors import GoldenError

            if isinstance(error, GoldenError | OSError):
                raise click.ClickException(str(error)) from None
            raise


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="kernel-golden")
def main() -> None:
    """Golden-output regression tests for GPU kernel compilers. `pytest` runs the cases; these commands do the rest."""
