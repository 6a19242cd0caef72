"""Makes Triton's autotuner take the first config that compiles and loads. Importing this module imports Triton."""

import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

from triton.runtime import Autotuner

from harness.intercept.calls import diverted


def _tie(trial: Callable[[], None], quantiles: tuple[float, ...]) -> list[float]:
    """Of equal times the tuner takes the first. A trial that ran would change the test's own tensors."""
    with diverted(lambda _: None):
        trial()
    return [1.0] * len(quantiles)


def _without_clock(bench: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(bench)
    def tried(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        with mock.patch.dict(vars(tuner), do_bench=_tie):
            return bench(tuner, *args, **kwargs)

    return tried


def _without_disk(_tuner: Any, _key: Any, _configs: Any, tune: Callable[[], None]) -> bool:
    """Real times must not decide here, and these must not decide elsewhere."""
    tune()
    return False


def install() -> None:
    Autotuner._bench = _without_clock(Autotuner._bench)
    Autotuner.check_disk_cache = _without_disk
