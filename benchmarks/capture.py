"""`--golden-capture` on the unedited suites of TileLang and quack, with a GPU and with none."""

import json
import os
import shutil
import subprocess
from collections import Counter
from dataclasses import dataclass

from real_kernels import fetched
from scratch import GIT, Scratch, report

from harness.backends.base import locate
from harness.core.targets import hardware


@dataclass(frozen=True)
class Suite:
    """One test in `sample` is run, chosen by a digest of its id."""

    package: str
    paths: str
    sample: int = 1


SUITES = {
    "tilelang": Suite("tilelang", "testing/python/language testing/python/issue testing/python/kernel"),
    "tilelang-others": Suite("tilelang", "testing/python/math testing/python/tilelibrary"),
    "quack": Suite("quack_kernels", "tests/test_layernorm.py tests/test_cross_entropy.py tests/test_topk.py", 40),
}
PLUGIN = """
import json, os, random, zlib

def pytest_collection_modifyitems(items):
    items[:] = [each for each in items if zlib.crc32(each.nodeid.encode()) % int(os.environ["SAMPLE"]) == 0]
    if "SHUFFLE" in os.environ:
        random.Random(0).shuffle(items)

def pytest_runtest_logreport(report):
    if "PYTEST_XDIST_WORKER" not in os.environ and (report.when == "call" or not report.passed):
        with open(os.environ["OUTCOMES"], "a") as file:
            print(json.dumps([report.nodeid, report.outcome, report.duration]), file=file)
"""


class Trial:
    """Each run leaves NAME.txt, NAME.outcomes and under capture NAME.json in the folder."""

    def __init__(self, folder, suite):
        self.suite, self.root = suite, folder
        if not (folder / "pyproject.toml").exists():
            shutil.copytree(fetched() / suite.package, folder, dirs_exist_ok=True)
        self.project = Scratch(folder, {"plugins/outcomes.py": PLUGIN})
        (folder / "pytest.ini").unlink()
        path = os.pathsep.join(filter(None, [str(folder / "plugins"), os.environ.get("PYTHONPATH")]))
        self.project.env |= {"PYTHONPATH": path, "SAMPLE": str(suite.sample)}

    def run(self, name, *options, **env):
        options = [*options, "--golden-capture", f"--golden-json={name}.json"] if name != "stock" else options
        workers, outcomes = len(os.sched_getaffinity(0)), self.root / f"{name}.outcomes"
        arguments = [*self.suite.paths.split(), "-p", "outcomes", f"-n{workers}", "--tb=short"]
        timing = self.project.pytest(*arguments, *options, status=None, OUTCOMES=str(outcomes), **env)
        (self.root / f"{name}.txt").write_text(timing.output)
        return timing.seconds

    def outcomes(self, name):
        return {each[0]: each[1] for each in map(json.loads, (self.root / f"{name}.outcomes").read_text().splitlines())}

    def cells(self, name):
        """By test."""
        found = {}
        for row in json.loads((self.root / f"{name}.json").read_text())["cells"]:
            found.setdefault(row["id"].rpartition("::")[0], []).append(row)
        return found

    def compare(self, name, other):
        ours, theirs = self.outcomes(name), self.outcomes(other)
        differing = sorted(test for test in ours.keys() | theirs.keys() if ours.get(test) != theirs.get(test))
        print(
            f"  {dict(Counter(ours.values()))}; {len(differing)} differ from the {other} run", *differing, sep="\n    "
        )

    def record(self, stock=None):
        report("cold, recording", self.run("recording", "--snapshot-update"), stock)
        cells, files = (
            self.cells("recording"),
            [each for each in (self.root / "snapshots").rglob("*") if each.is_file()],
        )
        recorded = Counter(test for test, rows in cells.items() for row in rows if row.get("recorded"))
        size = sum(each.stat().st_size for each in files)
        print(f"  {len(recorded)} of {len(cells)} tests that launch have {recorded.total()} goldens, in {size:,} bytes")

    def check(self):
        report("warm, shuffled", self.run("shuffled", SHUFFLE="1"))
        self.compare("shuffled", "recording")

    def simulate(self):
        """Against the GPU's goldens, if this folder has them."""
        options = "--golden-arch=sm_90", "--golden-model", "-o", "golden_timeout=20"
        report("with no GPU", self.run("simulated", *options, CUDA_VISIBLE_DEVICES=""))
        outcomes, cells = self.outcomes("simulated"), self.cells("simulated")
        tests = self.cells("recording") if (self.root / "recording.json").exists() else cells
        print(f"  of {len(tests)} tests that launch: {dict(Counter(map(outcomes.get, tests)))}")
        for name, count in Counter(_kind(row) for rows in cells.values() for row in rows).most_common():
            print(f"    {count} {name}")


def _kind(row):
    return f"{row['verdict']}: {row.get('cause') or row['summary'].partition(' [')[0]}"[:110] + " (inexact)" * (
        "inexact" in row["summary"]
    )


def run(folder):
    for name, suite in SUITES.items():
        print(name)
        trial = Trial(folder / name, suite)
        if hardware().gpu:
            trial.record(trial.run("stock"))
            trial.compare("recording", "stock")
            trial.check()
        trial.simulate()


def planted(folder):
    """One ULP more from TileLang's warp_reduce_sum, in the fifth of eight commits to a copy of TileLang."""
    trial, site = Trial(folder / "suite", SUITES["tilelang"]), folder / "site"
    original, tests = locate("tilelang")[1], "testing/python/language/test_tilelang_language_warp_reduce.py"
    shutil.copytree(original, site / "tilelang")
    for each in (*original.parent.glob("tilelang*.libs"), original.parent / "z3", original.parent / "tvm_ffi"):
        (site / each.name).symlink_to(each)
    project, header = trial.project, site / "tilelang/src/tl_templates/cuda/reduce.h"
    project.env |= {"PYTHONPATH": str(site), "CUDA_VISIBLE_DEVICES": ""}

    def command(*words):
        done = subprocess.run(words, cwd=site, env=project.env, capture_output=True, text=True, check=True)
        return done.stdout.strip()

    def commit(message):
        command("git", "add", header)
        command(*GIT, "commit", "--allow-empty", "-m", message)
        return command("git", "rev-parse", "HEAD")

    command("git", "init")
    first, chosen = commit("first"), ["-k", "test_warp_reduce_sum or test_warp_reduce_max or test_warp_reduce_bit"]
    capture = [tests, *chosen, "--golden-capture", "--golden-arch=sm_90"]
    project.pytest(*capture, "--snapshot-update")
    command("golden", "probe", "--pin", str(project.root / tests), *chosen, "--project", project.root)
    for number in range(2, 9):
        if number == 5:
            right = "  return warp_reduce<T>(value, SumOp());"
            nudge = (
                "  if constexpr (std::is_same_v<T, float>) return nextafterf(warp_reduce<T>(value, SumOp()), 1e9f);\n"
            )
            header.write_text(header.read_text().replace(right, nudge + right))
        commit(f"commit {number}")
    own = project.pytest(*capture, "-o", "golden_snapshots=none").output.splitlines()[-1]
    print(f"by its own assertions: {own}\nwith goldens:\n{project.pytest(*capture, '--tb=short', status=1).output}")
    command("git", "bisect", "start", "HEAD", first)
    command("git", "bisect", "run", "golden", "probe")
    print("git bisect blames", command("git", "log", "-1", "--format=%s", "refs/bisect/bad"))
