"""Scratch projects and a stopwatch."""

import os
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]
GIT = ["git", "-c", "user.name=benchmark", "-c", "user.email=benchmark@example.com"]


@dataclass
class Timing:
    seconds: float
    megabytes: float
    output: str


class Scratch:
    """A folder with caches of its own, so that its first run is cold."""

    def __init__(self, root, files):
        self.root = root
        self.env = os.environ | {"GOLDEN_CACHE": str(root / ".golden"), "TILELANG_CACHE_DIR": str(root / ".tilelang")}
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)
        for name, text in ({"pytest.ini": "[pytest]\n"} | files).items():
            self.write(name, text)

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(textwrap.dedent(text))

    def run(self, module, *arguments, status=0, python=sys.executable, **env):
        """Wall time, and the peak memory of the largest process."""
        start, command = time.perf_counter(), [python, "-m", module, *map(str, arguments)]
        process = subprocess.Popen(
            command, cwd=self.root, env=self.env | env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        output = process.stdout.read()
        _, code, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status is not None and os.waitstatus_to_exitcode(code) != status:
            raise SystemExit(f"{' '.join(command)} ended unexpectedly:\n{output[-3000:]}")
        return Timing(seconds, usage.ru_maxrss / 1024, output)

    def pytest(self, *arguments, **options):
        return self.run("pytest", "-q", *arguments, **options)

    def stock(self, *arguments, **options):
        return self.pytest("-p", "no:pytest_kernel_golden", *arguments, **options)


def report(what, ours, stock=None, note=""):
    versus = f", stock {stock:.3g} s: {stock / ours:.1f}x" if stock else ""
    print(f"{what}: {ours:.3g} s{versus}{f' ({note})' if note else ''}", flush=True)
