"""Names for the ways in which bits go wrong. A name must explain every differing element."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from harness.core.buffers import poisoned
from harness.core.tolerance import differs
from harness.explain.difference import Difference
from harness.numerics import FORMATS, OVERFLOWS, Array, convert, format_of, is_nan, widen

UNWRITTEN = "unwritten elements"
_EXTENSIONS = {True: "sign extension (unsigned read as signed)", False: "zero extension (signed read as unsigned)"}


def pattern_of(found: Difference) -> str | None:
    if any(each.dtype.name not in FORMATS for each in (found.got, *found.operands)):
        return None
    with np.errstate(all="ignore"):
        return next(_by_class(found), None) or next(_by_hypothesis(found), None)


def is_subnormal(values: Array) -> Array:
    form, size = format_of(values), np.abs(widen(values))
    return np.asarray(form.is_float & (size > 0) & (size < 2.0**form.min_exponent))


def _by_class(found: Difference) -> Iterator[str]:
    form, at = format_of(found.got), found.differs
    got, expected = widen(found.got[at]), widen(found.expected[at])
    # One byte equals the poison by chance too often to tell.
    if found.got.itemsize * at.sum() >= 4 and poisoned(found.got[at]).all() and form.bits >= 8:
        yield UNWRITTEN
    if not form.is_float:
        return
    if (is_nan(got) & is_nan(expected)).all():
        yield "NaN payload only"
    if ((got == 0) & (expected == 0)).all():
        yield "zero sign only"
    if (np.isinf(expected) & (got == np.copysign(form.max, expected))).all():
        yield "saturated infinity"
    for source in (format_of(each) for each in (*found.operands, found.got) if format_of(each).is_float):
        top = 2.0 ** (math.frexp(source.max)[1] - 1)
        everywhere = np.abs(widen(found.expected))
        in_top = (everywhere >= top) & (everywhere <= source.max)
        if np.array_equal(in_top, at) and at.sum() > 1 and (np.isinf(got) | is_nan(got)).all():
            yield "lost top binade"
    for tiny in (is_subnormal(each) & (widen(found.expected) != 0) for each in (found.expected, *found.operands)):
        if np.array_equal(tiny, at) and (got == 0).all():
            yield "flush to zero"


def _by_hypothesis(found: Difference) -> Iterator[str]:
    """Each guess at what the kernel computes must give its whole output, and not only the part that differs."""
    for name, guess in _hypotheses(found):
        try:
            output = guess()
        except Exception:  # A reference need not work on other dtypes or on a sample.
            continue
        is_apt = output.shape == found.got.shape and _same(output, found.got)
        if is_apt and not (found.right is not None and _same(output, found.right)):
            yield name


def _same(a: Array, b: Array) -> bool:
    return not differs(a, b).any()


def _hypotheses(found: Difference) -> Iterator[tuple[str, Callable[[], Array]]]:
    form, operands = format_of(found.got), found.operands
    rules = OVERFLOWS if len(operands) == 1 else ()
    overflows = [each for each in rules if _same(convert(operands[0], form, overflow=each), found.expected)]
    is_cast = bool(overflows)
    compute = (lambda values: values[0]) if is_cast else found.reference
    if operands and compute and all(each.dtype.kind in "iu" for each in operands):
        was_unsigned = operands[0].dtype.kind == "u"
        flipped = [each.view(f"{'i' if was_unsigned else 'u'}{each.itemsize}") for each in operands]
        name = _EXTENSIONS[was_unsigned]
        yield name, lambda: convert(compute(flipped), form)
    if not is_cast:
        return
    (source,) = operands
    if source.itemsize == found.got.itemsize and form.bits >= 8:
        yield "bits copied instead of converted", lambda: source.view(form.dtype)
    if form.is_float and "ieee" in overflows:
        for each in ("saturate", "clamp"):
            yield "saturated overflow", _converter(source, form.name, overflow=each)
    for overflow in overflows if form.is_float else ():
        for via in (None, "float32"):
            truncated = _converter(source, form.name, overflow=overflow, via=via, rounding="toward-zero")
            yield "truncation for rounding", truncated
        for via in ("float32", "float16", "bfloat16"):
            yield "double rounding", _converter(source, form.name, overflow=overflow, via=via)


def _converter(source: Array, dtype: str, **policy: str | None) -> Callable[[], Array]:
    return lambda: convert(source, dtype, **policy)  # type: ignore[arg-type]
