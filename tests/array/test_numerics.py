import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import (
    FORMATS,
    PER_ROW,
    SMALL_INTEGERS,
    decoded,
    per_element,
    run_onnx,
    schemes,
    uneven,
)

import jaxquant as jq
from jaxquant._array import division

AFFINE = jq.Scheme(symmetric=False)
FLOATS = [jnp.float32, jnp.bfloat16, jnp.float16]


@pytest.fixture(params=["eager", "jit", "vmap", "jit of vmap"])
def quantize(request):
    def run(x, scheme=None, **options):
        fn = lambda x: jq.quantize(x, scheme or jq.Scheme(), **options)
        if "vmap" not in request.param:
            return jax.jit(fn)(x) if request.param == "jit" else fn(x)
        mapped = jax.jit(jax.vmap(fn)) if "jit" in request.param else jax.vmap(fn)
        return jax.tree.map(lambda leaf: leaf[1], mapped(jnp.stack([jnp.ones_like(x), x])))

    return run


@pytest.fixture(params=FORMATS, ids=str)
def by_row(request):
    return jq.Scheme(request.param[0], symmetric=request.param[1], reduce_axis=-1)


def test_published_values(quantize):
    """The values are from the tests of the Burn framework."""
    x = jnp.array([-1.8, -1.0, 0.0, 0.5])
    affine, symmetric = quantize(x, AFFINE), quantize(x)
    assert affine.values.tolist() == [-128, -39, 72, 127]
    assert (affine.scale.item(), affine.zero_point.item()) == (np.float32(0.009019608), 72)
    assert symmetric.values.tolist() == [-127, -71, 0, 35]
    assert (symmetric.scale.item(), symmetric.zero_point) == (np.float32(0.014173228), None)


def test_a_million_codes_equal_numpys(quantize):
    x = np.asarray(uneven(1024, 1024))
    scale = np.abs(x).max(1, keepdims=True) / np.float32(127)
    q = quantize(x, PER_ROW)
    np.testing.assert_array_equal(q.scale, scale)
    np.testing.assert_array_equal(q.values, np.round(x / scale))


def test_near_ties_need_true_division(quantize):
    scale = np.float32(0.0371)
    x = (np.arange(-127, 127, dtype=np.float32) + 0.5) * scale
    assert (np.round(x / scale) != np.round(x * (1 / scale))).any()
    np.testing.assert_array_equal(quantize(x, scale=scale).values, np.round(x / scale))


def test_the_division_for_cuda_is_correctly_rounded():
    x, divisor = np.random.default_rng(0).standard_normal((2, 1 << 20), np.float32)
    x[:4], divisor[:4] = [np.inf, np.nan, 0, 3e38], [2, 1, 1, 3e38]
    np.testing.assert_array_equal(jax.jit(division._through_float64)(x, divisor), x / divisor)
    for platform in ("cpu", "cuda", "tpu"):
        export = jax.export.export(jax.jit(division.divide), platforms=[platform])(x, divisor)
        assert ("f64" in export.mlir_module()) == (platform == "cuda")


def test_ties_go_to_even_before_an_odd_zero_point(quantize):
    q = quantize(jnp.array([0.5, 1.5, 2.5, -0.5]), AFFINE, scale=1.0, zero_point=3)
    assert q.values.tolist() == [3, 5, 5, 3]


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("group_size", [None, 8])
def test_given_parameters_equal_onnx(quantize, dtype, group_size):
    rng, x = np.random.default_rng(0), np.asarray(uneven(37, 20))
    shape = (5, 20) if group_size else (1, 20)
    scale = rng.uniform(0.002, 0.03, shape).astype(np.float32)
    zero = rng.integers(0, 256, shape).astype(dtype)
    options = {"axis": 0, "block_size": group_size} if group_size else {"axis": 1}
    feed = {"x": x, "s": scale.squeeze(), "z": zero.squeeze()}
    expected = run_onnx("QuantizeLinear", feed, **options)
    scheme = jq.Scheme(dtype, symmetric=False, reduce_axis=0, group_size=group_size)
    np.testing.assert_array_equal(
        quantize(x, scheme, scale=scale, zero_point=zero).values, expected
    )


@given(st.data())
def test_round_trip_is_within_half_a_step_and_equals_fake_quantize(data):
    shape = data.draw(st.lists(st.integers(1, 7), max_size=3))
    x = uneven(*shape) * data.draw(st.sampled_from([1e-30, 1.0, 1e30]))
    scheme = data.draw(
        schemes(x.ndim, FORMATS + SMALL_INTEGERS, ["float32", "bfloat16", "float8_e8m0fnu"])
    )
    q = jq.quantize(x, scheme)
    assert q.scheme == scheme
    assert (np.abs(decoded(q) - decoded(x)) <= 0.5001 * per_element(decoded(q.scale), q)).all()
    np.testing.assert_array_equal(q.dequantize(), decoded(q).astype(np.float32))
    np.testing.assert_array_equal(jq.fake_quantize(x, scheme), q.dequantize())


def test_each_group_has_its_own_scale_and_the_last_may_be_short(quantize):
    q = quantize(jnp.array([127.0, 1, 254, 2, -63.5]), jq.Scheme(reduce_axis=0, group_size=2))
    assert q.scale.tolist() == [1, 2, 0.5]
    assert q.values.tolist() == [127, 1, 127, 1, -127]


def test_zeros_and_constants_come_back(quantize, by_row):
    constants = np.float32([0, 1, -1, 0.1, -7.3, 1e-30, -3e-37, 2e-38, 3e38, -3e38])
    x = np.repeat(constants[:, None], 3, 1)
    q = quantize(x, by_row)
    assert np.isfinite(q.scale).all() and (q.scale > 0).all()
    assert not q.dequantize()[0].any()
    np.testing.assert_array_max_ulp(np.asarray(q), x, 1)


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_narrow_floats_get_the_codes_of_float32(quantize, by_row, dtype):
    x = (uneven(3, 50) * jnp.array([[1e-6], [1], [1e4]])).astype(dtype)
    q, wide = quantize(x, by_row), jq.quantize(x.astype(jnp.float32), by_row)
    np.testing.assert_array_equal(q.values, wide.values)
    assert q.dtype == q.dequantize().dtype == dtype
    np.testing.assert_array_equal(q.dequantize(), wide.dequantize().astype(dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_extreme_values_neither_overflow_nor_vanish(quantize, by_row, dtype):
    top, tiny = float(jnp.finfo(dtype).max), 1e-6 if dtype == jnp.float16 else 1e-30
    x = jnp.array([[top, -top, 0], [top, -top / 3, 0], [tiny, -tiny, 0]], dtype)
    q = quantize(x, by_row)
    y = decoded(q.dequantize())
    assert np.isfinite(y).all() and y[2, 0] > 0 and not y[:, 2].any()
    assert (np.abs(decoded(q) - decoded(x)) <= 0.5001 * decoded(q.scale)).all()


def test_infinities_saturate_and_leave_the_range_alone(quantize, by_row):
    q = quantize(jnp.array([-1.0, 2.0, jnp.inf, -jnp.inf]), by_row)
    np.testing.assert_array_equal(q.scale, jq.quantize(jnp.array([-1.0, 2.0]), by_row).scale)
    limits = np.iinfo(by_row.dtype)
    assert q.values[2:].tolist() == [limits.max, limits.min + by_row.symmetric]


@pytest.mark.parametrize("width", [4, 5000])
def test_nan_spoils_its_own_group_only(quantize, by_row, width):
    clean = uneven(3, width)
    y = quantize(clean.at[1, 2].set(jnp.nan), by_row).dequantize()
    assert np.isnan(y[1]).all()
    np.testing.assert_array_equal(y[::2], jq.fake_quantize(clean, by_row)[::2])


def test_nan_with_a_given_scale_takes_zeros_code_but_survives_fake_quantize(quantize):
    x, given = jnp.array([1.0, jnp.nan]), {"scale": 0.5, "zero_point": 9}
    assert quantize(x, AFFINE, **given).values.tolist() == [11, 9]
    np.testing.assert_array_equal(jq.fake_quantize(x, AFFINE, **given), x)


@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0)])
@pytest.mark.parametrize("options", [{}, {"reduce_axis": 0}, {"reduce_axis": 0, "group_size": 2}])
def test_empty_arrays(quantize, shape, options):
    assert quantize(jnp.zeros(shape), jq.Scheme(**options)).dequantize().shape == shape


def test_scalars(quantize):
    q = quantize(jnp.float32(-2.5))
    assert (q.shape, q.values.item()) == ((), -127)
    assert float(q) == pytest.approx(-2.5)


def test_float64_keeps_its_dtype():
    with jax.enable_x64():
        q = jq.quantize(jnp.array([[1.0, -0.25]], jnp.float64))
        assert q.dequantize().dtype == (q @ jnp.ones((2, 3))).dtype == jnp.float64
        assert q.values.tolist() == [[127, -32]]


@pytest.mark.parametrize("bad", [0.0, -1.0, np.inf, np.nan])
def test_a_traced_bad_scale_gives_nan(bad):
    for fn in (jq.quantize, jq.fake_quantize):
        out = jax.jit(lambda scale, fn=fn: fn(jnp.ones(3), scale=scale))(bad)
        assert np.isnan(out).all()


def test_a_traced_zero_point_out_of_range_gives_nan():
    fn = jax.jit(lambda zero: jq.quantize(jnp.ones(3), AFFINE, scale=1.0, zero_point=zero))
    assert np.isnan(fn(200)).all()
    assert fn(100).values.tolist() == [101] * 3


def test_stochastic_rounding_is_unbiased_and_leaves_the_grid_alone():
    x = jnp.broadcast_to(jnp.array([0.3, -7.85, 100.0]), (40_000, 3))
    y = jq.quantize(x, scale=1.0, key=jax.random.key(0)).dequantize()
    np.testing.assert_allclose(y.mean(0), x[0], atol=4 * 0.5 / 200)
    assert [np.unique(column).tolist() for column in y.T] == [[0, 1], [-8, -7], [100]]
    np.testing.assert_array_equal(jq.fake_quantize(x, scale=1.0, key=jax.random.key(0)), y)


X = np.ones((2, 3), np.float32)
CODES = np.ones((2, 3), np.int8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jq.quantize(jnp.arange(3)), "dtype int32.*astype"),
        (lambda: jq.quantize(X.astype(np.complex64)), "complex64.*imaginary"),
        (lambda: jq.quantize({"w": X}), "dict.*quantize_params"),
        (lambda: jq.quantize(X, "int8"), "must be a Scheme"),
        (lambda: jq.quantize(X, key=0), "PRNG key"),
        (lambda: jq.quantize(X, jq.Scheme(reduce_axis=2)), r"reduce_axis=2.*\(2, 3\).*-2 to 1"),
        (lambda: jq.quantize(X, jq.Scheme(reduce_axis=(0, -2))), "twice"),
        (lambda: jq.quantize(X, jq.Scheme(reduce_axis="contracting")), "only in a Rule"),
        (lambda: jq.quantize(X, PER_ROW, scale=np.ones(2)), r"shape \(2,\).*needs \(2, 1\)"),
        (lambda: jq.quantize(X, scale=0.0), "holds 0.0.*positive"),
        (lambda: jax.jit(lambda x: jq.quantize(x, scale=-2.0))(X), "holds -2.0.*positive"),
        (lambda: jq.quantize(X, scale=1.0, zero_point=0), "symmetric=False"),
        (lambda: jq.quantize(X, AFFINE, scale=1.0), "Pass zero_point"),
        (lambda: jq.quantize(X, AFFINE, zero_point=1), "without a scale"),
        (lambda: jq.quantize(X, AFFINE, scale=1.0, zero_point=128), "128.*-128 to 127"),
        (lambda: jq.quantize(X, AFFINE, scale=1.0, zero_point=0.5), "0.5.*whole"),
        (lambda: jq.QArray.from_codes([200], jq.Scheme(), scale=1.0), "200.*-128 to 127"),
        (lambda: jq.QArray.from_codes(CODES, jq.Scheme(), scale=np.inf), "inf.*finite"),
        (lambda: jq.QArray.from_codes(CODES, jq.Scheme(), scale=1, dtype="int8"), "float type"),
        (lambda: jq.Scheme("int7"), "'int7'.*'int8'"),
        (lambda: jq.Scheme("uint8"), "symmetric=False"),
        (lambda: jq.Scheme(group_size=4), "reduce_axis=0"),
        (lambda: jq.Scheme(reduce_axis=0, group_size=0), "positive integer"),
        (lambda: jq.Scheme(reduce_axis=1.5), "1.5"),
        (lambda: jq.Scheme(calibration="minmax"), "MinMax"),
    ],
)
def test_bad_input_names_the_value_and_the_fix(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
