"""`golden probe`: the same cells and tests across commits."""

import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import msgspec

from harness.cli.choice import Choice, paths_argument
from harness.cli.common import FILE, FOLDER, model_option, selection_options, session_for
from harness.core.errors import GoldenError, amount, explain
from harness.core.files import write_atomically
from harness.explain.wording import SIMULATED
from harness.history import probe as prober
from harness.history.observation import Observation
from harness.history.observed_tests import Request, observe_tests
from harness.session.pytest_runs import capture_options

OLD, DIFFERENT, SKIP = 0, 1, 125


class _NeverBlames(click.Command):
    """git bisect takes most statuses, click's own for a usage error among them, to mean a bad commit."""

    def make_context(self, *args: Any, **kwargs: Any) -> click.Context:
        try:
            return super().make_context(*args, **kwargs)
        except click.ClickException as error:
            error.exit_code = SKIP  # type: ignore[misc]
            raise

    def invoke(self, ctx: click.Context) -> Any:
        try:
            status = super().invoke(ctx)
        except KeyboardInterrupt:
            status = 130
        except (Exception, SystemExit) as error:
            click.echo(f"skip: {explain(error)}", err=True)
            status = SKIP
        ctx.exit(status)


@click.command(cls=_NeverBlames)
@paths_argument
@selection_options
@model_option
@click.option("--pin", is_flag=True, help="Take this checkout's result as the old one. Do it before the search.")
@click.option("--build", "build_command", metavar="COMMAND", help="A shell command to run first.")
@click.option("--project", type=FOLDER, help="With --pin: the folder of the cases or tests, if it is not this one.")
@click.option("--baseline", "path", type=FILE, help="The pinned result's file. By default it is in the git folder.")
def probe_command(
    paths: list[str],
    model: bool,
    pin: bool,
    build_command: str | None,
    project: Path | None,
    path: Path | None,
    **options: Any,
) -> int:
    """For `git bisect run`: exit 0 on the pinned result, 1 on another, and 125 where it cannot be told."""
    path = path or prober.default_path()
    pinned = None if pin else prober.read(path)
    if pinned:
        project, model = Path(pinned.project), model or pinned.simulates
        options |= {"backends": options["backends"] or pinned.backends, "archs": options["archs"] or pinned.archs}
        options["exhaustive"] = pinned.exhaustive
    if build_command and subprocess.run(build_command, shell=True, check=False).returncode:
        raise GoldenError("the build command failed")
    choice = Choice.of(paths, project, **options)
    return _compare(choice, pinned, model) if pinned else _pin(choice, path, model)


def _of_cases(choice: Choice, model: bool, only: Sequence[str] | None = None) -> dict[str, Observation]:
    wanted = None if only is None else set(only)
    cells = [each for each in choice.cells() if wanted is None or each.id in wanted]
    return prober.observe_here(cells, session_for(choice.selection, simulates=model)) if cells else {}


def _pin(choice: Choice, path: Path, model: bool) -> int:
    seen, owners = _of_cases(choice, model), {}
    if choice.has_tests:
        observed = observe_tests(
            choice.tests, capture_options(choice.backends, choice.archs, simulates=model), Request()
        )
        for gap in observed.gaps:
            click.echo(f"left out {gap}")
        for name, test in observed.owners.items():
            # Nothing vouches for the launches of a test that did not finish.
            if choice.paths.keeps(name) and (name == test or observed.of(test, test).status != "untestable"):
                seen[name], owners[name] = observed.of(test, name), test
    for name, each in seen.items():
        click.echo(f"left out {name}: {each.note}" if each.status == "untestable" else f"{name}: {each.status}")
    if not (seen := {name: each for name, each in seen.items() if each.status != "untestable"}):
        raise GoldenError("no selected cell can be tested")
    owners = {name: test for name, test in owners.items() if name in seen}
    targets, tests = (list(choice.backends), list(choice.archs)), choice.tests if owners else None
    baseline = prober.Baseline(str(choice.settings.root), *targets, choice.exhaustive, seen, model, tests, owners)
    write_atomically(path, msgspec.json.encode(baseline))
    click.echo(f"pinned {amount(len(seen), 'cell')} in {path}")
    return OLD


def _of_tests(choice: Choice, pinned: prober.Baseline, model: bool) -> dict[str, Observation]:
    owners = {name: test for name, test in pinned.owners.items() if choice.paths.holds(name)}
    if not (owners and pinned.tests):
        return {}
    tests = msgspec.structs.replace(pinned.tests, keyword=choice.keyword or pinned.tests.keyword)
    options = capture_options(choice.backends, choice.archs, simulates=model)
    observed = observe_tests(tests, options, Request(sorted(set(owners.values()))))
    if choice.keyword and not observed.gaps:
        owners = {name: test for name, test in owners.items() if test in observed.answers}
    seen = {name: observed.of(test, name) for name, test in owners.items()}
    for name, test in owners.items():
        if (ending := observed.of(test, test)).status == "untestable" and seen[name].same_as(pinned.cells[name]):
            seen[name] = ending
    return seen


def _compare(choice: Choice, pinned: prober.Baseline, model: bool) -> int:
    of_cases = [name for name in pinned.cells if name not in pinned.owners]
    seen = (_of_cases(choice, model, of_cases) if of_cases else {}) | _of_tests(choice, pinned, model)
    if not seen:
        raise GoldenError("no selected cell can be tested")
    answers = {name: each.same_as(pinned.cells[name]) for name, each in seen.items()}
    for name, same in answers.items():
        why = seen[name].note or "its inputs or variants are not the pinned ones"
        how = f": {seen[name].note}" if name in pinned.owners and seen[name].note else ""
        words = {
            True: "the old result",
            False: f"different, and {seen[name].status}{how}",
            None: f"cannot be told: {why}",
        }
        click.echo(f"{name}: {words[same]}{f' [{SIMULATED}]' * (seen[name].evidence == 'model')}")
    if False in answers.values():
        return DIFFERENT
    is_whole = choice.keyword is None and (choice.backends, choice.archs) == (pinned.backends, pinned.archs)
    if None in answers.values() or (is_whole and set(filter(choice.paths.holds, pinned.cells)) - seen.keys()):
        raise GoldenError("not every pinned cell could be tested")
    return OLD
