"""Scratch projects, driven through the real commands."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[1]
collect_ignore = ["stores"]
PRELUDE = "import numpy as np\nfrom harness import *\nfrom _kernels import *\n"
KERNELS = """
def mapped(expression, out="int32", src="int32", size=16):
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((size,), src), C: T.Tensor((size,), out)):
        with T.Kernel(size, threads=1) as i:
            C[i] = expression(A[i])

    return main


def counting():
    import numpy as np

    return [np.arange(16, dtype=np.int32)]
"""


@dataclass
class Run:
    status: int
    text: str
    rows: dict

    @property
    def verdicts(self):
        return {name: row["verdict"] for name, row in self.rows.items()}


class Project:
    """Rows are keyed by the cell's name, without the host's C target."""

    def __init__(self, root, cache):
        self.root = root
        self.env = {key: value for key, value in os.environ.items() if not key.startswith(("PYTEST_", "GOLDEN_"))}
        # No GPU, so that the tests mean the same on every machine.
        self.env |= {
            "GOLDEN_CACHE": str(cache),
            "CUDA_VISIBLE_DEVICES": "",
            "COLUMNS": "200",
            "PYTHONDONTWRITEBYTECODE": "",
            # Plugins that come with the tools of development, and that would take a quarter of pytest's start.
            "PYTEST_ADDOPTS": "-p no:anyio -p no:hypothesispytest",
        }
        self.env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{self.env['PATH']}"
        root.mkdir(exist_ok=True)

    def start(self):
        self.write("pytest.ini", "[pytest]\ngolden_cases = cases\n")
        self.write("cases/_kernels.py", KERNELS)
        return self

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def cases(self, text, name="demo"):
        return self.write(f"cases/{name}.py", PRELUDE + textwrap.dedent(text))

    def edit(self, name, old, new):
        path = self.root / name
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def run(self, *command, **env):
        done = subprocess.run(
            list(map(str, command)),
            cwd=self.root,
            env=self.env | env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=600,
        )
        print(*command, done.stdout, sep=" ")
        return Run(done.returncode, done.stdout, {})

    def pytest(self, *arguments, arch="cpu", **env):
        report = self.root.parent / "cells.json"
        report.unlink(missing_ok=True)
        run = self.run(
            "pytest", f"--golden-json={report}", *([f"--golden-arch={arch}"] if arch else []), *arguments, **env
        )
        for row in json.loads(report.read_text())["cells"] if report.exists() else []:
            name = row["id"].partition("::")[2].replace(f"tilelang-c:{os.uname().machine}]", "]").replace("-]", "]")
            run.rows[name.removesuffix("[]")] = row
        return run

    def update(self, *arguments, **options):
        return self.pytest("--snapshot-update", *arguments, **options)

    def golden(self, *arguments, **env):
        return self.run("golden", *arguments, **env)

    def git(self, *arguments):
        run = self.run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments)
        assert run.status == 0, run
        return run.text.strip()

    def commit(self, message="step"):
        if not (self.root / ".git").exists():
            self.git("init", "-q")
            self.write(".gitignore", "__pycache__/\n.pytest_cache/\n")
        self.git("add", "-A")
        self.git("commit", "-q", "--allow-empty", "-m", message)
        return self.git("rev-parse", "HEAD")

    @contextlib.contextmanager
    def lent(self):
        """Puts back afterwards only what differs. A copy elsewhere would have to import the compiler again."""
        before = {path: path.read_bytes() for path in self.root.rglob("*") if path.is_file()}
        try:
            yield self
        finally:
            for path in sorted(self.root.rglob("*"), reverse=True):
                if path.is_file() and path.read_bytes() != before.get(path):
                    path.unlink()
                elif path.is_dir() and not any(path.iterdir()):
                    path.rmdir()
            for path in (each for each in before if not each.exists()):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(before[path])

    def stored(self):
        folder = self.root / "snapshots"
        return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    """Shared by all of xdist's workers, as two runs may share one."""
    base = tmp_path_factory.getbasetemp()
    return (base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base) / "golden-cache"


@pytest.fixture(scope="session")
def triton_site(tmp_path_factory):
    """The release of Triton that made the goldens. It is no part of the environment, where torch decides."""
    folder = tmp_path_factory.mktemp("triton")
    install = ["pip", "install", "-q", "--no-deps", "--no-compile", "--target", folder, "triton==3.6.0"]
    subprocess.run([sys.executable, "-m", *install], check=True)
    return folder


@pytest.fixture
def empty(tmp_path, cache):
    return Project(tmp_path / "my projét", cache)


@pytest.fixture
def project(empty):
    return empty.start()


@pytest.fixture
def corpus(empty):
    """This repository's own cases and goldens, in a copy."""
    subprocess.run(["cp", "-r", REPOSITORY / "cases", REPOSITORY / "snapshots", empty.root], check=True)
    empty.write("pytest.ini", "[pytest]\ngolden_cases = cases\n")
    return empty


@pytest.fixture
def tilelang_copy(tmp_path):
    """A TileLang that can be edited: put its parent on PYTHONPATH."""
    from harness.backends.base import locate

    copy = tmp_path / "site" / "tilelang"
    copy.parent.mkdir()
    original = locate("tilelang")[1]
    subprocess.run(["cp", "-a", original, copy], check=True)
    for each in original.parent.glob("tilelang*.libs"):
        (copy.parent / each.name).symlink_to(each)
    (copy.parent / "z3").symlink_to(original.parent / "z3")
    (copy.parent / "tvm_ffi").symlink_to(original.parent / "tvm_ffi")
    return copy
