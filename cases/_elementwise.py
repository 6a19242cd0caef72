"""Turns one expression into a case on every DSL, with the same expression as its exact reference.

An expression takes `m`, which has TileLang's operation names in whichever DSL is at work, then its operands,
then the params that it names.
"""

import functools
import inspect

import numpy as np
from _exact import Exact

from harness import case, inputs, numerics

SIGNED = ["int8", "int16", "int32", "int64"]
UNSIGNED = ["uint8", "uint16", "uint32", "uint64"]
INTEGERS = SIGNED + UNSIGNED
FLOATS = ["float16", "bfloat16", "float32", "float64"]
FP8 = ["float8_e5m2", "float8_e4m3fn"]
TILELANG_GPU = ["tilelang-cuda", "tilelang-cutedsl"]
ISSUE = "https://github.com/tile-ai/tilelang/issues/{}".format

_ON_C = {*INTEGERS, "float16", "float32", "float64", "bool"}
_IN_TORCH = {*SIGNED, *FLOATS, "uint8", "bool"}


def padded(*arrays, multiple=512):
    """Repeat the elements up to a length that the lanes of all threads divide."""
    return [np.resize(each, -(-each.size // multiple) * multiple) for each in arrays]


def values_of(src, dst=None):
    """Every code up to 16 bits, and beyond that the edges and the ties of `dst`."""
    return padded((inputs.every if numerics.format_of(src).bits <= 16 else inputs.edges)(src, to=dst))


def bits(dtype):
    return numerics.format_of(dtype).bits


def on_c(*dtypes):
    return _ON_C.issuperset(dtypes)


def elementwise(*, dsls=("cute", "torch"), is_cast=False, vectors_on_c=False, when=None, reference=None, **options):
    """As `case`. Variants may be `lanes` and `scope`. Beside TileLang it runs in `dsls`, and a cast in Triton."""

    def declare(expression):
        named = inspect.signature(expression).parameters

        def bound(params):
            return functools.partial(expression, **{key: params[key] for key in named if key in params})

        def exact(
            *operands, overflow="ieee", rounding="nearest-even", via=None, nan="ignore", ties="nearest-even", **params
        ):
            return bound(params)(Exact(overflow, rounding, via, nan, ties), *operands)

        def tilelang(inputs, lanes=1, scope="global", **params):
            import _tilelang_map

            with np.errstate(all="ignore"):
                out = (reference or exact)(*(each[:1] for each in inputs), **params).dtype.name
            return _tilelang_map.kernel(
                bound(params), inputs[0].size, [each.dtype.name for each in inputs], out, lanes, scope
            )

        def cute(inputs, lanes=1, **params):
            import _cute_map

            return _cute_map.kernel(bound(params), inputs[0].size, len(inputs), lanes)

        def torch(**params):
            operation = bound(params)
            return lambda *operands: operation(_Torch(), *operands)

        def triton(inputs, lanes=1):
            import _triton_map

            return _triton_map.cast(inputs[0].size, lanes)

        def applies(backend, arch, **grid):
            is_plain = grid.get("lanes", 1) == 1 and grid.get("scope", "global") == "global"
            dtypes = {grid[key] for key in ("dtype", "src", "dst", "via_dtype") if key in grid}
            can_express = {
                # C refuses all bfloat16 and fp8, as `stored_literal` records. `lanewise` has its few vector operations.
                "tilelang-c": on_c(*dtypes) and (is_plain or vectors_on_c),
                # The other DSLs' builders have no scopes, and only some lane counts. torch can only cast fp8 and wide
                # unsigned types.
                "torch": is_plain and dtypes <= (_IN_TORCH | {*UNSIGNED, *FP8} if is_cast else _IN_TORCH),
                "triton": grid.get("lanes", 1) in (1, 4)
                and grid.get("scope", "global") == "global"
                and dtypes <= {*INTEGERS, *FLOATS, *FP8},
                "cute": is_plain or (is_cast and grid.get("scope", "global") == "global"),
            }
            return can_express.get(backend, True) and (
                when is None or _call(when, grid | {"backend": backend, "arch": arch})
            )

        tilelang.__name__, tilelang.__doc__ = expression.__name__, expression.__doc__
        declared = case(reference=reference or exact, when=applies, **{"allow_refusal": True} | options)(tilelang)
        for dsl in [*dsls, "triton"] if is_cast and not options.get("exhaustive") else dsls:
            declared.kernel(dsl)({"cute": cute, "torch": torch, "triton": triton}[dsl])
        return declared

    return declare


def _call(function, grid):
    return function(*(grid[name] for name in function.__code__.co_varnames[: function.__code__.co_argcount]))


class _Torch:
    """TileLang's operation names in torch."""

    def __getattr__(self, name):
        import torch

        return {
            "cast": lambda a, dtype: a.to(getattr(torch, dtype)),
            "const": lambda value, dtype: torch.tensor(value, dtype=getattr(torch, dtype)),
            "floordiv": torch.floor_divide,
            "floormod": torch.remainder,
            "truncdiv": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
            "truncmod": torch.fmod,
            "min": torch.minimum,
            "max": torch.maximum,
            "if_then_else": torch.where,
            "nearbyint": torch.round,
        }.get(name) or getattr(torch, name)
