"""Cases that are only a kernel: its parameters give the inputs, and its sequential meaning is the reference."""

import ast

from harness import case, inputs, sequential_reference, tolerance
from harness.sequential import kernel_in

BOTH = "tilelang-cuda", "tilelang-cutedsl"


def sequential(backends=("tilelang-cuda",), low=1, high=99, **scalars):
    """The kernel writes the tensors whose names start with C. A refusal is as good as the right values."""

    def declare(builder):
        def argument(position, parameter):
            if parameter.arg in scalars:
                return scalars[parameter.arg]
            shape, *_strides, dtype = map(ast.literal_eval, parameter.annotation.args)
            values = inputs.integers(shape, dtype, low, high, seed=position)
            return inputs.inout(values) if parameter.arg.startswith("C") else values

        return case(
            inputs=lambda: [argument(*each) for each in enumerate(kernel_in(builder).args.args)],
            reference=sequential_reference,
            tolerance=tolerance(ulps=0),
            backends=backends,
            allow_refusal=True,
        )(builder)

    return declare
