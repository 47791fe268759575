"""save: a tree as one safetensors file."""

import json
import os
from typing import Any

import jax
import numpy as np

from jaxquant._array.frozen import is_frozen
from jaxquant._array.qarray import is_qarray
from jaxquant._io import container, trees
from jaxquant._io.records import Record, Recorder
from jaxquant._io.trees import Path


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Writes a tree to one safetensors file, changing no bit of it.

    Codes stay packed, and an array that is at two paths is stored once. The file appears whole or
    not at all, so an earlier one survives a crash or a full disk.

    Args:
        path: The file, such as "model.safetensors".
        tree: Any pytree of arrays, QArrays, numbers and strings; or an NNX module.
    """
    file, recorder = container.checked_path(path), Recorder()
    text = json.dumps(_node(tree, (), 0, recorder), separators=(",", ":"))
    metadata = {trees.VERSION_KEY: str(trees.VERSION), trees.TREE_KEY: text}
    container.write(file, recorder.tensors, metadata)


def _node(x: Any, path: Path, depth: int, recorder: Recorder) -> Record:
    if depth > trees.MAX_DEPTH:
        raise ValueError(f"The tree is nested past the limit of {trees.MAX_DEPTH}. Flatten it.")
    if is_frozen(x):
        return {"frozen": _node(x.value, path, depth + 1, recorder)}
    if trees.is_leaf(x):
        try:
            return _leaf(x, trees.name_of(path) or "array", recorder)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"Cannot save {trees.name_of(path) or 'this'!r}: {error}") from None
    items = trees.children(x)[0]
    if trees.is_box(x):
        return _node(items["value"], path, depth, recorder)
    if isinstance(x, dict) and x.keys() == items.keys():
        items = x  # In its own order, which JAX sorts.
    for key in items:
        if type(key) not in (str, int) or type(key) is not type(next(iter(items))):
            raise TypeError(
                f"Cannot save the key {key!r} in {trees.name_of(path) or 'the tree'!r}. Use "
                "only strings, or only integers, as the keys of a container."
            )
    nodes = [_node(item, (*path, str(key)), depth + 1, recorder) for key, item in items.items()]
    if type(x) in (list, tuple):
        return {type(x).__name__: nodes}
    return {"dict": [[key, node] for key, node in zip(items, nodes, strict=True)]}


def _leaf(x: Any, name: str, recorder: Recorder) -> Record:
    if is_qarray(x):
        return recorder.qarray(name, x)
    if trees.is_literal(x):
        return {"value": x}
    if isinstance(x, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct):
        return recorder.array(name, x)
    if callable(x):  # As in an Equinox module. A template supplies it again.
        return {"function": str(getattr(x, "__name__", type(x).__name__))}
    raise TypeError(
        f"it is a {type(x).__name__}, and a checkpoint holds arrays, QArrays, numbers, strings "
        "and None. Convert it, or leave it out."
    )
