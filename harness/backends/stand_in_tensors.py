"""Tensors with no memory, on which a host function is traced. Importing this module imports torch.

They pass for CUDA tensors, and allow only what computes nothing: questions of layout, views, and empty allocations.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from harness.core import Buffer
from harness.core.errors import NoPlanError
from harness.core.records import Pointer
from harness.numerics import FORMATS, format_of

# Each buffer seems to lie at a multiple of this, which no size or stride reaches.
SPACING = 1 << 44

_DEVICE = torch.device("cuda", 0)
_ANSWERS = {"device": _DEVICE, "is_cuda": True, "is_cpu": False, "is_meta": False, "get_device": 0}
_QUESTIONS = {"shape", "size", "stride", "numel", "nelement", "dim", "ndim", "dtype", "element_size", "itemsize"}
_QUESTIONS |= {"is_contiguous", "is_floating_point", "requires_grad", "layout", "nbytes", "__len__"}
_VIEWS = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous"}
_VIEWS |= {"t", "T", "mT", "transpose", "permute", "expand", "narrow", "select", "detach", "__getitem__"}
_ALLOCATIONS = {"empty", "empty_like", "new_empty"}


class StandIns(TorchFunctionMode):  # type: ignore[misc]
    """`buffers` grows by what the function allocates. `tensors` has the whole of each."""

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        super().__init__()
        self.buffers, self.tensors = list(buffers), list(map(_like, buffers))
        self.refusal = ""

    def refuse(self, reason: str) -> NoReturn:
        """The reason is kept, since the function may catch the error and take a way that it would not on a GPU."""
        self.refusal = self.refusal or reason
        raise NoPlanError(reason)

    def pointer(self, tensor: Any) -> Pointer:
        with torch._C.DisableTorchFunction():
            for index, each in enumerate(self.tensors):
                if each.untyped_storage()._cdata == tensor.untyped_storage()._cdata:
                    return Pointer(index, tensor.storage_offset() * tensor.element_size())
        self.refuse("its launcher uses a copy, or a tensor of its own: make that an input")

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = (function.__self__ if function.__name__ == "__get__" else function).__name__, kwargs or {}
        if function is torch.device:
            return function(*args, **kwargs)
        if name in _ALLOCATIONS:
            return self._allocate(function, args, kwargs, is_like=name != "empty")
        if name not in (*_ANSWERS, *_QUESTIONS, *_VIEWS, "data_ptr"):
            self.refuse(f"its launcher calls torch's {name}: do that in the inputs or the reference")
        pointer = self.pointer(args[0])
        if name == "data_ptr":
            return SPACING * (1 + pointer.buffer) + pointer.offset
        if name in _ANSWERS:
            return _ANSWERS[name]
        result = function(*args, **kwargs)
        if name in _VIEWS:
            self.pointer(result)
        return result

    def _allocate(self, function: Any, args: Any, kwargs: dict[str, Any], *, is_like: bool) -> Any:
        device = kwargs.get("device") or (_DEVICE if is_like and self.pointer(args[0]) else "cpu")
        tensor = function(*args, **kwargs | {"device": "meta"})
        dtype = str(tensor.dtype).removeprefix("torch.")
        if torch.device(device).type != "cuda" or dtype not in FORMATS or not tensor.is_contiguous():
            self.refuse("its launcher allocates other than a dense tensor on the GPU")
        self.buffers.append(Buffer("scratch", dtype, tuple(tensor.shape)))
        self.tensors.append(tensor)
        return tensor


def _like(buffer: Buffer) -> Any:
    if format_of(buffer.dtype).bits < 8 or not hasattr(torch, buffer.dtype):
        shape = (*buffer.shape[:-1], buffer.shape[-1] * format_of(buffer.dtype).bits // 8)
        return torch.empty(shape, dtype=torch.uint8, device="meta")
    dtype = getattr(torch, buffer.dtype)
    if buffer.strides:
        return torch.empty_strided(buffer.shape, buffer.strides, dtype=dtype, device="meta")
    return torch.empty(buffer.shape, dtype=dtype, device="meta")
