import copy
import dataclasses
import operator
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import PER_COLUMN, PER_ROW, assert_close, decoded, uneven

import jaxquant as jq

X = uneven(6, 4)
Q = jq.quantize(X, jq.Scheme("uint8", symmetric=False, reduce_axis=0))
FLOATS = Q.dequantize()
OPERATORS = [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
]


def test_it_is_a_dataclass_that_stores_only_low_precision_data():
    assert dataclasses.is_dataclass(Q)
    assert [(leaf.dtype, leaf.shape) for leaf in jax.tree.leaves(Q)] == [
        ("uint8", (6, 4)),
        ("float32", (1, 4)),
        ("uint8", (1, 4)),
    ]
    assert (Q.shape, Q.ndim, Q.size, Q.dtype, len(Q)) == ((6, 4), 2, 24, "float32", 6)
    assert Q.nbytes == 24 + 4 * 4 + 4


def test_schemes_are_hashable_and_take_jnp_dtypes():
    assert {jq.Scheme(jnp.int8, reduce_axis=[0, 1])} == {jq.Scheme("int8", reduce_axis=(0, 1))}


def test_one_structure_eagerly_and_under_jit_and_vmap():
    fn = lambda x: jq.quantize(x, PER_ROW)
    results = fn(X), jax.jit(fn)(X), jax.vmap(fn)(X), jax.eval_shape(fn, X), fn(X).T.T
    assert len({jax.tree.structure(q) for q in results}) == 1


@pytest.mark.parametrize(
    "scheme", [jq.Scheme(), PER_COLUMN, jq.Scheme(reduce_axis=0, group_size=4)]
)
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_the_scheme_follows_an_axis_that_vmap_adds(scheme, axis):
    stack = uneven(3, 6, 4)
    q = jax.vmap(lambda x: jq.quantize(x, scheme), out_axes=axis)(stack)
    expected = jnp.stack([jq.fake_quantize(x, scheme) for x in stack], axis)
    np.testing.assert_array_equal(q, expected)
    np.testing.assert_array_equal(jq.QArray.from_codes(q.values, q.scheme, scale=q.scale), expected)
    np.testing.assert_array_equal(jax.vmap(jq.dequantize, axis, axis)(q), expected)


def test_repr():
    assert repr(jq.quantize(jnp.array([1.0, -0.5]), requires_grad=True)) == (
        "QArray(float32[2], Scheme('int8'), requires_grad=True, codes=[127, -64])"
    )
    assert repr(Q) == "QArray(float32[6,4], Scheme('uint8', symmetric=False, reduce_axis=0))"
    assert "values=(6, 4)" in repr(jax.tree.map(jnp.shape, Q))


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("other", [2.0, X, np.asarray(X), np.float32(2), Q], ids=type)
def test_operators_on_either_side_equal_those_of_the_floats(name, other):
    op, plain = getattr(operator, name), jnp.asarray(jq.dequantize(other))
    assert_close(op(Q, other), op(FLOATS, plain))
    assert_close(op(other, Q), op(plain, FLOATS))


@pytest.mark.parametrize(
    "fn",
    [
        *(abs, operator.neg, jnp.tanh, jnp.sum, jnp.asarray, jax.nn.softmax, np.asarray, np.sum),
        *(
            operator.methodcaller(name, 0)
            for name in ["sum", "mean", "max", "min", "std", "argmax", "cumsum"]
        ),
        lambda x: jnp.concatenate([x, X]),
        lambda x: jnp.where(x > 0, x, 0),
        lambda x: jnp.einsum("ij,kj->ik", x, X),
        lambda x: X.T @ x,
        lambda x: np.asarray(X).T @ x,
        lambda x: x.dot(X.T),
        lambda x: x.at[0].set(1.0),
        lambda x: x.astype(jnp.int32),
        lambda x: x[FLOATS > 0],
        lambda x: x[x > 0],
        lambda x: jnp.stack(list(x)),
        lambda x: jnp.float32(f"{x[0, 0]:.3f}"),
    ],
)
def test_it_behaves_as_its_float_array(fn):
    assert_close(fn(Q), fn(FLOATS))


@pytest.mark.parametrize("fn", [copy.copy, copy.deepcopy, lambda q: pickle.loads(pickle.dumps(q))])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_copies_keep_everything_and_grow_no_larger(fn, requires_grad):
    q = Q.with_grad(requires_grad)
    chex.assert_trees_all_equal(fn(q), q)
    assert (fn(q).scheme, fn(q).nbytes) == (Q.scheme, Q.nbytes)


@pytest.mark.parametrize("move", [jax.device_put, lambda q, device: q.to_device(device)])
def test_moving_between_devices_keeps_the_codes(move):
    device = jax.devices("cpu")[1]
    moved = move(Q, device)
    assert moved.device == moved.scale.device == device
    assert moved.sharding.device_set == moved.devices() == {device}
    chex.assert_trees_all_equal(jax.device_get(moved), jax.device_get(Q))


def test_switching_requires_grad_copies_nothing():
    trainable = Q.with_grad(True)
    assert trainable.requires_grad and not trainable.with_grad(False).requires_grad
    assert trainable.values is trainable.with_grad(False).int_repr() is Q.values
    assert trainable.nbytes == trainable.T.T.nbytes == Q.nbytes
    assert trainable.to_device(jax.devices("cpu")[1]).nbytes == Q.nbytes


def test_nbytes_counts_a_tap_that_jit_has_filled_in():
    assert jax.jit(lambda q: q)(Q.with_grad(True)).nbytes == Q.nbytes + X.nbytes


def test_from_codes_keeps_the_whole_range_and_any_finite_scale():
    q = jq.QArray.from_codes(
        [[-128, 127]] * 3, PER_ROW, scale=[[-0.5], [0.0], [2.0]], dtype="float16"
    )
    assert q.values.tolist() == [[-128, 127]] * 3 and q.dtype == jnp.float16
    assert q.tolist() == decoded(q).tolist() == [[64, -63.5], [0, 0], [-256, 254]]


def test_dequantize_takes_a_tree():
    chex.assert_trees_all_equal(jq.dequantize({"q": Q, "n": [3]}), {"q": FLOATS, "n": [3]})


@pytest.mark.parametrize("use", [jq.dequantize, lambda q: q @ X.T])
def test_casting_the_leaves_is_an_error(use):
    with pytest.raises(TypeError, match="cast separately"):
        use(jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), Q))


def test_it_is_immutable():
    with pytest.raises(TypeError, match=r"\.at\["):
        Q[0] = 1.0
