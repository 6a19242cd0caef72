"""`golden fuzz`."""

import math
import sys
from pathlib import Path

import click
import msgspec

from harness import backends
from harness.cli.common import FILE, FOLDER, configuration, current_project, model_option, scratch_folder, withdrawn
from harness.core import Settings, Target
from harness.core.errors import GoldenError, amount
from harness.core.files import write_atomically
from harness.core.settings import positive
from harness.core.targets import HOST, USUAL_GPU, hardware
from harness.generate import findings
from harness.generate.campaign import Campaign
from harness.generate.causes import Cause
from harness.generate.findings import Report
from harness.generate.trials import UNJUDGED, Answer, Trials, answers
from harness.history.building import installed
from harness.history.releases import Release, between
from harness.session.context import Context
from harness.session.selection import Selection, chosen_archs
from harness.session.session import Session
from harness.session.workers import Overlay

_BACKENDS = "tilelang-cuda", "tilelang-cutedsl", "tilelang-c"
_USUAL_COUNT = 500
# A generated kernel is lowered in a second or two, and runs for milliseconds. To shrink a deadlock takes many runs.
_LOWERING_SECONDS, _RUNNING_SECONDS = 20, 2
_INTERRUPTED = 130


@click.command()
@click.option("--seed", type=int, default=0, show_default=True, help="Give each machine its own.")
@click.option("--count", type=click.IntRange(1), help=f"Stop after so many programs.  [default: {_USUAL_COUNT}]")
@click.option("--minutes", type=click.FloatRange(0, min_open=True), help="Stop after about so long.")
@click.option("--backend", type=click.Choice(_BACKENDS), help="The default is tilelang-cuda, or on a CPU tilelang-c.")
@click.option("--arch", metavar="ARCH", help=f"The default is this machine's GPU, or else {USUAL_GPU}, simulated.")
@click.option("--old", metavar="V", help="Look for differences between this release and --new.")
@click.option("--new", metavar="V", help="Each is a version, a wheel or a folder.")
@click.option("--since", metavar="V", help="Try each finding under every release from this one on.")
@click.option("-o", "--out", type=FOLDER, default="findings", show_default=True, help="Where case files go.")
@click.option("--json", "json_path", type=FILE, callback=withdrawn(), help="Write the counts and findings here.")
@model_option
def fuzz_command(
    seed: int,
    count: int | None,
    minutes: float | None,
    backend: str | None,
    arch: str | None,
    old: str | None,
    new: str | None,
    since: str | None,
    out: Path,
    json_path: Path | None,
    model: bool,
) -> None:
    """Generate TileLang programs, and shrink those that go wrong into case files. It exits with 1 if it finds any."""
    if bool(old) != bool(new) or (old and since):
        raise GoldenError("give both --old and --new, or --since, or none of them")
    target, folder = _target(backend, arch), scratch_folder()
    settings = Settings(folder, (), folder / "snapshots", _RUNNING_SECONDS)
    context = Context(
        folder, _RUNNING_SECONDS, settings, simulates=model, lowering_timeout=_LOWERING_SECONDS, takes_shortcuts=False
    )
    if old and new:
        releases, declared = between("tilelang", old, new, None), []
        compared = {each.name: _session(context, target, each) for each in (releases[0], releases[-1])}
    else:
        if missing := backends.get(target.backend).missing():
            raise GoldenError(f"{target.backend} is {missing}")
        version, declared = backends.versions(target.backend)["tilelang"], _declared(target)
        releases = between("tilelang", since, version.partition("+")[0], None) if since else []
        compared = {version: Session(context)}
    for each in compared.values():
        click.get_current_context().with_resource(each)
    out.mkdir(parents=True, exist_ok=True)

    def write(report: Report) -> None:
        if json_path:
            write_atomically(json_path, msgspec.json.format(msgspec.json.encode(report), indent=1) + b"\n")

    campaign = Campaign(seed, Trials(list(compared.values()), target), list(compared), declared, out, write)
    try:
        seconds = 60 * positive("--minutes", minutes) if minutes else math.inf
        campaign.run(count or (math.inf if minutes else _USUAL_COUNT), seconds)
        _add_histories(campaign, context, target, releases, list(compared))
    except KeyboardInterrupt:
        campaign.save()
        _print(campaign.report)
        sys.exit(_INTERRUPTED)
    _print(campaign.report)
    if not campaign.report.judged:
        raise GoldenError("no program could be judged")
    sys.exit(bool(campaign.report.findings))


def _target(backend: str | None, arch: str | None) -> Target:
    default = HOST if backend == "tilelang-c" else hardware().gpu or USUAL_GPU
    targets = backends.targets([backend] if backend else _BACKENDS[::2], chosen_archs([arch or default]))
    if len(targets) != 1:
        raise GoldenError(f"name one arch that {backend or 'TileLang'} compiles for, not {arch}")
    return targets[0]


def _declared(target: Target) -> list[Cause]:
    if not Settings.of(configuration(".")).case_folders:
        return []
    cells = Selection(current_project(with_setup=False), [target.backend], [target.arch]).cells()
    return list(findings.declared_causes(cells, backends.versions(target.backend)))


def _session(context: Context, target: Target, release: Release) -> Session:
    overlay = installed(release, with_cute=len(backends.get(target.backend).packages) > 1)
    return Session(context, Overlay(overlay, release.name))


def _add_histories(
    campaign: Campaign, context: Context, target: Target, releases: list[Release], tried: list[str]
) -> None:
    examples = {each: each.example for each in campaign.causes.all if each.example}
    known = {name: [each.answers.each[at] for each in examples.values()] for at, name in enumerate(tried)}
    found: dict[str, list[Answer]] = {}
    for release in releases if examples else ():
        if release.name not in known:
            try:
                with _session(context, target, release) as session:
                    found[release.name] = answers(session, target, [each.kernel for each in examples.values()])
            except GoldenError as error:
                found[release.name] = [Answer(UNJUDGED, str(error))] * len(examples)
    names = dict.fromkeys([*(each.name for each in releases), *tried])
    for at, cause in enumerate(examples):
        campaign.histories[cause] = {name: (known | found)[name][at] for name in names}
    campaign.save()


def _print(report: Report) -> None:
    shrunk = [each for each in report.findings if each.is_shrunk]
    for each in sorted(shrunk, key=lambda each: -len(each.programs)):
        releases = ", ".join(f"{name} {status}" for name, status in each.releases.items())
        click.echo(f"{each.file}: {amount(len(each.programs), 'program')}\n  {each.summary}")
        click.echo(f"  {each.details.partition(chr(10))[0][:200]}" + f"\n  {releases}" * (len(each.releases) > 1))
    if waiting := [each for each in report.findings if not each.is_shrunk]:
        click.echo(f"{Path(waiting[0].file).parent}: {amount(len(waiting), 'failure')} that it had no time to shrink")
    known = sum(map(len, report.known.values()))
    parts = [f"{report.judged:,} judged", f"{sum(report.refused.values()):,} refused"]
    parts += [f"{sum(report.unjudged.values()):,} unjudged"] if report.unjudged else []
    rate = f" at {report.programs / report.seconds:.1f} a second" if report.seconds else ""
    click.echo(f"{report.target}, seed {report.seed}: {amount(report.programs, 'program')}{rate}: {', '.join(parts)}")
    click.echo(amount(len(report.findings), "finding") + f"; {known:,} with a declared fault" * bool(known))
