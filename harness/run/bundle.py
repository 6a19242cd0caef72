"""Bundles and results on disk: a JSON manifest beside a folder of blobs."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from harness.core import Blobs, Program, Result, Target, Task, digest
from harness.core.errors import DamagedError, GoldenError
from harness.core.files import write_atomically
from harness.core.targets import sm_number
from harness.core.tensors import FORMAT_VERSION, check_version

BUNDLE, RESULTS = "bundle.json", "results.json"


class _Manifest(msgspec.Struct):
    format: int
    digest: str = ""
    cells: msgspec.Raw = msgspec.Raw(b"[]")


def blobs_in(folder: Path) -> Blobs:
    if (folder / "blobs").is_symlink():
        raise DamagedError(f"{folder / 'blobs'} is a link, which may lead out of {folder}")
    return Blobs(folder / "blobs")


def check_destination(folder: Path, manifest: str) -> None:
    """Only an earlier output of the same kind is replaced."""
    if folder.exists() and not (folder.is_dir() and {each.name for each in folder.iterdir()} <= {manifest, "blobs"}):
        raise GoldenError(f"{folder} holds something else: name a new or empty folder")


def withdraw(folder: Path, manifest: str) -> None:
    """Call it first, so that an earlier output cannot pass for that of a run which then fails."""
    check_destination(folder, manifest)
    (folder / manifest).unlink(missing_ok=True)


def write_bundle(folder: Path, tasks: Sequence[Task], source: Blobs) -> None:
    tasks = [task if _can_jit(task) else _without_ptx(task) for task in tasks]
    programs = [(task, each) for task in tasks for each in task.variants.values() if isinstance(each, Program)]
    names = [name for task, each in programs for name in (task.inputs, each.code.binary, each.code.ptx)]
    _write(folder, BUNDLE, tasks, names, source)


def _can_jit(task: Task) -> bool:
    target = Target.parse(task.target)
    return target.is_gpu and sm_number(target.arch) < 90


def _without_ptx(task: Task) -> Task:
    variants = {
        name: replace(each, code=replace(each.code, ptx=None)) if isinstance(each, Program) else each
        for name, each in task.variants.items()
    }
    return replace(task, variants=variants)


def write_results(folder: Path, results: Sequence[Result], source: Blobs) -> None:
    _write(folder, RESULTS, results, [name for each in results for name in each.files], source)


def _write(folder: Path, manifest: str, cells: Sequence[Any], names: Iterable[str | None], source: Blobs) -> None:
    check_destination(folder, manifest)
    blobs, wanted = blobs_in(folder), set(filter(None, names))
    for name in wanted:
        write_atomically(blobs.path(name), source.path(name).read_bytes())
    content = _Manifest(FORMAT_VERSION, digest(cells), msgspec.Raw(msgspec.json.encode(cells)))
    write_atomically(folder / manifest, msgspec.json.encode(content))
    for path in blobs.folder.glob("[0-9a-f]" * 16):
        if path.name not in wanted:
            path.unlink()


def read_bundle(folder: Path) -> list[Task]:
    if not (folder / BUNDLE).is_file():
        raise GoldenError(f"{folder} is no bundle: it has no {BUNDLE}. `golden build -o` writes one")
    return _read(folder / BUNDLE, list[Task])  # type: ignore[no-any-return]


def read_results(folder: Path) -> list[tuple[Result, Blobs]]:
    """Of the folder and all folders in it, as a CI job's downloaded artifacts are laid out."""
    manifests = sorted(folder.rglob(RESULTS))
    if not manifests:
        raise GoldenError(f"{folder} holds no {RESULTS}. `golden run -o` and --golden-emit write one")
    sources = {path: blobs_in(path.parent) for path in manifests}
    return [(result, blobs) for path, blobs in sources.items() for result in _read(path, list[Result])]


def _read(path: Path, kind: Any) -> Any:
    try:
        manifest = msgspec.json.decode(path.read_bytes(), type=_Manifest)
        check_version(manifest.format, path)
        cells = msgspec.json.decode(manifest.cells, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DamagedError(f"{path} is damaged: {error}") from None
    if digest(cells) != manifest.digest:
        raise DamagedError(f"{path} is damaged: its content does not match its digest")
    return cells
