"""quantize_params: a model's weights as QArrays."""

import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

from jaxquant._array import taps
from jaxquant._lift.values import quoted
from jaxquant._model.caller import warn
from jaxquant._model.plan import plan, tied_names
from jaxquant._model.recipe import Recipe, Rule, given_recipe, without_data
from jaxquant._model.reporting import listed
from jaxquant._model.running import Model, batches, check_data
from jaxquant._model.static_ranges import calibrate_ranges
from jaxquant._model.tracing import Trace, with_weights
from jaxquant._model.tuning import MEMORY_BUDGET, tune
from jaxquant._model.weights import choices_under, convert, with_range
from jaxquant._ops.placement import placed_like


def quantize_params(
    fn: Callable[..., Any],
    params: Any,
    *example_args: Any,
    kwargs: Mapping[str, Any] | None = None,
    recipe: Recipe | Rule | str = "w8",
    data: Iterable[Any] | None = None,
    state: Any = None,
    memory_budget: int = MEMORY_BUDGET,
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
        recipe: "w8" (int8 weights), "w8a8" (int8 activations too), "w8a8-static" (with ranges
            fixed beforehand), "w4", "w4a8", "nf4", "fp8", or a `Recipe`.
        data: Tuples like `example_args`. Presets use them to lower the error, by GPTQ and channel
            scaling, and static ranges are calibrated from them.
        state: The ranges and learned scales from `qat`, in place of `data`.
        memory_budget: The most bytes of statistics to hold at once. If the model's need more,
            they are gathered in several passes over `data`.

    Examples:
        >>> layer = lambda params, x: x @ params["w"] + params["b"]
        >>> params = {"w": jnp.ones((8, 4)), "b": jnp.zeros(4)}
        >>> jq.quantize_params(layer, params, jnp.ones(8))["w"]
        QArray(float32[8,4], Scheme('int8', reduce_axis=0))
    """
    if data is not None and state is not None:
        raise ValueError("Both data and state were given. Pass state after QAT, or else data.")
    if not (isinstance(memory_budget, numbers.Real) and 1 <= float(memory_budget) < math.inf):
        raise ValueError(
            f"memory_budget must be a number of bytes, such as 2**30, not {memory_budget!r}."
        )
    recipe = given_recipe(recipe, example_args, default="w8")
    trace = Trace(fn, params, example_args, kwargs or {})
    abstract = any(isinstance(x, jax.ShapeDtypeStruct) for x in trace.params.values())
    if data is not None:
        check_data(data)
    elif not abstract:
        without_data(recipe, "this call")
    choices = plan(trace, recipe, measured=data is not None or state is not None)
    tuned = any(choice.method != "rtn" for choice in choices.values())
    tuned &= not taps.is_traced(trace.params)
    static = [quoted(name) for name, choice in choices.items() if choice.static]
    if state is not None:
        choices = choices_under(state, trace.params, choices)
        ranged = [name for name in state.get("ranges", {}) if name in choices]
        if unused := [quoted(name) for name in ranged if not choices[name].static]:
            raise ValueError(
                f"The state has ranges for {listed(unused)}, which this recipe would ignore. "
                "Pass the recipe that was given to jq.qat."
            )
    elif static and data is None and not abstract:
        raise ValueError(
            f"Static activation ranges need data, which {listed(static)} lack. Pass data=[batches "
            "like the example arguments], or state= from jq.qat, or use the recipe 'w8a8'. For a "
            "checkpoint's template, pass parameters made of jax.ShapeDtypeStruct."
        )
    elif data is not None and not (static or tuned):
        warn(
            "data is unused: no weight has a static range or a method, or the parameters are "
            "traced. Use a preset or give the rules method='auto', outside jit; or leave data out. "
            "No method tunes a table that is only looked up, or a weight that is stored flat."
        )
    weights = convert(trace.params, choices, state or {})
    if data is None or abstract:
        return with_weights(params, weights)
    model, arity = Model(fn, params, kwargs or {}), len(example_args)
    if tuned:
        data = list(batches(data, arity))
        weights = tune(model, choices, weights, data, int(memory_budget))
    if static:
        ranges = calibrate_ranges(model, weights, choices, data, arity)
        kept = [name for name in weights if name in ranges or not choices[name].static]
        weights = {name: with_range(weights[name], ranges.get(name)) for name in kept}
    for names in tied_names(weights):
        weights |= dict.fromkeys(names, placed_like(weights[names[0]], trace.params[names[0]]))
    return with_weights(params, weights)
