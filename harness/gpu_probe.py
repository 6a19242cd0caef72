"""Asks the CUDA driver for the first GPU's arch. It may be started ahead of NumPy's import, so it must stay light."""

import os
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor

# Status 100 is "no device", and 34 is the toolkit's stub of the driver.
_PROGRAM = """
import ctypes
try:
    cuda = ctypes.CDLL("libcuda.so.1")
except OSError:
    raise SystemExit(print("none"))
major, minor = ctypes.c_int(), ctypes.c_int()
status = cuda.cuInit(0) or cuda.cuDeviceGetAttribute(ctypes.byref(major), 75, 0)
status = status or cuda.cuDeviceGetAttribute(ctypes.byref(minor), 76, 0)
print("none" if status in (100, 34) else f"CUDA error {status}" if status else f"sm_{major.value}{minor.value}")
"""
_started: list[tuple[dict[str, str], Future[str]]] = []


def _ask(environment: dict[str, str]) -> str:
    # In a process of its own: once the driver has started, a process's forks cannot use it.
    command = [sys.executable, "-IS", "-c", _PROGRAM]
    probe = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    return probe.stdout.strip() or probe.stderr


def start() -> None:
    """A driver takes about as long to start as the harness does to import."""
    executor, environment = ThreadPoolExecutor(1), dict(os.environ)
    _started[:] = [(environment, executor.submit(_ask, environment))]
    executor.shutdown(wait=False)


def answer() -> str:
    """An arch, `none`, or what went wrong. It holds for the environment as it is now, which may hide a GPU."""
    environment, early = _started.pop() if _started else (None, None)
    return early.result() if early and environment == dict(os.environ) else _ask(dict(os.environ))
