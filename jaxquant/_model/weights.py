"""Turns a float parameter into a weight. Training and conversion both go through here."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._array import scales, taps
from jaxquant._array.extras import RANGE
from jaxquant._array.meshes import summed
from jaxquant._array.qarray import QArray, rebuild
from jaxquant._array.quantize import quantize
from jaxquant._array.scheme import code_range, format_of, reduced_axes
from jaxquant._array.scheme_json import as_text
from jaxquant._lift.values import quoted
from jaxquant._model.caller import warn
from jaxquant._model.plan import Choice, optional_names
from jaxquant._model.reporting import idle_weights, listed
from jaxquant._ops.placement import placed_like

# What QAT keeps, each by the weight's path. "scales" has the learned scales, and "zero_points"
# their fixed zero points; "ranges" has the static ranges, and "batches" how many each has seen.
# One more part for each format, named by `learned_for`, only records what scales were learned for.
State = dict[str, dict[str, jax.Array]]
_PARTS, _LEARNED = {"scales", "zero_points", "ranges", "batches"}, "scales learned for "
_LARGE = 1 << 22


def learned_for(choice: Choice) -> str:
    """A key, so that a checkpoint cannot be restored into a run with another format."""
    return _LEARNED + as_text(choice.weight, without=("reduce_axis", "calibration", "scale_dtype"))


def quantize_weight(
    name: str,
    x: Any,
    choice: Choice,
    state: Mapping[str, Any],
    *,
    key: jax.Array | None = None,
    requires_grad: bool = False,
) -> QArray:
    scale, zero_point = (state.get(part, {}).get(name) for part in ("scales", "zero_points"))
    if scale is not None:
        # An optimizer can step a small scale past zero.
        scale = jnp.clip(jnp.abs(scale), *scales.limits(choice.weight.scale_dtype))
        # LSQ's gradient scale, which balances a scale's updates against those of its weights.
        factor = 1 / math.sqrt(x.size / scale.size * code_range(choice.weight)[1])
        scale = taps.substitute_value(scale * factor, scale)
    if zero_point is not None:
        zero_point = jnp.round(zero_point).astype(format_of(choice.weight).dtype)
    given = {"scale": scale, "zero_point": zero_point, "key": key}
    q = quantize(x, choice.weight, **given, requires_grad=requires_grad)
    if scale is not None:  # A given scale would hide a NaN.
        q = rebuild(
            q, scale=jnp.where(jnp.isnan(summed(x)).any(), np.array(np.nan, q.scale.dtype), q.scale)
        )
    usage = {"activation": choice.activation, "static": choice.static, "roles": choice.roles}
    return with_range(rebuild(q, is_weight=True, **usage), state.get("ranges", {}).get(name))


def with_range(q: QArray, ends: Any) -> QArray:
    if ends is None or not q._meta.static:
        return q
    return rebuild(q, extras={**q._extras, RANGE: jnp.asarray(ends, jnp.float32)})


def convert(
    params: Mapping[str, Any], choices: Mapping[str, Choice], state: Mapping[str, Any]
) -> dict[str, QArray]:
    """The frozen weights of a model. A tied one is stored once, and abstract ones stay abstract."""
    counts = {name: n for name, n in state.get("batches", {}).items() if name in choices}
    ran = {name: n > 0 for name, n in counts.items() if _is_known(n)}
    idle = idle_weights(ran, "on a non-zero input", optional_names(choices))
    choices = {name: choice for name, choice in choices.items() if name not in idle}
    weights: dict[str, QArray] = {}
    shared: dict[Any, QArray] = {}
    for name, choice in choices.items():
        x = params[name]
        if isinstance(x, jax.ShapeDtypeStruct):
            weights[name] = placed_like(_abstract_weight(name, x, choice), x)
            continue
        key = id(x), choice, name if name in state.get("scales", {}) else None
        if key not in shared:
            stack = key[2] is None and _is_large_stack(x, choice)
            q = _layer_by_layer(x, choice) if stack else quantize_weight(name, x, choice, state)
            shared[key] = placed_like(q, x)
        weights[name] = q = placed_like(
            with_range(shared[key], state.get("ranges", {}).get(name)), x
        )
        if _is_known(q.scale) and _has_nan(q.scale):
            raise ValueError(
                f"The parameter {quoted(name)} holds NaN, so it cannot be quantized. Check the "
                "checkpoint, or the training run that made it."
            )
    return weights


@jax.jit
def _has_nan(scale: jax.Array) -> jax.Array:
    return jnp.isnan(scales.widened(scale)).any()


def _is_large_stack(x: Any, choice: Choice) -> bool:
    if x.size < _LARGE or choice.roles[0] != "s" or not _is_known(x):
        return False
    whole = not isinstance(x, jax.Array) or x.sharding.shard_shape(x.shape) == x.shape
    return whole and 0 not in reduced_axes(choice.weight, x.shape)


@functools.partial(jax.jit, static_argnums=1)
def _layer_by_layer(x: jax.Array, choice: Choice) -> QArray:
    """Needs one layer's temporaries, and not the whole stack's."""
    q = jax.lax.map(lambda layer: quantize_weight("", layer[None], choice, {}), x)
    return jax.tree.map(lambda leaf: leaf[:, 0], q)


def _is_known(x: Any) -> bool:
    return not (taps.is_traced(x) or isinstance(x, jax.ShapeDtypeStruct))


def _abstract_weight(name: str, x: Any, choice: Choice) -> QArray:
    ends = lambda: jnp.zeros((*choice.range_shape(x.shape), 2))
    return jax.eval_shape(lambda x: with_range(quantize_weight(name, x, choice, {}), ends()), x)


def choices_under(
    state: Any, params: Mapping[str, Any], choices: Mapping[str, Choice]
) -> dict[str, Choice]:
    """Checks that a QAT state fits `choices`, and returns them less those that it left float."""
    if not isinstance(state, Mapping) or not all(
        part in _PARTS or str(part).startswith(_LEARNED) for part in state
    ):
        raise TypeError(f"state must come from jq.qat(...).init, but it is {state!r:.200}.")
    known = {name for part in state.values() for name in part}
    floats = [name for name, c in choices.items() if c.static and c.optional and name not in known]
    choices = {name: choice for name, choice in choices.items() if name not in floats}
    for name, choice in choices.items():
        for part in state.keys() - _PARTS - {learned_for(choice)}:
            if name in state[part]:
                raise ValueError(
                    f"The state has {part} at {quoted(name)}, but this recipe gives it "
                    f"{choice.weight}. Pass the recipe that was given to jq.qat."
                )
        expected = (*choice.range_shape(params[name].shape), 2)
        if choice.static and jnp.shape(state.get("ranges", {}).get(name, 0)) != expected:
            raise ValueError(
                f"The state has no activation range for {quoted(name)}. Make it with init, from "
                "the same model and recipe."
            )
    if floats:
        warn(
            f"These weights stay float, as the state has no range for them: "
            f"{listed(list(map(quoted, floats)))}. Make a new state with init, from the same model "
            "and recipe, or match them with Rule(pattern, None)."
        )
    return choices
