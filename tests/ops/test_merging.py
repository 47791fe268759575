"""Sums over several axes, as out of attention's heads, wherever their groups lie."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from oracles import NATIVE, PER_ROW, assert_close, decoded, largest_temporary, uneven

import jaxquant as jq


def layer(w, x):
    return jnp.einsum("thk,hkd->td", x, w)


def turned(w, x):
    return jnp.einsum("thk,dhk->td", x, w)


@pytest.mark.parametrize(
    ("recipe", "heads", "fn"),
    [
        ("w4", 32, layer),
        ("w4", 35, turned),
        ("w4a8", 32, turned),
        ("w4a8", 71, layer),
        ("nf4", 12, layer),
        ("nf4", 130, turned),
    ],
)
def test_a_preset_runs_natively_with_any_number_of_heads(kernel, recipe, heads, fn):
    x, w = uneven(3, heads, 6), uneven(heads, 6, 20)
    q = jq.quantize_params(fn, w if fn is layer else np.moveaxis(w, 2, 0), x, recipe=recipe)
    matrix = (decoded(q) if fn is layer else np.moveaxis(decoded(q), 0, 2)).reshape(-1, 20)
    assert q.scheme.dtype != "int8" and q.scale.size >= 6 * 20
    lifted, rows = jax.jit(jq.lift(fn, strict=True)), np.reshape(x, (3, -1))
    assert ("@jaxquant_dot" in lifted.lower(q, x).as_text()) == (kernel in NATIVE)
    rounded = decoded(jq.quantize(rows, PER_ROW) if recipe == "w4a8" else rows)
    assert_close(lifted(q, x), rounded @ matrix)


@pytest.mark.parametrize(
    ("dtype", "symmetric", "group_size", "outputs"),
    [("int4", False, 8, 5), ("int4", True, 3, 5), ("uint8", False, 8, 5), ("int8", True, None, 1)],
)
def test_inputs_and_scales_get_their_gradients(kernel, dtype, symmetric, group_size, outputs):
    scheme = jq.Scheme(dtype, symmetric=symmetric, reduce_axis=0, group_size=group_size)
    q, x = jq.quantize(uneven(19, 3, outputs), scheme), uneven(2, 19, 3)
    loss = lambda q, x: jnp.sin(jq.lift(layer)(q, x)).sum()
    d_q, d_x = jax.jit(jax.grad(loss, (0, 1), allow_int=True))(q, x)
    slope = np.cos(np.einsum("thk,hkd->td", decoded(x), decoded(q)))
    assert_close(d_x, np.einsum("td,hkd->thk", slope, decoded(q)))
    terms = np.einsum("td,thk->hkd", slope, decoded(x)) * decoded(q)
    assert_close(d_q.scale, np.add.reduceat(terms, range(0, 19, group_size or 19)) / q.scale)


def test_groups_along_the_middle_of_three_summed_axes_run_natively(kernel):
    x, scheme = uneven(2, 3, 21, 5), jq.Scheme("int4", symmetric=False, reduce_axis=1, group_size=8)
    q = jq.quantize(uneven(3, 21, 5, 9), scheme)
    fn = jax.jit(jq.lift(lambda w, x: jnp.tensordot(x, w, 3), strict=True))
    assert ("@jaxquant_dot" in fn.lower(q, x).as_text()) == (kernel in NATIVE)
    assert_close(fn(q, x), np.tensordot(decoded(x), decoded(q), 3))


@pytest.mark.parametrize("width", [32, 80])
def test_codes_are_read_from_their_stack_even_if_scales_are_not(kernel, width):
    model = lambda w, x: lax.scan(lambda _, w: (None, layer(w, x)), None, w)[1]
    x = uneven(1, 4, width)
    q = jq.quantize(uneven(2, 4, width, 512), jq.Scheme("int4", reduce_axis=2, group_size=32))
    expected = np.einsum("thk,lhkd->ltd", decoded(x), decoded(q))
    assert_close(jax.jit(jq.lift(model, strict=True))(q, x), expected)
    if kernel in NATIVE:
        assert largest_temporary(jq.lift(model), q, x) < q.values.nbytes / 2


def test_heads_of_size_one_run_natively(kernel):
    x = uneven(2, 64, 1)
    q, fn = jq.quantize_params(layer, uneven(64, 1, 9), x, recipe="w4"), jax.jit(jq.lift(layer))
    assert ("@jaxquant_dot" in fn.lower(q, x).as_text()) == (kernel in NATIVE)
    assert_close(fn(q, x), decoded(x)[..., 0] @ decoded(q)[:, 0])


def test_layers_may_be_scanned_or_mapped(kernel):
    def model(w, x):
        scanned = lax.scan(lambda _, w: (None, layer(w, x)), None, w)[1]
        return scanned, jax.vmap(layer, (0, None))(w, x)

    x = uneven(2, 40, 4)
    q = jq.quantize(uneven(3, 40, 4, 9), jq.Scheme("int4", reduce_axis=1, group_size=16))
    expected = np.einsum("thk,lhkd->ltd", decoded(x), decoded(q))
    assert_close(jax.jit(jq.lift(model, strict=True))(q, x), (expected, expected))


@pytest.mark.parametrize("heads", [4, 32])
def test_int8_inputs_stay_int8_when_a_group_is_a_whole_axis(kernel, heads):
    x = uneven(2, heads, 32)
    q = jq.quantize_params(layer, uneven(heads, 32, 9), x, recipe="w4a8")
    text = jax.jit(jq.lift(layer)).lower(q, x).as_text()
    assert ("quantize = true" in text) == (kernel in NATIVE)
