"""Calls an NNX module as a pure function of its state, and writes its updates back."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
from flax import nnx

from jaxquant._lift.lift import substituted

# The attribute of a module that holds the Companions of its own weights.
COMPANIONS = "quantization"
# The attribute of a generated class that holds the user's class.
ORIGINAL = "_jaxquant_original"
Path = tuple[Any, ...]


def joined(path: Path) -> str:
    return "/".join(map(str, path))


def modules(node: Any) -> dict[Path, nnx.Module]:
    return {path: x for path, x in nnx.iter_graph(node, graph=True) if isinstance(x, nnx.Module)}


def own_variables(module: nnx.Module) -> Iterator[tuple[str, nnx.Variable]]:
    """The variables that a module holds itself, directly or in containers."""
    pending: list[tuple[Path, Any]] = [((key,), x) for key, x in vars(module).items()]
    while pending:
        path, x = pending.pop()
        if isinstance(x, nnx.Variable):
            yield joined(path), x
        elif isinstance(x, dict | nnx.Dict):
            pending += [((*path, key), item) for key, item in x.items()]
        elif isinstance(x, list | tuple | nnx.List):
            pending += [((*path, key), item) for key, item in enumerate(x)]


def restore_classes(node: Any) -> None:
    """Makes every module in `node` an instance of the user's own class again."""
    for module in modules(node).values():
        if COMPANIONS in vars(module) and ORIGINAL in vars(type(module)):
            delattr(module, COMPANIONS)
        object.__setattr__(module, "__class__", original_type(module))


class Call:
    """`fn(module, *args, **kwargs)`, where the arguments may hold NNX objects such as Rngs."""

    def __init__(self, fn: Callable[..., Any], module: nnx.Module, args: Any, kwargs: Any) -> None:
        is_node = lambda x: isinstance(x, nnx.Pytree | nnx.Variable)
        leaves, self._tree = jax.tree.flatten((args, kwargs), is_leaf=is_node)
        others = {i: x for i, x in enumerate(leaves) if is_node(x)}
        self._fn, self._positions = fn, list(others)
        self._nodes = [module, *others.values()]
        self._graphdef, state = nnx.split(self._nodes, graph=True)
        self._flat = dict(nnx.to_flat_state(state))
        self.arguments = [None if is_node(x) else x for x in leaves]
        self.variables = {self._name(path): x for path, x in self._flat.items()}
        self.values = {name: _value(x) for name, x in self.variables.items()}
        self._new_graphdef: Any = None

    def values_of(self, kind: Any) -> dict[str, Any]:
        return {
            name: self.values[name] for name, x in self.variables.items() if isinstance(x, kind)
        }

    def pure(self, values: dict[str, Any], arguments: list[Any]) -> tuple[Any, Any]:
        """The result, and the part of the state that changed."""
        flat = {p: _with_value(x, values[self._name(p)]) for p, x in self._flat.items()}
        nodes = nnx.merge(self._graphdef, nnx.from_flat_state(flat), copy=True)
        restore_classes(nodes)
        graphdef, before = _flattened(nodes)
        held = {path: jax.tree.leaves(x) for path, x in before.items()}
        others = dict(zip(self._positions, nodes[1:], strict=True))
        args, kwargs = substituted(self._tree, arguments, others)
        out = self._fn(nodes[0], *args, **kwargs)
        new_graphdef, after = _flattened(nodes)
        self._new_graphdef = None if new_graphdef == graphdef else new_graphdef
        ids = lambda leaves: list(map(id, leaves))
        changed = [
            p for p, x in after.items() if p not in held or ids(held[p]) != ids(jax.tree.leaves(x))
        ]
        self._paths = list(after)
        paths = {id(module): _Reference(path) for path, module in modules(nodes).items()}
        out = jax.tree.map(lambda x: paths.get(id(x), x), out, is_leaf=lambda x: id(x) in paths)
        return out, {self._name(path): after[path] for path in changed}

    def write_back(self, out: Any, changed: dict[str, Any]) -> Any:
        """Touches only what the call changed, so a module that jit closes over can be called.

        Returns `out`, with the caller's own modules in place of their copies.
        """
        updates = {
            path: changed[name] for path in self._paths if (name := self._name(path)) in changed
        }
        if existing := {path: x for path, x in updates.items() if path in self._flat}:
            nnx.update(self._nodes, nnx.from_flat_state(existing))
        if self._new_graphdef is not None:  # It set or deleted attributes, as init_cache does.
            flat = {path: self._flat.get(path, updates.get(path)) for path in self._paths}
            rebuilt = modules(nnx.merge(self._new_graphdef, nnx.from_flat_state(flat)))
            for path, module in modules(self._nodes).items():
                if path in rebuilt:
                    _copy_attributes(rebuilt[path], module)
        own = modules(self._nodes)
        is_reference = lambda x: isinstance(x, _Reference)
        if not any(map(is_reference, jax.tree.leaves(out))):
            return out
        return jax.tree.map(lambda x: own[x.path] if is_reference(x) else x, out)

    @staticmethod
    def _name(path: Path) -> str:
        """The module's own paths, which rules match, drop its position among the nodes."""
        return joined(path[1:] if path[0] == 0 else ("argument", *path))


@dataclasses.dataclass(frozen=True)
class _Reference:
    path: Path


def _copy_attributes(source: nnx.Module, target: nnx.Module) -> None:
    new, old = (
        {k: x for k, x in vars(m).items() if not k.startswith("_pytree__")}
        for m in (source, target)
    )
    for key in old.keys() - new.keys() - {COMPANIONS}:
        delattr(target, key)
    for key, x in new.items():
        if key not in old or (old[key] is not x and not modules(old[key])):
            setattr(target, key, nnx.data(x) if nnx.is_data(x) else x)


def _flattened(nodes: Any) -> tuple[Any, dict[Path, Any]]:
    graphdef, state = nnx.split(nodes, graph=True)
    return graphdef, dict(nnx.to_flat_state(state))


def _value(x: Any) -> Any:
    return x.get_raw_value() if isinstance(x, nnx.Variable) else x


def original_type(x: Any) -> Any:
    return vars(type(x)).get(ORIGINAL, type(x))


def _with_value(x: Any, value: Any) -> Any:
    """Inside a call a weight is a Param again, for code that filters on that."""
    if not isinstance(x, nnx.Variable):
        return value
    return original_type(x).from_metadata(value, x.get_metadata())
