"""TileLang to CUDA C++, and many kernels to one call of nvcc."""

import re
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import msgspec

from harness.backends import units
from harness.backends.base import Compiled, Lowered, Request, Source, Toolchain, Traced
from harness.backends.refusals import compiling, tool_failure
from harness.backends.tilelang_shared.backend import DEVICE_FLAGS, Kernel, TileLangBackend, host_compiler
from harness.blobs import Blobs
from harness.errors import NoPlanError, UncheckedError
from harness.records import Plan
from harness.targets import Target

_PASSED_SCALARS = {"int32", "uint32", "int64", "float32", "float64"}


def _compile_callback() -> Any:
    from tilelang import tvm

    return tvm.get_global_func("tilelang_callback_cuda_compile")


class TileLangCuda(TileLangBackend):
    name = "tilelang-cuda"
    execution_backend = "tvm_ffi"

    def target_config(self, target: Target) -> dict[str, Any]:
        return {"kind": "cuda", "arch": target.compiled_arch}

    def start(self, target: Target) -> Toolchain:
        tilelang = super().start(target)
        from tilelang.env import CUDA_HOME

        nvcc = Path(CUDA_HOME or "", "bin", "nvcc")
        if not nvcc.is_file():
            raise UncheckedError("no nvcc: install the CUDA toolkit, or kernel-golden's extra `nvcc`")
        self._callback = _compile_callback()
        banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=True).stdout
        _, host = host_compiler()
        tools = [nvcc, *map(nvcc.resolve().with_name, ["ptxas", "cudafe++"]), nvcc.resolve().parents[1] / "nvvm"]
        versions = tilelang.versions | {"nvcc": re.findall(r"\bV([\d.]+)", banner)[0]}
        return Toolchain(versions, [*tilelang.paths, *host.paths, *tools])

    def trace(self, request: Request) -> Traced:
        traced = super().trace(request)
        if not _compile_callback().same_as(self._callback):
            raise NoPlanError("it has replaced TileLang's compile callback")
        return traced

    def finish(
        self, kernel: Kernel, artifact: Any, plan: Plan, names: tuple[str, ...], target: Target, blobs: Blobs
    ) -> Lowered:
        if kernel.configs.get("tl.cuda_compiler", "nvcc") != "nvcc":
            raise NoPlanError("it asks for another compiler than nvcc")
        if odd := plan.scalar_dtypes - _PASSED_SCALARS:
            raise NoPlanError(f"TileLang's launcher may refuse a scalar of {min(odd)}")
        options = msgspec.json.encode(kernel.configs, order="deterministic", enc_hook=lambda each: each.value).decode()
        return Lowered(plan, units.split(artifact.kernel_source, r'^extern "C" __global__', names, options))

    def compile(self, sources: dict[str, Source], target: Target, blobs: Blobs) -> dict[str, Compiled]:
        from harness.backends.cubin import Module

        configs = msgspec.json.decode(next(iter(sources.values())).options)
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            keep = shlex.join(["--keep", f"--keep-dir={folder}", "-MD", f"-MF={folder / 'includes'}"])
            configs[DEVICE_FLAGS] = [*configs.get(DEVICE_FLAGS, ()), keep]
            # TileLang's own callback, so that the flags are those of whichever release is imported.
            with compiling(), self.tvm_target(target) as tvm_target:
                try:
                    cubin = _compile_callback()(units.join(sources), tvm_target, configs)
                except RuntimeError as error:
                    raise tool_failure(
                        str(error).rpartition("Compilation error:")[2].partition("\nCommand: ")[0]
                    ) from None
            module = Module(bytes(cubin), next(folder.glob("*.ptx")).read_text(), blobs)
            includes = units.record_includes(folder / "includes", blobs)
        entries = {key: units.entries_of(key, source) for key, source in sources.items()}
        return {
            key: Compiled(module.code(names), includes)
            for key, names in entries.items()
            if len(sources) == 1 or not any(map(module.ptx.reaches_module, names))
        }
