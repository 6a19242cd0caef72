"""Catches CuTe DSL's calls through TVM FFI, also from object files. It imports CuTe DSL, TVM FFI and torch."""

import ctypes
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import tvm_ffi
from cutlass.base_dsl.export.external_binary_module import ExternalBinaryModule
from cutlass.cute import runtime
from cutlass.cutlass_dsl.tvm_ffi_provider import TVMFFIJitCompiledFunctionBase, TVMFFIJitCompiledFunctionWithKwargs

from harness.backends.cute_host import Addresses, stack_cleaner
from harness.build import cache as build_cache
from harness.core import digest
from harness.core.errors import NoPlanError
from harness.intercept.cute_arguments import Arguments, address_of, is_default_stream, tensor_of
from harness.intercept.cute_kernels import Convention, Kernel, Loaded, Parts, being_compiled, kernel_of

_REAL = ("TVMFFIErrorSetRaisedFromCStr", "TVMFFIErrorSetRaisedFromCStrParts", "TVMFFIEnvGetStream")
_CLEAN = "golden_clean_stack"


def _raise_no_plan() -> None:
    tvm_ffi.LIB.TVMFFIErrorSetRaisedFromCStr(NoPlanError.__name__.encode(), b"its launcher fails")


_give_way = ctypes.CFUNCTYPE(None)(_raise_no_plan)


def _prepare(parts: Parts) -> tuple[str, dict[str, int]]:
    # A destructor would call the stand-in runtime after it is gone.
    text = re.sub(r"(?m)^ *llvm\.mlir\.global_dtors .*\n", "", parts.host)
    call = rf'(?m)^(?= *%\w+ = llvm\.call @"?{re.escape(parts.function)}"?\()'
    text = re.sub(call, f"llvm.call @{_CLEAN}() : () -> ()\n", text)
    text = text.replace("\n", f"\nllvm.func @{_CLEAN}()\n", 1)
    functions = {name: getattr(tvm_ffi.LIB, name) for name in _REAL} | {"CuteDSLRT_TVMFFISetRaisedCudaError": _give_way}
    provided = {name: ctypes.cast(each, ctypes.c_void_p).value or 0 for name, each in functions.items()}
    return text, provided | {_CLEAN: stack_cleaner()}


def _moved(value: Any, arguments: Arguments, addresses: Addresses) -> Any:
    if isinstance(value, tuple | list):
        return tuple(_moved(each, arguments, addresses) for each in value)
    if is_default_stream(value):
        return ctypes.c_void_p(0)
    if (tensor := tensor_of(value)) is not None:
        if type(value) is runtime._Tensor:
            value.__tvm_ffi_object__()  # It objects if it was not made for TVM FFI.
        return tvm_ffi.from_dlpack(arguments.placed(tensor, addresses).__dlpack__())
    if (address := address_of(value)) is not None:
        is_pointer = isinstance(value, ctypes.c_void_p) or type(value) is runtime._Pointer
        if moved := arguments.moved(address, addresses):
            return ctypes.c_void_p(moved) if is_pointer else moved
        if is_pointer and address:
            raise NoPlanError("it is given the address of memory that belongs to no tensor")
    elif hasattr(value, "__dlpack__") or hasattr(value, "__tvm_ffi_object__"):
        raise NoPlanError(f"it is given a {type(value).__name__}")
    return value


class _Caught(tvm_ffi.Function):  # type: ignore[misc]
    """Takes the place of a function. Native code that is handed it still calls the real one."""

    def __init__(self, function: Any, kernel: Kernel) -> None:
        self.__move_handle_from__(function)
        self._kernel = kernel

    def __call__(self, *args: Any) -> Any:
        def run_moved(loaded: Loaded, arguments: Arguments, addresses: Addresses) -> None:
            packed = loaded.host.engine.raw_lookup(f"__tvm_ffi_{loaded.function}")
            tvm_ffi.Function.__from_mlir_packed_safe_call__(packed)(*_moved(args, arguments, addresses))

        run = functools.partial(tvm_ffi.Function.__call__, self, *args)
        return self._kernel.call(args, run, Convention(run_moved, _prepare), None)


def _created(create: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(create)
    def created(compiled: Any) -> Any:
        function = create(compiled)
        return None if function is None else _Caught(function, being_compiled() or Kernel(compiled.function_name))

    return created


def _key(exported: bytes) -> str:
    return digest("the parts of an object file", exported)


def _exported(export: Callable[..., bytes]) -> Callable[..., bytes]:
    """An object file has no PTX, so its parts are kept for whoever loads it."""

    @functools.wraps(export)
    def exported(compiled: Any, *args: Any, **kwargs: Any) -> bytes:
        made = export(compiled, *args, **kwargs)
        if parts := kernel_of(compiled.execution_args).parts:
            build_cache.save_bytes(_key(made), msgspec.msgpack.encode(parts))
        return made

    return exported


def _noting_file(construct: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(construct)
    def init(module: Any, file_path: str, *args: Any, **kwargs: Any) -> None:
        construct(module, file_path, *args, **kwargs)
        # A library may be named without its folder.
        stored = build_cache.load_bytes(_key(Path(file_path).read_bytes())) if Path(file_path).is_file() else None
        module._golden_parts = stored and msgspec.msgpack.decode(stored, type=Parts)
        module._golden_kernels = {}

    return init


def _looked_up(look_up: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
    @functools.wraps(look_up)
    def looked_up(module: Any, name: str) -> Any:
        function = look_up(module, name)
        if not module.enable_tvm_ffi or name == "module_init":
            return function
        parts = module._golden_parts
        return _Caught(function, module._golden_kernels.setdefault(name, Kernel(parts.name if parts else name, parts)))

    return looked_up


def install() -> None:
    tvm_ffi.register_error(NoPlanError.__name__, NoPlanError)
    # The other class is for launchers with no arguments.
    compiled, base = TVMFFIJitCompiledFunctionWithKwargs, TVMFFIJitCompiledFunctionBase
    compiled._create_tvm_ffi_function = _created(compiled._create_tvm_ffi_function)
    base._export_to_bytes = _exported(base._export_to_bytes)
    ExternalBinaryModule.__init__ = _noting_file(ExternalBinaryModule.__init__)
    ExternalBinaryModule.__getattr__ = _looked_up(ExternalBinaryModule.__getattr__)
