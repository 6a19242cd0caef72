"""A project's first case, its ini options and its .gitattributes lines."""

import itertools
import os
from collections.abc import Callable, Iterator
from importlib import resources
from pathlib import Path

import pytest

from harness.core.files import write_atomically
from harness.core.settings import left_out, snapshot_folder
from harness.scaffold import ini
from harness.scaffold.text import TextFile
from harness.store.folder import store_at

_ATTRIBUTES = ["*.safetensors binary", "*.ledger text eol=lf", "*.evidence text eol=lf linguist-generated"]


def repository_of(folder: Path) -> Path | None:
    return next((each for each in (folder, *folder.parents) if (each / ".git").exists()), None)


def configuration_file(config: pytest.Config) -> Path:
    """The one that pytest uses here, unless that lies outside this repository."""
    here, found = config.invocation_params.dir, config.inipath
    return found if found and found.is_relative_to(repository_of(here) or here) else here / "pytest.ini"


def start(config: pytest.Config) -> Iterator[str]:
    """Says what it does. `config` is that of `configuration_file`, which must exist."""
    assert config.inipath is not None
    file, root = TextFile.read(config.inipath), config.inipath.parent
    said, folders = [], list(config.getini("golden_cases"))
    if not folders:
        folders = [_free(root, "cases", _holds_only_cases)]
        ini.add(file, "golden_cases", folders[0].name)
        said.append(f"set golden_cases to {folders[0].name} in {file.path.name}")
        if (snapshots := snapshot_folder(config)) == root / "snapshots" and not _is_store(snapshots):
            ini.add(file, "golden_snapshots", name := _free(root, "snapshots", _is_store).name, is_list=False)
            said.append(f"set golden_snapshots to {name}, since snapshots is in use")
    for folder in left_out(config, folders):
        ini.add(file, "testpaths", name := os.path.relpath(folder, root))
        said.append(f"added {name} to testpaths in {file.path.name}")
    if not any(any(folder.rglob("[!_]*.py")) for folder in folders):
        first = folders[0] / "first.py"
        write_atomically(first, resources.files("harness.scaffold").joinpath("templates/first_case.txt").read_bytes())
        yield f"wrote {os.path.relpath(first)}"
    if said:
        file.save()
    yield from said
    attributes = TextFile.read(root / ".gitattributes")
    if missing := [line for line in _ATTRIBUTES if line not in attributes.text.splitlines()]:
        attributes.append(missing)
        attributes.save()
        yield "added lines to .gitattributes"


def _free(root: Path, name: str, is_ours: Callable[[Path], bool]) -> Path:
    """A project may use the usual name for something else."""
    names = itertools.chain([name, f"golden_{name}"], (f"golden_{name}_{number}" for number in itertools.count(2)))
    return next(root / each for each in names if is_ours(root / each))


def _is_empty(folder: Path) -> bool:
    return not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))


def _holds_only_cases(folder: Path) -> bool:
    sources = [each for each in folder.rglob("[!_]*.py") if each.name != "conftest.py"]
    return _is_empty(folder) or (bool(sources) and all(b"harness" in each.read_bytes() for each in sources))


def _is_store(folder: Path) -> bool:
    return _is_empty(folder) or bool(store_at(folder).test_ledgers() or store_at(folder).case_ledgers())
