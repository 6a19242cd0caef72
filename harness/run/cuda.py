"""Launches programs through the CUDA driver."""

import ctypes
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from cuda.bindings import driver

from harness.core import Blobs, Launch, Program
from harness.core.errors import CrashedError, GoldenError, UncheckedError
from harness.core.ptx_text import PtxText
from harness.core.records import Argument, Packed, Pointer, Scalar, TensorMap
from harness.numerics import Array
from harness.pool.worker import retire
from harness.run import arena

_TOO_OLD = ("UNSUPPORTED_PTX_VERSION", "NO_BINARY_FOR_GPU", "INSUFFICIENT_DRIVER")
_KERNELS_FAULT = re.compile(
    r"ILLEGAL_|MISALIGNED_ADDRESS|INVALID_ADDRESS_SPACE|INVALID_PC|HARDWARE_STACK|ASSERT|LAUNCH_FAILED|LAUNCH_OUT_OF"
    r"|LAUNCH_TIMEOUT|TENSOR_MEMORY_LEAK|COOPERATIVE_LAUNCH_TOO_LARGE|INVALID_CLUSTER_SIZE"
)
_block = (0, 0)


def checked(returned: tuple[Any, ...], *, by_kernel: bool = False) -> Any:
    """The value of a driver call. `by_kernel` says that bad arguments are the compiler's doing."""
    status = returned[0]
    if status:
        if any(each in status.name for each in _TOO_OLD):
            raise UncheckedError(f"the CUDA driver is too old for this code: {status.name}")
        if _KERNELS_FAULT.search(status.name) or (by_kernel and status.name == "CUDA_ERROR_INVALID_VALUE"):
            raise CrashedError(status.name)
        # Several of the others are sticky too, and would fail every later kernel of this worker.
        retire()
        hint = ": the driver may be too old for this compiler's code" * (status.name == "CUDA_ERROR_INVALID_IMAGE")
        raise GoldenError(f"the CUDA driver failed: {status.name}{hint}")
    return returned[1] if len(returned) > 1 else None


@cache
def start() -> None:
    # Plans use one stream. The driver opens one context at a time, and each of its 8 queues makes that slower.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    checked(driver.cuInit(0))
    checked(driver.cuCtxSetCurrent(checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(0))))))


def reserve(size: int) -> int:
    """The address of one block of device memory, which every kernel of this worker uses in turn."""
    global _block
    start()
    if size > _block[1]:
        address, _block = _block[0], (0, 0)
        if address:
            checked(driver.cuMemFree(address))
        size = max(size, 1 << 24)
        _block = int(checked(driver.cuMemAlloc(size))), size
    return _block[0]


@contextmanager
def mirrored(memory: Array) -> Iterator[int]:
    """Copy to the device, and back when the kernels are done."""
    base = reserve(memory.size)
    checked(driver.cuMemcpyHtoD(base, memory.ctypes.data, memory.size))
    yield base
    checked(driver.cuCtxSynchronize())
    checked(driver.cuMemcpyDtoH(memory.ctypes.data, base, memory.size))


def load_ptx(text: str) -> Any:
    """Compilers stamp their newest PTX version, which an older driver refuses even if nothing new is used."""
    start()
    stated = re.search(r"\.version (\d+)\.(\d+)", text)
    assert stated is not None
    for version in range(10 * int(stated[1]) + int(stated[2]), 69, -1):
        loaded = driver.cuModuleLoadData(text.replace(stated[0], f".version {version / 10}", 1).encode() + b"\0")
        if loaded[0] != driver.CUresult.CUDA_ERROR_UNSUPPORTED_PTX_VERSION:
            break
    if loaded[0] == driver.CUresult.CUDA_ERROR_INVALID_PTX:
        raise UncheckedError("the CUDA driver cannot compile this PTX")
    return checked(loaded)


@cache
def _module(name: str, is_ptx: bool, blobs: Blobs) -> Any:
    start()
    data = blobs.get(name)
    return load_ptx(PtxText(data.decode()).text) if is_ptx else checked(driver.cuModuleLoadData(data))


def function(module: Any, name: str) -> Any:
    return checked(driver.cuModuleGetFunction(module, name.encode()))


def functions_of(program: Program, blobs: Blobs, *, jit: bool) -> list[Any]:
    if jit and program.code.ptx is None:
        raise UncheckedError("its PTX was not kept")
    module = _module(program.code.ptx if jit else program.code.binary, jit, blobs)
    return [function(module, name) for name in program.code.entries]


def launcher(program: Program, blobs: Blobs, *, jit: bool) -> arena.LaunchFunction:
    functions = functions_of(program, blobs, jit=jit)

    def run(memory: Array, offsets: list[int]) -> list[Array]:
        with mirrored(memory) as base:
            for each in program.plan.launches:
                launch(functions[each.entry], each, [base + offset for offset in offsets])
        return []

    return run


def launch(kernel: Any, plan: Launch, addresses: list[int]) -> None:
    # Static shared memory counts towards the 48 KiB that need no asking.
    if plan.shared_bytes:
        attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(kernel, attribute, plan.shared_bytes), by_kernel=True)
    values = [_value(argument, addresses) for argument in plan.arguments]
    places = [each.getPtr() if hasattr(each, "getPtr") else ctypes.addressof(each) for each in values]
    parameters = (ctypes.c_void_p * len(places))(*places)
    if plan.cluster:
        attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
        checked(driver.cuFuncSetAttribute(kernel, attribute, 1), by_kernel=True)
    if plan.cluster or plan.is_cooperative or plan.is_dependent:
        status = driver.cuLaunchKernelEx(_config(plan), kernel, ctypes.addressof(parameters), 0)
    else:
        status = driver.cuLaunchKernel(
            kernel, *plan.grid, *plan.block, plan.shared_bytes, 0, ctypes.addressof(parameters), 0
        )
    checked(status, by_kernel=True)


def _config(plan: Launch) -> Any:
    config, attributes = driver.CUlaunchConfig(), []
    config.gridDimX, config.gridDimY, config.gridDimZ = plan.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = plan.block
    if plan.cluster:
        attributes.append(cluster := driver.CUlaunchAttribute())
        cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = plan.cluster
    if plan.is_cooperative:
        attributes.append(cooperative := driver.CUlaunchAttribute())
        cooperative.id, cooperative.value.cooperative = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 1
    if plan.is_dependent:
        attributes.append(dependent := driver.CUlaunchAttribute())
        dependent.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        dependent.value.programmaticStreamSerializationAllowed = 1
    config.sharedMemBytes, config.attrs, config.numAttrs = plan.shared_bytes, attributes, len(attributes)
    return config


def _value(argument: Argument, addresses: list[int]) -> Any:
    # The driver reads as many low bytes as the parameter has.
    if isinstance(argument, Scalar):
        return ctypes.c_uint64(argument.code)
    if isinstance(argument, Pointer):
        return ctypes.c_uint64(addresses[argument.buffer] + argument.offset)
    if isinstance(argument, Packed):
        return ctypes.create_string_buffer(argument.at(addresses))
    return _tensor_map(argument, addresses[argument.buffer] + argument.offset)


def _tensor_map(plan: TensorMap, address: int) -> Any:
    encoded = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType(plan.element_type),
        len(plan.shape),
        address,
        [driver.cuuint64_t(each) for each in plan.shape],
        # The driver wants an array even at rank 1, where it reads none of it.
        [driver.cuuint64_t(each) for each in plan.strides or (0,)],
        [driver.cuuint32_t(each) for each in plan.box],
        [driver.cuuint32_t(each) for each in plan.element_strides],
        driver.CUtensorMapInterleave(plan.interleave),
        driver.CUtensorMapSwizzle(plan.swizzle),
        driver.CUtensorMapL2promotion(plan.l2_promotion),
        driver.CUtensorMapFloatOOBfill(plan.oob_fill),
    )
    return checked(encoded, by_kernel=True)
