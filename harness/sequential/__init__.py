"""What a TileLang kernel means, read from its source and computed with NumPy. It shares nothing with the compiler."""

from harness.sequential.machine import Meaning, meaning_of
from harness.sequential.reference import kernel_in, SequentialReference, sequential_reference
from harness.sequential.values import UndefinedError

__all__ = ["Meaning", "UndefinedError", "kernel_in", "meaning_of", "SequentialReference", "sequential_reference"]
