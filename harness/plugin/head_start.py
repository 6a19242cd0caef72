"""Starts a run's processes early. It is imported ahead of the rest of the harness, so it must stay light."""

import sys
from typing import Any

import pytest

from harness import gpu_probe
from harness.pool import spare


def _runs_alone(option: Any) -> bool:
    is_shared = vars(option).get("numprocesses") or vars(option).get("dist", "no") != "no"
    return not (is_shared or option.collectonly or option.help)


def begin(config: pytest.Config) -> None:
    if _runs_alone(config.option) and not hasattr(config, "workerinput"):
        gpu_probe.start()
        spare.spawn()
        config.add_cleanup(spare.end)


def follow_torch(config: pytest.Config, option: Any) -> None:
    """Judges load the project too. If that takes torch, they import it while this process does, and not after it."""
    if _runs_alone(option) and config.pluginmanager.register(finder := _TorchFinder(), spare.PLUGIN):
        sys.meta_path.insert(0, finder)
        config.add_cleanup(finder.pytest_collection_finish)
        config.add_cleanup(spare.end)


class _TorchFinder:
    """It finds nothing, and only notices."""

    _has_noticed = False

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        # The name of the package alone is also sought by code that does not import it.
        if name.startswith("torch.") and not self._has_noticed:
            self._has_noticed = True
            spare.spawn_with_torch()

    def pytest_collection_finish(self) -> None:
        sys.meta_path[:] = [each for each in sys.meta_path if each is not self]
