"""Environments for releases: cached folders that go in front of this one, which is never changed."""

import datetime
import re
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from harness.backends.base import locate
from harness.build.fingerprint import file_digest
from harness.errors import GoldenError
from harness.files import locked
from harness.history.releases import Release, from_folder, index_url
from harness.records import digest
from harness.settings import cache_folder

_CUTE = "nvidia-cutlass-dsl"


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
    accepted, pick = (SpecifierSet("==4.3.1"), "4.3.1") if is_early else (SpecifierSet(">=4.7"), "4.9.1")
    if (base := locate(_CUTE)) and accepted.contains(base[0], prereleases=True):
        return None
    beside = from_folder(_CUTE, release.path.parent) if release.path else []
    return next((each for each in reversed(beside) if each.version and each.version in accepted), Release(_CUTE, pick))


def _overlay(release: Release) -> Path:
    if release.path and release.path.is_dir():
        return release.path
    identity = file_digest(release.path) if release.path else (index_url(), release.day)
    name = re.sub(r"[^\w.+-]", "_", f"{release.package}-{release.name}")[:80]
    home = cache_folder() / "overlays" / f"{name}-{digest(identity, sysconfig.get_config_var('SOABI'))}"
    with locked(home):
        if not (home / "site").exists():
            shutil.rmtree(home / "partial", ignore_errors=True)
            _install(release, home)
            (home / "partial").rename(home / "site")
    return home / "site"


def _shared_packages(release: Release) -> list[str]:
    """torch is large, and the harness must keep the libraries that it runs on."""
    own = [Requirement(each) for each in metadata.requires("kernel-golden") or ()]
    return sorted({"torch", *(each.name for each in own if each.marker is None)} - {release.package})


def _install(release: Release, home: Path) -> None:
    import uv

    overrides = home / "overrides.txt"
    overrides.write_text("".join(f"{name}; sys_platform == 'never'\n" for name in _shared_packages(release)))
    command = [
        uv.find_uv_bin(),
        "pip",
        "install",
        "--quiet",
        "--python",
        sys.executable,
        "--target",
        "partial",
        "--override",
        overrides.name,
    ]
    if release.path:
        # What lies beside a local wheel is used, and the base environment supplies the rest.
        attempts = [
            ["--no-index", "--find-links", str(release.path.parent), str(release.path)],
            ["--no-deps", str(release.path)],
        ]
    else:
        # With today's dependencies, old releases die at import.
        next_day = release.day and datetime.date.fromisoformat(release.day) + datetime.timedelta(days=1)
        as_of = [f"--exclude-newer={next_day}T00:00:00Z"] if next_day else []
        attempts = [
            [
                f"--default-index={index_url()}",
                f"--only-binary={release.package}",
                *as_of,
                f"{release.package}=={release.name}",
            ]
        ]
    for arguments in attempts:
        done = subprocess.run([*command, *arguments], cwd=home, capture_output=True, text=True, check=False)
        if done.returncode == 0:
            return
    raise GoldenError(f"it does not install: {' '.join(done.stderr.split())[:300]}")
