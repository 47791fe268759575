"""quantize_params: a model's weights as QArrays."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._array import taps
from jaxquant._array.qarray import QArray, is_qarray, rebuild
from jaxquant._array.quantize import quantize
from jaxquant._lift.lift import substituted
from jaxquant._model.plan import Choice, plan
from jaxquant._model.recipe import Recipe, Rule, as_recipe


def quantize_params(
    fn: Callable[..., Any],
    params: Any,
    *example_args: Any,
    kwargs: Mapping[str, Any] | None = None,
    recipe: Recipe | Rule | str = "w8",
) -> Any:
    """Returns `params` with its weights replaced by QArrays, for `lift(fn)` to run.

    `fn(params, *example_args, **kwargs)` is traced, not run, to learn which leaves are the weights
    of dots, convolutions and lookups, and which of their axes are contracted. Biases and norm
    gains stay float. A warning names any weight that stays float against the recipe's wishes.

    Args:
        fn: Any JAX function that takes its parameters first.
        params: Any pytree. `jax.ShapeDtypeStruct` leaves give abstract QArrays.
        *example_args: Arguments of any size that make `fn` use all its weights.
        kwargs: Keyword arguments for `fn`.
        recipe: "w8" (int8 weights), "w8a8" (int8 activations too), or a `Recipe`.

    Example:
        >>> layer = lambda params, x: x @ params["w"] + params["b"]
        >>> params = {"w": jnp.ones((8, 4)), "b": jnp.zeros(4)}
        >>> jq.quantize_params(layer, params, jnp.ones(8))["w"]
        QArray(float32[8,4], Scheme('int8', reduce_axis=0))
    """
    choices = plan(fn, params, example_args, kwargs or {}, as_recipe(recipe))
    leaves, tree = jax.tree.flatten(params, is_leaf=is_qarray)
    done: dict[Any, QArray] = {}
    weights = {}
    for i, choice in choices.items():
        key = id(leaves[i]), choice.weight, choice.activation  # A tied weight is stored once.
        if key not in done:
            done[key] = _quantize_weight(leaves[i], choice)
        weights[i] = done[key]
    return substituted(tree, leaves, weights)


def _quantize_weight(leaf: Any, choice: Choice) -> QArray:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jax.eval_shape(functools.partial(_quantize_weight, choice=choice), leaf)
    q = quantize(leaf, choice.weight)
    if not taps.is_traced(q) and jnp.isnan(q.scale).any():
        raise ValueError(
            f"The parameter {choice.name!r} holds NaN, so it cannot be quantized. Check the "
            "checkpoint, or the training run that made it."
        )
    return rebuild(q, is_weight=True, activation=choice.activation)
