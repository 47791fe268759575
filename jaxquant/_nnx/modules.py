"""What a quantized NNX module is made of.

It is a copy of the user's module, with the same attributes and state paths. Each module in it that
has a quantized weight, at any depth, is given a subclass whose methods run under `lift`.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx

from jaxquant._array.extras import ADAPTER
from jaxquant._array.qarray import is_qarray
from jaxquant._lift.interpreter import Interpreter
from jaxquant._lift.lift import interpret
from jaxquant._model.adapters import with_adapter
from jaxquant._model.plan import Choice
from jaxquant._model.qat import fake_quantized
from jaxquant._nnx import graph


class QuantizedWeight(nnx.Variable):
    """A frozen QArray. It is not a Param, so `nnx.grad` and optimizers pass it by."""

    _jaxquant_original = nnx.Param


class FrozenParam(nnx.Variable):
    """A float parameter of a model whose adapters are being trained."""

    _jaxquant_original = nnx.Param


class QuantizationStat(nnx.Variable):
    """Part of the QAT state that is not trained, such as a static range."""


@functools.cache
def _standing_for(kind: type, original: type) -> Any:
    """The variable type `kind`, remembering the type of Param that it replaces."""
    if kind is nnx.Param:
        return original
    return (
        kind if original is nnx.Param else type(kind.__name__, (kind,), {graph.ORIGINAL: original})
    )


class Companion(nnx.Module):
    """What is kept beside one weight: its QAT scheme and state, or its adapter."""

    def __init__(self, choice: Choice | None, variables: Mapping[str, Any]) -> None:
        self.choice = choice
        self.deterministic = self.use_running_average = False  # train() and eval() set both.
        for name, variable in variables.items():
            setattr(self, name, variable)

    def set_view(
        self, deterministic: bool | None = None, use_running_average: bool | None = None
    ) -> None:
        given = [flag for flag in (deterministic, use_running_average) if flag is not None]
        if given:
            self.deterministic = self.use_running_average = any(given)

    @property
    def is_training(self) -> bool:
        return not (self.deterministic or self.use_running_average)

    def arrays(self) -> dict[str, jax.Array]:
        return {name: x[...] for name, x in vars(self).items() if isinstance(x, nnx.Variable)}


def companions(call: graph.Call, module: nnx.Module) -> dict[str, Companion]:
    """The Companions in `module`, by the name of their weight."""
    names = {id(x): name for name, x in call.variables.items()}
    found: dict[str, Companion] = {}
    for owner in graph.modules(module).values():
        if graph.ORIGINAL in vars(type(owner)) and (held := vars(owner).get(graph.COMPANIONS)):
            found |= {
                names[id(x)]: held[key] for key, x in graph.own_variables(owner) if key in held
            }
    return dict(sorted(found.items()))


def opened(model: Any) -> tuple[graph.Call, dict[str, Companion]]:
    """A module's variables and Companions."""
    if isinstance(model, type) and issubclass(model, nnx.Module):
        raise TypeError(f"{model.__name__} is a class. Pass a module that was made from it.")
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"Expected an nnx.Module, not a {type(model).__name__}. Use jq.linen for a Linen "
            "module, and jq.quantize_params for a function."
        )
    call = graph.Call(lambda module: None, model, (), {})
    return call, companions(call, model)


def qat_state(held: Mapping[str, Companion]) -> dict[str, dict[str, jax.Array]]:
    state: dict[str, dict[str, jax.Array]] = {}
    for name, companion in held.items():
        for part, array in companion.arrays().items():
            state.setdefault(part, {})[name] = array
    return state


def adapted(call: graph.Call, held: Mapping[str, Companion]) -> dict[str, Any]:
    """The weights that have adapters, with those attached."""
    pairs = {name: c.arrays() for name, c in held.items() if ADAPTER[0] in vars(c)}
    return {name: with_adapter(call.values[name], adapter) for name, adapter in pairs.items()}


def derive(
    model: nnx.Module,
    variables: Mapping[str, tuple[type[nnx.Variable], Any]],
    held: Mapping[str, Companion],
) -> Any:
    """A copy of `model` with other types and values for some variables, and these Companions."""
    new = nnx.clone(model, graph=True)
    graph.restore_classes(new)
    graphdef, state = nnx.split(new, graph=True)
    flat, beside = dict(nnx.to_flat_state(state)), {}
    for path, x in flat.items():
        name = graph.joined(path)
        if name in variables:
            kind, value = variables[name]
            flat[path] = x = _standing_for(kind, graph.original_type(x)).from_metadata(
                value, x.get_metadata()
            )
        if name in held:
            beside[path] = held[name]
    new = nnx.merge(graphdef, nnx.from_flat_state(flat))
    by_id = {
        id(x): beside[p] for p, x in nnx.to_flat_state(nnx.state(new, graph=True)) if p in beside
    }

    for module in graph.modules(new).values():
        if isinstance(module, nnx.List | nnx.Dict):
            continue
        inside = (x for _, x in nnx.iter_graph(module, graph=True))
        if not any(isinstance(x, QuantizedWeight) or id(x) in by_id for x in inside):
            continue
        if graph.COMPANIONS in vars(module):
            raise ValueError(
                f"{type(module).__name__} has an attribute {graph.COMPANIONS!r}, which jq.nnx "
                "needs for itself. Rename it."
            )
        if own := {key: by_id[id(x)] for key, x in graph.own_variables(module) if id(x) in by_id}:
            setattr(module, graph.COMPANIONS, nnx.Dict(own))
        object.__setattr__(module, "__class__", _lifted_class(type(module)))
    return new


@functools.cache
def _lifted_class(cls: type) -> type:
    namespace: dict[str, Any] = {graph.ORIGINAL: cls, "__module__": cls.__module__}
    for name in dir(cls):
        method = inspect.getattr_static(cls, name)
        public = name == "__call__" or not name.startswith("_")
        own = name == "__call__" or not (hasattr(nnx.Module, name) or name == "set_view")
        if (
            public
            and own
            and inspect.isfunction(method)
            and not inspect.isgeneratorfunction(method)
        ):
            namespace[name] = _lifted_method(method)
    flags = {"pytree": getattr(cls, "_pytree__is_pytree", True)}
    return type(cls)(f"Quantized{cls.__name__}", (cls,), namespace, **flags)


_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def _lifted_method(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def lifted(module: nnx.Module, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return _call_lifted(graph.Call(method, module, args, kwargs), module)
        except _NEEDS_VALUES:
            # A method such as a generation loop cannot be traced, but the layers that it calls
            # can. That would miss only the scheme or adapter of a weight that it uses directly.
            if graph.COMPANIONS in vars(module):
                raise
        return method(module, *args, **kwargs)

    return lifted


def _call_lifted(call: graph.Call, module: nnx.Module) -> Any:
    held = companions(call, module)
    choices = {name: c.choice for name, c in held.items() if c.choice is not None}
    values = {**call.values, **adapted(call, held)}

    def run(by: Interpreter, weights: Mapping[str, Any]) -> Any:
        inputs = {**values, **weights}
        out, changed = interpret(by, call.pure, (inputs, call.arguments), {})
        # NNX's transforms reassign every variable; a weight that is still a QArray is unchanged.
        for name in [name for name in changed if is_qarray(inputs.get(name))]:
            if not is_qarray(changed.pop(name).get_raw_value()):
                raise TypeError(
                    f"This method assigns to {name!r}, which it sees quantized. Assign to it from "
                    "outside the module's methods, or keep it float with Rule(pattern, None)."
                )
        return out, changed

    training = {name: held[name] for name in choices if held[name].is_training}
    key = next((vars(c)["rngs"]() for c in training.values() if "rngs" in vars(c)), None)
    result, state = fake_quantized(run, values, choices, qat_state(held), key)
    for name, companion in training.items():
        for part in ("ranges", "batches") if choices[name].static else ():
            getattr(companion, part).set_value(state[part][name])
    return call.write_back(*result)
