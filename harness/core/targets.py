"""Targets, and the hardware of this machine."""

import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache

from harness import gpu_probe
from harness.core.errors import GoldenError

HOST = platform.machine()
CPU_ARCHS = ("x86_64", "aarch64")
# What `all` means. Any other of KNOWN_SMS can be named.
GPU_ARCHS = ("sm_80", "sm_89", "sm_90", "sm_100", "sm_120")
# Stands in where there is no GPU, and nothing names another.
USUAL_GPU = "sm_90"
KNOWN_SMS = (70, 72, 75, 80, 86, 87, 88, 89, 90, 100, 101, 103, 107, 110, 120, 121)
# The local version label of a compiler that is imported from somewhere other than its installed wheel.
CHECKOUT = "checkout"


@dataclass(frozen=True, order=True)
class Target:
    """What an ordinary test computes for itself has no backend, and may have the arch `any`."""

    backend: str
    arch: str

    def __str__(self) -> str:
        return f"{self.backend}:{self.arch}" if self.backend else self.arch

    @classmethod
    def parse(cls, text: str) -> "Target":
        backend, _, arch = text.partition(":")
        return cls(backend, check_arch(arch))

    @property
    def keywords(self) -> dict[str, str]:
        """What a user's function may ask for by name."""
        return {"backend": self.backend, "arch": self.arch}

    @property
    def is_gpu(self) -> bool:
        return is_gpu(self.arch)

    @property
    def compiled_arch(self) -> str:
        return f"{self.arch}a" if self.is_gpu and sm_number(self.arch) >= 90 else self.arch

    def among(self, backends: Sequence[str] | None, archs: Sequence[str] | None) -> bool:
        return (backends is None or any(fnmatchcase(self.backend, each) for each in backends)) and (
            archs is None or any(arch_matches(self.arch, each) for each in archs)
        )


def is_gpu(arch: str) -> bool:
    return arch.startswith("sm_")


def sm_number(arch: str) -> int:
    return int(arch.removeprefix("sm_"))


def check_arch(arch: str) -> str:
    """The arch in its one spelling: `sm_90a` is `sm_90`."""
    match = re.fullmatch(r"sm_(\d+)a?", arch)
    if match and (int(match[1]) in KNOWN_SMS or int(match[1]) > KNOWN_SMS[-1]):
        return f"sm_{match[1]}"
    if arch in CPU_ARCHS:
        return arch
    raise GoldenError(f"unknown arch {arch!r}; choose from {', '.join([*CPU_ARCHS, *(f'sm_{n}' for n in KNOWN_SMS)])}")


def check_arch_pattern(pattern: str) -> None:
    if pattern not in ("gpu", "cpu"):
        check_arch(pattern.removesuffix("+") if is_gpu(pattern) else pattern)


@cache
def arch_matches(arch: str, pattern: str) -> bool:
    """A pattern is an arch, `gpu`, `cpu`, or `sm_89+` for that arch and the newer ones."""
    if pattern in ("gpu", "cpu"):
        return is_gpu(arch) == (pattern == "gpu")
    if pattern.endswith("+"):
        return is_gpu(arch) and sm_number(arch) >= sm_number(check_arch(pattern[:-1]))
    return arch == check_arch(pattern)


@dataclass(frozen=True)
class Hardware:
    """`gpu` is the arch of the first visible GPU. `problem` is set when one is present and does not start."""

    gpu: str | None = None
    problem: str | None = None

    def executes(self, arch: str) -> bool:
        return arch in (HOST, self.gpu)

    def can_jit(self, arch: str) -> bool:
        """PTX for an `a` arch runs on that arch alone, so only the older ones travel forwards."""
        return self.gpu is not None and is_gpu(arch) and sm_number(arch) < min(90, sm_number(self.gpu))

    def why_not(self, arch: str) -> str:
        if not is_gpu(arch):
            return f"this machine is {HOST}"
        return f"no {arch} GPU here" + (f" (found {self.gpu})" if self.gpu else "")


@cache
def hardware() -> Hardware:
    if is_gpu(answer := gpu_probe.answer()):
        return Hardware(gpu=answer)
    return Hardware() if answer == "none" else Hardware(problem=f"the GPU does not start: {answer}")
