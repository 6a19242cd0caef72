"""Runs the custom operators that are written in Python on the stand-in's tensors. It imports torch.

torch's dispatcher sees those as the CPU's, and has set the stand-in aside by the time that it calls a kernel.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from harness.intercept import stand_in

_TORCHS_OWN = ("aten", "prims")
_FOR_ANY_DEVICE = ("CompositeExplicitAutograd", "CompositeImplicitAutograd")
_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key

_Kernel = Callable[..., Any]
# By operator and dispatch key: the library, whose end takes a kernel away, the kernel, and whether it takes the keys.
_registered: dict[tuple[str, str], tuple[Any, _Kernel, bool]] = {}


def _is_for_gpu(args: Any, kwargs: Any) -> bool:
    return any(isinstance(each, torch.Tensor) and stand_in.is_on_gpu(each) for each in tree_leaves((args, kwargs)))


def _reentering(kernel: _Kernel) -> _Kernel:
    @functools.wraps(kernel)
    def run(*args: Any, **kwargs: Any) -> Any:
        if not _is_for_gpu(args, kwargs):
            return kernel(*args, **kwargs)
        with stand_in.reentered():
            return kernel(*args, **kwargs)

    return run


def _by_device(name: str) -> _Kernel:
    """What the dispatcher takes for an operator's CPU kernel."""

    def run(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        device = "CUDA" if _is_for_gpu(args, kwargs) else "CPU"
        for key in (device, *_FOR_ANY_DEVICE):
            if (name, key) in _registered:
                library, kernel, wants_keys = _registered[name, key]
                if library() is not None and library().m is not None:
                    return kernel(keys, *args, **kwargs) if wants_keys else kernel(*args, **kwargs)
        raise NotImplementedError(f"Could not run '{name}' with arguments from the '{device}' backend.")

    return run


def _registering(register: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(register)
    def impl(library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
        key = dispatch_key or library.dispatch_key or "CompositeImplicitAutograd"
        is_known = key in ("CPU", "CUDA", "Autograd", *_FOR_ANY_DEVICE) and library.ns not in _TORCHS_OWN
        if not is_known or not callable(fn) or fn is torch.library.fallthrough_kernel:
            return register(library, op_name, fn, dispatch_key, **options)
        name = f"{library.ns}::{library._resolve_op_name(op_name, 'impl').rpartition('::')[2]}"
        kernel = _reentering(fn)
        if key != "CPU":
            register(library, op_name, kernel, dispatch_key, **options)
        _registered[name, key] = weakref.ref(library), kernel, options.get("with_keyset", False)
        # A kernel for the CPU that is there already is this one, or native code that must stay.
        has_cpu_kernel = torch._C._dispatch_has_kernel(name) and _has_kernel(name, "CPU")
        if key in ("CPU", "CUDA") and not has_cpu_kernel:
            register(library, op_name, _by_device(name), "CPU", with_keyset=True)
        return None

    return impl


def install() -> None:
    torch.library.Library.impl = _registering(torch.library.Library.impl)
