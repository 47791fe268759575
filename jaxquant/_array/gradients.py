"""Differentiating and updating trees that hold QArrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._array import codes, extras, taps
from jaxquant._array.qarray import QArray, has_adapter, is_parameter, rebuild
from jaxquant._array.quantize import requantize


def value_and_grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    *,
    has_aux: bool = False,
    **options: Any,
) -> Callable[..., tuple[Any, Any]]:
    """As `jax.value_and_grad`, for arguments that hold QArrays.

    A QArray with `requires_grad=True` gets a float gradient of its shape, one with an adapter
    gets the adapter's, and any other gets None.
    """
    single = isinstance(argnums, int)
    positions = [argnums] if isinstance(argnums, int) else list(argnums)

    @functools.wraps(fun, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if any(not -len(args) <= i < len(args) for i in positions):
            raise TypeError(
                f"argnums={argnums} is out of range for a call with {len(args)} positional "
                "arguments. Pass the arguments to differentiate by position."
            )

        def on_floats(*floats: Any) -> Any:
            full = list(args)
            for i, tree in zip(positions, floats, strict=True):
                full[i] = jax.tree.map(_with_floats, args[i], tree, is_leaf=is_parameter)
            return fun(*full, **kwargs)

        floats = [jax.tree.map(_differentiable, args[i], is_leaf=is_parameter) for i in positions]
        indices = tuple(range(len(floats)))
        value, grads = jax.value_and_grad(on_floats, indices, has_aux, **options)(*floats)
        return value, grads[0] if single else grads

    return wrapped


def grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    *,
    has_aux: bool = False,
    **options: Any,
) -> Callable[..., Any]:
    """As `jax.grad`, for arguments that hold QArrays.

    A QArray with `requires_grad=True` gets a float gradient of its shape, one with an adapter
    gets the adapter's, and any other gets None.

    Examples:
        >>> q = jq.quantize(jnp.array([1.0, -2.0]), requires_grad=True)
        >>> jq.grad(lambda q: (q * 3).sum())(q).tolist()
        [3.0, 3.0]
    """
    both = value_and_grad(fun, argnums, has_aux=has_aux, **options)

    @functools.wraps(fun, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        value, grads = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return wrapped


def trainable(params: Any) -> Any:
    """What is trained in `params`, as floats shaped like `jq.grad`'s result.

    Pass it to an optax optimizer's `init`, and to its `update` where that takes parameters.
    """
    as_float = lambda x: x.dequantize() if _trains_codes(x) else _differentiable(x)
    return jax.tree.map(as_float, params, is_leaf=is_parameter)


def apply_updates(params: Any, updates: Any, *, key: jax.Array | None = None) -> Any:
    """As `optax.apply_updates`, for updates shaped like `jq.grad`'s result.

    A QArray with `requires_grad=True` is requantized. Rounding to the nearest code loses any update
    smaller than half a step, so pass a fresh `key` each time to round stochastically.
    """
    pairs, tree = jax.tree.flatten_with_path(params, is_leaf=is_parameter)
    changes = tree.flatten_up_to(updates)  # type: ignore[attr-defined]

    def updated(index: int, path: Any, x: Any, change: Any) -> Any:
        if change is None:
            return x
        expected = jax.eval_shape(_differentiable, x) if is_parameter(x) else _differentiable(x)
        if jax.tree.map(jnp.shape, expected) != jax.tree.map(jnp.shape, change):
            raise ValueError(
                f"The update for params{jax.tree_util.keystr(path)} has shape "
                f"{jax.tree.map(jnp.shape, change)}, but {jax.tree.map(jnp.shape, expected)} is "
                "needed (None if it is frozen). Make updates from the result of jq.grad."
            )
        if not _trains_codes(x):
            add = lambda p, u: p + jnp.asarray(u, jnp.result_type(p))
            return _with_floats(x, jax.tree.map(add, _differentiable(x), change))
        # Added in float32: bfloat16 is coarser than the codes.
        dtype = codes.working_dtype(x.dtype)
        total = rebuild(x, tap=None, dtype=dtype).dequantize() + jnp.asarray(change, dtype)
        return requantize(x, total, None if key is None else jax.random.fold_in(key, index))

    leaves = [updated(i, *pairs[i], change) for i, change in enumerate(changes)]
    return jax.tree.unflatten(tree, leaves)


def _trains_codes(leaf: Any) -> bool:
    return isinstance(leaf, QArray) and leaf.requires_grad


def _differentiable(leaf: Any) -> Any:
    if _trains_codes(leaf):
        blank = taps.is_blank(leaf._tap)
        return jnp.zeros_like(leaf.values, leaf.dtype, leaf.shape) if blank else leaf._tap
    if has_adapter(leaf):
        return extras.adapter_of(leaf._extras)
    # An Equinox module also has functions and flags among its leaves.
    numeric = hasattr(leaf, "dtype") or isinstance(leaf, float | complex)
    return leaf if numeric and not is_parameter(leaf) else None


def _with_floats(leaf: Any, floats: Any) -> Any:
    """The inverse of `_differentiable`."""
    if _trains_codes(leaf):
        return rebuild(leaf, tap=floats)
    if has_adapter(leaf):
        return rebuild(leaf, extras={**leaf._extras, **floats})
    return leaf if floats is None else floats
