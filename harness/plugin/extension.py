"""The syrupy extension. It compares ledger entries, and gives syrupy's clean-up nothing to delete."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
from syrupy.assertion import SnapshotAssertion
from syrupy.data import SnapshotCollection, SnapshotCollections
from syrupy.extensions.base import AbstractSyrupyExtension
from syrupy.location import PyTestLocation

from harness.core import Entry
from harness.core.errors import GoldenError

OBSERVER = "kernel-golden-observer"


@dataclass
class _Handle:
    """syrupy keeps both sides of each assertion until the run ends, so a side holds digests and no tensors."""

    entry: Entry | None


class GoldenExtension(AbstractSyrupyExtension):
    write_immediately = True
    golden: _Handle | None = None

    @classmethod
    def get_location(cls, *, test_location: Any, index: Any) -> str:
        return str(index)

    @classmethod
    def get_snapshot_name(cls, *, test_location: Any, index: Any = 0) -> str:
        return str(test_location.snapshot_name)

    @classmethod
    def matches_test_location(cls, *, test_location: Any, snapshot_location: str) -> bool:
        return True

    @classmethod
    def discovery_dirname(cls, *, test_location: Any) -> str:
        return ""

    def discover_snapshots(self, **_: Any) -> SnapshotCollections:
        return SnapshotCollections()

    def read_snapshot_collection(self, *, snapshot_location: str) -> SnapshotCollection:
        return SnapshotCollection(location=snapshot_location)

    def delete_snapshots(self, **_: Any) -> None:
        """Only `golden prune` deletes."""

    def serialize(self, data: Any, **_: Any) -> Any:
        return data

    def read_snapshot_data_from_location(self, **_: Any) -> Any:
        return self.golden

    def matches(self, *, serialized_data: Any, snapshot_data: Any) -> bool:
        return snapshot_data.entry is not None and bool(serialized_data.entry.equals(snapshot_data.entry))

    @classmethod
    def write_snapshot_collection(cls, *, snapshot_collection: SnapshotCollection, **_: Any) -> None:
        """The recorder writes, once the test has passed."""


@dataclass(frozen=True)
class Compared:
    """With `is_update`, syrupy counts it as written. `disown` takes that back."""

    holds: bool
    is_update: bool
    disown: Callable[[], None]


def is_updating(config: pytest.Config, *, has_golden: bool) -> bool:
    if config.pluginmanager.has_plugin(OBSERVER):
        return True
    return bool(config.option.update_snapshots or (config.option.update_new_snapshots_only and not has_golden))


def assert_entry(
    item: pytest.Item, place: str, entry: Entry, golden: Entry | None, *, is_damaged: bool, may_write: bool
) -> Compared:
    """One syrupy assertion. `place` tells it from all others."""
    # Not through its fixture, which would take a fifth of a cell's test.
    session = item.config._syrupy  # type: ignore[attr-defined]
    assertion: Any = SnapshotAssertion(session, GoldenExtension, PyTestLocation(item), update_snapshots=may_write)
    assertion.extension.golden = golden and _Handle(None if is_damaged else golden)
    holds = assertion(name=place) == _Handle(entry)
    execution = assertion.executions[0]
    if execution.exception is not None:
        error, execution.exception = execution.exception, None
        raise error

    def disown() -> None:
        if execution.created or execution.updated:
            execution.created = execution.updated = execution.success = False

    return Compared(holds, execution.created or execution.updated, disown)


def check_apart(config: pytest.Config, store: Path, folders: set[Path]) -> None:
    """syrupy deletes what it does not know from its own folder beside each test file."""
    for folder in folders:
        theirs, ours = (folder / config.option.snapshot_dirname).resolve(), store.resolve()
        if ours.is_relative_to(theirs) or theirs.is_relative_to(ours):
            remedy = "keep golden_snapshots and --snapshot-dirname apart"
            raise GoldenError(f"syrupy cleans up {theirs}, which would delete goldens: {remedy}")
