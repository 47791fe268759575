"""A weight of any rank as a batch of matrices, read where its codes lie."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jaxquant._array import packing
from jaxquant._array.meta import Stack
from jaxquant._array.packing import Packed
from jaxquant._array.qarray import QArray, packed_axis
from jaxquant._array.scheme import format_of
from jaxquant._ops import layout
from jaxquant._ops.portable import Layout

Axes = Sequence[int]


class Plan(NamedTuple):
    """The weight's axes, sorted into the three of a batched matrix."""

    outer: list[int]
    summed: list[int]
    columns: list[int]
    transposed: bool

    @property
    def stored(self) -> tuple[list[int], ...]:
        inner = (self.columns, self.summed) if self.transposed else (self.summed, self.columns)
        return self.outer, *inner


def plan_for(w: QArray, contracted: Axes, batch: Axes) -> Plan:
    """Sorts the axes so that, wherever possible, the codes are read as they lie in memory."""
    position = layout.stored_codes(w).axes
    # An axis of length 1 goes first, where it cannot hide that groups lie along the last.
    order = sorted(range(w.ndim), key=lambda axis: (w.shape[axis] != 1, position[axis]))
    long = [axis for axis in order if w.shape[axis] != 1]
    kinds = "".join("k" if a in contracted else "b" if a in batch else "n" for a in long)
    transposed = kinds.endswith("k")
    head = kinds.rstrip("k").rstrip("n") if transposed else kinds.rstrip("n").rstrip("k")
    # A free axis that lies outside the others is treated as a batch axis.
    leading = long[: len(head)] if "k" not in head and "k" in kinds else []
    outer = [axis for axis in order if axis in batch or axis in leading]
    summed = [axis for axis in order if axis in contracted]
    return Plan(outer, summed, [a for a in order if a not in outer + summed], transposed)


def merged(x: jax.Array, groups: Sequence[Axes]) -> jax.Array:
    """Reorders the axes of `x`, and merges each group of them into one."""
    shape = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return x.transpose([axis for group in groups for axis in group]).reshape(shape)


class Matrix(NamedTuple):
    """A weight's codes with three axes, and the stack that they can be read from in place."""

    values: jax.Array
    layout: Layout
    stack: Stack | None

    def times(self, dot: Any, x: jax.Array, *scales: jax.Array, group: int | None = None) -> Any:
        form, weight, stack = (
            self.layout._replace(group_size=group),
            (self.values, *scales),
            self.stack,
        )
        if stack is not None:
            # Scales for each channel are too small to be worth reading in place.
            large = len(weight) if group else 1
            count, wholes = len(stack.values), stack[1 : 1 + large]
            pairs: list[Any] = list(zip(wholes, weight, strict=False))
            if all(len(whole) == count and whole.size == count * one.size for whole, one in pairs):
                stacked = [whole.reshape(count, *one.shape) for whole, one in pairs]
                return dot(x, *stacked, *weight[large:], layout=form, layer=stack.layer)
        return dot(x, *weight, layout=form)


def as_matrix(w: QArray, plan: Plan) -> Matrix:
    """The codes stay packed if that axis ends up whole and innermost."""
    stored, packed, format = layout.stored_codes(w), packed_axis(w), format_of(w._meta.scheme)
    values, where = stored.codes, None
    if packed is not None:
        index, group = next(pair for pair in enumerate(plan.stored) if packed.axis in pair[1])
        long = [axis for axis in group if w.shape[axis] != 1]
        full = w.values.shape[packed.axis] * packing.per_byte(format) == packed.length
        if index and long[-1] == packed.axis and (full or len(long) == 1):
            where = Packed(index, math.prod(w.shape[axis] for axis in group))
        else:
            values = packing.unpack(values, packed._replace(axis=stored.axes[packed.axis]), format)
    groups = [[stored.axes[axis] for axis in group] for group in plan.stored]
    order = [axis for group in groups for axis in group if values.shape[axis] != 1]
    in_place = values is stored.codes and order == sorted(order)
    form = Layout(format, plan.transposed, where)
    return Matrix(merged(values, groups), form, stored.stack if in_place else None)
