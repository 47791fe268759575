"""A weight of any rank as a batch of matrices, read where its codes lie."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jaxquant._array.meta import Stack
from jaxquant._array.qarray import QArray, packed_axis
from jaxquant._array.scheme import format_of
from jaxquant._ops import layout
from jaxquant._ops.portable import Layout

Axes = Sequence[int]


class Plan(NamedTuple):
    """The weight's axes, sorted into a batch and the two sides of a matrix."""

    outer: list[int]
    summed: list[int]
    columns: list[int]
    transposed: bool

    @property
    def stored(self) -> tuple[list[int], ...]:
        inner = (self.columns, self.summed) if self.transposed else (self.summed, self.columns)
        return self.outer, *inner

    @property
    def order(self) -> list[int]:
        return [axis for axes in self.stored for axis in axes]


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


def arranged(x: jax.Array, axes: Sequence[int | None]) -> jax.Array:
    """These axes of `x`, with a new one for each None. The rest must have length 1."""
    kept = [axis for axis in axes if axis is not None]
    x_t = x.transpose([axis for axis in range(x.ndim) if axis not in kept] + kept)
    return x_t.reshape([1 if axis is None else x.shape[axis] for axis in axes])


class Matrix(NamedTuple):
    """A weight's codes in a plan's order, and the stack that they can be read from in place."""

    values: jax.Array
    layout: Layout
    stack: Stack | None

    def times(self, dot: Any, x: jax.Array, *scales: jax.Array, group: int | None = None) -> Any:
        form, weight = self.layout._replace(group_size=group), [self.values, *scales]
        if (stack := self.stack) is None:
            return dot(x, *weight, layout=form)
        # Scales for each channel are too small to be worth reading in place.
        large = any(p.shape[axis] != 1 for p in scales for axis in form.summed)
        count, wholes = len(stack.values), stack[1 : 1 + (len(weight) if large else 1)]
        pairs: list[Any] = list(zip(wholes, weight, strict=False))
        for i, (whole, one) in enumerate(pairs):
            if len(whole) == count and whole.size == count * one.size:
                weight[i] = whole.reshape(count, *one.shape)
        return dot(x, *weight, layout=form, layer=stack.layer)


def as_matrix(w: QArray, plan: Plan) -> Matrix:
    stored, packed = layout.stored_codes(w), packed_axis(w)
    order = [stored.axes[axis] for axis in plan.order]
    long = [axis for axis in order if stored.codes.shape[axis] != 1]
    packed = packed and packed._replace(axis=plan.order.index(packed.axis))
    ranks = tuple(map(len, plan.stored))
    form = Layout(format_of(w._meta.scheme), plan.transposed, packed, ranks=ranks)
    in_place = long == sorted(long)
    return Matrix(arranged(stored.codes, order), form, stored.stack if in_place else None)
