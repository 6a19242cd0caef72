"""Triton. It is registered by entry point, as a third party's backend would be.

A builder returns a function of torch tensors that launches kernels. It takes the outputs too, or else returns them.
"""

import inspect
import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar
from unittest import mock

from msgspec.structs import replace

from harness.backends import base
from harness.backends.base import Backend, Compiled, Launcher, Lowered, Quote, Recipe, Request, Slot, Toolchain, Traced
from harness.backends.refusals import SORTED_ERRORS, compiling
from harness.core import Blobs, Buffer, Plan, Target, digest
from harness.core.errors import GoldenError, NoPlanError, UncheckedError, explain
from harness.core.records import Pointer

if TYPE_CHECKING:
    from harness.backends.triton_plan import Call

# These act on the compile, which both ways share, or on logs.
_KNOWN_SETTINGS = (
    r"ALWAYS_COMPILE|CACHE_DIR|HOME|DEBUG|DEFAULT_FP_FUSION|DISABLE_LINE_INFO|F32_DEFAULT|PRINT_AUTOTUNING|LIBCUDA_PATH"
)


class Triton(Backend):
    name = "triton"
    dsl = "triton"
    packages = ("triton", "torch")
    environment: ClassVar[dict[str, str]] = {"TRITON_ALWAYS_COMPILE": "1"}

    def start(self, target: Target) -> Toolchain:
        import triton

        from harness.backends import triton_plan  # noqa: F401  (so that the server imports it)

        self._folder = Path(triton.__file__).parent
        return base.installed("triton")

    def _function(self, request: Request) -> tuple[Any, bool]:
        """And whether it takes its outputs."""
        function = request.kernel()
        if not callable(function) or hasattr(function, "run"):
            raise GoldenError(
                f"the builder returned {type(function).__name__}: return a function that launches kernels"
            )
        try:
            given = [each for each in request.inputs.arguments if each.role != "out"]
            parameters = inspect.signature(function).bind(*given).signature.parameters.values()
        except TypeError:
            return function, True
        is_marked = len(given) < len(request.inputs.arguments)
        return function, is_marked or any(each.kind == each.VAR_POSITIONAL for each in parameters)

    def _calls(self, request: Request) -> tuple[list["Call"], list[Buffer], list[Pointer]]:
        """With all buffers, and where the tensors lie that the function returns."""
        import torch

        from harness.backends.stand_in_tensors import StandIns
        from harness.backends.triton_plan import noting_calls

        function, with_outputs = self._function(request)
        buffers, arguments = base.untyped_arguments(request, with_outputs=with_outputs)
        tensors = StandIns(buffers)
        values = [tensors.tensors[each.buffer] if isinstance(each, Slot) else base.number(each) for each in arguments]
        try:
            with noting_calls(request.target, tensors, lambda: compiling([self._folder])) as calls:
                returned = function(*values)
        except SORTED_ERRORS:
            raise
        except Exception as error:  # It may need a real GPU. If it is a mistake, it shows again there.
            raise NoPlanError(f"its launcher cannot be traced: {explain(error)}") from None
        listed = [] if returned is None else returned if isinstance(returned, tuple | list) else [returned]
        if not all(isinstance(each, torch.Tensor) and each.is_contiguous() for each in listed):
            raise NoPlanError("it returns other than dense tensors")
        made, pointers = tensors.buffers, list(map(tensors.pointer, listed))
        for tensor, pointer in zip(listed, pointers, strict=True):
            if tensor is tensors.tensors[pointer.buffer] and made[pointer.buffer].role in ("out", "inout"):
                continue
            whole = tensors.tensors[pointer.buffer]
            if pointer.buffer < len(buffers) or (tensor.dtype, tensor.numel()) != (whole.dtype, whole.numel()):
                raise NoPlanError("it returns an input, or part of a tensor")
            made[pointer.buffer] = Buffer("out", made[pointer.buffer].dtype, tuple(tensor.shape))
        return calls, made, [each for each in pointers if each.buffer >= len(buffers)]

    def generated(self, request: Request) -> str:
        try:
            return "".join(dict.fromkeys(call.source for call in self._calls(request)[0]))
        except NoPlanError as reason:
            raise UncheckedError(str(reason)) from None

    def trace(self, request: Request) -> Traced:
        from triton._C.libtriton import get_cache_invalidating_env_vars

        from harness.backends.cubin import Module
        from harness.backends.triton_plan import launch_of

        calls, buffers, returned = self._calls(request)
        base.check_environment("TRITON_", _KNOWN_SETTINGS)
        if len({(call.source, call.options) for call in calls}) != 1 or 0 in (
            extent for call in calls for extent in call.grid
        ):
            raise NoPlanError("it launches several kernels, or none: make a case of each")
        if len(set(returned)) < len(returned):
            raise NoPlanError("it returns a tensor twice")
        # Outputs are stored in the order of the buffers.
        order = [index for index in range(len(buffers)) if Pointer(index) not in returned]
        order += [each.buffer for each in returned]

        def placed(argument: Any) -> Any:
            return replace(argument, buffer=order.index(argument.buffer)) if isinstance(argument, Pointer) else argument

        def lower(blobs: Blobs) -> Lowered:
            # It writes to its cache and reads that back, and a file that has changed in a run bars every shortcut.
            with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(os.environ, TRITON_CACHE_DIR=scratch):
                kernel = calls[0].compile()
            launches = [launch_of(call.grid, call.arguments, kernel.metadata) for call in calls]
            launches = [replace(each, arguments=tuple(map(placed, each.arguments))) for each in launches]
            plan = Plan(tuple(buffers[index] for index in order), tuple(launches))
            module = Module(kernel.asm["cubin"], kernel.asm["ptx"], blobs)
            module.check(plan, [kernel.name])
            return Lowered(plan, Compiled(module.code([kernel.name])))

        launched = [(call.grid, call.arguments) for call in calls]
        given = calls[0].source, calls[0].options, calls[0].places
        return Traced(digest(given, launched, buffers, order, get_cache_invalidating_env_vars()), lower)

    def launcher(self, request: Request) -> Launcher:
        from triton.compiler import CompiledKernel

        from harness.backends import torch_bridge
        from harness.backends.triton_plan import untuned

        function, with_outputs = self._function(request)

        def call(*values: Any) -> Any:
            with untuned():
                returned = function(*values)
            # `lambda ...: kernel[grid](...)` returns it.
            return None if isinstance(returned, CompiledKernel) else returned

        buffers, arguments = base.untyped_arguments(request, with_outputs=with_outputs)
        return torch_bridge.launcher(call, buffers, arguments, request.target, [self._folder])

    def recipe(self, request: Request, quote: Quote) -> Recipe:
        function, with_outputs = self._function(request)
        return base.calling(request, quote(function, "launch"), with_outputs=with_outputs)
