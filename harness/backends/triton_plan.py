"""Notes what a Triton launcher launches, with no GPU. Importing this module imports Triton and torch."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn
from unittest import mock

import torch
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime import Autotuner, JITFunction, driver

from harness.backends.base import scalar
from harness.backends.stand_in_tensors import SPACING, StandIns
from harness.core import Launch, Target, digest
from harness.core.errors import NoPlanError
from harness.core.records import Argument, Scalar
from harness.core.targets import sm_number
from harness.numerics import format_of

_SCALARS = {"u1": "uint8", "i1": "uint8", "fp32": "float32", "fp64": "float64"}
_SCALARS |= {f"{name[0]}{bits}": f"{name}{bits}" for name in ("int", "uint") for bits in (8, 16, 32, 64)}
# Triton's launcher adds these pointers to every kernel's own parameters.
_SCRATCH_SIZES = ("global_scratch_size", "profile_scratch_size")
_TENSOR_MEMORY_COLUMNS = 512


class _StoppedError(BaseException):
    """Carries the source and its options out of Triton's `compile`, once the kernel is traced."""


class Driver:
    """Knows only the target. `refuse` is told of any other question."""

    def __init__(self, target: Target, refuse: Callable[[str], NoReturn]) -> None:
        self._target, self._refuse = target, refuse

    def in_use(self) -> Any:
        # Triton 3.4 has the first name, and later releases the second.
        return mock.patch.dict(vars(driver), dict.fromkeys(["active", "_active"], self))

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
        self._refuse(f"its launcher asks the driver for {name}")


@dataclass(frozen=True)
class Call:
    """One launch. `source` and the digest of its `options` are all that decides the machine code.

    `places` is a digest of where its operations stand in their files, which the notes in its PTX quote.
    """

    source: str
    options: str
    places: str
    grid: tuple[int, ...]
    arguments: tuple[Argument, ...]
    compile: Callable[[], Any]


def untuned() -> Any:
    """An autotuned kernel takes its first config, since the winner of a race against the clock varies."""

    run = Autotuner.run

    def with_first(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        configs = tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs
        with mock.patch.object(tuner, "configs", list(configs)[:1]):
            return run(tuner, *args, **kwargs)

    return mock.patch.object(Autotuner, "run", with_first)


def _knobs_set() -> list[str]:
    """Those set in Python, which no key covers."""
    groups = [knobs.compilation, knobs.runtime, knobs.language, knobs.nvidia]
    chains = [name for name, each in vars(type(knobs.runtime)).items() if getattr(each, "calls", None)]
    return chains + [name for group in groups for name, value in vars(group).items() if value is not None]


@contextlib.contextmanager
def _on(target: Target, tensors: StandIns) -> Iterator[None]:
    """What a launcher may ask must have the target's answer, or a machine with no GPU would take another branch."""
    cuda: dict[str, Any] = {"is_available": lambda: True, "current_device": lambda: 0, "device": contextlib.nullcontext}
    cuda |= {"get_device_capability": lambda *_, **__: divmod(sm_number(target.arch), 10)}
    cuda |= {"device_count": lambda: 1, "_lazy_init": lambda: tensors.refuse("its launcher asks the GPU about itself")}
    with Driver(target, tensors.refuse).in_use(), mock.patch.multiple(torch.cuda, **cuda), tensors:
        yield


@contextlib.contextmanager
def noting_calls(target: Target, tensors: StandIns, compiling: Callable[[], Any]) -> Iterator[list[Call]]:
    """`compiling` gives the context in which the compiler runs."""
    calls: list[Call] = []
    run, make_ir, environment = JITFunction.run, ASTSource.make_ir, dict(os.environ)

    def stop(source: Any, *arguments: Any) -> NoReturn:
        (options,) = (each for each in arguments if hasattr(each, "num_warps"))
        if getattr(options, "ir_override", None):
            tensors.refuse("it overrides the compiler's IR")
        module = make_ir(source, *arguments)
        raise _StoppedError(source.signature, options.hash(), module.str_nodebug(), digest(module.str()))

    def note(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        def compile() -> Any:
            kernel.device_caches.pop(target, None)
            with compiling():
                return run(kernel, *args, grid=grid, warmup=True, **kwargs)

        def trace() -> tuple[Any, ...]:
            try:
                with mock.patch.object(ASTSource, "make_ir", stop):
                    compile()
            except _StoppedError as stopped:
                return stopped.args
            tensors.refuse("this Triton compiles in an unknown way")

        def compile_later() -> Any:
            with _on(target, tensors):
                if trace()[:3] != (types, options, source):
                    tensors.refuse("its kernel is another one once its launcher has returned")
                return compile()

        if warmup or kernel.pre_run_hooks:
            tensors.refuse("its launcher compiles ahead, or has a hook")
        if changed := _knobs_set() + [name for name, _ in os.environ.items() ^ environment.items()]:
            tensors.refuse(
                f"it sets {changed[0]} at run time: set it in the environment, or as an option of the launch"
            )
        types, options, source, places = trace()
        bound = kernel.signature.bind(*args, **{name: kwargs[name] for name in kwargs if name in kernel.arg_names})
        bound.apply_defaults()
        extents = tuple(grid(dict(bound.arguments)) if callable(grid) else grid)
        passed = [
            _argument(bound.arguments[name], kind, tensors) for name, kind in types.items() if kind != "constexpr"
        ]
        calls.append(Call(source, options, places, (*map(int, extents), 1, 1)[:3], tuple(passed), compile_later))

    with _on(target, tensors), untuned(), mock.patch.object(JITFunction, "run", note):
        yield calls
    if tensors.refusal:
        raise NoPlanError(tensors.refusal)


def _argument(value: Any, kind: Any, tensors: StandIns) -> Argument:
    try:
        return tensors.pointer(value) if isinstance(value, torch.Tensor) else scalar_argument(value, kind)
    except NoPlanError as reason:
        tensors.refuse(str(reason))


def scalar_argument(value: Any, kind: Any) -> Scalar:
    """`kind` is Triton's name for the type of the parameter."""
    if kind not in _SCALARS or (isinstance(value, int) and abs(value) >= SPACING):
        raise NoPlanError(f"its kernel takes a {type(value).__name__} as {kind}, which may hold an address")
    form = format_of(_SCALARS[kind])
    if not form.is_float and not (isinstance(value, int) and form.min <= value <= form.max):
        raise NoPlanError(f"its kernel takes {value!r} as {kind}")
    return scalar(value, _SCALARS[kind])


def launch_of(grid: tuple[int, ...], passed: Sequence[Argument], metadata: Any) -> Launch:
    """What Triton's own launcher does with a compiled kernel."""
    if metadata.num_ctas != 1 or metadata.launch_cooperative_grid or metadata.launch_pdl:
        raise NoPlanError("it has a cluster, a cooperative or a dependent launch")
    sizes = [getattr(metadata, name) for name in _SCRATCH_SIZES if hasattr(metadata, name)]
    if any(sizes) or (getattr(metadata, "tmem_size", None) or 0) > _TENSOR_MEMORY_COLUMNS:
        raise NoPlanError("Triton's launcher allocates for it")
    arguments = (*passed, *(Scalar("uint64", 0) for _ in sizes))
    return Launch(0, arguments, grid, (32 * metadata.num_warps, 1, 1), metadata.shared)
