"""Release 0.1.0's corpus, under that release and under this one."""

import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path

from scratch import REPOSITORY, Scratch, report

from harness.core.settings import cores
from harness.core.targets import hardware

RELEASE = "eb0fd8d"
IMPORTS = "import gc, os; gc.disable(); import tilelang, cutlass.cute; os._exit(0)"
TESTS = "import pytest\n@pytest.mark.parametrize('number', range({count}))\ndef test_nothing(number): pass"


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


def compare(old, new, state):
    # With no GPU, only this release would simulate.
    arguments = ["cases", "--tb=no", "-rN", *([] if hardware().gpu else ["--golden-arch=cpu"])]
    # Cells fail where this release finds more, or under other compilers than those that made the goldens.
    theirs = old.stock(*arguments, status=None)
    # The clock's notes would show in the time of a warm run.
    ours = new.run("work_clock" if state == "cold" else "pytest", "-q", *arguments, status=None)
    for each in (theirs, ours):
        if " passed" not in each.output.splitlines()[-1]:
            raise SystemExit(f"a run ended with no passing cell:\n{each.output[-3000:]}")
    counts = [each.output.splitlines()[-1].rpartition(" in ")[0] for each in (ours, theirs)]
    report(f"{state}, on {cores()} cores", ours.seconds, theirs.seconds, "; stock: ".join(counts))
    if state == "cold":
        work = Counter()
        for part, seconds in map(str.split, (new.root / "seconds").read_text().splitlines()):
            work[part] += float(seconds)
        print("  in core seconds:", ", ".join(f"{part} {seconds:.1f}" for part, seconds in work.most_common()))
        cells = sum(map(int, re.findall(r"(\d+) (?!deselected|warning)", counts[0])))
        _floor(new.root.parent, work.total(), cells, theirs.seconds)


def _floor(folder, core_seconds, cells, stock):
    """The compilers' import, then the work spread evenly over all cores, then as many tests that do nothing."""
    idle = Scratch(folder / "idle", {"imports.py": IMPORTS, "test_nothing.py": TESTS.format(count=cells)})
    imports, tests = idle.run("imports").seconds, idle.stock("-p", "no:syrupy").seconds
    parts = f"imports {imports:.3g} s, pytest {tests:.3g} s"
    report("  the floor", imports + core_seconds / cores() + tests, stock, parts)


def run(folder):
    """On the CPU and on this machine's GPU. The stock way is that release, with the compilers that are here."""
    both = projects(folder)
    for state in ("cold", "warm"):
        compare(*both, state)
