import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from oracles import PER_ROW, assert_close, decoded, uneven

import jaxquant as jq

X = uneven(3, 4)


def test_the_gradient_passes_straight_through():
    np.testing.assert_array_equal(jax.grad(lambda x: (jq.quantize(x) * 3).sum())(X), X * 0 + 3)


def test_a_trainable_qarray_gets_a_float_gradient_and_a_frozen_one_none():
    a, b = jq.quantize(X, requires_grad=True), jq.quantize(uneven(3, 4, seed=1))
    loss = lambda tree, c: ((tree["a"] * tree["b"]).sum() * c, "aux")
    (value, aux), (grads, d_c) = jq.value_and_grad(loss, (0, 1), has_aux=True)(
        {"a": a, "b": b}, 1.0
    )
    np.testing.assert_array_equal(grads["a"], b.dequantize())
    assert grads["b"] is None and aux == "aux"
    assert_close([value, d_c], [(decoded(a) * decoded(b)).sum()] * 2)


@pytest.mark.parametrize("fn", [jq.fake_quantize, lambda x, **given: jq.quantize(x, **given) * 1])
def test_clipped_codes_stop_the_gradient_and_a_given_scale_gets_lsqs(fn):
    x = jnp.array([-127.6, -127.0, 0.25, 127.4, 127.6]) * 0.5
    d_x, d_scale = jax.jacrev(lambda x, scale: fn(x, scale=scale), (0, 1))(x, 0.5)
    assert d_x.diagonal().tolist() == [0, 1, 1, 1, 0]
    np.testing.assert_allclose(d_scale, [-127, 0, -0.25, -0.4, 127], atol=1e-4)


def test_grouped_scales_collect_their_own_gradients():
    scheme, codes = jq.Scheme(reduce_axis=0, group_size=2), jnp.array([1, 2, 3, 4, 5], jnp.int8)
    wrap = lambda scale: jq.QArray.from_codes(codes, scheme, scale=scale)
    assert jax.grad(lambda s: wrap(s).sum())(jnp.ones(3)).tolist() == [3, 7, 5]
    assert jax.grad(lambda s: wrap(s).with_grad(True).sum())(jnp.ones(3)).tolist() == [3, 7, 5]


def test_second_derivatives():
    expected = np.diag(6 * np.asarray(jq.fake_quantize(X[0])))
    assert_close(jax.hessian(lambda x: (jq.fake_quantize(x) ** 3).sum())(X[0]), expected)
    assert_close(jax.jacrev(jax.grad(lambda x: (jq.quantize(x) ** 3).sum()))(X[0]), expected)


@pytest.mark.parametrize("stop", [lax.stop_gradient, lambda q: q.with_grad(False)])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_stopping_the_gradient_gives_zeros(stop, wrap):
    assert not jax.grad(wrap(lambda x: stop(jq.quantize(x)).sum()))(X).any()


def test_quantizing_inside_an_eager_shard_map():
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    for fn in (lambda x: jq.quantize(x, PER_ROW) * 1, lambda x: jq.fake_quantize(x, PER_ROW)):
        mapped = jax.shard_map(fn, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
        assert_close(mapped(X.T), jq.fake_quantize(X.T, PER_ROW))
        assert (jax.grad(lambda x, mapped=mapped: mapped(x).sum())(X.T) == 1).all()


def test_a_lost_gradient_is_an_error_that_names_the_fix():
    with pytest.raises(TypeError, match="requires_grad=True"):
        jax.grad(jax.jit(lambda x: jax.jit(lambda q: q.sum())(jq.quantize(x))))(X)


@pytest.mark.parametrize(
    "use",
    [
        lambda q: q.T.reshape(-1, 2, 3)[1] * 2,
        lambda q: q[jnp.array([0, 0, 2])].astype(jnp.bfloat16).astype(jnp.float32) * 2,
        lambda q: q @ X.T,
        lambda q: jq.matmul(X, q.T),
        lambda q: lax.scan(lambda c, _: (q * c, None), X, None, length=2)[0],
        jq.lift(lambda w: lax.scan(lambda c, row: (c * (row @ X[0]), None), 1.0, w)[0]),
    ],
)
def test_the_gradient_survives_operations_inside_jit(use):
    loss = lambda fn: jax.grad(jax.jit(lambda x: use(fn(x, PER_ROW)).sum()))(X)
    assert_close(loss(jq.quantize), loss(jq.fake_quantize))


def test_gradients_per_example_are_not_summed():
    q, xs = jq.quantize(X, requires_grad=True), uneven(5, 3, 4)
    assert_close(jax.vmap(jq.grad(lambda q, x: (q * x).sum()), (None, 0))(q, xs), xs)
    assert_close(jax.grad(lambda x: jax.vmap(lambda a, b: jq.quantize(a) * b)(x, xs).sum())(xs), xs)
