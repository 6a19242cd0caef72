"""The memory that a call can reach: its tensors, and those whose addresses it is given. It imports torch."""

import ctypes
import functools
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from harness.core.errors import NoPlanError
from harness.intercept.calls import current
from harness.numerics import Array

# Few other numbers lie here. A tensor of the CPU may also lie lower.
_HIGH = range(1 << 40, 1 << 48)
_MOST_ADDRESSES = 1 << 20
_MOST_PROBES = 8
_raw_address = torch._C.TensorBase.data_ptr
# The storages whose address has been asked for, and the dtype under which that was.
_exposed: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def note_addresses() -> None:
    @functools.wraps(_raw_address)
    def data_ptr(tensor: Any) -> Any:
        address = _raw_address(tensor)
        if not torch.compiler.is_compiling():
            with torch._C.DisableTorchFunction():
                if is_plain(tensor):
                    _exposed[tensor.untyped_storage()] = tensor.dtype
        return address

    torch.Tensor.data_ptr = data_ptr


def is_plain(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided


def whole(storage: Any, dtype: Any = torch.uint8) -> Any:
    """A tensor that autograd knows nothing of."""
    return torch.tensor([], dtype=dtype, device=storage.device).set_(storage)


def span(tensor: Any) -> Any:
    """The bytes from its first element to its last."""
    last = sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.storage_offset() * tensor.itemsize
    return whole(tensor.untyped_storage())[start : start + (last + 1) * tensor.itemsize * bool(tensor.numel())]


@dataclass(frozen=True)
class Reach:
    """`pointed` are the whole storages whose addresses lie in the arguments at the positions `tables`."""

    pointed: list[Any]
    tables: list[int]

    def relocated(self, values: Array, base: Callable[[int], int]) -> Array:
        """`base` gives the new address of each of `pointed`, by its number."""
        moved = np.array(values)
        for index, tensor in enumerate(self.pointed):
            offsets = np.asarray(values).astype(np.int64) - _raw_address(tensor)
            inside = (offsets >= 0) & (offsets < tensor.nbytes)
            moved[inside] = offsets[inside] + base(index)
        return moved


def reach_of(arguments: Any) -> Reach:
    """Raises NoPlanError for an address that belongs to no known tensor."""
    pointed, tables = dict[Any, None](), []
    for position, each in enumerate(arguments):
        if is_plain(each) and each.dtype in (torch.int64, torch.uint64) and each.numel() <= _MOST_ADDRESSES:
            numbers = each.detach().view(torch.int64).cpu().numpy().reshape(-1)
        elif type(each) is int and 0 < each < _HIGH.stop:
            numbers = np.array([each])
        else:
            continue
        if found := _storages_at(numbers[numbers != 0]):
            pointed |= dict.fromkeys(found)
            tables.append(position)
    return Reach([whole(each, _exposed[each]) for each in pointed], tables)


def _storages_at(numbers: Array) -> list[Any]:
    """In the order of their first mention."""
    known, first = np.zeros(numbers.shape, bool), {}
    for storage in list(_exposed):
        if (inside := (numbers >= storage.data_ptr()) & (numbers < storage.data_ptr() + storage.nbytes())).any():
            known |= inside
            first[int(inside.argmax())] = storage
    is_high = (numbers >= _HIGH.start) & (numbers < _HIGH.stop)
    if any(map(_holds_memory, numbers[is_high & ~known][:_MOST_PROBES].tolist())):
        raise NoPlanError("it is given the address of memory that belongs to no tensor")
    return [first[each] for each in sorted(first)] if known.all() or (known & is_high).any() else []


def _holds_memory(address: int) -> bool:
    """A range that is only reserved does not count, since CUDA reserves round ones such as that at 2^40."""
    # The system says whether it can read there, where a read of our own would crash.
    with tempfile.TemporaryFile() as file:
        if ctypes.CDLL(None).write(file.fileno(), ctypes.c_void_p(address), ctypes.c_size_t(1)) == 1:
            return True
    if current().stands_in or not torch.cuda.is_initialized():
        return False
    from cuda.bindings import driver

    return not driver.cuPointerGetAttribute(driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address)[0]
