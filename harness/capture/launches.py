"""Carries out the launches of one test, and makes a cell of each. Importing this module imports torch."""

import contextlib
import dataclasses
import re
import threading
import weakref
from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch
from msgspec.structs import replace

from harness.capture.cells import Captured, CapturedCell, judged, result_of
from harness.capture.values import Values
from harness.core import Golden, Outcome, Program, Result, Task, Tensors
from harness.core.errors import GoldenError, NoPlanError, UncheckedError
from harness.core.points import UNNAMED
from harness.core.records import HAZARDS, with_code
from harness.core.tensors import content_digest
from harness.intercept import Call, current, memory, needs_gpu, simulation
from harness.session import router
from harness.store.folder import CaseStore
from harness.store.places import Place

# Of one kernel in one test. A loop that makes new tensors in each turn has no other end.
MOST_LAUNCHES = 32
# How often the very same call has its tensors read again. After that it is a timing loop, which must not be slowed.
_MOST_DOUBTED = 3
# How often an update repeats a launch to see whether its bits vary: with atomics, and without.
_REPEATS = {True: 24, False: 2}
_ATOMIC = re.compile(r"\b(atom|red|cp\.reduce)\.")
# It prints, or keeps something of its own from one launch to the next.
_HAS_EFFECTS = re.compile(r"vprintf|^(\.visible )?\.global\b[^=;]*;", re.M)


class Launches:
    """`uncaptured` counts the calls that got no cell, by target and reason, and `repeats` those that need none."""

    def __init__(self, nodeid: str, place: Place, store: CaseStore, *, updates: bool, simulates: bool) -> None:
        self._nodeid, self._place, self._store = nodeid, place, store
        self._updates, self._simulates = updates, simulates
        self.captured: list[Captured] = []
        self.uncaptured: Counter[tuple[str, str]] = Counter()
        self.repeats = 0
        self._counts: Counter[Hashable] = Counter()
        self._calls: dict[Hashable, list[Any]] = {}
        # By call, the values that it last left in its tensors, and how often it has found them so.
        self._left: dict[Hashable, tuple[str, int]] = {}
        self._inputs: set[Hashable] = set()

    def handle(self, call: Call) -> Any:
        key, is_same_call = self._identify(call)
        left, times = self._left.pop(key, (None, 0))
        if is_same_call and left is None:
            self.repeats += 1
            return simulation.carry_out(call)
        try:
            self._check_capturable(call)
            with torch._C.DisableTorchFunction():
                values = Values(call)
        except (NoPlanError, GoldenError, RuntimeError, TypeError) as reason:
            if is_same_call and self._counts[call.kernel] <= MOST_LAUNCHES:
                self.repeats += 1
            else:
                self.uncaptured[str(call.target), str(reason).partition("\n")[0]] += 1
            return simulation.carry_out(call)
        # torch does not count what a kernel, NumPy or `.data` writes.
        times = times + 1 if is_same_call and left == values.state() else 0
        self._counts[call.kernel] -= bool(times)
        if times or (seen := (call.kernel, values.inputs.digest, values.layouts)) in self._inputs:
            self.repeats += 1
            returned = simulation.carry_out(call)
        else:
            # By target, so that a number does not depend on which backends a run has chosen.
            number = 1 + sum(each.result.target == str(call.target) for each in self.captured)
            cell = CapturedCell.of(self._nodeid, self._place, number, call.target, values.inputs)
            returned = (self._stand_in if current().stands_in and call.on_gpu else self._run)(call, cell, values)
            self._inputs.add(seen)
        if times < _MOST_DOUBTED:
            with torch._C.DisableTorchFunction():
                self._left[key] = values.state(values.written(None)), times
        return returned

    def _identify(self, call: Call) -> tuple[Hashable, bool]:
        """And whether the very same call has been made, with tensors that torch has not written since."""
        with torch._C.DisableTorchFunction():
            tensors = [each for each in call.arguments if memory.is_plain(each)]
            if any(each.is_inference() for each in tensors):
                return None, False
            key = (
                call.kernel,
                tuple(_identity(each) if memory.is_plain(each) else repr(each) for each in call.arguments),
            )
            is_same = key in self._calls and all(each() is not None for each in self._calls[key])
            self._calls[key] = [weakref.ref(each.untyped_storage()) for each in tensors]
        return key, is_same

    def _check_capturable(self, call: Call) -> None:
        if call.obstacle:
            raise NoPlanError(call.obstacle)
        if call.on_gpu and torch.cuda.is_initialized():
            if torch.cuda.is_current_stream_capturing():
                raise NoPlanError("it is part of a CUDA graph")
            if torch.cuda.current_stream() != torch.cuda.default_stream():
                raise NoPlanError("it runs on a stream of its own, which must not be made to wait")
        if threading.current_thread() is not threading.main_thread() and torch._C._current_graph_task_id() < 0:
            raise NoPlanError("it is launched from another thread")
        self._counts[call.kernel] += 1
        if self._counts[call.kernel] > MOST_LAUNCHES:
            raise NoPlanError(f"its test launches one kernel more than {MOST_LAUNCHES} times")

    def _golden(self, cell: CapturedCell) -> Golden | None:
        with contextlib.suppress(GoldenError):  # The judge reports it.
            golden = self._store.golden(str(cell.target), cell.point.name)
            return golden if golden and golden.entry.inputs == cell.inputs.digest else None
        return None

    def _run(self, call: Call, cell: CapturedCell, values: Values) -> Any:
        returned = call.run()
        if call.on_gpu:
            # The launcher may have been given a stream.
            torch.cuda.synchronize()
        program = None
        # It only adds evidence, and must not change what the test sees.
        with contextlib.suppress(Exception):
            program = call.program()
        with torch._C.DisableTorchFunction():
            outputs = values.written(returned)
            outcome = Outcome("bits", bits=content_digest(outputs))
            result = result_of(cell, with_code(outcome, program) if program else outcome, "ran")
            varies = self._varies(call, values, program, result, self._golden(cell))
        self._judge(dataclasses.replace(cell, deterministic=not varies), call, result, outputs)
        return returned

    def _varies(self, call: Call, values: Values, program: Program | None, now: Result, golden: Golden | None) -> bool:
        kind, bits = golden.entry.outcomes.get(UNNAMED, (None, None)) if golden else (None, None)
        is_same_code = bool(golden and program and _has_same_code(now, program, golden))
        if kind == "varies" and (is_same_code or program is None or not self._updates):
            return True
        if (kind == "bits" and bits in now.files) or (golden is None and not self._updates):
            return False
        if kind == "bits" and is_same_code and golden and golden.evidence == "ran" and not values.reach.tables:
            return True
        ptx = current().blobs.get(program.code.ptx).decode() if program and program.code.ptx else ""
        has_atomics = bool(_ATOMIC.search(ptx))
        if _HAS_EFFECTS.search(ptx) or not values.can_repeat:
            return has_atomics
        with contextlib.closing(values.repeated(call, _REPEATS[has_atomics])) as again:  # type: ignore[type-var]
            return any(content_digest(each) not in now.files for each in again)

    def _stand_in(self, call: Call, cell: CapturedCell, values: Values) -> Any:
        try:
            program = simulation.program_of(call)
            returned, allocated = call.allocate(program.plan)
        except NoPlanError as reason:
            needs_gpu(str(reason))
        golden = self._golden(cell)
        kind, bits = golden.entry.outcomes.get(UNNAMED, (None, None)) if golden else (None, None)
        result = result_of(cell, Outcome("unchecked"), None)
        is_same_code = bool(golden and _has_same_code(result, program, golden))
        with torch._C.DisableTorchFunction():
            if golden and bits and is_same_code and not self._simulates and self._recall(cell, bits, values, returned):
                result, outputs = result_of(cell, golden.entry.as_outcomes()[UNNAMED], "same-code"), {}
            else:
                outcome = simulation.simulate(call, program, allocated)
                if outcome.kind in HAZARDS and is_same_code and not self._simulates:
                    outcome = Outcome(
                        "unchecked", f"its code is as recorded, but the simulator finds it {outcome.kind}"
                    )
                outputs = values.written(returned) if outcome.kind == "bits" else {}
                outcome = replace(outcome, bits=content_digest(outputs) if outcome.kind == "bits" else None)
                outcome = with_code(replace(outcome, other_bits=None), program)
                result = result_of(cell, outcome, None if outcome.kind == "unchecked" else "model")
        self._judge(dataclasses.replace(cell, deterministic=kind != "varies"), call, result, outputs)
        if not result.files:
            needs_gpu(result.outcomes[UNNAMED].detail)
        return returned

    def _recall(self, cell: CapturedCell, bits: str, values: Values, returned: Any) -> bool:
        try:
            return values.write(self._store.outputs(cell.point.name, bits), returned)
        except (UncheckedError, GoldenError):
            return False

    def _judge(self, cell: CapturedCell, call: Call, result: Result, outputs: Tensors) -> None:
        launch = judged(cell, call.name, result, outputs, self._store, self.captured)
        self.captured.append(launch if self._updates else dataclasses.replace(launch, tensors={}))


def _identity(tensor: Any) -> Hashable:
    return id(tensor.untyped_storage()), tensor.storage_offset(), tuple(tensor.shape), tensor.stride(), tensor._version


def _has_same_code(result: Result, program: Program, golden: Golden) -> bool:
    return router.has_same_code(Task(result.id, result.target, "", result.inputs, {}, {UNNAMED: program}), golden)
