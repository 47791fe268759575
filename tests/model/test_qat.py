import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from oracles import PER_COLUMN, PER_ROW, assert_close, uneven

import jaxquant as jq

X, IDS = uneven(6, 8), jnp.arange(24).reshape(2, 12) * 5 % 11
PARAMS = {"table": uneven(11, 8), "conv": uneven(3, 8, 8) / 4, "stack": uneven(2, 8, 8) / 2}
PRESETS = ["w8", "w8a8", "w8a8-static"]


def model(p, ids):
    x = lax.conv_general_dilated(
        p["table"][ids], p["conv"], (1,), "SAME", None, None, ("NWC", "WIO", "NWC")
    )
    x, _ = lax.scan(jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), None)), x, p["stack"])
    return x @ p["table"].T


def layer(w, x):
    return x @ w


def test_values_and_gradients_equal_those_of_fake_quantize():
    fake = lambda w, x: jq.fake_quantize(x, PER_ROW) @ jq.fake_quantize(w, PER_COLUMN)
    both = lambda fn: jax.jit(jax.value_and_grad(lambda *a: jnp.sin(fn(*a)).sum(), (0, 1)))
    assert_close(both(jq.qat(layer))(uneven(8, 4), X), both(fake)(uneven(8, 4), X))


@pytest.mark.parametrize("recipe", PRESETS)
@pytest.mark.parametrize("learn_scales", [False, True])
def test_what_was_trained_is_what_is_served(recipe, learn_scales):
    qfn, optimizer = jq.qat(model, recipe, learn_scales=learn_scales), optax.sgd(0.3)

    def loss(params, state):
        logits, state = qfn.apply(state, params, IDS)
        return optax.softmax_cross_entropy_with_integer_labels(logits, IDS).mean(), state

    @jax.jit
    @chex.assert_max_traces(1)
    def step(params, state):
        (value, state), grads = jax.value_and_grad(loss, (0, 1), has_aux=True)(params, state)
        updates, _ = optimizer.update(grads, optimizer.init(grads))
        return value, optax.apply_updates((params, state), updates)

    chex.clear_trace_counter()
    params, state, losses = PARAMS, qfn.init(PARAMS, IDS), []
    for _ in range(30):
        value, (params, state) = step(params, state)
        losses.append(value)
    assert losses[-1] < 0.7 * losses[0]

    served = jq.quantize_params(model, params, IDS, recipe=recipe, state=state)
    assert_close(jq.lift(model)(served, IDS), qfn.apply(state, params, IDS)[0])
    spy = jq.qat(lambda p, ids: (model(p, ids), p), recipe, learn_scales=learn_scales)
    (_, seen), _ = jax.jit(spy.apply)(state, params, IDS)
    chex.assert_trees_all_equal(seen, jq.dequantize(served))


def test_the_model_is_traced_once_a_call():
    chex.clear_trace_counter()
    counted = chex.assert_max_traces(layer, n=1)
    assert_close(jax.jit(jq.qat(counted, "w8"))(jnp.eye(8), X), X)


def test_ranges_are_moving_averages_that_skip_bad_batches():
    qfn, w = jq.qat(lambda p, x: x @ p["w"], "w8a8-static"), {"w": uneven(8, 4)}
    apply, ends = jax.jit(qfn.apply), np.array([X.min(), X.max()])
    state, expected = qfn.init(w, X * 0), 0
    for step in range(1, 40):
        state = apply(state, w, X * step)[1]
        expected += max(1 / step, 0.05) * (ends * step - expected)
    assert_close(state["ranges"]["w"].ravel(), expected)
    chex.assert_trees_all_equal(apply(state, w, X * jnp.inf)[1], state)


def test_a_learned_scale_has_the_published_gradient():
    """Esser et al., Learned Step Size Quantization (2020)."""
    qfn, w = jq.qat(lambda p, x: (x @ p["w"]).sum(), "w8", learn_scales=True), uneven(8, 4)
    scale = qfn.init({"w": w}, X)["scales"]["w"] * 0.7
    gradient = jax.grad(lambda s: qfn.apply({"scales": {"w": s}}, {"w": w}, X)[0])(scale)
    steps = np.float64(w) / np.float64(scale)
    slope = np.where(abs(steps) < 127.5, steps.round() - steps, np.sign(steps) * 127)
    assert_close(gradient[0], np.float64(X).sum(0) @ slope / np.sqrt(8 * 127), 1e-4)


@pytest.mark.parametrize("symmetric", [True, False])
def test_weights_that_start_at_zero_get_a_usable_scale(symmetric):
    rule = jq.Rule("*", weight=jq.Scheme(symmetric=symmetric, reduce_axis="contracting"))
    qfn, later = jq.qat(layer, rule, learn_scales=True), uneven(8, 4) / 5
    assert_close(qfn.apply(qfn.init(later * 0, X), later, jnp.eye(8))[0], later, 0.02)


@pytest.mark.parametrize("recipe", ["w4", "nf4", jq.Rule("*", weight=jq.Scheme())])
def test_the_range_for_zeros_follows_the_layers_inputs_and_not_its_groups(recipe):
    qfn, x = jq.qat(layer, recipe, learn_scales=True), np.eye(256, dtype=np.float32)
    later = np.random.default_rng(0).uniform(-0.1, 0.1, (256, 64)).astype(np.float32)
    out = qfn.apply(qfn.init(later * 0, x), later, x)[0]
    assert np.abs(out - later).max() < 0.02


def test_stochastic_rounding_is_unbiased():
    qfn, w = jq.qat(layer, "w8"), uneven(8, 4)
    keys = jax.random.split(jax.random.key(0), 10_000)
    draws = jax.vmap(lambda key: qfn.apply({}, w, jnp.eye(8), key=key)[0])(keys)
    errors = (np.float64(draws) - np.float64(w)) / np.float64(jq.quantize(w, PER_COLUMN).scale)
    assert abs(errors).max() < 1.001 and errors.std() > 0.3
    assert abs(errors.mean(0)).max() < 4.5 * 0.5 / 100


@pytest.mark.parametrize("reason", ["not reached", "zeros"])
def test_a_layer_without_a_range_uses_the_batchs(reason):
    model = lambda w, x, on: jax.lax.cond(on, lambda: x @ w, lambda: x[:, :4])
    w, qfn = uneven(8, 4), jq.qat(model, "w8a8-static")
    empty = qfn.init(w, X, False) if reason == "not reached" else qfn.init(w, X * 0, True)
    loss = lambda w, state: (qfn.apply(state, w, X, True)[0] ** 2).sum()
    results = [jax.value_and_grad(loss)(w, state) for state in (empty, qfn.init(w, X, True))]
    jax.tree.map(np.testing.assert_array_equal, *results)
    np.testing.assert_allclose(results[0][0], ((X @ w) ** 2).sum(), rtol=0.02)


def test_a_missing_state_names_the_fix():
    w, qfn = {"w": uneven(8, 4)}, jq.qat(lambda p, x: x @ p["w"], "w8a8-static")
    with pytest.raises(ValueError, match=r"qfn\.init"):
        qfn(w, X)
    with pytest.raises(ValueError, match="no activation range for 'w'"):
        qfn.apply({}, w, X)
    with pytest.raises(ValueError, match=r"never ran.*'w'"):
        jq.quantize_params(qfn.fn, w, X, recipe="w8a8-static", state=qfn.init(w, X * 0))
    with pytest.raises(ValueError, match="Pass the recipe"):
        jq.quantize_params(qfn.fn, w, X, state=qfn.init(w, X))
