"""The body of a cell's test: judge, compare through syrupy, and record what may be recorded."""

import os
import shlex
from functools import partial
from typing import Any

import pytest

from harness.core.cell import Cell
from harness.core.errors import GoldenError, explain
from harness.core.records import Result
from harness.core.rows import Row
from harness.judge.verdict import Hearing, Judgement
from harness.plugin.extension import assert_entry, is_updating
from harness.plugin.recorder import Update, recorder_of
from harness.plugin.supply import Supply
from harness.store.folder import CaseStore

REQUIREMENTS = ("ran", "same-code", "jit", "model")


class Checker:
    def __init__(self, config: pytest.Config, supply: Supply, store: CaseStore, cell: Cell) -> None:
        self._config, self._supply, self._store, self._cell = config, supply, store, cell
        # The bits that an update replaced, for the summary to find on other targets.
        self.replaced: list[str] = []
        self.failure: str | None = None
        self.is_refused = False

    def run(self, get_snapshot: Any) -> Row:
        try:
            hearing, judgement = self._judge()
            row, self.is_refused = judgement.row, hearing.result.is_refused
            shortfall = self._shortfall(hearing, row)
            holds = self._compare(get_snapshot, hearing, judgement, may_write=shortfall is None)
        except Exception as error:
            text = explain(error)
            row, holds, shortfall = (
                Row(self._cell.id, str(self._cell.target), "error", None, text, cause=text),
                False,
                None,
            )
        if row.verdict in ("error", "wrong") or not holds:
            self.failure = "\n  ".join([f"{row.verdict}: {row.summary}", *row.details])
        elif shortfall:
            self.failure, row.cause = f"{row.verdict}: {row.summary}\n  {shortfall}", shortfall
        return row

    def _judge(self) -> tuple[Hearing, Judgement]:
        fetch = partial(self._supply.fetch_block, self._cell)
        hearings = [
            Hearing(self._cell, *each, self._store, fetch, self._command(each[0]))
            for each in self._supply.results_for(self._cell)
        ]
        judged = [(hearing, hearing.judge()) for hearing in hearings]
        (first, verdict), *others = sorted(judged, key=lambda pair: pair[1].row.verdict not in ("error", "wrong"))
        for hearing, other in others:
            if verdict.entry and other.entry and not verdict.entry.same_as(other.entry):
                folders = " and ".join(str(each.blobs.folder.parent) for each in (first, hearing))
                raise GoldenError(f"its results in {folders} are refused: they contradict each other")
        return first, verdict

    def _command(self, result: Result) -> str:
        option, cell = self._config.option, self._cell
        words = ["pytest", f"{os.path.relpath(cell.origin.path, self._config.invocation_params.dir)}::{cell.name}"]
        words += [f"--golden-results={each}" for each in option.golden_results]
        words += [f"--golden-arch={cell.target.arch}"] * (cell.target.is_gpu and result.evidence != "ran")
        return shlex.join(words + ["--golden-native"] * option.golden_native)

    def _shortfall(self, hearing: Hearing, row: Row) -> str | None:
        required = self._config.option.golden_require
        if required is None or row.evidence == "build" or row.verdict == "error":
            return None
        evidence: str | None = None if row.verdict == "unchecked" else row.evidence
        if (
            evidence == "same-code"
            and hearing.own
            and hearing.own.provenance
            and hearing.own.provenance.evidence == "jit"
        ):
            evidence = "jit"
        if evidence is not None and REQUIREMENTS.index(evidence) <= REQUIREMENTS.index(required):
            return None
        return f"--golden-require {required} is not met: " + (
            f"the evidence is {evidence}" if evidence else "it is unchecked"
        )

    def _compare(self, get_snapshot: Any, hearing: Hearing, judgement: Judgement, *, may_write: bool) -> bool:
        entry, kept, row, point = judgement.entry, judgement.kept, judgement.row, self._cell.point.name
        if entry is None or kept is None:
            return row.verdict != "changed"
        own = hearing.own
        may_write = may_write and is_updating(self._config, has_golden=own is not None) and judgement.obstacle is None
        if row.verdict == "unchecked":
            if not may_write:
                return True
            row.verdict, entry = "new", kept
        golden = own if may_write else judgement.golden
        place = f"{self._store.ledger_path(row.target)}#{point}"
        compared = assert_entry(
            get_snapshot(),
            place,
            entry,
            golden.entry if golden else None,
            is_damaged=judgement.is_damaged,
            may_write=may_write,
        )
        is_stale = own is None or kept != own.entry or judgement.provenance not in (None, own.provenance)
        if compared.is_update or (may_write and is_stale):
            update = Update(self._store, row.target, point, kept, judgement.provenance, hearing.load, compared.disown)
            recorder_of(self._config).updates.append(update)
        if compared.is_update:
            row.recorded, row.details = True, [line for line in row.details if not line.startswith("accept: ")]
            self.replaced = sorted(own.entry.files - kept.files) if own else []
        return compared.holds
