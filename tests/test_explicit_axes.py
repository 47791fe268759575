"""What only a mesh with explicit axes has: changes of its axes' types, and deferred sums."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax, reshard
from jax.sharding import AxisType, auto_axes
from meshes import gathered_elements, mesh_of
from oracles import PER_ROW, assert_close, decoded, uneven

import jaxquant as jq

X, W = np.asarray(uneven(4, 64)), np.asarray(uneven(64, 32))
REDUCED = P(reduced={"x"})


@pytest.fixture(autouse=True)
def mesh():
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        yield


def product(w, x):
    return x @ w


def unreduced(w, x):
    return reshard(jnp.dot(x, w, out_sharding=P(unreduced={"x"})), P())


def reduced(w, x):
    return x @ reshard(w, REDUCED)


def automatic(w, x):
    return auto_axes(product, out_sharding=P())(w, x)


@pytest.mark.parametrize(
    ("layer", "w_spec", "x_spec", "recipe"),
    [
        (unreduced, P("x"), P(None, "x"), "w8"),
        (unreduced, P("x"), P(None, "x"), "w8a8"),
        (reduced, P(), P("x"), "w8a8"),
        (product, REDUCED, P("x"), "w4"),
        (automatic, P(None, "x"), P(), "w4a8"),
    ],
)
def test_a_product_and_its_qat_gradients(layer, w_spec, x_spec, recipe):
    w, x = reshard(jnp.asarray(W), w_spec), jax.device_put(X, x_spec)
    q = jq.quantize_params(layer, w, x, recipe=recipe)
    rounded = decoded(jq.quantize(X, PER_ROW) if "a8" in recipe else X)
    assert_close(jax.jit(jq.lift(layer, strict=True))(q, x), rounded @ decoded(q))
    loss, ones = jq.qat(lambda w, x: layer(w, x).sum(), recipe), np.ones((4, 32))
    slopes = reshard(jax.jit(jax.grad(loss, (0, 1)))(w, x), P())
    assert_close(slopes, (rounded.T @ ones, ones @ decoded(q).T))


@pytest.mark.parametrize(
    "multiply",
    [
        jnp.multiply,
        lambda w, other: lax.cond(True, lambda: w * other, lambda: w),
        lambda w, other: lax.scan(lambda w, _: (w * other, None), w, length=1)[0],
    ],
)
def test_a_reduced_weight_is_still_reduced_once_dequantized(multiply):
    fn, q = lambda *pair: reshard(multiply(*reshard(pair, REDUCED)), P()), jq.quantize(W)
    assert_close(jax.jit(jq.lift(fn))(q, W), decoded(q) * W)


@pytest.mark.parametrize(("w_spec", "spec"), [(P("x"), P()), (P(), P("x"))])
def test_a_lookup_may_say_where_its_result_goes(w_spec, spec):
    lookup = lambda w, tokens: w.at[tokens].get(out_sharding=spec)
    tokens = np.array([3, 60, 3, 0], np.int32)
    w, placed = jax.device_put((W, tokens), (w_spec, spec))
    q = jq.quantize_params(lookup, w, placed, recipe="w4")
    compiled = jax.jit(jq.lift(lookup, strict=True)).lower(q, placed).compile()
    assert_close(compiled(q, placed), decoded(q)[tokens])
    assert gathered_elements(compiled) == 0


@pytest.mark.parametrize("layer", [product, automatic])
def test_ranges_are_measured_where_the_inputs_lie(layer):
    qfn, x = jq.qat(layer, "w8a8-static"), jax.device_put(X, P("x"))
    compiled = jax.jit(qfn.init).lower(W, x).compile()
    (ends,) = compiled(W, x)["ranges"].values()
    assert_close(ends.ravel(), np.array([X.min(), X.max()]))
    assert gathered_elements(compiled) == 0


@pytest.mark.parametrize("spec", [P(None, "x"), REDUCED])
def test_scales_are_learned_and_errors_compared(spec):
    w, qfn = reshard(jnp.asarray(W), spec), jq.qat(product, "w8", learn_scales=True)
    state = qfn.init(w, X)
    (scale,) = state["scales"].values()
    assert_close(scale, np.abs(W).max(0, keepdims=True) / 127)
    q = jq.quantize_params(product, w, X, state=state)
    assert_close(reshard(qfn.apply(state, w, X)[0], P()), X @ decoded(q))
    (layer,) = jq.compare(product, w, q, [(X,)]).layers
    assert layer.weight_error == pytest.approx(np.linalg.norm(decoded(q) - W) / np.linalg.norm(W))


def test_an_unreduced_output_is_compared_as_its_sum():
    layer = lambda w, x: jnp.dot(x, w, out_sharding=P(unreduced={"x"}))
    w, x = jax.device_put((W, X), (P("x"), P(None, "x")))
    q = jq.quantize_params(layer, w, x)
    noise = np.sum((X @ (decoded(q) - W)) ** 2) / np.sum((X @ W) ** 2)
    assert jq.compare(layer, w, q, [(x,)]).snr_db == pytest.approx(-10 * np.log10(noise), 1e-3)


def test_adapters_are_split_as_their_weight_is():
    q = jq.quantize_params(product, jax.device_put(W, P(None, "x")), X, recipe="w4")
    adapted = jq.add_adapters(q, rank=2, key=jax.random.key(0))
    wanted = jax.tree.leaves(jq.leaf_shardings(adapted, q.sharding))
    for leaf, sharding in zip(jax.tree.leaves(adapted), wanted, strict=True):
        assert leaf.sharding.is_equivalent_to(sharding, leaf.ndim)
    step = jax.jit(jq.grad(jq.lift(lambda w, x: (product(w, x) ** 2).sum())))
    assert gathered_elements(step.lower(adapted, X).compile()) == 0
