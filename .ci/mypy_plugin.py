"""A mypy plugin that simplifies NumPy's array class, with which a run takes many minutes."""

from collections.abc import Callable

from mypy.fastparse import parse
from mypy.plugin import ClassDefContext, Plugin

OPERATORS = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"]
INDEXING = """
@overload
def __getitem__(self, key: SupportsIndex | tuple[SupportsIndex, ...], /) -> Any: ...
@overload
def __getitem__(self, key: _ToIndices, /) -> ndarray[_AnyShape, _DTypeT_co]: ...
"""


def replace_overloads(context: ClassDefContext) -> None:
    """Give indexing and arithmetic signatures that hold for any shape and dtype.

    Each has dozens of overloads, and mypy tries every combination of them in a nested expression.
    """
    source = INDEXING + "".join(
        f"def __{side}{name}__(self, other: ArrayLike, /) -> ndarray: ...\n"
        for name in OPERATORS
        for side in ("", "r", "i")
    )
    api = context.api
    methods = {each.name: each for each in parse(source, "", None, api.errors, api.options).defs}
    body = context.cls.defs.body
    body[:] = [methods.get(getattr(each, "name", ""), each) for each in body]


def remove_recursive_methods(context: ClassDefContext) -> None:
    """Let an array fail to match ``_NestedSequence`` at once, by its lack of ``__reversed__``.

    That method still determines the element type of lists and tuples.
    """
    body = context.cls.defs.body
    body[:] = [
        each for each in body if getattr(each, "name", "") not in {"__getitem__", "__iter__"}
    ]


def promote_to_numpy(context: ClassDefContext) -> None:
    """Accept a JAX array for a NumPy one, as an int is for a float.

    A pytree's type does not say which it holds, and code on the host reads the same pytrees.
    """
    context.cls.info._promote = [context.api.named_type("numpy.ndarray")]


HOOKS = {
    "numpy.ndarray": replace_overloads,
    "numpy._typing._nested_sequence._NestedSequence": remove_recursive_methods,
    "jax._src.basearray.Array": promote_to_numpy,
}


class NumpyPlugin(Plugin):
    def get_customize_class_mro_hook(self, name: str) -> Callable[[ClassDefContext], None] | None:
        return HOOKS.get(name)


def plugin(version: str) -> type[Plugin]:
    return NumpyPlugin
