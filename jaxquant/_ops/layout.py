"""Operations that rearrange codes and move the scales with them.

None changes a code. One that the scales cannot follow returns NotImplemented.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._array import blocks, checks, packing, taps
from jaxquant._array.blocks import Shape, replaced
from jaxquant._array.extras import adapter_of, is_mark
from jaxquant._array.meta import Meta, Source, Stack
from jaxquant._array.packing import Packed, storage
from jaxquant._array.qarray import (
    QArray,
    arrays_of,
    codes_of,
    group_size,
    packed_axis,
    rebuild,
)
from jaxquant._array.scheme import Scheme, format_of
from jaxquant._array.symbolic import are_known, declines_if_unsure, surely

Move = Callable[[Any], Any]
# The same operation on packed bytes, or None if it would have to cut or regroup them.
MoveBytes = Callable[[jax.Array, Packed], tuple[jax.Array, Packed] | None]


def moves_extras(op: Callable[..., QArray]) -> Callable[..., QArray]:
    """Extends a layout operation to a QArray's extras, by running it with each as the scale."""

    @declines_if_unsure
    @functools.wraps(op)
    def run(q: QArray, *args: Any) -> QArray:
        out = op(q, *args)
        if out is NotImplemented or not q._extras:
            return out

        codes = q.values if q._meta.packing is None else jnp.zeros_like(q.values, shape=q.shape)

        def follow(extra: jax.Array) -> jax.Array | None:
            moved = op(QArray(codes, extra, None, Meta(Scheme(), q.dtype)), *args)
            if moved is NotImplemented:
                return None
            return blocks.expand(moved.scale, moved.shape, group_size(moved))

        extras = {name: jax.vmap(follow, -1, -1)(extra) for name, extra in q._extras.items()}
        lost = any(extra is None for extra in extras.values())
        return NotImplemented if lost else rebuild(out, extras=extras)

    return run


def each_leaf(q: QArray, fn: Move) -> QArray:
    """Applies an operation that keeps shapes to every array in `q`."""
    moved = rearrange(q, fn, fn, lambda values, packed: (fn(values), packed))
    return rebuild(moved, extras=jax.tree.map(fn, q._extras))


def rearrange(
    q: QArray,
    move: Move,
    follow: Move,
    move_bytes: MoveBytes = lambda values, packed: None,
    group: int | None = None,
) -> QArray:
    """Applies `move` to what has q's shape, and `follow` to the scale and zero point.

    `group` is the new group size, if it changes.
    """
    packed = packed_axis(q)
    values, packed = (packed and move_bytes(q.values, packed)) or (move(codes_of(q)), None)
    shape, tap = packing.unpacked_shape(values.shape, packed), q._tap
    if tap is not None:
        tap = taps.blank(shape, q.dtype) if taps.is_blank(tap) else move(tap)
    scale, zero_point = jax.tree.map(follow, (q.scale, q.zero_point))
    scheme = q._meta.scheme
    axis = blocks.grouped_axis(scale.shape, shape)
    if axis is not None:
        # A scheme with groups reduces no other axis.
        full = replaced(shape, axis, scale.shape[axis])
        scale, zero_point = jax.tree.map(lambda p: jnp.broadcast_to(p, full), (scale, zero_point))
        size = group or scheme.group_size
        scheme = dataclasses.replace(scheme, reduce_axis=axis - len(shape), group_size=size)
    scheme = blocks.describe(scheme, scale.shape, shape)
    stored = storage(values, scale, scheme, packed)
    return rebuild(
        q, **stored, scale=scale, zero_point=zero_point, tap=tap, scheme=scheme, roles=""
    )


def normalized(q: QArray) -> QArray:
    """`q` without the static data in which two like parts of one array can differ.

    A scheme may call one scale along an axis either a group or a channel.
    """
    scheme, shapes = q._meta.scheme, (q.scale.shape, q.shape)
    if blocks.grouped_axis(*shapes) is None:
        scheme = blocks.describe(dataclasses.replace(scheme, group_size=None), *shapes)
    return rebuild(q, scheme=scheme, roles="")


def _per_byte(q: QArray) -> int:
    return packing.per_byte(format_of(q._meta.scheme))


def run_length(q: QArray, axis: int) -> int:
    """How many consecutive elements along `axis` share a scale."""
    count, size = q.scale.shape[axis], q.shape[axis]
    return 1 if count == size else max(size, 1) if count == 1 else group_size(q) or 1


def scale_count(q: QArray, axis: int, size: int) -> int:
    """How many scales the first `size` elements along `axis` have."""
    run = run_length(q, axis)
    return int(size != 0) if run != 1 and run == q.shape[axis] else -(-size // run)


def astype(q: QArray, dtype: Any) -> QArray:
    if not checks.is_float(dtype):
        return NotImplemented
    tap = q._tap
    if tap is not None:
        tap = taps.blank(q.shape, dtype) if taps.is_blank(tap) else tap.astype(dtype)
    return rebuild(q, tap=tap, dtype=dtype)


@moves_extras
def transpose(q: QArray, axes: Sequence[int]) -> QArray:
    move = lambda x: lax.transpose(x, axes)
    result = rearrange(q, move, move, lambda v, p: (move(v), p._replace(axis=axes.index(p.axis))))
    if not taps.is_traced(result.values):
        return result
    stored = stored_codes(q)
    order = tuple(stored.axes[axis] for axis in axes)
    return rebuild(result, source=dataclasses.replace(stored, axes=order))


def stored_codes(q: QArray) -> Source:
    """q's codes as they lie in memory, and the transposition that gives `q.values`."""
    return q._source or Source(q.values, tuple(range(q.ndim)))


def as_layer(q: QArray, whole: QArray, index: Any) -> QArray:
    """Records that `q` is a slice of `whole` at an index of its first axis."""
    if not taps.is_traced(q.values) or not _same_lines(q, whole) or whole.size == 0:
        return q
    layer = jnp.clip(index, 0, whole.shape[0] - 1).astype(jnp.int32)
    stack = Stack(layer, whole.values, whole.scale, whole.zero_point)
    return rebuild(q, source=Source(q.values, tuple(range(q.ndim)), stack))


def _same_lines(a: QArray, b: QArray) -> bool:
    """Whether the codes of both are packed, if at all, along lines of one length and spacing."""
    line = lambda q, packed: packed and (packed.length, math.prod(q.shape[packed.axis + 1 :]))
    return line(a, packed_axis(a)) == line(b, packed_axis(b))


def _noting_layer(result: QArray, q: QArray, starts: Sequence[Any]) -> QArray:
    count = q.shape[0] if q.ndim > 2 else 0
    is_layer = are_known(count) and count > 1 and result.shape == (1, *q.shape[1:])
    return as_layer(result, q, starts[0]) if is_layer else result


@moves_extras
def reshape(q: QArray, shape: Shape) -> QArray:
    move = lambda x: x.reshape(shape)
    if q.size == 0:
        return rearrange(q, move, lambda p: jnp.ones((1,) * len(shape), p.dtype))
    before, after, groups = list(q.scale.shape), [1] * len(shape), []
    for old, new in factors(q.shape, shape):
        if len(old) == len(new) == 1:
            after[new[0]] = before[old[0]]
            groups += [group_size(q)] * (before[old[0]] not in (1, q.shape[old[0]]))
            continue
        # Flattened, these axes share each scale over `run` elements, once the scales are
        # repeated along any shared axis that lies outside a varying one.
        run, varies = 1, False
        for axis in reversed(old):
            length = run_length(q, axis)
            if q.shape[axis] % length or (varies and 1 < length < q.shape[axis]):
                return NotImplemented
            if varies:
                before[axis] = q.shape[axis]
            else:
                run, varies = run * length, length < q.shape[axis]
        for axis in reversed(new):
            size = shape[axis]
            if run % size and size % run:
                return NotImplemented
            groups += [run] * (1 < run < size)
            after[axis], run = max(size // run, 1), max(run // size, 1)
    if len(groups) > 1 or q.scale.size < math.prod(after) == q.size:
        return NotImplemented
    follow = lambda p: jnp.broadcast_to(p, before).reshape(after)
    # With groups, no other axis shares a scale. After `jnp.repeat` that would be far more of them.
    group = groups[0] if groups else None
    if group and surely(lambda: math.prod(after) * group**2 < q.size):
        grouped, groups = follow, []
        follow = lambda p: blocks.expand(grouped(p), shape, group)
    result = rearrange(q, move, follow, functools.partial(_reshape_bytes, q, shape), *groups)
    stored = stored_codes(q)
    if stored.stack is None or stored.axes != tuple(range(q.ndim)) or not _same_lines(result, q):
        return result
    return rebuild(result, source=Source(result.values, tuple(range(len(shape))), stored.stack))


def _reshape_bytes(q: QArray, shape: Shape, values: jax.Array, packed: Packed) -> Any:
    old, new = next(pair for pair in factors(q.shape, shape) if packed.axis in pair[0])
    axis, size, count = new[-1], values.shape[packed.axis], _per_byte(q)
    if len(old) > 1 or len(new) > 1:
        if old[-1] != packed.axis or size * count != packed.length or shape[axis] % count:
            return None
        size = shape[axis] // count
    return values.reshape(replaced(shape, axis, size)), Packed(axis, shape[axis])


def factors(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of old and new axes that hold the same elements, less axes of length 1."""
    olds, news = ([a for a, size in enumerate(shape) if size != 1] for shape in (old, new))
    while olds:
        left, right = [olds.pop(0)], [news.pop(0)]
        while (excess := math.prod(old[a] for a in left) - math.prod(new[a] for a in right)) != 0:
            if not news or surely(lambda: excess < 0):
                left.append(olds.pop(0))
            else:
                right.append(news.pop(0))
        yield left, right


@moves_extras
def broadcast_in_dim(q: QArray, shape: Shape, dimensions: Sequence[int]) -> QArray:
    sizes = dict(zip(dimensions, q.scale.shape, strict=True))
    kept = tuple(sizes.get(axis, 1) for axis in range(len(shape)))

    def move_bytes(values: jax.Array, packed: Packed) -> tuple[jax.Array, Packed]:
        axis = dimensions[packed.axis]
        wide = replaced(shape, axis, values.shape[packed.axis])
        return lax.broadcast_in_dim(values, wide, dimensions), packed._replace(axis=axis)

    return rearrange(
        q,
        lambda x: lax.broadcast_in_dim(x, shape, dimensions),
        lambda p: lax.broadcast_in_dim(p, kept, dimensions),
        move_bytes,
    )


@moves_extras
def static_slice(q: QArray, starts: Shape, limits: Shape, strides: Shape | None) -> QArray:
    spans = []
    for axis, (start, limit) in enumerate(zip(starts, limits, strict=True)):
        stride, run = strides[axis] if strides else 1, run_length(q, axis)
        first, last = start // run, (limit - 1 - (limit - 1 - start) % stride) // run
        if run == 1:
            spans.append((start, limit, stride))
        elif start == limit:
            spans.append((0, 0, 1))
        elif q.scale.shape[axis] == 1:
            spans.append((0, 1, 1))
        elif first == last or (stride == 1 and start % run == 0):
            spans.append((first, last + 1, 1))
        else:
            return NotImplemented

    def move_bytes(values: jax.Array, packed: Packed) -> Any:
        axis, count = packed.axis, _per_byte(q)
        start, limit = starts[axis], limits[axis]
        ends = limit % count == 0 or limit == packed.length
        if start % count or not ends or limit - start < 2 or (strides and strides[axis] != 1):
            return None
        corners = replaced(starts, axis, start // count), replaced(limits, axis, -(-limit // count))
        return lax.slice(values, *corners, strides), Packed(axis, limit - start)

    move = lambda x: lax.slice(x, starts, limits, strides)
    follow = lambda p: lax.slice(p, *([span[i] for span in spans] for i in range(3)))
    return _noting_layer(rearrange(q, move, follow, move_bytes), q, starts)


@moves_extras
def dynamic_slice(q: QArray, starts: Sequence[Any], sizes: Shape) -> QArray:
    firsts, counts = [], []
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        run, count = run_length(q, axis), q.scale.shape[axis]
        if count not in (1, q.shape[axis]) and run > 1 and 1 < size < q.shape[axis]:
            return NotImplemented
        # Both slices clamp their start, and to matching places.
        firsts.append(start if run == 1 else _divided(start, run))
        counts.append(scale_count(q, axis, size))
    cut = lambda x, at, shape: lax.dynamic_slice(x, at, shape, allow_negative_indices=False)
    dtype = jax.dtypes.canonicalize_dtype(int)
    firsts = [lax.convert_element_type(first, dtype) for first in firsts]

    def move_bytes(values: jax.Array, packed: Packed) -> Any:
        if sizes[packed.axis] != packed.length:
            return None
        return cut(values, starts, replaced(sizes, packed.axis, values.shape[packed.axis])), packed

    move, follow = lambda x: cut(x, starts, sizes), lambda p: cut(p, firsts, counts)
    return _noting_layer(rearrange(q, move, follow, move_bytes), q, starts)


def _divided(index: Any, run: int) -> jax.Array:
    return lax.convert_element_type(index, jax.dtypes.canonicalize_dtype(int)) // run


@moves_extras
def reverse(q: QArray, axes: Sequence[int]) -> QArray:
    if any(q.shape[axis] % run_length(q, axis) for axis in axes):
        return NotImplemented
    move = lambda x: lax.rev(x, axes)
    return rearrange(q, move, move, lambda v, p: None if p.axis in axes else (move(v), p))


@moves_extras
def spread(q: QArray, axis: int) -> QArray:
    """`q` with a scale for each position along `axis`, so that the axis can be cut anywhere."""
    if blocks.grouped_axis(q.scale.shape, q.shape) == axis:
        follow = lambda p: blocks.expand(p, q.shape, group_size(q))
    else:
        follow = lambda p: jnp.broadcast_to(p, replaced(p.shape, axis, q.shape[axis]))
    keep = lambda values, packed: None if packed.axis == axis else (values, packed)
    q = rearrange(q, lambda x: x, follow, keep)
    others = [a for a in range(q.ndim) if a != axis]
    return rebuild(q, **storage(q.values, q.scale, q._meta.scheme, packed_axis(q), others))


@declines_if_unsure
def concatenate(parts: Sequence[Any], axis: int) -> QArray:
    if not all(isinstance(q, QArray) for q in parts):
        return NotImplemented
    # Repeated along this axis too, a factor would be larger than the weight.
    if any(x.shape[axis] != q.shape[axis] for q in parts for x in adapter_of(q._extras).values()):
        return NotImplemented
    if any(run_length(q, axis) > 1 and q.scale.size * q.shape[axis] >= q.size for q in parts):
        return NotImplemented
    parts = _with_common_extras([spread(q, axis) for q in parts], axis)
    if any(q._meta != parts[0]._meta for q in parts):
        parts = list(map(normalized, parts))
    arrays = list(map(arrays_of, parts))
    kind = lambda x: (replaced(x.shape, axis, 0), x.dtype)
    across = [jax.tree.map(kind, tree) for tree in arrays]
    if any(
        (q._meta, shapes) != (parts[0]._meta, across[0])
        for q, shapes in zip(parts, across, strict=True)
    ):
        return NotImplemented
    return rebuild(parts[0], **jax.tree.map(lambda *xs: lax.concatenate(xs, axis), *arrays))


def _with_common_extras(parts: list[QArray], axis: int) -> list[QArray]:
    """Gives each part the marks that any has, as zeros, which mark nothing."""
    marks = {name: x for q in parts for name, x in q._extras.items() if is_mark(name)}
    blank = lambda q, x: jnp.zeros_like(x, shape=replaced(x.shape, axis, q.shape[axis]))
    return [
        rebuild(q, extras={name: blank(q, x) for name, x in marks.items()} | q._extras)
        for q in parts
    ]
