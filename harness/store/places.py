"""Where the goldens of an ordinary test lie."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from harness.core import digest
from harness.core.points import UNNAMED
from harness.core.settings import project_root
from harness.store.folder import TESTS

if TYPE_CHECKING:
    import pytest


@dataclass(frozen=True)
class Place:
    """A test's `folder` in the store, and the `point` of its first golden. The others add `+NAME` to that."""

    folder: str
    point: str

    @classmethod
    def of(cls, item: "pytest.Item") -> "Place":
        import pytest

        test, bracket, params = item.name.partition("[")
        classes = [each.name for each in item.listchain() if isinstance(each, pytest.Class)]
        file = Path(os.path.relpath(item.path, project_root(item.config))).with_suffix("")
        folders = (part.replace("..", "__") for part in file.parts)
        folder = "/".join([TESTS, *folders, safe(".".join([*classes, test]))])
        return cls(folder, safe(params.removesuffix("]")) if bracket else UNNAMED)


def safe(text: str) -> str:
    """Any text as a file name that no other text shares, even where letter case does not count."""
    if re.fullmatch(r"[a-z0-9_-][a-z0-9_.-]{0,59}", text) and text != UNNAMED:
        return text
    return f"{re.sub(r'[^A-Za-z0-9_-]+', '_', text)[:60]}.{digest(text)}"
