"""Quantization-aware training: float master weights, quantized on every call."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._array import blocks, codes
from jaxquant._array.meshes import summed
from jaxquant._array.qarray import group_size, is_qarray
from jaxquant._model.matrices import Matrices
from jaxquant._model.observing import Tally, observe
from jaxquant._model.plan import Choice, plan
from jaxquant._model.recipe import Recipe, Rule, as_recipe, without_data
from jaxquant._model.running import Run
from jaxquant._model.tracing import Trace
from jaxquant._model.weights import State, choices_under, learned_for, quantize_weight

# A new batch's share of a range's moving average, once enough batches have been seen.
_RATE = 0.05


def qat(
    fn: Callable[..., Any], recipe: Recipe | Rule | str = "w8a8", *, learn_scales: bool = False
) -> "QatFunction":
    """Returns `fn(params, *args)` computed as it will be once quantized, on float parameters.

    Each call quantizes the weights as `quantize_params` would, and gradients pass straight through
    to them. Static ranges and learned scales need a state: see `init` and `apply` of the result.

    Args:
        fn: Any JAX function that takes its parameters first.
        recipe: As in `quantize_params`.
        learn_scales: Makes the weights' scales trainable (LSQ), as `state["scales"]`.

    Examples:
        >>> qfn = jq.qat(lambda w, x: (x @ w).sum(), "w8")
        >>> jax.grad(qfn)(jnp.ones((2, 1)), jnp.array([3.0, 4.0])).tolist()
        [[3.0], [4.0]]
    """
    if not callable(fn):
        raise TypeError(f"qat takes the model's function, not a {type(fn).__name__}.")
    return QatFunction(fn, without_data(as_recipe(recipe), "QAT"), learn_scales)


@dataclasses.dataclass(frozen=True, eq=False)
class QatFunction:
    fn: Callable[..., Any]
    recipe: Recipe
    learn_scales: bool

    def __call__(self, params: Any, /, *args: Any, **kwargs: Any) -> Any:
        trace = Trace(self.fn, params, args, kwargs)
        choices = plan(trace, self.recipe, measured=False)
        if self.learn_scales or any(choice.static for choice in choices.values()):
            raise ValueError(
                "Static ranges and learned scales need a state. Use state = qfn.init(params, "
                "*args), and then out, state = qfn.apply(state, params, *args)."
            )
        return fake_quantized(trace.run, trace.params, choices, {}, None)[0]

    def init(self, params: Any, /, *args: Any, **kwargs: Any) -> State:
        """The first state, with ranges measured on `args`, which should be real data."""
        trace = Trace(self.fn, params, args, kwargs)
        choices = plan(trace, self.recipe, measured=True)
        return initial_state(trace.run, trace.params, choices, self.learn_scales)

    def apply(
        self, state: State, params: Any, /, *args: Any, key: jax.Array | None = None, **kwargs: Any
    ) -> tuple[Any, State]:
        """The output under `state`, and the state with this batch averaged into its ranges.

        To evaluate, discard the new state. A `key` rounds the weights stochastically.
        """
        trace = Trace(self.fn, params, args, kwargs)
        choices = choices_under(state, trace.params, plan(trace, self.recipe, measured=True))
        return fake_quantized(trace.run, trace.params, choices, state, key)


def initial_state(
    run: Run, params: Mapping[str, Any], choices: Mapping[str, Choice], learn_scales: bool
) -> State:
    weights = {name: quantize_weight(name, params[name], c, {}) for name, c in choices.items()}
    state: State = {"ranges": {}, "batches": {}, "scales": {}, "zero_points": {}}
    if any(choice.static for choice in choices.values()):
        for name, tally in observe(run, weights, choices)[1].items():
            nothing = jnp.zeros_like(tally.low)
            start = jnp.stack([nothing, nothing], -1), nothing
            state["ranges"][name], state["batches"][name] = _averaged(*start, tally)
    for name, q in weights.items() if learn_scales else ():
        # Weights that start at zero have no range to go by. Give them a usual initializer's.
        empty = blocks.sum_blocks(jnp.abs(summed(params[name])), q.scale.shape, group_size(q)) == 0
        inputs = Matrices(q.shape, choices[name].roles).inputs
        reach = jnp.full_like(q.scale, 3 / math.sqrt(inputs), jnp.float32)
        usual = codes.range_parameters(-reach, reach, q.scheme)
        scale, zero_point = jax.tree.map(
            lambda a, b, empty=empty: jnp.where(empty, a, b),
            usual,
            (q.scale.astype(jnp.float32), q.zero_point),
        )
        state["scales"][name] = scale
        state.setdefault(learned_for(choices[name]), {})[name] = jnp.zeros((), jnp.float32)
        if zero_point is not None:  # As floats, so that the whole state can be differentiated.
            state["zero_points"][name] = zero_point.astype(jnp.float32)
    return {part: arrays for part, arrays in state.items() if arrays}


def fake_quantized(
    run: Run,
    params: Mapping[str, Any],
    choices: Mapping[str, Choice],
    state: Mapping[str, Any],
    key: jax.Array | None,
) -> tuple[Any, State]:
    """Runs a model on freshly quantized weights, and updates its ranges."""
    weights = {}
    for index, (name, choice) in enumerate(choices.items()):
        own = None if key is None else jax.random.fold_in(key, index)
        weights[name] = quantize_weight(
            name, params[name], choice, state, key=own, requires_grad=True
        )
    out, tallies = observe(run, weights, choices)
    new = {part: dict(arrays) for part, arrays in state.items()}
    for name, tally in tallies.items():
        old = lax.stop_gradient((state["ranges"][name], state["batches"][name]))
        new["ranges"][name], new["batches"][name] = _averaged(*old, tally)
    # A function that returns its parameters gets floats, as it would without QAT.
    is_ours = lambda x: is_qarray(x) and x._meta.is_weight and x.requires_grad
    if any(map(is_ours, jax.tree.leaves(out, is_leaf=is_qarray))):
        out = jax.tree.map(lambda x: x.dequantize() if is_ours(x) else x, out, is_leaf=is_qarray)
    return out, new


def _averaged(ends: jax.Array, batches: jax.Array, tally: Tally) -> tuple[jax.Array, jax.Array]:
    """A plain mean at first, which soon forgets the starting range, and then a moving one."""
    counts = (tally.low < tally.high) & ~tally.nonfinite
    batches = jnp.where(counts, batches + 1, batches)
    rate = jnp.maximum(1 / batches, _RATE)[..., None]
    seen = jnp.stack([tally.low, tally.high], -1)
    return jnp.where(counts[..., None], ends + rate * (seen - ends), ends), batches
