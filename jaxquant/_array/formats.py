"""The types of codes. A code stands for a *level*, which is a value in units of its scale."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


@dataclasses.dataclass(frozen=True)
class Format:
    """Whole numbers from `low` to `high`, and the base of the other formats."""

    bits: int
    low: float
    high: float
    # The dtype of unpacked codes and of zero points.
    dtype: Any

    def round(self, x: jax.Array, noise: jax.Array | None) -> jax.Array:
        """The nearest level, or with uniform `noise` one of the two nearest. It may need a clip."""
        if noise is None:
            return jnp.round(x)
        # floor(x + noise) would round the sum, and could move a value that is on the grid.
        below = jnp.floor(x)
        return below + (noise < x - below).astype(x.dtype)

    def encode(self, levels: jax.Array) -> jax.Array:
        return levels.astype(self.dtype)

    def decode(self, codes: jax.Array) -> jax.Array:
        """The levels, in any dtype that holds them."""
        return codes

    def shown(self, codes: jax.Array) -> jax.Array:
        """The codes as users see them."""
        return codes

    def levels_by_pattern(self) -> Sequence[float]:
        """What each bit pattern stands for, from 0 up."""
        return [n if n <= self.high else n - (1 << self.bits) for n in range(1 << self.bits)]

    @property
    def is_integer(self) -> bool:
        return type(self) is Format


@dataclasses.dataclass(frozen=True)
class Minifloat(Format):
    """A small float. One of under eight bits is held as its bit pattern, so that it packs."""

    float_dtype: Any

    def round(self, x: jax.Array, noise: jax.Array | None) -> jax.Array:
        info = jnp.finfo(self.float_dtype)
        x = jnp.clip(x, 2 * self.low, 2 * self.high)
        exponent = (lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32) >> 23 & 255) - 127
        step = jnp.maximum(exponent, info.minexp) - info.nmant
        power = lambda n: lax.bitcast_convert_type(n + 127 << 23, jnp.float32).astype(x.dtype)
        return super().round(x * power(-step), noise) * power(step)

    def encode(self, levels: jax.Array) -> jax.Array:
        # A small float's fields are float16's, once its exponent's bias is matched.
        half = lax.bitcast_convert_type((levels / self._bias).astype(jnp.float16), jnp.uint16)
        pattern = (half & 0x7FFF) >> self._shift | half >> 15 << self.bits - 1
        return lax.bitcast_convert_type(pattern.astype(jnp.uint8), self.dtype)

    def decode(self, codes: jax.Array) -> jax.Array:
        # On a CPU this is several times faster than XLA's own conversion.
        if codes.dtype.itemsize == 1:
            codes = lax.bitcast_convert_type(codes, jnp.uint8)
        pattern, sign = codes.astype(jnp.uint32), 1 << self.bits - 1
        half = ((pattern & sign - 1) << self._shift).astype(jnp.uint16)
        size = lax.bitcast_convert_type(half, jnp.float16).astype(jnp.float32) * self._bias
        if self.float_dtype == jnp.float8_e4m3fn:
            size = jnp.where(size > self.high, jnp.nan, size)
        # The sign goes on last, so that XLA cannot move the bias onto a scale and overflow it.
        bits = lax.bitcast_convert_type(size, jnp.uint32) | (pattern & sign) << 32 - self.bits
        return lax.bitcast_convert_type(bits, jnp.float32)

    def shown(self, codes: jax.Array) -> jax.Array:
        return codes if self.bits == 8 else self.decode(codes).astype(self.float_dtype)

    def levels_by_pattern(self) -> Sequence[float]:
        return np.arange(1 << self.bits, dtype=np.uint8).view(self.float_dtype).tolist()

    @property
    def _shift(self) -> int:
        return 10 - jnp.finfo(self.float_dtype).nmant

    @property
    def _bias(self) -> float:
        return 2.0 ** (jnp.finfo(self.float_dtype).minexp + 14)


@dataclasses.dataclass(frozen=True)
class Table(Format):
    """Codes are positions in an ascending table of levels."""

    levels: tuple[float, ...]

    def round(self, x: jax.Array, noise: jax.Array | None) -> jax.Array:
        # One more level at each end stands for whatever must be clipped.
        table = np.array(self.levels, np.float32)
        levels = np.pad(table, 1, "reflect", reflect_type="odd").tolist()
        out = jnp.where(jnp.isnan(x), x, levels[0])
        for below, above in itertools.pairwise(levels):
            up = x > (below + above) / 2 if noise is None else x - below > noise * (above - below)
            out = jnp.where(up, above, out)
        return out

    def encode(self, levels: jax.Array) -> jax.Array:
        steps = [(levels > level).astype(self.dtype) for level in self.levels[:-1]]
        return sum(steps[1:], steps[0])

    def decode(self, codes: jax.Array) -> jax.Array:
        # A tree of selections, since a gather does not vectorize.
        options: list[Any] = list(np.array(self.levels, np.float32))
        for bit in range(self.bits):
            odd = codes & 1 << bit != 0
            options = [
                jnp.where(odd, b, a) for a, b in zip(options[::2], options[1::2], strict=True)
            ]
        return options[0]

    def levels_by_pattern(self) -> Sequence[float]:
        return self.levels


def _integers(bits: int, signed: bool) -> Format:
    low = -(1 << bits - 1) * signed
    return Format(bits, low, low + (1 << bits) - 1, np.dtype("int8" if signed else "uint8"))


def _floats(dtype: Any) -> Format:
    info = jnp.finfo(dtype)
    held = np.dtype(dtype if info.bits == 8 else "uint8")
    return Minifloat(info.bits, float(info.min), float(info.max), held, dtype)


# NormalFloat, from "QLoRA" (Dettmers et al., 2023): quantiles of a normal distribution, and zero.
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)

FORMATS: dict[str, Format] = {
    "int8": _integers(8, True),
    "uint8": _integers(8, False),
    "int4": _integers(4, True),
    "uint4": _integers(4, False),
    "int2": _integers(2, True),
    "float8_e4m3fn": _floats(jnp.float8_e4m3fn),
    "float8_e5m2": _floats(jnp.float8_e5m2),
    "float4_e2m1fn": _floats(jnp.float4_e2m1fn),
    "nf4": Table(4, -1.0, 1.0, np.dtype("uint8"), _NF4),
}
