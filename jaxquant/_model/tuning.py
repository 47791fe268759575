"""Lowers the error of a model's weights with calibration data."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._array import blocks, codes, meshes
from jaxquant._array.extras import CHANNEL
from jaxquant._array.qarray import QArray, assemble, rebuild
from jaxquant._array.quantize import quantize
from jaxquant._array.scheme import Scheme, format_of
from jaxquant._lift.values import quoted
from jaxquant._model import channel_scales, gptq
from jaxquant._model.caller import warn
from jaxquant._model.input_statistics import Part, Statistics, gather, into_passes
from jaxquant._model.matrices import Matrices
from jaxquant._model.output_error import Judge
from jaxquant._model.plan import Choice, tied_names
from jaxquant._model.progress import with_progress
from jaxquant._model.reporting import listed
from jaxquant._model.running import Batch, Model
from jaxquant._model.tracing import named_arrays
from jaxquant._ops.placement import placed_like

MEMORY_BUDGET = 1 << 30
# With more weights than this that serve two uses, they are judged together and not one by one.
_JUDGED_SINGLY = 3


class _Layer(NamedTuple):
    codes: jax.Array
    scale: jax.Array
    zero_point: jax.Array | None
    channel: jax.Array | None


def tune(
    model: Model,
    choices: Mapping[str, Choice],
    rounded: Mapping[str, QArray],
    batches: Sequence[Batch],
    budget: int,
) -> dict[str, QArray]:
    """`rounded`, with each weight whose choice has a method improved by it."""
    params = named_arrays(model.params)
    tied = tied_names({name: rounded[name] for name, c in choices.items() if c.method != "rtn"})
    parts = [_part(names, params[names[0]], choices[names[0]], budget) for names in tied]
    stand_ins: dict[str, QArray] = {}
    for part in parts:
        stand_ins |= dict.fromkeys(
            part.names, _stand_in(params[part.names[0]], rounded[part.names[0]])
        )

    weights, unseen = dict(rounded), []
    solved: dict[str, list[_Layer]] = {part.names[0]: [] for part in parts}
    passes = into_passes(parts, budget)
    for number, own in enumerate(passes, 1):
        which = f" (pass {number} of {len(passes)})" * (len(passes) > 1)
        tallies = gather(model, stand_ins, own, batches, f"Measuring inputs{which}")
        work = [(p, t, layer) for p, t in zip(own, tallies, strict=True) for layer in p.layers]
        for part, tally, layer in with_progress(work, f"Rounding{which}", "layers"):
            name, matrices = part.names[0], part.matrices
            statistics = jax.tree.map(lambda x, at=layer - part.layers.start: x[at], tally)
            if not statistics.energy.any():
                unseen.append(quoted(name) + f" (layer {layer})" * (matrices.layers > 1))
            w = meshes.replicated(matrices.layer(params[name], layer))
            fixed = meshes.replicated(_fixed(rounded[name], matrices, layer))
            solved[name].append(jax.block_until_ready(_solve(w, statistics, fixed, choices[name])))
            if len(solved[name]) == matrices.layers:
                q = _assembled(solved.pop(name), rounded[name], matrices)
                weights |= dict.fromkeys(part.names, placed_like(q, params[name]))
        del tallies, work, tally, statistics  # Before the next pass allocates its own.
    if unseen:
        warn(
            f"These weights are only rounded, because data gave them no input: {listed(unseen)}. "
            "Add data that reaches them, or give their rule method='rtn'. No layer is tuned inside "
            "shard_map: quantize the same model without it, and run the result with it."
        )
    optional = [part.names for part in parts if choices[part.names[0]].method == "auto"]
    return _judged(model, choices, rounded, weights, optional, batches) if optional else weights


def _part(names: tuple[str, ...], x: Any, choice: Choice, budget: int) -> Part:
    matrices = Matrices(x.shape, choice.roles)
    part = Part(names, matrices, range(matrices.layers), choice.method in ("auto", "gptq"))
    if part.layer_bytes <= budget:
        return part
    problem = (
        f"The statistics of one layer of {quoted(names[0])} take {part.layer_bytes:,} bytes, but "
        f"memory_budget is {budget:,}."
    )
    lesser = part._replace(with_gram=False)
    if choice.method != "auto" or lesser.layer_bytes > budget:
        raise ValueError(f"{problem} Raise it, or give that weight's rule method='rtn'.")
    warn(f"{problem} It goes without GPTQ unless you raise that.")
    return lesser


def _stand_in(x: Any, q: QArray) -> QArray:
    """The interpreter follows only QArrays, so inputs are measured on int8 weights."""
    if q.scheme.dtype != "int8":
        contracted = tuple(Matrices(q.shape, q._meta.roles).axes("c"))
        q = quantize(x, Scheme(reduce_axis=contracted))
    return rebuild(q, activation=None, static=False)


def _shares_scales(q: QArray, matrices: Matrices) -> bool:
    return any(q.scale.shape[axis] != q.shape[axis] for axis in matrices.axes("s"))


def _fixed(q: QArray, matrices: Matrices, layer: int) -> Any:
    """A layer's scale and zero point, if other layers share them and so they cannot change."""
    if not _shares_scales(q, matrices):
        return None
    own = lambda param: matrices.layer(blocks.expand(param, q.shape, q.scheme.group_size), layer)
    return jax.tree.map(own, (q.scale.astype(jnp.float32), q.zero_point))


@functools.partial(jax.jit, static_argnums=3)
def _solve(w: jax.Array, statistics: Statistics, fixed: Any, choice: Choice) -> _Layer:
    w, scheme, matrices = w.astype(jnp.float32), choice.weight, Matrices(w.shape, choice.roles)
    feedback = None if statistics.gram is None else gptq.feedback(statistics.gram, statistics.rows)
    channel, scaled = None, w
    if choice.method != "gptq" and choice.channels and fixed is None:
        importance = statistics.energy if feedback is None else feedback.importance
        channel = channel_scales.choose(w, choice, statistics, importance)
        channel = jnp.where(statistics.energy.any(), channel, 1)
        scaled = w / channel
    scale, zero_point = fixed or codes.calibrate(scaled, scheme)
    if feedback is None:
        return _Layer(
            codes.encode(scaled, scale, zero_point, None, scheme), scale, zero_point, channel
        )
    spread = lambda param: blocks.expand(param.astype(jnp.float32), w.shape, scheme.group_size)
    step = matrices.as_matrix(spread(scale) if channel is None else spread(scale) * channel)
    zero = None if zero_point is None else matrices.as_matrix(spread(zero_point))
    levels = gptq.solve(matrices.as_matrix(w), step, zero, feedback, scheme)
    return _Layer(
        matrices.from_matrix(format_of(scheme).encode(levels)), scale, zero_point, channel
    )


def _assembled(layers: list[_Layer], rounded: QArray, matrices: Matrices) -> QArray:
    whole = jax.tree.map(lambda *parts: matrices.from_layers(jnp.stack(parts)), *layers)
    parameters = whole.scale, whole.zero_point
    if _shares_scales(rounded, matrices):
        parameters = rounded.scale.astype(jnp.float32), rounded.zero_point
    q = assemble(whole.codes, *parameters, rounded._meta)
    if whole.channel is None or (np.asarray(whole.channel) == 1).all():
        return q
    return rebuild(q, extras={CHANNEL: whole.channel[..., None]})


def _judged(
    model: Model,
    choices: Mapping[str, Choice],
    rounded: Mapping[str, QArray],
    tuned: dict[str, QArray],
    optional: list[tuple[str, ...]],
    batches: Sequence[Batch],
) -> dict[str, QArray]:
    """Takes back what lowered a layer's error but raises the model's.

    Tuning serves one use of a weight, so one that has two is tried by itself.
    """
    judge = Judge(model, batches, None)
    if not judge.has_floats:
        return tuned
    trials = [names for names in optional if choices[names[0]].two_uses]
    trials = trials if len(trials) <= _JUDGED_SINGLY else [sum(trials, ())]
    best, least = tuned, judge.on_sample(tuned).error
    for names in with_progress(dict.fromkeys([*trials, sum(optional, ())]), "Checking", "trials"):
        trial = best | {name: rounded[name] for name in names}
        if (error := judge.on_sample(trial).error) < least:
            best, least = trial, error
    return best
