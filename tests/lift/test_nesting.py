"""Gradients of QArrays under JAX's transforms, one inside another."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from oracles import PER_ROW, assert_close, uneven

import jaxquant as jq

X = uneven(3, 4)
# Small enough that some of X is clipped, so that a lost mask shows.
SCALE = 0.004


def _stacked(x):
    return jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), x)


def _last(x):
    return jax.tree.map(lambda leaf: leaf[1], x)


# Each leaves the meaning of a function alone, and passes its input and output through a transform.
TRANSFORMS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "vmap": lambda f: lambda x: _last(jax.vmap(f)(_stacked(x))),
    "scan": lambda f: lambda x: _last(lax.scan(lambda c, x: (c, f(x)), 0, _stacked(x))[1]),
}
PAIRS = list(itertools.product(TRANSFORMS, repeat=2))


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(("outer", "around"), PAIRS)
def test_every_nesting_is_right_or_names_the_fix(outer, around, requires_grad):
    """outer(grad(around(consumer(use) of producer(quantize)))), against fake_quantize."""
    use = lambda q: jnp.sin(q * X).sum()
    expected = jax.grad(lambda x: use(jq.fake_quantize(x, scale=SCALE)))(X)
    assert 0 < np.count_nonzero(expected) < X.size
    make = lambda x: jq.quantize(x, scale=SCALE, requires_grad=requires_grad)
    # Under jit, every pair. Elsewhere a fifth of them, so that each `outer` still meets every pair.
    turn = list(TRANSFORMS).index(around)
    pairs = [pair for i, pair in enumerate(PAIRS) if outer == "jit" or (i - i // 5) % 5 == turn]
    for producer, consumer in pairs:
        # Fresh functions, so that no cached trace stands in for this nesting's own.
        first = TRANSFORMS[producer](lambda x: make(x))
        second = TRANSFORMS[consumer](lambda q: use(q))
        loss = TRANSFORMS[around](lambda x, first=first, second=second: second(first(x)))
        try:
            actual = TRANSFORMS[outer](jax.grad(loss))(X)
        except TypeError as error:
            assert "requires_grad=True" in str(error)
            assert not requires_grad and {producer, consumer} != {"plain"}
        else:
            assert_close(actual, expected)


@pytest.mark.parametrize(("outer", "inner"), PAIRS)
def test_jq_grad_in_every_nesting(outer, inner):
    q, loss = jq.quantize(X, PER_ROW, requires_grad=True), lambda q: jnp.sin(q @ X.T).sum()
    actual = TRANSFORMS[outer](jq.grad(TRANSFORMS[inner](loss)))(q)
    assert_close(actual, jax.grad(loss)(q.dequantize()))
