"""The releases of a package, from its index or from local wheels and folders."""

import json
import os
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.tags import sys_tags
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from harness.errors import GoldenError

REPOSITORIES = {
    "tilelang": "https://github.com/tile-ai/tilelang",
    "nvidia-cutlass-dsl": "https://github.com/NVIDIA/cutlass",
    "torch": "https://github.com/pytorch/pytorch",
}


@dataclass(frozen=True)
class Release:
    """From the index it has the `day` of its upload, and otherwise the `path` of a wheel or a folder."""

    package: str
    name: str
    day: str | None = None
    path: Path | None = None

    @property
    def version(self) -> Version | None:
        try:
            return Version(self.name)
        except InvalidVersion:
            return None


def index_url() -> str:
    named = (os.environ.get(name) for name in ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL"))
    return next(filter(None, named), "https://pypi.org/simple").rstrip("/")


def from_index(package: str) -> list[Release]:
    request = urllib.request.Request(
        f"{index_url()}/{package}/", headers={"Accept": "application/vnd.pypi.simple.v1+json"}
    )
    try:
        with urllib.request.urlopen(request, timeout=60) as response:
            files = json.load(response)["files"]
    except (OSError, ValueError, KeyError) as error:
        raise GoldenError(f"cannot list the releases of {package}: {error}; offline, give --releases FOLDER") from None
    days: dict[Version, str] = {}
    for file in (each for each in files if each["filename"].endswith(".whl") and not each.get("yanked")):
        version = parse_wheel_filename(file["filename"])[1]
        days[version] = min(days.get(version, "9"), file.get("upload-time", "9")[:10])
    return [Release(package, str(version), None if day == "9" else day) for version, day in sorted(days.items())]


def from_path(package: str, path: Path) -> Release | None:
    """A wheel for this Python, a folder that `pip install --target` made, or a built source checkout."""
    if path.suffix == ".whl":
        name, version, _, tags = parse_wheel_filename(path.name)
        fits = name == canonicalize_name(package) and not tags.isdisjoint(sys_tags())
        return Release(package, str(version), path=path.absolute()) if fits else None
    if installed := next(iter(metadata.distributions(name=package, path=[str(path)])), None):
        return Release(package, installed.version, path=path.absolute())
    return Release(package, path.name, path=path.absolute()) if (path / package.replace("-", "_")).is_dir() else None


def from_folder(package: str, folder: Path) -> list[Release]:
    """In the order of their versions, or of their names if some have none or two share one."""
    found = [release for path in sorted(folder.iterdir()) if (release := from_path(package, path))]
    if len({each.name for each in found}) < len(found):
        return [Release(package, each.path.name, path=each.path) for each in found if each.path]
    return found if any(each.version is None for each in found) else sorted(found, key=lambda each: Version(each.name))


def between(package: str, old: str, new: str, folder: Path | None) -> list[Release]:
    """Both ends included. An end may be the path of a wheel or a folder."""
    ends = [
        from_path(package, Path(each)) if Path(each).exists() and ("/" in each or each.endswith(".whl")) else None
        for each in (old, new)
    ]
    known = from_folder(package, folder) if folder else [] if all(ends) else from_index(package)

    def position(name: str, end: Release | None, *, is_old: bool) -> int:
        if end is not None:
            if end.version is None:
                return 0 if is_old else len(known) - 1
            earlier = sum(each.version is not None and each.version <= end.version for each in known)
            return earlier if is_old else earlier - 1
        for index, each in enumerate(known):
            if each.name == name or (each.version is not None and each.version == Release(package, name).version):
                return index
        raise GoldenError(
            f"{package} has no release {name!r}; the last are {', '.join(each.name for each in known[-12:]) or 'none'}"
        )

    first, last = position(old, ends[0], is_old=True), position(new, ends[1], is_old=False)
    inner = [
        each
        for index, each in enumerate(known[first : last + 1], first)
        if folder or index in (first, last) or not (each.version and each.version.is_prerelease)
    ]
    chosen = list(_named_apart([each for each in dict.fromkeys((ends[0], *inner, ends[1])) if each]))
    if len(chosen) < 2:
        raise GoldenError(f"--old must come before --new, and {old} does not come before {new}")
    return chosen


def _named_apart(releases: list[Release]) -> Iterator[Release]:
    names = [each.name for each in releases]
    for each in releases:
        yield (
            Release(each.package, str(each.path), path=each.path) if each.path and names.count(each.name) > 1 else each
        )


def compare_link(old: Release, new: Release) -> str | None:
    if old.version is None or new.version is None or old.version.local or new.version.local:
        return None
    return f"{REPOSITORIES[old.package]}/compare/v{old.name}...v{new.name}"
