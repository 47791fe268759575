"""A checkpoint's view of a pytree: plain containers, whose leaves have paths."""

import sys
from collections.abc import Callable
from typing import Any

import jax
from jax import tree_util

from jaxquant._array.qarray import is_parameter

VERSION = 1
VERSION_KEY, TREE_KEY = "jaxquant.format_version", "jaxquant.tree"
MAX_DEPTH = 64
Path = tuple[str, ...]


def name_of(path: Path) -> str:
    return "/".join(path)


def is_leaf(x: Any) -> bool:
    return x is None or is_parameter(x) or (tree_util.all_leaves([x]) and not is_module(x))


def is_literal(x: Any) -> bool:
    return x is None or type(x) in (bool, int, float, str)


def children(node: Any) -> tuple[dict[Any, Any], Callable[[list[Any]], Any]]:
    """A container's items by key, and the function that builds it around others."""
    if is_module(node):
        from jaxquant._io import nnx_modules  # Needs Flax.

        return nnx_modules.children(node)
    pairs, tree = jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)
    items = {plain_key(key): x for (key,), x in pairs}
    if len(items) < len(pairs):
        raise TypeError(f"A {type(node).__name__} gives two of its items one key. Use a dict.")
    return items, tree.unflatten  # type: ignore[attr-defined]


def is_box(node: Any) -> bool:
    """Whether this only wraps its `value`, as NNX's variables do. It adds nothing to a path."""
    pairs = jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node)
    return [path for path, _ in pairs] == [(tree_util.GetAttrKey("value"),)] and not is_module(node)


def is_module(node: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, nnx.Module)


def plain_key(key: Any) -> Any:
    match key:
        case tree_util.SequenceKey():
            return key.idx
        case tree_util.GetAttrKey():
            return key.name
    return getattr(key, "key", key)
