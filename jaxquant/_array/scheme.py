"""Scheme: the description of a quantized format."""

import dataclasses
import operator
from collections.abc import Callable, Hashable
from typing import Any, Final, Literal

import numpy as np

from jaxquant._array.calibration import Calibrator, MinMax
from jaxquant._array.formats import FORMATS, Format
from jaxquant._array.scales import SCALE_DTYPES

CONTRACTING: Final = "contracting"


@dataclasses.dataclass(frozen=True, repr=False)
class Scheme:
    """How an array is quantized: `code = clip(round(x / scale) + zero_point)`.

    Args:
        dtype: The type of the codes: "int8", "uint8", "int4", "uint4", "int2", "float8_e4m3fn",
            "float8_e5m2", "float4_e2m1fn" or "nf4"; or the matching `jnp` dtype.
        symmetric: Whether the range is centred on zero. If not, each scale has a zero point.
        reduce_axis: The axes that share one scale, as `axis` in `jnp.max`. None is one scale for
            the array; 0 on an (in, out) matrix is one per output channel. In a `Rule`,
            "contracting" stands for the axes that the model sums over.
        group_size: Cuts the one reduced axis into groups of this length, each with its own
            scale. The last may be short.
        calibration: Chooses the range when no scale is given: `MinMax()`, `Percentile(p)`, `MSE()`,
            `AbsMean()`, or a function `(x, axis) -> (low, high)` that reduces x over `axis`.
        scale_dtype: The type that scales are stored in: "float32", "float16", "bfloat16", or
            "float8_e8m0fnu" for powers of two. Codes are computed from the stored scale.
    """

    dtype: Any = "int8"
    _: dataclasses.KW_ONLY
    symmetric: bool = True
    reduce_axis: int | tuple[int, ...] | Literal["contracting"] | None = None
    group_size: int | None = None
    calibration: Calibrator | Callable[..., Any] = dataclasses.field(default_factory=MinMax)
    scale_dtype: Any = "float32"

    def __post_init__(self) -> None:
        normalize = lambda name, value: object.__setattr__(self, name, value)
        normalize("dtype", _dtype_name("dtype", self.dtype, tuple(FORMATS)))
        normalize("scale_dtype", _dtype_name("scale_dtype", self.scale_dtype, SCALE_DTYPES))
        normalize("reduce_axis", _checked_axis(self.reduce_axis))
        if not isinstance(self.symmetric, bool):
            raise TypeError(f"symmetric must be True or False, not {self.symmetric!r}.")
        if not (self.symmetric or format_of(self).is_integer):
            raise ValueError(
                f"{self.dtype} has no zero point, since its levels are finest around zero. "
                "Drop symmetric=False, or use an integer dtype."
            )
        if self.symmetric and format_of(self).low == 0:
            raise ValueError(
                f"{self.dtype} has no negative codes, so it cannot be symmetric. "
                "Pass symmetric=False, or use a signed dtype."
            )
        own = callable(self.calibration) and not isinstance(self.calibration, type)
        if not (
            isinstance(self.calibration, Calibrator)
            or (own and isinstance(self.calibration, Hashable))
        ):
            raise TypeError(
                "calibration must be a calibrator such as jq.MinMax(), or a hashable function "
                f"(x, axis) -> (low, high), not {self.calibration!r}."
            )
        if self.group_size is None:
            return
        if not is_integer(self.group_size) or self.group_size < 1:
            raise ValueError(
                f"group_size must be a positive integer or None, not {self.group_size!r}."
            )
        normalize("group_size", int(self.group_size))
        axis = self.reduce_axis
        if axis is None or (isinstance(axis, tuple) and len(axis) != 1):
            raise ValueError(
                f"group_size={self.group_size} cuts one axis into groups, but reduce_axis is "
                f"{axis}. Name that axis, as in reduce_axis=0."
            )

    def __repr__(self) -> str:
        default = Scheme()
        options = [
            f", {field.name}={getattr(self, field.name)!r}"
            for field in dataclasses.fields(self)[1:]
            if getattr(self, field.name) != getattr(default, field.name)
        ]
        return f"Scheme({self.dtype!r}{''.join(options)})"


def is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _dtype_name(argument: str, dtype: Any, supported: tuple[str, ...]) -> str:
    try:
        name = dtype if isinstance(dtype, str) and dtype in supported else np.dtype(dtype).name
    except TypeError:
        name = None
    if name is None or name not in supported:
        raise ValueError(
            f"{argument}={dtype!r} is not supported. Use one of {', '.join(map(repr, supported))}."
        )
    return name


def _checked_axis(axis: Any) -> Any:
    if axis is None or (isinstance(axis, str) and axis == CONTRACTING):
        return axis
    if is_integer(axis):
        return operator.index(axis)
    if isinstance(axis, tuple | list) and all(map(is_integer, axis)):
        return tuple(map(operator.index, axis))
    raise TypeError(
        f"reduce_axis must be an integer, a tuple of integers, None or {CONTRACTING!r}, "
        f"not {axis!r}."
    )


def clips(scheme: Scheme) -> bool:
    """Whether calibrating can leave values outside the range."""
    return not isinstance(scheme.calibration, MinMax)


def format_of(scheme: Scheme) -> Format:
    return FORMATS[scheme.dtype]


def code_range(scheme: Scheme) -> tuple[float, float]:
    """The lowest and highest level that quantizing produces."""
    format = format_of(scheme)
    return (-format.high if scheme.symmetric else format.low), format.high


def reduced_axes(scheme: Scheme, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The axes of an array of this shape that share a scale, non-negative and sorted."""
    axis, ndim = scheme.reduce_axis, len(shape)
    if axis is None:
        return tuple(range(ndim))
    if isinstance(axis, str):
        raise ValueError(
            f"reduce_axis={axis!r} has a meaning only in a Rule, where the model shows which axis "
            "is contracted. Give the axis by number, as in reduce_axis=0."
        )
    axes = axis if isinstance(axis, tuple) else (axis,)
    if any(not -ndim <= a < ndim for a in axes):
        fix = f"Use axes from {-ndim} to {ndim - 1}, or None" if ndim else "Use None"
        raise ValueError(
            f"reduce_axis={axis} is out of range for an array of shape {shape}. "
            f"{fix} for one scale in all."
        )
    unique = sorted({a % ndim for a in axes})
    if len(unique) < len(axes):
        raise ValueError(
            f"reduce_axis={axis} names an axis of shape {shape} twice. Name each axis once."
        )
    return tuple(unique)


def scale_shape(scheme: Scheme, shape: tuple[int, ...]) -> tuple[int, ...]:
    axes, group = reduced_axes(scheme, shape), scheme.group_size
    return tuple(
        size if axis not in axes else 1 if group is None else -(-size // group)
        for axis, size in enumerate(shape)
    )
