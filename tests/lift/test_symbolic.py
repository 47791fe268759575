"""Exports whose sizes are symbols. One export must serve each size as `jit` does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from oracles import PER_COLUMN, PER_ROW, assert_close, decoded, uneven

import jaxquant as jq

PARAMS = {
    "words": uneven(10, 64),
    "places": uneven(16, 64),
    "experts": uneven(2, 64, 64) / 8,
    "recurrent": uneven(64, 64) / 8,
}
IDS = np.int32([[3, 0, 9, 1, 4], [2, 2, 7, 8, 5]])


def model(p, ids):
    """Positions by slice and by index, an expert for each example, and a scan over time."""
    length = ids.shape[1]
    x = p["words"][ids] + (p["places"][:length] + p["places"][jnp.arange(length)])[None]
    x = jnp.einsum("btk,bkn->tbn", x, p["experts"][ids[:, 0] % 2])
    step = lambda state, x: (jnp.tanh(x + state @ p["recurrent"]), state)
    return lax.scan(step, x[0], x)[1] @ p["words"].T


def exported(fn, shape, dtype="float32", constraints=()):
    shape = jax.export.symbolic_shape(shape, constraints=constraints)
    export = jax.export.export(jax.jit(fn), platforms=["cpu", "cuda", "tpu"])
    return export(jax.ShapeDtypeStruct(shape, dtype))


@pytest.mark.parametrize("recipe", ["w8", "w8a8", "w4a8", "nf4"])
def test_a_model_takes_any_batch_and_length(recipe):
    qparams = jq.quantize_params(model, PARAMS, IDS, recipe=recipe)
    fn = lambda ids: jq.lift(model)(qparams, ids)
    export = exported(fn, "b, t", "int32", ["t <= 16"])
    assert ("xi8>) -> tensor<?x64xi32>" in export.mlir_module()) == (recipe == "w8a8")
    for ids in (IDS, IDS[:1, :2]):
        assert_close(export.call(ids), jax.jit(fn)(ids), 1e-3)


@pytest.mark.once
def test_a_training_step_takes_any_batch_and_length():
    loss = jq.qat(lambda p, ids: jnp.sin(model(p, ids)).sum(), "w4a8")
    step = lambda ids: jax.grad(loss)(PARAMS, ids)
    assert_close(exported(step, "b, t", "int32", ["t <= 16"]).call(IDS), jax.jit(step)(IDS), 1e-3)


def rearranged(q):
    slices = q[1:], q[-1], q[::-1], q[:, ::2], *jnp.split(q, [1]), jnp.concat([q, q])
    return *slices, q.reshape(-1, 8), q.reshape(q.shape[1], -1), q.transpose(1, 0, 2)


def attention(q):
    scores = jnp.einsum("bid,bjd->bij", q[:, :1], q)
    return scores, jnp.einsum("bij,bjd->bid", jnp.tanh(scores), q), jnp.einsum("btd,bte->de", q, q)


@pytest.mark.parametrize("fn", [rearranged, attention])
@pytest.mark.parametrize(
    "scheme",
    [
        jq.Scheme(),
        PER_ROW,
        jq.Scheme("int4", symmetric=False, reduce_axis=(0, 1)),
        jq.Scheme("uint4", symmetric=False, reduce_axis=1, group_size=2),
    ],
    ids=str,
)
def test_a_qarray_may_have_symbolic_sizes(fn, scheme):
    export = exported(lambda x: jq.dequantize(jq.lift(fn)(jq.quantize(x, scheme))), "b, 2 * t, 8")
    x = uneven(3, 4, 8)
    assert_close(export.call(x), jax.jit(fn)(decoded(jq.quantize(x, scheme)).astype("float32")))


def test_a_sum_of_any_length_does_not_overflow():
    def square(x):
        q = jq.quantize(x, PER_COLUMN)
        return jq.matmul(q.T, q)

    length = 2**31 // 127**2 + 1
    assert_close(
        exported(square, "t, 1").call(jnp.ones((length, 1))), np.full((1, 1), length), 1e-3
    )


def test_groups_need_a_size_that_they_divide():
    scheme = jq.Scheme(reduce_axis=0, group_size=4)
    with pytest.raises(ValueError, match=r"symbolic size.*'4 \* n'"):
        exported(lambda x: jq.fake_quantize(x, scheme), "t, 8")


def test_strict_names_the_symbolic_shape_that_would_cut_a_group():
    q = jq.quantize(uneven(16, 8), jq.Scheme(reduce_axis=0, group_size=4))
    layer = jq.lift(lambda w, x: x @ w[: x.shape[1]], strict=True)
    with pytest.raises(TypeError, match=r"symbolic shape \(t, 8\)"):
        exported(lambda x: layer(q, x), "2, t", constraints=["t <= 16"])


@pytest.mark.skipif(jax.__version_info__ < (0, 12, 2), reason="JAX crashes even on a float one")
def test_a_shard_map_takes_any_batch():
    mesh = jax.make_mesh(
        (2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
    )
    q, x = jq.quantize(uneven(640, 8), PER_COLUMN), uneven(3, 640)
    specs = {"in_specs": (jax.P(None, "x"), jax.P()), "out_specs": jax.P(None, "x")}
    layer = jq.lift(jax.shard_map(lambda w, x: x @ w, mesh=mesh, **specs), strict=True)
    export = exported(lambda x: layer(q, x), "b, 640")
    out = export.call(jax.device_put(x, jax.NamedSharding(mesh, jax.P())))
    assert_close(out, decoded(x) @ decoded(q))
