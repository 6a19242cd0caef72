"""TileLang to CuTe DSL. The device code comes from TileLang's own wrapper, without its C++ launcher."""

import inspect
import itertools
import re
import runpy
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NoReturn
from unittest import mock

from msgspec.structs import replace

from harness.backends.base import Compiled, HandedOn, Lowered, Request, Slot, Toolchain, Traced
from harness.backends.cute import COMPILER_PATCHES, Cute, check_cute_environment, compile_module, loaded_compiler
from harness.backends.patches import watch
from harness.backends.refusals import compiling
from harness.backends.tilelang_shared import cute_library
from harness.backends.tilelang_shared.backend import BoundFunction, Lowering, TileLangBackend
from harness.backends.tilelang_shared.host_plan import HostCode
from harness.core import Blobs, Plan, Target, digest
from harness.core.errors import NoPlanError
from harness.core.records import Argument, Scalar, TensorMap
from harness.numerics import format_of

_FFI = "--enable-tvm-ffi"


class _InterceptedError(BaseException):
    """Carries the arguments of `cute.compile` out of the generated wrapper."""


class TileLangCuteDsl(TileLangBackend):
    name = "tilelang-cutedsl"
    packages = ("tilelang", "nvidia-cutlass-dsl")
    execution_backends = ("cutedsl",)
    traced_patches = rf"{TileLangBackend.traced_patches}|{COMPILER_PATCHES}|tilelang\.contrib\.cutedsl\."
    environment: ClassVar[dict[str, str]] = TileLangBackend.environment | Cute.environment

    def target_config(self, target: Target) -> dict[str, Any]:
        return {"kind": "cuda", "arch": target.compiled_arch, "keys": ["cuda", "gpu", "cutedsl"]}

    def start(self, target: Target) -> Toolchain:
        toolchain = super().start(target)
        from tilelang.jit.adapter.cutedsl.checks import check_cutedsl_available

        check_cutedsl_available()
        tilelang, *_, tvm_ffi = self._folders
        cute, library = Cute().start(target), cute_library.if_apart(tilelang)
        self._cute_reads = Toolchain(cute.versions, [*cute.paths, tvm_ffi, library]) if library else None
        return toolchain

    def trace(self, request: Request) -> Traced:
        traced = super().trace(request)
        check_cute_environment()
        return Traced(digest(traced.key, loaded_compiler()), traced.lower)

    def finish(
        self, kernel: BoundFunction, lowering: Lowering, host: HostCode, target: Target, blobs: Blobs
    ) -> HandedOn:
        _check_host_code(host)
        with compiling():
            text, values = self._wrap(lowering), _stand_ins(kernel, lowering.artifact, host.plan)
        count = len(host.plan.buffers)
        given = ascii([[each.dtype for each in values[:count]], values[count:]])
        key = digest(text, given, host.plan, host.kernels, lowering.configs, loaded_compiler())
        reads = self._cute_reads if cute_library.is_self_contained(text.encode()) else None
        return HandedOn(key, reads, partial(self._through_cute, text, values, host, target, blobs))

    def _through_cute(self, text: str, values: list[Any], host: HostCode, target: Target, blobs: Blobs) -> Lowered:
        import cutlass.cute

        plan, names = host.plan, host.kernels

        def intercept(function: Any, *arguments: Any, options: str = "", **_: Any) -> NoReturn:
            raise _InterceptedError(function, arguments, options)

        with tempfile.TemporaryDirectory() as scratch, compiling():
            wrapper = Path(scratch, "wrapper.py")
            wrapper.write_text(text)
            generate = runpy.run_path(str(wrapper))["_generate_cubin_if_needed"]
            # Symbolic extents follow. They stay run-time arguments, so any integer will do here.
            if (extents := len(inspect.signature(generate).parameters) - len(values)) < 0:
                raise NoPlanError("its CuTe DSL wrapper does not take all of its buffers")
            values = values + [1] * extents
            try:
                with mock.patch.object(cutlass.cute, "compile", intercept):
                    generate(*values)
                raise NoPlanError("its CuTe DSL wrapper has an unknown form")
            except _InterceptedError as intercepted:
                function, arguments, options = intercepted.args
            # The flag only adds host code that unpacks the arguments, but that can be refused where the kernel is not.
            mark = self._mark_of_host_code(function, plan, values)
            needs_flag = _FFI in options and not (mark and blobs.path(digest(mark)).exists())
            _, module = compile_module(function, arguments, target, blobs, _FFI if needs_flag else "")
            if needs_flag and mark:
                blobs.put(mark)
        # CuTe DSL adds the types of the arguments to each name. Of main_kernel and main_kernel_1, the longer fits best.
        owners = {
            entry: max((name for name in names if entry.startswith(f"kernel_cutlass_{name}_")), key=len, default=None)
            for entry in module.ptx.entries
        }
        if sorted(map(str, owners.values())) != sorted(names):
            raise NoPlanError("CuTe DSL made other kernels than TileLang launches")
        entries = sorted(owners, key=lambda entry: names.index(str(owners[entry])))
        sizes = [module.ptx.parameter_sizes(entry) for entry in entries]
        launches = [replace(at, arguments=tuple(map(_as_read, at.arguments, sizes[at.entry]))) for at in plan.launches]
        plan = Plan(plan.buffers, tuple(launches))
        module.check(plan, entries)
        return Lowered(plan, Compiled(module.code(entries)))

    def _mark_of_host_code(self, function: Any, plan: Plan, values: list[Any]) -> bytes | None:
        """What a worker leaves for the others once it has compiled. Only with no patch does the signature decide."""
        if watch.look(["cutlass"], while_running=True):
            return None
        return ascii([self._folders, inspect.signature(function), plan.buffers, values[len(plan.buffers) :]]).encode()

    def _wrap(self, lowering: Lowering) -> str:
        from tilelang import tvm
        from tilelang.jit.adapter.wrapper import TLPyWrapper

        wrapper, artifact = TLPyWrapper(lowering.target), lowering.artifact
        wrapper.assign_optimized_module(tvm.IRModule({lowering.function.attrs["global_symbol"]: lowering.function}))
        wrapper.assign_pass_configs(lowering.configs)
        wrapper.assign_host_module(artifact.host_mod)
        wrapper.assign_device_module(artifact.device_mod)
        return str(wrapper.wrap(artifact.kernel_source)["host_func"])


def _check_host_code(host: HostCode) -> None:
    """TileLang's launcher runs each call site once, and finds kernels and tensor maps by their names."""
    if not host.is_straight or len(host.plan.launches) != len(host.kernels):
        raise NoPlanError("its host code does more than launch each kernel once")
    if any(each.cluster for each in host.plan.launches):
        raise NoPlanError("its own launcher makes a cluster launch")
    maps = {
        (name, each)
        for names, launch in zip(host.passed, host.plan.launches, strict=True)
        for name, each in zip(names, launch.arguments, strict=True)
        if isinstance(each, TensorMap)
    }
    if len(maps) != len(dict(maps)):
        raise NoPlanError("two of its tensor maps share a name")
    for name, other in itertools.permutations(host.kernels, 2):
        if re.search(rf"{re.escape(name)}(?!_\d)", other):
            raise NoPlanError(f"its launcher cannot tell {name} from {other}")


def _as_read(argument: Argument, size: int) -> Argument:
    """TileLang passes its arguments as declared, though CuTe DSL may have dropped a parameter or narrowed a scalar."""
    if isinstance(argument, Scalar) and format_of(argument.dtype).bits > 8 * size:
        return Scalar(f"uint{8 * size}", argument.code % 256**size)
    return argument


def _stand_ins(kernel: BoundFunction, artifact: Any, plan: Plan) -> list[Any]:
    """What the wrapper takes first: tensors, here with no memory, and then the scalars."""
    import torch

    tensors = []
    pairs = zip(artifact.params, kernel.signature.arguments, strict=True)
    declared = [param for param, each in pairs if isinstance(each, Slot)]
    for buffer, param in itertools.zip_longest(plan.buffers, declared):
        dtype = param.torch_dtype() if param else getattr(torch, buffer.dtype)
        shape = list(buffer.shape)
        if (bits := format_of(buffer.dtype).bits) < 8:
            shape[-1] = shape[-1] * bits // 8
        tensors.append(without_memory(shape, dtype, buffer.strides))
    return tensors + [each for each in kernel.signature.arguments if not isinstance(each, Slot)]


def without_memory(shape: Sequence[int], dtype: Any, strides: Sequence[int] | None) -> Any:
    """It knows the order of its axes where that is plain, since torch would take a second to import SymPy for it."""
    import torch

    tensor = torch.empty(shape, dtype=dtype, device="meta")
    tensor = tensor.as_strided(shape, strides) if strides else tensor
    steps = tensor.stride()
    # At rank 4, torch may also see channels last.
    is_in_order = not strides and len(shape) != 4
    has_no_tie = len(set(steps) - {0}) == len(shape) and all(extent > 1 for extent in shape)
    if is_in_order or has_no_tie:
        tensor.dim_order = partial(tuple, sorted(range(len(shape)), key=lambda axis: -steps[axis]))
    return tensor
