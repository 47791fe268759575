"""lift: runs a function that was written for floats on QArrays."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._array import taps
from jaxquant._array.frozen import is_frozen, thawed
from jaxquant._array.qarray import check_codes, float_type, is_parameter, is_qarray
from jaxquant._lift.interpreter import Interpreter
from jaxquant._lift.values import Named, path_name, unnamed


def lift(fn: Callable[..., Any], *, strict: bool = False) -> Callable[..., Any]:
    """Returns `fn`, now accepting QArrays wherever it took float arrays.

    Dots, convolutions, lookups and layout operations run on the codes, inside any control flow.
    Other operations dequantize, which `strict=True` turns into an error. `fn` is traced on each
    call, so wrap the result in `jax.jit`. If `fn` is itself a pytree, such as an Equinox module,
    its own QArrays are lifted too.

    Examples:
        >>> w = jq.quantize(jnp.eye(2), scale=0.5)
        >>> jq.lift(lambda w, x: x @ w)(w, jnp.array([3.0, 4.0])).tolist()
        [3.0, 4.0]
    """
    if not callable(fn):
        raise TypeError(
            f"lift takes a function, not a {type(fn).__name__}. Call it as jq.lift(fn)(qparams, x)."
        )

    @functools.wraps(fn, updated=())
    def lifted(*args: Any, **kwargs: Any) -> Any:
        return interpret(Interpreter(strict=strict), fn, args, kwargs)

    return lifted


def interpret(interpreter: Interpreter, fn: Any, args: Any, kwargs: Any) -> Any:
    """Traces `fn` with floats in place of its QArrays, and runs that trace on them."""
    pairs, tree = jax.tree.flatten_with_path((fn, args, kwargs), is_leaf=is_parameter)
    leaves = [thawed(leaf) for _, leaf in pairs]
    named = {i: Named(x, _argument_name(path)) for i, (path, x) in enumerate(pairs) if is_qarray(x)}
    if not named and not any(is_frozen(leaf) for _, leaf in pairs):
        return fn(*args, **kwargs)

    def on_floats(*floats: Any) -> Any:
        # Everything else is closed over, so it stays as static or as traced as it came.
        fn, args, kwargs = substituted(tree, leaves, dict(zip(named, floats, strict=True)))
        before = _variables((fn, args, kwargs))
        out = fn(*args, **kwargs)
        _check_updates_are_returned(before, _variables((fn, args, kwargs)), out)
        return out

    for x in named.values():
        check_codes(x.q)
    types = [float_type(x.q) for x in named.values()]
    jaxpr, rebuild_output = trace(on_floats, types)
    return rebuild_output(map(unnamed, interpreter.run(jaxpr, list(named.values()))))


def _variables(tree: Any) -> dict[Any, Any]:
    """The leaves that are the `value` of a box, as those of NNX variables are."""
    boxed = (jax.tree_util.GetAttrKey("value"),)
    return {path: x for path, x in jax.tree.leaves_with_path(tree) if path[-1:] == boxed}


def _check_updates_are_returned(before: dict[Any, Any], after: dict[Any, Any], out: Any) -> None:
    returned = set(map(id, jax.tree.leaves(out)))
    for path, x in after.items():
        if x is not before.get(path) and id(x) not in returned:
            raise TypeError(
                f"The function updates {_argument_name(path)!r} in place, but lift runs it on a "
                "copy, so the update would be lost. Return the new state, or use jq.nnx.quantize "
                "for an NNX module."
            )


def substituted(tree: Any, leaves: list[Any], replacements: dict[int, Any]) -> Any:
    """Unflattens `leaves`, with those at some positions replaced."""
    return tree.unflatten([replacements.get(i, leaf) for i, leaf in enumerate(leaves)])


def trace(fn: Callable[..., Any], types: list[Any]) -> tuple[Any, Callable[[Any], Any]]:
    """A jaxpr of the traced leaves of fn's output, and a function from those to the output."""
    outputs: list[Any] = []

    def flat(*args: Any) -> list[Any]:
        leaves, tree = jax.tree.flatten(fn(*args))
        traced = [i for i, leaf in enumerate(leaves) if taps.is_traced(leaf)]
        outputs[:] = tree, traced, [None if taps.is_traced(leaf) else leaf for leaf in leaves]
        return [leaves[i] for i in traced]

    def rebuild_output(values: Any) -> Any:
        tree, traced, static = outputs
        # A constant comes out of a jaxpr as a NumPy array, which its user could change in place.
        values = [
            x if is_qarray(x) or isinstance(x, jax.Array | jax.Ref) else jnp.asarray(x)
            for x in values
        ]
        return substituted(tree, static, dict(zip(traced, values, strict=True)))

    return jax.make_jaxpr(flat)(*types), rebuild_output


def _argument_name(path: Any) -> str:
    """A path within (fn, args, kwargs), spelt as rules spell it for the first argument."""
    part, *keys = path
    if part.idx == 1 and len(keys) > 1 and keys[0].idx == 0:
        keys = keys[1:]
    elif part.idx == 1:
        keys[0] = jax.tree_util.DictKey(f"args[{keys[0].idx}]")
    return path_name(tuple(keys))
