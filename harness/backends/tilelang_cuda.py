"""TileLang to CUDA C++, and many kernels to one call of nvcc."""

import os
import re
import shlex
import subprocess
import tempfile
import uuid
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from harness.backends import compile_calls, headers, units
from harness.backends.base import Compiled, Lowered, Source, Toolchain
from harness.backends.refusals import compiling, tool_failure
from harness.backends.tilelang_shared import backend
from harness.backends.tilelang_shared.backend import BoundFunction, Lowering, TileLangBackend
from harness.backends.tilelang_shared.host_plan import HostCode
from harness.core import Blobs, Target, digest
from harness.core.errors import NoPlanError, UncheckedError
from harness.core.ptx_text import PtxText

_DEVICE_FLAGS = "tl.device_compile_flags"


class TileLangCuda(TileLangBackend):
    name = "tilelang-cuda"
    execution_backends = ("tvm_ffi", "nvrtc", "cython")

    def target_config(self, target: Target) -> dict[str, Any]:
        return {"kind": "cuda", "arch": target.compiled_arch}

    def start(self, target: Target) -> Toolchain:
        tilelang = super().start(target)
        from tilelang.env import CUDA_HOME, CUTLASS_INCLUDE_DIR, TILELANG_TEMPLATE_PATH

        nvcc = Path(CUDA_HOME or "", "bin", "nvcc")
        if not nvcc.is_file():
            raise UncheckedError("no nvcc: install the CUDA toolkit, or kernel-golden's extra `nvcc`")
        banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=True).stdout
        self._host, host = backend.host_compiler()
        self._include_folders = [*filter(None, [TILELANG_TEMPLATE_PATH, CUTLASS_INCLUDE_DIR]), f"{CUDA_HOME}/include"]
        tools = [nvcc, *map(nvcc.resolve().with_name, ["ptxas", "cudafe++"]), nvcc.resolve().parents[1] / "nvvm"]
        self._ptxas = str(nvcc.resolve().with_name("ptxas"))
        self._version = re.findall(r"\bV([\d.]+)", banner)[0]
        versions = tilelang.versions | {"nvcc": self._version}
        self._tools = [*host.paths, *tools]
        return Toolchain(versions, [*tilelang.paths, *self._tools])

    def finish(
        self, kernel: BoundFunction, lowering: Lowering, host: HostCode, target: Target, blobs: Blobs
    ) -> Lowered:
        if lowering.configs.get("tl.cuda_compiler", "nvcc") != "nvcc":
            raise NoPlanError("it asks for another compiler than nvcc")
        options = msgspec.json.encode(lowering.configs, order="deterministic").decode()
        source = units.split(lowering.artifact.kernel_source, r'^extern "C" __global__', host.kernels, options)
        return Lowered(host.plan, source)

    def _call_nvcc(self, text: str, configs: dict[str, Any], target: Target) -> Any:
        """TileLang's own callback, so that the flags are those of whichever release is imported."""
        from tilelang import tvm

        with self.tvm_target(target) as tvm_target:
            return tvm.get_global_func("tilelang_callback_cuda_compile")(text, tvm_target, configs)

    def _command(self, text: str, options: str, target: Target) -> tuple[str, ...] | None:
        """What TileLang would run for it. With a mark of its own, no cache of TileLang's has seen the text or will."""
        marked, configs = f"// {uuid.uuid4()}\n{text}", msgspec.json.decode(options)
        command = compile_calls.command_of(lambda: self._call_nvcc(marked, configs, target), ".cu")
        return None if command is None else tuple(each.replace(marked, "") for each in command)

    def compiler(self, options: str, target: Target) -> Toolchain | None:
        # A process's first call also runs import hooks, so the second counts.
        self._command("", options, target)
        with compile_calls.noting_scripts() as scripts:
            command = self._command("", options, target)
        if command is None:
            return None
        # Its wrappers of compilers may keep tables and texts there, which only some sources reach.
        wrappers = self._folders[0] / "contrib"
        paths = [*map(Path, [command[0], *scripts]), wrappers, *self._tools]
        return Toolchain({"command": shlex.join(command)}, paths)

    def compile(self, sources: dict[str, Source], target: Target, blobs: Blobs) -> dict[str, Compiled]:
        from harness.backends.cubin import Module

        text, mixed = units.join(sources), {each.options for each in sources.values()}
        # A flag may depend on the source too, which `compiler` cannot see.
        if len(mixed) > 1 and len({self._command(text, each, target) for each in mixed}) > 1:
            return {}
        configs = msgspec.json.decode(options := next(iter(sources.values())).options)
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            keep = shlex.join(["--keep", f"--keep-dir={folder}", "-MD", f"-MF={folder / 'includes'}"])
            configs[_DEVICE_FLAGS] = [*backend.listed(configs.get(_DEVICE_FLAGS)), keep]
            with compiling(), compile_calls.noting_scripts() as scripts:
                try:
                    cubin = self._call_nvcc(text, configs, target)
                except RuntimeError as error:
                    said = str(error).rpartition("Compilation error:")[2].partition("\nCommand: ")[0]
                    raise tool_failure(said) from None
            module = Module(bytes(cubin), next(folder.glob("*.ptx")).read_text(), blobs, units.files_of(sources))
            searched = [*_flags(options), *self._include_folders]
            includes = headers.record(folder / "includes", text, searched, self._host, blobs, scripts)
        read = headers.of_no_system(includes, self._host, blobs)
        given = {each: digest(self._version, _flags(each), read) for each in mixed}
        entries = {key: units.entries_of(key, source) for key, source in sources.items()}
        return {
            key: Compiled(
                replace(module.code(names), source=digest(sources[key], given[sources[key].options])), includes
            )
            for key, names in entries.items()
            if len(sources) == 1
            or not any(module.ptx.reaches_module(each) or module.ptx.is_padded_by_others(each) for each in names)
        }

    def taken_apart(
        self, compiled: dict[str, Compiled], sources: dict[str, Source], target: Target, blobs: Blobs
    ) -> dict[str, Compiled | None]:
        """Each source of one batch as a module of its own, under its own names. None where that gives other code."""
        from harness.backends.cubin import Module

        if not compiled:
            return {}
        batch, found = (
            PtxText(blobs.get(str(next(iter(compiled.values())).code.ptx)).decode()),
            dict[str, Compiled | None](),
        )
        for key, each in compiled.items():
            source, configs = sources[key], msgspec.json.decode(sources[key].options)
            ptx = batch.noted if len(sources) == 1 else batch.module_of(each.code.entries)
            for name, own in sorted(zip(each.code.entries, source.entries, strict=True), reverse=True):
                ptx = ptx.replace(name, own)
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "kernel.ptx").write_text(ptx)
                command = [self._ptxas, f"-arch={target.compiled_arch}", *_ptxas_options(configs), "kernel.ptx"]
                is_made = subprocess.run(command, cwd=folder, capture_output=True, check=False).returncode == 0
                code = Module(Path(folder, "elf.o").read_bytes(), ptx, blobs).code(source.entries) if is_made else None
            is_same = code is not None and code.digest == each.code.digest
            found[key] = Compiled(replace(code, source=each.code.source), each.includes) if code and is_same else None
        return found


def _flags(options: str) -> list[str]:
    """The user's own."""
    added = [os.environ.get(f"NVCC_{end}_FLAGS", "") for end in ("PREPEND", "APPEND")]
    return shlex.split(" ".join([*backend.listed(msgspec.json.decode(options).get(_DEVICE_FLAGS)), *added]))


def _ptxas_options(configs: dict[str, Any]) -> list[str]:
    """Those that nvcc is known to hand on."""
    flags = " ".join(backend.listed(configs.get(_DEVICE_FLAGS)))
    options = [
        each for found in re.findall(r"(?:--ptxas-options|-Xptxas)[= ](\S+)", flags) for each in found.split(",")
    ]
    options += [f"--{name}={value}" for name, value in re.findall(r"-(fmad|maxrregcount)[= ](\w+)", flags)]
    if (level := configs.get("tl.ptxas_register_usage_level")) is not None:
        options.append(f"--register-usage-level={level}")
    return ["--generate-line-info", *options]
