"""TileLang to C++ for the host, and many kernels to one shared library."""

import functools
import inspect
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import msgspec
from packaging.version import Version

from harness.backends import units
from harness.backends.base import Compiled, Launcher, Lowered, Request, Source, Toolchain
from harness.backends.refusals import compiling, tool_failure
from harness.backends.tilelang_shared.backend import Kernel, TileLangBackend, host_compiler
from harness.blobs import Blobs
from harness.errors import NoPlanError, RefusedError, UncheckedError
from harness.records import Code, Plan, digest
from harness.targets import HOST, Target


class TileLangC(TileLangBackend):
    name = "tilelang-c"
    execution_backend = "cython"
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
        self, kernel: Kernel, artifact: Any, plan: Plan, names: tuple[str, ...], target: Target, blobs: Blobs
    ) -> Lowered:
        if kernel.pass_configs.get("tl.cpu_parallel") or any(
            "float" in each for each in plan.scalar_dtypes - {"float32", "float64"}
        ):
            raise NoPlanError("it needs OpenMP, or takes a narrow float by value")
        options = msgspec.json.encode([word for flag in kernel.flags for word in flag.split()]).decode()
        return Lowered(plan, units.split(artifact.kernel_source, r'^#ifdef __cplusplus\nextern "C"\n', names, options))

    def launcher(self, request: Request) -> Launcher:
        try:
            return super().launcher(request)
        except RefusedError as refusal:
            # A limit of the Cython wrapper, which says nothing of the compiler's code.
            if str(refusal) == "Unsupported dtype uint32":
                raise UncheckedError("TileLang's own launcher takes no uint32") from None
            raise

    def compile(self, sources: dict[str, Source], target: Target, blobs: Blobs) -> dict[str, Compiled]:
        from tilelang.env import TILELANG_TEMPLATE_PATH

        flags = msgspec.json.decode(next(iter(sources.values())).options)
        with tempfile.TemporaryDirectory() as scratch:
            unit, library, makefile = (Path(scratch, name) for name in ("unit.cpp", "unit.so", "includes"))
            unit.write_text(units.join(sources))
            # With -z defs, a call of an unknown function fails here and not when its neighbours are loaded.
            command = [
                self._compiler,
                "-std=c++17",
                "-fPIC",
                "-shared",
                "-w",
                "-Wl,-z,defs",
                "-MD",
                "-MF",
                str(makefile),
                str(unit),
            ]
            done = subprocess.run(
                [*command, f"-I{TILELANG_TEMPLATE_PATH}", *flags, "-o", library],
                capture_output=True,
                text=True,
                check=False,
            )
            if done.returncode:
                with compiling():
                    raise tool_failure(done.stderr)
            binary, includes = blobs.put(library.read_bytes()), units.record_includes(makefile, blobs)
        # Host code is always run, so its digest may be that of what went in, which no batch can move.
        headers = sorted(msgspec.json.decode(blobs.get(includes)).values())
        return {
            key: Compiled(
                Code(digest(source, headers, self._host.versions), tuple(units.entries_of(key, source)), binary),
                includes,
            )
            for key, source in sources.items()
        }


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
