"""Quantizing and training Flax NNX modules."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from jaxquant._array.qarray import is_qarray
from jaxquant._lift import compat
from jaxquant._model import weights
from jaxquant._model.caller import warn
from jaxquant._model.plan import plan
from jaxquant._model.qat import initial_state
from jaxquant._model.quantize_params import quantize_params
from jaxquant._model.recipe import Recipe, Rule, given_recipe, without_data
from jaxquant._model.reporting import listed
from jaxquant._model.tracing import Trace, call_with_note
from jaxquant._model.tuning import MEMORY_BUDGET
from jaxquant._nnx import graph, modules
from jaxquant._nnx.modules import Companion, QuantizationStat, QuantizedWeight

__all__ = ["convert", "qat", "quantize"]

_M = TypeVar("_M", bound=nnx.Module)
_Method = Callable[..., Any] | str | None


def quantize(
    model: _M,
    *example_args: Any,
    kwargs: Mapping[str, Any] | None = None,
    method: _Method = None,
    recipe: Recipe | Rule | str = "w8",
    data: Iterable[Any] | None = None,
    memory_budget: int = MEMORY_BUDGET,
) -> _M:
    """Returns a new module, to call as before, whose weights are QArrays.

    `method` is the name of the method to trace, or a function of the module that uses all its
    weights. The other arguments are those of `jq.quantize_params`. An abstract model from
    `nnx.eval_shape` gives an abstract result.
    """
    recipe = given_recipe(recipe, example_args, default="w8")
    fn, params, named = _as_function(model, method, example_args, kwargs)
    options: dict[str, Any] = {"recipe": recipe, "data": data, "memory_budget": memory_budget}
    qparams = quantize_params(fn, params, *example_args, kwargs=named, **options)
    new = {name: (QuantizedWeight, q) for name, q in qparams.items() if is_qarray(q)}
    return modules.derive(model, new, {})


def qat(
    model: _M,
    *example_args: Any,
    kwargs: Mapping[str, Any] | None = None,
    method: _Method = None,
    recipe: Recipe | Rule | str = "w8a8",
    learn_scales: bool = False,
    key: jax.Array | None = None,
) -> _M:
    """Returns a new module with float Params, which computes as it will once quantized.

    Static ranges start from `example_args`, update after `train()` and stay fixed after `eval()`.
    Learned scales are Params. With a `key`, weights are rounded stochastically in training.
    """
    recipe = without_data(given_recipe(recipe, example_args, default="w8a8"), "QAT")
    fn, params, named = _as_function(model, method, example_args, kwargs)
    choices = plan(Trace(fn, params, example_args, named), recipe, measured=True)

    def start(params: Any, args: Any, named: Any) -> Any:
        trace = Trace(fn, params, args, named)
        return initial_state(trace.run, trace.params, choices, learn_scales)

    if any(isinstance(x, jax.ShapeDtypeStruct) for x in params.values()):
        state = jax.eval_shape(
            lambda p, rest: start(p, example_args, named | {"rest": rest}), params, named["rest"]
        )
    else:
        state = start(params, example_args, named)
    rounding = {} if key is None else {"rngs": nnx.RngStream(key, tag="rounding")}
    kind = lambda part: nnx.Param if part == "scales" else QuantizationStat
    own = lambda name: {part: kind(part)(x[name]) for part, x in state.items() if name in x}
    held = {name: Companion(choice, own(name) | rounding) for name, choice in choices.items()}
    return modules.derive(model, {}, held)


def convert(model: _M) -> _M:
    """Returns the quantized module that one from `qat` stands for, with the very same codes."""
    call, held = modules.opened(model)
    choices = {name: c.choice for name, c in held.items() if c.choice is not None}
    if not choices:
        raise TypeError(
            "convert takes a module from jq.nnx.qat. Use jq.nnx.quantize for a float module."
        )
    converted = weights.convert(call.values, choices, modules.qat_state(held))
    return modules.derive(model, {name: (QuantizedWeight, q) for name, q in converted.items()}, {})


def _as_function(
    model: Any, method: _Method, args: Any, kwargs: Any
) -> tuple[Any, dict[str, Any], Any]:
    """A pure `fn(params, *args, **named)`, the Params by path, and `named`: all other state."""
    call, held = modules.opened(model)
    if held:
        raise ValueError(
            "This module is from jq.nnx.qat, or has adapters. Use jq.nnx.convert or "
            "jq.merge_adapters on it."
        )
    if not callable(method):
        name = method or "__call__"
        if not callable(getattr(model, name, None)):
            raise ValueError(
                f"{type(model).__name__} has no method {name!r}. Pass method= with the name of "
                "one, or a function of the module. A calibration method belongs in a jq.Rule."
            )
        method = functools.partial(_call_method, name)
    params = call.values_of(nnx.Param)
    rest = {name: x for name, x in call.values.items() if name not in params}

    def fn(params: Any, *args: Any, rest: Any, kwargs: Any) -> Any:
        call = graph.Call(method, model, args, kwargs)
        return call.pure({**call.values, **rest, **params}, call.arguments)

    named = {"rest": rest, "kwargs": dict(kwargs or {})}
    if assigned := _assigned(fn, params, args, named):
        warn(f"The model assigns to these parameters, so they stay float: {listed(assigned)}.")
        rest.update({name: params.pop(name) for name in assigned})
    return fn, params, named


def _assigned(fn: Any, params: dict[str, Any], args: Any, named: Any) -> list[str]:
    """The matrices that the model gives new values, as spectral normalization does."""
    names: list[str] = []

    def new_values(params: Any, *args: Any, **named: Any) -> list[Any]:
        changed = fn(params, *args, **named)[1]
        names[:] = [name for name in changed if name in params and jnp.ndim(params[name]) >= 2]
        return [jnp.asarray(changed[name].get_raw_value()) for name in names]

    sources = compat.forwarded(Trace(new_values, params, args, named).jaxpr)
    return [name for name, source in zip(names, sources, strict=True) if source is None]


def _call_method(name: str, module: nnx.Module, /, *args: Any, **kwargs: Any) -> Any:
    note = (
        f"{name} was given the {len(args)} example arguments that follow the module. Pass one for "
        "each of its inputs, its keywords in kwargs=, and jaxquant's options by name, as in "
        "recipe='w4'."
    )
    return call_with_note(getattr(module, name), args, kwargs, note)
