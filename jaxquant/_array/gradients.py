"""grad and value_and_grad for trees that hold QArrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._array import taps
from jaxquant._array.qarray import QArray, is_qarray, rebuild


def value_and_grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    *,
    has_aux: bool = False,
    **options: Any,
) -> Callable[..., tuple[Any, Any]]:
    """As `jax.value_and_grad`, for arguments that hold QArrays.

    A QArray with `requires_grad=True` gets a float gradient of its shape, and any other gets None.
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
                full[i] = jax.tree.map(_with_tap, args[i], tree, is_leaf=is_qarray)
            return fun(*full, **kwargs)

        floats = [jax.tree.map(_differentiable, args[i], is_leaf=is_qarray) for i in positions]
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

    A QArray with `requires_grad=True` gets a float gradient of its shape, and any other gets None.

    Example:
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


def _differentiable(leaf: Any) -> Any:
    if not isinstance(leaf, QArray):
        return leaf
    if not leaf.requires_grad:
        return None
    return jnp.zeros_like(leaf.values, leaf.dtype) if taps.is_blank(leaf._tap) else leaf._tap


def _with_tap(leaf: Any, traced: Any) -> Any:
    if not isinstance(leaf, QArray):
        return traced
    return rebuild(leaf, tap=traced) if leaf.requires_grad else leaf
