"""The commands that read a store, on a project of the usual size and on one of ten times that."""

import subprocess

from scratch import Scratch, report

CASES = """
import numpy as np
from harness import case

for number in range({count} // 100):
    @case(name=f"scaled{{number}}", dsl="torch", params={{"n": range({points})}}, reference=lambda a, n: a * n + {step},
          inputs=lambda: [np.arange(1024, dtype="int32")])
    def scaled(n):
        return lambda a: a * n + {step}
"""
GIT = ["git", "-c", "user.name=benchmark", "-c", "user.email=benchmark@example.com"]


def run(folder):
    for count in (500, 5000):
        project = Scratch(folder / str(count), {"pytest.ini": "[pytest]\ngolden_cases = cases\n"})

        def time(*command, status=0, count=count, project=project):
            module = "pytest" if command[0].startswith("-") else "harness"
            name = " ".join(["pytest" if module == "pytest" else "golden", *command])
            report(f"{count:,} cells, {name}", project.run(module, *command, status=status).seconds)

        project.write("cases/scaled.py", CASES.format(count=count, points=100, step=0))
        time("--golden-arch=cpu", "--snapshot-update")
        for arguments in (["init", "-q"], ["add", "snapshots"], ["commit", "-qm", "Record"]):
            subprocess.run([*GIT, *arguments], cwd=project.root, check=True)
        for command in ("list", "show"):
            time(command, "--arch=cpu")
        project.write("cases/scaled.py", CASES.format(count=count, points=100, step=1))
        time("--golden-arch=cpu", "--golden-json=run.json", status=1)
        time("report", "run.json", "-o", "page.html")
        project.pytest("--golden-arch=cpu", "--snapshot-update")
        time("diff")
        project.write("cases/scaled.py", CASES.format(count=count, points=50, step=1))
        time("prune", "--yes")
