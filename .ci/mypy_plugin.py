"""A mypy plugin that simplifies two of NumPy's classes, with which a run takes many minutes."""

from collections.abc import Callable

from mypy.nodes import OverloadedFuncDef
from mypy.plugin import ClassDefContext, Plugin


def remove_shape_overloads(context: ClassDefContext) -> None:
    """Keep the overloads of ``ndarray.__getitem__`` that hold for any shape.

    There are some 60 in all, and mypy tries every combination of them in ``a[b[c[i]]]``.
    """
    for method in context.cls.defs.body:
        if isinstance(method, OverloadedFuncDef) and method.name == "__getitem__":
            method.unanalyzed_items = [
                each for each in method.items if not each.func.arguments[0].type_annotation
            ]


def remove_recursive_methods(context: ClassDefContext) -> None:
    """Let an array fail to match ``_NestedSequence`` at once, by its lack of ``__reversed__``.

    That method still determines the element type of lists and tuples.
    """
    body = context.cls.defs.body
    body[:] = [
        each for each in body if getattr(each, "name", "") not in {"__getitem__", "__iter__"}
    ]


HOOKS = {
    "numpy.ndarray": remove_shape_overloads,
    "numpy._typing._nested_sequence._NestedSequence": remove_recursive_methods,
}


class NumpyPlugin(Plugin):
    def get_customize_class_mro_hook(self, name: str) -> Callable[[ClassDefContext], None] | None:
        return HOOKS.get(name)


def plugin(version: str) -> type[Plugin]:
    return NumpyPlugin
