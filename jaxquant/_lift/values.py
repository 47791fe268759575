"""What the interpreter holds in place of a float variable."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxquant._array.qarray import QArray

Values = list[Any]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Named:
    """A QArray, and the path of the argument that it came from."""

    q: QArray
    name: str = dataclasses.field(metadata={"static": True})


def unnamed(value: Any) -> Any:
    return value.q if isinstance(value, Named) else value


def set_aside(values: Values, aside: Sequence[bool]) -> tuple[Values, Callable[[Values], Values]]:
    """`values` with None for those set aside, and a function that puts them back.

    QArrays are closed over wherever they can be: flattening one would lose its source.
    """
    merge = lambda rest: [v if a else r for v, r, a in zip(values, rest, aside, strict=True)]
    return [None if a else v for v, a in zip(values, aside, strict=True)], merge


def path_name(path: jax.tree_util.KeyPath) -> str:
    """A leaf's keys joined by "/", less Linen's leading "params" and NNX's trailing "value"."""
    if len(path) > 1 and path[-1] == jax.tree_util.GetAttrKey("value"):
        path = path[:-1]
    if len(path) > 1 and path[0] == jax.tree_util.DictKey("params"):
        path = path[1:]
    return jax.tree_util.keystr(path, simple=True, separator="/")


def quoted(name: str) -> str:
    """A parameter's path, for a message. Parameters that are one bare array have none."""
    return repr(name) if name else "`params`"
