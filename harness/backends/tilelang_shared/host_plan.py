"""Reads a launch plan out of the lowered host function. Whatever it does not know ends in NoPlanError."""

import operator
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from harness.backends.base import Slot, scalar
from harness.backends.tilelang_shared import allowed
from harness.backends.tilelang_shared.signature import Signature, tir
from harness.core import Buffer, Launch, Plan
from harness.core.errors import NoPlanError
from harness.core.records import Argument, Pointer, TensorMap
from harness.numerics import FORMATS, format_of

_EXTENTS = [f"{kind}Idx.{axis}" for kind in ("block", "thread") for axis in "xyz"]
_CLUSTER = [f"tir.cluster_dim_{axis}" for axis in "xyz"]
_MAX_LAUNCHES = 10_000
_SERIAL, _UNROLLED = 0, 3
_DIVISIONS = {"Div": operator.floordiv, "Mod": operator.mod, "FloorDiv": operator.floordiv, "FloorMod": operator.mod}
_OPERATIONS: dict[str, Any] = {
    **{name: getattr(operator, name.lower()) for name in ("Add", "Sub", "Mul", "EQ", "NE", "LT", "LE", "GT", "GE")},
    **{"And": operator.and_, "Or": operator.or_, "Min": min, "Max": max},
    **_DIVISIONS,
}


@dataclass(frozen=True)
class HostCode:
    """`kernels` names the plan's entries. `passed` has, for each launch, the variables that it passes, or None.

    `is_straight` says that there is no loop and no branch, and no value that is named before it is used.
    """

    plan: Plan
    kernels: tuple[str, ...]
    passed: list[list[str | None]]
    is_straight: bool


def read_host_code(host_module: Any, device_module: Any, signature: Signature) -> HostCode:
    functions = list(host_module.functions.values())
    if len(functions) != 1:
        raise NoPlanError("it has several host functions")
    for function in (*functions, *device_module.functions.values()):
        allowed.check("function attribute", function.attrs.keys(), allowed.ATTRIBUTES)
    reader = _Reader(device_module, signature)
    scopes: list[Any] = []

    def visit(node: Any) -> Any:
        # What lies around this scope unpacks and checks the arguments, which `signature` has done already.
        if getattr(node, "attr_key", None) == "compute_scope":
            scopes.append(node.body)
            return node
        if type(node).__name__ == "Evaluate" and type(node.value).__name__ == "Call":
            strays.append(_callee(node.value)[0])
        return None

    strays: list[str] = []
    kinds = [each.__tvm_ffi_type_info__.type_key for each in (tir().AttrStmt, tir().Evaluate)]
    tir().stmt_functor.ir_transform(functions[0].body, visit, None, kinds)
    allowed.check("host call", strays, allowed.BOOKKEEPING)
    if len(scopes) != 1:
        raise NoPlanError("its host function has an unknown form")
    reader.run(scopes[0])
    plan = Plan(tuple(reader.buffers), tuple(reader.launches))
    return HostCode(plan, tuple(reader.kernels), reader.passed, reader.is_straight)


def _callee(call: Any) -> tuple[str, list[Any]]:
    name, arguments = getattr(call.op, "name_hint", None) or call.op.name.rpartition(".")[2], list(call.args)
    return (arguments[0].value, arguments[1:]) if name in ("tvm_call_packed", "call_extern") else (name, arguments)


class _Reader:
    def __init__(self, device_module: Any, signature: Signature) -> None:
        functions = device_module.functions.values()
        self.kernels = dict(sorted((str(each.attrs["global_symbol"]), each) for each in functions))
        self.buffers = list(signature.buffers)
        self.launches: list[Launch] = []
        self.passed: list[list[str | None]] = []
        self.is_straight = True
        self._named = dict(signature.names)
        self._local: dict[Any, Any] = {}
        if len(self._named) != len(signature.names):
            raise NoPlanError("two of its parameters share a name")

    def _value(self, node: Any) -> Any:
        """Only arithmetic on which Python, C and TVM agree: on integers, with no overflow and no negative quotient."""
        kind, value = type(node).__name__, None
        if kind == "IntImm":
            return node.value
        if isinstance(node, tir().Var):
            value = self._local[node] if node in self._local else self._named.get(node.name)
        elif (form := FORMATS.get(str(node.dtype))) and not form.is_float:
            value = self._compute(kind, node)
            value = value if isinstance(value, int) and form.min <= value <= form.max else None
        if value is None:
            raise NoPlanError(f"its host code computes {node}")
        return value

    def _compute(self, kind: str, node: Any) -> Any:
        if kind == "Cast":
            return self._value(node.value)
        if kind == "Not":
            return not self._value(node.a)
        if kind == "Select":
            return self._value(node.true_value if self._value(node.condition) else node.false_value)
        if kind in _OPERATIONS:
            a, b = self._value(node.a), self._value(node.b)
            if isinstance(a, int) and isinstance(b, int) and (kind not in _DIVISIONS or (a >= 0 and b > 0)):
                return _OPERATIONS[kind](a, b)
        return None

    def run(self, node: Any) -> None:
        kind = type(node).__name__
        if kind == "SeqStmt":
            for each in node.seq:
                self.run(each)
        elif kind == "For" and int(node.kind) in (_SERIAL, _UNROLLED):
            self.is_straight = False
            first, step = self._value(node.min), 1 if node.step is None else self._value(node.step)
            if step < 1 or self._value(node.extent) > step * _MAX_LAUNCHES:
                raise NoPlanError("its host code has a loop that counts down, or is too long")
            for index in range(first, first + self._value(node.extent), step):
                self._local[node.loop_var] = index
                self.run(node.body)
        elif kind == "IfThenElse":
            is_taken = self._value(node.condition)
            # Then a launcher that ignores the branch does the same.
            self.is_straight &= bool(is_taken) and node.else_case is None
            if (branch := node.then_case if is_taken else node.else_case) is not None:
                self.run(branch)
        else:
            self._step(kind, node)
            if hasattr(node, "body"):
                self.run(node.body)

    def _step(self, kind: str, node: Any) -> None:
        if kind in ("Bind", "LetStmt", "Evaluate"):
            is_call = type(node.value).__name__ == "Call"
            value = self._call(node.value) if is_call else self._value(node.value)
            if kind != "Evaluate":
                self._local[node.var] = value
                self.is_straight &= is_call
        elif kind == "AllocBuffer":
            self._allocate(node.buffer.data, node.buffer.dtype, node.buffer.shape)
        elif kind == "Allocate":
            self._allocate(node.buffer_var, node.dtype, node.extents)
        elif kind == "AssertStmt":
            if not self._value(node.condition):
                raise NoPlanError("its host code rejects these inputs")
        elif kind == "AttrStmt":
            allowed.check("host attribute", [node.attr_key], allowed.HINTS)
        elif kind != "DeclBuffer":
            raise NoPlanError(f"its host code has a {kind}")

    def _allocate(self, variable: Any, dtype: Any, shape: Any) -> None:
        if variable.type_annotation.storage_scope != "global" or str(dtype) not in FORMATS:
            raise NoPlanError(f"its host code allocates {variable.name} for itself")
        self._local[variable] = Slot(len(self.buffers))
        self.buffers.append(Buffer("scratch", format_of(str(dtype)).name, tuple(map(self._value, shape))))

    def _call(self, call: Any) -> int | None:
        name, arguments = _callee(call)
        if name in self.kernels:
            self._launch(name, arguments)
        elif name == "__tvm_tensormap_create_tiled":
            self._local[arguments[0]] = self._tensor_map(*map(self._value, arguments[1:]))
        elif name == "tvm_stack_alloca":
            return None
        elif name != "__tvm_set_device":
            raise NoPlanError(f"its host code calls {name}")
        return 0

    def _tensor_map(self, element_type: int, rank: int, slot: Slot, *rest: int) -> TensorMap:
        shape, strides, box, element_strides = (rest[part * rank : (part + 1) * rank] for part in range(4))
        return TensorMap(slot.buffer, element_type, shape, strides[1:], box, element_strides, *rest[4 * rank :])

    def _launch(self, name: str, arguments: list[Any]) -> None:
        kernel = self.kernels[name]
        values = [self._value(each) for each in arguments]
        tags = next((list(value) for key, value in kernel.attrs.items() if key.endswith("kernel_launch_params")), [])
        shared = [tag for tag in tags if tag.endswith("use_dyn_shared_memory")]
        # The launcher goes by the kernel's attributes, and reads a cluster's extents first.
        is_cooperative = bool(int(kernel.attrs.get("use_cooperative_groups", 0)))
        clustered = _CLUSTER if "cluster_dims" in kernel.attrs and tags[:3] == _CLUSTER else []
        extra = set(tags) - {*_EXTENTS, *shared, *clustered}
        if extra or len(values) != len(kernel.params) + len(tags) or len(self.launches) == _MAX_LAUNCHES:
            raise NoPlanError(f"its launch needs {', '.join(sorted(extra)) or 'more than a plan holds'}")
        settings = dict(zip(tags, values[len(kernel.params) :], strict=True))
        extents = tuple(settings.get(tag, 1) for tag in _EXTENTS)
        if min(extents) < 1:
            raise NoPlanError("it launches no thread")
        self.passed.append([getattr(each, "name", None) for each in arguments[: len(kernel.params)]])
        passed, shared_bytes = tuple(map(_argument, kernel.params, values)), settings[shared[0]] if shared else 0
        cluster = tuple(max(1, settings[tag]) for tag in clustered) or None
        # TileLang lets a cluster start before the launch ahead of it has ended, and makes no such launch cooperative.
        may_start_early = "cluster_dims" in kernel.attrs or "has_cuda_pdl_sync" in kernel.attrs
        if (may_start_early and is_cooperative) or ("cluster_dims" in kernel.attrs and not cluster):
            raise NoPlanError("its cluster or dependent launch is cooperative too, or has an unknown form")
        launch = Launch(list(self.kernels).index(name), passed, extents[:3], extents[3:], shared_bytes, cluster)
        is_dependent = may_start_early and bool(self.launches)
        self.launches.append(replace(launch, is_cooperative=is_cooperative, is_dependent=is_dependent))


def _argument(parameter: Any, value: Any) -> Argument:
    if isinstance(value, Slot):
        return Pointer(value.buffer)
    if isinstance(value, TensorMap):
        return value
    form = format_of(str(parameter.dtype))
    return scalar(value, form.name)
