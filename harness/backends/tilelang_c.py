"""TileLang to C++ for the host, and many kernels to one shared library."""

import functools
import inspect
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace
from packaging.version import Version

from harness.backends import headers, units
from harness.backends.base import Compiled, Launcher, Lowered, Request, Source, Toolchain
from harness.backends.refusals import compiling, tool_failure
from harness.backends.tilelang_shared.backend import BoundFunction, Lowering, TileLangBackend, host_compiler
from harness.backends.tilelang_shared.host_plan import HostCode
from harness.core import Blobs, Target, digest
from harness.core.errors import NoPlanError, RefusedError, UncheckedError
from harness.core.records import Code
from harness.core.targets import HOST

# Any other may bring in a file, such as a library, that no list of headers has.
_PLAIN_FLAGS = re.compile(
    r"((-[DUI] ?\S+|-(include|isystem|iquote) ?\S+|-[Ogm]\S*|-std=\S+|-W[^\s,]+|-w|-pedantic|-pthread"
    r"|-f(?!plugin|profile|auto-profile|branch-prob|use-ld)[\w+-]+(=[\w,-]+)?) )*"
)


class TileLangC(TileLangBackend):
    name = "tilelang-c"
    execution_backends = ("cython", "tvm_ffi")
    scalar_dtypes = (*TileLangBackend.scalar_dtypes, "bool", "int8", "int16", "uint8", "uint16", "uint64")
    on_cpu = True
    on_gpu = False

    def target_config(self, target: Target) -> dict[str, Any]:
        return {"kind": "c"}

    def start(self, target: Target) -> Toolchain:
        if target.arch != HOST:
            raise UncheckedError(f"this machine is {HOST}, and C is not cross-compiled")
        tilelang = super().start(target)
        if Version(tilelang.versions["tilelang"]) < Version("0.1.12"):
            _mark_cpu_kernels()
        self._compiler, self._host = host_compiler()
        return Toolchain(tilelang.versions | self._host.versions, [*tilelang.paths, *self._host.paths])

    def finish(
        self, kernel: BoundFunction, lowering: Lowering, host: HostCode, target: Target, blobs: Blobs
    ) -> Lowered:
        if lowering.configs.get("tl.cpu_parallel"):
            raise NoPlanError("it needs OpenMP")
        text = lowering.artifact.kernel_source
        # TileLang's wrapper leaves the host code out. It calls the kernel once, and finds its arguments by name.
        declared = re.search(rf"\b{host.kernels[0]}\(([^)]*)\);", text) if host.kernels else None
        names = declared and re.findall(r"(\w+)(?:,|$)", declared[1])
        if not host.is_straight or host.passed != [names] or not _wrapper_names(kernel).issuperset(names or ()):
            raise NoPlanError("its host code does more than pass the arguments on")
        words = [word for flag in kernel.flags for word in flag.split()]
        options = msgspec.json.encode(words).decode()
        source = units.split(text, r'^#ifdef __cplusplus\nextern "C"\n', host.kernels, options)
        reads_headers_only = bool(_PLAIN_FLAGS.fullmatch("".join(f"{each} " for each in words)))
        return Lowered(host.plan, replace(source, cacheable=source.cacheable and reads_headers_only))

    def launcher(self, request: Request) -> Launcher:
        with _within_the_wrappers_types():
            made = super().launcher(request)
        return Launcher(made.buffers, _within_the_wrappers_types()(made.launch))

    def compiler(self, options: str, target: Target) -> Toolchain:
        from tilelang.env import TILELANG_TEMPLATE_PATH

        given = {"templates": str(TILELANG_TEMPLATE_PATH), "flags": options}
        return Toolchain(self._host.versions | given, self._host.paths)

    def compile(self, sources: dict[str, Source], target: Target, blobs: Blobs) -> dict[str, Compiled]:
        from tilelang.env import TILELANG_TEMPLATE_PATH

        flags = msgspec.json.decode(next(iter(sources.values())).options)
        with tempfile.TemporaryDirectory() as scratch:
            unit, library, makefile = (Path(scratch, name) for name in ("unit.cpp", "unit.so", "includes"))
            unit.write_text(text := units.join(sources))
            # With -z defs, a call of an unknown function fails here and not when its neighbours are loaded.
            command = [self._compiler, "-std=c++17", "-fPIC", "-shared", "-Wl,-z,defs", "-MD", "-MF", str(makefile)]
            command += [str(unit), f"-I{TILELANG_TEMPLATE_PATH}", *flags, "-o", str(library)]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            if done.returncode:
                with compiling():
                    raise tool_failure(done.stderr)
            binary = blobs.put(library.read_bytes())
            includes = headers.record(makefile, text, [TILELANG_TEMPLATE_PATH, *flags], self._compiler, blobs)
        # Host code is always run, so its digest may be that of what went in, which no batch can move.
        read = sorted(headers.load(includes, blobs).read.values())
        codes = {
            key: Code(digest(source, read, self._host.versions), tuple(units.entries_of(key, source)), binary)
            for key, source in sources.items()
        }
        return {key: Compiled(code, includes) for key, code in codes.items()}


@contextmanager
def _within_the_wrappers_types() -> Iterator[None]:
    """The Cython wrapper lacks uint32, and narrower unsigned scalars. That says nothing of the compiler's code."""
    try:
        yield
    except RefusedError as refusal:
        if lacking := re.fullmatch(r"Unsupported (?:dtype |tensor dtype: torch\.)(uint\d+)", str(refusal)):
            raise UncheckedError(f"TileLang's own launcher cannot pass this {lacking[1]}") from None
        raise


def _wrapper_names(kernel: BoundFunction) -> set[str]:
    """Parameters and symbolic extents, and no strides."""
    declared = [kernel.function.buffer_map.get(each, each) for each in kernel.function.params]
    extents = [extent for each in declared for extent in getattr(each, "shape", ())]
    return {each.name for each in (*declared, *extents) if hasattr(each, "name")}


@functools.cache
def _mark_cpu_kernels() -> None:
    """Before 0.1.12 a kernel had to say that it is for the CPU, which a case that serves every target does not."""
    import tilelang.language as language
    from tilelang import tvm

    original = language.Kernel

    def kernel(*blocks: Any, **options: Any) -> Any:
        current = tvm.target.Target.current(allow_none=True)
        if current is not None and current.kind.name == "c":
            options = options | {"is_cpu": True, "threads": None}
        return original(*blocks, **options)

    if "is_cpu" in inspect.signature(original).parameters:
        language.Kernel = kernel
