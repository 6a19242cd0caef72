"""Joins generated C++ kernels into one translation unit, and notes the files that the compiler read."""

import re
import shlex
from pathlib import Path

import msgspec

from harness.backends.base import Source
from harness.blobs import Blobs
from harness.build.fingerprint import file_digest

_EXTERN_SHARED = re.compile(r"extern\s+__shared__[^;]*?(\w+)\s*\[\]")
_LINKS = re.compile(r'[" ](?:-[lL]|@|--options-file|-optf)(?!ineinfo)|\.(?:o|a|so|c|cc|cpp|cu)[" ]')
_LEAKING_DIRECTIVE = re.compile(r"^\s*#\s*(?:include|define|undef)\b", re.M)


def split(text: str, first_kernel: str, entries: tuple[str, ...], options: str) -> Source:
    """Cut generated code where the pattern `first_kernel` starts."""
    found = re.search(first_kernel, text, re.M)
    preamble, body = (text[: found.start()], text[found.start() :]) if found else ("", text)
    # With dynamic shared memory in a module, ptxas pads the static shared memory of every kernel in it.
    preamble += "// dynamic shared memory\n" if _EXTERN_SHARED.search(body) else ""
    return Source(
        preamble,
        body,
        entries,
        options,
        alone=not found or bool(_LEAKING_DIRECTIVE.search(body)),
        cacheable=not _LINKS.search(options),
    )


def entries_of(key: str, source: Source) -> list[str]:
    return [f"k{key}_{index}" for index in range(len(source.entries))]


def join(sources: dict[str, Source]) -> str:
    parts = [next(iter(sources.values())).preamble]
    for key, source in sources.items():
        renamed = dict(zip(source.entries, entries_of(key, source), strict=True))
        # `extern` names collide even across namespaces.
        renamed |= {name: f"{name}_{key}" for name in _EXTERN_SHARED.findall(source.body) if len(sources) > 1}
        parts += [f'#line 1 "{key}"', _with_names(source.body, renamed)]
    return "\n".join(parts) + "\n"


def _with_names(text: str, renamed: dict[str, str]) -> str:
    """Not by macros, which would also reach into the expansions of others, such as `__shared__`."""
    names = "|".join(map(re.escape, renamed))
    return re.sub(rf'"(?:\\.|[^"\\\n])*"|(?<![\w.:])({names})\b', lambda found: renamed.get(found[1], found[0]), text)


def record_includes(makefile: Path, blobs: Blobs) -> str:
    """From the output of `-MD`. It holds users' own headers and the system's, which no toolchain folder does."""
    listed = shlex.split(makefile.read_text().replace("\\\n", " ").replace("'", r"\'").partition(": ")[2])
    headers = [path for name in listed[1:] if (path := Path(name).absolute()).is_file()]
    return blobs.put(msgspec.json.encode({str(path): file_digest(path) for path in headers}, order="deterministic"))
