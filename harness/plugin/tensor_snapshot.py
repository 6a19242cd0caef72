"""The `tensor_snapshot` fixture: the same judge, store and diagnosis for ordinary tests."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, NoReturn

import numpy as np
import pytest
from msgspec.structs import replace as changed

from harness.core import tensors
from harness.core.errors import GoldenError
from harness.core.settings import snapshot_folder
from harness.core.targets import HOST, hardware
from harness.plugin.check import compare
from harness.plugin.extension import check_apart, is_updating
from harness.plugin.recorder import Update, recorder_of
from harness.plugin.snapshot_rows import add_row
from harness.session.checking import check_tensors
from harness.session.recorded_tests import record_id
from harness.store.folder import CaseStore, store_at
from harness.store.places import Place, safe

_PER_CHANNEL = ("per_channel_scales", "per_channel_zero_points", "per_channel_axis")


class TensorSnapshot:
    # Makes NumPy leave `array == tensor_snapshot` to us.
    __array_ufunc__ = None

    def __init__(self, request: pytest.FixtureRequest) -> None:
        self._config, self._node = request.config, request.node
        self._name: str | None = None
        self._target = "any"
        self._count = 0
        self.explanation: list[str] = []
        self._compared: set[tuple[str, str]] = set()
        self._mismatch: list[str] = []
        self._is_finished = False
        self._recorder = recorder_of(self._config)
        self._recorder.after_call.append(self._finish)
        request.addfinalizer(self._finish_late)

    def __call__(self, name: str | None = None, *, per_arch: bool = False) -> "TensorSnapshot":
        """For the next comparison: a name in place of its number, and whether each GPU or CPU arch has its own."""
        self._name, self._target = name, (hardware().gpu or HOST) if per_arch else "any"
        return self

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        # A masked array does not leave the comparison to us, and would make it element by element.
        pytest.fail("this type compares by elements: write tensor_snapshot == result", pytrace=False)

    def __repr__(self) -> str:
        return "tensor_snapshot"

    def __eq__(self, result: object) -> bool:
        name, target = self._name, self._target
        self()
        if name is None:
            name, self._count = str(self._count or ""), self._count + 1
        try:
            return self._check(_arrays(result), name, target)
        except (GoldenError, OSError) as error:
            message = str(error)
        pytest.fail(message, pytrace=False)

    def __ne__(self, result: object) -> bool:
        raise TypeError("compare with tensor_snapshot by ==")

    __hash__ = None  # type: ignore[assignment]

    @cached_property
    def _place(self) -> tuple[CaseStore, str]:
        """The test's records, and the point of the first comparison."""
        place, root = Place.of(self._node), snapshot_folder(self._config)
        check_apart(self._config, root, {self._node.path.parent})
        return store_at(root).case(place.folder), place.point

    @property
    def _may_write(self) -> bool:
        return not self._node.get_closest_marker("xfail")

    def _check(self, arrays: tensors.Tensors, name: str, target: str) -> bool:
        store, point = self._place
        point += f"+{safe(name)}" if name else ""
        if (target, point) in self._compared:
            raise GoldenError(f"this test compares twice under the name {name!r}: give each its own")
        self._compared.add((target, point))
        checked = check_tensors(arrays, store, point, target)
        if comparison := checked.comparison:
            # What a fixture compares as it ends has not been compared yet when the test does.
            entry = replace(comparison.recording.entry, is_optional=self._is_finished)
            recording = replace(comparison.recording, entry=entry)
            checked = replace(checked, comparison=replace(comparison, recording=recording))
        if checked.row.verdict == "error":
            raise GoldenError(checked.row.summary)
        kept: tensors.Tensors = {}
        holds = compare(self._node, checked, store, point, lambda _: kept, may_write=self._may_write)
        add_row(self._config, changed(checked.row, id=record_id(self._node.nodeid, point, target), failed=not holds))
        if checked.row.recorded:
            # Copied now and recorded only once the test has passed, since its later lines may reject the result.
            kept |= {key: array.copy() for key, array in arrays.items()}
        if not holds:
            self.explanation = [checked.row.summary, *checked.row.details, "accept it with pytest --snapshot-update"]
            self._mismatch = self._mismatch or self.explanation
        return holds

    def _finish_late(self) -> None:
        """For a test that asked for the fixture as it ran, and for a comparison in a fixture's tear-down."""
        if self._is_finished:
            self._fail_on_mismatch()
        elif self._recorder.was_called:
            self._finish()

    def _finish(self) -> None:
        """A test that has passed must have compared all that it has goldens for."""
        self._is_finished = True
        self._fail_on_mismatch()
        if self._recorder.has_failed or self._recorder.has_skipped or getattr(self._node, "_excinfo", None):
            return
        store, first = self._place
        for target in store.targets:
            if target != "any" and target != (hardware().gpu or HOST):
                continue
            entries = store.entries(target)
            for point in _points_by_test(store, target).get(first, ()):
                if (target, point) in self._compared or entries[point].is_optional:
                    continue
                if not (self._may_write and is_updating(self._config, has_golden=True)):
                    pytest.fail(
                        f"this test no longer compares the golden {point} of {store.ledger_path(target)}\n"
                        "accept that with pytest --snapshot-update, which keeps the golden and marks it optional",
                        pytrace=False,
                    )
                optional = replace(entries[point], is_optional=True)
                self._recorder.updates.append(Update(store, target, point, optional, None, None))

    def _fail_on_mismatch(self) -> None:
        mismatch, self._mismatch = self._mismatch, []
        if mismatch and not self._recorder.has_failed:
            pytest.fail("\n".join(["a comparison with tensor_snapshot failed, and no assert saw it", *mismatch]), False)


@lru_cache(4)
def _points_by_test(store: CaseStore, target: str) -> dict[str, list[str]]:
    """By the point of the first comparison. Once for all the params of a test, each of which writes only its own."""
    points = defaultdict(list)
    for point in store.entries(target):
        points[point.partition("+")[0]].append(point)
    return points


def _arrays(result: Any) -> tensors.Tensors:
    leaves = list(_leaves(result, "result"))
    if not leaves:
        raise GoldenError("the result holds no tensor, so there is nothing to compare")
    if len(dict(leaves)) < len(leaves):
        raise GoldenError("two keys of the result are written alike: use strings")
    tensors.check_size(sum(tensors.dense_size(each) for _, each in leaves), "the result")
    return {path: tensors.as_array(each) for path, each in leaves}


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Tensors that are more than their elements come apart into all that defines them."""
    is_torch = tensors.is_tensor(value) and not isinstance(value, np.ndarray)
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, f"{path}[{key!r}]")
    elif isinstance(value, tuple | list) or (is_torch and value.is_nested):
        for index, item in enumerate(value.unbind() if is_torch else value):
            yield from _leaves(item, f"{path}[{index}]")
    elif "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        yield from {path: value.filled(0), f"{path}.mask": np.ma.getmaskarray(value)}.items()
    elif is_torch and hasattr(value, "get_mask"):
        yield from {path: value.to_tensor(0), f"{path}.mask": value.get_mask()}.items()
    elif is_torch and value.is_quantized:
        yield path, value.int_repr()
        is_per_tensor = "per_tensor" in str(value.qscheme())
        for name in ("scale", "zero_point") if is_per_tensor else _PER_CHANNEL:
            yield f"{path}.{name}", getattr(value, f"q_{name}")()
    else:
        yield path, value
