"""Notices what a project's Python changes in the modules that a worker has imported.

Each package is copied, shallowly, as its own import ends. What differs from the copy later is a patch, and is named
by its dotted path.
"""

import atexit
import contextlib
import functools
import gc
import inspect
import os
import re
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

from harness.backends.writes import note_writes, written

# These patch each other as they load.
_TOOLCHAIN = ("tilelang", "tvm", "tvm_ffi", "cutlass", "triton", "torch")
# Their passes are found through tables and objects. The others keep only their working state in such things.
_WITH_TABLES = ("tilelang.", "tvm.", "triton.knobs.")
_UNWATCHED = ("harness", "golden_cases_", "_pytest", "pytest", "pluggy")
# For other compilers and other hardware. They are a quarter of what there is to compare after each builder.
_UNUSED = re.compile(r"tvm\.(relax|topi)\b|tilelang\.(ascend|metal|rocm|webgpu)\b")
# They keep what they are given in native code, where no copy can see it.
_REGISTRARS = {
    "tvm_ffi.core": ["_register_global_func"],
    "tvm.ir._ffi_api": ["RegisterOpAttr", "RegisterOpLowerIntrinsic", "OpSetAttr", "OpResetAttr"],
}
_TORCH_SWITCHES = re.compile(
    r"get_(default_dtype|num_threads)|is_(autocast|grad|inference_mode)_enabled"
    r"|_get_(deterministic_algorithms|default_device|float32_matmul_precision"
    r"|(cublas|cudnn|onednn|mkldnn)_(allow_\w+|enabled|benchmark|deterministic)|\w+_sdp_enabled)"
)
# Workers turn TileLang's cache off whatever these say.
_HARMLESS = re.compile(
    r"tilelang\.env\.(CacheState|Environment\.TILELANG_(AUTO_TUNING_\w+|CACHE_DIR|DEFAULT_VERBOSE|PRINT_\w+))\."
)
_DEPTH = 4
# Python cannot patch a class with this flag. torch's old tensor types have it, and are a third of what it defines.
_IMMUTABLE_TYPE = 1 << 8
_ABSENT = object()

# By path, the id of the value that stands there now.
Patches = dict[str, int]


@dataclass
class _Package:
    """Parallel lists. An owner is the module or class of a namespace, or None."""

    is_projects: bool = False
    paths: list[str] = field(default_factory=list)
    owners: list[Any] = field(default_factory=list)
    live: list[Any] = field(default_factory=list)
    copies: list[Any] = field(default_factory=list)
    # The indices of dicts by id, and those of the others. A dict is compared only if it has been written to.
    dicts: dict[int, list[int]] = field(default_factory=dict)
    others: list[int] = field(default_factory=list)
    # A function's code can be replaced while the function stays. `codes` is among the live ones.
    functions: list[FunctionType] = field(default_factory=list)
    codes: list[CodeType] = field(default_factory=list)
    first_codes: list[CodeType] = field(default_factory=list)
    function_parts: list[Any] = field(default_factory=list)

    def add(self, path: str, owner: Any, live: Any) -> None:
        (live,) = gc.get_referents(live) if isinstance(live, MappingProxyType) else [live]
        if isinstance(live, dict):
            self.dicts.setdefault(id(live), []).append(len(self.live))
            note_writes(live)
        else:
            self.others.append(len(self.live))
        self.paths.append(path)
        self.owners.append(owner)
        self.live.append(live)
        self.copies.append(live.copy())

    def add_function(self, function: FunctionType) -> None:
        if not self.functions:
            self.add(f"{_home(function)}.functions", None, self.codes)
            self.first_codes = self.copies[-1]
        self.functions.append(function)
        self.first_codes.append(function.__code__)

    def changed(self) -> Iterable[int]:
        # To ask each function for its code would call every audit hook.
        if not _are_equal(parts := gc.get_referents(*self.functions), self.function_parts):
            self.codes[:], self.function_parts = [each.__code__ for each in self.functions], parts
        suspects = [*self.others, *(at for each in written.keys() & self.dicts.keys() for at in self.dicts[each])]
        return [index for index in suspects if not _are_equal(self.live[index], self.copies[index])]


def _are_equal(first: Any, second: Any) -> bool:
    try:
        return bool(first == second)
    except Exception:  # Arrays and expressions have no plain equality.
        return False


@dataclass(frozen=True)
class _Change:
    package: _Package
    index: int
    key: Any
    old: Any
    new: Any

    @property
    def path(self) -> str:
        return f"{self.package.paths[self.index]}.{_name(self.key)}"

    @property
    def owner(self) -> Any:
        return self.package.owners[self.index]

    def accept(self) -> None:
        if isinstance(copy := self.package.copies[self.index], list):
            copy[:] = self.package.live[self.index]
        elif self.new is _ABSENT:
            del copy[self.key]
        else:
            copy[self.key] = self.new


class Watch:
    """An import hook. `known` holds the patches that have been accounted for."""

    def __init__(self) -> None:
        self.known: Patches = {}
        # Variables that a toolchain's import has set.
        self.exported: set[str] = set()
        # Set when a builder has replaced something that a project's module keeps, such as a setting or a counter.
        self.has_moved_state = False
        self._packages: dict[str, _Package] = defaultdict(_Package)
        self._importing: Counter[str] = Counter()
        self._loaded: list[ModuleType] = []
        self._seen: set[int] = set()
        self._switches: dict[str, Any] = {}
        self._getters: dict[str, Callable[[], Any]] = {}

    def start(self, preloaded: Iterable[str] = ()) -> None:
        """A compiler that something other than the harness has imported already may be patched in any way."""
        early = {name for name in _TOOLCHAIN if name in sys.modules}
        sys.meta_path.insert(0, self)
        # Triton's bindings would report what the copies still hold as leaked.
        atexit.register(self._packages.clear)
        with self.trusting():
            # Compilers are started through it.
            self._loaded.append(subprocess)
            self._loaded += [each for name, each in sys.modules.items() if name.partition(".")[0] in early and each]
        for name in early - set(preloaded):
            self._packages[name].add(name, None, marker := {})
            marker["imported_by_site"] = self.find_spec
        self.known = self.look()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        top = name.partition(".")[0]
        if top in sys.stdlib_module_names or top.startswith(_UNWATCHED):
            return None
        finders = [each for each in sys.meta_path if each is not self and hasattr(each, "find_spec")]
        spec = next(filter(None, (each.find_spec(name, path, target) for each in finders)), None)
        loader: Any = spec and spec.loader
        # A loader with a name serves this module alone.
        if getattr(loader, "name", None) == name:
            loader.exec_module = functools.partial(self._execute, loader.exec_module, top)
        return spec

    def _execute(self, execute: Callable[[ModuleType], None], top: str, module: ModuleType) -> None:
        with self.trusting(None if top in _TOOLCHAIN else top):
            execute(module)
            self._loaded.append(module)
            for name in _REGISTRARS.get(module.__name__, ()):
                self._log_calls(module, name)

    @contextlib.contextmanager
    def trusting(self, package: str | None = None) -> Iterator[None]:
        """What happens inside is this package's own doing, or with None the toolchain's."""
        is_outermost = not (self._importing[package or ""] or self._importing[""])
        names = [package] if package else None
        if is_outermost:
            before, environment = self.look(names), dict(os.environ)
        self._importing[package or ""] += 1
        try:
            yield
        finally:
            self._importing[package or ""] -= 1
            if is_outermost:
                self._copy_new_modules(package)
                self.accept(names, before)
                if package is None:
                    self.exported |= {key for key, _ in os.environ.items() ^ environment.items()}

    def look(self, names: Iterable[str] | None = None, *, while_running: bool = False) -> Patches:
        """The patches on these packages, or on all. While a builder runs, a package may change its own state."""
        found = {}
        for change in self._changes(names):
            if change.path in self.known or not (_is_harmless(change) or _is_own_state(change, while_running)):
                found[change.path] = id(change.new)
            else:
                is_replaced = change.old is not _ABSENT and not _is_harmless(change)
                self.has_moved_state |= change.package.is_projects and is_replaced
                change.accept()
        return found

    def accept(self, names: Iterable[str] | None, patches: Mapping[str, int]) -> None:
        """All that differs now, other than these patches, is as it should be."""
        for change in self._changes(names):
            if change.path not in patches:
                change.accept()

    @staticmethod
    @functools.cache
    def may_patch(module: str) -> bool:
        top = module.partition(".")[0]
        return not (top in sys.stdlib_module_names or top in _TOOLCHAIN or top == "harness")

    @property
    def projects(self) -> list[str]:
        """The packages that were not installed."""
        return [name for name, package in self._packages.items() if package.is_projects]

    def _changes(self, names: Iterable[str] | None) -> Iterator[_Change]:
        for name in list(self._packages if names is None else names):
            if name == "torch":
                self._switches.update({key: _answer(get) for key, get in self._getters.items()})
            package = self._packages[name]
            for index in package.changed():
                now, before = _as_dict(package.live[index]), _as_dict(package.copies[index])
                for key in now.keys() | before.keys():
                    if (new := now.get(key, _ABSENT)) is not (old := before.get(key, _ABSENT)):
                        yield _Change(package, index, key, old, new)

    def _copy_new_modules(self, only: str | None) -> None:
        waiting, self._loaded = self._loaded, []
        for module in waiting:
            top = module.__name__.partition(".")[0]
            if only not in (None, top):
                self._loaded.append(module)
            elif id(module) not in self._seen and not _UNUSED.match(module.__name__):
                self._seen.add(id(module))
                is_installed = re.search("(site|dist)-packages", str(vars(module).get("__file__", "site-packages")))
                self._packages[top].is_projects |= self.may_patch(top) and not is_installed
                self._copy(top, module.__name__, module, vars(module), 0)
                if module.__name__ == "torch":
                    self._watch_switches(module)

    def _copy(self, top: str, path: str, owner: Any, live: Any, depth: int) -> None:
        package = self._packages[top]
        package.add(path, owner, live)
        for key, value in _as_dict(live).items() if depth < _DEPTH else ():
            kind, name = type(value), _name(key)
            if id(value) in self._seen or name.startswith("__"):
                continue
            if kind is FunctionType and top == _home(value) == "tilelang":
                self._seen.add(id(value))
                package.add_function(value)
            if issubclass(kind, type) and value.__flags__ & _IMMUTABLE_TYPE:
                continue
            if issubclass(kind, type) and _home(value) == top:
                inner = f"{value.__module__}.{value.__qualname__}", value, vars(value)
            elif not (f"{path}.".startswith(_WITH_TABLES) or package.is_projects):
                continue
            elif kind in (dict, list, defaultdict) and len(value) < 1000:
                inner = f"{path}.{name}", None, value
            elif _home(kind) == top and kind.__dictoffset__ and not issubclass(kind, type | ModuleType):
                inner = f"{path}.{name}", None, object.__getattribute__(value, "__dict__")
            else:
                continue
            self._seen.add(id(value))
            self._copy(top, *inner, depth + 1)

    def _watch_switches(self, torch: Any) -> None:
        self._getters = {name: get for name, get in vars(torch._C).items() if _TORCH_SWITCHES.fullmatch(name)}
        self._getters |= {
            "cpu_autocast": lambda: torch.is_autocast_enabled("cpu"),
            "default_device": torch.get_default_device,
            "flush_denormal": flushes_to_zero,
        }
        self._switches.update({key: _answer(get) for key, get in self._getters.items()})
        self._packages["torch"].add("torch", None, self._switches)

    def _log_calls(self, module: ModuleType, name: str) -> None:
        if (original := getattr(module, name, None)) is None:
            return

        def register(what: Any, *arguments: Any, **options: Any) -> Any:
            if not self._importing[""]:
                log[str(getattr(what, "name", what))] = lambda: arguments
            return original(what, *arguments, **options)

        log: dict[str, Any] = {}
        self._packages["tvm"].add("tvm.registered", None, log)
        setattr(module, name, register)


def flushes_to_zero() -> bool:
    return sys.float_info.min / 2 == 0


def _is_code(value: Any) -> bool:
    return isinstance(value, FunctionType | MethodType | functools.partial | type)


def _is_foreign(value: Any) -> bool:
    return _home(value if _is_code(value) else type(value)) not in ("builtins", *_TOOLCHAIN)


def _is_harmless(change: _Change) -> bool:
    """Only what asks for a new name sees it. Generated code may ask a compiler's modules for any."""
    if change.old is not _ABSENT:
        return bool(_HARMLESS.match(change.path))
    if change.key == "__slotnames__":  # Python notes it in a class when an instance is first copied.
        return True
    if change.package.is_projects:
        return isinstance(change.owner, ModuleType) or (isinstance(change.key, str) and callable(change.new))
    return isinstance(change.owner, ModuleType) and not _is_foreign(change.new)


def _is_own_state(change: _Change, is_running: bool) -> bool:
    new, owner = change.new, change.owner
    if change.package.is_projects:
        return is_running and (owner is None or _assigns(owner, change.key))
    is_code, is_foreign = _is_code(new), _is_foreign(new)
    if owner is None:
        # A cache gains entries, and an object fills in its parts. A table of passes gains code, or has it replaced.
        is_filled_in = change.old is _ABSENT or (change.old is None and _home(type(new)) in _TOOLCHAIN)
        return is_filled_in and not (is_code or is_foreign)
    # torch.compile patches torch all over, the first time that it runs.
    if is_running and change.path.startswith("torch.") and not is_foreign:
        return True
    return _assigns(owner, change.key) and (is_running or not (is_code or is_foreign))


@functools.cache
def _assigns(owner: Any, name: str) -> bool:
    """Whether the functions of a module or class set this attribute of it themselves."""
    try:
        source = inspect.getsource(sys.modules[owner.__module__] if isinstance(owner, type) else owner)
    except (OSError, TypeError, KeyError):
        return False
    name = re.escape(name)
    return bool(re.search(rf"\bglobal\b.*\b{name}\b|\b(cls|{owner.__name__})\.{name}\s*[-+|]?=(?!=)", source))


def _as_dict(space: Any) -> dict[Any, Any]:
    return dict(enumerate(space) if isinstance(space, list) else space)


def _name(key: Any) -> str:
    return str(key) if type(key) in (str, int) else f"<{id(key)}>"


def _home(kind: Any) -> str:
    return str(getattr(kind, "__module__", "")).partition(".")[0]


def _answer(get: Callable[[], Any]) -> str:
    try:
        return sys.intern(str(get()))
    except Exception:  # torch refuses some questions once a newer switch has been used.
        return "unknown"


watch = Watch()
