"""Runs a function of torch tensors on guarded memory. Importing this module imports torch."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from harness.backends.base import Launcher, Slot, strides_of
from harness.backends.refusals import compiling
from harness.core import Buffer, Target
from harness.core.buffers import byte_span
from harness.core.errors import GoldenError, UncheckedError
from harness.core.tensors import as_array, check_size, dense_size, is_tensor
from harness.numerics import Array, codes, format_of

_ALLOCATORS = {torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty}


def to_torch(array: Array) -> Any:
    """A copy on the CPU, with the same strides."""
    dtype = getattr(torch, array.dtype.name, None)
    if dtype is None or format_of(array).bits < 8:
        raise GoldenError(f"torch has no dtype for {array.dtype.name}")
    tensor = torch.from_numpy(codes(array).copy()).view(dtype)
    if (strides := strides_of(array)) is None or 0 in strides:
        return tensor
    return torch.empty_strided(array.shape, strides, dtype=dtype).copy_(tensor)


class _Poisoned(TorchFunctionMode):  # type: ignore[misc]
    """Outputs that a function allocates for itself start as poison too."""

    def __init__(self, poison: int) -> None:
        super().__init__()
        self._poison = poison

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        # A view is one of our own buffers, lent by _NativeAllocations.
        if function in _ALLOCATORS and not result.is_meta and not result.storage_offset():
            result.untyped_storage().fill_(self._poison)
        return result


class _NativeAllocations(TorchDispatchMode):  # type: ignore[misc]
    """Reaches the outputs that a launcher allocates from native code: each gets one of `spare`, or else poison."""

    def __init__(self, poison: int, spare: Sequence[Any] = (), *, keeps_bools: bool = False) -> None:
        super().__init__()
        self._poison, self._spare, self._keeps_bools = poison, list(spare), keeps_bools

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Or the first call would import torch's compiler, which takes seconds.
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is not torch.ops.aten.empty.memory_format or result.is_meta:
            return result
        for index, each in enumerate(self._spare):
            if (each.shape, each.dtype, each.device) == (result.shape, result.dtype, result.device):
                return self._spare.pop(index)
        result.untyped_storage().fill_(1 if result.dtype == torch.bool and self._keeps_bools else self._poison)
        return result


def poisoned_allocations(poison: int, *, is_needed: bool) -> AbstractContextManager[object]:
    """For host code that goes on to use them, and so must never see a bool other than 0 or 1."""
    return _NativeAllocations(poison, keeps_bools=True) if is_needed else nullcontext()


def launcher(
    function: Callable[..., Any],
    buffers: tuple[Buffer, ...],
    arguments: list[Any],
    target: Target,
    compiler: Sequence[Path] | None,
    *,
    allocated: Callable[..., Sequence[Any]] | None = None,
) -> Launcher:
    """`compiler` is as for `compiling`: None says that `function` holds none of the case's own code.

    Give `allocated` if native code may allocate outputs. Of the arguments, it picks those that can stand for them.
    """

    # The stand-in for a GPU serves any build.
    if target.is_gpu and torch.version.cuda is None and not torch.cuda.is_available():
        raise UncheckedError("this torch is a CPU build: install a CUDA build")

    def launch(memory: Array, offsets: list[int]) -> list[Array]:
        host = torch.from_numpy(memory)
        block = host.cuda() if target.is_gpu else host
        tensors = [_view(block, buffer, offset) for buffer, offset in zip(buffers, offsets, strict=True)]
        values = [tensors[each.buffer] if isinstance(each, Slot) else np.asarray(each).item() for each in arguments]
        with compiling(compiler):
            poison = int(memory[0])
            with _NativeAllocations(poison, allocated(*values)) if allocated else nullcontext(), _Poisoned(poison):
                returned = function(*values)
            if target.is_gpu:
                torch.cuda.synchronize()
                host.copy_(block)
        listed = [] if returned is None else returned if isinstance(returned, tuple | list) else [returned]
        if not all(map(is_tensor, listed)):
            raise GoldenError(f"the kernel returned {type(returned).__name__}: return a tensor or a tuple of them")
        check_size(sum(map(dense_size, listed)), "the outputs")
        updated = [tensor for tensor, buffer in zip(tensors, buffers, strict=True) if buffer.role in ("inout", "out")]
        return [as_array(each).copy() for each in listed if not any(each is tensor for tensor in updated)]

    return Launcher(buffers, launch)


def _view(block: Any, buffer: Buffer, offset: int) -> Any:
    """Formats that torch lacks come as bytes, the sub-byte ones packed along the last axis."""
    raw, bits = block[offset : offset + byte_span(buffer)], format_of(buffer.dtype).bits
    if bits < 8 or not hasattr(torch, buffer.dtype):
        return raw.view(*buffer.shape[:-1], -1)
    typed = raw.view(getattr(torch, buffer.dtype))
    return typed.as_strided(buffer.shape, buffer.strides) if buffer.strides else typed.view(buffer.shape)
