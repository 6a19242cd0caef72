"""Runs cells' tests, in order, while the session still works on later cells.

pytest takes half a millisecond for each on one core. After the session, all other cores would wait for that.
"""

import sys
from collections.abc import Callable, Sequence

import pytest

from harness.plugin.extension import is_updating
from harness.pool import garbage


class EarlyTests:
    """Once it has run a test, it takes the place of pytest's own loop."""

    def __init__(self, caller: object) -> None:
        """`caller` is the plugin in whose wrapper of that loop the session runs."""
        self._caller, self._count = caller, 0

    def follower(self, session: pytest.Session, cell_ids: Sequence[str]) -> Callable[[str], None] | None:
        """For a session whose items are these cells. It takes the id of each one that has its verdict."""
        judged = set[str]()

        def follow(cell_id: str) -> None:
            judged.add(cell_id)
            while self._count < len(cell_ids) and cell_ids[self._count] in judged:
                self._run_next(session)

        return follow if self._may_run(session.config) else None

    def _may_run(self, config: pytest.Config) -> bool:
        option = config.option
        # An update would write what judges read, and -x must not cut short the results that travel.
        if is_updating(config, has_golden=False) or option.golden_emit or option.golden_results:
            return False
        # A loop such as xdist's, or a wrapper that has not yet begun, may decide which tests run and how.
        plugins = [each.plugin for each in config.hook.pytest_runtestloop.get_hookimpls()]
        if plugins[: plugins.index(self._caller)] != [config.pluginmanager.get_plugin("main"), self]:
            return False
        # The session's progress bar would overwrite pytest's lines.
        return option.verbose < 0 or not sys.stderr.isatty()

    def _run_next(self, session: pytest.Session) -> None:
        if not self._count:
            garbage.keep_all()
        item, *following = session.items[self._count : self._count + 2]
        self._count += 1
        session.config.hook.pytest_runtest_protocol(item=item, nextitem=following[0] if following else None)
        if session.shouldfail:
            raise session.Failed(session.shouldfail)
        if session.shouldstop:
            raise session.Interrupted(session.shouldstop)

    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        if not self._count:
            return None
        while self._count < len(session.items):
            self._run_next(session)
        return True
