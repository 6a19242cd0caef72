"""History and bisection over real releases, beside a loop of fresh virtual environments."""

import site
import subprocess
import sys
import time

from scratch import REPOSITORY, Scratch, report

from harness.history.releases import between

CORPUS = {"pytest.ini": f"[pytest]\ngolden_cases = '{REPOSITORY / 'cases'}'\n"}
# The family's own builders and inputs, through tilelang.compile and syrupy.
STOCK = """
import pathlib, pytest, tilelang, torch
from syrupy.extensions.single_file import SingleFileSnapshotExtension
from harness.cli.common import current_project
from harness.selection import Selection

cells = Selection.parse(current_project(pathlib.Path({project!r})), ["tilelang-c"], ["cpu"]).cells({keyword!r})
kernels = [(cell, variant) for cell in cells for variant in cell.variants]

@pytest.mark.parametrize("index", range(len(kernels)))
def test_kernel(snapshot, index):
    cell, variant = kernels[index]
    with tilelang.tvm.target.Target("c"):
        function = cell.kernel(variant)
    arguments = [torch.from_numpy(each.copy()) if each.ndim else each.item() for each in cell.inputs.values]
    outputs = [-1] if len(function.params) > len(arguments) else None
    kernel = tilelang.compile(function, outputs, target="c", execution_backend="cython", pass_configs=cell.pass_configs)
    returned = kernel(*arguments)
    result = returned if outputs else arguments[0]
    assert result.numpy().tobytes() == snapshot(extension_class=SingleFileSnapshotExtension)
"""


def history(folder, family):
    # Generous to the stock way: its launcher gives up on uint32 before it compiles anything.
    keyword, ours = f"{family}.py", Scratch(folder / "ours", CORPUS)
    stock = Scratch(folder / "stock", {"test_family.py": STOCK.format(project=str(ours.root), keyword=keyword)})
    command = ["harness", "history", "-k", keyword, "--backend=tilelang-c", "--old=0.1.12", "--new=0.1.16"]
    cold, warm = ours.run(*command).seconds, ours.run(*command).seconds
    start = time.perf_counter()
    for release in between("tilelang", "0.1.12", "0.1.16", None):
        # Generous again: torch and pytest come from this environment, and are not installed again.
        environment = folder / release.name
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        shared = f"{site.getsitepackages()[0]}\n{REPOSITORY}"
        next(environment.glob("lib/*/site-packages")).joinpath("base.pth").write_text(shared)
        python = str(environment / "bin/python")
        pins = [f"tilelang=={release.name}", *["apache-tvm-ffi==0.1.11"] * (release.name == "0.1.12")]
        stock.run("pip", "install", "-q", "--ignore-installed", "--no-deps", *pins, python=python)
        run = stock.stock("-n", "auto", "--tb=no", "--snapshot-update", python=python, status=None)
        assert " passed" in run.output, run.output
        print(f"stock under {release.name}: {run.output.splitlines()[-1]}")
    report(
        f"history of the family {family} on tilelang-c over five releases",
        cold,
        time.perf_counter() - start,
        f"installs included; again: {warm:.3g} s",
    )


def bisect(folder):
    project = Scratch(folder, CORPUS)
    timing = project.run(
        "harness", "bisect", "-k", "changed_condition", "--backend=tilelang-c", "--old=0.1.9", "--new=0.1.16"
    )
    assert "first changed in 0.1.13" in timing.output, timing.output
    report("report 2744 bisected over 0.1.9 to 0.1.16, installs included", timing.seconds)
