"""Builds cells under releases, each in workers that have it in front of their path."""

import importlib
import math
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path

from msgspec.structs import replace
from tqdm import tqdm

from harness import backends
from harness.backends.base import is_within
from harness.build.batches import unbuilt
from harness.core import Cell, Native, Outcome, Result, Task
from harness.core.errors import GoldenError
from harness.history.overlays import search_path
from harness.history.releases import Release
from harness.pool.server import Server
from harness.pool.worker import attempt
from harness.session.session import Session
from harness.session.workers import Overlay

# Programs are left for the caller to run, once for all the releases that share them. Native kernels cannot be.
Built = Task | Result
Wanted = Mapping[Release, Sequence[Cell]]
# It gets a session under the release, or else why that could not be installed.
type Work[T] = Callable[[Sequence[Cell], Session | GoldenError], T]


def torch_server(session: Session) -> Server:
    """Every release of TileLang imports the same torch, which can load while they are installed."""
    threads = os.putenv, "OMP_NUM_THREADS", os.environ.get("OMP_NUM_THREADS", "1")
    server = Server(session.context.folder, threads, (importlib.import_module, "torch"))
    threading.Thread(target=attempt, args=[server.start], daemon=True).start()
    return server


def under_each[T](wanted: Wanted, session: Session, with_torch: Server | None, work: Work[T]) -> dict[Release, T]:
    """Releases side by side, since each spends seconds on one core importing its compiler.

    More than there are cores, or the last of an odd number would leave a core idle.
    """
    at_once = min(len(wanted), 3 * session.cores)
    cores = math.ceil(session.cores / at_once)

    def install(release: Release) -> tuple[Path, ...] | GoldenError:
        with_cute = any(len(backends.get(cell.target.backend).packages) > 1 for cell in wanted[release])
        try:
            return installed(release, with_cute=with_cute)
        except GoldenError as error:
            return error

    def serve(release: Release, overlay: tuple[Path, ...] | GoldenError) -> T:
        if isinstance(overlay, GoldenError):
            return work(wanted[release], overlay)
        parent = None if any((folder / "torch").exists() for folder in overlay) else with_torch
        with Session(session.context, Overlay(overlay, release.name, parent), cores) as own:
            return work(wanted[release], own)

    # Its threads are daemons, so Ctrl-C does not wait for them.
    with ThreadPool(at_once) as threads:
        # All installs first: uv links the files that releases share, which a worker would take for an edit.
        installs = threads.imap(install, wanted)
        overlays = list(tqdm(installs, total=len(wanted), desc="installing", leave=False, disable=None))
        built = threads.starmap(serve, zip(wanted, overlays, strict=True), chunksize=1)
    return dict(zip(wanted, built, strict=True))


def installed(release: Release, *, with_cute: bool) -> tuple[Path, ...]:
    overlay = search_path(release, with_cute=with_cute)
    if not is_within(release.package, overlay):
        raise GoldenError(f"there is no {release.package} in {overlay[0]}")
    return tuple(overlay)


def build(cells: Sequence[Cell], session: Session | GoldenError) -> list[Built]:
    if isinstance(session, GoldenError):
        return [replace(unbuilt(cell, Outcome("error", str(session))), stamp=cell.origin.stamp) for cell in cells]
    tasks = dict(zip(cells, session.build(cells), strict=True))
    native = [cell for cell, task in tasks.items() if any(isinstance(each, Native) for each in task.variants.values())]
    results = dict(zip(native, session.run([tasks[cell] for cell in native], native), strict=True))
    return [results.get(cell, task) for cell, task in tasks.items()]
