"""The values of a call's tensors, before and after it, as the arrays that a cell is made of. It imports torch."""

import itertools
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch

from harness.core import Input, Inputs, Tensors
from harness.core.errors import NoPlanError
from harness.core.tensors import as_array, content_digest
from harness.intercept import Call, memory
from harness.numerics import FORMATS, Array

# A larger tensor stays where it is, and is known by a checksum of each such part and by a sample.
_PART = 1 << 24
_SAMPLES = 1024
# For more, no copy is made, and so the call cannot be repeated.
_MOST_COPIED = 1 << 28
# In place of an address: the number of its tensor, times this, and its offset.
_SPACING = 1 << 40


class Values:
    """Made just before the call. Raises NoPlanError for arguments whose values cannot be known."""

    def __init__(self, call: Call) -> None:
        for each in call.arguments:
            if not (memory.is_plain(each) or isinstance(each, int | float | None)):
                raise NoPlanError(f"it is given a {type(each).__name__}")
        self.reach = memory.reach_of(call.arguments)
        self.given = {f"argument {at}": each for at, each in enumerate(call.arguments) if memory.is_plain(each)}
        self.given |= {f"pointed tensor {at}": each for at, each in enumerate(self.reach.pointed)}
        spans = {name: memory.span(each) for name, each in self.given.items()}
        self.can_repeat = sum(each.numel() for each in spans.values()) <= _MOST_COPIED
        self._spans, self._before = spans, _copies(spans) if self.can_repeat else {}
        self._arrays = {name: self._arrays_of(name, each) for name, each in self.given.items()}
        parts = [
            [Input("in", array) for array in self._arrays[f"argument {at}"].values()]
            if memory.is_plain(each)
            else [Input("scalar", self._number(each, at))]
            for at, each in enumerate(call.arguments)
        ]
        pointed = [self._arrays[name].values() for name in self.given if name.startswith("pointed")]
        parts += [[Input("in", each) for each in arrays] for arrays in (*pointed, _overlaps(list(spans.values())))]
        self.inputs = Inputs(tuple(itertools.chain(*parts)))
        self.layouts = tuple((tuple(each.shape), each.stride()) for each in self.given.values())

    def state(self, written: Tensors | None = None) -> str:
        """A digest of its tensors before the call, or with what that has `written`."""
        before = {name: each for arrays in self._arrays.values() for name, each in arrays.items()}
        return content_digest(before | (written or {}))

    def _number(self, value: Any, position: int) -> Any:
        return self._portable(np.array(value)).item() if position in self.reach.tables else value

    def _portable(self, addresses: Array) -> Array:
        return self.reach.relocated(addresses, lambda index: (index + 1) * _SPACING)

    def _arrays_of(self, name: str, tensor: Any) -> Tensors:
        raw = memory.span(tensor)
        if max(raw.numel(), tensor.numel() * tensor.itemsize) > _PART:
            return {f"{name} (checksums)": _checksums(raw), f"{name} (sample)": _sample(raw, tensor.dtype)}
        array = _array(tensor)
        return {name: self._portable(array) if self.reach.tables and array.dtype.name.endswith("int64") else array}

    def written(self, returned: Any) -> Tensors:
        """What the call has changed, and what it returns."""
        outputs: Tensors = {}
        for name, tensor in self.given.items():
            if self.can_repeat and torch.equal(self._spans[name], self._before[name]):
                continue
            arrays = self._arrays_of(name, tensor)
            if any(each.tobytes() != self._arrays[name][key].tobytes() for key, each in arrays.items()):
                outputs |= arrays
        for name, tensor in results(returned).items():
            outputs |= self._arrays_of(name, tensor)
        return outputs

    def repeated(self, call: Call, times: int) -> Iterator[Tensors]:
        """What the call writes when it is made again. Its tensors end as the first one left them."""
        after = _copies(self._spans)
        try:
            for _ in range(times):
                self._restore(self._before)
                yield self.written(call.run())
        finally:
            self._restore(after)

    def _restore(self, copies: Mapping[str, Any]) -> None:
        for name, each in copies.items():
            # An input may lie in memory that cannot be written.
            if not torch.equal(self._spans[name], each):
                self._spans[name].copy_(each)

    def write(self, outputs: Tensors, returned: Any) -> bool:
        """Puts a record in the place of a run, if it has all values."""
        tensors = self.given | results(returned)
        if self.reach.tables or not outputs.keys() <= tensors.keys():
            return False
        if any(outputs[name].shape != tensors[name].shape for name in outputs):
            return False
        for name, array in outputs.items():
            np.copyto(as_array(tensors[name]).view(f"V{array.itemsize}"), array.view(f"V{array.itemsize}"))
        return True


def results(returned: Any) -> dict[str, Any]:
    if isinstance(returned, tuple | list):
        return {f"result {at}": each for at, each in enumerate(returned) if memory.is_plain(each)}
    return {"result": returned} if memory.is_plain(returned) else {}


def _copies(spans: Mapping[str, Any]) -> dict[str, Any]:
    return {name: each.clone() for name, each in spans.items()}


def _array(tensor: Any) -> Array:
    """A copy. Packed formats stay as their bytes."""
    name = str(tensor.dtype).removeprefix("torch.")
    is_known = (name in FORMATS and FORMATS[name].bits >= 8) or tensor.is_complex() or name == "bool"
    array = as_array(tensor if is_known else tensor.detach().view(torch.uint8))
    return np.array(array, order="C", copy=None if tensor.is_cuda else True)


def _overlaps(spans: list[Any]) -> list[Array]:
    """Which arguments share memory, and how far apart they start: with the same values, that is another input."""
    found = [
        (first, second, b.storage_offset() - a.storage_offset())
        for (first, a), (second, b) in itertools.combinations(enumerate(spans), 2)
        if a.untyped_storage() is b.untyped_storage()
        and -b.numel() < b.storage_offset() - a.storage_offset() < a.numel()
    ]
    return [np.array(found, np.int64)] if found else []


@cache
def _weights(device: Any) -> Any:
    return torch.from_numpy((np.random.PCG64(0).random_raw(_PART // 4) | 1).view(np.int64)).to(device)


def _checksums(raw: Any) -> Array:
    """Wrapping sums of integers, which are the same in any order and on any device."""
    sums = []
    for part in raw.split(_PART):
        words = torch.cat([part, part.new_zeros(-part.numel() % 4)]).view(torch.int32).long()
        sums.append(words.mul_(_weights(raw.device)[: words.numel()]).sum())
    return as_array(torch.stack(sums))


def _sample(raw: Any, dtype: Any) -> Array:
    elements = raw.view(-1, dtype.itemsize)
    step = max(1, len(elements) // _SAMPLES) | 1
    return _array(elements[::step].contiguous().view(-1).view(dtype))
