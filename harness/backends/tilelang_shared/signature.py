"""Matches a PrimFunc's parameters with a cell's inputs, and binds its symbolic shapes."""

import itertools
import math
from dataclasses import dataclass
from functools import cache
from typing import Any

from harness.backends.base import Slot, strides_of
from harness.core import Buffer, Input, Inputs
from harness.core.errors import GoldenError, NoPlanError
from harness.core.tensors import check_size
from harness.numerics import format_of


@dataclass(frozen=True)
class Signature:
    """`names` gives each variable's value by name, since lowering makes new variables of the same names."""

    buffers: tuple[Buffer, ...]
    arguments: list[Any]
    names: list[tuple[str, Any]]

    @property
    def key(self) -> object:
        return self.buffers, repr(self.arguments)


@cache
def tir() -> Any:
    from tilelang import tvm

    return getattr(tvm, "tirx", None) or tvm.tir


def variables_in(expression: Any) -> list[Any]:
    found: list[Any] = []
    tir().stmt_functor.post_order_visit(expression, found.append)
    return [node for node in found if isinstance(node, tir().Var)]


def evaluate(expression: Any, values: Any) -> Any:
    """A number, or None. `values.get` gives that of a variable."""
    if isinstance(expression, tir().IntImm | tir().FloatImm):
        return expression.value
    if isinstance(expression, tir().Var):
        return values.get(expression)
    from tilelang import tvm

    known = {variable: values.get(variable) for variable in variables_in(expression)}
    if not all(isinstance(value, int | float) for value in known.values()):
        return None
    constants = {variable: tir().const(value, variable.dtype) for variable, value in known.items()}
    folded = tvm.arith.Analyzer().simplify(tir().stmt_functor.substitute(expression, constants))
    return folded.value if isinstance(folded, tir().IntImm | tir().FloatImm) else None


def bind(function: Any, inputs: Inputs, out_idx: list[int]) -> Signature:
    declared = [function.buffer_map.get(parameter, parameter) for parameter in function.params]
    for first, second in itertools.combinations(function.buffer_map.values(), 2):
        if first.data.same_as(second.data):
            raise GoldenError(
                f"two parameters share one T.Tensor object, as {first.name}: write T.Tensor(...) for each"
            )
    matched = _match(declared, inputs, out_idx)
    values: dict[Any, Any] = {}
    for parameter, (position, given) in zip(declared, matched, strict=True):
        if given.is_none and not isinstance(parameter, tir().Var):
            values[parameter] = None
            continue
        if isinstance(parameter, tir().Var) != (given.role == "scalar") or given.is_none:
            kind = "a scalar" if isinstance(parameter, tir().Var) else "a tensor"
            raise GoldenError(f"the kernel takes {kind} as {parameter.name}, but {_describe(position, given)}")
        if given.role == "scalar":
            values[parameter] = _scalar(parameter, position, given)
    for parameter, (_, given) in zip(declared, matched, strict=True):
        if given.role != "scalar" and given.value is not None:
            _solve(parameter.shape, given.value.shape, values)
            is_broadcast = given.role in ("in", "inout") and strides_of(given.value)
            if is_broadcast or all(stride > 0 for stride in given.value.strides):
                _solve(parameter.strides, [stride // given.value.itemsize for stride in given.value.strides], values)

    buffers: list[Buffer] = []
    arguments, names = [], []
    for parameter, (position, given) in zip(declared, matched, strict=True):
        if given.role == "scalar":
            arguments.append(values[parameter])
        else:
            arguments.append(Slot(len(buffers)))
            names.append((parameter.data.name, arguments[-1]))
            buffers.append(_buffer(parameter, position, given, values))
    return Signature(tuple(buffers), arguments, names + [(variable.name, value) for variable, value in values.items()])


def check_launcher_can_bind(function: Any, returned: list[int], *, computes_shapes: bool) -> None:
    """`bind` solves for more than a launcher does, which reads each symbol straight off an argument.

    A launcher allocates dense outputs, and only some can work out an extent such as `2 * n`.
    """
    buffers = {at: function.buffer_map[each] for at, each in enumerate(function.params) if each in function.buffer_map}
    readable = {each for each in function.params if each not in function.buffer_map}
    needed = set()
    for index, buffer in buffers.items():
        for each in (each for each in (*buffer.shape, *buffer.strides) if not isinstance(each, tir().IntImm)):
            needed |= set(variables_in(each))
            if index not in returned and isinstance(each, tir().Var):
                readable.add(each)
        if index in returned:
            is_plain = all(isinstance(each, tir().IntImm | tir().Var) for each in buffer.shape)
            if not buffer.shape or not (is_plain or computes_shapes):
                raise NoPlanError(f"its launcher may not know how to allocate {buffer.name}")
        if not (isinstance(buffer.elem_offset, tir().IntImm) and buffer.elem_offset.value == 0):
            raise NoPlanError(f"{buffer.name} has an offset")
    if unknown := needed - readable:
        raise NoPlanError(f"its launcher would have to solve for {min(each.name for each in unknown)}")


def _match(declared: list[Any], inputs: Inputs, out_idx: list[int]) -> list[tuple[int | None, Input]]:
    outputs = set(out_idx)
    waiting = list(enumerate(inputs.arguments))
    taken = f"({', '.join(each.name for each in declared)})" + (f" with out_idx={sorted(outputs)}" if outputs else "")
    mismatch = GoldenError(f"the kernel takes {taken}, but inputs returned {len(waiting)} values")
    matched: list[tuple[int | None, Input]] = []
    for index in range(len(declared)):
        if waiting and (index not in outputs or waiting[0][1].is_made):
            matched.append(waiting.pop(0))
        elif index in outputs or not outputs:
            matched.append((None, Input("out", None)))
        else:
            raise mismatch
    if waiting:
        raise mismatch
    if not any(given.role in ("out", "inout") for _, given in matched):
        raise GoldenError("every parameter of the kernel is an input: mark what it writes with inputs.inout(array)")
    return matched


def _describe(position: int | None, given: Input) -> str:
    if position is None:
        return "inputs returned nothing for it"
    if given.role == "scalar" or given.value is None:
        return f"input {position} is {'an output' if given.is_made else repr(given.value)}"
    return f"input {position} is {given.value.dtype.name}{list(given.value.shape)}"


def _scalar(parameter: Any, position: int | None, given: Input) -> Any:
    form = format_of(str(parameter.dtype))
    if form.is_float:
        return float(given.value)
    if not (form.min <= given.value <= form.max and given.value == int(given.value)):
        raise GoldenError(f"the kernel takes {form.name} as {parameter.name}, but {_describe(position, given)}")
    return int(given.value)


def _solve(expressions: Any, actual: Any, values: dict[Any, Any]) -> None:
    """Bind the one unknown of each extent, which may be scaled and shifted, as in `2 * n + 1`."""
    for expression, value in zip(expressions, actual, strict=False):
        if isinstance(expression, tir().IntImm):
            continue
        unknown = [variable for variable in variables_in(expression) if variable not in values]
        if len(unknown) == 1:
            offset, at_one = (evaluate(expression, values | {unknown[0]: guess}) for guess in (0, 1))
            if offset is not None and at_one != offset:
                values[unknown[0]] = (value - offset) // (at_one - offset)


def _buffer(parameter: Any, position: int | None, given: Input, values: dict[Any, Any]) -> Buffer:
    form = format_of(str(parameter.dtype))
    shape = tuple(evaluate(extent, values) for extent in parameter.shape)
    if None in shape and given.value is None:
        raise GoldenError(f"the inputs do not tell the shape of {parameter.name}: add inputs.out(shape, dtype)")
    if given.value is not None and (format_of(given.value) is not form or given.value.shape != shape):
        taken = f"{parameter.name} as {form.name}{list(shape)}"
        raise GoldenError(f"the kernel takes {taken}, but {_describe(position, given)}")
    check_size(math.prod(shape) * form.dtype.itemsize, parameter.name)
    dense = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    _solve(parameter.strides, dense, values)
    strides = tuple(evaluate(stride, values) for stride in parameter.strides) or dense
    source = None if given.is_made else position
    return Buffer(given.role, form.name, shape, source, None if strides == dense else strides)  # type: ignore[arg-type]
