"""Tells a compiler's refusal from a crash, a mistake in the case, and trouble with the machine."""

import re
import sysconfig
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from harness.core.errors import CrashedError, GoldenError, NoPlanError, RefusedError, UncheckedError
from harness.core.messages import DIAGNOSTIC, gist
from harness.core.targets import hardware

_MACHINE = re.compile(
    r"No space left|quota exceeded|Read-only file system|Permission denied|No such file or directory|File too large"
    r"|File size limit|Too many open files|Input/output error|error (?:while )?writing|cannot open source file"
    r"|[Oo]ut of memory|[Cc]annot allocate memory|bad_alloc|\bKilled\b|\bTerminated\b|signal (?:2|9|15)\b|timed out"
    r"|cannot execute|: not found$|cannot find -l|unsupported GNU version",
    re.MULTILINE,
)
_TOO_OLD = re.compile(
    r"Unsupported (?:gpu|GPU) architecture '\w+'|no kernel image is available|[Ii]nvalid architecture \w+"
)
_NEEDS_GPU = re.compile(
    r"not compiled with CUDA|NVIDIA driver|No CUDA|no CUDA-capable|CUDA is not available|libcuda\.so"
)
_DIED = re.compile(
    r"died due to signal|Segmentation fault|internal compiler error"
    r"|CUDA error|CUDA_ERROR_|cudaError[A-Z]|illegal memory"
)
_API_MISUSE = re.compile(r"module '[\w.]+' has no attribute|unexpected keyword argument|required positional argument")
_STDLIB = sysconfig.get_path("stdlib")
# These say already whose fault it is.
SORTED_ERRORS = (GoldenError, RefusedError, CrashedError, UncheckedError, NoPlanError)


@contextmanager
def compiling(compiler: Sequence[Path] | None = None) -> Iterator[None]:
    """Sort what is raised inside. Give the compiler's folders where the case's own code runs inside, too."""
    try:
        yield
    except SORTED_ERRORS:
        raise
    except Exception as raised:
        error = _unwrapped(raised)
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        text = str(error) if cause is error else f"{cause}\n{error}"
        # TileLang prints the whole source ahead of nvcc's words, and the command after them.
        text = re.sub(r"\x1b\[[\d;]*m", "", text).rpartition("Compilation error:")[2].partition("\nCommand: ")[0]
        if found := _TOO_OLD.search(text):
            raise UncheckedError(f"the toolchain is too old for this arch: {found[0]}") from error
        if _NEEDS_GPU.search(text) and hardware().gpu is None:
            raise UncheckedError("its builder needs a GPU") from error
        is_cases = compiler is not None and not _raised_within(cause, compiler)
        # CUDA's errors come up in whichever line calls it next.
        if is_cases and not _DIED.search(text):
            raise cause from None
        if isinstance(cause, OSError | MemoryError | ImportError) or _MACHINE.search(text):
            raise GoldenError(f"the compiler could not do its work: {gist(text)}") from error
        if _DIED.search(text):
            raise CrashedError(text) from error
        if "Invalid config option" in text:
            raise GoldenError(f"unknown pass config: {gist(text).partition(' candidates are')[0]}") from error
        if compiler is not None and _API_MISUSE.search(text):
            raise cause from None
        raise RefusedError(text or type(cause).__name__) from error


def _unwrapped(error: Exception) -> Exception:
    """CuTe DSL wraps a failure only where it compiles for the GPU at hand. A reason must not depend on that."""
    inner = getattr(error, "cause", None)
    return inner if isinstance(inner, Exception) and getattr(error, "message", "") == "🧊🧊🧊 ICE 🧊🧊🧊" else error


def tool_failure(output: str) -> Exception:
    """What an external compiler's failure is, before `compiling` sorts it: without a diagnostic, no refusal."""
    if any(pattern.search(output) for pattern in (DIAGNOSTIC, _DIED, _TOO_OLD)):
        return RuntimeError(output)
    return GoldenError(f"the compiler stopped without a diagnostic: {gist(output)}")


def _raised_within(error: BaseException, compiler: Sequence[Path]) -> bool:
    files = [each.filename for each in traceback.extract_tb(error.__traceback__)]
    # The standard library and the import system raise on behalf of their caller.
    callers = [each for each in files if "-packages" in each or not each.startswith((_STDLIB, "<frozen"))]
    last = Path(callers[-1]) if callers else Path()
    return last.suffix != ".py" or any(last.is_relative_to(folder) for folder in compiler)
