"""torch, on the CPU and on CUDA. A builder returns a function from tensors to tensors."""

from typing import Any, ClassVar

from harness.backends import base
from harness.backends.base import Backend, Launcher, Quote, Recipe, Request, Toolchain
from harness.core import Target
from harness.core.errors import GoldenError, RefusedError, UncheckedError
from harness.numerics import format_of


class Torch(Backend):
    name = "torch"
    dsl = "torch"
    packages: ClassVar[tuple[str, ...]] = ("torch",)
    on_cpu = True
    # Otherwise torch, MKL and oneDNN pick kernels by the CPU's vector width, and goldens would not travel.
    environment: ClassVar[dict[str, str]] = {
        "ATEN_CPU_CAPABILITY": "default",
        "MKL_CBWR": "COMPATIBLE",
        "ONEDNN_MAX_CPU_ISA": "SSE41",
        "ONEDNN_DEFAULT_FPMATH_MODE": "STRICT",
    }

    def start(self, target: Target) -> Toolchain:
        import torch

        if target.is_gpu and torch.version.cuda is None:
            raise UncheckedError("this torch is a CPU build: install a CUDA build")
        # The number of threads decides the order of a sum, and NNPACK runs only where there is AVX2.
        torch.set_num_threads(1)
        torch.backends.nnpack.set_flags(False)
        return Toolchain(base.installed(*self.packages).versions)

    def launcher(self, request: Request) -> Launcher:
        import torch

        from harness.backends import torch_bridge

        function = request.kernel()
        if not callable(function):
            raise GoldenError(f"the builder returned {type(function).__name__}: return a function of tensors")

        def call(*arguments: Any) -> Any:
            # Native code leaves no frames, so only the words tell a missing kernel from a mistake.
            try:
                return function(*arguments)
            except RuntimeError as error:
                if isinstance(error, NotImplementedError) or "not implemented for" in str(error):
                    raise RefusedError(str(error)) from error
                raise

        buffers, arguments = base.untyped_arguments(request, with_outputs=False)
        dtypes = [each.dtype for each in buffers]
        if lacking := [each for each in dtypes if format_of(each).bits < 8 or not hasattr(torch, each)]:
            raise RefusedError(f"torch has no dtype for {lacking[0]}")
        return torch_bridge.launcher(call, buffers, arguments, request.target, [])

    def recipe(self, request: Request, quote: Quote) -> Recipe:
        return base.calling(request, quote(request.kernel(), "function"), with_outputs=False)
