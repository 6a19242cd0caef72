"""A GitHub Actions workflow, filled in from what a project has recorded and installed."""

import json
import os
import shlex
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

import jinja2

from harness import backends
from harness.backends.base import locate
from harness.core import Settings, Target
from harness.core.errors import GoldenError
from harness.core.files import write_atomically
from harness.core.targets import CHECKOUT, USUAL_GPU, sm_number
from harness.scaffold.project import repository_of
from harness.scaffold.source import Source, source_for, wheel_of_this_install
from harness.store.folder import store_at, target_of

_EXTRAS = {"tilelang": ["tilelang", "nvcc"], "nvidia-cutlass-dsl": ["cute"], "torch": ["torch"], "triton": ["triton"]}


def write(settings: Settings, shards: int) -> Iterator[str]:
    """Says what it does."""
    repository = repository_of(settings.root) or settings.root
    path = repository / ".github/workflows/golden.yml"
    if path.exists():
        yield f"{os.path.relpath(path)} is left as it is: delete it to get a new one"
        return
    source = source_for(settings.root, repository)
    text = render(settings, repository, source, shards)
    if source.wheel:
        write_atomically(source.wheel, wheel_of_this_install())
        write_atomically(source.wheel.with_name(".gitignore"), b"!*.whl\n")
        yield f"wrote {os.path.relpath(source.wheel)}, from which the workflow installs: commit it too"
    write_atomically(path, text.encode())
    yield f"wrote {os.path.relpath(path)}; its first lines say how to add GPU runners"


def render(settings: Settings, repository: Path, source: Source, shards: int) -> str:
    store = store_at(settings.snapshots)
    names = set(map(target_of, [*store.case_ledgers(), *store.test_ledgers()]))
    recorded = [Target.parse(each) for each in names if ":" in each]
    used = _backends_in_use(recorded, is_settled=any(":sm_" in target_of(each) for each in store.case_ledgers()))
    packages = list(dict.fromkeys(package for name in used for package in backends.get(name).packages))
    extras = sorted({extra for package in packages for extra in _EXTRAS.get(package, ())})
    has_constraints = (settings.root / "constraints.txt").is_file()
    pip = ["pip", "install", *(["-c", "constraints.txt"] if has_constraints else [])]
    installs = [[*pip, source.requirement(extras), *([] if has_constraints else _pins(packages))]]
    if own := _own_requirements(settings.root, source):
        installs.append([*pip, *own])
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("harness.scaffold"),
        # The usual braces are GitHub's.
        variable_start_string="<<",
        variable_end_string=">>",
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"yaml": lambda value: _inert(json.dumps(value)), "words": lambda v: _inert(shlex.join(v))}
    return templates.get_template("github.yml").render(
        root=os.path.relpath(settings.root, repository),
        python=f"{sys.version_info.major}.{sys.version_info.minor}",
        backends=",".join(used),
        archs=sorted({each.arch for each in recorded if each.is_gpu}, key=sm_number) or [USUAL_GPU],
        shards=[f"{number}/{shards}" for number in range(1, shards + 1)],
        cases=[os.path.relpath(each, settings.root) for each in settings.case_folders],
        installs=installs,
        bare_install=[*pip, source.requirement([])],
    )


def _inert(text: str) -> str:
    if "${{" in text or not text.isprintable():
        raise GoldenError(f"a workflow cannot hold {text!r} as plain text: rename it")
    return text


def _backends_in_use(recorded: list[Target], *, is_settled: bool) -> list[str]:
    """Those with goldens. Until cases have goldens on a GPU, also the installed ones."""
    return [
        name
        for name in backends.names()
        if any(each.backend == name for each in recorded)
        or (not is_settled and all(map(locate, backends.get(name).packages)))
    ]


def _pins(packages: list[str]) -> list[str]:
    """The releases that are installed here. A checkout is the project's own business."""
    versions = {package: found[0] for package in packages if (found := locate(package))}
    return [f"{name}=={version.partition('+')[0]}" for name, version in versions.items() if CHECKOUT not in version]


def _own_requirements(root: Path, source: Source) -> list[str]:
    """They are installed last, so that the project's own choice of a compiler counts."""
    words = ["-r", "requirements.txt"] if (root / "requirements.txt").is_file() else []
    pyproject = root / "pyproject.toml"
    tables = tomllib.loads(pyproject.read_text(encoding="utf-8")) if pyproject.is_file() else {}
    is_package = "build-system" in tables or (root / "setup.py").is_file()
    if is_package:
        return words + (["-e", "."] if source.place != "." else [])
    return words + list(tables.get("project", {}).get("dependencies", ()))
