"""Reads a launch plan out of the lowered host function. Whatever it does not know ends in NoPlanError."""

from typing import Any

from harness.backends.base import Slot
from harness.backends.tilelang_shared.signature import Signature, evaluate, tir
from harness.errors import NoPlanError
from harness.numerics import codes, convert, format_of
from harness.records import Argument, Buffer, Launch, Plan, Pointer, Scalar, TensorMap

_EXTENTS = [f"{kind}Idx.{axis}" for kind in ("block", "thread") for axis in "xyz"]
_MAX_LAUNCHES = 10_000


def read_plan(host_module: Any, device_module: Any, signature: Signature) -> tuple[Plan, tuple[str, ...]]:
    """The plan, and the names of its kernels."""
    functions = list(host_module.functions.values())
    if len(functions) != 1:
        raise NoPlanError("it has several host functions")
    reader = _Reader(device_module, signature)
    scopes: list[Any] = []

    def find_scope(node: Any) -> None:
        # What comes before this scope unpacks and checks the arguments, which `signature` has done already.
        if getattr(node, "attr_key", None) == "compute_scope":
            scopes.append(node.body)

    tir().stmt_functor.ir_transform(
        functions[0].body, find_scope, None, [tir().AttrStmt.__tvm_ffi_type_info__.type_key]
    )
    if len(scopes) != 1:
        raise NoPlanError("its host function has an unknown form")
    reader.run(scopes[0])
    return Plan(tuple(reader.buffers), tuple(reader.launches)), tuple(reader.kernels)


class _Reader:
    def __init__(self, device_module: Any, signature: Signature) -> None:
        self.kernels = dict(
            sorted((str(each.attrs["global_symbol"]), each) for each in device_module.functions.values())
        )
        self.buffers = list(signature.buffers)
        self.launches: list[Launch] = []
        self._named = dict(signature.names)
        self._local: dict[Any, Any] = {}
        if len(self._named) != len(signature.names):
            raise NoPlanError("two of its parameters share a name")

    def get(self, variable: Any) -> Any:
        return self._local[variable] if variable in self._local else self._named.get(variable.name)

    def _value(self, expression: Any) -> Any:
        value = evaluate(expression, self)
        if value is None:
            raise NoPlanError(f"its host code computes {expression}")
        return value

    def run(self, node: Any) -> None:
        kind = type(node).__name__
        if kind == "SeqStmt":
            for each in node.seq:
                self.run(each)
        elif kind == "For":
            first = self._value(node.min)
            for index in range(first, first + self._value(node.extent), self._value(node.step) if node.step else 1):
                self._local[node.loop_var] = index
                self.run(node.body)
        elif kind == "IfThenElse":
            if (branch := node.then_case if self._value(node.condition) else node.else_case) is not None:
                self.run(branch)
        else:
            self._step(kind, node)
            if hasattr(node, "body"):
                self.run(node.body)

    def _step(self, kind: str, node: Any) -> None:
        if kind in ("Bind", "LetStmt", "Evaluate"):
            value = self._call(node.value) if type(node.value).__name__ == "Call" else evaluate(node.value, self)
            if kind != "Evaluate":
                self._local[node.var] = value
        elif kind == "AllocBuffer":
            self._allocate(node.buffer.data, node.buffer.dtype, node.buffer.shape)
        elif kind == "Allocate":
            self._allocate(node.buffer_var, node.dtype, node.extents)
        elif kind == "AssertStmt":
            if not self._value(node.condition):
                raise NoPlanError("its host code rejects these inputs")
        elif kind not in ("AttrStmt", "DeclBuffer"):
            raise NoPlanError(f"its host code has a {kind}")

    def _allocate(self, variable: Any, dtype: Any, shape: Any) -> None:
        self._local[variable] = Slot(len(self.buffers))
        self.buffers.append(Buffer("scratch", format_of(str(dtype)).name, tuple(map(self._value, shape))))

    def _call(self, call: Any) -> int | None:
        name, arguments = getattr(call.op, "name_hint", None) or call.op.name.rpartition(".")[2], list(call.args)
        if name in ("tvm_call_packed", "call_extern"):
            name = arguments.pop(0).value
        if name in self.kernels:
            self._launch(name, arguments)
        elif name == "__tvm_tensormap_create_tiled":
            self._local[arguments[0]] = self._tensor_map(*map(self._value, arguments[1:]))
        elif name == "tvm_stack_alloca":
            return None
        elif name != "__tvm_set_device":
            return self._value(call)  # type: ignore[no-any-return]
        return 0

    def _tensor_map(self, element_type: int, rank: int, slot: Slot, *rest: int) -> TensorMap:
        shape, strides, box, element_strides = (rest[part * rank : (part + 1) * rank] for part in range(4))
        return TensorMap(slot.buffer, element_type, shape, strides[1:], box, element_strides, *rest[4 * rank :])

    def _launch(self, name: str, arguments: list[Any]) -> None:
        kernel = self.kernels[name]
        values = [self._value(each) for each in arguments]
        tags = next((list(value) for key, value in kernel.attrs.items() if key.endswith("kernel_launch_params")), [])
        shared = [tag for tag in tags if tag.endswith("use_dyn_shared_memory")]
        extra = set(tags) - {*_EXTENTS, *shared} | {"cluster_dims"} & set(kernel.attrs.keys())
        if extra or len(values) != len(kernel.params) + len(tags) or len(self.launches) == _MAX_LAUNCHES:
            raise NoPlanError(f"its launch needs {', '.join(sorted(extra)) or 'more than a plan holds'}")
        settings = dict(zip(tags, values[len(kernel.params) :], strict=True))
        extents = tuple(settings.get(tag, 1) for tag in _EXTENTS)
        self.launches.append(
            Launch(
                entry=list(self.kernels).index(name),
                arguments=tuple(map(_argument, kernel.params, values)),
                grid=extents[:3],
                block=extents[3:],
                shared_bytes=settings[shared[0]] if shared else 0,
            )
        )


def _argument(parameter: Any, value: Any) -> Argument:
    if isinstance(value, Slot):
        return Pointer(value.buffer)
    if isinstance(value, TensorMap):
        return value
    form = format_of(str(parameter.dtype))
    return Scalar(form.name, int(codes(convert([value], form))[0]))
