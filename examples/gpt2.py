"""Quantizes pretrained GPT-2 in one call, and compares it with the float model."""

import argparse
import codecs
import pathlib
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp

import gpt2_model as gpt2
import jaxquant as jq

SCORED_TOKENS, NEW_TOKENS = 2048, 64


def read_text(name: str) -> str:
    try:
        data = pathlib.Path(name).read_bytes()
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text or not text.strip():
        raise argparse.ArgumentTypeError(f"{name} is empty or not UTF-8. Give a UTF-8 text file.")
    return "\n".join(text.splitlines())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=read_text, metavar="FILE", help="prose to score")
    parser.add_argument(
        "--recipe", choices=("w8", "w8a8", "w4", "w4a8", "nf4", "fp8"), default="w8"
    )
    args = parser.parse_args()

    print("Loading GPT-2 (a 550 MB download, the first time) ...", file=sys.stderr)
    params, tokenizer = gpt2.load()
    prompt = jnp.array(tokenizer.encode("The best way to learn a language is").ids)

    # These two lines are all the quantization.
    qparams = jq.quantize_params(gpt2.forward, params, prompt, recipe=args.recipe)
    qforward = jq.lift(gpt2.forward)

    print("Scoring and generating ...", file=sys.stderr)
    tokens = tokenizer.encode(args.text or gpt2.prose()).ids[:SCORED_TOKENS]
    score = jax.jit(lambda weights, tokens: qforward(weights, tokens)[0])
    kl = gpt2.mean_kl(lambda t: score(params, t), lambda t: score(qparams, t), tokens)

    def measure(forward: Any, weights: Any) -> tuple[str, str, str]:
        generate = gpt2.generator(forward, NEW_TOKENS)
        sample = generate(weights, prompt, jax.random.key(0)).tolist()  # This call compiles.
        start = time.perf_counter()
        generate(weights, prompt, jax.random.key(0)).block_until_ready()
        speed = NEW_TOKENS / (time.perf_counter() - start)
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(weights))
        return f"{size / 1e6:.0f}", f"{speed:.1f}", tokenizer.decode(prompt.tolist() + sample)

    sizes, speeds, samples = zip(
        measure(gpt2.forward, params), measure(qforward, qparams), strict=True
    )
    backend = jax.default_backend()
    for label, plain, quantized in [
        ("", "float32", args.recipe),
        ("size (MB)", *sizes),
        (f"KL divergence, {len(tokens)} tokens", "0", f"{kl:.4f}"),
        ("tokens a second", *speeds),
        ("kernel", "XLA", jq.cpu_kernel() if backend == "cpu" else f"XLA ({backend})"),
    ]:
        print(f"{label:28}{plain:>12}{quantized:>14}")
    print(f"\nfloat32: {samples[0]!a}\n\n{args.recipe}: {samples[1]!a}")


if __name__ == "__main__":
    main()
