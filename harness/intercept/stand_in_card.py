"""The answers of a GPU that is not there. Importing this module imports torch.

What is not listed here fails as it does with no GPU, and that leaves its test unchecked.
"""

import contextlib
import json
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NoReturn, Self

import torch

from harness.build.limits import most_shared_bytes
from harness.core.targets import sm_number
from harness.intercept.calls import current, needs_gpu

_GIB = 1 << 30
# The best-known card of each arch: its name, SMs, bytes of memory and of L2.
_CARDS = {
    80: ("A100", 108, 80 * _GIB, 40 << 20),
    86: ("A10", 72, 24 * _GIB, 6 << 20),
    89: ("L40S", 142, 48 * _GIB, 96 << 20),
    90: ("H100", 132, 80 * _GIB, 50 << 20),
    100: ("B200", 148, 180 * _GIB, 126 << 20),
    120: ("GeForce RTX 5090", 170, 32 * _GIB, 96 << 20),
}
_CUDA_IN_DLPACK = 2
RealGenerator: Any = torch._C.Generator


def properties(*_: Any, **__: Any) -> SimpleNamespace:
    sm = sm_number(current().arch)
    name, processors, memory, cache = _CARDS[max((each for each in _CARDS if each <= sm), default=80)]
    return SimpleNamespace(
        name=f"NVIDIA {name} (stand-in)",
        major=sm // 10,
        minor=sm % 10,
        multi_processor_count=processors,
        total_memory=memory,
        L2_cache_size=cache,
        warp_size=32,
        regs_per_multiprocessor=65536,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=1536 if sm in (86, 89, 120, 121) else 2048,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=most_shared_bytes(current().arch),
        shared_memory_per_multiprocessor=most_shared_bytes(current().arch) + 1024,
    )


class _LikeGenerators(type(RealGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, RealGenerator)


class Generator(RealGenerator, metaclass=_LikeGenerators):  # type: ignore[misc]
    """One of the CPU, which may keep a seed and an offset as a GPU's does."""

    device = torch.device("cuda", 0)

    def __new__(cls, device: Any = "cpu") -> Any:
        if not (isinstance(device, int) or torch.device(device).type == "cuda"):
            return RealGenerator(device)
        return super().__new__(cls)

    def __init__(self, device: Any = "cpu") -> None:
        self.is_on_gpu, self._offset = True, 0

    def manual_seed(self, seed: int) -> Self:
        super().manual_seed(seed)
        self._offset = 0
        return self

    def get_state(self) -> Any:
        return torch.cat([super().get_state(), torch.tensor([self._offset], device="cpu").view(torch.uint8)])

    def set_state(self, state: Any) -> Self:
        super().set_state(state[:-8].clone())
        self._offset = int(state[-8:].clone().view(torch.int64))
        return self

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> None:
        self._offset = offset


@dataclass(frozen=True, init=False)
class _Stream:
    """Work is done as it is asked for, so all streams are one."""

    cuda_stream: int = 0
    device: Any = torch.device("cuda", 0)  # noqa: RUF009

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def _wait(self, *_: Any, **__: Any) -> None:
        pass

    __exit__ = synchronize = wait_stream = wait_event = _wait

    def record_event(self, event: Any = None) -> Any:
        return event or _Event()


class _Event:
    def __init__(self, enable_timing: bool = False, *_: Any, **__: Any) -> None:
        self._is_timing = enable_timing

    def record(self, *_: Any, **__: Any) -> None:
        if self._is_timing:
            needs_gpu("it times a GPU")

    def synchronize(self, *_: Any, **__: Any) -> None:
        pass

    wait = synchronize


def _graph(*_: Any, **__: Any) -> NoReturn:
    needs_gpu("it uses a CUDA graph")


def _measured(*_: Any, **__: Any) -> int:
    current().doubt = current().doubt or "it measures memory that is not there"
    return 0


class _Graph:
    __init__ = _graph


class _Scope(contextlib.nullcontext[None]):
    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()


def install() -> None:
    def always(value: Any) -> Any:
        return lambda *_, **__: value

    card, generator = properties(), Generator("cuda")
    answers = {
        **dict.fromkeys(["synchronize", "set_device", "empty_cache", "init", "_lazy_init", "ipc_collect"]),
        **dict.fromkeys(["is_available", "is_initialized", "is_bf16_supported"], True),
        **dict.fromkeys(["is_current_stream_capturing", "_is_in_bad_fork"], False),
        **dict.fromkeys(["current_stream", "default_stream"], _Stream()),
        "current_device": 0,
        "device_count": 1,
        "get_device_properties": card,
        "get_device_name": card.name,
        "get_device_capability": (card.major, card.minor),
        # A test that asks means to fill it, and this machine's memory is another matter.
        "mem_get_info": (4 * _GIB, card.total_memory),
    }
    vars(torch.cuda).update({name: always(value) for name, value in answers.items()})
    vars(torch.cuda).update(Stream=_Stream, Event=_Event, CUDAGraph=_Graph, stream=_Scope, device=_Scope)
    vars(torch.cuda).update(default_generators=(generator,), initial_seed=generator.initial_seed)
    vars(torch.cuda).update(manual_seed=generator.manual_seed, manual_seed_all=generator.manual_seed)
    measures = (f"{most}memory_{kind}" for most in ("", "max_") for kind in ("allocated", "reserved"))
    vars(torch.cuda).update(dict.fromkeys(measures, _measured))
    vars(torch.cuda.nvtx).update(range_push=always(0), range_pop=always(0), mark=always(None))
    vars(torch.accelerator).update(current_accelerator=always(torch.device("cuda")), current_device_index=always(0))
    shared = "is_available", "device_count", "synchronize", "current_stream"
    vars(torch.accelerator).update({name: always(answers[name]) for name in shared})
    torch.Generator = Generator


def install_in_tvm() -> None:
    from tvm.runtime import Device

    card, ask = properties(), Device._GetDeviceAttr
    # By TVM's number for each question.
    answers = [1, 1024, 32, card.shared_memory_per_block, f"{card.major}.{card.minor}", card.name, None]
    answers += [card.multi_processor_count, json.dumps([1024, 1024, 64]), card.regs_per_multiprocessor]

    def answer(device: Any, kind: int, index: int, question: int) -> Any:
        if kind != _CUDA_IN_DLPACK:
            return ask(device, kind, index, question)
        return 0 if index else dict(enumerate(answers)).get(question)

    Device._GetDeviceAttr = answer
