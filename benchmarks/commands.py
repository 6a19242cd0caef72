"""The commands that read a store, on a project of the usual size and on one of ten times that."""

import subprocess

from scratch import GIT, Scratch, report

CASES = """
import numpy as np
from harness import case

for number in range({count} // 100):
    @case(name=f"scaled{{number}}", dsl="torch", params={{"n": range({points})}}, reference=lambda a, n: a * n + {step},
          inputs=lambda: [np.arange(1024, dtype="int32")])
    def scaled(n):
        return lambda a: a * n + {step}
"""


def run(folder):
    for count in (500, 5000):
        of_size(Scratch(folder / str(count), {"pytest.ini": "[pytest]\ngolden_cases = cases\n"}), count)


def of_size(project, count):
    def declare(points, step):
        project.write("cases/scaled.py", CASES.format(count=count, points=points, step=step))

    def time(module, *arguments, status=0):
        name = " ".join(["golden" if module == "harness" else module, *arguments])
        report(f"{count:,} cells, {name}", project.run(module, *arguments, status=status).seconds)

    declare(points=100, step=0)
    time("pytest", "--golden-arch=cpu", "--snapshot-update")
    for arguments in (["init", "-q"], ["add", "snapshots"], ["commit", "-qm", "Record"]):
        subprocess.run([*GIT, *arguments], cwd=project.root, check=True)
    for command in ("list", "show"):
        time("harness", command, "--arch=cpu")
    declare(points=100, step=1)
    time("pytest", "--golden-arch=cpu", "--golden-json=run.json", status=1)
    time("harness", "report", "run.json", "-o", "page.html")
    project.pytest("--golden-arch=cpu", "--snapshot-update")
    time("harness", "diff")
    declare(points=50, step=1)
    time("harness", "prune", "--yes")
