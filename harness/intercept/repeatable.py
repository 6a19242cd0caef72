"""Gives a kernel the same inputs in every run: empty tensors start as poison, and a GPU's random ones are drawn here.

torch's CUDA generator sizes its grid by the card, and no CPU can repeat it. Its seed and offset are still the state.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.jit._builtins import _register_builtin
from torch.utils._device import _device_constructors

from harness.core import digest
from harness.core.buffers import POISONS
from harness.intercept import stand_in
from harness.intercept.calls import current
from harness.numerics import Array

# A larger tensor repeats its values, since drawing gigabytes would take minutes. A prime keeps its rows apart.
_PERIOD = 4_194_301
# Touching every page of a larger one would take memory that the test may never use.
_MOST_HOST_BYTES = 1 << 28

_Draw = Callable[..., Array]


def poison(tensor: Any) -> None:
    with torch._C.DisableTorchFunction():
        if _has_values(tensor) and (tensor.is_cuda or tensor.untyped_storage().nbytes() <= _MOST_HOST_BYTES):
            tensor.untyped_storage().fill_(1 if tensor.dtype == torch.bool else POISONS[0])


def _has_values(tensor: Any) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    is_wrapped = is_plain and torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return is_plain and not is_wrapped and not tensor.is_meta and not torch._is_functional_tensor(tensor)


def _poisoned(allocate: Callable[..., Any]) -> Callable[..., Any]:
    def poisoned(*args: Any, **kwargs: Any) -> Any:
        tensor = allocate(*args, **kwargs)
        if not torch.compiler.is_compiling() and kwargs.get("out") is None:
            poison(tensor)
        return tensor

    return poisoned


def _normal(random: Any, like: Any, count: int, mean: float = 0, std: float = 1, **_: Any) -> Array:
    return np.asarray(random.normal(mean, std, count))


def _uniform(random: Any, like: Any, count: int, low: float = 0, to: float = 1, **named: Any) -> Array:
    low = named.get("from", low)
    values = torch.from_numpy(random.uniform(low, to, count)).to(like.dtype)
    # Rounding must not reach the open end.
    return np.asarray(values.double().masked_fill(values == to, low).numpy())


def _integers(random: Any, like: Any, count: int, *bounds: Any, **named: Any) -> Array:
    numbers = [int(each) for each in bounds if not isinstance(each, tuple | list)]
    low, high = [named.get("low", 0), *numbers, *([named["high"]] if "high" in named else [])][-2:]
    return np.asarray(random.randint(low, high, count, np.int64))


def _plain(draw: _Draw) -> _Draw:
    """For a function whose arguments only give the shape."""
    return lambda random, like, count, *_, **__: draw(random, like, count)


def _of_tensor(draw: _Draw) -> _Draw:
    """For one whose first argument is a tensor."""
    return lambda random, like, count, *args, **named: draw(random, like, count, *args[1:], **named)


_DRAWS: list[tuple[Any, str, _Draw]] = [
    *((torch, name, _plain(_normal)) for name in ("randn", "randn_like")),
    *((torch, name, _plain(_uniform)) for name in ("rand", "rand_like")),
    (torch, "randint", _integers),
    (torch, "randint_like", _of_tensor(_integers)),
    (torch, "randperm", lambda random, like, *_, **__: random.permutation(like.numel())),
    (torch.Tensor, "normal_", _of_tensor(_normal)),
    (torch.Tensor, "uniform_", _of_tensor(_uniform)),
]


def _drawn_here(function: Callable[..., Any], draw: _Draw) -> Callable[..., Any]:
    def drawn(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or current().is_rehearsal:
            return function(*args, **kwargs)
        before = _state(kwargs.get("generator"))
        # torch checks the arguments and makes the tensor.
        tensor = function(*args, **kwargs)
        if isinstance(tensor, torch.Tensor) and tensor.is_cuda and not torch.cuda.is_current_stream_capturing():
            generator = kwargs.get("generator") or torch.cuda.default_generators[tensor.device.index]
            offset = before.get(id(generator), 0)
            generator.set_offset(offset + 4)
            # NumPy promises that the distributions of RandomState stay as they are.
            random = np.random.RandomState(np.random.PCG64(int(digest(str(generator.initial_seed()), offset), 16)))
            with torch._C.DisableTorchFunction():
                if _has_values(tensor) and tensor.numel() and not tensor.is_complex():
                    _fill(tensor.data, draw(random, tensor, min(tensor.numel(), _PERIOD), *args, **kwargs))
        return tensor

    return drawn


def _state(generator: Any) -> dict[int, int]:
    """The offset of each generator that a call may use. Before CUDA has started, they are all zero."""
    if not torch.cuda.is_initialized() or torch.cuda.is_current_stream_capturing():
        return {}
    generators = torch.cuda.default_generators if generator is None else [generator]
    return {id(each): each.get_offset() for each in generators if stand_in.is_on_gpu(each)}


def _fill(tensor: Any, values: Array) -> None:
    period = torch.from_numpy(values.astype(np.float32) if _is_narrow(tensor, values) else values)
    period = period.to(tensor.dtype).to(tensor.device)
    if period.numel() == tensor.numel():
        tensor.copy_(period.view(tensor.shape))
        return
    flat = tensor.view(-1) if tensor.is_contiguous() else tensor.new_empty(tensor.numel())
    whole = math.floor(flat.numel() / _PERIOD) * _PERIOD
    flat[:whole].view(-1, _PERIOD).copy_(period)
    flat[whole:] = period[: flat.numel() - whole]
    if not tensor.is_contiguous():
        tensor.copy_(flat.view(tensor.shape))


def _is_narrow(tensor: Any, values: Array) -> bool:
    """Releases of torch differ in whether float64 passes through float32 on its way there."""
    return values.dtype == np.float64 and tensor.dtype != torch.float64


def _replace(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    functools.update_wrapper(replacement, getattr(owner, name), assigned=("__name__", "__doc__"))
    # For pickle and for TorchScript, which know these functions by identity.
    replacement.__module__, replacement.__qualname__ = "torch", name if owner is torch else f"Tensor.{name}"
    if owner is torch:
        _register_builtin(replacement, f"aten::{name}")
    setattr(owner, name, replacement)


def install() -> None:
    # It remembers its first answer, which must hold the real functions.
    _device_constructors()
    for owner, name in (*((torch, f"empty{end}") for end in ("", "_like", "_strided")), (torch.Tensor, "new_empty")):
        _replace(owner, name, _poisoned(getattr(owner, name)))
    for owner, name, draw in _DRAWS:
        _replace(owner, name, _drawn_here(getattr(owner, name), draw))
