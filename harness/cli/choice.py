"""What a command's paths and options choose: cells of cases, ordinary tests, or both."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import click

from harness.cli.common import cells_of, configuration, current_project, selection_options
from harness.core import Cell, Settings
from harness.core.errors import GoldenError
from harness.declare.project import Project, project_of
from harness.session.pytest_runs import TestChoice
from harness.session.recorded_tests import Names, Paths, TestRecord, records_in
from harness.session.selection import Selection, chosen_archs, chosen_backends, keyword_matcher
from harness.store.folder import TESTS, store_at

paths_argument = click.argument("paths", nargs=-1, metavar="[PATH | ID]...")


@dataclass(frozen=True)
class Choice:
    """`folder` is where the command was given, or its --project. `captures` is the ini option."""

    settings: Settings
    folder: Path
    paths: Paths
    captures: bool
    keyword: str | None = None
    backends: Sequence[str] = ()
    archs: Sequence[str] = ()
    exhaustive: bool = False

    @classmethod
    def of(cls, paths: Sequence[str], project: Path | None = None, **options: Any) -> "Choice":
        folder = (project or Path.cwd()).resolve()
        files = list(dict.fromkeys(each.partition("::")[0] for each in paths))
        # With no ini file, pytest's root depends on where it is started.
        with contextlib.chdir(folder):
            config = configuration(*(["."] if project or not files else files))
        settings = Settings.of(config)
        return cls(settings, folder, Paths.parse(settings.root, paths), config.getini("golden_capture"), **options)

    @property
    def _case_folders(self) -> list[str]:
        return [Path(os.path.relpath(each, self.settings.root)).as_posix() for each in self.settings.case_folders]

    @property
    def has_cases(self) -> bool:
        return any(map(self.paths.reaches, self._case_folders))

    def is_among_cases(self, name: str) -> bool:
        return any(map(Paths(self.settings.root, (name,)).reaches, self._case_folders))

    @property
    def has_tests(self) -> bool:
        """Beside cases, tests count only where they are named, captured or recorded."""
        is_used = self.captures or (self.settings.snapshots / TESTS).is_dir()
        return not self.exhaustive and bool(self.paths.given or is_used or not self.settings.case_folders)

    def check_in_use(self) -> None:
        """For commands that read the store."""
        if not (self.settings.case_folders or self.captures or (self.settings.snapshots / TESTS).is_dir()):
            raise GoldenError(
                f"no pytest configuration at or above {self.folder} sets golden_cases, and no test has a golden in "
                f"{self.settings.snapshots}; `golden init` starts one, and so does `pytest --golden-capture "
                "--snapshot-update`"
            )

    @cached_property
    def project(self) -> Project:
        self.check_in_use()
        if not self.settings.case_folders:
            return project_of(self.settings)
        return current_project(self.folder if self.folder.is_relative_to(self.settings.root) else self.settings.root)

    @cached_property
    def selection(self) -> Selection:
        return Selection.parse(self.project, self.backends, self.archs)

    def cells(self) -> list[Cell]:
        """Of the cases."""
        cells = cells_of(self.selection, self.keyword, exhaustive=self.exhaustive) if self.has_cases else []
        return [each for each in cells if self.paths.holds(each.id)]

    def records(self) -> dict[TestRecord, str]:
        """Of ordinary tests, with their ids. With no --backend and no --arch, those of every target."""
        backends, archs = chosen_backends(self.backends), chosen_archs(self.archs)

        def is_chosen(target: str) -> bool:
            backend, _, arch = target.rpartition(":")
            return (not backends or backend in backends) and (not archs or arch in (*archs, "any"))

        found = records_in(store_at(self.settings.snapshots), self.paths) if self.has_tests else []
        return self.named([each for each in found if is_chosen(each.target)])

    def named(self, records: Sequence[TestRecord]) -> dict[TestRecord, str]:
        """Those that the paths and -k choose, with their ids."""
        ids = Names(self.settings.root).ids([each for each in records if self.paths.reaches(each.file)])
        return {record: name for record, name in ids.items() if self.selects(name)}

    @cached_property
    def selects(self) -> Callable[[str], bool]:
        matches = keyword_matcher(self.keyword)
        return lambda name: self.paths.holds(name) and matches(name)

    @property
    def tests(self) -> TestChoice:
        return TestChoice(str(self.folder), self.paths.for_pytest, self.keyword)


def choosing(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add paths, -k, --backend and --arch, and pass `choice` in their place."""

    @paths_argument
    @selection_options
    @functools.wraps(command)
    def with_choice(paths: list[str], **rest: Any) -> Any:
        options = {key: rest.pop(key) for key in ("keyword", "backends", "archs", "exhaustive")}
        return command(choice=Choice.of(paths, **options), **rest)

    return with_choice
