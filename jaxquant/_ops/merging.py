"""`code_dot`'s operands with three axes each, as one CPU multiplies them.

Only a lowering may merge axes. XLA gathers an array that is sharded along any but the first of
those merged, and tracing cannot tell which arrays will be sharded.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._array import blocks, packing
from jaxquant._array.blocks import Shape, replaced
from jaxquant._array.packing import Packed
from jaxquant._array.symbolic import are_known
from jaxquant._ops import native
from jaxquant._ops.portable import Layout

Weight = Sequence[jax.Array]


def merged(
    x: jax.Array, weight: Weight, stacks: Weight, layout: Layout
) -> tuple[jax.Array, Weight, Layout]:
    """The same product. An array that needs no copy is taken from `stacks`, with all its layers."""
    x, (values, *scales), layout = _with_groups_last(x, weight, layout)
    shape = layout.shape(values)
    values, packed = _codes(values, layout)
    params, size = _scales(scales, shape, layout) if scales else ([], None)
    arrays = []
    for new, old, stack in zip((values, *params), weight, stacks, strict=True):
        sizes = [math.prod(new.shape[axis] for axis in axes) for axes in layout.stored]
        array = stack if new is old else new
        arrays.append(array.reshape(*array.shape[: array.ndim - layout.ndim], *sizes))
    rows = layout.rows(x)
    outer, first = rows.start, rows.stop
    if math.prod(x.shape[:outer]) != 1:
        x = layout.for_each(x, weight[0])
    x = x.reshape([math.prod(s) for s in (x.shape[:outer], x.shape[outer:first], x.shape[first:])])
    return x, arrays, Layout(layout.format, layout.transposed, packed, size)


def _codes(values: jax.Array, layout: Layout) -> tuple[jax.Array, Packed | None]:
    """They stay packed if that axis ends up whole and innermost."""
    if (packed := layout.packed) is None:
        return values, None
    shape = layout.shape(values)
    full = values.shape[packed.axis] * packing.per_byte(layout.format) == packed.length
    for index, axes in enumerate(layout.stored[1:], 1):
        length = math.prod(shape[axis] for axis in axes)
        if packed.axis in axes[-1:] and (full or length == packed.length):
            return values, Packed(index, length)
    return packing.unpack(values, packed, layout.format), None


def _scales(scales: Weight, shape: Shape, layout: Layout) -> tuple[Weight, int | None]:
    """The scale and any zero point in a form that survives the merge, and their group size."""
    own, size = scales[0].shape, layout.group_size
    grouped, sides = blocks.grouped_axis(own, shape), (layout.summed, layout.columns)

    def spread(to: Shape) -> Weight:
        return scales if to == own else [jnp.broadcast_to(p, to) for p in scales]

    for axes in sides:
        if grouped is None and all(own[axis] == 1 for axis in axes):
            return spread(tuple(1 if a in axes else n for a, n in enumerate(shape))), None
    # Groups survive where they lie along a merged axis's last and divide it, or fill it alone.
    for *others, last in filter(None, sides):
        alone = all(shape[axis] == 1 for axis in others)
        if last == grouped and (alone or shape[last] % (size or 1) == 0):
            return spread(replaced(shape, last, own[last])), size
    # Shorter ones may, as where a group ends with each head of attention.
    for *_, last in filter(None, sides):
        if not are_known(length := shape[last]):
            continue
        run = math.gcd(size or 1, length) if last == grouped else length // own[last]
        run &= -run  # The kernel's groups are powers of two.
        if run == 1:
            continue
        if own == replaced(shape, last, length // run):
            return scales, run
        each = [blocks.filled(p, shape, size) for p in scales]
        return [lax.slice_in_dim(p, 0, length, run, last) for p in each], run
    return [blocks.filled(p, shape, size) for p in scales], None


def _with_groups_last(
    x: jax.Array, weight: Weight, layout: Layout
) -> tuple[jax.Array, Weight, Layout]:
    """If groups lie along an earlier summed axis, as across attention's heads, moves it last.

    Merging would interleave them, which the kernel cannot read. The axis is padded to whole groups.
    """
    (values, *scales), format, shape = weight, layout.format, layout.shape(weight[0])
    shared = [axis for axis in layout.summed if scales and scales[0].shape[axis] != shape[axis]]
    if len(shared) != 1 or not are_known(*shape):
        return x, weight, layout
    (axis,), last, own = shared, layout.summed[-1], scales[0].shape
    size = (own[axis] > 1 and layout.group_size) or max(8, 1 << (shape[axis] - 1).bit_length())
    along = layout.packed is not None and layout.packed.axis == axis
    readable = along if format.bits == 4 else format.bits == 8 and format.is_integer
    others_whole = blocks.grouped_axis(own, shape) in (None, axis)
    if axis == last or not (readable and others_whole and native.is_group(size)):
        return x, weight, layout
    padded = own[axis] * size

    def moved(array: jax.Array, offset: int, length: int) -> jax.Array:
        array = jnp.moveaxis(array, axis + offset, last + offset)
        padding = (0, length - array.shape[last + offset])
        return jnp.pad(array, replaced([(0, 0)] * array.ndim, last + offset, padding))

    arrays = [moved(values, 0, padded // packing.per_byte(format))]
    arrays += [jnp.moveaxis(p, axis, last) for p in scales]
    layout = layout._replace(packed=layout.packed and Packed(last, padded), group_size=size)
    return moved(x, x.ndim - 1 - last, padded), arrays, layout
