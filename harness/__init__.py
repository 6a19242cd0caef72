"""Golden-output regression tests for GPU kernel compilers."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from harness import inputs, numerics
    from harness.declare.case import bind, case
    from harness.declare.reference import tolerance, torch_reference
    from harness.declare.rules import fault, policy
    from harness.sequential import sequential_reference

__all__ = [
    "bind",
    "case",
    "fault",
    "inputs",
    "numerics",
    "policy",
    "sequential_reference",
    "tolerance",
    "torch_reference",
]

# As NumPy loads, each of its threads spins for a tenth of a second by default. That was a fifth of a small run's work.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")

_HOMES = {"bind": "declare.case", "case": "declare.case", "fault": "declare.rules", "policy": "declare.rules"}
_HOMES |= {"tolerance": "declare.reference", "torch_reference": "declare.reference"}
_HOMES |= {"sequential_reference": "sequential"}


def __getattr__(name: str) -> Any:
    # NumPy waits until a case asks for it, so that `golden --help` is instant.
    if name in _HOMES:
        return getattr(import_module(f"harness.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"harness.{name}")
    raise AttributeError(f"module 'harness' has no attribute {name!r}")
