import subprocess
import sys
import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from oracles import assert_close, uneven

import jaxquant as jq

pytestmark = pytest.mark.usefixtures("standard_promotion")
X, IDS = uneven(2, 5, 8), jnp.arange(10).reshape(2, 5)


class Parts(nnx.Module):
    def __init__(self, fn, **parts):
        self.fn = fn
        for name, part in parts.items():
            setattr(self, name, part)

    def __call__(self, *args, **kwargs):
        return self.fn(self, *args, **kwargs)


def linear(rngs):
    return nnx.Linear(8, 8, rngs=rngs)


def stacked(rngs):
    return nnx.vmap(lambda key: linear(nnx.Rngs(key)))(jax.random.split(rngs(), 3))


def scanned(m, x):
    step = nnx.remat(lambda x, layer: jnp.tanh(layer(x)))
    return nnx.scan(step, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, m.layers)


def sharing(rngs):
    a, b = linear(rngs), linear(rngs)
    b.kernel = a.kernel
    return nnx.Sequential(a, nnx.relu, b)


MODELS = {
    "Linear": linear,
    "LinearGeneral": lambda r: nnx.LinearGeneral((5, 8), (2, 3), axis=(1, 2), rngs=r),
    "Einsum": lambda r: nnx.Einsum("btk,hkd->bthd", (2, 8, 3), (2, 3), rngs=r),
    "Conv": lambda r: nnx.Conv(8, 4, 3, strides=2, feature_group_count=2, rngs=r),
    "ConvTranspose": lambda r: nnx.ConvTranspose(8, 4, 3, 2, transpose_kernel=True, rngs=r),
    "Embed": lambda r: Parts(lambda m, x: m.e.attend(m.e(IDS) + x), e=nnx.Embed(11, 8, rngs=r)),
    "attention": lambda r: nnx.MultiHeadAttention(2, 8, decode=False, rngs=r),
    "LSTM": lambda r: nnx.RNN(nnx.LSTMCell(8, 6, rngs=r)),
    "OptimizedLSTM": lambda r: nnx.RNN(nnx.OptimizedLSTMCell(8, 6, rngs=r)),
    "GRU": lambda r: nnx.RNN(nnx.GRUCell(8, 6, rngs=r)),
    "scan and remat": lambda r: Parts(scanned, layers=stacked(r)),
    "bare": lambda r: Parts(lambda m, x: x @ m.w, w=nnx.Param(uneven(8, 4))),
    "in a list": lambda r: Parts(lambda m, x: x @ m.ws[0], ws=nnx.List([nnx.Param(uneven(8, 4))])),
    "called twice": lambda r: Parts(lambda m, x: m.layer(m.layer(x)), layer=linear(r)),
    "shared": sharing,
}
call = nnx.jit(lambda model, *args: model(*args))


def arrays(model, *filters):
    state = nnx.to_flat_state(nnx.state(model, *filters))
    return {"/".join(map(str, path)): x.get_value() for path, x in state}


def dequantized(model, qmodel):
    twin = nnx.clone(model)
    nnx.update(twin, jq.dequantize(nnx.as_pure(nnx.state(qmodel))))
    return twin


@pytest.mark.parametrize("name", MODELS)
def test_layers_are_quantized_and_the_original_is_untouched(name):
    model = MODELS[name](nnx.Rngs(0))
    before = call(model, X)
    qmodel = jq.nnx.quantize(model, X)
    assert isinstance(qmodel, type(model)) and arrays(qmodel).keys() == arrays(model).keys()
    assert all("bias" in path for path in arrays(qmodel, nnx.Param))
    expected = call(dequantized(model, qmodel), X)
    assert_close(qmodel(X), expected)
    assert_close(call(qmodel, X), expected)
    assert "quantized_dot" in str(jax.make_jaxpr(lambda: nnx.clone(qmodel)(X))()) or "Conv" in name
    assert all(
        isinstance(x, jq.QArray) != ("bias" in p)
        for p, x in arrays(qmodel).items()
        if "rngs" not in p
    )
    np.testing.assert_array_equal(call(model, X), before)


@pytest.mark.parametrize("name", MODELS)
def test_layers_train_and_convert(name):
    model = MODELS[name](nnx.Rngs(0))
    tmodel = jq.nnx.qat(model, X, recipe="w8a8-static")
    gradient = nnx.jit(nnx.grad(lambda m: jnp.sin(m(X)).sum()))
    flat = lambda grads: jnp.concatenate([g.ravel() for g in jax.tree.leaves(grads)])
    assert_close(flat(gradient(tmodel)), flat(gradient(model)), 0.15)
    tmodel.eval()
    assert_close(call(jq.nnx.convert(tmodel), X), call(tmodel, X))
    chex.assert_trees_all_equal(arrays(tmodel, nnx.Param), arrays(model, nnx.Param))


def test_the_decode_cache_updates_as_in_the_float_model():
    model = nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0))
    qmodel = jq.nnx.quantize(model, X)
    twin = dequantized(model, qmodel)
    for m in (qmodel, twin):
        m.init_cache(X.shape)
        m.set_attributes(decode=True)
    for t in range(5):
        run = call if t % 2 else lambda m, x: m(x)
        assert_close(run(qmodel, X[:, t : t + 1]), twin(X[:, t : t + 1]))
    assert_close(arrays(qmodel, nnx.Cache), arrays(twin, nnx.Cache))
    assert qmodel.cache_index[...] == 5


def stateful():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(linear(rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))


@pytest.mark.parametrize("wrap", [jq.nnx.quantize, lambda m, x: jq.nnx.qat(m, x, recipe="w8")])
def test_batch_statistics_and_dropout_follow_train_and_eval(wrap):
    model = stateful()
    wrapped, twin = wrap(model, X), dequantized(model, jq.nnx.quantize(model, X))
    for mode in ("train", "train", "eval", "train"):
        for m in (wrapped, twin):
            getattr(m, mode)()
        assert_close([wrapped(X), call(wrapped, X)], [twin(X), twin(X)])
        assert_close(arrays(wrapped, nnx.BatchStat), arrays(twin, nnx.BatchStat))
    assert not model.layers[1].mean[...].any()


@pytest.mark.filterwarnings("ignore:Using .Module.sow")
def test_rngs_that_are_passed_in_advance_and_sown_values_arrive():
    def fn(m, x, *, rngs):
        m.sow(nnx.Intermediate, "hidden", m.layer(x))
        return m.drop(m.layer(x), rngs=rngs)

    model, rngs = Parts(fn, layer=linear(nnx.Rngs(0)), drop=nnx.Dropout(0.5)), nnx.Rngs(1)
    qmodel = jq.nnx.quantize(model, X, kwargs={"rngs": rngs})
    twin, twin_rngs = dequantized(model, qmodel), nnx.Rngs(1)
    for _ in range(2):
        assert_close(qmodel(X, rngs=rngs), twin(X, rngs=twin_rngs))
    assert_close(qmodel.hidden.get_value(), twin.hidden.get_value())


def test_nnx_capture():
    fn = lambda m, x: (m.sow(nnx.Intermediate, "hidden", m.layer(x)), x)[1]
    model = Parts(fn, layer=linear(nnx.Rngs(0)))
    traced = lambda m, x: m.layer(x)
    qmodel = jq.nnx.quantize(model, X, method=traced)
    captured = lambda m: jax.tree.leaves(nnx.capture(m, nnx.Intermediate)(X)[1])
    assert_close(captured(qmodel), [traced(dequantized(model, qmodel), X)])


class Autoencoder(nnx.Module):
    def __init__(self, rngs):
        self.encoder, self.decoder = nnx.Linear(8, 4, rngs=rngs), nnx.Linear(4, 8, rngs=rngs)

    def encode(self, x):
        return self.encoder(x)

    def decode(self, z):
        return self.decoder(z)


@pytest.mark.parametrize("wrap", [jq.nnx.quantize, jq.nnx.qat])
def test_other_methods_and_submodules(wrap):
    model, both = Autoencoder(nnx.Rngs(0)), lambda m, x: m.decode(m.encode(x))
    wrapped = wrap(model, X, method=both, recipe="w8")
    twin = dequantized(model, jq.nnx.quantize(model, X, method=both))
    assert_close(both(wrapped, X), both(twin, X))
    assert_close(jax.jit(jax.vmap(wrapped.encoder))(X), twin.encode(X))
    with pytest.raises(ValueError, match="method="):
        wrap(model, X)


class Gain(nnx.Param):
    pass


class Chores(Autoencoder):
    def __call__(self, x):
        return self.decode(self.encode(x)) @ self.extra

    def penalty(self):
        return [
            sum((p**2).sum() for p in jax.tree.leaves(nnx.state(self, t)))
            for t in (nnx.Param, Gain)
        ]

    def clip(self):
        self.encoder.kernel[...] = self.encoder.kernel[...].clip(-0.1, 0.1)

    def parts(self):
        return self, self.encoder


class Generator(Autoencoder):
    def __call__(self, x):
        return self.decode(self.encode(x))

    def generate(self, x):
        while abs(x).max() > 0.5:
            x = self(x) / 2
        return x


@pytest.mark.parametrize("wrap", [jq.nnx.quantize, jq.nnx.qat])
def test_methods_that_are_not_plain_forward_passes(wrap):
    model = Chores(nnx.Rngs(0))
    model.extra = Gain(uneven(8, 8))
    wrapped = wrap(model, X, recipe="w8")
    assert_close(wrapped.penalty(), model.penalty(), 0.01)
    assert wrapped.parts() == (wrapped, wrapped.encoder)
    with pytest.raises(TypeError, match="assigns to 'encoder/kernel'"):
        wrapped.clip()
    model = Generator(nnx.Rngs(0))
    twin = dequantized(model, jq.nnx.quantize(model, X))
    assert_close(wrap(model, X, recipe="w8").generate(X), twin.generate(X))


def test_a_weight_that_the_model_assigns_to_stays_float():
    def fn(m, x):
        m.w[...] /= jnp.linalg.norm(x @ m.w)
        return m.layer(x @ m.w)

    model = Parts(fn, w=nnx.Param(uneven(8, 8)), layer=linear(nnx.Rngs(0)))
    with pytest.warns(UserWarning, match="stay float: w"):
        qmodel = jq.nnx.quantize(model, X)
    assert_close([qmodel(X), qmodel.w[...]], [model(X), model.w[...]], 0.01)


def test_spectral_normalization_survives():
    model = nnx.SpectralNorm(linear(nnx.Rngs(0)), rngs=nnx.Rngs(1))
    with warnings.catch_warnings(action="ignore"):
        qmodel = jq.nnx.quantize(model, X)
    assert_close(qmodel(X), model(X), 0.01)


def test_split_merge_and_display(capsys):
    qmodel = jq.nnx.quantize(stateful(), X)
    qmodel.eval()
    graphdef, state = nnx.split(qmodel)
    assert_close(jax.jit(lambda state: nnx.merge(graphdef, state)(X))(state), qmodel(X))
    nnx.display(qmodel)
    assert "QArray" in capsys.readouterr().out


@pytest.mark.parametrize("recipe", ["w8", "w8a8-static"])
def test_an_abstract_model_takes_a_real_ones_state(recipe):
    data = {"data": [(X,)]} if "static" in recipe else {}
    real = jq.nnx.quantize(stateful(), X, recipe=recipe, **data)
    abstract = jq.nnx.quantize(nnx.eval_shape(stateful), X, recipe=recipe)
    graphdef, template = nnx.split(abstract)
    assert all(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(template))
    restored = jax.tree.unflatten(jax.tree.structure(template), jax.tree.leaves(nnx.state(real)))
    assert_close(nnx.merge(graphdef, restored)(X), real(X))
    tmodel = jq.nnx.qat(nnx.eval_shape(stateful), X, recipe=recipe)
    assert arrays(tmodel).keys() == arrays(jq.nnx.qat(stateful(), X, recipe=recipe)).keys()


def train(model, steps=40):
    optimizer = nnx.Optimizer(model, optax.adam(0.02), wrt=nnx.Param)
    chex.clear_trace_counter()

    @nnx.jit
    @chex.assert_max_traces(1)
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda m: ((m(X) - X) ** 2).mean())(model)
        optimizer.update(model, grads)
        return loss

    losses = [step(model, optimizer) for _ in range(steps)]
    assert losses[-1] < losses[0] / 2
    return optimizer


@pytest.mark.parametrize(
    "options",
    [
        *({"recipe": recipe} for recipe in ("w8", "w8a8", "w8a8-static")),
        {"learn_scales": True},
        {"key": jax.random.key(0)},
    ],
    ids=lambda options: str(*options),
)
def test_qat_with_an_optimizer_serves_what_it_trained(options):
    tmodel = jq.nnx.qat(sharing(nnx.Rngs(0)), X, **options)
    train(tmodel)
    assert ("key" in options) == (tmodel(X) != tmodel(X)).any()
    tmodel.eval()
    qmodel = jq.nnx.convert(tmodel)
    assert_close(qmodel(X), tmodel(X))
    assert list(arrays(qmodel)) == ["layers/0/bias", "layers/0/kernel", "layers/2/bias"]


def test_ranges_update_in_training_only():
    tmodel = jq.nnx.qat(linear(nnx.Rngs(0)), X, recipe="w8a8-static")
    ends = lambda: (
        arrays(tmodel)["quantization/kernel/ranges"].ravel() / jnp.array([X.min(), X.max()])
    )
    call(tmodel, 3 * X)
    assert_close(ends(), np.array([2, 2]))
    nnx.view(tmodel, use_running_average=True)(9 * X)
    nnx.view(tmodel, deterministic=True)(9 * X)
    tmodel.eval()
    call(tmodel, 9 * X)
    assert_close(ends(), np.array([2, 2]))


@pytest.mark.parametrize("name", ["called twice", "scan and remat", "shared"])
def test_only_adapters_train_and_they_merge(name):
    base = jq.nnx.quantize(MODELS[name](nnx.Rngs(0)), X)
    model = jq.add_adapters(base, rank=4, key=jax.random.key(0))
    assert_close(model(X), base(X))
    adapters = arrays(model, nnx.Param)
    assert [path[-2:] for path in adapters] == ["/a", "/b"]
    moments = [x for x in jax.tree.leaves(nnx.state(train(model))) if x.ndim]
    assert len(moments) == 2 * len(adapters)
    chex.assert_trees_all_equal(arrays(model, nnx.Not(nnx.Param)), arrays(base))
    merged = jq.merge_adapters(model)
    assert nnx.graphdef(merged) == nnx.graphdef(base)
    assert_close(merged(X), model(X), 0.05)


def test_lift_refuses_to_lose_an_update():
    fn = lambda model, x: model(x)
    with pytest.raises(TypeError, match=r"layers/1/mean.*jq.nnx.quantize"):
        jq.lift(fn)(jq.quantize_params(fn, stateful(), X), X)


def test_flax_loads_on_first_use():
    script = (
        "import sys, jaxquant as jq; print('flax' in sys.modules, jq.nnx and 'flax' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False True\n"


@pytest.mark.parametrize(("wrap", "default"), [(jq.nnx.quantize, "w8"), (jq.nnx.qat, "w8a8")])
def test_a_recipe_among_the_example_arguments_is_pointed_out(wrap, default):
    model = Parts(lambda m, x, train=False: m.layer(x), layer=linear(nnx.Rngs(0)))
    with pytest.warns(UserWarning, match=f"the recipe is '{default}'. Pass it as recipe="):
        wrap(model, X, "W4")
    with pytest.warns(UserWarning, match="as recipe="), pytest.raises(TypeError):
        wrap(model, "w4", X, X)
    with pytest.warns(UserWarning, match="a Scheme as recipe=jq.Rule"):
        wrap(model, X, jq.Scheme("int4"))


@pytest.mark.parametrize("wrap", [jq.nnx.quantize, jq.nnx.qat])
def test_a_missing_example_input_is_explained(wrap):
    with pytest.raises(TypeError, match="given the 0 example arguments"):
        wrap(linear(nnx.Rngs(0)))


@pytest.mark.parametrize("wrap", [jq.nnx.quantize, jq.nnx.qat])
def test_a_warning_points_at_the_callers_line(wrap):
    with pytest.warns(UserWarning, match="Nothing was quantized") as caught:
        wrap(Parts(lambda m, x: x), X)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("wrap", [jq.nnx.quantize, jq.nnx.qat])
def test_a_class_or_a_quantized_module_is_pointed_out(wrap):
    with pytest.raises(TypeError, match="Linear is a class"):
        wrap(nnx.Linear, X)
    with pytest.warns(UserWarning, match="quantized already"):
        wrap(jq.nnx.quantize(linear(nnx.Rngs(0)), X), X)
