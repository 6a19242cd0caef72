"""Reads launches out of a traced CuTe DSL launcher, in MLIR's generic text form.

Not through MLIR's Python objects: CuTe DSL wraps their values in classes that emit code, which later crashes it.
"""

import itertools
import re
from collections.abc import Callable
from typing import Any

from harness.backends.base import Slot, scalar
from harness.core import Launch
from harness.core.errors import NoPlanError
from harness.core.records import Argument, Pointer

_OPERATION = re.compile(r'^( *)(?:(%\S+) = )?"([\w.]+)"\(([^)]*)\)(.*)', re.M)
_CONSTANT = re.compile(r"value = (-?\d+(?:\.\d+(?:e[+-]\d+)?)?) : (\w+)", re.I)
_SCALARS = {"i8": "int8", "i16": "int16", "i32": "int32", "i64": "int64", "f32": "float32", "f64": "float64"}
_PURE = re.compile(r"arith\.|cute\.(get_|make_|memref\.load|local_tile)")
_SWITCHES = ("cuda.launch_cfg.cooperative", "cuda.launch_cfg.programmatic_stream_serialization_allowed")
# Operations that a plan can leave out: they work on static layouts, size shared memory or check a status.
_INERT = re.compile(
    r"arith\.|cute\.(get_|make_|size|static|to_int_tuple|ceil_div|kernel_smem_size|print$)|scf\.(if|yield)$|func\.return"
    r"|cuda\.(cast|return_if_error|launch_cfg\.(create|shared_memory_mode)|\w*get_(device|attribute|kernel))"
)


def read_launches(
    module: str, arguments: list[Any], count_of: Callable[[str], int]
) -> tuple[tuple[Launch, ...], list[str]]:
    """The launches, and the names of their kernels. `arguments` are those of the launcher.

    `count_of` tells how many parameters a compiled kernel has: CuTe DSL may drop those that nothing reads.
    """
    host = module[module.rindex('\n  "func.func"') :]
    header, _, body = host.partition("^bb0(")[2].partition("\n")
    parameters = [pair for pair in re.findall(r"(%arg\d+): ([^\s,)<]+)", header) if pair[1] != "!cuda.stream"]
    if len(parameters) != len(arguments):
        raise NoPlanError("some of its arguments are compile-time constants")
    values = {name: (value, kind) for (name, kind), value in zip(parameters, arguments, strict=True)}

    def known(name: str) -> tuple[Any, str]:
        if name not in values:
            raise NoPlanError("its launcher computes a kernel's argument")
        return values[name]

    configs, launches, entries = {}, [], []
    # Sizes of shared memory. A kernel that allocates any itself has no plan.
    sizes: dict[str, int] = {}
    for indent, result, name, listed, rest in _OPERATION.findall(body):
        operands = listed.split(", ")
        if name == "arith.constant" and (constant := _CONSTANT.search(rest)):
            values[result] = (float if "." in constant[1] else int)(constant[1]), constant[2]
        elif name == "arith.extsi" and operands[0] in values and values[operands[0]][1] == "i32":
            sizes[result] = values[operands[0]][0]
        elif name == "cute.kernel_smem_size":
            sizes[result] = 0
        elif name == "cuda.launch_cfg.create":
            configs[result] = operands
        elif name == "cuda.launch_ex" and len(indent) == 4 and operands[0] in configs:
            entry = re.findall(r'callee = @\w+::@"?([\w$.]+)', rest)[0]
            entries += [] if entry in entries else [entry]
            block, grid = (tuple(known(each)[0] for each in configs[operands[0]][at : at + 3]) for at in (0, 4))
            passed = operands[1:]
            if count_of(entry) < len(passed):
                passed = list(itertools.compress(passed, _parameters_read(_folded(module), entry)))
            size = configs[operands[0]][3]
            shared_bytes = sizes[size] if size in sizes else known(size)[0]
            taken = tuple(_argument(*known(each)) for each in passed)
            launches.append(Launch(entries.index(entry), taken, grid, block, shared_bytes))
        elif not _INERT.match(name) and (name not in _SWITCHES or known(operands[1])[0] != 0):
            raise NoPlanError(f"its launcher uses {name}")
    return tuple(launches), entries


def _folded(module: str) -> str:
    """After MLIR's own simplifications, which find, say, that `x % 1` needs no `x`."""
    from cutlass._mlir import ir, passmanager

    with ir.Context(), ir.Location.unknown():
        parsed = ir.Module.parse(module)
        passmanager.PassManager.parse("builtin.module(canonicalize,cse,canonicalize)").run(parsed.operation)
        return str(parsed.operation.get_asm(print_generic_op_form=True))


def _parameters_read(module: str, entry: str) -> list[bool]:
    """False only where a parameter plainly has no effect. If more were dropped, the sizes will not agree."""
    functions = re.split(r'\n    (?=")', module.rpartition('\n  "func.func"')[0])
    (function,) = (each for each in functions if f'sym_name = "{entry}"' in each)
    header, _, body = function.partition("^bb0(")[2].partition("\n")
    needed = set()
    for _, result, name, listed, _ in reversed(_OPERATION.findall(body)):
        if not _PURE.match(name) or result.partition(":")[0] in needed:
            needed |= {each.partition("#")[0] for each in listed.split(", ")}
    return [name in needed for name in re.findall(r"(%arg\d+): ", header)]


def _argument(value: Any, kind: str) -> Argument:
    if isinstance(value, Slot):
        return Pointer(value.buffer)
    if kind not in _SCALARS:
        raise NoPlanError(f"its kernel takes a scalar of type {kind}")
    return scalar(value, _SCALARS[kind])
