"""One trace of a model, which serves both to plan its quantization and to run it."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxquant._array.frozen import thawed
from jaxquant._array.qarray import QArray, float_type, is_parameter, is_qarray
from jaxquant._lift import compat
from jaxquant._lift.interpreter import Interpreter
from jaxquant._lift.lift import substituted, trace
from jaxquant._lift.values import Named, path_name, unnamed
from jaxquant._model.usage import Survey, survey


def is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind not in "OSU"
    return is_qarray(leaf) or isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def named_arrays(params: Any) -> dict[str, Any]:
    """The arrays and QArrays in `params` by path, in the order of its leaves."""
    pairs = jax.tree.leaves_with_path(params, is_leaf=is_parameter)
    arrays = [(path_name(path), thawed(x)) for path, x in pairs if is_array(thawed(x))]
    if len(dict(arrays)) < len(arrays):
        names = [name for name, _ in arrays]
        twice = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"Two parameters have the path {twice!r}. Rename a key of one of them.")
    return dict(arrays)


def total_bytes(arrays: Mapping[str, Any]) -> int:
    return sum(x.nbytes for x in arrays.values())


def with_weights(params: Any, weights: Mapping[str, Any]) -> Any:
    """`params` with the leaves at some paths replaced."""
    swap = lambda path, x: weights.get(path_name(path), x) if is_array(thawed(x)) else x
    return jax.tree.map_with_path(swap, params, is_leaf=is_parameter)


class Trace:
    """The jaxpr of `fn(params, *args, **kwargs)`, whose first inputs are `self.params`.

    The arguments are inputs too, which leaves only closed-over arrays as constants.
    """

    def __init__(
        self, fn: Callable[..., Any], params: Any, args: Any, kwargs: Mapping[str, Any]
    ) -> None:
        if not callable(fn):
            raise TypeError(
                f"The first argument must be the model's function, not a {type(fn).__name__}. "
                "It is called as fn(params, *args)."
            )
        self.params = named_arrays(params)
        leaves, tree = jax.tree.flatten((params, args, dict(kwargs)), is_leaf=is_parameter)
        leaves = list(map(thawed, leaves))
        inputs = {i: leaf for i, leaf in enumerate(leaves) if is_array(leaf)}
        self._arguments = list(inputs.values())[len(self.params) :]

        def call(*arrays: Any) -> Any:
            params, args, kwargs = substituted(tree, leaves, dict(zip(inputs, arrays, strict=True)))
            note = (
                f"The model's function was given its parameters and {len(args)} more positional "
                "arguments. Pass one for each of its inputs, and jaxquant's options by name, as in "
                "recipe='w4'."
            )
            return call_with_note(fn, (params, *args), kwargs, note)

        abstract = lambda x: float_type(x) if is_qarray(x) else x
        self.jaxpr, self._rebuild_output = trace(call, list(map(abstract, inputs.values())))

    @functools.cached_property
    def survey(self) -> Survey:
        return survey(self.jaxpr, len(self.params))

    def flops(self) -> int:
        """Roughly, the arithmetic in one run's dots and convolutions."""
        return _flops(self.jaxpr)

    def run(self, interpreter: Interpreter, weights: Mapping[str, QArray]) -> Any:
        """The function's result, with `weights` in place of those parameters."""
        pairs = [*{**self.params, **weights}.items(), *(("argument", x) for x in self._arguments)]
        values = [Named(x, name) if is_qarray(x) else x for name, x in pairs]
        return self._rebuild_output(map(unnamed, interpreter.run(self.jaxpr, values)))


def refusal(
    fn: Callable[..., Any], args: Any, kwargs: Mapping[str, Any], *, follow_wrapped: bool
) -> TypeError | None:
    """Why the signature of `fn` cannot take these arguments, if it cannot.

    A wrapper may supply arguments, so what it wraps can explain a failed call but not predict one.
    """
    try:
        signature = inspect.signature(fn, follow_wrapped=follow_wrapped)
    except (TypeError, ValueError):  # It has none.
        return None
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        return error
    return None


def call_with_note(fn: Callable[..., Any], args: Any, kwargs: Mapping[str, Any], note: str) -> Any:
    """Calls `fn`, and adds `note` to the error if its signature refuses these arguments."""
    try:
        return fn(*args, **kwargs)
    except TypeError as error:
        if refusal(fn, args, kwargs, follow_wrapped=True):
            error.add_note(note)
        raise


def _flops(jaxpr: Any) -> int:
    total = 0
    for eqn in compat.opened(jaxpr)[0].eqns:
        name, params = eqn.primitive.name, eqn.params
        if name in ("dot_general", "conv_general_dilated"):
            numbers, shape = params["dimension_numbers"], eqn.invars[1].aval.shape
            summed = numbers[0][1] if name == "dot_general" else numbers.rhs_spec[1:]
            total += 2 * eqn.outvars[0].aval.size * math.prod(shape[axis] for axis in summed)
        total += params.get("length", 1) * sum(map(_flops, core.jaxprs_in_params(params)))
    return total
