import chex
import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from oracles import assert_close, largest_temporary, uneven

import jaxquant as jq

KEY, X = jax.random.key(0), uneven(4, 8)
IDS = jnp.array([1, 0, 2, 1])


@jax.custom_jvp
def custom(x, w):
    return x @ w


custom.defjvp(lambda p, t: (custom(*p), t[0] @ p[1] + p[0] @ t[1]))
LAYERS = {
    "dense": ((8, 6), lambda w, x: x @ w),
    "transposed": ((6, 8), lambda w, x: w @ x.T),
    "heads": ((8, 2, 3), lambda w, x: jnp.einsum("tk,khd->thd", x, w)),
    "reshaped": ((2, 4, 6), lambda w, x: x @ w.reshape(8, 6)[:, 1:4]),
    "broadcast": (
        (8, 6),
        lambda w, x: jnp.einsum("tk,bkn->btn", x, jnp.broadcast_to(w, (2, 8, 6))),
    ),
    "scan": ((3, 8, 8), lambda w, x: lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, w)[0]),
    "experts": ((3, 8, 6), lambda w, x: jnp.einsum("tk,tkn->tn", x, w[IDS])),
    "tied": ((5, 8), lambda w, x: (jnp.take(w, IDS, axis=0) + x) @ w.T),
    "conv": ((6, 8, 2), lambda w, x: lax.conv(x.T[None], w, (1,), "SAME")),
    "custom derivative": ((8, 6), lambda w, x: custom(x, w)),
    "concatenated": ((8, 6), lambda w, x: x @ jnp.concatenate([w, w], 1)),
    "rolled": ((3, 8, 6), lambda w, x: x @ jnp.roll(w, 1, 0)[0]),
}


def perturbed(tree):
    return jq.apply_updates(tree, jax.tree.map(lambda p: uneven(*p.shape) / 4, jq.trainable(tree)))


@pytest.mark.parametrize(
    ("name", "recipe"), [*((name, "w8") for name in LAYERS), ("scan", "w4"), ("conv", "w4")]
)
def test_values_and_gradients_equal_those_of_the_summed_weight(name, recipe):
    shape, fn = LAYERS[name]
    base = jq.quantize_params(fn, uneven(*shape), X, recipe=recipe)
    adapted = jq.add_adapters(base, rank=2, key=KEY)
    assert_close(jq.lift(fn)(adapted, X), jq.lift(fn)(base, X))
    adapted = perturbed(adapted)
    summed = lambda factors: base.dequantize() + (factors["a"] * factors["b"]).sum(-1)
    loss = lambda w: jnp.sin(fn(w, X)).sum()
    expected = jax.value_and_grad(lambda factors: loss(summed(factors)))(jq.trainable(adapted))
    assert_close(jax.jit(jq.value_and_grad(jq.lift(loss)))(adapted), expected, 1e-4)
    merged = jq.merge_adapters(adapted)
    assert jax.tree.structure(merged) == jax.tree.structure(base)
    assert (abs(merged - summed(jq.trainable(adapted))) <= 0.501 * merged.scale.astype(float)).all()


def test_adapted_layers_are_concatenated_as_codes_unless_their_ranks_differ():
    shape, fn = LAYERS["rolled"]
    base = jq.quantize_params(fn, uneven(*shape), X)
    one, two = (perturbed(jq.add_adapters(base, rank=rank, key=KEY)) for rank in (1, 2))
    for parts, kept in [([two, two], True), ([one, two], False), ([base, two], False)]:
        joined = jq.lift(jnp.concat)(parts)
        assert isinstance(joined, jq.QArray) == kept
        assert_close(jq.dequantize(joined), jnp.concat(jq.dequantize(parts)))


def model(p, x):
    return jnp.tanh(x @ p["up"] + p["bias"][None]) @ p["down"]


PARAMS = {"up": uneven(8, 16), "bias": uneven(16), "down": uneven(16, 3)}


@pytest.mark.parametrize("recipe", ["w8", "w8a8"])
def test_only_adapters_train(standard_promotion, recipe):
    base = jq.quantize_params(model, PARAMS, X, recipe=recipe)
    params, optimizer = jq.add_adapters(base, rank=2, key=KEY, match="down"), optax.adamw(0.05)
    shapes = {"up": None, "bias": None, "down": {"a": (16, 1, 2), "b": (1, 3, 2)}}
    assert jax.tree.map(jnp.shape, jq.trainable(params)) == shapes
    loss = jq.lift(lambda p: (model(p, X) ** 2).mean(), strict=True)

    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(jq.grad(loss)(params), state, jq.trainable(params))
        return jq.apply_updates(params, updates), state

    state = optimizer.init(jq.trainable(params))
    for _ in range(60):
        params, state = step(params, state)
    merged = jq.merge_adapters(params)
    assert max(loss(params), loss(merged)) < loss(base) / 5
    chex.assert_trees_all_equal(
        (params["down"].values, merged["up"], merged["bias"]),
        (base["down"].values, base["up"], base["bias"]),
    )


def test_the_backward_pass_keeps_no_float_weight(kernel):
    fn = lambda ws, x: (jnp.tanh(jnp.tanh(x @ ws[0]) @ ws[1].T) @ ws[2]).sum()
    x, ws = uneven(2, 2048), [jnp.ones((2048, 2048)) * i for i in (1, 2, 3)]
    params = jq.add_adapters(jq.quantize_params(fn, ws, x), rank=4, key=KEY)
    assert largest_temporary(jq.grad(jq.lift(fn)), params, x) < ws[0].nbytes / 2


@pytest.mark.parametrize("recipe", ["w8", "w4"])
def test_a_lookup_does_not_copy_a_factor_for_each_token(recipe):
    lookup = lambda w, ids: jnp.take(w, ids, axis=0, fill_value=2.0)
    ids = jnp.arange(64).reshape(4, 16)
    q = jq.quantize_params(lookup, uneven(50, 128), ids, recipe=recipe)
    q = perturbed(jq.add_adapters(q, rank=32, key=KEY))
    assert_close(jax.jit(jq.lift(lookup))(q, ids), lookup(q.dequantize(), ids))
    assert largest_temporary(jq.lift(lookup), q, ids) < 4 * ids.size * 128 * 8


def test_a_convolution_saves_only_codes_for_its_backward_pass():
    shape, fn = LAYERS["conv"]
    params = jq.add_adapters(jq.quantize_params(fn, uneven(*shape), X), rank=1, key=KEY)
    saved = jax.tree.leaves(jax.vjp(lambda x: jq.lift(fn)(params, x), X)[1])
    assert [leaf.dtype for leaf in saved if leaf.shape == shape] == [jnp.int8]


def test_mistakes_name_the_fix():
    base = jq.quantize_params(model, PARAMS, X)
    for tree, options, message in [
        (PARAMS, {}, "Quantize the model first"),
        (base, {"rank": 0}, "positive integer"),
        (base, {"match": "dwon"}, "nearest paths are: 'down'"),
        (jq.add_adapters(base, rank=1, key=KEY), {}, "merge_adapters"),
    ]:
        with pytest.raises(ValueError, match=message):
            jq.add_adapters(tree, **{"rank": 2, "key": KEY, **options})
