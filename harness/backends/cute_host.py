"""Runs the compiled host code of a CuTe DSL launcher against a stand-in for the CUDA runtime, and notes its launches.

It runs twice, with the buffers at other addresses. What moves with a buffer is a pointer into it.
"""

import ctypes
import random
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from msgspec.structs import replace

from harness.backends.base import Slot
from harness.core import Launch
from harness.core.errors import NoPlanError
from harness.core.records import Argument, Packed, Pointer, Scalar

# The address of a buffer, by its number.
Addresses = Callable[[int], int]

_SPACING = 1 << 40
_UNKNOWN_FORM = "this CuTe DSL makes host code of an unknown form"
_SCALARS: dict[str, Any] = {"f32": ctypes.c_float, "f64": ctypes.c_double, "i1": ctypes.c_bool}
_SCALARS |= {f"i{bits}": getattr(ctypes, f"c_int{bits}") for bits in (8, 16, 32, 64)}
# cudaLaunchConfig_t: grid, block, shared bytes, stream, attributes and their count. Then cudaLaunchAttribute.
_CONFIG, _ATTRIBUTE = struct.Struct("<6I3QI"), struct.Struct("<I4x3I52x")
_COOPERATIVE, _CLUSTER, _DEPENDENT = 2, 4, 6
# How much shared memory a kernel may have, how it splits its cache, and that it may have large clusters.
_FUNCTION_ATTRIBUTES = (8, 9, 14)
_FOR_LOADING = ("_cudaDeviceGetAttribute", "_cuKernelGetAttribute")
_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_uint64] * 3)
# The host code leaves parts of its structures as it finds them on the stack, which would make each plan another.
_ON_CLEAN_STACK = """
llvm.func @clean() attributes {no_inline} {
  %size = llvm.mlir.constant(262144 : i64) : i64
  %zero = llvm.mlir.constant(0 : i8) : i8
  %stack = llvm.alloca %size x i8 : (i64) -> !llvm.ptr
  "llvm.intr.memset"(%stack, %zero, %size) <{isVolatile = true}> : (!llvm.ptr, i8, i64) -> ()
  llvm.return
}
llvm.func @call(%function: !llvm.ptr, %arguments: !llvm.ptr) {
  llvm.call @clean() : () -> ()
  llvm.call %function(%arguments) : !llvm.ptr, (!llvm.ptr) -> ()
  llvm.return
}
"""


@dataclass(frozen=True)
class _Noted:
    """`launch` lacks its arguments, whose bytes are in `parameters`."""

    launch: Launch
    parameters: list[bytes]


class _Runtime:
    """A callback cannot raise, so it notes what it does not know in `unknown`."""

    def __init__(self, sizes_of: Callable[[str], list[int]]) -> None:
        self._sizes_of = sizes_of
        self.entries: list[str] = []
        self.noted: list[_Noted] = []
        self.unknown: list[str] = []
        self.is_loading = True

    def called(self, name: str, first: int, second: int, third: int) -> int:
        try:
            if name == "_cudaLaunchKernelEx":
                self._launch(first, second - 1, third)
            elif self.is_loading and name == "_cudaLibraryGetKernel":
                self.entries.append(ctypes.string_at(third).decode())
                ctypes.c_uint64.from_address(first).value = len(self.entries)
            elif name == "_cudaGetDevice" or (self.is_loading and name in _FOR_LOADING):
                ctypes.c_int32.from_address(first).value = 0
            elif name == "cuda_dialect_init_library_once":
                pass  # TVM FFI's wrapper asks for the loading, which is done.
            elif name != "_cudaFuncSetAttribute" or ctypes.c_int32(second).value not in _FUNCTION_ATTRIBUTES:
                self.unknown.append(f"calls {name.lstrip('_')}")
        except Exception as error:
            self.unknown.append(f"launches in an unknown way ({error!r})")
        return 0

    def _launch(self, config: int, entry: int, parameters: int) -> None:
        *extents, shared_bytes, stream, first, count = _CONFIG.unpack(ctypes.string_at(config, _CONFIG.size))
        listed = _ATTRIBUTE.iter_unpack(ctypes.string_at(first, count * _ATTRIBUTE.size))
        attributes = {kind: tuple(values) for kind, *values in listed}
        cluster, is_cooperative = attributes.pop(_CLUSTER, None), bool(attributes.pop(_COOPERATIVE, [0])[0])
        if attributes.pop(_DEPENDENT, [0])[0] and self.noted:
            self.unknown.append("lets a launch start before the one ahead of it has ended")
        if attributes or stream or 0 in extents:
            self.unknown.append("sets a launch attribute or a stream, or launches no thread")
        sizes = self._sizes_of(self.entries[entry])
        places = (ctypes.c_uint64 * len(sizes)).from_address(parameters)
        launch = Launch(entry, (), tuple(extents[:3]), tuple(extents[3:]), shared_bytes, cluster, is_cooperative)
        self.noted.append(_Noted(launch, list(map(ctypes.string_at, places, sizes))))


class HostCode:
    """A compiled module, loaded. `provided` has the addresses of the library functions that it may really call."""

    def __init__(self, module: Any, sizes_of: Callable[[str], list[int]], provided: Mapping[str, int] = {}) -> None:
        from cutlass._mlir.execution_engine import ExecutionEngine

        self._text, self._runtime = str(module), (runtime := _Runtime(sizes_of))
        if "llvm.func @cuda_load(" not in self._text:
            raise NoPlanError(_UNKNOWN_FORM)
        # A function that is only declared lies in a library, and would run for real.
        external = set(re.findall(r"(?m)^ *llvm\.func @(\w+)\((?:[^{\n]*|.*\"external\"})$", self._text))
        with module.context:
            self.engine = ExecutionEngine(module, opt_level=0)
        self._callbacks = {name: _CALLBACK(partial(runtime.called, name)) for name in external}
        for name, callback in self._callbacks.items():
            self.engine.raw_register_runtime(name, ctypes.cast(provided.get(name, callback), ctypes.c_void_p))
        library = ctypes.pointer(ctypes.c_uint64(0))
        _call(self.engine, "cuda_load", [ctypes.addressof(library)])
        runtime.is_loading, self.entries, self._unknown_in_loading = False, runtime.entries, runtime.unknown

    def parameter_kinds(self, function: str) -> list[str]:
        """As LLVM's types."""
        found = re.search(rf'llvm\.func @"?_mlir_ciface_{re.escape(function)}"?\((.*)\) -> i32', self._text)
        if found is None:
            raise NoPlanError(_UNKNOWN_FORM)
        return [each.rstrip(", ") for each in re.split(r"%arg\d+: ", found[1])[1:]]

    def call(self, function: str, places: Sequence[int]) -> None:
        """`places` are the addresses of its arguments."""
        if _call(self.engine, f"_mlir_ciface_{function}", places):
            self._runtime.unknown.append("fails")

    def launches(self, run: Callable[[Addresses], None], skews: Mapping[int, int] = {}) -> tuple[Launch, ...]:
        """`run` calls the launcher on buffers at these addresses, each of which is aligned but for its skew."""
        runtime, runs = self._runtime, []
        runtime.unknown = list(self._unknown_in_loading)
        for is_moved in (False, True):
            runtime.noted = []
            run(partial(_skewed_address, skews, is_moved))
            runs.append(runtime.noted)
        if runtime.unknown or not runs[0] or [each.launch for each in runs[0]] != [each.launch for each in runs[1]]:
            raise NoPlanError(f"its launcher {next(iter(runtime.unknown), 'launches nothing, or by its addresses')}")
        return tuple(
            replace(first.launch, arguments=tuple(map(partial(_argument, skews), first.parameters, second.parameters)))
            for first, second in zip(*runs, strict=True)
        )


def note_launches(
    compiled: Any, arguments: Sequence[Any], sizes_of: Callable[[str], list[int]]
) -> tuple[tuple[Launch, ...], list[str]]:
    """The launches, and the names of their kernels. `arguments` are those of the launcher, without its stream."""
    printf = ctypes.cast(ctypes.CDLL(None).printf, ctypes.c_void_p).value or 0
    host = HostCode(compiled.ir_module, sizes_of, {"printf": printf})
    _check_kinds(kinds := host.parameter_kinds(compiled.function_name), arguments)

    def run(address_of: Addresses) -> None:
        values = [
            ctypes.c_uint64(address_of(each.buffer)) if isinstance(each, Slot) else _SCALARS[kind](each)
            for each, kind in zip(arguments, kinds, strict=False)
        ]
        values += [ctypes.c_uint64(0)] * (len(kinds) - len(values))
        host.call(compiled.function_name, list(map(ctypes.addressof, values)))

    return host.launches(run), host.entries


def _check_kinds(kinds: list[str], arguments: Sequence[Any]) -> None:
    """A tensor of static shape is a structure that holds one pointer and nothing else."""
    bare = [re.sub(r"!llvm\.|struct|[<>(), 0-9]", "", kind) if "ptr" in kind else kind for kind in kinds]
    fits = [
        kind == "ptr" if isinstance(each, Slot) else kind in _SCALARS and (kind[0] == "f" or isinstance(each, int))
        for each, kind in zip(arguments, bare, strict=False)
    ]
    if len(fits) < len(arguments) or not all(fits) or kinds[len(arguments) :] not in ([], ["!llvm.ptr"]):
        raise NoPlanError("an argument is a compile-time constant or of another type: let the builder close over it")


def _address(buffer: int, is_moved: bool) -> int:
    """The moves are unrelated, so that no sum or difference of addresses passes for another address."""
    return (buffer + 1) * _SPACING + is_moved * (random.Random(buffer).getrandbits(26) << 10)


def _skewed_address(skews: Mapping[int, int], is_moved: bool, buffer: int) -> int:
    return _address(buffer, is_moved) + skews.get(buffer, 0)


def _call(engine: Any, name: str, places: Sequence[int]) -> int:
    """MLIR's packed form takes the address of each argument, and then that of the result."""
    status = ctypes.c_int32()
    packed = (ctypes.c_void_p * (len(places) + 1))(*places, ctypes.addressof(status))
    pair = [ctypes.c_void_p(engine.raw_lookup(name)), ctypes.cast(packed, ctypes.c_void_p)]
    call = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_cleaner().raw_lookup("call"))
    call((ctypes.c_void_p * 2)(*map(ctypes.addressof, pair)))
    return status.value


def stack_cleaner() -> int:
    """The address of a function for host code to call, where the stand-in's callbacks have used the stack since."""
    return int(_cleaner().raw_lookup("clean"))


@cache
def _cleaner() -> Any:
    from cutlass._mlir import ir
    from cutlass._mlir.execution_engine import ExecutionEngine

    with ir.Context(), ir.Location.unknown():
        return ExecutionEngine(ir.Module.parse(_ON_CLEAN_STACK), opt_level=0)


def _argument(skews: Mapping[int, int], first: bytes, second: bytes) -> Argument:
    data, pointers = bytearray(first), []
    for position in range(0, len(first), 8):
        before, after = (int.from_bytes(each[position : position + 8], "little") for each in (first, second))
        if before != after:
            buffer, offset = divmod(before - _SPACING, _SPACING)
            if buffer < 0 or after != _address(buffer, is_moved=True) + offset:
                raise NoPlanError("its launcher computes an argument from an address")
            data[position : position + 8] = bytes(8)
            pointers.append((position, Pointer(buffer, offset - skews.get(buffer, 0))))
    if pointers:
        return pointers[0][1] if len(data) == 8 else Packed(bytes(data), tuple(pointers))
    return (
        Scalar(f"uint{8 * len(data)}", int.from_bytes(data, "little")) if len(data) in (1, 2, 4, 8) else Packed(first)
    )
