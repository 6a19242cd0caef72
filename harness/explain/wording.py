"""Puts a difference into a few lines."""

from collections.abc import Iterator, Sequence

import numpy as np

from harness.core import Plot
from harness.explain.difference import Difference
from harness.explain.patterns import is_subnormal
from harness.numerics import FORMATS, Array, codes, format_of, is_nan, ulp_distance, widen

SIMULATED = "simulated on the CPU"
_MOST_GROUPS = 4
_SLICES = 48


def number(values: Array, index: int) -> str:
    return _numbers(values[index : index + 1])[0]


def _numbers(values: Array) -> list[str]:
    """The shortest digits that tell each value from its neighbours."""
    if values.dtype.name not in FORMATS or values.dtype.kind == "b":
        return list(map(str, codes(values) if values.dtype.kind == "b" else values))
    if not format_of(values).is_float:
        return list(map(str, widen(values)))

    def text(exact: float) -> str:
        if abs(exact) < 2**24 and exact == round(exact):
            return f"{exact:.0f}"
        return str(exact if values.itemsize == 8 else np.float32(exact))

    return list(map(text, widen(values)))


def with_bits(values: Array, index: int) -> str:
    return f"{number(values, index)} (0x{int(codes(values)[index]):0{2 * values.itemsize}x})"


def listing(names: Sequence[str], most: int = 4) -> str:
    return " ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def in_variants(names: Sequence[str], total: int) -> str:
    if total == 1:
        return ""
    return f" in all {total} variants" if len(names) == total else f" in {listing(names)}"


def output_label(output: int | str) -> str:
    return output if isinstance(output, str) else f"output {output}"


def extent(found: Difference) -> str:
    return f"{found.count:,} of {found.total:,} elements of {output_label(found.output)}"


def classes(found: Difference) -> Iterator[tuple[str, Array]]:
    """The differing elements by the class of their inputs, each in the first class that fits."""
    left = found.differs.copy()
    with np.errstate(all="ignore"):
        for name, mask in _class_masks(found):
            if (chosen := left & mask).any():
                left &= ~chosen
                yield name, np.flatnonzero(chosen)
    if left.any():
        yield "", np.flatnonzero(left)


def _class_masks(found: Difference) -> Iterator[tuple[str, Array]]:
    floats = [each for each in found.operands if format_of(each).is_float]
    for name, test in (("NaN", is_nan), ("inf", lambda each: np.isinf(widen(each))), ("subnormal", is_subnormal)):
        yield from [(name, np.logical_or.reduce([test(each) for each in floats]))] if floats else []
    if len(found.operands) == 1 and (form := format_of(found.got)).is_float:
        yield "overflow", np.abs(widen(found.operands[0]).astype(np.float64)) > form.max
    if whole := [each for each in found.operands if format_of(each).kind == "int"]:
        yield "top bit set", np.logical_or.reduce([codes(each) >> (format_of(each).bits - 1) != 0 for each in whole])


def group_lines(found: Difference, expected_is: str = "") -> list[str]:
    """One line for each class: how many, their range, and an example. `expected_is` names a third party."""
    groups = list(classes(found))
    lines = [_group_line(found, name, members, expected_is) for name, members in groups[:_MOST_GROUPS]]
    return lines + [f"and {len(groups) - _MOST_GROUPS} more classes"] * (len(groups) > _MOST_GROUPS)


def _group_line(found: Difference, name: str, members: Array, expected_is: str) -> str:
    first = int(members[0])
    if found.operands:
        wide = widen(found.operands[0])[members]
        low, high = (number(found.operands[0], int(members[pick(wide)])) for pick in (np.argmin, np.argmax))
        span = f"input {low}" if low == high else f"inputs {low} to {high}"
        example = "input " + ", ".join(with_bits(each, first) for each in found.operands)
    else:
        low, high = (_index(found, int(members[end])) for end in (0, -1))
        span, example = f"at {low}" if low == high else f"from {low} to {high}", f"element {low}"
    columns = [("old", found.old), ("right", found.right), (expected_is, found.expected if expected_is else None)]
    held = [f"{label} {with_bits(array, first)}" for label, array in columns if array is not None]
    count = round(float(found.weights[members].sum()))
    values = ", ".join([with_bits(found.got, first), *held])
    # The example says all that there is to say of one element.
    lead = ", ".join(filter(None, [name, f"{count:,} {span}" if count > 1 else ""]))
    return f"{lead}{': ' if lead else ''}{example} gives {values}{_distance(found, members)}"


def _index(found: Difference, member: int) -> str:
    return str([int(each) for each in np.unravel_index(found.positions[member], found.shape)])


def _distance(found: Difference, members: Array) -> str:
    got, expected = found.got[members], found.expected[members]
    if got.dtype.name not in FORMATS or not format_of(got).is_float:
        return ""
    distances = ulp_distance(got, expected)[~(is_nan(got) | is_nan(expected))]
    if not distances.size:
        return ""
    return f"; {'up to ' if distances.min() < distances.max() else ''}{int(distances.max()):,} ULP"


def plot(found: Difference) -> Plot:
    """Along the first input's values where the kernel is elementwise, and along the output otherwise."""
    order = np.argsort(widen(found.operands[0]), kind="stable") if found.operands else np.arange(found.positions.size)
    (size, rest), numbers = divmod(order.size, _SLICES), np.arange(min(_SLICES, order.size))
    starts = numbers * size + np.minimum(numbers, rest)
    counts = list(map(round, np.add.reduceat((found.weights * found.differs)[order], starts).tolist()))
    matrix = ([each for each in found.shape if each > 1], list(found.map)) if found.map else ()
    if found.operands:
        return Plot("input 0", _numbers(found.operands[0][order[starts]]), counts, *matrix)
    return Plot("element", [_index(found, int(each)) for each in order[starts]], counts, *matrix)
