"""The body of a test: compares what the judge has seen through syrupy, and queues what may be recorded."""

import os
import shlex

import pytest

from harness.core import Blobs, Cell, evidence
from harness.core.rows import GREEN
from harness.plugin.extension import assert_entry, is_updating
from harness.plugin.recorder import Update, recorder_of
from harness.session.checking import Checked, Load
from harness.store.folder import CaseStore


def compare(
    item: pytest.Item,
    checked: Checked,
    store: CaseStore,
    point: str,
    load: Load,
    *,
    may_write: bool,
    made: Blobs | None = None,
) -> bool:
    """Whether the test holds. `load` gives the tensors that the store lacks, once the test has passed."""
    config, row, comparison = item.config, checked.row, checked.comparison
    if comparison is None:
        return row.verdict in GREEN
    own, recording, seen, golden = comparison.own, comparison.recording, comparison.seen, comparison.golden
    may_write = may_write and is_updating(config, has_golden=own is not None) and recording.obstacle is None
    if may_write:
        golden = own.entry if own else None
    # A simulated result needs no golden, and gets one only from an update.
    if row.verdict == "unchecked" or (row.evidence == "model" and golden is None):
        if not may_write:
            return row.verdict in GREEN
        row.verdict, row.no_golden, seen = "new", False, recording.entry
    place = f"{store.ledger_path(row.target)}#{point}"
    compared = assert_entry(item, place, seen, golden, is_damaged=comparison.is_damaged, may_write=may_write)
    is_stale = own is None or recording.entry != own.entry or recording.provenance not in (None, own.provenance)
    if compared.is_update or (may_write and is_stale):
        update = Update(
            store, row.target, point, recording.entry, recording.provenance, load, compared.disown, made=made
        )
        recorder_of(config).updates.append(update)
    row.recorded = compared.is_update
    return compared.holds and (row.recorded or row.verdict in GREEN)


def shortfall(config: pytest.Config, checked: Checked) -> str | None:
    """How it misses --golden-require."""
    required, row = config.option.golden_require, checked.row
    if required is None or row.verdict == "error":
        return None
    if required == "build":
        is_built = row.verdict != "unchecked" or row.evidence
        return None if is_built else "--golden-require build is not met: it was not compiled"
    way, own = None if row.verdict == "unchecked" else row.evidence, checked.comparison and checked.comparison.own
    # The same code is worth no more than the run that it rests on.
    if way == "same-code" and own and own.provenance:
        way = max(way, own.provenance.evidence, key=evidence.rank)
    if evidence.meets(way, required):
        return None
    return f"--golden-require {required} is not met: " + (f"the evidence is {way}" if way else "it is unchecked")


def command_for(config: pytest.Config, cell: Cell, checked: Checked) -> str:
    """The one that runs this cell again."""
    words = ["pytest", f"{os.path.relpath(cell.origin.path, config.invocation_params.dir)}::{cell.name}"]
    words += [f"--golden-results={each}" for each in config.option.golden_results]
    if cell.target.is_gpu and checked.row.evidence != "ran":
        words.append(f"--golden-arch={cell.target.arch}")
    if config.option.golden_model and checked.row.evidence == "model":
        words.append("--golden-model")
    if config.option.golden_native:
        words.append("--golden-native")
    return shlex.join(words)
