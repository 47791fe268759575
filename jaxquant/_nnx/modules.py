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
from jaxquant._lift.lift import interpret
from jaxquant._model.adapters import with_adapter
from jaxquant._model.plan import Choice
from jaxquant._model.qat import fake_quantized
from jaxquant._nnx import graph


class QuantizedWeight(nnx.Variable):
    """A frozen QArray. It is not a Param, so `nnx.grad` and optimizers pass it by."""


class FrozenParam(nnx.Variable):
    """A float parameter of a model whose adapters are being trained."""


class QuantizationStat(nnx.Variable):
    """Part of the QAT state that is not trained, such as a static range."""


class Companion(nnx.Module):
    """What is kept beside one weight: its QAT scheme and state, or its adapter."""

    def __init__(self, choice: Choice | None, variables: Mapping[str, Any]) -> None:
        self.choice = choice
        self.use_running_average = False  # train() and eval() set this.
        for name, variable in variables.items():
            setattr(self, name, variable)

    def set_view(self, use_running_average: bool | None = None) -> None:
        if use_running_average is not None:
            self.use_running_average = use_running_average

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
        name = graph.path_name(path)
        if name in variables:
            kind, value = variables[name]
            flat[path] = x = kind.from_metadata(value, x.get_metadata())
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


def _lifted_method(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def lifted(module: nnx.Module, /, *args: Any, **kwargs: Any) -> Any:
        call = graph.Call(method, module, args, kwargs)
        held = companions(call, module)
        training = {name: c for name, c in held.items() if c.choice is not None}
        choices = {name: c.choice for name, c in training.items() if c.choice is not None}
        values = {**call.values, **adapted(call, held)}
        call.read_only = {name for name, x in values.items() if is_qarray(x) or name in choices}
        run = lambda by, weights: interpret(
            by, call.pure, ({**values, **weights}, call.arguments), {}
        )
        updating = {name: c for name, c in training.items() if not c.use_running_average}
        key = next((vars(c)["rngs"]() for c in updating.values() if "rngs" in vars(c)), None)
        (out, changed), state = fake_quantized(run, values, choices, qat_state(training), key)
        call.write_back(changed)
        for name, companion in updating.items():
            if choices[name].static:
                for part in ("ranges", "batches"):
                    getattr(companion, part).set_value(state[part][name])
        return out

    return lifted
