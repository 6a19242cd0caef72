"""Tells a failure under the stand-in that a GPU would give too from one that may be the stand-in's doing."""

import re
import sys
from typing import Any

from _pytest.outcomes import Failed

from harness.core.messages import gist
from harness.intercept.calls import current

_LACKS_A_GPU = re.compile(
    r"not compiled with CUDA|NVIDIA driver|No CUDA|no CUDA-capable|CUDA is not available|libcuda(rt)?\.so|-lcuda\b"
    r"|\b_cuda_\w+|CUDA driver|CUDA_ERROR_(NO_DEVICE|NOT_INITIALIZED)|cudaError(InsufficientDriver|NoDevice)"
    r"|'CUDA' backend|active drivers|ATen_cuda|GPU is available|libnvrtc|curand\w*\.h: No such"
    r"|Invalid device argument"
)
# A tensor loses its mark in a pickle, through DLPack and in another thread, and all streams are one.
_ASKS_WHERE = re.compile(r"\bis_(cuda|cpu|pinned)\b|device\(type='cpu'\)|'torch\.cuda\.\w+Tensor'|\b_Stream\(")
# The attribute that marks an error which torch has raised on the stand-in's tensors.
FROM_TORCH = "_golden_is_from_torch"
# A gap of more than this part of the largest value is no matter of rounding.
_ROUNDING = 1 / 16
# Likewise where torch has computed in float32 alone, which a GPU may cut to tf32.
_FLOAT32_ROUNDING = 1 / 256


def _trail() -> Any:
    stand_in = sys.modules.get("harness.intercept.stand_in")
    return stand_in and stand_in.trail


def _note_children(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "subprocess.Popen" and re.search(r"(python[\d.]*|pytest)$", str(arguments[0])):
        current().has_child = True


def install() -> None:
    sys.addaudithook(_note_children)


def forget() -> None:
    """What the last test left."""
    current().lack, current().doubt, current().has_child = None, None, False
    if trail := _trail():
        trail.was_used, trail.operations, trail.compared = False, 0, None
        trail.has_narrow_floats = False


def excuse(error: BaseException) -> str | None:
    """Why this may not happen on a GPU."""
    trail, chain = _trail(), [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    if found := next(filter(None, (_LACKS_A_GPU.search(str(each)) for each in chain)), None):
        return f"it needs a GPU or its driver ({found[0]})"
    if current().has_child:
        return "it fails, and has started a Python of its own, which has no stand-in"
    if refusal := next((each for each in chain if hasattr(each, FROM_TORCH)), None):
        return f"torch cannot do this on the CPU: {gist(str(refusal))}"
    if not (trail and (trail.was_used or current().doubt)):
        return None
    if isinstance(error, Failed | AssertionError) and re.match(r"DID NOT |\w+ not (raised|triggered)\b", str(error)):
        return "it expects an error that may need a GPU"
    if isinstance(error, AssertionError) and _ASKS_WHERE.search(str(error)):
        return "an assertion about a device or a stream fails, and the stand-in may be why"
    is_float32 = str(current().doubt).endswith(" ran on the CPU") and not trail.has_narrow_floats
    rounding = _FLOAT32_ROUNDING if is_float32 else _ROUNDING
    if isinstance(error, AssertionError) and current().doubt and not _is_far_apart(trail.compared, rounding):
        return f"an assertion fails, but {current().doubt}, so a GPU may give other bits"
    return None


def _is_far_apart(pair: tuple[Any, Any] | None, rounding: float) -> bool:
    """The last two tensors that were compared."""
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction():
        if pair is None or pair[0].shape != pair[1].shape or not all(each.is_floating_point() for each in pair):
            return False
        a, b = (each.detach().double() for each in pair)
        if bool((a.isnan() != b.isnan()).any()):
            return True
        is_finite = a.isfinite() & b.isfinite()
        a, b = a[is_finite], b[is_finite]
        step = max(rounding, *(2 * torch.finfo(each.dtype).eps for each in pair))
        return bool(a.numel() and (a - b).abs().max() > step * torch.maximum(a.abs().max(), b.abs().max()))
