"""Joins generated C++ kernels into one translation unit."""

import graphlib
import re
from collections.abc import Sequence

from msgspec.structs import replace

from harness.backends.base import Source
from harness.backends.source_lines import Generated

_EXTERN_SHARED = re.compile(r"extern\s+__shared__[^;]*?(\w+)\s*\[\]")
_LINKS = re.compile(r'[" ](?:-[lL]|@|--options-file|-optf)(?!ineinfo)|\.(?:o|a|so|c|cc|cpp|cu)[" ]')
_ALIGNMENT_MARK = "// dynamic shared memory, aligned to"
_LEAKING_DIRECTIVE = re.compile(r"^\s*#\s*(?:include|define|undef)\b", re.M)
# TileLang names those that a kernel needs, always in one order.
_TEMPLATES = re.compile(r"(?:#include <(?:tl_templates/cuda/\S+|math_constants\.h)>\n)+")
# Most kernels that use its tables must be compiled alone in the end, and each can take half a minute.
_BRINGS_DATA = "<curand_kernel.h>"


def split(text: str, first_kernel: str, entries: tuple[str, ...], options: str) -> Source:
    """Cut generated code where the pattern `first_kernel` starts."""
    found = re.search(first_kernel, text, re.M)
    preamble, body = (text[: found.start()], text[found.start() :]) if found else ("", text)
    # With dynamic shared memory in a module, ptxas pads the static shared memory of every kernel in it.
    if declarations := [each[0] for each in _EXTERN_SHARED.finditer(body)]:
        alignment = max(map(int, re.findall(r"__align__\((\d+)", "".join(declarations))), default=0)
        preamble += f"{_ALIGNMENT_MARK} {alignment}\n"
    is_alone = not found or bool(_LEAKING_DIRECTIVE.search(body)) or _BRINGS_DATA in preamble
    return Source(preamble, body, entries, options, alone=is_alone, cacheable=not _LINKS.search(options))


def with_common_headers(sources: Sequence[Source]) -> list[Source]:
    """Each includes what any does, so that they share a call. That hides a missing include, so none is cached."""
    order = graphlib.TopologicalSorter[str]()
    for found in filter(None, (_TEMPLATES.search(each.preamble) for each in sources)):
        lines = found[0].splitlines(keepends=True)
        for position, line in enumerate(lines):
            order.add(line, *lines[:position])
    common = "".join(order.static_order())
    return [replace(each, preamble=_TEMPLATES.sub(common, each.preamble, 1), cacheable=False) for each in sources]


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


def files_of(sources: dict[str, Source]) -> dict[str, Generated]:
    """Each body, under the name that `join` gives it."""
    return {
        key: Generated(source.body.split("\n"), source.preamble.partition(_ALIGNMENT_MARK)[0].count("\n"))
        for key, source in sources.items()
    }


def _with_names(text: str, renamed: dict[str, str]) -> str:
    """Not by macros, which would also reach into the expansions of others, such as `__shared__`."""
    names = "|".join(map(re.escape, renamed))
    return re.sub(rf'"(?:\\.|[^"\\\n])*"|(?<![\w.:])({names})\b', lambda found: renamed.get(found[1], found[0]), text)
