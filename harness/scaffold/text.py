"""Edits a user's text file, and keeps its line endings, its odd bytes and its mode."""

import re
from dataclasses import dataclass
from pathlib import Path

from harness.core.files import write_atomically


@dataclass
class TextFile:
    """`text` has plain newlines. A file that does not exist is empty."""

    path: Path
    text: str
    newline: str

    @classmethod
    def read(cls, path: Path) -> "TextFile":
        text = path.read_bytes().decode(errors="surrogateescape") if path.exists() else ""
        first = re.search(r"\r\n?|\n", text)
        return cls(path, re.sub(r"\r\n?", "\n", text), first[0] if first else "\n")

    def append(self, lines: list[str]) -> None:
        if self.text and not self.text.endswith("\n"):
            self.text += "\n"
        self.text += "".join(f"{line}\n" for line in lines)

    def save(self) -> None:
        mode = self.path.stat().st_mode if self.path.exists() else None
        write_atomically(self.path.resolve(), self.text.replace("\n", self.newline).encode(errors="surrogateescape"))
        if mode is not None:
            self.path.chmod(mode)
