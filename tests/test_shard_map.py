"""Weights that are passed around inside `shard_map`, as in FSDP, and inputs measured there."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType
from meshes import mesh_of, on
from oracles import PER_COLUMN, PER_ROW, assert_close, assert_same_bits, decoded, uneven

import jaxquant as jq

X, W = uneven(4, 128), uneven(128, 64) / 8
GROUPS = jq.Scheme("int4", symmetric=False, reduce_axis=0, group_size=16)


def split(axis):
    return P(*[None] * axis, "x")


def bits_passed(text):
    found = re.findall(r"= \w+?(\d+)\[([\d,]*)\].* (?:all-gather|collective-permute)\(", text)
    return sum(int(width) * np.prod(list(map(int, shape.split(",")))) for width, shape in found)


def fsdp(axis, kind=AxisType.Auto, **options):
    layer = lambda w, x: x @ lax.all_gather(w, "x", axis=axis, tiled=True)
    specs = {"in_specs": (split(axis), P("x")), "out_specs": P("x")}
    return jax.shard_map(layer, mesh=mesh_of(kind), **specs, **options)


@pytest.mark.parametrize(
    ("recipe", "axis", "check_vma", "kind"),
    [
        ("w8a8", 0, True, AxisType.Explicit),
        ("w8a8", 0, False, AxisType.Auto),
        ("w8", 1, False, AxisType.Explicit),
        ("w4a8", 0, True, AxisType.Auto),
        ("w4", 1, True, AxisType.Explicit),
        ("nf4", 0, False, AxisType.Auto),
    ],
)
def test_a_gathered_weight_is_quantized_and_travels_as_codes(recipe, axis, check_vma, kind):
    mesh, layer = mesh_of(kind), fsdp(axis, kind, check_vma=check_vma)
    with jax.set_mesh(mesh):
        w, x = jax.device_put((W, X), on(mesh, (split(axis), P("x"))))
        q = jq.quantize_params(layer, w, x, recipe=recipe)
        compiled = jax.jit(jq.lift(layer, strict=True)).lower(q, x).compile()
        out = compiled(q, x)
    assert_same_bits(q, jq.quantize_params(lambda w, x: x @ w, W, X, recipe=recipe))
    assert_close(out, decoded(jq.quantize(X, PER_ROW) if "a8" in recipe else X) @ decoded(q))
    assert 8 * q.values.nbytes <= bits_passed(compiled.as_text()) < 8 * W.nbytes / 3
    assert ("jaxquant_dot" in compiled.as_text()) == (jq.cpu_kernel() != "portable")


@pytest.mark.parametrize(
    ("scheme", "rows", "options"),
    [
        (jq.Scheme(), 8, {"tiled": True}),
        (jq.Scheme("int4", reduce_axis=0), 6, {"tiled": True}),  # A part ends inside a byte.
        (jq.Scheme("uint8", symmetric=False, reduce_axis=0), 8, {"axis": 1}),
        (GROUPS, 32, {"to": "invarying"}),
    ],
)
def test_parts_that_were_quantized_apart_keep_their_own_scales(scheme, rows, options):
    w, parts = W[:rows], [jq.quantize(part, scheme) for part in jnp.split(W[:rows], 2)]

    def gathered(w):
        join = lambda w: lax.all_gather(w, "x", **options)
        return jq.lift(join, strict=True)(jq.quantize(w, scheme)).dequantize()[None]

    out = jax.jit(jax.shard_map(gathered, mesh=mesh_of(), in_specs=P("x"), out_specs=P("x")))(w)
    join = np.concatenate if options.get("tiled") else np.stack
    expected = join(list(map(decoded, parts)), options.get("axis", 0))
    assert_close(out, np.stack([expected] * 2))


@pytest.mark.parametrize("check_vma", [True, False])
def test_gradients_pass_a_gather_to_weights_scales_and_adapters(check_vma):
    layer, slope = fsdp(0, check_vma=check_vma), uneven(4, 64)
    loss, d_w = lambda w, x: (layer(w, x) * slope).sum(), decoded(X).T @ decoded(slope)
    assert_close(jax.jit(jax.grad(jq.qat(loss, "w4")))(W, X), d_w)
    q = jq.quantize(W, PER_COLUMN)
    d_q = jax.jit(jax.grad(jq.lift(loss, strict=True), allow_int=True))(q, X)
    assert_close(d_q.scale, (d_w * decoded(q.values)).sum(0, keepdims=True))
    adapted = jq.add_adapters(q, rank=2, key=jax.random.key(0))
    plain = lambda w, x: (x @ w * slope).sum()
    grad = lambda fn, **options: jax.jit(jq.grad(jq.lift(fn, **options)))(adapted, X)
    assert_close(jax.tree.leaves(grad(loss, strict=check_vma)), jax.tree.leaves(grad(plain)))


def test_parts_that_end_inside_a_group_are_gathered_as_floats():
    def gathered(w):
        join = lambda w: lax.all_gather(w, "x", tiled=True, to="invarying")
        return jq.lift(join)(jq.quantize(w, GROUPS))

    out = jax.jit(jax.shard_map(gathered, mesh=mesh_of(), in_specs=P("x"), out_specs=P()))(W[:48])
    assert_close(out, np.concatenate([decoded(jq.quantize(w, GROUPS)) for w in (W[:24], W[24:48])]))


@pytest.mark.parametrize("gathers", [False, True])
def test_gradients_of_shared_leaves_where_devices_take_different_branches(gathers):
    def part(ws, x):
        ws = [lax.all_gather(w, "x", axis=1, tiled=True)[:, :32] if gathers else w for w in ws]
        x = lax.pcast(x, "x", to="varying")
        return lax.cond(lax.axis_index("x") == 0, lambda: x @ ws[0], lambda: x @ ws[1])

    def whole(ws, x):
        return jnp.hstack([x @ ws[0][:, :32], x @ (ws[1][:, :32] if gathers else ws[1][:, 32:])])

    columns = P(None, "x")
    mapped = jax.shard_map(part, mesh=mesh_of(), in_specs=(columns, P()), out_specs=columns)
    ws = [jq.quantize(W), jq.quantize(W[::-1] * 3)]  # Both devices have their one scale.
    grad = lambda fn: jax.grad(jq.lift(lambda *a: (fn(*a) ** 2).sum(), strict=True), allow_int=True)
    found, expected = ([d.scale for d in jax.jit(grad(fn))(ws, X)] for fn in (mapped, whole))
    assert_close(found, expected)


@pytest.mark.parametrize(("rows", "kind"), [(96, AxisType.Explicit), (80, AxisType.Auto)])
def test_groups_that_the_devices_cut_are_made_smaller(rows, kind):
    mesh, scheme = mesh_of(kind), jq.Scheme("int4", symmetric=False, reduce_axis=0, group_size=32)
    rule = jq.Rule("*", weight=scheme, activation=jq.Scheme(reduce_axis="contracting"))
    with jax.set_mesh(mesh):
        w, x = jax.device_put((W[:rows], X[:, :rows]), P("x"))
        q = jq.quantize_params(fsdp(0, kind), w, x, recipe=rule)
        out = jax.jit(jq.lift(fsdp(0, kind), strict=True))(q, x)
    assert_close(out, decoded(jq.quantize(X[:, :rows], PER_ROW)) @ decoded(q))


def test_parts_that_share_no_group_size_name_the_cut():
    with pytest.raises(TypeError, match=r"function's entry: .*\(34, 64\); split another axis"):
        jq.lift(fsdp(0), strict=True)(jq.quantize(W[:34], GROUPS), X[:, :34])


def test_groups_along_a_symbolic_axis_that_may_be_cut_are_dequantized():
    (rows,) = jax.export.symbolic_shape("16 * n")
    layer = lambda w, x: jq.lift(fsdp(0))(jq.quantize(w, GROUPS), x)
    args = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((rows, 64), (4, rows)))
    assert jax.eval_shape(layer, *args).shape == (4, 64)


def test_a_barrier_passes_codes_and_gradients():
    layer = lambda w, x: jnp.dot(*lax.optimization_barrier((x, w.T.T))).sum()
    q = jq.quantize_params(layer, W, X, recipe="w4")
    assert_close(jax.jit(jq.lift(layer, strict=True))(q, X), (decoded(X) @ decoded(q)).sum())
    assert_close(jax.jit(jax.grad(jq.qat(layer, "w4")))(W, X), decoded(X).T @ np.ones((4, 64)))


def test_a_weight_that_is_carried_in_two_layouts_blames_the_carry():
    def layers(ws, x):
        step = lambda carry, w: ((carry[0] @ carry[1], w.T), None)
        return lax.scan(step, (x, ws[0]), ws[1:])[0]

    with pytest.warns(UserWarning, match="used by a loop's carry"):
        jq.quantize_params(layers, uneven(3, 128, 128), X)


def ring(ws, x):
    """Each layer's parts go round the devices."""

    def layer(w, x):
        def step(i, state):
            own = lax.dynamic_slice_in_dim(x, (lax.axis_index("x") + i) % 2 * len(w), len(w), 1)
            return state[0] + own @ state[1], lax.ppermute(state[1], "x", [(0, 1), (1, 0)])

        return lax.fori_loop(0, 2, step, (jnp.zeros_like(x), w))[0]

    return stack_of(layer)(ws, x)


def early(ws, x):
    """Each layer is gathered while the one before it runs."""
    fetch = lambda w: lax.all_gather(w, "x", tiled=True)
    step = lambda state, w: ((jnp.tanh(state[0] @ state[1]), fetch(w)), None)
    x, last = lax.scan(step, (x, fetch(ws[0])), ws[1:])[0]
    return jnp.tanh(x @ last)


def early_by_index(ws, x):
    fetch = lambda i: lax.all_gather(ws[i], "x", tiled=True)
    step = lambda i, state: (jnp.tanh(state[0] @ state[1]), fetch((i + 1) % len(ws)))
    return lax.fori_loop(0, len(ws), step, (x, fetch(0)))[0]


@pytest.mark.parametrize(
    ("part", "recipe", "kind", "check_vma"),
    [
        (ring, "w8", AxisType.Explicit, True),
        (ring, "w4", AxisType.Auto, True),
        (ring, "w8a8-static", AxisType.Auto, False),
        (early, "w8a8", AxisType.Auto, True),
        (early, "nf4", AxisType.Explicit, False),
        (early, "w8a8-static", AxisType.Explicit, True),
        (early_by_index, "w8a8", AxisType.Explicit, True),
        (early_by_index, "w8a8-static", AxisType.Auto, True),
    ],
)
def test_weights_that_travel_during_a_product_stay_codes(part, recipe, kind, check_vma):
    mesh, specs, whole = mesh_of(kind), (P(None, "x"), P("x")), stack_of(lambda w, x: x @ w)
    mapped = jax.shard_map(part, mesh=mesh, in_specs=specs, out_specs=P("x"), check_vma=check_vma)

    def results(fn, ws, x):
        data = [(x,)] if "static" in recipe else None
        q = jq.quantize_params(fn, ws, x, recipe=recipe, data=data)
        compiled = jax.jit(jq.lift(fn, strict=True)).lower(q, x).compile()
        loss = jq.qat(lambda ws, x: (fn(ws, x) ** 2).sum(), recipe.removesuffix("a8-static"))
        return compiled.as_text(), (compiled(q, x), jax.jit(jax.grad(loss))(ws, x))

    args = uneven(3, 128, 128) / 16, X
    with jax.set_mesh(mesh):
        text, found = results(mapped, *jax.device_put(args, on(mesh, specs)))
    assert_close(jax.device_get(found), results(whole, *args)[1], 1e-4)
    assert 0 < bits_passed(text) < 8 * args[0][0].nbytes * (1 / 3 if part is ring else 2 / 3)
    assert ("jaxquant_dot" in text) == (jq.cpu_kernel() != "portable")


@pytest.mark.parametrize("pick", [lambda ws, i: ws[i], lambda ws, i: ws[i[None]][0]])
def test_an_adapted_layer_is_gathered_as_codes_at_a_traced_index(pick):
    def layers(fetch):
        return lambda ws, x: lax.fori_loop(0, 3, lambda i, x: jnp.tanh(x @ fetch(pick(ws, i))), x)

    part, whole = layers(lambda w: lax.all_gather(w, "x", tiled=True)), layers(lambda w: w)
    mapped = jax.shard_map(part, mesh=mesh_of(), in_specs=(P(None, "x"), P("x")), out_specs=P("x"))
    q = jq.quantize_params(whole, uneven(3, 128, 128) / 16, X, recipe="w8a8")
    q = jq.add_adapters(q, rank=2, key=jax.random.key(0))

    def results(fn):
        loss = jq.lift(lambda ws, x: (fn(ws, x) ** 2).sum(), strict=True)
        return jax.device_get(jax.jit(jq.value_and_grad(loss))(q, X))

    assert_close(results(mapped), results(whole), 1e-4)


def test_a_device_that_is_sent_no_weight_gets_zeros():
    part = lambda w: lax.ppermute(w, "x", [(0, 1)])
    shifted = jax.shard_map(part, mesh=mesh_of(), in_specs=P("x"), out_specs=P("x"))
    q = jq.quantize(W, GROUPS)
    assert_close(jq.lift(shifted)(q), np.vstack([np.zeros((64, 64)), decoded(q)[:64]]))
    assert "some devices are sent nothing" in str(jq.explain(shifted, q))


def stack_of(layer):
    return lambda ws, x: lax.scan(lambda x, w: (jnp.tanh(layer(w, x)), None), x, ws)[0]


@pytest.mark.parametrize(
    ("layer", "x_spec", "kind", "check_vma"),
    [
        (lambda w, x: x @ lax.all_gather(w, "x", tiled=True), P("x"), AxisType.Explicit, True),
        (lambda w, x: x @ lax.all_gather(w, "x", tiled=True), P("x"), AxisType.Auto, False),
        (
            lambda w, x: lax.psum_scatter(x @ w, "x", scatter_dimension=1, tiled=True),
            P(None, "x"),
            AxisType.Auto,
            True,
        ),
    ],
)
def test_static_ranges_are_those_of_one_device(layer, x_spec, kind, check_vma):
    mesh, specs, whole = mesh_of(kind), (P(None, "x"), x_spec), stack_of(lambda w, x: x @ w)
    mapped = jax.shard_map(stack_of(layer), in_specs=specs, out_specs=x_spec, check_vma=check_vma)
    clipped = jq.Scheme(symmetric=False, calibration=jq.Percentile(90))
    rule = jq.Rule("*", weight=jq.Scheme(reduce_axis="contracting"), activation=clipped)

    def results(fn, ws, x):
        q = jq.quantize_params(fn, ws, x, recipe=rule, data=[(x,)])
        trained = jq.qat(lambda ws, x: (fn(ws, x) ** 2).sum(), "w8a8-static")
        state = trained.init(ws, x)
        step = jax.jit(jax.grad(trained.apply, argnums=1, has_aux=True))(state, ws, 2 * x)
        return jax.jit(jq.lift(fn, strict=True))(q, x), step

    args = uneven(2, 32, 32) / 4, X[:, :32]
    expected = results(whole, *args)
    with jax.set_mesh(mesh):
        found = jax.device_get(results(mapped, *jax.device_put(args, on(mesh, specs))))
    assert_close(found, expected, 1e-4)
