"""version_1.safetensors must open in every release. Never write it again, or change `contents`."""

import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import ALL_FORMATS, NF4, SCALE_DTYPES, assert_close, assert_same_bits

import jaxquant as jq

PATH = pathlib.Path(__file__).with_name("version_1.safetensors")
W = np.float32((np.arange(32 * 4).reshape(32, 4) * 7 % 15 - 7) / 4)
X = np.float32((np.arange(3 * 32).reshape(3, 32) * 5 % 13 - 6) * np.tile([8, 1 / 8], 16))
layer = lambda w, x: x @ w


def codes_and_levels(dtype, symmetric):
    codes = np.arange(15).reshape(5, 3)
    if dtype == "nf4":
        return codes, NF4[codes]
    codes = (
        codes % 3 - (not dtype.startswith("u")) * 1
        if dtype == "int2"
        else codes % 5 - 2 * symmetric
    )
    return (np.float32(codes) if dtype.startswith("float") else codes), codes - (not symmetric)


def contents():
    """What the file was saved from."""
    formats = []
    for index, (dtype, symmetric) in enumerate(ALL_FORMATS[:12]):
        options = {"symmetric": symmetric, "scale_dtype": SCALE_DTYPES[index % 4]}
        scheme = jq.Scheme(dtype, reduce_axis=0, group_size=4, **options)
        zero = None if symmetric else np.ones((2, 3), int)
        codes = codes_and_levels(dtype, symmetric)[0]
        formats.append(
            jq.QArray.from_codes(codes, scheme, scale=[[2] * 3, [0.5] * 3], zero_point=zero)
        )
    smooth = jq.Rule("*", "w8a8-static", method="smoothquant")
    tied = jq.quantize_params(layer, W, X, recipe="w8a8")
    return {
        "formats": formats,
        "w4": jq.quantize_params(layer, W, X, recipe="w4"),
        "static": jq.quantize_params(layer, W, X, recipe=smooth, data=[(X,)]),
        "tied": (tied, tied),
        "trained": jq.quantize(W[0].astype(jnp.bfloat16), requires_grad=True),
        "adapted": jq.add_adapters({"w": tied, "b": W[0]}, rank=1, key=jax.random.key(0)),
        "plain": {0: None, 1: "text", 2: 0.5, 3: jnp.arange(3), 4: jax.random.key(7)},
    }


@pytest.fixture(scope="module")
def tree():
    return jq.load(PATH)


def test_every_format_means_what_it_did(tree):
    assert [(q.scheme.dtype, q.scheme.symmetric) for q in tree["formats"]] == ALL_FORMATS[:12]
    for q in tree["formats"]:
        levels = codes_and_levels(q.scheme.dtype, q.scheme.symmetric)[1]
        assert_close(q, levels * np.array([[2]] * 4 + [[0.5]]))


def test_its_weights_run_on_every_kernel(tree, kernel):
    for q, tolerance in [(tree["w4"], 0.1), (tree["static"], 0.02), (tree["tied"][0], 0.02)]:
        assert_close(jq.lift(layer, strict=True)(q, X), X @ W, tolerance)


def test_all_else_is_there(tree):
    assert tree["tied"][0] is tree["tied"][1] and "activation=" in repr(tree["tied"][0])
    assert "static activation" in repr(tree["static"]) and tree["static"].channel_scale.shape == (
        32,
        1,
    )
    assert tree["trained"].requires_grad and tree["trained"].dtype == "bfloat16"
    trained = jax.tree.map(jnp.shape, jq.trainable(tree["adapted"]))
    assert trained == {"b": None, "w": {"a": (32, 1, 1), "b": (1, 4, 1)}}
    assert_same_bits(
        tree["plain"], {0: None, 1: "text", 2: 0.5, 3: jnp.arange(3), 4: jax.random.key(7)}
    )
