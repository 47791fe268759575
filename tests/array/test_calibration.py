import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import assert_close, decoded, uneven

import jaxquant as jq

X = np.asarray(uneven(1000, 3))


def scale(calibration, x=X, **options):
    return jq.quantize(x, jq.Scheme(calibration=calibration, **options)).scale


def test_percentile_equals_numpys():
    expected = np.percentile(abs(X), 99, 0, keepdims=True) / 127
    assert_close(scale(jq.Percentile(99), reduce_axis=0), expected)
    span = np.percentile(X, 99) - np.percentile(X, 1)
    assert_close(scale(jq.Percentile(99), symmetric=False).item(), span / 255)


def test_a_short_last_group_is_not_padded():
    expected = [[abs(X[:768, 0]).mean() / 127], [abs(X[768:, 0]).mean() / 127]]
    assert_close(scale(jq.AbsMean(), X[:, :1], reduce_axis=0, group_size=768), np.array(expected))


@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_mse_finds_the_least_error_of_a_fine_search(size):
    x = np.random.default_rng(0).laplace(size=200_000)
    error = lambda step: np.mean((np.clip(np.round(x / step), -127, 127) * step - x) ** 2)
    best = min(map(error, np.linspace(0.3, 1, 141) * abs(x).max() / 127))
    q = jq.quantize(np.float32(x * size), jq.Scheme(calibration=jq.MSE()))
    assert np.mean((decoded(q) / size - x) ** 2) < 1.01 * best < error(abs(x).max() / 127)


def test_a_function_can_calibrate():
    three_sigma = lambda x, axis: (-3 * x.std(axis), 3 * x.std(axis))
    assert_close(scale(three_sigma, reduce_axis=0), 3 * X.std(0, keepdims=True) / 127)


@pytest.mark.parametrize("calibration", [jq.Percentile(90), jq.MSE(), jq.AbsMean()], ids=str)
def test_zero_sparse_and_nan_groups(calibration):
    x = jnp.zeros((3, 100)).at[1, 0].set(1e-3).at[2, 0].set(jnp.nan)
    y = jq.quantize(x, jq.Scheme(reduce_axis=1, calibration=calibration)).dequantize()
    assert not y[0].any() and y[1, 0] > 0 and np.isnan(y[2]).all()


@pytest.mark.parametrize("fn", [jq.quantize, jq.fake_quantize])
def test_clipped_values_get_no_gradient(fn):
    scheme = jq.Scheme(calibration=jq.Percentile(80))
    gradient = jax.grad(lambda x: fn(x, scheme).sum())(X)
    np.testing.assert_array_equal(gradient, abs(np.round(X / scale(scheme.calibration))) <= 127)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jq.Percentile(0.999), "such as 99.9"),
        (lambda: scale(jq.MSE), r"jq.MinMax\(\)"),
        (lambda: scale(lambda x, axis: x.max()), "a pair"),
        (lambda: scale(lambda x, axis: (x, x)), "reduced over"),
    ],
)
def test_bad_calibrators(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
