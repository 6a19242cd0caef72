"""Serves the compiles of TileLang's own launcher from the build cache, and leaves its launches alone."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from harness.backends.patches import watch
from harness.core import Blobs, Target
from harness.intercept.calls import Interception


def _linking(construct: Callable[..., None]) -> Callable[..., None]:
    from harness.intercept import tilelang_host

    @functools.wraps(construct)
    def init(kernel: Any, *args: Any, **kwargs: Any) -> None:
        construct(kernel, *args, **kwargs)
        tilelang_host.link(kernel)

    return init


def install(target: Target, blobs: Blobs) -> None:
    """For the rest of this worker. Call it ahead of any case file."""
    if hasattr(Interception, "active"):
        return
    Interception.active = Interception(target.arch, False, blobs, lambda call: call.run(), 0, runs_cases=True)
    # An old release that lacks one of these parts compiles for itself.
    with watch.trusting(), contextlib.suppress(ImportError):
        from tilelang.jit.kernel import JITKernel

        from harness.intercept import tilelang_build, tilelang_cutedsl, tilelang_cython

        tilelang_build.install(note=lambda _: None, is_compiling=lambda: False)
        tilelang_cutedsl.install()
        tilelang_cython.install()
        JITKernel.__init__ = _linking(JITKernel.__init__)
