"""Runs a model, compiled, on batches of data with some of its weights replaced."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from jaxquant._array.qarray import is_parameter
from jaxquant._lift.interpreter import Interpreter
from jaxquant._lift.lift import interpret, substituted
from jaxquant._lift.values import quoted
from jaxquant._model.reporting import listed
from jaxquant._model.tracing import is_array, refusal, with_weights

Batch = tuple[Any, ...]
# Runs a model, with these weights in place of its own.
Run = Callable[[Interpreter, Mapping[str, Any]], Any]


class Model(NamedTuple):
    fn: Callable[..., Any]
    params: Any
    kwargs: Mapping[str, Any]

    def check_takes(self, batch: Batch) -> None:
        if error := refusal(self.fn, (self.params, *batch), self.kwargs, follow_wrapped=False):
            raise TypeError(
                f"The model cannot take a batch of {len(batch)} items ({error}). data must be a "
                "list of tuples of its arguments, such as [(x, y)]."
            )

    def compiled(self, body: Callable[[Run, Any, Any], Any]) -> Callable[..., Any]:
        """`body(run, weights, carry)` as a function of (batch, weights, carry). It reuses carry."""

        @functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=4)
        def jitted(tree: Any, others: Any, arrays: Any, weights: Any, carry: Any) -> Any:
            params, args, kwargs = substituted(tree, list(others), arrays)
            run = lambda by, new: interpret(by, self.fn, (with_weights(params, new), *args), kwargs)
            return body(run, weights, carry)

        def call(batch: Batch, weights: Any, carry: Any = None) -> Any:
            everything = self.params, batch, dict(self.kwargs)
            leaves, tree = jax.tree.flatten(everything, is_leaf=is_parameter)
            arrays = {i: x for i, x in enumerate(leaves) if is_array(x) or is_parameter(x)}
            others = tuple(None if i in arrays else x for i, x in enumerate(leaves))
            return jitted(tree, others, arrays, weights, carry)

        return call


def check_data(data: Any) -> None:
    if is_array(data) or isinstance(data, Mapping | str) or not isinstance(data, Iterable):
        raise TypeError("data must be an iterable of batches. For one batch, pass data=[(x,)].")


def batches(data: Iterable[Any], arity: int | None = None) -> Iterator[Batch]:
    """Each batch as a tuple of arguments; `arity` of them, or as many as the first has."""
    index = -1
    for index, batch in enumerate(data):
        args = tuple(batch) if isinstance(batch, tuple | list) else (batch,)
        arity = len(args) if arity is None else arity
        if len(args) != arity:
            raise ValueError(
                f"Batch {index} of data has {len(args)} items, but the model is traced with "
                f"{arity}. Each batch must be a tuple of the model's arguments, without labels."
            )
        yield args
    if index < 0:
        raise ValueError(
            "data has no batches. Pass at least one; an iterator that was read before is empty."
        )


def check_finite(nonfinite: Mapping[str, Any], index: int) -> None:
    """`nonfinite` says, for each layer of each weight, whether this batch spoilt its input."""
    if spoilt := [quoted(name) for name, mask in nonfinite.items() if mask.any()]:
        raise ValueError(
            f"Batch {index} of data gives NaN or infinity as the input of {listed(spoilt)}. "
            "Remove or repair that batch."
        )
