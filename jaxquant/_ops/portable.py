"""`code_dot` in plain XLA operations: directly, and in the form that XLA runs well on a CPU."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._array import blocks, codes, packing
from jaxquant._array.blocks import Shape
from jaxquant._array.formats import FORMATS, Format
from jaxquant._array.packing import Packed
from jaxquant._array.scales import widened
from jaxquant._array.symbolic import are_known
from jaxquant._ops import lazily

_PANEL_ELEMENTS = 1 << 20
# Takes the codes to use out of stored bytes.
_Read = Callable[[jax.Array], jax.Array]


class Layout(NamedTuple):
    """How a batch of matrices is stored. The batch and each side may have any number of axes."""

    format: Format
    # Whether they are (n, k) and not (k, n).
    transposed: bool
    packed: Packed | None = None
    group_size: int | None = None
    # The number of axes in the batch, and in each side as stored.
    ranks: tuple[int, ...] = (1, 1, 1)

    @property
    def ndim(self) -> int:
        return sum(self.ranks)

    @property
    def stored(self) -> list[range]:
        ends = itertools.accumulate(self.ranks, initial=0)
        return [range(*pair) for pair in itertools.pairwise(ends)]

    @property
    def summed(self) -> range:
        return self.stored[1 + self.transposed]

    @property
    def columns(self) -> range:
        return self.stored[2 - self.transposed]

    def shape(self, values: Any) -> Shape:
        return packing.unpacked_shape(values.shape[values.ndim - self.ndim :], self.packed)

    def rows(self, x: Any) -> range:
        """Their axes, in x and in the result."""
        return range(self.ranks[0], x.ndim - len(self.summed))

    def result_shape(self, x: Any, values: Any) -> Shape:
        shape, rows = self.shape(values), [x.shape[axis] for axis in self.rows(x)]
        return *shape[: self.ranks[0]], *rows, *(shape[axis] for axis in self.columns)

    def for_each(self, x: jax.Array, values: Any) -> jax.Array:
        """x, repeated for each matrix that shares it."""
        outer = self.ranks[0]
        return jnp.broadcast_to(x, self.shape(values)[:outer] + x.shape[outer:])

    def per_row(self, array: jax.Array) -> jax.Array:
        """What has x's axes and is the same all along the sum, with the result's."""
        return array.reshape(array.shape[: self.rows(array).stop] + (1,) * len(self.columns))

    def per_column(self, array: jax.Array, x: Any) -> jax.Array:
        """What has the weight's axes and is the same all along the sum, with the result's."""
        outer, columns = array.shape[: self.ranks[0]], [array.shape[a] for a in self.columns]
        return array.reshape((*outer, *[1] * len(self.rows(x)), *columns))

    def is_per_column(self, scales: Sequence[Any]) -> bool:
        """Whether these are one float32 scale for each output, which can wait for the sum."""
        if len(scales) != 1 or self.group_size or scales[0].dtype != jnp.float32:
            return False
        return all(scales[0].shape[axis - self.ndim] == 1 for axis in self.summed)


def result_dtype(x_dtype: Any) -> Any:
    return jnp.int32 if x_dtype == jnp.int8 else codes.working_dtype(x_dtype)


def signed(values: jax.Array, format: Format) -> jax.Array:
    """Integer codes as int8, those of uint8 less 128."""
    if format == FORMATS["uint8"]:
        return lax.bitcast_convert_type(values.astype(jnp.uint8) ^ jnp.uint8(128), jnp.int8)
    return values.astype(jnp.int8)


def _matrix(values: jax.Array, scales: Any, layout: Layout, dtype: Any) -> jax.Array:
    """What the codes stand for. Unpacked ones may have any integer dtype."""
    format = layout.format
    values = packing.unpack(values, layout.packed, format)
    if not scales:
        levels = signed(values, format) if format == FORMATS["uint8"] else format.decode(values)
        return levels.astype(dtype)
    working = codes.working_dtype(dtype)
    scale, *zero = (
        blocks.expand(widened(p, working), values.shape, layout.group_size) for p in scales
    )
    levels = format.decode(values).astype(working)
    return ((levels - zero[0] if zero else levels) * scale).astype(dtype)


def _dot(a: jax.Array, b: jax.Array, summed: Any, precision: Any, outer: int = 1) -> jax.Array:
    """The last axes of `a` meet those of `b` that are `summed`. The first `outer` are a batch."""
    if outer and a.shape[0] == 1:  # XLA's fastest dots have no batch axis.
        return _dot(a[0], b[0], [axis - 1 for axis in summed], precision, outer - 1)[None]
    numbers = (range(a.ndim - len(summed), a.ndim), summed), (range(outer), range(outer))
    return lax.dot_general(a, b, numbers, precision, preferred_element_type=result_dtype(a.dtype))


def direct(
    x: jax.Array, values: jax.Array, *scales: jax.Array, layout: Layout, precision: Any
) -> jax.Array:
    """One dot, fed by a conversion that a compiler may fuse into it."""
    if layout.format.bits == 8 and not layout.format.is_integer:
        # Accelerators convert float8 themselves, and its levels are then as plain as integers.
        values, layout = values.astype(x.dtype), layout._replace(format=FORMATS["int8"])
    matrix = _matrix(values, scales, layout, x.dtype)
    return _dot(x, matrix, layout.summed, precision, layout.ranks[0])


def on_cpu(
    x: jax.Array, values: jax.Array, *scales: jax.Array, layout: Layout, precision: Any
) -> jax.Array:
    """For operands of three axes each."""
    if not are_known(*values.shape[1:]):  # No panels can be chosen.
        return direct(x, values, *scales, layout=layout, precision=precision)
    packed, count = layout.packed, packing.per_byte(layout.format)
    if packed is None or (scales and _run(scales[0], packed.axis, layout, values) % count):
        return _product(x, values, scales, layout, precision, lambda panel: panel)
    # Interleaving the codes of a byte is slow, so each place in the byte is a product of its own.
    values = lax.slice_in_dim(values, 0, -(-packed.length // count), axis=packed.axis)
    size = layout.group_size
    if scales and blocks.grouped_axis(scales[0].shape, layout.shape(values)) == packed.axis:
        size = size and size // count
    unpacked = layout._replace(packed=None, group_size=size)

    def product(x: jax.Array, place: int) -> jax.Array:
        read = lambda panel: packing.field(panel, place, layout.format)
        return _product(x, values, scales, unpacked, precision, read)

    if packed.axis != 1 + layout.transposed:
        out = jnp.stack([product(x, place) for place in range(count)], 3)
        return lax.collapse(out, 2, 4)[..., : packed.length]
    x = jnp.pad(x, ((0, 0), (0, 0), (0, -packed.length % count)))
    parts = [product(lax.slice_in_dim(x, i, None, count, axis=2), i) for i in range(count)]
    return sum(parts[1:], parts[0])


def _run(scale: jax.Array, axis: int, layout: Layout, values: jax.Array) -> int:
    """How many codes along an axis share a scale; 0 if all do."""
    if scale.shape[axis] == 1:
        return 0
    return 1 if scale.shape[axis] == layout.shape(values)[axis] else layout.group_size or 1


def _rows(array: jax.Array, start: Any, count: int) -> jax.Array:
    return lazily.part(lambda a, i: lax.dynamic_slice_in_dim(a, i, count, 1), array, start)


def _product(
    x: jax.Array, values: jax.Array, scales: Any, layout: Layout, precision: Any, read: _Read
) -> jax.Array:
    if x.dtype != jnp.int8:
        return _by_panels(x, values, scales, layout, precision, read)
    # XLA has a fast int8 dot only for plain operands. JAX 0.10 misses it for a single row, and any
    # version misses it once a neighbouring transposition is folded in.
    rows = x.shape[1]
    x = lax.optimization_barrier(jnp.pad(x, ((0, 0), (0, 1), (0, 0))) if rows == 1 else x)
    values = values if layout.format == FORMATS["int8"] else lazily.after(x, values, values)
    out = direct(x, read(values), layout=layout, precision=precision)
    return lax.optimization_barrier(out)[:, :rows]


def _by_panels(
    x: jax.Array, values: jax.Array, scales: Any, layout: Layout, precision: Any, read: _Read
) -> jax.Array:
    """Converts a few of the stored rows at a time, so that the floats stay in the cache.

    Converting the whole weight first is ten times slower than float32 at one row of x.
    """
    (batch, rows, columns), m, transposed = layout.shape(values), x.shape[1], layout.transposed
    height = max(256, min(_PANEL_ELEMENTS // columns, rows // 4)) if transposed else 256
    if not transposed and are_known(m):
        # Each panel also passes over the whole result, so more rows of x call for taller panels.
        height = min(height, max(_PANEL_ELEMENTS // columns, 2 * m, 32))
    tall = layout.packed is not None and layout.packed.axis == 1
    per_byte = packing.per_byte(layout.format) if tall else 1
    run = _run(scales[0], 1, layout, values) if scales else 0
    unit = math.lcm(run or 1, per_byte)
    height = math.ceil(height / unit) * unit
    # With the weight on the left, XLA does not transpose each panel.
    x_t = x.swapaxes(1, 2)

    def add_panel(out: jax.Array, start: Any, size: int) -> jax.Array:
        cut = lambda array, run: _rows(array, start // run, -(-size // run))
        own = layout._replace(packed=Packed(1, size)) if tall else layout
        own_scales = [cut(param, run) if run else param for param in scales]
        stored = cut(values, per_byte)
        if isinstance(start, int):  # In the loop, its counter has the same effect.
            stored = lazily.after(x, stored, values)
        panel = _matrix(read(stored), own_scales, own, x.dtype)
        if transposed:
            return lax.dynamic_update_slice_in_dim(out, _dot(panel, x_t, [1], precision), start, 1)
        return out + _dot(lax.dynamic_slice_in_dim(x, start, size, 2), panel, [1], precision)

    out = lax.full_like(x, 0, shape=(batch, rows, m) if transposed else (batch, m, columns))
    whole, rest = divmod(rows, height)
    if whole == 1:
        out = add_panel(out, 0, height)
    elif whole:
        out = lax.fori_loop(0, whole, lambda i, out: add_panel(out, i * height, height), out)
    if rest:
        out = add_panel(out, rows - rest, rest)
    return out.swapaxes(1, 2) if transposed else out
