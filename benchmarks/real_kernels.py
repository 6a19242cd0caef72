"""Kernels from the sdists of TileLang, TileKernels and quack: how many build and travel, and on a GPU agree."""

import importlib.metadata
import shutil
import tarfile
import tempfile
import urllib.request
from collections import Counter
from pathlib import Path

from scratch import Scratch, report

from harness.core import Program
from harness.core.cache import cache_folder
from harness.core.targets import hardware
from harness.history.index import _links
from harness.history.index_settings import index_settings
from harness.run.bundle import read_bundle

# TileLang's examples need their own release.
SDISTS = {
    "tilelang": importlib.metadata.version("tilelang").partition("+")[0],
    "tile_kernels": "2.1.0",
    "quack_kernels": "0.6.5",
}
# The parts that are used. A machine with no network needs a copy of the folder that they go to.
PARTS = ("examples", "testing", "tests", "tile_kernels", "quack", "pyproject.toml")


def fetched():
    folder = cache_folder() / "sdists"
    for package, version in SDISTS.items():
        if not (folder / package / version).exists():
            links = (
                link
                for index in index_settings(package).indexes
                if "://" in index.url
                for link in _links(package, index)
            )
            url = next(link.url_without_fragment for link in links if link.filename == f"{package}-{version}.tar.gz")
            shutil.rmtree(folder / package, ignore_errors=True)
            folder.mkdir(parents=True, exist_ok=True)
            with (
                tempfile.TemporaryDirectory(dir=folder) as scratch,
                tarfile.open(urllib.request.urlretrieve(url, f"{scratch}/sdist")[0]) as sdist,
            ):
                sdist.extractall(
                    scratch, [each for each in sdist if f"{each.name}/".split("/")[1] in PARTS], filter="data"
                )
                Path(scratch, f"{package}-{version}").rename(folder / package)
            (folder / package / version).touch()
    return folder


def run(folder):
    sources, arch = fetched(), hardware().gpu or "sm_90"
    cases = Path(__file__).with_name("real_cases.py").read_text()
    paths = " ".join(f"'{sources / each}'" for each in ("tile_kernels", "quack_kernels"))
    project = Scratch(
        folder, {"pytest.ini": f"[pytest]\ngolden_cases = cases\npythonpath = {paths}\n", "cases/real.py": cases}
    )
    project.env["SOURCES"] = str(sources)
    cold, warm = (project.run("harness", "build", f"--arch={arch}", "-o", "bundle") for _ in range(2))
    tasks = read_bundle(folder / "bundle")
    counts = Counter(task.target for task in tasks)
    travel = Counter(task.target for task in tasks if isinstance(task.variants["default"], Program))
    shares = ", ".join(f"{travel[target]} of {count} on {target}" for target, count in counts.items())
    print(cold.output, end="")
    report(
        f"{len(tasks)} real kernels built", cold.seconds, note=f"again: {warm.seconds:.3g} s; these travel: {shares}"
    )
    if hardware().gpu is None:
        print("plans against launchers: left out, since it needs a GPU")
        return
    project.pytest("--snapshot-update", "--golden-require=ran", f"--golden-arch={arch}")
    native = project.pytest("--golden-native", "--golden-require=ran", f"--golden-arch={arch}")
    size = sum(path.stat().st_size for path in (folder / "snapshots").rglob("*") if path.is_file())
    print(
        f"each launcher gives the bits of its plan: {native.output.splitlines()[-1]}; the goldens take {size:,} bytes"
    )
