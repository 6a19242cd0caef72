"""Release 0.1.0's corpus, under that release and under this one."""

import shutil
import subprocess
from collections import Counter
from pathlib import Path

from scratch import REPOSITORY, Scratch, report

from harness.core.settings import cores
from harness.core.targets import hardware

RELEASE = "eb0fd8d"
IMPORTS = "import gc, os; gc.disable(); import tilelang, cutlass.cute; os._exit(0)"
STATES = "cold", "warm"


def projects(folder):
    clock = Path(__file__).with_name("work_clock.py").read_text()
    old = Scratch(folder / "old", {})
    new = Scratch(folder / "new", {"pytest.ini": "[pytest]\ngolden_cases = cases\n", "work_clock.py": clock})
    (old.root / "pytest.ini").unlink()
    archive = subprocess.run(["git", "archive", RELEASE], cwd=REPOSITORY, stdout=subprocess.PIPE, check=True).stdout
    subprocess.run(["tar", "--no-same-owner", "-x"], cwd=old.root, input=archive, check=True)
    for name in ("cases", "snapshots"):
        shutil.copytree(old.root / name, new.root / name)
    faults = new.root / "cases/faults.py"
    faults.write_text(faults.read_text().replace("harness.declare.reference", "harness.core.tolerance"))
    return old, new


def compare(old, new):
    # With no GPU, only this release would simulate.
    arguments = ["cases", "--tb=no", "-rN", *([] if hardware().gpu else ["--golden-arch=cpu"])]
    # Cells fail where this release finds more, or under other compilers than those that made the goldens.
    stock = [old.stock(*arguments, status=None) for _ in STATES]
    # The clock's notes would show in the time of a warm run.
    own = [new.run(module, "-q", *arguments, status=None) for module in ("work_clock", "pytest")]
    for state, ours, theirs in zip(STATES, own, stock, strict=True):
        report(
            f"{state}, on {cores()} cores", ours.seconds, theirs.seconds, f"{_counts(ours)}; stock: {_counts(theirs)}"
        )
    work = Counter()
    for part, seconds in map(str.split, (new.root / "seconds").read_text().splitlines()):
        work[part] += float(seconds)
    print("cold, in core seconds:", ", ".join(f"{part} {seconds:.1f}" for part, seconds in work.most_common()))
    _floor(new.root.parent, work.total(), stock[0].seconds)


def _counts(timing):
    if " passed" not in (last := timing.output.splitlines()[-1]):
        raise SystemExit(f"a run ended with no passing cell:\n{timing.output[-3000:]}")
    return last.rpartition(" in ")[0]


def _floor(folder, core_seconds, stock):
    """The compilers' import, and then the work spread evenly over all cores."""
    imports = Scratch(folder / "idle", {"imports.py": IMPORTS}).run("imports").seconds
    report("  the floor", imports + core_seconds / cores(), stock, f"imports {imports:.3g} s")


def run(folder):
    """On the CPU and on this machine's GPU. The stock way is that release, with the compilers that are here."""
    compare(*projects(folder))
