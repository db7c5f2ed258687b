"""Frozen dataclasses of arrays, which become JAX pytrees once JAX is in use."""

import dataclasses
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any, dataclass_transform

_unregistered: list[type] = []
_lock = threading.Lock()


@dataclass_transform(frozen_default=True)
def pytree[T](cls: type[T]) -> type[T]:
    """Make ``cls`` a frozen dataclass that JAX can map over."""
    cls = dataclasses.dataclass(frozen=True, eq=False)(cls)
    _unregistered.append(cls)
    if "jax" in sys.modules:
        register_pytrees()
    return cls


def static(default: Any = dataclasses.MISSING) -> Any:
    """Declare a pytree field that is part of the compiled program, not data."""
    return dataclasses.field(default=default, metadata={"static": True})


def register_pytrees() -> None:
    """Import JAX, and register the classes that were defined before it."""
    import jax

    with _lock:
        while _unregistered:
            jax.tree_util.register_dataclass(_unregistered.pop())


class _JaxImportHook(SourceFileLoader):
    """Registers the classes when JAX is imported, so that existing instances become pytrees."""

    @classmethod
    def find_spec(cls, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == "jax" else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = cls(name, spec.loader.path)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        register_pytrees()


sys.meta_path.insert(sys.meta_path.index(PathFinder), _JaxImportHook)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply ``function`` to each array, as ``jax.tree.map`` does, without importing JAX."""
    if tree is None:
        return None
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        names = [each.name for each in dataclasses.fields(tree) if not each.metadata.get("static")]
        changes = {name: map_leaves(function, getattr(tree, name)) for name in names}
        return dataclasses.replace(tree, **changes)
    if isinstance(tree, tuple):
        items = (map_leaves(function, item) for item in tree)
        return getattr(type(tree), "_make", tuple)(items)
    return function(tree)
