"""What a run says of one cell, as `--golden-json` writes it."""

from pathlib import Path
from typing import Literal, get_args

import msgspec

from harness.core.errors import GoldenError
from harness.core.evidence import Evidence
from harness.core.files import write_atomically
from harness.core.records import HAZARDS

# Gravest first.
Verdict = Literal["error", "wrong", "changed", "new", "unchecked", "refused", "known", "pass"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
# Any other fails its test. An update records the ACCEPTABLE ones, and no other that fails.
GREEN: tuple[Verdict, ...] = ("unchecked", "refused", "known", "pass")
ACCEPTABLE: tuple[Verdict, ...] = ("changed", "new")
# Outcomes that no summary may leave out for the sake of a larger group of wrong values.
GRAVE = ("crashed", "timed-out", "overran", *HAZARDS)


class Plot(msgspec.Struct, omit_defaults=True):
    """How many elements differ in each of some equal slices of the range, and where each slice starts.

    A matrix also has its `shape` and a `map`, with a digit from 0 to 9 for how much of each patch differs.
    """

    axis: str
    starts: list[str]
    counts: list[int]
    shape: list[int] = []
    map: list[str] = []


class Row(msgspec.Struct, omit_defaults=True):
    id: str
    target: str
    verdict: Verdict
    evidence: Evidence | None
    summary: str
    details: list[str] = []
    # Cells that fail alike have the same words here.
    cause: str = ""
    plot: Plot | None = None
    recorded: bool = False
    # It was simulated and has no golden, so it holds by its reference or its test alone.
    no_golden: bool = False
    # By the place of each fault that covers the cell: whether it occurred.
    faults: dict[str, bool] = {}
    # By the place of each that states no value: how many elements are wrong in its region, and how many that has.
    excused: dict[str, tuple[int, int]] = {}
    # The places of the races that have no region.
    boundless: list[str] = []
    # Whether its test failed, which a verdict alone does not say under an update or a requirement.
    failed: bool = False


class Run(msgspec.Struct, kw_only=True):
    """`errors` is what failed other than a cell."""

    failed: bool = False
    errors: list[str] = []
    cells: list[Row]


def write_run(path: Path, run: Run) -> None:
    write_atomically(path, msgspec.json.format(msgspec.json.encode(run), indent=1) + b"\n")


def read_run(path: Path) -> Run:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Run)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise GoldenError(f"{path} was not written by --golden-json: {error}") from None
