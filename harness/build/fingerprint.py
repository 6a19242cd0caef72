"""Digests of a toolchain's content. Hashing is skipped only while every file's inode and change time stand still."""

import os
import re
import uuid
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from harness.core import digest
from harness.core.cache import cache_folder
from harness.core.files import STARTED, file_digest, write_atomically

_SETTINGS = re.compile(
    r"TRITON_|TILELANG_|TL_|TVM_|CUTE_|CUTLASS_|CUDA_(HOME|PATH|TOOLKIT|INC)|NVCC_|PTXAS_|CUDAFE_|CICC_"
    r"|NVVM|GCC_|COMPILER_PATH|DISABLE_PTXAS_OPT"
    r"|(CXX|CC|CPATH|C_INCLUDE_PATH|CPLUS_INCLUDE_PATH|LIBRARY_PATH|(SYSTEM_)?INCLUDES|SOURCE_DATE_EPOCH)$"
)
PLACES_FOR_OUTPUT = re.compile(r"_(CACHE|DUMP|TMP)_DIR$|^TMPDIR$")
# They differ from run to run, so no key holds them.
VOLATILE = frozenset(
    {"OLDPWD", "SHLVL", "COLUMNS", "LINES", "PYTEST_CURRENT_TEST", "PYTEST_XDIST_WORKER", "PYTEST_XDIST_TESTRUNUID"}
)
# How the harness lowers and plans is part of the toolchain, too.
_OWN_PARTS = [Path(__file__).parents[1] / name for name in ("backends", "build", "core", "numerics/formats.py")]


def fingerprint(paths: Iterable[Path], versions: dict[str, str]) -> str:
    resolved = {path.resolve() for path in [*paths, *_OWN_PARTS] if path.exists()}
    roots = [path for path in resolved if resolved.isdisjoint(path.parents)]
    return digest(sorted(map(_tree_digest, roots)), versions)


def compiler_settings() -> dict[str, str]:
    """The environment variables that a released compiler may read."""
    return {key: os.environ[key] for key in os.environ if _SETTINGS.match(key) and not PLACES_FOR_OUTPUT.search(key)}


def steady_environment() -> list[tuple[str, str]]:
    """A shell sets `_` to the command."""
    return sorted(pair for pair in os.environ.items() if pair[0] not in VOLATILE and pair[0] != "_")


@cache
def stamp(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return None
    return status.st_ctime_ns, status.st_ino, status.st_size


def are_untouched(folders: Iterable[Path]) -> bool:
    """Since the run began. A fingerprint looks only once."""
    return all(os.stat(name).st_ctime_ns < STARTED for each in folders for name in _walk(str(each)))  # noqa: PTH116


@cache
def _tree_digest(root: Path) -> str:
    files = sorted(_walk(str(root))) if root.is_dir() else [str(root)]
    stamps = [(name, each.st_size, each.st_ino, each.st_ctime_ns) for name in files for each in [os.stat(name)]]  # noqa: PTH116
    if any(changed > STARTED for *_, changed in stamps):
        # What was imported may be older than what is on disk now, so nothing that it builds may be found again.
        return uuid.uuid4().hex
    memo = cache_folder() / "trees" / digest(stamps)
    try:
        return memo.read_text()
    except FileNotFoundError:
        content = digest([(name.removeprefix(str(root)), file_digest(name)) for name in files])
        write_atomically(memo, content.encode())
        return content


def _walk(folder: str) -> Iterator[str]:
    for entry in os.scandir(folder):
        if entry.is_file():
            yield entry.path
        elif entry.is_dir() and entry.name not in ("__pycache__", ".git"):
            yield from _walk(entry.path)
