"""History and bisection over real releases, beside a loop of fresh virtual environments."""

import site
import subprocess
import sys
import time

from casts import suites
from scratch import REPOSITORY, Scratch, report

from harness.history.releases import between


def history(folder, count):
    ours, stock = suites(folder, "tilelang-c", count, count)
    command = ["harness", "history", "--backend=tilelang-c", "--old=0.1.12", "--new=0.1.16"]
    cold, warm = ours.run(*command).seconds, ours.run(*command).seconds
    start = time.perf_counter()
    for release in between("tilelang", "0.1.12", "0.1.16", None):
        # Generous to the stock way: torch and pytest come from this environment, and are not installed again.
        environment = folder / release.name
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        next(environment.glob("lib/*/site-packages")).joinpath("base.pth").write_text(site.getsitepackages()[0])
        python = str(environment / "bin/python")
        pins = [f"tilelang=={release.name}", *["apache-tvm-ffi==0.1.11"] * (release.name == "0.1.12")]
        stock.run("pip", "install", "-q", "--ignore-installed", "--no-deps", *pins, python=python)
        run = stock.stock("-n", "auto", "--snapshot-update", python=python, status=None)
        assert " passed" in run.output, run.output
    report(
        f"history of {count} tilelang-c kernels over five releases",
        cold,
        time.perf_counter() - start,
        f"installs included; again: {warm:.3g} s",
    )


def bisect(folder):
    project = Scratch(folder, {"pytest.ini": f"[pytest]\ngolden_cases = '{REPOSITORY / 'cases'}'\n"})
    timing = project.run(
        "harness", "bisect", "-k", "changed_condition", "--backend=tilelang-c", "--old=0.1.9", "--new=0.1.16"
    )
    assert "first changed in 0.1.13" in timing.output, timing.output
    report("report 2744 bisected over 0.1.9 to 0.1.16, installs included", timing.seconds)
