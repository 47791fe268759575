import os
import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding
from meshes import gathered_elements, mesh_of, on
from oracles import assert_close, chain, decoded, largest_temporary, uneven

import jaxquant as jq

X = uneven(4, 256)
PARAMS = {"up": uneven(256, 128) / 8, "down": uneven(2, 128, 128) / 8, "bias": uneven(128)}
# As in tensor parallelism: `up` along its outputs, and `down` along the axis that is summed.
SPECS = {"up": P(None, "x"), "down": P(None, "x", None), "bias": P()}
each_kind = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])


def model(p, x, kind=AxisType.Auto):
    def layer(x, w):
        where = {"out_sharding": P(None, "x")} if kind == AxisType.Explicit else {}
        return jnp.tanh(jnp.dot(x, w, **where)), None

    return lax.scan(layer, x @ p["up"] + p["bias"][None], p["down"])[0]


@each_kind
@pytest.mark.parametrize("recipe", ["w8", "w8a8", "w4a8", "nf4", "fp8"])
def test_sharded_parameters_stay_sharded_and_give_the_same_result(recipe, kind):
    mesh, fn = mesh_of(kind), lambda p, x: model(p, x, kind)
    single = jq.quantize_params(model, PARAMS, X, recipe=recipe)
    expected = jax.jit(jq.lift(model))(single, X)
    with jax.set_mesh(mesh):
        qparams = jq.quantize_params(fn, jax.device_put(PARAMS, on(mesh, SPECS)), X, recipe=recipe)
        compiled = jax.jit(jq.lift(fn, strict=True)).lower(qparams, X).compile()
        assert_close(compiled(qparams, X), expected, 1e-4)
    assert gathered_elements(compiled) <= X.size
    leaves = [
        jax.tree.leaves(tree)
        for tree in (qparams, single, jq.leaf_shardings(single, on(mesh, SPECS)))
    ]
    for leaf, same, sharding in zip(*leaves, strict=True):
        np.testing.assert_array_equal(leaf, same)
        assert leaf.sharding.is_equivalent_to(sharding, leaf.ndim)
    for name in ("up", "down"):
        assert qparams[name].values.addressable_shards[0].data.size * 2 == single[name].values.size


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 1), reason="XLA converts all layers first")
@pytest.mark.parametrize("recipe", ["w8", "w4"])
def test_sharded_layers_are_widened_one_at_a_time_in_both_passes(recipe):
    w = jax.device_put(uneven(256, 256), on(mesh_of(), P(None, "x")))
    ws = jq.quantize_params(chain, [w] * 8, X, recipe=recipe)
    assert largest_temporary(jax.grad(jq.lift(chain), 1), ws, np.asarray(X)) < 2 * w.nbytes / 2


SIZES = {"b": 2, "t": 4, "d": 64, "q": 3, "h": 4, "k": 64, "H": 32, "K": 8}


@each_kind
@pytest.mark.parametrize(
    ("formula", "split", "recipe"),
    [
        ("td,dqhk->tqhk", "h", "w8a8"),
        ("td,dhk->thk", "k", "w4"),
        ("thk,hkd->td", "k", "w8"),
        ("thk,dhk->td", "k", "nf4"),
        ("tHK,HKd->td", "H", "w4a8"),  # Here the groups lie across the heads.
        ("tHK,HKd->td", "H", "w4"),
        ("tHK,HKd->td", "K", "w4"),
        ("btd,dk->btk", "t", "w8a8"),
    ],
)
def test_any_axis_stays_split_forward_and_backward(formula, split, recipe, kind):
    letters, mesh = re.split(",|->", formula), mesh_of(kind)
    x, w, slope = (uneven(*map(SIZES.get, axes)) for axes in letters)
    x_spec, w_spec, out_spec = (P(*("x" if a == split else None for a in axes)) for axes in letters)
    where = {"out_sharding": out_spec} if kind == AxisType.Explicit else {}
    layer = lambda w, x: jnp.einsum(formula, x, w, **where)

    def both_ways(q, x, slope):
        out, pull = jax.vjp(lambda x: jq.lift(layer, strict=True)(q, x), x)
        return out, *pull(slope)

    with jax.set_mesh(mesh):
        w, *rest = jax.device_put((w, x, slope), on(mesh, (w_spec, x_spec, out_spec)))
        q = jq.quantize_params(layer, w, rest[0], recipe=recipe)
        compiled = jax.jit(both_ways).lower(q, *rest).compile()
        out, d_x = compiled(q, *rest)
    summed = tuple(i for i, a in enumerate(letters[0]) if a not in letters[2])
    rounded = jq.quantize(x, jq.Scheme(reduce_axis=summed)) if "a8" in recipe else x
    assert_close(out, np.einsum(formula, decoded(rounded), decoded(q)))
    assert_close(d_x, np.einsum("{2},{1}->{0}".format(*letters), decoded(slope), decoded(q)))
    assert gathered_elements(compiled) == 0


@pytest.mark.parametrize(
    ("layer", "w_spec", "x_spec"),
    [
        (lambda w, x: jax.vmap(lambda x: x @ w[0])(x), P(), P(None, "x")),
        (lambda w, x: jax.vmap(jax.vmap(jnp.dot), (0, None))(x, w), P("x"), P(None, "x")),
        (lambda w, x: x @ w[1], P("x"), P()),
    ],
)
def test_mapped_and_indexed_axes_stay_split(layer, w_spec, x_spec):
    x, q = uneven(3, 4, 64), jq.quantize(uneven(4, 64, 8), jq.Scheme("int4", reduce_axis=1))
    placed = jax.device_put((q, x), jq.leaf_shardings((q, x), on(mesh_of(), (w_spec, x_spec))))
    compiled = jax.jit(jq.lift(layer, strict=True)).lower(*placed).compile()
    assert_close(compiled(*placed), layer(q.dequantize(), x))
    assert gathered_elements(compiled) == 0


@pytest.mark.parametrize("recipe", ["w8a8", "w4", "w4a8", "nf4"])
@pytest.mark.parametrize(("dtype", "spec"), [("bfloat16", P("x")), ("float16", P(None, "x"))])
def test_cpus_round_a_narrow_product_once_whether_sharded_or_exported(recipe, dtype, spec):
    layer = lambda w, x: x @ w
    x, w = (jax.device_put(a.astype(dtype), jax.devices("cpu")[0]) for a in (X, PARAMS["up"]))
    q = jq.quantize_params(layer, w, x, recipe=recipe)
    rounded = jq.quantize(x.astype("float32"), jq.Scheme(reduce_axis=1)) if "a8" in recipe else x
    expected = (decoded(rounded) @ decoded(q.astype("float32"))).astype(dtype)
    leaves, tree = jax.tree.flatten(q)
    fn = jax.jit(lambda leaves, x: jq.lift(layer)(tree.unflatten(leaves), x))
    shards = jax.device_put(q, jq.leaf_shardings(q, on(mesh_of(), spec)))
    exported = jax.export.export(fn, platforms=["cpu"])(leaves, x)
    for out in (
        fn(leaves, x),
        fn(jax.tree.leaves(shards), np.asarray(x)),
        exported.call(leaves, x),
    ):
        assert np.mean(np.asarray(out) != expected) < 0.02


@each_kind
def test_calibration_and_a_qat_step_on_sharded_parameters(kind):
    mesh, fn = mesh_of(kind), lambda p, x: model(p, x, kind)
    loss = lambda fn: jax.jit(jax.value_and_grad(jq.qat(lambda p, x: (fn(p, x) ** 2).sum(), "w4")))
    expected = loss(model)(PARAMS, X)
    with jax.set_mesh(mesh):
        params = jax.device_put(PARAMS, on(mesh, SPECS))
        compiled = loss(fn).lower(params, X).compile()
        assert_close(compiled(params, X), expected, 1e-4)
        assert gathered_elements(compiled) <= X.size
        recipe = jq.Recipe(jq.Rule("up", "w4"), jq.Rule("down", "w8a8-static"))
        qparams = jq.quantize_params(fn, params, X, recipe=recipe, data=[(X,)])
        out = jax.jit(jq.lift(fn))(qparams, X)
    assert qparams["up"].scale.sharding.spec == P(None, "x")
    assert_close(out, model(PARAMS, X), 0.1)


@pytest.mark.parametrize("recipe", ["w8", "w4", "nf4"])
@pytest.mark.parametrize("inside", [False, True])
def test_shard_map_along_either_axis_inside_or_outside_lift(recipe, inside):
    mesh, params = mesh_of(), {"up": PARAMS["up"], "down": PARAMS["down"][0]}
    specs = {"up": P(None, "x"), "down": P("x", None)}
    whole = lambda p, x: x @ p["up"] @ p["down"]
    part = lambda p, x: lax.psum(whole(p, x), "x")
    qparams = jq.quantize_params(whole, params, X, recipe=recipe)
    with jax.set_mesh(mesh):
        mapped = lambda fn, specs: jax.shard_map(fn, in_specs=(specs, P()), out_specs=P())
        if inside:
            fn = jq.lift(mapped(part, specs), strict=True)
        else:
            fn = mapped(jq.lift(part, strict=True), jq.leaf_shardings(qparams, specs))
        placed = jax.device_put(qparams, jq.leaf_shardings(qparams, on(mesh, specs)))
        compiled = jax.jit(fn).lower(placed, X).compile()
        out = compiled(placed, X)
    assert_close(out, decoded(X) @ decoded(qparams["up"]) @ decoded(qparams["down"]))
    assert gathered_elements(compiled) == 0
    assert ("jaxquant_dot" in compiled.as_text()) == (jq.cpu_kernel() != "portable")


def test_a_cut_inside_a_group_repeats_the_scales_and_one_inside_a_byte_repacks():
    rows = NamedSharding(mesh_of(), P("x"))
    q = jq.quantize(uneven(6, 8), jq.Scheme("int4", reduce_axis=0, group_size=4))
    with pytest.raises(ValueError, match=r"at \['w'\] inside a byte"):
        jq.leaf_shardings({"w": q}, rows)
    moved = q.to_device(rows)
    assert (moved.values.sharding.spec[0], moved.scale.sharding.spec[0]) == ("x", None)
    assert_close(jq.matmul(X[:, :6], moved), decoded(X[:, :6]) @ decoded(q))
    specs = jax.tree.map(lambda sharding: sharding.spec, jq.leaf_shardings(moved, rows))
    with pytest.raises(ValueError, match="whole groups"):
        jax.shard_map(jq.dequantize, mesh=rows.mesh, in_specs=(specs,), out_specs=P("x"))(moved)


@each_kind
def test_cut_groups_are_right_under_jit_and_refused_by_shard_map(kind):
    mesh, layer, x = mesh_of(kind), lambda w, x: x @ w, X[:, :48]
    w, scheme = uneven(48, 8), jq.Scheme("int4", symmetric=False, reduce_axis=0, group_size=16)
    with jax.set_mesh(mesh):
        placed = jax.device_put(w, P("x"))
        q = jq.quantize(placed, scheme)
        slope = jax.jit(
            jax.grad(lambda w: jq.quantize(w, scheme, scale=q.scale, zero_point=q.zero_point).sum())
        )(placed)
        part = jq.lift(lambda w, x: lax.psum(layer(w, x), "x"))
        specs = jq.leaf_shardings(q, P("x")), P(None, "x")
        with pytest.raises(ValueError, match="whole groups"):
            jax.jit(jax.shard_map(part, in_specs=specs, out_specs=P()))(
                *jax.device_put((q, x), specs)
            )
        floats = np.asarray(q)
    np.testing.assert_array_equal(floats, jq.quantize(w, scheme))
    assert np.mean(np.asarray(slope)) > 0.95


def test_abstract_parameters_keep_their_shardings():
    shardings = on(mesh_of(), SPECS)
    abstract = jax.tree.map(
        lambda x, to: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=to), PARAMS, shardings
    )
    qparams = jq.quantize_params(model, abstract, X, recipe="w4")
    assert [x.sharding for x in jax.tree.leaves(qparams)] == jax.tree.leaves(
        jq.leaf_shardings(qparams, shardings)
    )
    assert qparams["down"].scale.sharding.spec == P(None, "x", None)


@pytest.mark.parametrize(
    ("sharding", "message"),
    [(P("x"), "set_mesh"), (lambda: NamedSharding(mesh_of(), P("x")), "evenly")],
)
def test_mistakes_name_the_cause_and_the_fix(sharding, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jq.leaf_shardings(jq.quantize(uneven(3, 4)), sharding() if callable(sharding) else sharding)


def test_shardings_with_other_keys_than_the_tree_are_refused():
    with pytest.raises(ValueError, match=r"(?s)shardings do not match.*'v'.*'w'"):
        jq.leaf_shardings({"w": jq.quantize(X)}, on(mesh_of(), {"v": P()}))


@pytest.mark.parametrize("move", [jq.leaf_shardings, jq.QArray.to_device])
@pytest.mark.parametrize(("spec", "cause"), [(P(None, "x"), "evenly"), (P(None, None), "too many")])
def test_a_sharding_that_does_not_fit_names_the_array_and_not_a_leaf(move, spec, cause):
    q = jq.quantize(uneven(64, 3), jq.Scheme("int4", reduce_axis=0, group_size=16))
    q = q if cause == "evenly" else q[:, 0]
    with pytest.raises(ValueError, match=cause) as error:
        move(q, NamedSharding(mesh_of(), spec))
    assert f"QArray of shape {q.shape}" in str(error.value)


PROCESS = """
import sys, jax, numpy as np
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
import jax.numpy as jnp, jaxquant as jq

rng = np.random.default_rng(0)
params = {"up": rng.standard_normal((64, 128), "f"), "down": rng.standard_normal((128, 32), "f")}
x, model = rng.standard_normal((4, 64), "f"), lambda p, x: jnp.tanh(x @ p["up"] / 8) @ p["down"]

def results(params):
    qparams = jq.quantize_params(model, params, x, recipe="w4a8")
    slope = jax.grad(jq.qat(lambda p, x: (model(p, x) ** 2).mean(), "w8a8"))
    step = jax.jit(lambda p: jax.tree.map(lambda w, d: w - d / 10, p, slope(p, x)))
    return qparams, (jax.jit(jq.lift(model))(qparams, x), step(params))

mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
specs = {"up": jax.P(None, "x"), "down": jax.P("x")}
put = lambda k: jax.device_put(params[k], jax.NamedSharding(mesh, specs[k]))
qparams, found = results({k: put(k) for k in params})
assert not any(x.is_fully_addressable or x.is_fully_replicated for x in jax.tree.leaves(qparams))
for array, expected in zip(jax.tree.leaves(found), jax.tree.leaves(results(params)[1])):
    (shard,) = array.addressable_shards
    np.testing.assert_allclose(shard.data, expected[shard.index], atol=1e-4)
print("agreed")
"""


@pytest.mark.once
def test_inference_and_a_qat_step_across_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    env |= {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": ""}
    options = {"env": env, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    runs = [subprocess.Popen([sys.executable, "-c", PROCESS, address, i], **options) for i in "01"]
    try:
        outputs = [run.communicate(timeout=200)[0] for run in runs]
    finally:
        for run in runs:
            run.kill()
    assert all("agreed" in output.split() for output in outputs), "\n".join(outputs)
