"""The `tensor_snapshot` fixture: the same store and diagnosis for ordinary tests."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from harness import tensors
from harness.errors import DamagedError, GoldenError
from harness.judge.change import compare
from harness.numerics import FORMATS, Array
from harness.plugin.extension import assert_entry, check_apart, is_updating
from harness.records import digest
from harness.settings import snapshot_folder
from harness.store.ledger import Entry
from harness.store.shelf import NO_INPUTS, TESTS, Shelf
from harness.targets import HOST, machine

_VARIANT = "default"


class TensorSnapshot:
    # Makes NumPy leave `array == tensor_snapshot` to us.
    __array_ufunc__ = None

    def __init__(self, request: pytest.FixtureRequest, snapshot: Any) -> None:
        self._config, self._node, self._snapshot = request.config, request.node, snapshot
        self._name: str | None = None
        self._target = "any"
        self._count = 0
        self.explanation: list[str] = []
        self.pending: list[Callable[[], None]] = []
        self._places: set[str] = set()

    def __call__(self, name: str | None = None, *, per_arch: bool = False) -> "TensorSnapshot":
        """For the next comparison: a name in place of its number, and whether each GPU or CPU arch has its own."""
        self._name, self._target = name, (machine().gpu or HOST) if per_arch else "any"
        return self

    def __repr__(self) -> str:
        return "tensor_snapshot"

    def __eq__(self, result: object) -> bool:
        name, target = self._name, self._target
        self()
        if name is None:
            name, self._count = str(self._count or ""), self._count + 1
        try:
            return self._check(dict(_flattened(result, "result")), name, target)
        except (GoldenError, OSError) as error:
            message = str(error)
        pytest.fail(message, pytrace=False)

    def __ne__(self, result: object) -> bool:
        raise TypeError("compare with tensor_snapshot by ==")

    __hash__ = None  # type: ignore[assignment]

    def _place(self, name: str) -> tuple[Shelf, str]:
        test, _, params = self._node.nodeid.partition("::")[2].partition("[")
        parts = [_safe(params.removesuffix("]")) if params else _VARIANT, *([_safe(name)] if name else [])]
        return _shelf(self._config, self._node.path, test), "+".join(parts)

    def _check(self, arrays: tensors.Tensors, name: str, target: str) -> bool:
        if not arrays:
            raise GoldenError("the result holds no tensor, so there is nothing to compare")
        tensors.check_size(sum(each.nbytes for each in arrays.values()), "the result")
        shelf, point = self._place(name)
        bits = tensors.content_digest(arrays)
        entry, golden = Entry(NO_INPUTS, {_VARIANT: ("bits", bits)}), shelf.entries(target).get(point)
        old, damage = None, None
        try:
            old = golden and shelf.outputs(point, next(iter(golden.files), ""))
        except DamagedError as error:
            damage = str(error)
        place = f"{shelf.ledger_path(target)}#{point}"
        if place in self._places:
            raise GoldenError(f"this test compares twice under the name {name!r}: give each its own")
        self._places.add(place)

        def write() -> None:
            # Copied now and recorded only once the test has passed, since its later lines may reject the result.
            kept = {key: array.copy() for key, array in arrays.items()}
            self.pending.append(lambda: shelf.record(target, point, entry, None, lambda _: kept))

        may_write = is_updating(self._config, has_golden=golden is not None) and not self._node.get_closest_marker(
            "xfail"
        )
        compared = assert_entry(
            self._snapshot, place, entry, golden, is_damaged=damage is not None, write=write if may_write else None
        )
        if not compared.holds:
            lines = (
                [f"the golden cannot be read: {damage}"]
                if damage
                else list(_explain(arrays, old))
                if old
                else ["no golden yet"]
            )
            self.explanation = [*lines, "accept it with pytest --snapshot-update"]
        return compared.holds


@lru_cache(1)
def _shelf(config: pytest.Config, path: Path, test: str) -> Shelf:
    root, file = snapshot_folder(config), Path(os.path.relpath(path, config.rootpath)).with_suffix("")
    check_apart(config, root, {path.parent})
    folders = (part.replace("..", "__") for part in file.parts)
    return Shelf(root, root.joinpath(TESTS, *folders, _safe(test.replace("::", "."))))


def _safe(text: str) -> str:
    """Any text as a file name that no other text shares, even where letter case does not count."""
    if re.fullmatch(r"[a-z0-9_-][a-z0-9_.-]{0,59}", text) and text != _VARIANT:
        return text
    return f"{re.sub(r'[^A-Za-z0-9_-]+', '_', text)[:60]}.{digest(text)}"


def _flattened(value: Any, path: str) -> Iterator[tuple[str, Array]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flattened(item, f"{path}[{key!r}]")
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from _flattened(item, f"{path}[{index}]")
    else:
        yield path, tensors.as_array(value)


def _explain(new: tensors.Tensors, old: tensors.Tensors) -> Iterator[str]:
    yield from (f"{name} is {'new' if name in new else 'gone'}" for name in sorted(new.keys() ^ old.keys()))
    for name in (each for each in new if each in old):
        ours, theirs = new[name], old[name]
        if ours.dtype == theirs.dtype:
            ours, theirs = _comparable(ours), _comparable(theirs)
        for account in compare([ours], [theirs], []):
            yield (
                account.headline.replace("output 0", name)
                if "output 0" in account.headline
                else f"{name}: {account.headline}"
            )
            yield from account.lines


def _comparable(array: Array) -> Array:
    """Complex numbers as pairs, and formats that the numerics do not know as their bytes."""
    if array.dtype.name in FORMATS:
        return array
    return np.ascontiguousarray(array)[..., None].view(array.real.dtype if array.dtype.kind == "c" else np.uint8)
