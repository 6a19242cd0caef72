"""Float literals by name."""

import math

from harness import numerics


def literal(name, dtype):
    """As a Python float that `dtype` holds exactly, unless it is called inexact."""
    form = numerics.format_of(dtype)
    smallest = 2.0 ** (form.min_exponent - form.mantissa)
    named = {
        "zero": 0.0,
        "minus_zero": -0.0,
        "one": 1.0,
        "inexact": 0.1,
        "subnormal": 3 * smallest,
        "largest": form.max,
    }
    named["inexact_subnormal"] = max(2.0**form.min_exponent / 117, 1.3 * smallest)
    return (named | {"inf": math.inf, "minus_inf": -math.inf, "nan": math.nan, "lowest": -form.max})[name]
