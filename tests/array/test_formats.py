import math
import pickle

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from oracles import (
    ALL_FORMATS,
    NF4,
    SCALE_DTYPES,
    SMALL_FLOATS,
    assert_close,
    decoded,
    run_onnx,
    uneven,
)

import jaxquant as jq

NEW = ALL_FORMATS[3:]
SUB_BYTE = [("int4", 4), ("int2", 2), ("float4_e2m1fn", 4), ("nf4", 4)]


def every_value(dtype):
    patterns = np.arange(1 << ml_dtypes.finfo(dtype).bits, dtype=np.uint8)
    return patterns.view(dtype)


@pytest.mark.parametrize("dtype", SMALL_FLOATS)
def test_floats_round_as_ml_dtypes_does_and_saturate(dtype):
    grid = every_value(dtype).astype(np.float32)
    grid = np.unique(grid[np.isfinite(grid)])
    ties, top = (grid[1:] + grid[:-1]) / 2, grid[-1]
    x = np.r_[grid, ties, np.nextafter(ties, -top), np.nextafter(ties, top)]
    x = np.r_[x, top * 1.2, top * -9, 1e30, np.inf, -np.inf, 1e-30].astype(np.float32)
    expected = np.clip(x, -top, top).astype(dtype)
    quantize = lambda x: jq.quantize(x, jq.Scheme(dtype), scale=1.0)
    for q in (quantize(x), jax.jit(quantize)(x)):
        assert q.int_repr().dtype == dtype
        np.testing.assert_array_equal(np.asarray(q.int_repr()).view("u1"), expected.view("u1"))
        np.testing.assert_array_equal(q.dequantize(), expected.astype(np.float32))


@pytest.mark.parametrize("dtype", SMALL_FLOATS)
def test_every_bit_pattern_decodes_as_in_ml_dtypes(dtype):
    codes = every_value(dtype)
    expected = codes.astype(np.float32)
    q = jq.QArray.from_codes(codes, jq.Scheme(dtype), scale=1.0)
    np.testing.assert_array_equal(q, np.clip(expected, np.finfo("f").min, np.finfo("f").max))
    np.testing.assert_array_equal(jq.matmul(jnp.ones(1), q[None]), expected)


@pytest.mark.parametrize("dtype", ["int4", "uint4", "int2", "float8_e4m3fn", "float8_e5m2"])
def test_given_parameters_equal_onnx(dtype):
    rng, x, whole = np.random.default_rng(0), uneven(37, 20), "int" in dtype
    scale = rng.uniform(0.1, 0.4, (5, 20) if whole else (1, 20)).astype(np.float32)
    if whole:
        limits = ml_dtypes.iinfo(dtype)
        zero, options = rng.integers(limits.min, limits.max + 1, (5, 20)), {"block_size": 8}
        feed = {"x": x, "s": scale, "z": zero.astype(dtype)}
    else:
        scale, zero, options = scale / 100, None, {}
        feed = {"x": x, "s": scale[0], "z": np.zeros(20, dtype)}
    expected = run_onnx("QuantizeLinear", feed, axis=int(not whole), **options)
    scheme = jq.Scheme(dtype, symmetric=not whole, reduce_axis=0, group_size=8 if whole else None)
    q = jq.quantize(x, scheme, scale=scale, zero_point=zero)
    np.testing.assert_array_equal(np.asarray(q.int_repr(), np.float32), expected)


def test_nf4_takes_the_nearest_level_and_multiplies_as_onnx_runtime_does():
    w, x = uneven(6, 64), uneven(3, 64)
    q = jq.quantize(w, jq.Scheme("nf4", reduce_axis=1, group_size=32))
    peaks = np.abs(w).reshape(6, 2, 32).max(2)
    np.testing.assert_array_equal(q.scale, peaks)
    codes = np.asarray(q.int_repr())
    steps = np.asarray(w) / np.repeat(peaks, 32, 1)
    np.testing.assert_array_equal(codes, np.abs(steps[..., None] - NF4).argmin(2))
    feed = {"x": x, "w": (codes[:, ::2] << 4 | codes[:, 1::2]).ravel(), "s": peaks.ravel()}
    sizes = {"K": 64, "N": 6, "block_size": 32, "quant_type": 1}
    expected = run_onnx("MatMulBnb4", feed, domain="com.microsoft", **sizes)
    assert_close(jq.matmul(x, q.T), expected, 1e-6)


@pytest.mark.parametrize(("dtype", "bits"), SUB_BYTE)
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((33,), None), ((7, 9), 0), ((7, 9), 1), ((64, 1), 1), ((3, 3, 8, 5), (0, 1, 2))],
)
def test_codes_are_packed_and_nbytes_tells_the_truth(dtype, bits, shape, axis):
    q = jq.quantize(uneven(*shape), jq.Scheme(dtype, reduce_axis=axis, scale_dtype="float16"))
    lines = [math.prod(shape) // n * math.ceil(n * bits / 8) for n in shape if n > 4]
    assert q.shape == q.int_repr().shape == shape
    assert q.values.dtype == np.uint8 and q.values.size in lines
    assert q.nbytes == q.values.size + 2 * q.scale.size


@pytest.mark.parametrize(("dtype", "symmetric"), NEW)
def test_zeros_extremes_nan_and_odd_shapes(dtype, symmetric):
    scheme = jq.Scheme(dtype, symmetric=symmetric, reduce_axis=-1)
    rows = [[0, 0, 0], [3e38, 0, 3e38], [-1e-30, 0, -1e-30], [2, np.inf, 0], [1, np.nan, 0]]
    x = np.array(rows, np.float32)
    y = np.asarray(jq.quantize(x, scheme))
    np.testing.assert_allclose(y[:4], np.where(np.isinf(x), 2, x)[:4], rtol=2e-7)
    assert np.isnan(y[4]).all()
    for shape in [(), (0, 3)]:
        q = jq.quantize(jnp.full(shape, 2.0), jq.Scheme(dtype, symmetric=symmetric))
        np.testing.assert_allclose(pickle.loads(pickle.dumps(q)), np.full(shape, 2), rtol=2e-7)


@pytest.mark.parametrize("dtype", ["int4", "float4_e2m1fn", "float8_e4m3fn", "nf4"])
def test_stochastic_rounding_is_unbiased_and_leaves_the_grid_alone(dtype):
    x = jnp.broadcast_to(jnp.array([0.3, -0.85, 1.0]), (40_000, 3))
    y = np.asarray(jq.quantize(x, jq.Scheme(dtype), scale=1.0, key=jax.random.key(0)))
    np.testing.assert_allclose(y.mean(0, np.float64), x[0], atol=0.01)
    assert [len(np.unique(column)) for column in y.T] == [2, 2, 1]


@pytest.mark.parametrize(
    ("dtype", "kept", "clipped"),
    [
        ("int4", 7.4, 7.6),
        ("int2", 1.4, 1.6),
        ("float8_e4m3fn", 460, 470),
        ("float4_e2m1fn", 6.9, 7.1),
        ("nf4", 1.13, 1.16),
    ],
)
def test_the_gradient_stops_where_a_code_is_clipped(dtype, kept, clipped):
    x = jnp.array([-clipped, -kept, 0.3, kept, clipped], jnp.float32)
    for fn in (jq.quantize, jq.fake_quantize):
        loss = lambda x, fn=fn: fn(x, jq.Scheme(dtype), scale=1.0).sum()
        assert jax.jit(jax.grad(loss))(x).tolist() == [0, 1, 1, 1, 0]


@pytest.mark.parametrize("dtype", SCALE_DTYPES[1:])
def test_codes_come_from_the_stored_scale_which_is_the_next_one_up(dtype):
    x = np.asarray(uneven(40, 50)) * np.float32(np.logspace(-7, 4, 40))[:, None]
    scheme = jq.Scheme("int4", reduce_axis=1, scale_dtype=dtype)
    wanted = np.abs(x).max(1, keepdims=True) / np.float32(7)
    for q in (jq.quantize(x, scheme), jax.jit(lambda x: jq.quantize(x, scheme))(x)):
        scale = np.asarray(q.scale)
        below = (scale.view(f"u{scale.itemsize}") - 1).view(scale.dtype).astype(np.float32)
        assert scale.dtype == dtype and (below < wanted).all()
        assert (scale.astype(np.float32) >= wanted).all()
        np.testing.assert_array_equal(q.int_repr(), np.round(x / scale.astype(np.float32)))
    np.testing.assert_array_equal(jax.jit(lambda x: jq.fake_quantize(x, scheme))(x), q)


@pytest.mark.parametrize("dtype", SCALE_DTYPES[1:])
def test_a_given_scale_is_rounded_to_nearest_and_keeps_its_gradient(dtype):
    x, scheme = uneven(9), jq.Scheme("int4", scale_dtype=dtype)
    held = float(np.float32(0.3).astype(dtype))
    q, wide = jq.quantize(x, scheme, scale=0.3), jq.quantize(x, jq.Scheme("int4"), scale=held)
    np.testing.assert_array_equal(q, wide)
    slope = lambda scheme, at: jax.grad(lambda s: jq.quantize(x, scheme, scale=s).sum())(at)
    assert slope(scheme, 0.3) == slope(wide.scheme, held)
    wrap = lambda s: jq.QArray.from_codes(np.array([3, 4]), scheme, scale=s).sum()
    assert jax.grad(wrap)(0.25) == 7


@pytest.mark.parametrize("axis", [0, 2])
@pytest.mark.parametrize("group_size", [None, 2, 4])
def test_vmap_follows_the_packed_axis(axis, group_size):
    scheme = jq.Scheme("int4", reduce_axis=1, group_size=group_size)
    q = jq.quantize(uneven(2, 7, 4), scheme)
    assert_close(jax.vmap(jq.dequantize, axis, axis)(q), decoded(q))
    assert_close(jax.vmap(lambda q: q, axis, 2 - axis)(q), np.moveaxis(decoded(q), axis, 2 - axis))


def test_from_codes_keeps_the_whole_range_and_any_scale():
    codes, scheme = (
        np.arange(-8, 8).reshape(2, 8),
        jq.Scheme("int4", reduce_axis=1, scale_dtype="float16"),
    )
    scale = np.float16([[-0.1], [6e-8]])
    for given in (codes, codes.astype("int8"), codes.astype("int4")):
        q = jq.QArray.from_codes(given, scheme, scale=scale)
        np.testing.assert_array_equal(q.int_repr(), codes)
        np.testing.assert_array_equal(q, codes * scale.astype(np.float64))
    traced = jax.jit(lambda c: jq.QArray.from_codes(c, scheme, scale=scale))(np.int8(codes + 1))
    assert np.isnan(traced).all(1).tolist() == [False, True]


def wrap(codes, dtype, scale=1.0, **options):
    return jq.QArray.from_codes(codes, jq.Scheme(dtype, **options), scale=scale)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jq.Scheme("uint4"), "symmetric=False"),
        (lambda: jq.Scheme("nf4", symmetric=False), "no zero point"),
        (lambda: jq.Scheme(scale_dtype="int8"), "scale_dtype='int8'.*'bfloat16'"),
        (lambda: wrap(np.int8([8]), "int4"), "holds 8.*-8 to 7"),
        (lambda: wrap(np.uint8([16]), "nf4"), "holds 16.*0 to 15"),
        (lambda: wrap(np.uint8([56]), "float8_e4m3fn"), "uint8.*bit patterns"),
        (lambda: wrap([2.5], "float4_e2m1fn"), "holds 2.5"),
        (lambda: wrap([1], "int4", 0.1, scale_dtype="float16"), "would change"),
        (lambda: wrap([1], "int4", -2.0, scale_dtype="float8_e8m0fnu"), "would change"),
        (lambda: jq.quantize(1.0, jq.Scheme(scale_dtype="float16"), scale=1e5), "at most 65504"),
        (lambda: jax.tree.map(lambda x: x[:1], wrap([1] * 7, "int4")).shape, "cut separately"),
    ],
)
def test_mistakes_name_the_cause_and_the_fix(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
