"""What an input generator returned, in one form."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from harness.core.errors import GoldenError
from harness.core.tensors import Tensors, as_array, check_size, content_digest, is_tensor
from harness.numerics import Array, format_of

NOT_REPEATABLE = "the input generator gave different values on a second call: seed it, or use harness.inputs"


@dataclass(frozen=True, eq=False)
class Input:
    """One argument. That of an `out`, a `scratch` or a `sweep` tells only a shape and a dtype. A scalar may be None."""

    role: Literal["in", "inout", "out", "scratch", "scalar", "sweep"]
    value: Any

    @property
    def is_made(self) -> bool:
        """Whether the kernel fills it, from nothing."""
        return self.role in ("out", "scratch")

    @property
    def is_none(self) -> bool:
        return self.role == "scalar" and self.value is None


@dataclass(frozen=True, eq=False)
class Inputs:
    arguments: tuple[Input, ...]

    @classmethod
    def of(cls, returned: Any) -> "Inputs":
        if returned is None:
            raise GoldenError("the input generator returned None: return a list of the kernel's arguments")
        items = returned if isinstance(returned, list | tuple) else [returned]
        inputs = cls(tuple(_given(item, position) for position, item in enumerate(items)))
        check_size(sum(array.nbytes for array in inputs.tensors.values()), "the inputs")
        marked = [each.value for each in inputs.arguments if each.is_made and each.value is not None]
        check_size(sum(each.nbytes for each in marked), "the outputs")
        return inputs

    @property
    def values(self) -> list[Any]:
        """What a reference receives."""
        return [given.value for given in self.arguments if not given.is_made]

    @property
    def is_sweep(self) -> bool:
        return any(given.role == "sweep" for given in self.arguments)

    @cached_property
    def tensors(self) -> Tensors:
        return {
            input_name(position): given.value[:0] if given.role == "sweep" else np.asarray(given.value)
            for position, given in enumerate(self.arguments)
            if not (given.is_made or given.is_none)
        }

    @cached_property
    def digest(self) -> str:
        return content_digest(self.tensors)


def input_name(position: int) -> str:
    return f"in{position}"


def output_name(position: int) -> str:
    return f"out{position}"


def _given(item: Any, position: int) -> Input:
    if isinstance(item, bool | int | float | np.generic | None):
        return Input("scalar", item)
    if not isinstance(item, Input):
        if not is_tensor(item):
            raise GoldenError(f"input {position} is a {type(item).__name__}: return arrays, tensors, scalars or None")
        item = Input("in", as_array(item, "the inputs"))
    if item.value is None:
        return Input(item.role, None)
    format_of(item.value)
    return Input(item.role, _read_only(item.value))


def _read_only(array: Array) -> Array:
    # A reference that changed its arguments would change what is stored as the inputs.
    view = array.view()
    view.setflags(write=False)
    return view
