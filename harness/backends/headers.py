"""The headers that a compile read, and the places where a new one would be found first."""

import os
import re
import shlex
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

import msgspec

from harness.core import Blobs, Record
from harness.core.files import STARTED, file_digest

_PATH_OPTION = re.compile(r"^-(?:I|B|isystem|iquote|idirafter|include|imacros)")
_PATH_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH")
_ASKED_FOR = re.compile(rb'__has_include(?:_next)?\s*\(\s*[<"]([^>"]+)')


class Headers(Record, frozen=True):
    """`read` maps paths to digests. Of each of `names` in each of `folders`, only those in `found` exist.

    `scripts` has the digests of the Python that called the compiler.
    """

    read: dict[str, str]
    folders: list[str]
    names: list[str]
    found: list[str]
    scripts: dict[str, str]


def record(
    makefile: Path, source: str, arguments: Sequence[str], compiler: str, blobs: Blobs, scripts: Iterable[str] = ()
) -> str:
    """From the output of `-MD`. Every word among the compiler's `arguments` is taken for a folder that it searches."""
    listed = shlex.split(makefile.read_text().replace("\\\n", " ").replace("'", r"\'").partition(": ")[2])
    paths = [path for name in listed[1:] if (path := Path(name).absolute()).is_file()]
    words = [_PATH_OPTION.sub("", part) for each in arguments for part in (each, *re.split("[,= ]", each))]
    words += [each for name in _PATH_VARIABLES for each in os.environ.get(name, "").split(os.pathsep)]
    folders = {Path(each).absolute() for each in (*words, *_system_folders(compiler), ".") if not each.startswith("-")}
    asked = _ASKED_FOR.findall(source.encode())
    for path in paths:
        text = path.read_bytes()
        asked += _ASKED_FOR.findall(text)
        # A name in quotes is first sought beside the file that has it.
        if re.search(rb'include\s*\(?\s*"', text):
            folders.add(path.parent)
    names = {str(path.relative_to(each)) for path in paths for each in path.parents if each in folders}
    names |= set(map(os.fsdecode, asked))
    where, what = sorted(map(str, folders)), sorted(names)
    ran = filter(Path.is_file, map(Path, scripts))
    headers = Headers(_digests(paths), where, what, sorted(_existing(where, what)), _digests(ran))
    return blobs.put(msgspec.json.encode(headers, order="sorted"))


def _digests(paths: Iterable[Path]) -> dict[str, str]:
    """A file that changed during the run may not be what the compiler saw."""
    return {str(path): file_digest(path) if path.stat().st_ctime_ns < STARTED else "changed" for path in paths}


def load(name: str, blobs: Blobs) -> Headers:
    return msgspec.json.decode(blobs.get(name), type=Headers)


def of_no_system(name: str, compiler: str, blobs: Blobs) -> list[str]:
    """The digests of the headers read, but for the host's and the CUDA toolkit's, which differ between machines."""
    read = load(name, blobs).read
    toolkit = [str(Path(each).parent) for each in read if each.endswith("/cuda_runtime.h")]
    below = tuple(f"{Path(each).resolve()}/" for each in (*_system_folders(compiler), *toolkit))
    return sorted(each for path, each in read.items() if not os.path.realpath(path).startswith(below))


@cache
def are_unchanged(name: str, blobs: Blobs) -> bool:
    headers = load(name, blobs)
    return sorted(_existing(headers.folders, headers.names)) == headers.found and all(
        _digest(path) == content for path, content in (headers.read | headers.scripts).items()
    )


def are_untouched(name: str, blobs: Blobs) -> bool:
    """Since the run began. `are_unchanged` looks only once, and a test may edit a header between two compiles."""
    headers = load(name, blobs)
    try:
        is_old = all(each.st_ctime_ns < STARTED for each in map(os.stat, headers.read))
    except FileNotFoundError:
        return False
    return is_old and sorted(_existing(headers.folders, headers.names)) == headers.found


def _existing(folders: list[str], names: list[str]) -> Iterator[str]:
    """Also precompiled headers, which GCC prefers."""
    tops = [(name.partition("/")[0], name) for each in names for name in (each, f"{each}.gch")]
    for folder in folders:
        if entries := _entries(folder):
            candidates = (f"{folder}/{name}" for top, name in tops if top in entries or top == "..")
            yield from filter(os.path.isfile, candidates)


def _entries(folder: str) -> set[str]:
    try:
        return set(os.listdir(folder))  # noqa: PTH208
    except OSError:
        return set()


@cache
def _system_folders(compiler: str) -> list[str]:
    """With those that do not exist yet."""
    command, plain = [compiler, "-xc++", "-E", "-v", os.devnull], dict.fromkeys(_PATH_VARIABLES, "") | {"LC_ALL": "C"}
    said = subprocess.run(command, capture_output=True, text=True, check=False, env=os.environ | plain).stderr
    return [a or b for a, b in re.findall(r'^ (/\S+)$|nonexistent directory "(.*)"', said, re.M)]


_digest = cache(file_digest)
