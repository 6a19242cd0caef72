"""A folder of files named by their content, through which stages and machines hand over bulky data."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from harness.core import tensors
from harness.core.errors import DamagedError
from harness.core.files import write_atomically
from harness.core.records import digest
from harness.numerics import Array


@dataclass(frozen=True)
class Blobs:
    folder: Path

    def path(self, name: str) -> Path:
        """Names come from manifests, so only a digest may become a path, and no link is followed."""
        path = self.folder / name
        if not re.fullmatch(r"[0-9a-f]{16}", name) or path.is_symlink():
            raise DamagedError(f"{self.folder} names {name!r}, which is not a plain file inside it")
        return path

    def put(self, data: bytes) -> str:
        name = digest(data)
        if not self.path(name).exists():
            write_atomically(self.path(name), data)
        return name

    def get(self, name: str) -> bytes:
        try:
            data = self.path(name).read_bytes()
        except FileNotFoundError:
            raise DamagedError(f"{self.path(name)} is missing") from None
        if digest(data) != name:
            raise DamagedError(f"{self.path(name)} is damaged: its content does not match its digest")
        return data

    def put_tensors(self, arrays: Mapping[str, Array]) -> str:
        name = tensors.content_digest(arrays)
        if not self.path(name).exists():
            write_atomically(self.path(name), tensors.encode(arrays))
        return name

    def get_tensors(self, name: str) -> tensors.Tensors:
        return tensors.read(self.path(name), name)
