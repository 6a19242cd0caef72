"""Spawns a run's first server. It is imported ahead of the rest of the harness, so it must stay light."""

import pytest

from harness.pool import spare


def begin(config: pytest.Config) -> None:
    is_shared = hasattr(config, "workerinput") or vars(config.option).get("dist", "no") != "no"
    if not (is_shared or config.option.collectonly or config.option.help):
        spare.spawn("harness.session.jobs")
        config.add_cleanup(spare.end)
