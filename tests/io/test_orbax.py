import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import orbax.checkpoint.experimental.v1 as ocp_v1
import pytest
from flax import nnx
from oracles import ALL_FORMATS, assert_same_bits, uneven

import jaxquant as jq

pytestmark = [
    pytest.mark.usefixtures("standard_promotion"),
    pytest.mark.filterwarnings("ignore:Sharding info not provided"),
]
X = uneven(16, 32) * jnp.logspace(-2, 2, 32)[None]
PARAMS = {"up": uneven(32, 64), "down": uneven(64, 8)}
model = lambda p, x: jnp.tanh(x @ p["up"]) @ p["down"]
abstract = lambda tree: jax.tree.map(ocp.utils.to_shape_dtype_struct, tree)


def through(folder, tree, template):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "step", tree, force=True)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "step", template)


def test_every_format_adapters_and_trainable_codes(tmp_path):
    schemes = [
        jq.Scheme(dtype, symmetric=symmetric, reduce_axis=0) for dtype, symmetric in ALL_FORMATS
    ]
    schemes += [jq.Scheme("int4", scale_dtype=dtype) for dtype in ("bfloat16", "float8_e8m0fnu")]
    tree = {
        "formats": [jq.quantize(X[:5], scheme) for scheme in schemes],
        "trained": jq.quantize(X, requires_grad=True),
        "adapted": jq.add_adapters({"w": jq.quantize(X), "b": X[0]}, rank=2, key=jax.random.key(0)),
    }
    assert_same_bits(through(tmp_path, tree, abstract(tree)), tree)


PLAIN = {"dtype": "int4", "reduce_axis": 0, "group_size": 12}


@pytest.mark.parametrize(
    "other",
    [{"dtype": "nf4"}, {"group_size": 13}, {"symmetric": False}, {"scale_dtype": "float16"}],
    ids=str,
)
@pytest.mark.parametrize("swapped", [False, True])
def test_another_scheme_is_an_error_that_shows_both(tmp_path, other, swapped):
    trees = [{"w": jq.quantize(X, jq.Scheme(**options))} for options in (PLAIN, PLAIN | other)]
    with pytest.raises(ValueError, match=r"(?s)scheme\(float32 as .*scheme\(float32 as "):
        through(tmp_path, trees[swapped], abstract(trees[not swapped]))


def test_another_axis_or_input_scheme_is_an_error(tmp_path):
    rows, columns = ({"w": jq.quantize(X[:, :16], jq.Scheme(reduce_axis=a))} for a in (0, 1))
    through(tmp_path, rows, rows)
    with pytest.raises(ValueError, match=r"w has scales of shape \(1, 16\)"):
        jq.load(tmp_path / "step", like=columns)
    inputs = [jq.quantize_params(model, PARAMS, X, recipe=recipe) for recipe in ("w8a8", "w8")]
    with pytest.raises(ValueError, match="inputs int8"):
        through(tmp_path, *inputs)


def test_the_key_that_checkpoints_hold_stays_the_same():
    q = jq.quantize_params(model, PARAMS, X, recipe="w4a8")["up"]
    paths = jax.tree.leaves_with_path(q, is_leaf=lambda x: x is None)
    assert [jax.tree_util.keystr(path, simple=True) for path, _ in paths] == [
        *("values", "scale", "zero_point"),
        "scheme(float32 as int4 symmetric=false group_size=32 scale_dtype=bfloat16; "
        "packed on 0 of 1; inputs int8 reduce_axis=contracting)",
        "_extras",
    ]


def test_a_checkpoint_of_release_0_2_has_no_such_key(tmp_path):
    tree = {"w": jq.quantize(X, jq.Scheme("nf4")), "t": jq.quantize(X, requires_grad=True)}
    names = ("values", "scale", "zero_point", "_tap")
    old = {k: {n: getattr(q, n) for n in names} | {"_extras": None} for k, q in tree.items()}
    through(tmp_path, old, old)
    assert_same_bits(jq.load(tmp_path / "step", like=abstract(tree)), tree)


def sharded():
    mesh = jax.make_mesh((2,), ("m",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    specs = {"up": jax.P("m", None), "down": jax.P(None, "m")}
    return jax.device_put(PARAMS, {k: jax.NamedSharding(mesh, s) for k, s in specs.items()})


@pytest.mark.parametrize("recipe", ["w8a8-static", "w4"])
@pytest.mark.parametrize("make", [lambda: PARAMS, sharded], ids=["one device", "sharded"])
def test_a_template_needs_no_data(tmp_path, recipe, make):
    params = make()
    qparams = jq.quantize_params(model, params, X, recipe=recipe, data=[(X,)])
    template = jq.quantize_params(model, abstract(params), X, recipe=recipe)
    if recipe == "w4":  # Orbax alone cannot know of its channel scales, and says so.
        with pytest.raises(ValueError, match="_extras"):
            through(tmp_path, qparams, template)
        restored = jq.load(tmp_path / "step", like=template)
    else:
        restored = through(tmp_path, qparams, template)
    assert_same_bits(restored, qparams)
    for a, e in zip(jax.tree.leaves(restored), jax.tree.leaves(qparams), strict=True):
        assert a.sharding == e.sharding


def test_a_resumed_qat_run_continues_exactly(tmp_path):
    def start(seed):
        rngs = nnx.Rngs(seed)
        net = nnx.Sequential(nnx.Linear(32, 8, rngs=rngs), nnx.relu, nnx.Linear(8, 2, rngs=rngs))
        net = jq.nnx.qat(net, X, recipe="w8a8-static", learn_scales=True, key=jax.random.key(seed))
        return net, nnx.Optimizer(net, optax.adam(1e-3), wrt=nnx.Param)

    @nnx.jit
    def step(net, optimizer, x):
        optimizer.update(net, nnx.grad(lambda net: (net(x) ** 2).mean())(net))

    first, second = start(0), start(1)
    step(*first, X)
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=ocp.args.StandardSave(nnx.state(first)))
        manager.wait_until_finished()
        nnx.update(second, manager.restore(1, args=ocp.args.StandardRestore(nnx.state(second))))
    assert_same_bits(jq.load(tmp_path / "1", like=nnx.state(second)), nnx.state(first))
    for run in (first, second):
        for factor in (2, 3):
            step(*run, X * factor)
    assert_same_bits(*(nnx.state(jq.nnx.convert(run[0])) for run in (first, second)))
    assert_same_bits(nnx.state(second), nnx.state(first))


@pytest.mark.parametrize("make", [lambda: PARAMS, sharded], ids=["one device", "sharded"])
def test_a_weight_that_was_saved_as_floats_comes_back_so(tmp_path, make):
    params, rules = make(), [jq.Rule("up", None), jq.Rule("*", "w4")]
    saved = jq.quantize_params(model, params, X, recipe=jq.Recipe(*rules))
    through(tmp_path, saved, saved)
    template = jq.quantize_params(model, abstract(params), X, recipe="w4")
    with pytest.warns(UserWarning, match="come back as floats: 'up'"):
        restored = jq.load(tmp_path / "step", like=template)
    assert_same_bits(restored, saved)
    assert restored["up"].sharding.is_equivalent_to(params["up"].sharding, 2)
    narrow = params | {"up": params["up"].astype("bfloat16")}
    with pytest.raises(
        ValueError, match=r"up is float32\[32, 64\], but the template's is bfloat16"
    ):
        jq.load(tmp_path / "step", like=jq.quantize_params(model, narrow, X, recipe="w4"))


def test_a_quantized_nnx_model(tmp_path):
    make = lambda: nnx.Sequential(nnx.Linear(32, 8, rngs=nnx.Rngs(0)))
    qmodel = jq.nnx.quantize(make(), X, recipe="nf4")
    like = jq.nnx.quantize(nnx.eval_shape(make), X, recipe="nf4")
    restored = nnx.merge(nnx.graphdef(like), through(tmp_path, nnx.state(qmodel), nnx.state(like)))
    ocp_v1.save(tmp_path / "v1", nnx.state(qmodel))
    for model in (restored, *(jq.load(tmp_path / name, like=like) for name in ("step", "v1"))):
        np.testing.assert_array_equal(model(X), qmodel(X))
    with pytest.raises(ValueError, match=r"(?s)same recipe.*as nf4"):
        jq.load(tmp_path / "step", like=jq.nnx.quantize(make(), X, recipe="w4a8"))
    with pytest.raises(ValueError, match="one step or item"):
        jq.load(tmp_path, like=like)


def test_learned_scales_refuse_another_format(tmp_path):
    rules = [jq.Rule("*", weight=jq.Scheme(dtype, reduce_axis=0)) for dtype in ("int8", "int4")]
    states = [jq.qat(model, rule, learn_scales=True).init(PARAMS, X) for rule in rules]
    layer = nnx.Linear(32, 8, rngs=nnx.Rngs(0))
    modules = [jq.nnx.qat(layer, X, recipe=rule, learn_scales=True) for rule in rules]
    jq.save(tmp_path / "file", modules[0])
    for attempt in (
        lambda: through(tmp_path, *states),
        lambda: through(tmp_path, *map(nnx.state, modules)),
        lambda: jq.load(tmp_path / "file", like=modules[1]),
        lambda: jq.quantize_params(model, PARAMS, X, recipe=rules[1], state=states[0]),
    ):
        with pytest.raises(ValueError, match="scales learned for int8"):
            attempt()
