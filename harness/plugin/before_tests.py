"""Gets the verdicts of all of a run's cells from one session, ahead of their tests."""

import pickle
import shutil
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

import pytest
from msgspec.structs import replace

from harness.core import Blobs, Cell, Result, Tensors
from harness.core.errors import GoldenError
from harness.core.evidence import RECORDABLE
from harness.core.files import locked, write_atomically
from harness.plugin.extension import is_updating
from harness.run import bundle
from harness.session import pytest_setup
from harness.session.checking import Checked, Load, stopped
from harness.session.context import Context
from harness.session.handed_in import HandedIn, agreed
from harness.session.selection import Selection
from harness.session.session import Judging, Session

SHARED_FOLDER = "golden_folder"


class Verdicts:
    def __init__(self, config: pytest.Config, selection: Selection, handed_in: HandedIn) -> None:
        self._config, self._selection, self._handed_in = config, selection, handed_in
        self._by_id: dict[str, tuple[Checked, Blobs]] = {}

    @cached_property
    def folder(self) -> Path:
        """xdist's workers share that of their controller."""
        if shared := getattr(self._config, "workerinput", {}).get(SHARED_FOLDER):
            return Path(shared)
        temporary = tempfile.TemporaryDirectory(prefix="golden-", ignore_cleanup_errors=True)
        self._config.add_cleanup(temporary.cleanup)
        return Path(temporary.name)

    @cached_property
    def blobs(self) -> Blobs:
        """What this run has made itself."""
        return Blobs(self.folder / "blobs")

    def reach(
        self, cells: Sequence[Cell], *, has_fixtures: bool, is_alone: bool, then: Callable[[str], None] | None
    ) -> None:
        """Under xdist the first worker to get here does it for all, on every core, so nothing is compiled twice.

        With `is_alone`, no test or fixture follows that could need the GPU's memory. `then` gets the ids of
        most cells as soon as they have their verdicts. It is only for a run to which no results are handed in.
        """
        config, settings, shared = self._config, self._selection.project.settings, self.folder / "verdicts.pickle"
        with locked(self.folder):
            if shared.exists():
                self._by_id = pickle.loads(shared.read_bytes())
                return
            setup = pytest_setup.to_share(config, settings, pytest_setup.arguments_of(config))
            echo, simulates = config.option.capture == "no", config.option.golden_model
            context = Context(
                self.folder,
                settings.timeout,
                settings,
                echo=echo,
                simulates=simulates,
                has_fixtures=has_fixtures,
                **setup,
            )
            with ExitStack() as stack:
                session = stack.enter_context(Session(context))
                # The project's hooks may change what builders read.
                self._judge(cells, session, None if context.sets_builders_up else then)
                if is_alone:
                    # A CUDA context takes a while to go.
                    session.workers.dismiss()
                    config.add_cleanup(stack.pop_all().close)
            if not is_updating(config, has_golden=False):
                # There may be tens of thousands, and only an update still needs them.
                (deleting := threading.Thread(target=shutil.rmtree, args=[self.blobs.folder, True])).start()
                config.add_cleanup(deleting.join)
            if hasattr(config, "workerinput"):
                write_atomically(shared, pickle.dumps(self._by_id))

    def _judge(self, cells: Sequence[Cell], session: Session, then: Callable[[str], None] | None) -> None:
        option = self._config.option
        may_run = not option.golden_results or self._selection.archs is not None
        own = [cell for cell in cells if may_run and not self._handed_in.with_outcomes(cell.id)]
        builds_all = option.golden_model or option.golden_require == "build"
        stamps = {cell.id: cell.origin.stamp for cell in own if option.golden_emit}

        def noting_build(result: Result, checked: Checked) -> Checked:
            if option.golden_require == "build" and checked.row.verdict == "unchecked" and result.is_built:
                checked.row.evidence = "build"
            return checked

        def announce(cell: Cell, result: Result, checked: Checked) -> None:
            if then:
                self._by_id[cell.id] = noting_build(result, checked), session.blobs
                then(cell.id)

        judging = Judging(session, len(cells), announce)
        made = session.results(
            own,
            native=option.golden_native,
            is_asked_for=lambda each: builds_all or self._selection.asks_for(each),
            then=lambda cell, result: judging.add(cell, result, session.blobs),
        )
        if option.golden_emit:
            kept = [replace(each, stamp=stamps[each.id]) for each in made if each.evidence in (*RECORDABLE, None)]
            bundle.write_results(option.golden_emit, kept, session.blobs)
        for cell in sorted(set(cells) - set(own), key=lambda each: each.id):
            try:
                for result, source in self._handed_in.strongest(cell, cell.id):
                    judging.add(cell, result, source)
                stop = stopped(cell, "unchecked", f"there are no results for it on {cell.target}")
            except GoldenError as error:
                stop = stopped(cell, "error", str(error))
            self._by_id[cell.id] = stop, session.blobs
        judged = defaultdict(list)
        for cell, result, source, checked in judging.finish():
            judged[cell].append((noting_build(result, checked), source))
        self._by_id |= {cell.id: agreed(cell, each) for cell, each in judged.items()}

    def of(self, cell: Cell) -> tuple[Checked, Load]:
        """And where an update finds the tensors that it stores."""
        checked, source = self._by_id[cell.id]

        def load(name: str) -> Tensors:
            for blobs in (source, self.blobs):
                if blobs.path(name).exists():
                    return blobs.get_tensors(name)
            return self._selection.store.case(cell.folder).outputs(cell.point.name, name)

        return checked, load
