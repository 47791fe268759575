"""The size and error of each preset on pretrained models, with and without data, beside Qwix."""

import argparse
import functools
import pathlib
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxquant as jq
from measuring import machine

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))
import gpt2_model as gpt2
import minilm
import resnet18
from pretrained import load_weights

PRESETS = ("w8", "w8a8", "fp8", "w4", "w4a8", "nf4")
SCORED_TOKENS, CALIBRATION_TOKENS, SEARCHED_SHARE = 4096, 8192, 0.22
QWIX_RULES = {
    "int8": {"weight_qtype": "int8"},
    "int8, int8 inputs": {"weight_qtype": "int8", "act_qtype": "int8"},
    "int4": {"weight_qtype": "int4"},
    "int4 per 32": {"weight_qtype": "int4", "tile_size": 32},
}


def size(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def row(name: str, data: str, share: float, seconds: float, error: str) -> None:
    print(f"{name:24}{data:>5}{share:8.2%}{seconds:9.0f}  {error}", flush=True)


def measure(
    title: str, fn: Any, params: Any, data: list[Any], score: Callable[[Any], str], recipes: Any
) -> None:
    """`score` takes the quantized function. A recipe may be a function that finds one."""
    print(f"\n{title:24}{'data':>5}{'size':>8}{'seconds':>9}")
    for name, recipe in recipes.items():
        start = time.perf_counter()
        if callable(recipe):
            recipe = recipe()
            print(f"(the search took {time.perf_counter() - start:.0f} s)")
        for given in (None, data):
            jax.clear_caches()  # So that the time includes compiling.
            start = time.perf_counter()
            qparams = jq.quantize_params(fn, params, *data[0], recipe=recipe, data=given)
            jax.block_until_ready(qparams)
            seconds = time.perf_counter() - start
            error = score(functools.partial(jax.jit(jq.lift(fn, strict=True)), qparams))
            row(name, "yes" if given else "no", size(qparams) / size(params), seconds, error)


def on_gpt2(recipes: dict[str, Any]) -> None:
    params, tokenizer = gpt2.load()
    tokens = tokenizer.encode(gpt2.prose()).ids
    data = [(window,) for window in np.reshape(tokens[-CALIBRATION_TOKENS:], (-1, gpt2.CONTEXT))]
    fn = lambda params, tokens: gpt2.forward(params, tokens)[0]
    reference = functools.partial(jax.jit(fn), params)
    score = lambda model: f"KL {gpt2.mean_kl(reference, model, tokens[:SCORED_TOKENS]):.4f}"
    if "search" in recipes:
        budget = SEARCHED_SHARE * size(params)
        recipes["search"] = lambda: jq.search_recipe(fn, params, data, max_bytes=budget)
    measure("GPT-2", fn, params, data, score, recipes)
    try:
        import qwix_gpt2
    except ModuleNotFoundError as error:
        print(f'Qwix is left out, for lack of {error.name}. Run: pip install ".[benchmarks]"')
        return
    for name, rule in QWIX_RULES.items():
        start = time.perf_counter()
        model, nbytes = qwix_gpt2.quantized(params, **rule)
        row(f"Qwix {name}", "no", nbytes / size(params), time.perf_counter() - start, score(model))


def on_minilm(recipes: dict[str, Any]) -> None:
    params, tokenizer = minilm.load()
    paragraphs = gpt2.prose().split("\n\n")
    scored, seen = (
        minilm.tokenize(tokenizer, part) for part in (paragraphs[:128], paragraphs[-128:])
    )
    expected = jax.jit(minilm.embed)(params, scored)

    def score(model: Any) -> str:
        cosines = (model(scored) * expected).sum(1)
        return f"cosine {cosines.mean():.5f}, least {cosines.min():.4f}"

    measure("MiniLM", minilm.embed, params, [(x,) for x in np.split(seen, 4)], score, recipes)


def on_resnet(recipes: dict[str, Any]) -> None:
    params, scored = load_weights("timm/resnet18.a1_in1k"), resnet18.crops()
    data = [(x,) for x in np.split(resnet18.calibration_crops(), 4)]
    expected = jax.jit(resnet18.forward)(params, scored)
    score = lambda model: "{:.1f} dB, {} of 24 labels".format(
        *resnet18.agreement(expected, model(scored))
    )
    measure("ResNet-18", resnet18.forward, params, data, score, recipes)


def main() -> None:
    models = {"gpt2": on_gpt2, "minilm": on_minilm, "resnet18": on_resnet}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models, default=list(models))
    parser.add_argument(
        "--recipes", nargs="+", choices=(*PRESETS, "search"), default=(*PRESETS, "search")
    )
    args = parser.parse_args()
    print(machine())
    for name in args.models:
        models[name]({r: r for r in args.recipes if r != "search" or name == "gpt2"})


if __name__ == "__main__":
    main()
