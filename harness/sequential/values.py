"""Exact arithmetic. A result that would be rounded or would overflow has no meaning, so no order of work matters."""

import ast
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.numerics import FORMATS, Array, convert, widen

# Values are held as float64, which is exact for sums of these.
_FINEST, _LARGEST = 2.0**-12, 2.0**40


class UndefinedError(Exception):
    """The kernel has no one result, or uses what is not known here."""

    statement: ast.stmt | None = None


def require(holds: Any, otherwise: str) -> None:
    if not (holds.all() if isinstance(holds, np.ndarray) else holds):
        raise UndefinedError(otherwise)


@dataclass(frozen=True)
class Value:
    """One number for all lanes, or one for each. A Python literal takes the type of what it meets."""

    data: Array
    dtype: str
    is_literal: bool = False

    @property
    def is_float(self) -> bool:
        return FORMATS[self.dtype].is_float


def literal(number: Any) -> Value:
    dtype = "bool" if isinstance(number, bool) else "int32" if isinstance(number, int) else "float32"
    return Value(np.array(float(number)), dtype, is_literal=True)


def _precision(dtype: str) -> int:
    # float64 gets no more than float32, so that its products are exact here.
    return min(FORMATS[dtype].mantissa, FORMATS["float32"].mantissa) + 1


def fits(data: Array, dtype: str) -> Array:
    form = FORMATS[dtype]
    within = (data >= max(form.min, -_LARGEST)) & (data <= min(form.max, _LARGEST))
    if not form.is_float:
        return np.asarray(within & (data == np.rint(data)))
    steps = data / max(_FINEST, 2.0 ** (form.min_exponent - form.mantissa))
    digits = np.frexp(data)[0] * 2.0 ** _precision(dtype)
    return np.asarray(within & (steps == np.rint(steps)) & (digits == np.rint(digits)))


def exact(data: Array, dtype: str, active: Any = True) -> Array:
    """Lanes that are not `active` may hold anything."""
    require(fits(data, dtype) | np.logical_not(active), f"a value is not exact in {dtype}")
    return data


def grain(data: Array) -> float:
    """The largest power of two, up to 1, that divides all."""
    size = 1.0
    while size > _FINEST and np.any(data / size != np.rint(data / size)):
        size /= 2
    return size


def check_sum(magnitudes: Array, step: float, dtype: str) -> None:
    """Terms that are multiples of `step`, and whose magnitudes have these sums, must add up exactly in any order."""
    form = FORMATS[dtype]
    most = min(form.max, _LARGEST, step * 2.0 ** _precision(dtype) if form.is_float else _LARGEST)
    require(magnitudes <= most, f"a sum is not exact in {dtype} in every order")


def cast(data: Array, source: str, dtype: str, active: Any = True) -> Array:
    """The one place that may round: from a float, in a single step."""
    if dtype == "bool":
        return np.asarray(data != 0, float)
    if source == dtype:
        return data
    if FORMATS[source].is_float and not FORMATS[dtype].is_float:
        require((data >= 0) | FORMATS[dtype].signed | np.logical_not(active), "a negative float becomes unsigned")
        data = np.trunc(data)
    elif FORMATS[source].is_float and not fits(data, dtype).all():
        require((np.abs(data) <= FORMATS[dtype].max) | np.logical_not(active), f"a value is too large for {dtype}")
        data = widen(convert(np.atleast_1d(data), dtype)).astype(float).reshape(data.shape)
    return exact(data, dtype, active)


def _common_type(operands: list[Value]) -> str:
    """Never a wider one than a compiler may choose."""
    typed = [each for each in operands if not each.is_literal] or operands
    if not any(each.is_float for each in typed):
        typed += [each for each in operands if each.is_float]
    forms = {FORMATS[each.dtype] for each in typed}
    floats = [each for each in forms if each.is_float]
    require(len({each.bits for each in floats}) == len(floats), "it mixes two floats of one width")
    return max(forms, key=lambda each: (each.is_float, each.kind != "bool", each.bits, not each.signed)).name


@dataclass(frozen=True)
class Operator:
    """It takes the `kinds` of format. Where `domain` is false of the operands, it is undefined."""

    function: Callable[..., Any]
    kinds: str = "int float"
    gives_bool: bool = False
    domain: Callable[..., Any] | None = None

    def apply(self, operands: list[Value], active: Array) -> Value:
        dtype, is_literal = _common_type(operands), all(each.is_literal for each in operands)
        require(FORMATS[dtype].kind in self.kinds, f"it is no operation on {dtype}")
        data = [each.data for each in operands]
        for each in (each for each in operands if each.is_literal or each.dtype != dtype):
            exact(each.data, dtype, active)
        if self.domain:
            require(self.domain(FORMATS[dtype], *data) | ~active, "an operand is outside its domain")
        result = np.asarray(self.function(*data), float)
        if self.gives_bool:
            return Value(result, "bool", is_literal)
        # Zeros, so that no NaN of an idle lane travels on.
        return Value(exact(np.nan_to_num(result) if self.domain else result, dtype, active), dtype, is_literal)


def on_bits(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *data, **options: function(*(each.astype(np.int64) for each in data), **options)


def _divides(_form: Any, _a: Array, b: Array) -> Any:
    return b != 0


def _shifts(form: Any, a: Array, b: Array) -> Any:
    return (b >= 0) & (b < min(form.bits, 20))


def _has_a_root(_form: Any, a: Array) -> Any:
    return (a >= 0) & (np.sqrt(np.abs(a)) ** 2 == a)


_ANY = "bool int float"
_COMPARISONS: dict[str, Any] = {"Eq": np.equal, "NotEq": np.not_equal, "Lt": np.less, "LtE": np.less_equal}
_COMPARISONS |= {"Gt": np.greater, "GtE": np.greater_equal}
# By the name of Python's node, or of TileLang's function.
OPERATORS = {
    **{name: Operator(function, _ANY, gives_bool=True) for name, function in _COMPARISONS.items()},
    "Add": Operator(np.add),
    "Sub": Operator(np.subtract),
    "Mult": Operator(np.multiply),
    "USub": Operator(np.negative),
    "Div": Operator(np.divide, "float", domain=_divides),
    "FloorDiv": Operator(np.floor_divide, "int", domain=_divides),
    "Mod": Operator(np.mod, "int", domain=_divides),
    "BitAnd": Operator(on_bits(np.bitwise_and), "bool int"),
    "BitOr": Operator(on_bits(np.bitwise_or), "bool int"),
    "BitXor": Operator(on_bits(np.bitwise_xor), "bool int"),
    "Invert": Operator(on_bits(np.invert), "int"),
    "LShift": Operator(lambda a, b: a * 2.0**b, "int", domain=lambda form, a, b: _shifts(form, a, b) & (a >= 0)),
    "RShift": Operator(lambda a, b: np.floor(a / 2.0**b), "int", domain=_shifts),
    "Not": Operator(np.logical_not, "bool", gives_bool=True),
    "T.max": Operator(np.maximum),
    "T.min": Operator(np.minimum),
    "T.abs": Operator(np.abs),
    "T.clamp": Operator(np.clip, domain=lambda _form, _a, low, high: low <= high),
    "T.floordiv": Operator(np.floor_divide, "int", domain=_divides),
    "T.floormod": Operator(np.mod, "int", domain=_divides),
    "T.truncdiv": Operator(lambda a, b: np.trunc(a / b), "int", domain=_divides),
    "T.truncmod": Operator(np.fmod, "int", domain=_divides),
    "T.ceildiv": Operator(lambda a, b: np.ceil(a / b), "int", domain=_divides),
    "T.floor": Operator(np.floor, "float"),
    "T.ceil": Operator(np.ceil, "float"),
    "T.trunc": Operator(np.trunc, "float"),
    "T.sqrt": Operator(np.sqrt, "float", domain=_has_a_root),
    "T.popcount": Operator(on_bits(np.bitwise_count), "int", domain=lambda _form, a: a >= 0),
}
