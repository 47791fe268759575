"""What GPUs and TPUs are given. These tests need neither."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from oracles import assert_close, uneven

import jaxquant as jq

PRESETS = ["w8", "w8a8", "w8a8-static", "w4", "w4a8", "nf4", "fp8"]
IDS = jnp.array([3, 0, 9])
PARAMS = {"table": uneven(10, 64), "conv": uneven(2, 64, 64) / 8, "stack": uneven(2, 64, 64) / 8}


def model(p, ids):
    """A lookup, a convolution, a scan, each layout rule, and a tied head."""
    x = p["table"][ids][None]
    x = lax.conv_general_dilated(x, p["conv"], (1,), "SAME", None, None, ("NWC", "WIO", "NWC"))[0]
    x = lax.scan(jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), None)), x, p["stack"])[0]
    w = lax.dynamic_index_in_dim(p["stack"], ids[1], keepdims=False).astype(jnp.bfloat16)
    w = jnp.concatenate(jnp.split(w[:, ::-1].astype(jnp.float32), 2, 1), 1).reshape(64, 2, 32)
    x = jnp.einsum("tk,bkhd->bthd", x, jnp.broadcast_to(w, (2, *w.shape)))[1].reshape(x.shape)
    return x @ p["table"].T


def exported(fn, qparams, *args, platforms):
    """On leaves, since a QArray means nothing where jaxquant is absent."""
    leaves, tree = jax.tree.flatten(qparams)
    flat = jax.jit(lambda leaves, *args: fn(tree.unflatten(leaves), *args))
    return jax.export.export(flat, platforms=platforms)(leaves, *args)


@pytest.mark.parametrize("recipe", PRESETS)
def test_every_rule_exports_forward_and_backward_without_custom_calls(recipe):
    data = [(IDS,)] if "static" in recipe else None
    qparams = jq.quantize_params(model, PARAMS, IDS, recipe=recipe, data=data)
    trainable = {name: q.with_grad(name != "stack") for name, q in qparams.items()}
    both = jq.value_and_grad(jq.lift(lambda p, ids: jnp.sin(model(p, ids)).sum(), strict=True))
    export = exported(both, trainable, IDS, platforms=["cpu", "cuda", "tpu"])
    assert "stablehlo.custom_call" not in export.mlir_module()
    assert_close(export.call(jax.tree.leaves(trainable), IDS), jax.jit(both)(trainable, IDS), 1e-3)


@pytest.mark.parametrize("recipe", PRESETS)
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_accelerator_gets_one_plain_dot_each_way(recipe, platform):
    layer, x = lambda w, x: x @ w, uneven(1, 640)
    q = jq.quantize_params(
        layer, uneven(640, 48), x, recipe=recipe, data=[(x,)] * ("static" in recipe) or None
    )
    both = lambda w, x: jax.value_and_grad(lambda x: jq.lift(layer)(w, x).sum())(x)
    text = exported(both, q, x, platforms=[platform]).mlir_module()
    assert text.count("stablehlo.dot_general") == 2
    assert not re.search(r"stablehlo.(custom_call|while|dynamic_slice|xor)|xf16>", text)
    # Without these, a GPU would keep the forward pass's float weights for the backward pass.
    ties = 0 if platform == "tpu" else 1 if "w8a8" in recipe else 2
    assert text.count("stablehlo.optimization_barrier") == ties
    if "w8a8" in recipe:  # A static input's zero point adds a row.
        rows = 1 + ("static" in recipe)
        assert f"(tensor<{rows}x640xi8>, tensor<640x48xi8>) -> tensor<{rows}x48xi32>" in text


def test_an_export_runs_without_jaxquant(tmp_path):
    recipe = jq.Recipe(jq.Rule("stack", "w4a8"), jq.Rule("*", "w8a8"))
    qparams = jq.quantize_params(model, PARAMS, IDS, recipe=recipe)
    leaves = jax.tree.leaves(qparams)
    export = exported(jq.lift(model), qparams, IDS, platforms=["cpu"])
    (tmp_path / "model").write_bytes(export.serialize())
    np.savez(tmp_path / "leaves", *leaves)
    script = """
import sys
sys.modules["jaxquant"] = None
import jax, numpy as np
model = jax.export.deserialize(bytearray(open("model", "rb").read()))
leaves = [x.view(kind.dtype) for x, kind in zip(np.load("leaves.npz").values(), model.in_avals)]
np.save("out", model.call(leaves, np.int32([3, 0, 9])))
"""
    env = {"JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, env=env)
    assert_close(np.load(tmp_path / "out.npy"), jax.jit(jq.lift(model))(qparams, IDS), 1e-4)
