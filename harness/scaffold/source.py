"""Where a CI job gets this very kernel-golden from. Never by name alone, which an index may give to another package."""

import base64
import hashlib
import io
import json
import os
import zipfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import harness

NAME = "kernel-golden"


@dataclass(frozen=True)
class Source:
    """`place` is a URL, or a path from the project's root. `wheel` is a file that must be written for it."""

    place: str
    wheel: Path | None = None

    def requirement(self, extras: list[str]) -> str:
        brackets = f"[{','.join(extras)}]" if extras else ""
        return f"{NAME}{brackets} @ {self.place}" if "://" in self.place else self.place + brackets


def source_for(root: Path, repository: Path) -> Source:
    """Its git URL, or its folder in the repository. A runner can reach no other origin, and gets a copy."""
    installed = metadata.distribution(NAME)
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    url, vcs = urlsplit(origin.get("url", "")), origin.get("vcs_info")
    # A URL with a login is of no use without it.
    if vcs and url.scheme == "https" and "@" not in url.netloc and "subdirectory" not in origin:
        return Source(f"{vcs['vcs']}+{url.geturl()}@{vcs['commit_id']}")
    folders = [Path(harness.__file__).parents[1], *([Path(url2pathname(url.path))] if "dir_info" in origin else [])]
    if repository in folders:
        return Source(_from(root, repository))
    wheel = repository / ".github" / NAME / f"kernel_golden-{installed.version}-py3-none-any.whl"
    return Source(_from(root, wheel), wheel)


def _from(root: Path, path: Path) -> str:
    relative = os.path.relpath(path, root)
    return relative if relative.partition("/")[0] in (".", "..") else f"./{relative}"


def wheel_of_this_install() -> bytes:
    """Packed from the installed files, since the wheel that they came from may be gone, or may never have been."""
    installed, site = metadata.distribution(NAME), Path(harness.__file__).parents[1]
    info = f"kernel_golden-{installed.version}.dist-info"
    paths = [site / "pytest_kernel_golden.py", *sorted((site / "harness").rglob("*"))]
    kept = [each for each in paths if each.is_file() and "__pycache__" not in each.parts]
    files = {each.relative_to(site).as_posix(): each.read_bytes() for each in kept}
    for name in ("METADATA", "WHEEL", "entry_points.txt"):
        files[f"{info}/{name}"] = str(installed.read_text(name)).encode()
    record = [f"{name},sha256={_hash(data)},{len(data)}\n" for name, data in files.items()]
    files[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def _hash(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
