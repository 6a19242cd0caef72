"""The interface that a backend implements. A backend's module imports its DSL only inside functions."""

import importlib.util
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import machinery, metadata
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from harness.core import Blobs, Buffer, Cell, Inputs, Plan, Record, Target
from harness.core.errors import GoldenError, NoPlanError, UncheckedError
from harness.core.records import Code, Scalar
from harness.core.targets import CHECKOUT
from harness.numerics import Array, codes, convert, format_of

_MODULES = {"nvidia-cutlass-dsl": "cutlass"}


@dataclass(frozen=True)
class Toolchain:
    """What was really imported. The content of `paths`, files or folders, is part of every cache key."""

    versions: dict[str, str]
    paths: Sequence[Path] = ()


@dataclass(frozen=True)
class Request:
    """One variant of a cell. `kernel` runs the builder, and `reference` gives the expected outputs, if any."""

    kernel: Callable[[], Any]
    inputs: Inputs
    target: Target
    pass_configs: dict[str, Any]
    reference: Callable[[], list[Array] | None]

    @classmethod
    def of(cls, cell: Cell, variant: str) -> "Request":
        def reference() -> list[Array] | None:
            if not cell.exhaustive:
                return cell.expected({})
            values = cell.inputs.values
            expected = cell.expected({}, [each[:1] for each in values])
            return expected and [np.broadcast_to(each, values[0].shape) for each in expected]

        return cls(lambda: cell.kernel(variant), cell.inputs, cell.target, dict(cell.pass_configs), reference)


class Source(Record, frozen=True, tag=True):
    """Kernels that await a compiler. Unless `alone`, those with equal preambles and compilers may share a call."""

    preamble: str
    body: str
    entries: tuple[str, ...]
    options: str
    alone: bool = False
    # False where the compile reads something that neither the key nor the list of headers covers.
    cacheable: bool = True


class Compiled(Record, frozen=True, tag=True):
    """`includes` names a blob that lists the files which the compiler read or looked for."""

    code: Code
    includes: str | None = None


class Lowered(Record, frozen=True, tag=True):
    plan: Plan
    unit: Source | Compiled


@dataclass(frozen=True)
class HandedOn:
    """Code for a second compiler in this process. That reads only what `key` holds, and what it `reads` itself.

    With None, it may read the whole toolchain.
    """

    key: str
    reads: Toolchain | None
    compile: Callable[[], Lowered]


@dataclass(frozen=True)
class Traced:
    """`key` holds all that the builder decided, or is None where that cannot be said: then nothing is cached."""

    key: str | None
    lower: Callable[[Blobs], Lowered | HandedOn]


@dataclass(frozen=True)
class Launcher:
    """`launch` runs on the buffers at these offsets of a block of bytes, and returns any further outputs."""

    buffers: tuple[Buffer, ...]
    launch: Callable[[Array, list[int]], list[Array]]


@dataclass(frozen=True)
class Recipe:
    """For `golden repro`: `run` is source that launches the kernel on `arguments`, and may set `returned`."""

    buffers: tuple[Buffer, ...]
    arguments: list[Any]
    run: str
    imports: tuple[str, ...] = ()


# Takes a value and a name for it, and gives source that stands for the value.
Quote = Callable[[Any, str], str]


def calling(request: Request, function: str, *, with_outputs: bool, setup: str = "") -> Recipe:
    """The recipe of a plain function of tensors."""
    buffers, arguments = untyped_arguments(request, with_outputs=with_outputs)
    return Recipe(buffers, arguments, f"{setup}{'' if with_outputs else 'returned = '}{function}(*arguments)")


class Backend:
    """A compiler. docs/architecture.md has an example, and says what each part brings.

    Methods raise RefusedError when the compiler says no, and UncheckedError when this machine lacks something.
    """

    name: ClassVar[str]
    dsl: ClassVar[str]
    # Distributions that must be installed. A rule's `versions` speaks of the first.
    packages: ClassVar[tuple[str, ...]]
    on_cpu: ClassVar[bool] = False
    on_gpu: ClassVar[bool] = True
    # Set in each worker before the DSL is imported.
    environment: ClassVar[dict[str, str]] = {}
    # Variables that say where the first package's parts lie. A worker for another release of it drops them.
    locators: ClassVar[tuple[str, ...]] = ()
    # The patches, as a pattern of dotted paths, under which `trace` still gives what the launcher would run.
    traced_patches: ClassVar[str] = "(?!)"
    # Those of them that act only while tracing, so that the key of the traced program covers them.
    keyed_patches: ClassVar[str] = "(?!)"

    @property
    def modules(self) -> list[str]:
        """The top-level packages in which a patch can change a kernel."""
        return [_import_name(package) for package in self.packages]

    def missing(self, overlay: Sequence[Path] = ()) -> str | None:
        """What to install, found without importing anything."""
        absent = [package for package in self.packages if locate(package, overlay) is None]
        return f"not installed: pip install {' '.join(absent)}" if absent else None

    def start(self, target: Target) -> Toolchain:
        raise NotImplementedError

    def launcher(self, request: Request) -> Launcher:
        """Prepare the kernel through the toolchain's own launcher."""
        raise NotImplementedError

    def generated(self, request: Request) -> str:
        """The source that the compiler makes of the kernel, for people to read."""
        raise UncheckedError(f"{self.name} generates no source")

    def recipe(self, request: Request, quote: Quote) -> Recipe:
        raise GoldenError(f"the backend {self.name} cannot write a reproduction")

    @property
    def builds(self) -> bool:
        return type(self).trace is not Backend.trace

    @property
    def compiles_in_batches(self) -> bool:
        return type(self).compile is not Backend.compile

    def trace(self, request: Request) -> Traced:
        raise NoPlanError(f"{self.name} kernels run through their own launcher")

    def try_builder(self, request: Request) -> None:
        """Run the case's own code and nothing more, where the kernel will not run."""
        if self.builds:
            self.trace(request)
        else:
            request.kernel()

    def compiler(self, options: str, target: Target) -> Toolchain | None:
        """All that `compile` reads but the sources' text and the files in `includes`.

        Options with the same answer may be mixed in a call. None stands for these options and the whole toolchain.
        """
        return None

    def compile(self, sources: dict[str, Source], target: Target, blobs: Blobs) -> dict[str, Compiled]:
        """Compile in one call. A refusal's text names the keys at fault, and a key left out is retried alone."""
        raise NotImplementedError


def _import_name(package: str) -> str:
    return _MODULES.get(package, package.replace("-", "_"))


def check_environment(prefix: str, known: str) -> None:
    """Of the variables whose names match `prefix`, a plan may ignore only those that go on with `known`."""
    for name in os.environ:
        if re.match(prefix, name) and not re.fullmatch(f"(?:{prefix})(?:{known})", name):
            raise NoPlanError(f"the environment sets {name}")


def locate(package: str, overlay: Sequence[Path] = ()) -> tuple[str, Path] | None:
    """The version and folder of the copy in `overlay`, or else of the one that `import` would find."""
    name = _import_name(package)
    ahead = machinery.PathFinder.find_spec(name, list(map(str, overlay)))
    spec = ahead if ahead and ahead.origin else importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        return None
    folder = Path(spec.origin).parent
    site = next((each.parent for each in folder.parents if each.name == package.replace("-", "_")), folder.parent)
    for installed in metadata.distributions(name=package, path=[str(site)]):
        return installed.version, folder
    stated = folder.parent / "VERSION"
    if stated.is_file():
        return f"{stated.read_text().strip().partition('+')[0]}+{CHECKOUT}", folder
    release = next((each.version.partition("+")[0] for each in metadata.distributions(name=package)), "0")
    return f"{release}+{CHECKOUT}", folder


def is_within(package: str, folders: Sequence[Path]) -> bool:
    found = locate(package, folders)
    return found is not None and any(found[1].is_relative_to(folder) for folder in folders)


def installed(*packages: str, overlay: Sequence[Path] = ()) -> Toolchain:
    found = {package: place for package in packages if (place := locate(package, overlay))}
    return Toolchain({name: version for name, (version, _) in found.items()}, [path for _, path in found.values()])


def number(value: Any) -> Any:
    """A scalar as Python's own type."""
    return value.item() if hasattr(value, "item") else value


def scalar(value: Any, dtype: str) -> Scalar:
    """A launch's argument, converted to the type of its parameter."""
    return Scalar(dtype, int(codes(convert([value], dtype))[0]))


def strides_of(array: Array) -> tuple[int, ...] | None:
    """In elements. None for a dense array, and for a layout that no tensor can have."""
    can_keep = format_of(array).bits >= 8 and all(each >= 0 and each % array.itemsize == 0 for each in array.strides)
    strides = tuple(each // array.itemsize for each in array.strides)
    return strides if can_keep and not array.flags.c_contiguous else None


def untyped_arguments(request: Request, *, with_outputs: bool) -> tuple[tuple[Buffer, ...], list[Any]]:
    """The buffers and arguments of a kernel that declares no signature. A buffer argument is a `Slot`.

    `with_outputs` if it writes to arguments and returns nothing. They are shaped by `inputs.out` or the reference.
    """
    buffers: list[Buffer] = []
    arguments: list[Any] = []

    def add(role: Any, like: Array, source: int | None) -> None:
        arguments.append(Slot(len(buffers)))
        strides = strides_of(like) if role in ("in", "inout") else None
        buffers.append(Buffer(role, format_of(like).name, like.shape, source, strides))

    given = request.inputs.arguments
    marked = [each for each in given if each.role == "out"]
    is_told = bool(marked) and all(each.value is not None for each in marked)
    expected = [] if is_told or not with_outputs else request.reference()
    if expected is None and (marked or all(each.role != "inout" for each in given)):
        raise GoldenError("the outputs' shapes are unknown: give a reference, or inputs.out(shape, dtype)")
    waiting = list(expected or [])
    for position, each in enumerate(given):
        like = waiting.pop(0) if waiting and each.role in ("inout", "out") else None
        if each.role == "scalar":
            arguments.append(each.value)
        elif each.role == "scratch":
            if each.value is None:
                raise GoldenError(f"this kernel does not tell the shape of input {position}: give inputs.scratch() one")
            add("scratch", each.value, None)
        elif each.role != "out":
            add(each.role, each.value, position)
        elif with_outputs:
            if each.value is None and like is None:
                raise GoldenError(f"the reference returns nothing for the output at position {position}")
            add("out", like if each.value is None else each.value, None)  # type: ignore[arg-type]
    for like in waiting:
        add("out", like, None)
    return tuple(buffers), arguments


@dataclass(frozen=True)
class Slot:
    buffer: int


@dataclass(frozen=True)
class Bound:
    kernel: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
