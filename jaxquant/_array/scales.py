"""The types that scales are stored in. All arithmetic on scales is in float32."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

POWER_OF_TWO = "float8_e8m0fnu"
SCALE_DTYPES = ("float32", "float16", "bfloat16", POWER_OF_TWO)


def limits(dtype: str) -> tuple[float, float]:
    """The smallest and largest positive scale. XLA flushes a subnormal float32 to zero."""
    info = jnp.finfo(dtype)
    smallest = 2.0**-24 if dtype == "float16" else float(jnp.finfo(jnp.float32).tiny)
    return smallest, float(info.max)


def rounded(scale: jax.Array, dtype: str, *, up: bool | jax.Array) -> jax.Array:
    """A positive float32 scale as one that `dtype` holds, still in float32.

    It is the nearest, or with `up` the next larger. If `up` is uniform noise, it is either.

    This works on the bits, because XLA drops a conversion that is converted back.
    """
    if dtype == "float32":
        return scale
    scale = jnp.clip(scale, *limits(dtype))
    dropped = 23 - jnp.finfo(dtype).nmant
    bits, mask = lax.bitcast_convert_type(scale, jnp.int32), (1 << dropped) - 1
    tiniest = scale * 2.0**24  # In float16's subnormal steps.
    if isinstance(up, bool):
        bits += mask if up else mask // 2 + (bits >> dropped & 1)
        tiniest = jnp.ceil(tiniest) if up else jnp.round(tiniest)
    else:
        bits, tiniest = bits + (up * mask).astype(jnp.int32), jnp.floor(tiniest + up)
    out = lax.bitcast_convert_type(bits & ~mask, jnp.float32)
    if dtype == "float16":
        out = jnp.where(scale < 2.0**-14, tiniest * 2.0**-24, out)
    return jnp.where(jnp.isnan(scale), scale, out)


def widened(scale: jax.Array, dtype: Any = jnp.float32) -> jax.Array:
    """As `astype`, which for powers of two is slow on a CPU."""
    if scale.dtype != POWER_OF_TWO:
        return scale.astype(dtype)
    exponent = lax.bitcast_convert_type(scale, jnp.uint8).astype(jnp.uint32)
    bits = jnp.where(exponent == 255, 0x7FC00000, exponent << 23)
    return lax.bitcast_convert_type(bits, jnp.float32).astype(dtype)


def stored(scale: jax.Array, dtype: Any) -> jax.Array:
    """A float32 scale that `dtype` holds exactly, in that dtype."""
    if jnp.dtype(dtype).name != POWER_OF_TWO:
        return scale.astype(dtype)
    exponent = lax.bitcast_convert_type(lax.stop_gradient(scale), jnp.uint32) >> 23
    return lax.bitcast_convert_type(exponent.astype(jnp.uint8), dtype)
