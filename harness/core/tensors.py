"""Named arrays as safetensors files, and the digest of their content."""

import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy
import zstandard

from harness.core.abridged import Abridged, Layout
from harness.core.errors import AbridgedError, DamagedError, GoldenError
from harness.core.records import Record, digest
from harness.numerics import Array
from harness.numerics.formats import dtype_named

Tensors = dict[str, Array]

FORMAT_VERSION = 1
# Only abridged tensor files have it, so that a store with none stays readable to 0.1.0.
_ABRIDGED_VERSION = 2
MAX_BYTES = 2 << 30
_METADATA_KEY = "kernel-golden"
_PLAIN_UP_TO = 1024
_X87_MANTISSA = 63
_SAMPLE = 1 << 20
# Level 17 saves 4% of the corpus, and takes over ten times as long.
_LEVEL = 6


class _Header(Record, frozen=True):
    format: int
    tensors: dict[str, Layout]
    # In format 2: the tensors that it stands for, and a digest of their name, of their layouts and of its own content.
    abridges: dict[str, Layout] | None = None
    seal: str | None = None


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(value, np.ndarray) or (torch is not None and isinstance(value, torch.Tensor))


def as_array(value: Any, limited_as: str | None = None) -> Array:
    """The same elements as a NumPy array, from a torch tensor of any dtype, layout or device, or an array-like.

    `limited_as` names it in the error if it is too large, which a sparse tensor or one on a GPU is before any copy.
    """
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        if limited_as:
            check_size(dense_size(value), limited_as)
        return _from_torch(torch, value)
    array = np.asarray(value)
    if array.dtype.kind in "OSUMm" or array.dtype.names:
        raise GoldenError(f"expected a numeric array, tensor or scalar, not {type(value).__name__} of {array.dtype}")
    array = array.astype(array.dtype.newbyteorder("=")) if array.dtype.byteorder == ">" else array
    if array.dtype.char in "gG" and np.finfo(array.dtype).nmant == _X87_MANTISSA:
        # Six of its sixteen bytes are padding, and hold whatever was there before.
        array = array.copy(order="C")
        array.reshape(-1).view(np.uint8).reshape(-1, 16)[:, 10:] = 0
    return array


def dense_size(value: Any) -> int:
    return int(math.prod(value.shape) * value.itemsize) if is_tensor(value) else 0


def _from_torch(torch: Any, tensor: Any) -> Array:
    tensor = tensor.detach()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    tensor = tensor.resolve_conj().resolve_neg()
    name = str(tensor.dtype).removeprefix("torch.")
    if name == "complex32":
        return _from_torch(torch, torch.view_as_real(tensor))
    holder = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(tensor.element_size(), tensor.dtype)
    raw: Array = tensor.view(holder).cpu().numpy()
    if name == "float4_e2m1fn_x2":
        raw, name = np.stack([raw & 15, raw >> 4], -1).reshape(*raw.shape[:-1], -1), "float4_e2m1fn"
    return raw.view(dtype_named(name))


def _words(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(f"u{min(array.itemsize, 8)}")


def content_digest(tensors: Mapping[str, Array]) -> str:
    """Covers names, dtypes, shapes and bits, and not how a file packs them."""
    parts: list[object] = []
    for name, array in sorted(tensors.items()):
        parts += [(name, array.dtype.name, array.shape), _words(array).view(np.uint8).data]
    return digest(*parts)


def check_size(size: int, what: str) -> None:
    if size > MAX_BYTES:
        raise GoldenError(f"{what} would take {size:,} bytes, over the limit of {MAX_BYTES:,}: split it by params")


def encode_abridged(abridged: Abridged, name: str) -> bytes:
    """`name` is the digest of the whole tensors."""
    return encode(abridged.stored, format=_ABRIDGED_VERSION, abridges=abridged.layouts, seal=_seal(abridged, name))


def _seal(abridged: Abridged, name: str) -> str:
    return digest(name, abridged.layouts, content_digest(abridged.stored))


def encode(tensors: Mapping[str, Array], format: int = FORMAT_VERSION, **more: Any) -> bytes:
    """The bytes of a file."""
    stored: dict[str, Array] = {}
    layouts = {}
    for name, array in tensors.items():
        packed = _pack(_words(array)) if array.nbytes > _PLAIN_UP_TO else None
        layouts[name] = Layout(array.dtype.name, array.shape, packed is not None)
        if packed is not None:
            stored[name] = np.frombuffer(packed, np.uint8)
        elif array.dtype.isbuiltin == 1 and array.dtype.kind != "c" and array.itemsize <= 8:
            stored[name] = np.asarray(array, order="C")
        else:
            stored[name] = _words(array).reshape(array.shape if array.itemsize <= 8 else -1)
    header = msgspec.json.encode(_Header(format, layouts, **more), order="deterministic")
    # A second metadata key would make the bytes differ from save to save.
    return safetensors.numpy.save(stored, {_METADATA_KEY: header.decode()})


def _pack(words: Array) -> bytes | None:
    def compress(part: Array) -> bytes:
        return zstandard.compress(np.diff(part, prepend=part.dtype.type(0)).tobytes(), _LEVEL)

    sample = words[:_SAMPLE]
    packed = compress(sample)
    if len(packed) > sample.nbytes * 0.8:
        return None
    return packed if sample.size == words.size else compress(words)


def read(path: Path, expected: str) -> Tensors:
    """Load a file whose content must have the digest `expected`. Raises AbridgedError if it only stands for that."""
    try:
        # Through a mapping, the file would be in memory twice.
        with safetensors.safe_open(path, "np", backend="pread") as file:
            text = file.metadata()[_METADATA_KEY]
            check_version(msgspec.json.decode(text)["format"], path, _ABRIDGED_VERSION)
            header = msgspec.json.decode(text, type=_Header)
            tensors = {name: _restore(file.get_tensor(name), layout) for name, layout in header.tensors.items()}
    except (OSError, safetensors.SafetensorError, zstandard.ZstdError, KeyError, TypeError, ValueError) as error:
        raise DamagedError(f"{path} is {_what_is_wrong(path)}") from error
    if header.abridges and header.seal == _seal(abridged := Abridged(header.abridges, tensors), expected):
        raise AbridgedError(abridged)
    if content_digest(tensors) != expected:
        raise DamagedError(f"{path} is damaged: its content does not match its digest")
    return tensors


def check_version(version: int, path: Path | str, newest: int = FORMAT_VERSION) -> None:
    if version > newest:
        raise GoldenError(
            f"{path} has format {version}, and this kernel-golden reads up to {newest}: upgrade kernel-golden"
        )


def _restore(stored: Array, layout: Layout) -> Array:
    dtype = dtype_named(layout.dtype)
    if layout.packed:
        size = min(math.prod(layout.shape) * dtype.itemsize, MAX_BYTES)
        stored, source = np.empty(size, np.uint8).view(f"u{min(dtype.itemsize, 8)}"), stored
        if zstandard.ZstdDecompressor().stream_reader(source.data).readinto(stored.view(np.uint8).data) != size:
            raise ValueError("packed data ends early")
        np.cumsum(stored, dtype=stored.dtype, out=stored)
    return stored.reshape(-1).view(dtype).reshape(layout.shape)


def _what_is_wrong(path: Path) -> str:
    if not path.exists():
        return "missing"
    data = path.read_bytes()
    if data.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer (run `git lfs pull`)"
    end = 8 + int.from_bytes(data[:8], "little")
    if len(data) <= 8 or (data[8:9] == b"{" and len(data) < end):
        return "truncated"
    try:
        header = msgspec.json.decode(data[8:end])
        size = max(entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__")
    except (ValueError, KeyError, TypeError, AttributeError):
        return "damaged: it is not a safetensors file"
    return "truncated" if len(data) < end + size else "damaged (line-ending conversion does this: mark it `binary`)"
