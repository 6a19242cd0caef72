"""Findings as case files and as JSON, and the faults that case files declare already."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import msgspec

from harness.core import Cell, Target, digest
from harness.core.files import write_atomically
from harness.core.points import UNNAMED
from harness.generate.causes import Cause, Failure
from harness.generate.kernel import wrapped
from harness.generate.traits import telling, traits_in
from harness.generate.trials import REFUSED, UNJUDGED, Answer
from harness.history.order import parse_version
from harness.sequential import SequentialReference, kernel_in

_IMPORTS = "case", "fault", "inputs", "sequential_reference", "tolerance"
_SYMPTOMS = {"bits": "wrong values", "raced": "a race", "uninitialised": "a read of unwritten memory"}
_SYMPTOMS |= {"out-of-bounds": "a stray access", "crashed": "a crash", "deadlocked": "a deadlock"}


class Finding(msgspec.Struct, kw_only=True):
    """`programs` are the numbers of those that have its cause, and `releases` has the status under each one tried."""

    file: str
    summary: str
    details: str
    evidence: str | None
    releases: dict[str, str]
    programs: list[int]
    lines: int
    is_shrunk: bool
    seconds: float


class Report(msgspec.Struct, kw_only=True):
    """`known` has the programs of each declared fault. `refused` and `unjudged` count programs by reason."""

    seed: int
    target: str
    programs: int = 0
    judged: int = 0
    # Those spent on new programs, and not on failures.
    seconds: float = 0
    findings: list[Finding] = []
    known: dict[str, list[int]] = {}
    refused: dict[str, int] = {}
    unjudged: dict[str, int] = {}


def summary_of(failure: Failure) -> str:
    status = failure.answers.worst.status
    return f"{_SYMPTOMS.get(status, status)} with {', '.join(sorted(failure.traits)) or 'plain copies'}"


def name_of(failure: Failure, target: Target) -> str:
    """Its start tells the cause. Its end keeps apart what other seeds and machines have found."""
    words = dict.fromkeys(
        re.findall(r"[a-z]\w+", " ".join([failure.answers.worst.status, *sorted(failure.traits)]).lower())
    )
    kept = [each for each in words if each not in ("in", "by", "then", "to")][:6]
    return "_".join([*kept, digest(failure.kernel, str(target))[:6]])


def _fault(name: str, reason: str, target: Target, answers: Mapping[str, Answer]) -> Iterator[str]:
    """One for each outcome that a release gives, with its range where all that were judged have versions."""
    judged = [name for name, each in answers.items() if each.status != UNJUDGED]
    versions = [found.public for name in judged if (found := parse_version(name))]
    for status in dict.fromkeys(each.status for each in answers.values() if each.is_wrong):
        arguments = [name, f'"{reason[:105]}"', f'backends="{target.backend}"']
        arguments += [f'archs="{target.arch}"'] * target.is_gpu
        having = [at for at, each in enumerate(judged) if answers[each].status == status]
        if len(having) < len(versions) == len(judged):
            bounds = [f">={versions[having[0]]}"] if having[0] else []
            bounds += [f"!={versions[at]}" for at in range(having[0], having[-1]) if at not in having]
            bounds += [f"<={versions[having[-1]]}"] if having[-1] < len(versions) - 1 else []
            arguments.append(f'versions="{",".join(bounds)}"')
        yield wrapped("fault(", arguments + [f'outcome="{status}"'] * (status != "bits"), ")", indent=0)


def case_file(failure: Failure, name: str, seed: int, target: Target, answers: Mapping[str, Answer]) -> str:
    kernel, summary = failure.kernel, summary_of(failure)
    statuses = "; ".join(f"{release}: {_SYMPTOMS.get(each.status, each.status)}" for release, each in answers.items())
    said = [summary.capitalize(), f"Program {failure.number} of seed {seed}, on {target}. TileLang {statuses}"]
    doc = "\n\n".join(textwrap.fill(f"{each}.", 114) for each in said).replace("\\", "/").replace('"', "'")
    faults = list(_fault(name, summary, target, answers))
    options = [
        wrapped("inputs=lambda: [", [each.source for each in kernel.parameters], "],", indent=4),
        "    reference=sequential_reference,",
        "    tolerance=tolerance(ulps=0),",
        f'    backends=["{target.backend}"],',
    ]
    # A refusal mends a wrong result, unless it is itself the finding.
    options += ["    allow_refusal=True,"] * (failure.answers.worst.status != REFUSED)
    imports = ", ".join(each for each in _IMPORTS if faults or each != "fault")
    case = "\n".join(["@case(", *options, ")", kernel.builder_source(name)]).rstrip()
    return "\n\n\n".join([f'"""{doc}\n"""\n\nfrom harness import {imports}', case, *faults]) + "\n"


class Folder:
    """Where a run's findings go. A file that the run has written is replaced as its kernel shrinks."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._written: dict[Path, str] = {}

    def hold(self, files: Mapping[Path, str]) -> None:
        for path, text in files.items():
            # One that is there from an earlier run may have been edited.
            if self._written.get(path) != text and (path in self._written or not path.exists()):
                write_atomically(path, text.encode())
                self._written[path] = text
        for path in self._written.keys() - files.keys():
            if self._written.pop(path).encode() == (path.read_bytes() if path.exists() else None):
                path.unlink()


def declared_causes(cells: Iterable[Cell], toolchain: Mapping[str, str]) -> Iterator[Cause]:
    """The faults in force on cases whose reference is the sequential meaning, since only those can be read."""
    for cell in cells:
        if isinstance(cell.reference, SequentialReference):
            for fault in cell.faults(UNNAMED, toolchain) if UNNAMED in cell.variants else ():
                place = f"{cell.file}:{fault.place.rpartition(':')[2]}" if cell.file in fault.place else fault.place
                cell.expected({})  # It says where a kernel has no meaning.
                traits = telling(traits_in(kernel_in(cell.builder), cell.inputs.values), [fault.outcome])
                yield Cause(traits, (fault.outcome,), place=f"{place}: {fault.reason}")
