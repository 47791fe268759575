"""Checks of the arrays that users pass in."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._array import scales
from jaxquant._array.formats import Minifloat
from jaxquant._array.scheme import Scheme, format_of, reduced_axes, scale_shape
from jaxquant._array.taps import is_traced, substitute_value

FLOATS = ("float32", "bfloat16", "float16", "float64")


def is_float(dtype: Any) -> bool:
    return getattr(dtype, "name", None) in FLOATS


def checked_scheme(scheme: Any) -> Scheme:
    if not isinstance(scheme, Scheme):
        raise TypeError(f"scheme must be a Scheme, such as jq.Scheme('int8'), not {scheme!r}.")
    return scheme


def checked_floats(x: Any) -> jax.Array:
    try:
        x = jnp.asarray(x)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"Cannot quantize a {type(x).__name__}: pass one float array, or use "
            "jq.quantize_params for a tree of parameters."
        ) from error
    if not is_float(x.dtype):
        fix = (
            "Quantize its real and imaginary parts separately."
            if jnp.issubdtype(x.dtype, jnp.complexfloating)
            else "Convert it with astype(jnp.float32), or use QArray.from_codes if it holds codes."
        )
        raise TypeError(
            f"Cannot quantize an array of dtype {x.dtype}: it must be one of "
            f"{', '.join(FLOATS)}. {fix}"
        )
    return x


def from_torch(x: Any) -> Any:
    """A PyTorch tensor's values. NumPy lacks its narrow floats, which float32 holds exactly."""
    if not hasattr(x, "is_quantized"):
        return x
    if x.is_quantized:
        raise TypeError("This is a quantized PyTorch tensor. Pass its codes: tensor.int_repr().")
    x = x.detach().cpu()
    return (x.float() if x.is_floating_point() and x.element_size() < 4 else x).numpy()


def checked_codes(name: str, codes: Any, scheme: Scheme) -> jax.Array:
    """`codes` as they are held when unpacked, provided that this changes none of them."""
    format = format_of(scheme)
    if isinstance(format, Minifloat):
        return _checked_float_codes(codes, scheme, format)
    exact = "uint4" if scheme.dtype == "nf4" else scheme.dtype
    if getattr(codes, "dtype", None) == exact:
        return jnp.asarray(codes).astype(format.dtype)
    if is_traced(codes):
        if codes.dtype == format.dtype:  # Whoever takes them must look at `fits`.
            return codes
        raise TypeError(
            f"{name} has dtype {jnp.asarray(codes).dtype}, and its range cannot be checked in a "
            f"trace. Convert it with astype('{format.dtype}')."
        )
    codes = np.asarray(codes)
    if not (bad := ~fits(codes, scheme)).any():
        return jnp.asarray(codes.astype(format.dtype))
    low, high = _whole_range(scheme)
    raise ValueError(
        f"{name} holds {codes[bad][0]}, but {scheme.dtype} takes whole numbers from {low} to "
        f"{high}. Correct it, or use a scheme with the dtype that it was made for."
    )


def _checked_float_codes(codes: Any, scheme: Scheme, format: Minifloat) -> jax.Array:
    codes = codes if hasattr(codes, "dtype") else np.asarray(codes, np.float64)
    if codes.dtype != scheme.dtype:
        if is_traced(codes) or not jnp.issubdtype(codes.dtype, jnp.floating):
            raise TypeError(
                f"codes has dtype {codes.dtype}, but the scheme's are {scheme.dtype}. Convert "
                f"numbers with astype(jnp.{scheme.dtype}), and bit patterns with NumPy's view."
            )
        given = np.asarray(codes, np.float64)
        codes = np.clip(given, format.low, format.high).astype(format.float_dtype)
        if (bad := codes.astype(np.float64) != given).any():
            raise ValueError(
                f"codes holds {given[bad][0]}, which {scheme.dtype} does not. Correct it, or use "
                "jq.quantize to round it."
            )
    codes = jnp.asarray(codes)
    return codes if format.bits == 8 else format.encode(codes.astype(jnp.float32))


def _whole_range(scheme: Scheme) -> tuple[float, float]:
    format = format_of(scheme)
    return (format.low, format.high) if format.is_integer else (0, (1 << format.bits) - 1)


def fits(codes: Any, scheme: Scheme) -> Any:
    """Where `codes` are whole numbers that the scheme's bits hold."""
    low, high = _whole_range(scheme)
    if isinstance(codes, np.ndarray) and codes.dtype.kind in "iu":  # Spares a float copy.
        return (codes >= low) & (codes <= high)
    codes = codes.astype(np.float32)
    return (codes >= low) & (codes <= high) & (codes == codes.round())


def checked_parameters(
    scheme: Scheme, shape: tuple[int, ...], scale: Any, zero_point: Any, *, positive: bool
) -> tuple[jax.Array, jax.Array | None]:
    """A given scale and zero point, in their stored shape.

    The scale is float32, with a value that `scale_dtype` holds: a `positive` one is rounded to
    that, and any other must have it already. A traced value cannot raise an error, so a bad one
    makes the scale NaN.
    """
    if scheme.symmetric and zero_point is not None:
        raise ValueError(
            "A zero_point was given, but the scheme is symmetric and has none. "
            "Leave it out, or use Scheme(symmetric=False)."
        )
    if not scheme.symmetric and zero_point is None:
        raise ValueError(
            "The scheme has symmetric=False, so a scale needs its zero_point. "
            "Pass zero_point=, or use a symmetric scheme."
        )
    scale = _checked_scale(
        _shaped("scale", scale, scheme, shape, positive), scheme.scale_dtype, positive
    )
    if zero_point is None:
        return jnp.asarray(scale), None
    zero_point = _shaped("zero_point", zero_point, scheme, shape, positive)
    if is_traced(zero_point) and zero_point.dtype != scheme.dtype:
        scale = jnp.where(fits(zero_point, scheme), scale, jnp.nan)
        zero_point = zero_point.astype(format_of(scheme).dtype)
    return jnp.asarray(scale), checked_codes("zero_point", zero_point, scheme)


def _checked_scale(scale: Any, dtype: str, positive: bool) -> Any:
    with np.errstate(over="ignore"):
        scale = scale.astype(np.float32)
    smallest, largest = scales.limits(dtype)
    good = (scale >= (smallest if positive else -largest)) & (scale <= largest)
    if dtype == "float32":
        held = scale
    elif positive or dtype == scales.POWER_OF_TWO:
        held = scales.rounded(jax.lax.stop_gradient(scale), dtype, up=False)
    else:
        size = scales.rounded(jax.lax.stop_gradient(abs(scale)), dtype, up=False)
        held = jnp.where(scale == 0, scale, jnp.copysign(size, scale))
    if is_traced(scale, held):
        good &= positive or held == scale
        scale = scale if held is scale else substitute_value(scale, held)
        # A product, so that the gradient of a bad scale is NaN too and not zero.
        return scale * jnp.where(good, np.float32(1), np.float32(np.nan))
    if not good.all():
        need = f"finite and positive (at least {smallest:.2g})" if positive else "finite"
        need += "" if dtype == "float32" else f", and at most {largest:.5g} to fit {dtype}"
        fix = ", or leave scale out to calibrate it from the array" if positive else ""
        raise ValueError(f"scale holds {scale[~good][0]}, but it must be {need}. Correct it{fix}.")
    if not positive and (changed := np.asarray(held) != scale).any():
        raise ValueError(
            f"scale holds {scale[changed][0]}, which scale_dtype={dtype!r} would change. "
            "Round it first, or use scale_dtype='float32'."
        )
    return held


def _shaped(name: str, value: Any, scheme: Scheme, shape: tuple[int, ...], strict: bool) -> Any:
    value = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    if not any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer)):
        raise TypeError(f"{name} has dtype {value.dtype}, but it must hold real numbers.")
    expected = scale_shape(scheme, shape)
    shapes = [expected] + [()] * (set(expected) == {1})
    if (
        not strict
        and scheme.group_size is None
        and len(shape) - len(reduced_axes(scheme, shape)) < 2
    ):
        shapes.append((math.prod(expected),))  # As PyTorch and ONNX have them.
    if value.shape not in shapes:
        groups = "" if scheme.group_size is None else f" with group_size={scheme.group_size}"
        raise ValueError(
            f"{name} has shape {value.shape}, but reduce_axis={scheme.reduce_axis}{groups} on an "
            f"array of shape {shape} needs {expected}. Reshape it, or change the scheme."
        )
    return value.reshape(expected)
