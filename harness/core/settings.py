"""A project's settings, small enough to send to a worker process."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from harness.core.errors import GoldenError

if TYPE_CHECKING:
    import pytest


@dataclass(frozen=True)
class Settings:
    root: Path
    case_folders: tuple[Path, ...]
    snapshots: Path
    timeout: float

    @classmethod
    def of(cls, config: "pytest.Config") -> "Settings":
        folders = tuple(config.getini("golden_cases"))
        for folder in folders:
            if not folder.is_dir():
                raise GoldenError(f"{config.inipath}: golden_cases names {folder}, which is no folder")
        root, snapshots = project_root(config), snapshot_folder(config)
        timeout = positive("golden_timeout", config.getini("golden_timeout"))
        return cls(root, tuple(Path(os.path.normpath(folder)) for folder in folders), snapshots, timeout)


def project_root(config: "pytest.Config") -> Path:
    """The folder from which pytest finds `golden_cases`. Unlike pytest's own root, --rootdir does not move it."""
    if config.inipath and config.inipath.is_file():
        return config.inipath.parent
    return config.invocation_params.dir if config.getini("golden_cases") else config.rootpath


def snapshot_folder(config: "pytest.Config") -> Path:
    root = project_root(config)
    folder = Path(os.path.normpath(root / config.getini("golden_snapshots")))
    if root.is_relative_to(folder):
        raise GoldenError(f"{config.inipath}: golden_snapshots must name a folder of its own, not {folder}")
    return folder


def left_out(config: "pytest.Config", folders: list[Path]) -> list[Path]:
    """Those that plain `pytest` does not reach at all, because of testpaths."""
    searched = [Path(os.path.normpath(config.rootpath / each)) for each in config.getini("testpaths")]

    def is_reached(folder: Path) -> bool:
        return any(folder.is_relative_to(each) or each.is_relative_to(folder) for each in searched)

    return [each for each in folders if searched and not is_reached(Path(os.path.normpath(each)))]


def cores() -> int:
    return int(positive("GOLDEN_JOBS", os.environ.get("GOLDEN_JOBS") or len(os.sched_getaffinity(0)))) or 1


def positive(name: str, text: str | float) -> float:
    try:
        if 0 < (number := float(text)) < float("inf"):
            return number
    except ValueError:
        pass
    raise GoldenError(f"{name} must be a positive number, not {text!r}")
