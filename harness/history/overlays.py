"""Environments for releases: cached folders that go in front of this one, which is never changed."""

import datetime
import re
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from harness.backends.base import locate
from harness.core import digest
from harness.core.cache import cache_folder
from harness.core.errors import GoldenError
from harness.core.files import file_digest, locked
from harness.history.index import list_wheels
from harness.history.index_settings import IndexSettings, index_settings, uv_environment, without_secrets
from harness.history.releases import Release, from_folder, warn

_CUTE = "nvidia-cutlass-dsl"
_CUDA_13 = "nvidia-cutlass-dsl-libs-cu13"
_FIRST_WITH_CUDA_13 = Version("4.4.0.dev1")


def search_path(release: Release, *, with_cute: bool) -> list[Path]:
    """What goes in front of sys.path. Raises GoldenError if the release cannot be installed."""
    folders = [_overlay(release)]
    if with_cute and release.package == "tilelang" and (companion := _cute_for(release, folders[0])):
        folders.append(_overlay(companion))
    # CuTe DSL puts its package in a subfolder, which a .pth file names in a real installation.
    return [path for folder in folders for path in (folder, *folder.glob("nvidia_cutlass_dsl/*_packages"))]


def _cute_for(release: Release, overlay: Path) -> Release | None:
    """TileLang's metadata does not say which CuTe DSL it accepts."""
    if release.version is None or (overlay / "nvidia_cutlass_dsl").exists():
        return None
    is_early = Version(release.version.base_version) < Version("0.1.14")
    # The early ones were written for 4.3, which has no build for this Python.
    accepted, pick = (SpecifierSet("==4.4.2"), "4.4.2") if is_early else (SpecifierSet(">=4.7"), "4.9.1")
    if (base := locate(_CUTE)) and accepted.contains(base[0], prereleases=True):
        return None
    beside = from_folder(_CUTE, release.path.parent) if release.path else []
    fitting = {each.version: each for each in beside if each.version and each.version in accepted}
    return fitting[max(fitting)] if fitting else Release(_CUTE, pick)


def _overlay(release: Release) -> Path:
    if release.path and release.path.is_dir():
        return release.path
    if release.path:
        identity: object = file_digest(release.path)
    else:
        identity = [without_secrets(each.url) for each in index_settings(release.package).indexes], release.day
    with_cuda_13 = _needs_cuda_13(release)
    name = re.sub(r"[^\w.+-]", "_", f"{release.package}-{release.name}")[:80]
    home = cache_folder() / "overlays" / f"{name}-{digest(identity, with_cuda_13, sysconfig.get_config_var('SOABI'))}"
    with locked(home):
        if not (home / "site").exists():
            shutil.rmtree(home / "partial", ignore_errors=True)
            _install(release, home, with_cuda_13=with_cuda_13)
            (home / "partial").rename(home / "site")
    return home / "site"


def _needs_cuda_13(release: Release) -> bool:
    """CuTe DSL looks for its libraries only beside itself, and would fall back on those of CUDA 12."""
    if release.package != _CUTE or release.version is None or release.version < _FIRST_WITH_CUDA_13:
        return False
    if not any(metadata.distributions(name=_CUDA_13)):
        return False
    if release.path and release.version not in [each.version for each in from_folder(_CUDA_13, release.path.parent)]:
        warn(f"{release.path.name} gets no CUDA 13 libraries, unlike this environment: put {_CUDA_13} beside it")
        return False
    return True


def _shared_packages(release: Release) -> list[str]:
    """torch is large, and the harness must keep the libraries that it runs on."""
    own = [Requirement(each) for each in metadata.requires("kernel-golden") or ()]
    return sorted({"torch", *(each.name for each in own if each.marker is None)} - {release.package})


def _install(release: Release, home: Path, *, with_cuda_13: bool) -> None:
    overrides = [f"{name}; sys_platform == 'never'\n" for name in _shared_packages(release)]
    (home / "overrides.txt").write_text("".join(overrides))
    project = f"{release.package}[cu13]" if with_cuda_13 else release.package
    if release.path:
        requirement, settings = f"{project} @ {release.path.as_uri()}", IndexSettings([], "first-index")
        # What lies beside a local wheel is used, and the base environment supplies the rest.
        options = ["--no-index", f"--find-links={release.path.parent.as_uri()}"]
        done = _uv_install(requirement, options, home, settings)
        if done.returncode:
            done = _uv_install(requirement, [*options, "--no-deps"], home, settings)
    else:
        settings = index_settings(release.package)
        listing = list_wheels(release.package, settings)
        if release.version is None or release.version not in listing.wheels:
            raise GoldenError(f"no index has a wheel of {release.package} {release.name} for this Python and platform")
        wheel, options = listing.wheels[release.version], []
        settings = replace(settings, indexes=[each for each in settings.indexes if each not in listing.skipped])
        done = _install_as_of(wheel.day, f"{project} @ {wheel.url}", home, settings)
    if done.returncode == 0 and any(metadata.distributions(name=_CUDA_13, path=[str(home / "partial")])):
        # Some releases have the same files in their CUDA 12 and 13 wheels, which uv unpacks in no fixed order.
        done = _uv_install(f"{_CUDA_13}=={release.version}", [*options, "--no-deps", "--reinstall"], home, settings)
    if done.returncode:
        raise GoldenError(f"it does not install: {_complaint(done)[:300]}")


def _complaint(done: subprocess.CompletedProcess[str]) -> str:
    """uv's error, without the warnings before it."""
    return " ".join(without_secrets(re.split(r"(?m)^error: ", done.stderr, maxsplit=1)[-1]).split())


def _install_as_of(
    day: str | None, requirement: str, home: Path, settings: IndexSettings
) -> subprocess.CompletedProcess[str]:
    """With today's dependencies, old releases die at import."""
    if day is None:
        return _uv_install(requirement, [], home, settings)
    cutoff = f"--exclude-newer={datetime.date.fromisoformat(day) + datetime.timedelta(days=1)}T00:00:00Z"
    exempt: set[str] = set()
    while True:
        exemptions = [f"--exclude-newer-package={name}=false" for name in sorted(exempt)]
        done = _uv_install(requirement, [cutoff, *exemptions], home, settings)
        # The cutoff also excludes every file with no upload time, and only resolving shows whether one is needed.
        undated = map(canonicalize_name, re.findall(r"([\w.-]+?)-\d\S* is missing an upload date", done.stderr))
        needed = {name for name in undated if name in _complaint(done)}
        if done.returncode == 0 or needed <= exempt:
            return done
        exempt |= needed


def _uv_install(
    requirement: str, options: list[str], home: Path, settings: IndexSettings
) -> subprocess.CompletedProcess[str]:
    import uv

    command = [
        uv.find_uv_bin(),
        "pip",
        "install",
        "--color=never",
        # Away from the user's project, whose pins are for the present.
        "--project=/",
        f"--python={sys.executable}",
        f"--target={home / 'partial'}",
        f"--override={(home / 'overrides.txt').as_uri()}",
        # A wheel's URL may be signed, so it stays off the command line and out of direct_url.json.
        "--requirements=-",
        "--no-installer-metadata",
        *options,
    ]
    return subprocess.run(command, input=requirement, env=uv_environment(settings), capture_output=True, text=True)
