"""What a TileLang kernel means, read from its source and computed with NumPy. It shares nothing with the compiler."""

from harness.sequential.grids import as_grid
from harness.sequential.machine import Meaning, meaning_of
from harness.sequential.memory import PAST_THE_END
from harness.sequential.reference import SequentialReference, kernel_in, sequential_reference
from harness.sequential.values import UndefinedError

__all__ = [
    "PAST_THE_END",
    "Meaning",
    "SequentialReference",
    "UndefinedError",
    "as_grid",
    "kernel_in",
    "meaning_of",
    "sequential_reference",
]
