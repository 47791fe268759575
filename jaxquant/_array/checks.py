"""Checks of the arrays that users pass in."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._array.scheme import CODE_RANGES, Scheme, scale_shape
from jaxquant._array.taps import is_traced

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


def checked_codes(name: str, codes: Any, scheme: Scheme) -> jax.Array:
    """`codes` in the scheme's dtype, provided that this changes none of them."""
    if getattr(codes, "dtype", None) == scheme.dtype:
        return jnp.asarray(codes)
    if is_traced(codes):
        raise TypeError(
            f"{name} has dtype {jnp.asarray(codes).dtype}, and its range cannot be checked in a "
            f"trace. Convert it with astype('{scheme.dtype}')."
        )
    codes = np.asarray(codes)
    if not (bad := ~_fits(codes, scheme)).any():
        return jnp.asarray(codes.astype(scheme.dtype))
    low, high = CODE_RANGES[scheme.dtype]
    raise ValueError(
        f"{name} holds {codes[bad][0]}, but {scheme.dtype} takes whole numbers from {low} to "
        f"{high}. Correct it, or use a scheme with the dtype that it was made for."
    )


def _fits(codes: Any, scheme: Scheme) -> Any:
    low, high = CODE_RANGES[scheme.dtype]
    codes = codes.astype(np.float32)
    return (codes >= low) & (codes <= high) & (codes == codes.round())


def checked_parameters(
    scheme: Scheme, shape: tuple[int, ...], scale: Any, zero_point: Any, *, positive: bool
) -> tuple[jax.Array, jax.Array | None]:
    """A given scale and zero point, in their stored shape and dtype.

    A traced value cannot raise an error, so a bad one makes the scale NaN.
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
    scale = _shaped("scale", scale, scheme, shape)
    with np.errstate(over="ignore"):
        scale = scale.astype(np.float32)
    limits = np.finfo(np.float32)
    good = (scale >= (limits.tiny if positive else limits.min)) & (scale <= limits.max)
    if is_traced(scale):
        # A product, so that the gradient of a bad scale is NaN too and not zero.
        scale = scale * jnp.where(good, np.float32(1), np.float32(np.nan))
    elif not good.all():
        need = f"finite and positive (at least {limits.tiny:.2g})" if positive else "finite"
        fix = ", or leave scale out to calibrate it from the array" if positive else ""
        raise ValueError(f"scale holds {scale[~good][0]}, but it must be {need}. Correct it{fix}.")
    if zero_point is None:
        return jnp.asarray(scale), None
    zero_point = _shaped("zero_point", zero_point, scheme, shape)
    if is_traced(zero_point) and zero_point.dtype != scheme.dtype:
        scale = jnp.where(_fits(zero_point, scheme), scale, jnp.nan)
        zero_point = zero_point.astype(scheme.dtype)
    return jnp.asarray(scale), checked_codes("zero_point", zero_point, scheme)


def _shaped(name: str, value: Any, scheme: Scheme, shape: tuple[int, ...]) -> Any:
    value = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    if not (is_float(value.dtype) or jnp.issubdtype(value.dtype, jnp.integer)):
        raise TypeError(f"{name} has dtype {value.dtype}, but it must hold real numbers.")
    expected = scale_shape(scheme, shape)
    if value.shape != expected and not (value.ndim == 0 and set(expected) == {1}):
        groups = "" if scheme.group_size is None else f" with group_size={scheme.group_size}"
        raise ValueError(
            f"{name} has shape {value.shape}, but reduce_axis={scheme.reduce_axis}{groups} on an "
            f"array of shape {shape} needs {expected}. Reshape it, or change the scheme."
        )
    return value.reshape(expected)
