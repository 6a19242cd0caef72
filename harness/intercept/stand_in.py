"""CUDA tensors that live on the CPU, or in a rehearsal nowhere. Importing this module imports torch.

A mark on its storage says that a tensor is on the GPU, and what is computed from such a tensor is marked too.
"""

import contextlib
import re
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from harness.intercept import failures, stand_in_card
from harness.intercept.calls import current, flagged, needs_gpu

_DEVICE = torch.device("cuda", 0)
_ANSWERS = {"device": _DEVICE, "is_cuda": True, "is_cpu": False, "is_meta": False, "get_device": 0}
_MARK = "_golden_is_on_gpu"
_COMPARISONS = ("equal", "allclose", "isclose", "eq", "ne", "__eq__", "__ne__")
# Of a result of floats, these give the same bits on a CPU and a GPU.
_EXACT = re.compile(
    r"_*[ir]?(add|sub|mul|neg|abs|getitem|setitem)_*|(new_)?(empty|zeros?|ones|full|fill|rand|randn|randint)_?(like)?"
    r"|to|cuda|cpu|float|double|half|bfloat16|type|clone|copy_|contiguous|detach|data|tensor|as_tensor|requires_grad_"
    r"|(view|reshape|expand)(_as)?|flatten|(un)?squeeze|t|T|mT|transpose|permute|narrow|select|as_strided|empty_strided"
    r"|cat|stack|repeat|repeat_interleave|flip|roll|where|gather|index_select|masked_fill_?|tri[lu]|arange|eye"
    r"|normal_|uniform_"
)
_DRAWS = re.compile(r"rand|(normal|uniform|bernoulli|exponential|multinomial|poisson|dropout)_?$")
# In a rehearsal these say yes, so that a test goes on to its next kernel.
_ASSUMED = {"equal": True, "allclose": True, "__bool__": True, "item": 0, "__int__": 0, "__float__": 0.0}
_MOST_REHEARSED = 2000
_inside = threading.local()


class Trail:
    """What tells whether a failure may be the stand-in's doing."""

    was_used = False
    # How often a rehearsal has made up a value.
    assumed = 0
    operations = 0
    has_narrow_floats = False
    # The last two tensors that were compared.
    compared: tuple[Any, Any] | None = None


trail = Trail()


def is_on_gpu(value: Any) -> bool:
    """Of a tensor or a generator, real or not."""
    with torch._C.DisableTorchFunction():
        if not isinstance(value, torch.Tensor):
            return bool(getattr(value, "is_on_gpu", False) or value.device.type == "cuda")
        if value.is_cuda or getattr(_inside, "backward", False):
            return True
        return _has_storage(value) and hasattr(value.untyped_storage(), _MARK)


def _has_storage(tensor: Any) -> bool:
    return bool(torch._C._has_storage(tensor))


def _tensors(values: Any) -> Iterator[Any]:
    if isinstance(values, torch.Tensor):
        yield values
    elif isinstance(values, tuple | list):
        for each in values:
            if isinstance(each, torch.Tensor | tuple | list):
                yield from _tensors(each)


def _names_gpu(device: Any) -> bool:
    if isinstance(device, int):
        index = device
    elif (parsed := torch.device(device)).type == "cuda":
        index = parsed.index
    else:
        return False
    if index:
        needs_gpu("it uses a second GPU")
    return True


def _home() -> str:
    return "meta" if current().is_rehearsal else "cpu"


def _marked(result: Any) -> Any:
    trail.was_used = True
    for each in filter(_has_storage, _tensors(result)):
        setattr(each.untyped_storage(), _MARK, True)
    return result


class _Mode(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        name = function.__self__.__name__ if name == "__get__" and hasattr(function.__self__, "__name__") else name
        if function is torch.device:
            return _DEVICE if args == (0,) else function(*args, **kwargs)
        if name in _ANSWERS:
            return _ANSWERS[name] if is_on_gpu(args[0]) else function(*args, **kwargs)
        if name in ("cuda", "cpu", "to", "type_as", "pin_memory") and args and isinstance(args[0], torch.Tensor):
            return _moved(name, args[0], args[1:], kwargs)
        kwargs.pop("pin_memory", None)
        if kwargs.get("device") is None and _device.CURRENT_DEVICE and function in _device._device_constructors():
            kwargs["device"] = _device.CURRENT_DEVICE
        given = list(_tensors([args, list(kwargs.values())]))
        # Also of tensors that have been copied to the CPU for it.
        if name in _COMPARISONS and len(given) == 2:
            trail.compared = given[0], given[1]
        if kwargs.get("device") is not None:
            if not _names_gpu(kwargs["device"]):
                result = function(*args, **kwargs)
                # torch.as_tensor had no need to copy.
                return result.clone() if isinstance(result, torch.Tensor) and is_on_gpu(result) else result
            kwargs["device"] = _home()
        elif not any(map(is_on_gpu, given)) and not (current().is_rehearsal and any(each.is_meta for each in given)):
            return function(*args, **kwargs)
        if current().is_rehearsal:
            return _rehearsed(function, name, args, kwargs)
        return _computed(function, name, args, kwargs, given)


def _computed(function: Any, name: str, args: Any, kwargs: dict[str, Any], given: list[Any]) -> Any:
    try:
        with _keeping_host_generator() if _DRAWS.match(name) else contextlib.nullcontext():
            result = function(*args, **kwargs)
    except Exception as error:
        # On the error itself, since pytest gives that of a shared fixture to each of its tests.
        setattr(error, failures.FROM_TORCH, True)
        raise
    if _DRAWS.match(name) and not current().is_repeatable:
        current().doubt = current().doubt or f"torch's {name.strip('_')} drew on the CPU"
    made = list(_tensors(result))
    if not _EXACT.fullmatch(name) and any(each.is_floating_point() for each in made):
        current().doubt = current().doubt or f"torch's {name.strip('_')} ran on the CPU"
    trail.has_narrow_floats |= any(each.is_floating_point() and each.element_size() < 4 for each in (*given, *made))
    on_host = [each for each in given if _has_storage(each) and not is_on_gpu(each)]
    for each in filter(_has_storage, made):
        if not any(each.untyped_storage() is other.untyped_storage() for other in on_host):
            _marked(each)
        elif "device" in kwargs:  # As torch.as_tensor does, which on the CPU had no need to copy.
            return _marked(result.clone())
    return result


@contextlib.contextmanager
def _keeping_host_generator() -> Iterator[None]:
    """A GPU's draws leave the CPU's generator alone."""
    state, own = torch.get_rng_state(), torch.cuda.default_generators[0]
    torch.set_rng_state(stand_in_card.RealGenerator.get_state(own))
    try:
        yield
    finally:
        stand_in_card.RealGenerator.set_state(own, torch.get_rng_state())
        torch.set_rng_state(state)


def _rehearsed(function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    trail.operations += 1
    if trail.operations > _MOST_REHEARSED:
        needs_gpu("it computes element by element, which takes as long with no values")
    trail.assumed += name in _ASSUMED or name == "tolist"
    if name in _ASSUMED:
        return _ASSUMED[name]
    if name == "tolist":
        return torch.zeros(args[0].shape, dtype=args[0].dtype, device="cpu").tolist()
    if name in ("full", "full_like", "new_full") and isinstance(args[-1], torch.Tensor) and not args[-1].dim():
        args = (*args[:-1], 0)
    kwargs.pop("generator", None)
    return _marked(function(*(each.to("meta") if isinstance(each, torch.Tensor) else each for each in args), **kwargs))


def _moved(name: str, tensor: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if name == "pin_memory":
        return tensor.clone()
    if name == "type_as":
        name, args, kwargs = "to", (*args, *kwargs.values()), {}
    was_on_gpu, place = is_on_gpu(tensor), kwargs.pop("device", None)
    if args and isinstance(args[0], torch.Tensor):
        place, args = _DEVICE if is_on_gpu(args[0]) else args[0].device, (args[0].dtype, *args[1:])
    elif args and not isinstance(args[0], torch.dtype):
        place, args = args[0], args[1:]
    if name != "to":
        place, args = name if place is None else place, ()
    goes_to_gpu = was_on_gpu if place is None else _names_gpu(place)
    if goes_to_gpu or (was_on_gpu and current().is_rehearsal):
        place = _home()
    result = tensor.to(place or tensor.device, *args, **kwargs)
    if result is tensor and goes_to_gpu != was_on_gpu:
        result = tensor.clone()
    return _marked(result) if goes_to_gpu else result


@contextlib.contextmanager
def reentered() -> Iterator[None]:
    """torch sets a mode aside while it handles a call. This brings it back for Python code that runs within."""
    is_aside = not any(isinstance(each, _Mode) for each in torch.overrides._get_current_function_mode_stack())
    with _Mode() if is_aside else contextlib.nullcontext():
        yield


def _with_backward(run: Callable[..., Any]) -> Callable[..., Any]:
    def backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not any(map(is_on_gpu, _tensors(outputs))):
            return run(outputs, *args, **kwargs)
        current().doubt = current().doubt or "torch's autograd ran on the CPU"
        # The engine makes gradients where no mode sees them.
        with reentered(), flagged(_inside, "backward"):
            return run(outputs, *args, **kwargs)

    return backward


def _with_compile(compile: Callable[..., Any]) -> Callable[..., Any]:
    def compiled(model: Any = None, **options: Any) -> Any:
        if model is None:
            return lambda given: compiled(given, **options)

        def call(*args: Any, **kwargs: Any) -> Any:
            if any(map(is_on_gpu, _tensors([args, list(kwargs.values())]))):
                needs_gpu("torch.compile needs a GPU")
            return compile(model, **options)(*args, **kwargs)

        return call

    return compiled


def _restored(storage: Any, location: str) -> Any:
    """For `torch.load`."""
    if not location.startswith("cuda") or not _names_gpu(location):
        return None
    setattr(storage, _MARK, True)
    return storage


def install() -> None:
    """On this thread, and for good."""
    if torch.compile.__module__ != __name__:
        stand_in_card.install()
        torch.autograd._engine_run_backward = _with_backward(torch.autograd._engine_run_backward)
        torch.compile = _with_compile(torch.compile)
        torch.serialization.register_package(
            0, lambda storage: "cuda:0" if hasattr(storage, _MARK) else None, _restored
        )
        _Mode().__enter__()
    if "tvm" in sys.modules:
        stand_in_card.install_in_tvm()
