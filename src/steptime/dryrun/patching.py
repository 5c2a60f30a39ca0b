"""Replaces functions of libraries, in a process that ends with the dry run and so never puts them back."""

import sys
from collections.abc import Callable, Sequence
from functools import wraps
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

Function = Callable[..., Any]


def wrap(owner: Any, name: str, wrapper: Function) -> None:
    """Calls of `owner.name` go to `wrapper`, with the original as its first argument."""
    original = getattr(owner, name)

    @wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def returning(value: Any = None) -> Function:
    return lambda *args, **kwargs: value


def rebind(package: str, name: str, replacement: Any) -> None:
    """Replace `name` in each loaded module of `package`, since `from x import name` keeps the old one."""
    for module_name, module in list(sys.modules.items()):
        if f"{module_name}.".startswith(f"{package}.") and name in getattr(module, "__dict__", ()):
            setattr(module, name, replacement)


class PatchOnImport(MetaPathFinder):
    """Patches each module when the script imports it, so that a script pays for no library that it does not use."""

    def __init__(self, patches: dict[str, Callable[[Any], None]]) -> None:
        self._patches = patches

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        for name in [name for name in self._patches if name in sys.modules]:
            self._patches.pop(name)(sys.modules[name])

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in self._patches else None
        if spec and spec.loader:

            def execute_and_patch(execute: Function, module: ModuleType) -> None:
                execute(module)
                self._patches[name](module)

            wrap(spec.loader, "exec_module", execute_and_patch)
        return spec
