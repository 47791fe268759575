"""The arithmetic between floats and codes, on plain arrays and without derivatives."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._array import blocks, scales
from jaxquant._array.calibration import Calibrator, Grid, Range
from jaxquant._array.division import divide
from jaxquant._array.meshes import keeps_sharding, split_like
from jaxquant._array.scheme import Scheme, clips, code_range, format_of, reduced_axes, scale_shape
from jaxquant._array.symbolic import are_known

_LARGEST, _TINY = float(jnp.finfo(jnp.float32).max), float(jnp.finfo(jnp.float32).tiny)


def working_dtype(dtype: Any) -> Any:
    return jnp.float64 if dtype == jnp.float64 else jnp.float32


def range_parameters(
    low: jax.Array, high: jax.Array, scheme: Scheme
) -> tuple[jax.Array, jax.Array | None]:
    """The scale and zero point whose codes cover `low` to `high`, and zero.

    The scale is float32, with a value that the scheme's `scale_dtype` holds.
    """
    first, last = code_range(scheme)
    low = jnp.clip(low, -_LARGEST, 0).astype(jnp.float32)
    high = jnp.clip(high, 0, _LARGEST).astype(jnp.float32)
    span, steps = (
        (jnp.maximum(-low, high), last) if scheme.symmetric else (high - low, last - first)
    )
    # XLA flushes a subnormal scale to zero, so a tiny span is given fewer steps.
    scale = divide(span, jnp.clip(jnp.floor(span * (1 / _TINY)), 1, steps))
    scale = jnp.where(jnp.isinf(span), divide(high / 2 - low / 2, steps / 2), scale)
    scale = jnp.where(span == 0, 1, jnp.maximum(scale, _TINY))
    scale = scales.rounded(scale, scheme.scale_dtype, up=True)
    if scheme.symmetric:
        return scale, None
    zero_point = jnp.clip(first - jnp.round(divide(low, scale)), first, last)
    # Zeros get the code that products count as 0, so their large scale meets no rounding error.
    zero_point = jnp.where(span == 0, 128 if scheme.dtype == "uint8" else 0, zero_point)
    return scale, jnp.nan_to_num(zero_point).astype(format_of(scheme).dtype)


@functools.partial(jax.jit, static_argnames="scheme")
@keeps_sharding
def calibrate(x: jax.Array, scheme: Scheme) -> tuple[jax.Array, jax.Array | None]:
    """The scale and zero point for `x`. A block that holds a NaN gets a NaN scale."""
    return range_parameters(*find_range(x, scheme), scheme)


def find_range(x: jax.Array, scheme: Scheme) -> Range:
    """The lowest and highest value that each block's codes should cover; NaN if it holds one."""
    shape, axes = scale_shape(scheme, x.shape), reduced_axes(scheme, x.shape)
    x = x.astype(working_dtype(x.dtype))
    if x.size == 0:
        return jnp.zeros(shape), jnp.zeros(shape)
    if scheme.group_size is None:
        return _block_range(x, axes, scheme)
    # A short last group goes by itself, since padding would sway the calibrator.
    (axis,), size = axes, scheme.group_size
    if not are_known(rest := x.shape[axis] % size):
        raise ValueError(
            f"Axis {axis} of shape {x.shape} has a symbolic size, so its last group of {size} has "
            f"no known length. Declare the size as a multiple, as in '{size} * n', or put the "
            "groups along another axis."
        )
    parts = [p for p in jnp.split(x, [x.shape[axis] - rest], axis) if p.size != 0]
    ranges = [_block_range(blocks.split_groups(p, axis, size), (axis + 1,), scheme) for p in parts]
    return jax.tree.map(lambda *ends: jnp.concatenate(ends, axis).reshape(shape), *ranges)


def _block_range(x: jax.Array, axes: tuple[int, ...], scheme: Scheme) -> Range:
    finite, calibration = jnp.where(jnp.isfinite(x), x, 0), scheme.calibration
    spoilt = jnp.isnan(x).any(axes, keepdims=True)

    def round_trip(low: jax.Array, high: jax.Array) -> jax.Array:
        parameters = range_parameters(low, high, scheme)
        return decode(encode(finite, *parameters, None, scheme), *parameters, scheme, x.dtype)

    def shaped(end: Any) -> jax.Array:
        end = jnp.asarray(end, x.dtype)
        if end.ndim and end.size != spoilt.size:
            raise ValueError(
                f"The calibrator {calibration!r} returned shape {end.shape} for an array of shape "
                f"{x.shape} and axis={axes}. Return (low, high), each reduced over those axes."
            )
        return jnp.where(spoilt, jnp.nan, end.reshape(spoilt.shape) if end.ndim else end)

    if isinstance(calibration, Calibrator):
        low, high = calibration.bounds(finite, axes, Grid(scheme.symmetric, round_trip))
    elif isinstance(ends := calibration(finite, axes), tuple | list) and len(ends) == 2:
        low, high = ends
    else:
        raise TypeError(f"The calibrator {calibration!r} must return a pair, (low, high).")
    low, high = shaped(low), shaped(high)
    # A sparse block's percentile can be zero, and an empty range would get a scale of 1.
    if clips(scheme):
        empty = (low >= 0) & (high <= 0)
        low = jnp.where(empty, finite.min(axes, keepdims=True), low)
        high = jnp.where(empty, finite.max(axes, keepdims=True), high)
    return low, high


def _round(
    x: jax.Array, scale: jax.Array, zero_point: jax.Array | None, key: Any, scheme: Scheme
) -> tuple[jax.Array, jax.Array, jax.Array | int]:
    """x in steps, its level before clipping, and zero's code."""
    dtype = working_dtype(x.dtype)
    spread = lambda p: split_like(blocks.expand(p, x.shape, scheme.group_size), x).astype(dtype)
    steps = divide(x.astype(dtype), spread(scale))
    noise = None if key is None else jax.random.uniform(key, x.shape, dtype)
    rounded = format_of(scheme).round(steps, noise)
    # Round before adding the zero point: an odd one would move which way a tie falls.
    if zero_point is None:
        return steps, rounded, 0
    zero = spread(zero_point)
    return steps, rounded + zero, zero


@functools.partial(jax.jit, static_argnames="scheme")
def encode(
    x: jax.Array, scale: jax.Array, zero_point: jax.Array | None, key: Any, scheme: Scheme
) -> jax.Array:
    _, codes, zero = _round(x, scale, zero_point, key, scheme)
    codes = jnp.where(jnp.isnan(codes), zero, jnp.clip(codes, *code_range(scheme)))
    return format_of(scheme).encode(codes)


@functools.partial(jax.jit, static_argnames="scheme")
def recode(
    x: jax.Array, old: jax.Array, key: Any, scheme: Scheme
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """Codes, scale and zero point for values that had the scale `old` before a small update.

    A narrow scale that was rounded up each time would grow, and move every code, step after step.
    """
    scale, zero_point = calibrate(x, dataclasses.replace(scheme, scale_dtype="float32"))
    exact = scale = jnp.clip(scale, *scales.limits(scheme.scale_dtype))
    noise = None
    if key is not None and scheme.scale_dtype != "float32":
        noise = jax.random.uniform(jax.random.fold_in(key, 1), scale.shape, jnp.float32)
    if scheme.scale_dtype == scales.POWER_OF_TWO:
        # The old power stays until it is far too large, or the peak rounds past the last level.
        above, last = scales.rounded(scale, scheme.scale_dtype, up=True), code_range(scheme)[1]
        old = scales.widened(old)
        fits = format_of(scheme).round(divide(scale, old) * last, noise) <= last
        exact = scale = jnp.where(fits & (old <= 2 * above), old, above)
    elif noise is None:
        near, above = (scales.rounded(scale, scheme.scale_dtype, up=up) for up in (False, True))
        if scheme.scale_dtype != "float32":
            clipped = ~slopes(x, near, zero_point, None, scheme)[0]
            count = blocks.sum_blocks(clipped.astype(jnp.int32), scale.shape, scheme.group_size)
            exact = scale = jnp.where(count > 0, above, near)
    else:  # With codes from the exact scale, the product of the two is unbiased.
        scale = scales.rounded(scale, scheme.scale_dtype, up=noise)
    return encode(x, exact, zero_point, key, scheme), scale, zero_point


def slopes(
    x: jax.Array, scale: jax.Array, zero_point: jax.Array | None, key: Any, scheme: Scheme
) -> tuple[jax.Array, jax.Array]:
    """The straight-through derivatives of a round trip, in x and (as in LSQ) in the scale."""
    steps, codes, zero = _round(x, scale, zero_point, key, scheme)
    clipped = jnp.clip(codes, *code_range(scheme))
    inside = clipped == codes
    return inside, clipped - zero - jnp.where(inside, steps, 0)


def centred(
    codes: jax.Array, zero_point: jax.Array | None, scheme: Scheme, dtype: Any
) -> jax.Array:
    """The levels of unpacked codes, less their zero point, as floats."""
    levels = format_of(scheme).decode(codes).astype(dtype)
    if zero_point is None:
        return levels
    return levels - blocks.expand(zero_point, codes.shape, scheme.group_size).astype(dtype)


@functools.partial(jax.jit, static_argnames=("scheme", "dtype"))
def decode(
    codes: jax.Array, scale: jax.Array, zero_point: jax.Array | None, scheme: Scheme, dtype: Any
) -> jax.Array:
    working = working_dtype(dtype)
    scale = blocks.expand(scale.astype(working), codes.shape, scheme.group_size)
    largest = float(jnp.finfo(dtype).max)
    x = centred(codes, zero_point, scheme, working) * scale
    return jnp.clip(x, -largest, largest).astype(dtype)
