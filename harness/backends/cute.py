"""CuTe DSL itself. A builder returns a `@cute.jit` launcher that takes the inputs, the outputs and maybe a stream."""

import inspect
import re
import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn
from unittest import mock

from harness.backends import base
from harness.backends.base import Backend, Compiled, Launcher, Lowered, Quote, Recipe, Request, Slot, Toolchain, Traced
from harness.backends.cute_host import note_launches
from harness.backends.cute_plan import read_launches
from harness.backends.refusals import compiling
from harness.core import Blobs, Buffer, Plan, Target, digest
from harness.core.errors import GoldenError, NoPlanError, RefusedError, UncheckedError

if TYPE_CHECKING:
    from harness.backends.cubin import Module

_TYPES = {
    "bool": "Uint8",
    "bfloat16": "BFloat16",
    "float8_e5m2": "Float8E5M2",
    "float8_e4m3fn": "Float8E4M3FN",
    "float8_e8m0fnu": "Float8E8M0FNU",
    "float8_e5m3fnu": "FloatNV8E5M3FNU",
    "float6_e2m3fn": "Float6E2M3FN",
    "float6_e3m2fn": "Float6E3M2FN",
    "float4_e2m1fn": "Float4E2M1FN",
}
_RUN = """tensors = list(arguments)
for index, element_type in enumerate([{types}]):
    if element_type:
        holder = getattr(torch, f"int{{8 * arguments[index].itemsize}}")
        tensors[index] = from_dlpack(arguments[index].view(holder), assumed_align=16)
        tensors[index].element_type = element_type
{function}(*tensors{stream})"""
# These act on the compile, which both ways share, or on logs.
_KNOWN_SETTINGS = (
    r"ARCH|CACHE_DIR|COMPILER_OPT|DISABLE_FILE_CACHING|DUMP_DIR|ENABLE_(ASSERTIONS|OPTIMIZATION_WARNINGS)|KEEP\w*|LIBS"
    r"|LINEINFO|LOG_\w+|NO_CACHE|PRINT_\w+|REMARKS|\w+_STACKTRACE|WARNINGS_\w+"
)
COMPILER_PATCHES = (
    r"cutlass\.(_mlir\w*|cute|cutlass_dsl|utils|pipeline|base_dsl\.(ast_\w+|compiler|dsl|typing))\."
    r"(?!runtime|.*tvm_ffi)"
)


def check_cute_environment() -> None:
    base.check_environment("CUTE_DSL_", _KNOWN_SETTINGS)


@cache
def loaded_compiler() -> list[str]:
    """CuTe DSL may be installed with one for each major release of CUDA, and chooses by the driver."""
    return [Path(str(each.__file__)).name for name, each in list(sys.modules.items()) if name.endswith("._cutlass_ir")]


class _TracedError(BaseException):
    """Stops `cute.compile` once the program is traced."""


def element_type(dtype: str) -> Any:
    """The cutlass class of a format's name. Tensors of bool hold bytes."""
    import cutlass

    if not hasattr(cutlass, name := _TYPES.get(dtype, dtype.capitalize())):
        raise RefusedError(f"CuTe DSL has no type for {dtype}")
    return getattr(cutlass, name)


class Cute(Backend):
    name = "cute"
    dsl = "cute"
    packages = ("nvidia-cutlass-dsl",)
    environment: ClassVar[dict[str, str]] = {"CUTE_DSL_DISABLE_FILE_CACHING": "1"}
    # Neither way of this backend launches through TVM FFI, so its argument converter, which quack patches, is idle.
    traced_patches = rf"{COMPILER_PATCHES}|cutlass\.cute\._tvm_ffi_args_spec_converter\."
    keyed_patches = r"cutlass\.(cute|pipeline|utils)\.(?!\w*compile)"

    def start(self, target: Target) -> Toolchain:
        import cutlass.cute  # noqa: F401
        from cutlass.base_dsl.arch import Arch

        if target.compiled_arch not in Arch.__members__:
            raise UncheckedError(f"this nvidia-cutlass-dsl does not know {target.compiled_arch}")
        self._toolchain = base.installed(*self.packages)
        return self._toolchain

    def generated(self, request: Request) -> str:
        function, _, _, fakes = self._build(request)
        return self._mlir(function, fakes, request.target, is_generic=False)

    def _mlir(self, function: Any, fakes: list[Any], target: Target, *, is_generic: bool) -> str:
        from cutlass import cute
        from cutlass.base_dsl.dsl import BaseDSL

        generate = BaseDSL.generate_original_ir

        def stop_after(*args: Any, **kwargs: Any) -> NoReturn:
            raise _TracedError(generate(*args, **kwargs)[0].operation.get_asm(print_generic_op_form=is_generic))

        try:
            with compiling(self._toolchain.paths), mock.patch.object(BaseDSL, "generate_original_ir", stop_after):
                cute.compile(function, *fakes, options=f"--gpu-arch {target.compiled_arch}")
        except _TracedError as traced:
            return str(traced.args[0])
        raise NoPlanError("this CuTe DSL compiles in an unknown way")

    def trace(self, request: Request) -> Traced:
        function, buffers, arguments, fakes = self._build(request)
        check_cute_environment()
        text = self._mlir(function, fakes, request.target, is_generic=True)

        def lower(blobs: Blobs) -> Lowered:
            with compiling():
                compiled, module = compile_module(function, fakes, request.target, blobs)
            passed, sizes_of = [base.number(each) for each in arguments if each is not None], module.ptx.parameter_sizes
            try:
                if re.search(r"\.extern\s+\.shared", module.ptx.text):
                    raise NoPlanError("only the compiled host code knows the size of its shared memory")
                launches, entries = read_launches(text, passed, lambda entry: len(sizes_of(entry)))
                module.check(Plan(buffers, launches), entries)
            except NoPlanError:
                # Running that code serves any launcher, but takes as long again as a small kernel's compile.
                launches, entries = note_launches(compiled, passed, sizes_of)
            plan = Plan(buffers, launches)
            module.check(plan, entries)
            return Lowered(plan, Compiled(module.code(entries)))

        return Traced(digest(text, buffers, repr(arguments), loaded_compiler()), lower)

    def _build(self, request: Request) -> tuple[Any, tuple[Buffer, ...], list[Any], list[Any]]:
        from cutlass.cute.runtime import make_fake_compact_tensor, make_fake_stream, make_fake_tensor

        with compiling(self._toolchain.paths):
            function = request.kernel()
        if not callable(function):
            raise GoldenError(f"the builder returned {type(function).__name__}: return a @cute.jit launcher")
        buffers, arguments = base.untyped_arguments(request, with_outputs=True)

        def fake(buffer: Buffer) -> Any:
            if buffer.strides:
                return make_fake_tensor(element_type(buffer.dtype), buffer.shape, buffer.strides, assumed_align=16)
            order = tuple(reversed(range(len(buffer.shape))))
            dtype = element_type(buffer.dtype)
            return make_fake_compact_tensor(dtype, buffer.shape, stride_order=order, assumed_align=16)

        fakes = [fake(buffers[each.buffer]) if isinstance(each, Slot) else base.number(each) for each in arguments]
        stream = [make_fake_stream()] if "stream" in inspect.signature(function).parameters else []
        return function, buffers, arguments, fakes + stream

    def launcher(self, request: Request) -> Launcher:
        from cuda.bindings.driver import CUstream
        from cutlass import cute
        from cutlass.cute.runtime import from_dlpack

        if base.locate("torch") is None:
            raise UncheckedError("CuTe DSL's own launcher needs torch for its tensors")
        import torch

        from harness.backends import torch_bridge

        function, buffers, arguments, fakes = self._build(request)
        with compiling(self._toolchain.paths):
            compiled = cute.compile(function, *fakes, options=f"--gpu-arch {request.target.compiled_arch}")

        def tensor(value: Any, buffer: Buffer) -> Any:
            # DLPack has no type for several narrow formats.
            made = from_dlpack(value.view(getattr(torch, f"int{8 * value.itemsize}")), assumed_align=16)
            made.element_type = element_type(buffer.dtype)
            return made

        def call(*values: Any) -> None:
            pairs = zip(values, arguments, strict=True)
            passed = [tensor(value, buffers[each.buffer]) if isinstance(each, Slot) else value for value, each in pairs]
            compiled(*passed, *[CUstream(0)] * (len(fakes) - len(arguments)))

        return torch_bridge.launcher(call, buffers, arguments, request.target, None)

    def recipe(self, request: Request, quote: Quote) -> Recipe:
        function, buffers, arguments, fakes = self._build(request)
        types = [
            f"cutlass.{element_type(buffers[each.buffer].dtype).__name__}" if isinstance(each, Slot) else "None"
            for each in arguments
        ]
        stream = ", CUstream(0)" * (len(fakes) > len(arguments))
        run = _RUN.format(types=", ".join(types), function=quote(function, "launch"), stream=stream)
        imports = ["import cutlass", "from cutlass.cute.runtime import from_dlpack"]
        imports += ["from cuda.bindings.driver import CUstream"] if stream else []
        return Recipe(buffers, arguments, run, tuple(imports))


@cache
def _without_host_code() -> dict[str, bool]:
    """It would be compiled wherever the GPU could run it, which takes half as long again. Old releases always do."""
    from cutlass.base_dsl.dsl import BaseDSL

    return {"no_jit_engine": True} if "no_jit_engine" in inspect.signature(BaseDSL.generate_mlir).parameters else {}


def compile_module(
    function: Any, arguments: Sequence[Any], target: Target, blobs: Blobs, flags: str = ""
) -> tuple[Any, "Module"]:
    from cutlass import cute

    from harness.backends.cubin import Module

    with tempfile.TemporaryDirectory() as scratch:
        options = f"--gpu-arch {target.compiled_arch} --keep-ptx --keep-cubin --dump-dir {scratch} {flags}"
        compiled = cute.compile(function, *arguments, options=options, **_without_host_code())
        if not compiled.__cubin__:
            raise NoPlanError("it launches no kernel")
        return compiled, Module(compiled.__cubin__, compiled.__ptx__, blobs)
