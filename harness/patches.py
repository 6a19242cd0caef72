"""Notices what a project's Python changes in the modules that a worker has imported.

Each package is copied, shallowly, as its own import ends. What differs from the copy later is a patch, and is named
by its dotted path.
"""

import contextlib
import functools
import inspect
import itertools
import operator
import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from types import FunctionType, MethodType, ModuleType
from typing import Any

# These patch each other as they load.
_TOOLCHAIN = ("tilelang", "tvm", "tvm_ffi", "cutlass", "triton", "torch")
# Their passes are found through tables and objects. The others keep only their working state in such things.
_WITH_TABLES = ("tilelang", "tvm")
_UNWATCHED = ("harness", "golden_cases_", "_pytest", "pytest", "pluggy")
# They keep what they are given in native code, where no copy can see it.
_REGISTRARS = {
    "tvm_ffi.core": ["_register_global_func"],
    "tvm.ir._ffi_api": ["RegisterOpAttr", "RegisterOpLowerIntrinsic", "OpSetAttr", "OpResetAttr"],
}
_TORCH_SWITCHES = re.compile(
    r"get_default_dtype|is_grad_enabled|_get_(deterministic_algorithms|default_device|float32_matmul_precision"
    r"|(cublas|cudnn|onednn|mkldnn)_(allow_\w+|enabled|benchmark|deterministic)|\w+_sdp_enabled)"
)
# Workers turn TileLang's cache off whatever this says.
_HARMLESS = re.compile(r"tilelang\.env\.CacheState\.|.*\.__warningregistry__$")
_DEPTH = 4
_ABSENT = object()

# By path, the id of the value that stands there now.
Patches = dict[str, int]


@dataclass
class _Package:
    """Parallel lists, so that one call compares them. An owner is the module or class of a namespace, or None."""

    is_projects: bool = False
    paths: list[str] = field(default_factory=list)
    owners: list[Any] = field(default_factory=list)
    live: list[Any] = field(default_factory=list)
    copies: list[Any] = field(default_factory=list)

    def add(self, path: str, owner: Any, live: Any) -> None:
        self.paths.append(path)
        self.owners.append(owner)
        self.live.append(live)
        self.copies.append(live.copy())

    def changed(self) -> Iterable[int]:
        try:
            return list(itertools.compress(itertools.count(), map(operator.ne, self.live, self.copies)))
        except Exception:  # Arrays and expressions have no plain equality.
            return range(len(self.live))


class Watch:
    """An import hook. `known` holds the patches that have been accounted for."""

    def __init__(self) -> None:
        self.known: Patches = {}
        # Variables that a toolchain's import has set.
        self.exported: set[str] = set()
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
        with self.trusting():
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
        for package, index, key, path, value in self._differences(names):
            owner, old = package.owners[index], _as_dict(package.copies[index]).get(key, _ABSENT)
            # An object may fill in a part of its own when that is first needed.
            is_new = old is _ABSENT or (old is None and owner is None and _home(type(value)) in _TOOLCHAIN)
            if _is_own_state(package, owner, path, key, value, is_new, while_running) and path not in self.known:
                _copy_over(package, index, key, value)
            else:
                found[path] = id(value)
        return found

    def accept(self, names: Iterable[str] | None, patches: Mapping[str, int]) -> None:
        """All that differs now, other than these patches, is as it should be."""
        for package, index, key, path, value in self._differences(names):
            if path not in patches:
                _copy_over(package, index, key, value)

    @property
    def projects(self) -> list[str]:
        """The packages that were not installed."""
        return [name for name, package in self._packages.items() if package.is_projects]

    def _differences(self, names: Iterable[str] | None) -> Iterator[tuple[_Package, int, Any, str, Any]]:
        for name in list(self._packages if names is None else names):
            if name == "torch":
                self._switches.update({key: _answer(get) for key, get in self._getters.items()})
            package = self._packages[name]
            for index in package.changed():
                now, before = _as_dict(package.live[index]), _as_dict(package.copies[index])
                for key in now.keys() | before.keys():
                    if (value := now.get(key, _ABSENT)) is not before.get(key, _ABSENT):
                        yield package, index, key, f"{package.paths[index]}.{_name(key)}", value

    def _copy_new_modules(self, only: str | None) -> None:
        waiting, self._loaded = self._loaded, []
        for module in waiting:
            top = module.__name__.partition(".")[0]
            if only not in (None, top):
                self._loaded.append(module)
            elif id(module) not in self._seen:
                self._seen.add(id(module))
                is_installed = re.search("(site|dist)-packages", str(vars(module).get("__file__", "site-packages")))
                self._packages[top].is_projects |= top not in _TOOLCHAIN and not is_installed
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
            if issubclass(kind, type) and _home(value) == top:
                inner = f"{value.__module__}.{value.__qualname__}", value, vars(value)
            elif not (top in _WITH_TABLES or package.is_projects):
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


def _is_own_state(
    package: _Package, owner: Any, path: str, key: Any, value: Any, is_new: bool, is_running: bool
) -> bool:
    if _HARMLESS.match(path) or (is_new and isinstance(value, ModuleType)):
        return True
    if owner is None and package.is_projects:
        return is_running
    is_code = isinstance(value, FunctionType | MethodType | functools.partial | type) or _home(type(value)) not in (
        "builtins",
        *_TOOLCHAIN,
    )
    if owner is None:
        # A cache gains entries. A table of passes gains code, or has an entry replaced.
        return is_new and not is_code
    if package.is_projects and not is_running:
        return False
    return _assigns(owner, key) and (is_running or not is_code)


@functools.cache
def _assigns(owner: Any, name: str) -> bool:
    """Whether the functions of a module or class set this attribute of it themselves."""
    try:
        source = inspect.getsource(sys.modules[owner.__module__] if isinstance(owner, type) else owner)
    except (OSError, TypeError, KeyError):
        return False
    name = re.escape(name)
    return bool(re.search(rf"\bglobal\b.*\b{name}\b|\b(cls|{owner.__name__})\.{name}\s*[-+|]?=(?!=)", source))


def _copy_over(package: _Package, index: int, key: Any, value: Any) -> None:
    if isinstance(copy := package.copies[index], list):
        copy[:] = package.live[index]
    elif value is _ABSENT:
        del copy[key]
    else:
        copy[key] = value


def _as_dict(space: Any) -> dict[Any, Any]:
    return dict(enumerate(space) if isinstance(space, list) else space)


def _name(key: Any) -> str:
    return str(key) if type(key) in (str, int) else f"<{id(key)}>"


def _home(kind: type) -> str:
    return str(getattr(kind, "__module__", "")).partition(".")[0]


def _answer(get: Callable[[], Any]) -> str:
    try:
        return sys.intern(str(get()))
    except Exception:  # torch refuses some questions once a newer switch has been used.
        return "unknown"


watch = Watch()
