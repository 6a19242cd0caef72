"""Triton, through its own launcher. It is registered by entry point, as a third party's backend would be.

A builder returns a function that takes the inputs and then the outputs as torch tensors, and launches kernels.
"""

from pathlib import Path
from typing import ClassVar

from harness.backends import base
from harness.backends.base import Backend, Launcher, Quote, Recipe, Request, Toolchain
from harness.core import Target


class Triton(Backend):
    name = "triton"
    dsl = "triton"
    packages = ("triton", "torch")
    environment: ClassVar[dict[str, str]] = {"TRITON_ALWAYS_COMPILE": "1"}

    def start(self, target: Target) -> Toolchain:
        import triton

        self._folder = Path(triton.__file__).parent
        return base.installed("triton")

    def launcher(self, request: Request) -> Launcher:
        from harness.backends import torch_bridge

        buffers, arguments = base.untyped_arguments(request, with_outputs=True)
        return torch_bridge.launcher(request.kernel(), buffers, arguments, request.target, [self._folder])

    def recipe(self, request: Request, quote: Quote) -> Recipe:
        return base.calling(request, quote(request.kernel(), "launch"), with_outputs=True)
