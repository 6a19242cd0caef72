"""The arguments of a CuTe DSL launcher as those of a call. Importing this module imports CuTe DSL and torch."""

import ctypes
import dataclasses
import enum
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from cuda.bindings.driver import CUstream
from cutlass import Numeric
from cutlass.cute import runtime

from harness.backends.cute_host import Addresses
from harness.core import Buffer
from harness.core.errors import NoPlanError
from harness.intercept import memory, stand_in
from harness.intercept.calls import current, needs_gpu

_SOURCE = "_golden_source"
_CUDA_IN_DLPACK = 2
# What torch's allocators promise for the start of a storage.
_GPU_ALIGNMENT, _CPU_ALIGNMENT = 512, 64
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (("data", ctypes.c_uint64), ("device_type", ctypes.c_int32), ("device", ctypes.c_int32))


@dataclasses.dataclass(frozen=True)
class Placed:
    """Tells DLPack that a tensor lies on the first GPU, at this address."""

    tensor: Any
    address: int

    def __dlpack__(self, **_: Any) -> Any:
        with torch._C.DisableTorchFunction():
            capsule = self.tensor.__dlpack__(**({"stream": -1} if self.tensor.is_cuda else {}))
        exported = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
        exported.data, exported.device_type, exported.device = self.address, _CUDA_IN_DLPACK, 0
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA_IN_DLPACK, 0


class Arguments:
    """`flat` is what a call holds. An address becomes the storage that it points into, and its offset there.

    What is not understood stays as it is, and then the call gets no cell.
    """

    def __init__(self, given: Any) -> None:
        self.flat: list[Any] = []
        # By each address that the launcher is given: the number of its buffer, and its offset in that.
        self._places: dict[int, tuple[int, int]] = {}
        self._sources: list[int] = []
        with torch._C.DisableTorchFunction():
            for each in _leaves(given):
                self._add(each)

    def _add(self, value: Any) -> None:
        if memory.is_plain(tensor := tensor_of(value)):
            self._add_tensor(tensor, 0)
        elif (address := address_of(value)) is not None and (storage := _storage_at(address)) is not None:
            self._add_tensor(storage, offset := address - _start(storage))
            self.flat.append(offset)
        elif isinstance(value, Numeric):
            self.flat.append(value.value)
        elif address == 0 or isinstance(value, enum.IntEnum):
            self.flat.append(int(value) if address is None else 0)
        elif not (isinstance(value, type | str) or is_default_stream(value)):
            self.flat.append(value)

    def _add_tensor(self, tensor: Any, offset: int) -> None:
        if _start(tensor) and _start(tensor) + offset not in self._places:
            self._places[_start(tensor) + offset] = len(self._sources), offset
            self._sources.append(len(self.flat))
        self.flat.append(tensor)

    def buffers(self) -> tuple[Buffer, ...]:
        """Raises NoPlanError for memory that the host code itself could read."""
        if not all(stand_in.is_on_gpu(each) for each in self.flat if isinstance(each, torch.Tensor)):
            raise NoPlanError("it is given a tensor of the CPU")
        return tuple(
            Buffer("inout", str(each.dtype).removeprefix("torch."), tuple(each.shape), source, each.stride())
            for source in self._sources
            for each in [self.flat[source]]
        )

    def skews(self) -> dict[int, int]:
        tensors = enumerate(self.flat[source] for source in self._sources)
        return {buffer: each.storage_offset() * each.itemsize % _GPU_ALIGNMENT for buffer, each in tensors}

    def moved(self, address: int, addresses: Addresses) -> int | None:
        """None for a number that is the address of no argument."""
        if address not in self._places:
            return None if address else 0
        buffer, offset = self._places[address]
        return addresses(buffer) + offset

    def placed(self, tensor: Any, addresses: Addresses) -> Placed:
        if (address := self.moved(_start(tensor), addresses)) is None:
            raise NoPlanError(f"it is given a {type(tensor).__name__}")
        return Placed(tensor.detach(), address)


def tensor_of(value: Any) -> Any:
    """The torch tensor that it is, or was made from, or None."""
    if type(value) is runtime._Tensor:
        return getattr(value, _SOURCE, None)
    return value if isinstance(value, torch.Tensor) else None


def address_of(value: Any) -> int | None:
    """The number that may be an address."""
    if type(value) is runtime._Pointer:
        return int(value._pointer)
    number = value.value if isinstance(value, Numeric | ctypes.c_void_p) else value
    return number if type(number) is int else None


def is_default_stream(value: Any) -> bool:
    if isinstance(value, torch.cuda.Stream):
        return not value.cuda_stream
    return isinstance(value, CUstream) and not int(value)


def _start(tensor: Any) -> int:
    return int(torch._C.TensorBase.data_ptr(tensor))


def _storage_at(address: int) -> Any:
    try:
        return next(iter(memory.reach_of([address]).pointed), None)
    except NoPlanError:  # The call meets it again.
        return None


def _leaves(value: Any) -> Iterator[Any]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type | torch.cuda.Stream):
        value = [getattr(value, each.name) for each in dataclasses.fields(value)]
    if isinstance(value, tuple | list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _leaves(each)
    else:
        yield value


def _noting_source(construct: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(construct)
    def init(made: Any, tensor: Any, assumed_align: int | None = None, *args: Any, **kwargs: Any) -> None:
        exported = tensor
        if memory.is_plain(tensor):
            setattr(made, _SOURCE, tensor.detach())
            # Asking also makes its storage known, for pointers that are taken from the result.
            address = tensor.data_ptr()
            if current().stands_in and stand_in.is_on_gpu(tensor):
                if (assumed_align or 0) > _CPU_ALIGNMENT:
                    needs_gpu(f"it needs a tensor that is aligned to {assumed_align} bytes")
                exported = Placed(tensor, address)
        construct(made, exported, assumed_align, *args, **kwargs)

    return init


def install() -> None:
    runtime._Tensor.__init__ = _noting_source(runtime._Tensor.__init__)
