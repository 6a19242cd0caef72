"""The releases of a package, from its index or from local wheels and folders."""

import functools
import itertools
import sys
from collections import Counter
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path

from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from harness.core.errors import GoldenError
from harness.history.index import list_wheels, tag_fit
from harness.history.index_settings import index_settings
from harness.history.order import Clues, clues_in, compare, parse_version, version_in_name

REPOSITORIES = {
    "tilelang": "https://github.com/tile-ai/tilelang",
    "nvidia-cutlass-dsl": "https://github.com/NVIDIA/cutlass",
    "triton": "https://github.com/triton-lang/triton",
    "torch": "https://github.com/pytorch/pytorch",
}


@dataclass(frozen=True)
class Release:
    """From the index it has the `day` of its wheel's upload, and otherwise the `path` of a wheel or a folder."""

    package: str
    name: str
    day: str | None = None
    path: Path | None = None
    clues: Clues = field(default=Clues(), compare=False)

    @property
    def version(self) -> Version | None:
        return self.clues.version if self.clues else parse_version(self.name)

    @property
    def is_named_by_version(self) -> bool:
        """A checkout called `main` has a version too, but may be many commits past it."""
        return self.path is None or self.path.suffix == ".whl" or self.clues.in_name is not None


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def from_index(package: str) -> list[Release]:
    settings = index_settings(package)
    listing = list_wheels(package, settings)
    for reason in listing.skipped.values():
        warn(f"{reason}; going on without that index")
    if not listing.wheels:
        raise GoldenError(
            f"there is no wheel of {package} for this Python and platform at {', '.join(map(str, settings.indexes))}"
        )
    days = {version: wheel.day for version, wheel in listing.wheels.items()}
    clues = {version: clues_in(str(version), in_metadata=version, upload_day=day) for version, day in days.items()}
    return [Release(package, str(version), day, clues=clues[version]) for version, day in days.items()]


def from_path(package: str, path: Path) -> Release | None:
    """A wheel for this Python, a folder that `pip install --target` made, or a built source checkout."""
    path = path.absolute()
    if path.suffix == ".whl":
        return _from_wheel(package, path)
    # `pip install --target --upgrade` leaves the old metadata, and then none of it can be believed.
    installed = {each.version for each in metadata.distributions(name=package, path=[str(path)])}
    named = version_in_name(package, path.name)
    if len(installed) == 1 and (version := parse_version(installed.pop())):
        return Release(package, str(version), None, path, clues_in(path.name, in_metadata=version, in_name=named))
    if not (path / package.replace("-", "_")).is_dir():
        return None
    files = [file for name in ("VERSION", "version.txt") if (file := path / name).is_file()]
    stated = parse_version(files[0].read_text(errors="replace")) if files else None
    return Release(package, path.name, None, path, clues_in(path.name, in_name=named, in_file=stated))


def _from_wheel(package: str, path: Path) -> Release | None:
    if canonicalize_name(path.name.partition("-")[0]) != canonicalize_name(package):
        return None
    try:
        _, version, build, tags = parse_wheel_filename(path.name)
    except (InvalidWheelFilename, InvalidVersion) as error:
        raise GoldenError(f"{path} is not named as a wheel is: {error}") from None
    clues = clues_in(f"{version}-{build[0]}" if build else str(version), in_metadata=version)
    return Release(package, str(version), None, path, clues) if tag_fit(tags) else None


def from_folder(package: str, folder: Path) -> list[Release]:
    """In no useful order. A link such as `latest` to another entry is not a second release."""
    aliases = {each for each in folder.iterdir() if each.is_symlink() and each.resolve().parent == folder.resolve()}
    paths = sorted(set(folder.iterdir()) - aliases)
    return [release for path in paths if (release := from_path(package, path))]


def between(package: str, old: str, new: str, folder: Path | None) -> list[Release]:
    """Oldest first, with both ends. An end may be the path of a wheel or a folder."""
    if folder:
        known = from_folder(package, folder)
    elif _is_path(old) and _is_path(new):
        known = []
    else:
        known = from_index(package)
    first, last = (_find(package, each, known, folder) for each in (old, new))
    if first == last or compare(first.clues, last.clues) > 0:
        raise GoldenError(f"--old must come before --new, and {old} does not come before {new}")
    eligible = [each for each in known if folder or not (each.version and each.version.is_prerelease)]
    others = [each for each in eligible if each not in (first, last)]
    inner = _in_order([each for each in others if _lies_between(first, each, last)])
    chosen = _named_apart([first, *inner, last])
    if undated := [each.name for each in chosen if each.path is None and each.day is None]:
        warn(
            f"the index gives no upload time for {package} {', '.join(undated)}: "
            "they get today's dependencies, with which an old release may be untestable"
        )
    return chosen


def _is_path(end: str) -> bool:
    return "/" in end or end.endswith(".whl")


def _find(package: str, end: str, known: list[Release], folder: Path | None) -> Release:
    """By the name of an entry in the folder, by a path, or by a version."""
    is_entry = folder is not None and (folder / end).exists() and not (_is_path(end) and Path(end).exists())
    path = folder / end if folder and is_entry else Path(end)
    if is_entry or _is_path(end):
        if not path.exists():
            raise GoldenError(f"{end} does not exist")
        same = (each for each in known if each.path and each.path.resolve() == path.resolve())
        if release := next(same, None) or from_path(package, path):
            return release
        if _is_path(end):
            raise GoldenError(f"{end} is neither a wheel of {package} for this Python nor a folder that holds it")
    version = parse_version(end)
    exact = [each for each in known if version and each.version == version]
    # 2.9.0 stands for 2.9.0+cpu too.
    matches = exact or [each for each in known if each.version and Version(each.version.public) == version]
    if len(matches) > 1:
        raise GoldenError(f"{end} could be any of {', '.join(map(_label, matches))}: name one of them")
    if not matches:
        latest = sorted(known, key=lambda each: each.version or Version("0"))[-12:]
        raise GoldenError(
            f"{package} has no release {end!r} for this Python and platform{'' if folder else ', or it is yanked'}; "
            f"the last are {', '.join(each.name for each in latest) or 'none'}"
        )
    return matches[0]


def _lies_between(first: Release, release: Release, last: Release) -> bool:
    to_first, to_last = _compare_with_end(release, first), _compare_with_end(release, last)
    if to_first < 0 or to_last > 0:
        return False
    # An end that cannot be compared is taken at its word, provided that something places the release.
    is_placed = bool(to_first or to_last or (release.clues and not first.clues and not last.clues))
    for end, sign in ((first, to_first), (last, to_last)):
        if not sign and (not is_placed or release.clues.overlap(end.clues)):
            raise _unsettled(release, end)
    return True


def _compare_with_end(release: Release, end: Release) -> int:
    """A checkout that is named as an end follows the release whose version it still carries."""
    is_past = release.is_named_by_version and not end.is_named_by_version and release.version == end.version
    return compare(release.clues, end.clues) or (-1 if is_past and end.version else 0)


def _in_order(releases: list[Release]) -> list[Release]:
    key = functools.cmp_to_key(compare)
    ordered = sorted(releases, key=lambda each: key(each.clues))
    for earlier, later in itertools.combinations(ordered, 2):
        if compare(earlier.clues, later.clues) >= 0:
            raise _unsettled(earlier, later)
    return ordered


def _unsettled(first: Release, second: Release) -> GoldenError:
    remedy = "put a version or a date in their names, or take one out of the folder"
    if not first.path:
        remedy = "download the wheels that you mean, and give --releases FOLDER"
    return GoldenError(f"cannot tell the order of {_label(first)} and {_label(second)}: {remedy}")


def _label(release: Release) -> str:
    return release.path.name if release.path else release.name


def _named_apart(releases: list[Release]) -> list[Release]:
    """Local releases that share a version go by their file's name, or failing that by its path."""
    for rename in (_label, lambda release: str(release.path or release.name)):
        counts = Counter(each.name for each in releases)
        releases = [replace(each, name=rename(each)) if counts[each.name] > 1 else each for each in releases]
    return releases


def compare_link(old: Release, new: Release) -> str | None:
    tags = [version_in_name(each.package, each.name) for each in (old, new)]
    if tags[0] == tags[1] or any(tag is None or tag.local for tag in tags):
        return None
    return f"{REPOSITORIES[old.package]}/compare/v{tags[0]}...v{tags[1]}"
