"""GPT-2 under each preset, beside float32: compile time, decoding and reading a prompt."""

import functools
import pathlib
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jaxquant as jq
from measuring import machine, median_seconds

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))
import gpt2_model as gpt2

PROMPT_TOKENS, NEW_TOKENS = 256, 64


def timed(run: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return jax.block_until_ready(run()), time.perf_counter() - start


def compile_generator(weights: Any, prompt: jax.Array) -> Any:
    generate = gpt2.generator(jq.lift(gpt2.forward), NEW_TOKENS)
    return generate.lower(weights, prompt, jax.random.key(0)).compile()


def compile_seconds(compile_for: Callable[[Any], Any], models: dict[str, Any]) -> dict[str, float]:
    def afresh(weights: Any) -> None:
        jax.clear_caches()
        compile_for(weights)

    return median_seconds({k: functools.partial(afresh, w) for k, w in models.items()}, 3)


def main() -> None:
    params, tokenizer = gpt2.load()
    tokens = tokenizer.encode(gpt2.prose()).ids[:PROMPT_TOKENS]
    prompt = jnp.array(tokens[:4])
    models, rows = {"float32": params}, {"quantize_params, s": {"float32": 0.0}}
    for preset in ("w8", "w8a8", "w4", "w4a8"):
        run = functools.partial(jq.quantize_params, gpt2.forward, params, prompt, recipe=preset)
        jax.clear_caches()
        models[preset], rows["quantize_params, s"][preset] = timed(run)

    score = jax.jit(lambda weights, tokens: jq.lift(gpt2.forward)(weights, tokens)[0])
    window = jnp.array(tokens[:128])
    rows["compile 128 tokens, s"] = compile_seconds(
        lambda w: score.lower(w, window).compile(), models
    )
    compiled = {name: compile_generator(weights, prompt) for name, weights in models.items()}
    rows["temporaries, MB"] = {
        name: fn.memory_analysis().temp_size_in_bytes / 1e6 for name, fn in compiled.items()
    }
    key = jax.random.key(0)
    runs = {name: functools.partial(compiled[name], models[name], prompt, key) for name in models}
    rows["new tokens a second"] = {
        name: NEW_TOKENS / s for name, s in median_seconds(runs, 5).items()
    }
    runs = {name: functools.partial(score, w, jnp.array(tokens)) for name, w in models.items()}
    rows["prompt tokens a second"] = {
        k: PROMPT_TOKENS / s for k, s in median_seconds(runs, 7).items()
    }

    print(f"{machine()}\n\n{'':24}" + "".join(f"{name:>18}" for name in models))
    for label, row in rows.items():
        base = row["float32"]
        cells = [f"{x:.3g}" + (f" ({x / base:.3g}x)" if base else "") for x in row.values()]
        print(f"{label:24}" + "".join(f"{cell:>18}" for cell in cells))


if __name__ == "__main__":
    main()
