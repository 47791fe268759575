"""Sums over several axes whose scales are shared along the first, as across attention's heads.

Merging those axes interleaves the groups, which the kernel cannot read. Putting the first axis last
would mend that, but would also gather a weight that is sharded along it. So `code_dot` takes such a
weight as it lies, and each lowering rearranges it in its own way.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._array import blocks, packing
from jaxquant._array.packing import Packed
from jaxquant._array.qarray import QArray, group_size, packed_axis
from jaxquant._array.scheme import format_of
from jaxquant._array.symbolic import are_known
from jaxquant._ops.matrix import Plan, merged
from jaxquant._ops.portable import Layout, Weave

Weight = Sequence[jax.Array]


def as_woven(w: QArray, plan: Plan) -> tuple[Weight, Layout] | None:
    """The codes, scale and any zero point with three axes, if `w` is such a weight."""
    long, packed = [axis for axis in plan.summed if w.shape[axis] != 1], packed_axis(w)
    if len(long) < 2 or not are_known(*w.shape) or not w.size:
        return None
    first, *rest = long
    shared = [axis for axis in long if w.scale.shape[axis] != w.shape[axis]]
    if shared != [first] or blocks.grouped_axis(w.scale.shape, w.shape) not in (None, first):
        return None
    format = format_of(w._meta.scheme)
    if format.bits < 8 and (packed is None or packed.axis != first):
        return None
    weave = Weave(1 + plan.transposed, math.prod(w.shape[axis] for axis in rest))
    packed = packed and Packed(weave.axis, packed.length * weave.runs)
    shape = blocks.replaced(w.shape, first, w.scale.shape[first])
    scales = [jnp.broadcast_to(p, shape) for p in (w.scale, w.zero_point) if p is not None]
    size = group_size(w) if w.scale.shape[first] > 1 else None
    layout = Layout(format, plan.transposed, packed, size, weave)
    return [merged(array, plan.stored) for array in (w.values, *scales)], layout


def _split(array: jax.Array, weave: Weave) -> jax.Array:
    before, (size, *after) = array.shape[: weave.axis], array.shape[weave.axis :]
    return array.reshape(*before, size // weave.runs, weave.runs, *after)


def with_scale_each(weight: Weight, layout: Layout) -> tuple[Weight, Layout]:
    """Unpacked codes in the same order, with a scale for each."""
    if (weave := layout.weave) is None:
        return weight, layout
    values, *scales = (_split(array, weave) for array in weight)
    packed = layout.packed and Packed(weave.axis, layout.packed.length // weave.runs)
    values = packing.unpack(values, packed, layout.format)
    each = lambda p: jnp.broadcast_to(
        blocks.expand(p, values.shape, layout.group_size), values.shape
    )
    arrays = [lax.collapse(a, weave.axis, weave.axis + 2) for a in (values, *map(each, scales))]
    return arrays, Layout(layout.format, layout.transposed)


def run_by_run(x: jax.Array, weight: Weight, layout: Layout) -> tuple[jax.Array, Weight, Layout]:
    """The same product on a copy of the codes, with each run in one piece of whole groups."""
    weave = layout.weave
    assert weave is not None
    length = x.shape[2] // weave.runs
    size = layout.group_size or max(8, 1 << (length - 1).bit_length())
    padded = -(-length // size) * size

    def in_order(array: jax.Array, axis: int, count: int) -> jax.Array:
        array = _split(array, weave._replace(axis=axis)).swapaxes(axis, axis + 1)
        padding = blocks.replaced([(0, 0)] * 4, axis + 1, (0, count - array.shape[axis + 1]))
        return lax.collapse(jnp.pad(array, padding), axis, axis + 2)

    values, *scales = weight
    values = in_order(values, weave.axis, padded // packing.per_byte(layout.format))
    scales = [in_order(p, weave.axis, padded // size) for p in scales]
    packed = layout.packed and Packed(weave.axis, padded * weave.runs)
    plain = Layout(layout.format, layout.transposed, packed, size)
    return in_order(x, 2, padded), [values, *scales], plain
