"""Gathers what GPTQ and channel scaling need to know of each layer's input.

A weight is marked with the number of each of its input channels. The mark follows it through every
layout operation, so at the product it tells which input meets which stored row.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._array.extras import MARK
from jaxquant._array.qarray import QArray, rebuild
from jaxquant._lift.interpreter import Interpreter
from jaxquant._lift.observer import Observer
from jaxquant._model.matrices import Matrices
from jaxquant._model.progress import with_progress
from jaxquant._model.running import Batch, Model, Run, check_finite

_SAMPLE_ROWS = 128


class Statistics(NamedTuple):
    """Of the rows that a layer's k channels took. In a tally, each has an axis of layers first."""

    rows: jax.Array
    energy: jax.Array  # (k,): sums of squares
    peak: jax.Array  # (k,): largest magnitudes
    sample: jax.Array  # (some, k)
    gram: jax.Array | None  # (k, k): sums of products, which is the Hessian of the squared error


class Part(NamedTuple):
    """Some of the layers of one weight."""

    names: tuple[str, ...]  # Several, if it is tied.
    matrices: Matrices
    layers: range
    with_gram: bool

    @property
    def layer_bytes(self) -> int:
        k = self.matrices.inputs
        return 4 * (1 + k * (2 + _SAMPLE_ROWS + k * self.with_gram))


def into_passes(parts: Sequence[Part], budget: int) -> list[list[Part]]:
    """Cuts `parts` into lists whose statistics fit in the budget. Each single layer must fit."""
    passes: list[list[Part]] = []
    room = 0
    for part in parts:
        layers = part.layers
        while layers:
            if room < part.layer_bytes:
                passes, room = [*passes, []], budget
            taken = layers[: room // part.layer_bytes]
            passes[-1].append(part._replace(layers=taken))
            layers, room = layers[len(taken) :], room - len(taken) * part.layer_bytes
    return passes


def gather(
    model: Model,
    weights: Mapping[str, QArray],
    parts: Sequence[Part],
    batches: Sequence[Batch],
    title: str,
) -> list[Statistics]:
    """One pass over the data, with `weights` standing in for the float ones."""
    marked, tally = dict(weights), {}
    for part in parts:
        key, count, k = MARK + part.names[0], len(part.layers), part.matrices.inputs
        marked |= {n: rebuild(weights[n], extras={key: _mark(part)}) for n in part.names}
        zeros = lambda *shape, count=count: jnp.zeros((count, *shape), jnp.float32)
        gram = zeros(k, k) if part.with_gram else None
        tally[key] = Statistics(zeros(), zeros(k), zeros(k), zeros(_SAMPLE_ROWS, k), gram)

    def measure(run: Run, weights: Any, tally: Any) -> Any:
        observer = Observer(lambda: tally, _fold)
        run(Interpreter(observer=observer), weights)
        return observer.tally, {k: ~jnp.isfinite(s.peak).all() for k, s in observer.tally.items()}

    step = model.compiled(measure)
    for index, batch in enumerate(with_progress(batches, title, "batches")):
        tally, nonfinite = step(batch, marked, tally)
        check_finite({key.removeprefix(MARK): x for key, x in nonfinite.items()}, index)
    return [tally[MARK + part.names[0]] for part in parts]


def _mark(part: Part) -> jax.Array:
    """1 + layer * k + channel, counting from the part's first layer; 0 in any other layer."""
    matrices, (first, stop) = part.matrices, (part.layers.start, part.layers.stop)
    ids = np.zeros((matrices.layers, matrices.inputs), np.int32)
    ids[first:stop] = 1 + np.arange(ids[first:stop].size).reshape(-1, matrices.inputs)
    return matrices.from_layers(ids.reshape(-1, *matrices.shape_of("c")))[..., None]


def _fold(tally: Any, weight: QArray, x: jax.Array, eqn: Any, side: int) -> Any:
    tally = dict(tally)
    for key in sorted(weight._extras.keys() & tally.keys()):
        find = _dot_rows if eqn.primitive.name == "dot_general" else _convolution_rows
        found = find(x.astype(jnp.float32), weight._extras[key][..., 0], weight.shape, eqn, side)
        if found is None or found[0].size == 0:
            continue
        if len(found[0]) == 1:
            tally[key] = _added(tally[key], found[0][0], found[1][0])
        else:
            tally[key] = lax.scan(lambda s, pair: (_added(s, *pair), None), tally[key], found)[0]
    return tally


def _along(ids: jax.Array, shape: Any, summed: Sequence[int], kept: Sequence[int]) -> Any:
    """The marks as (kept, summed), or None if this product does not sum over the channels."""
    if any(ids.shape[axis] != shape[axis] for axis in summed):
        return None
    rest = [axis for axis in range(ids.ndim) if axis not in (*summed, *kept)]
    sizes = [math.prod(ids.shape[axis] for axis in axes) for axes in (kept, summed, rest)]
    ids = ids.transpose([*kept, *summed, *rest]).reshape(sizes)
    largest = ids.max(2, initial=0)
    return jnp.where(((ids == 0) | (ids == largest[..., None])).all(2), largest, 0)


def _dot_rows(x: jax.Array, ids: jax.Array, shape: Any, eqn: Any, side: int) -> Any:
    """The inputs as (groups, rows, channels), and their marks as (groups, channels)."""
    summed, batch = eqn.params["dimension_numbers"]
    pairs = [(w, x) for w, x in zip(batch[side], batch[1 - side], strict=True) if ids.shape[w] > 1]
    ids = _along(ids, shape, summed[side], [pair[0] for pair in pairs])
    if ids is None or ids.size == 0:
        return None
    first, last = [pair[1] for pair in pairs], summed[1 - side]
    x = x.transpose([*first, *(a for a in range(x.ndim) if a not in (*first, *last)), *last])
    return x.reshape(ids.shape[0], -1, ids.shape[1]), ids


def _convolution_rows(x: jax.Array, ids: jax.Array, shape: Any, eqn: Any, side: int) -> Any:
    """As `_dot_rows`, with a row for each patch. Feature groups are pooled."""
    params = eqn.params
    lhs_spec, rhs_spec, _ = params["dimension_numbers"]
    if side == 0 or (ids := _along(ids, shape, (*rhs_spec[2:], rhs_spec[1]), ())) is None:
        return None
    x = x.transpose(lhs_spec[0], *lhs_spec[2:], lhs_spec[1])
    edges = [
        (*pad, n - 1) for pad, n in zip(params["padding"], params["lhs_dilation"], strict=True)
    ]
    x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
    window, dilation = np.array([shape[axis] for axis in rhs_spec[2:]]), params["rhs_dilation"]
    reach = np.array(x.shape[1:-1]) - (window - 1) * dilation
    if (reach <= 0).any():
        return None
    patches = []
    for offset in np.ndindex(*window):
        starts = np.multiply(offset, dilation)
        patch = x[:, *map(slice, starts, starts + reach, params["window_strides"])]
        patches.append(patch.reshape(-1, shape[rhs_spec[1]]))
    return jnp.concatenate(patches, 1)[None], ids


def _added(total: Statistics, x: jax.Array, ids: jax.Array) -> Statistics:
    k, rows = total.energy.shape[1], len(x)
    layer = jnp.maximum(ids.max() - 1, 0) // k
    ours = (ids > 0) & ((ids - 1) // k == layer)
    columns = jnp.arange(len(ids), dtype=jnp.int32)
    source = (
        jnp.full(k, -1, jnp.int32).at[jnp.where(ours, (ids - 1) % k, k)].set(columns, mode="drop")
    )
    x = jnp.where(source[None] >= 0, x[:, source], 0)
    count = jnp.where(ours.any(), np.float32(rows), 0)

    # Each place in the sample goes to a new row as often as new rows make up the whole.
    seen = total.rows[layer]
    # Multiples of irrational numbers spread evenly, and compile far faster than a PRNG.
    turn = np.arange(_SAMPLE_ROWS, dtype=np.float32) + seen % 8191
    chance, position = turn * 0.618034 % 1, turn * 0.754878 % 1
    drawn = x[(position * rows).astype(jnp.int32)]
    sample = jnp.where((chance * (seen + count) < count)[:, None], drawn, total.sample[layer])
    gram = total.gram
    if gram is not None:
        products = lax.dot_general(x, x, (((0,), (0,)), ((), ())), lax.Precision.HIGHEST)
        gram = lax.dynamic_update_index_in_dim(gram, gram[layer] + products, layer, 0)
    return Statistics(
        total.rows.at[layer].add(count),
        total.energy.at[layer].add((x * x).sum(0)),
        total.peak.at[layer].max(jnp.where(jnp.isnan(x), jnp.inf, jnp.abs(x)).max(0)),
        total.sample.at[layer].set(sample),
        gram,
    )
