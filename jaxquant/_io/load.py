"""load: a tree from a safetensors file."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxquant._array import taps
from jaxquant._array.frozen import Frozen, is_frozen, thawed
from jaxquant._array.qarray import is_qarray
from jaxquant._io import container, orbax, trees
from jaxquant._io.records import Stored
from jaxquant._io.trees import Path
from jaxquant._model.reporting import ONCE_FLOAT
from jaxquant._ops.placement import place

_LISTED = 20


def load(path: str | os.PathLike[str], *, like: Any = None) -> Any:
    """Reads what `save` wrote, or an ordinary safetensors file as a dict of arrays.

    No float weight is built, and the file is checked before any of it is used.

    Args:
        path: The file. Or the folder of an Orbax checkpoint, if `like` is quantized with the same
            recipe: it then needs no calibration data.
        like: A tree to restore into, such as an NNX model or Linen variables. It may be abstract,
            and float or quantized: it gives the containers and shardings, and the file gives the
            schemes. Without it, containers come back as dicts, lists and tuples.
    """
    source = container.checked_path(path)
    try:
        if source.is_dir():
            return orbax.restore(source, like)
        with source.open("rb") as file:
            reader = container.Reader(file)
            tree, read = _contents(reader), _Loader().read
            if like is None:
                return _mapped(tree, (), lambda _, x: read(x, None))
            leaves = _matched(tree, like, flat=trees.TREE_KEY not in reader.metadata)
            return _filled(like, (), lambda at, x: read(leaves[at], x))
    except ValueError as error:
        raise ValueError(f"Cannot load {path}: {error}") from None


@dataclasses.dataclass
class _Function:
    name: str


def _contents(reader: container.Reader) -> Any:
    """The file's tree, with a Stored for each array and QArray."""
    version, text = (reader.metadata.get(key) for key in (trees.VERSION_KEY, trees.TREE_KEY))
    if version is None and text is None:
        return {name: Stored({"array": name}, reader) for name in reader.tensors}
    if version != str(trees.VERSION):
        raise ValueError(
            f"its format version is {version!r:.40}, but this release reads version "
            f"{trees.VERSION}. Upgrade jaxquant."
        )
    unused = set(reader.tensors)

    def parse(node: Any, path: Path) -> Any:
        if len(path) > trees.MAX_DEPTH:
            raise container.damaged(f"its tree is nested past the limit of {trees.MAX_DEPTH}")
        match node:
            case {"list": list(items)} | {"tuple": list(items)} if len(node) == 1:
                parsed = [parse(item, (*path, str(i))) for i, item in enumerate(items)]
                return parsed if "list" in node else tuple(parsed)
            case {"dict": list(items)} if len(node) == 1 and _are_items(items):
                return {key: parse(item, (*path, str(key))) for key, item in items}
            case {"value": value} if len(node) == 1 and trees.is_literal(value):
                return value
            case {"function": str(name)} if len(node) == 1:
                return _Function(name)
            case {"frozen": {"array": _} as array} if len(node) == 1:
                return Frozen(parse(array, path))
        try:
            if not isinstance(node, dict) or not node.keys() & {"array", "qarray"}:
                raise ValueError(f"{node!r:.200} is no part of a tree")
            stored = Stored(node, reader)
        except (TypeError, ValueError) as error:
            raise container.damaged(f"at {trees.name_of(path)!r:.200}, {error}") from None
        unused.difference_update(stored.names)
        return stored

    tree = parse(container.parsed(text or "", "its tree"), ())
    if unused:
        raise container.damaged(f"its tree has no place for the tensors {sorted(unused)!r:.300}")
    return tree


def _are_items(items: list[Any]) -> bool:
    pairs = all(type(x) is list and len(x) == 2 and type(x[0]) in (str, int) for x in items)
    alike = pairs and len({type(key) for key, _ in items}) < 2  # JAX must be able to sort them.
    return alike and len(dict(items)) == len(items)


def _mapped(tree: Any, path: Path, fn: Callable[[Path, Any], Any]) -> Any:
    """As `jax.tree.map_with_path` on a file's tree, but keeping the order of its keys."""
    if isinstance(tree, dict):
        return {key: _mapped(x, (*path, str(key)), fn) for key, x in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(_mapped(x, (*path, str(i)), fn) for i, x in enumerate(tree))
    return None if tree is None else fn(path, tree)


def _filled(like: Any, path: Path, fn: Callable[[Path, Any], Any]) -> Any:
    """The same on a template."""
    if trees.is_leaf(like):
        return None if like is None else fn(path, like)
    items, build = trees.children(like)
    inner = (lambda key: path) if trees.is_box(like) else (lambda key: (*path, str(key)))
    return build([_filled(x, inner(key), fn) for key, x in items.items()])


def _matched(tree: Any, like: Any, *, flat: bool) -> dict[Path, Any]:
    """The file's leaf for each of the template's. An ordinary file's names are whole paths."""
    found: dict[Path, Any] = {}
    wanted: dict[Path, Any] = {}
    _mapped(tree, (), found.setdefault)
    _filled(like, (), wanted.setdefault)
    for path in wanted if flat else ():
        for name in (("/".join(path),), (".".join(path),)):
            if name in found and path not in found and name not in wanted:
                found[path] = found.pop(name)
    unequal = {path: _difference(found[path], x) for path, x in wanted.items() if path in found}
    problems = {
        "Only in the template": [trees.name_of(path) for path in wanted if path not in found],
        "Only in the file": [trees.name_of(path) for path in found if path not in wanted],
        "Different": [f"{trees.name_of(path)} is {how}" for path, how in unequal.items() if how],
    }
    if not any(problems.values()):
        return found
    lines = [
        "it does not fit the template. Pass like= for the model that was saved, after any "
        "jq.nnx.qat, or an NNX module's jq.add_adapters, with the same arguments."
    ]
    for title, paths in problems.items():
        if paths:
            lines += [f"{title}:", *(f"  {path or '(the root)'}" for path in paths[:_LISTED])]
        if len(paths) > _LISTED:
            lines.append(f"  and {len(paths) - _LISTED} more")
    if any({"ranges", "scales"} & set(path) for path in wanted if path not in found):
        lines.append(ONCE_FLOAT)
    raise ValueError("\n".join(lines))


def _difference(stored: Any, template: Any) -> str | None:
    def kind(x: Any) -> tuple[str, str | None]:
        """A number fits a scalar of any dtype: a step count starts as one and ends as the other."""
        if hasattr(x, "shape") and hasattr(x, "dtype"):
            dtype = jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
            return str(list(x.shape)), str(dtype)
        if isinstance(x, int | float):
            return "[]", None
        if isinstance(x, _Function) or callable(x):
            return "a function", None
        return f"a {type(x).__name__}", None

    (shape, dtype), (other_shape, other_dtype) = kind(thawed(stored)), kind(thawed(template))
    if shape == other_shape and (dtype == other_dtype or None in (dtype, other_dtype)):
        return None
    return f"{dtype or ''}{shape} in the file, and {other_dtype or ''}{other_shape} in the template"


class _Loader:
    """Puts one leaf at a time on its devices. A tied one is read once."""

    def __init__(self) -> None:
        self._loaded: dict[Any, Any] = {}

    def read(self, leaf: Any, template: Any) -> Any:
        if is_frozen(leaf):
            return Frozen(self.read(leaf.value, template))
        if isinstance(leaf, _Function) and template is None:
            raise ValueError(
                f"it held the function {leaf.name!r:.80}, which a file cannot. Pass like= with "
                "the model that was saved."
            )
        if not isinstance(leaf, Stored):
            return template if isinstance(leaf, _Function) else leaf
        sharding = _sharding(thawed(template))
        if (leaf.identity, sharding) not in self._loaded:
            x = leaf.read()
            x = place(x, sharding, _put) if is_qarray(x) else _put(x, sharding)
            self._loaded[leaf.identity, sharding] = x
        return self._loaded[leaf.identity, sharding]


def _sharding(template: Any) -> Any:
    """Where a template's leaf was placed. One that was left on the default device stays free."""
    x = template.values if is_qarray(template) else template
    if taps.is_traced(x) or not getattr(x, "committed", True):
        return None
    sharding = getattr(x, "sharding", None)
    if not isinstance(sharding, NamedSharding) or isinstance(sharding.mesh, jax.sharding.Mesh):
        return sharding
    if not (mesh := jax.sharding.get_mesh()).empty:
        return sharding.update(mesh=mesh)
    if any(sharding.spec.partitions):
        raise ValueError(
            "the template is sharded over an abstract mesh. Call jq.load inside jax.set_mesh(mesh)."
        )
    return None


def _put(x: Any, sharding: Any) -> Any:
    if isinstance(x, np.ndarray) and jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype:
        return x  # JAX would narrow it to 32 bits.
    if sharding is None or sharding.is_fully_addressable:
        return jax.block_until_ready(jax.device_put(x, sharding, may_alias=True))
    return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)
