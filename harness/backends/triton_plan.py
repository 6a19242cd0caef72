"""Notes what a Triton launcher launches, with no GPU. Importing this module imports Triton and torch."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime import Autotuner, JITFunction, driver

from harness.backends.stand_in_tensors import SPACING, StandIns
from harness.core import Launch, Target
from harness.core.errors import NoPlanError
from harness.core.records import Argument, Scalar
from harness.core.targets import sm_number
from harness.numerics import codes, convert

_SCALARS = {"u1": "uint8", "i1": "uint8", "fp32": "float32", "fp64": "float64"}
_SCALARS |= {f"{name[0]}{bits}": f"{name}{bits}" for name in ("int", "uint") for bits in (8, 16, 32, 64)}
# Triton's launcher adds these pointers to every kernel's own parameters.
_SCRATCH_SIZES = ("global_scratch_size", "profile_scratch_size")
_TENSOR_MEMORY_COLUMNS = 512


class _StoppedError(BaseException):
    """Carries the source and its options out of Triton's `compile`, once the kernel is traced."""


class _Driver:
    """Knows only the target."""

    def __init__(self, target: Target) -> None:
        self._target = target

    def get_current_device(self) -> Any:
        # A kernel keeps its target, and what it has compiled, by device.
        return self._target

    def get_current_stream(self, _device: Any = None) -> int:
        return 0

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", sm_number(self._target.arch), 32)

    def get_active_torch_device(self) -> Any:
        return torch.device("cuda", 0)

    def __getattr__(self, name: str) -> NoReturn:
        raise NoPlanError(f"its launcher asks the driver for {name}")


@dataclass(frozen=True)
class Call:
    """One launch. `key` has all that the compiler is given, and `compile` goes on from there."""

    key: tuple[str, ...]
    source: str
    grid: tuple[int, ...]
    arguments: tuple[Argument, ...]
    compile: Callable[[], Any]


def untuned() -> Any:
    """An autotuned kernel takes its first config, since the winner of a race against the clock varies."""

    def in_place_of_disk(_tuner: Any, _key: Any, _configs: Any, benchmark: Callable[[], None]) -> None:
        # The user's own timings must not choose here, and these must not be kept as theirs.
        benchmark()

    return mock.patch.multiple(Autotuner, _bench=lambda *_, **__: [0.0] * 3, check_disk_cache=in_place_of_disk)


@contextlib.contextmanager
def _on(target: Target) -> Iterator[None]:
    """What a launcher may ask must have the target's answer, or a machine with no GPU would take another branch."""
    cuda: dict[str, Any] = {"is_available": lambda: True, "current_device": lambda: 0, "device": contextlib.nullcontext}
    cuda |= {"get_device_capability": lambda *_, **__: divmod(sm_number(target.arch), 10)}
    with mock.patch.object(driver, "_active", _Driver(target)), mock.patch.multiple(torch.cuda, **cuda):
        yield


@contextlib.contextmanager
def noting_calls(target: Target, tensors: StandIns, compiling: Callable[[], Any]) -> Iterator[list[Call]]:
    """`compiling` gives the context in which the compiler runs."""
    calls: list[Call] = []
    run, make_ir = JITFunction.run, ASTSource.make_ir

    def stop(source: Any, *arguments: Any) -> NoReturn:
        (options,) = (each for each in arguments if hasattr(each, "num_warps"))
        raise _StoppedError(source.signature, options.hash(), make_ir(source, *arguments).str_nodebug())

    def note(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        def compile() -> Any:
            kernel.device_caches.pop(target, None)
            with compiling():
                return run(kernel, *args, grid=grid, warmup=True, **kwargs)

        def compile_later() -> Any:
            with _on(target), tensors:
                return compile()

        if warmup or kernel.pre_run_hooks:
            raise NoPlanError("its launcher compiles ahead, or has a hook")
        try:
            with mock.patch.object(ASTSource, "make_ir", stop):
                compile()
            raise NoPlanError("this Triton compiles in an unknown way")
        except _StoppedError as stopped:
            types, options, source = stopped.args
        bound = kernel.signature.bind(*args, **{name: kwargs[name] for name in kwargs if name in kernel.arg_names})
        bound.apply_defaults()
        extents = tuple(grid(dict(bound.arguments)) if callable(grid) else grid)
        passed = [
            _argument(bound.arguments[name], kind, tensors) for name, kind in types.items() if kind != "constexpr"
        ]
        calls.append(Call((source, options), source, (*map(int, extents), 1, 1)[:3], tuple(passed), compile_later))

    with _on(target), untuned(), mock.patch.object(JITFunction, "run", note), tensors:
        yield calls


def _argument(value: Any, kind: Any, tensors: StandIns) -> Argument:
    if isinstance(value, torch.Tensor):
        return tensors.pointer(value)
    if kind not in _SCALARS or (isinstance(value, int) and abs(value) >= SPACING):
        raise NoPlanError(f"its kernel takes a {type(value).__name__} as {kind}, which may hold an address")
    return Scalar(_SCALARS[kind], int(codes(convert([value], _SCALARS[kind]))[0]))


def launch_of(call: Call, metadata: Any) -> Launch:
    """What Triton's own launcher does with a compiled kernel."""
    if metadata.num_ctas != 1 or metadata.launch_cooperative_grid or metadata.launch_pdl:
        raise NoPlanError("it has a cluster, a cooperative or a dependent launch")
    sizes = [getattr(metadata, name) for name in _SCRATCH_SIZES if hasattr(metadata, name)]
    if any(sizes) or (getattr(metadata, "tmem_size", None) or 0) > _TENSOR_MEMORY_COLUMNS:
        raise NoPlanError("Triton's launcher allocates for it")
    arguments = (*call.arguments, *(Scalar("uint64", 0) for _ in sizes))
    return Launch(0, arguments, call.grid, (32 * metadata.num_warps, 1, 1), metadata.shared)
