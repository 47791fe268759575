import collections
import dataclasses
import json

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors
import safetensors.numpy
from flax import nnx
from hypothesis import given, settings
from oracles import ALL_FORMATS, SCALE_DTYPES, assert_same_bits, qarrays, uneven

import jaxquant as jq

X = uneven(16, 32)
model = lambda p, x: jnp.tanh(x @ p["up"] + p["bias"][None]) @ p["down"]
PARAMS = {"up": uneven(32, 64), "bias": uneven(64), "down": uneven(64, 8)}
abstract = lambda tree: jax.eval_shape(lambda: tree)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints") / "model.safetensors"


def through(path, tree, **options):
    jq.save(path, tree)
    return jq.load(path, **options)


@pytest.mark.parametrize(("index", "format"), list(enumerate(ALL_FORMATS)), ids=str)
def test_every_format_keeps_its_bits_and_its_size(path, index, format):
    options = {"symmetric": format[1], "scale_dtype": SCALE_DTYPES[index % 4]}
    q = jq.quantize(uneven(7, 5), jq.Scheme(format[0], reduce_axis=0, group_size=4, **options))
    loaded = through(path, q)
    assert_same_bits(loaded, q)
    assert loaded.scheme == q.scheme and isinstance(loaded.values, jax.Array)
    stored = safetensors.numpy.load_file(path)
    assert stored["array.values"].tobytes() == np.asarray(q.values).tobytes()
    assert sum(x.nbytes for x in stored.values()) == q.nbytes


@settings(max_examples=15)
@given(qarrays(min_dims=0))
def test_any_layout_comes_back(path, q):
    assert_same_bits(through(path, [q, q.T]), [q, q.T])


def test_sliced_stacked_empty_and_spoilt_arrays(path):
    int4 = jq.Scheme("int4", reduce_axis=0, group_size=2)
    tree = [
        jq.quantize(uneven(8, 6), int4)[2:6],
        jax.vmap(lambda x: jq.quantize(x, int4))(uneven(3, 5, 4)),
        jq.quantize(jnp.zeros((0, 3)), int4),
        jq.quantize(jnp.array([jnp.nan, 1], jnp.bfloat16)),
    ]
    assert_same_bits(through(path, tree), tree)


@pytest.mark.parametrize(
    "recipe", ["w4a8", "w8a8-static", jq.Rule("*", "w8a8-static", method="smoothquant")], ids=str
)
def test_a_model_keeps_its_inputs_schemes_ranges_and_channel_scales(path, recipe):
    x = X * jnp.logspace(-2, 2, 32)[None]
    qparams = jq.quantize_params(model, PARAMS, x, recipe=recipe, data=[(x,)])
    assert (qparams["up"].channel_scale is None) == (recipe == "w8a8-static")
    for like in (None, abstract(PARAMS), jq.quantize_params(model, abstract(PARAMS), x)):
        assert_same_bits(through(path, qparams, like=like), qparams)


def test_trainable_arrays_and_adapters_stay_so(path):
    q = jq.quantize(PARAMS["up"], requires_grad=True)
    loaded = through(path, jax.jit(lambda q: q)(q))
    assert loaded.requires_grad and loaded.nbytes == q.nbytes > path.stat().st_size - 1024
    np.testing.assert_array_equal(jq.grad(lambda q: (q * 3).sum())(loaded), 3)
    adapted = jq.add_adapters(jq.quantize_params(model, PARAMS, X), rank=2, key=jax.random.key(0))
    assert_same_bits(through(path, adapted), adapted)
    assert_same_bits(through(path, adapted, like=PARAMS), adapted)


def test_a_tied_weight_is_stored_once_and_stays_tied(path):
    tied = lambda p, x: x @ p["a"] @ p["b"].T
    qparams = jq.quantize_params(tied, dict.fromkeys("ab", PARAMS["up"]), X)
    loaded = through(path, qparams)
    assert loaded["a"] is loaded["b"]
    assert sorted(safetensors.numpy.load_file(path)) == ["a.scale", "a.values"]


def test_containers_keys_and_plain_values_need_no_template(path):
    tree = {
        "z": [(), [], {}, (None, 1, -0.5, True, "é\ud800", float("inf"))],
        "a/b": jnp.arange(3),
        "a": {"b": jnp.ones(2, bool)},
        "__metadata__": {3: jnp.float32(2), 1: np.arange(4) + 2**40},
        "keys": [jax.random.split(jax.random.key(1)), jax.random.key(2, impl="rbg")],
        "rare": [jnp.ones(3, dtype) for dtype in ("float8_e5m2", "int4", "complex64", "bfloat16")],
        "strided": np.arange(12, dtype=np.float32).reshape(3, 4).T[::2],
    }
    loaded = through(path, tree)
    assert_same_bits(loaded, tree)
    assert list(loaded) == list(tree) and loaded["z"] == tree["z"]
    assert len(safetensors.numpy.load_file(path)) == 11


def test_other_containers_come_back_as_dicts_or_into_a_template(path):
    state = optax.adam(1e-3).init(PARAMS)
    assert_same_bits(through(path, state)[0]["mu"], state[0].mu)
    assert_same_bits(through(path, state, like=abstract(state)), state)
    ordered = collections.OrderedDict(b=X, a=1)
    assert_same_bits(through(path, ordered, like=ordered), ordered)


def test_an_equinox_module_gets_its_functions_from_the_template(path):
    mlp, call = eqx.nn.MLP(32, 4, 16, 1, key=jax.random.key(0)), lambda m, x: m(x)
    qmlp = jq.quantize_params(call, mlp, X[0])
    np.testing.assert_array_equal(
        *(jq.lift(call)(m, X[0]) for m in (through(path, qmlp, like=mlp), qmlp))
    )
    with pytest.raises(ValueError, match=r"function 'relu'.*like="):
        jq.load(path)


class Net(nnx.Module):
    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.List([nnx.Linear(32, 32, rngs=rngs) for _ in range(2)])
        self.again, self.drop = self.layers[0], nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.again(self.drop(self.layers[1](self.layers[0](x))))


@pytest.mark.parametrize("saved", [lambda model: model, nnx.state], ids=["module", "state"])
def test_any_abstract_nnx_model_becomes_the_one_that_was_saved(path, saved, standard_promotion):
    qmodel = jq.nnx.quantize(Net(1), X, recipe=jq.Rule("layers/1/*", "w4"))
    jq.save(path, {"model": saved(qmodel), "step": 3})
    expected = qmodel(X)
    for like in (nnx.eval_shape(Net), jq.nnx.quantize(nnx.eval_shape(Net), X)):
        loaded = jq.load(path, like={"model": like, "step": 0})
        assert loaded["step"] == 3 and loaded["model"].again is loaded["model"].layers[0]
        np.testing.assert_array_equal(loaded["model"](X), expected)
        assert type(loaded["model"].again.kernel) is nnx.Param


def test_nnx_qat_state_and_adapters(path, standard_promotion):
    train = lambda model: jq.nnx.qat(model, X, recipe="w8a8-static")
    adapt = lambda m: jq.add_adapters(jq.nnx.quantize(m, X), rank=2, key=jax.random.key(0))
    for prepare in (train, adapt):
        saved = prepare(Net(1))
        loaded = through(path, saved, like=prepare(nnx.eval_shape(Net)))
        assert_same_bits(nnx.state(loaded), nnx.state(saved))
        np.testing.assert_array_equal(loaded(X), saved(X))


def test_linen_variables(path, standard_promotion):
    boxed = nn.with_partitioning(nn.initializers.normal(), (None, None))
    module = nn.Sequential([nn.Dense(8, kernel_init=boxed), nn.BatchNorm(True)])
    variables = module.init(jax.random.key(0), X)
    qmodule, qvariables = jq.linen.quantize(module, variables, X, recipe="nf4")
    loaded = through(path, qvariables, like=abstract(variables))
    assert_same_bits(loaded, qvariables)
    np.testing.assert_array_equal(jq.lift(module.apply)(loaded, X), qmodule.apply(qvariables, X))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_template_gives_its_shardings(path, kind):
    mesh = jax.make_mesh(
        (2,), ("m",), (getattr(jax.sharding.AxisType, kind),), devices=jax.devices("cpu")
    )
    specs = {"up": jax.P(None, "m"), "bias": jax.P("m"), "down": jax.P("m", None)}
    sharded = jax.device_put(PARAMS, {k: jax.NamedSharding(mesh, s) for k, s in specs.items()})
    single = jq.quantize_params(model, PARAMS, X, recipe="w4")
    expected = jax.device_put(
        single, jq.leaf_shardings(single, jax.tree.map(lambda x: x.sharding, sharded))
    )
    typed = lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)
    for saved, like in [(single, jax.tree.map(typed, sharded)), (expected, expected)]:
        loaded = through(path, saved, like=like)
        assert_same_bits(loaded, single)
        for a, e in zip(jax.tree.leaves(loaded), jax.tree.leaves(expected), strict=True):
            assert a.sharding == e.sharding


def test_a_mismatch_lists_the_paths(path):
    jq.save(path, {"layer": jq.quantize_params(model, PARAMS, X)})
    like = {"layer": {"up": PARAMS["up"].T, "down": PARAMS["down"].astype("float16"), "gain": 1.0}}
    with pytest.raises(ValueError, match="does not fit") as error:
        jq.load(path, like=like)
    assert str(error.value).splitlines()[1:] == [
        *(
            "Only in the template:",
            "  layer/gain",
            "Only in the file:",
            "  layer/bias",
            "Different:",
        ),
        "  layer/down is float32[64, 8] in the file, and float16[64, 8] in the template",
        "  layer/up is float32[32, 64] in the file, and float32[64, 32] in the template",
    ]


def test_an_ordinary_file_is_a_dict_of_arrays(path):
    arrays = {"h.0.w": np.asarray(X), "b": np.ones(3, jnp.bfloat16), "none": np.ones((0, 2), "f2")}
    safetensors.numpy.save_file(arrays, path, {"format": "pt"})
    assert_same_bits(jq.load(path), arrays)
    nested = {"h": [{"w": arrays.pop("h.0.w")}], **arrays}
    assert_same_bits(jq.load(path, like=nested), nested)


def test_the_metadata_is_json_and_names_the_scheme(path):
    jq.save(path, jq.quantize(X, jq.Scheme("nf4", calibration=jq.Percentile(99))))
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    scheme = json.loads(metadata["jaxquant.tree"])["qarray"]["scheme"]
    assert metadata["jaxquant.format_version"] == "1"
    assert scheme == {"dtype": "nf4", "calibration": {"percentile": 99}}


def test_a_calibrator_that_is_code_is_dropped_only_if_it_has_done_its_work(path):
    scheme = jq.Scheme(calibration=lambda x, axis: (-1.0, 1.0))
    q = jq.quantize(X, scheme)
    loaded = through(path, q)
    np.testing.assert_array_equal(loaded.dequantize(), q.dequantize())
    with pytest.raises(ValueError, match="calibrator was a function"):
        jq.quantize(X, loaded.scheme)
    rule = jq.Rule("*", weight=jq.Scheme(), activation=dataclasses.replace(scheme, reduce_axis=-1))
    with pytest.raises(TypeError, match=r"Cannot save 'down'.*is code"):
        jq.save(path, jq.quantize_params(model, PARAMS, X, recipe=rule))
