"""Holds back the results of cells that did not run, until their own code has been tried."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from harness.core import Cell, Outcome, Result
from harness.session import trials
from harness.session.workers import Calls, Workers

Failures = dict[str, Outcome]


class Trying:
    """`then` gets each result, with what failed in its trial."""

    def __init__(self, workers: Workers, memo: trials.Trials, then: Callable[[Cell, Result], None]) -> None:
        self._workers, self._memo, self._then = workers, memo, then
        self._results: dict[Cell, Result] = {}
        self._unbuilt, self._passed = list[Cell](), list[Cell]()

    def add(self, cell: Cell, result: Result, *, was_built: bool) -> None:
        self._results[cell] = result
        if was_built:
            self._workers.in_next_stage(self._try_references, [cell])
        else:
            self._unbuilt.append(cell)

    def finish(self, of_builders: Mapping[Cell, Failures]) -> None:
        """Once the builders of the cells that were not built have been tried."""
        self._try_references([cell for cell in self._unbuilt if cell not in of_builders])
        for cell in self._unbuilt:
            if cell in of_builders:
                self._end(cell, of_builders[cell])
        self._workers.wait()
        self._memo.remember(self._passed)

    def _try_references(self, cells: Sequence[Cell]) -> None:
        calls = Calls(self._workers, trials.try_reference, len(cells))
        for cell in cells:
            calls.add(cell, then=partial(self._receive, cell))
        calls.send_the_rest()

    def _receive(self, cell: Cell, reply: Outcome | None) -> None:
        if reply and reply.kind != "unchecked":
            self._end(cell, dict.fromkeys(cell.variants, Outcome("error", reply.detail)))
        else:
            self._end(cell, {})

    def _end(self, cell: Cell, failures: Failures) -> None:
        result = self._results[cell]
        if failures:
            result = replace(result, outcomes=result.outcomes | failures, evidence=None)
        else:
            self._passed.append(cell)
        self._then(cell, result)
