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
from harness.session.pytest_runs import TestChoice
from harness.session.recorded_tests import Paths
from harness.session.selection import Selection
from harness.store.folder import TESTS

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
        # With no ini file, pytest's root depends on where it is started.
        with contextlib.chdir(folder):
            config = configuration(*(() if project else paths) or ["."])
        settings = Settings.of(config)
        return cls(settings, folder, Paths.parse(settings.root, paths), config.getini("golden_capture"), **options)

    @property
    def _case_folders(self) -> list[str]:
        return [Path(os.path.relpath(each, self.settings.root)).as_posix() for each in self.settings.case_folders]

    @property
    def has_cases(self) -> bool:
        return any(map(self.paths.reaches, self._case_folders))

    @property
    def has_tests(self) -> bool:
        """Beside cases, tests count only where they are named, captured or recorded."""
        is_used = self.captures or (self.settings.snapshots / TESTS).is_dir()
        return not self.exhaustive and bool(self.paths.given or is_used or not self.settings.case_folders)

    @cached_property
    def selection(self) -> Selection:
        """Of the cases, so there must be some."""
        project = current_project(self.folder if self.folder.is_relative_to(self.settings.root) else self.settings.root)
        return Selection.parse(project, self.backends, self.archs)

    def cells(self) -> list[Cell]:
        """Of the cases."""
        cells = cells_of(self.selection, self.keyword, exhaustive=self.exhaustive) if self.has_cases else []
        return [each for each in cells if self.paths.holds(each.id)]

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
