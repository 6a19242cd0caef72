"""A compiler that someone is working on may read any variable, and import modules that lie beside it."""

import importlib.util
import os
import re
import sys
import sysconfig
from functools import cache
from pathlib import Path

from harness import backends
from harness.backends.base import locate
from harness.build.fingerprint import PLACES_FOR_OUTPUT, compiler_settings, steady_environment

# To parse all of a compiler's files would take seconds.
_IMPORT = re.compile(
    rb"from (\w+)[\w.]* import |import_module\(['\"](\w+)"
    rb"|import ([\w.]+(?: as \w+)?(?:, *[\w.]+(?: as \w+)?)*) *[\r\n;#]"
)
_BUILT_FROM_SOURCE = re.compile(r'"(dir|vcs)_info"')


@cache
def folders_in_development(backend: str) -> list[Path]:
    found = {package: place[1] for package in backends.get(backend).packages if (place := locate(package))}
    return [folder for package, folder in found.items() if not _is_as_released(package, folder)]


def _is_as_released(package: str, folder: Path) -> bool:
    """An installer writes RECORD last."""
    name = package.replace("-", "_")
    for record in (each for site in folder.parents[:3] for each in site.glob(f"{name}-*.dist-info/RECORD")):
        origin = record.with_name("direct_url.json")
        if not (origin.exists() and _BUILT_FROM_SOURCE.search(origin.read_text())):
            times = (os.stat(each).st_mtime_ns for each in _code_in(folder, ".py", ".so"))  # noqa: PTH116
            return max(times, default=0) <= record.stat().st_mtime_ns
    return False


def settings_of_passes(backend: str) -> object:
    """The environment variables that they may read."""
    if folders_in_development(backend):
        return ascii([pair for pair in steady_environment() if not PLACES_FOR_OUTPUT.search(pair[0])])
    return compiler_settings()


def _code_in(folder: Path | str, *suffixes: str) -> list[str]:
    """Without links to folders, which may go round, and folders that no import can name."""
    found = []
    for parent, inner, names in os.walk(folder):
        inner[:] = filter(str.isidentifier, inner)
        found += [f"{parent}/{each}" for each in names if each.endswith(suffixes)]
    return list(filter(os.path.isfile, found))


def _imported_by(path: str) -> set[str]:
    lists = map(b"".join, _IMPORT.findall(Path(path).read_bytes() + b"\n"))
    return {name.decode() for each in lists for name in re.findall(rb"(?:^|,) *(\w+)", each)}


@cache
def outside_modules(backend: str) -> list[Path]:
    """The files of those that it names in an import, however late that runs, unless they are installed."""
    waiting = [each for folder in folders_in_development(backend) for each in _code_in(folder, ".py")]
    seen, found = {*sys.stdlib_module_names, *backends.DSL_MODULES, "__main__"}, list[str]()
    while waiting:
        for name in _imported_by(waiting.pop()) - seen:
            seen.add(name)
            found += (files := _files_of(name))
            waiting += [each for each in files if each.endswith(".py")]
    return list(map(Path, found))


def _files_of(name: str) -> list[str]:
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:  # It was put into sys.modules by hand.
        return []
    if spec and (folders := spec.submodule_search_locations):
        return [each for folder in folders if not is_installed(folder) for each in _code_in(folder, ".py", ".so")]
    return [spec.origin] if spec and spec.has_location and spec.origin and not is_installed(spec.origin) else []


def is_installed(path: str) -> bool:
    """With Python, or by an installer, which includes `pip install --target`."""
    search_path = tuple(each for each in sys.path if isinstance(each, str))
    return (os.path.realpath(path) + os.sep).startswith(_installed_places(search_path))


@cache
def _installed_places(search_path: tuple[str, ...]) -> tuple[str, ...]:
    places = {sysconfig.get_path("stdlib"), *(each for each in search_path if each.endswith("-packages"))}
    for folder in set(search_path) - places:
        for record in Path(folder).glob("*.dist-info/RECORD"):
            tops = set(re.findall(r"(?m)^\w[^/,]*", record.read_text(errors="replace")))
            places |= {str(Path(folder, each)) for each in tops}
    return tuple(os.path.realpath(each) + os.sep for each in places)
