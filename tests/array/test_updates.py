import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracles import PER_COLUMN, assert_close, uneven

import jaxquant as jq


def test_a_qarray_trains_with_optax_in_a_step_that_is_traced_once(standard_promotion):
    x, target = uneven(64, 8), uneven(8, 4)
    params = {
        "w": jq.quantize(uneven(8, 4, seed=1), PER_COLUMN, requires_grad=True),
        "frozen": jq.quantize(jnp.eye(4)),
        "b": jnp.ones((1, 4)),
    }
    loss = jq.lift(lambda p: ((x @ p["w"] @ p["frozen"] + p["b"] - x @ target) ** 2).mean())
    optimizer = optax.adamw(optax.cosine_decay_schedule(0.1, 300))

    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(1)
    def step(params, state, key):
        updates, state = optimizer.update(jq.grad(loss)(params), state, jq.trainable(params))
        return jq.apply_updates(params, updates, key=key), state

    trained, state = params, optimizer.init(jq.trainable(params))
    for key in jax.random.split(jax.random.key(0), 300):
        trained, state = step(trained, state, key)
    assert loss(trained) < loss(params) / 100
    assert trained["w"].requires_grad and trained["w"].scheme == PER_COLUMN
    chex.assert_trees_all_equal(trained["frozen"], params["frozen"])


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_an_update_below_half_a_step_survives_only_with_a_key(dtype):
    q = jq.quantize(jnp.full(40_000, 100.0, dtype).at[0].set(127), requires_grad=True)
    update = jnp.full(40_000, 0.1, dtype).at[0].set(0)
    np.testing.assert_array_equal(jq.apply_updates(q, update).values, q.values)
    moved = jq.apply_updates(q, update, key=jax.random.key(0))
    assert moved.dtype == dtype
    assert np.mean(np.asarray(moved.values)[1:]) == pytest.approx(100.1, abs=4 * 0.3 / 200)


def test_requantizing_does_not_clip_again():
    q = jq.quantize(uneven(500), jq.Scheme(calibration=jq.AbsMean()), requires_grad=True)
    assert_close(jq.apply_updates(q, jnp.zeros(500)), q)


def test_an_equinox_module_with_a_function_among_its_leaves():
    model = eqx.nn.MLP(4, 1, 8, 1, key=jax.random.key(0))
    loss = lambda model: model(uneven(4)).sum()
    grads = jq.grad(loss)(model)
    chex.assert_trees_all_close(grads, eqx.filter_grad(loss)(model))
    assert jq.apply_updates(model, grads).activation is model.activation


@pytest.mark.parametrize(("trains", "update"), [(False, jnp.ones(3)), (True, jnp.ones(1))])
def test_an_update_that_does_not_fit_names_the_leaf(trains, update):
    with pytest.raises(ValueError, match=r"params\['w'\].*jq.grad"):
        jq.apply_updates({"w": jq.quantize(jnp.ones(3), requires_grad=trains)}, {"w": update})


@pytest.mark.parametrize("scale_dtype", ["bfloat16", "float16", "float8_e8m0fnu"])
@pytest.mark.parametrize(("dtype", "symmetric"), [("nf4", True), ("int4", False)])
def test_narrow_scales_do_not_drift_under_many_small_updates(dtype, symmetric, scale_dtype):
    scheme = jq.Scheme(
        dtype, symmetric=symmetric, reduce_axis=0, group_size=32, scale_dtype=scale_dtype
    )
    start = jq.quantize(uneven(64, 16), scheme, requires_grad=True)

    def step(q, key):
        change = 1e-5 * jax.random.normal(jax.random.fold_in(key, 7), q.shape)
        return jq.apply_updates(q, change, key=key), None

    end = jax.lax.scan(step, start, jax.random.split(jax.random.key(0), 500))[0]
    assert np.linalg.norm(end - start) < 0.1 * np.linalg.norm(start)
    assert abs(np.abs(end).max(0).mean() / np.abs(start).max(0).mean() - 1) < 0.01
