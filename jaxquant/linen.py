"""Quantizing and training Flax Linen modules."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import flax.linen as nn
import jax
from flax.core.scope import DenyList, in_filter

from jaxquant._lift.lift import lift
from jaxquant._model.plan import plan
from jaxquant._model.qat import fake_quantized, initial_state
from jaxquant._model.quantize_params import quantize_params
from jaxquant._model.recipe import Recipe, Rule, as_recipe, given_recipe, without_data
from jaxquant._model.tracing import Trace
from jaxquant._model.tuning import MEMORY_BUDGET
from jaxquant._model.weights import choices_under

__all__ = ["convert", "qat", "quantize"]

# The collection that holds static ranges, and the key in "params" that holds learned scales.
_COLLECTION = "quantization"
_Method = Callable[..., Any] | str | None


def quantize(
    module: nn.Module,
    variables: Mapping[str, Any],
    *example_args: Any,
    kwargs: Mapping[str, Any] | None = None,
    method: _Method = None,
    recipe: Recipe | Rule | str = "w8",
    data: Iterable[Any] | None = None,
    memory_budget: int = MEMORY_BUDGET,
) -> tuple[nn.Module, Any]:
    """Returns a module to `apply` as before, and variables whose weights are QArrays.

    `method` is the name of the method to trace, or a function of the module that uses all its
    weights. The other arguments are those of `jq.quantize_params`.
    """
    recipe = given_recipe(recipe, example_args, default="w8")
    options = {"recipe": recipe, "data": data, "memory_budget": memory_budget}
    return _quantized(module, variables, example_args, kwargs, method, **options)


def qat(
    module: nn.Module, recipe: Recipe | Rule | str = "w8a8", *, learn_scales: bool = False
) -> nn.Module:
    """Returns a module to `init` and `apply` as before, which computes as it will once quantized.

    Static ranges live in the collection "quantization", and update only when it is mutable.
    Learned scales join "params". An RNG stream named "rounding" rounds weights stochastically.
    """
    module = _checked(module)
    return _Training(lambda: module, without_data(as_recipe(recipe), "QAT"), learn_scales)


def convert(
    module: nn.Module,
    variables: Mapping[str, Any],
    *example_args: Any,
    kwargs: Mapping[str, Any] | None = None,
    method: _Method = None,
) -> tuple[nn.Module, Any]:
    """As `quantize`, for a module from `qat`, with the very codes and ranges that it trained."""
    if not isinstance(module, _Training):
        raise TypeError(
            f"convert takes a module from jq.linen.qat, not a {type(module).__name__}. "
            "Use jq.linen.quantize for a float module."
        )
    variables, state = _separated(variables)
    options = {"recipe": module.recipe, "state": state}
    return _quantized(module.original(), variables, example_args, kwargs, method, **options)


def _checked(module: Any) -> nn.Module:
    if not isinstance(module, nn.Module) or isinstance(module, _Training):
        raise TypeError(
            f"Expected a float Linen module, not a {type(module).__name__}. Use jq.nnx for an NNX "
            "module, and jq.linen.convert for one from jq.linen.qat."
        )
    return module.clone(parent=None)


def _quantized(
    module: Any, variables: Any, args: Any, kwargs: Any, method: _Method, **options: Any
) -> tuple[nn.Module, Any]:
    module = _checked(module)
    params, rest = _params_and_rest(variables)
    # Tracing must get past dropout and batch statistics; Linen falls back on the "params" stream.
    defaults = {"mutable": DenyList("params"), "rngs": {"params": jax.random.key(0)}}

    def fn(params: Any, *args: Any, rest: Any, kwargs: Any) -> Any:
        return module.apply({**rest, "params": params}, *args, method=method, **defaults | kwargs)

    named = {"rest": rest, "kwargs": dict(kwargs or {})}
    qparams = quantize_params(fn, params, *args, kwargs=named, **options)
    return _Lifted(lambda: module), type(variables)({**rest, "params": qparams})


def _params_and_rest(variables: Any) -> tuple[Any, dict[str, Any]]:
    if not isinstance(variables, Mapping) or "params" not in variables:
        raise ValueError(
            "variables has no 'params'. Pass what init returns, or {'params': params}."
        )
    return variables["params"], {name: x for name, x in variables.items() if name != "params"}


def _separated(variables: Any) -> tuple[Any, dict[str, Any]]:
    """The float module's own variables, and the QAT state."""
    params, rest = _params_and_rest(variables)
    state = dict(rest.pop(_COLLECTION, {}))
    if _COLLECTION in params:
        state["scales"] = params[_COLLECTION]
        params = {name: x for name, x in params.items() if name != _COLLECTION}
    return type(variables)({**rest, "params": params}), state


def _joined(variables: Any, state: Mapping[str, Any]) -> Any:
    """The inverse of `_separated`."""
    if "scales" in state:
        variables = {**variables, "params": {**variables["params"], _COLLECTION: state["scales"]}}
    rest = {part: arrays for part, arrays in state.items() if part != "scales"}
    return {**variables, _COLLECTION: rest} if rest else variables


class _Lifted(nn.Module):
    """Applies the original module under `lift`, on the same variables."""

    # A function, since Linen would adopt a module as a child and rename its variables.
    original: Callable[[], nn.Module]

    @nn.nowrap
    def apply(self, variables: Any, *args: Any, **kwargs: Any) -> Any:
        return lift(self.original().apply)(variables, *args, **kwargs)

    @nn.nowrap
    def init_with_output(self, rngs: Any, *args: Any, **kwargs: Any) -> Any:
        return self.original().init_with_output(rngs, *args, **kwargs)

    @nn.nowrap
    def clone(self, **updates: Any) -> Any:
        """Passes changes to the original's fields, such as `decode=True`, on to it."""
        ours = {field.name for field in dataclasses.fields(self)}
        theirs = {k: updates.pop(k) for k in list(updates) if k not in ours and k[0] != "_"}
        if theirs:
            module = self.original().clone(**theirs)
            updates["original"] = lambda: module
        return super().clone(**updates)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._bound_call("__call__", *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        original = self.__dict__.get("original")
        if original is None or name.startswith("_"):
            return super().__getattr__(name)
        if self.scope is not None and callable(getattr(type(original()), name, None)):
            return functools.partial(self._bound_call, name)
        return getattr(original(), name)

    def _bound_call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """A call as a submodule, or after `bind`."""
        if self.scope is None:
            raise TypeError("This module is not bound. Call module.apply(variables, ...).")
        rngs = {name: self.make_rng(name) for name in self.scope.rngs}
        options = {"method": method, "mutable": self.scope.mutable, **kwargs}
        if self.is_initializing() and "params" not in self.variables:
            out, updated = self.init_with_output(rngs, *args, **options)
        else:
            result = self.apply(self.variables, *args, rngs=rngs, **options)
            out, updated = (result, {}) if self.scope.mutable is False else result
        for collection, values in updated.items():
            for name, value in values.items():
                self.put_variable(collection, name, value)
        return out


class _Training(_Lifted):
    """Applies the original module on freshly quantized weights."""

    recipe: Recipe
    learn_scales: bool

    @nn.nowrap
    def _traced(self, variables: Any, args: Any, kwargs: Any, whole: bool) -> tuple[Trace, Any]:
        def fn(params: Any, rest: Any, *args: Any, **kwargs: Any) -> Any:
            return self.original().apply({**rest, "params": params}, *args, **kwargs)

        params, rest = _params_and_rest(variables)
        trace = Trace(fn, params, (rest, *args), kwargs)
        return trace, plan(trace, self.recipe, measured=True, whole=whole)

    @nn.nowrap
    def init_with_output(self, rngs: Any, *args: Any, **kwargs: Any) -> Any:
        out, variables = self.original().init_with_output(rngs, *args, **kwargs)
        options = {**kwargs, "rngs": rngs, "mutable": DenyList("params")}
        trace, choices = self._traced(variables, args, options, whole=True)
        state = initial_state(trace.run, trace.params, choices, self.learn_scales)
        return out, _joined(variables, state)

    @nn.nowrap
    def apply(self, variables: Any, *args: Any, **kwargs: Any) -> Any:
        plain, state = _separated(variables)
        trace, choices = self._traced(plain, args, kwargs, whole=kwargs.get("method") is None)
        mutable = kwargs.get("mutable", False)
        static = any(choice.static for choice in choices.values())
        homes = [_COLLECTION] * (static and "ranges" not in state)
        homes += ["params"] * (self.learn_scales and "scales" not in state)
        if not all(in_filter(mutable, home) for home in homes):
            raise ValueError(
                f"variables lacks the {_COLLECTION!r} entries that this module's init makes. Pass "
                "every collection to apply. To make them for trained weights, call "
                "_, variables = tmodule.apply(variables, x, mutable=True)."
            )
        if homes:
            state = {**initial_state(trace.run, trace.params, choices, self.learn_scales), **state}
        choices = choices_under(state, trace.params, choices)
        rngs = kwargs.get("rngs")
        key = rngs.get("rounding") if isinstance(rngs, Mapping) else None
        result, state = fake_quantized(trace.run, trace.params, choices, state, key)
        if mutable is False and not kwargs.get("capture_intermediates"):
            return result
        own = _joined({"params": plain["params"]}, state)
        return result[0], {**result[1], **{k: x for k, x in own.items() if in_filter(mutable, k)}}
