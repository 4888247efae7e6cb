"""Keeps released import paths and names working, from `table.py`. Nothing else in the package knows them."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from .table import MOVED

ROOT = "tuneloft."
_MODULES = {old.partition(":")[0] for old in MOVED}


class _ForwardingModule(ModuleType):
    """Reads and sets its released names where they are now, so that patching one still has its effect."""

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return _released_names(self)
        if (place := _place_of(self, name)) and hasattr(*place):
            return getattr(*place)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if (place := _place_of(self, name)) and hasattr(*place):
            setattr(*place, value)
        # What a package re-exports has to change in both places.
        if not place or name in vars(self) or not hasattr(*place):
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name not in vars(self) and (place := _place_of(self, name)):
            delattr(*place)
        else:
            super().__delattr__(name)


def _place_of(module: ModuleType, name: str) -> tuple[ModuleType, str] | None:
    old = module.__name__.removeprefix(ROOT)
    if name.startswith("__") or f"{old}.{name}" in _MODULES:
        return None
    if new := MOVED.get(f"{old}:{name}"):
        return _resolve(new)
    is_submodule = PathFinder.find_spec(f"{module.__name__}.{name}", vars(module).get("__path__", []))
    return (import_module(ROOT + MOVED[old]), name) if old in MOVED and not is_submodule else None


def _resolve(new: str) -> tuple[ModuleType, str]:
    module, _, name = new.partition(":")
    return import_module(ROOT + module), name


def _exceptions_in(old: str) -> dict[str, str]:
    return {key.partition(":")[2]: new for key, new in MOVED.items() if key.startswith(f"{old}:")}


def _released_names(module: ModuleType) -> list[str]:
    old = module.__name__.removeprefix(ROOT)
    names = {*vars(module), *_exceptions_in(old), *vars(import_module(ROOT + MOVED.get(old, old)))}
    return sorted(name for name in names if name.isidentifier() and not name.startswith("_"))


class _KeptPath(SourceFileLoader):
    """For a module of today's that has lost some names, or whose classes have lost members."""

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _ForwardingModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        for name, new in _exceptions_in(self.name.removeprefix(ROOT)).items():
            owner, _, member = name.rpartition(".")
            if owner:
                setattr(getattr(module, owner), member, getattr(*_resolve(new)))


class _OldPath:
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _ForwardingModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """At once, since importing some of the worker's modules is what loads Unsloth first."""
        import_module(ROOT + MOVED[module.__name__.removeprefix(ROOT)])

    def get_code(self, name: str) -> CodeType:
        """For `python -m`."""
        new = ROOT + MOVED[name.removeprefix(ROOT)]
        return compile(f"import runpy; runpy.run_module({new!r}, None, '__main__', True)", name, "exec")


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        old = name.removeprefix(ROOT)
        if old == name or old not in _MODULES:
            return None
        spec = PathFinder.find_spec(name, path)
        # An update in place can leave an old folder that holds nothing but bytecode.
        if spec and spec.origin:
            spec.loader = _KeptPath(name, spec.origin)
            return spec
        loader: Any = _OldPath()
        return ModuleSpec(name, loader, is_package=any(other.startswith(f"{old}.") for other in _MODULES))


sys.meta_path.insert(0, _Finder())
