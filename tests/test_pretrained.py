"""Real weights. These download about 600 MB once; `-m "not pretrained"` leaves them out."""

import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from oracles import assert_close

import gpt2
import gpt2_model
import jaxquant as jq
import pretrained
import resnet18

pytestmark = pytest.mark.pretrained


@pytest.fixture(scope="module")
def model():
    params, tokenizer = gpt2_model.load()
    return params, tokenizer.encode(gpt2_model.prose()).ids[:512]


def test_the_float_model_is_gpt2_and_its_cache_is_right(model):
    params, tokens = model[0], jnp.array(model[1][:128])
    forward = jax.jit(gpt2_model.forward)
    logits, _ = forward(params, tokens)
    assert -jax.nn.log_softmax(logits)[np.arange(127), tokens[1:]].mean() < np.log(60)
    _, cache = forward(params, tokens[:-1], gpt2_model.empty_cache(params, 128))
    assert_close(forward(params, tokens[-1:], cache, 127)[0], logits[-1:])


@pytest.mark.parametrize(("recipe", "limit"), [("w8", 0.006), ("w8a8", 0.015), ("w4", 0.07)])
def test_gpt2_is_small_and_close_to_float(model, recipe, limit):
    params, tokens = model
    qparams = jq.quantize_params(gpt2_model.forward, params, jnp.array(tokens), recipe=recipe)
    size = lambda tree: sum(leaf.nbytes for leaf in jax.tree.leaves(tree))
    assert size(qparams) <= (0.2 if recipe == "w4" else 0.27) * size(params)
    run = jax.jit(jq.lift(gpt2_model.forward, strict=True))
    kl = gpt2_model.mean_kl(lambda t: run(params, t)[0], lambda t: run(qparams, t)[0], tokens)
    assert 0 < kl <= limit
    if jax.default_backend() == "cpu" and jq.cpu_kernel() != "portable":
        memory = run.lower(qparams, jnp.array([0])).compile().memory_analysis()
        assert memory.temp_size_in_bytes < 768 * 768 * 4  # The smallest weight, as floats.


@pytest.mark.parametrize(("recipe", "decibels"), [("w8", 20), ("w8a8", 18)])
def test_resnet18_is_close_to_float(recipe, decibels):
    params, x = pretrained.load_weights("timm/resnet18.a1_in1k"), resnet18.crops()[1::4]
    size, snr, _ = resnet18.compare(params, x, recipe)
    assert size < 0.26 and snr > decibels


def run_example(*args, **env):
    command = [sys.executable, gpt2.__file__, *args]
    return subprocess.run(command, capture_output=True, text=True, env={**os.environ, **env})


def test_the_example_scores_a_file_saves_and_generates_from_what_it_saved(tmp_path):
    (tmp_path / "text").write_text("It was a quiet evening.", "utf-16")
    done = run_example("--text", tmp_path / "text", "--save", tmp_path / "gpt2")
    assert re.search(r"KL divergence, 6 tokens +0 +0\.0", done.stdout), done.stderr
    assert jq.cpu_kernel() in done.stdout or jax.default_backend() != "cpu"
    # This cache has the tokenizer, but not the float weights.
    hf_hub_download(gpt2_model.REPOSITORY, "tokenizer.json", cache_dir=tmp_path)
    again = run_example("--load", tmp_path / "gpt2", HF_HUB_CACHE=str(tmp_path))
    assert again.stdout.splitlines()[-1] == done.stdout.splitlines()[-1].removeprefix("w8: ")
    assert not list(tmp_path.rglob("model.safetensors"))


def test_a_failed_download_gets_a_plain_message(tmp_path):
    done = run_example(HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path), HF_HUB_CACHE=str(tmp_path))
    assert done.returncode == 1
    assert "Could not download" in done.stderr and "Traceback" not in done.stderr
