"""Number formats and exact conversions among them."""

from harness.numerics.convert import OVERFLOWS, ROUNDINGS, convert, widen
from harness.numerics.formats import FORMATS, Array, Format, codes, format_of, from_codes, is_nan, ulp_distance

__all__ = ["FORMATS", "OVERFLOWS", "ROUNDINGS", "Array", "Format"]
__all__ += ["codes", "convert", "format_of", "from_codes", "is_nan", "ulp_distance", "widen"]
