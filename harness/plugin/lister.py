"""Writes down the tests that pytest collects, for the `golden` commands, which load it with -p."""

from collections.abc import Generator
from pathlib import Path

import msgspec
import pytest

from harness.core.settings import project_root
from harness.session.pytest_runs import SETS_PARAMS, CollectedFile, CollectedTest
from harness.store.places import Place

_files: dict[Path, CollectedFile] = {}
_incomplete: set[Path] = set()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--list-in", type=Path, help="the file of the answer")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    if not report.passed:
        _incomplete.add(collector.path)
    elif isinstance(collector, pytest.Module):
        conftests = [path for folder in collector.path.parents if (path := folder / "conftest.py").is_file()]
        is_generated = any(SETS_PARAMS.search(each.read_text(errors="replace")) for each in conftests)
        _files.setdefault(collector.path, CollectedFile([], is_generated))
    return report


def pytest_itemcollected(item: pytest.Item) -> None:
    """Before anything can deselect it."""
    if item.path in _files:
        place, params = Place.of(item), getattr(getattr(item, "callspec", None), "params", ())
        _files[item.path].tests.append(CollectedTest(item.nodeid, place.folder, place.point, list(params)))


def pytest_sessionfinish(session: pytest.Session, exitstatus: int) -> None:
    config, is_through = session.config, exitstatus in (0, 1, 5)
    # Under another ini file, the tests have another store.
    if is_through and project_root(config) == config.rootpath:
        whole = {str(path): each for path, each in _files.items() if path not in _incomplete}
        config.option.list_in.write_bytes(msgspec.json.encode(whole))
