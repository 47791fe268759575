from collections.abc import Callable

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from oracles import assert_close, uneven

import jaxquant as jq

pytestmark = pytest.mark.usefixtures("standard_promotion")
KEY, X, IDS = jax.random.key(0), uneven(2, 5, 8), jnp.arange(10).reshape(2, 5)


class Inline(nn.Module):
    fn: Callable

    @nn.compact
    def __call__(self, *args, **kwargs):
        return self.fn(self, *args, **kwargs)


def tied(m, x):
    embed = nn.Embed(11, 8)
    return embed.attend(embed(IDS) + x)


def scanned(m, x):
    layers = nn.scan(
        nn.remat(Inline), variable_axes={"params": 0}, split_rngs={"params": True}, length=3
    )
    return layers(lambda m, x, _: (jnp.tanh(nn.Dense(8)(x)), None))(x, None)[0]


def twice(m, x):
    layer = nn.Dense(8)
    return layer(layer(x))


SHARED = nn.Dense(8)
MODULES = {
    "Dense": nn.Dense(4),
    "DenseGeneral": nn.DenseGeneral((2, 3), axis=(1, 2)),
    "Einsum": nn.Einsum((2, 8, 3), "btk,hkd->bthd"),
    "Conv": nn.Conv(4, (3,), strides=2, feature_group_count=2),
    "ConvTranspose": nn.ConvTranspose(4, (3,), (2,), transpose_kernel=True),
    "Embed": Inline(tied),
    "attention": nn.MultiHeadDotProductAttention(2),
    "LSTM": nn.RNN(nn.LSTMCell(6)),
    "OptimizedLSTM": nn.RNN(nn.OptimizedLSTMCell(6)),
    "GRU": nn.RNN(nn.GRUCell(6)),
    "scan and remat": Inline(scanned),
    "bare": Inline(lambda m, x: x @ m.param("kernel", lambda _: uneven(8, 4))),
    "boxed": nn.Dense(4, kernel_init=nn.with_partitioning(nn.initializers.normal(), (None, "x"))),
    "called twice": Inline(twice),
    "shared": nn.Sequential([SHARED, nn.relu, SHARED]),
}


@pytest.mark.parametrize("name", MODULES)
def test_layers_are_quantized_and_the_original_is_untouched(name):
    module, variables = MODULES[name], jax.jit(MODULES[name].init)(KEY, X)
    before = jax.jit(module.apply)(variables, X)
    qmodule, qvariables = jq.linen.quantize(module, variables, X)
    for path, leaf in jax.tree.leaves_with_path(qvariables, lambda x: isinstance(x, jq.QArray)):
        assert isinstance(leaf, jq.QArray) != ("bias" in str(path))
    assert all(use.quantized for use in jq.explain(qmodule.apply, qvariables, X))
    expected = jax.jit(module.apply)(jq.dequantize(qvariables), X)
    assert_close(jax.jit(qmodule.apply)(qvariables, X), expected)
    np.testing.assert_array_equal(jax.jit(module.apply)(variables, X), before)


@pytest.mark.parametrize("name", MODULES)
def test_layers_train_and_convert(name):
    module, tmodule = MODULES[name], jq.linen.qat(MODULES[name], "w8a8-static")
    variables = jax.jit(tmodule.init)(KEY, X)
    loss = lambda p, m: jnp.sin(m.apply({**variables, "params": p}, X)).sum()
    flat = lambda grads: jnp.concatenate([g.ravel() for g in jax.tree.leaves(grads)])
    gradient = lambda m: flat(jax.jit(jax.grad(lambda p: loss(p, m)))(variables["params"]))
    assert_close(gradient(tmodule), gradient(module), 0.15)
    qmodule, qvariables = jq.linen.convert(tmodule, variables, X)
    assert_close(jax.jit(qmodule.apply)(qvariables, X), jax.jit(tmodule.apply)(variables, X))


def test_the_decode_cache_updates_as_in_the_float_module():
    module = nn.MultiHeadDotProductAttention(2, decode=True)
    qmodule, variables = jq.linen.quantize(module.clone(decode=False), module.init(KEY, X), X)
    qmodule = qmodule.clone(decode=True)
    for t in range(5):
        out, updated = qmodule.apply(variables, X[:, t : t + 1], mutable=["cache"])
        expected = module.apply(jq.dequantize(variables), X[:, t : t + 1], mutable=["cache"])
        assert_close((out, updated), expected)
        variables = {**variables, **updated}
    assert variables["cache"]["cache_index"] == 5


def stateful(m, x, train):
    return nn.Dropout(0.5)(nn.BatchNorm()(nn.Dense(8)(x), not train), not train)


def test_batch_statistics_and_dropout_are_as_in_the_float_module():
    module = Inline(stateful)
    variables = module.init(KEY, X, False)
    qmodule, qvariables = jq.linen.quantize(module, variables, X, kwargs={"train": True})
    options = {"train": True, "rngs": {"dropout": KEY}, "mutable": ["batch_stats"]}
    expected = module.apply(jq.dequantize(qvariables), X, **options)
    assert_close(qmodule.apply(qvariables, X, **options), expected)
    assert_close(jq.linen.qat(module, "w8").apply(variables, X, **options), expected)


class Autoencoder(nn.Module):
    width: int = 4

    def setup(self):
        self.encoder, self.decoder = nn.Dense(self.width), nn.Dense(8)

    def encode(self, x):
        return self.encoder(x)

    def __call__(self, x):
        return self.decoder(self.encode(x))


@pytest.mark.parametrize("method", ["encode", Autoencoder.encode, lambda m, x: m.encoder(x)])
def test_other_methods(method):
    variables = Autoencoder().init(KEY, X)
    qmodule, qvariables = jq.linen.quantize(Autoencoder(), variables, X)
    expected = Autoencoder().apply(jq.dequantize(qvariables), X, method=method)
    assert_close(qmodule.apply(qvariables, X, method=method), expected)
    assert_close(jq.linen.qat(Autoencoder(), "w8").apply(variables, X, method=method), expected)
    assert_close(qmodule.bind(qvariables).encode(X), expected)
    assert qmodule.width == 4


def test_a_wrapped_module_works_as_a_submodule():
    inner = jq.linen.qat(Autoencoder(), "w8a8-static")
    outer = nn.Sequential([inner])
    variables = outer.init(KEY, X)
    own = {name: collection["layers_0"] for name, collection in variables.items()}
    out, updated = outer.apply(variables, 2 * X, mutable=["quantization"])
    expected, state = inner.apply(own, 2 * X, mutable=["quantization"])
    assert_close((out, updated["quantization"]["layers_0"]), (expected, state["quantization"]))


def test_abstract_variables():
    module = Inline(stateful)
    real = module.init(KEY, X, False)
    abstract, concrete = (
        jq.linen.quantize(module, v, X, False)[1] for v in (jax.eval_shape(lambda: real), real)
    )
    assert jax.tree.flatten(abstract) == jax.tree.flatten(jax.eval_shape(lambda v: v, concrete))


@pytest.mark.parametrize("recipe", ["w8", "w8a8", "w8a8-static"])
@pytest.mark.parametrize("learn_scales", [False, True])
def test_qat_with_a_train_state_serves_what_it_trained(recipe, learn_scales):
    tmodule = jq.linen.qat(Autoencoder(8), recipe, learn_scales=learn_scales)
    first = tmodule.init(KEY, X)
    rest = {name: x for name, x in first.items() if name != "params"}
    state = TrainState.create(apply_fn=tmodule.apply, params=first["params"], tx=optax.sgd(0.2))
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(1)
    def step(state, rest):
        def loss(params):
            out, new = state.apply_fn({"params": params, **rest}, X, mutable=["quantization"])
            return ((out - X) ** 2).mean(), new

        (value, rest), grads = jax.value_and_grad(loss, has_aux=True)(state.params)
        return value, state.apply_gradients(grads=grads), rest

    state, losses = state.replace(step=jnp.int32(0)), []
    for _ in range(40):
        value, state, rest = step(state, rest)
        losses.append(value)
    assert losses[-1] < losses[0] / 2
    if "static" in recipe:
        assert rest["quantization"]["batches"]["decoder/kernel"].item() == 41
    variables = {"params": state.params, **rest}
    qmodule, qvariables = jq.linen.convert(tmodule, variables, X)
    assert_close(qmodule.apply(qvariables, X), tmodule.apply(variables, X))
    assert list(qvariables) == ["params"] and list(qvariables["params"]) == ["decoder", "encoder"]


@pytest.mark.parametrize("learn_scales", [False, True])
def test_qat_state_can_start_from_trained_weights(learn_scales):
    trained = jax.tree.map(lambda p: 6 * p, Autoencoder().init(KEY, X))
    tmodule = jq.linen.qat(Autoencoder(), "w8a8-static", learn_scales=learn_scales)
    _, variables = tmodule.apply(trained, X, mutable=True)
    assert jax.tree.structure(variables) == jax.tree.structure(tmodule.init(KEY, X))
    chex.assert_trees_all_equal(variables["params"]["encoder"], trained["params"]["encoder"])
    assert_close(tmodule.apply(variables, X), Autoencoder().apply(trained, X), 0.03)


def test_static_calibration_and_stochastic_rounding():
    module, variables = Autoencoder(), Autoencoder().init(KEY, X)
    qmodule, qvariables = jq.linen.quantize(module, variables, X, recipe="w8a8-static", data=[(X,)])
    assert_close(qmodule.apply(qvariables, X), module.apply(variables, X), 0.03)
    run = lambda seed: jq.linen.qat(module).apply(
        variables, X, rngs={"rounding": jax.random.key(seed)}
    )
    assert (run(0) == run(0)).all() and (run(0) != run(1)).any()


def test_mistakes_name_the_fix():
    module, variables = Autoencoder(), Autoencoder().init(KEY, X)
    for call, message in [
        (lambda: jq.linen.quantize(module, variables["params"], X), "what init returns"),
        (lambda: jq.linen.convert(module, variables, X), "jq.linen.quantize"),
        (lambda: jq.linen.qat(module, "w8a8-static").apply(variables, X), "init makes"),
        (lambda: jq.linen.qat(print), "float Linen module"),
        (lambda: jq.nnx.quantize(module, X), "jq.linen"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_a_recipe_among_the_example_arguments_is_pointed_out():
    class Optional(nn.Module):
        @nn.compact
        def __call__(self, x, train=False):
            return nn.Dense(8)(x)

    x = jnp.ones((2, 8))
    with pytest.warns(UserWarning, match="as recipe="):
        jq.linen.quantize(Optional(), Optional().init(jax.random.key(0), x), x, "w4")
