"""The calls whose results follow from their arguments, the environment and the files that they open.

A builder that makes any other call is traced in every run. A name belongs here only if that is known of it.
"""

import builtins
import dis
import functools
import heapq
import itertools
import re
import sys
import types
from collections.abc import Callable
from typing import Any


def _any_of(patterns: str) -> re.Pattern[str]:
    return re.compile(rf"({'|'.join(patterns.split())})(\.|$)")


_KNOWN = _any_of(r"""
    _?abc _?bisect _?collections(_abc)? _?functools _?heapq _?json _?operator _?struct _?typing _?warnings _py_warnings
    annotationlib ast builtins cmath contextlib copy dataclasses decimal enum fractions inspect itertools keyword
    logging math numbers re reprlib string sys\._getframe textwrap types typing_extensions packaging\.version
    _io importlib\.(import_module|metadata\.version|util) _frozen_importlib(_external)?
    os\.(_Environ|fspath|getenv) posix\.(fspath|_path_normpath)
    posixpath\.(abspath|basename|dirname|join|split|splitext)
    pathlib\.(PurePath|PurePosixPath|PosixPath$|Path$|Path\.(absolute|open|read_bytes|read_text))

    harness ml_dtypes numpy
    tilelang\.(intrinsics|language|layout|math|tileop|(cpu|cuda)\.(intrinsics|language|op)|transform\.pass_config)
    tilelang\.(quantize|utils\.language|transform\.simplify)
    tilelang\.jit\.(jit|lazy_jit|JITImpl$|JITImpl\.get_tir) tilelang\.autotuner\.tuner\.autotune
    tvm\.(arith|ir|s_tir|script|tirx?|runtime\.(object|object_generic|_ffi_node_api)|target\.target)
    tvm_ffi\.(_dtype|container|core\.(C?Object|DataType|String))
    cutlass\.(_mlir|base_dsl\.(ast_helpers|dsl|typing|_mlir_helpers)|cute|cutlass_dsl|pipeline|utils|_mlir_helpers)
    triton\.(cdiv|next_power_of_2|language|runtime\.(autotuner|jit)|_C\.libtriton\.native_specialize_impl)
    torch\.(Size|dtype|finfo|iinfo|from_numpy|_VariableFunctionsClass\.empty(_like)?)
    torch\._C\.TensorBase\.(contiguous|dim|element_size|is_contiguous|numel|reshape|size|stride|view)
""")
# Parts of those that read the clock, a device, fresh memory or the state of the process.
_EXCEPT = _any_of(r"""
    builtins\.(breakpoint|hash|help|id|input)
    numpy\.(_?core\.\w+\.)?(datetime64|empty|empty_like|ndarray$) numpy\.(ctypeslib|random|testing|matlib)
    numpy\.(lib\.\w+\.)?(DataSource|fromregex|genfromtxt|loadtxt)
    cutlass\.(utils\.hardware_info|cute\.testing)
""")
_TAKE_A_KEY = {id(each) for each in (max, min, sorted, list.sort, itertools.groupby, heapq.nlargest, heapq.nsmallest)}
_NATIVE = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
_OF_PYTHON = {id(each) for module in (builtins, types) for each in vars(module).values()} | {
    id(type(view(dict[str, str]()))) for view in (dict.keys, dict.values, dict.items)
}


def unknown_call(callee: Any, is_watched: Callable[[str], bool]) -> str | None:
    """The name of what is called, unless it is accountable.

    Python in a module that `is_watched` may be called, since its own calls are looked at too.
    """
    for part in _parts(callee):
        module, name = _name_of(part)
        if is_watched(module) and _is_python(part):
            continue
        # Only `is_seeding` lets one be made.
        if (name := f"{module}.{name}").startswith("numpy.random._generator.Generator."):
            continue
        # Native classes of other packages may call their module `builtins`.
        is_impostor = module == "builtins" and isinstance(part, type) and id(part) not in _OF_PYTHON
        if is_impostor or _EXCEPT.match(name) or not _KNOWN.match(name):
            return name
    return None


def is_seeding(callee: Any, first: Any, caller: types.CodeType) -> bool:
    """What a module's own generator gives would rest on which cases have drawn from it before."""
    is_maker = callee is getattr(sys.modules.get("numpy.random"), "default_rng", _NATIVE)
    return is_maker and type(first) is int and caller.co_name != "<module>"


def passes_key(callee: Any, caller: types.CodeType, offset: int) -> bool:
    """Whether native code gets a function, other than a lambda, by the keyword `key`."""
    return id(callee) in _TAKE_A_KEY and _has_key(caller, offset)


@functools.cache
def _has_key(code: types.CodeType, offset: int) -> bool:
    *_, value, names, call = (each for each in dis.get_instructions(code) if each.offset <= offset)
    is_lambda = value.opname in ("MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE")
    return call.opname == "CALL_KW" and "key" in names.argval and not (is_lambda and names.argval[-1] == "key")


def _parts(callee: Any) -> list[Any]:
    """The functions and classes that have a say in a call."""
    kind = type(callee)
    if kind is types.MethodType:
        return _parts(callee.__func__)
    if kind is functools.partial:
        return [each for part in (callee.func, *filter(is_function, callee.args)) for each in _parts(part)]
    if kind is functools._lru_cache_wrapper:
        return _parts(callee.__wrapped__)
    if kind is types.FunctionType:
        return [callee, *(_parts(inner) if callable(inner := vars(callee).get("__wrapped__")) else ())]
    if kind in (*_NATIVE, types.MethodWrapperType) or kind.__name__ == "cython_function_or_method":
        return [callee]
    mro = (callee if issubclass(kind, type) else kind).__mro__
    # A class that is known answers for its bases.
    known = next((index for index, each in enumerate(mro) if _KNOWN.match(".".join(_name_of(each)))), len(mro))
    return list(mro[: known + 1])


def is_function(value: Any) -> bool:
    return type(value) in (types.FunctionType, types.MethodType, functools.partial, *_NATIVE)


def _name_of(part: Any) -> tuple[str, str]:
    if type(part) is types.FunctionType:
        return str(part.__globals__.get("__name__")), part.__code__.co_qualname
    if isinstance(part, type):
        return str(part.__module__), part.__qualname__
    owner = getattr(part, "__objclass__", None) or getattr(part, "__self__", None)
    if owner is None or isinstance(owner, types.ModuleType):
        return str(part.__module__ or getattr(owner, "__name__", None)), part.__qualname__
    kind = owner if isinstance(owner, type) else type(owner)
    home = next((each for each in kind.__mro__ if part.__name__ in vars(each)), kind)
    module = home.__module__ if home.__module__ != "builtins" or id(home) in _OF_PYTHON else "native"
    return module, f"{home.__qualname__}.{part.__name__}"


def _is_python(part: Any) -> bool:
    if isinstance(part, type):
        return part.__module__ in sys.modules and not any(type(each) in _NATIVE for each in vars(part).values())
    return type(part) is types.FunctionType
